//! One pass at a time for each id, many ids at once.

use std::collections::HashMap;
use std::mem::take;
use std::panic::AssertUnwindSafe;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, anyhow};
use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use parking_lot::Mutex;
use tokio::sync::{Notify, oneshot, watch};
use tokio::time::{Instant, timeout_at};
use tracing::{Instrument, debug, error};

use crate::backoff::Backoff;
use crate::model::Id;
use crate::task::spawn_vital;

#[derive(Default)]
pub struct Queue {
    /// An id has a slot for exactly as long as its task runs.
    slots: Mutex<HashMap<Id, Slot>>,
    depth: watch::Sender<usize>,
}

#[derive(Default)]
struct Slot {
    is_requested: bool,
    request_id: Option<String>,
    /// Whether it is counted in the depth: true from a request to the end of the pass that serves it.
    is_outstanding: bool,
    /// Why the last pass failed.
    failure: Option<String>,
    errands: Vec<BoxFuture<'static, ()>>,
    wake: Arc<Notify>,
}

pub type RunPass = Box<dyn Fn(Id) -> BoxFuture<'static, Result<()>> + Send>;

/// Passes read what tenants wrote, so a panic in one may come back after any restart. It must spoil only its own id.
async fn guarded(pass: impl Future<Output = Result<()>>) -> Result<()> {
    AssertUnwindSafe(pass).catch_unwind().await.unwrap_or_else(|_| Err(anyhow!("the pass panicked, which is a bug")))
}

impl Queue {
    pub fn request(self: &Arc<Self>, id: &Id, request_id: Option<&str>, pass: RunPass) {
        self.edit_slot(id, pass, |slot| {
            slot.is_requested = true;
            slot.request_id = request_id.map(str::to_owned).or(slot.request_id.take());
            if !std::mem::replace(&mut slot.is_outstanding, true) {
                self.depth.send_modify(|depth| *depth += 1);
            }
        });
    }

    /// Runs `errand` once, while no pass runs for the id. `pass` serves any request that comes meanwhile.
    pub async fn run_between_passes(
        self: &Arc<Self>,
        id: &Id,
        errand: BoxFuture<'static, Result<()>>,
        pass: RunPass,
    ) -> Result<()> {
        let (done, result) = oneshot::channel();
        // The caller may have stopped waiting.
        self.edit_slot(id, pass, |slot| {
            slot.errands.push(guarded(errand).map(|result| drop(done.send(result))).boxed())
        });
        result.await?
    }

    fn edit_slot(self: &Arc<Self>, id: &Id, pass: RunPass, edit: impl FnOnce(&mut Slot)) {
        let mut slots = self.slots.lock();
        let slot = slots.entry(id.clone()).or_insert_with(|| {
            let slot = Slot::default();
            spawn_vital(self.clone().work(id.clone(), slot.wake.clone(), pass));
            slot
        });
        edit(slot);
        slot.wake.notify_one();
    }

    pub fn depth(&self) -> usize {
        *self.depth.borrow()
    }

    pub fn failure(&self, id: &Id) -> Option<String> {
        self.slots.lock().get(id)?.failure.clone()
    }

    /// Waits for one id, or for all.
    pub async fn settled(&self, id: Option<&Id>) {
        let mut depth = self.depth.subscribe();
        let is_outstanding = || match id {
            Some(id) => self.slots.lock().get(id).is_some_and(|slot| slot.is_outstanding),
            None => self.depth() > 0,
        };
        // It fails only when the sender is gone, and `self` holds that.
        while is_outstanding() && depth.changed().await.is_ok() {}
    }

    /// Returns once many passes have been due at once, and all have ended.
    pub async fn after_a_rush(&self) {
        const MANY: usize = 32;
        let mut depth = self.depth.subscribe();
        drop(depth.wait_for(|depth| *depth >= MANY).await);
        drop(depth.wait_for(|depth| *depth == 0).await);
        self.slots.lock().shrink_to_fit();
    }

