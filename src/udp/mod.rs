//! UDP listeners, which the kernel forwards: nftables picks a member for each new flow, and connection tracking keeps
//! the flow there.

mod conntrack;
mod evidence;
mod inventory;
mod ruleset;
mod service;
mod traffic;

use std::collections::{BTreeMap, BTreeSet};
use std::net::SocketAddr;
use std::sync::Arc;

use anyhow::Result;

pub use self::evidence::is_refusing;
use self::inventory::Inventory;
use self::ruleset::Ruleset;
use self::service::Services;
use self::traffic::{Gauge, Traffic};
use crate::model::{Id, LoadBalancer, Model};
use crate::net::nft::{self, open};
use crate::net::{Identity, Namespace, sysctl};

/// Keeps one load balancer's forwarding rules. They go on working without it.
#[derive(Default)]
pub struct Forwarder {
    applied: Option<Applied>,
    gauge: Gauge,
}

struct Applied {
    namespace: Identity,
    services: Arc<Services>,
    /// That of the namespace's rules when they were last seen to be right. It rises with every change, by anyone.
    generation: Option<u32>,
    untidy: Option<Box<Untidy>>,
}

/// Rules that are in force, with what they replaced still around them.
struct Untidy {
    ruleset: Ruleset,
    is_first: bool,
}

impl Forwarder {
    /// Returns what was done, in words. `down` are the members that have failed their checks.
    pub async fn converge(&mut self, namespace: &Namespace, model: &Model, down: &BTreeSet<Id>) -> Result<Vec<String>> {
        Ok([self.switch(namespace, model, down).await?, self.tidy(namespace).await?].concat())
    }

    /// The first half of `converge`: new flows follow `model`, and a failure changes nothing. Old flows, counters and
    /// sticky clients stay until `tidy`, so switching back loses none of them.
    pub async fn switch(&mut self, namespace: &Namespace, model: &Model, down: &BTreeSet<Id>) -> Result<Vec<String>> {
        let services = Services::of(&model.load_balancer, down);
        let services = Arc::new(if model.has_peers() { services.shared() } else { services });
        let applied = self.applied.take().filter(|applied| applied.namespace == namespace.identity());
        let applied = applied.filter(|applied| applied.untidy.is_none());
        let is_same = applied.as_ref().is_some_and(|applied| applied.services == services);
        if is_same && services.is_empty() {
            self.applied = applied;
            return Ok(Vec::new());
        }
        let is_unknown = applied.is_none();
        let generation = applied.and_then(|applied| applied.generation);
        let mut next = Applied { namespace: namespace.identity(), services, generation, untidy: None };
        let (next, mut steps) = namespace.run(move || next.put_in_force(is_same).map(|steps| (next, steps))).await?;
        // Rewriting what an earlier release left is no change to the load balancer.
        if is_unknown && next.untidy.as_ref().is_some_and(|untidy| !untidy.is_first) {
            steps.drain(..).for_each(|step| tracing::info!("{step}"));
        }
        self.applied = Some(next);
        Ok(steps)
    }

    /// The second half: deletes the rules and ends the flows that the last `switch` left over.
    pub async fn tidy(&mut self, namespace: &Namespace) -> Result<Vec<String>> {
        let Some(mut applied) = self.applied.take_if(|applied| applied.untidy.is_some()) else { return Ok(Vec::new()) };
        let (applied, steps) = namespace.run(move || applied.remove_unused().map(|steps| (applied, steps))).await?;
        self.applied = Some(applied);
        Ok(steps)
    }

    /// Undoes the last `switch` if it made the namespace's first rules, which no earlier model can replace.
    pub async fn undo_first_rules(&mut self, namespace: &Namespace) -> Result<()> {
        if let Some(applied) = &mut self.applied
            && applied.untidy.as_ref().is_some_and(|untidy| untidy.is_first)
        {
            applied.services = Arc::default();
            self.tidy(namespace).await?;
        }
        Ok(())
    }

