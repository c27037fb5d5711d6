//! Asks a network who has an address, by ARP probe and by IPv6's duplicate address detection.

use std::collections::BTreeSet;
use std::net::{IpAddr, Ipv6Addr};
use std::time::Duration;

use anyhow::Result;
use ipnetwork::IpNetwork;
use libc::{BPF_ABS, BPF_B, BPF_JEQ, BPF_JMP, BPF_K, BPF_LD, BPF_RET, BPF_W};
use nix::errno::Errno;
use tokio::net::UdpSocket;
use tokio::time::{Instant, timeout_at};

use super::packet::{self, instruction};
use super::{Namespace, frames};
use crate::model::Mac;

/// A neighbour answers within a millisecond or so. The seconds of RFC 5227 would be spent on every new load balancer.
const GAP: Duration = Duration::from_millis(40);
const ROUNDS: u32 = 3;
/// Open vSwitch hands the first frames of a flow to a process, which may be busy.
const ROUNDS_ON_SWITCH: u32 = 6;
const LONGEST_CLAIM: usize = 128;

#[derive(Debug, derive_more::Display)]
#[display("{address} on {bridge} is in use by the machine with MAC {mac}")]
pub struct Holder {
    pub address: IpAddr,
    pub bridge: String,
    pub mac: Mac,
}

pub struct Probe {
    /// That of a switch port. A Linux bridge is asked from the host's.
    pub namespace: Option<Namespace>,
    pub device: u32,
    pub mac: Mac,
    pub bridge: String,
    pub addresses: Vec<IpNetwork>,
}

impl Probe {
    pub async fn holders(&self) -> Result<Vec<Holder>> {
        let (ipv4, ipv6) = tokio::try_join!(self.holders_in_family(false), self.holders_in_family(true))?;
        let holder = |(address, mac)| Holder { address, bridge: self.bridge.clone(), mac };
        Ok(ipv4.into_iter().chain(ipv6).map(holder).collect())
    }

    async fn holders_in_family(&self, is_ipv6: bool) -> Result<BTreeSet<(IpAddr, Mac)>> {
        let wanted: Vec<_> = self.addresses.iter().copied().filter(|cidr| cidr.is_ipv6() == is_ipv6).collect();
        if wanted.is_empty() {
            return Ok(BTreeSet::new());
        }
        let device = self.device;
        let socket = match &self.namespace {
            Some(namespace) => namespace.run(move || listen(device, is_ipv6)).await?,
            None => listen(device, is_ipv6)?,
        };
        let socket = scopeguard::guard(socket, packet::close);
        let mut found = self.ask(&socket, wanted.iter().map(IpNetwork::ip).collect()).await?;
        let contested = wanted.iter().filter(|cidr| found.iter().any(|(ip, _)| *ip == cidr.ip()));
        let decoys: BTreeSet<_> = contested.filter_map(decoy).collect();
        if !decoys.is_empty() {
            // A router that answers for every address holds none of them.
            let proxies = self.ask(&socket, decoys).await?;
            found.retain(|(_, mac)| proxies.iter().all(|(_, proxy)| proxy != mac));
        }
        Ok(found)
    }

    async fn ask(&self, socket: &UdpSocket, addresses: BTreeSet<IpAddr>) -> Result<BTreeSet<(IpAddr, Mac)>> {
        let (mut found, mut frame) = (BTreeSet::new(), [0; LONGEST_CLAIM]);
        for _ in 0..if self.namespace.is_some() { ROUNDS_ON_SWITCH } else { ROUNDS } {
            for address in &addresses {
                match packet::send_frame(socket, self.device, &frames::probe(self.mac, *address)) {
                    // It was dropped on the way, as any frame may be.
                    Err(Errno::ENOBUFS | Errno::EAGAIN) => {}
                    sent => sent?,
                }
            }
            let deadline = Instant::now() + GAP;
            while let Ok(length) = timeout_at(deadline, socket.recv(&mut frame)).await {
                let claim = frames::claim(&frame[..length?]);
                found.extend(claim.filter(|(ip, mac)| addresses.contains(ip) && *mac != self.mac));
                // The timeout alone would never end a round on a network that never falls silent.
                if Instant::now() > deadline + GAP {
                    break;
                }
            }
        }
        Ok(found)
    }
}

/// An address of the subnet that no machine has.
fn decoy(cidr: &IpNetwork) -> Option<IpAddr> {
    match cidr {
        IpNetwork::V4(cidr) => (cidr.prefix() < 31).then(|| cidr.network().into()),
        IpNetwork::V6(cidr) => (cidr.prefix() <= 96)
            .then(|| Ipv6Addr::from_bits(cidr.network().to_bits() | u128::from(fastrand::u32(1 << 31..))).into()),
    }
}

/// Hears only ARP or neighbour discovery, and only on this device.
fn listen(device: u32, is_ipv6: bool) -> Result<UdpSocket> {
    const NEXT_HEADER: u32 = 20;
    const ICMP_TYPE: u32 = 54;
    let load = |size, offset| instruction(BPF_LD | size | BPF_ABS, offset, 0, 0);
    let equals = |value, yes, no| instruction(BPF_JMP | BPF_JEQ | BPF_K, value, yes, no);
    let [accept, refuse] = [LONGEST_CLAIM as u32, 0].map(|length| instruction(BPF_RET | BPF_K, length, 0, 0));
    let arrival = load(BPF_W, (libc::SKF_AD_OFF + libc::SKF_AD_IFINDEX) as u32);
    if !is_ipv6 {
        return packet::listen(libc::ETH_P_ARP, &[arrival, equals(device, 0, 1), accept, refuse]);
    }
    let program = [
        arrival,
        equals(device, 0, 6),
        load(BPF_B, NEXT_HEADER),
        equals(frames::ICMPV6.into(), 0, 4),
        load(BPF_B, ICMP_TYPE),
        equals(frames::SOLICITATION.into(), 1, 0),
        equals(frames::ADVERTISEMENT.into(), 0, 1),
        accept,
        refuse,
    ];
    packet::listen(libc::ETH_P_IPV6, &program)
}
