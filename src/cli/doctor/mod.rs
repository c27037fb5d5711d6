//! `doctor`: checks a host before or after installation, and changes nothing.

mod control_plane;
mod firewall;
mod haproxy;
mod instances;
mod machine;
mod network;

use std::fmt::Display;
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};

use super::neutron::dialect;
use super::offline::OfflineHost;
use super::{counted, print};
use crate::model::{Printable, keywords};
use crate::settings::{Flags, Mode, Settings};
use crate::source::neutron::pools_of_python_agent;

const NEUTRON_FILES: [&str; 2] = ["/etc/neutron/neutron.conf", "/etc/neutron/lbaas_agent.ini"];
const OUR_FILE: &str = "/etc/lbaas-agent/agent.conf";

#[derive(clap::Args)]
pub struct Args {
    /// The mode to check the host for
    mode: Mode,
    /// In standalone mode, the directory of load balancer files, to check them and their bridges too
    #[arg(value_name = "DIR")]
    directory: Option<PathBuf>,
    #[command(flatten)]
    flags: Flags,
}

keywords!(
    /// After a warning the agent works, but not in every respect.
    Grade { Ok = "ok", Warning = "WARN", Failure = "FAIL" }
);

struct Diagnosis {
    grade: Grade,
    /// What was found, and under it the remedy if one is needed.
    lines: String,
}

impl Diagnosis {
    fn ok(detail: impl Display) -> Self {
        Self { grade: Grade::Ok, lines: detail.to_string() }
    }

    fn warning(cause: impl Display, remedy: impl Display) -> Self {
        Self { grade: Grade::Warning, ..Self::failure(cause, remedy) }
    }

    fn failure(cause: impl Display, remedy: impl Display) -> Self {
        // The alternate form gives an error with its causes.
        Self { grade: Grade::Failure, lines: format!("{}\nremedy: {remedy}", format!("{cause:#}").trim_end()) }
    }
}

#[derive(Default)]
struct Report {
    failures: usize,
    warnings: usize,
}

impl Report {
    /// Prints the diagnosis at once, since a later check may wait for a broker.
    fn add(&mut self, check: &str, Diagnosis { grade, lines }: Diagnosis) {
        self.failures += usize::from(grade == Grade::Failure);
        self.warnings += usize::from(grade == Grade::Warning);
        let mut margin = format!("{grade:6}{check}");
        for line in lines.lines() {
            // With nobody reading, the exit status must still be right.
            let _ = print(format!("{:20}{}\n", std::mem::take(&mut margin), Printable(line)));
        }
    }
}

pub fn run(Args { mode, directory, mut flags }: Args) -> Result<()> {
    ensure!(directory.is_none() || mode == Mode::Standalone, "only the standalone mode takes a directory");
    if flags.config.is_empty() {
        let of_neutron = NEUTRON_FILES.iter().filter(|_| dialect(mode).is_some());
        flags.config = of_neutron.chain([&OUR_FILE]).map(PathBuf::from).filter(|file| file.exists()).collect();
    }
    let mut report = Report::default();
    let settings = check_settings(&mut report, &flags, mode);
    report.add("privileges", machine::privileges());
    report.add("kernel", machine::kernel());
    report.add("namespaces", network::namespaces());
    report.add("nft", network::nft());
    report.add("python agent", machine::python_agent());
    if let Some(settings) = settings {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        runtime.block_on(check_with(&mut report, settings, mode, directory.as_deref()));
        // A name lookup that hangs is not worth waiting for.
        runtime.shutdown_background();
    }
    ensure!(report.failures == 0, "{} failed", counted(report.failures, "check"));
    print(format!("\nThis host is ready, with {}.\n", counted(report.warnings, "warning")))
}

fn check_settings(report: &mut Report, flags: &Flags, mode: Mode) -> Option<Settings> {
    let settings = Settings::load(flags, mode);
    let files: Vec<_> = flags.config.iter().map(|file| file.display().to_string()).collect();
    let diagnosis = match &settings {
        Err(cause) => Diagnosis::failure(cause, "correct this first: the checks that need the settings are left out"),
        Ok(Settings { warnings, .. }) if !warnings.is_empty() => {
            Diagnosis::warning(warnings.join("\n"), "correct or remove these lines")
        }
        Ok(_) if files.is_empty() => Diagnosis::ok("the defaults"),
        Ok(_) => Diagnosis::ok(files.join(", ")),
    };
    report.add("settings", diagnosis);
    settings.ok()
}

async fn check_with(report: &mut Report, settings: Settings, mode: Mode, directory: Option<&Path>) {
    let state = &settings.haproxy.loadbalancer_state_path;
    let mut inherited = if mode == Mode::LbaasV1 { pools_of_python_agent(state) } else { Vec::new() };
    inherited.retain(|id| !state.join("v2").join(&**id).exists());
    let held = std::fs::read_dir(state.join("v2")).map_or(0, Iterator::count) + inherited.len();
    haproxy::check(report, &settings.haproxy);
    report.add("state", machine::state_directory(state, mode));
    machine::orphans(state, &inherited).into_iter().for_each(|orphans| report.add("state", orphans));
    report.add("descriptors", machine::descriptors(settings.haproxy.max_connections, held));
    report.add("neighbours", network::neighbours(held));
    if mode == Mode::Octavia {
        instances::check_for_octavia(report, &settings);
    }
    if mode != Mode::Standalone {
        report.add("network", network::interface_driver(&settings.network).await);
        control_plane::check(report, &settings, dialect(mode), held).await;
    } else if let Some(directory) = directory {
        network::check_files(report, &OfflineHost::with_settings(settings), directory).await;
    } else {
        instances::check(report, &settings, None);
        firewall::check(report, &firewall::every_bridge());
    }
}
