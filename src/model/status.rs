//! What is observed of a load balancer, and how health rolls up from members.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use super::{Id, Kind, ListenerProtocol, LoadBalancer, Member, ObjectRef, keywords};
use crate::small_map::SmallMap;

keywords!(OperatingStatus {
    Online = "ONLINE",
    Draining = "DRAINING",
    Offline = "OFFLINE",
    Degraded = "DEGRADED",
    Error = "ERROR",
    NoMonitor = "NO_MONITOR",
});

keywords!(
    /// How a change reached the traffic, from the least disturbing to the most.
    Method { Unchanged = "unchanged", Live = "live", Reload = "reload", Start = "start", Stop = "stop" }
);

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Counters {
    /// The one gauge; the rest only grow.
    pub active_connections: u64,
    pub total_connections: u64,
    pub bytes_in: u64,
    pub bytes_out: u64,
    pub request_errors: u64,
}

impl Counters {
    /// Combines each counter that only grows with its like in `other`. The gauge stays as it is here.
    pub fn zip_totals(self, other: Self, combine: fn(u64, u64) -> u64) -> Self {
        Self {
            active_connections: self.active_connections,
            total_connections: combine(self.total_connections, other.total_connections),
            bytes_in: combine(self.bytes_in, other.bytes_in),
            bytes_out: combine(self.bytes_out, other.bytes_out),
            request_errors: combine(self.request_errors, other.request_errors),
        }
    }
}

impl std::ops::AddAssign for Counters {
    fn add_assign(&mut self, other: Self) {
        let active_connections = self.active_connections.saturating_add(other.active_connections);
        *self = Self { active_connections, ..self.zip_totals(other, u64::saturating_add) };
    }
}

/// What haproxy or a probe knows of a member.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct MemberHealth {
    /// It gets no traffic.
    pub down: bool,
    /// It is down only because it has joined its pool and its first check has not ended.
    pub is_untried: bool,
    /// The last check's result, in words.
    pub last_check: Option<String>,
    /// How often haproxy has taken it out, and how long ago it last took it out or let it in.
    pub falls: u64,
    pub seconds_since_change: u32,
    /// Since the current haproxy started. Active connections include those of replaced processes.
    pub traffic: Counters,
}

/// How the parts that carry the traffic are.
#[derive(Clone, Debug, Default)]
pub struct Carriers {
    /// Whether its namespace exists.
    pub is_built: bool,
    /// It runs, answers and has descriptors left.
    pub haproxy_serves: bool,
    /// The VIPs' port carries no traffic.
    pub is_cut_off: bool,
    /// A port, an address or a UDP rule is not as it should be, and cannot be put right.
    pub is_impaired: bool,
    /// The pools in which lately no request has reached a member.
    pub failing_pools: BTreeSet<Id>,
    /// Those that are disabled in the model only because a policy or rule was refused.
    pub closed_listeners: BTreeSet<Id>,
}

pub type Statuses = BTreeMap<ObjectRef, OperatingStatus>;

