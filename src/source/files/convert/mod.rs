//! From the fields of a file to the model, noting each problem with the field that caused it.
//!
//! Objects get ids from what identifies them, and lists whose order means nothing are sorted, so that reordering a file
//! changes nothing.

mod listener;
mod network;
mod pool;
mod tls;

use std::collections::HashMap;

use super::document::{Node, Route, quoted};
use super::format;
use super::problem::Problem;
use crate::digest::{hex, sha256};
use crate::model::{Fault, Id, Kind, Label, LoadBalancer, ObjectRef, Tuning, faults};

/// What the meaning of a file depends on beyond its own text.
pub trait Surroundings {
    /// The content of a file that the load balancer's file names.
    fn read(&mut self, name: &str) -> Result<Vec<u8>, Problem>;
    fn ovs_use_veth(&self) -> bool;
    fn unsupported(&self, load_balancer: &LoadBalancer) -> Vec<Fault>;
}

pub fn convert(
    id: &Id,
    file: &format::LoadBalancer,
    document: &Node,
    surroundings: &mut dyn Surroundings,
) -> Result<LoadBalancer, Vec<Problem>> {
    let mut converter =
        Converter { document, surroundings, pools: HashMap::new(), routes: HashMap::new(), problems: Vec::new() };
    match converter.load_balancer(id, file) {
        Some(load_balancer) if converter.problems.is_empty() => Ok(load_balancer),
        _ => Err(converter.problems),
    }
}

/// Its methods return `None` only after noting a problem.
struct Converter<'a> {
    document: &'a Node,
    surroundings: &'a mut dyn Surroundings,
    pools: HashMap<String, Id>,
    routes: HashMap<ObjectRef, Route>,
    problems: Vec<Problem>,
}

impl Converter<'_> {
    fn load_balancer(&mut self, id: &Id, file: &format::LoadBalancer) -> Option<LoadBalancer> {
        let top = Route::default();
        let vip_port = self.vip_port(id, file);
        let mut member_ports = self
            .each(&top.field("member_networks"), &file.member_networks, |this, at, it| this.member_port(id, at, it));
        member_ports.sort_by_key(|port| port.addresses[0].cidr);
        let mut pools = self.each(&top.field("pools"), &file.pools, Self::pool);
        pools.sort_by(|a, b| a.id.cmp(&b.id));
        let mut listeners = self.each(&top.field("listeners"), &file.listeners, Self::listener);
        listeners.sort_by_key(|listener| listener.port);
        listeners.sort_by_key(|listener| listener.protocol == crate::model::ListenerProtocol::Udp);

        let format::Tuning { threads, max_connections, memory_mib } = file.tuning;
        let load_balancer = LoadBalancer {
            id: id.clone(),
            name: Label::new(&file.name),
            admin_state_up: file.admin_state_up,
            vip_port: vip_port?,
            member_ports,
            listeners,
            pools,
            tuning: Tuning { threads, max_connections, memory_mib },
            access_log: file.access_log,
        };
        let mut found = faults(&load_balancer);
        if found.is_empty() && self.problems.is_empty() {
            found = self.surroundings.unsupported(&load_balancer);
        }
        found.into_iter().for_each(|fault| self.note_fault(fault));
        Some(load_balancer)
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
        let name = at.to_string();
        if !self.problems.iter().take(100).any(|problem| problem.field.starts_with(&name) && !problem.remedy.is_empty())
        {
            self.note(&at, Problem::new(reason, ""));
        }
    }

    fn each<T, U>(&mut self, at: &Route, items: &[T], convert: impl Fn(&mut Self, &Route, &T) -> Option<U>) -> Vec<U> {
        items.iter().enumerate().filter_map(|(index, item)| convert(self, &at.item(index), item)).collect()
    }

    fn note(&mut self, at: &Route, problem: Problem) {
        self.problems.push(problem.at(self.document.locate(at)).in_field(at));
    }

    fn refuse<T>(&mut self, at: &Route, cause: impl Into<String>, remedy: impl Into<String>) -> Option<T> {
        self.note(at, Problem::new(cause, remedy));
        None
    }

    /// Nothing is accepted and then ignored: each of `fields` that is given is refused, because it `needs` something.
    fn refuse_given(&mut self, at: &Route, needs: &str, fields: &[(&str, bool)]) {
        for (field, _) in fields.iter().filter(|(_, given)| *given) {
            self.note(
                &at.field(field),
                Problem::new(format!("has no effect without {needs}"), "remove it, or set that"),
            );
        }
    }

    /// Makes an object's id, and remembers where the object is written.
    fn identify(&mut self, kind: Kind, at: &Route, text: &str) -> Option<Id> {
        match text.parse() {
            Ok(id) => {
                self.routes.insert(kind.of(&id), at.clone());
                Some(id)
            }
            Err(invalid) => self.refuse(at, format!("its id {invalid}"), "choose another name"),
        }
    }

    fn pool_named(&mut self, at: &Route, name: &str) -> Option<Id> {
        if let Some(id) = self.pools.get(name) {
            return Some(id.clone());
        }
        let mut names: Vec<_> = self.pools.keys().take(1000).map(|name| quoted(name)).collect();
        names.sort();
        let remedy = match names.len() {
            0 => "add it under pools".to_owned(),
            1..=10 => format!("add it under pools, or name one of {}", names.join(", ")),
            _ => "add it under pools, or name one that is there".to_owned(),
        };
        self.refuse(at, format!("there is no pool named {}", quoted(name)), remedy)
    }
}

/// Sixteen hexadecimal digits that stand for `text`.
fn short_digest(text: &str) -> String {
    hex(&sha256(text.as_bytes())[..8])
}
