//! Carries out the job that the inbox has for one load balancer.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, ensure};
use parking_lot::Mutex;
use tracing::{debug, error, info, warn};

use super::decision::{self, CAST_GRACE, Decision, Facts, Local, Unexplained};
use super::dialect::Dialect;
use super::hint::{self, Hint};
use super::inbox::{Fetch, Job};
use super::ownership::{self, Claim, Doubt, Found, Verdict};
use super::parts::Parts;
use super::ports::Binder;
use super::server::Standing;
use super::statuses::{self, Outcome};
use super::telemetry::Telemetry;
use super::v1::takeover::Takeover;
use super::wire::{self, Provisioning};
use super::{certificates, convert, v1};
use crate::certs;
use crate::engine::{ApplyError, Pass, Report, View, Want};
use crate::model::{Counters, Id, Kind, LoadBalancer, Model, ObjectRef, Plug};
use crate::settings::Settings;

/// How long a fault on this host may keep a change PENDING before it is reported as an ERROR.
const PATIENCE: Duration = Duration::from_secs(30);
const LAST_READING: Duration = Duration::from_secs(1);
const DEPARTED_KEPT: usize = 64;
const WITHDRAWN: &str = "this agent is disabled in Neutron";

pub struct Passes {
    parts: Arc<Parts>,
    plug: Plug,
    certificates: certs::Store,
    pub binder: Binder,
    pub telemetry: Telemetry,
    pub takeover: Takeover,
    /// False if the operator wants a dead haproxy left alone, which a pass would not do.
    respawns: bool,
    histories: Arc<Mutex<BTreeMap<Id, History>>>,
}

/// What one load balancer's earlier passes found.
#[derive(Default)]
struct History {
    /// The objects most lately removed, which a stale hint must not bring back. `None` until the first fetch.
    departed: Option<VecDeque<Id>>,
    unexplained: Option<Unexplained>,
    /// Since when this host, as against the server, has been the cause of failures.
    failing_since: Option<Instant>,
    lacked_haproxy: bool,
}

/// How an attempt to serve a model ended.
struct Attempt {
    outcome: Outcome,
    /// A fault that may pass. The outcome is not sent until it has lasted.
    trouble: Option<anyhow::Error>,
}

impl Attempt {
    fn with_nothing_to_serve(refused: impl Iterator<Item = ObjectRef>) -> Self {
        let outcome = Outcome::Applied { refused: refused.collect(), down: BTreeSet::new(), error_is_ours: false };
        Self { outcome, trouble: None }
    }
}

impl Passes {
    pub fn new(parts: Arc<Parts>, plug: Plug, settings: &Settings, takeover: Takeover) -> Self {
        let (certificates, respawns) =
            (certs::Store::new(settings), !settings.haproxy.check_child_processes_interval.is_zero());
        let (binder, telemetry) = (Binder::new(parts.clone()), Telemetry::new(parts.clone()));
        Self { parts, plug, certificates, binder, telemetry, takeover, respawns, histories: Arc::default() }
    }

    pub async fn run(&self, pass: Pass) -> Result<()> {
        let (id, inbox) = (&pass.id().clone(), &self.parts.inbox);
        let ignore = |cause: anyhow::Error| {
            debug!("cannot serve ahead of the fetch: {cause:#}");
            Ok(())
        };
        let mut job = inbox.take(id);
        let result = match &mut job {
            Job::Withdraw => self
                .report(pass, Report::of(Want::Suspend).with_warning(Some(WITHDRAWN.into())))
                .await
                .map_err(Into::into),
            Job::Restore => self.report(pass, Report::of(Want::LastGood)).await.map_err(Into::into).or_else(ignore),
            Job::HeadStart(hint) => self.follow_hint(pass, hint).await.or_else(ignore),
            Job::Fetch(fetch) => self.fetch(pass, fetch).await,
        };
        if result.is_err() {
            inbox.put_back(id, job);
        } else if inbox.has_fetch(id) {
            self.parts.engine.request(id, None);
        }
        result
    }

    /// A haproxy that cannot be started again gets passes, which put it in ERROR if that lasts.
    pub fn note_observation(&self, view: &View) {
        self.telemetry.note_observation(&view.id);
        let lacks_haproxy = view.is_built()
            && !view.carriers.haproxy_serves
            && view.load_balancer().is_some_and(LoadBalancer::needs_haproxy);
        let lacked = self.history(&view.id, |history| std::mem::replace(&mut history.lacked_haproxy, lacks_haproxy));
        if lacks_haproxy && !lacked && self.respawns {
            self.parts.engine.request(&view.id, None);
        }
    }

