//! Running a program that leaves a daemon behind and then exits.

use std::fs::{self, File};
use std::io::{self, Read, Seek};
use std::os::fd::{AsRawFd, OwnedFd, RawFd};
use std::path::{Path, PathBuf};
use std::process::{ExitStatus, Stdio};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use rustix::fs::{FlockOperation, MemfdFlags, flock, memfd_create};
use tokio::process::{Child, Command};

const PATIENCE: Duration = Duration::from_secs(120);
const MOST_OUTPUT: u64 = 64 << 10;

pub struct Launcher {
    child: Child,
    output: File,
}

impl Launcher {
    /// Starts the command in the calling thread's namespace. It shares no stream, variable or process group with the
    /// agent, so it finishes even if the agent is killed.
    ///
    /// `witness` is locked and becomes its standard input, which lets the next agent wait for it: see
    /// [`await_launchers`]. The program must be given by its path, and only `bequeath` may add what needs `fork`,
    /// which copies the agent's page tables.
    pub fn spawn(mut command: Command, witness: Option<File>) -> Result<Self> {
        // Unlike a pipe, this takes output when nobody reads any more; unlike a file, when the disk is full.
        let output = File::from(memfd_create("output", MemfdFlags::CLOEXEC)?);
        if let Some(witness) = &witness {
            flock(witness, FlockOperation::NonBlockingLockShared)?;
        }
        command
            .env_clear()
            .envs(std::env::var_os("PATH").map(|path| ("PATH", path)))
            .process_group(0)
            .stdin(witness.map_or_else(Stdio::null, Stdio::from))
            .stdout(output.try_clone()?)
            .stderr(output.try_clone()?);
        let child = command.spawn().with_context(|| format!("cannot run {:?}", command.as_std().get_program()))?;
        Ok(Self { child, output })
    }

    /// Its status, and what it printed.
    pub async fn finish(mut self) -> Result<(ExitStatus, String)> {
        let Ok(status) = tokio::time::timeout(PATIENCE, self.child.wait()).await else {
            self.child.kill().await?;
            return Err(anyhow!("it did not finish starting within {} s", PATIENCE.as_secs()));
        };
        let mut output = Vec::new();
        self.output.rewind()?;
        self.output.take(MOST_OUTPUT).read_to_end(&mut output)?;
        Ok((status?, String::from_utf8_lossy(&output).into_owned()))
    }
}

/// Has the program start with `file` open under `number`, which must not be the file's own.
pub fn bequeath(command: &mut Command, file: Arc<OwnedFd>, number: RawFd) {
    // SAFETY: `dup2` may be called between `fork` and `exec`, and the closure keeps the file open. What it replaces is
    // the child's copy of one of the agent's first descriptors, which `exec` would close.
    unsafe { command.pre_exec(move || Ok(nix::errno::Errno::result(libc::dup2(file.as_raw_fd(), number)).map(drop)?)) };
}

/// Waits for any launcher that a killed agent gave this witness to.
pub async fn await_launchers(witness: &File) {
    let deadline = tokio::time::Instant::now() + PATIENCE;
    while flock(witness, FlockOperation::NonBlockingLockExclusive) == Err(rustix::io::Errno::WOULDBLOCK)
        && tokio::time::Instant::now() < deadline
    {
        tokio::time::sleep(Duration::from_millis(5)).await;
    }
    let _ = flock(witness, FlockOperation::Unlock);
}

/// The agent's own descriptors are close-on-exec from birth, but those that its parent left it may not be.
pub fn close_inherited_descriptors_on_exec() -> io::Result<()> {
    for entry in fs::read_dir("/proc/self/fd")? {
        if let Some(fd) = entry?.file_name().to_str().and_then(|name| name.parse().ok()).filter(|fd| *fd > 2) {
            // SAFETY: the call touches no memory, and if another thread has closed or reused the number it fails or
            // sets a flag that is set already. Safe wrappers want an owner, which these descriptors do not have.
            unsafe { libc::fcntl(fd, libc::F_SETFD, libc::FD_CLOEXEC) };
        }
    }
    Ok(())
}

/// The absolute path of a program that is given by path, or by a name on `PATH` or in a system directory.
pub fn find_program(program: &Path) -> Option<PathBuf> {
    let path = std::env::var_os("PATH").unwrap_or_default();
    let directories = std::env::split_paths(&path).chain(["/usr/local/sbin", "/usr/sbin"].map(PathBuf::from));
    let found = which::which_in(program, std::env::join_paths(directories).ok(), ".").ok()?;
    std::path::absolute(found).ok()
}
