//! Checks of what load balancers with peers need.

use std::fs::File;
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};

use super::{Diagnosis, Report};
use crate::model::Model;
use crate::settings::Settings;
use crate::source::files;
use crate::supervise::find_program;

const REMEDY: &str = "install keepalived or set [keepalived] binary, and in a container grant /dev/net/tun";

/// Every planned move needs it.
pub fn check_for_octavia(report: &mut Report, settings: &Settings) {
    report.add("keepalived", version(settings).map_or_else(|cause| Diagnosis::failure(cause, REMEDY), Diagnosis::ok));
}

/// Without the files' `models`, what is missing may never be needed.
pub fn check(report: &mut Report, settings: &Settings, models: Option<&[&Model]>) {
    let host = &settings.agent.host;
    for model in models.unwrap_or_default().iter().filter(|model| !files::is_for(model, host)) {
        let cause = format!("{} has no instance on this host, {host}", model.load_balancer.id);
        report.add("files", Diagnosis::failure(cause, "add one, correct the `host` setting, or delete the file here"));
    }
    let is_needed = models.map(|models| models.iter().any(|model| model.has_peers()));
    let diagnosis = match (version(settings), is_needed) {
        (Ok(version), _) => Diagnosis::ok(version),
        (Err(cause), Some(true)) => Diagnosis::failure(cause, REMEDY),
        (Err(cause), Some(false)) => Diagnosis::ok(format!("no file needs it; {cause:#}")),
        (Err(cause), None) => Diagnosis::warning(cause.context("files with instances will fail"), REMEDY),
    };
    report.add("keepalived", diagnosis);
}

fn version(settings: &Settings) -> Result<String> {
    let name = &settings.keepalived.binary;
    let binary = find_program(name).with_context(|| format!("cannot find {}", name.display()))?;
    let output = Command::new(&binary).arg("--version").stdin(Stdio::null()).output();
    let output = output.with_context(|| format!("cannot run {}", binary.display()))?;
    let printed = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
    let version = printed.strip_prefix("Keepalived v").and_then(|rest| rest.split_whitespace().next());
    let version = version.with_context(|| format!("{} is not keepalived", binary.display()))?;
    ensure!(printed.contains(" VRRP "), "{} was built without VRRP", binary.display());
    File::options().read(true).write(true).open("/dev/net/tun").context("cannot open /dev/net/tun")?;
    Ok(format!("version {version}"))
}
