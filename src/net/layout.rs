//! The devices, addresses, routes and rules that a model needs. Pure.

use std::collections::BTreeSet;
use std::net::{IpAddr, Ipv6Addr};

use ipnetwork::IpNetwork;

use super::routing::{MAIN_TABLE, Route, Rule, Selector, Table, everywhere, route_to, subnet};
use crate::digest::sha256;
use crate::model::{self, Address, Id, LoadBalancer, Mac, Member, Model, Plug, Port};

pub const OUTER_PREFIX: &str = "tap";
pub const VETH_PREFIX: &str = "ns-";
/// Each VIP's table follows from here. Its number is also the packet mark that selects it.
pub const FIRST_VIP_TABLE: u32 = 1000;
pub const INSTANCE_MAC_START: [u8; 2] = [0xfa, 0x76];
pub const DEFAULT_MTU: u32 = 1500;
pub const LEAST_MTU_FOR_IPV6: u32 = 1280;

pub fn namespace_name(id: &Id) -> String {
    format!("qlbaas-{id}")
}

/// Whether a device of the host is named as a standalone load balancer's port is.
pub fn is_named_as_ours(name: &str) -> bool {
    name.strip_prefix(OUTER_PREFIX)
        .is_some_and(|stem| stem.len() == Port::STEM_LENGTH && stem.bytes().all(|c| c.is_ascii_hexdigit()))
}

/// The MAC of a standalone port whose file gives none, a locally administered one. The address is part of it because
/// two hosts on one network may well both have a `web.yaml`.
pub fn derived_mac(owner: &Id, address: IpAddr) -> Mac {
    hashed_mac(0xfa, &format!("{owner} {address}"))
}

/// The MAC of a standalone instance on the VIPs' network. Its peers can work it out, and other instances know it for one.
pub fn instance_mac(own: IpAddr) -> Mac {
    let ([one, two], [.., a, b, c, d]) = (INSTANCE_MAC_START, sha256(own.to_string().as_bytes()));
    let [a, b, c, d] = if let IpAddr::V4(own) = own { own.octets() } else { [a, b, c, d] };
    Mac([one, two, a, b, c, d])
}

pub fn hashed_mac(first_octet: u8, text: &str) -> Mac {
    let digest = sha256(text.as_bytes());
    Mac([first_octet, digest[0], digest[1], digest[2], digest[3], digest[4]])
}

/// The packet mark that routes a forwarded packet as if it came from each VIP.
pub fn vip_marks(lb: &LoadBalancer) -> impl Iterator<Item = (IpAddr, u32)> {
    lb.vip_addresses().zip(FIRST_VIP_TABLE..)
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Layout {
    pub namespace: String,
    pub devices: Vec<Device>,
    /// Ports that must be gone, even where nothing in the namespace shows that they were there.
    pub retired: Vec<Device>,
    /// IPv6 addresses that the kernel is not to choose as the source of new connections.
    pub deprecated: Vec<IpNetwork>,
    pub routes: Vec<Route>,
    pub rules: Vec<Rule>,
    pub forwards_udp: bool,
    /// VIPs that are served whenever a frame for one arrives, whichever instance holds it. So connections outlast a
    /// handover, and haproxy can listen on a standby.
    pub accepted: BTreeSet<IpAddr>,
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
    pub mtu: Option<u32>,
    pub addresses: Vec<IpNetwork>,
    /// VIPs that move between this instance and its peers. keepalived adds and removes them.
    pub floating: Vec<IpNetwork>,
    /// Those of them that a lone model had. They stay until the change is complete.
    pub outgoing: Vec<IpNetwork>,
    /// Only an earlier model has it, so it is kept as it is for as long as it works, and never plugged again.
    pub is_leftover: bool,
}

/// An address that only an earlier model has, or has with these routes.
struct Earlier<'a> {
    address: &'a Address,
    device: String,
    is_given_up: bool,
}

impl Layout {
    pub fn of(model: &Model) -> Self {
        Self::keeping(model, &[])
    }

