//! Heartbeats, the server's list of this host's load balancers, and resyncs.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use anyhow::Result;
use parking_lot::Mutex;
use tokio::sync::{Notify, Semaphore};
use tracing::{debug, info, warn};

use super::Agent;
use super::ownership::Doubt;
use super::server::Standing;
use crate::backoff::Backoff;
use crate::model::Id;

/// Fetches that a resync has in flight: enough to keep the server busy, and few for a cast to wait behind.
const RESYNC_FETCHES: usize = 2;
const RETRIES: Backoff = Backoff::new(Duration::from_millis(500), Duration::from_secs(10));

pub struct Listing {
    asked_at: Instant,
    pub ids: BTreeSet<Id>,
}

pub struct State {
    wanted: Notify,
    turns: Arc<Semaphore>,
    /// The broker session in which the last resync was listed, or 0 if the server has since doubted us.
    generation: AtomicU64,
    /// Listings and casts from before this moment no longer show what is ours.
    doubted_at: Mutex<Instant>,
    listing: Mutex<Option<Arc<Listing>>>,
    listing_call: tokio::sync::Mutex<()>,
    /// Whether the server knows of this start. Held across a heartbeat, so that answers are taken in order.
    has_reported: tokio::sync::Mutex<bool>,
}

impl State {
    pub fn new() -> Self {
        Self {
            wanted: Notify::new(),
            turns: Arc::new(Semaphore::new(RESYNC_FETCHES)),
            generation: AtomicU64::new(0),
            doubted_at: Mutex::new(Instant::now()),
            listing: Mutex::default(),
            listing_call: Default::default(),
            has_reported: Default::default(),
        }
    }

    pub fn ask_for_resync(&self) {
        self.wanted.notify_one();
    }

    fn listing_since(&self, since: Instant) -> Option<Arc<Listing>> {
        self.listing.lock().clone().filter(|listing| listing.asked_at >= since)
    }
}

impl Agent {
    /// Whether casts are arriving as they are sent, rather than from a backlog.
    pub(super) fn is_in_sync(&self) -> bool {
        let generation = self.sync.generation.load(Ordering::SeqCst);
        generation != 0 && generation == self.transport.link().borrow().generation
    }

    pub(super) fn is_quiet(&self) -> bool {
        self.is_in_sync() && self.engine.queue_depth() == 0 && !self.is_withdrawn()
    }

    /// Whether the newest word, a cast or a listing, puts the load balancer here. Asks only if none can be trusted.
    pub(super) async fn is_ours(&self, id: &Id) -> Result<bool> {
        let doubted_at = *self.sync.doubted_at.lock();
        let since = match self.note(id, |notes| notes.last_cast) {
            Some(cast) if cast.is_fresh && cast.at > doubted_at && self.sync.listing_since(cast.at).is_none() => {
                return Ok(true);
            }
            Some(cast) => cast.at.max(doubted_at),
            None => doubted_at,
        };
        Ok(self.listing_since(since).await?.ids.contains(id))
    }

    /// The server builds every model to answer this, so callers share one answer where they can.
    pub(super) async fn listing_since(&self, since: Instant) -> Result<Arc<Listing>> {
        if let Some(listing) = self.sync.listing_since(since) {
            return Ok(listing);
        }
        let _one_at_a_time = self.sync.listing_call.lock().await;
        if let Some(listing) = self.sync.listing_since(since) {
            return Ok(listing);
        }
        let asked_at = Instant::now();
        let listing = Arc::new(Listing { asked_at, ids: self.server.ready_devices().await? });
        *self.sync.listing.lock() = Some(listing.clone());
        Ok(listing)
    }

