//! One pass over one load balancer: fetch, judge, apply, report.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow};
use tracing::{debug, error, info, warn};

use super::hint::{self, Hint};
use super::ownership::{self, Claim, Doubt, Found, Verdict};
use super::server::Standing;
use super::statuses::{self, Outcome};
use super::wire::{self, Provisioning};
use super::{Agent, certificates, convert};
use crate::engine::ApplyError;
use crate::model::{Draft, Id, Kind, LoadBalancer, ObjectRef};

/// How long a fault on this host may keep a change PENDING before it is reported as an ERROR.
const PATIENCE: Duration = Duration::from_secs(30);
/// How long the server may take from locking a load balancer to casting the change.
const CAST_GRACE: Duration = Duration::from_secs(5);
const DEPARTED_KEPT: usize = 64;

/// How an attempt to serve a model ended.
struct Attempt {
    outcome: Outcome,
    /// A fault that may pass. The outcome is not reported until it has lasted.
    trouble: Option<anyhow::Error>,
}

impl Agent {
    pub(super) async fn pass(&self, id: &Id) -> Result<()> {
        use std::mem::take;
        let (turn, restore, skip_fetch, hint, awaited, cast) = self.note(id, |notes| {
            let errands = (take(&mut notes.restore), take(&mut notes.skip_fetch));
            (notes.turn.take(), errands.0, errands.1, notes.hint.take(), take(&mut notes.awaited), notes.last_cast)
        });
        let is_withdrawn = self.is_withdrawn();
        let attempt = async {
            if is_withdrawn {
                self.engine.suspend(id).await?;
            } else if restore && let Err(cause) = self.engine.apply_last_good(id).await {
                debug!("cannot serve the stored model: {cause:#}");
            }
            if skip_fetch && awaited.is_empty() {
                return Ok(());
            }
            let claim = if self.is_ours(id).await? { Claim::Ours } else { Claim::Unlisted };
            let hint = hint.filter(|_| claim == Claim::Ours && !is_withdrawn);
            let (fetched, ()) = tokio::join!(self.server.load_balancer(id), self.follow_hint(id, hint));
            drop(turn);
            let fetched = fetched?;

            let verdict = match self.judge(id, fetched.as_ref(), claim) {
                Verdict::LookAgain => self.look_again(id, fetched.as_ref()).await?,
                verdict => verdict,
            };
            if verdict != Verdict::Ours && self.note(id, |notes| notes.last_cast) != cast {
                // That cast has a pass to come, with better evidence.
                return Ok(());
            }
            self.act(id, fetched, verdict, &awaited, is_withdrawn).await
        };
        let result = attempt.await;
        if result.is_err() {
            self.note(id, |notes| notes.awaited.extend(awaited));
        }
        result
    }

    async fn follow_hint(&self, id: &Id, hint: Option<Hint>) {
        let is_news =
            |hint: &Hint| self.note(id, |notes| notes.departed.as_ref().is_some_and(|ids| !ids.contains(hint.id())));
        if let Some(hint) = hint.filter(is_news)
            && let Some(view) = self.engine.view(id).filter(|view| view.is_built && view.refusals.is_empty())
            && let Some(model) = view.model.as_deref().and_then(|served| hint.add_to(served))
            && let Err(cause) = self.engine.apply_whole(model).await
        {
            debug!("cannot serve the cast ahead of the model: {cause:#}");
        }
    }

    fn judge(&self, id: &Id, fetched: Option<&wire::LoadBalancer>, claim: Claim) -> Verdict {
        let found = fetched.map_or(Found::No, |lb| if lb.is_listable() { Found::Listable } else { Found::NeverListed });
        ownership::verdict(found, claim, self.journal.read(|journal| journal.doubts.get(id).copied()))
    }

    async fn look_again(&self, id: &Id, fetched: Option<&wire::LoadBalancer>) -> Result<Verdict> {
        if self.listing_since(Instant::now()).await?.ids.contains(id) {
            return Ok(Verdict::Ours);
        }
        // The listing is also empty if our row was deleted a moment ago, which only a heartbeat can show.
        let would_remove = self.judge(id, fetched, Claim::UnlistedTwice) == Verdict::Moved;
        if would_remove && self.report_state().await? != Standing::Alive {
            self.sync.ask_for_resync();
        }
        Ok(self.judge(id, fetched, Claim::UnlistedTwice))
    }

