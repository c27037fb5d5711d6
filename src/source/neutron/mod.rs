//! The agent of neutron-server's LBaaS plugin. It works in the terms of v2, to which `v1` translates.
//!
//! A cast only names what changed. It goes into the `inbox`, which gives each `pass` its job. A pass fetches the whole
//! model, asks `ownership` whose it is and `decision` what to do, and sends what `statuses` plans. Beside the passes run
//! loops for casts (here), heartbeats (`resync`), health and statistics (`telemetry`), and late bindings (`ports`).

mod cast;
mod certificates;
mod convert;
mod decision;
mod dialect;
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
mod rpc;
mod server;
mod statuses;
mod telemetry;
mod v1;
mod wire;

use std::sync::Arc;
use std::time::Instant;

use anyhow::{Context, Result, bail};
use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use tokio::sync::mpsc;
use tracing::{debug, info, warn};

use self::cast::{Cast, Notice};
pub use self::dialect::Dialect;
use self::inbox::{CastTime, Message};
use self::parts::Parts;
use self::pass::Passes;
use self::resync::Resyncs;
use self::server::Server;
pub use self::server::ask_server;
pub use self::v1::takeover::pools_of_python_agent;
use crate::engine::{Engine, Pass, Source, View};
use crate::model::Id;
use crate::oslo;
use crate::settings::Settings;

/// Serves until the process ends. Fails only on bad settings or a bug.
pub async fn run(settings: &Settings, engine: &Engine, dialect: Dialect) -> Result<()> {
    let plug = super::neutron_plug(&settings.network)?;
    let service = oslo::Service { topic: dialect.names().agent.topic.into(), server: settings.agent.host.clone() };
    let (transport, requests) = oslo::Transport::serve(&settings.messaging, service)?;
    let parts = Arc::new(Parts::new(engine, &settings.agent, Server::new(transport, settings, dialect)));
    let takeover = match dialect {
        Dialect::V1 => v1::takeover::Takeover::find(engine.state_directory(), settings.haproxy.answer_timeout)?,
        Dialect::V2 => Default::default(),
    };
    let passes = Passes::new(parts.clone(), plug, settings, takeover);
    let agent = Arc::new(Agent { passes, resyncs: Resyncs::new(parts.clone()), parts });
    engine.start(agent.clone());
    agent.passes.takeover.claim_namespaces(engine).await;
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
        let of_dialect = if self.parts.server.dialect == Dialect::V1 { v1::cast::read } else { Cast::of_v2 };
        while let Some(request) = requests.recv().await {
            match Cast::read(&request, of_dialect) {
                Ok(Cast::Notice(notice)) => self.take_notice(notice, &request),
                Ok(Cast::Recheck(id)) => _ = self.recheck(&id),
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
        // The server tells only the host that a VIP moves to.
        if let Some(former) = notice.moved_from.clone().filter(|former| !self.recheck(former)) {
            let server = self.parts.server.clone();
            tokio::spawn(async move { server.ask_agents_to_recheck(&former).await.inspect_err(|it| warn!("{it:#}")) });
        }
        let message = Message::Cast(notice, CastTime { at: Instant::now(), is_fresh });
        self.parts.post(&id, message, request.request_id.as_deref());
    }

    /// Fetches it if this host has it, and says whether it has. Unlike a cast, this does not make it ours.
    fn recheck(&self, id: &Id) -> bool {
        self.parts.engine.view(id).inspect(|_| self.parts.post(id, Message::Resync(None), None)).is_some()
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
        self.passes.note_observation(view);
    }
}
