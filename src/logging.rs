//! The log: to the journal with fields, or to a file or standard error as text or JSON.
//!
//! A line carries the fields of the spans around it, such as `lb_id`. tracing's `fmt` layer gathers them, and hands
//! each event over as JSON. Every value is then escaped here, once for all destinations, so that tenant text can
//! neither forge a line nor steer a terminal. Neither `fmt` nor `tracing-journald` would do that.

use std::fs::File;
use std::io::{self, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::os::unix::net::UnixDatagram;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result};
use indicatif::{ProgressBar, WeakProgressBar};
use parking_lot::Mutex;
use serde_json::{Map, Value};
use tracing::{Level, Subscriber};
use tracing_subscriber::filter::Targets;
use tracing_subscriber::layer::SubscriberExt;

use crate::model::Printable;
use crate::settings::{Logging, Settings};

const JOURNAL_SOCKET: &str = "/run/systemd/journal/socket";
/// Longer values are cut, so that a line always fits one of the journal's datagrams.
const MAX_VALUE_BYTES: usize = 8 << 10;

/// Starts the log, and writes to it the warnings about the settings.
pub fn start(settings: &Settings) -> Result<()> {
    tracing::subscriber::set_global_default(subscriber(&settings.logging)?)?;
    for warning in &settings.warnings {
        tracing::warn!("{warning}");
    }
    Ok(())
}

static PROGRESS: Mutex<Option<WeakProgressBar>> = Mutex::new(None);

/// Keeps lines on standard error from running into this progress bar, for as long as it exists.
pub fn write_above(bar: &ProgressBar) {
    *PROGRESS.lock() = Some(bar.downgrade());
}

fn subscriber(options: &Logging) -> Result<impl Subscriber + use<>> {
    let file = match (&options.log_dir, &options.log_file) {
        (Some(directory), Some(file)) => Some(directory.join(file)),
        (Some(directory), None) => Some(directory.join(format!("{}.log", program_name()))),
        (None, file) => file.clone(),
    };
    if let Some(path) = &file {
        open(path).with_context(|| format!("cannot open the log file {}", path.display()))?;
    }
    let is_service = file.is_none() && !options.use_stderr && !options.use_json && stderr_is_journal();
    let journal = (options.use_journal || is_service).then(UnixDatagram::unbound).transpose()?;
    let stderr = options.use_stderr || (file.is_none() && journal.is_none());
    let destinations = Arc::new(Destinations { file, journal, stderr, json: options.use_json });

    let layer = tracing_subscriber::fmt::layer().json().without_time().with_writer(destinations);
    // Libraries stay silent: their failures reach us as errors, and their debug lines can hold private keys.
    let filter =
        Targets::new().with_target(env!("CARGO_CRATE_NAME"), if options.debug { Level::DEBUG } else { Level::INFO });
    Ok(tracing_subscriber::registry().with(layer).with(filter))
}

struct Destinations {
    /// Opened for each line, so that logrotate may move it without a signal.
    file: Option<PathBuf>,
    journal: Option<UnixDatagram>,
    stderr: bool,
    json: bool,
}

/// `fmt` writes one whole event in each call.
impl Write for &Destinations {
    fn write(&mut self, event: &[u8]) -> io::Result<usize> {
        let line = Line::from(serde_json::from_slice::<Event>(event)?);
        let text = if self.json { line.json() } else { line.text() };
        let mut is_lost = false;
        if let Some(journal) = &self.journal {
            is_lost |= journal.send_to(line.journal_entry().as_bytes(), JOURNAL_SOCKET).is_err();
        }
        if let Some(path) = &self.file {
            is_lost |= open(path).and_then(|mut file| file.write_all(text.as_bytes())).is_err();
        }
        if self.stderr || is_lost {
            // There is nowhere left to report a failure.
            let write = || drop(io::stderr().write_all(text.as_bytes()));
            PROGRESS.lock().as_ref().and_then(WeakProgressBar::upgrade).map_or_else(write, |bar| bar.suspend(write));
        }
        Ok(event.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// An event as `fmt` writes it. Each span has its own name under `name`, beside its fields.
#[derive(serde::Deserialize)]
struct Event {
    level: String,
    fields: Map<String, Value>,
    #[serde(default)]
    spans: Vec<Map<String, Value>>,
}

/// An event with its values escaped and cut.
struct Line {
    level: String,
    message: String,
    fields: Vec<(String, String)>,
}

impl From<Event> for Line {
    fn from(Event { level, mut fields, spans }: Event) -> Self {
        let message = fields.remove("message").map(printable).unwrap_or_default();
        let mut line = Self { level, message, fields: Vec::new() };
        for (name, value) in spans.into_iter().flatten().filter(|(name, _)| name != "name").chain(fields) {
            line.fields.retain(|(outer, _)| *outer != name);
            line.fields.push((name, printable(value)));
        }
        line
    }
}

impl Line {
    fn message_with_fields(&self) -> String {
        let fields =
            self.fields.iter().map(|(name, value)| match value.is_empty() || value.contains([' ', '"', '=']) {
                true => format!(" {name}=\"{}\"", value.replace('"', "\\\"")),
                false => format!(" {name}={value}"),
            });
        self.message.clone() + &fields.collect::<String>()
    }

    fn text(&self) -> String {
        format!("{:.3} {:5} {}\n", jiff::Timestamp::now(), self.level, self.message_with_fields())
    }

    fn json(&self) -> String {
        let time = format!("{:.3}", jiff::Timestamp::now());
        let fixed = [("time", time.as_str()), ("level", &self.level), ("message", &self.message)];
        let fields = self.fields.iter().map(|(name, value)| (name.as_str(), value.as_str()));
        format!("{}\n", fields.chain(fixed).collect::<Value>())
    }

    /// The journal's native protocol, in the simple form that values without newlines allow.
    fn journal_entry(&self) -> String {
        let priority = match self.level.as_str() {
            "ERROR" => 3,
            "WARN" => 4,
            "INFO" => 6,
            _ => 7,
        };
        let fields = self.fields.iter().map(|(name, value)| format!("{}={value}\n", name.to_ascii_uppercase()));
        let (message, fields) = (self.message_with_fields(), fields.collect::<String>());
        format!("PRIORITY={priority}\nSYSLOG_IDENTIFIER=lbaas-agent\nMESSAGE={message}\n{fields}")
    }
}

fn printable(value: Value) -> String {
    let text = if let Value::String(text) = value { text } else { value.to_string() };
    let kept = &text[..text.floor_char_boundary(MAX_VALUE_BYTES)];
    Printable(kept).to_string() + if kept.len() < text.len() { "…" } else { "" }
}

fn open(path: &Path) -> io::Result<File> {
    File::options().create(true).append(true).mode(0o640).open(path)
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

    use super::*;

    /// Runs `work` with a log in `agent.log` of a new directory, and returns the directory.
    fn logged(options: &str, work: impl FnOnce(&Path)) -> tempfile::TempDir {
        let directory = tempfile::tempdir().unwrap();
        let text = format!("[DEFAULT]\nlog_dir = {}\nlog_file = agent.log\n{options}", directory.path().display());
        let log = subscriber(&Settings::parse(&text).unwrap().logging).unwrap();
        tracing::subscriber::with_default(log, || work(directory.path()));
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
        let event = r#"{"level": "WARN", "fields": {"message": "a\nPRIORITY=0"}, "spans": [{"lb_id": "web"}]}"#;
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
