//! Finds the pools in which every request fails to reach a member, whatever the checks say, or without any. Pure.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use tokio::time::Instant;

use super::config::names::pool_of;
use super::stats::{Outcomes, State, Stats};
use crate::model::Id;
use crate::small_map::SmallMap;

/// With no further request, nothing would show that the members are back.
const REMEMBERED: Duration = Duration::from_secs(60);

/// Of one process.
#[derive(Default)]
pub struct Failures {
    pools: SmallMap<String, Seen>,
}

struct Seen {
    outcomes: Outcomes,
    /// How many of its servers were up and how often any had fallen, unless they have changed since.
    up: Option<(usize, u64)>,
    failed_at: Option<Instant>,
}

impl Failures {
    /// `is_new` is false for an adopted process, whose first reading covers an unknown time.
    pub fn note(&mut self, stats: &Stats, is_new: bool) {
        let mut now = BTreeMap::<&str, (Outcomes, (usize, u64))>::new();
        for (backend, outcomes) in &stats.backends {
            let (sum, _) = now.entry(pool_of(backend)).or_default();
            (sum.ended, sum.unconnected) =
                (sum.ended.saturating_add(outcomes.ended), sum.unconnected.saturating_add(outcomes.unconnected));
        }
        for server in &stats.servers {
            let (_, (up, falls)) = now.entry(pool_of(&server.backend)).or_default();
            (*up, *falls) = (*up + usize::from(server.state == State::Up), falls.saturating_add(server.falls));
        }
        let judge = |(pool, (outcomes, up)): (&str, (Outcomes, (usize, u64)))| {
            let start =
                Seen { outcomes: if is_new { Outcomes::default() } else { outcomes }, up: Some(up), failed_at: None };
            let before = self.pools.get(pool).unwrap_or(&start);
            let ended = outcomes.ended.saturating_sub(before.outcomes.ended);
            let unconnected = outcomes.unconnected.saturating_sub(before.outcomes.unconnected);
            let failed_at = match ended {
                // These failures were other members'.
                _ if before.up != Some(up) => None,
                0 => before.failed_at,
                _ => (unconnected >= ended).then(Instant::now),
            };
            (pool.to_owned(), Seen { outcomes, up: Some(up), failed_at })
        };
        self.pools = now.into_iter().map(judge).collect();
    }

    pub fn pools(&self) -> BTreeSet<Id> {
        let failing = self.pools.iter().filter(|(_, seen)| seen.failed_at.is_some_and(|at| at.elapsed() < REMEMBERED));
        failing.filter_map(|(pool, _)| pool.parse().ok()).collect()
    }

    /// The members have changed, so neither the last reading nor the next says anything of them.
    pub fn forgive(&mut self) {
        self.pools.values_mut().for_each(|seen| (seen.up, seen.failed_at) = (None, None));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn failures_while_a_member_was_out_between_two_readings_do_not_count() {
        let mut failures = Failures::default();
        for count in 0..2 {
            let rows = format!("web,m,2,UP,,,{count}\nweb,BACKEND,1,UP,{count},{count},");
            failures.note(&Stats::parse(&format!("# pxname,svname,type,status,stot,econ,chkdown\n{rows}")), true);
        }
        assert!(failures.pools().is_empty());
    }

    #[tokio::test(start_paused = true)]
    async fn a_pool_fails_from_a_reading_with_only_failures_until_a_success_or_a_minute() {
        let mut failures = Failures::default();
        let mut is_failing_after = |total, unconnected, status| {
            let csv = format!(
                "# pxname,svname,type,status,stot,econ\nweb,m,2,{status},,\nweb,BACKEND,1,UP,{total},{unconnected}"
            );
            failures.note(&Stats::parse(&csv), false);
            !failures.pools().is_empty()
        };
        assert!(!is_failing_after(5, 5, "UP"), "before it was adopted");
        assert!(!is_failing_after(9, 8, "UP"), "one succeeded");
        assert!(is_failing_after(11, 10, "UP") && is_failing_after(11, 10, "UP"));
        assert!(!is_failing_after(12, 10, "UP"));
        assert!(!is_failing_after(13, 11, "DOWN") && !is_failing_after(14, 12, "UP"), "while it was out");
        assert!(is_failing_after(15, 13, "UP"));
        tokio::time::sleep(REMEMBERED).await;
        assert!(!is_failing_after(15, 13, "UP"));
    }
}
