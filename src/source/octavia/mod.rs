//! A host of the Octavia provider in `octavia-provider/`, which does all the talking to OpenStack.
//!
//! The provider sends complete snapshots and repeats them until a report answers. `holdings` decides which orders
//! count, a pass carries them out, and `uplink` sends heartbeats, reports, inventories and statistics.

mod applied;
mod carriers;
mod holdings;
mod sealing;
mod successors;
#[cfg(test)]
mod tests;
mod translate;
mod uplink;
mod wire;

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use parking_lot::Mutex;
use serde_json::Map;
use tracing::{debug, warn};

use self::applied::Applied;
use self::holdings::{Holding, Holdings, Order};
use self::sealing::{HostKey, Secrets};
use self::uplink::Uplink;
use self::wire::{Message, Snapshot};
use crate::engine::{ApplyError, Engine, Pass, Report, Source, View, Want};
use crate::model::{Id, Plug, Printable};
use crate::settings::Settings;
use crate::store::disk;
use crate::{oslo, store};

const APPLIED: &str = "octavia.json";
/// After an outage the provider waits 30 s for each host to reconnect.
const LONGEST_RECONNECT_DELAY: Duration = Duration::from_secs(3);
/// For an instance's last counts to be read and sent.
const LAST_WORDS: Duration = Duration::from_secs(1);
const PROVIDER_PATIENCE: Duration = Duration::from_secs(60);

struct Octavia {
    engine: Engine,
    plug: Plug,
    key: HostKey,
    holdings: Arc<Mutex<Holdings>>,
    uplink: Uplink,
}

pub async fn run(settings: &Settings, engine: &Engine) -> Result<()> {
    let mut holdings = Holdings::default();
    for id in engine.ids() {
        let applied: Applied = store::load_or_default(&engine.directory_of(&id).join(APPLIED));
        holdings.all.insert(id, applied.into());
    }
    let mut messaging = settings.messaging.clone();
    messaging.rabbit_interval_max = messaging.rabbit_interval_max.min(LONGEST_RECONNECT_DELAY);
    let service = oslo::Service { topic: wire::HOSTS.to_owned(), server: settings.agent.host.clone() };
    let plug = super::neutron_plug(&settings.network)?;
    // The L2 agents of Octavia's releases unseal a port as they wire it. Stein's, under Neutron's LBaaS, never does.
    engine.seal_dead_ports();
    let (transport, mut requests) = oslo::Transport::serve(&messaging, service)?;
    let (holdings, key) = (Arc::new(Mutex::new(holdings)), HostKey::generate());
    let uplink = Uplink::new(
        engine,
        (transport, oslo::Transport::connect_to_each(&messaging)?),
        holdings.clone(),
        &settings.agent,
        key.public(),
    );
    let source = Arc::new(Octavia { engine: engine.clone(), plug, key, holdings, uplink });
    engine.start(source.clone());

    let receive = async {
        while let Some(request) = requests.recv().await {
            if let Err(cause) = source.receive(&request).await {
                warn!("dropped the order \"{}\": {cause:#}", Printable(&request.method));
            }
        }
    };
    // Only the end of the process cancels these.
    tokio::select! {
        () = receive => bail!("the task that talks to the broker has ended"),
        never = source.uplink.send_heartbeats() => match never {},
        never = source.uplink.send_heartbeats_by_detours() => match never {},
        never = source.uplink.log_contact() => match never {},
        never = source.uplink.send_reports() => match never {},
        never = source.uplink.send_inventories() => match never {},
        never = source.uplink.send_statistics() => match never {},
        never = successors::watch(engine, &source.holdings) => match never {},
        never = successors::keep_announcing(engine, &source.holdings) => match never {},
        never = carriers::watch(engine, &source.plug, &source.uplink.fault) => match never {},
    }
}