    pub async fn traffic(&mut self, namespace: &Namespace, lb: &LoadBalancer) -> Result<Traffic> {
        let listeners: BTreeMap<u16, Id> =
            service::udp_listeners(lb).map(|each| (each.port.get(), each.id.clone())).collect();
        if listeners.is_empty() {
            return Ok(Traffic::default());
        }
        let (identity, mut gauge) = (namespace.identity(), self.gauge.clone());
        let (gauge, (traffic, shares)) =
            namespace.run(move || gauge.read(identity, listeners).map(|it| (gauge, it))).await?;
        self.gauge = gauge;
        Ok(Traffic { members: traffic::of_members(lb, &shares), ..traffic })
    }
}

/// The flows that are forwarded to these members now.
pub async fn flows_to(namespace: &Namespace, members: BTreeSet<SocketAddr>) -> Result<u64> {
    let count = move || {
        let mut flows = 0;
        conntrack::for_each(&open()?, |flow, _| {
            flows += u64::from(flow.is_forwarded() && members.contains(&flow.responder));
        })?;
        Ok(flows)
    };
    namespace.run(count).await
}

/// These run inside the namespace, and say what they did.
impl Applied {
    /// Does nothing to rules that are the same as before and that nobody has touched.
    fn put_in_force(&mut self, is_same: bool) -> Result<Vec<String>> {
        // Most load balancers never had a UDP listener, and must work on a kernel without nftables.
        let has_table = |netlink| matches!(inventory::table_handle(&netlink), Ok(Some(_)));
        if self.services.is_empty() && !open().is_ok_and(has_table) {
            return Ok(Vec::new());
        }
        let netlink = open()?;
        let is_intact = Some(nft::generation(&netlink)?) == self.generation;
        let mut steps = Vec::new();
        if !(is_same && is_intact) {
            let (ruleset, present) = (Ruleset::of(&self.services), Inventory::read(&netlink)?);
            let is_adopted = self.generation.is_none() && ruleset.matches(&present, inventory::count_rules(&netlink)?);
            if !is_adopted {
                if let Some(script) = ruleset.preparation(&present) {
                    nft::run_script(&script)?;
                }
                nft::run(&ruleset.additions(&present, is_intact))?;
                steps.push("update the UDP rules".to_owned());
            }
            self.untidy = Some(Box::new(Untidy { ruleset, is_first: present.chains.is_empty() }));
        }
        // Only now is there a filter that keeps the namespace from being a router.
        if !self.services.is_empty() && sysctl::set_forwarding(true)? {
            steps.push("turn on forwarding for UDP".into());
        }
        Ok(steps)
    }

    fn remove_unused(&mut self) -> Result<Vec<String>> {
        let Some(Untidy { ruleset, .. }) = self.untidy.take().map(|untidy| *untidy) else { return Ok(Vec::new()) };
        let netlink = open()?;
        let mut steps = Vec::new();
        if self.services.is_empty() {
            sysctl::set_forwarding(false)?;
            nft::run(&[ruleset::deletion()])?;
            steps.push("remove the UDP rules".to_owned());
            self.generation = None;
        } else {
            // Older kernels cannot delete a chain in the transaction that drops the last verdict map to it.
            nft::run(&ruleset.removals(&Inventory::read(&netlink)?))?;
            // Someone else's change may have followed ours already.
            let latest = nft::generation(&netlink)?;
            let (present, rules) = (Inventory::read(&netlink)?, inventory::count_rules(&netlink)?);
            self.generation = ruleset.matches(&present, rules).then_some(latest);
        }
        let evicted = conntrack::evict(&netlink, |flow| self.services.is_stale(flow))?;
        steps.extend((evicted > 0).then(|| format!("end {evicted} UDP flow{}", if evicted == 1 { "" } else { "s" })));
        Ok(steps)
    }
}
