//! No subcommand: the Neutron agent, with the flags that start the Python one.

use std::path::PathBuf;

use anyhow::{Result, ensure};

use super::daemon;
use crate::settings::{Flags, Mode, Settings};
use crate::source;

/// What oslo reads when no file is named.
const USUAL_FILES: [&str; 2] = ["/etc/neutron/neutron.conf", "/etc/neutron/neutron-lbaasv2-agent.conf"];

#[derive(clap::Args)]
#[group(skip)]
pub struct Args {
    #[command(flatten)]
    flags: Flags,
    #[command(flatten)]
    oslo: OsloFlags,
}

/// Hidden from the help: they are here so that existing unit files and init scripts keep working.
#[derive(clap::Args)]
struct OsloFlags {
    #[arg(long = "state_path", hide = true)]
    state_path: Option<PathBuf>,
    #[arg(long, hide = true)]
    nodebug: bool,
    #[arg(long, hide = true, alias = "use-syslog")]
    use_journal: bool,
    #[arg(long, hide = true, alias = "nouse-syslog")]
    nouse_journal: bool,
    #[arg(long, hide = true)]
    use_json: bool,
    #[arg(long, hide = true)]
    nouse_json: bool,
    /// The log is always verbose in oslo's sense, and always follows a rotated file.
    #[arg(long = "verbose", short = 'v', hide = true, aliases = ["noverbose", "watch-log-file", "nowatch-log-file"])]
    _always_so: bool,
    #[arg(long, hide = true, aliases = ["log-config", "log_config", "log-date-format", "syslog-log-facility"])]
    log_config_append: Option<String>,
}

pub fn run(Args { mut flags, oslo }: Args) -> Result<()> {
    let program = std::env::args_os().next().map(PathBuf::from).unwrap_or_default();
    if flags.config.is_empty() && program.ends_with("neutron-lbaasv2-agent") {
        flags.config = USUAL_FILES.iter().map(PathBuf::from).filter(|file| file.exists()).collect();
    }
    ensure!(!flags.config.is_empty(), "give --config-file to be a Neutron agent, or a subcommand; see --help");

    let mut settings = Settings::load(&flags, Mode::Neutron)?;
    let logging = &mut settings.logging;
    logging.debug &= !oslo.nodebug;
    logging.use_journal = (logging.use_journal || oslo.use_journal) && !oslo.nouse_journal;
    logging.use_json = (logging.use_json || oslo.use_json) && !oslo.nouse_json;
    if let Some(base) = oslo.state_path.filter(|_| flags.state_dir.is_none())
        && let Ok(below) = settings.haproxy.loadbalancer_state_path.strip_prefix(&settings.agent.state_path)
    {
        settings.haproxy.loadbalancer_state_path = std::path::absolute(base)?.join(below);
    }
    if oslo.log_config_append.is_some() {
        let warning = "--log-config-append, --log-date-format and --syslog-log-facility have no effect; \
            choose the log with log_file, use_journal and use_json";
        settings.warnings.push(warning.to_owned());
    }
    daemon::run(&settings, Mode::Neutron, source::neutron::run)
}
