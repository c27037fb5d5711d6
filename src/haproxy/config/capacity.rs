//! How many connections each listener may have, so that none can take another's descriptors.
//!
//! haproxy sets aside memory for every descriptor as it starts. So a listener with no limit starts small, and is
//! reloaded at its full size once it is busy. The configuration notes which is the case, for any agent to read back.

use std::collections::{BTreeMap, BTreeSet};

use serde::Serialize;

use super::Site;
use super::names::{self, Backend, Mode};
use crate::model::{Id, Listener, LoadBalancer};

/// What a listener with no limit starts with.
const FIRST_CONNECTIONS: u64 = 2_000;
/// An HTTP/2 connection carries many requests at once, and each may need a connection to a member.
const MOST_EXTRA_REQUESTS: u64 = 2_500;
/// haproxy's default for one HTTP/2 connection.
const REQUESTS_PER_CONNECTION: u64 = 100;
/// Pollers, their pipes and the runtime socket's clients, for the largest number of threads.
const SPARE_DESCRIPTORS: u64 = 256;
/// A spliced answer holds a pipe only while its client is behind, and is copied if none is free.
const CONNECTIONS_PER_PIPE: u64 = 16;
/// Linux makes a user's pipes tiny once there are 1,024.
const MOST_PIPES: u64 = 512;
/// haproxy counts descriptors in an `int`.
const MOST_CONNECTIONS: u64 = 1_000_000;

const GROWS_AT: &str = "# Connections at which it grows: ";
const HAS_GROWN: &str = "# It has grown.";

pub(super) struct Capacity<'a> {
    pub rooms: BTreeMap<&'a Id, Room>,
    pub connections: u64,
    /// Beyond two for each connection, and those that haproxy counts for itself.
    pub extra_descriptors: u64,
    /// Each has two more descriptors.
    pub pipes: u64,
}

#[derive(Clone, Serialize)]
pub(super) struct Room {
    connections: u64,
    /// In progress at once, on an HTTP listener.
    requests: u64,
    /// A comment that `growth` reads.
    note: Option<String>,
}

