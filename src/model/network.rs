//! Addresses and routes.

use std::net::IpAddr;

use hex::FromHex;
use ipnetwork::IpNetwork;
use serde::{Deserialize, Serialize};

use super::Invalid;
use super::fault::Judge;

/// An address of ours, with the routes of its subnet.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Address {
    /// The address itself with its subnet's prefix length, as in `192.0.2.10/24`.
    pub cidr: IpNetwork,
    pub gateway: Option<IpAddr>,
    pub host_routes: Vec<Route>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Route {
    pub destination: IpNetwork,
    /// The unspecified address puts the destination on the link, as in DHCP.
    pub nexthop: IpAddr,
}

impl Route {
    pub fn router(&self) -> Option<IpAddr> {
        Some(self.nexthop).filter(|hop| !hop.is_unspecified())
    }
}

impl Address {
    /// A Neutron subnet's routes are for all its hosts. One that makes no sense here must not cost the load balancer.
    pub fn without_unusable_routes(mut self) -> Self {
        let own = self.cidr.ip();
        self.gateway.take_if(|hop| !can_route_for(own, *hop));
        self.host_routes.retain(|route| {
            let is_of_family = [route.destination.ip(), route.nexthop].map(|it| it.is_ipv4()) == [own.is_ipv4(); 2];
            is_of_family && route.router().is_none_or(|hop| can_route_for(own, hop))
        });
        self
    }

    /// The subnet's gateway, or else the next hop of its default host route.
    pub fn default_nexthop(&self) -> Option<IpAddr> {
        let default = |route: &&Route| route.destination.prefix() == 0;
        self.gateway.or_else(|| self.host_routes.iter().find(default).and_then(Route::router))
    }

    /// The gateway and the next hops of the host routes.
    pub fn routers(&self) -> impl Iterator<Item = IpAddr> {
        self.gateway.into_iter().chain(self.host_routes.iter().filter_map(Route::router))
    }

    pub(super) fn check(&self, judge: &mut Judge, field: &'static str) {
        let ip = self.cidr.ip();
        judge.require(is_unicast(ip) && !ip.is_loopback(), field, format_args!("{ip} cannot be a host's address"));
        for hop in self.routers() {
            judge.require(can_route_for(ip, hop), field, format_args!("{hop} cannot be a gateway for {ip}"));
        }
        for Route { destination, nexthop } in &self.host_routes {
            let same_family = destination.is_ipv4() == nexthop.is_ipv4();
            judge.require(same_family, field, format_args!("{nexthop} cannot lead to {destination}"));
        }
    }
}

fn can_route_for(own: IpAddr, hop: IpAddr) -> bool {
    hop.is_ipv4() == own.is_ipv4() && is_unicast(hop) && !hop.is_loopback() && hop != own
}

pub(super) fn is_unicast(address: IpAddr) -> bool {
    let address = address.to_canonical();
    !(address.is_unspecified() || address.is_multicast() || address == IpAddr::from([255; 4]))
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize, derive_more::Display)]
#[serde(try_from = "String", into = "String")]
#[display("{}", _0.map(|octet| hex::encode([octet])).join(":"))]
pub struct Mac(pub [u8; 6]);

impl std::str::FromStr for Mac {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        let octet = |part: &str| <[u8; 1]>::from_hex(part).ok().map(|[octet]| octet);
        let octets: Option<Vec<u8>> = text.split([':', '-']).take(7).map(octet).collect();
        match octets.and_then(|octets| <[u8; 6]>::try_from(octets).ok()) {
            Some(octets) if octets[0] & 1 == 0 && octets != [0; 6] => Ok(Self(octets)),
            _ => Err(Invalid::new(text, "is not a unicast MAC address such as fa:16:3e:00:00:01")),
        }
    }
}

impl TryFrom<String> for Mac {
    type Error = Invalid;

    fn try_from(text: String) -> Result<Self, Invalid> {
        text.parse()
    }
}

impl From<Mac> for String {
    fn from(mac: Mac) -> Self {
        mac.to_string()
    }
}
