//! One destination's queue, and the thread that empties it.

use std::io;
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use nix::sys::signal::{SigSet, Signal};
use parking_lot::{Condvar, Mutex, MutexGuard};
use prometheus_client::metrics::counter::Counter;
use tracing::Level;

use super::backlog::{Backlog, Entry};
use super::line::Line;
use super::outlet::Outlet;

/// A destination that takes longer to open, such as a FIFO with no reader, is left to catch up.
const LONGEST_OPENING: Duration = Duration::from_secs(2);
/// How often a destination that never catches up is told of its drops.
const NOTICE_INTERVAL: Duration = Duration::from_secs(10);

type Format = fn(&Line) -> String;

pub struct Sink {
    format: Format,
    dropped: Counter,
    /// Takes the lines that the destination refuses.
    fallback: Option<Arc<Sink>>,
    /// Never held while writing.
    state: Mutex<State>,
    has_work: Condvar,
    has_caught_up: Condvar,
}

#[derive(Default)]
struct State {
    backlog: Backlog,
    is_writing: bool,
}

impl Sink {
    pub fn start(
        mut outlet: impl Outlet,
        format: Format,
        dropped: Counter,
        fallback: Option<Arc<Self>>,
    ) -> io::Result<Arc<Self>> {
        let (state, has_work, has_caught_up) = Default::default();
        let sink = Arc::new(Self { format, dropped, fallback, state, has_work, has_caught_up });
        let (writer, (verdict, checked)) = (sink.clone(), mpsc::channel());
        std::thread::Builder::new().name("log".into()).spawn(move || {
            // A write could otherwise stop the whole process, in a terminal's background, or end it, at a size limit.
            _ = SigSet::from_iter([Signal::SIGTTOU, Signal::SIGXFSZ]).thread_block();
            _ = verdict.send(outlet.check());
            writer.write_for_ever(outlet)
        })?;
        checked.recv_timeout(LONGEST_OPENING).unwrap_or(Ok(())).map(|()| sink)
    }

    pub fn send(&self, line: &Line) {
        let fallback = self.fallback.as_ref().map(|fallback| (fallback.format)(line));
        let text = (self.format)(line);
        let fallback = fallback.filter(|fallback| *fallback != text);
        self.push(Entry { text, fallback, tenant: line.tenant().map(str::to_owned) });
    }

    pub fn push(&self, entry: Entry) {
        if self.state.lock().backlog.push(entry) {
            self.has_work.notify_one();
        } else {
            self.dropped.inc();
        }
    }

    /// Waits until all is written, or the time is up.
    pub fn flush(&self, deadline: Instant) {
        let is_behind = |state: &mut State| state.is_writing || !state.backlog.is_empty();
        self.has_caught_up.wait_while_until(&mut self.state.lock(), is_behind, deadline);
    }

    fn write_for_ever(&self, mut outlet: impl Outlet) -> ! {
        let (mut told, mut told_at) = (0, Instant::now());
        let mut state = self.state.lock();
        loop {
            let Some(entry) = state.backlog.pop() else {
                state.is_writing = false;
                self.has_caught_up.notify_all();
                self.has_work.wait(&mut state);
                continue;
            };
            state.is_writing = true;
            let flows = MutexGuard::unlocked(&mut state, || self.write(&mut outlet, entry));
            let untold = self.dropped.get() - told;
            if flows && untold > 0 && (state.backlog.is_empty() || told_at.elapsed() > NOTICE_INTERVAL) {
                let notice = format!("dropped {untold} lines, because this log was too slow or could not be written");
                let notice = (self.format)(&Line::new(Level::WARN, notice));
                if MutexGuard::unlocked(&mut state, || outlet.write(&notice)).is_ok() {
                    (told, told_at) = (told + untold, Instant::now());
                }
            }
        }
    }

    fn write(&self, outlet: &mut impl Outlet, Entry { text, fallback, tenant }: Entry) -> bool {
        let is_written = outlet.write(&text).is_ok();
        if !is_written {
            self.dropped.inc();
            if let Some(sink) = &self.fallback {
                sink.push(Entry { text: fallback.unwrap_or(text), fallback: None, tenant });
            }
        }
        is_written
    }
}
