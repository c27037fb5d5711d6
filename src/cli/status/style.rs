//! Colour, and text that is safe to show.

use std::fmt::Display;
use std::io::{self, IsTerminal};

use clap::builder::styling::AnsiColor;

use crate::admin::status::LoadBalancerStatus;
use crate::model::Printable;

#[derive(Clone, Copy)]
pub struct Style {
    pub colour: bool,
}

impl Style {
    pub fn for_stdout() -> Self {
        let is_declined = std::env::var_os("NO_COLOR").is_some_and(|value| !value.is_empty());
        let is_dumb = std::env::var_os("TERM").is_some_and(|term| term == "dumb");
        Self { colour: io::stdout().is_terminal() && !is_declined && !is_dumb }
    }

    pub fn paint(self, colour: AnsiColor, text: impl Display) -> String {
        let style = colour.on_default();
        if self.colour { format!("{style}{text}{style:#}") } else { text.to_string() }
    }

    /// An operating or provisioning status.
    pub fn status(self, status: impl Display) -> String {
        let word = status.to_string();
        match word.as_str() {
            "ACTIVE" | "ONLINE" => self.paint(AnsiColor::Green, word),
            "DEGRADED" | "DRAINING" | "PENDING_CREATE" => self.paint(AnsiColor::Yellow, word),
            "ERROR" => self.paint(AnsiColor::Red, word),
            _ => word,
        }
    }

    /// One line for each thing that is wrong, starting with `prefix`.
    pub fn troubles(self, prefix: &str, status: &LoadBalancerStatus) -> String {
        let line = |(heading, text): (&str, String)| {
            let colour = if heading == "warning" { AnsiColor::Yellow } else { AnsiColor::Red };
            format!("{prefix}{}: {}\n", self.paint(colour, heading), Printable(&text))
        };
        status.troubles().into_iter().map(line).collect()
    }
}