    /// Sends a heartbeat. If the answer is not `Alive`, the caller sees to a resync.
    pub(super) async fn report_state(&self) -> Result<Standing> {
        let mut has_reported = self.sync.has_reported.lock().await;
        let standing = self.server.report_state(self.engine.ids().len(), !*has_reported).await?;
        *has_reported = true;
        let doubt = match standing {
            Standing::Alive => return Ok(standing),
            Standing::Revived => Doubt::Revived,
            Standing::New => Doubt::NewRow,
        };
        match doubt {
            Doubt::Revived => info!("the server had taken this agent for dead"),
            Doubt::NewRow => info!("the server has registered this agent as new"),
        }
        self.sync.generation.store(0, Ordering::SeqCst);
        *self.sync.doubted_at.lock() = Instant::now();
        self.journal.edit(|journal| journal.cast_doubt(self.engine.ids(), doubt)).await;
        Ok(standing)
    }

    /// The first heartbeat is the first resync's.
    pub(super) async fn send_heartbeats(&self) {
        let interval = self.settings.report_interval;
        if interval.is_zero() {
            return;
        }
        loop {
            tokio::time::sleep(interval).await;
            let (standing, was_out_of_reach) = persist("send a heartbeat", || self.report_state()).await;
            // A server that was away may have stopped between writing a change and casting it.
            if standing != Standing::Alive || was_out_of_reach {
                self.sync.ask_for_resync();
            }
        }
    }

    pub(super) async fn keep_in_sync(&self) {
        let mut link = self.transport.link();
        loop {
            drop(link.wait_for(|link| link.is_up()).await);
            let (generation, _) = persist("resync", || self.resync()).await;
            tokio::select! {
                () = self.sync.wanted.notified() => {}
                // Casts may have been lost while there was no session.
                _ = async { link.wait_for(|link| link.generation != generation).await.is_ok() } => {}
                // Cancelling it loses nothing: the resync that follows covers every load balancer.
                () = self.patrol() => {}
            }
        }
    }

    /// Gives every load balancer a pass, as fast as the server allows. Returns the session in which it listed them.
    pub(super) async fn resync(&self) -> Result<u64> {
        // Without this answer, a listing cannot be interpreted.
        self.report_state().await?;
        let generation = self.transport.link().borrow().generation;
        let listing = self.listing_since(Instant::now()).await?;
        self.sync.generation.store(generation, Ordering::SeqCst);
        debug!("the server lists {} load balancers", listing.ids.len());

        // After a reboot the records serve at once, and the fetches bring them up to date.
        let views = self.engine.views();
        for view in views.iter().filter(|view| !view.is_built && view.model.is_some() && listing.ids.contains(&view.id))
        {
            self.note(&view.id, |notes| (notes.restore, notes.skip_fetch) = (true, true));
            self.engine.request(&view.id, None);
        }
        let mut ids = self.with_local(&listing);
        ids.sort_by_cached_key(|id| self.engine.view(id).is_some_and(|view| view.model.is_some()));
        for id in ids {
            self.request_in_turn(&id).await;
        }
        Ok(generation)
    }

    /// Makes up for lost casts, one load balancer at a time so that an idle host never sends a burst. Never returns.
    async fn patrol(&self) {
        let interval = self.settings.resync_interval;
        let mut ids = self.engine.ids();
        loop {
            let pause = interval.div_f64((ids.len() + 1) as f64);
            for id in &ids {
                tokio::time::sleep(pause).await;
                self.request_in_turn(id).await;
            }
            tokio::time::sleep(pause).await;
            let (listing, _) = persist("list the load balancers", || self.listing_since(Instant::now())).await;
            // By now a failover would have finished, so what is still listed was not moved.
            self.journal.edit(|journal| journal.doubts.retain(|id, _| !listing.ids.contains(id))).await;
            for missing in listing.ids.iter().filter(|id| self.engine.view(id).is_none()) {
                self.request_in_turn(missing).await;
            }
            ids = self.with_local(&listing);
        }
    }

    fn with_local(&self, listing: &Listing) -> Vec<Id> {
        listing
            .ids
            .iter()
            .cloned()
            .chain(self.engine.ids().into_iter().filter(|id| !listing.ids.contains(id)))
            .collect()
    }

    async fn request_in_turn(&self, id: &Id) {
        let turn = self.sync.turns.clone().acquire_owned().await.ok();
        self.note(id, |notes| (notes.turn, notes.skip_fetch) = (turn, false));
        self.engine.request(id, None);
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
