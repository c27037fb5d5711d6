//! What each member has carried. Packets make the keys of a few sets and are counted there, so the number of rules
//! does not grow with the pool.

use std::net::{IpAddr, SocketAddr};

use serde_json::json;

use super::json::{Family, ct, is, meta, payload, remember};
use super::{Meter, Rule};
use crate::udp::inventory::TABLE;

pub const METERS: [Meter; 3] = [Meter::Flows, Meter::In, Meter::Out];
const FAMILIES: [Family; 2] = [Family::V4, Family::V6];
/// A removed member's key must go in the end. One that has had no packet for so long starts from zero.
const SECONDS_KEPT: u32 = 7 * 86_400;

fn set_of(meter: Meter, family: Family) -> String {
    format!("members_{meter:?}_{}", family.protocol()).to_lowercase()
}

pub fn sets_of(meter: Meter) -> [String; 2] {
    FAMILIES.map(|family| set_of(meter, family))
}

pub fn sets() -> impl Iterator<Item = String> {
    METERS.into_iter().flat_map(sets_of)
}

/// Makes the sets, in a table that exists. It is in nft's own language, because nft 1.0 takes no counters in JSON.
pub fn script() -> String {
    let add = |meter, family: Family| {
        let key = format!("type mark . {} . inet_service", family.address_type());
        let rest = "flags dynamic,timeout; size 65535; gc-interval 1h; counter";
        format!("add set inet {TABLE} {} {{ {key}; {rest}; }}\n", set_of(meter, family))
    };
    METERS.into_iter().flat_map(|meter| FAMILIES.map(|family| add(meter, family))).collect()
}

/// For the hook `forward`, where a request has its member's address already, and a reply still has.
pub fn rules(meter: Meter, families: &[Family]) -> Vec<Rule> {
    let (address, port) = if matches!(meter, Meter::Out) { ("saddr", "sport") } else { ("daddr", "dport") };
    let rule = |&family: &Family| {
        let key = json!({ "concat": [ct("mark"), family.field(address), payload("udp", port)] });
        let version = if family == Family::V4 { "ipv4" } else { "ipv6" };
        vec![
            is(meta("nfproto"), version),
            is(meta("l4proto"), "udp"),
            remember(&format!("@{}", set_of(meter, family)), key, SECONDS_KEPT),
        ]
    };
    families.iter().map(rule).collect()
}

/// The listener's port and the member.
pub fn parse_key(key: &[u8]) -> Option<(u16, SocketAddr)> {
    let (mark, rest) = key.split_first_chunk()?;
    let (address, [high, low, _, _]) = rest.split_last_chunk()?;
    let address =
        <[u8; 4]>::try_from(address).map(IpAddr::from).or_else(|_| <[u8; 16]>::try_from(address).map(IpAddr::from));
    Some((
        u32::from_ne_bytes(*mark).try_into().ok()?,
        SocketAddr::new(address.ok()?, u16::from_be_bytes([*high, *low])),
    ))
}
