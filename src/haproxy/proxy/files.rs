//! haproxy's files in a load balancer's directory. None is synced: after a power cut all are made again.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::Write;
use std::os::unix::fs::{FileTypeExt, MetadataExt, OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use rustix::fs::{CWD, RenameFlags, renameat_with};

use crate::haproxy::config::fingerprint;
use crate::haproxy::config::names::{
    AGENT_SOCKET, JAIL, LIST_DIRECTORY, STATE_FILE, STATS_SOCKET, STICKY_DIR, TLS_DIRECTORY, TRIAL_DIRECTORY,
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

/// The inode of the directory, of `CONFIG` and of `PID`, and when each last changed in any way.
type Marks = [(u64, i64, i64); 3];

/// Taken before the files are checked.
pub struct Look(Option<(u32, Marks)>);

pub struct Files {
    directory: PathBuf,
    /// The text that `CONFIG` should have.
    config: Option<String>,
    stamp: Option<Stamp>,
    /// The paths of the keys and lists that `CONFIG` names, once they are known. Sorted.
    attachments: Option<Vec<String>>,
    /// Others may have been written since, for a change that failed.
    has_strays: bool,
    /// The process that was serving when all was last found in order, and the marks of then.
    in_order: Option<(u32, Marks)>,
}

impl Files {
    pub fn read(directory: PathBuf) -> Self {
        let path = directory.join(CONFIG);
        Self {
            stamp: stamp(&path),
            config: fs::read_to_string(&path).ok(),
            attachments: None,
            has_strays: false,
            in_order: None,
            directory,
        }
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

    /// `None` if they are as at the last `note_in_order`, so that no entry of the directory needs a look of its own.
    pub fn unless_in_order(&self, pid: u32) -> Option<Look> {
        let mark = |path: &Path| path.metadata().map(|it| (it.ino(), it.ctime(), it.ctime_nsec())).ok();
        let marks = || Some([mark(&self.directory)?, mark(&self.path(CONFIG))?, mark(&self.path(PID))?]);
        let (second, found) = (jiff::Timestamp::now().as_second(), marks().map(|marks| (pid, marks)));
        // A file system's clock is coarse, so a change just after a recent one may leave no mark.
        let is_settled = |(_, marks): &(u32, Marks)| marks.iter().all(|(_, changed, _)| changed + 2 < second);
        (found.is_none() || found != self.in_order).then(|| Look(found.filter(is_settled)))
    }

    pub fn note_in_order(&mut self, look: Look) {
        self.in_order = look.0;
    }

    pub fn recorded_pid(&self) -> Option<u32> {
        let mut digits = [0; 16];
        let count = std::io::Read::read(&mut File::open(self.path(PID)).ok()?, &mut digits).ok()?;
        str::from_utf8(&digits[..count]).ok()?.trim().parse().ok()
    }

    /// Writes the keys and lists that are missing or wrong, and notes their paths in `added`.
    pub fn add_attachments(&self, files: &BTreeMap<String, Vec<u8>>, added: &mut Vec<PathBuf>) -> Result<()> {
        for (name, content) in files {
            let path = self.path(name);
            if !fs::read(&path).is_ok_and(|present| present == *content) {
                attach(&path, content)?;
                added.push(path);
            }
        }
        Ok(())
    }

    /// The same without reading those that the configuration names already, of which there may be thousands.
    pub fn add_new_attachments(&mut self, files: &BTreeMap<String, Vec<u8>>) -> Result<()> {
        let Some(known) = &self.attachments else { return self.add_attachments(files, &mut Vec::new()) };
        for (name, content) in files.iter().filter(|(name, _)| known.binary_search(name).is_err()) {
            self.has_strays = true;
            attach(&self.path(name), content)?;
        }
        Ok(())
    }

    /// Only if it is what its name says.
    pub fn read_list(&self, name: &str) -> Option<Vec<u8>> {
        fs::read(self.path(name)).ok().filter(|content| name.ends_with(&fingerprint(content)))
    }

    pub fn keep_only_attachments(&mut self, files: &BTreeMap<String, Vec<u8>>) -> Result<()> {
        if self.has_strays || !self.attachments.as_ref().is_some_and(|known| known.iter().eq(files.keys())) {
            // An agent that was killed during a check has left copies there.
            remove_tree(&self.path(TRIAL_DIRECTORY))?;
            // They are no longer what the configuration names, even if some cannot be removed.
            self.attachments = None;
            for directory in [TLS_DIRECTORY, LIST_DIRECTORY] {
                self.keep_only(directory, |name| files.contains_key(&format!("{directory}/{name}")))?;
            }
            (self.attachments, self.has_strays) = (Some(files.keys().cloned().collect()), false);
        }
        Ok(())
    }

    pub fn lacks_a_socket(&self) -> bool {
        !self.path(STATS_SOCKET).exists() || (self.has_agent_socket() && !self.path(AGENT_SOCKET).exists())
    }

    fn has_agent_socket(&self) -> bool {
        self.config().is_some_and(|config| config.contains(AGENT_SOCKET))
    }

    pub fn lacks_an_attachment(&self) -> bool {
        self.attachments.iter().flatten().any(|name| !self.path(name).exists())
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
        [TLS_DIRECTORY, LIST_DIRECTORY, TRIAL_DIRECTORY, STICKY_DIR]
            .into_iter()
            .try_for_each(|name| remove_tree(&self.path(name)))?;
        for name in [AGENT_SOCKET, STATS_SOCKET, PID, STATE_FILE, INHERITED, CONFIG, PENDING] {
            remove_if_present(&self.path(name))?;
        }
        (self.config, self.stamp, self.attachments) = (None, None, None);
        Ok(())
    }
}

fn attach(path: &Path, content: &[u8]) -> Result<()> {
    path.parent().map_or(Ok(()), |directory| create_directory(directory, 0o700))?;
    write_atomically(path, content, PRIVATE, Durability::Crash)
}

fn stamp(path: &Path) -> Option<Stamp> {
    let file = path.metadata().ok()?;
    Some(Stamp { inode: file.ino(), size: file.size(), modified: (file.mtime(), file.mtime_nsec()) })
}
