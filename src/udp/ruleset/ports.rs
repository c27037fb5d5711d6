//! The source port that a flow gets towards its member, and answers that come when it has ended.
//!
//! The kernel tries 128 ports in a row from a random one, and a few more, and then drops the packet. That fails long
//! before all are taken. So a busy listener deals its flows in turn to blocks of 128 ports: the blocks fill evenly,
//! and each is searched whole.

use std::collections::BTreeSet;
use std::net::SocketAddr;

use serde_json::{Value, json};

use super::json::{Family, assign, ct, is, jump, meta, payload, verdict_map};
use super::{Meter, Rule, Ruleset, count};
use crate::udp::service::{Service, Services};

/// Left to itself, the kernel gives clients with low ports, as those of NTP have, only a few hundred.
const FIRST: u32 = 1024;
const LAST: u32 = 65535;
const BLOCK: u32 = 128;
const BLOCKS: u32 = (LAST + 1 - FIRST) / BLOCK;

impl Ruleset {
    /// The rules that translate a new flow's source.
    pub(super) fn source_ports(&mut self, services: &Services) -> Vec<Rule> {
        // Each member has all of the ports, and so a turn of its own. The packet's mark carries it, from 1 up.
        let mut turns = Vec::new();
        for family in [Family::V4, Family::V6] {
            let all: BTreeSet<_> = services.by_port.values().flat_map(|service| members(service, family)).collect();
            let destination = || json!({ "concat": [family.field("daddr"), payload("udp", "dport")] });
            let turn = |member: SocketAddr| {
                let next = json!({ "numgen": { "mode": "inc", "mod": BLOCKS, "offset": 1 } });
                // The match gives the chain a name, and so a counter, of its own.
                let rule = vec![
                    is(family.field("daddr"), member.ip()),
                    is(payload("udp", "dport"), member.port()),
                    assign(meta("mark"), next),
                ];
                json!([key(member), jump(&self.chain("turn", vec![rule]))])
            };
            let entries: Vec<Value> = all.into_iter().map(turn).collect();
            if !entries.is_empty() {
                turns.push(vec![verdict_map(destination(), entries)]);
            }
        }
        let block = |number: u32| {
            let first = FIRST + number * BLOCK;
            [vec![is(meta("mark"), number + 1), assign(meta("mark"), 0)], masquerade(first, first + BLOCK - 1)].concat()
        };
        turns.push(vec![jump(&self.chain("blocks", (0..BLOCKS).map(block).collect()))]);
        let is_busy = is(ct("mark"), self.busy_listeners());
        let if_busy = turns.into_iter().map(|rule| [vec![is_busy.clone()], rule].concat());
        if_busy.chain([masquerade(FIRST, LAST)]).collect()
    }
}

/// The rules for datagrams to the namespace itself. A member's answer that found no flow is counted, and dropped before
/// it becomes a flow of its own that would hold the port.
pub(super) fn late_answers(services: &Services) -> Vec<Rule> {
    let mut rules = Vec::new();
    for service in services.by_port.values() {
        for family in [Family::V4, Family::V6] {
            let senders: Vec<Value> = members(service, family).map(key).collect();
            if !senders.is_empty() {
                let source = json!({ "concat": [family.field("saddr"), payload("udp", "sport")] });
                let (is_unasked, is_from_member) =
                    (is(ct("direction"), "original"), is(source, json!({ "set": senders })));
                rules.push(vec![is_unasked, is_from_member, count(Meter::Refused, service), json!({ "drop": null })]);
            }
        }
    }
    rules
}

fn members(service: &Service, family: Family) -> impl Iterator<Item = SocketAddr> {
    let all = service.pool.iter().flat_map(|pool| pool.weights.keys().copied());
    all.filter(move |member| Family::of(member.ip()) == family)
}

fn key(member: SocketAddr) -> Value {
    json!({ "concat": [member.ip(), member.port()] })
}

fn masquerade(first: u32, last: u32) -> Rule {
    let ports = json!({ "flags": "fully-random", "port": { "range": [first, last] } });
    vec![is(meta("l4proto"), "udp"), json!({ "masquerade": ports })]
}