    pub async fn release(&self, pass: Pass) -> Result<()> {
        let id = pass.id();
        ensure!(self.parts.engine.view(id).is_some(), "this host has no copy of {id}");
        let listing = self.parts.roster.listing_since(Instant::now()).await;
        let is_listed = listing.context("cannot tell whether the server lists it")?.ids.contains(id);
        ensure!(!is_listed, "the server lists {id} on this host; delete it through Neutron's API");
        self.remove(pass).await
    }

    async fn report(&self, pass: Pass, report: Report) -> Result<(), ApplyError> {
        let id = &pass.id().clone();
        let outcome = pass.report(report).await;
        self.takeover.finish_if_due(&self.parts.engine, id).await;
        outcome
    }

    async fn remove(&self, pass: Pass) -> Result<()> {
        let id = &pass.id().clone();
        self.dismantle(pass).await.inspect(|()| self.parts.inbox.forget(id))
    }

    async fn dismantle(&self, pass: Pass) -> Result<()> {
        let id = &pass.id().clone();
        self.report(pass, Report::of(Want::Remove)).await?;
        self.parts.journal.edit(|journal| journal.forget(id)).await;
        self.binder.forget(id);
        self.telemetry.forget(id);
        self.histories.lock().remove(id);
        Ok(())
    }

    /// Removes what was built for a VIP that its pool no longer has. The next pass goes on from nothing.
    async fn start_over(&self, pass: Pass, fetch: &mut Fetch, is_ours: bool) -> Result<()> {
        let id = &pass.id().clone();
        let last = self.parts.engine.fresh_view(id, Instant::now() + LAST_READING).await;
        self.dismantle(pass).await?;
        if let Some(total) = last.filter(|view| is_ours && view.model.is_some()).map(|view| view.total) {
            self.parts.server.update_statistics(id, Counters { active_connections: 0, ..total }).await?;
        }
        self.parts.inbox.put_back(id, Job::Fetch(std::mem::take(fetch)));
        Ok(())
    }

    async fn follow_hint(&self, pass: Pass, hint: &Hint) -> Result<()> {
        let id = pass.id();
        let is_news = self.history(id, |it| it.departed.as_ref().is_some_and(|ids| !ids.contains(hint.id())));
        if is_news
            && self.parts.is_ours(id).await?
            && let Some(view) = self.parts.engine.view(id).filter(|view| view.is_built() && view.refusals.is_empty())
            && let Some(served) = &view.model
            && let Some(load_balancer) = hint.clone().add_to(&served.load_balancer)
        {
            self.report(pass, Report::of(Want::ServeWhole(Model { load_balancer, instance: served.instance.clone() })))
                .await?;
        }
        Ok(())
    }

