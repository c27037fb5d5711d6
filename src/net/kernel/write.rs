//! Carries out the steps that change the kernel.

use std::net::IpAddr;
use std::os::fd::{AsFd, AsRawFd};

use anyhow::{Context, Result};
use ipnetwork::IpNetwork;
use netlink_packet_core::{Emitable, NLM_F_CREATE, NLM_F_EXCL, NLM_F_REPLACE};
use netlink_packet_route::AddressFamily;
use netlink_packet_route::address::{AddressAttribute, AddressHeaderFlags, AddressMessage, CacheInfo};
use netlink_packet_route::link::{InfoData, InfoKind, InfoVeth, LinkAttribute, LinkFlags, LinkInfo, LinkMessage};
use netlink_packet_route::route::{RouteAttribute, RouteFlags, RouteMessage, RouteProtocol, RouteScope, RouteType};
use netlink_packet_route::rule::{RuleAction, RuleAttribute, RuleMessage};
use nix::errno::Errno;

use super::{BRIDGE_MTU, Kernel, RULE_PRIORITY};
use crate::net::netlink::{self, Netlink, tolerate};
use crate::net::observed::ON_SWITCH_ALIAS;
use crate::net::routing::{Route, Rule, Selector, broadcast};
use crate::net::step::KernelStep;
use crate::net::sysctl;

const NEW: u16 = NLM_F_CREATE | NLM_F_EXCL;

impl Kernel {
    pub fn apply(&self, step: &KernelStep) -> Result<()> {
        use LinkAttribute::{Address, Controller, Mtu, NetNsFd};
        let inside = || self.inside().map(|(_, netlink)| netlink);
        let destination = || self.inside().map(|(namespace, _)| NetNsFd(namespace.as_fd().as_raw_fd()));
        let index = |name: &str| anyhow::Ok(rustix::net::netdevice::name_to_index(inside()?, name)?);
        match step {
            KernelStep::RaiseLoopback => raise(inside()?, link("lo", []))?,
            KernelStep::CreateVeth { inner, outer, mac, mark, mtu } => {
                let peer = link(inner, [Address(mac.0.into()), Mtu(*mtu), destination()?]);
                let info = vec![LinkInfo::Kind(InfoKind::Veth), LinkInfo::Data(InfoData::Veth(InfoVeth::Peer(peer)))];
                let pair = link(outer, [Address(mark.0.into()), Mtu(*mtu), LinkAttribute::LinkInfo(info)]);
                self.host.change(libc::RTM_NEWLINK, NEW, &encode(&pair))?;
            }
            KernelStep::MoveInside { name } => {
                self.host.change(libc::RTM_SETLINK, 0, &encode(&link(name, [destination()?])))?;
            }
            KernelStep::ConfigureInner { name, mac, mtu } => {
                raise(inside()?, link(name, [Address(mac.0.into()), Mtu(*mtu)]))?;
            }
            KernelStep::ConfigureOuter { name, mtu, bridge } => {
                // The host must neither speak on a tenant's network nor take routes from it.
                sysctl::set(&format!("ipv6/conf/{name}"), &[("disable_ipv6", "1")])?;
                let mut outer = link(name, [Mtu(*mtu)]);
                outer.attributes.extend(bridge.iter().map(|(_, index)| Controller(*index)));
                match raise(&self.host, outer) {
                    Err(error) if error.errno == Errno::EXFULL => {
                        anyhow::bail!("a Linux bridge holds at most 1,023 ports; use a second bridge");
                    }
                    raised => raised?,
                }
            }
            KernelStep::KeepBridgeMac { name, mac } => {
                self.host.change(libc::RTM_SETLINK, 0, &encode(&link(name, [Address(mac.0.into())])))?;
            }
            KernelStep::KeepBridgeMtu { name, mtu } => {
                // Only a change makes the kernel take an MTU as the bridge's own.
                let _passing = BRIDGE_MTU.lock();
                for mtu in [mtu + 1, *mtu] {
                    self.host.change(libc::RTM_SETLINK, 0, &encode(&link(name, [Mtu(mtu)])))?;
                }
            }
            KernelStep::DeleteInner { name } => delete(inside()?, name)?,
            KernelStep::DeleteOuter { name } => delete(&self.host, name)?,
            KernelStep::AddAddress { device, cidr } => {
                inside()?.change(libc::RTM_NEWADDR, NEW, &address(index(device)?, *cidr, false))?;
            }
            KernelStep::SetDeprecated { device, cidr, is_deprecated } => {
                inside()?.change(libc::RTM_NEWADDR, NLM_F_REPLACE, &address(index(device)?, *cidr, *is_deprecated))?;
            }
            KernelStep::RemoveAddress { device, cidr } => {
                let removed = inside()?.change(libc::RTM_DELADDR, 0, &address(index(device)?, *cidr, false));
                tolerate(&[Errno::EADDRNOTAVAIL], removed)?;
            }
            KernelStep::AddRoute { route, source, gateway_is_off_subnet } => {
                let mut message = route_message(index(&route.device)?, route);
                message.header.flags.set(RouteFlags::Onlink, *gateway_is_off_subnet);
                // A subnet's route must equal the kernel's own, or it would double that one and outlive the address.
                message.attributes.extend(source.map(|source| RouteAttribute::PrefSource(source.into())));
                message.header.protocol =
                    if route.is_connected() { RouteProtocol::Kernel } else { RouteProtocol::Static };
                let flags = NLM_F_CREATE | if route.is_connected() { 0 } else { NLM_F_REPLACE };
                tolerate(&[Errno::EEXIST], inside()?.change(libc::RTM_NEWROUTE, flags, &encode(&message)))?;
            }
            KernelStep::RemoveRoute(route) => {
                let message = route_message(index(&route.device)?, route);
                tolerate(&[Errno::ESRCH], inside()?.change(libc::RTM_DELROUTE, 0, &encode(&message)))?;
            }
            KernelStep::Accept(ip) => {
                inside()?.change(libc::RTM_NEWROUTE, NLM_F_CREATE, &local_route(index("lo")?, *ip))?;
            }
            KernelStep::StopAccepting(ip) => {
                tolerate(&[Errno::ESRCH], inside()?.change(libc::RTM_DELROUTE, 0, &local_route(index("lo")?, *ip)))?;
            }
            KernelStep::AddRule(rule) => inside()?.change(libc::RTM_NEWRULE, NEW, &rule_message(rule))?,
            KernelStep::RemoveRule(rule) => {
                tolerate(&[Errno::ENOENT], inside()?.change(libc::RTM_DELRULE, 0, &rule_message(rule)))?;
            }
        }
        Ok(())
    }

