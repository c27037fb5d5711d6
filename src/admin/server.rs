//! The agent's end of the control socket.

use std::collections::VecDeque;
use std::convert::Infallible;
use std::fs::{self, Permissions};
use std::net::IpAddr;
use std::os::unix::fs::PermissionsExt;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use futures_util::future::OptionFuture;
use futures_util::{StreamExt, TryFutureExt, stream};
use serde::Serialize;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::{UnixListener, UnixStream};
use tokio::time::{timeout, timeout_at};

use super::protocol::{About, Answer, Request, SOCKET, at_socket};
use super::status::LoadBalancerStatus;
use crate::engine::{Engine, Plan, Usage, View};
use crate::model::{Id, Model, Printable, Role};
use crate::settings::{Mode, Settings};
use crate::source::files;
use crate::store::{self, disk};
use crate::task::Task;

/// A plan carries a whole model with its certificates.
const MAX_REQUEST_BYTES: u64 = 128 << 20;
const CLIENT_PATIENCE: Duration = Duration::from_secs(30);
const RESYNC_PATIENCE: Duration = Duration::from_secs(120);
const POLLS_AT_ONCE: usize = 16;
/// After this, `status` makes do with the last polls.
const POLL_PATIENCE: Duration = Duration::from_secs(3);
/// Beyond this many, the oldest is dropped, so that idle clients neither use up descriptors nor keep others out.
const MOST_CLIENTS: usize = 128;

pub struct ControlSocket {
    listener: UnixListener,
    handler: Handler,
    between_looks: Duration,
}

impl ControlSocket {
    pub fn bind(engine: &Engine, settings: &Settings, mode: Mode) -> Result<Self> {
        let handler = Handler {
            engine: engine.clone(),
            mode,
            host: settings.agent.host.as_str().into(),
            ovs_use_veth: settings.network.ovs_use_veth,
        };
        Ok(Self { listener: listen(engine)?, handler, between_looks: settings.agent.periodic_interval })
    }

    /// Returns another listener once the socket has gone, as with the whole state directory.
    async fn replacement(&self) -> UnixListener {
        loop {
            tokio::time::sleep(self.between_looks).await;
            let engine = self.handler.engine.clone();
            let restore = move || {
                let has_gone = matches!(fs::exists(engine.state_directory().join(SOCKET)), Ok(false));
                has_gone.then(|| engine.restore_state_directory().and_then(|()| listen(&engine))).transpose()
            };
            match disk::within(disk::PATIENCE, restore).await {
                Ok(Ok(Some(listener))) => return listener,
                Ok(Err(cause)) => tracing::warn!("the control socket has gone, and cannot be made again: {cause:#}"),
                // A stalled disk is reported elsewhere.
                Ok(Ok(None)) | Err(_) => {}
            }
        }
    }

    pub async fn serve(mut self) -> Infallible {
        loop {
            // Commands that are under way end with the socket that they came by.
            self.listener = tokio::select! { never = self.accept() => match never {}, new = self.replacement() => new };
            tracing::warn!("the control socket or the state directory had gone, and is made again");
        }
    }

    async fn accept(&self) -> Infallible {
        let mut clients = VecDeque::<Task>::new();
        loop {
            match self.listener.accept().await {
                Ok((stream, _)) => {
                    let report = |cause| tracing::debug!("control socket: {cause:#}");
                    clients.retain(|client| !client.is_finished());
                    clients.push_back(Task::new(tokio::spawn(
                        self.handler.clone().converse(stream).unwrap_or_else(report),
                    )));
                    if clients.len() > MOST_CLIENTS {
                        // Its descriptor is free only once its task has ended.
                        let oldest = clients.remove(0).inspect(Task::abort);
                        drop(OptionFuture::from(oldest).await);
                    }
                }
                Err(cause) => {
                    tracing::warn!("cannot accept on the control socket: {cause}");
                    tokio::time::sleep(Duration::from_secs(1)).await;
                }
            }
        }
    }
}

fn listen(engine: &Engine) -> Result<UnixListener> {
    let path = engine.state_directory().join(SOCKET);
    // The engine holds the directory's lock, so a socket that is there is an earlier agent's. None removes its own,
    // because a stalled disk must not hold up the exit.
    store::remove_if_present(&path)?;
    at_socket(engine.state_directory(), UnixListener::bind)
        .and_then(|listener| fs::set_permissions(&path, Permissions::from_mode(0o600)).map(|()| listener))
        .with_context(|| format!("cannot listen on {}", path.display()))
}