    async fn fetch(&self, pass: Pass, fetch: &mut Fetch) -> Result<()> {
        let (Parts { engine, server, inbox, journal, .. }, id) = (&*self.parts, &pass.id().clone());
        let cast = inbox.last_cast(id);
        let claim = if self.parts.is_ours(id).await? { Claim::Ours } else { Claim::Unlisted };
        let last_good = engine.view(id).and_then(|view| view.model.clone());
        let served = last_good.as_ref().map(|model| &model.load_balancer);
        let fetched =
            server.load_balancer(id, v1::device::Context { fetch, served, is_ours: claim == Claim::Ours }).await;
        fetch.permit = None;
        let fetched = fetched?;
        let verdict = self.judge(id, fetched.as_ref(), claim).await?;
        if fetch.is_scheduled_here {
            self.binder.note_arrival(id);
        }
        if verdict != Verdict::Ours && inbox.last_cast(id) != cast {
            // That cast has a pass to come, with better evidence.
            return Ok(());
        }
        let Some(lb) = &fetched else { return self.remove(pass).await };

        let (view, is_withdrawn) = (engine.view(id), inbox.is_withdrawn());
        let is_v1 = server.dialect == Dialect::V1;
        if is_v1 && view.as_ref().is_some_and(|view| v1::vip::has_left(view, lb)) {
            return self.start_over(pass, fetch, matches!(verdict, Verdict::Ours | Verdict::Presumed)).await;
        }
        self.telemetry.hold_back(lb);
        let local =
            view.as_ref().map_or(Local::Nothing, |view| if view.is_built() { Local::Built } else { Local::Recorded });
        let is_in_error = lb.admin_state_up && lb.provisioning_status == Provisioning::Error;
        let attempt = match decision::decide(Facts { verdict, local, is_withdrawn, is_in_error }) {
            Decision::Remove => {
                if verdict == Verdict::Moved {
                    info!("the server has moved it to another host");
                }
                return self.remove(pass).await;
            }
            Decision::Serve { .. } if is_v1 && lb.listeners.is_empty() => {
                let refusals = convert::rehearse(lb);
                refusals.iter().for_each(|refusal| warn!("refused {}: {}", refusal.object, refusal.reason));
                Attempt::with_nothing_to_serve(refusals.into_iter().map(|refusal| refusal.object))
            }
            Decision::Serve { binds_port } => {
                if is_v1 {
                    v1::vip::await_port(engine, inbox, lb).await?;
                }
                if binds_port {
                    // It is listed, so the server has not lost its binding to this host.
                    if journal.read(|journal| journal.doubts.get(id) == Some(&Doubt::NewRow)) {
                        journal.edit(|journal| _ = journal.doubts.remove(id)).await;
                    }
                    self.binder.bind_or_defer(lb).await?;
                }
                self.serve(pass, lb, &fetch.awaited, None).await
            }
            Decision::Acknowledge => {
                self.report(pass, Report::of(Want::AsItIs).with_warning(is_withdrawn.then(|| WITHDRAWN.into())))
                    .await?;
                let in_error = lb.objects().filter(|(_, status)| *status == Provisioning::Error);
                // In v1, reading an object has taken it out of ERROR.
                let bad = if is_v1 { convert::rehearse(lb) } else { Vec::new() };
                Attempt::with_nothing_to_serve(in_error.map(|it| it.0).chain(bad.into_iter().map(|it| it.object)))
            }
            Decision::Orphan { why } => {
                let serves = local == Local::Built && !is_withdrawn;
                let state =
                    if serves { "It keeps serving" } else { "It is not started, in case another host has its address" };
                let warning = format!("{why}. {state}; `lbaas-agent release {id}` removes it from this host");
                if view.is_none_or(|view| view.remarks.warning.as_ref() != Some(&warning)) {
                    warn!("{warning}");
                }
                self.telemetry.forget(id);
                self.binder.forget_deferral(id);
                return match serves {
                    true => self.serve(pass, lb, &fetch.awaited, Some(warning)).await.trouble.map_or(Ok(()), Err),
                    false => Ok(self.report(pass, Report::of(Want::AsItIs).with_warning(Some(warning))).await?),
                };
            }
        };

        let failing_since = self.history(id, |history| {
            history.failing_since =
                attempt.trouble.as_ref().map(|_| history.failing_since.unwrap_or_else(Instant::now));
            history.failing_since
        });
        // v1 writes a change and its PENDING in one step.
        if failing_since.is_none_or(|since| since.elapsed() > PATIENCE)
            && (is_v1 || self.holds_its_change(lb, &fetch.awaited))
        {
            self.send_statuses(lb, attempt.outcome).await?;
        }
        attempt.trouble.map_or(Ok(()), Err)
    }

    async fn judge(&self, id: &Id, fetched: Option<&wire::LoadBalancer>, claim: Claim) -> Result<Verdict> {
        let Parts { roster, journal, .. } = &*self.parts;
        let found = fetched.map_or(Found::No, |lb| if lb.is_listable() { Found::Listable } else { Found::NeverListed });
        let verdict = |claim| ownership::verdict(found, claim, journal.read(|journal| journal.doubts.get(id).copied()));
        let first = verdict(claim);
        if first != Verdict::LookAgain {
            return Ok(first);
        }
        if roster.listing_since(Instant::now()).await?.ids.contains(id) {
            return Ok(Verdict::Ours);
        }
        // The listing is also empty if our row was deleted a moment ago, which only a heartbeat can show.
        if verdict(Claim::UnlistedTwice) == Verdict::Moved && roster.report_state().await? != Standing::Alive {
            roster.resync_wanted.notify_one();
        }
        Ok(verdict(Claim::UnlistedTwice))
    }

