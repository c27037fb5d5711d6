//! What each object counts towards the limits, given the objects that were admitted before it.

use std::collections::{BTreeMap, BTreeSet};

use super::Limit;
use crate::model::*;

pub type Tally = BTreeMap<Limit, usize>;

/// An object without its children, and after its parent.
#[derive(Clone, Copy)]
pub enum Item<'a> {
    Pool(&'a Pool),
    Member(&'a Pool, &'a Member),
    Listener(&'a Listener),
    Policy(&'a Listener, &'a Policy),
    Rule(&'a Policy, &'a Rule),
}

impl<'a> Item<'a> {
    /// Parents come before their children. Disabled objects count too, so that enabling one cannot spoil another.
    pub fn all(lb: &'a LoadBalancer) -> impl Iterator<Item = Self> {
        let mut items = Vec::new();
        for pool in &lb.pools {
            items.push(Self::Pool(pool));
            items.extend(pool.members.iter().map(|member| Self::Member(pool, member)));
        }
        for listener in &lb.listeners {
            items.push(Self::Listener(listener));
            for policy in &listener.policies {
                items.push(Self::Policy(listener, policy));
                items.extend(policy.rules.iter().map(|rule| Self::Rule(policy, rule)));
            }
        }
        items.into_iter()
    }

    pub fn object(self) -> ObjectRef {
        match self {
            Self::Pool(pool) => Kind::Pool.of(&pool.id),
            Self::Member(_, member) => Kind::Member.of(&member.id),
            Self::Listener(listener) => Kind::Listener.of(&listener.id),
            Self::Policy(_, policy) => Kind::Policy.of(&policy.id),
            Self::Rule(_, rule) => Kind::Rule.of(&rule.id),
        }
    }

    pub fn parent(self) -> Option<ObjectRef> {
        match self {
            Self::Pool(_) | Self::Listener(_) => None,
            Self::Member(pool, _) => Some(Kind::Pool.of(&pool.id)),
            Self::Policy(listener, _) => Some(Kind::Listener.of(&listener.id)),
            Self::Rule(policy, _) => Some(Kind::Policy.of(&policy.id)),
        }
    }

    /// Whether another version of it is the same in all that is counted.
    pub fn is_as_large_as(self, other: Item) -> bool {
        match (self, other) {
            (Self::Pool(a), Item::Pool(b)) => a.tls == b.tls,
            (Self::Listener(a), Item::Listener(b)) => {
                let numbers =
                    |it: &Listener| (it.timeouts.member_connect, it.timeouts.member_data, it.allowed_cidrs.len());
                (a.protocol, &a.default_pool, &a.tls, numbers(a)) == (b.protocol, &b.default_pool, &b.tls, numbers(b))
            }
            (Self::Policy(_, a), Item::Policy(_, b)) => a.action.pool() == b.action.pool(),
            _ => true,
        }
    }
}

pub struct Ledger<'a> {
    per_request: PerRequest,
    /// Where this is above a limit, it takes its place. `None` admits everything.
    granted: Option<Tally>,
    used: Tally,
    vips: usize,
    routers: usize,
    pools: BTreeMap<&'a Id, Shared<'a>>,
}

/// What has been admitted of a pool's members and listeners.
struct Shared<'a> {
    pool: &'a Pool,
    members: usize,
    variants: BTreeSet<Variant>,
    udp_listeners: usize,
}

impl<'a> Ledger<'a> {
    pub fn new(lb: &'a LoadBalancer, granted: Tally, per_request: PerRequest) -> Self {
        let unused = |pool| Shared { pool, members: 0, variants: BTreeSet::new(), udp_listeners: 0 };
        Self {
            per_request,
            granted: Some(granted),
            used: Tally::new(),
            vips: lb.vips.len(),
            routers: lb.vips.iter().flat_map(Address::routers).collect::<BTreeSet<_>>().len(),
            pools: lb.pools.iter().map(|pool| (&pool.id, unused(pool))).collect(),
        }
    }

    pub fn total(lb: &'a LoadBalancer, instance: Option<&Instance>, per_request: PerRequest) -> Tally {
        let mut ledger = Self { granted: None, ..Self::new(lb, Tally::new(), per_request) };
        _ = ledger.admit_networks(lb, instance);
        Item::all(lb).for_each(|item| _ = ledger.admit(item, |_| false));
        ledger.used
    }

    pub fn admit_networks(&mut self, lb: &LoadBalancer, instance: Option<&Instance>) -> Result<(), Limit> {
        let own = || instance.iter().flat_map(|it| &it.member_ports).flat_map(|port| &port.addresses);
        let destinations: BTreeSet<_> =
            lb.vips.iter().flat_map(|vip| &vip.host_routes).map(|it| it.destination).collect();
        self.charge(&[
            (Limit::Vips, self.vips),
            (Limit::Networks, own().count()),
            (Limit::Routes, lb.vips.iter().chain(own()).map(|address| address.host_routes.len()).sum()),
            (Limit::VipRoutes, self.vips.saturating_mul(destinations.len())),
        ])
    }

