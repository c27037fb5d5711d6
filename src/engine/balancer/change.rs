//! A change, all or nothing.
//!
//! The network gains what the new model needs and keeps what the old one had. Then UDP switches, and haproxy last,
//! because its reload is the one step that cannot be taken back unseen. Until it has succeeded nothing is lost, and
//! converging on the record rolls back. After it, the model is recorded and what only the old one needed is taken away.

mod preview;
mod wiring;

use std::borrow::Cow;
use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Result;
use tracing::{info, warn};

use super::admission::Strictness;
use super::leftovers::{replaced_ports, without_addresses};
use super::{Balancer, NetworkState, Phase};
use crate::engine::Shared;
use crate::engine::source::ApplyError;
use crate::engine::turns::in_turn;
use crate::haproxy::config::Peering;
use crate::haproxy::{Goal, Rejected};
use crate::model::{self, Draft, Effective, Method, Model, Plug, Port, Refusal};
use crate::net::{self, Layout};
use crate::store::{Change, Leftover};

/// A build that takes longer is waiting for something, not using a core, and lets the next one begin.
const LONGEST_TURN: Duration = Duration::from_secs(1);

impl Balancer {
    pub(super) async fn apply(
        &mut self,
        shared: &Shared,
        draft: Draft,
        strictness: Strictness,
    ) -> Result<(), ApplyError> {
        self.phase = Phase::Held;
        let is_built = self.namespace.is_some();
        let result = match shared.net.check_fit(&self.id, &draft.model, self.served()).await {
            Ok(()) => self.serve(shared, draft, strictness).await,
            Err(cause) => Err(cause.into()),
        };
        let error = result.as_ref().err().map(|cause| format!("{cause:#}"));
        if matches!(result, Err(ApplyError::Refused(_))) && error != self.change_error {
            warn!("refused: {}", error.as_deref().unwrap_or_default());
        }
        self.change_error = error;
        if result.is_err() {
            shared.metrics.failures.inc();
            Box::pin(self.roll_back(shared, is_built))
                .await
                .unwrap_or_else(|cause| warn!("cannot roll back: {cause:#}"));
            return result;
        }
        self.upkeep_error = None;
        self.note_faults(shared);
        if self.proxy.await_first_checks().await {
            self.observe().await;
        }
        if !is_built {
            self.admit_first_members(shared).await;
        }
        Box::pin(self.await_election(shared)).await?;
        Ok(self.save_record().await?)
    }

    /// The recorded model, unless it has yet to be built.
    fn served(&self) -> Option<&Model> {
        self.record.model.as_deref().filter(|_| self.namespace.is_some())
    }

    async fn roll_back(&mut self, shared: &Shared, was_built: bool) -> Result<()> {
        match (self.namespace.clone(), self.last_good()) {
            (Some(_), Some(last_good)) if !was_built => {
                // The recorded addresses have been free for others to take.
                let reservation = self.require_free_addresses(shared, &last_good.model, &[]).await;
                if let Err(cause) = reservation {
                    let error = self.change_error.take();
                    self.tear_down(shared).await?;
                    self.change_error = error;
                    return Err(cause);
                }
                self.tend(shared).await;
            }
            (Some(_), Some(_)) => self.tend(shared).await,
            (Some(namespace), None) => self.forwarder.undo_first_rules(&namespace).await?,
            // As after a reboot, when the version before this one may still be able to serve.
            (None, Some(last_good)) => self.serve_what_still_can(shared, last_good).await?,
            (None, None) => {}
        }
        Ok(())
    }

    pub(super) async fn converge(&mut self, shared: &Shared, wanted: Effective) -> Result<(), ApplyError> {
        // What another agent has must not be recorded as ours.
        shared.net.open(&self.id)?;
        shared.state.claim(&self.id)?;
        let is_built = self.namespace.is_some();
        if wanted.model.has_peers() {
            shared.vrrp.binary()?;
        }
        // While it has peers, the election sees to the VIPs that it shares with them.
        let skips_vips = self.has_vips() || wanted.model.has_peers();
        let held = self.served().map(if skips_vips { Model::ports_with_vips } else { Model::ports_held });
        let _reservation =
            Box::pin(self.require_free_addresses(shared, &wanted.model, &held.unwrap_or_default())).await?;
        in_turn(&shared.builds, LONGEST_TURN, is_built, || self.change_to(shared, wanted)).await
    }

