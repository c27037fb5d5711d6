//! Instances that join and leave, while a new file has reached only some of their hosts. Pure.

use std::net::IpAddr;

use crate::engine::{PeerView, View};
use crate::model::{Model, Peer, Printable, Role};
use crate::source::spec::{Problem, Route};

/// Whether a file has no `instances`, or one for this host.
pub fn is_for(model: &Model, host: &str) -> bool {
    model.instance.host.as_ref().is_none_or(|own| own.eq_ignore_ascii_case(host))
}

pub struct Parting {
    /// The addresses of the instances that the file lists.
    pub successors: Vec<IpAddr>,
    pub problem: Problem,
}

/// For a model that is another host's.
pub fn parting(Model { instance, .. }: &Model, host: &str) -> Parting {
    let hosts = instance.host.iter().chain(instance.peers.iter().map(|peer| &peer.host));
    let hosts = hosts.map(ToString::to_string).collect::<Vec<_>>().join(", ");
    let cause = format!("this host, {}, is not among {hosts}", Printable(host));
    let problem = Problem::new(cause, "add it, correct the `host` setting, or delete the file here");
    let first = instance.vip_port.addresses.first().map(|own| own.cidr.ip());
    Parting {
        successors: first.into_iter().chain(instance.peers.iter().map(|peer| peer.address)).collect(),
        problem: problem.in_field(&Route::default().field("instances")),
    }
}

/// An instance that is no longer listed serves on until one that is can, so that a misspelt name stops nothing.
pub fn may_leave(view: &View, successors: &[IpAddr]) -> bool {
    let can_serve = |it: &PeerView| it.role == Some(Role::Active) || (it.role == Some(Role::Standby) && !it.is_blind);
    let mut peers = view.pair.iter().flat_map(|pair| &pair.peers);
    peers.any(|it| successors.contains(&it.peer.address) && can_serve(it))
}

/// A peer that the file has dropped stays one for as long as it runs. If there is no other, the instance keeps its own
/// address too.
pub fn with_former_peers(mut model: Model, view: Option<&View>) -> Model {
    let Some((served, pair)) = view.and_then(|view| view.model.as_ref().zip(view.pair.as_ref())) else { return model };
    let (old, new) = (&served.instance, &mut model.instance);
    let own = new.vip_port.addresses.first().map(|own| own.cidr.ip());
    let is_dropped = |peer: &Peer| Some(peer.address) != own && new.peers.iter().all(|it| it.address != peer.address);
    let running = pair.peers.iter().filter(|it| !it.has_gone && is_dropped(&it.peer));
    let former: Vec<_> = running.map(|it| Peer { is_former: true, ..it.peer.clone() }).collect();
    let shares_subnet = |peer: &Peer| model.load_balancer.vips.iter().any(|vip| vip.cidr.contains(peer.address));
    if former.is_empty() || new.vip_port.plug != old.vip_port.plug || !former.iter().all(shares_subnet) {
        return model;
    }
    let mut kept = new.clone();
    if own.is_none() {
        (kept.vip_port.addresses, kept.vip_port.mac) = (old.vip_port.addresses.clone(), old.vip_port.mac);
    }
    kept.peers.extend(former);
    kept.peers.sort_by_key(|peer| peer.address);
    Model { instance: kept, ..model }
}

pub fn has_lost_a_former_peer(view: &View) -> bool {
    view.pair.iter().flat_map(|pair| &pair.peers).any(|it| it.peer.is_former && it.has_gone)
}
