//! A program that is run once for each of many directories.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use parking_lot::Mutex;

use super::census::{DirectoryOf, Sighting, canonical, census};
use super::launch::close_inherited_descriptors_on_exec;
use super::scope::Systemd;

/// A census looks at every process on the host, so load balancers that start together share one.
const RECENT: Duration = Duration::from_secs(1);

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
    by_network: Mutex<ByNetwork>,
}

/// The last census, by the inode of each process's network namespace.
struct ByNetwork {
    at: Instant,
    sightings: BTreeMap<u64, Vec<Sighting>>,
}

impl ByNetwork {
    fn of(census: &BTreeMap<PathBuf, Vec<Sighting>>) -> Self {
        let mut sightings = BTreeMap::<_, Vec<_>>::new();
        census.values().flatten().for_each(|sighting| sightings.entry(sighting.network).or_default().push(*sighting));
        sightings.values_mut().for_each(|each| each.sort());
        Self { at: Instant::now(), sightings }
    }
}

impl Program {
    pub fn new(name: &'static str, directory_of: DirectoryOf, on_death: OnDeath) -> Result<Self> {
        close_inherited_descriptors_on_exec().context("cannot list the agent's descriptors")?;
        let found = census(directory_of).context("cannot list processes")?;
        let by_network = ByNetwork::of(&found).into();
        Ok(Self { name, on_death, systemd: Systemd::detect(), directory_of, found: found.into(), by_network })
    }

    /// Whether processes get scopes, without which no limit applies.
    pub fn has_scopes(&self) -> bool {
        self.systemd.is_some()
    }

    /// The processes in a network namespace, from whatever directory they run, oldest first. Unless they must be
    /// `recent`, they may be those of the agent's start.
    pub(super) fn take_in_network(&self, inode: u64, recent: bool) -> Result<Vec<Sighting>> {
        let mut last = self.by_network.lock();
        if recent && last.at.elapsed() > RECENT {
            *last = ByNetwork::of(&census(self.directory_of).context("cannot list processes")?);
        }
        Ok(last.sightings.remove(&inode).unwrap_or_default())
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
