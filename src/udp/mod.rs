//! UDP listeners, which the kernel forwards: nftables picks a member for each new flow, and connection tracking keeps
//! the flow there.

mod conntrack;
mod inventory;
mod netfilter;
mod nft;
mod ruleset;
mod service;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use anyhow::Result;

use self::inventory::Inventory;
use self::netfilter::open;
use self::ruleset::{Meter, Ruleset};
use self::service::Services;
use crate::model::{Counters, Id, LoadBalancer};
use crate::net::{Identity, Namespace, sysctl};
use crate::store::Reading;

/// Keeps one load balancer's forwarding rules. They go on working without it.
#[derive(Default)]
pub struct Forwarder {
    applied: Option<Applied>,
    /// How many flows there had ever been, when a reading last found none active.
    idle_at: Option<u64>,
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
    pub async fn converge(
        &mut self,
        namespace: &Namespace,
        lb: &LoadBalancer,
        down: &BTreeSet<Id>,
    ) -> Result<Vec<String>> {
        Ok([self.switch(namespace, lb, down).await?, self.tidy(namespace).await?].concat())
    }

    /// The first half of `converge`: new flows follow `lb`, and a failure changes nothing. Old flows, counters and
    /// sticky clients stay until `tidy`, so switching back loses none of them.
    pub async fn switch(
        &mut self,
        namespace: &Namespace,
        lb: &LoadBalancer,
        down: &BTreeSet<Id>,
    ) -> Result<Vec<String>> {
        let services = Arc::new(Services::of(lb, down));
        let applied = self.applied.take().filter(|applied| applied.namespace == namespace.identity());
        let applied = applied.filter(|applied| applied.untidy.is_none());
        let is_same = applied.as_ref().is_some_and(|applied| applied.services == services);
        if is_same && services.is_empty() {
            self.applied = applied;
            return Ok(Vec::new());
        }
        let generation = applied.and_then(|applied| applied.generation);
        let mut next = Applied { namespace: namespace.identity(), services, generation, untidy: None };
        let (next, steps) = namespace.run(move || next.put_in_force(is_same).map(|steps| (next, steps))).await?;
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

    /// The counters of each UDP listener. Bytes include the IP and UDP headers.
    pub async fn readings(&mut self, namespace: &Namespace, lb: &LoadBalancer) -> Result<Vec<Reading>> {
        let listeners: Vec<(Id, u16)> =
            service::udp_listeners(lb).map(|each| (each.id.clone(), each.port.get())).collect();
        if listeners.is_empty() {
            return Ok(Vec::new());
        }
        let (identity, idle_at) = (namespace.identity(), self.idle_at);
        let readings = namespace.run(move || read(identity, listeners, idle_at)).await?;
        let is_idle = readings.iter().all(|reading| reading.counters.active_connections == 0);
        self.idle_at = is_idle.then(|| flows_ever(&readings));
        Ok(readings)
    }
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
        let is_intact = Some(inventory::generation(&netlink)?) == self.generation;
        let mut steps = Vec::new();
        if !(is_same && is_intact) {
            let (ruleset, present) = (Ruleset::of(&self.services), Inventory::read(&netlink)?);
            let is_adopted = self.generation.is_none() && ruleset.matches(&present);
            if !is_adopted {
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
            let latest = inventory::generation(&netlink)?;
            self.generation = ruleset.matches(&Inventory::read(&netlink)?).then_some(latest);
        }
        let evicted = conntrack::evict(&netlink, |flow| self.services.is_stale(flow))?;
        steps.extend((evicted > 0).then(|| format!("end {evicted} UDP flow{}", if evicted == 1 { "" } else { "s" })));
        Ok(steps)
    }
}

fn read(namespace: Identity, listeners: Vec<(Id, u16)>, idle_at: Option<u64>) -> Result<Vec<Reading>> {
    let netlink = open()?;
    let Some(table) = inventory::table_handle(&netlink)? else { return Ok(Vec::new()) };
    let counters = inventory::counters(&netlink)?;
    let mut by_port = BTreeMap::new();
    for (listener, port) in listeners {
        let counter = |meter: Meter| counters.get(&meter.name(&listener)).copied().unwrap_or_default();
        let flows = counter(Meter::Flows);
        let counters = Counters {
            active_connections: 0,
            total_connections: flows.packets,
            bytes_in: counter(Meter::In).bytes,
            bytes_out: counter(Meter::Out).bytes,
            request_errors: counter(Meter::Refused).packets,
        };
        let meter = format!("udp {namespace} {table} {}", flows.handle);
        by_port.insert(port, Reading { meter, listener, counters });
    }
    // Listing flows walks a table that the whole host shares, which an idle load balancer should not pay for.
    if idle_at != Some(flows_ever(by_port.values())) {
        conntrack::for_each(&netlink, |flow, _| {
            if let Some(reading) = by_port.get_mut(&flow.destination.port()).filter(|_| flow.is_forwarded()) {
                reading.counters.active_connections += 1;
            }
        })?;
    }
    Ok(by_port.into_values().collect())
}

fn flows_ever<'a>(readings: impl IntoIterator<Item = &'a Reading>) -> u64 {
    readings.into_iter().map(|reading| reading.counters.total_connections).sum()
}
