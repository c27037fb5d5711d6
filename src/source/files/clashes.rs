//! What the networks of one file cannot share. Pure.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use ipnetwork::IpNetwork;

use crate::model::Port;

/// The place of a port that clashes with another or with itself, the cause and the remedy.
pub fn first_clash(ports: &[&Port]) -> Option<(usize, String, &'static str)> {
    shared_mac(ports).or_else(|| overlap(ports)).or_else(|| own_router(ports))
}

fn shared_mac(ports: &[&Port]) -> Option<(usize, String, &'static str)> {
    let mut seen = BTreeMap::new();
    ports.iter().enumerate().find_map(|(place, port)| {
        let (segment, ip) = (port.plug.segment()?, port.addresses.first()?.cidr.ip());
        // An address that is given twice is reported as that.
        seen.insert((segment, port.mac), ip).filter(|other| *other != ip)?;
        let cause = format!("another network on {} has the MAC {}", segment.0, port.mac);
        Some((place, cause, "give each its own mac_address, or leave it out"))
    })
}

/// One routing table serves all ports, so the hosts of one of the two networks would be out of reach.
fn overlap(ports: &[&Port]) -> Option<(usize, String, &'static str)> {
    let subnets = ports.iter().enumerate().flat_map(|(place, port)| {
        port.addresses
            .iter()
            .filter_map(move |own| Some((IpNetwork::new(own.cidr.network(), own.cidr.prefix()).ok()?, place)))
    });
    // In this order a subnet is followed by those that lie within it.
    let mut subnets: Vec<_> = subnets.collect();
    subnets.sort_by_key(|(subnet, place)| (subnet.network(), subnet.prefix(), *place));
    let mut widest = *subnets.first()?;
    for (subnet, place) in subnets {
        if !widest.0.contains(subnet.network()) {
            widest = (subnet, place);
        } else if ports[place].plug.segment() != ports[widest.1].plug.segment() {
            let cause = format!("{subnet} overlaps {}, which is on another bridge or VLAN", widest.0);
            return Some((place.max(widest.1), cause, "give each network a subnet of its own"));
        }
    }
    None
}

fn own_router(ports: &[&Port]) -> Option<(usize, String, &'static str)> {
    let own: BTreeSet<IpAddr> = ports.iter().flat_map(|port| &port.addresses).map(|own| own.cidr.ip()).collect();
    ports.iter().enumerate().find_map(|(place, port)| {
        // The model itself refuses an address that is its own gateway.
        let mut routers = port.addresses.iter().flat_map(|it| it.routers().filter(|router| *router != it.cidr.ip()));
        let router = routers.find(|router| own.contains(router))?;
        Some((place, format!("the gateway {router} is this load balancer's own address"), "name a router"))
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::{Mac, Plug, example};

    fn port(bridge: &str, mac: u8, cidr: &str, gateway: &str) -> Port {
        let mut port = example::model(example::web()).instance.vip_port;
        (port.plug, port.mac) = (Plug::LinuxBridge { bridge: bridge.parse().ok() }, Mac([2, 0, 0, 0, 0, mac]));
        port.addresses = vec![example::address(cidr)];
        port.addresses[0].gateway = gateway.parse().ok();
        port
    }

    #[test]
    fn networks_share_only_what_can_be_shared() {
        let first = port("a", 1, "10.0.1.10/24", "10.0.1.1");
        for (second, expected) in [
            (port("b", 1, "10.0.2.10/24", ""), None),
            (port("a", 2, "10.0.1.11/24", "10.0.1.1"), None),
            (port("b", 2, "fd00::10/8", ""), None),
            (port("a", 1, "10.0.2.10/24", ""), Some((1, "another network on a has the MAC 02:00:00:00:00:01"))),
            (port("b", 2, "10.0.1.11/24", ""), Some((1, "10.0.1.0/24 overlaps 10.0.1.0/24"))),
            (port("b", 2, "10.0.9.9/16", ""), Some((1, "10.0.1.0/24 overlaps 10.0.0.0/16"))),
            (port("a", 2, "10.0.1.1/24", ""), Some((0, "the gateway 10.0.1.1 is this load balancer's own address"))),
        ] {
            let found = first_clash(&[&first, &second]);
            assert_eq!(found.as_ref().map(|(place, cause, _)| (*place, cause.split(',').next().unwrap())), expected);
        }
    }
}
