//! One load balancer's haproxy: the process that serves, those that drain, and their files.
//!
//! Nothing here is stored but haproxy's own files. `/proc` says which processes run, the newest of them serves, and
//! `haproxy.conf` says what it serves unless a pending file shows that a change was cut short. So the agent can be
//! killed between any two steps.

mod access_log;
mod alarm;
mod change;
mod checks;
mod closing;
mod draining;
mod files;
mod growth;
mod idle;
mod installation;
mod launch;
mod log_socket;
mod memory;
mod peers;
mod predecessors;
mod refill;
mod refuge;
mod sockets;
mod strain;
mod upkeep;

use std::collections::{BTreeMap, BTreeSet};
use std::os::fd::OwnedFd;
use std::path::PathBuf;
use std::sync::{Arc, Weak};

use anyhow::Result;
use tokio::time::Instant;

use self::checks::Newcomers;
use self::draining::Draining;
use self::files::Files;
pub use self::installation::Installation;
use self::predecessors::Cut;
use self::strain::Usage;
use super::carry::Streaks;
use super::config::Peering;
use super::failures::Failures;
use super::layout::Layout;
use super::live::Retired;
use super::runtime::{RuntimeError, Session, Socket};
use super::stats::ServerStats;
use crate::model::{Id, LoadBalancer, MemberHealth, Method};
use crate::net::{Identity, Namespace};
use crate::store::Reading;
use crate::supervise::{Process, Supervised, Supervisor};
use crate::task::{Task, Wake};

/// Trying again will not help. What served before still does.
#[derive(Debug, thiserror::Error)]
#[error("haproxy rejects the configuration: {0}")]
pub struct Rejected(String);

/// What haproxy should serve, and where.
#[derive(Clone, Copy)]
pub struct Goal<'a> {
    pub lb: &'a LoadBalancer,
    /// What it serves now, if this is a change.
    pub earlier: Option<&'a LoadBalancer>,
    pub namespace: &'a Namespace,
    /// Members that the agent's own probes found dead.
    pub down: &'a BTreeSet<Id>,
    pub duty: Option<&'a Duty>,
}

/// What an instance with peers asks of its haproxy.
pub struct Duty {
    pub peering: Peering,
    pub has_vips: bool,
    /// A file that each new process holds open, so that its death shows without the agent.
    pub lifeline: Option<Arc<OwnedFd>>,
}

impl<'a> Goal<'a> {
    fn peering(self) -> Option<&'a Peering> {
        Some(&self.duty?.peering)
    }

    fn lifeline(self) -> Option<&'a Arc<OwnedFd>> {
        self.duty?.lifeline.as_ref()
    }
}

/// With peers it runs even if the kernel forwards everything, since it carries the agents' notes.
fn is_needed(lb: &LoadBalancer, peering: Option<&Peering>) -> bool {
    lb.needs_haproxy() || peering.is_some()
}

/// How a change reaches haproxy.
#[derive(Debug)]
pub struct Effect {
    pub method: Method,
    /// Why it takes a reload.
    pub reason: Option<String>,
}

#[derive(Default)]
pub struct Tended {
    pub respawned: bool,
    pub repaired: bool,
}

pub struct Observation {
    pub readings: Vec<Reading>,
    /// By haproxy's checks alone.
    pub members: BTreeMap<Id, MemberHealth>,
}

pub struct Proxy {
    host: Arc<Installation>,
    id: Id,
    wake: Wake,
    /// Its directory in the state directory, where `files` are unless that takes no writes.
    home: PathBuf,
    files: Files,
    /// Why the last respawn failed.
    start_failure: Option<String>,
    /// Why the serving process may not match the configuration file, and so must be reloaded.
    doubt: Option<&'static str>,
    supervisor: Supervisor<Serving>,
    strangers: Strangers,
    /// Oldest first.
    draining: Vec<Draining>,
    /// Of processes that have ended since the last observation.
    last_readings: Vec<Reading>,
    /// As last read. It outlasts a crash, so that dead members stay out.
    servers: Vec<ServerStats>,
    newcomers: Newcomers,
    /// Since when every reload has abandoned a check.
    checks_postponed: Option<Instant>,
    /// The listeners that have outgrown the configuration file.
    crowded: BTreeSet<String>,
    /// Set for the reload that gives it these.
    more_threads: Option<u16>,
    last_cut: Option<Cut>,
    access_log: Option<Task>,
    alarm: Option<Task>,
    warnings: Vec<String>,
}

