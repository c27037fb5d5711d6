//! From what is wanted and what is there to the steps between them. Pure.
//!
//! The plan does not foresee all that the kernel does by the way, such as dropping routes with an address. Its caller
//! looks and plans again until nothing is left.

mod blockage;
mod bridge;
#[cfg(test)]
mod tests;
mod vantage;

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Result, bail, ensure};
use ipnetwork::IpNetwork;

pub use self::blockage::{Blockage, blockages};
pub use self::bridge::check_fit;
pub use self::vantage::{Question, Vantage, questions};
use super::layout::{Device, Layout, OUTER_PREFIX, is_link_local};
use super::observed::{HeldAddress, Link, Observed, SwitchPort};
use super::ovs::{DEAD_VLAN, OWNER_KEY};
use super::routing::{Route, subnet};
use super::step::{KernelStep, Step, SwitchStep};
use crate::model::{Plug, Vlan};

pub fn plan(layout: &Layout, observed: &Observed) -> Result<Vec<Step>> {
    let layout = &without_lost_leftovers(layout, observed);
    let mut planner = Planner { layout, observed, steps: Vec::new(), kept: BTreeSet::new() };
    let mut names = observed.port_names(layout);
    names.extend(observed.switch_ports.iter().map(|port| port.name.clone()));
    for name in names.iter().filter(|name| layout.devices.iter().all(|device| device.outer != **name)) {
        planner.unplug(name)?;
    }
    if !layout.devices.is_empty() && !observed.inner("lo").is_some_and(|link| link.is_up) {
        planner.push(KernelStep::RaiseLoopback);
    }
    for device in &layout.devices {
        if device.is_leftover { _ = planner.kept.insert(&device.inner) } else { planner.plug(device)? }
    }
    if !layout.devices.is_empty() {
        layout.accepted.difference(&observed.accepted).for_each(|ip| planner.push(KernelStep::Accept(*ip)));
        planner.addresses();
        planner.routes_and_rules();
        observed.accepted.difference(&layout.accepted).for_each(|ip| planner.push(KernelStep::StopAccepting(*ip)));
    }
    Ok(planner.steps)
}

/// Plugs the layout's ports without their addresses, and leaves everything else as it is.
pub fn plug_only(layout: &Layout, observed: &Observed) -> Result<Vec<Step>> {
    let mut planner = Planner { layout, observed, steps: Vec::new(), kept: BTreeSet::new() };
    layout.devices.iter().try_for_each(|device| planner.plug(device))?;
    Ok(planner.steps)
}

fn without_lost_leftovers(layout: &Layout, observed: &Observed) -> Layout {
    let mut layout = layout.clone();
    let is_lost =
        |device: &mut Device| device.is_leftover && !observed.inner(&device.inner).is_some_and(|link| link.is_up);
    for lost in layout.devices.extract_if(.., is_lost) {
        layout.routes.retain(|route| route.device != lost.inner);
    }
    layout
}

struct Planner<'a> {
    layout: &'a Layout,
    observed: &'a Observed,
    steps: Vec<Step>,
    /// The devices in the namespace that stay, and so keep their addresses and routes.
    kept: BTreeSet<&'a str>,
}

impl<'a> Planner<'a> {
    fn push(&mut self, step: impl Into<Step>) {
        self.steps.push(step.into());
    }

    fn require_switch(&self) -> Result<()> {
        self.observed.switch_failure.as_ref().map_or(Ok(()), |failure| bail!("{failure}"))
    }

    /// The Python agent leaves no mark, but gives the id of the Neutron port that the name was made from.
    fn owns_switch_port(&self, port: &SwitchPort) -> bool {
        match (port.external_ids.get(OWNER_KEY), port.external_ids.get("iface-id")) {
            (Some(owner), _) => *owner == self.layout.namespace,
            (None, Some(id)) => port.name.strip_prefix(OUTER_PREFIX).is_some_and(|stem| id.starts_with(stem)),
            (None, None) => false,
        }
    }

