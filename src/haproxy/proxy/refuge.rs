//! Starting haproxy from `/run` while the state directory takes no writes, because a start needs to make files.

use std::path::{Path, PathBuf};

use anyhow::Result;
use tracing::warn;

use super::Proxy;
use super::files::{CONFIG, Files};
use crate::store::{create_directory, disk, remove_tree, run_directory};

pub const IN_REFUGE: &str = "haproxy runs from /run/lbaas-agent, because the state directory takes no writes";

/// Where an earlier agent left haproxy's files.
pub fn current_directory(home: &Path) -> PathBuf {
    Some(run_directory(home)).filter(|refuge| refuge.join(CONFIG).exists()).unwrap_or_else(|| home.to_owned())
}

impl Proxy {
    pub(super) fn is_in_refuge(&self) -> bool {
        self.files.directory() != self.home
    }

    /// Comes before a respawn.
    pub(super) async fn take_refuge_if_need_be(&mut self) -> Result<()> {
        if !self.is_in_refuge() && !disk::takes_files(&self.home).await {
            warn!("{IN_REFUGE}");
            let refuge = run_directory(&self.home);
            create_directory(&refuge, 0o755)?;
            self.move_to(refuge);
        }
        Ok(())
    }

    pub(super) async fn return_home_if_possible(&mut self) -> Result<()> {
        if self.is_in_refuge() && disk::takes_files(&self.home).await {
            self.leave_refuge()?;
            self.doubt = Some("the state directory takes writes again");
        }
        Ok(())
    }

    /// A running process needs none of its files.
    pub(super) fn leave_refuge(&mut self) -> Result<()> {
        if self.is_in_refuge() {
            remove_tree(self.files.directory())?;
            self.move_to(self.home.clone());
        }
        Ok(())
    }

    fn move_to(&mut self, directory: PathBuf) {
        self.supervisor.move_to(directory.clone());
        (self.files, self.access_log) = (Files::read(directory), None);
    }

    /// Comes before writing haproxy's files.
    pub(super) async fn await_disk(&self) -> Result<()> {
        if self.is_in_refuge() { Ok(()) } else { disk::await_answer(&self.home).await }
    }
}
