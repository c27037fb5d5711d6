//! Tells systemd, and a terminal if there is one, how far the agent has got.

use std::convert::Infallible;
use std::io::{self, IsTerminal};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};
use std::sync::mpsc::{self, SyncSender};
use std::time::{Duration, Instant};

use indicatif::{ProgressBar, ProgressDrawTarget, ProgressStyle};
use nix::sys::signal::{SigSet, Signal};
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
    let (mut is_ready, mut last_status, terminal) = (false, String::new(), progress_on_terminal());
    let mut next_status = began;
    loop {
        // These take the engine's locks, so the watchdog notices if one is stuck.
        let waiting = engine.queue_depth();
        // It looks at every load balancer, which a cold start should not pay for at each tick.
        if waiting == 0 || Instant::now() >= next_status {
            next_status = Instant::now() + running_tick / 8;
            let status = status(engine);
            if status != last_status && notify(NotifyState::Status(&status)) {
                last_status = status;
            }
        }
        if watchdog.is_some() {
            notify(NotifyState::Watchdog);
        }
        if !is_ready && engine.source().is_some() && (waiting == 0 || began.elapsed() > LONGEST_START) {
            is_ready = notify(NotifyState::Ready);
        }
        if let Some(terminal) = &terminal {
            _ = terminal.try_send(waiting);
        }
        tokio::time::sleep(match (is_ready, waiting) {
            (false, _) => STARTING_TICK,
            (true, 0) => running_tick,
            (true, _) => running_tick / 8,
        })
        .await;
    }
}

pub fn stopping() {
    notify(NotifyState::Stopping);
}

fn status(engine: &Engine) -> String {
    let views = engine.views();
    let serving = views.iter().filter(|view| view.is_built()).count();
    let failed = views.iter().filter(|view| view.error().is_some()).count();
    let mut status = format!("Serving {}", counted(serving, "load balancer"));
    for (count, what) in [(engine.queue_depth(), "to go"), (failed, "in error")] {
        if count > 0 {
            status += &format!(", {count} {what}");
        }
    }
    status
}

/// Whether it was sent, or nobody wants it. The library's own call would wait for a systemd that does not read.
fn notify(state: NotifyState) -> bool {
    let Some(name) = std::env::var_os("NOTIFY_SOCKET") else { return true };
    let send = || {
        let address = match name.as_bytes().strip_prefix(b"@") {
            Some(name) => SocketAddr::from_abstract_name(name)?,
            None => SocketAddr::from_pathname(&name)?,
        };
        let socket = UnixDatagram::unbound()?;
        socket.set_nonblocking(true)?;
        socket.send_to_addr(format!("{state}\n").as_bytes(), &address)
    };
    match send() {
        Err(cause) if cause.kind() == io::ErrorKind::WouldBlock => return false,
        Err(cause) => tracing::debug!("cannot notify systemd: {cause}"),
        Ok(_) => {}
    }
    true
}

/// Takes the number of load balancers that wait. A thread draws it, because a terminal can be stopped.
fn progress_on_terminal() -> Option<SyncSender<usize>> {
    let (sender, counts) = mpsc::sync_channel(1);
    let draw = move || {
        // Drawing from a terminal's background could otherwise stop the whole process.
        _ = SigSet::from(Signal::SIGTTOU).thread_block();
        let mut backlog = None;
        for waiting in counts {
            match waiting {
                0 => backlog = None,
                _ => show_progress(backlog.get_or_insert_with(ProgressBar::hidden), waiting),
            }
        }
    };
    let start = || std::thread::Builder::new().name("progress".into()).spawn(draw).ok();
    io::stderr().is_terminal().then(start)?.map(|_| sender)
}

/// The bar is as old as the backlog and as long as its peak. It is wiped when dropped.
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
