//! A thread with a table of descriptors of its own.
//!
//! A new program gets a copy of its parent's table and then closes it entry by entry, which takes milliseconds once the
//! agent holds thousands of load balancers.

use std::fs;
use std::io;
use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd, RawFd};

use nix::sched::{CloneFlags, unshare};
use nix::sys::signal::SigSet;
use rustix::process::{PidfdFlags, PidfdGetfdFlags, getpid, pidfd_getfd, pidfd_open};

/// The first after the standard streams.
const FIRST_FREE: RawFd = 3;

/// Leaves the calling thread with the standard streams alone, and deaf to signals, for good.
///
/// # Safety
///
/// The thread must never again use or drop anything that holds one of the agent's descriptors, nor let another thread
/// have one that it opens. That rules out waking a task.
pub unsafe fn leave_behind() -> io::Result<()> {
    // Their handlers write to one of those descriptors.
    SigSet::all().thread_block()?;
    // SAFETY: the call touches no memory, and closes nothing for any other thread.
    if unsafe { libc::syscall(libc::SYS_close_range, FIRST_FREE, u32::MAX, libc::CLOSE_RANGE_UNSHARE) } == 0 {
        return Ok(());
    }
    // Linux before 5.9 can only copy the whole table.
    unshare(CloneFlags::CLONE_FILES)?;
    let names: Vec<_> = fs::read_dir("/proc/thread-self/fd")?.flatten().map(|entry| entry.file_name()).collect();
    for number in names.iter().filter_map(|name| name.to_str()?.parse().ok()).filter(|number| *number >= FIRST_FREE) {
        // SAFETY: these are the thread's own copies, which by this function's terms nothing uses.
        unsafe { libc::close(number) };
    }
    Ok(())
}

/// A copy of a file that the rest of the agent has.
pub fn fetch(file: BorrowedFd) -> io::Result<OwnedFd> {
    Ok(pidfd_getfd(pidfd_open(getpid(), PidfdFlags::empty())?, file.as_raw_fd(), PidfdGetfdFlags::empty())?)
}
