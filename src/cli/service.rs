//! Tells systemd, and a terminal if there is one, how far the agent has got.

use std::convert::Infallible;
use std::time::{Duration, Instant};

use indicatif::{ProgressBar, ProgressStyle};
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
            _ => backlog.get_or_insert_with(Backlog::new).show(waiting),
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

/// A stretch of time in which passes are waiting.
struct Backlog {
    since: Instant,
    largest: usize,
    /// Draws nothing unless standard error is a terminal.
    bar: Option<ProgressBar>,
}

impl Backlog {
    fn new() -> Self {
        Self { since: Instant::now(), largest: 0, bar: None }
    }

    fn show(&mut self, waiting: usize) {
        self.largest = self.largest.max(waiting);
        if self.largest > 1 && self.since.elapsed() >= LONG_ENOUGH_TO_SHOW {
            let bar = self.bar.get_or_insert_with(|| {
                let style = ProgressStyle::with_template("{wide_bar} {pos}/{len} load balancers");
                let bar = ProgressBar::no_length().with_style(style.unwrap_or_else(|_| ProgressStyle::default_bar()));
                logging::write_above(Some(bar.clone()));
                bar
            });
            bar.set_length(self.largest as u64);
            bar.set_position((self.largest - waiting) as u64);
        }
    }
}

impl Drop for Backlog {
    fn drop(&mut self) {
        if let Some(bar) = &self.bar {
            bar.finish_and_clear();
            logging::write_above(None);
        }
    }
}