    fn owns_outer(&self, link: &Link) -> bool {
        if link.kind != "veth" {
            let port = self.observed.switch_port(&link.name);
            return port.is_some_and(|port| port.is_internal && self.owns_switch_port(port));
        }
        let known = self.layout.devices.iter().chain(&self.layout.retired).find(|device| device.outer == link.name);
        link.mac == Some(self.layout.mark(&link.name))
            || self.observed.inner_ends(&link.name).any(|inner| inner.is_peer_of(link))
            // The Python agent's, leading into a namespace that has lost its name.
            || (known.is_some_and(|device| device.plug.is_wired_by_l2_agent()) && link.peer.is_some())
    }

    /// Removes whatever there is of ours under this name. The switch port goes first, because the device is the only
    /// sign that there may be one.
    fn unplug(&mut self, name: &str) -> Result<()> {
        let inner_ends: Vec<&Link> = self.observed.inner_ends(name).collect();
        if inner_ends.iter().any(|link| link.is_on_switch()) {
            self.require_switch()?;
        }
        if let Some(port) = self.observed.switch_port(name).filter(|port| self.owns_switch_port(port)) {
            self.push(SwitchStep::Remove { name: name.to_owned(), uuid: port.uuid.clone() });
        }
        let known = self.layout.devices.iter().chain(&self.layout.retired).find(|device| device.outer == name);
        if let Some(outer) = self.observed.outer(name).filter(|outer| self.owns_outer(outer))
            && known.is_none_or(|device| device.bridge().is_some())
        {
            self.steps.extend(bridge::before_leaving(outer, self.observed).map(Step::from));
        }
        for link in &inner_ends {
            self.push(KernelStep::DeleteInner { name: link.name.clone() });
        }
        let is_left = |outer: &Link| self.owns_outer(outer) && !inner_ends.iter().any(|inner| inner.is_peer_of(outer));
        if self.observed.outer(name).is_some_and(is_left) {
            self.push(KernelStep::DeleteOuter { name: name.to_owned() });
        }
        Ok(())
    }

    fn plug(&mut self, device: &'a Device) -> Result<()> {
        let name = &device.outer;
        let (inner, outer) = (self.observed.inner(&device.inner), self.observed.outer(name));
        let port = self.observed.switch_port(name);
        if device.is_on_switch() && (inner.is_none() || (!device.is_veth() && outer.is_some())) {
            self.require_switch()?;
        }
        ensure!(outer.is_none_or(|link| self.owns_outer(link)), "the host has a device {name} that is not ours");
        ensure!(port.is_none_or(|port| self.owns_switch_port(port)), "the switch has a port {name} that is not ours");
        if device.is_veth() { self.plug_veth(device, inner, outer) } else { self.plug_internal(device, inner, outer) }
    }

    fn plug_veth(&mut self, device: &'a Device, inner: Option<&Link>, outer: Option<&Link>) -> Result<()> {
        let bridge = bridge::linux_bridge(device, self.observed)?;
        let (name, mtu) = (device.outer.clone(), bridge::outer_mtu(device, self.observed));
        let is_on_other_plug = |inner: &Link, outer: &Link| match device.is_on_switch() {
            true => outer.bridge.is_some(),
            false => inner.is_on_switch(),
        };
        let pair = inner.zip(outer).filter(|(inner, outer)| inner.is_peer_of(outer) && !is_on_other_plug(inner, outer));
        if pair.is_some() {
            self.kept.insert(&device.inner);
        } else {
            self.unplug(&name)?;
            let (inner, mark) = (device.inner.clone(), self.layout.mark(&name));
            self.push(KernelStep::CreateVeth { inner, outer: name.clone(), mac: device.mac, mark, mtu });
        }
        let is_bridged = |outer: &Link| bridge.is_none_or(|bridge| outer.bridge == Some(bridge.index));
        if let Some(bridge) = bridge.filter(|_| !pair.is_some_and(|(_, outer)| is_bridged(outer))) {
            let steps = bridge::before_joining(bridge, self.layout.mark(&name), self.observed);
            self.steps.extend(steps.map(Step::from));
        }
        if !pair.is_some_and(|(_, outer)| outer.is_up && outer.mtu == mtu && is_bridged(outer)) {
            let bridge = bridge.map(|bridge| (bridge.name.clone(), bridge.index));
            self.push(KernelStep::ConfigureOuter { name: name.clone(), mtu, bridge });
        }
        self.configure_inner(device, pair.map(|(inner, _)| inner));

        if device.is_on_switch() && self.observed.switch_failure.is_none() {
            match self.observed.switch_port(&name).filter(|_| pair.is_some()) {
                Some(port) if fits(port, device) && port.number.is_none_or(|number| number >= 0) => {
                    self.keep_switch_port(device, port);
                }
                Some(port) => {
                    self.push(SwitchStep::Remove { name, uuid: port.uuid.clone() });
                    self.add_switch_port(device);
                }
                None => self.add_switch_port(device),
            }
        }
        Ok(())
    }

