//! One load balancer on this host: the order in which its parts are brought into line, and what is recorded.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Result;
use tokio::sync::Notify;
use tracing::{debug, error, info, warn};

use super::proxy::{Proxy, Rejected};
use super::{ApplyError, Plan, Shared, View};
use crate::health::Probes;
use crate::model::{self, Draft, Effective, Id, LoadBalancer, MemberHealth, Method, Plug, Refusal};
use crate::net::Namespace;
use crate::store::{self, Change, Ledger, Record};
use crate::udp::Forwarder;

const RECORD: &str = "record.json";
const LEDGER: &str = "ledger.json";

/// A build that takes longer is waiting for something, not using a core, and lets the next one begin.
const LONGEST_TURN: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Strictness {
    /// Any fault refuses the draft, and its refusals are taken as already settled.
    Whole,
    EachObject,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Phase {
    Held,
    /// A removal has begun, so nothing may be repaired.
    Removing,
    Removed,
}

pub struct Balancer {
    id: Id,
    directory: PathBuf,
    phase: Phase,
    record: Record,
    record_is_saved: bool,
    ledger: Ledger,
    /// `None` until it is built, and nothing is tended until then.
    namespace: Option<Namespace>,
    /// False from when the network is given a new model until that model is recorded or the old one put back.
    network_follows_record: bool,
    proxy: Proxy,
    forwarder: Forwarder,
    probes: Probes,
    /// Wakes the keeper.
    ring: Arc<dyn Fn() + Send + Sync>,
    members: BTreeMap<Id, MemberHealth>,
    change_error: Option<String>,
    upkeep_error: Option<String>,
}

impl Balancer {
    /// Finds what the state directory records and what runs. It changes nothing.
    pub fn adopt(shared: &Shared, id: &Id, wake: Arc<Notify>) -> Self {
        fn or_default<T: Default>(loaded: Result<Option<T>>) -> T {
            loaded.inspect_err(|cause| warn!("{cause:#}; going on without it")).ok().flatten().unwrap_or_default()
        }
        let directory = shared.state.of(id);
        let record: Record = or_default(store::load(&directory.join(RECORD)));
        let is_ours = directory.exists();
        let namespace = is_ours.then(|| or_default(shared.net.open(id).map(Some))).flatten();
        let ring: Arc<dyn Fn() + Send + Sync> = Arc::new(move || wake.notify_one());
        let probes = Probes::new(ring.clone(), record.probed_down.clone());
        Self {
            id: id.clone(),
            phase: Phase::Held,
            members: probes.health(),
            record,
            record_is_saved: true,
            ledger: or_default(store::load(&directory.join(LEDGER))),
            namespace,
            network_follows_record: false,
            proxy: Proxy::adopt(shared.proxies.clone(), id.clone(), directory.clone(), ring.clone()),
            forwarder: Forwarder::default(),
            probes,
            ring,
            change_error: None,
            upkeep_error: None,
            directory,
        }
    }

    pub fn is_removed(&self) -> bool {
        self.phase == Phase::Removed
    }

    pub fn distrust_inherited(&mut self) {
        self.proxy.distrust_inherited();
    }

    pub async fn apply(&mut self, shared: &Shared, draft: Draft, strictness: Strictness) -> Result<(), ApplyError> {
        self.phase = Phase::Held;
        let result = if self.namespace.is_some() {
            self.settle(shared, draft, strictness).await
        } else {
            // Only builds take turns: a change to what already runs never waits behind a cold start.
            let turn = shared.builds.acquire().await;
            let mut build = std::pin::pin!(self.settle(shared, draft, strictness));
            let early = tokio::time::timeout(LONGEST_TURN, &mut build).await;
            drop(turn);
            match early {
                Ok(result) => result,
                Err(_) => build.await,
            }
        };
        self.change_error = result.as_ref().err().map(|cause| format!("{cause:#}"));
        if result.is_err() {
            shared.metrics.failures.inc();
            // The network may have changed before the step that failed.
            self.tend(shared).await;
            return result;
        }
        self.upkeep_error = None;
        self.observe().await;
        Ok(self.save_record().await?)
    }

    /// Serves the draft. If haproxy rejects it for a reason that validation did not foresee, the objects that
    /// changed are refused instead, so that one of them cannot block every later change.
    async fn settle(&mut self, shared: &Shared, draft: Draft, strictness: Strictness) -> Result<(), ApplyError> {
        let unsupported = |lb: &LoadBalancer| shared.proxies.unsupported(lb);
        if strictness == Strictness::Whole {
            let Draft { load_balancer, refusals } = draft;
            let faults = [model::faults(&load_balancer), unsupported(&load_balancer)].concat();
            if let Some(fault) = faults.first() {
                return Err(ApplyError::Refused(format!("{}: {fault}", fault.object)));
            }
            return self.converge(shared, Effective { load_balancer, refusals }).await;
        }

        let last_good = self.record.model.clone();
        let effective = |draft| {
            model::effective(draft, last_good.as_deref(), unsupported).map_err(|bad| ApplyError::Refused(bad.reason))
        };
        let wanted = effective(draft)?;
        let reason = match self.converge(shared, wanted.clone()).await {
            Err(ApplyError::Refused(reason)) => reason,
            other => return other,
        };
        let changed = model::changed_objects(last_good.as_deref(), &wanted.load_balancer);
        let known = |object: &&model::ObjectRef| self.record.refusals.iter().any(|old| old.object == **object);
        let known: Vec<_> = changed.iter().filter(known).cloned().collect();
        for suspects in [known, changed].into_iter().filter(|suspects| !suspects.is_empty()) {
            let refusals = suspects.into_iter().map(|object| Refusal::new(object, &reason)).collect();
            let mut fallback = effective(Draft { load_balancer: wanted.load_balancer.clone(), refusals })?;
            fallback.refusals.extend(wanted.refusals.iter().cloned());
            match self.converge(shared, fallback).await {
                Err(ApplyError::Refused(_)) => {}
                other => return other,
            }
        }
        Err(ApplyError::Refused(reason))
    }

    async fn converge(&mut self, shared: &Shared, wanted: Effective) -> Result<(), ApplyError> {
        let Effective { load_balancer: lb, refusals } = wanted;
        let began = Instant::now();
        shared.state.claim(&self.id)?;
        self.note_switch_ports(&lb).await?;

        self.network_follows_record = false;
        let network = shared.net.converge(&lb).await?;
        let namespace = self.namespace.insert(network.namespace).clone();
        let down = self.probe(&namespace, &lb);
        let outcome = self.proxy.converge(&lb, &namespace, &down).await.map_err(|cause| {
            if cause.is::<Rejected>() { ApplyError::Refused(format!("{cause:#}")) } else { cause.into() }
        })?;
        let forwarding = self.forwarder.converge(&namespace, &lb, &down).await?;

        let differences = model::describe_change(self.record.model.as_deref(), &lb);
        let steps = [network.steps, forwarding].concat();
        let is_changed = !differences.is_empty() || !steps.is_empty();
        let method = outcome.method.max(if is_changed { Method::Live } else { Method::Unchanged });
        if method != Method::Unchanged {
            let summary = summarize(if differences.is_empty() { steps } else { differences }, method);
            let milliseconds = (began.elapsed().as_secs_f64() * 10_000.0).round() / 10.0;
            info!(%method, reason = outcome.reason, milliseconds, "{summary}");
            shared.metrics.changes(method).inc();
            let at = jiff::Timestamp::now().as_second();
            self.edit_record().last_change = Some(Change { at, summary, method, reason: outcome.reason, milliseconds });
        }
        if refusals != self.record.refusals {
            for Refusal { object, reason, .. } in refusals.iter().filter(|new| !self.record.refusals.contains(new)) {
                warn!("refused {object}: {reason}");
            }
            self.edit_record().refusals = refusals;
        }
        if self.record.model.as_deref() != Some(&lb) {
            self.ledger.retain(&lb.listeners.iter().map(|listener| &listener.id).collect());
            let record = self.edit_record();
            record.tentative_ports.retain(|tentative| lb.ports().all(|port| port != tentative));
            record.model = Some(Arc::new(lb));
        }
        self.network_follows_record = true;
        Ok(())
    }

    /// A veth pair goes with its namespace, but a switch keeps its ports, so they are recorded before they are made.
    async fn note_switch_ports(&mut self, lb: &LoadBalancer) -> Result<()> {
        for port in lb.ports().filter(|port| matches!(port.plug, Plug::OpenVswitch { .. })) {
            if !self.known_ports().any(|known| known == port) {
                self.edit_record().tentative_ports.push(port.clone());
            }
        }
        self.save_record().await
    }

    fn known_ports(&self) -> impl Iterator<Item = &model::Port> {
        self.record.model.iter().flat_map(|lb| lb.ports()).chain(&self.record.tentative_ports)
    }

    /// Runs the probes that the model asks for, and gives the members that they have found dead.
    fn probe(&mut self, namespace: &Namespace, lb: &LoadBalancer) -> BTreeSet<Id> {
        self.probes.converge(namespace, lb, &self.members);
        let dead = self.probes.health().into_iter().filter(|(_, health)| health.down);
        let down: BTreeSet<Id> = dead.map(|(member, _)| member).collect();
        if !down.iter().eq(&self.record.probed_down) {
            self.edit_record().probed_down = down.iter().cloned().collect();
        }
        down
    }

    /// Puts back whatever has drifted from the last good model, then polls.
    pub async fn tend(&mut self, shared: &Shared) {
        let (Phase::Held, Some(lb), Some(namespace)) = (self.phase, self.record.model.clone(), self.namespace.clone())
        else {
            return;
        };
        // One part's failure must not keep the others from their repairs.
        let network = self.repair_network(shared, &lb).await;
        let namespace = self.namespace.clone().unwrap_or(namespace);
        let down = self.probe(&namespace, &lb);
        let proxy = self.proxy.tend(&lb, &namespace, &down).await.map(|tended| {
            shared.metrics.respawns.inc_by(tended.respawned.into());
            shared.metrics.repairs.inc_by(tended.repaired.into());
        });
        let forwarding = self.forwarder.converge(&namespace, &lb, &down).await.map(|steps| {
            steps.iter().for_each(|step| info!("{step}"));
        });
        self.observe().await;
        let saved = self.save_record().await;

        let failure = network.and(proxy).and(forwarding).and(saved).err().map(|cause| format!("{cause:#}"));
        if let Some(cause) = failure.as_ref().filter(|_| failure != self.upkeep_error) {
            error!("{cause}");
        }
        self.upkeep_error = failure;
    }

    async fn repair_network(&mut self, shared: &Shared, lb: &LoadBalancer) -> Result<()> {
        if self.network_follows_record && shared.net.is_intact(&self.id) {
            return Ok(());
        }
        if shared.source.get().is_some_and(|source| source.may_repair_network(&self.id)) {
            // Boxed, like all rare work under `tend`, so that an idle poll carries none of its state.
            let network = Box::pin(shared.net.converge(lb)).await?;
            (self.namespace, self.network_follows_record) = (Some(network.namespace), true);
            if !network.steps.is_empty() {
                warn!("repaired the network: {}", network.steps.join("; "));
                shared.metrics.repairs.inc();
            }
        }
        Ok(())
    }

    /// Reads health and counters. What cannot be read keeps its last value.
    pub async fn observe(&mut self) {
        let (Phase::Held, Some(lb), Some(namespace)) = (self.phase, self.record.model.clone(), &self.namespace) else {
            return;
        };
        let unread = |cause: &anyhow::Error| debug!("{cause:#}");
        let mut readings = self.forwarder.readings(namespace, &lb).await.inspect_err(unread).unwrap_or_default();
        let observation = self.proxy.observe().await;
        readings.extend(observation.readings);
        self.members = observation.members;
        for (member, probed) in self.probes.health() {
            let health = self.members.entry(member).or_default();
            *health = MemberHealth { traffic: health.traffic, ..probed };
        }

        let listeners: BTreeSet<&Id> = lb.listeners.iter().map(|listener| &listener.id).collect();
        readings.retain(|reading| listeners.contains(&reading.listener));
        // Totals are stored before they are shown, so that a crash cannot make them fall.
        if self.ledger.record(readings) {
            store::save(&self.directory.join(LEDGER), &self.ledger).unwrap_or_else(|cause| warn!("{cause:#}"));
        }
    }

    pub async fn remove(&mut self, shared: &Shared) -> Result<()> {
        self.phase = Phase::Removing;
        if self.directory.exists() {
            self.tear_down(shared).await?;
            shared.state.disown(&self.id)?;
            info!("removed");
        }
        self.phase = Phase::Removed;
        Ok(())
    }

    pub async fn suspend(&mut self, shared: &Shared) -> Result<()> {
        if self.phase == Phase::Held && self.directory.exists() {
            self.observe().await;
            self.tear_down(shared).await?;
        }
        Ok(())
    }

    async fn tear_down(&mut self, shared: &Shared) -> Result<()> {
        // Their sockets would keep the namespace alive.
        self.probes = Probes::new(self.ring.clone(), self.record.probed_down.clone());
        self.forwarder = Forwarder::default();
        self.namespace = None;
        let stopped = self.proxy.destroy().await;
        let ports: Vec<_> = self.known_ports().cloned().collect();
        let result = stopped.and(shared.net.destroy(&self.id, &ports).await);
        self.change_error = result.as_ref().err().map(|cause| format!("{cause:#}"));
        result
    }

    pub async fn plan(&self, shared: &Shared, lb: &LoadBalancer) -> Result<Plan> {
        if let Some(fault) = shared.proxies.unsupported(lb).first() {
            anyhow::bail!("{}: {fault}", fault.object);
        }
        let mut steps = model::describe_change(self.record.model.as_deref(), lb);
        steps.extend(shared.net.preview(lb).await?);
        let outcome = self.proxy.preview(lb)?;
        let method = outcome.method.max(if steps.is_empty() { Method::Unchanged } else { Method::Live });
        Ok(Plan { steps, method, reason: outcome.reason })
    }

    pub fn view(&self) -> View {
        let listeners = self.record.model.iter().flat_map(|lb| &lb.listeners);
        View {
            id: self.id.clone(),
            model: self.record.model.clone(),
            refusals: self.record.refusals.clone(),
            is_built: self.namespace.is_some(),
            haproxy_serves: self.proxy.is_serving(),
            host_error: self.change_error.clone().or_else(|| self.proxy.trouble()).or(self.upkeep_error.clone()),
            source_error: None,
            revision: None,
            warning: None,
            total: self.ledger.grand_total(),
            members: self.members.clone(),
            listeners: listeners.map(|listener| (listener.id.clone(), self.ledger.total(&listener.id))).collect(),
            last_change: self.record.last_change.clone(),
        }
    }

    fn edit_record(&mut self) -> &mut Record {
        self.record_is_saved = false;
        &mut self.record
    }

    async fn save_record(&mut self) -> Result<()> {
        if !self.record_is_saved {
            let (path, record) = (self.directory.join(RECORD), self.record.clone());
            tokio::task::spawn_blocking(move || store::save(&path, &record)).await??;
            self.record_is_saved = true;
        }
        Ok(())
    }
}

/// One line, however large the change.
fn summarize(mut steps: Vec<String>, method: Method) -> String {
    const SHOWN: usize = 8;
    if steps.is_empty() {
        return if method == Method::Live { "update haproxy".to_owned() } else { format!("{method} haproxy") };
    }
    if steps.len() > SHOWN {
        let rest = steps.split_off(SHOWN - 1).len();
        steps.push(format!("and {rest} more"));
    }
    steps.join("; ")
}
