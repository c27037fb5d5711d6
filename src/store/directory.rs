//! The state directory: one agent at a time, and a directory for each load balancer that it owns.

use std::fs::{self, File};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use parking_lot::Mutex;
use rustix::fs::{FlockOperation, fcntl_lock};
use rustix::io::Errno;

use super::file::{Durability, create_directory, remove_if_present, remove_tree, write_atomically};
use crate::model::Id;

const LOCK: &str = "agent.lock";

pub struct StateDirectory {
    root: PathBuf,
    /// Those of directories that were moved away stay, so that no second agent starts there.
    locks: Mutex<Vec<File>>,
}

/// While this file exists, the host hands what it can to other hosts, and is given nothing.
pub fn drain_marker(state_directory: &Path) -> PathBuf {
    state_directory.join("draining")
}

pub fn mark_draining(state_directory: &Path, is_on: bool) -> Result<()> {
    let marker = drain_marker(state_directory);
    if is_on { write_atomically(&marker, b"", 0o644, Durability::PowerLoss) } else { remove_if_present(&marker) }
}

/// A place in memory for the load balancer whose directory is `home`. Two agents may have one id, but not one directory.
pub fn run_directory(home: &Path) -> PathBuf {
    Path::new("/run/lbaas-agent").join(hex::encode(&crate::digest::sha256(home.as_os_str().as_encoded_bytes())[..8]))
}

impl StateDirectory {
    pub fn open(root: &Path) -> Result<Self> {
        let root = std::path::absolute(root)?;
        Ok(Self { locks: vec![create_and_lock(&root)?].into(), root })
    }

    /// For when it has been moved or removed under the agent.
    pub(super) fn lock_again(&self) -> Result<()> {
        if !self.root.join(LOCK).exists() {
            let lock = create_and_lock(&self.root)?;
            self.locks.lock().push(lock);
        }
        Ok(())
    }

    pub fn root(&self) -> &Path {
        &self.root
    }

    pub fn of(&self, id: &Id) -> PathBuf {
        self.root.join("v2").join(&**id)
    }

    /// Marks the load balancer as ours. It comes before anything is built, and `disown` after all is removed.
    pub fn claim(&self, id: &Id) -> Result<()> {
        create_directory(&self.of(id), 0o755)
    }

    pub fn disown(&self, id: &Id) -> Result<()> {
        remove_tree(&self.of(id))
    }

    /// The load balancers that this agent or the Python one has claimed.
    pub fn claimed(&self) -> Result<Vec<Id>> {
        claimed_in(&self.root)
    }
}

fn create_and_lock(root: &Path) -> Result<File> {
    create_directory(&root.join("v2"), 0o755)?;
    let path = root.join(LOCK);
    let lock = File::options().create(true).append(true).mode(0o600).open(&path);
    let lock = lock.with_context(|| format!("cannot open {}", path.display()))?;
    // A record lock, unlike flock, is not shared with a child that has forked and not yet run its program, so it is
    // free the moment a killed agent is gone.
    match fcntl_lock(&lock, FlockOperation::NonBlockingLockExclusive) {
        Err(Errno::AGAIN | Errno::ACCESS) => {
            bail!("another agent is running on {}: stop it, or use another state directory", root.display())
        }
        other => other.map(|()| lock).with_context(|| format!("cannot lock {}", path.display())),
    }
}

pub(super) fn claimed_in(root: &Path) -> Result<Vec<Id>> {
    let path = root.join("v2");
    let mut ids = Vec::new();
    for entry in fs::read_dir(&path).with_context(|| format!("cannot list {}", path.display()))? {
        let entry = entry?;
        if entry.file_type()?.is_dir() {
            ids.extend(entry.file_name().to_str().and_then(|name| name.parse().ok()));
        }
    }
    Ok(ids)
}
