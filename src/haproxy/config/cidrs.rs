//! `allowed_cidrs` as the patterns of an ACL.
//!
//! haproxy looks a client up under both families: `::/0` would admit all of IPv4, and an IPv4 network its 6to4
//! addresses. So every pattern is written as IPv6, and only those for IPv4 lie in `::ffff:0:0/96`.

use std::collections::BTreeSet;
use std::net::{Ipv4Addr, Ipv6Addr};

use ipnetwork::IpNetwork;

use super::attachments::Attachments;
use super::names::{EVERY_ADDRESS, List, ListKind, OPEN_CIDR_LISTS};
use crate::model::Listener;

const MAPPED: Ipv6Addr = Ipv4Addr::UNSPECIFIED.to_ipv6_mapped();
const MAPPED_PREFIX: u8 = 96;

/// One for each line of the ACL. An open listener has a list too, so that it can be restricted while haproxy runs.
/// Without `files` the networks are spelt out, and a change to them takes a reload.
pub fn patterns(listener: &Listener, files: Option<&mut Attachments>) -> Vec<String> {
    let port = listener.port.get();
    let networks: BTreeSet<_> = listener.allowed_cidrs.iter().flat_map(as_ipv6).collect();
    let texts = networks.iter().map(|(network, prefix)| format!("{network}/{prefix}"));
    if networks.is_empty() {
        vec![format!("-u {} {}", OPEN_CIDR_LISTS + u32::from(port), EVERY_ADDRESS.join(" "))]
    } else if let Some(files) = files {
        let list = List { port, kind: ListKind::Cidrs };
        vec![format!("-f {}", files.add_list(list, texts.map(|text| text + "\n").collect()))]
    } else {
        texts.collect()
    }
}

fn as_ipv6(network: &IpNetwork) -> Vec<(Ipv6Addr, u8)> {
    match network {
        IpNetwork::V4(network) => vec![(network.network().to_ipv6_mapped(), MAPPED_PREFIX + network.prefix())],
        IpNetwork::V6(network) if network.prefix() < MAPPED_PREFIX && network.contains(MAPPED) => {
            // At each further bit, the half that does not have IPv4 in it.
            let other_half = |prefix: u8| ((MAPPED.to_bits() >> (128 - prefix)) ^ 1) << (128 - prefix);
            (network.prefix() + 1..=MAPPED_PREFIX).map(|prefix| (other_half(prefix).into(), prefix)).collect()
        }
        IpNetwork::V6(network) => vec![(network.network(), network.prefix())],
    }
}
