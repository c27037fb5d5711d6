//! Member health and statistics, sent only when they differ from what the server has.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Instant;

use anyhow::Result;
use parking_lot::Mutex;
use tokio::sync::Notify;

use super::parts::Parts;
use super::statuses::{self, OFFLINE, ONLINE, Update};
use super::wire::{self, Provisioning};
use crate::model::{Counters, Id, Kind};

pub struct Telemetry {
    parts: Arc<Parts>,
    /// Of the load balancers that the server should hear about from this host.
    reported: Mutex<BTreeMap<Id, Reported>>,
    /// Those that have been observed since they were last looked at.
    observed: Mutex<BTreeSet<Id>>,
    wake: Notify,
    sending_health: tokio::sync::Mutex<()>,
}

/// What the server has been told.
#[derive(Default)]
struct Reported {
    /// The operating status of each member in service; `None` where it is not certain.
    members: BTreeMap<Id, Option<&'static str>>,
    total: Counters,
    total_sent_at: Option<Instant>,
}

impl Reported {
    fn refresh(&mut self, lb: &wire::LoadBalancer, updates: &[Update]) {
        let updates: BTreeMap<_, _> = updates.iter().map(|update| (&update.object.id, update)).collect();
        let known = |member: &wire::Member| {
            let status = match updates.get(&member.id) {
                Some(update) => (update.provisioning == Some(statuses::ACTIVE)).then_some(update.operating)?,
                None if member.provisioning_status != Provisioning::Active => return None,
                // The model may be older than our last report.
                None => [ONLINE, OFFLINE]
                    .into_iter()
                    .find(|status| member.operating_status.as_deref() == Some(status))
                    .filter(|fetched| self.members.get(&member.id).is_none_or(|sent| *sent == Some(fetched))),
            };
            Some((member.id.clone(), status))
        };
        self.members = lb.members().filter_map(known).collect();
    }
}

impl Telemetry {
    pub fn new(parts: Arc<Parts>) -> Self {
        Self {
            parts,
            reported: Mutex::default(),
            observed: Mutex::default(),
            wake: Notify::new(),
            sending_health: Default::default(),
        }
    }

    /// Takes in a fetched model and the updates that were sent in answer to it.
    pub fn follow(&self, lb: &wire::LoadBalancer, updates: &[Update]) {
        self.reported.lock().entry(lb.id.clone()).or_default().refresh(lb, updates);
    }

    /// Says nothing more of the members that are being changed until `follow`. In v1 it would overwrite their status.
    pub fn hold_back(&self, lb: &wire::LoadBalancer) {
        let settled = lb.members().filter(|member| member.provisioning_status == Provisioning::Active);
        let settled: BTreeSet<_> = settled.map(|member| &member.id).collect();
        self.with_reported(&lb.id, |reported| reported.members.retain(|id, _| settled.contains(id)));
    }

    /// Returns once no earlier report of health can still reach the server.
    pub async fn await_health_in_flight(&self) {
        drop(self.sending_health.lock().await);
    }

    pub fn forget(&self, id: &Id) {
        self.reported.lock().remove(id);
    }

    pub fn note_observation(&self, id: &Id) {
        self.observed.lock().insert(id.clone());
        self.wake.notify_one();
    }

    /// One call at a time. What fails is sent after the next poll, since it still differs then.
    pub async fn send(&self) {
        loop {
            self.wake.notified().await;
            let ids = std::mem::take(&mut *self.observed.lock());
            for id in ids {
                if let Err(cause) = self.send_differences(&id).await {
                    tracing::debug!(lb_id = %id, "{cause:#}");
                }
            }
        }
    }

    async fn send_differences(&self, id: &Id) -> Result<()> {
        let Some(view) = self.parts.engine.view(id).filter(|view| view.is_built()) else { return Ok(()) };
        let down = statuses::down_members(&view);
        let sending = self.sending_health.lock().await;
        let differing = self.with_reported(id, |reported| {
            let mut differing = Vec::new();
            for (member, sent) in &mut reported.members {
                let status = if down.contains(member) { OFFLINE } else { ONLINE };
                if *sent != Some(status) {
                    *sent = None;
                    differing.push(Update {
                        object: Kind::Member.of(member),
                        provisioning: None,
                        operating: Some(status),
                    });
                }
            }
            differing
        });
        let mut unsent = differing.as_deref().unwrap_or_default();
        while !unsent.is_empty() {
            let (sent, rest) = unsent.split_at(self.parts.server.update_health(id, view.total, unsent).await?);
            for Update { object, operating, .. } in sent {
                self.with_reported(id, |reported| reported.members.get_mut(&object.id).map(|it| *it = *operating));
            }
            unsent = rest;
        }
        drop(sending);

        // Views also follow each change, and a burst of changes must not become a burst of calls.
        let is_recent = |at: Instant| at.elapsed() < self.parts.settings.periodic_interval / 2;
        let is_due =
            |reported: &mut Reported| reported.total != view.total && !reported.total_sent_at.is_some_and(is_recent);
        if self.with_reported(id, is_due) == Some(true) {
            self.parts.server.update_statistics(id, view.total).await?;
            self.with_reported(id, |reported| {
                (reported.total, reported.total_sent_at) = (view.total, Some(Instant::now()))
            });
        }
        Ok(())
    }

    fn with_reported<T>(&self, id: &Id, edit: impl FnOnce(&mut Reported) -> T) -> Option<T> {
        self.reported.lock().get_mut(id).map(edit)
    }
}
