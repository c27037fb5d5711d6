//! Relays access logs. haproxy has no route to syslog and cannot see `/dev/log`, so it gets a socket in its jail.

use std::fs::{self, Permissions};
use std::os::unix::fs::{PermissionsExt, lchown};
use std::path::Path;

use anyhow::{Context, Result};
use tokio::net::UnixDatagram;
use tracing::info;

use crate::haproxy::config::names::ACCESS_LOG_SOCKET;
use crate::model::{Id, Printable};
use crate::store::{remove_if_present, socket_path};
use crate::task::{Task, spawn_owned};

/// The `len` of the configuration's `log` line.
const LONGEST_LINE: usize = 4096;

/// Relays until the task is dropped. Only `uid` can write to the socket.
pub fn relay(id: &Id, jail: &Path, uid: u32) -> Result<Task> {
    let path = jail.join(ACCESS_LOG_SOCKET);
    remove_if_present(&path)?;
    let bind = || {
        let (address, _directory) = socket_path(jail, ACCESS_LOG_SOCKET)?;
        let socket = UnixDatagram::bind(address)?;
        fs::set_permissions(&path, Permissions::from_mode(0o600))?;
        lchown(&path, Some(uid), None).map(|()| socket)
    };
    let socket = bind().with_context(|| format!("cannot listen on {}", path.display()))?;
    let id = id.clone();
    Ok(spawn_owned(async move {
        let mut line = vec![0; LONGEST_LINE];
        while let Ok(length) = socket.recv(&mut line).await {
            let text = String::from_utf8_lossy(line[..length].trim_ascii_end());
            info!(lb_id = %id, "access: {}", Printable(&text));
        }
    }))
}
