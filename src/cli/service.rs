//! Tells systemd, and a terminal if there is one, how far the agent has got.

use std::convert::Infallible;
use std::time::{Duration, Instant};

use indicatif::{ProgressBar, ProgressDrawTarget, ProgressStyle};
use sd_notify::NotifyState;

use super::counted;
use crate::engine::Engine;
use crate::logging;

const STARTING_TICK: Duration = Duration::from_millis(50);
const RUNNING_TICK: Duration = Duration::from_secs(2);
/// Readiness waits for the first passes, but a slow one must not run into systemd's start timeout.
const LONGEST_START: Duration = Duration::from_secs(30);
/// A backlog that clears sooner needs no progress bar.
const LONG_ENOUGH_TO_SHOW: Duration = Duration::from_millis(500);

pub async fn report(engine: &Engine) -> Infallible {
    let (began, watchdog) = (Instant::now(), sd_notify::watchdog_enabled());
    let running_tick = watchdog.map_or(RUNNING_TICK, |limit| RUNNING_TICK.min(limit / 3));
    let (mut is_ready, mut last_status, mut backlog) = (false, String::new(), None);
    loop {
        // These take the engine's locks, so the watchdog notices if one is stuck.
        let (waiting, status) = (engine.queue_depth(), status(engine));
        if status != last_status {
            notify(NotifyState::Status(&status));
            last_status = status;
        }
        if watchdog.is_some() {
            notify(NotifyState::Watchdog);
        }
        if !is_ready && engine.source().is_some() && (waiting == 0 || began.elapsed() > LONGEST_START) {
            notify(NotifyState::Ready);
            is_ready = true;
        }
        match waiting {
            0 => backlog = None,
            _ => show_progress(backlog.get_or_insert_with(ProgressBar::hidden), waiting),
        }
        tokio::time::sleep(match (is_ready, &backlog) {
            (false, _) => STARTING_TICK,
            (true, Some(_)) => running_tick / 8,
            (true, None) => running_tick,
        })
        .await;
    }
}

pub fn stopping() {
    notify(NotifyState::Stopping);
}

fn status(engine: &Engine) -> String {
    let views = engine.views();
    let serving = views.iter().filter(|view| view.is_built).count();
    let failed = views.iter().filter(|view| view.error().is_some()).count();
    let mut status = format!("Serving {}", counted(serving, "load balancer"));
    for (count, what) in [(engine.queue_depth(), "to go"), (failed, "in error")] {
        if count > 0 {
            status += &format!(", {count} {what}");
        }
    }
    status
}

fn notify(state: NotifyState) {
    sd_notify::notify(&[state]).unwrap_or_else(|cause| tracing::debug!("cannot notify systemd: {cause}"));
}

/// The bar is as old as the backlog and as long as its peak. It shows only on a terminal, and is wiped when dropped.
fn show_progress(bar: &ProgressBar, waiting: usize) {
    let peak = bar.length().unwrap_or(0).max(waiting as u64);
    if bar.is_hidden() && peak > 1 && bar.elapsed() >= LONG_ENOUGH_TO_SHOW {
        let style = ProgressStyle::with_template("{wide_bar} {pos}/{len} load balancers");
        bar.set_style(style.unwrap_or_else(|_| ProgressStyle::default_bar()));
        bar.set_draw_target(ProgressDrawTarget::stderr());
        logging::write_above(bar);
    }
    bar.set_length(peak);
    bar.set_position(peak - waiting as u64);
}
