//! What a model and its members' health ask of UDP forwarding. Pure.

use std::collections::{BTreeMap, BTreeSet};
use std::net::{IpAddr, SocketAddr};

use ipnetwork::IpNetwork;

use super::conntrack::Flow;
use crate::model::{Algorithm, Check, Id, Listener, ListenerProtocol, LoadBalancer, Persistence, Pool};
use crate::net::vip_marks;

/// Octavia's default, in seconds.
const PERSISTENCE_TIMEOUT: u32 = 360;

#[derive(Debug, Default, PartialEq, Eq)]
pub struct Services {
    /// Each with the mark that sends its replies out by the VIP's port.
    pub vips: Vec<(IpAddr, u32)>,
    pub by_port: BTreeMap<u16, Service>,
    /// The members, and their monitors' ports, whose checks take silence for health.
    pub watched: BTreeSet<SocketAddr>,
    pub routers: BTreeSet<IpAddr>,
}

#[derive(Debug, PartialEq, Eq)]
pub struct Service {
    pub listener: Id,
    pub is_open: bool,
    /// Empty admits everyone.
    pub allowed: Vec<IpNetwork>,
    pub flow_limit: Option<u32>,
    pub pool: Option<Balancing>,
}

#[derive(Debug, PartialEq, Eq)]
pub struct Balancing {
    pub pool: Id,
    pub algorithm: Algorithm,
    pub stickiness: Option<Stickiness>,
    /// A sticky client's first member follows from a hash, whatever the algorithm.
    pub is_hashed: bool,
    /// The members that may have flows, each with its share of new ones. A draining member or idle backup has none.
    pub weights: BTreeMap<SocketAddr, u16>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Stickiness {
    pub seconds: u32,
    /// It groups the clients of its own address family.
    pub netmask: Option<IpAddr>,
}

pub fn udp_listeners(lb: &LoadBalancer) -> impl Iterator<Item = &Listener> {
    lb.listeners.iter().filter(|listener| listener.protocol == ListenerProtocol::Udp)
}

impl Services {
    pub fn of(lb: &LoadBalancer, down: &BTreeSet<Id>) -> Self {
        let service = |listener: &Listener| {
            let is_open = lb.admin_state_up && listener.admin_state_up;
            let pool = listener.default_pool.as_ref().and_then(|id| lb.pool(id));
            Service {
                listener: listener.id.clone(),
                is_open,
                allowed: listener.allowed_cidrs.clone(),
                flow_limit: listener.connection_limit,
                pool: pool.filter(|pool| is_open && pool.admin_state_up).map(|pool| Balancing::of(pool, down)),
            }
        };
        let by_port: BTreeMap<_, _> = udp_listeners(lb).map(|each| (each.port.get(), service(each))).collect();
        if by_port.is_empty() {
            return Self::default();
        }
        let is_watched = |pool: &&Pool| pool.enabled_monitor().is_some_and(|it| it.check == Check::UdpConnect);
        let members = lb.serving_pools().filter(is_watched).flat_map(|pool| &pool.members);
        Self {
            vips: vip_marks(lb).collect(),
            by_port,
            watched: members.flat_map(|member| [member.endpoint(), member.monitor_endpoint()]).collect(),
            routers: lb.vips.iter().flat_map(|vip| vip.routers()).collect(),
        }
    }

    /// Instances share no list of sticky clients, but all of them hash a client to the same member.
    pub fn shared(mut self) -> Self {
        let sticky = self.by_port.values_mut().flat_map(|it| &mut it.pool).filter(|pool| pool.stickiness.is_some());
        sticky.for_each(|pool| pool.is_hashed = true);
        self
    }

    pub fn is_empty(&self) -> bool {
        self.by_port.is_empty()
    }