    async fn change_to(&mut self, shared: &Shared, Effective { model, refusals }: Effective) -> Result<(), ApplyError> {
        let (began, old, lb) = (Instant::now(), self.record.model.clone(), &model.load_balancer);
        let replaced = old.as_deref().map(|old| replaced_ports(old, &model)).unwrap_or_default();
        let forwards_udp = lb.has_udp_listener() || old.iter().any(|old| old.load_balancer.has_udp_listener());
        let rewires = old.as_ref().is_some_and(|old| old.ports_with_vips() != model.ports_with_vips());
        let added = self.added_ports(&model);
        let must_reload = self.reason_to_reload(&model, &added);
        let served = old.as_deref().filter(|_| self.namespace.is_some());
        // Rolling back ends the UDP flows that began on the new network or rules, so a rejection must come first.
        if (rewires || forwards_udp)
            && self.proxy.preview(lb, Peering::of(&model.instance).as_ref(), must_reload)?.method == Method::Reload
            && let Some(reason) = shared.haproxy.try_out(lb.clone(), self.directory.clone()).await?
        {
            return Err(ApplyError::Refused(reason));
        }
        self.note_intent(&model, &added, rewires).await?;

        if let Some(old) = served.filter(|old| old.has_peers() && !model.has_peers()) {
            Box::pin(self.leave_seat(old, &model)).await?;
        }
        self.network = NetworkState::Changed;
        let at_both = with_old_vips(&model, old.as_deref());
        let leaving = at_both.load_balancer.vips[lb.vips.len()..].to_vec();
        // VIPs that float are no port's, so those that leave stay by this way.
        let floats = model.has_peers() && served.is_some_and(Model::has_peers);
        let interim = with_old_macs(if floats { &at_both } else { &model }, old.as_deref());
        let mut earlier = [replaced.clone(), self.leftover_ports()].concat();
        // After a reboot no connection needs a port's old addresses, and others may have them by now.
        earlier.retain(|old| self.namespace.is_some() || model.instance.ports().all(|port| port.id != old.id));
        let layout = |in_force| Layout { forwards_udp, ..Layout::adding_to(&interim, &earlier, in_force) };
        let net::Converged { namespace, mut steps } = shared.net.converge(&self.id, layout(&replaced)).await?;
        self.namespace = Some(namespace.clone());
        let down = self.probe_for_change(&namespace, lb).await;
        self.prepare_for_peers(&namespace, &model).await?;
        steps.extend(self.forwarder.switch(&namespace, &at_both, &down).await?);
        if !replaced.is_empty() {
            // The connections that haproxy makes from here on must not depend on an address that is about to go.
            steps.extend(shared.net.converge(&self.id, layout(&[])).await?.steps);
        }
        let (earlier, duty) = (old.as_ref().map(|old| &old.load_balancer), self.duty_to_peers(&model));
        let goal = Goal { lb, earlier, namespace: &namespace, down: &down, duty: duty.as_ref() };
        let effect = self.proxy.converge(goal, must_reload).await.map_err(|cause| {
            if cause.is::<Rejected>() { ApplyError::Refused(format!("{cause:#}")) } else { cause.into() }
        })?;

        let differences = model::describe_change(old.as_deref(), &model);
        let is_changed = !differences.is_empty() || !steps.is_empty();
        let method = effect.method.max(if is_changed { Method::Live } else { Method::Unchanged });
        if method != Method::Unchanged {
            let summary = summarize(if differences.is_empty() { steps } else { differences }, method);
            let milliseconds = (began.elapsed().as_secs_f64() * 10_000.0).round() / 10.0;
            info!(%method, reason = effect.reason, milliseconds, "{summary}");
            shared.metrics.changes(method).inc();
            let at = jiff::Timestamp::now().as_second();
            self.edit_record().last_change = Some(Change { at, summary, method, reason: effect.reason, milliseconds });
        }
        let tidied = self.forwarder.tidy(&namespace).await;
        let left =
            if leaving.is_empty() { Ok(vec![]) } else { self.forwarder.converge(&namespace, &model, &down).await };
        let floating: Vec<_> = lb.vip_addresses().filter(|_| model.has_peers()).collect();
        let unseated = match served.filter(|_| model.has_peers()) {
            Some(old) => Box::pin(self.leave_seat(old, &model)).await,
            None => Ok(()),
        };
        self.record_model(model, refusals);
        self.probes.end_change();
        self.observe().await;
        // A VIP may be wanted elsewhere, so it is kept only as a source for the clients of another that stays.
        let all_leave = old.iter().all(|old| old.load_balancer.vips.len() == leaving.len());
        let is_let_go = |ip| floating.contains(&ip) || (all_leave && leaving.iter().any(|vip| vip.cidr.ip() == ip));
        let replaced = without_addresses(replaced, is_let_go);
        self.keep_while_in_use(replaced, &added);
        self.forget_unused_leftovers(&namespace).await;
        let narrowed = self.converge_network_on_record(shared).await;
        let peers = Box::pin(self.tend_peers(shared)).await;
        tidied?.iter().chain(&left?).chain(&narrowed?).for_each(|step| info!("{step}"));
        Ok(unseated.and(peers)?)
    }