impl Octavia {
    async fn receive(&self, request: &oslo::Request) -> Result<()> {
        const LATE: &str = "it was delayed, and the load balancer may have moved since";
        let arguments: serde_json::Value = request.arguments()?;
        let term = arguments["term"].as_u64().context("it is from an earlier release: upgrade the provider")?;
        ensure!(self.holdings.lock().follow(term), "it is from a controller that no longer leads");
        match serde_json::from_value(Map::from_iter([(request.method.clone(), arguments)]).into())? {
            Message::RollCall { clocks } => {
                clocks.get(&self.uplink.settings.host).map(|clock| self.holdings.lock().renew(*clock));
            }
            Message::Apply { clock, snapshot } => {
                ensure!(self.holdings.lock().renew(clock), LATE);
                let (id, version) = (snapshot.id.clone(), snapshot.version);
                let sealed = snapshot.sealed.as_ref().filter(|_| snapshot.check_format().is_ok());
                let secrets = sealed.map(|sealed| self.key.open(sealed, &id, version)).transpose()?;
                self.take(&id, version, Order::Apply(snapshot, secrets.unwrap_or_default()), request);
            }
            // It needs no lease: any later placement here has a higher version.
            Message::Remove { id, version } => self.take(&id, version, Order::Remove { version }, request),
            Message::Keep { clock, ids } => {
                ensure!(self.holdings.lock().renew(clock), LATE);
                self.uplink.awaits_keep.store(false, Relaxed);
                for view in ids.iter().filter_map(|id| self.engine.view(id)) {
                    if self.holdings.lock().keep(&view.id, view.is_built()) {
                        self.engine.request(&view.id, request.request_id.as_deref());
                    }
                }
            }
            Message::Announce { id } => successors::announce(&self.engine, &self.holdings, &id).await,
            Message::Drain { clock, is_on } => {
                ensure!(self.holdings.lock().renew(clock), "it was delayed");
                let directory = self.engine.state_directory().to_owned();
                disk::within(disk::PATIENCE, move || store::mark_draining(&directory, is_on)).await??;
                self.engine.set_draining(is_on);
            }
            Message::Ask { id } => {
                let mut holdings = self.holdings.lock();
                // One that is not here is forgotten again, as after a removal.
                let unknown = || self.engine.view(&id).map_or_else(Holding::removed, |_| Holding::default());
                holdings.all.entry(id.clone()).or_insert_with(unknown).sent_mark = None;
                self.uplink.note_news(&id);
            }
        }
        Ok(())
    }

    fn take(&self, id: &Id, version: u64, order: Order, request: &oslo::Request) {
        if self.holdings.lock().order(id, version, order) {
            self.engine.request(id, request.request_id.as_deref());
        } else {
            debug!(lb_id = %id, "version {version} is older than this host's");
            self.uplink.note_news(id);
        }
    }

    async fn carry_out(&self, pass: Pass) -> Result<()> {
        let id = &pass.id().clone();
        let Some(order) = self.holdings.lock().due(id) else { return Ok(()) };
        let before = self.holdings.lock().all.get(id).map(|holding| holding.applied.clone()).unwrap_or_default();
        let applied = match &*order {
            Order::Apply(snapshot, secrets) => self.apply(pass, snapshot, secrets, before).await?,
            Order::Restore => pass.report(Report::of(Want::LastGood)).await.map(|()| before)?,
            Order::Yield => {
                let warning = Some("another host has taken it over".to_owned());
                pass.report(Report::of(Want::Suspend).with_warning(warning)).await.map(|()| before)?
            }
            Order::Remove { version } => {
                if let Some(view) = self.engine.fresh_view(id, Instant::now() + LAST_WORDS).await {
                    let shares = [(id.clone(), before.share(&view))];
                    drop(tokio::time::timeout(LAST_WORDS, self.uplink.send_shares(&shares)).await);
                }
                pass.report(Report::of(Want::Remove)).await?;
                Applied { version: *version, ..Applied::default() }
            }
        };
        self.holdings.lock().finish(id, &order, applied);
        self.uplink.note_news(id);
        Ok(())
    }

