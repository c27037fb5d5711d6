//! Asks a network who has an address, by ARP probe and by IPv6's duplicate address detection.

use std::collections::BTreeSet;
use std::net::{IpAddr, Ipv6Addr};
use std::time::Duration;

use anyhow::Result;
use ipnetwork::IpNetwork;
use libc::{BPF_ALU, BPF_AND, BPF_B, BPF_H, BPF_JA, BPF_JMP, BPF_K, BPF_W};
use nix::errno::Errno;
use socket2::SockFilter;
use tokio::net::UdpSocket;
use tokio::time::{Instant, sleep, timeout_at};

use super::Namespace;
use super::frames::{self, Claim, LONGEST_CLAIM};
use super::packet::{self, equals, instruction, keep, load, load_fact};
use crate::model::Mac;
use crate::task::{Task, spawn_owned};

/// A neighbour answers within a millisecond or so. The seconds of RFC 5227 would be spent on every new load balancer.
const GAP: Duration = Duration::from_millis(40);
const ROUNDS: u32 = 3;
/// Open vSwitch hands the first frames of a flow to a process, which may be busy.
const ROUNDS_ON_SWITCH: u32 = 6;
/// Where a frame says what kind of ICMPv6 message it holds.
pub const ICMP_TYPE: u32 = 54;
pub const SOURCE: u32 = 6;
pub const ETHER_TYPE: u32 = 12;
pub const ARP_SENDER: u32 = 28;
pub const ARP_TARGET: u32 = 38;
/// Where the last four bytes of the address in a neighbour solicitation or advertisement are.
pub const END_OF_TARGET: u32 = 74;

#[derive(Clone, Debug, PartialEq, Eq, derive_more::Display)]
#[display("{address} on {bridge} is in use by the machine with MAC {mac}")]
pub struct Holder {
    pub address: IpAddr,
    pub bridge: String,
    pub mac: Mac,
}

#[derive(Clone)]
pub struct Probe {
    /// That of a switch port. A Linux bridge is asked from the host's.
    pub namespace: Option<Namespace>,
    pub device: u32,
    pub mac: Mac,
    pub bridge: String,
    pub addresses: Vec<IpNetwork>,
}

pub enum Verdict {
    /// The task turns other probers away, as the kernel will once it has the addresses.
    Free(Task),
    /// Someone else is probing for one of them too.
    Contested(Vec<Holder>),
    Held(Vec<Holder>),
}

impl Probe {
    /// Asks for addresses that are about to be claimed. Whoever hears another's probe falls silent at once, so that of
    /// two who overlap the later goes on. `is_settled` names holders that do not count.
    pub async fn bid(&self, is_settled: impl Fn(&Holder) -> bool) -> Result<Verdict> {
        let socket = scopeguard::guard(self.open().await?, packet::close);
        let (probes, answers): (Vec<_>, _) = self.claims(&socket, true).await?.into_iter().partition(|it| it.is_probe);
        let holders: Vec<_> = answers.iter().map(|it| self.holder(it)).filter(|it| !is_settled(it)).collect();
        if !holders.is_empty() {
            return Ok(Verdict::Held(holders));
        }
        if !probes.is_empty() {
            return Ok(Verdict::Contested(probes.iter().map(|it| self.holder(it)).collect()));
        }
        let probe = self.clone();
        // It fails when the device goes, and there is nothing left to defend then.
        Ok(Verdict::Free(spawn_owned(async move { drop(probe.defend(&socket).await) })))
    }

    /// Who else answers for addresses that we have.
    pub async fn holders(&self) -> Result<Vec<Holder>> {
        let socket = scopeguard::guard(self.open().await?, packet::close);
        Ok(self.claims(&socket, false).await?.iter().map(|it| self.holder(it)).collect())
    }

    fn holder(&self, claim: &Claim) -> Holder {
        Holder { address: claim.address, bridge: self.bridge.clone(), mac: claim.mac }
    }

