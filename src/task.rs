//! Background tasks whose end must not go unnoticed.

use std::panic::AssertUnwindSafe;
use std::sync::Arc;

use futures_util::FutureExt;
use tokio::task::JoinHandle;

/// Asks whoever tends a load balancer to look at it now.
pub type Wake = Arc<dyn Fn() + Send + Sync>;

pub type Task = tokio_util::task::AbortOnDropHandle<()>;

/// A panic in the task ends the agent, whose successor adopts everything. Tokio would let it run on without the task.
pub fn spawn_vital(work: impl Future<Output = ()> + Send + 'static) -> JoinHandle<()> {
    let exit = |_| {
        tracing::error!("a background task panicked, which is a bug; exiting, and the load balancers keep serving");
        std::process::exit(1)
    };
    tokio::spawn(AssertUnwindSafe(work).catch_unwind().map(move |ended| ended.unwrap_or_else(exit)))
}

/// A vital task that ends with its owner.
pub fn spawn_owned(work: impl Future<Output = ()> + Send + 'static) -> Task {
    Task::new(spawn_vital(work))
}
