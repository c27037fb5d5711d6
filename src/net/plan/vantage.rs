//! Which addresses must be probed for before they are claimed, and from where.

use anyhow::{Result, ensure};
use ipnetwork::IpNetwork;

use super::bridge::{linux_bridge, require_up};
use super::first_tag;
use crate::net::layout::{Device, Layout, is_link_local};
use crate::net::observed::{Link, Observed};

pub struct Question {
    pub bridge: String,
    pub addresses: Vec<IpNetwork>,
    pub vantage: Vantage,
}

pub enum Vantage {
    /// The host's own device of a Linux bridge. It forwards already, and nothing has to be built.
    Bridge,
    /// A device in the namespace, since only a port reaches a VLAN of Open vSwitch.
    Port(String),
    /// The same, but it must be plugged first.
    NewPort(Device),
}

pub fn questions(layout: &Layout, observed: &Observed) -> Result<Vec<Question>> {
    let mut questions = Vec::new();
    for device in &layout.devices {
        let Some((bridge, vlan)) = device.plug.segment() else { continue };
        let inner = observed.inner_ends(&device.outer).next();
        let is_on_its_vlan = observed.switch_port(&device.outer).is_none_or(|port| port.tag == first_tag(vlan));
        let in_place = inner.filter(|_| is_on_its_vlan);
        let is_held = |cidr: &IpNetwork| {
            let mut same = observed.addresses.iter().filter(|held| held.cidr.ip() == cidr.ip());
            same.any(|held| in_place.is_some_and(|link| link.name == held.device))
        };
        let mut addresses = device.addresses.clone();
        addresses.retain(|cidr| !is_link_local(cidr.ip()) && !is_held(cidr));
        // The port leads into a namespace that has lost its name, where the load balancer itself would answer.
        let is_marked = |outer: &Link| outer.mac == Some(layout.mark(&device.outer));
        if addresses.is_empty() || (inner.is_none() && observed.outer(&device.outer).is_some_and(is_marked)) {
            continue;
        }
        let vantage = match (linux_bridge(device, observed)?, in_place) {
            (Some(link), _) => {
                require_up(link)?;
                let is_learning = observed.bridges.get(&link.name).is_some_and(|it| it.others_are_learning);
                ensure!(
                    !is_learning,
                    "waiting for the spanning tree of {bridge}, to ask if {} is free",
                    addresses[0].ip()
                );
                Vantage::Bridge
            }
            (None, Some(link)) if link.is_up && observed.switch_port(&device.outer).is_some() => {
                Vantage::Port(link.name.clone())
            }
            // The port must go on serving its old VLAN meanwhile.
            (None, _) if inner.is_some() => Vantage::NewPort(device.double()),
            (None, _) => Vantage::NewPort(device.clone()),
        };
        questions.push(Question { bridge: bridge.to_string(), addresses, vantage });
    }
    Ok(questions)
}
