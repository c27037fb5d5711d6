//! The log: to the journal with fields, or to a file or standard error as text or JSON.
//!
//! A line carries the fields of the spans around it, so work on a load balancer runs in
//! `info_span!("pass", lb_id = %id, request_id)`. Every value is escaped here, once for all destinations, so that
//! tenant text can neither forge a line nor drive a terminal.

use std::fmt::{self, Write as _};
use std::fs::{self, File};
use std::io::{self, Write as _};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::os::unix::net::UnixDatagram;
use std::path::{Path, PathBuf};

use anyhow::{Context as _, Result};
use parking_lot::Mutex;
use tracing::field::{Field, Visit};
use tracing::{Event, Level, Subscriber, span};
use tracing_subscriber::filter::Targets;
use tracing_subscriber::layer::{Context, Layer, SubscriberExt};
use tracing_subscriber::registry::LookupSpan;

use crate::model::Printable;
use crate::settings::{Logging, Settings};

const JOURNAL_SOCKET: &str = "/run/systemd/journal/socket";
/// Longer values are cut, so that a line always fits one datagram.
const MAX_VALUE_BYTES: usize = 8 << 10;

/// Starts the log, and writes to it the warnings about the settings.
pub fn start(settings: &Settings) -> Result<()> {
    let options = &settings.logging;
    // Libraries stay silent: their failures reach us as errors, and their debug lines hold whole messages, keys included.
    let filter =
        Targets::new().with_target(env!("CARGO_CRATE_NAME"), if options.debug { Level::DEBUG } else { Level::INFO });
    tracing::subscriber::set_global_default(tracing_subscriber::registry().with(Log::open(options)?).with(filter))?;
    for warning in &settings.warnings {
        tracing::warn!("{warning}");
    }
    Ok(())
}

static PROGRESS: Mutex<Option<indicatif::ProgressBar>> = Mutex::new(None);

/// Keeps lines on standard error from running into this progress bar.
pub fn write_above(bar: Option<indicatif::ProgressBar>) {
    *PROGRESS.lock() = bar;
}

struct Log {
    file: Option<Mutex<LogFile>>,
    journal: Option<UnixDatagram>,
    stderr: bool,
    json: bool,
}

impl Log {
    fn open(options: &Logging) -> Result<Self> {
        let path = match (&options.log_dir, &options.log_file) {
            (Some(directory), Some(file)) => Some(directory.join(file)),
            (Some(directory), None) => Some(directory.join(format!("{}.log", program_name()))),
            (None, file) => file.clone(),
        };
        let file = path
            .map(|path| LogFile::open(&path).with_context(|| format!("cannot open the log file {}", path.display())))
            .transpose()?;
        let is_service = file.is_none() && !options.use_stderr && !options.use_json && stderr_is_journal();
        let journal = (options.use_journal || is_service).then(UnixDatagram::unbound).transpose()?;
        let stderr = options.use_stderr || (file.is_none() && journal.is_none());
        Ok(Self { file: file.map(Mutex::new), journal, stderr, json: options.use_json })
    }

    fn write(&self, level: Level, fields: &Fields) {
        let line = || if self.json { fields.json(level) } else { fields.text(level) };
        let mut is_lost = false;
        if let Some(journal) = &self.journal {
            is_lost |= journal.send_to(fields.journal(level).as_bytes(), JOURNAL_SOCKET).is_err();
        }
        if let Some(file) = &self.file {
            is_lost |= file.lock().append(&line()).is_err();
        }
        if self.stderr || is_lost {
            // There is nowhere left to report a failure.
            let write = || drop(io::stderr().write_all(line().as_bytes()));
            PROGRESS.lock().as_ref().map_or_else(write, |bar| bar.suspend(write));
        }
    }
}

impl<S: Subscriber + for<'a> LookupSpan<'a>> Layer<S> for Log {
    fn on_new_span(&self, attributes: &span::Attributes<'_>, id: &span::Id, context: Context<'_, S>) {
        let mut fields = Fields::default();
        attributes.record(&mut fields);
        if let Some(span) = context.span(id) {
            span.extensions_mut().insert(fields);
        }
    }

    fn on_record(&self, id: &span::Id, values: &span::Record<'_>, context: Context<'_, S>) {
        if let Some(span) = context.span(id)
            && let Some(fields) = span.extensions_mut().get_mut::<Fields>()
        {
            values.record(fields);
        }
    }