    async fn serve(
        &self,
        pass: Pass,
        lb: &wire::LoadBalancer,
        awaited: &BTreeSet<ObjectRef>,
        warning: Option<String>,
    ) -> Attempt {
        let Parts { engine, inbox, journal, .. } = &*self.parts;
        let before = engine.view(&lb.id);
        let last_good = before.as_ref().and_then(|view| view.model.as_deref());
        let served = last_good.map(|model| &model.load_balancer);
        let still_serves =
            before.as_ref().is_some_and(|view| view.carriers.haproxy_serves) || self.takeover.still_serves(&lb.id);

        let fault = convert::persistence_fault(lb);
        let complaint = fault.as_ref().map(|fault| format!("refused {}: {}", fault.object, fault.reason));
        let is_new = |it: &&String| before.as_ref().is_none_or(|view| view.remarks.warning.as_ref() != Some(it));
        complaint.iter().filter(is_new).for_each(|complaint| warn!("{complaint}"));
        let warning = warning.or(complaint);

        let (mut report, mut trouble) = (Report::of(Want::AsItIs).with_warning(warning), None);
        match convert::draft(lb, &self.plug, last_good) {
            Err(cause) => {
                error!("refused: {cause:#}");
                report = report.with_error(format!("{cause:#}"));
            }
            Ok(mut draft) => {
                let outage = certificates::attach(&mut draft, lb, &self.certificates, served, awaited).await;
                trouble = outage.map(|reason| anyhow!(reason));
                // The Python agent's process has certificates that nothing here could stand in for.
                if !(trouble.is_some() && still_serves && last_good.is_none()) {
                    self.note_departures(served, &draft.model.load_balancer);
                    report.want = Want::Serve(draft);
                    report.has_changed_at_source =
                        inbox.last_cast(&lb.id).is_some() || lb.objects().any(|(_, status)| status.is_awaited());
                }
            }
        }
        let has_draft = matches!(report.want, Want::Serve(_));
        let failed = |trouble| Attempt { outcome: Outcome::Failed { still_serves }, trouble };
        match (self.report(pass, report).await, engine.view(&lb.id)) {
            (Ok(()), Some(view)) if has_draft => {
                let outcome = Outcome::Applied {
                    refused: view.refusals.iter().chain(&fault).map(|refusal| refusal.object.clone()).collect(),
                    down: statuses::down_members(&view),
                    error_is_ours: journal.read(|journal| journal.failed.contains(&lb.id)),
                };
                Attempt { outcome, trouble }
            }
            (Ok(()), _) => failed(trouble),
            (Err(ApplyError::Refused(_)), _) => failed(None),
            (Err(ApplyError::Failed(cause)), _) => failed(Some(cause)),
        }
    }

    fn note_departures(&self, served: Option<&LoadBalancer>, next: &LoadBalancer) {
        let staying: BTreeSet<&Id> = hint::hintable(next).collect();
        let leaving = served.into_iter().flat_map(hint::hintable).filter(|id| !staying.contains(id));
        self.history(&next.id, |history| {
            let departed = history.departed.get_or_insert_default();
            departed.extend(leaving.cloned());
            departed.drain(..departed.len().saturating_sub(DEPARTED_KEPT));
        });
    }

    /// If that is still in doubt, another pass looks again after a while.
    fn holds_its_change(&self, lb: &wire::LoadBalancer, awaited: &BTreeSet<ObjectRef>) -> bool {
        let pending = lb.objects().filter(|(_, status)| status.is_awaited()).map(|(object, _)| object).collect();
        let (cast, now) = (self.parts.inbox.last_cast(&lb.id), Instant::now());
        let since = self.history(&lb.id, |history| {
            history.unexplained = Unexplained::after(history.unexplained.take(), pending, awaited, cast, now);
            history.unexplained.as_ref().map(|unexplained| unexplained.since)
        });
        if since == Some(now) {
            let (engine, histories, id) = (self.parts.engine.clone(), self.histories.clone(), lb.id.clone());
            tokio::spawn(async move {
                tokio::time::sleep(CAST_GRACE).await;
                if histories.lock().get(&id).is_some_and(|history| history.unexplained.is_some()) {
                    engine.request(&id, None);
                }
            });
        }
        since.is_none()
    }

    async fn send_statuses(&self, lb: &wire::LoadBalancer, outcome: Outcome) -> Result<()> {
        let Parts { server, journal, .. } = &*self.parts;
        let updates = match server.dialect {
            Dialect::V1 => {
                self.telemetry.await_health_in_flight().await;
                v1::statuses::plan(lb, outcome)
            }
            Dialect::V2 => statuses::plan(lb, &outcome),
        };
        let root = updates.last().filter(|update| update.object.kind == Kind::LoadBalancer);
        let is_in_error = root
            .map_or(lb.provisioning_status == Provisioning::Error, |root| root.provisioning == Some(statuses::ERROR));
        if root.is_some() && is_in_error {
            journal.edit(|journal| _ = journal.failed.insert(lb.id.clone())).await;
        }
        for update in &updates {
            server.update_status(&lb.id, update).await?;
        }
        if !is_in_error && journal.read(|journal| journal.failed.contains(&lb.id)) {
            journal.edit(|journal| _ = journal.failed.remove(&lb.id)).await;
        }
        self.telemetry.follow(lb, &updates);
        Ok(())
    }

    fn history<T>(&self, id: &Id, edit: impl FnOnce(&mut History) -> T) -> T {
        edit(self.histories.lock().entry(id.clone()).or_default())
    }
}
