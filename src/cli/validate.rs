//! `validate`

use std::path::PathBuf;

use anyhow::{Result, bail};

use super::offline::{HostArgs, OfflineHost};
use super::{counted, print};
use crate::model::{Model, Printable, tls_warnings, x509};
use crate::source::files;

#[derive(clap::Args)]
pub struct Args {
    /// Standalone files, or directories of them. The files of one directory are also checked against each other
    #[arg(required = true, value_name = "FILE_OR_DIR")]
    paths: Vec<PathBuf>,
    #[command(flatten)]
    host: HostArgs,
}

pub fn run(args: &Args) -> Result<()> {
    let host = OfflineHost::new(&args.host)?;
    let checked: Vec<_> =
        host.with_loader(|loader| args.paths.iter().flat_map(|path| files::check(loader, path)).collect());
    let warnings: usize = checked.iter().flatten().map(warn_about).sum();
    let refusals: Vec<_> = checked.iter().filter_map(|file| file.as_ref().err()).collect();
    if !refusals.is_empty() {
        refusals.iter().for_each(|refused| eprintln!("{refused}"));
        bail!("refused {} of {}", refusals.len(), counted(checked.len(), "file"));
    }
    let but = if warnings == 0 { String::new() } else { format!(", but {}", counted(warnings, "warning")) };
    print(format!("No faults in {}{but}.\n", counted(checked.len(), "file")))
}

/// Prints what `status` would warn of, and says how many lines that was.
pub(super) fn warn_about(Model { load_balancer, .. }: &Model) -> usize {
    let warnings = tls_warnings(load_balancer, x509::now());
    warnings.iter().for_each(|warning| eprintln!("warning: {}: {}", load_balancer.id, Printable(warning)));
    warnings.len()
}
