//! How large one load balancer may be, and which objects are past that.
//!
//! Some things are built once for each pair of two kinds of object. Those products have limits of their own, and are
//! counted here without being built.

mod ledger;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet};

use self::ledger::{Item, Ledger};
use super::{Fault, Kind, LoadBalancer, Model, ObjectRef, PerRequest};

/// Prints as the reason for a refusal.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, derive_more::Display)]
#[display("a load balancer can have at most {} {}", self.most(), self.words())]
pub enum Limit {
    Vips,
    Networks,
    Routes,
    Listeners,
    UdpListeners,
    Cidrs,
    Certificates,
    CertificateBytes,
    Policies,
    Rules,
    Pools,
    Members,
    Sockets,
    VipRoutes,
    Servers,
    UdpPaths,
}

impl Limit {
    const PRODUCTS: [Self; 4] = [Self::Sockets, Self::VipRoutes, Self::Servers, Self::UdpPaths];

    pub const fn most(self) -> usize {
        match self {
            Self::Vips => 64,
            Self::Networks => 100,
            Self::UdpListeners => 250,
            Self::Routes | Self::Listeners => 2_000,
            Self::Certificates | Self::Policies | Self::Pools => 5_000,
            Self::Rules | Self::Members | Self::Sockets | Self::VipRoutes => 10_000,
            Self::UdpPaths => 20_000,
            Self::Servers => 30_000,
            Self::Cidrs => 50_000,
            Self::CertificateBytes => 64 << 20,
        }
    }

    fn words(self) -> &'static str {
        match self {
            Self::Vips => "VIPs; split it into several",
            Self::Networks => "member subnets; reach some through a router",
            Self::Routes => "host routes; use fewer, wider ones",
            Self::Listeners => "listeners; split it into several",
            Self::UdpListeners => "UDP listeners; split it into several",
            Self::Cidrs => "allowed_cidrs, counted for each listener; use fewer, wider ones",
            Self::Certificates => "certificates, counted for each use; split it into several",
            Self::CertificateBytes => "bytes of certificates, counted for each use; use smaller ones",
            Self::Policies => "L7 policies; split it into several",
            Self::Rules => "L7 rules; split it into several",
            Self::Pools => "pools; split it into several",
            Self::Members => "members; split it into several",
            Self::Sockets => "sockets, one for each listener at each VIP; split it into several",
            Self::VipRoutes => "routes from VIPs, since each VIP has those of all; use fewer, wider ones",
            Self::Servers => {
                "servers in haproxy, which copies a pool for each listener with other member timeouts; \
                 give the listeners that share a large pool the same timeout_member_connect and timeout_member_data"
            }
            Self::UdpPaths => "UDP paths, one for each member of each listener at each VIP and router; split it",
        }
    }

    pub fn fault(self, lb: &LoadBalancer) -> Fault {
        let field = if self == Self::VipRoutes { "vip_network" } else { "listeners" };
        Fault { object: Kind::LoadBalancer.of(&lb.id), field, reason: self.to_string() }
    }
}

/// The products that are past their limits.
pub fn excesses(lb: &LoadBalancer, per_request: PerRequest) -> impl Iterator<Item = Limit> {
    let used = Ledger::total(lb, None, per_request);
    Limit::PRODUCTS.into_iter().filter(move |limit| used.get(limit).is_some_and(|used| *used > limit.most()))
}

/// The objects that there is no room for. Room goes first to what is served as it is, then to what has changed.
pub fn surplus(model: &Model, last_good: Option<&Model>, per_request: PerRequest) -> Vec<(ObjectRef, Limit)> {
    let lb = &model.load_balancer;
    // A release with no limits may have served more objects. They stay, and can be edited.
    let mut granted =
        last_good.map(|old| Ledger::total(&old.load_balancer, Some(&old.instance), per_request)).unwrap_or_default();
    granted.retain(|limit, _| !Limit::PRODUCTS.contains(limit));
    let mut ledger = Ledger::new(lb, granted, per_request);
    let of_whole = |limit| vec![(Kind::LoadBalancer.of(&lb.id), limit)];
    if let Err(limit) = ledger.admit_networks(lb, Some(&model.instance)) {
        return of_whole(limit);
    }

    let served: BTreeMap<ObjectRef, Item> =
        last_good.iter().flat_map(|old| Item::all(&old.load_balancer)).map(|item| (item.object(), item)).collect();
    let is_as_served = |item: Item| served.get(&item.object()).is_some_and(|old| item.is_as_large_as(*old));
    let mut items: Vec<Item> = Item::all(lb).collect();
    items.sort_by_cached_key(|item| (!is_as_served(*item), !served.contains_key(&item.object())));

    let has_other_vips = last_good.is_some_and(|old| old.load_balancer.vips != lb.vips);
    let (mut refusals, mut refused) = (Vec::new(), BTreeSet::new());
    for item in items {
        if item.parent().is_some_and(|parent| refused.contains(&parent)) {
            refused.insert(item.object());
        } else if let Err(limit) = ledger.admit(item, is_as_served) {
            if has_other_vips && is_as_served(item) {
                return of_whole(limit);
            }
            refused.insert(item.object());
            refusals.push((item.object(), limit));
        }
    }
    refusals
}
