//! What the kernel and the switch show of one load balancer.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use ipnetwork::IpNetwork;

use super::layout::{Layout, OUTER_PREFIX, VETH_PREFIX};
use super::routing::{Route, Rule};
use crate::model::Mac;

/// The alias of a veth's inner end while its outer end is on Open vSwitch. Nothing else in the kernel tells.
pub const ON_SWITCH_ALIAS: &str = "on Open vSwitch";

#[derive(Clone, Debug, Default)]
pub struct Observed {
    pub inside: Vec<Link>,
    /// Those of the host's devices that have a name of interest, and the Linux bridges that they are on.
    pub outside: Vec<Link>,
    /// Those that the layout's ports are to be attached to, by name.
    pub bridges: BTreeMap<String, Bridge>,
    pub addresses: Vec<HeldAddress>,
    pub routes: BTreeSet<Route>,
    pub rules: BTreeSet<Rule>,
    /// The addresses that a route of ours makes local.
    pub accepted: BTreeSet<IpAddr>,
    pub switch_ports: Vec<SwitchPort>,
    /// Why `switch_ports` says nothing, when the switch was asked and gave no answer.
    pub switch_failure: Option<String>,
}

#[derive(Clone, Debug, Default)]
pub struct Link {
    pub index: u32,
    pub name: String,
    /// The driver, such as `veth` or `bridge`.
    pub kind: String,
    pub alias: String,
    pub mac: Option<Mac>,
    pub mtu: u32,
    pub is_up: bool,
    pub has_carrier: bool,
    /// The kernel has noticed the carrier, which can take a second. It drops frames until then.
    pub is_running: bool,
    /// For a Linux bridge. Without one, it takes the lowest of its ports'.
    pub has_own_mac: bool,
    /// For a port of a Linux bridge.
    pub port_state: Option<PortState>,
    /// The index of the other end of a veth, if that is in another namespace.
    pub peer: Option<u32>,
    pub bridge: Option<u32>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PortState {
    Disabled,
    /// The spanning tree is about to let it forward.
    Learning,
    Forwarding,
    Blocking,
}

/// A bridge of either kind. Unless it was given an MTU, it has the least of its ports'.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Bridge {
    pub mtu: u32,
    pub is_empty: bool,
    /// Among the ports that are no load balancer's.
    pub least_mtu_of_others: Option<u32>,
    pub others_are_learning: bool,
}

#[derive(Clone, Debug)]
pub struct HeldAddress {
    pub device: String,
    pub cidr: IpNetwork,
    /// The kernel made it, as it does in a namespace of the Python agent.
    pub is_automatic: bool,
    pub is_deprecated: bool,
    /// keepalived added it. It alone adds addresses without their subnets' routes.
    pub is_floating: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct SwitchPort {
    pub uuid: String,
    pub name: String,
    pub bridge: String,
    pub is_internal: bool,
    pub tag: Option<u16>,
    pub external_ids: BTreeMap<String, String>,
    /// Absent until ovs-vswitchd has looked at the port, and negative if it could not attach it.
    pub number: Option<i64>,
}

impl Link {
    /// For a device in the namespace that is named as one of our ports, its name on the host and on the switch.
    pub fn outer_name(&self) -> Option<String> {
        let prefix = match self.kind.as_str() {
            "veth" => VETH_PREFIX,
            "openvswitch" | "tun" => OUTER_PREFIX,
            _ => return None,
        };
        self.name.strip_prefix(prefix).map(|stem| format!("{OUTER_PREFIX}{stem}"))
    }

    /// For one of our ports in the namespace.
    pub fn is_on_switch(&self) -> bool {
        self.kind != "veth" || self.alias == ON_SWITCH_ALIAS
    }

    pub fn is_peer_of(&self, other: &Self) -> bool {
        self.peer == Some(other.index) && other.peer == Some(self.index)
    }
}

impl Observed {
    pub fn inner(&self, name: &str) -> Option<&Link> {
        self.inside.iter().find(|link| link.name == name)
    }

    pub fn outer(&self, name: &str) -> Option<&Link> {
        self.outside.iter().find(|link| link.name == name)
    }

    /// The devices in the namespace that belong to the port with this outer name.
    pub fn inner_ends(&self, outer: &str) -> impl Iterator<Item = &Link> {
        self.inside.iter().filter(move |link| link.outer_name().as_deref() == Some(outer))
    }

    pub fn switch_port(&self, name: &str) -> Option<&SwitchPort> {
        self.switch_ports.iter().find(|port| port.name == name)
    }

    /// The outer names of the ports that are wanted, retired or in the namespace.
    pub fn port_names(&self, layout: &Layout) -> BTreeSet<String> {
        let known = layout.devices.iter().chain(&layout.retired).map(|device| device.outer.clone());
        known.chain(self.inside.iter().filter_map(Link::outer_name)).collect()
    }

    /// The names to look for among the host's devices.
    pub fn host_names(&self, layout: &Layout) -> BTreeSet<String> {
        let mut names = self.port_names(layout);
        names.extend(layout.devices.iter().filter_map(|device| device.bridge().map(str::to_owned)));
        names
    }

    /// A load balancer that has nothing to do with Open vSwitch never waits for it.
    pub fn involves_switch(&self, layout: &Layout) -> bool {
        layout.devices.iter().chain(&layout.retired).any(|device| device.is_on_switch())
            || self.inside.iter().any(|link| link.outer_name().is_some() && link.is_on_switch())
    }
}
