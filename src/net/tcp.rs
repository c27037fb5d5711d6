//! A namespace's TCP sockets, as the kernel lists them. Looking at them this way leaves their owners undisturbed.

use std::mem::offset_of;
use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use anyhow::{Context, Result};
use netlink_sys::protocols::NETLINK_SOCK_DIAG;

use super::netlink::{Netlink, attribute};

const SOCK_DIAG_BY_FAMILY: u16 = 20;
const INET_DIAG_INFO: u16 = 2;
const TCP_TIME_WAIT: u32 = 6;
const TCP_LISTEN: u32 = 10;

/// `inet_diag_sockid`: both ports, both addresses, the interface and a cookie.
type Key = [u8; 48];

#[derive(Clone, Copy)]
pub enum Kind {
    Listening,
    Connected,
}

pub struct Socket {
    pub own: SocketAddr,
    pub peer: SocketAddr,
    pub inode: u64,
    pub has_unsent: bool,
    pub since_sent: Duration,
    pub since_received: Duration,
    key: Key,
}

/// Of the namespace that it was opened in.
pub struct Table(Netlink);

impl Table {
    pub fn open() -> Result<Self> {
        Ok(Self(Netlink::open(NETLINK_SOCK_DIAG)?))
    }

    /// Those that a process has open.
    pub fn list(&self, kind: Kind) -> Result<Vec<Socket>> {
        let states = match kind {
            Kind::Listening => 1 << TCP_LISTEN,
            Kind::Connected => !(1 << TCP_LISTEN | 1 << TCP_TIME_WAIT),
        };
        let mut found = Vec::new();
        for is_ipv4 in [true, false] {
            let each = |reply: &[u8]| found.extend(parse(reply).filter(|socket| socket.inode != 0));
            let listed = self.0.dump(SOCK_DIAG_BY_FAMILY, &request(is_ipv4, states, &[0; _]), each);
            listed.context("cannot list TCP sockets")?;
        }
        Ok(found)
    }

    /// As it is now, unless it has been closed.
    pub fn refresh(&self, socket: &Socket) -> Option<Socket> {
        parse(&self.0.get(SOCK_DIAG_BY_FAMILY, &request(socket.own.is_ipv4(), !0, &socket.key)).ok()?)
    }
}

/// `inet_diag_req_v2`.
fn request(is_ipv4: bool, states: u32, key: &Key) -> Vec<u8> {
    let family = if is_ipv4 { libc::AF_INET } else { libc::AF_INET6 };
    [&[family as u8, libc::IPPROTO_TCP as u8, 1 << (INET_DIAG_INFO - 1), 0][..], &states.to_ne_bytes(), key].concat()
}

/// `inet_diag_msg`, and the `tcp_info` that follows it.
fn parse(reply: &[u8]) -> Option<Socket> {
    let number = |bytes: &[u8], at: usize| Some(u32::from_ne_bytes(*bytes.get(at..)?.first_chunk()?));
    let key: Key = *reply.get(4..)?.first_chunk()?;
    let endpoint = |port: usize, address: usize| {
        let ip = if i32::from(reply[0]) == libc::AF_INET {
            IpAddr::from(*key[address..].first_chunk::<4>()?)
        } else {
            IpAddr::from(*key[address..].first_chunk::<16>()?)
        };
        Some(SocketAddr::new(ip, u16::from_be_bytes(*key[port..].first_chunk()?)))
    };
    let info = attribute(reply.get(72..)?, INET_DIAG_INFO)?;
    let time = |at| Some(Duration::from_millis(number(info, at)?.into()));
    Some(Socket {
        own: endpoint(0, 4)?,
        peer: endpoint(2, 20)?,
        inode: number(reply, 68)?.into(),
        has_unsent: number(reply, 60)? > 0,
        since_sent: time(offset_of!(libc::tcp_info, tcpi_last_data_sent))?,
        since_received: time(offset_of!(libc::tcp_info, tcpi_last_data_recv))?,
        key,
    })
}
