//! The task that watches over one load balancer, and the view of it that others read.

use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::{Instant, timeout_at};
use tracing::Instrument;

use super::balancer::Balancer;
use super::timetable::POLL_SLOTS;
use super::{Engine, Shared, Source, View};
use crate::model::Id;
use crate::task::spawn_vital;

/// Between the polls of an instance that waits for a peer's word, or for haproxy's verdict on a member.
const HURRIED: Duration = Duration::from_secs(1);

pub struct Keeper {
    pub balancer: tokio::sync::Mutex<Balancer>,
    /// Notified when a process exits, a respawn is due, a probed member goes down or comes back, or the load balancer is removed.
    pub wake: Arc<Notify>,
    view: Mutex<Arc<View>>,
}

impl Keeper {
    pub fn adopt(shared: &Shared, id: &Id) -> Arc<Self> {
        let wake = Arc::<Notify>::default();
        let notified = wake.clone();
        let balancer = Balancer::adopt(shared, id, Arc::new(move || notified.notify_one()));
        let view = Mutex::new(Arc::new(balancer.view()));
        Arc::new(Self { balancer: balancer.into(), wake, view })
    }

    pub fn spawn(self: &Arc<Self>, engine: &Engine) {
        spawn_vital(self.clone().watch(engine.0.clone()));
    }

    async fn watch(self: Arc<Self>, shared: Arc<Shared>) {
        let span = super::span(&self.view().id, None);
        let slot = fastrand::u32(..POLL_SLOTS);
        // An adopted instance must soon tell its peers that it is well.
        let mut due = if self.view().pair.is_some() { Instant::now() } else { shared.polls.next(slot, Instant::now()) };
        let mut answered_point = None;
        loop {
            drop(timeout_at(due, self.wake.notified()).await);
            let mut balancer = self.balancer.lock().await;
            if balancer.is_removed() {
                return;
            }
            // Boxed, so that a sleeping task does not hold the memory of a working one.
            Box::pin(balancer.tend(&shared).instrument(span.clone())).await;
            let view = self.publish(&shared, &balancer);
            let polls = if view.pair.is_some() { &shared.pair_polls } else { &shared.polls };
            due = polls.next(slot, Instant::now());
            if balancer.is_hurried() {
                due = due.min(Instant::now() + HURRIED);
            }
            let point = balancer.passed_turning_point();
            let ask = |source: &Arc<dyn Source>| source.offer_again(&Engine(shared.clone()), &view.id);
            if point > answered_point && shared.source.get().is_some_and(ask) {
                answered_point = point;
            }
        }
    }

    pub fn view(&self) -> Arc<View> {
        self.view.lock().clone()
    }

    pub fn publish(&self, shared: &Shared, balancer: &Balancer) -> Arc<View> {
        let view = Arc::new(balancer.view());
        *self.view.lock() = view.clone();
        shared.source.get().inspect(|source| source.observed(&view));
        view
    }
}
