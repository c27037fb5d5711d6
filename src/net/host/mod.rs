//! Brings each load balancer's network in line with its model. Calls for one load balancer must not overlap.

mod bridges;
mod faults;
mod floating;
mod inquiry;

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Instant;

use anyhow::{Context, Result, bail};
use parking_lot::Mutex;
use tokio::sync::Semaphore;

use self::bridges::Surveys;
pub use self::faults::Faults;
use self::faults::Passage;
pub use self::floating::{LIFELINE, Mooring, Sight};
pub use self::inquiry::Reservation;
use super::announce::Announcer;
use super::kernel::Kernel;
use super::layout::{Layout, namespace_name};
use super::lookout::{Lookout, Watch};
use super::namespace::Taken;
use super::observed::{Bridge, Observed};
use super::ovs::Switch;
use super::plan::{blockages, plan};
use super::sentry::Sentries;
use super::step::{Step, SwitchStep};
use super::watch::LinkWatch;
use super::{Namespace, sysctl};
use crate::model::{Id, Model, Port};
use crate::settings::Network;
use crate::small_map::SmallMap;

/// One round does the work and another confirms it. More are needed only for the kernel's side effects.
const MOST_ROUNDS: usize = 5;

pub struct Converged {
    pub namespace: Namespace,
    /// What was done, in words.
    pub steps: Vec<String>,
}

pub struct Host {
    switch: Switch,
    links: LinkWatch,
    lookout: Lookout,
    announcer: Arc<Announcer>,
    surveys: Surveys,
    inquiries: Semaphore,
    sentries: Arc<Sentries>,
    /// The namespaces that this agent keeps from others.
    locked: Mutex<HashMap<Id, Namespace>>,
    namespaces: Mutex<HashMap<Id, Arc<Watched>>>,
}

/// A namespace that this agent keeps open and listens to.
struct Watched {
    namespace: Namespace,
    watch: Watch,
    /// What was found to be in place at the last look.
    settled: Mutex<Option<Arc<Layout>>>,
    /// As they were then.
    bridges: Mutex<SmallMap<String, Bridge>>,
    passage: Mutex<Passage>,
    /// An earlier release may have given the namespace other settings.
    is_tuned: AtomicBool,
}

impl Host {
    pub fn new(settings: &Network) -> Result<Self> {
        Ok(Self {
            switch: Switch::new(settings.ovsdb_connection.clone(), settings.ovsdb_timeout),
            links: LinkWatch::open().context("cannot watch the host's network devices")?,
            lookout: Lookout::default(),
            announcer: Announcer::new(settings.send_gratuitous_arp),
            surveys: Surveys::default(),
            inquiries: Semaphore::new(inquiry::MOST_AT_ONCE),
            sentries: Arc::default(),
            locked: Mutex::default(),
            namespaces: Mutex::default(),
        })
    }

    /// The load balancer's namespace if there is one, which is this agent's from now until `destroy`. Fails if another
    /// running agent has it.
    pub fn open(&self, id: &Id) -> Result<Option<Namespace>> {
        if let Some(held) = self.locked.lock().get(id) {
            return Ok(Some(held.clone()));
        }
        let found = Namespace::open(&namespace_name(id))?.map(Namespace::lock).transpose()?;
        self.locked.lock().extend(found.clone().map(|namespace| (id.clone(), namespace)));
        Ok(found)
    }

    /// See [`Switch::seal_dead_ports`].
    pub fn seal_dead_ports(&self) {
        self.switch.seal_dead_ports();
    }

    /// See [`Switch::uplinks`].
    pub async fn uplinks(&self, integration_bridge: &str) -> Result<Vec<Vec<String>>> {
        self.switch.uplinks(integration_bridge).await
    }

    /// Builds what is missing and repairs what differs. It asks the kernel nothing unless the layout or the host has
    /// changed.
    pub async fn converge(&self, id: &Id, layout: Layout) -> Result<Converged> {
        let mut steps = Vec::new();
        let watched = self.watch(id, &mut steps).await?;
        let is_same = watched.settled.lock().as_deref() == Some(&layout);
        if !(is_same && self.is_untouched(&watched, &layout)) {
            // A copy has no room to spare.
            self.repair(&watched, Arc::new(layout.clone()), &mut steps).await?;
        }
        Ok(Converged { namespace: watched.namespace.clone(), steps })
    }

    /// Whether the network is still as the last `converge` left it.
    pub fn is_intact(&self, id: &Id) -> bool {
        let Some(watched) = self.namespaces.lock().get(id).cloned() else { return false };
        let Some(layout) = watched.settled.lock().clone() else { return false };
        let is_intact = watched.namespace.is_published() && self.is_untouched(&watched, &layout);
        if !is_intact {
            // The news has been used up, so the next `converge` must not rely on hearing it.
            self.unsettle(&watched);
        }
        is_intact
    }