    pub fn set_up(&self, inner: &str, is_up: bool) -> Result<()> {
        let mut link = link(inner, []);
        link.header.flags.set(LinkFlags::Up, is_up);
        link.header.change_mask = LinkFlags::Up;
        Ok(self.inside()?.1.change(libc::RTM_SETLINK, 0, &encode(&link))?)
    }

    /// Readies a veth for Open vSwitch, whose userspace datapath would pass on checksums that were left to a NIC.
    pub fn prepare_for_switch(&self, inner: &str, is_userspace: bool) -> Result<()> {
        let (_, inside) = self.inside()?;
        let aliased = link(inner, [LinkAttribute::IfAlias(ON_SWITCH_ALIAS.into())]);
        inside.change(libc::RTM_SETLINK, 0, &encode(&aliased))?;
        if is_userspace {
            stop_checksum_offload(inside, inner).context("cannot turn off checksum offload")?;
        }
        Ok(())
    }
}

pub fn encode(message: &impl Emitable) -> Vec<u8> {
    let mut bytes = vec![0; message.buffer_len()];
    message.emit(&mut bytes);
    bytes
}

fn link<const N: usize>(name: &str, attributes: [LinkAttribute; N]) -> LinkMessage {
    let mut message = LinkMessage::default();
    message.attributes.push(LinkAttribute::IfName(name.to_owned()));
    message.attributes.extend(attributes);
    message
}

fn raise(netlink: &Netlink, mut link: LinkMessage) -> Result<(), netlink::Error> {
    (link.header.flags, link.header.change_mask) = (LinkFlags::Up, LinkFlags::Up);
    netlink.change(libc::RTM_SETLINK, 0, &encode(&link))
}

/// EOPNOTSUPP: an internal port of the kernel's datapath, which only ovs-vswitchd can delete.
fn delete(netlink: &Netlink, name: &str) -> Result<(), netlink::Error> {
    tolerate(&[Errno::ENODEV, Errno::EOPNOTSUPP], netlink.change(libc::RTM_DELLINK, 0, &encode(&link(name, []))))
}

