//! Closing the HTTP connections of a process that are between requests. haproxy has no command for it.

use std::collections::BTreeSet;
use std::io;
use std::net::{IpAddr, Shutdown, SocketAddr, TcpStream};
use std::os::fd::AsRawFd;
use std::time::Duration;

use jiff::Timestamp;
use nix::errno::Errno;
use serde::{Deserialize, Serialize};

use crate::supervise::Process;

/// The coarsest with which the kernel times a socket.
const CLOCK_TICK: Duration = Duration::from_millis(10);

/// The clients that had a request in progress at one moment.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Busy {
    at: Timestamp,
    clients: BTreeSet<SocketAddr>,
}

impl Busy {
    /// Reads the reply to `show sess`.
    pub fn parse(at: Timestamp, reply: &str) -> Option<Self> {
        let client = |line: &str| {
            let (address, port) = line.split(' ').find_map(|field| field.strip_prefix("src="))?.rsplit_once(':')?;
            Some((address.trim_matches(['[', ']']).parse::<IpAddr>().ok()?, port.parse().ok()?).into())
        };
        // A true list has the session that asked for it.
        reply.contains("proto=unix").then(|| Self { at, clients: reply.lines().filter_map(client).collect() })
    }
}

/// What becomes of a silent connection whose client spoke last, and so may be part of the way through a request's head.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Begun {
    /// haproxy's own deadline for a head bounds the wait.
    Spared,
    Closed,
}

/// Closes the connections to `ports` that were not `busy`, and have been silent since then and for `pause`. Gives the
/// number of those that only lack the pause.
pub fn close(
    process: &Process,
    ports: &BTreeSet<u16>,
    busy: &Busy,
    pause: Duration,
    begun: Begun,
) -> io::Result<usize> {
    let mut left = 0;
    for number in process.descriptors()? {
        let Some(socket) = process.copy_of(number)?.map(TcpStream::from) else { continue };
        let (Ok(own), Ok(client)) = (socket.local_addr(), socket.peer_addr()) else { continue };
        if !ports.contains(&own.port()) || busy.clients.contains(&(client.ip(), client.port()).into()) {
            continue;
        }
        let since = Timestamp::now().duration_since(busy.at).unsigned_abs();
        match silence(&socket)? {
            (_, Speaker::Client) if begun == Begun::Spared => {}
            (silence, _) if silence + CLOCK_TICK < since => {}
            (silence, _) if silence < pause => left += 1,
            // haproxy takes this for the client's goodbye, and still answers a request that has just arrived.
            _ => drop(socket.shutdown(Shutdown::Read)),
        }
    }
    Ok(left)
}

enum Speaker {
    Client,
    Haproxy,
}

/// How long ago data last passed, and from whom. Zero while some waits to be sent.
fn silence(socket: &TcpStream) -> nix::Result<(Duration, Speaker)> {
    let (mut length, mut unsent) = (size_of::<libc::tcp_info>() as libc::socklen_t, 0 as libc::c_int);
    // SAFETY: `tcp_info` is only integers, for which zeros are valid. The kernel writes at most `length` bytes to it,
    // and one int to `unsent`.
    let info = unsafe {
        let (mut info, fd): (libc::tcp_info, _) = (std::mem::zeroed(), socket.as_raw_fd());
        Errno::result(libc::getsockopt(fd, libc::IPPROTO_TCP, libc::TCP_INFO, (&raw mut info).cast(), &mut length))?;
        Errno::result(libc::ioctl(fd, libc::TIOCOUTQ, &raw mut unsent))?;
        info
    };
    let milliseconds = if unsent > 0 { 0 } else { info.tcpi_last_data_recv.min(info.tcpi_last_data_sent) };
    let speaker = if info.tcpi_last_data_recv < info.tcpi_last_data_sent { Speaker::Client } else { Speaker::Haproxy };
    Ok((Duration::from_millis(milliseconds.into()), speaker))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_refusal_is_not_taken_for_an_empty_list() {
        let reply = "0x1: proto=tcpv6 src=2001:db8::1:5000 fe=a\n0x2: proto=unix_stream src=unix:1 fe=GLOBAL";
        assert_eq!(Busy::parse(Timestamp::MIN, reply).unwrap().clients, ["[2001:db8::1]:5000".parse().unwrap()].into());
        assert_eq!(Busy::parse(Timestamp::MIN, "Permission denied"), None);
    }
}
