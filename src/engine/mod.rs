//! Converges this host on what a source wants.
//!
//! Two kinds of task run here. `queue` has one for each load balancer with work outstanding, which calls the
//! source's `pass`. `keeper` has one for each load balancer that this host holds, which polls it and repairs it.
//! Both act through `Balancer`, under a lock that is held for local work only, never across a call to a server.

mod balancer;
mod keeper;
mod memory;
mod metrics;
mod queue;
mod source;
#[cfg(test)]
mod tests;
mod timetable;
mod turns;
mod view;
mod workers;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow};
use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use parking_lot::Mutex;
use tokio::sync::{Semaphore, SetOnce};
use tracing::Instrument;

use self::balancer::Balancer;
use self::keeper::Keeper;
pub use self::source::{ApplyError, Report, Source, Want};
use self::timetable::Timetable;
pub use self::view::{PeerView, Plan, Usage, View};
use self::workers::Workers;
use crate::haproxy::Installation;
use crate::model::{Fault, Id, LoadBalancer, Model};
use crate::settings::Settings;
use crate::store::{StateDirectory, drain_marker};
use crate::task::spawn_vital;
use crate::{net, vrrp};

/// Deleting a device blocks a thread. With none left, the disk could not be asked and would be taken for stalled.
const REMOVALS_AT_ONCE: usize = 24;
/// A load balancer that is busy for longer is taken to be in a change.
const LONGEST_POLL: Duration = Duration::from_millis(20);
/// Instances learn of each other as they poll, so they do so at least this often.
const BETWEEN_PAIR_POLLS: Duration = Duration::from_secs(5);

/// A cheap handle.
#[derive(Clone)]
pub struct Engine(Arc<Shared>);

struct Shared {
    state: StateDirectory,
    mode: String,
    net: net::Host,
    haproxy: Arc<Installation>,
    vrrp: Arc<vrrp::Installation>,
    polls: Timetable,
    pair_polls: Timetable,
    is_draining: AtomicBool,
    builds: Semaphore,
    /// A queue apart from the builds', so that addresses are probed for before the bridge has filled with ports.
    inquiries: Semaphore,
    removals: Semaphore,
    keepers: Mutex<BTreeMap<Id, Arc<Keeper>>>,
    queue: Arc<queue::Queue>,
    source: SetOnce<Arc<dyn Source>>,
    metrics: metrics::Metrics,
    workers: Arc<Workers>,
}

impl Engine {
    /// Locks the state directory and adopts what it records. Nothing on the host changes before `start`.
    pub async fn open(settings: &Settings, mode: &str) -> Result<Self> {
        let state = StateDirectory::open(&settings.haproxy.loadbalancer_state_path)?;
        state.occupy(mode)?;
        let workers = Workers::start()?;
        let _here = workers.enter();
        let engine = Self(Arc::new(Shared {
            is_draining: drain_marker(state.root()).exists().into(),
            state,
            mode: mode.to_owned(),
            net: net::Host::new(&settings.network)?,
            haproxy: Installation::new(&settings.haproxy)?,
            vrrp: vrrp::Installation::new(&settings.keepalived)?,
            polls: Timetable::new(settings.agent.periodic_interval),
            pair_polls: Timetable::new(settings.agent.periodic_interval.min(BETWEEN_PAIR_POLLS)),
            builds: Semaphore::new(settings.agent.parallelism),
            inquiries: Semaphore::new(settings.agent.parallelism),
            removals: Semaphore::new(REMOVALS_AT_ONCE),
            keepers: Mutex::default(),
            queue: Arc::default(),
            source: SetOnce::new(),
            metrics: metrics::Metrics::default(),
            workers: workers.clone(),
        }));
        for id in engine.0.state.claimed()? {
            engine.adopt(&id);
        }
        spawn_vital(memory::return_after_each_rush(engine.0.queue.clone()));
        Ok(engine)
    }

    /// Begins to run passes and to tend what already runs. What does not run, as after a reboot, stays down until
    /// the source applies it.
    pub fn start(&self, source: Arc<dyn Source>) {
        let (keepers, _here) = (self.0.keepers.lock(), self.0.workers.enter());
        if self.0.source.set(source).is_ok() {
            keepers.values().for_each(|keeper| keeper.spawn(self));
        }
    }

    /// `None` before `start`.
    pub fn source(&self) -> Option<&Arc<dyn Source>> {
        self.0.source.get()
    }

    pub async fn started(&self) -> &Arc<dyn Source> {
        self.0.source.wait().await
    }

    pub fn state_directory(&self) -> &Path {
        self.0.state.root()
    }

    /// Makes the state directory again after it has gone. Each keeper puts back its own files.
    pub fn restore_state_directory(&self) -> Result<()> {
        self.0.state.occupy(&self.0.mode)
    }

