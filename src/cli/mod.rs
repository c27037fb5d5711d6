//! The command line. Each subcommand has a file, and `daemon` is what the modes share.

mod daemon;
mod doctor;
mod drain;
mod neutron;
mod offline;
mod plan;
mod release;
mod render;
mod resync;
mod service;
mod status;
mod validate;
mod wait;

use std::io::{self, Write};
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Result;
use clap::{CommandFactory, Parser, Subcommand};

use crate::admin::Client;
use crate::admin::status::LoadBalancerStatus;
use crate::logging;
use crate::model::Printable;
use crate::settings::{Flags, Mode, Settings};
use crate::source::neutron::Dialect;
use crate::source::{files, octavia};

/// Load balancers in network namespaces, for OpenStack or from files.
///
/// With no subcommand, it is the LBaaS v2 agent of the neutron-server that the configuration files name. Stopping it
/// interrupts no traffic. SIGHUP makes it resync.
#[derive(Parser)]
#[command(name = "lbaas-agent", version, args_conflicts_with_subcommands = true, args_override_self = true)]
struct CommandLine {
    #[command(flatten)]
    neutron: neutron::Args,
    #[command(subcommand)]
    command: Option<Command>,
}

#[derive(Subcommand)]
enum Command {
    /// Serve one load balancer for each YAML or JSON file in a directory, and follow changes to them
    Standalone {
        /// The directory of load balancer files
        #[arg(value_name = "DIR")]
        directory: PathBuf,
        #[command(flatten)]
        flags: Flags,
    },
    /// Be a host of the Octavia provider
    Octavia(Flags),
    /// Be the LBaaS v1 agent of a neutron-server, as when started under the name neutron-lbaas-agent
    LbaasV1(neutron::Args),
    /// Hand this host's VIPs to their peers, or under Octavia move its load balancers to other hosts
    Drain(drain::Args),
    /// Show what the running agent serves
    Status(status::Args),
    /// Wait until members have no connections
    Wait(wait::Args),
    /// Check this host, and give a remedy for each fault
    Doctor(doctor::Args),
    /// Check standalone files, and name the place, cause and remedy of each fault
    Validate(validate::Args),
    /// Show what saving a standalone file would change, and whether it needs a reload
    Plan(plan::Args),
    /// Print the haproxy configuration of a standalone file
    Render(render::Args),
    /// Print the JSON Schema of standalone files, for editors
    Schema,
    /// Make the running agent compare everything with its source now, and wait until it has
    Resync(resync::Args),
    /// Remove this host's copy of a load balancer that its source no longer lists here
    Release(release::Args),
    /// Print the manual page
    #[command(hide = true)]
    Manual,
    /// Print shell completions
    #[command(hide = true)]
    Completions { shell: clap_complete::Shell },
}

pub fn main() -> ExitCode {
    let CommandLine { neutron, command } = match CommandLine::try_parse() {
        Ok(line) => line,
        // Monitoring would take clap's 2 for CRITICAL.
        Err(usage) if usage.use_stderr() && std::env::args_os().any(|word| word == "--check") => {
            drop(usage.print());
            return (status::Verdict::Unknown as u8).into();
        }
        Err(usage) => usage.exit(),
    };
    match run(command, neutron) {
        Ok(()) => ExitCode::SUCCESS,
        // As with `lbaas-agent status | head`.
        Err(cause) if cause.is::<OutputClosed>() => ExitCode::SUCCESS,
        Err(cause) => {
            let ExitWith { code, cause } = cause.downcast().unwrap_or_else(|it| ExitWith { code: 1, cause: Some(it) });
            if let Some(cause) = cause {
                let prefix = if cause.is::<files::Refused>() { "" } else { "lbaas-agent: " };
                let lines: Vec<_> = format!("{cause:#}").lines().map(|line| Printable(line).to_string()).collect();
                logging::print_error(format!("{prefix}{}\n", lines.join("\n")));
            }
            code.into()
        }
    }
}

/// A failure that scripts tell from others by its exit code.
#[derive(Debug, thiserror::Error)]
#[error("exit code {code}")]
struct ExitWith {
    code: u8,
    /// `None` if the command has said it all.
    cause: Option<anyhow::Error>,
}

