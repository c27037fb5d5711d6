//! The nftables table for a load balancer's UDP listeners, in the JSON of libnftables. Pure.
//!
//! A flow's first packet passes from `balance` through a listener's chain and a pool's to a member's, which translates
//! it. Every packet passes `forward`, which counts it and drops all that no listener has taken.
//!
//! Each inner chain is named after a digest of its rules. One that exists is therefore right already, and keeps its
//! state across changes elsewhere: the turn of a round robin, or the flows that count towards a limit. No text of a
//! tenant's appears in the table.

mod draw;
mod json;
mod lifetime;
mod ports;
pub mod shares;
#[cfg(test)]
mod tests;
mod witness;

use std::collections::{BTreeMap, BTreeSet};
use std::net::SocketAddr;

use ipnetwork::IpNetwork;
use serde_json::{Value, json};

use self::draw::{Share, draw};
use self::json::{
    Family, add_rule, assign, command, ct, digest_name, goto, is, jump, leave, meta, payload, remember, table_command,
    translation, verdict_map,
};
use super::inventory::Inventory;
use super::service::{Balancing, Service, Services, Stickiness};
use crate::model::{Algorithm, Id};

type Rule = Vec<Value>;

/// Seconds between sweeps of a set's expired keys. The kernel's own one second would keep an idle host awake.
const SWEEP_SECONDS: u32 = 10;

/// The counters that each listener has.
#[derive(Clone, Copy, Debug)]
pub enum Meter {
    Flows,
    In,
    Out,
    Refused,
}

impl Meter {
    pub fn name(self, listener: &Id) -> String {
        digest_name(&format!("{self:?}").to_lowercase(), listener)
    }
}

/// A chain that the kernel calls.
struct Hook {
    name: &'static str,
    declaration: Value,
    rules: Vec<String>,
}

#[derive(Default)]
pub struct Ruleset {
    counters: BTreeSet<String>,
    /// Their declarations, which are null for those that `preparation` makes. Packets fill them, and their keys expire.
    sets: BTreeMap<String, Value>,
    /// Rules are kept as text, which takes far less memory than a tree.
    chains: BTreeMap<String, Vec<String>>,
    hooks: Vec<Hook>,
    /// The chain of each pool, which is costly to work out and which listeners share.
    choices: BTreeMap<(Id, Family), String>,
}

