//! What is observed of a load balancer, and how health rolls up from members.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use super::{Id, Kind, ListenerProtocol, LoadBalancer, Member, ObjectRef, keywords};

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
    /// Since the current haproxy started.
    pub traffic: Counters,
}

pub type Statuses = BTreeMap<ObjectRef, OperatingStatus>;

/// The operating status of every object, with Octavia's meanings.
pub fn roll_up(lb: &LoadBalancer, health: &BTreeMap<Id, MemberHealth>, haproxy_serves: bool) -> Statuses {
    use OperatingStatus::{Error, Offline, Online};
    let switch = |on: bool| if on { Online } else { Offline };
    let serving: BTreeSet<&Id> = lb.serving_pools().map(|pool| &pool.id).collect();
    let mut statuses = Statuses::new();

    for pool in &lb.pools {
        let in_use = serving.contains(&pool.id);
        let monitored = pool.enabled_monitor().is_some();
        let status_of = |member: &Member| member_status(member, monitored, in_use, health.get(&member.id));
        statuses.extend(pool.members.iter().map(|member| (Kind::Member.of(&member.id), status_of(member))));
        statuses.extend(pool.monitor.iter().map(|monitor| (Kind::Monitor.of(&monitor.id), switch(monitored))));
        let awaits_checks = pool.members.iter().all(|member| status_of(member) == Offline)
            && pool.members.iter().any(|member| health.get(&member.id).is_some_and(|health| health.is_untried));
        let status = match in_use {
            false => Offline,
            true if awaits_checks => OperatingStatus::Degraded,
            true => combine(pool.members.iter().map(status_of)),
        };
        statuses.insert(Kind::Pool.of(&pool.id), status);
    }

    let mut of_listeners = Vec::new();
    for listener in &lb.listeners {
        for policy in &listener.policies {
            statuses.insert(Kind::Policy.of(&policy.id), switch(policy.admin_state_up));
            statuses.extend(policy.rules.iter().map(|rule| (Kind::Rule.of(&rule.id), switch(rule.admin_state_up))));
        }
        let status = if !(lb.admin_state_up && listener.admin_state_up) {
            Offline
        } else if !haproxy_serves && listener.protocol != ListenerProtocol::Udp {
            Error
        } else {
            combine(listener.pool_ids().filter_map(|pool| statuses.get(&Kind::Pool.of(pool)).copied()))
        };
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
        let statuses = roll_up(lb, &health, haproxy_serves);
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
    fn a_pool_is_not_online_before_any_member_has_been_checked() {
        let mut lb = example::web();
        lb.pools[0].monitor = Some(example::tcp_monitor());
        let untried = MemberHealth { down: true, is_untried: true, ..Default::default() };
        let statuses = roll_up(&lb, &[(id("m1"), untried.clone()), (id("m2"), untried)].into(), true);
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
