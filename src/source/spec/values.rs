//! The single values of the spec.

use std::borrow::Cow;
use std::net::IpAddr;
use std::time::Duration;

use ipnetwork::IpNetwork;
use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::Deserialize;
use serde_json::Value as Json;

use super::problem::Problem;
use crate::model::{Ciphers, DeviceName, HostName, HttpVersion, Invalid, Line, Mac, Token, UrlPath};

/// A network, with its host bits cleared. An address alone is a network of one.
#[derive(Clone, Copy, Deserialize)]
pub struct Cidr(pub IpNetwork);

/// The model keeps these parsed, and stores them so.
#[derive(Deserialize)]
pub struct Codes(pub String);

/// For the schema of a version, which YAML shows as a number.
pub struct Version;

/// A certificate with its key: the name of one file, or the parts.
#[derive(Deserialize, JsonSchema)]
#[serde(untagged)]
#[schemars(inline)]
pub enum Container {
    Whole(String),
    Parts(ContainerParts),
}

/// A certificate whose parts are in several files, or whose key is encrypted.
#[derive(Clone, Default, PartialEq, Eq, Hash, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct ContainerParts {
    /// A PEM, DER, PKCS#7 or PKCS#12 file, as the next two are.
    pub certificate: String,
    /// The key, if `certificate` does not hold it.
    pub private_key: Option<String>,
    /// The chain, if `certificate` does not hold it.
    pub intermediates: Option<String>,
    /// A file whose first line decrypts the key.
    pub passphrase_file: Option<String>,
}

/// For the schema of a duration, by what a bare number counts.
pub struct Milliseconds;
pub struct Seconds;

/// Gives each type the schema, with the type's name as its `format`, by which `text` and `unit_of` know it.
macro_rules! formats {
    ($schema:tt for $($type:ident),*) => {$(
        impl JsonSchema for $type {
            fn inline_schema() -> bool {
                true
            }

            fn schema_name() -> Cow<'static, str> {
                stringify!($type).into()
            }

            fn json_schema(_: &mut SchemaGenerator) -> Schema {
                let mut schema = json_schema!($schema);
                schema.insert("format".to_owned(), stringify!($type).into());
                schema
            }
        }
    )*};
}
// Text such as `expected_codes: 200` or `value: true` needs no quotes.
formats!({ "type": ["string", "number", "boolean"] }
    for Cidr, Ciphers, Codes, DeviceName, HostName, Line, Mac, Token, UrlPath, Version);
formats!({
    "type": ["integer", "string"],
    "minimum": 0,
    "maximum": u32::MAX,
    "pattern": r"^[0-9]+$|^([0-9]+(\.[0-9]+)? ?[a-z]+ ?)+$",
} for Milliseconds, Seconds);

/// What a bare number counts, if the schema is that of a duration.
pub fn unit_of(schema: &Json) -> Option<(Duration, &'static str)> {
    match schema["format"].as_str()? {
        "Milliseconds" => Some((Duration::from_millis(1), "milliseconds")),
        "Seconds" => Some((Duration::from_secs(1), "seconds")),
        _ => None,
    }
}

/// Checks text against its schema, and gives it as serde expects it.
pub fn text(text: &str, schema: &Json) -> Result<Json, Problem> {
    fn checked<T: std::str::FromStr<Err = Invalid>>(text: &str) -> Result<String, Invalid> {
        text.parse::<T>().map(|_| text.to_owned())
    }
    let canonical = match (schema["enum"].as_array(), schema["format"].as_str()) {
        (Some(words), _) => word(text.trim(), words.iter().filter_map(Json::as_str).collect()),
        (_, Some("Version")) => word(text.trim(), HttpVersion::ALL.iter().map(|version| version.as_str()).collect()),
        (_, Some("ip")) => {
            let problem = "is not an IP address; write one such as 192.0.2.10 or 2001:db8::10, with no port or prefix";
            text.trim().parse().map(|ip: IpAddr| ip.to_string()).map_err(|_| Invalid::new(text, problem))
        }
        (_, Some("Cidr")) => {
            let network = text.trim().parse().map(|given: IpNetwork| format!("{}/{}", given.network(), given.prefix()));
            network.map_err(|_| Invalid::new(text, "is not a network; write one such as 192.0.2.0/24"))
        }
        (_, Some("Ciphers")) => checked::<Ciphers>(text),
        (_, Some("Codes")) => checked::<crate::model::ExpectedCodes>(text),
        (_, Some("DeviceName")) => checked::<DeviceName>(text),
        (_, Some("HostName")) => checked::<HostName>(text),
        (_, Some("Line")) => checked::<Line>(text),
        (_, Some("Mac")) => checked::<Mac>(text),
        (_, Some("Token")) => checked::<Token>(text),
        (_, Some("UrlPath")) => checked::<UrlPath>(text),
        _ => Ok(text.to_owned()),
    };
    canonical.map(Json::from).map_err(|invalid| Problem::new(invalid.to_string(), ""))
}

fn word(text: &str, words: Vec<&str>) -> Result<String, Invalid> {
    crate::model::place_among(text, &words).map(|place| words[place].to_owned())
}