impl Ruleset {
    pub fn of(services: &Services) -> Self {
        let mut ruleset = Self::default();
        let (mut arrivals, mut passages) = (Vec::new(), Vec::new());
        let mut families = vec![Family::V4, Family::V6];
        families.retain(|family| services.vips.iter().any(|(vip, _)| Family::of(*vip) == *family));
        for (&port, service) in &services.by_port {
            let meters = [Meter::Flows, Meter::In, Meter::Out, Meter::Refused];
            ruleset.counters.extend(meters.map(|meter| meter.name(&service.listener)));
            ruleset.sets.extend(shares::sets().map(|name| (name, Value::Null)));
            if !service.is_open {
                continue;
            }
            let chains: BTreeMap<_, _> =
                families.iter().map(|&it| (it, ruleset.admission(port, service, it))).collect();
            for (vip, _) in &services.vips {
                let family = Family::of(*vip);
                let arrives = [is(family.field("daddr"), vip), is(payload("udp", "dport"), port)];
                arrivals.push([&arrives[..], &[goto(&chains[&family])]].concat());
            }
            passages.push(vec![is(ct("mark"), port), goto(&ruleset.passage(port, service, &families))]);
        }
        // A reply is routed before its source is translated back to the VIP, so a mark has to stand in for that.
        let replies = services.vips.iter().map(|(vip, mark)| {
            let key = format!("{} daddr", Family::of(*vip).protocol());
            let asked = json!({ "ct": { "key": key, "dir": "original" } });
            vec![is(ct("direction"), "reply"), is(asked, vip), assign(meta("mark"), mark)]
        });
        let replies = ruleset.chain("replies", replies.collect());
        let (arrivals, passages) = (ruleset.chain("listeners", arrivals), ruleset.chain("passages", passages));

        let witness = ruleset.witness(services);
        let (ports, late) = (ruleset.source_ports(services), ruleset.late_answers(services));

        let is_translated = || json!({ "match": { "op": "in", "left": ct("status"), "right": "dnat" } });
        let untracked_tcp = || vec![is(meta("l4proto"), "tcp"), json!({ "notrack": null })];
        let no_redirect = |protocol, kind| vec![is(payload(protocol, "type"), kind), json!({ "drop": null })];
        let sent = vec![untracked_tcp(), no_redirect("icmp", "redirect"), no_redirect("icmpv6", "nd-redirect")];
        let masquerade = ports.into_iter().map(|rule| [vec![is_translated()], rule].concat()).collect();
        let returned = vec![vec![is(ct("direction"), "reply"), jump(&witness)], vec![is_translated(), goto(&replies)]];
        let hook = |name, kind, hook, priority, rules| {
            let policy = if hook == "forward" { "drop" } else { "accept" };
            let declaration = json!({ "name": name, "type": kind, "hook": hook, "prio": priority, "policy": policy });
            Hook { name, declaration, rules: written(rules) }
        };
        ruleset.hooks = vec![
            // haproxy's connections would only fill the table of flows.
            hook("received", "filter", "prerouting", -300, vec![untracked_tcp()]),
            hook("sent", "filter", "output", -300, sent),
            hook("mark_replies", "filter", "prerouting", -150, returned),
            hook("balance", "nat", "prerouting", -100, vec![vec![goto(&arrivals)]]),
            hook("forward", "filter", "forward", 0, vec![vec![is_translated(), jump(&passages)]]),
            hook("late", "filter", "input", 0, late),
            // Members answer to us, whatever their own routes say.
            hook("hide_client", "nat", "postrouting", 100, masquerade),
        ];
        ruleset
    }

    fn chain(&mut self, role: &str, rules: Vec<Rule>) -> String {
        self.chain_of_text(role, written(rules))
    }

    fn chain_of_text(&mut self, role: &str, rules: Vec<String>) -> String {
        let name = digest_name(role, &rules.concat());
        self.chains.insert(name.clone(), rules);
        name
    }

    /// Returns how rules refer to it.
    fn set(&mut self, name: &str, shape: Value) -> String {
        let mut declaration = json!({ "name": name, "flags": ["timeout"], "gc-interval": SWEEP_SECONDS });
        shape.as_object().into_iter().flatten().for_each(|(key, value)| declaration[key] = value.clone());
        self.sets.insert(name.to_owned(), declaration);
        format!("@{name}")
    }

    /// Decides on a new flow. Dropping its packet leaves no trace of the flow, so the next packet is judged afresh.
    fn admission(&mut self, port: u16, service: &Service, family: Family) -> String {
        let refusal = [count(Meter::Refused, service), json!({ "drop": null })];
        let refuse_if = |condition| [&[condition][..], &refusal].concat();
        let allowed = prefixes(&service.allowed, family);
        let pool = service.pool.as_ref().filter(|_| service.allowed.is_empty() || !allowed.is_empty());
        let mut rules = Vec::new();
        if let Some(pool) = pool {
            if !allowed.is_empty() {
                let op = json!({ "op": "!=", "left": family.field("saddr"), "right": { "set": allowed } });
                rules.push(refuse_if(json!({ "match": op })));
            }
            if let Some(limit) = service.flow_limit {
                let is_over = json!({ "ct count": { "val": limit, "inv": true } });
                rules.push(vec![jump(&self.chain("limit", vec![refuse_if(is_over)]))]);
            }
            rules.push(vec![assign(ct("mark"), port), jump(&self.choice(pool, family))]);
        }
        rules.push(refusal.into());
        self.chain(&format!("listener_{port}"), rules)
    }

