//! The threads on which load balancers are changed and tended.
//!
//! That work reads and writes files as it goes. On a runtime of its own, a disk that stops answering cannot hold up
//! heartbeats, signals or commands.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use anyhow::{Context, Result};
use tokio::runtime::{EnterGuard, Handle};
use tokio::task::JoinHandle;
use tokio::time::{sleep, timeout};
use tracing::{error, info};

use crate::store::disk;
use crate::task::{new_runtime, spawn_vital};

const BETWEEN_PULSES: Duration = Duration::from_secs(2);
/// Counted in steps, so that a pause of the whole process is not taken for one of these threads.
const MISSED_SECONDS: usize = 10;
const HELD_UP: &str = "the agent's work is held up, as by a disk of the state directory that does not answer";

pub struct Workers {
    runtime: Handle,
    are_held_up: AtomicBool,
}

impl Workers {
    /// The caller's runtime watches over them.
    pub fn start() -> Result<Arc<Self>> {
        let runtime = new_runtime().context("cannot start threads")?;
        let workers = Arc::new(Self { runtime: runtime.handle().clone(), are_held_up: false.into() });
        // Stopping is the same as crashing, so nothing is ever waited for.
        std::mem::forget(runtime);
        spawn_vital(workers.clone().take_pulses());
        Ok(workers)
    }

    /// Tasks that are spawned while the guard lives run here.
    pub fn enter(&self) -> EnterGuard<'_> {
        self.runtime.enter()
    }

    pub fn spawn<T: Send + 'static>(&self, work: impl Future<Output = T> + Send + 'static) -> JoinHandle<T> {
        self.runtime.spawn(work)
    }

    pub fn are_held_up(&self) -> bool {
        self.are_held_up.load(Relaxed)
    }

    /// Why no load balancer can be changed or repaired now.
    pub fn trouble(&self) -> Option<&'static str> {
        if disk::is_stalled() { Some(disk::STALLED) } else { self.are_held_up().then_some(HELD_UP) }
    }

    async fn take_pulses(self: Arc<Self>) {
        let mut told = None;
        let mut tell = || match (std::mem::replace(&mut told, self.trouble()), told) {
            (None, Some(trouble)) => error!("{trouble}; the load balancers serve on as they are"),
            (Some(_), None) => info!("the agent can work again"),
            _ => {}
        };
        loop {
            sleep(BETWEEN_PULSES).await;
            let mut pulse = self.spawn(async {});
            for seconds in 1.. {
                let is_missed = timeout(Duration::from_secs(1), &mut pulse).await.is_err();
                self.are_held_up.store(is_missed && seconds >= MISSED_SECONDS, Relaxed);
                tell();
                if !is_missed {
                    break;
                }
            }
        }
    }
}