/// Processes in the namespace that run from another directory. They would serve beside ours, on the same ports.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Strangers {
    /// Any that ran when the agent started have yet to be adopted.
    AsAtStart,
    /// Another agent may have started some since.
    Unknown,
    Adopted,
}

/// Why a process that does not answer is not hung.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Excuse {
    NoDescriptors,
    Readers,
}

const NO_DESCRIPTORS: &str = "haproxy has no descriptors left";

/// What is known of the serving process beyond its configuration file.
#[derive(Default)]
struct Serving {
    namespace: Option<Identity>,
    /// False for an adopted process until the next two fields have been read from it.
    is_known: bool,
    /// Members that are in maintenance because the agent's probes found them dead.
    withheld: BTreeSet<Id>,
    retired: Retired,
    /// Questions in a row that it has not answered.
    silences: u8,
    lacks_descriptors: bool,
    /// The agent's hold on the lifeline when the process was last found to have it too.
    lifeline: Weak<OwnedFd>,
    /// This agent started it.
    is_new: bool,
    failures: Failures,
    /// Watches for clients that have to wait.
    doorbell: Option<Task>,
    /// As last read.
    usage: Option<Usage>,
    streaks: Streaks,
    /// Has those looked at more often.
    reminders: Option<Task>,
}

impl From<&Process> for Serving {
    fn from(process: &Process) -> Self {
        Self { namespace: Identity::of_process(process.pid()).ok(), ..Self::default() }
    }
}

impl Proxy {
    /// Takes charge of whatever runs from `home`.
    pub fn adopt(host: Arc<Installation>, id: Id, home: PathBuf, wake: Wake) -> Self {
        let directory = refuge::current_directory(&home);
        let files = Files::read(directory.clone());
        if let Some(uid) = files.config().and_then(|config| Layout::parse(config).global("uid")?.parse().ok()) {
            host.users.reserve(&id, uid);
        }
        let was_interrupted = files.pending().is_some();
        let (supervisor, older) = Supervisor::adopt(host.program.clone(), directory, wake.clone(), was_interrupted);
        let mut proxy = Self {
            host,
            id,
            wake,
            home,
            files,
            start_failure: None,
            doubt: was_interrupted.then_some("the agent was stopped during the last change"),
            supervisor,
            strangers: Strangers::AsAtStart,
            draining: Vec::new(),
            last_readings: Vec::new(),
            servers: Vec::new(),
            newcomers: Newcomers::default(),
            checks_postponed: None,
            crowded: BTreeSet::new(),
            more_threads: None,
            last_cut: None,
            access_log: None,
            alarm: None,
            warnings: Vec::new(),
        };
        proxy.adopt_draining(older);
        proxy
    }

    /// For a namespace that the state directory does not account for, and that this agent is about to use.
    pub fn expect_strangers(&mut self, is_there: bool) {
        if is_there {
            self.strangers = Strangers::Unknown;
        }
    }

    async fn finish_adoption(&mut self, namespace: Option<&Namespace>) -> Result<()> {
        let older = self.supervisor.search(|| self.files.pending()).await?;
        self.adopt_draining(older);
        if let Some(namespace) = namespace.filter(|_| self.strangers != Strangers::Adopted) {
            let (known, had_none) =
                (Vec::from_iter(self.processes().iter().map(|it| it.pid())), self.serving().is_none());
            let recent = self.strangers == Strangers::Unknown;
            let older = self.supervisor.adopt_strangers(namespace.identity().inode(), &known, recent)?;
            if had_none && self.serving().is_some() {
                self.doubt = Some("haproxy was started from another state directory");
            }
            self.strangers = Strangers::Adopted;
            self.adopt_draining(older);
        }
        Ok(())
    }

    pub fn is_serving(&self) -> bool {
        self.supervisor.is_running() && self.silences() == 0 && !self.lacks_descriptors()
    }

    /// The next `tend` has yet to learn of it.
    pub fn has_just_died(&self) -> bool {
        self.serving().is_some_and(|serving| serving.process.has_exited())
    }

    fn lacks_descriptors(&self) -> bool {
        self.serving().is_some_and(|serving| serving.state.lacks_descriptors)
    }

    pub fn failing_pools(&self) -> BTreeSet<Id> {
        self.serving().map(|serving| serving.state.failures.pools()).unwrap_or_default()
    }

