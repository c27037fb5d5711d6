//! Routes, routing rules, and the filling of one routing table. Pure.

use std::collections::BTreeSet;
use std::fmt;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use ipnetwork::IpNetwork;

use crate::model::Address;

pub const MAIN_TABLE: u32 = 254;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Route {
    pub table: u32,
    pub destination: IpNetwork,
    pub gateway: Option<IpAddr>,
    pub device: String,
    pub metric: u32,
}

impl fmt::Display for Route {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let via = self.gateway.map(|gateway| format!(" via {gateway}")).unwrap_or_default();
        let table = if self.table == MAIN_TABLE { String::new() } else { format!(" table {}", self.table) };
        write!(f, "{}{via} dev {}{table}", self.destination, self.device)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, derive_more::Display)]
#[display("{selector} lookup {table}")]
pub struct Rule {
    pub selector: Selector,
    pub table: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, derive_more::Display)]
pub enum Selector {
    #[display("from {_0}")]
    From(IpAddr),
    #[display("fwmark {mark}")]
    Mark { mark: u32, is_ipv6: bool },
}

impl Route {
    /// A route on the link. That to a subnet of ours is one which the kernel adds and removes with the address.
    pub fn is_connected(&self) -> bool {
        self.table == MAIN_TABLE && self.gateway.is_none()
    }
}

/// One routing table, in which the first route to a destination wins.
pub struct Table {
    number: u32,
    pub routes: Vec<Route>,
    destinations: BTreeSet<IpNetwork>,
    /// The kernel refuses these as gateways, and one bad host route must not spoil the load balancer.
    impossible_gateways: Vec<IpAddr>,
}

impl Table {
    /// `own` are all the addresses of the namespace.
    pub fn new(number: u32, own: &[IpNetwork]) -> Self {
        let own = || own.iter().copied();
        let broadcasts = own().filter_map(broadcast).map(IpAddr::from);
        let impossible_gateways = own().map(|cidr| cidr.ip()).chain(broadcasts).collect();
        Self { number, routes: Vec::new(), destinations: BTreeSet::new(), impossible_gateways }
    }

    /// Subnets come first, since the other routes' gateways are reached through them.
    pub fn fill(&mut self, addresses: &[(&Address, &str)]) {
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
                self.add(route.destination, route.router(), device);
            }
        }
    }

    /// Adds the routes of an address that an earlier model had, except those that would draw one of today's `members`
    /// away from its own route.
    pub fn fill_from_earlier(&mut self, address: &Address, device: &str, members: &[IpAddr]) {
        let mut earlier = Self::new(self.number, &[]);
        earlier.fill(&[(address, device)]);
        for Route { destination, gateway, .. } in earlier.routes {
            let is_diverted = |member: &IpAddr| {
                destination.contains(*member)
                    && route_to(&self.routes, *member)
                        .is_some_and(|own| own.destination.prefix() < destination.prefix())
            };
            if !members.iter().any(is_diverted) {
                self.add(destination, gateway, device);
            }
        }
    }

    pub fn add(&mut self, destination: IpNetwork, gateway: Option<IpAddr>, device: &str) {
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

/// The route that the kernel would choose from these.
pub fn route_to<'a>(routes: impl IntoIterator<Item = &'a Route>, address: IpAddr) -> Option<&'a Route> {
    let candidates = routes.into_iter().filter(|route| route.destination.contains(address));
    candidates.max_by_key(|route| route.destination.prefix())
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
