//! The task that checks one member.

use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::watch;
use tokio::time::{Instant, timeout_at};
use tracing::Instrument;

use super::check::{self, Subject};
use super::tally::Tally;
use crate::backoff::Backoff;
use crate::model::{Id, Monitor};
use crate::task::{Task, Wake, spawn_owned};

/// Dropping it stops the checks.
pub struct Probe {
    pub subject: Subject,
    tally: Arc<Mutex<Tally>>,
    monitor: watch::Sender<Arc<Monitor>>,
    _task: Task,
}

impl Probe {
    /// The first check begins at once.
    pub fn start(lb: &Id, subject: Subject, monitor: Arc<Monitor>, tally: Tally, on_change: Wake) -> Self {
        let (tally, monitor) = (Arc::new(Mutex::new(tally)), watch::Sender::new(monitor));
        let work = run(subject.clone(), monitor.subscribe(), Arc::clone(&tally), on_change);
        let span = tracing::info_span!(parent: None, "probe", lb_id = %lb);
        Self { subject, tally, monitor, _task: spawn_owned(work.instrument(span)) }
    }

    pub fn tally(&self) -> Tally {
        self.tally.lock().clone()
    }

    /// Goes on with this monitor if it makes the same check, and says whether it does. A check that is under way is
    /// not lost, so frequent edits cannot put off a verdict.
    pub fn continues_as(&self, subject: &Subject, monitor: &Arc<Monitor>) -> bool {
        let is_same = self.subject.endpoint == subject.endpoint && self.monitor.borrow().check == monitor.check;
        if is_same {
            self.monitor.send_if_modified(|current| std::mem::replace(current, Arc::clone(monitor)) != *monitor);
        }
        is_same
    }
}

async fn run(subject: Subject, mut edits: watch::Receiver<Arc<Monitor>>, tally: Arc<Mutex<Tally>>, on_change: Wake) {
    // A new port may be wired late, and a long delay must not keep its members out.
    let mut retries = Backoff::new(Duration::from_secs(1), Duration::from_secs(3600));
    // First checks fall on one instant. The later ones of a large pool should not.
    let mut share_of_delay = 0.5 + fastrand::f64() / 2.0;
    let mut could_check = true;
    loop {
        let (began, monitor, so_far) = (Instant::now(), edits.borrow_and_update().clone(), tally.lock().clone());
        let turn = subject.turns.take().await;
        let outcome = check::run(&subject, &monitor, &so_far).await;
        drop(turn);
        let could_check_before = std::mem::replace(&mut could_check, outcome.is_ok());
        match outcome {
            Ok(outcome) => {
                let has_changed = tally.lock().record(outcome, &monitor);
                if has_changed {
                    on_change();
                }
            }
            // Our own trouble, such as a lack of descriptors, must not take members out.
            Err(error) if could_check_before => tracing::warn!("cannot check {}: {error:#}", subject.endpoint),
            Err(_) => {}
        }
        let mut pause = Duration::from_secs(monitor.delay.max(1).into());
        if tally.lock().is_joining {
            pause = pause.min(retries.next_delay());
        } else {
            pause = pause.mul_f64(std::mem::replace(&mut share_of_delay, 1.0));
        }
        if let Ok(Err(_)) = timeout_at(began + pause, edits.changed()).await {
            return;
        }
    }
}
