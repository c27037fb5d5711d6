//! A way into `/proc` that is as short on a full host as on an empty one.
//!
//! The kernel caches a name such as `sys/net/ipv4` once for each namespace, and compares them all when a new one asks.
//! Each mount of `/proc` has a cache of its own, so the agent uses one that is attached nowhere, and soon replaces it.

use std::fs::File;
use std::io;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd, RawFd};
use std::ptr::null;
use std::sync::Arc;

use nix::errno::Errno;
use parking_lot::Mutex;
use rustix::fs::{Mode, OFlags, StatVfsMountFlags, openat, statvfs};

/// Those of about a hundred new namespaces.
const USES_OF_A_MOUNT: u32 = 512;
// From linux/mount.h.
const CLOSE_ON_EXEC: libc::c_uint = 1;
const FSCONFIG_CMD_CREATE: libc::c_uint = 6;

pub fn open(path: &str) -> io::Result<File> {
    Ok(openat(root()?, path, OFlags::RDONLY | OFlags::CLOEXEC, Mode::empty())?.into())
}

fn root() -> io::Result<Arc<OwnedFd>> {
    static CURRENT: Mutex<Option<(Arc<OwnedFd>, u32)>> = Mutex::new(None);
    let mut current = CURRENT.lock();
    if let Some((root, uses @ ..USES_OF_A_MOUNT)) = &mut *current {
        *uses += 1;
        return Ok(root.clone());
    }
    // Where the operator has made the settings read-only, they stay so. A container may refuse the mount.
    let is_writable = statvfs("/proc/sys/net").is_ok_and(|it| !it.f_flag.contains(StatVfsMountFlags::RDONLY));
    let root = Arc::new(match is_writable.then(mount) {
        Some(Ok(root)) => root,
        _ => File::open("/proc")?.into(),
    });
    let _spent = current.replace((root.clone(), 1));
    // Ending a mount takes a while.
    drop(current);
    Ok(root)
}

fn mount() -> nix::Result<OwnedFd> {
    // SAFETY: the one pointer that is not null is to a terminated string that lives for ever. `fsopen` and `fsmount`
    // each return a new descriptor, which nothing else owns. Neither nix nor our rustix has these calls.
    unsafe {
        let own = |result| Errno::result(result).map(|number: libc::c_long| OwnedFd::from_raw_fd(number as RawFd));
        let context = own(libc::syscall(libc::SYS_fsopen, c"proc".as_ptr(), CLOSE_ON_EXEC))?;
        let (number, none) = (context.as_raw_fd(), null::<u8>());
        Errno::result(libc::syscall(libc::SYS_fsconfig, number, FSCONFIG_CMD_CREATE, none, none, 0))?;
        own(libc::syscall(libc::SYS_fsmount, number, CLOSE_ON_EXEC, 0))
    }
}