    async fn apply(&self, pass: Pass, snapshot: &Snapshot, secrets: &Secrets, before: Applied) -> Result<Applied> {
        let id = &snapshot.id;
        let mut offered = None;
        let (report, unreadable) = match translate::draft(snapshot, secrets, &self.plug) {
            Err(cause) => {
                let reason = format!("{cause:#}");
                warn!("refused the snapshot: {reason}");
                // The snapshot still says that the load balancer belongs here, where it may not run yet.
                (Report::of(Want::LastGood).with_error(format!("refused the snapshot: {reason}")), Some(reason))
            }
            Ok((draft, fields)) => {
                offered = Some(fields);
                let remark = snapshot.remark.as_deref().map(|text| Printable(text).to_string());
                (Report::of(Want::Serve(draft)).with_warning(remark), None)
            }
        };
        let failure = match pass.report(report).await {
            Ok(()) => unreadable,
            Err(ApplyError::Refused(reason)) => unreadable.or(Some(reason)),
            Err(ApplyError::Failed(cause)) => return Err(cause),
        };
        let mut applied = Applied { version: snapshot.version, digest: snapshot.digest.clone(), failure, ..before };
        if let (Some(offered), Some(view), None) = (offered, self.engine.view(id), &applied.failure) {
            applied.inherit(&snapshot.inherited);
            applied.accept(offered, &view.refusals);
        }
        let (directory, saved) = (self.engine.directory_of(id), applied.clone());
        let save = move || if directory.exists() { store::save(&directory.join(APPLIED), &saved) } else { Ok(()) };
        disk::within(disk::PATIENCE, save).await??;
        Ok(applied)
    }
}

impl Source for Octavia {
    fn pass(self: Arc<Self>, pass: Pass) -> BoxFuture<'static, Result<()>> {
        async move { self.carry_out(pass).await }.boxed()
    }

    fn release(self: Arc<Self>, pass: Pass) -> BoxFuture<'static, Result<()>> {
        async move {
            let id = pass.id().clone();
            ensure!(!self.may_repair_network(&id), "the provider has placed it here; use `lbaas-agent drain`");
            pass.report(Report::of(Want::Remove)).await?;
            self.holdings.lock().all.remove(&id);
            Ok(())
        }
        .boxed()
    }

    fn resync(&self) -> BoxFuture<'_, Result<()>> {
        async { self.uplink.send_inventory(true).await.then_some(()).context("the provider cannot be reached") }.boxed()
    }

    fn resync_one(&self, engine: &Engine, id: &Id) -> BoxFuture<'_, Result<()>> {
        let (engine, id) = (engine.clone(), id.clone());
        async move {
            ensure!(self.holdings.lock().is_in_contact(), "the provider cannot be reached");
            self.offer_again(&engine, &id);
            let is_answered = |holding: &Holding| {
                holding.order.is_some() || holding.removed_at.is_some() || !holding.applied.digest.is_empty()
            };
            let answer = async {
                while !self.holdings.lock().all.get(&id).is_none_or(is_answered) {
                    tokio::time::sleep(Duration::from_millis(50)).await;
                }
            };
            tokio::time::timeout(PROVIDER_PATIENCE, answer).await.context("the provider has not sent it again")
        }
        .boxed()
    }

    /// The provider sends its snapshot again when a report has another digest.
    fn offer_again(&self, _: &Engine, id: &Id) -> bool {
        // An order that is under way would put the digest back.
        let forget = |holding: &mut Holding| holding.order.is_none().then(|| holding.applied.digest.clear());
        let is_forgotten = self.holdings.lock().all.get_mut(id).and_then(forget).is_some();
        self.uplink.note_news(id);
        is_forgotten
    }

    fn observed(&self, view: &Arc<View>) {
        self.uplink.note_news(&view.id);
    }

    fn may_repair_network(&self, id: &Id) -> bool {
        self.holdings.lock().is_confirmed(id)
    }

    fn stopping(&self) -> BoxFuture<'_, ()> {
        self.uplink.send_heartbeat(true).map(drop).boxed()
    }
}