    async fn open(&self) -> Result<UdpSocket> {
        let (device, mac) = (self.device, self.mac);
        let about: BTreeSet<_> =
            self.addresses.iter().flat_map(|cidr| decoy(cidr).into_iter().chain([cidr.ip()])).collect();
        match &self.namespace {
            Some(namespace) => namespace.run(move || listen(device, mac, &about)).await,
            None => listen(device, mac, &about),
        }
    }

    async fn claims(&self, socket: &UdpSocket, yields: bool) -> Result<BTreeSet<Claim>> {
        let wanted: BTreeSet<_> = self.addresses.iter().map(IpNetwork::ip).collect();
        let counts = |claim: &Claim| wanted.contains(&claim.address) && (yields || !claim.is_probe);
        let mut found = self.ask(socket, &wanted, counts).await?;
        let answered =
            self.addresses.iter().filter(|cidr| found.iter().any(|it| !it.is_probe && it.address == cidr.ip()));
        let decoys: BTreeSet<_> = answered.filter_map(decoy).collect();
        if !decoys.is_empty() {
            // A router that answers for every address holds none of them.
            let counts = |it: &Claim| if it.is_probe { counts(it) } else { decoys.contains(&it.address) };
            let (probes, proxies): (Vec<_>, _) =
                self.ask(socket, &decoys, counts).await?.into_iter().partition(|it| it.is_probe);
            let is_proxy =
                |it: &Claim, proxy: &Claim| it.mac == proxy.mac && it.address.is_ipv6() == proxy.address.is_ipv6();
            // If another's probe cut the question short, nobody can be told from such a router yet.
            found.retain(|it| it.is_probe || (probes.is_empty() && !proxies.iter().any(|proxy| is_proxy(it, proxy))));
            found.extend(probes);
        }
        Ok(found)
    }

    /// It ends early at a probe that counts.
    async fn ask(
        &self,
        socket: &UdpSocket,
        addresses: &BTreeSet<IpAddr>,
        counts: impl Fn(&Claim) -> bool,
    ) -> Result<BTreeSet<Claim>> {
        let mut found = BTreeSet::new();
        for _ in 0..if self.namespace.is_some() { ROUNDS_ON_SWITCH } else { ROUNDS } {
            addresses.iter().try_for_each(|address| self.send(socket, *address))?;
            let deadline = Instant::now() + GAP;
            while let Ok(claim) = timeout_at(deadline, self.hear(socket)).await {
                let claim = claim?.filter(&counts);
                found.extend(claim);
                if claim.is_some_and(|it| it.is_probe) {
                    return Ok(found);
                }
                // The timeout alone would never end a round on a network that never falls silent.
                if Instant::now() > deadline + GAP {
                    break;
                }
            }
        }
        Ok(found)
    }

    async fn defend(&self, socket: &UdpSocket) -> Result<()> {
        loop {
            let is_ours = |it: &Claim| it.is_probe && self.addresses.iter().any(|cidr| cidr.ip() == it.address);
            if let Some(claim) = self.hear(socket).await?.filter(is_ours) {
                self.send(socket, claim.address)?;
                // Two that have missed each other's probes must not flood the network.
                sleep(GAP).await;
            }
        }
    }

    /// A probe from our own MAC is that of another agent on this host. Anything else from it is the host's or the port's.
    async fn hear(&self, socket: &UdpSocket) -> Result<Option<Claim>> {
        let mut frame = [0; LONGEST_CLAIM];
        let length = socket.recv(&mut frame).await?;
        Ok(frames::claim(&frame[..length]).filter(|it| it.is_probe || it.mac != self.mac))
    }

    fn send(&self, socket: &UdpSocket, address: IpAddr) -> nix::Result<()> {
        match packet::send_frame(socket, self.device, &frames::probe(self.mac, address)) {
            // It was dropped on the way, as any frame may be.
            Err(Errno::ENOBUFS | Errno::EAGAIN) => Ok(()),
            sent => sent,
        }
    }
}