    /// Picks a member, or returns if there is none.
    fn choice(&mut self, pool: &Balancing, family: Family) -> String {
        let key = (pool.pool.clone(), family);
        if let Some(chain) = self.choices.get(&key) {
            return chain.clone();
        }
        let (mut rules, mut shares) = (Vec::new(), Vec::new());
        for (&member, &weight) in pool.weights.iter().filter(|(member, _)| Family::of(member.ip()) == family) {
            let chain = self.chain_of_text("member", vec![translation(member)]);
            if let Some(stickiness) = pool.stickiness {
                let (client, set) = self.clients_of(pool, stickiness, member);
                rules.push(vec![is(client, set), goto(&chain)]);
            }
            if weight > 0 {
                shares.push(Share { member, weight: weight.into(), chain });
            }
        }
        if let Some(stickiness) = pool.stickiness {
            // A hash keeps the clients that there is no room to remember with their members.
            let is_crowded = (!pool.is_hashed).then(|| is(ct("mark"), self.crowded()));
            let hash = draw(Algorithm::SourceIp, sticky_client(stickiness, family), &shares);
            rules.extend(hash.map(|verdict| is_crowded.into_iter().chain([verdict]).collect()));
        }
        rules.extend(draw(pool.algorithm, family.field("saddr"), &shares).map(|verdict| vec![verdict]));
        let chain = self.chain("pool", rules);
        self.choices.insert(key, chain.clone());
        chain
    }

    /// What identifies a sticky client, and the set of those that belong to this member.
    fn clients_of(&mut self, pool: &Balancing, stickiness: Stickiness, member: SocketAddr) -> (Value, String) {
        let family = Family::of(member.ip());
        let client = sticky_client(stickiness, family);
        let name = digest_name("clients", &format!("{} {member} {client}", pool.pool));
        (client, self.set(&name, json!({ "type": family.address_type() })))
    }

    /// The set of listeners that have more sticky clients than a member's set can hold, which is 65,535.
    fn crowded(&mut self) -> String {
        self.set("crowded", json!({ "type": "mark" }))
    }

    /// Sees every packet of a listener's flows, so persistence runs from a client's last packet.
    fn passage(&mut self, port: u16, service: &Service, families: &[Family]) -> String {
        let accept = || json!({ "accept": null });
        let is_first = json!({ "match": { "op": "==", "left": { "&": [ct("status"), "confirmed"] }, "right": 0 } });
        let [flows, sent, returned] = shares::METERS.map(|meter| shares::rules(meter, families));
        let (flows, returned) = (self.chain("shares", flows), self.chain("shares", returned));
        let mut rules = vec![
            vec![is(ct("direction"), "reply"), jump(&returned)],
            vec![is(ct("direction"), "reply"), count(Meter::Out, service), accept()],
            vec![is_first.clone(), jump(&flows)],
            vec![is_first, count(Meter::Flows, service), jump(&self.lifetime(port, families))],
        ];
        rules.extend(sent);
        if let Some((pool, stickiness)) = service.pool.as_ref().and_then(|pool| Some((pool, pool.stickiness?))) {
            for family in [Family::V4, Family::V6] {
                let mut renewals = Vec::new();
                for &member in pool.weights.keys().filter(|member| Family::of(member.ip()) == family) {
                    let (client, set) = self.clients_of(pool, stickiness, member);
                    let renewal = vec![remember(&set, client, stickiness.seconds), leave()];
                    let if_full = vec![remember(&self.crowded(), ct("mark"), stickiness.seconds)];
                    let chain = self.chain("remember", vec![renewal, if_full]);
                    renewals.push(json!([{ "concat": [member.ip(), member.port()] }, jump(&chain)]));
                }
                if !renewals.is_empty() {
                    let member = json!({ "concat": [family.field("daddr"), payload("udp", "dport")] });
                    rules.push(vec![verdict_map(member, renewals)]);
                }
            }
        }
        rules.push(vec![count(Meter::In, service), accept()]);
        self.chain("passage", rules)
    }

    fn all_chains(&self) -> impl Iterator<Item = (&str, &Vec<String>)> {
        let hooks = self.hooks.iter().map(|hook| (hook.name, &hook.rules));
        self.chains.iter().map(|(name, rules)| (name.as_str(), rules)).chain(hooks)
    }

