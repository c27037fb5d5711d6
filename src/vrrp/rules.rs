//! The nftables rules of an instance with peers. Pure.
//!
//! They keep all but peers from VRRP and the stick tables. They also let connections outlast a handover: a peer that has
//! given the VIPs up, and whose haproxy is still heard, gets a copy of each TCP segment that no connection here owns.

use std::fmt::Write;
use std::net::IpAddr;
use std::time::Duration;

use super::VRRP;
use crate::digest::sha256;
use crate::model::{Model, Peer};
use crate::net::{LIFELINE, inner_name};

pub const TABLE: &str = "lbaas_peers";
/// The set that holds the mark of the peer which gave the VIPs up.
pub const FORMER_HOLDER: &str = "former_holder";
/// The set that has an element while this instance advertises.
const ADVERTISING: &str = "advertising";
/// Only the last two can copy a packet to another machine, and only the first sees both families.
const FAMILIES: [&str; 3] = ["inet", "ip", "ip6"];
/// haproxy's peers speak at least every three seconds.
const HEARD_FOR: &str = "8s";

#[derive(Clone, PartialEq, Eq)]
pub struct Rules {
    /// The comment of each.
    pub version: String,
    /// Each with its table's family and its chain.
    pub all: Vec<(&'static str, &'static str, String)>,
}

impl Rules {
    /// `index` is that of the VIPs' port.
    pub fn of(model: &Model, index: u32, peers_port: u16, interval: Duration) -> Option<Self> {
        let (own, peers) = (model.instance.address_among_peers()?, &model.instance.peers);
        let (ip, device) = (protocol(own), inner_name(&model.instance.vip_port));
        let mut all = vec![("inet", "arrive", format!("iifname {LIFELINE} drop"))];
        let note = format!("update @{ADVERTISING} {{ meta l4proto timeout {}ms }}", (interval * 2).as_millis());
        all.push(("inet", "leave", format!("meta l4proto {VRRP} {note}")));
        let mut admit = |rule: String| all.push(("inet", "admit", rule));
        admit("iif lo accept".into());
        for peer in peers {
            let from = format!("iifname \"{device}\" {ip} saddr {}", peer.address);
            let advertisement = format!("{from} meta l4proto {VRRP} {} 255", hops(ip));
            let is_last = format!("{advertisement} @th,16,8 0");
            for other in peers {
                admit(format!("{advertisement} meta mark set {} delete @{FORMER_HOLDER} {{ meta mark }}", mark(other)));
            }
            let (named, keep) =
                (format!("meta mark set {}", mark(peer)), format!("update @{FORMER_HOLDER} {{ meta mark }}"));
            admit(format!("{is_last} {named} {keep}"));
            // When a split heals, the side that yields has no last word but an ordinary one.
            admit(format!("{advertisement} meta l4proto @{ADVERTISING} {named} {keep}"));
            admit(format!("{advertisement} accept"));
            for end in ["sport", "dport"] {
                admit(format!("{from} tcp {end} {peers_port} {named} meta mark @{FORMER_HOLDER} {keep}"));
            }
            admit(format!("{from} tcp dport {peers_port} accept"));
        }
        admit(format!("meta l4proto {VRRP} drop"));
        admit(format!("{ip} daddr {own} tcp dport {peers_port} drop"));

        // Neutron's port security would drop a segment that leaves with a client's address.
        if model.instance.vip_port.plug.segment().is_some() {
            all.extend(passing_on(model, index));
        }
        Some(Self { version: hex::encode(&sha256(format!("{all:?}").as_bytes())[..8]), all })
    }

    /// One transaction. The sets keep their elements.
    pub fn script(&self) -> String {
        let mut script = String::new();
        for family in FAMILIES {
            let _ = writeln!(script, "add table {family} {TABLE}\nflush table {family} {TABLE}");
        }
        let set = format!("type mark; flags dynamic, timeout; timeout {HEARD_FOR}; gc-interval 1m");
        let _ = writeln!(script, "add set inet {TABLE} {FORMER_HOLDER} {{ {set}; }}");
        let _ = writeln!(script, "add set inet {TABLE} {ADVERTISING} {{ type inet_proto; flags dynamic, timeout; }}");
        let hook = |hook, priority| format!("{{ type filter hook {hook} priority {priority}; policy accept; }}");
        for (family, chain, kind) in [
            ("inet", "admit", hook("input", -10)),
            ("inet", "arrive", hook("prerouting", -290)),
            ("inet", "leave", hook("output", -10)),
            ("inet", "to_vip", String::new()),
            ("inet", "if_unknown", String::new()),
            ("ip", "pass_on", hook("prerouting", -280)),
            ("ip6", "pass_on", hook("prerouting", -280)),
        ] {
            let _ = writeln!(script, "add chain {family} {TABLE} {chain} {kind}");
        }
        for (family, chain, rule) in &self.all {
            let _ = writeln!(script, "add rule {family} {TABLE} {chain} {rule} comment \"{}\"", self.version);
        }
        script
    }
}

pub fn deletion() -> String {
    FAMILIES.map(|family| format!("add table {family} {TABLE}\ndelete table {family} {TABLE}\n")).concat()
}

/// Both instances look at such a segment, since it may also end a handshake here. Neither resets it for being unknown.
fn passing_on(model: &Model, device: u32) -> Vec<(&'static str, &'static str, String)> {
    const OWN: u32 = 1;
    const IN_DOUBT: u32 = 2;
    let vips = model.load_balancer.vip_addresses();
    let arrive =
        vips.map(|vip| ("inet", "arrive", format!("{} daddr {vip} meta l4proto tcp goto to_vip", protocol(vip))));
    let mut to_vip = vec![format!("tcp flags & (syn | ack) == syn meta mark set {OWN} accept"), "iif lo accept".into()];
    // A peer's copy has one hop left, and is not copied again.
    to_vip.extend(["ip", "ip6"].map(|ip| format!("{} 1 meta mark set {IN_DOUBT} accept", hops(ip))));
    let mut rest = vec![
        // A connection has the mark of its SYN, and a reset that of the segment which it answers.
        ("inet", "if_unknown", format!("socket mark {OWN} meta mark set 0")),
        ("inet", "leave", format!("meta mark {IN_DOUBT} tcp flags == rst drop")),
    ];
    for peer in &model.instance.peers {
        let mark = mark(peer);
        to_vip.push(format!("meta mark set {mark} meta mark @{FORMER_HOLDER} goto if_unknown"));
        for address in [peer.address].into_iter().chain(peer.second_address) {
            let ip = protocol(address);
            let copy = format!("{} set 2 dup to {address} device {device}", hops(ip));
            rest.push((ip, "pass_on", format!("meta mark {mark} {copy} meta mark set {IN_DOUBT}")));
        }
    }
    to_vip.push("meta mark set 0".into());
    arrive.chain(to_vip.into_iter().map(|rule| ("inet", "to_vip", rule))).chain(rest).collect()
}

fn protocol(address: IpAddr) -> &'static str {
    if address.is_ipv4() { "ip" } else { "ip6" }
}

fn hops(protocol: &str) -> &'static str {
    if protocol == "ip" { "ip ttl" } else { "ip6 hoplimit" }
}

/// It stays the same as other peers come and go, and is above those that choose a VIP's routing table.
fn mark(peer: &Peer) -> u32 {
    let [a, b, c, ..] = sha256(peer.address.to_string().as_bytes());
    u32::from_be_bytes([1, a, b, c])
}
