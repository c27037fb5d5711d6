//! Notices that another host has taken over a load balancer.
//!
//! A host that has lost the broker cannot tell an outage, in which it must serve on, from its own isolation, in which
//! its load balancers are moved. But their new host announces them, and that it can hear.

use std::collections::HashMap;
use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::sleep;
use tracing::warn;

use super::holdings::Holdings;
use crate::backoff::Backoff;
use crate::engine::Engine;
use crate::model::{Id, Model};
use crate::net;
use crate::task::{Task, spawn_owned};

const TICK: Duration = Duration::from_millis(250);

/// Listens for each load balancer that is built here and that the provider has not confirmed.
pub async fn watch(engine: &Engine, holdings: &Arc<Mutex<Holdings>>) -> Infallible {
    let mut listening = HashMap::<Id, Task>::new();
    loop {
        let mut views = engine.views();
        {
            let holdings = holdings.lock();
            views.retain(|view| view.is_built() && !holdings.is_confirmed(&view.id));
        }
        listening.retain(|id, _| views.binary_search_by(|view| view.id.cmp(id)).is_ok());
        for (view, model) in views.iter().filter_map(|view| Some((view, view.model.clone()?))) {
            listening
                .entry(view.id.clone())
                .or_insert_with(|| spawn_owned(listen(engine.clone(), holdings.clone(), model)));
        }
        sleep(TICK).await;
    }
}

async fn listen(engine: Engine, holdings: Arc<Mutex<Holdings>>, model: Arc<Model>) {
    let (id, mut backoff) = (&model.load_balancer.id, Backoff::new(TICK, Duration::from_secs(30)));
    loop {
        match net::announced_elsewhere(&model).await {
            Ok(()) if holdings.lock().yield_to_successor(id) => {
                warn!(lb_id = %id, "another host has announced its address; taking it off the network");
                engine.request(id, None);
            }
            Ok(()) => {}
            Err(cause) => warn!(lb_id = %id, "cannot listen for another host: {cause:#}"),
        }
        sleep(backoff.next_delay()).await;
    }
}
