//! The changes that a plan is made of, and how they read in a log.

use std::collections::BTreeMap;
use std::fmt;
use std::net::IpAddr;

use ipnetwork::IpNetwork;

use super::routing::{Route, Rule};
use crate::model::Mac;

#[derive(Clone, Debug, PartialEq, Eq, derive_more::Display, derive_more::From)]
pub enum Step {
    Kernel(KernelStep),
    Switch(SwitchStep),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum KernelStep {
    RaiseLoopback,
    CreateVeth { inner: String, outer: String, mac: Mac, mark: Mac, mtu: u32 },
    MoveInside { name: String },
    ConfigureInner { name: String, mac: Mac, mtu: u32 },
    ConfigureOuter { name: String, mtu: u32, bridge: Option<(String, u32)> },
    KeepBridgeMac { name: String, mac: Mac },
    KeepBridgeMtu { name: String, mtu: u32 },
    DeleteInner { name: String },
    DeleteOuter { name: String },
    AddAddress { device: String, cidr: IpNetwork },
    RemoveAddress { device: String, cidr: IpNetwork },
    SetDeprecated { device: String, cidr: IpNetwork, is_deprecated: bool },
    AddRoute { route: Route, source: Option<IpAddr>, gateway_is_off_subnet: bool },
    RemoveRoute(Route),
    Accept(IpAddr),
    StopAccepting(IpAddr),
    AddRule(Rule),
    RemoveRule(Rule),
}

/// `veth` is the name of a pair's inner end. Without it, the port is an internal one.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum SwitchStep {
    Add { name: String, bridge: String, veth: Option<String>, tag: Option<u16>, ids: BTreeMap<String, String> },
    AwaitAttached { name: String },
    Tag { name: String, tag: Option<u16> },
    Label { name: String, ids: BTreeMap<String, String> },
    Remove { name: String, uuid: String },
}

impl Step {
    /// Whether neighbours may now hold a wrong idea of where an address is.
    pub fn calls_for_announcement(&self) -> bool {
        use KernelStep::{AddAddress, ConfigureInner, ConfigureOuter};
        matches!(
            self,
            Self::Kernel(AddAddress { .. } | ConfigureInner { .. } | ConfigureOuter { .. })
                | Self::Switch(SwitchStep::AwaitAttached { .. } | SwitchStep::Tag { .. })
        )
    }
}

impl fmt::Display for KernelStep {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::RaiseLoopback => write!(f, "bring up lo"),
            Self::CreateVeth { inner, outer, .. } => write!(f, "create the pair {inner} and {outer}"),
            Self::MoveInside { name } => write!(f, "move {name} into the namespace"),
            Self::ConfigureInner { name, mac, mtu } => write!(f, "bring up {name} with MAC {mac} and MTU {mtu}"),
            Self::ConfigureOuter { name, mtu, bridge: None } => write!(f, "bring up {name} with MTU {mtu}"),
            Self::ConfigureOuter { name, mtu, bridge: Some((bridge, _)) } => {
                write!(f, "bring up {name} on {bridge} with MTU {mtu}")
            }
            Self::KeepBridgeMac { name, mac } => write!(f, "keep {name} at MAC {mac}"),
            Self::KeepBridgeMtu { name, mtu } => write!(f, "keep {name} at MTU {mtu}"),
            Self::DeleteInner { name } => write!(f, "delete {name}"),
            Self::DeleteOuter { name } => write!(f, "delete {name} from the host"),
            Self::AddAddress { device, cidr } => write!(f, "add address {cidr} to {device}"),
            Self::RemoveAddress { device, cidr } => write!(f, "remove address {cidr} from {device}"),
            Self::SetDeprecated { cidr, is_deprecated: true, .. } => write!(f, "deprecate address {cidr}"),
            Self::SetDeprecated { cidr, .. } => write!(f, "prefer address {cidr} again"),
            Self::AddRoute { route, .. } => write!(f, "add route {route}"),
            Self::RemoveRoute(route) => write!(f, "remove route {route}"),
            Self::Accept(ip) => write!(f, "add a local route to {ip}"),
            Self::StopAccepting(ip) => write!(f, "remove the local route to {ip}"),
            Self::AddRule(rule) => write!(f, "add rule {rule}"),
            Self::RemoveRule(rule) => write!(f, "remove rule {rule}"),
        }
    }
}

impl fmt::Display for SwitchStep {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Add { name, bridge, .. } => write!(f, "add switch port {name} to {bridge}"),
            Self::AwaitAttached { name } => write!(f, "attach switch port {name}"),
            Self::Tag { name, tag: Some(tag) } => write!(f, "put switch port {name} on VLAN {tag}"),
            Self::Tag { name, tag: None } => write!(f, "take switch port {name} off its VLAN"),
            Self::Label { name, .. } => write!(f, "set the external ids of switch port {name}"),
            Self::Remove { name, .. } => write!(f, "remove switch port {name}"),
        }
    }
}
