//! The log: to the journal with fields, or to a file or standard error as text or JSON.
//!
//! A line carries the fields of the spans around it, such as `lb_id`. tracing's `fmt` layer gathers them, and hands
//! each event over as JSON. Whoever logs only puts the line in a queue. Each destination has a thread that writes it,
//! so one that stalls holds up neither the agent nor the others.

mod backlog;
mod line;
mod outlet;
mod sink;

use std::backtrace::{Backtrace, BacktraceStatus};
use std::io::{self, Write};
use std::path::PathBuf;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::registry::Registry;
use tracing::{Level, Subscriber};
use tracing_subscriber::filter::Targets;
use tracing_subscriber::layer::SubscriberExt;

use self::backlog::Entry;
use self::line::{Event, Line};
pub use self::outlet::write_above;
use self::outlet::{Journal, LogFile, Stderr};
use self::sink::Sink;
use crate::settings::{Logging, Settings};

/// How long the exit waits for the last lines to be written.
const LONGEST_FLUSH: Duration = Duration::from_secs(2);

static LOG: OnceLock<Arc<Log>> = OnceLock::new();

/// Starts the log, and writes to it the warnings about the settings.
pub fn start(settings: &Settings) -> Result<()> {
    let log = Arc::new(Log::open(&settings.logging)?);
    tracing::subscriber::set_global_default(subscriber(log.clone(), &settings.logging))?;
    let log = LOG.get_or_init(|| log);
    // The usual hook writes to standard error itself.
    std::panic::set_hook(Box::new(|panic| {
        let trace = Some(Backtrace::capture()).filter(|trace| trace.status() == BacktraceStatus::Captured);
        let trace = trace.map(|trace| format!("\n{trace}")).unwrap_or_default();
        log.send(Line::new(Level::ERROR, format!("{panic}{trace}")));
    }));
    // SAFETY: the function takes nothing, uses only statics, and does not unwind.
    ensure!(unsafe { libc::atexit(flush_at_exit) } == 0, "cannot have the log written at exit");
    for warning in &settings.warnings {
        tracing::warn!("{warning}");
    }
    Ok(())
}

extern "C" fn flush_at_exit() {
    if let Some(log) = LOG.get() {
        log.flush(LONGEST_FLUSH);
    }
}

/// Puts text on standard error as it is. Once the log has started, this does not wait for the reader.
pub fn print_error(text: String) {
    match LOG.get() {
        Some(log) => log.stderr.push(Entry { text, ..Entry::default() }),
        None => drop(io::stderr().write_all(text.as_bytes())),
    }
}

pub fn register_metrics(registry: &mut Registry) {
    if let Some(log) = LOG.get() {
        registry.register("log_lines_dropped", "Lines that a log's destination did not take", log.dropped.clone());
    }
}

fn subscriber(log: Arc<Log>, options: &Logging) -> impl Subscriber + use<> {
    let layer = tracing_subscriber::fmt::layer().json().without_time().log_internal_errors(false).with_writer(log);
    // Libraries stay silent: their failures reach us as errors, and their debug lines can hold private keys.
    let filter =
        Targets::new().with_target(env!("CARGO_CRATE_NAME"), if options.debug { Level::DEBUG } else { Level::INFO });
    tracing_subscriber::registry().with(layer).with(filter)
}

struct Log {
    /// The destinations that get every line.
    sinks: Vec<Arc<Sink>>,
    /// One of those, or else it gets the lines that they refuse.
    stderr: Arc<Sink>,
    dropped: Family<[(&'static str, &'static str); 1], Counter>,
    dropped_by_haproxy: Counter,
}

impl Log {
    fn open(options: &Logging) -> Result<Self> {
        let file = match (&options.log_dir, &options.log_file) {
            (Some(directory), Some(file)) => Some(directory.join(file)),
            (Some(directory), None) => Some(directory.join(format!("{}.log", program_name()))),
            (None, file) => file.clone(),
        };
        let is_service = file.is_none() && !options.use_stderr && !options.use_json && stderr_is_journal();
        let uses_journal = options.use_journal || is_service;
        let uses_stderr = options.use_stderr || (file.is_none() && !uses_journal);
        let format = if options.use_json { Line::json } else { Line::text };

        let dropped = Family::<_, Counter>::default();
        let counter = |at| dropped.get_or_create(&[("at", at)]).clone();
        let stderr = Sink::start(Stderr, format, counter("stderr"), None)?;
        let fallback = || (!uses_stderr).then(|| stderr.clone());
        let mut sinks = Vec::new();
        if uses_journal {
            sinks.push(Sink::start(Journal::new()?, Line::journal_entry, counter("journal"), fallback())?);
        }
        if let Some(path) = file {
            let sink = Sink::start(LogFile::new(path.clone()), format, counter("file"), fallback());
            sinks.push(sink.with_context(|| format!("cannot open the log file {}", path.display()))?);
        }
        sinks.extend(uses_stderr.then(|| stderr.clone()));
        Ok(Self { sinks, stderr, dropped_by_haproxy: counter("haproxy"), dropped })
    }

    fn send(&self, line: Line) {
        self.dropped_by_haproxy.inc_by(line.dropped_by_haproxy().unwrap_or(0));
        self.sinks.iter().for_each(|sink| sink.send(&line));
    }

    /// Standard error is last, because the others pass lines on to it.
    fn flush(&self, patience: Duration) {
        let deadline = Instant::now() + patience;
        self.sinks.iter().chain([&self.stderr]).for_each(|sink| sink.flush(deadline));
    }
}

