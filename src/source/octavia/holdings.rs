//! Which load balancers this host may act on, and the orders that await a pass. No I/O.
//!
//! The provider moves a silent host's load balancers after five seconds. So an order, and the right to plug a port,
//! last for less than that from the heartbeat that the provider last heard. Only this host's clock is involved.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use tokio::time::Instant;

use super::sealing::Secrets;
use super::wire::{Report, Snapshot, Totals};
use crate::digest::sha256;
use crate::engine::View;
use crate::model::{Counters, Id, OperatingStatus};
use crate::store::{Durability, Versioned};

const LEASE: Duration = Duration::from_secs(4);

/// Milliseconds from a random start, so that a reading from an earlier run of the agent is never current.
pub struct Clock {
    origin: u64,
    started: Instant,
}

impl Default for Clock {
    fn default() -> Self {
        Self { origin: fastrand::u64(..1 << 52), started: Instant::now() }
    }
}

impl Clock {
    pub fn now(&self) -> u64 {
        self.origin + self.started.elapsed().as_millis() as u64
    }

    pub fn is_current(&self, reading: u64) -> bool {
        self.now().checked_sub(reading).is_some_and(|age| Duration::from_millis(age) < LEASE)
    }
}

pub enum Order {
    Apply(Snapshot, Secrets),
    /// Build the last good model again, as after a reboot.
    Restore,
    /// Take it off the network, because another host has announced its address. This one is the host's own.
    Yield,
    Remove {
        version: u64,
    },
}

impl Order {
    fn plugs_ports(&self) -> bool {
        matches!(self, Self::Apply(..) | Self::Restore)
    }
}

/// The last snapshot that was acted on.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Applied {
    pub version: u64,
    pub digest: String,
    /// Why it was refused as a whole.
    pub failure: Option<String>,
    /// Traffic that other hosts counted.
    pub inherited: Totals,
}

impl Versioned for Applied {
    // Without it the inventory differs, and the provider sends the snapshot again.
    const DURABILITY: Durability = Durability::Crash;
}

impl Applied {
    /// Makes sure that the totals from here never fall below those that Octavia already has.
    pub fn inherit(&mut self, recorded: &Totals, own: &Totals) {
        let inherit = |(listener, recorded): (&Id, &Counters)| {
            let [before, own] = [&self.inherited, own].map(|totals| totals.get(listener).copied().unwrap_or_default());
            let missing = recorded.zip_totals(own, u64::saturating_sub).zip_totals(before, u64::max);
            (listener.clone(), Counters { active_connections: 0, ..missing })
        };
        self.inherited = recorded.iter().map(inherit).collect();
    }

    pub fn totals(&self, own: &Totals) -> Totals {
        let mut totals = own.clone();
        for (listener, counters) in &mut totals {
            *counters += self.inherited.get(listener).copied().unwrap_or_default();
        }
        totals
    }

    /// Without a view, the report of a removal.
    pub fn report(&self, host: &str, id: &Id, view: Option<&View>) -> Report {
        let refusals = view.iter().flat_map(|view| &view.refusals);
        // Octavia's clients build a load balancer object by object, and wait for each to be ONLINE.
        let statuses = view.iter().flat_map(|view| view.statuses_with(OperatingStatus::Online));
        let mut report = Report {
            host: host.to_owned(),
            id: id.to_string(),
            version: self.version,
            digest: self.digest.clone(),
            mark: String::new(),
            is_removed: view.is_none() && self.failure.is_none(),
            failure: self.failure.clone(),
            operating: statuses.map(|(object, status)| (object.id, status)).collect(),
            refusals: refusals.map(|refusal| (refusal.object.id.clone(), refusal.reason.clone())).collect(),
            leftover_ports: view.iter().flat_map(|view| &view.leftover_ports).map(|port| port.id.clone()).collect(),
        };
        report.mark = hex::encode(&sha256(&serde_json::to_vec(&report).unwrap_or_default())[..8]);
        report
    }
}

