//! Whether the next hop towards an address answers ARP or neighbour discovery. Every call blocks, and speaks of the
//! namespace of the calling thread.
//!
//! Left to itself, the kernel trusts a neighbour's last answer for up to 50 s.

use std::net::{IpAddr, UdpSocket};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use libc::{NUD_DELAY, NUD_FAILED, NUD_INCOMPLETE, NUD_PROBE, NUD_REACHABLE, NUD_STALE};
use netlink_sys::protocols::NETLINK_ROUTE;
use nix::errno::Errno;

use super::Namespace;
use super::netlink::{Netlink, attribute, push_attribute, tolerate};
use super::routing::everywhere;

/// The length of `struct rtmsg`, and of `struct ndmsg`.
const HEADER: usize = 12;
/// The kernel gives ages in this unit.
const TICK: Duration = Duration::from_millis(10);
/// An answer of this age is as good as a new one, so a router of many members is not asked once for each.
const FRESH: Duration = Duration::from_millis(250);

/// A question to a neighbour, whose answer the kernel notes.
pub struct RollCall {
    began: Instant,
    hop: Option<Hop>,
}

struct Hop {
    device: [u8; 4],
    address: Vec<u8>,
    is_router: bool,
}

struct Entry {
    state: u16,
    last_answer: Duration,
}

impl RollCall {
    /// Traffic goes on meanwhile. A neighbour that is not known yet is asked when the first packet is sent to it.
    pub fn begin(destination: IpAddr) -> Result<Self> {
        let (began, netlink) = (Instant::now(), open()?);
        let hop = Hop::towards(&netlink, destination);
        let is_trusted = |it: Entry| it.state & (NUD_REACHABLE | NUD_STALE | NUD_DELAY) != 0 && it.last_answer > FRESH;
        if let Some(hop) = &hop
            && hop.entry(&netlink)?.is_some_and(is_trusted)
        {
            // The entry may have gone or failed since it was read.
            let asked = netlink.change(libc::RTM_NEWNEIGH, 0, &hop.message(NUD_PROBE));
            tolerate(&[Errno::ENOENT, Errno::EINVAL, Errno::ENODEV], asked).context("cannot ask for a neighbour")?;
        }
        Ok(Self { began, hop })
    }

    fn is_answered_in(&self, entry: &Entry) -> bool {
        entry.last_answer <= self.began.elapsed() + FRESH
    }

    fn is_answered(&self) -> Result<bool> {
        let Some(hop) = &self.hop else { return Ok(false) };
        Ok(hop.entry(&open()?)?.is_some_and(|it| self.is_answered_in(&it)))
    }

    pub fn is_unanswered(&self) -> Result<bool> {
        let Some(hop) = &self.hop else { return Ok(false) };
        // One lost answer of a router must not fail all that lies behind it, so it gets all of the kernel's tries.
        let missing = NUD_INCOMPLETE | NUD_FAILED | if hop.is_router { 0 } else { NUD_PROBE };
        // The state alone may be that of a later question, for another member on the same host.
        let is_missing = |it: Entry| it.state & missing != 0 && !self.is_answered_in(&it);
        Ok(hop.entry(&open()?)?.is_some_and(is_missing))
    }
}

/// Whether any of these neighbours answers within `patience`. Unlike the rest, it enters the namespace itself.
pub async fn anyone_answers(namespace: &Namespace, neighbours: Vec<IpAddr>, patience: Duration) -> Result<bool> {
    const DISCARD: u16 = 9;
    let ask = |ip: IpAddr| {
        let call = RollCall::begin(ip)?;
        let sent = UdpSocket::bind((everywhere(ip.is_ipv6()).ip(), 0))?.send_to(&[], (ip, DISCARD));
        Ok(sent.is_ok().then_some(call))
    };
    let calls = namespace.run(move || neighbours.into_iter().map(ask).collect::<Result<Vec<_>>>()).await?;
    tokio::time::sleep(patience).await;
    namespace.run(move || Ok(calls.iter().flatten().any(|call| call.is_answered().unwrap_or(true)))).await
}

impl Hop {
    /// Without a route there is none, and sending fails by itself.
    fn towards(netlink: &Netlink, destination: IpAddr) -> Option<Self> {
        let address = match destination {
            IpAddr::V4(address) => address.octets().to_vec(),
            IpAddr::V6(address) => address.octets().to_vec(),
        };
        let mut query = vec![family(&address), address.len() as u8 * 8];
        query.resize(HEADER, 0);
        push_attribute(&mut query, libc::RTA_DST, &address);
        let reply = netlink.get(libc::RTM_GETROUTE, &query).ok()?;
        let route = reply.get(HEADER..)?;
        let (device, router) = (*attribute(route, libc::RTA_OIF)?.first_chunk()?, attribute(route, libc::RTA_GATEWAY));
        Some(Self { device, address: router.map_or(address, <[u8]>::to_vec), is_router: router.is_some() })
    }

    fn message(&self, state: u16) -> Vec<u8> {
        let mut message = [&[family(&self.address), 0, 0, 0][..], &self.device, &state.to_ne_bytes(), &[0, 0]].concat();
        push_attribute(&mut message, libc::NDA_DST, &self.address);
        message
    }

    fn entry(&self, netlink: &Netlink) -> Result<Option<Entry>> {
        match netlink.get(libc::RTM_GETNEIGH, &self.message(0)) {
            Err(error) if matches!(error.errno, Errno::ENOENT | Errno::ENODEV) => Ok(None),
            reply => Ok(Entry::parse(&reply.context("cannot read a neighbour's state")?)),
        }
    }
}

impl Entry {
    fn parse(reply: &[u8]) -> Option<Self> {
        let (&[.., low, high, _, _], attributes) = reply.split_first_chunk::<HEADER>()?;
        let ticks = u32::from_ne_bytes(*attribute(attributes, libc::NDA_CACHEINFO)?.first_chunk()?);
        Some(Self { state: u16::from_ne_bytes([low, high]), last_answer: TICK * ticks })
    }
}

fn family(address: &[u8]) -> u8 {
    (if address.len() == 4 { libc::AF_INET } else { libc::AF_INET6 }) as u8
}

fn open() -> Result<Netlink> {
    Netlink::open(NETLINK_ROUTE).context("cannot open a netlink socket")
}
