//! A host of the Octavia provider in `octavia-provider/`, which does all the talking to OpenStack.
//!
//! The provider sends complete snapshots and repeats them until a report answers. `holdings` decides which orders
//! count, a pass carries them out, and `uplink` sends heartbeats, reports, inventories and statistics.

mod holdings;
mod sealing;
#[cfg(test)]
mod tests;
mod translate;
mod uplink;
mod wire;

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use parking_lot::Mutex;
use tokio::sync::Notify;
use tracing::{debug, warn};

use self::holdings::{Applied, Holdings, Order};
use self::sealing::HostKey;
use self::wire::{Secrets, Snapshot};
use crate::engine::{ApplyError, Engine, Source, View};
use crate::model::{Id, Plug, Printable};
use crate::settings::Settings;
use crate::{oslo, store};

const APPLIED: &str = "octavia.json";
/// After an outage the provider waits 30 s for each host to reconnect.
const LONGEST_RECONNECT_DELAY: Duration = Duration::from_secs(3);

/// While this file exists, the provider moves load balancers off the host and gives it no new ones.
pub fn drain_marker(state_directory: &Path) -> PathBuf {
    state_directory.join("draining")
}

struct Octavia {
    engine: Engine,
    transport: oslo::Transport,
    host: String,
    zone: String,
    plug: Plug,
    key: HostKey,
    holdings: Mutex<Holdings>,
    leader: Mutex<String>,
    /// Whether the last inventory is still unanswered.
    awaits_keep: AtomicBool,
    /// The load balancers whose report may have changed.
    news: Mutex<BTreeSet<Id>>,
    has_news: Notify,
}

pub async fn run(settings: &Settings, engine: &Engine) -> Result<()> {
    let mut holdings = Holdings::default();
    for id in engine.ids() {
        let applied = store::load(&engine.directory_of(&id).join(APPLIED));
        let applied: Option<Applied> = applied.inspect_err(|cause| warn!("{cause:#}")).unwrap_or_default();
        holdings.all.insert(id, applied.unwrap_or_default().into());
    }
    let mut messaging = settings.messaging.clone();
    messaging.rabbit_interval_max = messaging.rabbit_interval_max.min(LONGEST_RECONNECT_DELAY);
    let service = oslo::Service { topic: wire::HOSTS.to_owned(), server: settings.agent.host.clone() };
    let plug = super::neutron_plug(&settings.network)?;
    let (transport, mut requests) = oslo::Transport::serve(&messaging, service)?;
    let source = Arc::new(Octavia {
        engine: engine.clone(),
        transport,
        host: settings.agent.host.clone(),
        zone: settings.agent.availability_zone.clone(),
        plug,
        key: HostKey::generate()?,
        holdings: holdings.into(),
        leader: Mutex::default(),
        awaits_keep: AtomicBool::new(false),
        news: Mutex::default(),
        has_news: Notify::new(),
    });
    engine.start(source.clone());

    let receive = async {
        while let Some(request) = requests.recv().await {
            if let Err(cause) = source.receive(&request) {
                warn!("dropped the order \"{}\": {cause:#}", Printable(&request.method));
            }
        }
    };
    // Only the end of the process cancels these.
    tokio::select! {
        () = receive => bail!("the task that talks to the broker has ended"),
        never = source.send_heartbeats() => match never {},
        never = source.send_reports() => match never {},
        never = source.send_inventories() => match never {},
        never = source.send_statistics(settings.agent.periodic_interval) => match never {},
        never = source.yield_to_successors() => match never {},
    }
}

