//! Chooses a member for a new flow.

use std::net::SocketAddr;

use serde_json::{Value, json};

use super::json::{digest, goto, hash, payload, verdict_map};
use crate::model::Algorithm;

/// The longest round that is written out turn by turn. Beyond it, members are drawn at random by weight.
const LONGEST_ROUND: u32 = 4096;
const BUCKETS: u32 = 1024;
/// More members than this would get too few buckets each to be served evenly.
const MOST_FOR_BUCKETS: usize = 64;

pub struct Share {
    pub member: SocketAddr,
    /// At least 1.
    pub weight: u32,
    /// The chain that sends a flow to this member.
    pub chain: String,
}

/// The statement that chooses among the members, if there are any. `client` is the source address, or its network.
pub fn draw(algorithm: Algorithm, client: Value, shares: &[Share]) -> Option<Value> {
    if shares.len() < 2 {
        return shares.first().map(|share| goto(&share.chain));
    }
    let total: u32 = shares.iter().map(|share| share.weight).sum();
    let hashed = match algorithm {
        Algorithm::SourceIp => Some(client),
        Algorithm::SourceIpPort => Some(json!({ "concat": [client, payload("udp", "sport")] })),
        Algorithm::RoundRobin | Algorithm::LeastConnections => None,
    };
    let number = |mode: &str| json!({ "numgen": { "mode": mode, "mod": total } });
    let listed = |members: Vec<usize>| {
        members.into_iter().enumerate().map(|(key, member)| entry(key.into(), &shares[member])).collect()
    };
    Some(match hashed {
        Some(of) if shares.len() <= MOST_FOR_BUCKETS => verdict_map(hash(of, BUCKETS), listed(buckets(shares))),
        Some(of) => verdict_map(hash(of, total), ranges(shares)),
        None if total <= LONGEST_ROUND => verdict_map(number("inc"), listed(round(shares))),
        None => verdict_map(number("random"), ranges(shares)),
    })
}

fn entry(key: Value, share: &Share) -> Value {
    Value::Array(vec![key, goto(&share.chain)])
}

/// Gives each member as many numbers as its weight.
fn ranges(shares: &[Share]) -> Vec<Value> {
    let range = |end: &mut u32, share: &Share| {
        let first = *end;
        *end += share.weight;
        let numbers = if share.weight == 1 { json!(first) } else { json!({ "range": [first, *end - 1] }) };
        Some(entry(numbers, share))
    };
    shares.iter().scan(0, range).collect()
}

/// Whose turn it is, through one round in which each member's turns are spread evenly.
fn round(shares: &[Share]) -> Vec<usize> {
    let turns_of = |(member, &Share { weight, .. }): (usize, &Share)| {
        (0..weight).map(move |turn| ((f64::from(turn) + 0.5) / f64::from(weight), member))
    };
    let mut turns: Vec<(f64, usize)> = shares.iter().enumerate().flat_map(turns_of).collect();
    turns.sort_by(|one, other| one.0.total_cmp(&other.0));
    turns.into_iter().map(|(_, member)| member).collect()
}

/// Who holds each bucket, by weighted rendezvous hashing: when a member comes or goes, no bucket moves between others.
fn buckets(shares: &[Share]) -> Vec<usize> {
    let holder = |bucket| {
        let bid = |share: &Share| {
            let chance = digest(&format!("{} {bucket}", share.member)) as f64 / u64::MAX as f64;
            chance.ln() / f64::from(share.weight)
        };
        let bids = shares.iter().map(bid).enumerate();
        bids.max_by(|one, other| one.1.total_cmp(&other.1)).map_or(0, |(member, _)| member)
    };
    (0..BUCKETS).map(holder).collect()
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn shares(weights: &[u32]) -> Vec<Share> {
        let share = |(&weight, port)| Share { member: ([192, 0, 2, 1], port).into(), weight, chain: String::new() };
        weights.iter().zip(1..).map(share).collect()
    }

    #[test]
    fn buckets_follow_weights_and_move_only_from_a_member_that_goes() {
        let all = shares(&[1, 3, 4]);
        let before = buckets(&all);
        for (member, share) in all.iter().enumerate() {
            let held = before.iter().filter(|holder| **holder == member).count() as u32;
            assert!(held.abs_diff(BUCKETS * share.weight / 8) < BUCKETS / 20, "{held} for {}", share.weight);
        }
        assert!(before.iter().zip(buckets(&all[..2])).all(|(before, after)| *before == after || *before == 2));
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: prop::test_runner::RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn a_round_gives_each_member_its_weight_without_bursts(weights in prop::collection::vec(1..=256u32, 2..5)) {
            let turns = round(&shares(&weights));
            let mut taken = vec![0; weights.len()];
            for (done, &member) in turns.iter().enumerate() {
                taken[member] += 1;
                let due = f64::from(weights[member]) * (done + 1) as f64 / turns.len() as f64;
                prop_assert!((f64::from(taken[member]) - due).abs() <= weights.len() as f64);
            }
            prop_assert_eq!(taken, weights);
        }
    }
}
