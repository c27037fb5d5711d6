//! Members that lead back into their own load balancer.

use std::collections::BTreeSet;

use super::fault::Judge;
use super::{Action, Id, Listener, ListenerProtocol, LoadBalancer, Member, Pool, PoolProtocol};

/// Disabled objects count too, so that enabling one cannot spoil another.
pub(super) fn check(judge: &mut Judge, member: &Member, pool: &Pool, lb: &LoadBalancer) {
    if pool.protocol == PoolProtocol::Udp {
        let reason = "is this load balancer's own, and the kernel forwards a datagram only once; name a server";
        return judge.require(!is_at_vip(member, lb), "address", reason);
    }
    let mut seen = BTreeSet::new();
    let mut ahead: Vec<&Id> = pools_behind(member, lb).collect();
    while let Some(id) = ahead.pop() {
        if seen.insert(id) {
            let members = lb.pool(id).into_iter().flat_map(|next| &next.members);
            ahead.extend(members.flat_map(|next| pools_behind(next, lb)));
        }
    }
    let reason =
        "is a listener of this load balancer that leads back to this pool, so traffic would loop; name a server";
    judge.require(!seen.contains(&pool.id), "address", format_args!("{} {reason}", member.endpoint()));
}

fn is_at_vip(member: &Member, lb: &LoadBalancer) -> bool {
    lb.vip_addresses().any(|vip| vip.to_canonical() == member.address.to_canonical())
}

/// The pools of the TCP listener that this member is, if it is one.
fn pools_behind<'a>(member: &Member, lb: &'a LoadBalancer) -> impl Iterator<Item = &'a Id> + use<'a> {
    let is_it = |listener: &&Listener| listener.port == member.port && listener.protocol != ListenerProtocol::Udp;
    let listener = is_at_vip(member, lb).then(|| lb.listeners.iter().find(is_it)).flatten();
    listener.into_iter().flat_map(|listener| {
        let chosen = listener.policies.iter().filter_map(|policy| match &policy.action {
            Action::RedirectToPool(pool) => Some(pool),
            _ => None,
        });
        listener.default_pool.iter().chain(chosen)
    })
}
