//! This host's instance of a load balancer: its ports, its own addresses and its peers.

use std::net::IpAddr;

use serde::{Deserialize, Serialize};

use super::fault::Judge;
use super::{Address, DeviceName, HostName, Id, LoadBalancer, Mac, Member, keywords};

/// Of one load balancer. Each has a VRRP priority of its own.
pub const MOST_INSTANCES: usize = 8;

keywords!(
    /// It is observed, never ordered.
    Role { Active = "active", Standby = "standby", Fault = "fault" }
);

/// How an instance with peers stands towards the VIPs.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Standing {
    /// It waits to hear an active peer, since its port may not be wired yet, and is then the last to take over.
    Joining,
    #[default]
    Willing,
    /// It hands them over, as on a host that drains.
    Leaving,
}

impl Standing {
    fn is_willing(&self) -> bool {
        *self == Self::Willing
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Instance {
    /// On the VIPs' network. It needs no address of its own unless the instance has peers.
    pub vip_port: Port,
    /// Ports on members' networks. They carry no listener.
    pub member_ports: Vec<Port>,
    /// The other instances. Only an instance with no peers always holds the VIPs.
    pub peers: Vec<Peer>,
    /// Its own host, if the source names each instance's.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub host: Option<HostName>,
    #[serde(default, skip_serializing_if = "Standing::is_willing")]
    pub standing: Standing,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Peer {
    pub host: HostName,
    /// On the VIPs' network. VRRP and stick tables go to it.
    pub address: IpAddr,
    /// Of the other family, where the peer takes the rest of its connections after a handover.
    pub second_address: Option<IpAddr>,
    /// Only where it does not follow from the address.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub mac: Option<Mac>,
    /// The source has dropped it, but it still runs, and would take the VIPs if it heard nothing.
    pub is_former: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Port {
    /// Its first 11 characters name the devices, so they are unique on a host and hold no `:`.
    pub id: Id,
    pub plug: Plug,
    pub mac: Mac,
    /// Without one, a port that the agent attaches itself has its bridge's.
    pub mtu: Option<u32>,
    /// The instance's own addresses, which are never VIPs.
    pub addresses: Vec<Address>,
}

/// How a port is wired to its network.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Plug {
    /// A veth pair. Without a bridge, an L2 agent attaches the outer end.
    LinuxBridge { bridge: Option<DeviceName> },
    /// An internal port, or a veth pair.
    OpenVswitch { bridge: DeviceName, vlan: Vlan, veth: bool },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Vlan {
    Untagged,
    Tag(u16),
    /// An L2 agent chooses the tag once it sees the port.
    ByL2Agent,
}

impl Instance {
    pub fn alone(vip_port: Port, member_ports: Vec<Port>) -> Self {
        Self { vip_port, member_ports, peers: Vec::new(), host: None, standing: Standing::Willing }
    }

    /// The address by which its peers know it. `None` if it has no peer.
    pub fn address_among_peers(&self) -> Option<IpAddr> {
        self.vip_port.addresses.first().filter(|_| !self.peers.is_empty()).map(|own| own.cidr.ip())
    }

    /// A standby has no VIP to connect from.
    pub(super) fn check_among_peers(&self, judge: &mut Judge, lb: &LoadBalancer) {
        let Some(own) = self.address_among_peers() else {
            return judge.require(self.peers.is_empty(), "instances", "an instance needs an address of its own");
        };
        let is_like = |peer: &Peer| peer.address.is_ipv4() == own.is_ipv4() && peer.address != own;
        judge.require(self.peers.iter().all(is_like), "instances", "each needs its own address, all of one family");
        // The kernel drops a device's IPv4 routes with its last IPv4 address.
        let has_ipv4 = self.vip_port.addresses.iter().any(|own| own.cidr.is_ipv4());
        let reason = "an IPv4 VIP needs an IPv4 address for each instance; add one to additional_addresses";
        judge.require(has_ipv4 || lb.vip_addresses().all(|vip| vip.is_ipv6()), "instances", reason);
        // Neutron gives an instance an address beside each VIP, so it reaches no less with peers than without.
        if self.vip_port.plug.is_wired_by_l2_agent() {
            return;
        }

        let subnets = || self.ports().flat_map(|port| &port.addresses).map(|own| own.cidr);
        let lacks_source = |ip: &IpAddr| match lb.vips.iter().any(|vip| vip.cidr.contains(*ip)) {
            true => !subnets().any(|subnet| subnet.contains(*ip)),
            false => !subnets().any(|subnet| subnet.is_ipv4() == ip.is_ipv4()),
        };
        let ends = |member: &Member| [member.address, member.monitor_endpoint().ip()];
        if let Some(ip) = lb.members().flat_map(ends).find(lacks_source) {
            let reason = format_args!("no own address reaches the member {ip}; add one to each additional_addresses");
            judge.require(false, "instances", reason);
        }
    }

    /// The VIP port, then the member ports.
    pub fn ports(&self) -> impl Iterator<Item = &Port> {
        std::iter::once(&self.vip_port).chain(&self.member_ports)
    }

    pub fn ports_mut(&mut self) -> impl Iterator<Item = &mut Port> {
        std::iter::once(&mut self.vip_port).chain(&mut self.member_ports)
    }
}

impl Plug {
    /// Whether another program finishes the wiring, some time after the port appears.
    pub fn is_wired_by_l2_agent(&self) -> bool {
        matches!(self, Self::LinuxBridge { bridge: None } | Self::OpenVswitch { vlan: Vlan::ByL2Agent, .. })
    }

    /// The bridge and VLAN, if the agent attaches the port itself.
    pub fn segment(&self) -> Option<(&DeviceName, Vlan)> {
        match self {
            Self::LinuxBridge { bridge } => Some((bridge.as_ref()?, Vlan::Untagged)),
            Self::OpenVswitch { vlan: Vlan::ByL2Agent, .. } => None,
            Self::OpenVswitch { bridge, vlan, .. } => Some((bridge, *vlan)),
        }
    }
}

impl Port {
    pub const STEM_LENGTH: usize = 11;

    /// The part of its id that names its devices.
    pub fn stem(&self) -> &str {
        self.id.get(..Self::STEM_LENGTH).unwrap_or(&self.id)
    }

    pub(super) fn check(&self, judge: &mut Judge, field: &'static str) {
        judge.require(!self.addresses.is_empty(), field, "the port has no address");
        let least_mtu = if self.addresses.iter().any(|address| address.cidr.is_ipv6()) { 1280 } else { 68 };
        let mtu_fits = self.mtu.is_none_or(|mtu| (least_mtu..=65535).contains(&mtu));
        judge.require(mtu_fits, field, format_args!("mtu must be from {least_mtu} to 65535"));
        if let Plug::OpenVswitch { vlan: Vlan::Tag(tag), .. } = self.plug {
            judge.require((1..=4094).contains(&tag), field, "vlan must be from 1 to 4094");
        }
        self.addresses.iter().for_each(|address| address.check(judge, field));
    }
}
