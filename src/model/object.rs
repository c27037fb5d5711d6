//! Naming one object of the tree.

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

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize, derive_more::Display)]
#[display("{kind} {id}")]
pub struct ObjectRef {
    pub kind: Kind,
    pub id: Id,
}

impl Kind {
    pub fn of(self, id: &Id) -> ObjectRef {
        ObjectRef { kind: self, id: id.clone() }
    }
}