    /// Records what a crash in the middle of this change would otherwise hide from the next agent.
    async fn note_intent(&mut self, model: &Model, added: &[Port], rewires: bool) -> Result<()> {
        self.note_switch_ports(model);
        if rewires {
            self.edit_record().is_changing = true;
        }
        // The serving process may connect through these, so a rollback must not just take them away.
        for tried in added.iter().map(|port| Leftover { port: port.clone(), users: Vec::new() }) {
            if !self.record.leftovers.contains(&tried) {
                self.edit_record().leftovers.insert(0, tried);
            }
        }
        self.save_record().await
    }

    /// A veth pair goes with its namespace, but a switch keeps its ports.
    fn note_switch_ports(&mut self, model: &Model) {
        for port in model.instance.ports().filter(|port| matches!(port.plug, Plug::OpenVswitch { .. })) {
            if !self.known_ports().any(|known| known == port) {
                self.edit_record().tentative_ports.push(port.clone());
            }
        }
    }

    fn record_model(&mut self, model: Model, refusals: Vec<Refusal>) {
        if refusals != self.record.refusals {
            let known: BTreeSet<_> = self.record.refusals.iter().map(|it| (&it.object, &it.reason)).collect();
            for Refusal { object, reason, .. } in
                refusals.iter().filter(|it| !known.contains(&(&it.object, &it.reason)))
            {
                warn!("refused {object}: {reason}");
            }
            self.edit_record().refusals = refusals;
        }
        if self.record.model.as_deref() != Some(&model) || self.record.is_changing {
            self.ledger.retain(&model.load_balancer.listeners.iter().map(|listener| &listener.id).collect());
            self.remember_former_members(&model.load_balancer);
            let record = self.edit_record();
            record.tentative_ports.retain(|tentative| model.instance.ports().all(|port| port != tentative));
            // A copy has no room to spare.
            (record.model, record.is_changing) = (Some(Arc::new(model.clone())), false);
        }
    }
}

/// Those that leave come last.
fn with_old_vips<'a>(new: &'a Model, old: Option<&Model>) -> Cow<'a, Model> {
    let mut both = Cow::Borrowed(new);
    for vip in old.iter().flat_map(|old| &old.load_balancer.vips) {
        if new.load_balancer.vip_addresses().all(|staying| staying != vip.cidr.ip()) {
            both.to_mut().load_balancer.vips.push(vip.clone());
        }
    }
    both
}

/// A port has one MAC, and a new one cuts off the old model's traffic until neighbours have heard of it.
fn with_old_macs<'a>(new: &'a Model, old: Option<&Model>) -> Cow<'a, Model> {
    let mut interim = Cow::Borrowed(new);
    for before in old.iter().flat_map(|old| old.instance.ports()) {
        if new.instance.ports().any(|port| port.id == before.id && port.mac != before.mac) {
            let ports = interim.to_mut().instance.ports_mut();
            ports.filter(|port| port.id == before.id).for_each(|port| port.mac = before.mac);
        }
    }
    interim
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