    /// With what it can keep of ports as earlier models had them, newest first. Connections that exist go on through
    /// those, and new ones to the model's members go the model's way.
    pub fn keeping(model: &Model, earlier_ports: &[Port]) -> Self {
        Self::adding_to(model, earlier_ports, &[])
    }

    /// The same, but the addresses of the ports `in_force` stay exactly as they are. Changing one ends its UDP flows.
    pub fn adding_to(model: &Model, earlier_ports: &[Port], in_force: &[Port]) -> Self {
        let (lb, ports) = (&model.load_balancer, model.ports_with_vips());
        let mut devices: Vec<Device> = model.instance.ports().map(Device::of).collect();
        for vip in &lb.vips {
            if model.has_peers() { devices[0].float(vip.cidr) } else { devices[0].hold(vip.cidr) }
        }
        let names: Vec<String> = devices.iter().map(|device| device.inner.clone()).collect();
        let earlier = add_earlier_ports(&mut devices, earlier_ports);
        let own: Vec<IpNetwork> = devices.iter().flat_map(Device::all_addresses).copied().collect();
        let members: Vec<IpAddr> = lb.members().map(|member| member.address).collect();

        let (mut main, mut layout) = (Table::new(MAIN_TABLE, &own), Self::without(&lb.id, &[]));
        let on_devices =
            ports.iter().zip(&names).flat_map(|(port, name)| port.addresses.iter().map(|own| (own, &**name)));
        main.fill(&on_devices.collect::<Vec<_>>());
        for Earlier { address, device, is_given_up } in &earlier {
            let known = main.routes.len();
            main.fill_from_earlier(address, device, &members);
            let keeps_subnet = main.routes[known..].iter().any(|route| route.destination == subnet(address.cidr));
            let is_leaving = *is_given_up && !in_force.iter().any(|port| port.addresses.contains(address));
            if is_leaving && address.cidr.is_ipv6() && names.contains(device) {
                layout.deprecated.push(address.cidr);
            } else if is_leaving && !keeps_subnet {
                // Without its subnet, an address is not chosen as the source of new connections.
                let held = devices.iter_mut().flat_map(|device| &mut device.addresses);
                held.filter(|cidr| **cidr == address.cidr).for_each(|cidr| *cidr = cidr.ip().into());
            }
        }

        (layout.routes, layout.devices, layout.forwards_udp) = (main.routes, devices, lb.has_udp_listener());
        layout.accepted = lb.vip_addresses().filter(|_| model.has_peers()).collect();
        let (vip_device, mut numbers) = (names[0].as_str(), FIRST_VIP_TABLE..);
        for (vip, number) in lb.vips.iter().zip(&mut numbers) {
            let is_ipv6 = vip.cidr.is_ipv6();
            let siblings = lb.vips.iter().filter(|other| other.cidr.is_ipv6() == is_ipv6 && other.cidr != vip.cidr);
            let addresses: Vec<_> = std::iter::once(vip).chain(siblings).map(|each| (each, vip_device)).collect();
            // With one way out there is nothing to choose, and the namespace looks as the Python agent's does.
            if addresses.len() == 1 && layout.devices.len() == 1 {
                continue;
            }
            let mut table = Table::new(number, &own);
            table.fill(&addresses);
            for each in earlier.iter().filter(|it| it.device == vip_device && it.address.cidr.is_ipv6() == is_ipv6) {
                table.fill_from_earlier(each.address, vip_device, &members);
            }
            layout.add_table(table, number, vip.cidr.ip(), vip_device);
            layout.rules.push(Rule { selector: Selector::Mark { mark: number, is_ipv6 }, table: number });
        }
        for (each, number) in earlier.iter().filter(|each| each.is_given_up).zip(numbers) {
            let mut table = Table::new(number, &own);
            table.fill(&[(each.address, &each.device)]);
            layout.add_table(table, number, each.address.cidr.ip(), &each.device);
        }
        layout
    }