    /// What `converge` would do.
    pub async fn preview(&self, id: &Id, layout: Layout) -> Result<Vec<String>> {
        let (layout, held) = (Arc::new(layout), self.locked.lock().get(id).cloned());
        let namespace = if held.is_some() { held } else { Namespace::open(&layout.namespace)? };
        let kernel = Arc::new(Kernel::open(namespace.as_ref()).await?);
        let steps = plan(&layout, &self.observe(&kernel, &layout).await?)?;
        let creation = namespace.is_none().then(|| format!("create namespace {}", layout.namespace));
        Ok(creation.into_iter().chain(steps.iter().map(Step::to_string)).collect())
    }

    /// Starts the announcements of a load balancer's addresses over.
    pub fn announce(&self, model: &Model) {
        self.announcer.start(Arc::new(Layout::of(model)));
    }

    /// Removes the ports and the namespace, from any half-finished state. Those of another running agent stay.
    pub async fn destroy(&self, id: &Id, known_ports: &[Port]) -> Result<()> {
        let layout = Arc::new(Layout::without(id, known_ports));
        self.announcer.cancel(&layout.namespace);
        self.sentries.dismiss(&layout.namespace);
        let namespace = match self.open(id) {
            Err(error) if error.is::<Taken>() => return Ok(()),
            opened => opened?,
        };
        let kernel = Arc::new(Kernel::open(namespace.as_ref()).await?);
        let mut observed = self.observe(&kernel, &layout).await?;
        // The addresses stop answering even while the switch is out of reach. Its ports then wait for the next try.
        let switch_failure = observed.switch_failure.take();
        self.apply(&kernel, &plan(&layout, &observed)?).await?;
        if let Some(failure) = switch_failure {
            bail!("{failure}");
        }
        if let Some(watched) = self.namespaces.lock().remove(id) {
            self.unsettle(&watched);
        }
        self.locked.lock().remove(id);
        tokio::task::spawn_blocking(move || Namespace::unpublish(&layout.namespace)).await?
    }

    async fn watch(&self, id: &Id, done: &mut Vec<String>) -> Result<Arc<Watched>> {
        let held = self.namespaces.lock().get(id).cloned();
        if let Some(watched) = held {
            restore_name(&watched.namespace, done).await?;
            return Ok(watched);
        }
        let name = namespace_name(id);
        let namespace = match self.open(id)? {
            Some(namespace) => restore_name(&namespace, done).await.map(|()| namespace)?,
            None => {
                done.push(format!("create namespace {name}"));
                let namespace = Namespace::create(&name).await?;
                self.locked.lock().insert(id.clone(), namespace.clone());
                namespace
            }
        };
        let watch = self.lookout.watch(&namespace).await.context("cannot watch the namespace")?;
        let watched = Arc::new(Watched {
            namespace,
            watch,
            settled: Mutex::default(),
            bridges: Mutex::default(),
            passage: Mutex::default(),
            is_tuned: false.into(),
        });
        self.namespaces.lock().insert(id.clone(), Arc::clone(&watched));
        Ok(watched)
    }

    fn is_untouched(&self, watched: &Watched, layout: &Layout) -> bool {
        let (links, switch) = (self.links.quiet(), self.switch.quiet());
        !watched.watch.heard_something()
            && layout.devices.iter().all(|device| {
                links.contains(&device.outer) && (!device.is_on_switch() || switch.contains(&device.outer))
            })
            && self.bridges_are(layout, &watched.bridges.lock())
    }

    fn unsettle(&self, watched: &Watched) {
        if let Some(layout) = watched.settled.lock().take() {
            self.disarm(&layout);
        }
    }

    fn disarm(&self, layout: &Layout) {
        for quiet in [self.links.quiet(), self.switch.quiet()] {
            layout.devices.iter().for_each(|device| quiet.disturb(&device.outer));
        }
    }

    async fn repair(&self, watched: &Watched, layout: Arc<Layout>, done: &mut Vec<String>) -> Result<()> {
        self.unsettle(watched);
        self.announcer.amend(&layout);
        self.sentries.guard(&watched.namespace, &layout);
        let outcome = self.run_rounds(watched, &layout, done).await;
        match outcome {
            Ok(true) => *watched.settled.lock() = Some(layout),
            _ => self.disarm(&layout),
        }
        outcome.map(drop)
    }

