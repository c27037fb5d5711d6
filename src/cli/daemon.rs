//! What the three modes share, from the first log line to the exit.

use std::convert::Infallible;
use std::time::Duration;

use anyhow::{Context, Result};
use nix::sys::resource::{Resource::RLIMIT_NOFILE, getrlimit, setrlimit};
use tokio::signal::unix::{Signal, SignalKind, signal};
use tracing::{error, info, warn};

use super::service;
use crate::admin::{ControlSocket, metrics};
use crate::engine::Engine;
use crate::logging;
use crate::settings::{Mode, Settings};

/// The agent mostly waits, and each thread costs memory. A second one keeps heartbeats going beside a large change.
const WORKER_THREADS: usize = 2;
const BLOCKING_THREADS: usize = 64;
const IDLE_THREAD_LIFE: Duration = Duration::from_secs(2);

/// `source` feeds the engine in this mode, and returns only if it fails.
pub fn run(settings: &Settings, mode: Mode, source: impl AsyncFnOnce(&Settings, &Engine) -> Result<()>) -> Result<()> {
    logging::start(settings)?;
    // Each load balancer needs a few descriptors, and systemd's soft limit is 1,024.
    let raised = getrlimit(RLIMIT_NOFILE).and_then(|(_, hard)| setrlimit(RLIMIT_NOFILE, hard, hard));
    raised.unwrap_or_else(|cause| warn!("cannot raise the descriptor limit: {cause}"));
    let runtime = tokio::runtime::Builder::new_multi_thread()
        .worker_threads(WORKER_THREADS)
        .max_blocking_threads(BLOCKING_THREADS)
        .thread_keep_alive(IDLE_THREAD_LIFE)
        .enable_all()
        .build()
        .context("cannot start threads")?;
    let outcome = runtime.block_on(serve(settings, mode, source));
    // Stopping is the same as crashing: every step can be repeated, so nothing is waited for or torn down.
    std::mem::forget(runtime);
    // The caller prints the error on standard error, which a log file would not show.
    let logs_to_file = settings.logging.log_file.is_some() || settings.logging.log_dir.is_some();
    if let (Err(cause), true) = (&outcome, logs_to_file) {
        error!("{cause:#}");
    }
    outcome
}

async fn serve(
    settings: &Settings,
    mode: Mode,
    source: impl AsyncFnOnce(&Settings, &Engine) -> Result<()>,
) -> Result<()> {
    let (mut terminate, mut interrupt) = (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    let hangup = signal(SignalKind::hangup())?;
    let engine = Engine::open(settings).await?;
    let control = ControlSocket::bind(&engine, settings, mode)?;
    metrics::start(settings, mode, &engine).await?;
    info!("lbaas-agent {} keeps its state in {}", env!("CARGO_PKG_VERSION"), engine.state_directory().display());

    // Whichever ends first ends the process, so cancelling the others is no worse than a crash.
    tokio::select! {
        // The source goes first, so that it has started before the first command is answered.
        biased;
        outcome = source(settings, &engine) => return outcome,
        _ = terminate.recv() => {}
        _ = interrupt.recv() => {}
        never = control.serve() => match never {},
        never = service::report(&engine) => match never {},
        never = resync_on(hangup, &engine) => match never {},
    }
    service::stopping();
    if let Some(source) = engine.source() {
        source.stopping().await;
    }
    info!("stopping; the load balancers keep serving");
    Ok(())
}

async fn resync_on(mut hangup: Signal, engine: &Engine) -> Infallible {
    while hangup.recv().await.is_some() {
        if let Some(source) = engine.source() {
            source.resync().await.unwrap_or_else(|cause| warn!("cannot resync: {cause:#}"));
        }
    }
    std::future::pending().await
}
