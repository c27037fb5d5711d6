//! What is wrong with one field of one object.

use std::fmt;

use super::{Id, Kind, ObjectRef};

/// haproxy keeps times as milliseconds in 31 bits.
pub(super) const LONGEST_MILLISECONDS: u32 = i32::MAX as u32;

#[derive(Clone, Debug, PartialEq, Eq, derive_more::Display)]
#[display("{field}: {reason}")]
pub struct Fault {
    pub object: ObjectRef,
    /// The field at fault, by its name in Octavia's API.
    pub field: &'static str,
    /// The cause and, where there is one, the remedy.
    pub reason: String,
}

/// Collects the faults of one object.
pub(super) struct Judge<'a> {
    object: ObjectRef,
    found: &'a mut Vec<Fault>,
}

impl<'a> Judge<'a> {
    pub fn new(found: &'a mut Vec<Fault>, kind: Kind, id: &Id) -> Self {
        Self { object: kind.of(id), found }
    }

    pub fn require(&mut self, holds: bool, field: &'static str, reason: impl fmt::Display) {
        if !holds {
            self.found.push(Fault { object: self.object.clone(), field, reason: reason.to_string() });
        }
    }
}