fn run(command: Option<Command>, neutron: neutron::Args) -> Result<()> {
    let Some(command) = command else { return neutron::run_by_name(neutron) };
    match command {
        Command::Standalone { directory, flags } => {
            let settings = Settings::load(&flags, Mode::Standalone)?;
            daemon::run(&settings, Mode::Standalone, async |settings, engine| {
                files::run(settings, engine, &directory).await
            })
        }
        Command::Octavia(flags) => daemon::run(&Settings::load(&flags, Mode::Octavia)?, Mode::Octavia, octavia::run),
        Command::LbaasV1(args) => neutron::run(args, Dialect::V1),
        Command::Drain(args) => drain::run(&args),
        Command::Status(args) => status::run(&args),
        Command::Wait(args) => wait::run(&args),
        Command::Doctor(args) => doctor::run(args),
        Command::Validate(args) => validate::run(&args),
        Command::Plan(args) => plan::run(&args),
        Command::Render(args) => render::run(&args),
        Command::Schema => print(serde_json::to_string_pretty(&*files::SCHEMA)? + "\n"),
        Command::Resync(args) => resync::run(args),
        Command::Release(args) => release::run(args),
        Command::Manual => print(manual()?),
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut CommandLine::command(), "lbaas-agent", &mut script);
            print(script)
        }
    }
}

/// One page, with a section for each subcommand.
fn manual() -> Result<Vec<u8>> {
    let mut command = CommandLine::command().disable_help_subcommand(true);
    command.build();
    let (mut page, whole) = (Vec::new(), clap_mangen::Man::new(command.clone()).section("8"));
    whole.render_title(&mut page)?;
    whole.render_name_section(&mut page)?;
    whole.render_synopsis_section(&mut page)?;
    whole.render_description_section(&mut page)?;
    whole.render_options_section(&mut page)?;
    for subcommand in command.get_subcommands().filter(|subcommand| !subcommand.is_hide_set()) {
        let (mut section, part) = (Vec::new(), clap_mangen::Man::new(subcommand.clone()));
        part.render_synopsis_section(&mut section)?;
        part.render_description_section(&mut section)?;
        part.render_options_section(&mut section)?;
        writeln!(page, ".SH {}", subcommand.get_name().to_uppercase())?;
        for line in String::from_utf8(section)?.lines() {
            writeln!(page, "{}", if line.starts_with(".SH") { ".PP" } else { line })?;
        }
    }
    Ok(page)
}

/// How the commands that talk to a running agent find it.
#[derive(Clone, clap::Args)]
struct AgentArgs {
    /// The agent's state directory, if it is not the usual one
    #[arg(long, value_name = "DIR")]
    state_dir: Option<PathBuf>,
    /// The agent's configuration files, to learn its state directory from
    #[arg(long = "config-file", visible_alias = "config-dir", value_name = "PATH")]
    config: Vec<PathBuf>,
}

impl AgentArgs {
    fn find(&self) -> Result<Client> {
        let flags = Flags { config: self.config.clone(), state_dir: self.state_dir.clone(), ..Flags::default() };
        let mut candidates = Vec::new();
        for mode in [Mode::Standalone, Mode::Neutron, Mode::Octavia] {
            let directory = Settings::load(&flags, mode)?.haproxy.loadbalancer_state_path;
            if !candidates.contains(&directory) {
                candidates.push(directory);
            }
        }
        Client::find(&candidates)
    }
}

#[derive(Debug, thiserror::Error)]
#[error("standard output is closed")]
struct OutputClosed;

/// `println!` would panic on a closed pipe.
fn print(output: impl AsRef<[u8]>) -> Result<()> {
    let mut stdout = io::stdout().lock();
    stdout.write_all(output.as_ref()).and_then(|()| stdout.flush()).map_err(|error| match error.kind() {
        io::ErrorKind::BrokenPipe => OutputClosed.into(),
        _ => error.into(),
    })
}

/// "1 file", "2 files".
fn counted(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

const MOST_NAMED: usize = 10;

/// The first few ids, unless there are none.
fn named<'a>(statuses: impl Iterator<Item = &'a LoadBalancerStatus>) -> Option<String> {
    let ids: Vec<&str> = statuses.map(|status| &*status.id).collect();
    let more = if ids.len() > MOST_NAMED { format!(" and {} more", ids.len() - MOST_NAMED) } else { String::new() };
    (!ids.is_empty()).then(|| ids[..ids.len().min(MOST_NAMED)].join(", ") + &more)
}