    /// A listener answers for the copies that its policies cause while those `is_as_served`: it is what has changed.
    pub fn admit(&mut self, item: Item, is_as_served: impl Fn(Item) -> bool) -> Result<(), Limit> {
        match item {
            Item::Pool(pool) => {
                let tls = pool.tls.as_deref();
                let own = certificates(tls.and_then(|it| it.client.as_ref()), tls.and_then(|it| it.trust.as_ref()));
                self.charge(&[&[(Limit::Pools, 1)], &own[..]].concat())
            }
            Item::Member(pool, _) => {
                let Some(shared) = self.pools.get(&pool.id) else { return Ok(()) };
                let servers = if pool.protocol == PoolProtocol::Udp { 0 } else { shared.variants.len().max(1) };
                let paths = self.paths(shared.udp_listeners);
                self.charge(&[(Limit::Members, 1), (Limit::Servers, servers), paths])?;
                self.edit(&pool.id, |shared| shared.members += 1);
                Ok(())
            }
            Item::Listener(listener) => {
                let settled = listener.policies.iter().filter(|policy| is_as_served(Item::Policy(listener, policy)));
                self.admit_listener(listener, settled.filter_map(|policy| policy.action.pool()))
            }
            Item::Policy(listener, policy) => {
                let pool = policy.action.pool().filter(|_| !is_as_served(item));
                self.connect(listener, pool.into_iter().collect(), &[(Limit::Policies, 1)])
            }
            Item::Rule(..) => self.charge(&[(Limit::Rules, 1)]),
        }
    }

    fn admit_listener<'b>(&mut self, listener: &'b Listener, more: impl Iterator<Item = &'b Id>) -> Result<(), Limit> {
        let tls = listener.tls.as_deref();
        let trust = tls.and_then(|it| it.client_authentication.as_ref()).map(|it| &it.trust);
        let mut cost = vec![(Limit::Listeners, 1), (Limit::Cidrs, listener.allowed_cidrs.len())];
        cost.extend(certificates(tls.into_iter().flat_map(Termination::identities), trust));
        cost.push((Limit::Sockets, self.vips));
        if listener.protocol != ListenerProtocol::Udp {
            return self.connect(listener, listener.default_pool.iter().chain(more).collect(), &cost);
        }
        let members = listener.default_pool.as_ref().and_then(|id| self.pools.get(id)).map_or(0, |it| it.members);
        cost.extend([(Limit::UdpListeners, 1), self.paths(members)]);
        self.charge(&cost)?;
        listener.default_pool.iter().for_each(|id| self.edit(id, |shared| shared.udp_listeners += 1));
        Ok(())
    }

    /// Charges `cost`, and the copies of these pools that the listener needs.
    fn connect(&mut self, listener: &Listener, pools: BTreeSet<&Id>, cost: &[(Limit, usize)]) -> Result<(), Limit> {
        let per_request = self.per_request;
        let variant = |shared: &Shared| Variant::new(shared.pool, Some(listener), per_request);
        let is_copied = |shared: &&Shared| !shared.variants.is_empty() && !shared.variants.contains(&variant(shared));
        let copied = pools.iter().filter_map(|id| self.pools.get(id)).filter(is_copied);
        self.charge(&[cost, &[(Limit::Servers, copied.map(|shared| shared.members).sum())]].concat())?;
        pools.iter().for_each(|id| self.edit(id, |shared| _ = shared.variants.insert(variant(shared))));
        Ok(())
    }

    fn paths(&self, pairs: usize) -> (Limit, usize) {
        (Limit::UdpPaths, pairs.saturating_mul(self.vips + self.routers))
    }

    fn edit(&mut self, pool: &Id, edit: impl FnOnce(&mut Shared)) {
        if let Some(shared) = self.pools.get_mut(pool) {
            edit(shared);
        }
    }

    /// All of the cost, or none of it.
    fn charge(&mut self, cost: &[(Limit, usize)]) -> Result<(), Limit> {
        let of = |tally: &Tally, limit| tally.get(&limit).copied().unwrap_or(0);
        let after: Vec<_> =
            cost.iter().map(|&(limit, more)| (limit, of(&self.used, limit).saturating_add(more))).collect();
        if let Some(granted) = &self.granted
            && let Some(&(limit, _)) = after.iter().find(|&&(limit, used)| used > limit.most().max(of(granted, limit)))
        {
            return Err(limit);
        }
        self.used.extend(after);
        Ok(())
    }
}

fn certificates<'a>(identities: impl IntoIterator<Item = &'a Identity>, trust: Option<&Trust>) -> [(Limit, usize); 2] {
    let sizes: Vec<_> = identities.into_iter().map(|it| it.chain_pem.len() + it.key_pem.0.len()).collect();
    let of_trust = trust.map_or(0, |it| it.ca_pem.len() + it.crl_pem.as_ref().map_or(0, String::len));
    [(Limit::Certificates, sizes.len()), (Limit::CertificateBytes, sizes.iter().sum::<usize>() + of_trust)]
}
