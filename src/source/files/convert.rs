//! From the fields of a file to the model, noting each problem with the field that caused it.
//!
//! Objects get ids from what identifies them, and lists whose order means nothing are sorted, so that reordering a file
//! changes nothing.

use std::collections::HashMap;

use super::ports::{Ports, short_digest};
use super::{format, redirect};
use crate::model::{
    Fault, Id, Kind, Label, Listener, ListenerProtocol, LoadBalancer, Member, Model, ObjectRef, PerRequest, Policy,
    Pool, surplus,
};
use crate::source::spec::{self, Converter, Problem, Route, quoted};

/// Leaves room in a member's id for an IPv6 address and a port.
const LONGEST_NAME_AS_ID: usize = 64;

/// What the meaning of a file depends on beyond its own text.
pub struct Loader<'a> {
    pub ovs_use_veth: bool,
    /// Whose instance is wanted. If a file has none for it, the first stands in.
    pub host: &'a str,
    /// What the host's haproxy cannot do.
    pub unsupported: &'a dyn Fn(&LoadBalancer) -> Vec<Fault>,
}

impl Loader<'_> {
    pub(super) fn convert(
        &self,
        id: &Id,
        file: &format::LoadBalancer,
        converter: Converter,
    ) -> Result<Model, Vec<Problem>> {
        let mut walk = Walk { converter, routes: HashMap::new() };
        let Some(model) = walk.model(id, file, self) else { return Err(walk.converter.problems) };
        // Size comes first, because it bounds the work of the other checks.
        if let Some((object, limit)) = surplus(&model, None, PerRequest::Both).into_iter().next() {
            let at = walk.routes.remove(&object).unwrap_or_default();
            return Err(vec![Problem::new(limit.to_string(), "").in_field(&at)]);
        }
        let mut found = model.faults();
        if found.is_empty() && walk.converter.problems.is_empty() {
            found = (self.unsupported)(&model.load_balancer);
        }
        found.into_iter().for_each(|fault| walk.note_fault(fault));
        if walk.converter.problems.is_empty() { Ok(model) } else { Err(walk.converter.problems) }
    }
}

/// Its methods return `None` only after noting a problem.
struct Walk<'a> {
    converter: Converter<'a>,
    /// Where each object is written.
    routes: HashMap<ObjectRef, Route>,
}

