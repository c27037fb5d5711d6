//! Running a program that leaves a daemon behind and then exits.

use std::ffi::{CString, OsStr};
use std::fs::{self, File};
use std::io::{self, Read, Seek};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::process::ExitStatusExt;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitStatus};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use nix::sched::{CloneFlags, unshare};
use nix::spawn::{PosixSpawnAttr, PosixSpawnFileActions, PosixSpawnFlags, posix_spawn};
use nix::sys::signal::{SigSet, Signal::SIGPIPE};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::fs::{FlockOperation, MemfdFlags, flock, memfd_create};
use rustix::process::{Pid, PidfdFlags, Signal, WaitOptions, kill_process, pidfd_open, waitpid};

use super::descriptors;

const PATIENCE: Duration = Duration::from_secs(120);
const MOST_OUTPUT: u64 = 64 << 10;
/// The number under which a program finds the file that it is given to hold.
pub const HEIRLOOM: RawFd = 3;

/// Runs the command in the calling thread's namespace, and blocks until it has its status and what it printed. It shares
/// no stream, variable or process group with the agent, so it finishes even if the agent is killed. Only its program,
/// which must be a path, its arguments and its directory count.
///
/// `witness` is locked and becomes its standard input, which lets the next agent wait for it: see [`await_launchers`].
/// It starts with `heirloom` open.
pub fn launch(command: &Command, witness: Option<File>, heirloom: Option<&OwnedFd>) -> Result<(ExitStatus, String)> {
    // Unlike a pipe, this takes output when nobody reads any more; unlike a file, when the disk is full.
    let mut output = File::from(memfd_create("output", MemfdFlags::CLOEXEC)?);
    let input = match witness {
        Some(witness) => flock(&witness, FlockOperation::NonBlockingLockShared).map(|()| witness)?,
        None => File::open("/dev/null")?,
    };
    let files = [input.as_fd(), output.as_fd(), output.as_fd()].into_iter().chain(heirloom.map(OwnedFd::as_fd));
    let run = || {
        // SAFETY: the thread only borrows the agent's files, reaches them through `fetch`, and returns none of its own.
        unsafe { descriptors::leave_behind() }?;
        wait_for(spawn(command, files).with_context(|| format!("cannot run {:?}", command.get_program()))?)
    };
    let status = std::thread::scope(|scope| {
        std::thread::Builder::new().spawn_scoped(scope, run)?.join().map_err(|_| anyhow!("the launch panicked"))?
    })?;
    let mut printed = Vec::new();
    output.rewind()?;
    output.take(MOST_OUTPUT).read_to_end(&mut printed)?;
    Ok((status, String::from_utf8_lossy(&printed).into_owned()))
}

/// The program gets `files` under the numbers from 0 up. `Command` itself would pass on the thread's blocked signals.
fn spawn<'a>(command: &Command, files: impl Iterator<Item = BorrowedFd<'a>>) -> Result<Pid> {
    // Each copy has a higher number than it is to get, so none is overwritten before its turn.
    let copies: Vec<_> = files.map(descriptors::fetch).collect::<io::Result<_>>()?;
    let mut actions = PosixSpawnFileActions::init()?;
    copies.iter().zip(0..).try_for_each(|(copy, number)| actions.add_dup2(copy.as_raw_fd(), number))?;

    let mut attributes = PosixSpawnAttr::init()?;
    attributes.set_sigmask(&SigSet::empty())?;
    attributes.set_sigdefault(&SIGPIPE.into())?;
    let signals = PosixSpawnFlags::POSIX_SPAWN_SETSIGMASK | PosixSpawnFlags::POSIX_SPAWN_SETSIGDEF;
    attributes.set_flags(signals | PosixSpawnFlags::POSIX_SPAWN_SETPGROUP)?;

    if let Some(directory) = command.get_current_dir() {
        unshare(CloneFlags::CLONE_FS)?;
        std::env::set_current_dir(directory)?;
    }
    let text = |word: &OsStr| CString::new(word.as_bytes());
    let words: Vec<_> =
        [command.get_program()].into_iter().chain(command.get_args()).map(text).collect::<Result<_, _>>()?;
    let path = std::env::var_os("PATH").map(|path| CString::new([b"PATH=", path.as_bytes()].concat())).transpose()?;
    let pid = posix_spawn(command.get_program(), &actions, &attributes, &words, path.as_slice())?;
    Pid::from_raw(pid.as_raw()).context("it has no pid")
}

fn wait_for(child: Pid) -> Result<ExitStatus> {
    let patience = Timespec::try_from(PATIENCE)?;
    let has_ended = pidfd_open(child, PidfdFlags::empty()).and_then(|process| {
        rustix::io::retry_on_intr(|| poll(&mut [PollFd::new(&process, PollFlags::IN)], Some(&patience)))
    });
    if has_ended != Ok(1) {
        kill_process(child, Signal::KILL)?;
    }
    let (_, status) = waitpid(Some(child), WaitOptions::empty())?.context("it has no status")?;
    ensure!(has_ended? == 1, "it did not finish starting within {} s", PATIENCE.as_secs());
    Ok(ExitStatus::from_raw(status.as_raw()))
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_program_has_its_own_files_and_directory_and_no_blocked_signal() {
        let (directory, before) = (tempfile::tempdir().unwrap(), std::env::current_dir().unwrap());
        let open = |name: &str| {
            fs::write(directory.path().join(name), name).unwrap();
            File::open(directory.path().join(name)).unwrap()
        };
        let mut command = Command::new("/bin/sh");
        command.current_dir(&directory).args(["-c", "cat; cat <&3 >&2; ls; ls /proc/$$/fd; exit 7"]);
        let (status, output) = launch(&command, Some(open("witness")), Some(&open("heirloom").into())).unwrap();
        assert_eq!(output, "witnessheirloomheirloom\nwitness\n0\n1\n2\n3\n");
        assert_eq!((status.code(), std::env::current_dir().unwrap()), (Some(7), before));

        let (_, blocked) = launch(Command::new("/bin/grep").args(["SigBlk", "/proc/self/status"]), None, None).unwrap();
        assert_eq!(blocked, "SigBlk:\t0000000000000000\n");
    }
}
