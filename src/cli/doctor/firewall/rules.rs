//! What a firewall's table does to the first packet of a connection that crosses a bridge. Pure.

use std::collections::BTreeMap;

use serde_json::Value;

/// Far more than a real table takes. It ends a walk through one that loops.
const MOST_STEPS: usize = 100_000;

/// In this order, the least of several conditions is whether all hold.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Holds {
    No,
    /// It depends on an address, a port or something else that is not known here.
    Maybe,
    Yes,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Fate {
    Passes,
    /// Dropped, unless one of the rules that accept some traffic applies.
    Doubtful,
    Dropped,
}

/// The devices that the packet comes by and leaves by, where they are known, and its family.
#[derive(Clone, Copy)]
pub struct Packet<'a> {
    pub from: Option<&'a str>,
    pub to: Option<&'a str>,
    pub is_ipv6: bool,
}

enum Action {
    Accept,
    Drop,
    Return,
    Jump(String),
    Goto(String),
}

/// Each chain's rules that may apply to one packet.
#[derive(Default)]
pub struct Table(BTreeMap<String, Vec<(Holds, Action)>>);

impl Table {
    /// From the output of `iptables-save`.
    pub fn of_iptables(saved: &str, packet: Packet) -> Self {
        let mut table = Self::default();
        for line in saved.lines().filter_map(|line| line.strip_prefix("-A ")) {
            let mut words = words(line).into_iter();
            let (chain, mut holds, mut is_negated) = (words.next().unwrap_or_default(), Holds::Yes, false);
            while let Some(word) = words.next() {
                let mut value = || words.next().unwrap_or_default();
                let condition = match word {
                    "!" => {
                        is_negated = true;
                        continue;
                    }
                    "-j" | "-g" => {
                        let action = match value() {
                            "ACCEPT" => Action::Accept,
                            "DROP" | "REJECT" => Action::Drop,
                            "RETURN" => Action::Return,
                            other if word == "-g" => Action::Goto(other.to_owned()),
                            other => Action::Jump(other.to_owned()),
                        };
                        table.add(chain, holds, action);
                        break;
                    }
                    "-i" => is_named(packet.from, value(), '+'),
                    "-o" => is_named(packet.to, value(), '+'),
                    "--ctstate" | "--state" => value().split(',').any(|state| state == "NEW").into(),
                    "--physdev-is-bridged" => Holds::Yes,
                    "--comment" => {
                        value();
                        continue;
                    }
                    "-m" if ["comment", "conntrack", "state", "physdev"].contains(&value()) => Holds::Yes,
                    _ => Holds::Maybe,
                };
                holds = holds.min(condition.negated_if(std::mem::take(&mut is_negated)));
            }
        }
        table
    }

    /// From the rules of one table, as `nft --json` lists them.
    pub fn of_nft<'a>(rules: impl Iterator<Item = &'a Value>, packet: Packet) -> Self {
        let mut table = Self::default();
        for rule in rules {
            let mut holds = Holds::Yes;
            for (kind, detail) in rule["expr"].as_array().into_iter().flatten().filter_map(Value::as_object).flatten() {
                let target = || detail["target"].as_str().unwrap_or_default().to_owned();
                let action = match kind.as_str() {
                    "accept" => Action::Accept,
                    "drop" | "reject" => Action::Drop,
                    "return" => Action::Return,
                    "jump" => Action::Jump(target()),
                    "goto" => Action::Goto(target()),
                    // A verdict map may accept anything.
                    "vmap" if detail["key"]["ct"].is_null() => {
                        holds = holds.min(Holds::Maybe);
                        Action::Accept
                    }
                    "counter" | "log" => continue,
                    _ => {
                        holds = holds.min(if kind == "match" { nft_match(detail, packet) } else { Holds::Maybe });
                        continue;
                    }
                };
                table.add(rule["chain"].as_str().unwrap_or_default(), holds, action);
            }
        }
        table
    }

    fn add(&mut self, chain: &str, holds: Holds, action: Action) {
        if holds != Holds::No {
            self.0.entry(chain.to_owned()).or_default().push((holds, action));
        }
    }

    pub fn fate(&self, chain: &str, policy_drops: bool) -> Fate {
        let rules = |chain: &str| self.0.get(chain).map_or(&[][..], Vec::as_slice).iter();
        // Each chain that the packet is in, and whether it surely gets there.
        let (mut stack, mut if_dropped) = (vec![(rules(chain), Holds::Yes)], Fate::Dropped);
        for _ in 0..MOST_STEPS {
            let Some((rest, is_here)) = stack.last_mut() else { break };
            let Some((holds, action)) = rest.next() else {
                stack.pop();
                continue;
            };
            match (action, *holds.min(is_here)) {
                (Action::Accept, Holds::Yes) => return Fate::Passes,
                (Action::Drop, Holds::Yes) => return if_dropped,
                (Action::Accept, _) => if_dropped = Fate::Doubtful,
                (Action::Return, _) if *holds == Holds::Yes => drop(stack.pop()),
                (Action::Return, _) => if_dropped = Fate::Doubtful,
                (Action::Goto(target), Holds::Yes) => *rest = rules(target),
                (Action::Jump(target) | Action::Goto(target), holds) => stack.push((rules(target), holds)),
                (Action::Drop, _) => {}
            }
        }
        if policy_drops { if_dropped } else { Fate::Passes }
    }
}