impl Walk<'_> {
    fn model(
        &mut self,
        id: &Id,
        file: &format::LoadBalancer,
        &Loader { ovs_use_veth, host, .. }: &Loader,
    ) -> Option<Model> {
        let top = Route::default();
        let networks = Ports { converter: &mut self.converter, owner: id, ovs_use_veth, host }.convert(file);
        let mut pools = self.each(&top.field("pools"), &file.pools, Self::pool);
        pools.sort_by(|a, b| a.id.cmp(&b.id));
        let mut listeners =
            self.each(&top.field("listeners"), &file.listeners, |this, at, it| this.listener(at, it, &file.listeners));
        listeners.sort_by_key(|listener| (listener.protocol == ListenerProtocol::Udp, listener.port));

        let (vips, instance) = networks?;
        let load_balancer = LoadBalancer {
            id: id.clone(),
            name: Label::new(&file.name),
            admin_state_up: file.admin_state_up,
            vips,
            listeners,
            pools,
            tuning: file.tuning.clone(),
            access_log: file.access_log,
        };
        Some(Model { load_balancer, instance })
    }

    fn listener(&mut self, at: &Route, file: &spec::Listener, all: &[spec::Listener]) -> Option<Listener> {
        let id =
            self.identify(Kind::Listener, at, &format!("{}_{}", file.protocol, file.protocol_port).to_lowercase())?;
        let mut listener = self.converter.listener(at, &id, file);
        listener.https_redirect = redirect::https_port(&mut self.converter, at, file, all);
        listener.allowed_cidrs.sort();
        listener.allowed_cidrs.dedup();
        listener.policies = self.policies(&at.field("l7policies"), &id, &file.l7policies);
        Some(listener)
    }

    /// As in Octavia, a position is a place in the list, and one past its end means the end.
    fn policies(&mut self, at: &Route, listener: &Id, written: &[spec::Policy]) -> Vec<Policy> {
        let (mut placed, mut order): (Vec<_>, Vec<_>) =
            (0..written.len()).partition(|&index| written[index].position.is_some());
        placed.sort_by_key(|&index| written[index].position);
        let mut previous = 0;
        for index in placed {
            let position = written[index].position.map_or(0, |position| position.get() as usize);
            if position == previous {
                let cause = format!("another policy has position {position}");
                self.converter.refuse::<()>(&at.item(index).field("position"), cause, "give each its own");
            }
            order.insert((position - 1).min(order.len()), index);
            previous = position;
        }
        let policy = |(place, index): (usize, usize)| {
            self.policy(&at.item(index), &format!("{listener}_policy{}", place + 1), &written[index])
        };
        order.into_iter().enumerate().filter_map(policy).collect()
    }

    fn policy(&mut self, at: &Route, id: &str, file: &spec::Policy) -> Option<Policy> {
        if file.rules.is_empty() {
            let remedy = "add one; PATH STARTS_WITH / matches every path";
            self.converter.refuse::<()>(&at.field("rules"), "a policy without rules matches nothing", remedy);
        }
        let mut written: Vec<_> = file.rules.iter().enumerate().collect();
        written.sort_by_key(|(_, rule)| (rule.kind, &rule.key, rule.compare_type, &rule.value));
        let rule = |(place, (index, rule)): (usize, (usize, &spec::Rule))| {
            let at = at.field("rules").item(index);
            let id = self.identify(Kind::Rule, &at, &format!("{id}_rule{}", place + 1))?;
            self.converter.rule(&at, &id, rule)
        };
        let rules = written.into_iter().enumerate().filter_map(rule).collect();
        let id = self.identify(Kind::Policy, at, id)?;
        Some(Policy { rules, ..self.converter.policy(at, &id, file)? })
    }

    fn pool(&mut self, at: &Route, file: &spec::Pool) -> Option<Pool> {
        if file.name.is_empty() {
            return self.converter.refuse(&at.field("name"), "is empty", "give the pool a name for listeners to use");
        }
        if self.converter.pools.contains_key(&file.name) {
            let cause = format!("another pool is named {}", quoted(&file.name));
            return self.converter.refuse(&at.field("name"), cause, "give each its own name");
        }
        let id = match file.name.parse::<Id>() {
            Ok(name) if name.len() <= LONGEST_NAME_AS_ID => self.identify(Kind::Pool, at, &name)?,
            _ => self.identify(Kind::Pool, at, &format!("pool_{}", short_digest(&file.name)))?,
        };
        self.converter.pools.insert(file.name.clone(), id.clone());
        let mut members = self.each(&at.field("members"), &file.members, |this, at, member| {
            let id = this.identify(Kind::Member, at, &format!("{id}_{}_{}", member.address, member.protocol_port))?;
            Some(this.converter.member(&id, member))
        });
        members.sort_by_key(Member::endpoint);
        let monitor = file.healthmonitor.as_ref().and_then(|monitor| {
            let at = at.field("healthmonitor");
            let id = self.identify(Kind::Monitor, &at, &format!("{id}_monitor"))?;
            self.converter.monitor(&at, &id, monitor)
        });
        if file.close_on_failback && !members.iter().any(|member| member.backup) {
            self.converter.refuse_given(at, "a member with backup: true", &[("close_on_failback", true)]);
        }
        if file.healthmonitor.is_none() {
            self.converter.refuse_given(
                at,
                "healthmonitor",
                &[("close_on_failure", file.close_on_failure == Some(true))],
            );
        }
        Some(Pool { members, monitor, ..self.converter.pool(at, &id, file) })
    }

    fn note_fault(&mut self, Fault { object, field, reason }: Fault) {
        let is_tuning = ["threads", "max_connections", "memory_mib"].contains(&field);
        let parent = match self.routes.get(&object) {
            Some(route) => route.clone(),
            None if is_tuning => Route::default().field("tuning"),
            None => Route::default(),
        };
        let at = parent.field(field);
        // A field that could not be converted is missing from the model, which is no second problem.
        let explains = |problem: &Problem| problem.route.0.starts_with(&at.0) && !problem.remedy.is_empty();
        if !self.converter.problems.iter().take(100).any(explains) {
            self.converter.note(&at, Problem::new(reason, ""));
        }
    }

    fn each<T, U>(&mut self, at: &Route, items: &[T], convert: impl Fn(&mut Self, &Route, &T) -> Option<U>) -> Vec<U> {
        items.iter().enumerate().filter_map(|(index, item)| convert(self, &at.item(index), item)).collect()
    }

    /// Makes an object's id, and remembers where the object is written.
    fn identify(&mut self, kind: Kind, at: &Route, text: &str) -> Option<Id> {
        match text.parse() {
            Ok(id) => {
                self.routes.insert(kind.of(&id), at.clone());
                Some(id)
            }
            Err(invalid) => self.converter.refuse(at, format!("its id {invalid}"), "choose another name"),
        }
    }
}
