//! Listeners, pools and their children in the words of Octavia's API, as files and the provider both write them.
//!
//! Each object's type parses it and gives its JSON Schema, so the comments on its fields are what an editor shows. The
//! `Converter` turns one object's own fields into the model's; the source walks the tree and supplies the ids.

mod converter;
mod decode;
pub mod document;
mod layer7;
mod listener;
mod pool;
mod problem;
mod tls;
mod unknown;
mod values;

pub use self::converter::{Content, Converter, Origin};
pub use self::decode::{MAX_PROBLEMS, decode, is_wrapper};
pub use self::layer7::{Action, Policy, Rule};
pub use self::listener::Listener;
pub use self::pool::Pool;
pub use self::problem::{Problem, Route, quoted};
pub use self::values::Cidr;

/// Declares one of Octavia's objects, with the fields that all of them have.
macro_rules! object {
    ($(#[$meta:meta])* pub struct $name:ident { $($fields:tt)* }) => {
        $(#[$meta])*
        #[derive(serde::Deserialize, schemars::JsonSchema)]
        #[serde(deny_unknown_fields)]
        pub struct $name {
            $($fields)*
            /// False keeps the object configured but out of service.
            #[serde(default = "crate::source::spec::enabled")]
            pub admin_state_up: bool,
            /// A note for whoever reads the file.
            #[serde(default, rename = "description")]
            _description: String,
            /// Labels for your own tools.
            #[serde(rename = "tags")]
            _tags: Option<Vec<String>>,
        }
    };
}
pub(crate) use object;

pub fn enabled() -> bool {
    true
}
