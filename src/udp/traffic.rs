//! Reads what UDP listeners have carried, refused and lost.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::time::{Duration, Instant};

use anyhow::Result;

use super::ruleset::{Meter, shares};
use super::service::udp_listeners;
use super::{conntrack, inventory};
use crate::model::{Counters, Id, LoadBalancer};
use crate::net::Identity;
use crate::net::netlink::Netlink;
use crate::net::nft;
use crate::store::Reading;

/// Listing a flow takes microseconds. With this pause for each before the next list, it stays near 1% of a core.
const REST_PER_FLOW: Duration = Duration::from_micros(250);

/// The counters of each listener. Bytes include the IP and UDP headers.
#[derive(Default)]
pub struct Traffic {
    pub readings: Vec<Reading>,
    /// The packets for which the kernel had no source port or no room to track, as errors of the busiest listener.
    /// It counts them only for the whole namespace.
    pub lost: Option<Reading>,
    pub members: BTreeMap<Id, Counters>,
}

/// What each member has carried, by the listener's port and the member's address.
pub type Shares = BTreeMap<(u16, SocketAddr), Counters>;

/// Adds up each member's shares of the listeners that use its pool.
pub fn of_members(lb: &LoadBalancer, shares: &Shares) -> BTreeMap<Id, Counters> {
    let pools: BTreeMap<u16, &Id> =
        udp_listeners(lb).filter_map(|it| Some((it.port.get(), it.default_pool.as_ref()?))).collect();
    let mut sums = BTreeMap::<_, Counters>::new();
    for ((port, member), counters) in shares {
        *sums.entry((pools.get(port).copied(), *member)).or_default() += *counters;
    }
    let members = lb.pools.iter().flat_map(|pool| pool.members.iter().map(move |member| (pool, member)));
    members.filter_map(|(pool, it)| Some((it.id.clone(), *sums.get(&(Some(&pool.id), it.endpoint()))?))).collect()
}

/// What one reading leaves for the next.
#[derive(Clone, Default)]
pub struct Gauge {
    /// By port, the flows that there had ever been.
    flows_ever: BTreeMap<u16, u64>,
    /// By port and member, the flows that were last listed.
    active: BTreeMap<(u16, SocketAddr), u64>,
    /// The sum of `flows_ever` when a list last found none.
    idle_at: Option<u64>,
    rests_until: Option<Instant>,
}

impl Gauge {
    /// Runs inside the namespace.
    pub fn read(&mut self, namespace: Identity, listeners: BTreeMap<u16, Id>) -> Result<(Traffic, Shares)> {
        let netlink = nft::open()?;
        let Some(table) = inventory::table_handle(&netlink)? else { return Ok(Default::default()) };
        let counters = inventory::counters(&netlink)?;
        let counter = |meter: Meter, listener: &Id| counters.get(&meter.name(listener)).copied().unwrap_or_default();
        let flows_ever = listeners.iter().map(|(port, listener)| (*port, counter(Meter::Flows, listener).packets));
        let before = std::mem::replace(&mut self.flows_ever, flows_ever.collect());
        self.list_flows(&netlink)?;
        let mut active = BTreeMap::new();
        self.active.iter().for_each(|((port, _), flows)| *active.entry(*port).or_default() += flows);

        let of = |by_port: &BTreeMap<u16, u64>, port: &u16| by_port.get(port).copied().unwrap_or_default();
        let reading = |(port, listener): (&u16, &Id)| Reading {
            meter: format!("udp {namespace} {table} {}", counter(Meter::Flows, listener).handle),
            listener: listener.clone(),
            counters: Counters {
                active_connections: of(&active, port),
                total_connections: of(&self.flows_ever, port),
                bytes_in: counter(Meter::In, listener).bytes,
                bytes_out: counter(Meter::Out, listener).bytes,
                request_errors: counter(Meter::Refused, listener).packets,
            },
        };
        let load = |port| (of(&self.flows_ever, port).saturating_sub(of(&before, port)), of(&active, port));
        let counters = Counters { request_errors: conntrack::dropped(&netlink)?, ..Counters::default() };
        let lost = listeners.iter().max_by_key(|(port, _)| load(port)).map(|(_, listener)| Reading {
            meter: format!("conntrack {namespace}"),
            listener: listener.clone(),
            counters,
        });
        let readings = listeners.iter().map(reading).collect();
        Ok((Traffic { readings, lost, members: BTreeMap::new() }, self.shares(&netlink)?))
    }

    fn shares(&self, netlink: &Netlink) -> Result<Shares> {
        let active =
            |(key, &active_connections): (&_, &u64)| (*key, Counters { active_connections, ..Counters::default() });
        let mut found: Shares = self.active.iter().map(active).collect();
        for (meter, set) in shares::METERS.into_iter().flat_map(|meter| shares::sets_of(meter).map(|set| (meter, set)))
        {
            inventory::counted_elements(netlink, &set, |key, packets, bytes| {
                let Some(counters) = shares::parse_key(key).map(|key| found.entry(key).or_default()) else { return };
                match meter {
                    Meter::Flows => counters.total_connections = packets,
                    Meter::In => counters.bytes_in = bytes,
                    Meter::Out => counters.bytes_out = bytes,
                    Meter::Refused => {}
                }
            })?;
        }
        Ok(found)
    }

    /// It walks a table that the whole host shares, so an idle load balancer never does it and a busy one seldom.
    fn list_flows(&mut self, netlink: &Netlink) -> Result<()> {
        let ever = self.flows_ever.values().sum();
        if self.idle_at == Some(ever) || self.rests_until.is_some_and(|until| Instant::now() < until) {
            return Ok(());
        }
        let (mut active, mut listed) = (BTreeMap::new(), 0);
        conntrack::for_each(netlink, |flow, _| {
            listed += 1;
            if flow.is_forwarded() {
                *active.entry((flow.destination.port(), flow.responder)).or_default() += 1;
            }
        })?;
        self.idle_at = active.is_empty().then_some(ever);
        (self.active, self.rests_until) = (active, Some(Instant::now() + REST_PER_FLOW * listed));
        Ok(())
    }
}
