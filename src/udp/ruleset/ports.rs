//! The source port that a flow gets towards its member, and answers that come when it has ended.
//!
//! The kernel tries 128 ports in a row from a random one, and a few more, and then drops the packet. That fails long
//! before all are taken. So a busy listener deals its flows in turn to blocks of 128 ports: the blocks fill evenly,
//! and each is searched whole.

use std::collections::BTreeSet;
use std::net::SocketAddr;

use serde_json::{Value, json};

use super::json::{Family, assign, ct, digest, drop_from, hash, is, jump, meta, payload, verdict_map};
use super::{Meter, Rule, Ruleset, count};
use crate::udp::service::{Service, Services};

/// Left to itself, the kernel gives clients with low ports, as those of NTP have, only a few hundred.
const FIRST: u32 = 1024;
const LAST: u32 = 65535;
const BLOCK: u32 = 128;
const BLOCKS: u32 = (LAST + 1 - FIRST) / BLOCK;
/// More members than this share turns, by a hash. Those of one turn can together take what one member can, at least.
const MOST_TURNS: usize = 128;
/// So many members are also listed in parts, so that a change rewrites few of them.
const LATE_CHAINS: usize = 8;

impl Ruleset {
    /// The rules that translate a new flow's source.
    pub(super) fn source_ports(&mut self, services: &Services) -> Vec<Rule> {
        let mut turns = Vec::new();
        for family in [Family::V4, Family::V6] {
            let all: BTreeSet<_> = services.by_port.values().flat_map(|service| members(service, family)).collect();
            turns.extend(self.turns(all, family).map(|verdict| vec![verdict]));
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

    /// Each member has all of the ports, and so a turn of its own. The packet's mark carries it, from 1 up.
    fn turns(&mut self, members: BTreeSet<SocketAddr>, family: Family) -> Option<Value> {
        let destination = json!({ "concat": [family.field("daddr"), payload("udp", "dport")] });
        let next = || assign(meta("mark"), json!({ "numgen": { "mode": "inc", "mod": BLOCKS, "offset": 1 } }));
        if members.len() > MOST_TURNS {
            let turn = |group| json!([group, jump(&self.chain(&format!("turn_{group}"), vec![vec![next()]]))]);
            return Some(verdict_map(hash(destination, MOST_TURNS as u32), (0..MOST_TURNS).map(turn).collect()));
        }
        let turn = |member: SocketAddr| {
            // The match gives the chain a name, and so a counter, of its own.
            let rule = vec![is(family.field("daddr"), member.ip()), is(payload("udp", "dport"), member.port()), next()];
            json!([key(member), jump(&self.chain("turn", vec![rule]))])
        };
        (!members.is_empty()).then(|| verdict_map(destination, members.into_iter().map(turn).collect()))
    }

    /// The rules for datagrams to the namespace itself. A member's answer that found no flow is counted, and dropped
    /// before it becomes a flow of its own that would hold the port.
    pub(super) fn late_answers(&mut self, services: &Services) -> Vec<Rule> {
        let mut parts = vec![Vec::new(); LATE_CHAINS];
        for service in services.by_port.values() {
            for family in [Family::V4, Family::V6] {
                let (all, mut senders) = (Vec::from_iter(members(service, family)), vec![Vec::new(); LATE_CHAINS]);
                let chains = if all.len() > MOST_TURNS { LATE_CHAINS } else { 1 };
                all.into_iter().for_each(|member| senders[digest(&member.to_string()) as usize % chains].push(member));
                for (part, senders) in parts.iter_mut().zip(senders).filter(|(_, senders)| !senders.is_empty()) {
                    part.push(drop_from(&senders, family, count(Meter::Refused, service)));
                }
            }
        }
        let look_in = |rules| {
            let chain = self.chain_of_text("late", rules);
            vec![is(meta("l4proto"), "udp"), is(ct("direction"), "original"), jump(&chain)]
        };
        parts.into_iter().filter(|rules| !rules.is_empty()).map(look_in).collect()
    }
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