    /// ovs-vswitchd makes an internal port's device on the host, and makes it there again if it loses track of it.
    fn plug_internal(&mut self, device: &'a Device, inner: Option<&Link>, outer: Option<&Link>) -> Result<()> {
        let name = device.outer.clone();
        let port = self.observed.switch_port(&name).filter(|port| fits(port, device));
        let is_attached = |inner: &Link| match port {
            Some(port) => inner.has_carrier || port.number.is_none_or(|number| number >= 0),
            None => self.observed.switch_failure.is_some(),
        };
        if outer.is_none() && inner.is_some_and(is_attached) {
            self.kept.insert(&device.inner);
            if let Some(port) = port {
                self.keep_switch_port(device, port);
            }
            self.configure_inner(device, inner);
            return Ok(());
        }
        match port.filter(|port| outer.is_some() || port.number.is_none()) {
            Some(port) => {
                if inner.is_some() {
                    self.push(KernelStep::DeleteInner { name: name.clone() });
                }
                self.keep_switch_port(device, port);
            }
            None => {
                self.unplug(&name)?;
                self.add_switch_port(device);
            }
        }
        self.push(KernelStep::MoveInside { name });
        self.configure_inner(device, None);
        Ok(())
    }

    fn configure_inner(&mut self, device: &Device, link: Option<&Link>) {
        let mtu = bridge::inner_mtu(device, self.observed);
        if !link.is_some_and(|link| link.is_up && link.mac == Some(device.mac) && link.mtu == mtu) {
            self.push(KernelStep::ConfigureInner { name: device.inner.clone(), mac: device.mac, mtu });
        }
    }

    fn add_switch_port(&mut self, device: &Device) {
        let Plug::OpenVswitch { bridge, vlan, veth } = &device.plug else { return };
        let mut ids = neutron_ids(device);
        ids.insert("iface-status".into(), "active".into());
        ids.insert(OWNER_KEY.into(), self.layout.namespace.clone());
        let (name, tag) = (device.outer.clone(), first_tag(*vlan));
        let veth = veth.then(|| device.inner.clone());
        self.push(SwitchStep::Add { name: name.clone(), bridge: bridge.to_string(), veth, tag, ids });
        self.push(SwitchStep::AwaitAttached { name });
    }

    fn keep_switch_port(&mut self, device: &Device, port: &SwitchPort) {
        let Plug::OpenVswitch { vlan, .. } = device.plug else { return };
        let name = || port.name.clone();
        if vlan != Vlan::ByL2Agent && port.tag != first_tag(vlan) {
            self.push(SwitchStep::Tag { name: name(), tag: first_tag(vlan) });
        }
        let ids = neutron_ids(device);
        if ids.iter().any(|(key, value)| port.external_ids.get(key) != Some(value)) {
            self.push(SwitchStep::Label { name: name(), ids });
        }
        if port.number.is_none() {
            self.push(SwitchStep::AwaitAttached { name: name() });
        }
    }

