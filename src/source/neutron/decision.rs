//! What to do with a load balancer once its model is fetched, and whether its statuses may be sent. Pure.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use super::inbox::CastTime;
use super::ownership::Verdict;
use crate::model::ObjectRef;

/// How long the server may take from locking a load balancer to casting the change.
pub const CAST_GRACE: Duration = Duration::from_secs(5);

/// What this host has of the load balancer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Local {
    Nothing,
    Recorded,
    Built,
}

#[derive(Clone, Copy, Debug)]
pub struct Facts {
    pub verdict: Verdict,
    pub local: Local,
    pub is_withdrawn: bool,
    /// Enabled and in ERROR. The server does not list such a one, but it is still meant to serve.
    pub is_in_error: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Decision {
    Remove,
    /// And send its statuses. Only a port that is certainly ours is bound.
    Serve {
        binds_port: bool,
    },
    /// It is not to be served here, so a change to it has nothing to wait for: only send its statuses.
    Acknowledge,
    /// It may be another host's by now. Keep it as it is, tell the operator why, and tell the server nothing.
    Orphan {
        why: &'static str,
    },
}

pub fn decide(Facts { verdict, local, is_withdrawn, is_in_error }: Facts) -> Decision {
    match (verdict, local) {
        (Verdict::Deleted | Verdict::Moved, _) => Decision::Remove,
        (Verdict::Ours | Verdict::Presumed, _) if is_withdrawn => Decision::Acknowledge,
        (Verdict::Ours, _) => Decision::Serve { binds_port: true },
        (Verdict::Presumed, Local::Built) => Decision::Serve { binds_port: false },
        (Verdict::Presumed, Local::Recorded) if is_in_error => Decision::Serve { binds_port: false },
        (Verdict::Presumed, _) => Decision::Acknowledge,
        (_, Local::Nothing) => Decision::Remove,
        (Verdict::BindingLost, _) => {
            Decision::Orphan { why: "the server has lost its binding to this host, whose agent was deleted or renamed" }
        }
        (Verdict::Unexplained | Verdict::LookAgain, _) => {
            Decision::Orphan { why: "the server no longer lists it on this host" }
        }
    }
}

/// Objects that are PENDING with no cast to explain it.
///
/// The server locks, writes and casts in three steps, so without the cast we may have fetched between the first two,
/// and the model may lack the change. If nothing has moved after a while, the cast was lost.
#[derive(Debug, PartialEq)]
pub struct Unexplained {
    pub since: Instant,
    pending: BTreeSet<ObjectRef>,
    last_cast: Option<CastTime>,
}

impl Unexplained {
    /// `None` if the model can be taken to hold the change that it is PENDING for.
    pub fn after(
        before: Option<Self>,
        pending: BTreeSet<ObjectRef>,
        awaited: &BTreeSet<ObjectRef>,
        last_cast: Option<CastTime>,
        now: Instant,
    ) -> Option<Self> {
        let is_explained = pending.is_empty() || !pending.is_disjoint(awaited);
        let same = before.filter(|before| before.pending == pending && before.last_cast == last_cast);
        let since = same.map_or(now, |same| same.since);
        (!is_explained && now - since < CAST_GRACE).then_some(Self { since, pending, last_cast })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::Kind;
    use crate::model::example::id;

    #[test]
    fn every_combination_of_facts_has_its_decision() {
        // The columns: nothing here, recorded, built. Remove, Bind and serve, Serve, Acknowledge or Orphan.
        let table = [
            (Verdict::Deleted, ["RRR", "RRR", "RRR"]),
            (Verdict::Moved, ["RRR", "RRR", "RRR"]),
            (Verdict::Ours, ["BBB", "BBB", "AAA"]),
            (Verdict::Presumed, ["AAS", "ASS", "AAA"]),
            (Verdict::BindingLost, ["ROO", "ROO", "ROO"]),
            (Verdict::Unexplained, ["ROO", "ROO", "ROO"]),
        ];
        for (verdict, expected) in table {
            let row = |(is_in_error, is_withdrawn)| -> String {
                let letter = |local| match decide(Facts { verdict, local, is_withdrawn, is_in_error }) {
                    Decision::Remove => 'R',
                    Decision::Serve { binds_port: true } => 'B',
                    Decision::Serve { binds_port: false } => 'S',
                    Decision::Acknowledge => 'A',
                    Decision::Orphan { .. } => 'O',
                };
                [Local::Nothing, Local::Recorded, Local::Built].map(letter).iter().collect()
            };
            assert_eq!([(false, false), (true, false), (true, true)].map(row), expected, "{verdict:?}");
        }
    }

    #[test]
    fn a_pending_model_is_believed_with_its_cast_or_once_it_has_stood_still() {
        let (start, none) = (Instant::now(), BTreeSet::new());
        let pending = |name| BTreeSet::from([Kind::Pool.of(&id(name))]);
        let first = || Unexplained::after(None, pending("a"), &none, None, start);
        let since = |name, awaited, cast, wait| {
            Unexplained::after(first(), pending(name), awaited, cast, start + wait).map(|it| it.since - start)
        };
        let (a, cast) = (pending("a"), Some(CastTime { at: start, is_fresh: true }));
        assert_eq!(since("a", &a, None, Duration::ZERO), None);
        assert_eq!(since("a", &none, None, CAST_GRACE / 2), Some(Duration::ZERO));
        assert_eq!(since("a", &none, None, CAST_GRACE), None);
        assert_eq!(since("b", &none, None, CAST_GRACE), Some(CAST_GRACE));
        assert_eq!(since("a", &none, cast, CAST_GRACE), Some(CAST_GRACE));
    }
}
