//! Converges this host on what a source wants.
//!
//! Two kinds of task run here. `queue` has one for each load balancer with work outstanding, which calls the
//! source's `pass`. `keeper` has one for each load balancer that this host holds, which polls it and repairs it.
//! Both act through `Balancer`, under a lock that is held for local work only, never across a call to a server.

mod balancer;
mod keeper;
mod metrics;
mod proxy;
mod queue;
mod source;
mod timetable;
mod view;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};

use anyhow::Result;
use parking_lot::Mutex;
use tokio::sync::Semaphore;
use tracing::Instrument;

use self::balancer::Strictness;
use self::keeper::Keeper;
use self::proxy::ProxyHost;
pub use self::source::{ApplyError, Source};
use self::timetable::Timetable;
pub use self::view::{Plan, View};
use crate::model::{Draft, Id, LoadBalancer};
use crate::net;
use crate::settings::{Mode, Settings};
use crate::store::StateDirectory;

/// A cheap handle.
#[derive(Clone)]
pub struct Engine(Arc<Shared>);

struct Shared {
    state: StateDirectory,
    net: net::Host,
    proxies: Arc<ProxyHost>,
    polls: Timetable,
    builds: Semaphore,
    keepers: Mutex<BTreeMap<Id, Arc<Keeper>>>,
    queue: Arc<queue::Queue>,
    source: OnceLock<Arc<dyn Source>>,
    metrics: metrics::Metrics,
}

impl Engine {
    /// Locks the state directory and adopts what it records. Nothing on the host changes before `start`.
    pub async fn open(settings: &Settings) -> Result<Self> {
        let engine = Self(Arc::new(Shared {
            state: StateDirectory::open(&settings.haproxy.loadbalancer_state_path)?,
            net: net::Host::new(&settings.network, settings.mode != Mode::Standalone)?,
            proxies: ProxyHost::new(&settings.haproxy)?,
            polls: Timetable::new(settings.agent.periodic_interval),
            builds: Semaphore::new(settings.agent.parallelism),
            keepers: Mutex::default(),
            queue: Arc::default(),
            source: OnceLock::new(),
            metrics: metrics::Metrics::default(),
        }));
        for id in engine.0.state.claimed()? {
            engine.keeper(&id);
        }
        Ok(engine)
    }

    /// Begins to run passes and to tend what already runs. What does not run, as after a reboot, stays down until
    /// the source applies it.
    pub fn start(&self, source: Arc<dyn Source>) {
        let keepers = self.0.keepers.lock();
        if self.0.source.set(source).is_ok() {
            keepers.values().for_each(|keeper| keeper.spawn(self));
        }
    }

    /// `None` before `start`.
    pub fn source(&self) -> Option<&Arc<dyn Source>> {
        self.0.source.get()
    }

    pub fn state_directory(&self) -> &Path {
        self.0.state.root()
    }

    /// A source may keep files of its own here, once a model has been applied. They go with the load balancer.
    pub fn directory_of(&self, id: &Id) -> PathBuf {
        self.0.state.of(id)
    }

    /// Asks for a pass. Requests for one id merge, one during a pass causes another, and one during a back-off ends
    /// it. `request_id` goes into the log. Call `start` first.
    pub fn request(&self, id: &Id, request_id: Option<&str>) {
        let Some(source) = self.source().cloned() else { return };
        let durations = self.0.metrics.pass_duration.clone();
        self.0.queue.request(id, request_id, move |id| {
            let (source, durations) = (source.clone(), durations.clone());
            async move {
                let began = std::time::Instant::now();
                let result = source.pass(&id).await;
                durations.observe(began.elapsed().as_secs_f64());
                result
            }
        });
    }

    /// How many load balancers have a pass waiting or running, not counting retries.
    pub fn queue_depth(&self) -> usize {
        self.0.queue.depth()
    }

    /// Returns once every request so far has had a pass, whether or not it succeeded.
    pub async fn settled(&self) {
        self.0.queue.settled().await;
    }

    /// Serves what is good in the draft; the view lists what was refused. It has taken effect when this returns.
    pub async fn apply(&self, draft: Draft) -> Result<Arc<View>, ApplyError> {
        self.apply_with(draft, Strictness::EachObject).await
    }

    /// Serves the model as it is, or refuses all of it.
    pub async fn apply_whole(&self, model: LoadBalancer) -> Result<Arc<View>, ApplyError> {
        self.apply_with(model.into(), Strictness::Whole).await
    }

    /// Serves the last good model, if there is one. For when the source cannot supply a newer one.
    pub async fn apply_last_good(&self, id: &Id) -> Result<Option<Arc<View>>, ApplyError> {
        let Some(view) = self.view(id) else { return Ok(None) };
        let Some(model) = &view.model else { return Ok(None) };
        let draft = Draft { load_balancer: LoadBalancer::clone(model), refusals: view.refusals.clone() };
        self.apply_with(draft, Strictness::Whole).await.map(Some)
    }

    async fn apply_with(&self, draft: Draft, strictness: Strictness) -> Result<Arc<View>, ApplyError> {
        let id = draft.load_balancer.id.clone();
        loop {
            let keeper = self.keeper(&id);
            let mut balancer = keeper.balancer.lock().await;
            if !balancer.is_removed() {
                let result = Box::pin(balancer.apply(&self.0, draft, strictness)).await;
                let view = keeper.publish(&self.0, &balancer);
                return result.map(|()| view);
            }
        }
    }