    async fn act(
        &self,
        id: &Id,
        fetched: Option<wire::LoadBalancer>,
        verdict: Verdict,
        awaited: &BTreeSet<ObjectRef>,
        is_withdrawn: bool,
    ) -> Result<()> {
        let Some(lb) = fetched else { return self.remove(id).await };
        let view = self.engine.view(id);
        let is_built = view.as_ref().is_some_and(|view| view.is_built);
        let why = match verdict {
            Verdict::Ours | Verdict::Presumed => {
                self.engine.set_warning(id, is_withdrawn.then(|| "this agent is disabled in Neutron".into()));
                let is_ours = verdict == Verdict::Ours;
                // One in ERROR is still meant to serve, if it ever was here.
                let is_wanted = lb.admin_state_up && lb.provisioning_status == Provisioning::Error && view.is_some();
                let may_serve = !is_withdrawn && (is_ours || is_built || is_wanted);
                if is_ours && may_serve {
                    self.confirm_binding(id).await;
                    self.bind_or_defer(&lb).await?;
                }
                return self.serve_and_report(&lb, awaited, may_serve).await;
            }
            Verdict::Deleted => return self.remove(id).await,
            Verdict::Moved => {
                info!("the server has moved it to another host");
                return self.remove(id).await;
            }
            Verdict::BindingLost => "the server has lost its binding to this host, whose agent was deleted or renamed",
            Verdict::Unexplained | Verdict::LookAgain => "the server no longer lists it on this host",
        };

        let Some(view) = view else { return self.remove(id).await };
        let state =
            if is_built { "It keeps serving" } else { "It is not started, in case another host has its address" };
        let warning = format!("{why}. {state}; `lbaas-agent release {id}` removes it from this host");
        if view.warning.as_ref() != Some(&warning) {
            warn!("{warning}");
        }
        self.engine.set_warning(id, Some(warning));
        self.note(id, |notes| (notes.reported, notes.bind_later) = (None, None));
        if is_built && let Some(trouble) = self.serve(&lb, awaited).await.trouble {
            return Err(trouble);
        }
        Ok(())
    }

    async fn confirm_binding(&self, id: &Id) {
        if self.journal.read(|journal| journal.doubts.get(id) == Some(&Doubt::NewRow)) {
            self.journal.edit(|journal| _ = journal.doubts.remove(id)).await;
        }
    }

    /// A load balancer that is not to be served here has no change to wait for.
    async fn serve_and_report(
        &self,
        lb: &wire::LoadBalancer,
        awaited: &BTreeSet<ObjectRef>,
        may_serve: bool,
    ) -> Result<()> {
        let Attempt { outcome, trouble } = match may_serve {
            true => self.serve(lb, awaited).await,
            false => Attempt { outcome: self.left_as_it_is(lb), trouble: None },
        };
        let failing_since = self.note(&lb.id, |notes| {
            notes.failing_since = trouble.as_ref().map(|_| notes.failing_since.unwrap_or_else(Instant::now));
            notes.failing_since
        });
        if failing_since.is_none_or(|since| since.elapsed() > PATIENCE) {
            self.report(lb, &outcome, awaited).await?;
        }
        trouble.map_or(Ok(()), Err)
    }

    fn left_as_it_is(&self, lb: &wire::LoadBalancer) -> Outcome {
        let in_error = lb.objects().filter(|(_, status)| *status == Provisioning::Error);
        Outcome::Applied {
            refused: in_error.map(|(object, _)| object).collect(),
            down: BTreeSet::new(),
            error_is_ours: false,
        }
    }

