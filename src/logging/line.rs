//! The formats of a line. Every value is escaped here, once for all destinations, so that tenant text can neither forge
//! a line nor steer a terminal. Neither `fmt` nor `tracing-journald` would do that.

use serde_json::{Map, Value};
use tracing::Level;

use crate::model::Printable;

/// Longer values are cut, so that a line always fits one of the journal's datagrams.
pub const MAX_VALUE_BYTES: usize = 8 << 10;
/// The target of events that are tenants' access logs.
const ACCESS_TARGET: &str = concat!(env!("CARGO_CRATE_NAME"), "::access");

/// An event as `fmt` writes it. Each span has its own name under `name`, beside its fields.
#[derive(serde::Deserialize)]
pub struct Event {
    level: String,
    target: String,
    fields: Map<String, Value>,
    #[serde(default)]
    spans: Vec<Map<String, Value>>,
}

/// An event with its values escaped and cut.
pub struct Line {
    level: String,
    message: String,
    fields: Vec<(String, String)>,
    is_access: bool,
}

impl From<Event> for Line {
    fn from(Event { level, target, mut fields, spans }: Event) -> Self {
        let message = fields.remove("message").map(printable).unwrap_or_default();
        let mut line = Self { level, message, fields: Vec::new(), is_access: target == ACCESS_TARGET };
        for (name, value) in spans.into_iter().flatten().filter(|(name, _)| name != "name").chain(fields) {
            line.fields.retain(|(outer, _)| *outer != name);
            line.fields.push((name, printable(value)));
        }
        line
    }
}

impl Line {
    /// A line that cannot go through `tracing`, because it may be about a fault there.
    pub fn new(level: Level, message: String) -> Self {
        Self { level: level.to_string(), message: printable(message.into()), fields: Vec::new(), is_access: false }
    }

    /// The load balancer whose access log this is part of.
    pub fn tenant(&self) -> Option<&str> {
        self.access_field("lb_id")
    }

    /// How many lines of an access log this says that haproxy has dropped.
    pub fn dropped_by_haproxy(&self) -> Option<u64> {
        self.access_field("dropped_lines")?.parse().ok()
    }

    fn access_field(&self, wanted: &str) -> Option<&str> {
        self.fields.iter().find(|(name, _)| self.is_access && name == wanted).map(|(_, value)| value.as_str())
    }

    fn message_with_fields(&self) -> String {
        let fields =
            self.fields.iter().map(|(name, value)| match value.is_empty() || value.contains([' ', '"', '=']) {
                true => format!(" {name}=\"{}\"", value.replace('"', "\\\"")),
                false => format!(" {name}={value}"),
            });
        self.message.clone() + &fields.collect::<String>()
    }

    pub fn text(&self) -> String {
        format!("{:.3} {:5} {}\n", jiff::Timestamp::now(), self.level, self.message_with_fields())
    }

    pub fn json(&self) -> String {
        let time = format!("{:.3}", jiff::Timestamp::now());
        let fixed = [("time", time.as_str()), ("level", &self.level), ("message", &self.message)];
        let fields = self.fields.iter().map(|(name, value)| (name.as_str(), value.as_str()));
        format!("{}\n", fields.chain(fixed).collect::<Value>())
    }

    /// The journal's native protocol, in the simple form that values without newlines allow.
    pub fn journal_entry(&self) -> String {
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