impl<'a> Capacity<'a> {
    /// `of_unlimited` is the full size of a listener with no limit.
    pub fn new(
        lb: &'a LoadBalancer,
        backends: &[Backend],
        site: &Site,
        of_unlimited: u64,
        warnings: &mut Vec<String>,
    ) -> Self {
        let listeners: Vec<&Listener> = names::frontends(lb).collect();
        let shared = lb.tuning.max_connections.map(u64::from);
        let can_grow = |listener| limit(listener).or(shared).is_none() && of_unlimited > FIRST_CONNECTIONS;
        let is_small = |listener| can_grow(listener) && !site.busy_listeners.contains(&*listener.id);
        let wish = |listener| match limit(listener).or(shared) {
            Some(limit) => limit,
            None if is_small(listener) => FIRST_CONNECTIONS,
            None => of_unlimited,
        };
        let wishes: Vec<u64> = listeners.iter().map(|listener| wish(listener)).collect();

        let extra = |(listener, wish): (&&Listener, &u64)| match Mode::of(listener) {
            Mode::Http => MOST_EXTRA_REQUESTS.min(wish * REQUESTS_PER_CONNECTION),
            Mode::Tcp => 0,
        };
        let extra_requests =
            separate(&Vec::from_iter(listeners.iter().zip(&wishes).map(extra)), site.max_descriptors / 4);
        let checks = room_for_checks(backends, site);
        let extra_descriptors = checks + extra_requests.iter().sum::<u64>();
        let wanted = shared.unwrap_or(wishes.iter().sum()).max(1);
        let pipes = (wanted / CONNECTIONS_PER_PIPE).clamp(16, MOST_PIPES).min(site.max_descriptors.div_ceil(128));
        // haproxy itself adds one for each socket, and for each check that it starts with.
        let sockets = (listeners.len() * lb.vips.len()) as u64;
        let reserved = SPARE_DESCRIPTORS + sockets + checks + extra_descriptors + 2 * pipes;
        let possible = (site.max_descriptors.saturating_sub(reserved) / 2).clamp(1, MOST_CONNECTIONS);

        let connections = wanted.min(possible);
        let sizes = if shared.is_some() { overlapping(&wishes, connections) } else { separate(&wishes, connections) };
        let is_short = |(&listener, &size)| !is_small(listener) && size < wish(listener);
        if wanted > possible && (shared.is_some() || listeners.iter().zip(&sizes).any(is_short)) {
            warnings.push(shortfall(possible, wanted, site));
        }

        let room = |((listener, size), extra): ((&'a Listener, u64), u64)| {
            let note = if is_small(listener) { format!("{GROWS_AT}{}", size.div_ceil(2)) } else { HAS_GROWN.into() };
            (&listener.id, Room { connections: size, requests: size + extra, note: can_grow(listener).then_some(note) })
        };
        Self {
            rooms: listeners.iter().copied().zip(sizes).zip(extra_requests).map(room).collect(),
            connections,
            extra_descriptors,
            pipes,
        }
    }
}

/// Both of OpenStack's haproxy drivers take a limit of 0 for none.
fn limit(listener: &Listener) -> Option<u64> {
    listener.connection_limit.filter(|&limit| limit > 0).map(u64::from)
}

/// haproxy has no descriptor for the check of a member that is added while it runs. This grows in large steps, because
/// moving it takes a reload and adding a member should not.
fn room_for_checks(backends: &[Backend], site: &Site) -> u64 {
    let monitored = backends.iter().filter(|backend| backend.pool.monitor_of_haproxy().is_some());
    let checks = monitored.map(|backend| backend.pool.members.len() as u64).reduce(u64::saturating_add);
    checks.map_or(0, |checks| checks.next_power_of_two().max((site.max_descriptors / 8).min(2048)))
}

/// Shares that add up to no more than `total`. Small wishes are met, and the others get equal parts of the rest.
fn separate(wishes: &[u64], total: u64) -> Vec<u64> {
    let mut order: Vec<usize> = (0..wishes.len()).collect();
    order.sort_by_key(|&index| wishes[index]);
    let (mut shares, mut left) = (vec![0; wishes.len()], total);
    for (served, index) in order.into_iter().enumerate() {
        shares[index] = wishes[index].min((left / (wishes.len() - served) as u64).max(1));
        left = left.saturating_sub(shares[index]);
    }
    shares
}

/// Each may have all of `total` but what is kept for the others, which is a quarter of an equal part.
fn overlapping(wishes: &[u64], total: u64) -> Vec<u64> {
    let kept = |wish: u64| wish.min(total.div_ceil(4 * wishes.len() as u64));
    let all_kept: u64 = wishes.iter().map(|&wish| kept(wish)).sum();
    wishes.iter().map(|&wish| wish.min(total.saturating_sub(all_kept - kept(wish))).max(1)).collect()
}

fn shortfall(possible: u64, wanted: u64, site: &Site) -> String {
    let capped = format!("connections are capped at {possible}, not {wanted}");
    if possible == MOST_CONNECTIONS {
        format!("{capped}: that is the most for one load balancer")
    } else {
        format!("{capped}, to fit the limit of {} open files; raise LimitNOFILE for more", site.max_descriptors)
    }
}

/// What a configuration says of the listeners that have no limit.
#[derive(Default)]
pub struct Growth<'a> {
    pub grown: BTreeSet<&'a str>,
    /// The others, each with the number of connections at which it should grow.
    pub thresholds: BTreeMap<&'a str, u64>,
}

pub fn growth(config: &str) -> Growth<'_> {
    let mut growth = Growth::default();
    for section in config.split("\nfrontend ").skip(1) {
        let mut lines = section.lines().map(str::trim);
        let (Some(listener), Some(note)) = (lines.next(), lines.next()) else { continue };
        growth.grown.extend((note == HAS_GROWN).then_some(listener));
        growth.thresholds.extend(note.strip_prefix(GROWS_AT).and_then(|number| Some((listener, number.parse().ok()?))));
    }
    growth
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_listener_that_is_full_leaves_room_for_the_others() {
        assert_eq!(separate(&[50_000, 100, 50_000], 9_000), [4_450, 100, 4_450]);
        assert_eq!(separate(&[2_000, 30], 2_030), [2_000, 30]);
        assert_eq!(overlapping(&[1_200], 1_200), [1_200]);
        assert_eq!(overlapping(&[1_200, 1_200, 10], 1_200), [1_090, 1_090, 10]);
    }
}
