//! Deleted, moved, or neither?
//!
//! `get_ready_devices` omits what is in ERROR, disabled or being deleted, is empty for a host whose agent row was
//! deleted or renamed, and models carry no host. So being unlisted proves nothing by itself.

use serde::{Deserialize, Serialize};

/// What `get_loadbalancer` answered. Any failure but "not found" is no evidence at all.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Found {
    No,
    Listable,
    /// In ERROR, disabled or PENDING_DELETE.
    NeverListed,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Claim {
    /// Listed, or cast to this host.
    Ours,
    Unlisted,
    /// Before the model was fetched and after, with no cast between.
    UnlistedTwice,
}

/// What has happened to this agent's row since the load balancer was last known to be ours.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Doubt {
    /// The server took us for dead, and may have moved our load balancers.
    Revived,
    /// The row is new, or `host` has changed.
    NewRow,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verdict {
    Deleted,
    Moved,
    Ours,
    /// Probably ours: converge and report, and look again at each resync.
    Presumed,
    LookAgain,
    BindingLost,
    Unexplained,
}

pub fn verdict(found: Found, claim: Claim, doubt: Option<Doubt>) -> Verdict {
    match (found, claim, doubt) {
        (Found::No, _, _) => Verdict::Deleted,
        (_, Claim::Ours, _) => Verdict::Ours,
        (_, _, Some(Doubt::NewRow)) => Verdict::BindingLost,
        (Found::NeverListed, _, _) => Verdict::Presumed,
        (Found::Listable, Claim::Unlisted, _) => Verdict::LookAgain,
        (Found::Listable, Claim::UnlistedTwice, Some(Doubt::Revived)) => Verdict::Moved,
        (Found::Listable, Claim::UnlistedTwice, None) => Verdict::Unexplained,
    }
}

#[cfg(test)]
mod tests {
    use super::Verdict::*;
    use super::*;

    #[test]
    fn every_combination_of_evidence_has_its_verdict() {
        // The columns: no doubt, revived, new row.
        let table = [
            (Found::No, Claim::Ours, [Deleted, Deleted, Deleted]),
            (Found::No, Claim::Unlisted, [Deleted, Deleted, Deleted]),
            (Found::No, Claim::UnlistedTwice, [Deleted, Deleted, Deleted]),
            (Found::Listable, Claim::Ours, [Ours, Ours, Ours]),
            (Found::Listable, Claim::Unlisted, [LookAgain, LookAgain, BindingLost]),
            (Found::Listable, Claim::UnlistedTwice, [Unexplained, Moved, BindingLost]),
            (Found::NeverListed, Claim::Ours, [Ours, Ours, Ours]),
            (Found::NeverListed, Claim::Unlisted, [Presumed, Presumed, BindingLost]),
            (Found::NeverListed, Claim::UnlistedTwice, [Presumed, Presumed, BindingLost]),
        ];
        for (found, claim, expected) in table {
            let verdicts = [None, Some(Doubt::Revived), Some(Doubt::NewRow)].map(|doubt| verdict(found, claim, doubt));
            assert_eq!(verdicts, expected, "{found:?} and {claim:?}");
        }
    }
}
