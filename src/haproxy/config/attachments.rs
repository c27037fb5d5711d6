//! The files that a configuration names.

use std::collections::BTreeMap;

use super::names::{LIST_DIRECTORY, List, TLS_DIRECTORY};
use crate::digest::sha256;

/// Each is named for its content. So a change to one shows in the configuration, and never overwrites a file that the
/// last good configuration needs.
#[derive(Default)]
pub struct Attachments {
    /// By path, from the load balancer's directory.
    pub contents: BTreeMap<String, Vec<u8>>,
}

impl Attachments {
    /// Gives its name within `TLS_DIRECTORY`, which starts with `stem`.
    pub fn add_tls(&mut self, stem: &str, extension: &str, content: String) -> String {
        let name = format!("{stem}{}.{extension}", fingerprint(content.as_bytes()));
        self.contents.insert(format!("{TLS_DIRECTORY}/{name}"), content.into());
        name
    }

    /// Gives its path.
    pub fn add_list(&mut self, list: List, content: String) -> String {
        let path = format!("{LIST_DIRECTORY}/{list}.{}", fingerprint(content.as_bytes()));
        self.contents.insert(path.clone(), content.into());
        path
    }
}

/// The part of a file's name that stands for its content.
pub fn fingerprint(content: &[u8]) -> String {
    hex::encode(&sha256(content)[..16])
}
