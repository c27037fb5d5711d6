//! Notices that another instance has taken this one's place, and tells the network where the VIPs are until then.
//!
//! A host that has lost the broker cannot tell an outage, in which it must serve on, from its own isolation, in which
//! its instances are replaced. But it can hear a new instance announce the VIPs, and a peer say that it was dropped.

use std::collections::HashMap;
use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::sleep;
use tracing::{debug, warn};

use super::holdings::Holdings;
use crate::backoff::Backoff;
use crate::engine::{Engine, View};
use crate::model::{Id, Model};
use crate::net;
use crate::task::{Task, spawn_owned};

const TICK: Duration = Duration::from_millis(250);
/// OVN forgets where a VIP is at times, as when its database was away, and only an announcement tells it.
const BETWEEN_REMINDERS: Duration = Duration::from_secs(20);

/// Listens for each load balancer that is built here and that the provider has not confirmed.
pub async fn watch(engine: &Engine, holdings: &Arc<Mutex<Holdings>>) -> Infallible {
    let mut listening = HashMap::<Id, (Arc<Model>, Task)>::new();
    loop {
        let mut views = engine.views();
        {
            let holdings = holdings.lock();
            views.retain(|view| view.is_built() && holdings.may_be_replaced(&view.id));
        }
        let mut before = std::mem::take(&mut listening);
        for (view, model) in views.iter().filter_map(|view| Some((view, view.model.clone()?))) {
            if is_dropped(view) {
                give_way(engine, holdings, &view.id, "a peer says that it has been replaced");
            }
            // Its peers may have changed.
            let current = before.remove(&view.id).filter(|(heard_for, _)| Arc::ptr_eq(heard_for, &model));
            let begin = || (model.clone(), spawn_owned(listen(engine.clone(), holdings.clone(), model.clone())));
            listening.insert(view.id.clone(), current.unwrap_or_else(begin));
        }
        drop(before);
        sleep(TICK).await;
    }
}

async fn listen(engine: Engine, holdings: Arc<Mutex<Holdings>>, model: Arc<Model>) {
    let (id, mut backoff) = (&model.load_balancer.id, Backoff::new(TICK, Duration::from_secs(30)));
    loop {
        match net::announced_elsewhere(&model).await {
            Ok(()) => give_way(&engine, &holdings, id, "another host has announced its address"),
            // Its removal has taken the port.
            Err(_) if !holdings.lock().may_be_replaced(id) || engine.view(id).is_none_or(|it| !it.is_built()) => {}
            Err(cause) => warn!(lb_id = %id, "cannot listen for another host: {cause:#}"),
        }
        sleep(backoff.next_delay()).await;
    }
}

/// An instance that has been told of the loss itself is not the one that was lost.
fn is_dropped(view: &View) -> bool {
    let peers = || view.pair.iter().flat_map(|pair| &pair.peers);
    peers().any(|it| it.has_former_peer) && !peers().any(|it| it.peer.is_former)
}

fn give_way(engine: &Engine, holdings: &Mutex<Holdings>, id: &Id, reason: &str) {
    if holdings.lock().yield_to_successor(id) {
        warn!(lb_id = %id, "{reason}; taking it off the network");
        engine.request(id, None);
    }
}

/// Only while the provider confirms the load balancer.
pub async fn announce(engine: &Engine, holdings: &Mutex<Holdings>, id: &Id) {
    if holdings.lock().is_confirmed(id) {
        engine.announce_once(id).await.unwrap_or_else(|cause| debug!(lb_id = %id, "cannot announce: {cause:#}"));
    }
}

pub async fn keep_announcing(engine: &Engine, holdings: &Mutex<Holdings>) -> Infallible {
    loop {
        let ids = engine.ids();
        let pause = BETWEEN_REMINDERS / (ids.len() as u32 + 1);
        for id in &ids {
            announce(engine, holdings, id).await;
            sleep(pause).await;
        }
        sleep(pause).await;
    }
}
