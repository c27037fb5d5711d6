//! A file's networks as VIPs and ports, with ids and MAC addresses that stay the same from one reading to the next.

use std::net::IpAddr;

use ipnetwork::IpNetwork;

use super::clashes::first_clash;
use super::format;
use super::instances::{Seat, Seats};
use super::subnet::within;
use crate::digest::sha256;
use crate::engine::Engine;
use crate::model::{self, Address, Id, Instance, Model, Plug, Port, Vlan};
use crate::net::{derived_mac, instance_mac};
use crate::source::spec::{Converter, Route};

pub struct Ports<'a, 'b> {
    pub converter: &'a mut Converter<'b>,
    pub owner: &'a Id,
    pub ovs_use_veth: bool,
    /// Whose instance is wanted. If the file has none for it, the first stands in.
    pub host: &'a str,
}

impl Ports<'_, '_> {
    pub fn convert(&mut self, file: &format::LoadBalancer) -> Option<(Vec<Address>, Instance)> {
        let (top, network) = (Route::default(), &file.vip_network);
        let at = top.field("vip_network");
        if network.address.is_some() {
            self.converter.refuse::<()>(&at.field("address"), "is only for a member network", "use vip_address");
        }
        let mut additional = Vec::new();
        for (index, vip) in file.additional_vips.iter().enumerate() {
            let subnet = vip.cidr.as_ref().unwrap_or(&network.cidr).0;
            let inherited = network.gateway_ip.filter(|_| subnet == network.cidr.0);
            let cidr = within(
                self.converter,
                &top.field("additional_vips").item(index).field("ip_address"),
                vip.ip_address,
                subnet,
            );
            additional.extend(cidr.map(|cidr| address(cidr, vip.gateway_ip.or(inherited), &vip.host_routes)));
        }
        additional.sort_by_key(|address| address.cidr);
        let cidr = within(self.converter, &top.field("vip_address"), file.vip_address, network.cidr.0);
        let mut vip_port = self.port(&at, network, "vip", cidr);
        vip_port.iter_mut().for_each(|port| port.addresses.append(&mut additional));
        let vips = vip_port.as_ref().map(|port| port.addresses.clone());
        let seat = if file.instances.is_empty() {
            None
        } else {
            Some(Seats { converter: self.converter }.of_host(self.host, file, vips.as_ref()?)?)
        };

        let mut ports = Vec::new();
        for (index, network) in file.member_networks.iter().enumerate() {
            let at = top.field("member_networks").item(index);
            let own = seat.as_ref().map_or(network.address, |seat| seat.on_member_networks.get(index).copied());
            ports.extend(self.member_port(&at, network, own).map(|port| (at, port)));
        }
        ports.insert(0, (at, vip_port?));
        if let Some((place, cause, remedy)) = first_clash(&ports.iter().map(|(_, port)| port).collect::<Vec<_>>()) {
            self.converter.refuse::<()>(&ports[place].0, cause, remedy);
        }

        let mut ports = ports.into_iter().map(|(_, port)| port);
        let (mut vip_port, mut member_ports) = (ports.next()?, ports.collect::<Vec<_>>());
        member_ports.sort_by_key(|port| port.addresses[0].cidr);
        // A lone instance has no address of its own there, and so takes its MAC from the VIP.
        vip_port.addresses.clear();
        let mut instance = Instance::alone(vip_port, member_ports);
        if let Some(Seat { host, beside_vips, peers, .. }) = seat {
            instance.vip_port.mac = instance_mac(beside_vips.first()?.cidr.ip());
            (instance.vip_port.addresses, instance.peers, instance.host) = (beside_vips, peers, Some(host));
        }
        Some((vips?, instance))
    }

    fn member_port(&mut self, at: &Route, network: &format::Network, own: Option<IpAddr>) -> Option<Port> {
        let Some(own) = own else {
            let remedy = "give the load balancer a free address on this network";
            return self.converter.refuse(at, "address is missing", remedy);
        };
        let cidr = within(self.converter, &at.field("address"), own, network.cidr.0);
        self.port(at, network, &own.to_string(), cidr)
    }

    fn port(&mut self, at: &Route, network: &format::Network, role: &str, cidr: Option<IpNetwork>) -> Option<Port> {
        let owner = self.owner;
        let (plug, bridge) = match (&network.bridge, &network.ovs_bridge) {
            (Some(bridge), None) => {
                self.converter.refuse_given(at, "ovs_bridge", &[("vlan", network.vlan.is_some())]);
                (Plug::LinuxBridge { bridge: Some(bridge.clone()) }, bridge)
            }
            (None, Some(bridge)) => {
                let (vlan, veth) = (network.vlan.map_or(Vlan::Untagged, Vlan::Tag), self.ovs_use_veth);
                (Plug::OpenVswitch { bridge: bridge.clone(), vlan, veth }, bridge)
            }
            (None, None) => return self.converter.refuse(at, "no bridge is named", "add bridge or ovs_bridge"),
            (Some(_), Some(_)) => {
                return self.converter.refuse(at, "both bridge and ovs_bridge are given", "remove one");
            }
        };
        let cidr = cidr?;
        Some(Port {
            id: short_digest(&format!("{owner} {role} {bridge}")).parse().ok()?,
            plug,
            mac: network.mac_address.unwrap_or_else(|| derived_mac(owner, cidr.ip())),
            mtu: network.mtu,
            addresses: vec![address(cidr, network.gateway_ip, &network.host_routes)],
        })
    }
}

/// A port's id follows its address. But a port with a fixed MAC keeps the id that it is served under, because a second
/// device could not have that MAC while the first finishes its connections.
pub fn with_served_ids(mut model: Model, engine: &Engine) -> Model {
    let served = engine.view(&model.load_balancer.id).and_then(|view| view.model.clone());
    let ports = &mut model.instance.member_ports;
    for old in served.iter().flat_map(|served| &served.instance.member_ports) {
        let is_free = ports.iter().all(|port| port.id != old.id);
        if let Some(same) = ports.iter_mut().find(|port| is_free && port.mac == old.mac && port.plug == old.plug) {
            same.id = old.id.clone();
        }
    }
    model
}

fn address(cidr: IpNetwork, gateway: Option<IpAddr>, routes: &[format::HostRoute]) -> Address {
    let route = |route: &format::HostRoute| model::Route { destination: route.destination.0, nexthop: route.nexthop };
    let mut host_routes: Vec<_> = routes.iter().map(route).collect();
    host_routes.sort_by_key(|route| (route.destination, route.nexthop));
    Address { cidr, gateway, host_routes }
}

/// Sixteen hexadecimal digits that stand for `text`.
pub fn short_digest(text: &str) -> String {
    hex::encode(&sha256(text.as_bytes())[..8])
}
