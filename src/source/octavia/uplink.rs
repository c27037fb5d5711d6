//! What the host tells the provider. Each kind of message has a loop of its own, so none delays a heartbeat.

use std::collections::{BTreeMap, BTreeSet};
use std::convert::Infallible;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use futures_util::future::join_all;
use parking_lot::Mutex;
use serde::Serialize;
use tokio::sync::Notify;
use tokio::time::{Instant, sleep, timeout};
use tracing::{debug, info, warn};

use super::holdings::Holdings;
use super::wire::{CONTROLLERS, FORMAT, Heartbeat, Inventory, Share, Statistics};
use crate::engine::Engine;
use crate::model::Id;
use crate::oslo::Transport;
use crate::settings;
use crate::store::disk;
use crate::store::drain_marker;

const BEAT: Duration = Duration::from_secs(1);
const TICK: Duration = Duration::from_millis(250);
/// A message that the broker has not taken, or the provider not read, in this time is dropped.
const HEARTBEAT_LIFE: Duration = Duration::from_secs(3);
const MESSAGE_LIFE: Duration = Duration::from_secs(30);
const INVENTORY_INTERVAL: Duration = Duration::from_secs(300);
const UNANSWERED_INVENTORY_INTERVAL: Duration = Duration::from_secs(5);
const STATISTICS_PER_MESSAGE: usize = 200;

pub struct Uplink {
    engine: Engine,
    transport: Transport,
    /// One to each node of a cluster, for when that of `transport` has frozen.
    detours: Vec<Transport>,
    holdings: Arc<Mutex<Holdings>>,
    pub settings: settings::Agent,
    public_key: String,
    /// Why traffic may not reach this host.
    pub fault: Mutex<Option<String>>,
    /// Whether the last inventory is still unanswered.
    pub awaits_keep: AtomicBool,
    /// The load balancers whose report may have changed.
    news: Mutex<BTreeSet<Id>>,
    has_news: Notify,
    /// As last seen.
    is_draining: AtomicBool,
}

impl Uplink {
    pub fn new(
        engine: &Engine,
        (transport, detours): (Transport, Vec<Transport>),
        holdings: Arc<Mutex<Holdings>>,
        settings: &settings::Agent,
        public_key: String,
    ) -> Self {
        Self {
            engine: engine.clone(),
            transport,
            detours,
            holdings,
            settings: settings.clone(),
            public_key,
            fault: Mutex::default(),
            awaits_keep: AtomicBool::new(false),
            news: Mutex::default(),
            has_news: Notify::new(),
            is_draining: drain_marker(engine.state_directory()).exists().into(),
        }
    }

    pub fn note_news(&self, id: &Id) {
        self.news.lock().insert(id.clone());
        self.has_news.notify_one();
    }

    async fn send(&self, method: &'static str, arguments: &impl Serialize, life: Duration) -> bool {
        let sent = self.transport.broadcast(CONTROLLERS, method, arguments, life).await;
        sent.inspect_err(|cause| debug!("cannot send a {method}: {cause}")).is_ok()
    }

    pub async fn send_heartbeat(&self, is_stopping: bool) -> bool {
        let marker = drain_marker(self.engine.state_directory());
        if let Ok(exists) = disk::within(TICK, move || marker.exists()).await {
            self.is_draining.store(exists, Relaxed);
        }
        self.beat_on(&self.transport, is_stopping).await
    }

    async fn beat_on(&self, transport: &Transport, is_stopping: bool) -> bool {
        let (fault, (clock, term)) = (self.fault.lock().clone(), self.holdings.lock().clock_and_term());
        let heartbeat = Heartbeat {
            host: &self.settings.host,
            clock,
            key: &self.public_key,
            format: FORMAT,
            version: env!("CARGO_PKG_VERSION"),
            zone: &self.settings.availability_zone,
            capacity: self.settings.capacity,
            is_draining: self.is_draining.load(Relaxed),
            is_stopping,
            term,
            fault: fault.as_deref(),
        };
        let sent = transport.broadcast(CONTROLLERS, "heartbeat", &heartbeat, HEARTBEAT_LIFE).await;
        sent.inspect_err(|cause| debug!("cannot send a heartbeat: {cause}")).is_ok()
    }

    /// Finding another node takes longer than the provider waits, above all while the cluster itself is stalled.
    pub async fn send_heartbeats_by_detours(&self) -> Infallible {
        loop {
            let round = Instant::now()
                + if self.holdings.lock().is_unanswered() {
                    // A cluster may deliver a message that it cannot confirm.
                    drop(timeout(BEAT, join_all(self.detours.iter().map(|it| self.beat_on(it, false)))).await);
                    BEAT
                } else {
                    TICK
                };
            tokio::time::sleep_until(round).await;
        }
    }

