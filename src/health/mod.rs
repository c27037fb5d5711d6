//! The probes that haproxy cannot make: PING, and every check of a UDP pool.

mod check;
mod tally;

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::MissedTickBehavior;
use tracing::Instrument;

use self::tally::Tally;
use crate::model::{Id, LoadBalancer, MemberHealth, Monitor};
use crate::net::{Identity, Namespace};
use crate::task::{Task, Wake, spawn_owned};

/// The probes of one load balancer, a task for each member. Dropping it stops them.
pub struct Probes {
    on_change: Wake,
    by_member: BTreeMap<Id, Probe>,
    /// The members that an earlier agent found dead. They stand in for the probes until the first `converge`.
    remembered_down: Vec<Id>,
}

struct Probe {
    target: Target,
    tally: Arc<Mutex<Tally>>,
    _task: Task,
}

#[derive(Clone, PartialEq, Eq)]
struct Target {
    load_balancer: Id,
    member: Id,
    namespace: Identity,
    endpoint: SocketAddr,
    monitor: Arc<Monitor>,
}

impl Probes {
    /// `on_change` is called whenever a member goes down or comes back.
    pub fn new(on_change: Wake, remembered_down: Vec<Id>) -> Self {
        Self { on_change, by_member: BTreeMap::new(), remembered_down }
    }

    /// Starts and stops probes to match the model. A member that has no probe yet starts from what is `known` of it.
    pub fn converge(&mut self, namespace: &Namespace, lb: &LoadBalancer, known: &BTreeMap<Id, MemberHealth>) {
        self.remembered_down = Vec::new();
        let mut running = std::mem::take(&mut self.by_member);
        for pool in lb.serving_pools().filter(|pool| pool.is_probed_by_agent()) {
            let Some(monitor) = pool.monitor.clone().map(Arc::new) else { continue };
            for member in pool.members.iter().filter(|member| member.admin_state_up) {
                let (endpoint, monitor) = (member.monitor_endpoint(), Arc::clone(&monitor));
                let target = Target {
                    load_balancer: lb.id.clone(),
                    member: member.id.clone(),
                    namespace: namespace.identity(),
                    endpoint,
                    monitor,
                };
                let probe = match running.remove(&member.id) {
                    Some(probe) if probe.target == target => probe,
                    Some(probe) if probe.target.endpoint == endpoint => self.start(namespace, target, probe.health()),
                    // What was found at another address says nothing of this one.
                    Some(_) => self.start(namespace, target, MemberHealth::default()),
                    None => self.start(namespace, target, known.get(&member.id).cloned().unwrap_or_default()),
                };
                self.by_member.insert(member.id.clone(), probe);
            }
        }
    }

    pub fn health(&self) -> BTreeMap<Id, MemberHealth> {
        let dead = MemberHealth { down: true, ..MemberHealth::default() };
        let remembered = self.remembered_down.iter().map(|member| (member.clone(), dead.clone()));
        remembered.chain(self.by_member.iter().map(|(member, probe)| (member.clone(), probe.health()))).collect()
    }

    fn start(&self, namespace: &Namespace, target: Target, health: MemberHealth) -> Probe {
        let tally = Arc::new(Mutex::new(Tally::new(health)));
        let work = watch(namespace.clone(), target.clone(), Arc::clone(&tally), Arc::clone(&self.on_change));
        let span = tracing::info_span!(parent: None, "probe", lb_id = %target.load_balancer);
        Probe { target, tally, _task: spawn_owned(work.instrument(span)) }
    }
}

impl Probe {
    fn health(&self) -> MemberHealth {
        self.tally.lock().health.clone()
    }
}

async fn watch(namespace: Namespace, target: Target, tally: Arc<Mutex<Tally>>, on_change: Wake) {
    let Target { member, endpoint, monitor, .. } = target;
    let delay = Duration::from_secs(monitor.delay.max(1).into());
    // The checks of a large pool should not all fall on the same instant.
    tokio::time::sleep(delay.min(Duration::from_secs(5)).mul_f64(fastrand::f64())).await;
    let mut ticks = tokio::time::interval(delay);
    ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
    let mut could_check = true;
    loop {
        ticks.tick().await;
        let outcome = check::run(&namespace, endpoint, &monitor).await;
        let could_check_before = std::mem::replace(&mut could_check, outcome.is_ok());
        match outcome {
            Ok(outcome) => {
                let has_changed = tally.lock().record(outcome, &monitor);
                if has_changed {
                    let MemberHealth { down, last_check, .. } = tally.lock().health.clone();
                    let (state, why) = (if down { "down" } else { "up" }, last_check.unwrap_or_default());
                    tracing::info!("member {member} is {state}: {why}");
                    on_change();
                }
            }
            // Our own trouble, such as a lack of descriptors, must not take members out.
            Err(error) if could_check_before => tracing::warn!("cannot check {endpoint}: {error:#}"),
            Err(_) => {}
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
        let health = Probes::new(Arc::new(|| {}), vec![id("a")]).health();
        assert_eq!(health, [(id("a"), MemberHealth { down: true, ..MemberHealth::default() })].into());
    }
}