    fn excuse(&self) -> Option<Excuse> {
        let process = &self.serving()?.process;
        if process.is_out_of_descriptors() {
            Some(Excuse::NoDescriptors)
        } else {
            (!process.is_stopped() && sockets::is_full_of_readers(process)).then_some(Excuse::Readers)
        }
    }

    fn serving(&self) -> Option<&Supervised<Serving>> {
        self.supervisor.current.as_ref()
    }

    fn serving_state(&mut self) -> Option<&mut Serving> {
        self.supervisor.current.as_mut().map(|serving| &mut serving.state)
    }

    fn silences(&self) -> u8 {
        self.serving().map_or(0, |serving| serving.state.silences)
    }

    /// What an operator should know, if anything is wrong.
    pub fn trouble(&self) -> Option<String> {
        let silent = || (self.silences() > 0).then(|| RuntimeError::Silent.to_string());
        (self.start_failure.clone().filter(|_| self.serving().is_none()))
            .or_else(|| self.supervisor.trouble())
            .or_else(|| self.lacks_descriptors().then(|| NO_DESCRIPTORS.to_owned()))
            .or_else(silent)
    }

    /// Where haproxy falls short of the model.
    pub fn warnings(&self) -> Vec<String> {
        self.warnings
            .iter()
            .cloned()
            .chain(self.is_in_refuge().then(|| refuge::IN_REFUGE.to_owned()))
            .chain(self.last_cut.as_ref().and_then(Cut::warning))
            .collect()
    }

    /// The names of the processes that may still carry connections of an earlier model: those that drain, and the
    /// serving one while a removed member is in use, as of the last observation.
    pub fn finishing(&self) -> Vec<String> {
        let draining = self.draining.iter().filter(|draining| draining.is_busy()).map(Draining::process);
        let serving = self.serving().filter(|Supervised { state, .. }| {
            let idle = self.servers.iter().filter(|server| server.traffic.active_connections == 0);
            let idle: BTreeSet<_> = idle.map(|server| (&server.backend, &server.name)).collect();
            !state.is_known || state.retired.keys().any(|target| !idle.contains(&(&target.backend, &target.name)))
        });
        draining.chain(serving.map(|serving| &serving.process)).map(|process| process.name()).collect()
    }

    /// Ends every process at once, draining ones too. The load balancer can be converged again afterwards.
    pub async fn destroy(&mut self, namespace: Option<Namespace>) -> Result<()> {
        self.finish_adoption(namespace.as_ref()).await?;
        self.kill_all().await?;
        self.doubt = None;
        self.forget_serving();
        self.host.users.release(&self.id);
        self.leave_refuge()?;
        self.files.clear()
    }

    fn forget_serving(&mut self) {
        self.alarm = None;
        (self.access_log, self.servers, self.newcomers) = (None, Vec::new(), Newcomers::default());
        (self.crowded, self.warnings, self.start_failure) = (BTreeSet::new(), Vec::new(), None);
    }

    fn processes(&self) -> Vec<Arc<Process>> {
        let draining = self.draining.iter().map(Draining::process);
        self.serving().map(|serving| &serving.process).into_iter().chain(draining).cloned().collect()
    }

    async fn kill_all(&mut self) -> Result<()> {
        for process in self.processes() {
            process.kill().await?;
        }
        self.supervisor.release();
        self.reap_draining();
        Ok(())
    }

    /// Notices the processes that have ended.
    fn reap(&mut self) {
        self.reap_draining();
        self.supervisor.reap();
    }

    async fn enclose(&mut self, lb: &LoadBalancer, renew: bool) -> Result<()> {
        if !self.host.program.has_scopes() {
            return Ok(());
        }
        let draining: Vec<_> = self.draining.iter().map(|draining| draining.process().clone()).collect();
        let limits = self.limits(lb);
        self.supervisor.enclose(&self.id, &draining, limits, renew).await
    }

    /// Whether the Python agent wrote the configuration. Only ours offer the listening sockets to a successor.
    fn is_inherited(&self) -> bool {
        self.files.config().is_some_and(|config| !config.contains(" expose-fd listeners"))
    }

    fn socket(&self) -> Socket<'_> {
        Socket { directory: self.files.directory(), patience: self.host.settings.answer_timeout }
    }

    /// A session with the serving process.
    async fn session(&self) -> Result<Session, RuntimeError> {
        match self.serving() {
            None => Err(RuntimeError::Absent),
            Some(_) if self.draining.is_empty() => self.socket().open().await,
            Some(serving) => self.socket().open_with(serving.process.pid()).await,
        }
    }
}
