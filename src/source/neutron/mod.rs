//! The agent of neutron-server's LBaaS v2 plugin.
//!
//! A cast only names what changed. It goes into the `inbox`, which gives each `pass` its job. A pass fetches the whole
//! model, asks `ownership` whose it is and `decision` what to do, and sends what `statuses` plans. Beside the passes run
//! loops for casts (here), heartbeats (`resync`), health and statistics (`telemetry`), and late bindings (`ports`).

mod cast;
mod certificates;
mod convert;
mod decision;
#[cfg(test)]
mod fixtures;
mod hint;
mod inbox;
mod journal;
mod ownership;
mod parts;
mod pass;
mod ports;
mod resync;
mod roster;
mod server;
mod statuses;
mod telemetry;
mod wire;

use std::sync::Arc;
use std::time::Instant;

use anyhow::{Context, Result, bail};
use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use tokio::sync::mpsc;
use tracing::{debug, info, warn};

use self::cast::{Cast, Notice};
use self::inbox::{CastTime, Message};
use self::parts::Parts;
use self::pass::Passes;
use self::resync::Resyncs;
use self::server::Server;
pub use self::server::ask_server;
use crate::engine::{Engine, Pass, Source, View};
use crate::settings::Settings;
use crate::{certs, oslo};

/// Serves until the process ends. Fails only on bad settings or a bug.
pub async fn run(settings: &Settings, engine: &Engine) -> Result<()> {
    let plug = super::neutron_plug(&settings.network)?;
    let service = oslo::Service { topic: server::AGENT_TOPIC.into(), server: settings.agent.host.clone() };
    let (transport, requests) = oslo::Transport::serve(&settings.messaging, service)?;
    let parts = Arc::new(Parts::new(engine, &settings.agent, Server::new(transport, settings)));
    let passes = Passes::new(parts.clone(), plug, certs::Store::new(settings));
    let agent = Arc::new(Agent { passes, resyncs: Resyncs::new(parts.clone()), parts });
    engine.start(agent.clone());
    agent.parts.journal.save().await;
    // Spawned, so that casts are read on a worker thread like the passes that they start.
    let loops = async move {
        let Agent { passes, resyncs, .. } = &*agent;
        tokio::try_join!(
            agent.follow_casts(requests),
            resyncs.send_heartbeats().map(Ok),
            resyncs.keep_in_sync().map(Ok),
            passes.telemetry.send().map(Ok),
            passes.binder.bind_deferred_ports().map(Ok),
        )
    };
    tokio::spawn(loops).await.context("the Neutron agent failed")?.map(drop)
}

struct Agent {
    parts: Arc<Parts>,
    passes: Passes,
    resyncs: Resyncs,
}

impl Agent {
    async fn follow_casts(&self, mut requests: mpsc::Receiver<oslo::Request>) -> Result<()> {
        while let Some(request) = requests.recv().await {
            match Cast::read(&request) {
                Ok(Cast::Notice(notice)) => self.take_notice(notice, &request),
                Ok(Cast::AgentUpdated { admin_state_up }) => self.set_withdrawn(!admin_state_up),
                Err(cause) => warn!(request_id = request.request_id, "dropped {cause:#}"),
            }
        }
        bail!("the task that talks to the broker has ended")
    }

    fn take_notice(&self, notice: Notice, request: &oslo::Request) {
        let (id, is_fresh) = (notice.load_balancer.clone(), self.parts.roster.is_in_sync());
        debug!(lb_id = %id, request_id = request.request_id, "{}", request.method);
        // The server schedules only to enabled agents, so the cast that enabled this one must have been lost.
        if notice.is_scheduled_here && is_fresh {
            self.set_withdrawn(false);
        }
        let message = Message::Cast(notice, CastTime { at: Instant::now(), is_fresh });
        self.parts.post(&id, message, request.request_id.as_deref());
    }

    fn set_withdrawn(&self, is_withdrawn: bool) {
        let Parts { engine, inbox, roster, .. } = &*self.parts;
        if !inbox.set_withdrawn(is_withdrawn) {
            return;
        }
        if is_withdrawn {
            warn!("this agent is disabled in Neutron: withdrawing its load balancers");
            [engine.ids(), inbox.ids()].concat().iter().for_each(|id| self.parts.post(id, Message::Withdraw, None));
        } else {
            info!("this agent is enabled in Neutron again");
            roster.resync_wanted.notify_one();
        }
    }
}

impl Source for Agent {
    fn pass(self: Arc<Self>, pass: Pass) -> BoxFuture<'static, Result<()>> {
        async move { self.passes.run(pass).await }.boxed()
    }

    fn release(self: Arc<Self>, pass: Pass) -> BoxFuture<'static, Result<()>> {
        async move { self.passes.release(pass).await }.boxed()
    }

    fn resync(&self) -> BoxFuture<'_, Result<()>> {
        async { self.resyncs.resync().await.map(drop) }.boxed()
    }

    fn observed(&self, view: &Arc<View>) {
        self.passes.telemetry.note_observation(&view.id);
    }
}