    async fn serve(&self, lb: &wire::LoadBalancer, awaited: &BTreeSet<ObjectRef>) -> Attempt {
        let before = self.engine.view(&lb.id);
        let last_good = before.as_ref().and_then(|view| view.model.as_deref());
        let still_serves = before.as_ref().is_some_and(|view| view.haproxy_serves);
        let failed = |trouble| Attempt { outcome: Outcome::Failed { still_serves }, trouble };
        let refused = |reason: String| {
            error!("refused: {reason}");
            self.engine.set_error(&lb.id, Some(reason));
            failed(None)
        };

        let mut draft = match convert::draft(lb, &self.plug, last_good) {
            Ok(draft) => draft,
            Err(cause) => return refused(format!("{cause:#}")),
        };
        let outage = certificates::attach(&mut draft, lb, &self.certificates, last_good, awaited).await;
        let trouble = outage.map(|reason| anyhow!(reason));
        if trouble.is_some() && still_serves && last_good.is_none() {
            // It is the Python agent's process, and has certificates that nothing here could stand in for.
            return failed(trouble);
        }
        let has_changed =
            self.note(&lb.id, |notes| notes.last_cast.is_some()) || lb.objects().any(|(_, status)| status.is_awaited());
        if has_changed {
            // The Python agent's haproxy may predate the change in a way that cannot be seen from outside.
            self.engine.distrust_inherited(&lb.id).await;
        }
        self.note_departures(last_good, &draft);
        match self.engine.apply(draft).await {
            Ok(view) => {
                self.engine.set_error(&lb.id, None);
                let outcome = Outcome::Applied {
                    refused: view.refusals.iter().map(|refusal| refusal.object.clone()).collect(),
                    down: statuses::down_members(&view),
                    error_is_ours: self.journal.read(|journal| journal.failed.contains(&lb.id)),
                };
                Attempt { outcome, trouble }
            }
            Err(ApplyError::Refused(reason)) => refused(reason),
            Err(ApplyError::Failed(cause)) => failed(Some(cause)),
        }
    }

    fn note_departures(&self, served: Option<&LoadBalancer>, draft: &Draft) {
        let staying: BTreeSet<&Id> = hint::hintable(&draft.load_balancer).collect();
        let leaving = served.into_iter().flat_map(hint::hintable).filter(|id| !staying.contains(id));
        self.note(&draft.load_balancer.id, |notes| {
            let departed = notes.departed.get_or_insert_default();
            departed.extend(leaving.cloned());
            departed.drain(..departed.len().saturating_sub(DEPARTED_KEPT));
        });
    }

    async fn report(&self, lb: &wire::LoadBalancer, outcome: &Outcome, awaited: &BTreeSet<ObjectRef>) -> Result<()> {
        if !self.is_complete(lb, awaited) {
            return Ok(());
        }
        let updates = statuses::plan(lb, outcome);
        let root = updates.last().filter(|update| update.object.kind == Kind::LoadBalancer);
        let is_in_error = root
            .map_or(lb.provisioning_status == Provisioning::Error, |root| root.provisioning == Some(statuses::ERROR));
        if root.is_some() && is_in_error {
            self.journal.edit(|journal| _ = journal.failed.insert(lb.id.clone())).await;
        }
        for update in &updates {
            self.server.update_status(update).await?;
        }
        if !is_in_error && self.journal.read(|journal| journal.failed.contains(&lb.id)) {
            self.journal.edit(|journal| _ = journal.failed.remove(&lb.id)).await;
        }
        self.note(&lb.id, |notes| notes.reported.get_or_insert_default().refresh(lb, &updates));
        Ok(())
    }

    /// Whether a PENDING model already holds the change that it is PENDING for.
    ///
    /// The server locks, writes and casts in three steps, so without the cast we may have fetched between the first
    /// two. If nothing has moved after a while, the cast was lost.
    fn is_complete(&self, lb: &wire::LoadBalancer, awaited: &BTreeSet<ObjectRef>) -> bool {
        let pending: BTreeSet<_> =
            lb.objects().filter(|(_, status)| status.is_awaited()).map(|(object, _)| object).collect();
        let is_explained = pending.is_empty() || !pending.is_disjoint(awaited);
        self.note(&lb.id, |notes| match notes.unexplained.take() {
            _ if is_explained => true,
            Some((since, same)) if same == pending => {
                let is_overdue = since.elapsed() >= CAST_GRACE;
                notes.unexplained = (!is_overdue).then_some((since, same));
                is_overdue
            }
            _ => {
                let since = Instant::now();
                notes.unexplained = Some((since, pending));
                self.look_again_later(&lb.id);
                false
            }
        })
    }

    fn look_again_later(&self, id: &Id) {
        let (agent, id) = (self.me.clone(), id.clone());
        tokio::spawn(async move {
            tokio::time::sleep(CAST_GRACE).await;
            let Some(agent) = agent.upgrade() else { return };
            if agent.notes.lock().get(&id).is_some_and(|notes| notes.unexplained.is_some()) {
                agent.engine.request(&id, None);
            }
        });
    }
}