/// An address of the subnet that no machine has.
fn decoy(cidr: &IpNetwork) -> Option<IpAddr> {
    const UNLIKELY_END: u128 = 0xd3c0_7a1b;
    match cidr {
        IpNetwork::V4(cidr) => (cidr.prefix() < 31).then(|| cidr.network().into()),
        IpNetwork::V6(cidr) => {
            (cidr.prefix() <= 96).then(|| Ipv6Addr::from_bits(cidr.network().to_bits() | UNLIKELY_END).into())
        }
    }
}

/// Hears only ARP and neighbour discovery `about` these addresses on this device, including what other sockets send
/// from it. At a cold start there is a socket for each load balancer, and none must be woken by the others' probes.
pub fn listen(device: u32, Mac([a, b, c, d, e, f]): Mac, about: &BTreeSet<IpAddr>) -> Result<UdpSocket> {
    const NEXT_HEADER: u32 = 20;
    const VLAN_ID: u32 = 0xfff;
    let on_our_vlan = [
        load_fact(libc::SKF_AD_VLAN_TAG_PRESENT),
        equals(0, 4, 0),
        load_fact(libc::SKF_AD_VLAN_TAG),
        instruction(BPF_ALU | BPF_AND | BPF_K, VLAN_ID, 0, 0),
        equals(0, 1, 0),
        keep(0),
    ];
    let no_echo_of_ours = [
        load_fact(libc::SKF_AD_PKTTYPE),
        equals(libc::PACKET_OUTGOING.into(), 5, 0),
        load(BPF_H, SOURCE),
        equals(u16::from_be_bytes([a, b]).into(), 0, 3),
        load(BPF_W, SOURCE + 2),
        equals(u32::from_be_bytes([c, d, e, f]), 0, 1),
        keep(0),
    ];
    // Each way ends with the last four bytes of the address that `frames::claim` would read.
    let claimed_address = [
        load(BPF_H, ETHER_TYPE),
        equals(libc::ETH_P_ARP as u32, 0, 4),
        load(BPF_W, ARP_SENDER),
        equals(0, 0, 10),
        load(BPF_W, ARP_TARGET),
        instruction(BPF_JMP | BPF_JA, 8, 0, 0),
        equals(libc::ETH_P_IPV6 as u32, 0, 5),
        load(BPF_B, NEXT_HEADER),
        equals(frames::ICMPV6.into(), 0, 3),
        load(BPF_B, ICMP_TYPE),
        equals(frames::SOLICITATION.into(), 2, 0),
        equals(frames::ADVERTISEMENT.into(), 1, 0),
        keep(0),
        load(BPF_W, END_OF_TARGET),
    ];
    let checks = on_our_vlan.into_iter().chain(no_echo_of_ours).chain(claimed_address);
    let program: Vec<_> = checks.chain(keep_if_end_of(about.iter().copied())).collect();
    packet::listen(libc::ETH_P_ALL, Some(device), &program)
}

/// Its last four bytes.
pub fn end_of(address: IpAddr) -> u32 {
    match address {
        IpAddr::V4(ip) => ip.to_bits(),
        IpAddr::V6(ip) => ip.to_bits() as u32,
    }
}

/// Ends a program that has loaded the last four bytes of an address.
pub fn keep_if_end_of(addresses: impl Iterator<Item = IpAddr>) -> Vec<SockFilter> {
    /// A filter's size is limited. With more addresses than this, they are picked out after it.
    const MOST: usize = 256;
    let ends: Vec<_> = addresses.map(end_of).collect();
    let matches = ends.iter().take(MOST).flat_map(|end| [equals(*end, 0, 1), keep(LONGEST_CLAIM)]);
    matches.chain([keep(if ends.len() > MOST { LONGEST_CLAIM } else { 0 })]).collect()
}