    fn on_event(&self, event: &Event<'_>, context: Context<'_, S>) {
        let mut fields = Fields::default();
        for span in context.event_scope(event).into_iter().flat_map(|scope| scope.from_root()) {
            for (name, value) in span.extensions().get::<Fields>().into_iter().flat_map(|outer| &outer.named) {
                fields.set(name, value.clone());
            }
        }
        event.record(&mut fields);
        self.write(*event.metadata().level(), &fields);
    }
}

/// What a line or a span says, already escaped.
#[derive(Default)]
struct Fields {
    message: String,
    named: Vec<(&'static str, String)>,
}

impl Fields {
    fn set(&mut self, name: &'static str, value: String) {
        if name == "message" {
            self.message = value;
        } else {
            self.named.retain(|(other, _)| *other != name);
            self.named.push((name, value));
        }
    }

    fn sentence(&self) -> String {
        let mut sentence = self.message.clone();
        for (name, value) in &self.named {
            let _ = if value.is_empty() || value.contains([' ', '"', '=']) {
                write!(sentence, " {name}=\"{}\"", value.replace('"', "\\\""))
            } else {
                write!(sentence, " {name}={value}")
            };
        }
        sentence
    }

    fn text(&self, level: Level) -> String {
        format!("{:.3} {level:5} {}\n", jiff::Timestamp::now(), self.sentence())
    }

    fn json(&self, level: Level) -> String {
        let time = format!("{:.3}", jiff::Timestamp::now());
        let fixed = [("time", time.as_str()), ("level", level.as_str()), ("message", self.message.as_str())];
        let named = self.named.iter().map(|(name, value)| (*name, value.as_str()));
        format!("{}\n", named.chain(fixed).collect::<serde_json::Value>())
    }

    /// The journal's native protocol, in the simple form that values without newlines allow.
    fn journal(&self, level: Level) -> String {
        let priority = match level {
            Level::ERROR => 3,
            Level::WARN => 4,
            Level::INFO => 6,
            _ => 7,
        };
        let mut entry = format!("PRIORITY={priority}\nSYSLOG_IDENTIFIER=lbaas-agent\nMESSAGE={}\n", self.sentence());
        for (name, value) in &self.named {
            let _ = writeln!(entry, "{}={value}", name.to_ascii_uppercase().replace('.', "_"));
        }
        entry
    }
}

impl Visit for Fields {
    fn record_str(&mut self, field: &Field, value: &str) {
        let kept = &value[..value.floor_char_boundary(MAX_VALUE_BYTES)];
        self.set(field.name(), Printable(kept).to_string() + if kept.len() < value.len() { "…" } else { "" });
    }

    fn record_debug(&mut self, field: &Field, value: &dyn fmt::Debug) {
        self.record_str(field, &format!("{value:?}"));
    }
}

/// A file that is opened again once its path names another, so that rotation needs no signal.
struct LogFile {
    path: PathBuf,
    file: File,
    inode: u64,
}

impl LogFile {
    fn open(path: &Path) -> io::Result<Self> {
        let file = File::options().create(true).append(true).mode(0o640).open(path)?;
        Ok(Self { path: path.to_owned(), inode: file.metadata()?.ino(), file })
    }

    fn append(&mut self, line: &str) -> io::Result<()> {
        if !fs::metadata(&self.path).is_ok_and(|present| present.ino() == self.inode) {
            *self = Self::open(&self.path)?;
        }
        self.file.write_all(line.as_bytes())
    }
}

/// The name that the program was started by, which may be the Python agent's.
fn program_name() -> String {
    let program = PathBuf::from(std::env::args_os().next().unwrap_or_default());
    program.file_name().map_or("lbaas-agent".into(), |name| name.to_string_lossy().into_owned())
}

/// systemd names the stream that it gave us. A mere descendant of a service inherits the name but not the stream.
fn stderr_is_journal() -> bool {
    let stream = rustix::fs::fstat(io::stderr()).map(|stat| format!("{}:{}", stat.st_dev, stat.st_ino));
    stream.is_ok_and(|stream| std::env::var("JOURNAL_STREAM") == Ok(stream))
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Runs `work` with a log in `agent.log` of a new directory, and returns the directory.
    fn logged(options: &str, work: impl FnOnce(&Path)) -> tempfile::TempDir {
        let directory = tempfile::tempdir().unwrap();
        let text = format!("[DEFAULT]\nlog_dir = {}\nlog_file = agent.log\n{options}", directory.path().display());
        let log = Log::open(&Settings::parse(&text).unwrap().logging).unwrap();
        tracing::subscriber::with_default(tracing_subscriber::registry().with(log), || work(directory.path()));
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
