//! What the kernel has.

use std::collections::BTreeSet;
use std::net::IpAddr;

use anyhow::{Context, Result};
use ipnetwork::IpNetwork;
use netlink_packet_core::{DecodeError, Parseable};
use netlink_packet_route::AddressFamily;
use netlink_packet_route::address::{AddressAttribute, AddressFlags, AddressHeaderFlags, AddressMessage};
use netlink_packet_route::link::{LinkAttribute, LinkExtentMask, LinkFlags, LinkMessage};
use netlink_packet_route::route::{RouteAddress, RouteAttribute, RouteHeader, RouteMessage, RouteProtocol, RouteType};
use netlink_packet_route::rule::{RuleAttribute, RuleMessage};
use nix::errno::Errno;

use super::write::encode;
use super::{BRIDGE_MTU, Kernel, RULE_PRIORITY};
use crate::model::Mac;
use crate::net::layout::{FIRST_VIP_TABLE, Layout, is_link_local, is_named_as_ours};
use crate::net::netlink::{Netlink, attribute, push_attribute, text};
use crate::net::observed::{Bridge, HeldAddress, Link, Observed, PortState};
use crate::net::routing::{MAIN_TABLE, Route, Rule, Selector, everywhere};

/// The size of `struct ifinfomsg`.
const LINK_HEADER: usize = 16;
const NET_ADDR_SET: &str = "3";
const NDA_MASTER: u16 = 9;
const IFLA_BRPORT_STATE: u16 = 1;
/// By the kernel's number. Listening is the second.
const PORT_STATES: [PortState; 5] =
    [PortState::Disabled, PortState::Learning, PortState::Learning, PortState::Forwarding, PortState::Blocking];

impl Kernel {
    pub fn observe_namespace(&self) -> Result<Observed> {
        let mut observed = Observed::default();
        if let Some((namespace, netlink)) = &self.inside {
            observe_inside(netlink, &mut observed).with_context(|| format!("cannot read {}", namespace.name()))?;
        }
        Ok(observed)
    }

    pub fn observe(&self, layout: &Layout) -> Result<Observed> {
        let mut observed = self.observe_namespace()?;
        for name in observed.host_names(layout) {
            observed.outside.extend(self.host_link(&name)?);
        }
        for index in observed.outside.iter().filter_map(|link| link.bridge).collect::<BTreeSet<_>>() {
            if observed.outside.iter().all(|link| link.index != index) {
                observed.outside.extend(self.host_link_at(index)?);
            }
        }
        for bridge in observed.outside.iter_mut().filter(|link| link.kind == "bridge") {
            // Netlink does not tell.
            let origin = std::fs::read_to_string(format!("/sys/class/net/{}/addr_assign_type", bridge.name));
            bridge.has_own_mac = origin.is_ok_and(|origin| origin.trim() == NET_ADDR_SET);
        }
        Ok(observed)
    }

    /// A Linux bridge knows its ports. Those of Open vSwitch must be named.
    pub fn bridge(&self, name: &str, switch_ports: &[String]) -> Result<Option<Bridge>> {
        let _steady = BRIDGE_MTU.lock();
        let Some(bridge) = self.host_link(name)? else { return Ok(None) };
        let mut ports = Vec::new();
        if bridge.kind == "bridge" {
            let query = encode(&link_query(vec![LinkAttribute::Controller(bridge.index)]));
            self.host.dump(libc::RTM_GETLINK, &query, |payload| ports.extend(link(payload)))?;
        }
        for name in switch_ports.iter().filter(|name| !is_named_as_ours(name)) {
            ports.extend(self.host_link(name)?);
        }
        let others = || ports.iter().filter(|port| !is_named_as_ours(&port.name));
        Ok(Some(Bridge {
            mtu: bridge.mtu,
            is_empty: ports.is_empty(),
            least_mtu_of_others: others().map(|port| port.mtu).min(),
            others_are_learning: others().any(|port| port.port_state == Some(PortState::Learning)),
        }))
    }

    /// The first of these addresses that the host itself has, and its device.
    pub fn held_by_host(&self, wanted: &[IpAddr]) -> Result<Option<(IpAddr, Link)>> {
        for message in dump(&self.host, libc::RTM_GETADDR, &encode(&AddressMessage::default()), AddressMessage::parse)?
        {
            if let Some(ip) =
                address(&message, String::new()).map(|held| held.cidr.ip()).filter(|ip| wanted.contains(ip))
            {
                return Ok(self.host_link_at(message.header.index)?.map(|link| (ip, link)));
            }
        }
        Ok(None)
    }

    /// The port of a Linux bridge behind which it has this MAC.
    pub fn port_with(&self, bridge: &Link, Mac(mac): Mac) -> Result<Option<Link>> {
        // A `struct ndmsg`.
        let mut query = [&[libc::AF_BRIDGE as u8][..], &[0; 11]].concat();
        push_attribute(&mut query, NDA_MASTER, &bridge.index.to_ne_bytes());
        push_attribute(&mut query, libc::NDA_LLADDR, &mac);
        let entry = match self.host.get(libc::RTM_GETNEIGH, &query) {
            Err(error) if error.errno == Errno::ENOENT => return Ok(None),
            reply => reply.with_context(|| format!("cannot read the MACs of {}", bridge.name))?,
        };
        let index = entry.get(4..).and_then(<[u8]>::first_chunk);
        index.map_or(Ok(None), |index| self.host_link_at(u32::from_ne_bytes(*index)))
    }

