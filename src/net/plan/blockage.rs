//! Why a port carries no traffic, where no step of the agent's would help.

use super::bridge::{linux_bridge, require_up};
use crate::net::layout::{Device, Layout};
use crate::net::observed::{Observed, PortState};

pub struct Blockage {
    pub is_of_vips: bool,
    /// A port that was plugged a moment ago looks the same.
    pub may_pass: bool,
    pub cause: String,
}

/// Only of the ports that the agent attaches itself. One that waits for an L2 agent cannot be told from a broken one.
pub fn blockages(layout: &Layout, observed: &Observed) -> Vec<Blockage> {
    let of = |(place, device): (usize, &Device)| {
        let (may_pass, cause) = blockage(device, observed)?;
        let whose = if place == 0 { "the VIP's port" } else { "a member network's port" };
        Some(Blockage { is_of_vips: place == 0, may_pass, cause: format!("{whose} carries no traffic: {cause}") })
    };
    layout.devices.iter().enumerate().filter(|(_, device)| !device.is_leftover).filter_map(of).collect()
}

fn blockage(device: &Device, observed: &Observed) -> Option<(bool, String)> {
    let (bridge, port) = (device.bridge()?, &device.outer);
    let outer = observed.outer(port);
    let is_attached = match linux_bridge(device, observed) {
        Err(cause) => return Some((false, cause.to_string())),
        Ok(Some(link)) if let Err(cause) = require_up(link) => return Some((false, cause.to_string())),
        Ok(Some(link)) => outer.is_some_and(|outer| outer.bridge == Some(link.index)),
        Ok(None) => observed.switch_failure.is_some() || observed.switch_port(port).is_some(),
    };
    let Some(inner) = observed.inner(&device.inner).filter(|_| is_attached) else {
        return Some((false, format!("{port} is not on {bridge}")));
    };
    let cause = match outer.and_then(|outer| outer.port_state) {
        _ if !inner.has_carrier && device.is_on_switch() => {
            format!("{port} on {bridge} has no carrier; check that ovs-vswitchd runs")
        }
        _ if !inner.has_carrier => format!("{port} on {bridge} has no carrier"),
        Some(PortState::Disabled) => format!("{port} is disabled on {bridge}; see `bridge link show dev {port}`"),
        Some(PortState::Blocking) => format!("the spanning tree of {bridge} blocks {port}"),
        Some(PortState::Learning | PortState::Forwarding) | None => return None,
    };
    Some((true, cause))
}
