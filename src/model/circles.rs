//! Members that lead back into their own load balancer.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::num::NonZeroU16;

use super::fault::Judge;
use super::{Id, ListenerProtocol, LoadBalancer, Member, Pool, PoolProtocol};

pub(super) struct Circles<'a> {
    vips: BTreeSet<IpAddr>,
    /// Each pool with the ports at which a VIP leads back to it.
    closed: BTreeSet<(&'a Id, NonZeroU16)>,
}

impl<'a> Circles<'a> {
    /// Disabled objects count too, so that enabling one cannot spoil another.
    pub fn of(lb: &'a LoadBalancer) -> Self {
        let vips: BTreeSet<_> = lb.vip_addresses().map(|vip| vip.to_canonical()).collect();
        // A graph of numbers: the pools, and after them the listeners.
        let pools: BTreeMap<&Id, usize> = lb.pools.iter().map(|pool| &pool.id).zip(0..).collect();
        let listeners = || lb.listeners.iter().filter(|listener| listener.protocol != ListenerProtocol::Udp);
        let mut ports = BTreeMap::new();
        listeners().zip(lb.pools.len()..).for_each(|(listener, node)| _ = ports.entry(listener.port).or_insert(node));

        let mut next: Vec<Vec<usize>> = Vec::new();
        let mut entrances = BTreeMap::<_, Vec<usize>>::new();
        for (node, pool) in lb.pools.iter().enumerate() {
            let at_vips = pool.members.iter().filter(|member| vips.contains(&member.address.to_canonical()));
            let entered: Vec<_> = at_vips.filter_map(|member| ports.get_key_value(&member.port)).collect();
            entered.iter().for_each(|&(&port, &listener)| entrances.entry((port, listener)).or_default().push(node));
            next.push(entered.into_iter().map(|(_, listener)| *listener).collect());
        }
        next.extend(listeners().map(|listener| {
            let chosen = listener.policies.iter().filter_map(|policy| policy.action.pool());
            listener.default_pool.iter().chain(chosen).filter_map(|id| pools.get(id).copied()).collect()
        }));

        let mut closed = BTreeSet::new();
        for ((port, listener), from) in entrances {
            let is_behind = reachable(&next, listener);
            closed.extend(from.into_iter().filter(|&pool| is_behind[pool]).map(|pool| (&lb.pools[pool].id, port)));
        }
        Self { vips, closed }
    }

    pub fn check(&self, judge: &mut Judge, member: &Member, pool: &Pool) {
        if !self.vips.contains(&member.address.to_canonical()) {
            return;
        }
        if pool.protocol == PoolProtocol::Udp {
            let reason = "is this load balancer's own, and the kernel forwards a datagram only once; name a server";
            return judge.require(false, "address", reason);
        }
        let reason =
            "is a listener of this load balancer that leads back to this pool, so traffic would loop; name a server";
        let loops = self.closed.contains(&(&pool.id, member.port));
        judge.require(!loops, "address", format_args!("{} {reason}", member.endpoint()));
    }
}

fn reachable(next: &[Vec<usize>], start: usize) -> Vec<bool> {
    let (mut seen, mut ahead) = (vec![false; next.len()], vec![start]);
    while let Some(node) = ahead.pop() {
        if !std::mem::replace(&mut seen[node], true) {
            ahead.extend(&next[node]);
        }
    }
    seen
}
