//! The agent of neutron-server's LBaaS v2 plugin.
//!
//! A cast only names what changed. `pass` fetches the load balancer's whole model, asks `ownership` whether it is this
//! host's, applies it and sends what `statuses` plans. Beside the passes run loops for casts (here), heartbeats and
//! resyncs (`sync`), health and statistics (`telemetry`), and the bindings that can wait (`ports`).

mod cast;
mod certificates;
mod convert;
#[cfg(test)]
mod fixtures;
mod hint;
mod memory;
mod ownership;
mod pass;
mod ports;
mod server;
mod statuses;
mod sync;
mod telemetry;
mod wire;

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Weak};
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use parking_lot::Mutex;
use tokio::sync::mpsc;
use tracing::{debug, info, warn};

use self::cast::{Cast, Change};
use self::memory::{Journal, Notes};
use self::server::Server;
pub use self::server::ask_server;
use crate::engine::{Engine, Source, View};
use crate::model::{Id, Plug};
use crate::settings::Settings;
use crate::{certs, oslo, settings};

/// Serves until the process ends. Fails only on bad settings.
pub async fn run(settings: &Settings, engine: &Engine) -> Result<()> {
    let plug = super::neutron_plug(&settings.network)?;
    let certificates = certs::Store::new(settings);
    let service = oslo::Service { topic: server::AGENT_TOPIC.into(), server: settings.agent.host.clone() };
    let (transport, requests) = oslo::Transport::serve(&settings.messaging, service)?;
    let journal = Journal::open(engine, &settings.agent.host);
    let agent = Arc::new_cyclic(|me| Agent {
        me: me.clone(),
        engine: engine.clone(),
        settings: settings.agent.clone(),
        server: Server::new(transport.clone(), settings),
        journal,
        transport,
        plug,
        certificates,
        notes: Mutex::default(),
        sync: sync::State::new(),
        telemetry: telemetry::Queue::default(),
        is_withdrawn: AtomicBool::new(false),
    });
    engine.start(agent.clone());
    agent.journal.save().await;
    // Spawned, so that casts are read on a worker thread like the passes that they start.
    let loops = async move {
        tokio::join!(
            agent.follow_casts(requests),
            agent.send_heartbeats(),
            agent.keep_in_sync(),
            agent.send_telemetry(),
            agent.bind_deferred_ports(),
        );
    };
    tokio::spawn(loops).await.context("the Neutron agent failed")
}

struct Agent {
    me: Weak<Agent>,
    engine: Engine,
    settings: settings::Agent,
    transport: oslo::Transport,
    server: Server,
    plug: Plug,
    certificates: certs::Store,
    journal: Journal,
    notes: Mutex<BTreeMap<Id, Notes>>,
    sync: sync::State,
    telemetry: telemetry::Queue,
    /// Set while the operator has this agent disabled in Neutron.
    is_withdrawn: AtomicBool,
}

impl Agent {
    async fn follow_casts(&self, mut requests: mpsc::Receiver<oslo::Request>) {
        while let Some(request) = requests.recv().await {
            let outcome = match Cast::read(&request) {
                Ok(Cast::Change(change)) => {
                    debug!(lb_id = %change.load_balancer, request_id = request.request_id, "{}", request.method);
                    self.take_change(change, request.request_id.as_deref());
                    Ok(serde_json::Value::Null)
                }
                Ok(Cast::AgentUpdated { admin_state_up }) => {
                    self.set_withdrawn(!admin_state_up);
                    Ok(serde_json::Value::Null)
                }
                Err(cause) => {
                    warn!(request_id = request.request_id, "dropped {cause:#}");
                    Err(oslo::RemoteError { class: "BadRequest".into(), message: format!("{cause:#}") })
                }
            };
            self.transport.reply(&request, outcome).await;
        }
    }

    fn take_change(&self, change: Change, request_id: Option<&str>) {
        let Change { load_balancer: id, awaits_status, is_scheduled_here, hint } = change;
        let is_fresh = self.is_in_sync();
        self.note(&id, |notes| {
            notes.last_cast = Some(memory::CastTime { at: Instant::now(), is_fresh });
            notes.awaited.extend(awaits_status);
            notes.must_bind |= is_scheduled_here;
            notes.hint = hint.filter(|_| is_fresh);
            notes.unexplained = None;
            notes.skip_fetch = false;
        });
        // The server schedules only to enabled agents, so the cast that said so must have been lost.
        if is_scheduled_here && is_fresh {
            self.set_withdrawn(false);
        }
        self.engine.request(&id, request_id);
    }

    fn set_withdrawn(&self, is_withdrawn: bool) {
        if self.is_withdrawn.swap(is_withdrawn, Ordering::SeqCst) == is_withdrawn {
            return;
        }
        if is_withdrawn {
            warn!("this agent is disabled in Neutron: withdrawing its load balancers");
            // The notes also have those that are only now being built.
            let noted: Vec<Id> = self.notes.lock().keys().cloned().collect();
            self.engine.ids().iter().chain(&noted).for_each(|id| self.engine.request(id, None));
        } else {
            info!("this agent is enabled in Neutron again");
            self.sync.ask_for_resync();
        }
    }

    fn is_withdrawn(&self) -> bool {
        self.is_withdrawn.load(Ordering::SeqCst)
    }

    fn note<T>(&self, id: &Id, edit: impl FnOnce(&mut Notes) -> T) -> T {
        edit(self.notes.lock().entry(id.clone()).or_default())
    }

    async fn remove(&self, id: &Id) -> Result<()> {
        self.engine.remove(id).await?;
        self.journal.edit(|journal| journal.forget(id)).await;
        // A cast that came meanwhile has a pass of its own to come, which needs its notes.
        let mut notes = self.notes.lock();
        if notes.get(id).is_some_and(|notes| notes.awaited.is_empty()) {
            notes.remove(id);
        }
        Ok(())
    }

    async fn release(&self, id: &Id) -> Result<()> {
        ensure!(self.engine.view(id).is_some(), "this host has no copy of {id}");
        let listing = self.listing_since(Instant::now()).await.context("cannot tell whether the server lists it")?;
        ensure!(!listing.ids.contains(id), "the server lists {id} on this host; delete it through Neutron's API");
        self.note(id, |notes| *notes = Notes::default());
        self.remove(id).await
    }
}

impl Source for Agent {
    fn pass<'a>(&'a self, id: &'a Id) -> BoxFuture<'a, Result<()>> {
        Agent::pass(self, id).boxed()
    }

    fn resync(&self) -> BoxFuture<'_, Result<()>> {
        async { Agent::resync(self).await.map(drop) }.boxed()
    }

    fn release<'a>(&'a self, id: &'a Id) -> BoxFuture<'a, Result<()>> {
        Agent::release(self, id).boxed()
    }

    fn observed(&self, view: &Arc<View>) {
        self.telemetry.push(&view.id);
    }
}
