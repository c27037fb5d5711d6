//! The single values of the spec.

use std::borrow::Cow;
use std::fmt;
use std::net::IpAddr;
use std::num::NonZeroU16;
use std::str::FromStr;

use ipnetwork::IpNetwork;
use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::Deserialize;
use serde::de::{self, Deserializer, MapAccess, Visitor};

use crate::model::{self, Invalid, Keyword};

/// Gives a type a schema that is written out where the type is used.
macro_rules! inline_schema {
    ($name:literal, |$generator:pat_param| $schema:expr) => {
        fn inline_schema() -> bool {
            true
        }

        fn schema_name() -> Cow<'static, str> {
            $name.into()
        }

        fn schema_id() -> Cow<'static, str> {
            std::any::type_name::<Self>().into()
        }

        fn json_schema($generator: &mut SchemaGenerator) -> Schema {
            $schema
        }
    };
}

/// One of a fixed set of words, in any letter case.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Word<T>(pub T);

impl<'de, T: Keyword> Deserialize<'de> for Word<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        T::parse(String::deserialize(deserializer)?.trim()).map(Self).map_err(de::Error::custom)
    }
}

impl<T: Keyword> JsonSchema for Word<T> {
    inline_schema!("Word", |_| {
        let words: Vec<_> = T::ALL.iter().map(|word| word.as_str()).collect();
        json_schema!({ "type": "string", "enum": words })
    });
}

/// Text that has become a checked type.
pub struct Parsed<T>(pub T);

pub trait FromText: Sized {
    fn from_text(text: &str) -> Result<Self, Invalid>;
}

macro_rules! parsed_by_the_model {
    ($($type:ident),*) => {$(
        impl FromText for model::$type {
            fn from_text(text: &str) -> Result<Self, Invalid> {
                text.parse()
            }
        }
    )*};
}
parsed_by_the_model!(Ciphers, DeviceName, ExpectedCodes, HostName, Line, Mac, Token, UrlPath);

impl FromText for IpAddr {
    fn from_text(text: &str) -> Result<Self, Invalid> {
        let problem = "is not an IP address; write one such as 192.0.2.10 or 2001:db8::10, with no port or prefix";
        text.trim().parse().map_err(|_| Invalid::new(text, problem))
    }
}

/// A network, with its host bits cleared. An address alone is a network of one.
#[derive(Clone, Copy)]
pub struct Cidr(pub IpNetwork);

impl FromText for Cidr {
    fn from_text(text: &str) -> Result<Self, Invalid> {
        let network =
            IpNetwork::from_str(text.trim()).and_then(|given| IpNetwork::new(given.network(), given.prefix()));
        network.map(Self).map_err(|_| Invalid::new(text, "is not a network; write one such as 192.0.2.0/24"))
    }
}

impl<'de, T: FromText> Deserialize<'de> for Parsed<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        T::from_text(&String::deserialize(deserializer)?).map(Self).map_err(de::Error::custom)
    }
}

impl<T> JsonSchema for Parsed<T> {
    // Text such as `expected_codes: 200` or `value: true` needs no quotes.
    inline_schema!("Text", |_| json_schema!({ "type": ["string", "number", "boolean"] }));
}

#[derive(Clone, Copy)]
pub struct PortNumber(pub NonZeroU16);

impl<'de> Deserialize<'de> for PortNumber {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let number = i64::deserialize(deserializer)?;
        let port = u16::try_from(number).ok().and_then(NonZeroU16::new);
        port.map(Self).ok_or_else(|| de::Error::custom(format!("{number} is not a port; write one from 1 to 65535")))
    }
}

impl JsonSchema for PortNumber {
    inline_schema!("Port", |generator| NonZeroU16::json_schema(generator));
}

/// A certificate with its key: the name of one file, or the parts.
pub struct Container(pub ContainerParts);

/// A certificate whose parts are in several files, or whose key is encrypted.
#[derive(Default, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct ContainerParts {
    /// A PEM or PKCS#12 file.
    pub certificate: String,
    /// A PEM file, if `certificate` does not hold the key.
    pub private_key: Option<String>,
    /// A PEM file, if `certificate` does not hold the chain.
    pub intermediates: Option<String>,
    /// A file whose first line decrypts the key.
    pub passphrase_file: Option<String>,
}

impl<'de> Deserialize<'de> for Container {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        struct NameOrParts;

        impl<'de> Visitor<'de> for NameOrParts {
            type Value = ContainerParts;

            fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str("a file's name")
            }

            fn visit_str<E>(self, name: &str) -> Result<ContainerParts, E> {
                Ok(ContainerParts { certificate: name.to_owned(), ..ContainerParts::default() })
            }

            fn visit_map<A: MapAccess<'de>>(self, map: A) -> Result<ContainerParts, A::Error> {
                ContainerParts::deserialize(de::value::MapAccessDeserializer::new(map))
            }
        }

        deserializer.deserialize_any(NameOrParts).map(Self)
    }
}

impl JsonSchema for Container {
    inline_schema!("Container", |generator| {
        json_schema!({ "anyOf": [{ "type": "string" }, generator.subschema_for::<ContainerParts>()] })
    });
}
