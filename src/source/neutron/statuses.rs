//! Which statuses to send after a pass. The server locks a load balancer while it is PENDING, so a status that is never
//! sent locks the tenant out, and one that is sent twice can unlock the next change early.

use std::collections::BTreeSet;

use super::wire::{self, Provisioning};
use crate::engine::View;
use crate::model::{Id, Kind, ObjectRef};

pub const ACTIVE: &str = "ACTIVE";
pub const ERROR: &str = "ERROR";
pub const ONLINE: &str = "ONLINE";
pub const OFFLINE: &str = "OFFLINE";

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Update {
    pub object: ObjectRef,
    pub provisioning: Option<&'static str>,
    pub operating: Option<&'static str>,
}

pub enum Outcome {
    Applied {
        refused: BTreeSet<ObjectRef>,
        down: BTreeSet<Id>,
        /// Whether a load balancer's ERROR is of our making. The server's own, after an L7 policy, is not ours to clear.
        error_is_ours: bool,
    },
    Failed {
        still_serves: bool,
    },
}

pub fn down_members(view: &View) -> BTreeSet<Id> {
    view.members.iter().filter(|(_, health)| health.down).map(|(id, _)| id.clone()).collect()
}

/// In the order to send them: the load balancer, which unlocks the API, comes last.
pub fn plan(lb: &wire::LoadBalancer, outcome: &Outcome) -> Vec<Update> {
    let child_is_awaited =
        lb.objects().any(|(object, status)| object.kind != Kind::LoadBalancer && status.is_awaited());
    let update = |(object, status): (ObjectRef, Provisioning)| {
        let is_root = object.kind == Kind::LoadBalancer;
        let is_good = match outcome {
            _ if status == Provisioning::PendingDelete => return None,
            Outcome::Applied { refused, .. } if refused.contains(&object) => false,
            Outcome::Applied { .. } if status.is_awaited() => true,
            Outcome::Applied { error_is_ours, .. } => {
                let may_recover = if is_root { *error_is_ours } else { object.kind != Kind::Member };
                (status == Provisioning::Error && may_recover).then_some(true)?
            }
            Outcome::Failed { .. } if status.is_awaited() => is_root && child_is_awaited,
            Outcome::Failed { still_serves } => (is_root && !still_serves).then_some(false)?,
        };
        let is_down = matches!(outcome, Outcome::Applied { down, .. } if down.contains(&object.id));
        (is_good || status != Provisioning::Error).then(|| Update {
            provisioning: Some(if is_good { ACTIVE } else { ERROR }),
            operating: (object.kind != Kind::Monitor).then_some(if is_good && !is_down { ONLINE } else { OFFLINE }),
            object,
        })
    };
    lb.objects().filter_map(update).collect()
}

#[cfg(test)]
mod tests {
    use super::super::fixtures;
    use super::Provisioning::*;
    use super::*;

    /// The rich model with these statuses for the load balancer, its first pool and that pool's member.
    fn model([root, pool, member]: [Provisioning; 3]) -> wire::LoadBalancer {
        let mut lb = fixtures::model("rich");
        lb.provisioning_status = root;
        lb.pools[0].provisioning_status = pool;
        lb.pools[0].members[0].provisioning_status = member;
        lb
    }

    #[test]
    fn each_outcome_sends_what_is_due_and_no_more() {
        let pool = model([Active; 3]).pools.remove(0);
        let applied = |refused: &[ObjectRef], down: &[Id], error_is_ours| Outcome::Applied {
            refused: refused.iter().cloned().collect(),
            down: down.iter().cloned().collect(),
            error_is_ours,
        };
        let good = || applied(&[], &[], false);
        let bad_pool = || applied(&[Kind::Pool.of(&pool.id)], &[], false);
        let failed = |still_serves| Outcome::Failed { still_serves };
        let unlocked = "loadbalancer ACTIVE ONLINE";
        let table: [(&str, [Provisioning; 3], Outcome, &[&str]); 13] = [
            ("nothing pending", [Active; 3], good(), &[]),
            (
                "children first",
                [PendingUpdate, PendingCreate, PendingCreate],
                good(),
                &["member ACTIVE ONLINE", "pool ACTIVE ONLINE", unlocked],
            ),
            (
                "a dead member",
                [PendingUpdate, Active, PendingUpdate],
                applied(&[], &[pool.members[0].id.clone()], false),
                &["member ACTIVE OFFLINE", unlocked],
            ),
            ("a refusal", [PendingUpdate, PendingUpdate, Active], bad_pool(), &["pool ERROR OFFLINE", unlocked]),
            ("a refusal is sent once", [Active, Error, Active], bad_pool(), &[]),
            ("a pool recovers, a member waits", [Active, Error, Error], good(), &["pool ACTIVE ONLINE"]),
            ("the server's own ERROR", [Error, Active, Active], good(), &[]),
            ("our own ERROR", [Error, Active, Active], applied(&[], &[], true), &[unlocked]),
            ("a delete is the server's", [PendingDelete, PendingDelete, Active], bad_pool(), &[]),
            ("a failed child", [PendingUpdate, PendingUpdate, Active], failed(true), &["pool ERROR OFFLINE", unlocked]),
            ("a failed root", [PendingCreate, Active, Active], failed(false), &["loadbalancer ERROR OFFLINE"]),
            ("a failed start", [Active; 3], failed(false), &["loadbalancer ERROR OFFLINE"]),
            ("a failed resync", [Active; 3], failed(true), &[]),
        ];
        for (case, statuses, outcome, expected) in table {
            let words = |update: &Update| {
                format!("{} {} {}", update.object.kind, update.provisioning.unwrap(), update.operating.unwrap())
            };
            assert_eq!(plan(&model(statuses), &outcome).iter().map(words).collect::<Vec<_>>(), expected, "{case}");
        }
    }
}
