//! The agent's own probes, and which members they keep from traffic.

use std::collections::BTreeSet;

use super::Balancer;
use crate::model::{Id, LoadBalancer};
use crate::net::Namespace;

impl Balancer {
    /// As `probe`, for a model that is about to replace the recorded one.
    pub(super) async fn probe_for_change(&mut self, namespace: &Namespace, lb: &LoadBalancer) -> BTreeSet<Id> {
        self.probe(namespace, lb)
    }

    /// Runs the probes that the model asks for, and gives the members that they have found dead.
    pub(super) fn probe(&mut self, namespace: &Namespace, lb: &LoadBalancer) -> BTreeSet<Id> {
        self.probes.converge(namespace, lb, &self.members);
        let dead = self.probes.health().into_iter().filter(|(_, health)| health.down);
        let down: BTreeSet<Id> = dead.map(|(member, _)| member).collect();
        if !down.iter().eq(&self.record.probed_down) {
            self.edit_record().probed_down = down.iter().cloned().collect();
        }
        down
    }
}
