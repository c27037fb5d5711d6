//! What the engine shows of a load balancer.

use std::collections::{BTreeMap, BTreeSet};
use std::net::SocketAddr;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::model::{
    self, Carriers, Counters, Id, LoadBalancer, MemberHealth, Method, Model, OperatingStatus, Peer, Port, Refusal,
    Role, Statuses,
};
use crate::small_map::SmallMap;
use crate::store::{Change, HealthChange};

#[derive(Clone, Debug)]
pub struct View {
    pub id: Id,
    /// The last good model. `None` before the first, and for what the Python agent left.
    pub model: Option<Arc<Model>>,
    /// The objects of the source's last draft that are not served as written.
    pub refusals: Vec<Refusal>,
    pub carriers: Carriers,
    /// Why the last change failed, why haproxy does not run, or what is wrong with the network.
    pub host_error: Option<String>,
    /// Where this host falls short of the model, although it serves.
    pub host_warnings: Vec<String>,
    pub remarks: Remarks,
    /// Ports as earlier models had them, which stay until the connections that may use them have ended.
    pub leftover_ports: Vec<Port>,
    pub members: Arc<SmallMap<Id, MemberHealth>>,
    pub health_changes: BTreeMap<Id, HealthChange>,
    /// Totals by listener. They never fall.
    pub listeners: SmallMap<Id, Counters>,
    /// The sum of all listeners, deleted ones included.
    pub total: Counters,
    pub last_change: Option<Change>,
    /// `None` unless it is built and has peers.
    pub pair: Option<PairView>,
    /// How often it has taken the VIPs from a peer.
    pub takeovers: u64,
}

#[derive(Clone, Debug)]
pub struct PairView {
    pub role: Role,
    pub peers: Vec<PeerView>,
    /// It has the VIPs, but no neighbour answers it.
    pub is_isolated: bool,
}

#[derive(Clone, Debug)]
pub struct PeerView {
    pub peer: Peer,
    /// `None` unless its agent has lately said so, and likewise the next.
    pub role: Option<Role>,
    pub has_same_version: Option<bool>,
    /// It reaches no member at all.
    pub is_blind: bool,
    /// It reaches no member of a pool in which this instance does.
    pub misses_a_pool: bool,
    /// Its source has dropped one of its peers, which may be this instance.
    pub has_former_peer: bool,
    /// Its haproxy is connected, but carries no report.
    pub lacks_agent: bool,
    /// It has been removed, or has long been out of touch.
    pub has_gone: bool,
}

impl PairView {
    /// How many instances are known to have this role, this one included.
    pub fn count(&self, role: Role) -> usize {
        usize::from(self.role == role) + self.peers.iter().filter(|peer| peer.role == Some(role)).count()
    }

    /// What an operator should know of the instances together.
    pub fn warnings(&self) -> Vec<String> {
        let mut warnings = Vec::new();
        warnings.extend((self.count(Role::Standby) == 0).then(|| "it has no standby".to_owned()));
        let isolated = "no router or member answers this instance, so its host may be cut off";
        warnings.extend(self.is_isolated.then(|| isolated.to_owned()));
        for view @ PeerView { peer: Peer { host, address, is_former, .. }, .. } in &self.peers {
            let state = match view.role {
                Some(Role::Active) if self.role == Role::Active => Some("has the VIPs too"),
                Some(Role::Fault) => Some("cannot serve"),
                Some(Role::Standby) if view.misses_a_pool && view.is_blind => Some("reaches no member"),
                Some(Role::Standby) if view.misses_a_pool => Some("has a pool in which it reaches no member"),
                Some(_) => None,
                None if view.lacks_agent => Some("is there, but its agent is silent"),
                None => Some("does not answer"),
            };
            let version = match view.has_same_version {
                _ if *is_former => Some("has another version of the file, and stays a peer while it runs"),
                Some(false) => Some("has another version of the file or its certificates"),
                _ => None,
            };
            warnings.extend(state.into_iter().chain(version).map(|what| format!("{host} at {address} {what}")));
        }
        warnings
    }
}

/// What the source has to say about a load balancer.
#[derive(Clone, Debug, Default)]
pub struct Remarks {
    /// Why it is not as it should be, such as a broken file. This lists the id even if nothing was ever built.
    pub error: Option<String>,
    /// Something that an operator should know although it serves.
    pub warning: Option<String>,
    /// Which version of its input the source worked from.
    pub revision: Option<String>,
}

impl View {
    /// Whether its namespace exists. After a reboot it does not, until the source applies a model.
    pub fn is_built(&self) -> bool {
        self.carriers.is_built
    }

    pub fn load_balancer(&self) -> Option<&LoadBalancer> {
        self.model.as_deref().map(|model| &model.load_balancer)
    }

    /// A lone instance is active while it can serve.
    pub fn role(&self) -> Role {
        let Carriers { is_built, haproxy_serves, is_cut_off, .. } = self.carriers;
        let serves =
            self.load_balancer().is_some_and(|lb| is_built && !is_cut_off && (haproxy_serves || !lb.needs_haproxy()));
        self.pair.as_ref().map_or(if serves { Role::Active } else { Role::Fault }, |pair| pair.role)
    }

    pub fn error(&self) -> Option<&str> {
        self.remarks.error.as_deref().or(self.host_error.as_deref())
    }

    /// The operating status of each object of the model.
    pub fn statuses(&self) -> Statuses {
        self.statuses_with(OperatingStatus::Error)
    }

    /// The same, with another status for a listener with no pool and a pool with no member.
    pub fn statuses_with(&self, if_empty: OperatingStatus) -> Statuses {
        self.load_balancer().map(|lb| model::roll_up(lb, &self.members, &self.carriers, if_empty)).unwrap_or_default()
    }
}

/// What a change would do.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Plan {
    /// The differences between the models, then the steps on the network.
    pub steps: Vec<String>,
    pub method: Method,
    /// Why it needs a reload.
    pub reason: Option<String>,
}

/// How much some members are in use.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Usage {
    pub members: BTreeSet<SocketAddr>,
    /// Connections and UDP flows.
    pub open: u64,
    /// Those of the members that can still get new ones.
    pub in_service: BTreeSet<SocketAddr>,
}
