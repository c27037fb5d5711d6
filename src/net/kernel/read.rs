//! What the kernel has.

use std::net::IpAddr;

use anyhow::{Context, Result};
use ipnetwork::IpNetwork;
use netlink_packet_core::{DecodeError, Parseable};
use netlink_packet_route::AddressFamily;
use netlink_packet_route::address::{AddressAttribute, AddressHeaderFlags, AddressMessage};
use netlink_packet_route::link::{LinkAttribute, LinkExtentMask, LinkFlags, LinkMessage};
use netlink_packet_route::route::{RouteAddress, RouteAttribute, RouteMessage, RouteProtocol, RouteType};
use netlink_packet_route::rule::{RuleAttribute, RuleMessage};
use nix::errno::Errno;

use super::write::encode;
use super::{Kernel, RULE_PRIORITY};
use crate::model::Mac;
use crate::net::layout::{FIRST_VIP_TABLE, Layout, is_link_local};
use crate::net::netlink::{Netlink, attribute, text};
use crate::net::observed::{HeldAddress, Link, Observed};
use crate::net::routing::{MAIN_TABLE, Route, Rule, Selector, everywhere};

/// The size of `struct ifinfomsg`.
const LINK_HEADER: usize = 16;

impl Kernel {
    pub fn observe(&self, layout: &Layout) -> Result<Observed> {
        let mut observed = Observed::default();
        if let Some((namespace, netlink)) = &self.inside {
            observe_inside(netlink, &mut observed).with_context(|| format!("cannot read {}", namespace.name()))?;
        }
        for name in observed.host_names(layout) {
            let request = encode(&link_query(vec![LinkAttribute::IfName(name.clone())]));
            match self.host.get(libc::RTM_GETLINK, &request) {
                Err(error) if error.errno == Errno::ENODEV => {}
                reply => observed.outside.extend(link(&reply.with_context(|| format!("cannot look up {name}"))?)),
            }
        }
        Ok(observed)
    }
}

fn observe_inside(netlink: &Netlink, observed: &mut Observed) -> Result<()> {
    let mut links = Vec::new();
    netlink.dump(libc::RTM_GETLINK, &encode(&link_query(Vec::new())), |payload| links.extend(link(payload)))?;
    let name_of = |index| links.iter().find(|link| link.index == index).map(|link| link.name.clone());

    let addresses = dump(netlink, libc::RTM_GETADDR, &encode(&AddressMessage::default()), AddressMessage::parse)?;
    observed.addresses = addresses.iter().filter_map(|each| address(each, name_of(each.header.index)?)).collect();
    let routes = dump(netlink, libc::RTM_GETROUTE, &encode(&RouteMessage::default()), RouteMessage::parse)?;
    observed.routes = routes.iter().filter_map(|each| route(each, name_of)).collect();
    let rules = dump(netlink, libc::RTM_GETRULE, &encode(&RuleMessage::default()), RuleMessage::parse)?;
    observed.rules = rules.iter().filter_map(rule).collect();
    observed.inside = links;
    Ok(())
}

/// What cannot be parsed is nothing that we made, and is left out.
fn dump<T>(netlink: &Netlink, kind: u16, query: &[u8], parse: fn(&[u8]) -> Result<T, DecodeError>) -> Result<Vec<T>> {
    let mut all = Vec::new();
    netlink.dump(kind, query, |payload| all.extend(parse(payload).ok()))?;
    Ok(all)
}

fn link_query(attributes: Vec<LinkAttribute>) -> LinkMessage {
    let mut query = LinkMessage::default();
    query.attributes = attributes;
    query.attributes.push(LinkAttribute::ExtMask(vec![LinkExtentMask::SkipStats]));
    query
}

pub fn link_name(payload: &[u8]) -> Option<String> {
    attribute(payload.get(LINK_HEADER..)?, libc::IFLA_IFNAME).map(text)
}

