//! The probes that haproxy cannot make: PING, and every check of a UDP pool.

mod check;
mod probe;
mod tally;
mod turns;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::Notify;

pub use self::check::longest_first_check;
use self::check::{Subject, Witness};
use self::probe::Probe;
pub use self::tally::Tally;
use self::turns::Turns;
use crate::model::{Id, LoadBalancer, Member, MemberHealth};
use crate::net::{Identity, Namespace};
use crate::small_map::SmallMap;
use crate::task::Wake;

/// The probes of one load balancer, a task for each member. Dropping it stops them.
pub struct Probes {
    on_change: Wake,
    changed: Arc<Notify>,
    witness: Witness,
    turns: Arc<Turns>,
    /// Where the members have been served from. In any other namespace they all join afresh.
    namespace: Option<Identity>,
    by_member: BTreeMap<Id, Arc<Probe>>,
    /// Those of the model before a change, which a rollback takes up again.
    before_change: Option<BTreeMap<Id, Arc<Probe>>>,
    /// The members that an earlier agent kept from traffic. They stand in for the probes until the first `converge`.
    remembered: BTreeMap<Id, Tally>,
}

impl Probes {
    /// `on_change` is called whenever a member goes down, comes up or has its first verdict.
    pub fn new(
        on_change: Wake,
        witness: Witness,
        namespace: Option<Identity>,
        remembered: BTreeMap<Id, Tally>,
    ) -> Self {
        let changed = Arc::<Notify>::default();
        let notified = Arc::clone(&changed);
        let on_change = Arc::new(move || {
            notified.notify_waiters();
            on_change();
        });
        Self {
            on_change,
            changed,
            witness,
            turns: Arc::default(),
            namespace,
            by_member: BTreeMap::new(),
            before_change: None,
            remembered,
        }
    }

    pub fn has_served_from(&self, namespace: &Namespace) -> bool {
        self.namespace == Some(namespace.identity())
    }

    /// Starts and stops probes to match the model that is in service.
    pub fn converge(&mut self, namespace: &Namespace, lb: &LoadBalancer) {
        let (remembered, has_served) = (std::mem::take(&mut self.remembered), self.has_served_from(namespace));
        let first_tally = |member: &Member| match remembered.get(&member.id) {
            _ if !has_served => Tally::untried(),
            Some(tally) => tally.clone(),
            None => Tally::new(MemberHealth::default()),
        };
        let before_change = self.before_change.take();
        self.by_member = self.probes_for(namespace, lb, before_change.as_ref().unwrap_or(&self.by_member), first_tally);
        self.namespace = Some(namespace.identity());
    }

    /// Starts the probes of a model that is to replace the one in service. `serving` gives the health of a member that
    /// stays. Any other joins, and is down until it has passed a check.
    pub fn begin_change(
        &mut self,
        namespace: &Namespace,
        lb: &LoadBalancer,
        serving: impl Fn(&Member) -> Option<MemberHealth>,
    ) {
        let first_tally = |member: &Member| serving(member).map_or_else(Tally::untried, Tally::new);
        let wanted = self.probes_for(namespace, lb, &self.by_member, first_tally);
        self.before_change = Some(std::mem::replace(&mut self.by_member, wanted));
        (self.namespace, self.remembered) = (Some(namespace.identity()), BTreeMap::new());
    }

    /// The change has taken effect. Without this, the next `converge` rolls it back.
    pub fn end_change(&mut self) {
        self.before_change = None;
    }

    fn probes_for(
        &self,
        namespace: &Namespace,
        lb: &LoadBalancer,
        running: &BTreeMap<Id, Arc<Probe>>,
        first_tally: impl Fn(&Member) -> Tally,
    ) -> BTreeMap<Id, Arc<Probe>> {
        let mut probes = BTreeMap::new();
        for pool in lb.serving_pools().filter(|pool| pool.is_probed_by_agent()) {
            let Some(monitor) = pool.monitor.clone().map(Arc::new) else { continue };
            for member in pool.members.iter().filter(|member| member.admin_state_up) {
                let (endpoint, service) = (member.monitor_endpoint(), member.endpoint());
                let subject = Subject {
                    namespace: namespace.clone(),
                    endpoint,
                    service,
                    witness: self.witness,
                    turns: self.turns.clone(),
                };
                // What was found at another address says nothing of this one.
                let earlier = running.get(&member.id).filter(|probe| {
                    probe.subject.service == service && probe.subject.namespace.identity() == namespace.identity()
                });
                let probe = match earlier {
                    Some(probe) if probe.continues_as(&subject, &monitor) => Arc::clone(probe),
                    _ => {
                        let tally = earlier.map_or_else(|| first_tally(member), |probe| probe.tally());
                        let (monitor, on_change) = (Arc::clone(&monitor), Arc::clone(&self.on_change));
                        Arc::new(Probe::start(&lb.id, subject, monitor, tally, on_change))
                    }
                };
                probes.insert(member.id.clone(), probe);
            }
        }
        probes
    }

    pub fn tallies(&self) -> BTreeMap<Id, Tally> {
        let probed = self.by_member.iter().map(|(member, probe)| (member.clone(), probe.tally()));
        self.remembered.clone().into_iter().chain(probed).collect()
    }

    pub fn health(&self) -> SmallMap<Id, MemberHealth> {
        self.tallies().into_iter().map(|(member, tally)| (member, tally.health)).collect()
    }

    /// Waits for verdicts for as long as `patience` gives, from now, on those that there are so far.
    pub async fn wait(&self, patience: impl Fn(&SmallMap<Id, MemberHealth>) -> Duration) {
        let began = tokio::time::Instant::now();
        loop {
            let changed = self.changed.notified();
            let left = patience(&self.health()).saturating_sub(began.elapsed());
            if left.is_zero() || tokio::time::timeout(left, changed).await.is_err() {
                return;
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::example::id;

    /// `status` can ask before a restarted agent's first pass, and what it finds is what the probes start from.
    #[test]
    fn members_that_an_earlier_agent_found_dead_are_down_before_any_probe_runs() {
        let remembered = [(id("a"), Tally::remembered(true, false))].into();
        let health = Probes::new(Arc::new(|| {}), |_, _| Ok(false), None, remembered).health();
        assert_eq!(health, [(id("a"), MemberHealth { down: true, ..MemberHealth::default() })].into_iter().collect());
    }
}
