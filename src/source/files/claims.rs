//! One address on one bridge belongs to one file: the one that had it first.

use std::collections::{BTreeSet, HashMap};
use std::net::IpAddr;

use crate::engine::{Engine, View};
use crate::model::{DeviceName, Id, Model, Plug, Port, Vlan};
use crate::source::spec::Problem;

#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
struct Place {
    bridge: DeviceName,
    vlan: Vlan,
    address: IpAddr,
}

#[derive(Default)]
pub struct Claims {
    /// A place has two holders only while two files swap addresses.
    holders: HashMap<Place, BTreeSet<Id>>,
    held: HashMap<Id, BTreeSet<Place>>,
    waiting: HashMap<Id, Wait>,
}

struct Wait {
    holder: Id,
    wanted: BTreeSet<Place>,
}

impl Claims {
    /// The addresses that are in use.
    pub fn of(engine: &Engine) -> Self {
        let mut claims = Self::default();
        for view in engine.views() {
            claims.hold(&view.id, places(&ports_in_use(&view)));
        }
        claims
    }

    /// Adds the addresses of `wanted` to those that it holds, unless another load balancer has one of them.
    pub fn claim(&mut self, wanted: &Model) -> Result<(), Problem> {
        let (id, places) = (&wanted.load_balancer.id, places(&wanted.ports_with_vips()));
        let conflict = places.iter().filter(|place| !self.holds(id, place)).find_map(|place| {
            let holder = self.holders.get(place)?.iter().find(|holder| !self.yields_to(holder, place, id))?;
            Some((place.clone(), holder.clone()))
        });
        if let Some((Place { bridge, address, .. }, holder)) = conflict {
            let cause = format!("{address} on {bridge} belongs to the load balancer {holder}");
            self.waiting.insert(id.clone(), Wait { holder, wanted: places });
            return Err(Problem::new(cause, "choose another address, or free that one"));
        }
        self.waiting.remove(id);
        self.hold(id, places);
        Ok(())
    }

    /// Leaves `id` with the addresses of these ports. Returns the load balancers that may now get what they wait for.
    pub fn settle(&mut self, id: &Id, in_use: &[Port]) -> Vec<Id> {
        let (before, after) = (self.held.remove(id).unwrap_or_default(), places(in_use));
        let freed: Vec<_> = before.difference(&after).cloned().collect();
        for place in &freed {
            if self.holders.get_mut(place).is_some_and(|holders| holders.remove(id) && holders.is_empty()) {
                self.holders.remove(place);
            }
        }
        self.hold(id, after);
        let is_helped = |wait: &Wait| freed.iter().any(|place| wait.wanted.contains(place));
        self.waiting.iter().filter(|(_, wait)| is_helped(wait)).map(|(waiter, _)| waiter.clone()).collect()
    }

    /// For a file that is gone or no longer readable.
    pub fn stop_waiting(&mut self, id: &Id) {
        self.waiting.remove(id);
    }

    fn hold(&mut self, id: &Id, places: BTreeSet<Place>) {
        for place in places {
            self.holders.entry(place.clone()).or_default().insert(id.clone());
            self.held.entry(id.clone()).or_default().insert(place);
        }
    }

    fn holds(&self, id: &Id, place: &Place) -> bool {
        self.held.get(id).is_some_and(|places| places.contains(place))
    }

    /// Whether `holder` wants to give the place up and is itself waiting, perhaps through others, for `claimant`.
    fn yields_to(&self, holder: &Id, place: &Place, claimant: &Id) -> bool {
        let Some(wait) = self.waiting.get(holder).filter(|wait| !wait.wanted.contains(place)) else { return false };
        let chain = std::iter::successors(Some(wait), |wait| self.waiting.get(&wait.holder));
        chain.take(self.waiting.len()).any(|wait| wait.holder == *claimant)
    }
}

pub fn ports_in_use(view: &View) -> Vec<Port> {
    [view.model.as_deref().map(Model::ports_with_vips).unwrap_or_default(), view.leftover_ports.clone()].concat()
}

fn places(ports: &[Port]) -> BTreeSet<Place> {
    let mut places = BTreeSet::new();
    for port in ports {
        let (bridge, vlan) = match &port.plug {
            Plug::LinuxBridge { bridge: None } => continue,
            Plug::LinuxBridge { bridge: Some(bridge) } => (bridge, Vlan::Untagged),
            Plug::OpenVswitch { bridge, vlan, .. } => (bridge, *vlan),
        };
        places.extend(port.addresses.iter().map(|own| Place { bridge: bridge.clone(), vlan, address: own.cidr.ip() }));
    }
    places
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::example::{self, id};

    fn at(name: &str, host: u8) -> Model {
        let mut load_balancer = crate::model::LoadBalancer { id: id(name), ..example::web() };
        load_balancer.vips[0].cidr = format!("192.0.2.{host}/24").parse().unwrap();
        example::model(load_balancer)
    }

    #[test]
    fn an_address_passes_to_whoever_waits_once_it_is_no_longer_served() {
        let mut claims = Claims::default();
        claims.claim(&at("a", 1)).unwrap();
        assert_eq!(claims.claim(&at("b", 1)).unwrap_err().cause, "192.0.2.1 on br-lb belongs to the load balancer a");
        claims.claim(&at("a", 2)).unwrap();
        assert!(claims.claim(&at("b", 1)).is_err());
        assert_eq!(claims.settle(&id("a"), &at("a", 2).ports_with_vips()), [id("b")]);
        claims.claim(&at("b", 1)).unwrap();
    }

    #[test]
    fn another_bridge_is_another_place() {
        let (mut claims, mut elsewhere) = (Claims::default(), at("b", 1));
        elsewhere.instance.vip_port.plug = Plug::LinuxBridge { bridge: "br-other".parse().ok() };
        claims.claim(&at("a", 1)).unwrap();
        claims.claim(&elsewhere).unwrap();
    }

    #[test]
    fn two_files_can_swap_addresses() {
        let mut claims = Claims::default();
        claims.claim(&at("a", 1)).unwrap();
        claims.claim(&at("b", 2)).unwrap();
        assert!(claims.claim(&at("a", 2)).is_err());
        claims.claim(&at("b", 1)).unwrap();
        assert_eq!(claims.settle(&id("b"), &at("b", 1).ports_with_vips()), [id("a")]);
        claims.claim(&at("a", 2)).unwrap();
    }
}