#[derive(Clone)]
struct Handler {
    engine: Engine,
    mode: Mode,
    host: Arc<str>,
    ovs_use_veth: bool,
}

impl Handler {
    async fn converse(self, mut stream: UnixStream) -> Result<()> {
        // The socket's mode says the same, but only from a moment after it exists.
        let caller = stream.peer_cred()?.uid();
        ensure!(caller == 0 || caller == nix::unistd::geteuid().as_raw(), "refused user {caller}");
        let mut line = Vec::new();
        let mut reader = BufReader::new((&mut stream).take(MAX_REQUEST_BYTES));
        if timeout(CLIENT_PATIENCE, reader.read_until(b'\n', &mut line)).await?? == 0 {
            return Ok(());
        }
        let answer = match serde_json::from_slice(&line).context("the agent does not understand this command") {
            Ok(Request::Status { target }) => encode(self.status(target.as_deref()).await),
            Ok(Request::Resync { target }) => encode(self.resync(target.as_deref()).await),
            Ok(Request::Release { target }) => encode(self.release(&target).await),
            Ok(Request::Plan { model }) => encode(self.plan(*model).await),
            Ok(Request::Usage { target, members, resyncs }) => encode(self.usage(&target, members, resyncs).await),
            Ok(Request::About) => encode(Ok(self.about())),
            Ok(Request::Drain { is_on }) => {
                self.engine.set_draining(is_on);
                encode(Ok(self.about()))
            }
            Err(cause) => encode::<()>(Err(cause)),
        }?;
        Ok(timeout(CLIENT_PATIENCE, stream.write_all(&answer)).await??)
    }

    fn about(&self) -> About {
        let directory = self.engine.source().and_then(|source| Some(source.directory()?.to_str()?.to_owned()));
        About { host: self.host.to_string(), is_standalone: self.mode == Mode::Standalone, directory }
    }

    async fn status(&self, target: Option<&str>) -> Result<Vec<LoadBalancerStatus>> {
        let Some(target) = target else { return Ok(self.describe(self.engine.ids()).await) };
        let found = self.describe(vec![find(&self.engine.views(), target)?]).await;
        ensure!(!found.is_empty(), "\"{}\" has just been removed", Printable(target));
        Ok(found)
    }

    async fn describe(&self, ids: Vec<Id>) -> Vec<LoadBalancerStatus> {
        let deadline = Instant::now() + POLL_PATIENCE;
        let read = |id: Id| async move { self.engine.fresh_view(&id, deadline).await };
        let views: Vec<_> = stream::iter(ids).map(read).buffer_unordered(POLLS_AT_ONCE).collect().await;
        let mut statuses: Vec<_> =
            views.iter().flatten().map(|view| LoadBalancerStatus::of(view, self.engine.is_draining())).collect();
        statuses.sort_by(|one, other| one.id.cmp(&other.id));
        statuses
    }

    async fn resync(&self, target: Option<&str>) -> Result<Vec<LoadBalancerStatus>> {
        let engine = &self.engine;
        let resync_one = async |id: Id| {
            engine.started().await.resync_one(engine, &id).await?;
            engine.settled(Some(&id)).await;
            anyhow::Ok(vec![id])
        };
        let passes = async {
            let Some(target) = target else {
                let listed = engine.started().await.resync().await;
                // Files that are sound are served whatever is wrong with others.
                if listed.is_ok() || self.mode == Mode::Standalone {
                    engine.settled(None).await;
                }
                listed?;
                return Ok(engine.ids());
            };
            // A file that was saved a moment ago may not have been seen yet.
            let may_be_new = |id: &Id| self.mode == Mode::Standalone && engine.view(id).is_none();
            if let Some(id) = target.parse().ok().filter(may_be_new) {
                resync_one(id).await?;
            }
            resync_one(find(&engine.views(), target)?).await
        };
        let ids = timeout(RESYNC_PATIENCE, passes).await;
        let mut statuses =
            self.describe(ids.context("the agent is still at work; follow it with `status --watch`")??).await;
        // A pass that could not ask the server leaves the load balancer as it was, and so shows nowhere else.
        for status in statuses.iter_mut().filter(|status| status.error.is_none()) {
            status.error = engine.failure(&status.id);
        }
        Ok(statuses)
    }