    /// Whether a table of unknown history, which has so many `rules`, is this one.
    pub fn matches(&self, present: &Inventory, rules: usize) -> bool {
        present.counters == self.counters
            && present.sets.iter().eq(self.sets.keys())
            && present.chains == self.all_chains().map(|(name, _)| name.to_owned()).collect()
            && rules == self.all_chains().map(|(_, rules)| rules.len()).sum::<usize>()
    }

    /// A script that must run before the additions, and changes no traffic.
    pub fn preparation(&self, present: &Inventory) -> Option<String> {
        let is_missing = lifetime::policies().any(|policy| !present.policies.contains(&policy));
        let is_missing = is_missing || shares::sets().any(|set| !present.sets.contains(&set));
        (is_missing && !self.counters.is_empty()).then(|| lifetime::script() + &shares::script())
    }

    /// The transaction that puts these rules in force. Counters and sticky clients are kept, and so are inner chains if
    /// nobody else has touched the table.
    pub fn additions(&self, present: &Inventory, is_intact: bool) -> Vec<String> {
        let mut commands = vec![table_command("add")];
        let counters = self.counters.difference(&present.counters);
        commands.extend(counters.map(|name| command("add", "counter", json!({ "name": name }))));
        let sets =
            self.sets.iter().filter(|(name, declaration)| !present.sets.contains(*name) && !declaration.is_null());
        commands.extend(sets.map(|(_, declaration)| command("add", "set", declaration.clone())));
        let chains = self.chains.keys().filter(|name| !present.chains.contains(*name));
        commands.extend(chains.map(|name| command("add", "chain", json!({ "name": name }))));
        let hooks = self.hooks.iter().filter(|hook| !(is_intact && present.chains.contains(hook.name)));
        commands.extend(hooks.map(|hook| command("add", "chain", hook.declaration.clone())));
        for (name, rules) in self.all_chains() {
            if present.chains.contains(name) {
                if is_intact && self.chains.contains_key(name) {
                    continue;
                }
                commands.push(command("flush", "chain", json!({ "name": name })));
            }
            commands.extend(rules.iter().map(|rule| add_rule(name, rule)));
        }
        commands
    }

    /// Deletes what the additions have left unused.
    pub fn removals(&self, present: &Inventory) -> Vec<String> {
        let wanted: BTreeSet<&str> = self.all_chains().map(|(name, _)| name).collect();
        let chains = || present.chains.iter().filter(|name| !wanted.contains(name.as_str()));
        let sets = present.sets.iter().filter(|name| !self.sets.contains_key(*name));
        let each = |verb, kind| move |name: &String| command(verb, kind, json!({ "name": name }));
        (chains().map(each("flush", "chain")))
            .chain(chains().map(each("delete", "chain")))
            .chain(sets.map(each("delete", "set")))
            .chain(present.counters.difference(&self.counters).map(each("delete", "counter")))
            .collect()
    }
}

pub fn deletion() -> String {
    table_command("delete")
}

fn sticky_client(stickiness: Stickiness, family: Family) -> Value {
    match stickiness.netmask.filter(|netmask| Family::of(*netmask) == family) {
        Some(netmask) => json!({ "&": [family.field("saddr"), netmask] }),
        None => family.field("saddr"),
    }
}

fn written(rules: Vec<Rule>) -> Vec<String> {
    rules.into_iter().map(|rule| Value::Array(rule).to_string()).collect()
}

/// The networks of one family, without those inside others, which a set cannot hold.
fn prefixes(networks: &[IpNetwork], family: Family) -> Vec<Value> {
    let mut networks: Vec<&IpNetwork> = networks.iter().filter(|each| Family::of(each.ip()) == family).collect();
    networks.sort_by_key(|network| (network.network(), network.prefix()));
    networks.dedup_by(|later, earlier| earlier.contains(later.network()));
    networks.iter().map(|network| json!({ "prefix": { "addr": network.network(), "len": network.prefix() } })).collect()
}

fn count(meter: Meter, service: &Service) -> Value {
    json!({ "counter": meter.name(&service.listener) })
}