    pub async fn send_heartbeats(&self) -> Infallible {
        loop {
            let began = Instant::now();
            let is_sent = self.send_heartbeat(false).await;
            tokio::time::sleep_until(began + if is_sent { BEAT } else { TICK }).await;
        }
    }

    pub async fn send_reports(&self) -> Infallible {
        loop {
            self.has_news.notified().await;
            while let Some(id) = { self.news.lock().pop_first() } {
                let report = {
                    let mut holdings = self.holdings.lock();
                    let view = self.engine.view(&id);
                    // An order that keeps failing is never answered otherwise.
                    let is_stuck = view.as_ref().is_some_and(|view| view.error().is_some());
                    let Some(holding) = holdings.all.get_mut(&id).filter(|it| it.order.is_none() || is_stuck) else {
                        continue;
                    };
                    let report = holding.applied.report(&self.settings.host, &id, view.as_deref());
                    if holding.sent_mark.replace(report.mark.clone()).as_ref() == Some(&report.mark) {
                        continue;
                    }
                    report
                };
                if !self.send("report", &report, MESSAGE_LIFE).await {
                    self.holdings.lock().all.get_mut(&id).and_then(|holding| holding.sent_mark.take());
                }
            }
        }
    }

    /// With `in_doubt` it has no marks, and the provider sends every snapshot again.
    pub async fn send_inventory(&self, in_doubt: bool) -> bool {
        self.awaits_keep.store(true, Relaxed);
        let mut marks = BTreeMap::new();
        for view in self.engine.views() {
            let mut holdings = self.holdings.lock();
            let holding = holdings.all.entry(view.id.clone()).or_default();
            holding.sent_share = None;
            let mark = holding.applied.report(&self.settings.host, &view.id, Some(&view)).mark;
            marks.insert(view.id.clone(), if in_doubt { String::new() } else { mark });
        }
        self.send("inventory", &Inventory { host: &self.settings.host, marks }, MESSAGE_LIFE).await
    }

    pub async fn log_contact(&self) -> Infallible {
        let mut was_in_contact = false;
        loop {
            sleep(TICK).await;
            let is_in_contact = self.holdings.lock().is_in_contact();
            match (std::mem::replace(&mut was_in_contact, is_in_contact), is_in_contact) {
                (false, true) => info!("in contact with the provider"),
                (true, false) => warn!("out of contact with the provider; serving on, but plugging no port"),
                _ => {}
            }
        }
    }

    /// After any break in contact or change of leader, and now and then.
    pub async fn send_inventories(&self) -> Infallible {
        let mut last = None;
        loop {
            sleep(TICK).await;
            let (is_in_contact, leases, term) = {
                let mut holdings = self.holdings.lock();
                holdings.forget_old_removals();
                (holdings.is_in_contact(), holdings.leases, holdings.term)
            };
            let era = (leases, term, self.transport.link().borrow().generation);
            let is_answered = !self.awaits_keep.load(Relaxed);
            let interval = if is_answered { INVENTORY_INTERVAL } else { UNANSWERED_INVENTORY_INTERVAL };
            let is_due = last.as_ref().is_none_or(|(of, at): &(_, Instant)| *of != era || at.elapsed() >= interval);
            if is_in_contact && is_due && self.send_inventory(false).await {
                last = Some((era, Instant::now()));
            }
        }
    }

    pub async fn send_statistics(&self) -> Infallible {
        loop {
            sleep(self.settings.periodic_interval).await;
            let mut changed = Vec::new();
            for view in self.engine.views() {
                let mut holdings = self.holdings.lock();
                let is_confirmed = holdings.is_confirmed(&view.id);
                if let Some(holding) = holdings.all.get_mut(&view.id).filter(|it| is_confirmed && it.order.is_none()) {
                    let share = holding.applied.share(&view);
                    if holding.sent_share.replace(share.clone()).as_ref() != Some(&share) {
                        changed.push((view.id.clone(), share));
                    }
                }
            }
            // What is lost here is sent again after the next inventory.
            for part in changed.chunks(STATISTICS_PER_MESSAGE) {
                self.send_shares(part).await;
            }
        }
    }

    pub async fn send_shares(&self, shares: &[(Id, Share)]) {
        let shares = shares.iter().map(|(id, share)| (id, share)).collect();
        self.send("statistics", &Statistics { host: &self.settings.host, shares }, MESSAGE_LIFE).await;
    }
}