/// Picks out a few attributes. Parsing all of them costs far more, and fails whenever a new kernel extends one.
fn link(payload: &[u8]) -> Option<Link> {
    let number = |bytes: &[u8]| bytes.first_chunk().map(|bytes| u32::from_ne_bytes(*bytes));
    let attributes = payload.get(LINK_HEADER..)?;
    let get = |kind| attribute(attributes, kind);
    let info = |kind| attribute(get(libc::IFLA_LINKINFO)?, kind).map(text);
    let flags = LinkFlags::from_bits_retain(number(&payload[8..])?);
    let is_on_bridge = info(libc::IFLA_INFO_SLAVE_KIND).is_some_and(|kind| kind == "bridge");
    Some(Link {
        index: number(&payload[4..])?,
        name: link_name(payload)?,
        kind: info(libc::IFLA_INFO_KIND).unwrap_or_default(),
        alias: get(libc::IFLA_IFALIAS).map(text).unwrap_or_default(),
        mac: get(libc::IFLA_ADDRESS).and_then(|octets| octets.try_into().ok()).map(Mac),
        mtu: number(get(libc::IFLA_MTU)?)?,
        is_up: flags.contains(LinkFlags::Up),
        has_carrier: flags.contains(LinkFlags::LowerUp),
        peer: get(libc::IFLA_LINK_NETNSID).and(get(libc::IFLA_LINK)).and_then(number),
        bridge: get(libc::IFLA_MASTER).and_then(number).filter(|_| is_on_bridge),
    })
}

fn address(message: &AddressMessage, device: String) -> Option<HeldAddress> {
    // IPv4 gives both, the local one last. IPv6 gives only the first.
    let ip = message.attributes.iter().rev().find_map(|attribute| match attribute {
        AddressAttribute::Address(ip) | AddressAttribute::Local(ip) => Some(*ip),
        _ => None,
    })?;
    let flags = message.header.flags;
    let is_automatic = !flags.contains(AddressHeaderFlags::Permanent)
        || (is_link_local(ip) && !flags.contains(AddressHeaderFlags::Nodad));
    let is_deprecated = flags.contains(AddressHeaderFlags::Deprecated);
    Some(HeldAddress { device, cidr: IpNetwork::new(ip, message.header.prefix_len).ok()?, is_automatic, is_deprecated })
}

fn route(message: &RouteMessage, name_of: impl Fn(u32) -> Option<String>) -> Option<Route> {
    let ip = |address: &RouteAddress| match address {
        RouteAddress::Inet(ip) => Some(IpAddr::from(*ip)),
        RouteAddress::Inet6(ip) => Some(IpAddr::from(*ip)),
        _ => None,
    };
    let header = &message.header;
    let destination = everywhere(header.address_family == AddressFamily::Inet6);
    let mut route = Route { table: header.table.into(), destination, gateway: None, device: String::new(), metric: 0 };
    for attribute in &message.attributes {
        match attribute {
            RouteAttribute::Table(table) => route.table = *table,
            RouteAttribute::Destination(address) => {
                route.destination = IpNetwork::new(ip(address)?, header.destination_prefix_length).ok()?;
            }
            RouteAttribute::Gateway(address) => route.gateway = ip(address),
            RouteAttribute::Oif(index) => route.device = name_of(*index)?,
            RouteAttribute::Priority(metric) => route.metric = *metric,
            _ => {}
        }
    }
    // A router's advertisement, which the Python agent's ports accept, would only bring its route back.
    let is_ours_to_judge = header.kind == RouteType::Unicast && header.protocol != RouteProtocol::Ra;
    (is_ours_to_judge && (route.table == MAIN_TABLE || route.table >= FIRST_VIP_TABLE)).then_some(route)
}

fn rule(message: &RuleMessage) -> Option<Rule> {
    let is_ipv6 = message.header.family == AddressFamily::Inet6;
    let (mut selector, mut table) = (None, None);
    for attribute in &message.attributes {
        match attribute {
            RuleAttribute::Source(address) => selector = Some(Selector::From(*address)),
            RuleAttribute::FwMark(mark) => selector = Some(Selector::Mark { mark: *mark, is_ipv6 }),
            RuleAttribute::Table(number) => table = Some(*number).filter(|number| *number >= FIRST_VIP_TABLE),
            _ => {}
        }
    }
    let rule = Rule { selector: selector?, table: table? };
    message.attributes.contains(&RuleAttribute::Priority(RULE_PRIORITY)).then_some(rule)
}
