//! What two files cannot share, such as an address on a bridge, belongs to the one that had it first.

use std::collections::{BTreeSet, HashMap};
use std::net::IpAddr;

use crate::engine::{Engine, View};
use crate::model::{DeviceName, Id, Mac, Model, Port, Vlan};
use crate::source::spec::Problem;

#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
enum Place {
    Address(Segment, IpAddr),
    /// Any number of files may route through an address, as long as none has it.
    Router(Segment, IpAddr),
    Mac(Segment, Mac),
    /// The part of a port's id that names its devices.
    Device(String),
}

type Segment = (DeviceName, Vlan);

impl Place {
    /// What nobody else may hold beside it.
    fn rivals(&self) -> Vec<Self> {
        match self {
            Self::Address(segment, ip) => vec![self.clone(), Self::Router(segment.clone(), *ip)],
            Self::Router(segment, ip) => vec![Self::Address(segment.clone(), *ip)],
            Self::Mac(..) | Self::Device(_) => vec![self.clone()],
        }
    }

    fn lost_to(&self, rival: &Self, holder: &Id) -> Problem {
        let (cause, remedy) = match (self, rival) {
            (Self::Router((bridge, _), ip), _) => (format!("the gateway {ip} on {bridge} belongs to"), "name a router"),
            (_, Self::Router((bridge, _), ip)) => {
                (format!("{ip} on {bridge} is a gateway of"), "choose another address")
            }
            (_, Self::Address((bridge, _), ip)) => {
                (format!("{ip} on {bridge} belongs to"), "choose another address, or free that one")
            }
            (_, Self::Mac((bridge, _), mac)) => {
                (format!("the MAC {mac} on {bridge} belongs to"), "change mac_address, or leave it out")
            }
            (_, Self::Device(stem)) => (format!("the device tap{stem} belongs to"), "rename one of the files"),
        };
        Problem::new(format!("{cause} the load balancer {holder}"), remedy)
    }
}

#[derive(Default)]
pub struct Claims {
    /// Any place but a router's has two holders only while two files swap.
    holders: HashMap<Place, Vec<Id>>,
    /// Sorted, as each list of holders is.
    held: HashMap<Id, Box<[Place]>>,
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
            place.rivals().iter().find_map(|rival| {
                let holder = self.holders.get(rival)?.iter().find(|it| *it != id && !self.yields_to(it, rival, id))?;
                Some((place.lost_to(rival, holder), holder.clone()))
            })
        });
        if let Some((problem, holder)) = conflict {
            self.waiting.insert(id.clone(), Wait { holder, wanted: places });
            return Err(problem);
        }
        self.waiting.remove(id);
        self.hold(id, places);
        Ok(())
    }

    /// Leaves `id` with the addresses of these ports. Returns the load balancers that may now get what they wait for.
    pub fn settle(&mut self, id: &Id, in_use: &[Port]) -> Vec<Id> {
        let (before, after) = (self.held.remove(id).unwrap_or_default(), places(in_use));
        let freed: Vec<_> = before.into_iter().filter(|place| !after.contains(place)).collect();
        for place in &freed {
            let Some(holders) = self.holders.get_mut(place) else { continue };
            holders.retain(|holder| holder != id);
            if holders.is_empty() {
                self.holders.remove(place);
            }
        }
        self.hold(id, after);
        let is_helped = |wait: &Wait| freed.iter().flat_map(Place::rivals).any(|place| wait.wanted.contains(&place));
        self.waiting.iter().filter(|(_, wait)| is_helped(wait)).map(|(waiter, _)| waiter.clone()).collect()
    }

    /// For a file that is gone or no longer readable.
    pub fn stop_waiting(&mut self, id: &Id) {
        self.waiting.remove(id);
    }

    fn hold(&mut self, id: &Id, mut places: BTreeSet<Place>) {
        for place in &places {
            let holders = self.holders.entry(place.clone()).or_insert_with(|| vec![id.clone()]);
            if let Err(at) = holders.binary_search(id) {
                holders.insert(at, id.clone());
            }
        }
        places.extend(self.held.remove(id).unwrap_or_default());
        if !places.is_empty() {
            self.held.insert(id.clone(), places.into_iter().collect());
        }
    }

    fn holds(&self, id: &Id, place: &Place) -> bool {
        self.held.get(id).is_some_and(|places| places.binary_search(place).is_ok())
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
        let Some((bridge, vlan)) = port.plug.segment() else { continue };
        let segment = || (bridge.clone(), vlan);
        places.extend([Place::Mac(segment(), port.mac), Place::Device(port.stem().to_owned())]);
        for own in &port.addresses {
            places.insert(Place::Address(segment(), own.cidr.ip()));
            places.extend(own.routers().map(|router| Place::Router(segment(), router)));
        }
    }
    places
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::Plug;
    use crate::model::example::{self, id};

    fn at(name: &str, host: u8) -> Model {
        let mut load_balancer = crate::model::LoadBalancer { id: id(name), ..example::web() };
        load_balancer.vips[0].cidr = format!("192.0.2.{host}/24").parse().unwrap();
        let mut model = example::model(load_balancer);
        (model.instance.vip_port.id, model.instance.vip_port.mac.0[5]) = (id(name), name.as_bytes()[0]);
        model
    }

    #[test]
    fn a_mac_a_device_and_a_gateway_are_not_taken_from_another_file() {
        let via = |mut model: Model, router: u8| {
            model.load_balancer.vips[0].gateway = Some([192, 0, 2, router].into());
            model
        };
        let mut claims = Claims::default();
        claims.claim(&via(at("a", 10), 1)).unwrap();
        let (mut same_mac, mut same_device) = (at("b", 11), at("b", 11));
        same_mac.instance.vip_port.mac = at("a", 10).instance.vip_port.mac;
        same_device.instance.vip_port.id = id("a");
        for (model, cause) in [
            (same_mac, "the MAC fa:16:3e:00:00:61 on br-lb belongs to"),
            (same_device, "the device tapa belongs to"),
            (via(at("b", 11), 10), "the gateway 192.0.2.10 on br-lb belongs to"),
            (at("b", 1), "192.0.2.1 on br-lb is a gateway of"),
        ] {
            assert_eq!(claims.claim(&model).unwrap_err().cause, format!("{cause} the load balancer a"));
        }
        assert_eq!(claims.settle(&id("a"), &via(at("a", 10), 2).ports_with_vips()), [id("b")]);
        claims.claim(&via(at("b", 1), 2)).unwrap();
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