/// `fmt` writes one whole event in each call.
impl Write for &Log {
    fn write(&mut self, event: &[u8]) -> io::Result<usize> {
        self.send(Line::from(serde_json::from_slice::<Event>(event)?));
        Ok(event.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// The name that the program was started by, which may be the Python agent's.
fn program_name() -> String {
    let program = PathBuf::from(std::env::args_os().next().unwrap_or_default());
    program.file_name().map_or("lbaas-agent".into(), |name| name.to_string_lossy().into_owned())
}

/// systemd puts the device and inode of its stream in `JOURNAL_STREAM`. That the variable is set is not enough: a
/// process inherits it even if its standard error is redirected.
fn stderr_is_journal() -> bool {
    let stream = rustix::fs::fstat(io::stderr()).map(|stat| format!("{}:{}", stat.st_dev, stat.st_ino));
    stream.is_ok_and(|stream| std::env::var("JOURNAL_STREAM") == Ok(stream))
}

#[cfg(test)]
mod tests {
    use std::fs;
    use std::path::Path;

    use serde_json::{Map, Value};

    use super::line::MAX_VALUE_BYTES;
    use super::*;

    /// Runs `work` with a log in `agent.log` of a new directory, and returns the directory.
    fn logged(options: &str, work: impl FnOnce(&Path)) -> tempfile::TempDir {
        let directory = tempfile::tempdir().unwrap();
        let text = format!("[DEFAULT]\nlog_dir = {}\nlog_file = agent.log\n{options}", directory.path().display());
        let options = Settings::parse(&text).unwrap().logging;
        let log = Arc::new(Log::open(&options).unwrap());
        tracing::subscriber::with_default(subscriber(log.clone(), &options), || work(directory.path()));
        log.flush(Duration::from_secs(60));
        directory
    }

    fn read(directory: &tempfile::TempDir, name: &str) -> String {
        fs::read_to_string(directory.path().join(name)).unwrap()
    }

    fn log_tenant_text(_: &Path) {
        let span = tracing::info_span!("pass", lb_id = %"web", request_id = tracing::field::Empty).entered();
        span.record("request_id", "req-1");
        tracing::warn!(name = "a \"b\"\u{202e}", "one\nINFO two \x1b[2J");
    }

    #[test]
    fn a_text_line_has_the_ids_of_its_span_and_no_control_character() {
        let text = read(&logged("", log_tenant_text), "agent.log");
        let (time, rest) = text.split_once(' ').unwrap();
        time.parse::<jiff::Timestamp>().unwrap();
        let expected = r#"WARN  one\nINFO two \u{1b}[2J lb_id=web request_id=req-1 name="a \"b\"\u{202e}""#;
        assert_eq!(rest, format!("{expected}\n"));
    }

    #[test]
    fn a_json_line_has_the_same_fields() {
        let line: serde_json::Value =
            serde_json::from_str(&read(&logged("use_json = true", log_tenant_text), "agent.log")).unwrap();
        assert_eq!([&line["level"], &line["lb_id"], &line["request_id"]], ["WARN", "web", "req-1"]);
        assert_eq!(line["message"], r"one\nINFO two \u{1b}[2J");
    }

    #[test]
    fn an_inner_field_replaces_an_outer_one_and_every_value_is_text() {
        let directory = logged("use_json = true", |_| {
            let _span = tracing::info_span!("pass", lb_id = "outer", request_id = None::<&str>).entered();
            tracing::info!(lb_id = "inner", milliseconds = 5, "done");
        });
        let mut line: Map<String, Value> = serde_json::from_str(&read(&directory, "agent.log")).unwrap();
        line.remove("time").unwrap().as_str().unwrap().parse::<jiff::Timestamp>().unwrap();
        let expected = serde_json::json!({"level": "INFO", "message": "done", "lb_id": "inner", "milliseconds": "5"});
        assert_eq!(Value::Object(line), expected);
    }

    #[test]
    fn a_value_cannot_add_a_field_to_a_journal_entry() {
        let event = r#"{"level": "WARN", "target": "", "fields": {"message": "a\nPRIORITY=0"},
            "spans": [{"lb_id": "web"}]}"#;
        assert_eq!(
            Line::from(serde_json::from_str::<Event>(event).unwrap()).journal_entry(),
            "PRIORITY=4\nSYSLOG_IDENTIFIER=lbaas-agent\nMESSAGE=a\\nPRIORITY=0 lb_id=web\nLB_ID=web\n"
        );
    }

    #[test]
    fn debug_adds_our_own_lines_and_never_a_librarys() {
        let work = |_: &Path| {
            tracing::debug!("ours");
            tracing::error!(target: "lapin", "theirs");
        };
        assert_eq!(read(&logged("", work), "agent.log"), "");
        assert!(read(&logged("debug = true", work), "agent.log").ends_with(" DEBUG ours\n"));
    }

    #[test]
    fn a_rotated_file_is_left_alone_and_a_new_one_begun() {
        let directory = logged("", |directory| {
            tracing::info!("before");
            while fs::read(directory.join("agent.log")).unwrap_or_default().is_empty() {
                std::thread::yield_now();
            }
            fs::rename(directory.join("agent.log"), directory.join("agent.log.1")).unwrap();
            tracing::info!("after");
        });
        assert!(read(&directory, "agent.log.1").ends_with("before\n"));
        assert!(read(&directory, "agent.log").ends_with("after\n"));
    }

    #[test]
    fn a_huge_value_is_cut_between_characters() {
        let text = read(&logged("", |_| tracing::info!("{}", "€".repeat(100_000))), "agent.log");
        assert!(text.len() < MAX_VALUE_BYTES + 100 && text.ends_with("€…\n"));
    }
}
