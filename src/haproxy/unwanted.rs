//! Which servers must have no connections, under `close_on_failure` and `close_on_failback`. No I/O.

use std::collections::{BTreeMap, BTreeSet};

use super::config::names::pool_of;
use super::stats::{ServerStats, State};
use crate::model::{LoadBalancer, Member, Pool};

pub struct Unwanted<'a> {
    pub pool: &'a Pool,
    pub member: &'a Member,
    pub server: &'a ServerStats,
    /// The field that asks for it.
    pub reason: &'static str,
}

/// `servers` are those of the serving process. Each backend is judged by itself, since each has its own checks.
pub fn find<'a>(
    lb: &'a LoadBalancer,
    servers: &'a [ServerStats],
    is_dead: impl Fn(&Member, &ServerStats) -> bool,
) -> Vec<Unwanted<'a>> {
    let pools = lb.pools.iter().filter(|pool| pool.closes_connections());
    let members: BTreeMap<(&str, &str), _> =
        pools.flat_map(|pool| pool.members.iter().map(move |it| ((&*pool.id, &*it.id), (pool, it)))).collect();
    let known = || {
        servers.iter().filter_map(|server| Some((server, *members.get(&(pool_of(&server.backend), &*server.name))?)))
    };
    let primaries = known().filter(|(server, (_, it))| server.state == State::Up && !it.backup && it.weight > 0);
    let on_primaries: BTreeSet<_> = primaries.map(|(server, _)| &server.backend).collect();
    let judge = |(server, (pool, member)): (&'a ServerStats, (&'a Pool, &'a Member))| {
        let reason = if pool.close_on_failure && member.admin_state_up && is_dead(member, server) {
            "close_on_failure"
        } else if pool.close_on_failback && member.backup && on_primaries.contains(&server.backend) {
            "close_on_failback"
        } else {
            return None;
        };
        Some(Unwanted { pool, member, server, reason })
    };
    known().filter_map(judge).collect()
}
