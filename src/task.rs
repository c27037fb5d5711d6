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

/// The agent mostly waits, and each thread costs memory. With two, one large job holds up no other.
pub fn new_runtime() -> std::io::Result<tokio::runtime::Runtime> {
    let idle_thread_life = std::time::Duration::from_secs(2);
    let mut builder = tokio::runtime::Builder::new_multi_thread();
    builder.worker_threads(2).max_blocking_threads(64).thread_keep_alive(idle_thread_life).enable_all().build()
}
