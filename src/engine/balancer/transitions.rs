//! Members going down and coming back: when it happened, and a line in the log for it.

use std::collections::BTreeSet;
use std::time::Duration;

use tokio::time::Instant;
use tracing::{info, warn};

use super::Balancer;
use crate::model::{Id, LoadBalancer, MemberHealth, Printable};
use crate::small_map::SmallMap;
use crate::store::HealthChange;

/// So many lines may come at once for one load balancer, and then one after each `PAUSE`.
const BURST: u32 = 20;
const PAUSE: Duration = Duration::from_secs(5);

/// Keeps a large or flapping pool from flooding the log.
#[derive(Default)]
pub struct Ration {
    /// When a whole burst is allowed again.
    restored_at: Option<Instant>,
    unlogged: usize,
}

impl Ration {
    fn allows_a_line(&mut self) -> bool {
        let now = Instant::now();
        let next = self.restored_at.unwrap_or(now).max(now) + PAUSE;
        let is_allowed = next <= now + PAUSE * BURST;
        self.restored_at = if is_allowed { Some(next) } else { self.restored_at };
        is_allowed
    }

    fn allows_a_change(&mut self) -> bool {
        let is_allowed = self.unlogged == 0 && self.allows_a_line();
        self.unlogged += usize::from(!is_allowed);
        is_allowed
    }
}

impl Balancer {
    /// Compares the members as just observed with the record, and with the observation `before`.
    pub(super) fn note_transitions(&mut self, lb: &LoadBalancer, before: &SmallMap<Id, MemberHealth>) {
        let (mut checked, mut down) = (BTreeSet::new(), 0);
        let pools = lb.serving_pools().filter(|pool| pool.enabled_monitor().is_some());
        for member in pools.flat_map(|pool| &pool.members).filter(|member| member.admin_state_up) {
            let id = &member.id;
            checked.insert(id);
            let Some(health) = self.members.get(id).filter(|health| !health.is_untried) else { continue };
            down += usize::from(health.down);
            let has_turned = self.record.health_changes.get(id).is_some_and(|last| last.down) != health.down;
            // It fell and rose, or rose and fell, between two polls.
            let has_flapped =
                before.get(id).is_some_and(|it| it.down == health.down && !it.is_untried && it.falls < health.falls);
            if !has_turned && !has_flapped {
                continue;
            }
            if self.ration.allows_a_change() {
                let why = Printable(health.last_check.as_deref().unwrap_or("it was so when haproxy started"));
                match (health.down, has_turned) {
                    (true, true) => warn!("member {id} is down: {why}"),
                    (false, true) => info!("member {id} is up: {why}"),
                    (true, false) => warn!("member {id} was up for a moment, and is down: {why}"),
                    (false, false) => warn!("member {id} was down for a moment, and is up: {why}"),
                }
            }
            let at = jiff::Timestamp::now().as_second().saturating_sub(health.seconds_since_change.into());
            let change = HealthChange { down: health.down, at };
            self.edit_record().health_changes.insert(id.clone(), change);
        }
        if self.record.health_changes.keys().any(|id| !checked.contains(id)) {
            self.edit_record().health_changes.retain(|id, _| checked.contains(id));
        }
        if self.ration.unlogged > 0 && self.ration.allows_a_line() {
            let (unlogged, all) = (std::mem::take(&mut self.ration.unlogged), checked.len());
            warn!("members went down or came up {unlogged} more times; {down} of {all} are down now");
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_burst_is_logged_and_then_a_line_after_each_pause() {
        let mut ration = Ration::default();
        assert_eq!((0..100).filter(|_| ration.allows_a_change()).count(), BURST as usize);
        tokio::time::sleep(PAUSE).await;
        assert!(!ration.allows_a_change(), "the summary comes first");
        assert_eq!((ration.unlogged, ration.allows_a_line(), ration.allows_a_line()), (81, true, false));
    }
}
