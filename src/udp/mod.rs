//! UDP listeners, which the kernel forwards: nftables picks a member for each new flow, and connection tracking keeps
//! the flow there.

mod conntrack;
mod inventory;
mod nft;
mod ruleset;
mod service;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use anyhow::{Context, Result};
use netlink_sys::protocols::NETLINK_NETFILTER;

use self::inventory::Inventory;
use self::ruleset::{Meter, Ruleset};
use self::service::Services;
use crate::model::{Counters, Id, LoadBalancer};
use crate::net::netlink::Netlink;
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
}

impl Forwarder {
    /// Returns what was done, in words. `down` are the members that have failed their checks.
    pub async fn converge(
        &mut self,
        namespace: &Namespace,
        lb: &LoadBalancer,
        down: &BTreeSet<Id>,
    ) -> Result<Vec<String>> {
        let services = Arc::new(Services::of(lb, down));
        let applied = self.applied.as_ref().filter(|applied| applied.namespace == namespace.identity());
        let is_same = applied.is_some_and(|applied| applied.services == services);
        if is_same && services.is_empty() {
            return Ok(Vec::new());
        }
        let known_generation = applied.and_then(|applied| applied.generation);
        self.applied = None;

        let wanted = Arc::clone(&services);
        let (generation, steps) = namespace
            .run(move || {
                if wanted.is_empty() {
                    Ok((None, withdraw(&wanted)?))
                } else {
                    uphold(&wanted, is_same, known_generation)
                }
            })
            .await?;
        self.applied = Some(Applied { namespace: namespace.identity(), services, generation });
        Ok(steps)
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

fn open() -> Result<Netlink> {
    Netlink::open(NETLINK_NETFILTER).context("cannot reach the kernel's netfilter, which UDP listeners need")
}

/// A request to one of netfilter's subsystems: its message type, and its `struct nfgenmsg`.
fn request(subsystem: libc::c_int, message: libc::c_int, family: u8) -> (u16, Vec<u8>) {
    ((subsystem << 8 | message) as u16, vec![family, 0, 0, 0])
}

/// Puts the rules in force, unless they are the same as at `known_generation` and nobody has touched them. Gives the
/// generation at which they are right.
fn uphold(services: &Services, is_same: bool, known_generation: Option<u32>) -> Result<(Option<u32>, Vec<String>)> {
    let netlink = open()?;
    let mut generation = Some(inventory::generation(&netlink)?);
    let is_intact = generation == known_generation;
    let mut steps = Vec::new();
    if !(is_same && is_intact) {
        let (ruleset, present) = (Ruleset::of(services), Inventory::read(&netlink)?);
        let is_adopted = known_generation.is_none() && ruleset.matches(&present);
        if !is_adopted {
            nft::run(&ruleset.additions(&present, is_intact))?;
            // Older kernels cannot delete a chain in the transaction that drops the last verdict map to it.
            nft::run(&ruleset.removals(&present))?;
            steps.push("update the UDP rules".to_owned());
            // Someone else's change may have followed ours already.
            let latest = inventory::generation(&netlink)?;
            generation = ruleset.matches(&Inventory::read(&netlink)?).then_some(latest);
        }
        steps.extend(evict(&netlink, services)?);
    }
    // Only now is there a filter that keeps the namespace from being a router.
    if generation.is_some() && sysctl::set_forwarding(true)? {
        steps.push("turn on forwarding for UDP".into());
    }
    Ok((generation, steps))
}

fn withdraw(services: &Services) -> Result<Vec<String>> {
    // Most load balancers never had a UDP listener, and must work on a kernel without nftables.
    let Some(netlink) = open().ok().filter(|netlink| matches!(inventory::table_handle(netlink), Ok(Some(_)))) else {
        return Ok(Vec::new());
    };
    sysctl::set_forwarding(false)?;
    nft::run(&[ruleset::deletion()])?;
    Ok(std::iter::once("remove the UDP rules".to_owned()).chain(evict(&netlink, services)?).collect())
}

fn evict(netlink: &Netlink, services: &Services) -> Result<Option<String>> {
    let evicted = conntrack::evict(netlink, |flow| services.is_stale(flow))?;
    Ok((evicted > 0).then(|| format!("end {evicted} UDP flow{}", if evicted == 1 { "" } else { "s" })))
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
        conntrack::for_each(&netlink, |flow| {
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
