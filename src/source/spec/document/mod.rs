//! From YAML or JSON to the spec's types, by way of a tree.
//!
//! serde-saphyr could fill the types itself, but it stops at the first fault and knows one spelling of each field.

mod decode;
mod read;
mod tree;

pub use decode::decode;
pub use read::{MAX_BYTES, Syntax, parse};