    /// Removes every trace of the load balancer, from any half-finished state. An id that this host does not hold
    /// is left alone.
    pub async fn remove(&self, id: &Id) -> Result<()> {
        let Some(keeper) = self.held(id) else { return Ok(()) };
        let mut balancer = keeper.balancer.lock().await;
        if !balancer.is_removed() {
            let result = Box::pin(balancer.remove(&self.0)).await;
            result.inspect_err(|_| drop(keeper.publish(&self.0, &balancer)))?;
            self.0.keepers.lock().remove(id);
            keeper.wake.notify_one();
        }
        Ok(())
    }

    /// Takes the load balancer off the network, and keeps its record and totals for when it is applied again.
    pub async fn suspend(&self, id: &Id) -> Result<()> {
        let Some(keeper) = self.held(id) else { return Ok(()) };
        let mut balancer = keeper.balancer.lock().await;
        let result = Box::pin(balancer.suspend(&self.0)).await;
        keeper.publish(&self.0, &balancer);
        result
    }

    /// Says that the next model holds a change. If the Python agent's haproxy still serves this load balancer, it is
    /// then reloaded even though its listeners and members match.
    pub async fn distrust_inherited(&self, id: &Id) {
        if let Some(keeper) = self.held(id) {
            keeper.balancer.lock().await.distrust_inherited();
        }
    }

    /// Shows which version of its input the source's last finished pass worked from.
    pub fn set_revision(&self, id: &Id, revision: Option<String>) {
        self.held(id).inspect(|keeper| keeper.annotate(|view| view.revision = revision));
    }

    /// What this host's haproxy cannot do.
    pub fn unsupported(&self, model: &LoadBalancer) -> Vec<crate::model::Fault> {
        self.0.proxies.unsupported(model)
    }

    /// Shows, or clears, something that an operator should know although the load balancer serves.
    pub fn set_warning(&self, id: &Id, warning: Option<String>) {
        self.held(id).inspect(|keeper| keeper.annotate(|view| view.warning = warning));
    }

    /// Shows, or clears, the source's own reason why this load balancer is not as it should be, such as a broken
    /// file. The id is listed from then on, until `remove`.
    pub fn set_error(&self, id: &Id, error: Option<String>) {
        let keeper = if error.is_some() { Some(self.keeper(id)) } else { self.held(id) };
        keeper.inspect(|keeper| keeper.annotate(|view| view.source_error = error));
    }

    /// Announces the load balancer's addresses again, for when its port has only now been wired.
    pub fn announce(&self, id: &Id) {
        if let Some(model) = self.view(id).filter(|view| view.is_built).and_then(|view| view.model.clone()) {
            self.0.net.announce(&model);
        }
    }

    /// What applying the model would do.
    pub async fn plan(&self, model: &LoadBalancer) -> Result<Plan> {
        match self.held(&model.id) {
            Some(keeper) => keeper.balancer.lock().await.plan(&self.0, model).await,
            None => balancer::Balancer::adopt(&self.0, &model.id, Arc::default()).plan(&self.0, model).await,
        }
    }

    /// Every load balancer that this host holds, running or not.
    pub fn ids(&self) -> Vec<Id> {
        self.0.keepers.lock().keys().cloned().collect()
    }

    /// As of the last pass or poll. It never waits.
    pub fn view(&self, id: &Id) -> Option<Arc<View>> {
        self.held(id).map(|keeper| keeper.view())
    }

    /// In order of id.
    pub fn views(&self) -> Vec<Arc<View>> {
        self.0.keepers.lock().values().map(|keeper| keeper.view()).collect()
    }

    /// Reads health and counters now. A load balancer in the middle of a change gives its last view instead.
    pub async fn fresh_view(&self, id: &Id) -> Option<Arc<View>> {
        let keeper = self.held(id)?;
        let Ok(mut balancer) = keeper.balancer.try_lock() else { return Some(keeper.view()) };
        Box::pin(balancer.observe().instrument(span(id, None))).await;
        Some(keeper.publish(&self.0, &balancer))
    }

    /// Adds pass durations, and counts of changes, respawns and repairs.
    pub fn register_metrics(&self, registry: &mut prometheus_client::registry::Registry) {
        self.0.metrics.register(registry);
    }

    fn held(&self, id: &Id) -> Option<Arc<Keeper>> {
        self.0.keepers.lock().get(id).cloned()
    }

    fn keeper(&self, id: &Id) -> Arc<Keeper> {
        let mut keepers = self.0.keepers.lock();
        let adopt = || {
            let keeper = span(id, None).in_scope(|| Keeper::adopt(&self.0, id));
            if self.source().is_some() {
                keeper.spawn(self);
            }
            keeper
        };
        keepers.entry(id.clone()).or_insert_with(adopt).clone()
    }
}

/// Gives each log line the load balancer's id. At the error level, so that no filter drops it.
fn span(id: &Id, request_id: Option<&str>) -> tracing::Span {
    tracing::error_span!(parent: None, "balancer", lb_id = %id, request_id)
}
