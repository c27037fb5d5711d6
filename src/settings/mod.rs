//! Turns flags, and configuration files in oslo's dialect, into the typed settings of every mode.
//!
//! Each file uses only those before it: `ini`, `values`, `resolve`, `options`, `rabbit`, `advice`.

mod advice;
mod ini;
mod options;
mod rabbit;
mod resolve;
#[cfg(test)]
mod tests;
mod values;

use std::path::PathBuf;

use anyhow::Result;

pub use self::options::*;
use self::resolve::Assignments;
pub use self::values::{
    CertificateManager, ChildAction, InterfaceDriver, KeystoneVersion, OvsdbAddress, duration, with_units,
};

/// The flags of every command that reads settings.
#[derive(Clone, Debug, Default, clap::Args)]
pub struct Flags {
    /// A configuration file, or a directory of *.conf files. May be repeated; a later one wins
    // One list for both spellings, because their order on the command line decides which wins.
    #[arg(long = "config-file", visible_alias = "config-dir", value_name = "PATH")]
    pub config: Vec<PathBuf>,
    /// Where the agent keeps its state, in place of `[haproxy] loadbalancer_state_path`
    #[arg(long, value_name = "DIR")]
    pub state_dir: Option<PathBuf>,
    /// Log to this file
    #[arg(long, alias = "logfile", value_name = "FILE")]
    pub log_file: Option<PathBuf>,
    /// The directory of a relative log file
    #[arg(long, alias = "logdir", value_name = "DIR")]
    pub log_dir: Option<PathBuf>,
    /// Log every step
    #[arg(long, short)]
    pub debug: bool,
}

impl Settings {
    /// Reads the files that `flags` name. The flags themselves win over every file.
    pub fn load(flags: &Flags, mode: Mode) -> Result<Self> {
        let mut assignments = no_assignments(mode);
        for path in &flags.config {
            assignments.add_path(path)?;
        }
        let mut settings = Self::with_warnings(&assignments)?;

        if let Some(directory) = &flags.state_dir {
            settings.haproxy.loadbalancer_state_path = std::path::absolute(directory)?;
        }
        let logging = &mut settings.logging;
        logging.log_file = flags.log_file.clone().or(logging.log_file.take());
        logging.log_dir = flags.log_dir.clone().or(logging.log_dir.take());
        logging.debug |= flags.debug;
        Ok(settings)
    }

    /// The settings that one file with this text gives.
    #[cfg(test)]
    pub fn parse(text: &str) -> Result<Self> {
        let mut assignments = no_assignments(Mode::Neutron);
        assignments.add_content("test.conf".as_ref(), text.as_bytes())?;
        Self::with_warnings(&assignments)
    }

    fn with_warnings(assignments: &Assignments) -> Result<Self> {
        let mut settings = Self { warnings: advice::warnings(assignments), ..Self::from_assignments(assignments)? };
        if let Some(url) = rabbit::transport_url(assignments)? {
            settings.messaging.transport_url = url;
        }
        Ok(settings)
    }
}

fn no_assignments(mode: Mode) -> Assignments {
    Assignments::new(defaults(mode).into_iter().chain(rabbit::options()).collect(), FORMER_NAMES)
}
