//! Networks into ports, with ids and MAC addresses that stay the same from one reading to the next.

use std::net::IpAddr;

use ipnetwork::IpNetwork;

use super::{Converter, Route, format, sha256, short_digest};
use crate::model::{self, Address, Id, Mac, Plug, Port};

impl Converter<'_> {
    pub(super) fn vip_port(&mut self, owner: &Id, file: &format::LoadBalancer) -> Option<Port> {
        let (top, network) = (Route::default(), &file.vip_network);
        let at = top.field("vip_network");
        if network.address.is_some() {
            self.refuse::<()>(&at.field("address"), "is only for a member network", "use vip_address");
        }
        let mut additional = self.each(&top.field("additional_vips"), &file.additional_vips, |this, at, vip| {
            let subnet = vip.cidr.as_ref().unwrap_or(&network.cidr).0.0;
            let inherited = network.gateway_ip.as_ref().filter(|_| subnet == network.cidr.0.0);
            let cidr = this.within(&at.field("ip_address"), vip.ip_address.0, subnet)?;
            Some(address(cidr, vip.gateway_ip.as_ref().or(inherited), &vip.host_routes))
        });
        additional.sort_by_key(|address| address.cidr);
        let cidr = self.within(&top.field("vip_address"), file.vip_address.0, network.cidr.0.0);
        let mut port = self.port(&at, network, owner, "vip", cidr)?;
        port.addresses.extend(additional);
        Some(port)
    }

    pub(super) fn member_port(&mut self, owner: &Id, at: &Route, network: &format::Network) -> Option<Port> {
        let Some(own) = &network.address else {
            return self.refuse(at, "address is missing", "give the load balancer a free address on this network");
        };
        let cidr = self.within(&at.field("address"), own.0, network.cidr.0.0);
        self.port(at, network, owner, &own.0.to_string(), cidr)
    }

    fn port(
        &mut self,
        at: &Route,
        network: &format::Network,
        owner: &Id,
        role: &str,
        cidr: Option<IpNetwork>,
    ) -> Option<Port> {
        let (plug, bridge) = match (&network.bridge, &network.ovs_bridge) {
            (Some(bridge), None) => {
                self.refuse_given(at, "ovs_bridge", &[("vlan", network.vlan.is_some())]);
                (Plug::LinuxBridge { bridge: Some(bridge.0.clone()) }, &bridge.0)
            }
            (None, Some(bridge)) => {
                let veth = self.surroundings.ovs_use_veth();
                (Plug::OpenVswitch { bridge: bridge.0.clone(), vlan: network.vlan, veth }, &bridge.0)
            }
            (None, None) => return self.refuse(at, "no bridge is named", "add bridge or ovs_bridge"),
            (Some(_), Some(_)) => return self.refuse(at, "both bridge and ovs_bridge are given", "remove one"),
        };
        let cidr = cidr?;
        Some(Port {
            id: short_digest(&format!("{owner} {role} {bridge}")).parse().ok()?,
            plug,
            mac: network.mac_address.as_ref().map_or_else(|| derived_mac(owner, cidr.ip()), |mac| mac.0),
            mtu: network.mtu,
            addresses: vec![address(cidr, network.gateway_ip.as_ref(), &network.host_routes)],
        })
    }

    fn within(&mut self, at: &Route, address: IpAddr, subnet: IpNetwork) -> Option<IpNetwork> {
        let is_reserved =
            subnet.is_ipv4() && subnet.prefix() < 31 && [subnet.network(), subnet.broadcast()].contains(&address);
        match IpNetwork::new(address, subnet.prefix()) {
            Ok(_) if is_reserved => {
                self.refuse(at, format!("{address} is the network or broadcast address of {subnet}"), "choose another")
            }
            Ok(cidr) if subnet.contains(address) => Some(cidr),
            _ => self.refuse(at, format!("{address} is not in {subnet}"), "correct it, or the cidr"),
        }
    }
}

fn address(cidr: IpNetwork, gateway: Option<&format::Parsed<IpAddr>>, routes: &[format::HostRoute]) -> Address {
    let route =
        |route: &format::HostRoute| model::Route { destination: route.destination.0.0, nexthop: route.nexthop.0 };
    let mut host_routes: Vec<_> = routes.iter().map(route).collect();
    host_routes.sort_by_key(|route| (route.destination, route.nexthop));
    Address { cidr, gateway: gateway.map(|gateway| gateway.0), host_routes }
}

/// The address is part of it because two hosts on one network may well both have a `web.yaml`.
fn derived_mac(owner: &Id, address: IpAddr) -> Mac {
    const LOCALLY_ADMINISTERED: u8 = 0xfa;
    let random = sha256(format!("{owner} {address}").as_bytes());
    Mac([LOCALLY_ADMINISTERED, random[0], random[1], random[2], random[3], random[4]])
}
