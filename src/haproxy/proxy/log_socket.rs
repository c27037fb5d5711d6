//! Sockets that haproxy logs to. It has no route to syslog and cannot see `/dev/log`, so they are in its jail.
//!
//! They are read on a thread of their own, where a flood takes nothing from the agent's workers.

use std::fs::{self, Permissions};
use std::io;
use std::os::unix::fs::{PermissionsExt, lchown};
use std::path::Path;
use std::sync::{LazyLock, mpsc};

use anyhow::{Context, Result, anyhow};
use nix::sched::{CloneFlags, unshare};
use socket2::{Domain, SockAddr, Type};
use tokio::net::UnixDatagram;
use tokio::runtime::{EnterGuard, Runtime};
use tracing::warn;

use crate::store::{remove_if_present, socket_path};

static RELAYS: LazyLock<io::Result<Runtime>> = LazyLock::new(|| {
    let mut builder = tokio::runtime::Builder::new_multi_thread();
    builder.worker_threads(1).thread_name("access log").on_thread_start(allow_long_queues).enable_all().build()
});

/// A socket holds as many datagrams as the namespace in which it was made allows, by default 10. The thread takes an
/// empty namespace, so as to leave the host's limit alone. Sockets with a path work across namespaces.
fn allow_long_queues() {
    let raised = unshare(CloneFlags::CLONE_NEWNET).map_err(io::Error::from);
    if let Err(cause) = raised.and_then(|()| fs::write("/proc/sys/net/unix/max_dgram_qlen", "4096")) {
        warn!("access logs may lose lines in a burst: cannot lengthen their queues: {cause}");
    }
}

/// Only `uid` can write to the socket. Tasks that are spawned while the guard lives run on the reading thread.
pub fn bind(jail: &Path, name: &'static str, uid: u32) -> Result<(UnixDatagram, EnterGuard<'static>)> {
    let relays = RELAYS.as_ref().map_err(|cause| anyhow!("cannot start a thread: {cause}"))?;
    let context = relays.enter();
    let (sender, made) = mpsc::channel();
    relays.spawn(async move { sender.send(socket2::Socket::new(Domain::UNIX, Type::DGRAM.nonblocking(), None)) });

    let path = jail.join(name);
    remove_if_present(&path)?;
    let bind = || {
        let (socket, (address, _directory)) = (made.recv()??, socket_path(jail, name)?);
        socket.bind(&SockAddr::unix(address)?)?;
        fs::set_permissions(&path, Permissions::from_mode(0o600))?;
        lchown(&path, Some(uid), None)?;
        anyhow::Ok(UnixDatagram::from_std(socket.into())?)
    };
    Ok((bind().with_context(|| format!("cannot listen on {}", path.display()))?, context))
}
