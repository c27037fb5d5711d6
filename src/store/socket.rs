//! Unix sockets in the state directory, however deep that is.

use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::path::{Path, PathBuf};

/// A path that fits the 108 bytes of a socket address. A longer one is replaced by a path through `/proc/self/fd`,
/// which is valid only while the returned directory stays open.
pub fn socket_path(directory: &Path, name: &str) -> io::Result<(PathBuf, Option<File>)> {
    let path = directory.join(name);
    if path.as_os_str().len() < 108 {
        return Ok((path, None));
    }
    let directory = File::open(directory)?;
    Ok((format!("/proc/self/fd/{}/{name}", directory.as_raw_fd()).into(), Some(directory)))
}