impl Octavia {
    fn receive(&self, request: &oslo::Request) -> Result<()> {
        const LATE: &str = "it was delayed, and the load balancer may have moved since";
        match request.method.as_str() {
            "roll_call" => {
                let wire::RollCall { leader, clocks } = request.arguments()?;
                if clocks.get(&self.host).is_some_and(|clock| self.holdings.lock().renew(*clock)) {
                    *self.leader.lock() = leader;
                }
            }
            "apply" => {
                let wire::Apply { clock, snapshot } = request.arguments()?;
                ensure!(self.holdings.lock().renew(clock), LATE);
                let (id, version) = (snapshot.id.clone(), snapshot.version);
                let sealed = snapshot.sealed.as_ref().filter(|_| snapshot.format <= wire::FORMAT);
                let secrets = sealed.map(|sealed| self.key.open(sealed, &id, version)).transpose()?;
                self.take(&id, version, Order::Apply(snapshot, secrets.unwrap_or_default()), request);
            }
            // It needs no lease: any later placement here has a higher version.
            "remove" => {
                let wire::Remove { id, version } = request.arguments()?;
                self.take(&id, version, Order::Remove { version }, request);
            }
            "keep" => {
                let wire::Keep { clock, ids } = request.arguments()?;
                ensure!(self.holdings.lock().renew(clock), LATE);
                self.awaits_keep.store(false, Relaxed);
                for view in ids.iter().filter_map(|id| self.engine.view(id)) {
                    if self.holdings.lock().keep(&view.id, view.is_built) {
                        self.engine.request(&view.id, request.request_id.as_deref());
                    }
                }
            }
            "announce" => {
                let wire::Announce { id } = request.arguments()?;
                if self.may_repair_network(&id) {
                    self.engine.announce(&id);
                }
            }
            _ => bail!("this release does not know it"),
        }
        Ok(())
    }

    fn take(&self, id: &Id, version: u64, order: Order, request: &oslo::Request) {
        if self.holdings.lock().order(id, version, order) {
            self.engine.request(id, request.request_id.as_deref());
        } else {
            debug!(lb_id = %id, "version {version} is older than this host's");
            self.note_news(id);
        }
    }

    fn note_news(&self, id: &Id) {
        self.news.lock().insert(id.clone());
        self.has_news.notify_one();
    }

    async fn carry_out(&self, id: &Id) -> Result<()> {
        let Some(order) = self.holdings.lock().due(id) else { return Ok(()) };
        let before = self.holdings.lock().all.get(id).map(|holding| holding.applied.clone()).unwrap_or_default();
        let applied = match &*order {
            Order::Apply(snapshot, secrets) => self.apply(snapshot, secrets, before).await?,
            Order::Restore => self.engine.apply_last_good(id).await.map(|_| before)?,
            Order::Remove { version } => {
                self.engine.remove(id).await?;
                Applied { version: *version, ..Applied::default() }
            }
        };
        self.engine.set_warning(id, None);
        self.holdings.lock().finish(id, &order, applied);
        self.note_news(id);
        Ok(())
    }

    async fn apply(&self, snapshot: &Snapshot, secrets: &Secrets, before: Applied) -> Result<Applied> {
        let id = &snapshot.id;
        let failure = match translate::draft(snapshot, secrets, &self.plug) {
            Err(cause) => Some(format!("{cause:#}")),
            Ok(draft) => match self.engine.apply(draft).await {
                Ok(_) => None,
                Err(ApplyError::Refused(reason)) => Some(reason),
                Err(ApplyError::Failed(cause)) => return Err(cause),
            },
        };
        failure.as_ref().inspect(|reason| warn!("refused the snapshot: {reason}"));
        let mut applied = Applied { version: snapshot.version, digest: snapshot.digest.clone(), failure, ..before };
        applied.inherit(&snapshot.totals, &self.engine.view(id).map(|view| view.listeners.clone()).unwrap_or_default());
        let directory = self.engine.directory_of(id);
        if directory.exists() {
            store::save(&directory.join(APPLIED), &applied)?;
        }
        Ok(applied)
    }
}

impl Source for Octavia {
    fn pass<'a>(&'a self, id: &'a Id) -> BoxFuture<'a, Result<()>> {
        self.carry_out(id).boxed()
    }

    fn resync(&self) -> BoxFuture<'_, Result<()>> {
        async { self.send_inventory(true).await.then_some(()).context("the provider cannot be reached") }.boxed()
    }

    fn release<'a>(&'a self, id: &'a Id) -> BoxFuture<'a, Result<()>> {
        async move {
            ensure!(!self.may_repair_network(id), "the provider has placed it here; use `lbaas-agent drain`");
            self.engine.remove(id).await?;
            self.holdings.lock().all.remove(id);
            Ok(())
        }
        .boxed()
    }

    fn observed(&self, view: &Arc<View>) {
        self.note_news(&view.id);
    }

    fn may_repair_network(&self, id: &Id) -> bool {
        self.holdings.lock().is_confirmed(id)
    }

    fn stopping(&self) -> BoxFuture<'_, ()> {
        self.send_heartbeat(true).map(drop).boxed()
    }
}
