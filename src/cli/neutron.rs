//! No subcommand, or `lbaas-v1`: the Neutron agents, with the flags that start the Python ones.

use std::path::PathBuf;

use anyhow::{Result, ensure};

use super::daemon;
use crate::settings::{Flags, Mode, Settings};
use crate::source::neutron::{self, Dialect};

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

/// `None` for the modes that are not an agent of neutron-server.
pub fn dialect(mode: Mode) -> Option<Dialect> {
    match mode {
        Mode::LbaasV1 => Some(Dialect::V1),
        Mode::Neutron => Some(Dialect::V2),
        Mode::Standalone | Mode::Octavia => None,
    }
}

fn is_started_as(dialect: Dialect) -> bool {
    std::env::args_os().next().is_some_and(|program| PathBuf::from(program).ends_with(dialect.names().binary))
}

pub fn run_by_name(args: Args) -> Result<()> {
    run(args, if is_started_as(Dialect::V1) { Dialect::V1 } else { Dialect::V2 })
}

pub fn run(Args { mut flags, oslo }: Args, dialect: Dialect) -> Result<()> {
    let mode = if dialect == Dialect::V1 { Mode::LbaasV1 } else { Mode::Neutron };
    if flags.config.is_empty() && is_started_as(dialect) {
        // What oslo reads when no file is named.
        let files = ["neutron", dialect.names().binary].map(|name| PathBuf::from(format!("/etc/neutron/{name}.conf")));
        flags.config = files.into_iter().filter(|file| file.exists()).collect();
    }
    ensure!(!flags.config.is_empty(), "give --config-file to be a Neutron agent, or a subcommand; see --help");

    let mut settings = Settings::load(&flags, mode)?;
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
    daemon::run(&settings, mode, async |settings, engine| neutron::run(settings, engine, dialect).await)
}