    /// Whether a flow must be forgotten, so that its next packet meets the current rules. That includes one which began
    /// before its listener did, and would stay unforwarded for as long as its client kept trying.
    pub fn is_stale(&self, flow: &Flow) -> bool {
        let is_to_vip = self.vips.iter().any(|(vip, _)| *vip == flow.destination.ip());
        let service = self.by_port.get(&flow.destination.port()).filter(|service| is_to_vip && service.is_open);
        service.map_or(flow.is_forwarded(), |service| {
            let is_allowed = service.allowed.is_empty() || service.allowed.iter().any(|net| net.contains(flow.client));
            !(is_allowed && service.pool.as_ref().is_some_and(|pool| pool.weights.contains_key(&flow.responder)))
        })
    }
}

impl Balancing {
    fn of(pool: &Pool, down: &BTreeSet<Id>) -> Self {
        let alive = || pool.members.iter().filter(|member| member.admin_state_up && !down.contains(&member.id));
        // A VIP can use only the members of its own family, so each family falls back on its backups by itself.
        let primaries = alive().filter(|member| !member.backup && member.weight > 0);
        let served_families: BTreeSet<bool> = primaries.map(|member| member.address.is_ipv6()).collect();
        let weights = alive().filter_map(|member| {
            let is_standing_by = member.backup && served_families.contains(&member.address.is_ipv6());
            let keeps_flows = !(is_standing_by && pool.close_on_failback);
            keeps_flows.then(|| (member.endpoint(), if is_standing_by { 0 } else { member.weight }))
        });
        let stickiness = match pool.persistence {
            Some(Persistence::SourceIp { timeout, granularity }) => {
                Some(Stickiness { seconds: timeout.unwrap_or(PERSISTENCE_TIMEOUT), netmask: granularity })
            }
            _ => None,
        };
        Self {
            pool: pool.id.clone(),
            algorithm: pool.algorithm,
            stickiness,
            is_hashed: false,
            weights: weights.collect(),
        }
    }
}

#[cfg(test)]
pub mod tests {
    use super::*;
    use crate::model::PoolProtocol;
    use crate::model::example::{self, id};

    /// The example load balancer, with its listener and pool turned to UDP.
    pub fn udp_example() -> LoadBalancer {
        let mut lb = example::web();
        lb.listeners[0].protocol = ListenerProtocol::Udp;
        lb.pools[0].protocol = PoolProtocol::Udp;
        lb
    }

    fn weights(lb: &LoadBalancer, down: &[&str]) -> Vec<u16> {
        let services = Services::of(lb, &down.iter().map(|name| id(name)).collect());
        services.by_port[&80].pool.iter().flat_map(|pool| pool.weights.values().copied()).collect()
    }

    #[test]
    fn a_backup_serves_only_while_its_family_has_no_other_member() {
        let mut lb = udp_example();
        lb.pools[0].members[1].backup = true;
        assert_eq!(weights(&lb, &[]), [1, 0]);
        assert_eq!(weights(&lb, &["m1"]), [1]);
        lb.pools[0].members[0].weight = 0;
        assert_eq!(weights(&lb, &[]), [0, 1]);
        lb.pools[0].members[0].weight = 5;
        lb.pools[0].members[1].address = "2001:db8::22".parse().unwrap();
        assert_eq!(weights(&lb, &[]), [5, 1]);
    }

    #[test]
    fn a_flow_ends_only_when_its_member_listener_or_permission_does() {
        type Edit = fn(&mut LoadBalancer);
        let flow = Flow {
            client: "192.0.2.99".parse().unwrap(),
            destination: "192.0.2.10:80".parse().unwrap(),
            responder: example::member(1).endpoint(),
        };
        let cases: &[(&str, Edit, bool)] = &[
            ("nothing", |_| {}, false),
            ("draining", |lb| lb.pools[0].members[0].weight = 0, false),
            ("made a backup", |lb| lb.pools[0].members[0].backup = true, false),
            ("another removed", |lb| drop(lb.pools[0].members.pop()), false),
            ("removed", |lb| drop(lb.pools[0].members.remove(0)), true),
            ("disabled", |lb| lb.pools[0].members[0].admin_state_up = false, true),
            ("pool disabled", |lb| lb.pools[0].admin_state_up = false, true),
            ("listener closed", |lb| lb.listeners[0].admin_state_up = false, true),
            ("listener removed", |lb| lb.listeners.clear(), true),
            ("VIP changed", |lb| lb.vips[0].cidr = "192.0.2.11/24".parse().unwrap(), true),
            ("forbidden", |lb| lb.listeners[0].allowed_cidrs = vec!["192.0.2.0/26".parse().unwrap()], true),
        ];
        for (name, change, is_stale) in cases {
            let mut lb = udp_example();
            change(&mut lb);
            assert_eq!(Services::of(&lb, &BTreeSet::new()).is_stale(&flow), *is_stale, "{name}");
        }

        let services = Services::of(&udp_example(), &BTreeSet::new());
        assert!(services.is_stale(&Flow { responder: flow.destination, ..flow }), "older than its listener");
        assert!(!services.is_stale(&Flow { destination: flow.responder, ..flow }), "a probe of ours");
    }
}
