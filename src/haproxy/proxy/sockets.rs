//! What a process's descriptors show when it cannot be asked.

use std::collections::BTreeMap;
use std::io;
use std::net::{SocketAddr, TcpStream};
use std::sync::Arc;

use rustix::net::{AddressFamily, SocketType, sockopt};
use tokio::task::spawn_blocking;

use crate::supervise::Process;

/// What the agent's socket takes, and by default haproxy's.
const MOST_READERS: usize = 10;

/// How many TCP connections have each own port, and each far end.
#[derive(Default)]
pub struct Connections {
    pub by_port: BTreeMap<u16, u64>,
    pub by_peer: BTreeMap<SocketAddr, u64>,
}

/// A connection to one of `members` is counted by its far end, and any other by its own port.
pub async fn connections(
    processes: Vec<Arc<Process>>,
    members: impl Iterator<Item = SocketAddr>,
) -> io::Result<Connections> {
    let mut found = Connections { by_peer: members.map(|member| (member, 0)).collect(), ..Connections::default() };
    let count = move || {
        for process in processes {
            for number in process.descriptors()? {
                let Some(socket) = process.copy_of(number)?.map(TcpStream::from) else { continue };
                let (Ok(own), Ok(peer)) = (socket.local_addr(), socket.peer_addr()) else { continue };
                match found.by_peer.get_mut(&(peer.ip(), peer.port()).into()) {
                    Some(count) => *count += 1,
                    None => *found.by_port.entry(own.port()).or_default() += 1,
                }
            }
        }
        Ok(found)
    };
    spawn_blocking(count).await?
}

/// Whether it has enough clients on its runtime sockets to keep the agent out.
pub fn is_full_of_readers(process: &Process) -> bool {
    let sockets =
        process.descriptors().unwrap_or_default().into_iter().filter_map(|number| process.copy_of(number).ok()?);
    let readers = sockets.filter(|socket| {
        sockopt::socket_domain(socket) == Ok(AddressFamily::UNIX)
            && sockopt::socket_type(socket) == Ok(SocketType::STREAM)
            && sockopt::socket_acceptconn(socket) == Ok(false)
    });
    readers.count() >= MOST_READERS
}
