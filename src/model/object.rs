//! Naming one object of the tree.

use std::fmt;

use serde::{Deserialize, Serialize};

use super::Id;

super::keywords!(
    /// Sorts children before their parents, the order in which statuses are reported.
    Kind {
        Rule = "l7rule",
        Policy = "l7policy",
        Member = "member",
        Monitor = "healthmonitor",
        Pool = "pool",
        Listener = "listener",
        LoadBalancer = "loadbalancer",
    }
);

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct ObjectRef {
    pub kind: Kind,
    pub id: Id,
}

impl Kind {
    pub fn of(self, id: &Id) -> ObjectRef {
        ObjectRef { kind: self, id: id.clone() }
    }
}

impl fmt::Display for ObjectRef {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {}", self.kind, self.id)
    }
}