    /// Adds before it removes, because the kernel drops a device's routes with its last address.
    fn addresses(&mut self) {
        let held: Vec<_> = self.observed.addresses.iter().filter(|held| self.kept.contains(&*held.device)).collect();
        let mut surplus = held.clone();
        surplus.retain(|held| {
            let is_unwanted = |device: &Device| {
                let is_keepaliveds = held.is_floating && !device.floating.is_empty();
                !is_keepaliveds && !device.addresses.contains(&held.cidr) && !device.outgoing.contains(&held.cidr)
            };
            !held.is_automatic && self.layout.device(&held.device).is_some_and(is_unwanted)
        });
        let removal = |held: &HeldAddress| KernelStep::RemoveAddress { device: held.device.clone(), cidr: held.cidr };
        for device in &self.layout.devices {
            for &cidr in &device.addresses {
                let present = held.iter().find(|held| held.device == device.inner && held.cidr == cidr);
                if present.is_none() {
                    // A device cannot have one IPv6 address with two prefix lengths.
                    let in_the_way = surplus.extract_if(.., |held| cidr.is_ipv6() && held.cidr.ip() == cidr.ip());
                    in_the_way.for_each(|held| self.push(removal(held)));
                    self.push(KernelStep::AddAddress { device: device.inner.clone(), cidr });
                }
                let is_deprecated = self.layout.deprecated.contains(&cidr);
                if is_deprecated != present.is_some_and(|held| held.is_deprecated) {
                    self.push(KernelStep::SetDeprecated { device: device.inner.clone(), cidr, is_deprecated });
                }
            }
        }
        surplus.into_iter().for_each(|held| self.push(removal(held)));
    }

    /// A table is filled before a rule leads to it and emptied after, and a new route replaces the old in one go.
    fn routes_and_rules(&mut self) {
        let (layout, observed) = (self.layout, self.observed);
        let held: BTreeSet<&Route> = observed.routes.iter().filter(|held| self.kept.contains(&*held.device)).collect();
        let slot = |route: &Route| (route.table, route.destination, route.metric);
        let mut replaced = BTreeSet::new();
        for route in layout.routes.iter().filter(|route| !held.contains(route)) {
            let own = layout.device(&route.device).map_or(&[][..], |device| &device.addresses);
            let is_in_subnet = |cidr: &IpNetwork| subnet(*cidr) == route.destination;
            let mut source = None;
            if !route.is_connected() {
                replaced.insert(slot(route));
            } else if own.iter().any(is_in_subnet) {
                // The kernel lists a subnet's primary address first.
                let on_device = observed.addresses.iter().filter(|held| held.device == route.device);
                let primary = on_device.map(|held| held.cidr).find(is_in_subnet);
                let is_kept = |cidr: &IpNetwork| self.kept.contains(&*route.device) && own.contains(cidr);
                // Otherwise the route comes with an address that this plan adds or promotes.
                let Some(primary) = primary.filter(is_kept) else { continue };
                source = primary.is_ipv4().then(|| primary.ip());
            }
            let is_off_subnet = |gateway| !is_link_local(gateway) && !own.iter().any(|cidr| cidr.contains(gateway));
            let gateway_is_off_subnet = route.gateway.is_some_and(is_off_subnet);
            self.push(KernelStep::AddRoute { route: route.clone(), source, gateway_is_off_subnet });
        }
        for rule in layout.rules.iter().filter(|rule| !observed.rules.contains(rule)) {
            self.push(KernelStep::AddRule(*rule));
        }
        for rule in observed.rules.iter().filter(|rule| !layout.rules.contains(rule)) {
            self.push(KernelStep::RemoveRule(*rule));
        }
        let wanted: BTreeSet<&Route> = layout.routes.iter().collect();
        let is_the_kernels = |route: &Route| {
            let mut addresses = observed.addresses.iter().filter(|held| held.device == route.device);
            route.is_connected()
                && (is_link_local(route.destination.ip())
                    || addresses.any(|held| subnet(held.cidr) == route.destination))
        };
        for route in held.difference(&wanted).filter(|route| !is_the_kernels(route) && !replaced.contains(&slot(route)))
        {
            self.push(KernelStep::RemoveRoute((*route).clone()));
        }
    }
}

fn first_tag(vlan: Vlan) -> Option<u16> {
    match vlan {
        Vlan::Untagged => None,
        Vlan::Tag(tag) => Some(tag),
        Vlan::ByL2Agent => Some(DEAD_VLAN),
    }
}

fn fits(port: &SwitchPort, device: &Device) -> bool {
    let Plug::OpenVswitch { bridge, veth, .. } = &device.plug else { return false };
    port.bridge == **bridge && port.is_internal != *veth
}

/// How Neutron's L2 agent recognises a port.
fn neutron_ids(device: &Device) -> BTreeMap<String, String> {
    [("iface-id".into(), device.port.to_string()), ("attached-mac".into(), device.mac.to_string())].into()
}
