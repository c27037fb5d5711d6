//! The agent's own probes, and which members they keep from traffic.

use std::collections::BTreeSet;
use std::time::Duration;

use super::Balancer;
use crate::engine::Shared;
use crate::health::{Probes, Tally, longest_first_check};
use crate::model::{Id, LoadBalancer, Member, MemberHealth, Pool, PoolProtocol};
use crate::net::Namespace;
use crate::small_map::SmallMap;
use crate::store::Record;
use crate::task::Wake;
use crate::udp;

/// How long a change waits for first verdicts. It allows for one lost request for a neighbour's address.
const USUAL_WAIT: Duration = Duration::from_millis(1250);
/// The most that it waits for a pool that would be left with no member.
const LONGEST_WAIT: Duration = Duration::from_secs(30);
/// Other builds are waiting for their turn, so this is only for the members that answer at once.
const WAIT_IN_A_BUILD: Duration = Duration::from_millis(10);

type Health = SmallMap<Id, MemberHealth>;

/// Probes that go on from the record, if the namespace that it speaks of is still there.
pub(super) fn resume(wake: Wake, record: &Record, namespace: Option<&Namespace>) -> Probes {
    let Record { probed_down, never_passed, .. } = record;
    let tally = |id: &Id| (id.clone(), Tally::remembered(probed_down.contains(id), never_passed.contains(id)));
    let remembered = probed_down.iter().chain(never_passed).map(tally).collect();
    Probes::new(wake, udp::is_refusing, namespace.map(Namespace::identity), remembered)
}

impl Balancer {
    /// As `probe`, for a model that is about to replace the recorded one. It waits for the members that join.
    pub(super) async fn probe_for_change(&mut self, namespace: &Namespace, lb: &LoadBalancer) -> BTreeSet<Id> {
        let (is_built, recorded) = (self.probes.has_served_from(namespace), self.record.model.clone());
        let old = recorded.as_deref().map(|model| &model.load_balancer);
        old.inspect(|old| self.probes.converge(namespace, old));
        let old = old.filter(|_| is_built);
        let serving = old.into_iter().flat_map(LoadBalancer::serving_pools).flat_map(enabled);
        let serving: BTreeSet<_> = serving.map(|member| (&member.id, member.endpoint())).collect();
        self.probes.begin_change(namespace, lb, |member| {
            let health = || self.members.get(&member.id).cloned().unwrap_or_default();
            serving.contains(&(&member.id, member.endpoint())).then(health)
        });
        let patience = |health: &Health| match old {
            Some(old) => if_untried(health, USUAL_WAIT).max(wait_for_successors(old, &self.members, lb, health)),
            None => if_untried(health, WAIT_IN_A_BUILD),
        };
        self.probes.wait(patience).await;
        self.note_verdicts()
    }

    /// The rest of a first build's wait for verdicts, once its turn is over.
    pub(super) async fn admit_first_members(&mut self, shared: &Shared) {
        if self.record.never_passed.iter().any(|member| !self.record.probed_down.contains(member)) {
            self.probes.wait(|health| if_untried(health, USUAL_WAIT)).await;
            Box::pin(self.tend(shared)).await;
        }
    }

    /// Runs the probes that the recorded model asks for, and gives the members that must get no traffic.
    pub(super) fn probe(&mut self, namespace: &Namespace, lb: &LoadBalancer) -> BTreeSet<Id> {
        self.probes.converge(namespace, lb);
        self.note_verdicts()
    }

    fn note_verdicts(&mut self) -> BTreeSet<Id> {
        let tallies = self.probes.tallies();
        let those = |are: fn(&Tally) -> bool| -> Vec<Id> {
            tallies.iter().filter(|(_, tally)| are(tally)).map(|(member, _)| member.clone()).collect()
        };
        let (failed, joining) = (those(|it| it.health.down && !it.health.is_untried), those(|it| it.is_joining));
        if (&failed, &joining) != (&self.record.probed_down, &self.record.never_passed) {
            let record = self.edit_record();
            (record.probed_down, record.never_passed) = (failed, joining);
        }
        those(|it| it.health.down).into_iter().collect()
    }
}

fn enabled(pool: &Pool) -> impl Iterator<Item = &Member> {
    pool.members.iter().filter(|member| member.admin_state_up)
}

fn if_untried(health: &Health, wait: Duration) -> Duration {
    if health.values().any(|member| member.is_untried) { wait } else { Duration::ZERO }
}

/// How long first checks may take where a listener has a member now, and would have none without their verdicts.
fn wait_for_successors(old: &LoadBalancer, old_health: &Health, new: &LoadBalancer, health: &Health) -> Duration {
    // UDP cannot cross between address families, so each needs a member of its own.
    let families = |pool: &Pool, health: &Health, counts: fn(&MemberHealth) -> bool| -> BTreeSet<bool> {
        let counts = |member: &&Member| counts(health.get(&member.id).unwrap_or(&MemberHealth::default()));
        let members = enabled(pool).filter(|member| member.weight > 0).filter(counts);
        members.map(|member| pool.protocol == PoolProtocol::Udp && member.address.is_ipv6()).collect()
    };
    let wait = |pool: &Pool| {
        let ports: Vec<_> =
            new.open_listeners().filter(|it| it.pool_ids().any(|id| *id == pool.id)).map(|it| it.port).collect();
        // The listener may have had another pool.
        let earlier = old.open_listeners().filter(|it| ports.contains(&it.port)).flat_map(|it| it.pool_ids());
        let earlier = earlier.filter_map(|id| old.pool(id)).filter(|pool| pool.admin_state_up);
        let mut served = earlier.flat_map(|pool| families(pool, old_health, |it| !it.down));
        let (up, untried) = (families(pool, health, |it| !it.down), families(pool, health, |it| it.is_untried));
        let is_at_risk = served.any(|family| untried.contains(&family) && !up.contains(&family));
        pool.monitor.as_ref().filter(|_| is_at_risk).map(longest_first_check)
    };
    let longest = new.serving_pools().filter(|pool| pool.is_probed_by_agent()).filter_map(wait).max();
    // A check that takes all of its timeout ends just after it.
    longest.map_or(Duration::ZERO, |timeout| (timeout + USUAL_WAIT).min(LONGEST_WAIT))
}