    /// Returns whether any further change will be heard of.
    async fn run_rounds(&self, watched: &Watched, layout: &Arc<Layout>, done: &mut Vec<String>) -> Result<bool> {
        let kernel = Arc::new(Kernel::open(Some(&watched.namespace)).await?);
        for round in 0..MOST_ROUNDS {
            watched.watch.heard_something();
            for device in &layout.devices {
                self.links.quiet().arm(&device.outer);
                if device.is_on_switch() {
                    self.switch.quiet().arm(&device.outer);
                }
            }
            let observed = self.observe(&kernel, layout).await?;
            watched.passage.lock().blockages = blockages(layout, &observed);
            let steps = plan(layout, &observed)?;
            if round == 0 && !(steps.is_empty() && watched.is_tuned.load(Relaxed)) {
                tune(&watched.namespace, layout, &observed).await?;
                watched.is_tuned.store(true, Relaxed);
            }
            if steps.is_empty() {
                *watched.bridges.lock() = observed.bridges.into();
                return Ok(observed.switch_failure.is_none());
            }
            let applied = self.apply(&kernel, &steps).await;
            // Also after a failure, since the next try will not repeat the steps that succeeded.
            if steps.iter().any(Step::calls_for_announcement) {
                self.announcer.start(Arc::clone(layout));
                if applied.is_ok() {
                    watched.passage.lock().plugged = Some(Instant::now());
                }
            }
            applied?;
            done.extend(steps.iter().map(Step::to_string));
        }
        let last = done.last().map_or("", String::as_str);
        bail!("something keeps undoing changes to {}; the last was: {last}", layout.namespace)
    }

    async fn observe(&self, kernel: &Arc<Kernel>, layout: &Arc<Layout>) -> Result<Observed> {
        let observed = self.observe_ports(kernel, layout).await?;
        let bridges = self.survey_bridges(kernel, layout, observed.switch_failure.is_none()).await?;
        Ok(Observed { bridges, ..observed })
    }

    async fn observe_ports(&self, kernel: &Arc<Kernel>, layout: &Arc<Layout>) -> Result<Observed> {
        let look = || {
            let layout = Arc::clone(layout);
            blocking(kernel, move |kernel| kernel.observe(&layout))
        };
        let observed = look().await?;
        if !observed.involves_switch(layout) {
            return Ok(observed);
        }
        let names: BTreeSet<String> = observed.port_names(layout);
        Ok(match self.switch.ports(&layout.namespace, names).await {
            // ovs-vswitchd makes a device before it says so. Looking again keeps that from passing for a lost device.
            Ok(switch_ports) => Observed { switch_ports, ..look().await? },
            Err(error) => Observed { switch_failure: Some(format!("{error:#}")), ..observed },
        })
    }

    async fn apply(&self, kernel: &Arc<Kernel>, steps: &[Step]) -> Result<()> {
        for batch in steps.chunk_by(|one, next| matches!((one, next), (Step::Kernel(_), Step::Kernel(_)))) {
            if let [Step::Switch(step)] = batch {
                self.apply_to_switch(kernel, step).await.with_context(|| format!("cannot {step}"))?;
                continue;
            }
            let batch = batch.to_vec();
            blocking(kernel, move |kernel| {
                batch.iter().try_for_each(|step| match step {
                    Step::Kernel(step) => kernel.apply(step).with_context(|| format!("cannot {step}")),
                    Step::Switch(_) => Ok(()),
                })
            })
            .await?;
        }
        Ok(())
    }

    async fn apply_to_switch(&self, kernel: &Arc<Kernel>, step: &SwitchStep) -> Result<()> {
        if let SwitchStep::Add { bridge, veth: Some(inner), .. } = step {
            let (inner, is_userspace) = (inner.clone(), self.switch.is_userspace(bridge).await?);
            blocking(kernel, move |kernel| kernel.prepare_for_switch(&inner, is_userspace)).await?;
        }
        self.switch.apply(step).await
    }
}

async fn restore_name(namespace: &Namespace, done: &mut Vec<String>) -> Result<()> {
    if !namespace.is_published() {
        namespace.publish().await?;
        done.push(format!("restore namespace {}", namespace.name()));
    }
    Ok(())
}

/// Sets what the namespace's kernel needs. Forwarding is turned on elsewhere, behind a filter.
async fn tune(namespace: &Namespace, layout: &Layout, observed: &Observed) -> Result<()> {
    let present = layout.devices.iter().filter(|device| observed.inner(&device.inner).is_some());
    let present: Vec<String> = present.map(|device| device.inner.clone()).collect();
    let may_forward = layout.forwards_udp && observed.inner("lo").is_some_and(|link| link.is_up);
    let has_peers = !layout.accepted.is_empty();
    namespace
        .run(move || {
            if has_peers {
                sysctl::prepare_for_peers()?;
            }
            if !may_forward {
                sysctl::set_forwarding(false)?;
            }
            sysctl::prepare_namespace()?;
            // A port of the Python agent's took the host's setting.
            present.iter().try_for_each(|name| sysctl::set(&format!("ipv4/conf/{name}"), &[("rp_filter", "0")]))
        })
        .await
}

async fn blocking<T: Send + 'static>(
    kernel: &Arc<Kernel>,
    work: impl FnOnce(&Kernel) -> Result<T> + Send + 'static,
) -> Result<T> {
    let kernel = Arc::clone(kernel);
    tokio::task::spawn_blocking(move || work(&kernel)).await?
}