/// The operating status of every object. Nothing that can serve no new client is ONLINE, except that `if_empty` is the
/// status of a listener with no pool and of a pool with no member.
pub fn roll_up(
    lb: &LoadBalancer,
    health: &SmallMap<Id, MemberHealth>,
    carriers: &Carriers,
    if_empty: OperatingStatus,
) -> Statuses {
    use OperatingStatus::{Degraded, Error, NoMonitor, Offline, Online};
    let switch = |on: bool| if on { Online } else { Offline };
    let serving: BTreeSet<&Id> = lb.serving_pools().map(|pool| &pool.id).collect();
    let mut statuses = Statuses::new();

    for pool in &lb.pools {
        let in_use = serving.contains(&pool.id);
        let monitored = pool.enabled_monitor().is_some();
        let status_of = |member: &Member| member_status(member, monitored, in_use, health.get(&member.id));
        statuses.extend(pool.members.iter().map(|member| (Kind::Member.of(&member.id), status_of(member))));
        statuses.extend(pool.monitor.iter().map(|monitor| (Kind::Monitor.of(&monitor.id), switch(monitored))));
        let is_untried = |member: &Member| health.get(&member.id).is_some_and(|health| health.is_untried);
        let takes_clients = pool.members.iter().any(|member| matches!(status_of(member), Online | NoMonitor));
        let status = if !in_use {
            Offline
        } else if pool.members.is_empty() {
            if_empty
        } else if takes_clients && !carriers.failing_pools.contains(&pool.id) {
            combine(pool.members.iter().map(status_of))
        } else if !takes_clients && pool.members.iter().any(|it| it.admin_state_up && it.weight > 0 && is_untried(it)) {
            Degraded
        } else {
            Error
        };
        statuses.insert(Kind::Pool.of(&pool.id), status);
    }

    let mut of_listeners = Vec::new();
    for listener in &lb.listeners {
        for policy in &listener.policies {
            statuses.insert(Kind::Policy.of(&policy.id), switch(policy.admin_state_up));
            statuses.extend(policy.rules.iter().map(|rule| (Kind::Rule.of(&rule.id), switch(rule.admin_state_up))));
        }
        let is_carried =
            if listener.protocol == ListenerProtocol::Udp { carriers.is_built } else { carriers.haproxy_serves };
        let status =
            if lb.admin_state_up && !listener.admin_state_up && carriers.closed_listeners.contains(&listener.id) {
                Error
            } else if !(lb.admin_state_up && listener.admin_state_up) {
                Offline
            } else if !is_carried || carriers.is_cut_off {
                Error
            } else if listener.pool_ids().next().is_none() {
                let answers_itself = listener.protocol == ListenerProtocol::Prometheus
                    || listener.https_redirect.is_some()
                    || listener.policies.iter().any(|policy| policy.admin_state_up);
                if answers_itself { Online } else { if_empty }
            } else {
                // What is sent to a disabled pool gets no member.
                let of_pool =
                    |pool| statuses.get(&Kind::Pool.of(pool)).copied().filter(|it| *it != Offline).unwrap_or(Error);
                // The redirect serves whatever becomes of the pools.
                combine(listener.pool_ids().map(of_pool).chain(listener.https_redirect.map(|_| Online)))
            };
        let status = if status == Online && carriers.is_impaired { Degraded } else { status };
        of_listeners.push(status);
        statuses.insert(Kind::Listener.of(&listener.id), status);
    }

    let status = if lb.admin_state_up { combine(of_listeners.into_iter()) } else { Offline };
    statuses.insert(Kind::LoadBalancer.of(&lb.id), status);
    statuses
}

fn member_status(member: &Member, monitored: bool, in_use: bool, health: Option<&MemberHealth>) -> OperatingStatus {
    if !member.admin_state_up || (monitored && (!in_use || health.is_some_and(|health| health.is_untried))) {
        OperatingStatus::Offline
    } else if monitored && health.is_some_and(|health| health.down) {
        OperatingStatus::Error
    } else if member.weight == 0 {
        OperatingStatus::Draining
    } else if monitored {
        OperatingStatus::Online
    } else {
        OperatingStatus::NoMonitor
    }
}

/// A parent is in ERROR when all its enabled children are, and DEGRADED when some are unwell.
fn combine(children: impl Iterator<Item = OperatingStatus>) -> OperatingStatus {
    use OperatingStatus::{Degraded, Error, Offline, Online};
    let enabled = children.filter(|status| *status != Offline).map(|status| match status {
        Error | Degraded => status,
        _ => Online,
    });
    enabled.reduce(|one, other| if one == other { one } else { Degraded }).unwrap_or(Online)
}

#[cfg(test)]
mod tests {
    use super::OperatingStatus::*;
    use super::*;
    use crate::model::example::{self, id};

    /// The statuses of the first member, the pool, the listener and the load balancer.
    fn chain(lb: &LoadBalancer, down: &[&str], haproxy_serves: bool) -> [OperatingStatus; 4] {
        let health = down.iter().map(|name| (id(name), MemberHealth { down: true, ..Default::default() })).collect();
        let statuses = roll_up(lb, &health, &Carriers { haproxy_serves, ..Carriers::default() }, Error);
        [(Kind::Member, "m1"), (Kind::Pool, "web"), (Kind::Listener, "http"), (Kind::LoadBalancer, "lb")]
            .map(|(kind, name)| statuses[&kind.of(&id(name))])
    }

