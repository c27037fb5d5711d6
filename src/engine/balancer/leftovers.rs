//! Ports and addresses that the recorded model lacks, but that connections may still use.

use std::net::IpAddr;

use super::{Balancer, NetworkState};
use crate::model::{Model, Port};
use crate::net::{self, Namespace};
use crate::store::Leftover;

impl Balancer {
    /// Gives the processes that are finishing the `ports` that this change replaced, and those of failed changes.
    pub(super) fn keep_while_in_use(&mut self, mut ports: Vec<Port>, added: &[Port]) {
        if !self.record.leftovers.is_empty() {
            ports.extend(self.edit_record().leftovers.extract_if(.., |it| it.users.is_empty()).map(|it| it.port));
        }
        let users = self.proxy.finishing();
        for port in ports.into_iter().filter(|port| !added.contains(port) && !users.is_empty()) {
            self.edit_record().leftovers.insert(0, Leftover { port, users: users.clone() });
        }
    }

    /// The ports of `new`, with only the addresses that the recorded model lacks.
    pub(super) fn added_ports(&self, new: &Model) -> Vec<Port> {
        let Some(old) = &self.record.model else { return Vec::new() };
        let held: Vec<_> = old.ports_with_vips().into_iter().flat_map(|port| port.addresses).collect();
        without_addresses(replaced_ports(new, old), |ip| held.iter().any(|own| own.cidr.ip() == ip))
    }

    /// A process reuses its connections to members for as long as it runs, so only a new one can let go of a port.
    pub(super) fn reason_to_reload(&self, new: &Model, added: &[Port]) -> Option<&'static str> {
        let is_abandoned = |it: &Leftover| it.users.is_empty() && !added.contains(&it.port);
        (net::reroutes_a_member(self.record.model.as_ref()?, new) || self.record.leftovers.iter().any(is_abandoned))
            .then_some("members were reached through a port that is being removed")
    }

    /// Drops from the record those that nothing uses any more, and says whether there were any.
    pub(super) async fn forget_unused_leftovers(&mut self, namespace: &Namespace) -> bool {
        if self.record.leftovers.is_empty() {
            return false;
        }
        let has_tried = self.record.leftovers.iter().any(|leftover| leftover.users.is_empty());
        let sources = if has_tried { namespace.tcp_addresses().await.unwrap_or_default() } else { [].into() };
        let (finishing, is_changing) = (self.proxy.finishing(), self.record.is_changing);
        let is_used = |Leftover { port, users }: &Leftover| match &users[..] {
            // Until the rollback is complete, a process of the failed change may be serving.
            [] => is_changing || port.addresses.iter().any(|own| sources.contains(&own.cidr.ip())),
            _ => users.iter().any(|user| finishing.contains(user)),
        };
        let has_unused = !self.record.leftovers.iter().all(is_used);
        if has_unused {
            self.edit_record().leftovers.retain(is_used);
            self.network = NetworkState::Changed;
        }
        has_unused
    }
}

/// The ports of `old` that `new` lacks, or has with other addresses or routes.
pub fn replaced_ports(old: &Model, new: &Model) -> Vec<Port> {
    let (mut ports, staying) = (old.ports_held(), new.ports_held());
    ports.retain(|port| !staying.iter().any(|same| same.id == port.id && same.addresses == port.addresses));
    if !ports.is_empty() {
        net::pin_routes_of_leaving_members(&mut ports, old, new);
    }
    ports
}

pub fn without_addresses(mut ports: Vec<Port>, is_dropped: impl Fn(IpAddr) -> bool) -> Vec<Port> {
    ports.iter_mut().for_each(|port| port.addresses.retain(|own| !is_dropped(own.cidr.ip())));
    ports.into_iter().filter(|port| !port.addresses.is_empty()).collect()
}
