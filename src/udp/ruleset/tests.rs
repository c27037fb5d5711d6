use super::*;
use crate::model::LoadBalancer;
use crate::model::example::{self, id};
use crate::udp::service::tests::udp_example;

fn ruleset(lb: &LoadBalancer) -> Ruleset {
    Ruleset::of(&Services::of(lb, &BTreeSet::new()))
}

fn installed(ruleset: &Ruleset) -> Inventory {
    Inventory {
        chains: ruleset.all_chains().map(|(name, _)| name.to_owned()).collect(),
        sets: ruleset.sets.keys().cloned().collect(),
        counters: ruleset.counters.clone(),
        policies: lifetime::policies().collect(),
    }
}

#[test]
fn the_order_of_members_changes_nothing() {
    let mut lb = udp_example();
    let (present, rules) = (installed(&ruleset(&lb)), ruleset(&lb).all_chains().map(|(_, rules)| rules.len()).sum());
    lb.pools[0].members.reverse();
    assert!(ruleset(&lb).matches(&present, rules));
    lb.pools[0].members[0].weight = 2;
    assert!(!ruleset(&lb).matches(&present, rules));
}

#[test]
fn one_more_member_in_a_large_pool_takes_few_commands() {
    let mut lb = udp_example();
    lb.pools[0].members = (1..200).map(example::member).collect();
    let present = installed(&ruleset(&lb));
    lb.pools[0].members.push(example::member(200));
    let commands = ruleset(&lb).additions(&present, true).len();
    assert!(commands < 40, "{commands}");
}

#[test]
fn no_id_reaches_nftables() {
    let mut lb = udp_example();
    lb.listeners[0].id = id("tenant:text");
    assert!(!ruleset(&lb).additions(&Inventory::default(), false).concat().contains("tenant"));
}

#[test]
fn networks_inside_others_and_of_another_family_are_left_out() {
    let networks =
        ["10.1.0.0/16", "::/0", "10.9.9.9/8", "192.0.2.1/32", "10.0.0.0/24"].map(|text| text.parse().unwrap());
    let prefix = |addr, len| json!({ "prefix": { "addr": addr, "len": len } });
    assert_eq!(prefixes(&networks, Family::V4), [prefix("10.0.0.0", 8), prefix("192.0.2.1", 32)]);
}