#[derive(Default)]
pub struct Holding {
    pub order: Option<Arc<Order>>,
    pub applied: Applied,
    /// The highest version of any order. It outlives a removal for a while, to stop an older snapshot behind it.
    newest: u64,
    /// What the provider has been sent, as far as is known.
    pub sent_mark: Option<String>,
    pub sent_totals: Totals,
    pub removed_at: Option<Instant>,
}

impl From<Applied> for Holding {
    fn from(applied: Applied) -> Self {
        Self { newest: applied.version, applied, ..Self::default() }
    }
}

#[derive(Default)]
pub struct Holdings {
    pub clock: Clock,
    pub all: BTreeMap<Id, Holding>,
    /// Those that the provider has said are ours, with no break in the lease since.
    confirmed: BTreeSet<Id>,
    /// The last reading of the clock that the provider is known to have heard.
    heard: Option<u64>,
    /// Counts unbroken leases. Messages may have been lost between two.
    pub leases: u64,
}

impl Holdings {
    pub fn is_in_contact(&self) -> bool {
        self.heard.is_some_and(|heard| self.clock.is_current(heard))
    }

    pub fn is_confirmed(&self, id: &Id) -> bool {
        self.is_in_contact() && self.confirmed.contains(id)
    }

    /// Takes note that the provider has heard this reading, unless it is too old to mean anything.
    pub fn renew(&mut self, reading: u64) -> bool {
        let is_current = self.clock.is_current(reading);
        if is_current {
            if !self.is_in_contact() {
                self.confirmed.clear();
                self.leases += 1;
            }
            self.heard = self.heard.max(Some(reading));
        }
        is_current
    }

    /// Says whether the order was taken, and not older than another.
    pub fn order(&mut self, id: &Id, version: u64, order: Order) -> bool {
        let holding = self.all.entry(id.clone()).or_default();
        // Either way the provider needs an answer, if only to learn of the newer version.
        holding.sent_mark = None;
        if version < holding.newest {
            return false;
        }
        if matches!(order, Order::Remove { .. }) {
            self.confirmed.remove(id);
        } else {
            self.confirmed.insert(id.clone());
        }
        (holding.order, holding.newest, holding.removed_at) = (Some(Arc::new(order)), version, None);
        true
    }

    /// Confirms a load balancer that is here and is not on its way out. Says whether it now needs a pass.
    pub fn keep(&mut self, id: &Id, is_built: bool) -> bool {
        let Some(holding) = self.all.get_mut(id).filter(|holding| holding.removed_at.is_none()) else { return false };
        match holding.order.as_deref() {
            Some(Order::Remove { .. }) => return false,
            Some(Order::Yield) => holding.order = Some(Arc::new(Order::Restore)),
            None if !is_built => holding.order = Some(Arc::new(Order::Restore)),
            _ => {}
        }
        self.confirmed.insert(id.clone());
        holding.order.is_some()
    }

    /// Says whether the load balancer now needs a pass. One that the provider has confirmed stays.
    pub fn yield_to_successor(&mut self, id: &Id) -> bool {
        let is_confirmed = self.is_confirmed(id);
        let holding = self.all.entry(id.clone()).or_default();
        let yields = !is_confirmed && holding.order.as_deref().is_none_or(Order::plugs_ports);
        if yields {
            holding.order = Some(Arc::new(Order::Yield));
        }
        yields
    }

    /// The order to carry out now. One that would plug ports lapses with the lease; the provider sends it again.
    pub fn due(&mut self, id: &Id) -> Option<Arc<Order>> {
        let is_confirmed = self.is_confirmed(id);
        let holding = self.all.get_mut(id)?;
        holding.order.take_if(|order| !is_confirmed && order.plugs_ports());
        holding.order.clone()
    }

    pub fn finish(&mut self, id: &Id, order: &Arc<Order>, applied: Applied) {
        let holding = self.all.entry(id.clone()).or_default();
        let is_last = holding.order.take_if(|latest| Arc::ptr_eq(latest, order)).is_some();
        holding.removed_at = (is_last && matches!(**order, Order::Remove { .. })).then(Instant::now);
        holding.applied = applied;
    }

    pub fn forget_old_removals(&mut self) {
        self.all.retain(|_, holding| holding.removed_at.is_none_or(|at| at.elapsed() < LEASE * 4));
    }
}
