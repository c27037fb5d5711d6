//! haproxy's files in a load balancer's directory. None is synced: after a power cut all are made again.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::Write;
use std::os::unix::fs::{FileTypeExt, MetadataExt, OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use rustix::fs::{CWD, RenameFlags, renameat_with};

use crate::haproxy::config::names::{
    AGENT_SOCKET, JAIL, STATE_FILE, STATS_SOCKET, STICKY_DIR, TLS_DIRECTORY, TRIAL_DIRECTORY,
};
use crate::store::{Durability, create_directory, remove_if_present, remove_tree, write_atomically};

pub const CONFIG: &str = "haproxy.conf";
pub const PID: &str = "haproxy.pid";
/// Exists from before a change touches any process until the processes and `CONFIG` agree again. An agent that finds
/// it cannot know what runs, and reloads. It holds the configuration that is on its way in or out.
const PENDING: &str = "haproxy.conf.pending";
/// Says which model the Python agent's process was taken to serve.
const INHERITED: &str = "haproxy.inherited";

/// The configuration holds tenants' rules, and the secrets in them.
const PRIVATE: u32 = 0o600;

/// Changes when a file is replaced or edited.
#[derive(Clone, Copy, PartialEq, Eq)]
struct Stamp {
    inode: u64,
    size: u64,
    modified: (i64, i64),
}

pub struct Files {
    directory: PathBuf,
    /// The text that `CONFIG` should have.
    config: Option<String>,
    stamp: Option<Stamp>,
    /// The names that belong in `TLS_DIRECTORY`, once they are known.
    keys: Option<Vec<String>>,
}

impl Files {
    pub fn read(directory: PathBuf) -> Self {
        let path = directory.join(CONFIG);
        Self { stamp: stamp(&path), config: fs::read_to_string(&path).ok(), keys: None, directory }
    }

    pub fn directory(&self) -> &Path {
        &self.directory
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.directory.join(name)
    }

    pub fn config(&self) -> Option<&str> {
        self.config.as_deref()
    }

    /// Whether `CONFIG` has this text, and has not been touched since.
    pub fn holds(&self, config: &str) -> bool {
        // The size catches an edit that came between our write and its stamp.
        let is_untouched = |now: Stamp| Some(now) == self.stamp && now.size == config.len() as u64;
        self.config() == Some(config) && stamp(&self.path(CONFIG)).is_some_and(is_untouched)
    }

    pub fn pending(&self) -> Option<File> {
        File::open(self.path(PENDING)).ok()
    }

    /// Announces a change. A full disk stops it here, before anything has happened.
    pub fn stage(&self, config: &str) -> Result<()> {
        let path = self.path(PENDING);
        let mut options = File::options();
        options.write(true).create(true).truncate(true).mode(PRIVATE).custom_flags(libc::O_NOFOLLOW);
        let written = options.open(&path).and_then(|mut file| {
            // One that is there already may be an earlier configuration file, with any mode.
            file.set_permissions(fs::Permissions::from_mode(PRIVATE))?;
            file.write_all(config.as_bytes())
        });
        written.with_context(|| format!("cannot write {}", path.display()))
    }

    /// Puts the staged text in place and the old text aside, or back again. Neither direction needs free space.
    pub fn exchange(&self) -> Result<()> {
        let (pending, config) = (self.path(PENDING), self.path(CONFIG));
        let exchange = || renameat_with(CWD, &pending, CWD, &config, RenameFlags::EXCHANGE).map_err(Into::into);
        let exchanged = if config.exists() { exchange() } else { File::create_new(&config).and_then(|_| exchange()) };
        exchanged.with_context(|| format!("cannot replace {}", config.display()))
    }

    /// Ends a change that took effect, after `exchange`.
    pub fn commit(&mut self, config: String) -> Result<()> {
        self.config = Some(config);
        self.stamp = stamp(&self.path(CONFIG));
        self.unstage()
    }

    pub fn unstage(&self) -> Result<()> {
        remove_if_present(&self.path(PENDING))
    }

    /// Undoes `exchange`.
    pub fn roll_back(&self) -> Result<()> {
        self.exchange()?;
        if self.config.is_none() { remove_if_present(&self.path(CONFIG)) } else { Ok(()) }
    }

    /// Puts back the configuration and the pid file if they were edited or deleted, and says whether it did.
    pub fn restore(&mut self, pid: u32) -> Result<bool> {
        let mut restored = false;
        let config = self.path(CONFIG);
        if config.symlink_metadata().is_ok_and(|it| it.is_file() && it.mode() & 0o777 != PRIVATE) {
            fs::set_permissions(&config, fs::Permissions::from_mode(PRIVATE))?;
        }
        if let Some(config) = self.config.as_deref().filter(|config| !self.holds(config)) {
            create_directory(&self.directory, 0o755)?;
            write_atomically(&self.path(CONFIG), config.as_bytes(), PRIVATE, Durability::Crash)?;
            self.stamp = stamp(&self.path(CONFIG));
            restored = true;
        }
        if self.recorded_pid() != Some(pid) {
            write_atomically(&self.path(PID), format!("{pid}\n").as_bytes(), 0o644, Durability::Crash)?;
            restored = true;
        }
        Ok(restored)
    }

    pub fn recorded_pid(&self) -> Option<u32> {
        let mut digits = [0; 16];
        let count = std::io::Read::read(&mut File::open(self.path(PID)).ok()?, &mut digits).ok()?;
        str::from_utf8(&digits[..count]).ok()?.trim().parse().ok()
    }

    /// Writes the keys that are missing, and notes their names in `added`. A key's name stands for its content.
    pub fn add_keys(&self, keys: &BTreeMap<String, Vec<u8>>, added: &mut Vec<PathBuf>) -> Result<()> {
        for (name, content) in keys {
            let path = self.path(TLS_DIRECTORY).join(name);
            if !fs::read(&path).is_ok_and(|present| present == *content) {
                create_directory(&self.path(TLS_DIRECTORY), 0o700)?;
                write_atomically(&path, content, 0o600, Durability::Crash)?;
                added.push(path);
            }
        }
        Ok(())
    }

    pub fn keep_only_keys(&mut self, keys: &BTreeMap<String, Vec<u8>>) -> Result<()> {
        if !self.keys.as_ref().is_some_and(|known| known.iter().eq(keys.keys())) {
            // An agent that was killed during a check has left copies there.
            remove_tree(&self.path(TRIAL_DIRECTORY))?;
            self.keep_only(TLS_DIRECTORY, |name| keys.contains_key(name))?;
            self.keys = Some(keys.keys().cloned().collect());
        }
        Ok(())
    }

    pub fn lacks_a_socket(&self) -> bool {
        !self.path(STATS_SOCKET).exists() || (self.has_agent_socket() && !self.path(AGENT_SOCKET).exists())
    }

    fn has_agent_socket(&self) -> bool {
        self.config().is_some_and(|config| config.contains(AGENT_SOCKET))
    }

    pub fn lacks_a_key(&self) -> bool {
        self.keys.iter().flatten().any(|name| !self.path(TLS_DIRECTORY).join(name).exists())
    }

    /// Removes the other files of a subdirectory.
    pub fn keep_only(&self, subdirectory: &str, is_wanted: impl Fn(&str) -> bool) -> Result<()> {
        for entry in fs::read_dir(self.path(subdirectory)).into_iter().flatten().flatten() {
            if !entry.file_name().to_str().is_some_and(&is_wanted) {
                remove_if_present(&entry.path())?;
            }
        }
        Ok(())
    }

    /// Writes something that haproxy reads only as it starts, unless it is there already.
    pub fn provide(&self, name: &str, content: &str) -> Result<()> {
        let path = self.path(name);
        if fs::read(&path).is_ok_and(|present| present == content.as_bytes()) {
            return Ok(());
        }
        write_atomically(&path, content.as_bytes(), 0o600, Durability::Crash)
    }

    /// Root's, and not even listable by the process that it confines. The umask must not take the search bit away.
    pub fn make_jail(&self) -> Result<()> {
        create_directory(&self.directory, 0o755)?;
        create_directory(&self.path(JAIL), 0o711)?;
        Ok(fs::set_permissions(self.path(JAIL), fs::Permissions::from_mode(0o711))?)
    }

    /// The terms on which this process was kept. The Python agent may have been back and replaced the one they name.
    pub fn inheritance(&self, process: &str) -> Option<String> {
        fs::read_to_string(self.path(INHERITED)).ok().filter(|terms| terms.split(' ').next() == Some(process))
    }

    /// The Python agent lets everyone use its haproxy's socket. Now only it could, as the directory's owner.
    pub fn accept_inheritance(&self, terms: &str) -> Result<()> {
        let socket = self.path(STATS_SOCKET);
        if socket.symlink_metadata().is_ok_and(|metadata| metadata.file_type().is_socket()) {
            std::os::unix::fs::lchown(&socket, Some(self.directory.metadata()?.uid()), None)?;
            fs::set_permissions(&socket, fs::Permissions::from_mode(0o600))?;
        }
        self.provide(INHERITED, terms)
    }

    /// The Python agent keeps each listener's keys in a directory of that name.
    pub fn end_inheritance<'a>(&self, listeners: impl IntoIterator<Item = &'a str>) -> Result<()> {
        for listener in listeners.into_iter().filter(|name| uuid::Uuid::try_parse(name).is_ok()) {
            remove_tree(&self.path(listener))?;
        }
        remove_if_present(&self.path(INHERITED))
    }

    /// For when no process should serve. The jail stays for those that are draining.
    pub fn clear(&mut self) -> Result<()> {
        [TLS_DIRECTORY, TRIAL_DIRECTORY, STICKY_DIR].into_iter().try_for_each(|name| remove_tree(&self.path(name)))?;
        for name in [AGENT_SOCKET, STATS_SOCKET, PID, STATE_FILE, INHERITED, CONFIG, PENDING] {
            remove_if_present(&self.path(name))?;
        }
        (self.config, self.stamp, self.keys) = (None, None, None);
        Ok(())
    }
}

fn stamp(path: &Path) -> Option<Stamp> {
    let file = path.metadata().ok()?;
    Some(Stamp { inode: file.ino(), size: file.size(), modified: (file.mtime(), file.mtime_nsec()) })
}
