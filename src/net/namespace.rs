//! Named network namespaces, kept the way `ip netns` keeps them: each is bind-mounted on a file in `/run/netns`.

use std::collections::BTreeSet;
use std::fs::{self, File, Metadata, TryLockError};
use std::io;
use std::net::IpAddr;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, anyhow, ensure};
use nix::errno::Errno;
use nix::mount::{MntFlags, MsFlags, mount, umount2};
use nix::sched::{CloneFlags, unshare};
use nix::sys::statfs::{NSFS_MAGIC, fstatfs, statfs};
use parking_lot::Mutex;
use procfs::process::Process;

use super::{rtnl, tcp};

const DIRECTORY: &str = "/run/netns";
const OF_THIS_THREAD: &str = "/proc/thread-self/ns/net";

#[derive(Debug, thiserror::Error)]
#[error("another running agent has the namespace {0}; stop that agent, or give this load balancer another id")]
pub struct Taken(String);

/// Tells namespaces apart: one that was deleted and made again has the same name but another identity.
#[derive(Clone, Copy, Debug, PartialEq, Eq, derive_more::Display)]
#[display("net:[{inode}]")]
pub struct Identity {
    device: u64,
    inode: u64,
}

impl Identity {
    pub fn inode(self) -> u64 {
        self.inode
    }

    /// The namespace that a process is in.
    pub fn of_process(pid: u32) -> io::Result<Self> {
        fs::metadata(format!("/proc/{pid}/ns/net")).map(Self::from)
    }
}

impl From<Metadata> for Identity {
    fn from(metadata: Metadata) -> Self {
        Self { device: metadata.dev(), inode: metadata.ino() }
    }
}

/// An open network namespace. Clones share one descriptor, which keeps the namespace alive.
#[derive(Clone, Debug)]
pub struct Namespace {
    name: Arc<str>,
    file: Arc<File>,
    identity: Identity,
}

impl Namespace {
    /// The namespace of this name, if there is one.
    pub(super) fn open(name: &str) -> Result<Option<Self>> {
        let path = path_of(name);
        let file = match File::open(&path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
            opened => opened.with_context(|| format!("cannot open {}", path.display()))?,
        };
        // A crash between making the file and mounting on it leaves a plain file.
        if fstatfs(&file)?.filesystem_type() != NSFS_MAGIC {
            return Ok(None);
        }
        Self::from_file(name, file).map(Some)
    }

    pub fn of_process(pid: u32) -> Result<Self> {
        let path = format!("/proc/{pid}/ns/net");
        Self::from_file(&path, File::open(&path).with_context(|| format!("cannot open {path}"))?)
    }

    pub(super) async fn create(name: &str) -> Result<Self> {
        let name = name.to_owned();
        in_new_namespace(move || {
            let namespace = Self::from_file(&name, File::open(OF_THIS_THREAD)?)?.lock()?;
            publish_own_namespace(&name).map(|()| namespace)
        })
        .await
    }

    /// Keeps other agents away until the last clone is dropped or this agent dies.
    pub(super) fn lock(self) -> Result<Self> {
        match self.file.try_lock() {
            Err(TryLockError::WouldBlock) if self.is_locked_by_agent() => Err(Taken(self.name.to_string()).into()),
            Ok(()) | Err(TryLockError::WouldBlock) => Ok(self),
            Err(TryLockError::Error(error)) => Err(error).with_context(|| format!("cannot lock {}", self.name)),
        }
    }

    /// Any user can lock a namespace, and must not shut the agent out by that. A lock that cannot be seen is held from
    /// another container.
    fn is_locked_by_agent(&self) -> bool {
        let Identity { device, inode } = self.identity;
        let mut locks = procfs::locks().unwrap_or_default();
        locks.retain(|lock| lock.inode == inode && libc::makedev(lock.devmaj, lock.devmin) == device);
        let is_roots =
            |pid| Process::new(pid).and_then(|process| process.status()).is_ok_and(|status| status.ruid == 0);
        locks.is_empty() || locks.iter().any(|lock| lock.pid.is_some_and(is_roots))
    }

