//! The nftables rules of an instance with peers. Pure.
//!
//! They keep all but peers from VRRP and the stick tables. They also let connections outlast a handover: a peer that has
//! given the VIPs up, and whose haproxy is still heard, is passed each TCP segment that belongs to no socket here.

use std::fmt::Write;
use std::net::IpAddr;

use super::VRRP;
use crate::digest::sha256;
use crate::model::{Model, Peer};
use crate::net::{LIFELINE, inner_name};

pub const TABLE: &str = "lbaas_peers";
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
    pub fn of(model: &Model, peers_port: u16) -> Option<Self> {
        let (own, peers) = (model.instance.address_among_peers()?, &model.instance.peers);
        let (ip, device) = (protocol(own), inner_name(&model.instance.vip_port));
        let mut all = vec![("inet", "arrive", format!("iifname {LIFELINE} drop"))];
        let mut admit = |rule: String| all.push(("inet", "admit", rule));
        admit("iif lo accept".into());
        for peer in peers {
            let from = format!("iifname \"{device}\" {ip} saddr {}", peer.address);
            let advertisement = format!("{from} meta l4proto {VRRP} {} 255", hops(ip));
            let is_last = format!("{advertisement} @th,16,8 0");
            for other in peers.iter().filter(|other| *other != peer) {
                admit(format!("{is_last} meta mark set {} delete @former_holder {{ meta mark }}", mark(other)));
            }
            let (named, keep) = (format!("meta mark set {}", mark(peer)), "update @former_holder { meta mark }");
            admit(format!("{is_last} {named} {keep}"));
            admit(format!("{advertisement} accept"));
            for end in ["sport", "dport"] {
                admit(format!("{from} tcp {end} {peers_port} {named} meta mark @former_holder {keep}"));
            }
            admit(format!("{from} tcp dport {peers_port} accept"));
        }
        admit(format!("meta l4proto {VRRP} drop"));
        admit(format!("{ip} daddr {own} tcp dport {peers_port} drop"));

        // Neutron's port security would drop a segment that leaves with a client's address.
        if model.instance.vip_port.plug.segment().is_some() {
            all.extend(passing_on(model));
        }
        Some(Self { version: hex::encode(&sha256(format!("{all:?}").as_bytes())[..8]), all })
    }

    /// One transaction. The set keeps its elements.
    pub fn script(&self) -> String {
        let mut script = String::new();
        for family in FAMILIES {
            let _ = writeln!(script, "add table {family} {TABLE}\nflush table {family} {TABLE}");
        }
        let set = format!("type mark; flags dynamic, timeout; timeout {HEARD_FOR}; gc-interval 1m");
        let _ = writeln!(script, "add set inet {TABLE} former_holder {{ {set}; }}");
        let hook = |hook, priority| format!("{{ type filter hook {hook} priority {priority}; policy accept; }}");
        for (family, chain, kind) in [
            ("inet", "admit", hook("input", -10)),
            ("inet", "arrive", hook("prerouting", -290)),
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

fn passing_on(model: &Model) -> Vec<(&'static str, &'static str, String)> {
    let (mut rules, device) = (Vec::new(), inner_name(&model.instance.vip_port));
    for vip in model.load_balancer.vip_addresses() {
        rules.push(("inet", "arrive", format!("{} daddr {vip} meta l4proto tcp goto to_vip", protocol(vip))));
    }
    // A connection takes its SYN's mark, and its listener has none. What a peer has passed on has one hop left.
    let own = ["tcp flags & (syn | ack) == syn meta mark set 1 accept", "iif lo accept", "ip ttl < 2 accept"];
    rules.extend(own.iter().chain(&["ip6 hoplimit < 2 accept"]).map(|rule| ("inet", "to_vip", (*rule).to_owned())));
    for peer in &model.instance.peers {
        let mark = mark(peer);
        rules.push(("inet", "to_vip", format!("meta mark set {mark} meta mark @former_holder goto if_unknown")));
        for address in [peer.address].into_iter().chain(peer.second_address) {
            let ip = protocol(address);
            let copy = format!("{} set 2 dup to {address} device \"{device}\"", hops(ip));
            rules.push((ip, "pass_on", format!("meta mark {mark} {copy} drop")));
        }
    }
    rules.push(("inet", "to_vip", "meta mark set 0".into()));
    // The second matches any socket at all, also one that is only half open.
    rules.extend(
        ["socket mark 0 accept", "socket transparent 0 meta mark set 0"].map(|it| ("inet", "if_unknown", it.into())),
    );
    rules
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