    #[test]
    fn health_rolls_up_from_members() {
        let mut lb = example::web();
        assert_eq!(chain(&lb, &[], true), [NoMonitor, Online, Online, Online]);
        assert_eq!(chain(&lb, &[], false), [NoMonitor, Online, Error, Error]);
        lb.pools[0].monitor = Some(example::tcp_monitor());
        assert_eq!(chain(&lb, &["m1"], true), [Error, Degraded, Degraded, Degraded]);
        assert_eq!(chain(&lb, &["m1", "m2"], true), [Error, Error, Error, Error]);
        lb.pools[0].members[0].weight = 0;
        assert_eq!(chain(&lb, &[], true), [Draining, Online, Online, Online]);
        lb.pools[0].members[0].admin_state_up = false;
        assert_eq!(chain(&lb, &["m2"], true), [Offline, Error, Error, Error]);
    }

    #[test]
    fn nothing_that_can_serve_no_new_client_is_online() {
        type Edit = fn(&mut LoadBalancer, &mut Carriers);
        // The load balancer's status on the host, and in Octavia's API.
        let cases: &[(&str, Edit, [OperatingStatus; 2])] = &[
            ("as it is", |_, _| {}, [Online; 2]),
            ("no weight", |lb, _| lb.pools[0].members.iter_mut().for_each(|it| it.weight = 0), [Error; 2]),
            (
                "all disabled",
                |lb, _| lb.pools[0].members.iter_mut().for_each(|it| it.admin_state_up = false),
                [Error; 2],
            ),
            ("a disabled pool", |lb, _| lb.pools[0].admin_state_up = false, [Error; 2]),
            ("all unreachable", |_, carriers| carriers.failing_pools = [id("web")].into(), [Error; 2]),
            ("a broken network", |_, carriers| carriers.is_impaired = true, [Degraded; 2]),
            ("cut off", |_, carriers| carriers.is_cut_off = true, [Error; 2]),
            ("UDP, not built", |lb, _| lb.listeners[0].protocol = ListenerProtocol::Udp, [Error; 2]),
            ("no member", |lb, _| lb.pools[0].members.clear(), [Error, Online]),
            ("no pool", |lb, _| lb.listeners[0].default_pool = None, [Error, Online]),
        ];
        for (case, edit, expected) in cases {
            let (mut lb, mut carriers) = (example::web(), Carriers { haproxy_serves: true, ..Carriers::default() });
            edit(&mut lb, &mut carriers);
            let status =
                |if_empty| roll_up(&lb, &SmallMap::default(), &carriers, if_empty)[&Kind::LoadBalancer.of(&lb.id)];
            assert_eq!([Error, Online].map(status), *expected, "{case}");
        }
    }

    #[test]
    fn a_pool_is_not_online_before_any_member_has_been_checked() {
        let mut lb = example::web();
        lb.pools[0].monitor = Some(example::tcp_monitor());
        let untried = MemberHealth { down: true, is_untried: true, ..Default::default() };
        let carriers = Carriers { haproxy_serves: true, ..Carriers::default() };
        let statuses =
            roll_up(&lb, &[(id("m1"), untried.clone()), (id("m2"), untried)].into_iter().collect(), &carriers, Error);
        assert_eq!(
            [Kind::Member.of(&id("m1")), Kind::LoadBalancer.of(&lb.id)].map(|it| statuses[&it]),
            [Offline, Degraded]
        );
    }

    #[test]
    fn what_takes_no_traffic_is_offline() {
        let mut lb = example::web();
        lb.listeners[0].admin_state_up = false;
        assert_eq!(chain(&lb, &[], false), [NoMonitor, Offline, Offline, Online]);
        lb.admin_state_up = false;
        assert_eq!(chain(&lb, &[], false), [NoMonitor, Offline, Offline, Offline]);
    }
}
