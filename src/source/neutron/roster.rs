//! The server's word on which load balancers are this host's: its list, and how it sees this agent.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Instant;

use anyhow::Result;
use parking_lot::Mutex;
use tokio::sync::Notify;
use tracing::info;

use super::inbox::CastTime;
use super::journal::Journal;
use super::ownership::Doubt;
use super::server::{Server, Standing};
use crate::engine::Engine;
use crate::model::Id;

pub struct Listing {
    asked_at: Instant,
    pub ids: BTreeSet<Id>,
}

pub struct Roster {
    engine: Engine,
    server: Arc<Server>,
    journal: Arc<Journal>,
    /// Notified when what is known can no longer be trusted.
    pub resync_wanted: Notify,
    /// The broker session of the last resync, or 0 if the server has since taken this agent for dead or new.
    generation: AtomicU64,
    /// Listings and casts from before this moment no longer show what is ours.
    doubted_at: Mutex<Instant>,
    listing: Mutex<Option<Arc<Listing>>>,
    listing_call: tokio::sync::Mutex<()>,
    /// Whether the server knows of this start. Held across a heartbeat, so that answers are taken in order.
    has_reported: tokio::sync::Mutex<bool>,
}

impl Roster {
    pub fn new(engine: Engine, server: Arc<Server>, journal: Arc<Journal>) -> Self {
        Self {
            engine,
            server,
            journal,
            resync_wanted: Notify::new(),
            generation: AtomicU64::new(0),
            doubted_at: Mutex::new(Instant::now()),
            listing: Mutex::default(),
            listing_call: Default::default(),
            has_reported: Default::default(),
        }
    }

    fn cached_since(&self, since: Instant) -> Option<Arc<Listing>> {
        self.listing.lock().clone().filter(|listing| listing.asked_at >= since)
    }

    /// Whether casts are arriving as they are sent, rather than from a backlog.
    pub fn is_in_sync(&self) -> bool {
        let generation = self.generation.load(Ordering::SeqCst);
        generation != 0 && generation == self.server.link().borrow().generation
    }

    /// Lists afresh, and counts as in sync from then on. Also returns the broker session in which it listed.
    pub async fn synchronize(&self) -> Result<(Arc<Listing>, u64)> {
        // Without this answer, a listing cannot be interpreted.
        self.report_state().await?;
        let generation = self.server.link().borrow().generation;
        let listing = self.listing_since(Instant::now()).await?;
        self.generation.store(generation, Ordering::SeqCst);
        Ok((listing, generation))
    }

    /// Whether the newest word, a cast or a listing, puts the load balancer here. Asks only if none can be trusted.
    pub async fn is_ours(&self, id: &Id, last_cast: Option<CastTime>) -> Result<bool> {
        let doubted_at = *self.doubted_at.lock();
        let since = match last_cast {
            Some(cast) if cast.is_fresh && cast.at > doubted_at && self.cached_since(cast.at).is_none() => {
                return Ok(true);
            }
            Some(cast) => cast.at.max(doubted_at),
            None => doubted_at,
        };
        Ok(self.listing_since(since).await?.ids.contains(id))
    }

    /// The server builds every model to answer this, so callers share one answer where they can.
    pub async fn listing_since(&self, since: Instant) -> Result<Arc<Listing>> {
        if let Some(listing) = self.cached_since(since) {
            return Ok(listing);
        }
        let _one_at_a_time = self.listing_call.lock().await;
        if let Some(listing) = self.cached_since(since) {
            return Ok(listing);
        }
        let asked_at = Instant::now();
        let listing = Arc::new(Listing { asked_at, ids: self.server.ready_devices().await? });
        *self.listing.lock() = Some(listing.clone());
        Ok(listing)
    }

    /// Sends a heartbeat. If the answer is not `Alive`, the caller sees to a resync.
    pub async fn report_state(&self) -> Result<Standing> {
        let mut has_reported = self.has_reported.lock().await;
        let standing = self.server.report_state(self.engine.ids().len(), !*has_reported).await?;
        *has_reported = true;
        let (doubt, news) = match standing {
            Standing::Alive => return Ok(standing),
            Standing::Revived => (Doubt::Revived, "had taken this agent for dead"),
            Standing::New => (Doubt::NewRow, "has registered this agent as new"),
        };
        info!("the server {news}");
        self.generation.store(0, Ordering::SeqCst);
        *self.doubted_at.lock() = Instant::now();
        self.journal.edit(|journal| journal.cast_doubt(self.engine.ids(), doubt)).await;
        Ok(standing)
    }
}
