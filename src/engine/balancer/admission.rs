//! How much of a draft is served: all of it, what is good in it, or none.

use super::Balancer;
use crate::engine::Shared;
use crate::engine::source::{ApplyError, Want};
use crate::model::{self, Draft, Effective, LoadBalancer, x509};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Strictness {
    /// Any fault refuses the draft, and its refusals are taken as already settled.
    Whole,
    EachObject,
}

impl Balancer {
    /// Notes when the answer to this offer could change with nothing but the time.
    pub(super) fn note_turning_points(&mut self, want: &Want) {
        let (Want::Serve(Draft { model, .. }) | Want::ServeWhole(model)) = want else { return };
        let now = x509::now();
        let both = self.record.model.as_deref().into_iter().chain([model]);
        let points = both.flat_map(|model| model::turning_points(&model.load_balancer, now)).collect();
        if points != self.record.turning_points {
            self.edit_record().turning_points = points;
        }
    }

    /// The latest that has passed since the source last offered a model.
    pub fn passed_turning_point(&self) -> Option<i64> {
        self.record.turning_points.range(..=x509::now()).next_back().copied()
    }

    /// A record may fail the checks of a later release or of another haproxy, and that spoils only its bad objects.
    pub(super) async fn serve_what_still_can(&mut self, shared: &Shared, recorded: Draft) -> Result<(), ApplyError> {
        match self.serve(shared, recorded.clone(), Strictness::Whole).await {
            Err(ApplyError::Refused(_)) => self.serve(shared, recorded, Strictness::EachObject).await,
            other => other,
        }
    }

    /// If haproxy rejects what validation let through, the objects at fault are found and refused like any other.
    pub(super) async fn serve(
        &mut self,
        shared: &Shared,
        mut draft: Draft,
        strictness: Strictness,
    ) -> Result<(), ApplyError> {
        let (served, now) = (self.record.model.clone(), x509::now());
        let served = served.as_ref().map(|model| &model.load_balancer);
        let unsupported =
            |lb: &LoadBalancer| [shared.haproxy.unsupported(lb), model::setbacks(lb, served, now)].concat();
        if strictness == Strictness::Whole {
            let Draft { model, refusals } = draft;
            if !model::setbacks(&model.load_balancer, served, now).is_empty()
                && let Some(Draft { model, refusals }) = self.last_good()
            {
                // The refusal may last for days, and time decides which of the recorded certificates serve.
                self.converge(shared, Effective { model, refusals }).await?;
            }
            if let Some(fault) = [model.faults(), unsupported(&model.load_balancer)].concat().first() {
                return Err(ApplyError::Refused(format!("{}: {fault}", fault.object)));
            }
            return self.converge(shared, Effective { model, refusals }).await;
        }
        // Each round stands an object in or leaves it out, so the loop ends.
        loop {
            let wanted = model::effective(draft.clone(), self.record.model.as_deref(), unsupported);
            let wanted = wanted.map_err(|refusal| ApplyError::Refused(refusal.reason))?;
            let lb = wanted.model.load_balancer.clone();
            let reason = match self.converge(shared, wanted).await {
                Err(ApplyError::Refused(reason)) => reason,
                other => return other,
            };
            let mut culprits = shared.haproxy.culprits(lb, self.directory.clone()).await?;
            culprits.retain(|new| draft.refusals.iter().filter(|old| old.object == new.object).count() < 2);
            if culprits.is_empty() {
                return Err(ApplyError::Refused(reason));
            }
            draft.refusals.extend(culprits);
        }
    }
}
