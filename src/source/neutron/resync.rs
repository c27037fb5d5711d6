//! Heartbeats, and the resyncs that make up for lost casts.

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Result;
use tokio::sync::Semaphore;
use tracing::{debug, warn};

use super::inbox::Message;
use super::parts::Parts;
use super::roster::Listing;
use super::server::Standing;
use crate::backoff::Backoff;
use crate::model::Id;

/// Fetches that a resync has in flight: enough to keep the server busy, and few for a cast to wait behind.
const RESYNC_FETCHES: usize = 2;
const RETRIES: Backoff = Backoff::new(Duration::from_millis(500), Duration::from_secs(10));

pub struct Resyncs {
    parts: Arc<Parts>,
    fetches: Arc<Semaphore>,
}

impl Resyncs {
    pub fn new(parts: Arc<Parts>) -> Self {
        Self { parts, fetches: Arc::new(Semaphore::new(RESYNC_FETCHES)) }
    }

    /// The first heartbeat is the first resync's.
    pub async fn send_heartbeats(&self) {
        let interval = self.parts.settings.report_interval;
        if interval.is_zero() {
            return;
        }
        loop {
            tokio::time::sleep(interval).await;
            let (standing, was_out_of_reach) = persist("send a heartbeat", || self.parts.roster.report_state()).await;
            // A server that was away may have stopped between writing a change and casting it.
            if standing != Standing::Alive || was_out_of_reach {
                self.parts.roster.resync_wanted.notify_one();
            }
        }
    }

    pub async fn keep_in_sync(&self) {
        let mut link = self.parts.server.link();
        loop {
            drop(link.wait_for(|link| link.is_up()).await);
            let (generation, _) = persist("resync", || self.resync()).await;
            tokio::select! {
                () = self.parts.roster.resync_wanted.notified() => {}
                // Casts may have been lost while there was no session.
                _ = async { link.wait_for(|link| link.generation != generation).await.is_ok() } => {}
                // Cancelling it loses nothing: the resync that follows covers every load balancer.
                () = self.patrol() => {}
            }
        }
    }

    /// Gives every load balancer a pass, as fast as the server allows. Returns the session in which it listed them.
    pub async fn resync(&self) -> Result<u64> {
        let (listing, generation) = self.parts.roster.synchronize().await?;
        debug!("the server lists {} load balancers", listing.ids.len());

        // After a reboot the records serve at once, and the fetches bring them up to date.
        let views = self.parts.engine.views();
        for view in
            views.iter().filter(|view| !view.is_built() && view.model.is_some() && listing.ids.contains(&view.id))
        {
            self.parts.post(&view.id, Message::Restore, None);
        }
        let mut ids = self.with_local(&listing);
        ids.sort_by_cached_key(|id| self.parts.engine.view(id).is_some_and(|view| view.model.is_some()));
        for id in ids {
            self.request_in_turn(&id).await;
        }
        Ok(generation)
    }

    /// Makes up for lost casts, one load balancer at a time so that an idle host never sends a burst. Never returns.
    async fn patrol(&self) {
        let interval = self.parts.settings.resync_interval;
        let mut ids = self.parts.engine.ids();
        loop {
            let pause = interval.div_f64((ids.len() + 1) as f64);
            for id in &ids {
                tokio::time::sleep(pause).await;
                self.request_in_turn(id).await;
            }
            tokio::time::sleep(pause).await;
            let (listing, _) =
                persist("list the load balancers", || self.parts.roster.listing_since(Instant::now())).await;
            // By now a failover would have finished, so what is still listed was not moved.
            self.parts.journal.edit(|journal| journal.doubts.retain(|id, _| !listing.ids.contains(id))).await;
            for missing in listing.ids.iter().filter(|id| self.parts.engine.view(id).is_none()) {
                self.request_in_turn(missing).await;
            }
            ids = self.with_local(&listing);
        }
    }

    fn with_local(&self, listing: &Listing) -> Vec<Id> {
        let unlisted = self.parts.engine.ids().into_iter().filter(|id| !listing.ids.contains(id));
        listing.ids.iter().cloned().chain(unlisted).collect()
    }

    async fn request_in_turn(&self, id: &Id) {
        self.parts.post(id, Message::Resync(self.fetches.clone().acquire_owned().await.ok()), None);
    }
}

/// Tries until it succeeds, logging each cause once. Also says whether it ever failed.
async fn persist<T, F: Future<Output = Result<T>>>(goal: &str, attempt: impl Fn() -> F) -> (T, bool) {
    let (mut backoff, mut last_cause) = (RETRIES, None);
    loop {
        match attempt().await {
            Ok(value) => return (value, last_cause.is_some()),
            Err(cause) => {
                let cause = format!("cannot {goal}: {cause:#}; trying again");
                if last_cause.as_ref() != Some(&cause) {
                    warn!("{cause}");
                }
                last_cause = Some(cause);
            }
        }
        tokio::time::sleep(backoff.next_delay()).await;
    }
}