    /// Makes everything from `source` leave by `device`, even where the table has no gateway for it.
    fn add_table(&mut self, mut table: Table, number: u32, source: IpAddr, device: &str) {
        table.add(everywhere(source.is_ipv6()), None, device);
        self.routes.extend(table.routes);
        self.rules.push(Rule { selector: Selector::From(source), table: number });
    }

    /// What is left of a deleted load balancer.
    pub fn without(id: &Id, ports: &[Port]) -> Self {
        Self { namespace: namespace_name(id), retired: ports.iter().map(Device::of).collect(), ..Self::default() }
    }

    /// Just these ports, for looking at them or plugging them.
    pub fn of_ports(id: &Id, ports: &[Port]) -> Self {
        Self { namespace: namespace_name(id), devices: ports.iter().map(Device::of).collect(), ..Self::default() }
    }

    pub fn device(&self, inner: &str) -> Option<&Device> {
        self.devices.iter().find(|device| device.inner == inner)
    }

    /// The MAC of a veth's outer end, which marks it as this load balancer's from the moment it exists. It is a high
    /// one, because a Linux bridge takes the lowest of its ports' for its own.
    pub fn mark(&self, outer: &str) -> Mac {
        hashed_mac(0xfe, &format!("{} {outer}", self.namespace))
    }
}

/// Adds the devices and addresses that clash with none of those before them.
fn add_earlier_ports<'a>(devices: &mut Vec<Device>, ports: &'a [Port]) -> Vec<Earlier<'a>> {
    let mut earlier = Vec::new();
    for port in ports {
        let bare = Device { addresses: Vec::new(), is_leftover: true, ..Device::of(port) };
        let same = devices.iter().position(|device| device.outer == bare.outer);
        let has_its_mac = |device: &Device| device.mac == bare.mac && device.plug == bare.plug;
        if same.map_or(devices.iter().any(has_its_mac), |same| devices[same].plug != bare.plug) {
            continue;
        }
        let place = same.unwrap_or(devices.len());
        let has_room_for_ipv6 =
            devices.get(place).is_none_or(|device| device.mtu.is_none_or(|mtu| mtu >= LEAST_MTU_FOR_IPV6));
        for address in port.addresses.iter().filter(|address| address.cidr.is_ipv4() || has_room_for_ipv6) {
            let has_it = |device: &Device| device.all_addresses().any(|cidr| cidr.ip() == address.cidr.ip());
            let holder = devices.iter().position(has_it);
            if holder.is_none() {
                devices.extend((place == devices.len()).then(|| bare.clone()));
                devices[place].hold(address.cidr);
            }
            if holder.is_none_or(|holder| holder == place) {
                let is_floating = devices[place].floating.iter().any(|vip| vip.ip() == address.cidr.ip());
                devices[place].outgoing.extend(is_floating.then_some(address.cidr));
                earlier.push(Earlier { address, device: bare.inner.clone(), is_given_up: holder.is_none() });
            }
        }
    }
    earlier
}

/// Whether a member of both models was reached through a port, or from an address, that only the old one has.
pub fn reroutes_a_member(old: &Model, new: &Model) -> bool {
    let ips = |port: &Port| port.addresses.iter().map(|own| own.cidr.ip()).collect::<BTreeSet<_>>();
    let is_dropped = |port: &&Port| !new.instance.ports().any(|it| it.id == port.id && ips(it).is_superset(&ips(port)));
    let dropped: Vec<_> = old.instance.member_ports.iter().filter(is_dropped).map(|it| Device::of(it).inner).collect();
    if dropped.is_empty() {
        return false;
    }
    let routes = Layout::of(old).routes;
    let main = || routes.iter().filter(|route| route.table == MAIN_TABLE);
    let staying: BTreeSet<_> = new.load_balancer.members().map(Member::endpoint).collect();
    let mut in_both = old.load_balancer.members().filter(|member| staying.contains(&member.endpoint()));
    in_both.any(|member| route_to(main(), member.address).is_some_and(|route| dropped.contains(&route.device)))
}

