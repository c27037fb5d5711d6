//! `validate`

use std::path::PathBuf;

use anyhow::{Result, bail};

use super::offline::{HostArgs, OfflineHost};
use super::{counted, print};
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
    let refusals: Vec<_> = checked.iter().filter_map(|file| file.as_ref().err()).collect();
    if !refusals.is_empty() {
        refusals.iter().for_each(|refused| eprintln!("{refused}"));
        bail!("refused {} of {}", refusals.len(), counted(checked.len(), "file"));
    }
    print(format!("No faults in {}.\n", counted(checked.len(), "file")))
}