    async fn usage(&self, target: &str, members: Vec<String>, resyncs: bool) -> Result<Answer<Usage>> {
        let (engine, deadline) = (&self.engine, Instant::now() + POLL_PATIENCE);
        let id = find(&engine.views(), target)?;
        let catch_up = async {
            let source = engine.started().await;
            if resyncs && self.mode == Mode::Standalone {
                source.resync_one(engine, &id).await?;
                engine.settled(Some(&id)).await;
            }
            anyhow::Ok(())
        };
        let Ok(caught_up) = timeout_at(deadline.into(), catch_up).await else {
            return Ok(Err("haproxy does not answer, or a change is still under way".to_owned()));
        };
        caught_up?;
        let usage = engine.usage(&id, members, deadline).await?;
        if let (Ok(usage), Some(view)) = (&usage, engine.view(&id)) {
            if let (Some(member), Some(error)) = (usage.in_service.first(), view.error()) {
                bail!("{member} is still in service, and {id} is not served as asked: {error}");
            }
            let is_elsewhere = usage.open == 0 && view.pair.is_some() && view.role() != Role::Active;
            ensure!(!is_elsewhere, "this host does not have the VIPs of {id}; run this on the one that does");
        }
        Ok(usage.map_err(|cause| format!("{cause:#}")))
    }

    async fn release(&self, target: &str) -> Result<Id> {
        if let Ok(id) = target.parse() {
            self.engine.adopt_orphan(&id).await?;
        }
        let id = find(&self.engine.views(), target)?;
        // Unlike a UUID, one file's name is often the start of another's.
        let is_start = *id != *target && id.starts_with(target) && self.mode == Mode::Standalone;
        // And a VIP may have passed to another load balancer.
        let is_vip = *id != *target && address_in(target).is_some();
        ensure!(!is_start && !is_vip, "nothing was removed; if you mean that one, give the whole id, {id}");
        self.engine.release(&id).await?;
        Ok(id)
    }

    async fn plan(&self, model: Model) -> Result<Plan> {
        ensure!(self.mode == Mode::Standalone, "this agent does not serve files; plan is for the standalone mode");
        files::plan(&self.engine, model, &self.host, self.ovs_use_veth).await
    }
}

fn encode<T: Serialize>(result: Result<T>) -> serde_json::Result<Vec<u8>> {
    let answer: Answer<T> = result.map_err(|cause| format!("{cause:#}"));
    serde_json::to_vec(&answer)
}

fn address_in(target: &str) -> Option<IpAddr> {
    target.trim_matches(['[', ']']).parse().ok()
}

/// An id wins over a name, a name over a VIP, and that over the start of an id.
fn find(views: &[Arc<View>], target: &str) -> Result<Id> {
    const SHOWN: usize = 10;
    let address = address_in(target);
    let tests: [&dyn Fn(&View) -> bool; 4] = [
        &|view| *view.id == *target,
        &|view| view.load_balancer().is_some_and(|lb| lb.name.as_str() == target),
        &|view| view.load_balancer().is_some_and(|lb| lb.vip_addresses().any(|vip| Some(vip) == address)),
        &|view| view.id.starts_with(target),
    ];
    let shown = Printable(target);
    for matches in tests.iter().filter(|_| !target.is_empty()) {
        match views.iter().filter(|view| matches(view)).collect::<Vec<_>>().as_slice() {
            [] => {}
            [only] => return Ok(only.id.clone()),
            several => {
                let ids: Vec<&str> = several.iter().take(SHOWN).map(|view| &*view.id).collect();
                let more = if several.len() > SHOWN { ", ..." } else { "" };
                let (count, ids) = (several.len(), ids.join(", "));
                bail!("\"{shown}\" fits {count} load balancers: {ids}{more}; give more of the id")
            }
        }
    }
    let what = if address.is_some() { "VIP" } else { "id or name" };
    bail!("no load balancer here has the {what} \"{shown}\"; `lbaas-agent status` lists them")
}