    /// Takes in a namespace that the state directory does not record, if there is one, so that it can be released.
    pub async fn adopt_orphan(&self, id: &Id) -> Result<()> {
        let (engine, orphan) = (self.clone(), id.clone());
        let adopt = async move {
            if engine.held(&orphan).is_none() && engine.0.net.open(&orphan)?.is_some() {
                engine.0.state.claim(&orphan)?;
                engine.adopt(&orphan);
            }
            Ok(())
        };
        self.run_between_passes(id, adopt.boxed()).await
    }

    /// A source may keep files of its own here, once a model has been applied. They go with the load balancer.
    pub fn directory_of(&self, id: &Id) -> PathBuf {
        self.0.state.of(id)
    }

    /// Asks for a pass. Requests for one id merge, one during a pass causes another, and one during a back-off ends
    /// it. `request_id` goes into the log. Call `start` first.
    pub fn request(&self, id: &Id, request_id: Option<&str>) {
        if let Some(source) = self.source() {
            let _here = self.0.workers.enter();
            self.0.queue.request(id, request_id, self.passes_of(source));
        }
    }

    /// Asks the source to remove this host's copy, between two of its passes.
    pub async fn release(&self, id: &Id) -> Result<()> {
        let release = self.started().await.clone().release(Pass { engine: self.clone(), id: id.clone() });
        self.run_between_passes(id, release).await
    }

    async fn run_between_passes(&self, id: &Id, errand: BoxFuture<'static, Result<()>>) -> Result<()> {
        let (queue, id, passes) = (self.0.queue.clone(), id.clone(), self.passes_of(self.started().await));
        self.0.workers.spawn(async move { queue.run_between_passes(&id, errand, passes).await }).await?
    }

    fn passes_of(&self, source: &Arc<dyn Source>) -> queue::RunPass {
        let (engine, source) = (self.clone(), source.clone());
        Box::new(move |id| {
            let (began, durations) = (Instant::now(), engine.0.metrics.pass_duration.clone());
            let pass = source.clone().pass(Pass { engine: engine.clone(), id });
            pass.inspect(move |_| durations.observe(began.elapsed().as_secs_f64())).boxed()
        })
    }

    /// How many load balancers have a pass waiting or running, not counting retries.
    pub fn queue_depth(&self) -> usize {
        self.0.queue.depth()
    }

    /// Returns once every request so far, for this id or for any, has had a pass, whether or not it succeeded.
    pub async fn settled(&self, id: Option<&Id>) {
        self.0.queue.settled(id).await;
    }

    /// Why its last pass failed, while it waits for the next.
    pub fn failure(&self, id: &Id) -> Option<String> {
        self.0.queue.failure(id)
    }

    /// What this host's haproxy cannot do.
    pub fn unsupported(&self, lb: &LoadBalancer) -> Vec<Fault> {
        self.0.haproxy.unsupported(lb)
    }

    /// Makes new switch ports carry nothing until the L2 agent has wired them. Call it before `start`.
    pub fn seal_dead_ports(&self) {
        self.0.net.seal_dead_ports();
    }

    /// Announces the load balancer's addresses again, for when its port has only now been wired.
    pub fn announce(&self, id: &Id) {
        if let Some(model) = self.view(id).filter(|view| view.is_built()).and_then(|view| view.model.clone()) {
            self.0.net.announce(&model);
        }
    }

    /// Announces a lone instance's VIPs once. keepalived does that for one with peers.
    pub async fn announce_once(&self, id: &Id) -> Result<()> {
        let model = self.view(id).filter(|view| view.is_built()).and_then(|view| view.model.clone());
        match model.filter(|model| !model.has_peers()) {
            Some(model) => self.0.net.announce_vips_once(&model).await,
            None => Ok(()),
        }
    }

    /// The devices by which the switch reaches other hosts, in groups of which one suffices.
    pub async fn uplinks(&self, integration_bridge: &str) -> Result<Vec<Vec<String>>> {
        self.0.net.uplinks(integration_bridge).await
    }

    /// While it is set, instances with peers hand their VIPs to any that can take them.
    pub fn set_draining(&self, is_draining: bool) {
        self.0.is_draining.store(is_draining, Relaxed);
        let keepers = self.0.keepers.lock();
        keepers.values().filter(|keeper| keeper.view().pair.is_some()).for_each(|keeper| keeper.wake.notify_one());
    }

    pub fn is_draining(&self) -> bool {
        self.0.is_draining.load(Relaxed)
    }

    /// What applying the model would do.
    pub async fn plan(&self, model: &Model) -> Result<Plan> {
        let (engine, model) = (self.clone(), model.clone());
        let plan = async move {
            let (id, shared) = (&model.load_balancer.id, &engine.0);
            match engine.held(id) {
                Some(keeper) => keeper.balancer.lock().await.plan(shared, &model).await,
                None => Balancer::adopt(shared, id, Arc::new(|| {})).plan(shared, &model).await,
            }
        };
        self.0.workers.spawn(plan).await?
    }

