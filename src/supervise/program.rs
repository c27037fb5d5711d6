//! A program that is run once for each of many directories.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use parking_lot::Mutex;

use super::census::{DirectoryOf, Sighting, canonical, census};
use super::launch::close_inherited_descriptors_on_exec;
use super::scope::Systemd;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum OnDeath {
    Respawn,
    OnlyReport,
    EndAgent,
}

pub struct Program {
    pub(super) name: &'static str,
    pub(super) on_death: OnDeath,
    pub(super) systemd: Option<Systemd>,
    directory_of: DirectoryOf,
    /// What ran when the agent started, until it is adopted.
    found: Mutex<BTreeMap<PathBuf, Vec<Sighting>>>,
}

impl Program {
    pub fn new(name: &'static str, directory_of: DirectoryOf, on_death: OnDeath) -> Result<Self> {
        close_inherited_descriptors_on_exec().context("cannot list the agent's descriptors")?;
        let found = census(directory_of).context("cannot list processes")?.into();
        Ok(Self { name, on_death, systemd: Systemd::detect(), directory_of, found })
    }

    /// The processes that ran from this directory when the agent started, oldest first.
    pub(super) fn take_found(&self, directory: &Path) -> Vec<Sighting> {
        self.found.lock().remove(&canonical(directory)).unwrap_or_default()
    }

    /// The processes that run from this directory now, oldest first. It looks at every process on the host.
    pub(super) fn find_again(&self, directory: &Path) -> Result<Vec<Sighting>> {
        let mut found = census(self.directory_of).context("cannot list processes")?;
        Ok(found.remove(&canonical(directory)).unwrap_or_default())
    }
}