    fn from_file(name: &str, file: File) -> Result<Self> {
        Ok(Self { name: name.into(), identity: file.metadata()?.into(), file: Arc::new(file) })
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    pub fn identity(&self) -> Identity {
        self.identity
    }

    /// Whether its name still leads to this namespace.
    pub(super) fn is_published(&self) -> bool {
        fs::metadata(path_of(self.name())).is_ok_and(|metadata| Identity::from(metadata) == self.identity())
    }

    /// Gives the name back to a namespace that lost it. Its devices and sockets notice nothing.
    pub(super) async fn publish(&self) -> Result<()> {
        let name = self.name().to_owned();
        Self::open(&name)?.map(Self::lock).transpose()?;
        self.run(move || Self::unpublish(&name).and_then(|()| publish_own_namespace(&name))).await
    }

    /// Takes the name away. The kernel frees the namespace once nothing else refers to it.
    pub(super) fn unpublish(name: &str) -> Result<()> {
        let path = path_of(name);
        match umount2(&path, MntFlags::MNT_DETACH) {
            // EINVAL: the file is there, but nothing is mounted on it.
            Ok(()) | Err(Errno::EINVAL) => fs::remove_file(&path),
            Err(Errno::ENOENT) => Ok(()),
            Err(errno) => Err(errno.into()),
        }
        .with_context(|| format!("cannot remove {}", path.display()))
    }

    /// The local addresses of the TCP connections that processes have open in it.
    pub async fn tcp_addresses(&self) -> Result<BTreeSet<IpAddr>> {
        let sockets = self.run(|| tcp::Table::open()?.list(tcp::Kind::Connected)).await?;
        Ok(sockets.iter().map(|socket| socket.own.ip()).collect())
    }

    /// Runs `work` inside the namespace, on a thread that then exits and so has no way back to forget.
    ///
    /// Sockets that it opens and programs that it starts stay in the namespace, and may be tokio's. `work` runs to its
    /// end even if the future is dropped.
    pub async fn run<T: Send + 'static>(&self, work: impl FnOnce() -> Result<T> + Send + 'static) -> Result<T> {
        let namespace = self.clone();
        on_throwaway_thread(move || {
            #[expect(clippy::disallowed_methods, reason = "this thread ends with the work")]
            nix::sched::setns(&namespace, CloneFlags::CLONE_NEWNET)
                .with_context(|| format!("cannot enter namespace {}", namespace.name()))?;
            work()
        })
        .await
    }
}

impl AsFd for Namespace {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.file.as_fd()
    }
}

fn path_of(name: &str) -> PathBuf {
    Path::new(DIRECTORY).join(name)
}

/// Runs `work` in a new namespace, which lasts for as long as something refers to it.
pub(super) async fn in_new_namespace<T: Send + 'static>(
    work: impl FnOnce() -> Result<T> + Send + 'static,
) -> Result<T> {
    on_throwaway_thread(move || {
        let turn = rtnl::for_a_request();
        unshare(CloneFlags::CLONE_NEWNET).context("cannot create a network namespace")?;
        drop(turn);
        work()
    })
    .await
}

async fn on_throwaway_thread<T: Send + 'static>(work: impl FnOnce() -> Result<T> + Send + 'static) -> Result<T> {
    let (sender, outcome) = tokio::sync::oneshot::channel();
    let runtime = tokio::runtime::Handle::current();
    std::thread::Builder::new()
        .name("namespace".into())
        .spawn(move || {
            let _context = runtime.enter();
            let _ = sender.send(work());
        })
        .context("cannot start a thread")?;
    outcome.await.map_err(|_| anyhow!("the work in a namespace panicked"))?
}

fn publish_own_namespace(name: &str) -> Result<()> {
    share_directory().with_context(|| format!("cannot make {DIRECTORY} a shared mount"))?;
    let path = path_of(name);
    let file = File::options().write(true).create(true).truncate(false).mode(0o400).open(&path);
    let file = file.with_context(|| format!("cannot create {}", path.display()))?;
    // Two agents may have found the name free at once.
    ensure!(file.try_lock().is_ok() && statfs(&path)?.filesystem_type() != NSFS_MAGIC, Taken(name.to_owned()));
    mount(Some(OF_THIS_THREAD), &path, None::<&str>, MsFlags::MS_BIND, None::<&str>)
        .with_context(|| format!("cannot mount the namespace on {}", path.display()))
}

/// Unless the directory is a shared mount, every mount namespace that was copied from ours, as by `ip netns exec`,
/// misses the namespaces that come later and keeps alive those that go.
fn share_directory() -> Result<()> {
    static ONE_AT_A_TIME: Mutex<()> = Mutex::new(());
    let _turn = ONE_AT_A_TIME.lock();
    fs::DirBuilder::new().recursive(true).mode(0o755).create(DIRECTORY)?;
    let share = |flags| mount(None::<&str>, DIRECTORY, None::<&str>, MsFlags::MS_SHARED | flags, None::<&str>);
    match share(MsFlags::empty()) {
        // It is not a mount point yet.
        Err(Errno::EINVAL) => {
            mount(Some(DIRECTORY), DIRECTORY, None::<&str>, MsFlags::MS_BIND | MsFlags::MS_REC, None::<&str>)?;
            Ok(share(MsFlags::MS_REC)?)
        }
        shared => Ok(shared?),
    }
}
