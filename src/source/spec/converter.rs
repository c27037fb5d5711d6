//! What the conversion of every object shares: problems, and references to pools and certificates.

use std::collections::HashMap;

use super::problem::{Problem, Route, quoted};
use super::values::ContainerParts;
use crate::certs::{BadCertificate, Part};
use crate::model::{Id, Identity};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Origin {
    /// A person wrote it, who should hear of a field that has no effect, and who gets Octavia's defaults for TLS.
    File,
    /// Octavia has filled in its defaults, and keeps fields that an update has made meaningless.
    Api,
}

/// What a reference is expected to lead to.
#[derive(Clone, Copy)]
pub enum Content {
    Identity,
    Trust,
}

type Read<'a> = &'a mut dyn FnMut(&str, Content) -> Result<Vec<u8>, Problem>;

/// A result is good only if no problem was noted on the way to it.
pub struct Converter<'a> {
    pub(super) origin: Origin,
    pub(super) read: Read<'a>,
    /// Opening a key can be slow, and any number of listeners may name the same one.
    pub(super) identities: HashMap<ContainerParts, Result<Identity, (Part, BadCertificate)>>,
    /// By what listeners and policies call them.
    pub pools: HashMap<String, Id>,
    pub problems: Vec<Problem>,
}

impl<'a> Converter<'a> {
    pub fn new(origin: Origin, read: Read<'a>) -> Self {
        Self { origin, read, identities: HashMap::new(), pools: HashMap::new(), problems: Vec::new() }
    }

    pub fn note(&mut self, at: &Route, problem: Problem) {
        self.problems.push(problem.in_field(at));
    }

    pub fn refuse<T>(&mut self, at: &Route, cause: impl Into<String>, remedy: impl Into<String>) -> Option<T> {
        self.note(at, Problem::new(cause, remedy));
        None
    }

    /// In a file, each of `fields` that is given is refused, because it `needs` something to have any effect.
    pub fn refuse_given(&mut self, at: &Route, needs: &str, fields: &[(&str, bool)]) {
        if self.origin == Origin::File {
            self.refuse_unmet(at, needs, fields);
        }
    }

    /// The same from any origin, for fields that promise a protection.
    pub fn refuse_unmet(&mut self, at: &Route, needs: &str, fields: &[(&str, bool)]) {
        for (field, _) in fields.iter().filter(|(_, given)| *given) {
            let problem = Problem::new(format!("has no effect without {needs}"), "remove it, or set that");
            self.note(&at.field(field), problem);
        }
    }

    pub(super) fn pool_named(&mut self, at: &Route, name: &str) -> Option<Id> {
        if let Some(id) = self.pools.get(name) {
            return Some(id.clone());
        }
        let mut names: Vec<_> = self.pools.keys().take(11).map(|name| quoted(name)).collect();
        names.sort();
        let remedy = match names.len() {
            0 => "add it under pools".to_owned(),
            1..=10 => format!("add it under pools, or name one of {}", names.join(", ")),
            _ => "add it under pools, or name one that is there".to_owned(),
        };
        self.refuse(at, format!("there is no pool named {}", quoted(name)), remedy)
    }
}