    pub fn host_link(&self, name: &str) -> Result<Option<Link>> {
        let query = link_query(vec![LinkAttribute::IfName(name.to_owned())]);
        self.look_up(&query).with_context(|| format!("cannot look up {name}"))
    }

    fn host_link_at(&self, index: u32) -> Result<Option<Link>> {
        let mut query = link_query(Vec::new());
        query.header.index = index;
        self.look_up(&query).with_context(|| format!("cannot look up device {index}"))
    }

    fn look_up(&self, query: &LinkMessage) -> Result<Option<Link>> {
        match self.host.get(libc::RTM_GETLINK, &encode(query)) {
            Err(error) if error.errno == Errno::ENODEV => Ok(None),
            reply => Ok(link(&reply?)),
        }
    }
}

fn observe_inside(netlink: &Netlink, observed: &mut Observed) -> Result<()> {
    let mut links = Vec::new();
    netlink.dump(libc::RTM_GETLINK, &encode(&link_query(Vec::new())), |payload| links.extend(link(payload)))?;
    let name_of = |index| links.iter().find(|link| link.index == index).map(|link| link.name.clone());

    let addresses = dump(netlink, libc::RTM_GETADDR, &encode(&AddressMessage::default()), AddressMessage::parse)?;
    observed.addresses = addresses.iter().filter_map(|each| address(each, name_of(each.header.index)?)).collect();
    let routes = dump(netlink, libc::RTM_GETROUTE, &encode(&RouteMessage::default()), RouteMessage::parse)?;
    let those = |are: fn(&RouteHeader) -> bool| {
        routes.iter().filter(move |each| are(&each.header)).filter_map(|each| route(each, name_of))
    };
    // A router's advertisement, which the Python agent's ports accept, would only bring its route back.
    let unicast = those(|it| it.kind == RouteType::Unicast && it.protocol != RouteProtocol::Ra);
    observed.routes = unicast.filter(|route| route.table == MAIN_TABLE || route.table >= FIRST_VIP_TABLE).collect();
    let local = those(|it| it.kind == RouteType::Local && it.protocol == RouteProtocol::Static);
    observed.accepted = local.map(|route| route.destination.ip()).collect();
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

/// All that a device's part in a bridge depends on. A bridge sends news of itself for every port, with none of it changed.
#[derive(PartialEq, Eq)]
pub struct Standing([Option<Vec<u8>>; 5]);

/// Its key is the message's family and the device's index, since a bridge reports on its ports in a family of its own.
pub fn standing(payload: &[u8]) -> Option<([u8; 8], Standing)> {
    let get = |kind| attribute(payload.get(LINK_HEADER..)?, kind);
    let port_state = get(libc::IFLA_PROTINFO).and_then(|port| attribute(port, IFLA_BRPORT_STATE));
    let facts = [payload.get(8..12), get(libc::IFLA_IFNAME), get(libc::IFLA_MTU), get(libc::IFLA_MASTER), port_state];
    Some((*payload.first_chunk()?, Standing(facts.map(|fact| fact.map(<[u8]>::to_vec)))))
}

/// Picks out a few attributes. Parsing all of them costs far more, and fails whenever a new kernel extends one.
fn link(payload: &[u8]) -> Option<Link> {
    let number = |bytes: &[u8]| bytes.first_chunk().map(|bytes| u32::from_ne_bytes(*bytes));
    let attributes = payload.get(LINK_HEADER..)?;
    let get = |kind| attribute(attributes, kind);
    let info = |kind| attribute(get(libc::IFLA_LINKINFO)?, kind).map(text);
    let flags = LinkFlags::from_bits_retain(number(&payload[8..])?);
    let is_on_bridge = info(libc::IFLA_INFO_SLAVE_KIND).is_some_and(|kind| kind == "bridge");
    let port_state =
        || attribute(attribute(get(libc::IFLA_LINKINFO)?, libc::IFLA_INFO_SLAVE_DATA)?, IFLA_BRPORT_STATE)?.first();
    Some(Link {
        index: number(&payload[4..])?,
        name: link_name(payload)?,
        kind: info(libc::IFLA_INFO_KIND).unwrap_or_default(),
        alias: get(libc::IFLA_IFALIAS).map(text).unwrap_or_default(),
        mac: get(libc::IFLA_ADDRESS).and_then(|octets| octets.try_into().ok()).map(Mac),
        mtu: number(get(libc::IFLA_MTU)?)?,
        is_up: flags.contains(LinkFlags::Up),
        has_carrier: flags.contains(LinkFlags::LowerUp),
        is_running: flags.contains(LinkFlags::Running),
        has_own_mac: false,
        port_state: port_state().filter(|_| is_on_bridge).and_then(|it| PORT_STATES.get(usize::from(*it))).copied(),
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
    let has_no_route = |it: &_| matches!(it, AddressAttribute::Flags(all) if all.contains(AddressFlags::Noprefixroute));
    let (cidr, is_floating) =
        (IpNetwork::new(ip, message.header.prefix_len).ok()?, message.attributes.iter().any(has_no_route));
    Some(HeldAddress { device, cidr, is_automatic, is_deprecated, is_floating })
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
    Some(route)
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
