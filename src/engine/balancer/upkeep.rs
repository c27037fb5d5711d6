//! What happens between changes: repairing drift, taking away leftovers, and reading health and counters.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use tracing::{debug, error, info, warn};

use super::{Balancer, NetworkState, Phase, Unwritten};
use crate::engine::Shared;
use crate::haproxy::Goal;
use crate::model::{Id, MemberHealth};
use crate::net::Layout;
use crate::store::{Ledger, disk};

/// A haproxy that takes longer to replace costs the instance its VIPs.
const LONGEST_RESPAWN: Duration = Duration::from_secs(1);

impl Balancer {
    /// Puts back whatever differs from the recorded model, then polls.
    pub async fn tend(&mut self, shared: &Shared) {
        let (Phase::Held, Some(model), Some(namespace)) =
            (self.phase, self.record.model.clone(), self.namespace.clone())
        else {
            return;
        };
        let unless_revived = self
            .pair
            .as_ref()
            .filter(|_| !self.proxy.is_serving())
            .and_then(|_| self.candidate.resign_after(LONGEST_RESPAWN));
        // One part's failure must not keep the others from their repairs.
        let mut network = self.repair_network(shared).await;
        let (lb, namespace) = (&model.load_balancer, self.namespace.clone().unwrap_or(namespace));
        let down = self.probe(&namespace, lb);
        let prepared = self.prepare_for_peers(&namespace, &model).await;
        let duty = self.duty_to_peers(&model);
        let goal = Goal { lb, earlier: None, namespace: &namespace, down: &down, duty: duty.as_ref() };
        let proxy = self.tend_proxy(shared, goal).await;
        drop(unless_revived);
        let forwarding = self.forwarder.converge(&namespace, &model, &down).await.map(|steps| {
            steps.iter().for_each(|step| info!("{step}"));
        });
        self.observe().await;
        self.note_faults(shared);
        let peers = prepared.and(Box::pin(self.tend_peers(shared)).await);
        if self.forget_unused_leftovers(&namespace).await {
            network = self.repair_network(shared).await;
        }
        // The state directory may have been moved or emptied.
        self.record_is_saved &= self.record_file.path().exists();
        // The next failure of a member or of haproxy must not wait for the disk. The engine reports one that stalls.
        let saved = self.save_record_within(disk::BRIEFLY).await;
        let saved = saved.or_else(|cause| if cause.is::<disk::Stalled>() { Ok(()) } else { Err(cause) });

        self.is_impaired = network.is_err() || forwarding.is_err();
        let failure = network.and(proxy).and(forwarding).and(peers).and(saved).err().map(|cause| format!("{cause:#}"));
        if let Some(cause) = failure.as_ref().filter(|_| failure != self.upkeep_error) {
            error!("{cause}");
        }
        self.upkeep_error = failure;
    }

    pub(super) fn note_faults(&mut self, shared: &Shared) {
        let peers = self.pair.as_ref().zip(self.record.model.as_ref()).map(|(pair, model)| pair.fellow_macs(model));
        let before = std::mem::replace(&mut self.faults, shared.net.faults(&self.id, &peers.unwrap_or_default()));
        self.faults.causes.iter().filter(|it| !before.causes.contains(it)).for_each(|cause| error!("{cause}"));
        if self.faults.causes.is_empty() && !before.causes.is_empty() {
            info!("the network's fault has cleared");
        }
    }

    async fn tend_proxy(&mut self, shared: &Shared, goal: Goal<'_>) -> Result<()> {
        let tended = self.proxy.tend(goal).await?;
        shared.metrics.respawns.inc_by(tended.respawned.into());
        shared.metrics.repairs.inc_by(tended.repaired.into());
        if self.pair.as_mut().is_some_and(|pair| pair.take_clients_to_shed()) {
            Box::pin(self.proxy.converge(goal, Some("only a process that is stopping ends its clients' keep-alive")))
                .await?;
        }
        if self.record.is_changing {
            // An agent that was killed may have left haproxy on a model whose network has just been taken back.
            Box::pin(self.proxy.converge(goal, None)).await?;
            self.edit_record().is_changing = false;
        }
        Ok(())
    }

    async fn repair_network(&mut self, shared: &Shared) -> Result<()> {
        if self.network == NetworkState::AsRecorded && shared.net.is_intact(&self.id) {
            return Ok(());
        }
        if shared.source.get().is_some_and(|source| source.may_repair_network(&self.id)) {
            let is_drift = self.network != NetworkState::Changed;
            // Boxed, like all rare work under `tend`, so that an idle poll carries none of its state.
            let steps = Box::pin(self.converge_network_on_record(shared)).await?;
            if !steps.is_empty() && is_drift {
                warn!("repaired the network: {}", steps.join("; "));
                shared.metrics.repairs.inc();
            } else if !steps.is_empty() {
                info!("{}", steps.join("; "));
            }
        }
        Ok(())
    }

    /// Returns what was done, in words.
    pub(super) async fn converge_network_on_record(&mut self, shared: &Shared) -> Result<Vec<String>> {
        let Some(model) = &self.record.model else { return Ok(Vec::new()) };
        let network = shared.net.converge(&self.id, Layout::keeping(model, &self.leftover_ports())).await?;
        (self.namespace, self.network) = (Some(network.namespace), NetworkState::AsRecorded);
        Ok(network.steps)
    }

    /// Reads health and counters. What cannot be read keeps its last value.
    pub async fn observe(&mut self) {
        let (Phase::Held, Some(model), Some(namespace)) = (self.phase, self.record.model.clone(), &self.namespace)
        else {
            return;
        };
        let lb = &model.load_balancer;
        let unread = |cause: &anyhow::Error| debug!("{cause:#}");
        let udp = self.forwarder.traffic(namespace, lb).await.inspect_err(unread).unwrap_or_default();
        let mut readings = udp.readings;
        let observation = self.proxy.observe(lb, &self.record.probed_down).await;
        readings.extend(observation.readings);
        let mut members = observation.members;
        for (member, traffic) in udp.members {
            members.entry(member).or_default().traffic = traffic;
        }
        for (member, tally) in self.probes.tallies() {
            let health = members.entry(member).or_default();
            *health = MemberHealth { traffic: health.traffic, ..tally.health };
        }
        let before = std::mem::replace(&mut self.members, Arc::new(members.into()));
        self.note_transitions(lb, &before);

        let listeners: BTreeSet<&Id> = lb.listeners.iter().map(|listener| &listener.id).collect();
        readings.retain(|reading| listeners.contains(&reading.listener));
        let earlier = self.ledger.clone();
        let has_grown = self.ledger.record(readings) | udp.lost.is_some_and(|lost| self.ledger.record_shared(lost));
        if model.has_peers() || self.pair.is_some() {
            Box::pin(self.observe_peers()).await;
        }
        if has_grown || self.unwritten.is_some() {
            Box::pin(self.save_ledger(earlier)).await;
        }
    }

    /// Totals are stored before they are shown, so that a crash cannot make them fall.
    async fn save_ledger(&mut self, earlier: Ledger) {
        let failure = self.ledger_file.save(self.ledger.clone(), disk::BRIEFLY).await.err();
        match (failure.map(|cause| format!("{cause:#}")), &mut self.unwritten) {
            (None, _) => self.unwritten = None,
            (Some(_), None) => self.unwritten = Some(Box::new(Unwritten { last_written: earlier, cause: None })),
            (Some(cause), Some(unwritten)) => {
                if unwritten.cause.replace(cause.clone()).is_none() {
                    warn!("{cause}; the totals stand still until they can be written");
                }
            }
        }
    }
}
