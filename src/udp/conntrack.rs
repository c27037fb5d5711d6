//! The kernel's table of UDP flows, over netlink.

use std::net::{IpAddr, SocketAddr};

use anyhow::{Context, Result};
use netlink_packet_core::NLA_F_NESTED;
use nix::errno::Errno;

use crate::net::netlink::{Netlink, attribute, push_attribute, tolerate};
use crate::net::nft::request;

// From linux/netfilter/nfnetlink_conntrack.h.
const MSG_GET: libc::c_int = 1;
const MSG_DELETE: libc::c_int = 2;
const MSG_GET_STATS_CPU: libc::c_int = 4;
const STATS_DROP: u16 = 10;
const TUPLE_ORIGINAL: u16 = 1;
const TUPLE_REPLY: u16 = 2;
const ID: u16 = 12;
const TUPLE_IP: u16 = 1;
const TUPLE_PROTO: u16 = 2;
const PROTO_NUMBER: u16 = 1;

/// The attributes that hold one end of a tuple.
struct End {
    ipv4: u16,
    ipv6: u16,
    port: u16,
}

const SOURCE: End = End { ipv4: 1, ipv6: 3, port: 2 };
const DESTINATION: End = End { ipv4: 2, ipv6: 4, port: 3 };

#[derive(Clone, Copy, Debug)]
pub struct Flow {
    pub client: IpAddr,
    pub destination: SocketAddr,
    /// Where replies come from before they are translated.
    pub responder: SocketAddr,
}

impl Flow {
    pub fn is_forwarded(&self) -> bool {
        self.responder != self.destination
    }

    fn parse(attributes: &[u8]) -> Option<Self> {
        let (original, reply) = (attribute(attributes, TUPLE_ORIGINAL)?, attribute(attributes, TUPLE_REPLY)?);
        if attribute(attribute(original, TUPLE_PROTO)?, PROTO_NUMBER)? != [libc::IPPROTO_UDP as u8] {
            return None;
        }
        let client = SOURCE.of(original)?.ip();
        Some(Self { client, destination: DESTINATION.of(original)?, responder: SOURCE.of(reply)? })
    }
}

impl End {
    fn of(&self, tuple: &[u8]) -> Option<SocketAddr> {
        let addresses = attribute(tuple, TUPLE_IP)?;
        let ip = match attribute(addresses, self.ipv4) {
            Some(octets) => IpAddr::from(*octets.first_chunk::<4>()?),
            None => IpAddr::from(*attribute(addresses, self.ipv6)?.first_chunk::<16>()?),
        };
        let port = attribute(attribute(tuple, TUPLE_PROTO)?, self.port)?;
        Some(SocketAddr::new(ip, u16::from_be_bytes(*port.first_chunk()?)))
    }
}

/// Returns how many flows it ended.
pub fn evict(netlink: &Netlink, is_stale: impl Fn(&Flow) -> bool) -> Result<usize> {
    let mut deletions = Vec::new();
    for_each(netlink, |flow, attributes| {
        if is_stale(&flow) {
            deletions.extend(deletion(&flow, attributes));
        }
    })?;
    for (kind, payload) in &deletions {
        tolerate(&[Errno::ENOENT], netlink.change(*kind, 0, payload)).context("cannot end a UDP flow")?;
    }
    Ok(deletions.len())
}

/// The id spares a newer flow between the same ports.
fn deletion(flow: &Flow, attributes: &[u8]) -> Option<(u16, Vec<u8>)> {
    let family = if flow.client.is_ipv6() { libc::AF_INET6 } else { libc::AF_INET };
    let (kind, mut payload) = request(libc::NFNL_SUBSYS_CTNETLINK, MSG_DELETE, family as u8);
    push_attribute(&mut payload, TUPLE_ORIGINAL | NLA_F_NESTED, attribute(attributes, TUPLE_ORIGINAL)?);
    push_attribute(&mut payload, ID, attribute(attributes, ID)?);
    Some((kind, payload))
}

/// The packets that the namespace has ever dropped for want of a free source port or of room in the table.
pub fn dropped(netlink: &Netlink) -> Result<u64> {
    let (kind, query) = request(libc::NFNL_SUBSYS_CTNETLINK, MSG_GET_STATS_CPU, libc::AF_UNSPEC as u8);
    let mut sum = 0;
    let add = |of_cpu: &[u8]| {
        let count = attribute(of_cpu.get(query.len()..).unwrap_or_default(), STATS_DROP).and_then(<[u8]>::first_chunk);
        sum += count.map_or(0, |count| u64::from(u32::from_be_bytes(*count)));
    };
    netlink.dump(kind, &query, add).context("cannot count dropped UDP packets")?;
    Ok(sum)
}

pub fn for_each(netlink: &Netlink, mut each: impl FnMut(Flow, &[u8])) -> Result<()> {
    let (kind, query) = request(libc::NFNL_SUBSYS_CTNETLINK, MSG_GET, libc::AF_UNSPEC as u8);
    let visit = |payload: &[u8]| {
        let attributes = payload.get(query.len()..).unwrap_or_default();
        if let Some(flow) = Flow::parse(attributes) {
            each(flow, attributes);
        }
    };
    netlink.dump(kind, &query, visit).context("cannot list UDP flows; the kernel needs nf_conntrack_netlink")
}
