//! What a process's descriptors show when it cannot be asked.
//!
//! Connections are looked up in the kernel's table, because a copy of one would confuse haproxy's poller.

use std::collections::BTreeMap;
use std::fs;
use std::net::SocketAddr;
use std::os::fd::RawFd;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::sync::Arc;

use anyhow::Result;
use rustix::net::{SocketType, sockopt};

use crate::net::{Namespace, tcp};
use crate::supervise::Process;

/// What the agent's socket takes, and by default haproxy's.
const MOST_READERS: usize = 10;

/// How many TCP connections have each own port, and each far end.
#[derive(Default)]
pub struct Connections {
    pub by_port: BTreeMap<u16, u64>,
    pub by_peer: BTreeMap<SocketAddr, u64>,
}

/// Gives `work` the TCP sockets of these processes, which share a namespace, with their numbers.
pub async fn inspect<T: Default + Send + 'static>(
    processes: Vec<Arc<Process>>,
    kind: tcp::Kind,
    work: impl FnOnce(&tcp::Table, Vec<(RawFd, tcp::Socket)>) -> Result<T> + Send + 'static,
) -> Result<T> {
    // A process that still runs afterwards was the one with that pid.
    let open = |process: &Arc<Process>| Some(Namespace::of_process(process.pid())).filter(|_| !process.has_exited());
    let Some(namespace) = processes.iter().find_map(open) else { return Ok(T::default()) };
    let list = move || {
        let table = tcp::Table::open()?;
        let mut listed: BTreeMap<_, _> = table.list(kind)?.into_iter().map(|socket| (socket.inode, socket)).collect();
        let mut found = Vec::new();
        for process in processes {
            for number in process.descriptors()? {
                let file = fs::metadata(path_of(&process, number)).ok().filter(|file| file.file_type().is_socket());
                found.extend(file.and_then(|file| listed.remove(&file.ino())).map(|socket| (number, socket)));
            }
        }
        work(&table, found)
    };
    namespace?.run(list).await
}

fn path_of(process: &Process, number: RawFd) -> String {
    format!("/proc/{}/fd/{number}", process.pid())
}

/// A connection to one of `members` is counted by its far end, and any other by its own port.
pub async fn connections(
    processes: Vec<Arc<Process>>,
    members: impl Iterator<Item = SocketAddr>,
) -> Result<Connections> {
    let mut found = Connections { by_peer: members.map(|member| (member, 0)).collect(), ..Connections::default() };
    for (_, socket) in inspect(processes, tcp::Kind::Connected, |_, sockets| Ok(sockets)).await? {
        match found.by_peer.get_mut(&socket.peer) {
            Some(count) => *count += 1,
            None => *found.by_port.entry(socket.own.port()).or_default() += 1,
        }
    }
    Ok(found)
}

/// Whether it has enough clients on its runtime sockets to keep the agent out.
pub fn is_full_of_readers(process: &Process) -> bool {
    let is_local = |number: &RawFd| {
        let mut protocol = [0; 32];
        rustix::fs::getxattr(path_of(process, *number), "system.sockprotoname", &mut protocol).is_ok()
            && protocol.starts_with(b"UNIX")
    };
    let local = process.descriptors().unwrap_or_default().into_iter().filter(is_local);
    let readers = local.filter_map(|number| process.copy_of(number).ok()?).filter(|socket| {
        sockopt::socket_type(socket) == Ok(SocketType::STREAM) && sockopt::socket_acceptconn(socket) == Ok(false)
    });
    readers.count() >= MOST_READERS
}
