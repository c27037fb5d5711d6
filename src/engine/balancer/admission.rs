//! How much of a draft is served: all of it, what is good in it, or none.

use super::Balancer;
use crate::engine::Shared;
use crate::engine::source::ApplyError;
use crate::model::{self, Draft, Effective, LoadBalancer};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Strictness {
    /// Any fault refuses the draft, and its refusals are taken as already settled.
    Whole,
    EachObject,
}

impl Balancer {
    /// If haproxy rejects what validation let through, the objects at fault are found and refused like any other.
    pub(super) async fn serve(
        &mut self,
        shared: &Shared,
        mut draft: Draft,
        strictness: Strictness,
    ) -> Result<(), ApplyError> {
        let unsupported = |lb: &LoadBalancer| shared.haproxy.unsupported(lb);
        if strictness == Strictness::Whole {
            let Draft { model, refusals } = draft;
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
