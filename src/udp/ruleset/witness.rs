//! Notes when each watched member last answered and last refused a datagram, for `udp::evidence` to read.

use std::net::{IpAddr, SocketAddr};

use serde_json::{Value, json};

use super::Ruleset;
use super::json::{Family, ct, is, is_among, meta, payload, remember};
use crate::udp::evidence::{MEMORY_SECONDS, Sign};
use crate::udp::service::Services;

impl Ruleset {
    /// The chain for packets in a flow's reply direction, which a client's own ICMP errors are not.
    pub(super) fn witness(&mut self, services: &Services) -> String {
        let mut rules = Vec::new();
        for family in [Family::V4, Family::V6] {
            let members = || services.watched.iter().filter(|member| Family::of(member.ip()) == family);
            if members().next().is_none() {
                continue;
            }
            let of_reply = |key: &str| json!({ "ct": { "key": key, "dir": "reply" } });
            let (address, port) = (of_reply(&format!("{} saddr", family.protocol())), of_reply("proto-src"));
            let mut note = |sign: Sign| {
                let shape = json!({ "type": [family.address_type(), "inet_service"] });
                let set = self.set(&sign.set(family == Family::V6), shape);
                remember(&set, json!({ "concat": [address, port] }), MEMORY_SECONDS)
            };
            let is_among = |key: Value, set: Vec<Value>| is_among(json!({ "concat": key }), set);

            let answers = members().map(|member| json!({ "concat": [member.ip(), member.port()] })).collect();
            let is_answer = is_among(json!([family.field("saddr"), payload("udp", "sport")]), answers);
            rules.push(vec![is(meta("l4proto"), "udp"), is_answer, note(Sign::Answered)]);

            // Unreachable or prohibited. Errors about one packet's size, hops or options are a client's to provoke.
            let (icmp, codes) = match family {
                Family::V4 => ("icmp", json!([0, 1, 3, 9, 10, 13])),
                Family::V6 => ("icmpv6", json!([0, 1, 3, 4])),
            };
            // Anyone can send an error about a member. Only its own word counts, and that of our routers.
            let senders = |member: &SocketAddr| {
                let (ip, port) = (member.ip(), member.port());
                let routers = services.routers.iter().filter(move |it| **it != ip && Family::of(**it) == family);
                routers.copied().chain([ip]).map(move |sender: IpAddr| json!({ "concat": [sender, ip, port] }))
            };
            rules.push(vec![
                is(payload(icmp, "type"), "destination-unreachable"),
                is(payload(icmp, "code"), json!({ "set": codes })),
                is(ct("protocol"), "udp"),
                is_among(json!([family.field("saddr"), address, port]), members().flat_map(senders).collect()),
                note(Sign::Refused),
            ]);
        }
        self.chain("witness", rules)
    }
}