/// Gives `ports` of the old model a host route to each member that only it has, since the new one's routes come first.
pub fn pin_routes_of_leaving_members(ports: &mut [Port], old: &Model, new: &Model) {
    let staying: BTreeSet<_> = new.load_balancer.members().map(|member| member.address).collect();
    let routes = Layout::of(old).routes;
    for member in old.load_balancer.members().map(|member| member.address).filter(|ip| !staying.contains(ip)) {
        let route = route_to(routes.iter().filter(|route| route.table == MAIN_TABLE), member);
        let Some(Route { gateway: Some(nexthop), device, .. }) = route else { continue };
        let on_device = ports.iter_mut().filter(|port| Device::of(port).inner == *device);
        let own = on_device.flat_map(|port| &mut port.addresses).find(|own| own.cidr.is_ipv6() == member.is_ipv6());
        if let Some(own) = own {
            own.host_routes.push(model::Route { destination: member.into(), nexthop: *nexthop });
        }
    }
}

impl Device {
    fn of(port: &Port) -> Self {
        let stem = port.stem();
        let is_internal = matches!(port.plug, Plug::OpenVswitch { veth: false, .. });
        let mut device = Self {
            port: port.id.clone(),
            inner: format!("{}{stem}", if is_internal { OUTER_PREFIX } else { VETH_PREFIX }),
            outer: format!("{OUTER_PREFIX}{stem}"),
            plug: port.plug.clone(),
            mac: port.mac,
            mtu: port.mtu,
            addresses: Vec::new(),
            floating: Vec::new(),
            outgoing: Vec::new(),
            is_leftover: false,
        };
        port.addresses.iter().for_each(|address| device.hold(address.cidr));
        device
    }

    fn hold(&mut self, cidr: IpNetwork) {
        if !self.addresses.contains(&cidr) {
            self.addresses.push(cidr);
        }
        self.add_link_local_for(cidr);
    }

    fn float(&mut self, cidr: IpNetwork) {
        self.floating.push(cidr);
        self.add_link_local_for(cidr);
    }

    fn add_link_local_for(&mut self, cidr: IpNetwork) {
        let own = IpNetwork::new(link_local(self.mac).into(), 64).ok();
        self.addresses.extend(own.filter(|own| cidr.is_ipv6() && !self.addresses.contains(own)));
    }

    pub fn all_addresses(&self) -> impl Iterator<Item = &IpNetwork> {
        self.addresses.iter().chain(&self.floating)
    }

    /// The bridge, if the agent attaches the port itself.
    pub fn bridge(&self) -> Option<&str> {
        self.plug.segment().map(|(bridge, _)| &**bridge)
    }

    pub fn has_ipv6(&self) -> bool {
        self.all_addresses().any(IpNetwork::is_ipv6)
    }

    /// A second port like this one under other names.
    pub fn double(&self) -> Self {
        let stem = &hex::encode(sha256(self.outer.as_bytes()))[..Port::STEM_LENGTH];
        let inner = format!("{}{stem}", if self.is_veth() { VETH_PREFIX } else { OUTER_PREFIX });
        Self { inner, outer: format!("{OUTER_PREFIX}{stem}"), ..self.clone() }
    }

    pub fn is_veth(&self) -> bool {
        self.inner != self.outer
    }

    pub fn is_on_switch(&self) -> bool {
        matches!(self.plug, Plug::OpenVswitch { .. })
    }
}

/// The name of the port's device in the namespace.
pub fn inner_name(port: &Port) -> String {
    Device::of(port).inner
}

/// Its name on the host and on the switch.
pub fn outer_name(port: &Port) -> String {
    Device::of(port).outer
}

pub fn is_link_local(address: IpAddr) -> bool {
    matches!(address, IpAddr::V6(address) if address.is_unicast_link_local())
}

/// The EUI-64 address, which is the one that the kernel would choose and that Neutron's port security admits.
pub fn link_local(Mac([a, b, c, d, e, f]): Mac) -> Ipv6Addr {
    [0xfe, 0x80, 0, 0, 0, 0, 0, 0, a ^ 2, b, c, 0xff, 0xfe, d, e, f].into()
}
