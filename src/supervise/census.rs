//! Finding the daemons that an earlier agent left, in one pass over `/proc`.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::fs;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use super::process::{Process, start_time};

/// Recognises the program by its arguments, and gives the directory that it runs from. Unlike pid files, this finds
/// replaced processes too, and one whose agent was killed before it learnt the pid.
pub type DirectoryOf = fn(&[&OsStr]) -> Option<PathBuf>;

/// A process that was seen. It costs no descriptor until it is opened.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Sighting {
    started: Duration,
    pid: u32,
    /// The inode of its network namespace.
    pub(super) network: u64,
}

impl Sighting {
    pub fn pid(self) -> u32 {
        self.pid
    }

    /// `None` if it has ended since.
    pub fn open(self) -> io::Result<Option<Process>> {
        Ok(Process::open(self.pid)?.filter(|process| process.started() == self.started))
    }
}

/// A program's processes by their `canonical` directory, oldest first.
///
/// Anyone can choose a process's arguments, so only those count that root must have started: they are in the agent's
/// user namespace but in another network namespace.
pub fn census(directory_of: DirectoryOf) -> io::Result<BTreeMap<PathBuf, Vec<Sighting>>> {
    let namespace =
        |process: &str, kind: &str| fs::metadata(format!("/proc/{process}/ns/{kind}")).map(|m| m.ino()).ok();
    let (own_users, own_network) = (namespace("self", "user"), namespace("self", "net"));
    let mut found = BTreeMap::<_, Vec<_>>::new();
    for entry in fs::read_dir("/proc")? {
        let name = entry?.file_name();
        let Some((name, pid)) = name.to_str().and_then(|name| Some((name, name.parse().ok()?))) else { continue };
        let command_line = match fs::read(format!("/proc/{pid}/cmdline")) {
            Err(error) if matches!(error.raw_os_error(), Some(libc::EMFILE | libc::ENFILE)) => return Err(error),
            read => read.unwrap_or_default(),
        };
        let arguments: Vec<_> = command_line.split(|byte| *byte == 0).map(OsStr::from_bytes).collect();
        if let Some(directory) = directory_of(&arguments)
            && namespace(name, "user") == own_users
            && let Some(network) = namespace(name, "net").filter(|network| Some(*network) != own_network)
            && let Some(started) = start_time(pid)?
        {
            found.entry(canonical(&directory)).or_default().push(Sighting { started, pid, network });
        }
    }
    found.values_mut().for_each(|sightings| sightings.sort());
    Ok(found)
}

pub fn canonical(directory: &Path) -> PathBuf {
    directory.canonicalize().unwrap_or_else(|_| directory.to_owned())
}
