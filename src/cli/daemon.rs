//! What the modes share, from the first log line to the exit.

use std::convert::Infallible;

use anyhow::{Context, Result};
use clap::ValueEnum;
use nix::sys::resource::{Resource::RLIMIT_NOFILE, getrlimit, setrlimit};
use tokio::signal::unix::{Signal, SignalKind, signal};
use tracing::{error, info, warn};

use super::service;
use crate::admin::{ControlSocket, metrics};
use crate::engine::Engine;
use crate::logging;
use crate::settings::{Mode, Settings};
use crate::task::new_runtime;

/// `source` feeds the engine in this mode, and returns only if it fails.
pub fn run(settings: &Settings, mode: Mode, source: impl AsyncFnOnce(&Settings, &Engine) -> Result<()>) -> Result<()> {
    logging::start(settings)?;
    // Each load balancer needs a few descriptors, and systemd's soft limit is 1,024.
    let raised = getrlimit(RLIMIT_NOFILE).and_then(|(_, hard)| setrlimit(RLIMIT_NOFILE, hard, hard));
    raised.unwrap_or_else(|cause| warn!("cannot raise the descriptor limit: {cause}"));
    let runtime = new_runtime().context("cannot start threads")?;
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
    let engine = Engine::open(settings, &mode_name(mode)).await?;
    let control = ControlSocket::bind(&engine, settings, mode)?;
    metrics::start(settings, mode, &engine, logging::register_metrics).await?;
    info!("lbaas-agent {} keeps its state in {}", env!("CARGO_PKG_VERSION"), engine.state_directory().display());

    // Whichever ends first ends the process, so cancelling the others is no worse than a crash.
    tokio::select! {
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

/// As on the command line.
pub fn mode_name(mode: Mode) -> String {
    mode.to_possible_value().map(|value| value.get_name().to_owned()).unwrap_or_default()
}

async fn resync_on(mut hangup: Signal, engine: &Engine) -> Infallible {
    while hangup.recv().await.is_some() {
        if let Some(source) = engine.source() {
            source.resync().await.unwrap_or_else(|cause| warn!("cannot resync: {cause:#}"));
        }
    }
    std::future::pending().await
}
