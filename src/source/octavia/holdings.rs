//! Which load balancers this host may act on, and the orders that await a pass. No I/O.
//!
//! The provider moves a silent host's load balancers after five seconds. So an order, and the right to plug a port,
//! last for less than that from the heartbeat that the provider last heard. Only this host's clock is involved.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use tokio::time::Instant;

use super::applied::Applied;
use super::sealing::Secrets;
use super::wire::{Share, Snapshot};
use crate::model::Id;

const LEASE: Duration = Duration::from_secs(4);
/// A roll call answers a heartbeat within two seconds, if all is well.
const LATE_ANSWER: Duration = Duration::from_millis(2500);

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

    fn is_younger(&self, reading: u64, than: Duration) -> bool {
        self.now().checked_sub(reading).is_some_and(|age| Duration::from_millis(age) < than)
    }
}

pub enum Order {
    Apply(Box<Snapshot>, Secrets),
    /// Build the last good model again, as after a reboot.
    Restore,
    /// Take it off the network, because another instance has taken its place. This one is the host's own.
    Yield,
    Remove {
        version: u64,
    },
}

impl Order {
    fn plugs_ports(&self) -> bool {
        matches!(self, Self::Apply(..) | Self::Restore)
    }

    fn repeats(&self, earlier: &Self) -> bool {
        match (self, earlier) {
            (Self::Apply(new, secrets), Self::Apply(old, same)) => new.digest == old.digest && secrets == same,
            (Self::Remove { .. }, Self::Remove { .. }) => true,
            _ => false,
        }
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
    pub sent_share: Option<Share>,
    pub removed_at: Option<Instant>,
}

impl Holding {
    pub fn removed() -> Self {
        Self { removed_at: Some(Instant::now()), ..Self::default() }
    }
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
    /// Of the latest leader.
    pub term: u64,
}

impl Holdings {
    pub fn is_in_contact(&self) -> bool {
        self.heard.is_some_and(|heard| self.clock.is_younger(heard, LEASE))
    }

    /// Whether its heartbeats may not be getting through.
    pub fn is_unanswered(&self) -> bool {
        !self.heard.is_some_and(|heard| self.clock.is_younger(heard, LATE_ANSWER))
    }

    /// Says whether a message is from the latest leader, as far as this host knows.
    pub fn follow(&mut self, term: u64) -> bool {
        self.term = self.term.max(term);
        self.term == term
    }

    pub fn clock_and_term(&self) -> (u64, u64) {
        (self.clock.now(), self.term)
    }

    pub fn is_confirmed(&self, id: &Id) -> bool {
        self.is_in_contact() && self.confirmed.contains(id)
    }

    /// Takes note that the provider has heard this reading, unless it is too old to mean anything.
    pub fn renew(&mut self, reading: u64) -> bool {
        let is_current = self.clock.is_younger(reading, LEASE);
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
        // Otherwise a pass that takes longer than the provider waits would be overtaken for ever, and never reported.
        if !holding.order.as_deref().is_some_and(|pending| order.repeats(pending)) {
            holding.order = Some(Arc::new(order));
        }
        (holding.newest, holding.removed_at) = (version, None);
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

    /// Not if the provider has confirmed it, or it is on its way out.
    pub fn may_be_replaced(&self, id: &Id) -> bool {
        !self.is_confirmed(id) && self.all.get(id).and_then(|it| it.order.as_deref()).is_none_or(Order::plugs_ports)
    }

    /// Says whether the load balancer now needs a pass.
    pub fn yield_to_successor(&mut self, id: &Id) -> bool {
        let yields = self.may_be_replaced(id);
        if yields {
            self.all.entry(id.clone()).or_default().order = Some(Arc::new(Order::Yield));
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
