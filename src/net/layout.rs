//! The devices, addresses, routes and rules that a model needs. Pure.

use std::collections::BTreeSet;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use ipnetwork::IpNetwork;

use crate::model::{Address, Id, ListenerProtocol, LoadBalancer, Mac, Plug, Port};

pub const OUTER_PREFIX: &str = "tap";
pub const VETH_PREFIX: &str = "ns-";
pub const MAIN_TABLE: u32 = 254;
/// Each VIP's table follows from here. Its number is also the packet mark that selects it.
pub const FIRST_VIP_TABLE: u32 = 1000;
const DEFAULT_MTU: u32 = 1500;

pub fn namespace_name(id: &Id) -> String {
    format!("qlbaas-{id}")
}

/// The packet mark that routes a forwarded packet as if it came from each VIP.
pub fn vip_marks(lb: &LoadBalancer) -> impl Iterator<Item = (IpAddr, u32)> {
    lb.vips().zip(FIRST_VIP_TABLE..)
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Layout {
    pub namespace: String,
    pub devices: Vec<Device>,
    /// Ports that must be gone, even where nothing in the namespace shows that they were there.
    pub retired: Vec<Device>,
    pub routes: Vec<Route>,
    pub rules: Vec<Rule>,
    pub forwards_udp: bool,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Device {
    pub port: Id,
    /// Its name in the namespace.
    pub inner: String,
    /// Its name on the host and on the switch.
    pub outer: String,
    pub plug: Plug,
    pub mac: Mac,
    pub mtu: u32,
    pub addresses: Vec<IpNetwork>,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Route {
    pub table: u32,
    pub destination: IpNetwork,
    pub gateway: Option<IpAddr>,
    pub device: String,
    pub metric: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Rule {
    pub selector: Selector,
    pub table: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Selector {
    From(IpAddr),
    Mark { mark: u32, is_ipv6: bool },
}

impl Layout {
    pub fn of(lb: &LoadBalancer) -> Self {
        let devices: Vec<Device> = lb.ports().map(Device::of).collect();
        let mut main = Table::new(MAIN_TABLE, lb);
        let addresses = lb
            .ports()
            .zip(&devices)
            .flat_map(|(port, device)| port.addresses.iter().map(|address| (address, device.inner.as_str())));
        main.fill(&addresses.collect::<Vec<_>>());
        let mut routes = main.routes;
        let mut rules = Vec::new();

        let (vips, vip_device) = (&lb.vip_port.addresses, devices[0].inner.as_str());
        for (vip, table) in vips.iter().zip(FIRST_VIP_TABLE..) {
            let is_ipv6 = vip.cidr.is_ipv6();
            let siblings = vips.iter().filter(|other| other.cidr.is_ipv6() == is_ipv6 && other.cidr != vip.cidr);
            let addresses: Vec<_> = std::iter::once(vip).chain(siblings).map(|each| (each, vip_device)).collect();
            // With one way out there is nothing to choose, and the namespace looks as the Python agent's does.
            if addresses.len() == 1 && lb.member_ports.is_empty() {
                continue;
            }
            let mut own = Table::new(table, lb);
            own.fill(&addresses);
            // Even without a gateway, a reply must not fall through to a member port.
            own.add(everywhere(is_ipv6), None, vip_device);
            routes.extend(own.routes);
            let selectors = [Selector::From(vip.cidr.ip()), Selector::Mark { mark: table, is_ipv6 }];
            rules.extend(selectors.map(|selector| Rule { selector, table }));
        }

        let forwards_udp = lb.listeners.iter().any(|listener| listener.protocol == ListenerProtocol::Udp);
        Self { namespace: namespace_name(&lb.id), devices, retired: Vec::new(), routes, rules, forwards_udp }
    }

    /// What is left of a deleted load balancer.
    pub fn without(id: &Id, ports: &[Port]) -> Self {
        Self { namespace: namespace_name(id), retired: ports.iter().map(Device::of).collect(), ..Self::default() }
    }

    pub fn device(&self, inner: &str) -> Option<&Device> {
        self.devices.iter().find(|device| device.inner == inner)
    }

    /// The MAC of a veth's outer end, which marks it as this load balancer's from the moment it exists. It is a high
    /// one, because a Linux bridge takes the lowest of its ports' for its own.
    pub fn mark(&self, outer: &str) -> Mac {
        let digest = ring::digest::digest(&ring::digest::SHA256, format!("{} {outer}", self.namespace).as_bytes());
        let mut octets = [0xfe; 6];
        octets[1..].copy_from_slice(&digest.as_ref()[..5]);
        Mac(octets)
    }
}

impl Device {
    fn of(port: &Port) -> Self {
        let stem = port.id.get(..11).unwrap_or(&port.id);
        let is_internal = matches!(port.plug, Plug::OpenVswitch { veth: false, .. });
        let mut addresses: Vec<IpNetwork> = port.addresses.iter().map(|address| address.cidr).collect();
        if addresses.iter().any(IpNetwork::is_ipv6) {
            addresses
                .extend(IpNetwork::new(link_local(port.mac).into(), 64).ok().filter(|own| !addresses.contains(own)));
        }
        Self {
            port: port.id.clone(),
            inner: format!("{}{stem}", if is_internal { OUTER_PREFIX } else { VETH_PREFIX }),
            outer: format!("{OUTER_PREFIX}{stem}"),
            plug: port.plug.clone(),
            mac: port.mac,
            mtu: port.mtu.unwrap_or(DEFAULT_MTU),
            addresses,
        }
    }

    pub fn is_veth(&self) -> bool {
        self.inner != self.outer
    }

    pub fn is_on_switch(&self) -> bool {
        matches!(self.plug, Plug::OpenVswitch { .. })
    }
}

impl Route {
    /// The route to a subnet of ours, which the kernel adds and removes with the address.
    pub fn is_connected(&self) -> bool {
        self.table == MAIN_TABLE && self.gateway.is_none()
    }
}

/// One routing table, in which the first route to a destination wins.
struct Table {
    number: u32,
    routes: Vec<Route>,
    destinations: BTreeSet<IpNetwork>,
    /// The kernel refuses these as gateways, and one bad host route must not spoil the load balancer.
    impossible_gateways: Vec<IpAddr>,
}

impl Table {
    fn new(number: u32, lb: &LoadBalancer) -> Self {
        let own = || lb.ports().flat_map(|port| &port.addresses).map(|address| address.cidr);
        let broadcasts = own().filter_map(broadcast).map(IpAddr::from);
        let impossible_gateways = own().map(|cidr| cidr.ip()).chain(broadcasts).collect();
        Self { number, routes: Vec::new(), destinations: BTreeSet::new(), impossible_gateways }
    }

    /// Subnets come first, since the other routes' gateways are reached through them.
    fn fill(&mut self, addresses: &[(&Address, &str)]) {
        for (address, device) in addresses {
            if address.cidr.prefix() != 0 && address.cidr != IpNetwork::from(address.cidr.ip()) {
                self.add(address.cidr, None, device);
            }
        }
        for (address, device) in addresses {
            if let Some(gateway) = address.default_nexthop() {
                self.add(everywhere(gateway.is_ipv6()), Some(gateway), device);
            }
            for route in &address.host_routes {
                self.add(route.destination, Some(route.nexthop), device);
            }
        }
    }

    fn add(&mut self, destination: IpNetwork, gateway: Option<IpAddr>, device: &str) {
        let destination = subnet(destination);
        let is_possible = gateway.is_none_or(|gateway| !self.impossible_gateways.contains(&gateway));
        if is_possible && self.destinations.insert(destination) {
            let mut route = Route { table: self.number, destination, gateway, device: device.to_owned(), metric: 0 };
            if destination.is_ipv6() {
                // The kernel's defaults.
                route.metric = if route.is_connected() { 256 } else { 1024 };
            }
            self.routes.push(route);
        }
    }
}

pub fn subnet(cidr: IpNetwork) -> IpNetwork {
    IpNetwork::new(cidr.network(), cidr.prefix()).unwrap_or(cidr)
}

pub fn broadcast(cidr: IpNetwork) -> Option<Ipv4Addr> {
    match cidr {
        IpNetwork::V4(cidr) if cidr.prefix() < 31 => Some(cidr.broadcast()),
        _ => None,
    }
}

pub fn everywhere(is_ipv6: bool) -> IpNetwork {
    let any = if is_ipv6 { IpAddr::from(Ipv6Addr::UNSPECIFIED) } else { Ipv4Addr::UNSPECIFIED.into() };
    IpNetwork::new(any, 0).unwrap_or(any.into())
}

pub fn is_link_local(address: IpAddr) -> bool {
    matches!(address, IpAddr::V6(address) if address.is_unicast_link_local())
}

/// The EUI-64 address, which is the one that the kernel would choose and that Neutron's port security admits.
fn link_local(Mac([a, b, c, d, e, f]): Mac) -> Ipv6Addr {
    [0xfe, 0x80, 0, 0, 0, 0, 0, 0, a ^ 2, b, c, 0xff, 0xfe, d, e, f].into()
}
