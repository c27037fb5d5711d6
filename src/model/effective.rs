//! One bad object spoils only itself: its last good version stands in, or it is left out.

use std::cell::LazyCell;
use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use super::*;

/// What a source made of its input.
///
/// A refused object should stay in the tree where it can, with any harmless value in its bad field: only its own
/// fields are then replaced, and changes to its children still apply. It may also be missing altogether.
#[derive(Clone, Debug)]
pub struct Draft {
    pub model: Model,
    pub refusals: Vec<Refusal>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Refusal {
    pub object: ObjectRef,
    /// In a draft, the listener of a policy or rule that is missing from it. Afterwards, the listener that it has closed.
    pub listener: Option<Id>,
    pub reason: String,
}

impl Refusal {
    pub fn new(object: ObjectRef, reason: impl ToString) -> Self {
        Self { object, listener: None, reason: reason.to_string() }
    }
}

/// A model without faults, and what was refused on the way to it.
#[derive(Clone, Debug)]
pub struct Effective {
    pub model: Model,
    pub refusals: Vec<Refusal>,
}

/// Fails only when the load balancer's own fields are bad and it has no good version.
/// `unsupported` adds the faults that depend on this host. An object that is refused twice is left out.
pub fn effective(
    draft: Draft,
    last_good: Option<&Model>,
    unsupported: impl Fn(&LoadBalancer) -> Vec<Fault>,
) -> Result<Effective, Refusal> {
    let Draft { mut model, refusals: mut pending } = draft;
    let mut refusals: Vec<Refusal> = Vec::new();
    let mut refused = BTreeSet::new();
    // Spares `stand_in` a search for each of any number of new objects.
    let served = LazyCell::new(|| last_good.map(|old| objects(&old.load_balancer)).unwrap_or_default());
    let mut per_request = PerRequest::Both;
    let disabled = model.load_balancer.listeners.iter().filter(|it| !it.admin_state_up);
    let disabled: BTreeSet<Id> = disabled.map(|it| it.id.clone()).collect();
    let mut closed = BTreeMap::new();
    // Each round stands an object in for the first time, removes it or lowers `per_request`, so the loop ends.
    loop {
        let mut absent = BTreeMap::new();
        for refusal in pending {
            let is_first = refused.insert(refusal.object.clone());
            let last_good = last_good.filter(|_| is_first && served.contains(&refusal.object));
            let stood_in = last_good.and_then(|old| stand_in(&mut model, old, &refusal.object)).is_some();
            if !stood_in {
                if refusal.object.kind == Kind::LoadBalancer {
                    return Err(refusal);
                }
                let parent: &mut Option<Id> = absent.entry(refusal.object.clone()).or_default();
                *parent = parent.take().or(refusal.listener.clone());
            }
            if is_first {
                refusals.push(refusal);
            }
        }
        closed.extend(leave_out(&mut model.load_balancer, &absent));
        // In every round, because a listener's stand-in would open it again.
        let closed_listeners: BTreeSet<&Id> = closed.values().collect();
        for listener in &mut model.load_balancer.listeners {
            listener.admin_state_up &= !closed_listeners.contains(&listener.id);
        }
        forget_pools(&mut model.load_balancer, &refused);

        // Size comes first, because it bounds the work of the other checks.
        pending =
            surplus(&model, last_good, per_request).into_iter().map(|(it, limit)| Refusal::new(it, limit)).collect();
        if !pending.is_empty() {
            continue;
        }
        let mut found = model.faults();
        if found.is_empty() {
            found = unsupported(&model.load_balancer);
        }
        if found.is_empty() {
            for refusal in &mut refusals {
                refusal.listener = closed.remove(&refusal.object).filter(|it| !disabled.contains(it));
                if let Some(listener) = &refusal.listener {
                    refusal.reason += &format!("; listener {listener} is closed until this is corrected");
                }
            }
            return Ok(Effective { model, refusals });
        }
        // This host's haproxy copies pools more often than was counted, and only `surplus` knows who must give way.
        if let Some(fewer) = per_request.fewer().filter(|_| found.contains(&Limit::Servers.fault(&model.load_balancer)))
        {
            per_request = fewer;
            continue;
        }
        let mut seen = BTreeSet::new();
        found.retain(|fault| seen.insert(fault.object.clone()));
        pending = found.into_iter().map(|fault| Refusal::new(fault.object.clone(), fault)).collect();
    }
}

/// Members go with their pool: they hold no text, and the pool's TLS options show only on their lines.
pub(super) fn parents_first(lb: &LoadBalancer) -> Vec<ObjectRef> {
    let mut objects = Vec::new();
    for pool in &lb.pools {
        objects.push(Kind::Pool.of(&pool.id));
        objects.extend(pool.monitor.iter().map(|monitor| Kind::Monitor.of(&monitor.id)));
    }
    for listener in &lb.listeners {
        objects.push(Kind::Listener.of(&listener.id));
        for policy in &listener.policies {
            objects.push(Kind::Policy.of(&policy.id));
            objects.extend(policy.rules.iter().map(|rule| Kind::Rule.of(&rule.id)));
        }
    }
    objects
}

fn objects(lb: &LoadBalancer) -> BTreeSet<ObjectRef> {
    let members = lb.members().map(|member| Kind::Member.of(&member.id));
    members.chain(parents_first(lb)).chain([Kind::LoadBalancer.of(&lb.id)]).collect()
}

/// Puts the object's old fields in place, keeping its new children. `None` if it has no old version or no parent.
fn stand_in(model: &mut Model, last_good: &Model, object: &ObjectRef) -> Option<()> {
    use std::mem::take;
    let (id, lb, old) = (&object.id, &mut model.load_balancer, &last_good.load_balancer);
    match object.kind {
        Kind::LoadBalancer => {
            model.instance = last_good.instance.clone();
            *lb = LoadBalancer { listeners: take(&mut lb.listeners), pools: take(&mut lb.pools), ..old.clone() };
        }
        Kind::Listener => {
            let good = old.listeners.iter().find(|listener| listener.id == *id)?.clone();
            match lb.listeners.iter_mut().find(|listener| listener.id == *id) {
                Some(bad) => *bad = Listener { policies: take(&mut bad.policies), ..good },
                None => lb.listeners.push(good),
            }
        }
        Kind::Pool => {
            let good = old.pool(id)?.clone();
            match lb.pools.iter_mut().find(|pool| pool.id == *id) {
                Some(bad) => *bad = Pool { members: take(&mut bad.members), monitor: bad.monitor.take(), ..good },
                None => lb.pools.push(good),
            }
        }
        Kind::Monitor => {
            let parent = old.pools.iter().find(|pool| pool.monitor.as_ref().is_some_and(|good| good.id == *id))?;
            lb.pools.iter_mut().find(|pool| pool.id == parent.id)?.monitor = parent.monitor.clone();
        }
        Kind::Member => {
            let mut members = old.pools.iter().flat_map(|pool| pool.members.iter().map(move |member| (pool, member)));
            let (parent, good) = members.find(|(_, member)| member.id == *id)?;
            let members = &mut lb.pools.iter_mut().find(|pool| pool.id == parent.id)?.members;
            match members.iter_mut().find(|member| member.id == *id) {
                Some(bad) => *bad = good.clone(),
                None => members.push(good.clone()),
            }
        }
        Kind::Policy => {
            let (parent, place) = old.listeners.iter().find_map(|listener| {
                listener.policies.iter().position(|policy| policy.id == *id).map(|place| (listener, place))
            })?;
            let good = parent.policies[place].clone();
            let policies = &mut lb.listeners.iter_mut().find(|listener| listener.id == parent.id)?.policies;
            match policies.iter_mut().find(|policy| policy.id == *id) {
                Some(bad) => *bad = Policy { rules: take(&mut bad.rules), ..good },
                None => policies.insert(place.min(policies.len()), good),
            }
        }
        Kind::Rule => {
            let policies = old.listeners.iter().flat_map(|listener| &listener.policies);
            let mut rules = policies.flat_map(|policy| policy.rules.iter().map(move |rule| (policy, rule)));
            let (parent, good) = rules.find(|(_, rule)| rule.id == *id)?;
            let mut policies = lb.listeners.iter_mut().flat_map(|listener| &mut listener.policies);
            let rules = &mut policies.find(|policy| policy.id == parent.id)?.rules;
            match rules.iter_mut().find(|rule| rule.id == *id) {
                Some(bad) => *bad = good.clone(),
                None => rules.push(good.clone()),
            }
        }
    }
    Some(())
}

/// `absent` has each object with its `Refusal::listener`. Returns the policies and rules that close a listener, with it.
fn leave_out(lb: &mut LoadBalancer, absent: &BTreeMap<ObjectRef, Option<Id>>) -> BTreeMap<ObjectRef, Id> {
    let is_absent = |kind: Kind, id: &Id| absent.contains_key(&kind.of(id));
    lb.listeners.retain(|listener| !is_absent(Kind::Listener, &listener.id));
    lb.pools.retain(|pool| !is_absent(Kind::Pool, &pool.id));
    for pool in &mut lb.pools {
        pool.monitor.take_if(|monitor| is_absent(Kind::Monitor, &monitor.id));
        pool.members.retain(|member| !is_absent(Kind::Member, &member.id));
    }

    // Without one that could have decided a request, requests that the tenant meant to stop could get through.
    let mut deciders = absent.clone();
    for listener in &mut lb.listeners {
        let mut goes = |object: ObjectRef, decides: bool| {
            deciders.get_mut(&object).map(|parent| *parent = decides.then(|| listener.id.clone())).is_some()
        };
        listener.policies.retain_mut(|policy| {
            let is_up = policy.admin_state_up;
            let decides = is_up && policy.rules.iter().any(|rule| rule.admin_state_up);
            policy.rules.retain(|rule| !goes(Kind::Rule.of(&rule.id), is_up && rule.admin_state_up));
            !goes(Kind::Policy.of(&policy.id), decides)
        });
    }
    let present: BTreeSet<&Id> = lb.listeners.iter().map(|it| &it.id).collect();
    deciders
        .into_iter()
        .filter_map(|(object, listener)| Some((object, listener.filter(|it| present.contains(it))?)))
        .collect()
}

/// Drops references to pools that were left out, and those of stand-ins to pools that have since been deleted.
/// A policy then rejects what it matches, which must not fall through to another pool.
pub(super) fn forget_pools(lb: &mut LoadBalancer, refused: &BTreeSet<ObjectRef>) {
    let present: BTreeSet<&Id> = lb.pools.iter().map(|pool| &pool.id).collect();
    let is_gone = |pool: &Id, referrer: ObjectRef| {
        !present.contains(pool) && (refused.contains(&Kind::Pool.of(pool)) || refused.contains(&referrer))
    };
    for listener in &mut lb.listeners {
        listener.default_pool.take_if(|pool| is_gone(pool, Kind::Listener.of(&listener.id)));
        for policy in &mut listener.policies {
            if matches!(&policy.action, Action::RedirectToPool(pool) if is_gone(pool, Kind::Policy.of(&policy.id))) {
                policy.action = Action::Reject;
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::example::{self, id};

    fn settle(lb: LoadBalancer, refusals: &[(Kind, &str)], last_good: Option<&LoadBalancer>) -> Effective {
        let refusals = refusals.iter().map(|(kind, name)| Refusal::new(kind.of(&id(name)), "bad")).collect();
        let last_good = last_good.cloned().map(example::model);
        effective(Draft { model: example::model(lb), refusals }, last_good.as_ref(), |_| Vec::new()).unwrap()
    }

    fn with_rule(key: Option<&str>) -> LoadBalancer {
        let rule = Rule {
            id: id("rule"),
            admin_state_up: true,
            kind: RuleType::Header,
            comparison: Comparison::EqualTo,
            key: key.map(|key| key.parse().unwrap()),
            value: "x".parse().unwrap(),
            invert: false,
        };
        let (name, action) = (Label::default(), Action::RedirectToPool(id("web")));
        let mut lb = example::web();
        lb.listeners[0].policies =
            vec![Policy { id: id("policy"), name, admin_state_up: true, action, rules: vec![rule] }];
        lb
    }

    #[test]
    fn a_bad_member_keeps_its_last_good_version_or_is_left_out() {
        let mut lb = example::web();
        lb.pools[0].members[0].weight = 999;
        assert_eq!(settle(lb.clone(), &[], Some(&example::web())).model.load_balancer, example::web());
        let fresh = settle(lb, &[], None);
        assert_eq!(fresh.model.load_balancer.pools[0].members, [example::member(2)]);
        assert_eq!(fresh.refusals, [Refusal::new(Kind::Member.of(&id("m1")), "weight: must be from 0 to 256")]);
    }

    #[test]
    fn the_children_of_a_refused_pool_still_change() {
        let mut lb = example::web();
        lb.pools[0].algorithm = Algorithm::SourceIp;
        lb.pools[0].members.push(example::member(3));
        let pool = settle(lb, &[(Kind::Pool, "web")], Some(&example::web())).model.load_balancer.pools.remove(0);
        assert_eq!((pool.algorithm, pool.members.len()), (Algorithm::RoundRobin, 3));
    }

    #[test]
    fn a_pool_that_is_left_out_takes_its_references_and_no_more() {
        let result = settle(with_rule(Some("X")), &[(Kind::Pool, "web")], None);
        let listener = &result.model.load_balancer.listeners[0];
        assert_eq!((&listener.default_pool, &listener.policies[0].action), (&None, &Action::Reject));
        assert_eq!((listener.admin_state_up, result.refusals.len()), (true, 1));
    }

    #[test]
    fn a_bad_rule_closes_its_listener_unless_a_good_version_stands_in() {
        assert!(!settle(with_rule(None), &[], None).model.load_balancer.listeners[0].admin_state_up);
        let good = with_rule(Some("X"));
        assert_eq!(settle(with_rule(None), &[], Some(&good)).model.load_balancer, good);
    }

    #[test]
    fn a_listener_that_a_rule_has_closed_is_in_error_and_its_stand_in_does_not_open_it() {
        let draft = Draft { model: example::model(with_rule(None)), refusals: Vec::new() };
        let (mut old, listener) = (draft.model.clone(), Kind::Listener.of(&draft.model.load_balancer.listeners[0].id));
        old.load_balancer.listeners[0].policies.clear();
        old.load_balancer.listeners[0].port = example::port_number(81);
        let unsupported = |lb: &LoadBalancer| {
            let is_new = lb.listeners[0].port != example::port_number(81);
            Vec::from_iter(is_new.then(|| Fault {
                object: listener.clone(),
                field: "protocol_port",
                reason: "no".into(),
            }))
        };
        let Effective { model, refusals } = effective(draft, Some(&old), unsupported).unwrap();
        assert!(!model.load_balancer.listeners[0].admin_state_up);
        let closed_listeners = refusals.into_iter().filter_map(|it| it.listener).collect();
        let carriers = Carriers { closed_listeners, ..Carriers::default() };
        let statuses = roll_up(&model.load_balancer, &Default::default(), &carriers, OperatingStatus::Online);
        assert_eq!(statuses[&listener], OperatingStatus::Error);
        assert_eq!(statuses[&Kind::LoadBalancer.of(&model.load_balancer.id)], OperatingStatus::Error);
    }

    #[test]
    fn a_stand_in_that_no_longer_fits_is_left_out() {
        let mut old = example::web();
        old.pools[0].members[0].weight = 999;
        let result = settle(old.clone(), &[], Some(&old));
        assert_eq!((result.model.load_balancer.pools[0].members.len(), result.refusals.len()), (1, 1));
    }

    #[test]
    fn a_bad_network_with_no_good_version_refuses_the_whole() {
        let mut model = example::model(example::web());
        model.instance.vip_port.mtu = Some(1);
        assert_eq!(
            effective(Draft { model, refusals: Vec::new() }, None, |_| Vec::new()).unwrap_err().object.kind,
            Kind::LoadBalancer
        );
    }
}