    async fn work(self: Arc<Self>, id: Id, wake: Arc<Notify>, pass: RunPass) {
        let mut backoff = Backoff::new(Duration::from_millis(250), Duration::from_secs(10));
        let mut failing: Option<String> = None;
        loop {
            let begin =
                |slot: &mut Slot| (take(&mut slot.is_requested), slot.request_id.clone(), take(&mut slot.errands));
            let (is_requested, request_id, errands) = self.slots.lock().get_mut(&id).map(begin).unwrap_or_default();
            let span = super::span(&id, request_id.as_deref());
            for errand in errands {
                errand.instrument(span.clone()).await;
            }
            let is_due = is_requested || failing.is_some();
            match if is_due { guarded(pass(id.clone())).instrument(span.clone()).await } else { Ok(()) } {
                Ok(()) => {
                    failing = None;
                    backoff.reset();
                }
                Err(cause) => {
                    let cause = format!("{cause:#}");
                    if failing.as_ref() == Some(&cause) {
                        span.in_scope(|| debug!("{cause}; trying again"));
                    } else {
                        span.in_scope(|| error!("{cause}; trying again"));
                    }
                    failing = Some(cause);
                }
            }
            if !self.end(&id, failing.clone()) {
                return;
            }
            if failing.is_some() {
                let due = Instant::now() + backoff.next_delay();
                while !self.has_work(&id) && timeout_at(due, wake.notified()).await.is_ok() {}
            }
        }
    }

    fn has_work(&self, id: &Id) -> bool {
        self.slots.lock().get(id).is_some_and(|slot| slot.is_requested || !slot.errands.is_empty())
    }

    /// Says whether another pass is due, and gives up the slot if none is.
    fn end(&self, id: &Id, failure: Option<String>) -> bool {
        let mut slots = self.slots.lock();
        let Some(slot) = slots.get_mut(id) else { return false };
        if !slot.is_requested && take(&mut slot.is_outstanding) {
            self.depth.send_modify(|depth| *depth -= 1);
        }
        slot.failure = failure;
        let goes_on = slot.is_requested || slot.failure.is_some() || !slot.errands.is_empty();
        if !goes_on {
            slots.remove(id);
        }
        goes_on
    }
}

#[cfg(test)]
mod tests {
    use tokio::time::sleep;

    use super::*;
    use crate::model::example::id;

    type Log = Arc<Mutex<Vec<Instant>>>;

    /// Requests a pass that takes a second, and fails until it has run `failures` times.
    fn request(queue: &Arc<Queue>, name: &str, log: &Log, failures: usize) {
        let log = log.clone();
        queue.request(
            &id(name),
            None,
            Box::new(move |_| {
                let log = log.clone();
                async move {
                    log.lock().push(Instant::now());
                    sleep(Duration::from_secs(1)).await;
                    anyhow::ensure!(log.lock().len() > failures, "not yet");
                    Ok(())
                }
                .boxed()
            }),
        );
    }

    #[tokio::test(start_paused = true)]
    async fn requests_during_a_pass_merge_into_one_more_and_delay_no_other_id() {
        let (queue, busy, other) = (Arc::<Queue>::default(), Log::default(), Log::default());
        for _ in 0..50 {
            request(&queue, "busy", &busy, 0);
            sleep(Duration::from_millis(1)).await;
        }
        let asked = Instant::now();
        request(&queue, "other", &other, 0);
        assert_eq!(queue.depth(), 2);
        queue.settled(Some(&id("other"))).await;
        assert_eq!((asked.elapsed(), queue.depth()), (Duration::from_secs(1), 1));
        queue.settled(None).await;
        assert_eq!((busy.lock().len(), other.lock()[0]), (2, asked));
        assert!(queue.slots.lock().is_empty());
    }

    #[tokio::test(start_paused = true)]
    async fn an_errand_waits_for_the_pass_and_causes_no_other() {
        let (queue, log) = (Arc::<Queue>::default(), Log::default());
        request(&queue, "lb", &log, 0);
        sleep(Duration::from_millis(1)).await;
        let errand = async { anyhow::bail!("it stays") }.boxed();
        let result = queue.run_between_passes(&id("lb"), errand, Box::new(|_| async { Ok(()) }.boxed())).await;
        assert_eq!(result.unwrap_err().to_string(), "it stays");
        assert_eq!(log.lock()[0].elapsed(), Duration::from_secs(1));
        sleep(Duration::from_secs(600)).await;
        assert!(log.lock().len() == 1 && queue.slots.lock().is_empty());
    }

    #[tokio::test(start_paused = true)]
    async fn a_failed_pass_is_retried_and_a_request_ends_the_back_off() {
        let (queue, log) = (Arc::<Queue>::default(), Log::default());
        request(&queue, "lb", &log, 2);
        queue.settled(None).await;
        assert_eq!(queue.failure(&id("lb")).unwrap(), "not yet");
        let asked = Instant::now();
        request(&queue, "lb", &log, 2);
        sleep(Duration::from_secs(600)).await;
        let log = log.lock();
        assert_eq!((log.len(), log[1]), (3, asked));
    }
}