impl Holds {
    fn negated_if(self, is_negated: bool) -> Self {
        if self == Self::Maybe { self } else { ((self == Self::Yes) != is_negated).into() }
    }
}

impl From<bool> for Holds {
    fn from(holds: bool) -> Self {
        if holds { Self::Yes } else { Self::No }
    }
}

fn nft_match(condition: &Value, packet: Packet) -> Holds {
    let (left, right) = (&condition["left"], &condition["right"]);
    let choices = right.get("set").unwrap_or(right);
    let choices = choices.as_array().map_or(std::slice::from_ref(choices), Vec::as_slice);
    let holds_for = |choice: &Value| match (left["meta"]["key"].as_str(), choice.as_str()) {
        (_, Some(named_set)) if named_set.starts_with('@') => Holds::Maybe,
        (Some("iifname" | "iif"), Some(name)) => is_named(packet.from, name, '*'),
        (Some("oifname" | "oif"), Some(name)) => is_named(packet.to, name, '*'),
        (Some("nfproto"), Some(family)) => ((family == "ipv6") == packet.is_ipv6).into(),
        (_, Some(state)) if left["ct"]["key"] == "state" => (state == "new").into(),
        (_, Some("dnat")) if left["ct"]["key"] == "status" => Holds::No,
        _ => Holds::Maybe,
    };
    choices.iter().map(holds_for).max().unwrap_or(Holds::No).negated_if(condition["op"] == "!=")
}

fn is_named(device: Option<&str>, pattern: &str, wildcard: char) -> Holds {
    let matches = |name: &str| pattern.strip_suffix(wildcard).map_or(name == pattern, |start| name.starts_with(start));
    device.map_or(Holds::Maybe, |name| matches(name).into())
}

/// What stands in quotes is one word.
fn words(line: &str) -> Vec<&str> {
    let parts = line.split('"').enumerate();
    parts
        .flat_map(|(place, part)| if place % 2 == 1 { vec![part] } else { part.split_whitespace().collect() })
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_packet_is_followed_through_chains() {
        let packet = Packet { from: Some("br-lb"), to: Some("br-lb"), is_ipv6: false };
        for (rules, policy_drops, expected) in [
            ("-A FORWARD -i docker0 ! -o docker0 -j ACCEPT", true, Fate::Dropped),
            ("-A FORWARD -m conntrack --ctstate RELATED,ESTABLISHED -j ACCEPT", true, Fate::Dropped),
            ("-A FORWARD -j USER\n-A USER -i br-+ -m comment --comment \"-j DROP\" -j ACCEPT", true, Fate::Passes),
            ("-A FORWARD -j USER\n-A USER -j RETURN\n-A USER -j ACCEPT", true, Fate::Dropped),
            ("-A FORWARD -g USER\n-A FORWARD -j ACCEPT", true, Fate::Dropped),
            ("-A FORWARD -m physdev --physdev-is-bridged -j ACCEPT", true, Fate::Passes),
            ("-A FORWARD -m physdev ! --physdev-is-bridged -j DROP", false, Fate::Passes),
            ("-A FORWARD -d 192.0.2.10/32 -j USER\n-A USER -j ACCEPT", true, Fate::Doubtful),
            ("-A FORWARD -s 203.0.113.0/24 -j DROP", false, Fate::Passes),
            ("-A FORWARD -j LOG\n-A FORWARD -j REJECT --reject-with icmp-host-prohibited", false, Fate::Dropped),
            ("-A FORWARD -j FORWARD", true, Fate::Dropped),
        ] {
            assert_eq!(Table::of_iptables(rules, packet).fate("FORWARD", policy_drops), expected, "{rules}");
        }
    }
}
