//! Colour, which `console` leaves out where it is not wanted, and text that is safe to show.

use std::fmt::Display;

use console::style;

use crate::admin::status::{LoadBalancerStatus, PeerStatus};
use crate::model::Printable;

/// An operating or provisioning status, or a role.
pub fn coloured(status: impl Display) -> String {
    let word = status.to_string();
    match word.as_str() {
        "ACTIVE" | "ONLINE" | "active" => style(word).green().to_string(),
        "DEGRADED" | "DRAINING" | "PENDING_CREATE" => style(word).yellow().to_string(),
        "ERROR" | "fault" => style(word).red().to_string(),
        _ => word,
    }
}

pub fn role_of(peer: &PeerStatus) -> String {
    peer.role.map_or_else(|| "unknown".to_owned(), coloured)
}

/// The error, the refusals and the warning, on lines that start with `prefix`.
pub fn troubles(prefix: &str, status: &LoadBalancerStatus) -> String {
    let line = |heading, text: &str| format!("{prefix}{heading}: {}\n", Printable(text));
    let errors = status.error.iter().flat_map(|error| error.lines()).map(|text| line(style("error").red(), text));
    let refusals =
        status.refusals.iter().map(|it| line(style("refused").red(), &format!("{} {}: {}", it.kind, it.id, it.reason)));
    let warning = status.warning.iter().map(|text| line(style("warning").yellow(), text));
    errors.chain(refusals).chain(warning).collect()
}
