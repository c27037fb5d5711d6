//! Closing the HTTP connections of a process that are between requests. haproxy has no command for it.

use std::collections::{BTreeMap, BTreeSet};
use std::net::{IpAddr, SocketAddr};
use std::os::fd::RawFd;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use jiff::Timestamp;
use rustix::net::{Shutdown, shutdown};
use serde::{Deserialize, Serialize};

use super::sockets;
use crate::haproxy::config::names::pool_of;
use crate::net::tcp;
use crate::supervise::Process;

/// The coarsest with which the kernel times a socket.
const CLOCK_TICK: Duration = Duration::from_millis(10);

/// The clients that had a request in progress at one moment.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Busy {
    at: Timestamp,
    clients: BTreeSet<SocketAddr>,
    /// The pool that each of their connections to members was for, by descriptor.
    #[serde(default)]
    pub pools: BTreeMap<RawFd, String>,
}

impl Busy {
    /// Reads the reply to `show sess`.
    pub fn parse(at: Timestamp, reply: &str) -> Option<Self> {
        let client = |line: &str| {
            let (address, port) = line.split(' ').find_map(|field| field.strip_prefix("src="))?.rsplit_once(':')?;
            Some((address.trim_matches(['[', ']']).parse::<IpAddr>().ok()?, port.parse().ok()?).into())
        };
        let pool = |line: &str| {
            let field = |name: &str| line.split(' ').find_map(|field| field.strip_prefix(name));
            let member_side = field("scb=").or_else(|| field("s1="))?;
            let descriptor = member_side.split([',', ']']).find_map(|part| part.strip_prefix("fd="))?.parse().ok()?;
            Some((descriptor, pool_of(field("be=")?).to_owned()))
        };
        // A true list has the session that asked for it.
        reply.contains("proto=unix").then(|| Self {
            at,
            clients: reply.lines().filter_map(client).collect(),
            pools: reply.lines().filter_map(pool).collect(),
        })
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
/// number of those that are not silent enough.
pub async fn close(
    process: Arc<Process>,
    ports: BTreeSet<u16>,
    busy: Busy,
    pause: Duration,
    begun: Begun,
) -> Result<usize> {
    let processes = vec![process.clone()];
    let work = move |table: &tcp::Table, mut sockets: Vec<(RawFd, tcp::Socket)>| {
        sockets.retain(|(_, socket)| ports.contains(&socket.own.port()) && !busy.clients.contains(&socket.peer));
        let mut left = 0;
        for (number, listed) in sockets {
            let Some(socket) = table.refresh(&listed) else { continue };
            let since = Timestamp::now().duration_since(busy.at).unsigned_abs();
            let silence = if socket.has_unsent { Duration::ZERO } else { socket.since_received.min(socket.since_sent) };
            let is_spared = begun == Begun::Spared && socket.since_received < socket.since_sent;
            if is_spared {
                continue;
            }
            // One that has spoken since may have a request that haproxy has yet to read.
            if silence < pause || silence + CLOCK_TICK < since {
                left += 1;
            } else if let Some(copy) = process.copy_of(number)?
                && rustix::fs::fstat(&copy)?.st_ino == socket.inode
            {
                // haproxy takes this for the client's goodbye, and still answers a request that has just arrived. The
                // copy goes at once, before haproxy can close its own.
                let _ = shutdown(copy, Shutdown::Read);
            }
        }
        Ok(left)
    };
    sockets::inspect(processes, tcp::Kind::Connected, work).await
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