    /// Every load balancer that this host holds, running or not.
    pub fn ids(&self) -> Vec<Id> {
        self.0.keepers.lock().keys().cloned().collect()
    }

    /// As of the last pass or poll. It never waits.
    pub fn view(&self, id: &Id) -> Option<Arc<View>> {
        self.held(id).map(|keeper| self.shown(keeper.view()))
    }

    /// In order of id.
    pub fn views(&self) -> Vec<Arc<View>> {
        self.0.keepers.lock().values().map(|keeper| self.shown(keeper.view())).collect()
    }

    /// Whether no load balancer can be changed or repaired now. Their views say why.
    pub fn is_held_up(&self) -> bool {
        self.0.workers.trouble().is_some()
    }

    /// A keeper that is held up cannot say so itself.
    fn shown(&self, mut view: Arc<View>) -> Arc<View> {
        if let Some(trouble) = self.0.workers.trouble() {
            Arc::make_mut(&mut view).host_error = Some(trouble.to_owned());
        }
        view
    }

    /// Reads health and counters now. A load balancer that is in the middle of a change, or has not answered by the
    /// deadline, gives its last view instead.
    pub async fn fresh_view(&self, id: &Id, deadline: Instant) -> Option<Arc<View>> {
        let (keeper, shared) = (self.held(id)?, self.0.clone());
        let read = async move {
            if let Ok(mut balancer) = tokio::time::timeout(LONGEST_POLL, keeper.balancer.lock()).await {
                Box::pin(balancer.observe()).await;
                keeper.publish(&shared, &balancer);
            }
        };
        if Instant::now() < deadline && !self.0.workers.are_held_up() {
            let reading = self.0.workers.spawn(read.instrument(span(id, None)));
            drop(tokio::time::timeout_at(deadline.into(), reading).await);
        }
        self.view(id)
    }

    /// Counts the connections to the members that `names` stand for. The outer error is final, and the inner one says
    /// why they cannot be counted by the deadline.
    pub async fn usage(&self, id: &Id, names: Vec<String>, deadline: Instant) -> Result<Result<Usage>> {
        let keeper = self.held(id).context("it has just been removed")?;
        let count = async move {
            let mut balancer = tokio::time::timeout_at(deadline.into(), keeper.balancer.lock()).await.ok()?;
            Some(match balancer.endpoints_of(&names) {
                Ok(members) => Ok(Box::pin(balancer.usage(members)).await),
                Err(cause) => Err(cause),
            })
        };
        let counting = self.0.workers.spawn(count.instrument(span(id, None)));
        match tokio::time::timeout_at(deadline.into(), counting).await {
            Ok(Ok(Some(outcome))) => outcome,
            _ => Ok(Err(anyhow!("haproxy does not answer, or a change is still under way"))),
        }
    }

    /// Adds pass durations, and counts of changes, respawns and repairs.
    pub fn register_metrics(&self, registry: &mut prometheus_client::registry::Registry) {
        self.0.metrics.register(registry);
    }

    fn held(&self, id: &Id) -> Option<Arc<Keeper>> {
        self.0.keepers.lock().get(id).cloned()
    }

    fn adopt(&self, id: &Id) -> Arc<Keeper> {
        // Adoption reads files, so it must not hold the lock. The queue lets only one caller come for each id.
        let keeper = span(id, None).in_scope(|| Keeper::adopt(&self.0, id));
        self.0.keepers.lock().insert(id.clone(), keeper.clone());
        if self.source().is_some() {
            keeper.spawn(self);
        }
        keeper
    }
}

/// One turn at one load balancer. Only the queue makes these, and nothing else can change what the engine serves.
pub struct Pass {
    engine: Engine,
    id: Id,
}

impl Pass {
    pub fn id(&self) -> &Id {
        &self.id
    }

    /// Has taken effect when it returns.
    pub async fn report(self, report: Report) -> Result<(), ApplyError> {
        let Self { engine, id } = self;
        let is_worth_holding =
            matches!(report.want, Want::Serve(_) | Want::ServeWhole(_)) || report.remarks.error.is_some();
        let Some(keeper) = engine.held(&id).or_else(|| is_worth_holding.then(|| engine.adopt(&id))) else {
            return Ok(());
        };
        let mut balancer = keeper.balancer.lock().await;
        let result = Box::pin(balancer.carry_out(&engine.0, report)).await;
        if balancer.is_removed() {
            engine.0.keepers.lock().remove(&id);
            keeper.wake.notify_one();
        } else {
            if keeper.publish(&engine.0, &balancer).pair.is_some() || balancer.is_hurried() {
                // It may be asleep for a longer interval.
                keeper.wake.notify_one();
            }
        }
        result
    }
}

/// Gives each log line the load balancer's id. At the error level, so that no filter drops it.
fn span(id: &Id, request_id: Option<&str>) -> tracing::Span {
    tracing::error_span!(parent: None, "balancer", lb_id = %id, request_id)
}