fn family(is_ipv6: bool) -> AddressFamily {
    if is_ipv6 { AddressFamily::Inet6 } else { AddressFamily::Inet }
}

fn address(index: u32, cidr: IpNetwork, is_deprecated: bool) -> Vec<u8> {
    let mut message = AddressMessage::default();
    message.header.family = family(cidr.is_ipv6());
    message.header.prefix_len = cidr.prefix();
    message.header.index = index;
    // Nothing can bind to an IPv6 address during duplicate detection.
    message.header.flags.set(AddressHeaderFlags::Nodad, cidr.is_ipv6());
    message.attributes = vec![AddressAttribute::Local(cidr.ip()), AddressAttribute::Address(cidr.ip())];
    message.attributes.extend(broadcast(cidr).map(AddressAttribute::Broadcast));
    let mut lifetimes = CacheInfo::default();
    lifetimes.ifa_valid = u32::MAX;
    message.attributes.extend(is_deprecated.then_some(AddressAttribute::CacheInfo(lifetimes)));
    encode(&message)
}

fn route_message(index: u32, route: &Route) -> RouteMessage {
    let mut message = RouteMessage::default();
    message.header.address_family = family(route.destination.is_ipv6());
    message.header.destination_prefix_length = route.destination.prefix();
    message.header.kind = RouteType::Unicast;
    message.header.scope = if route.gateway.is_some() { RouteScope::Universe } else { RouteScope::Link };
    message.attributes = vec![
        RouteAttribute::Table(route.table),
        RouteAttribute::Destination(route.destination.ip().into()),
        RouteAttribute::Oif(index),
        RouteAttribute::Priority(route.metric),
    ];
    message.attributes.extend(route.gateway.map(|gateway| RouteAttribute::Gateway(gateway.into())));
    message
}

/// Its metric keeps it apart from the route that comes and goes with the address itself.
fn local_route(loopback: u32, ip: IpAddr) -> Vec<u8> {
    let (table, device) = (libc::RT_TABLE_LOCAL.into(), String::new());
    let mut message =
        route_message(loopback, &Route { table, destination: ip.into(), gateway: None, device, metric: 1 });
    let header = &mut message.header;
    (header.kind, header.scope, header.protocol) = (RouteType::Local, RouteScope::Host, RouteProtocol::Static);
    encode(&message)
}

fn rule_message(rule: &Rule) -> Vec<u8> {
    let mut message = RuleMessage::default();
    message.header.action = RuleAction::ToTable;
    message.attributes = vec![RuleAttribute::Priority(RULE_PRIORITY), RuleAttribute::Table(rule.table)];
    match rule.selector {
        Selector::From(source) => {
            message.header.family = family(source.is_ipv6());
            message.header.src_len = IpNetwork::from(source).prefix();
            message.attributes.push(RuleAttribute::Source(source));
        }
        Selector::Mark { mark, is_ipv6 } => {
            message.header.family = family(is_ipv6);
            message.attributes.push(RuleAttribute::FwMark(mark));
        }
    }
    encode(&message)
}

pub fn interface_request(name: &str) -> libc::ifreq {
    // SAFETY: it holds only numbers and pointers, for which zero is a value.
    let mut request: libc::ifreq = unsafe { std::mem::zeroed() };
    for (slot, byte) in request.ifr_name.iter_mut().zip(name.bytes().take(libc::IFNAMSIZ - 1)) {
        *slot = byte as libc::c_char;
    }
    request
}

/// `ethtool -K NAME tx off`. Netlink can do this only from Linux 5.8.
fn stop_checksum_offload(socket: impl AsFd, name: &str) -> nix::Result<()> {
    const ETHTOOL_STXCSUM: u32 = 0x17;
    let mut command_and_value = [ETHTOOL_STXCSUM, 0];
    let mut request = interface_request(name);
    request.ifr_ifru.ifru_data = command_and_value.as_mut_ptr().cast();
    // SAFETY: the request holds a terminated name and points to the two words of a `struct ethtool_value`, which is all
    // that this command reads. Both outlive the call.
    Errno::result(unsafe { libc::ioctl(socket.as_fd().as_raw_fd(), libc::SIOCETHTOOL as _, &raw mut request) })
        .map(drop)
}
