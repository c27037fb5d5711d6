//! One load balancer's haproxy: the process that serves, those that drain, and their files.
//!
//! Nothing here is stored but haproxy's own files. `/proc` says which processes run, the newest of them serves, and
//! `haproxy.conf` says what it serves unless a pending file shows that a change was cut short. So the agent can be
//! killed between any two steps.

mod access_log;
mod change;
mod crashes;
mod draining;
mod files;
mod host;
mod launch;
mod upkeep;
mod users;

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use rustix::process::Signal;
use tracing::{error, warn};

use self::crashes::Crashes;
use self::draining::Draining;
use self::files::Files;
pub use self::host::ProxyHost;
use crate::haproxy::layout::Layout;
use crate::haproxy::live::Retired;
use crate::haproxy::runtime::{RuntimeError, Session, Socket};
use crate::haproxy::stats::ServerStats;
use crate::model::{Id, MemberHealth, Method};
use crate::net::Identity;
use crate::settings::ChildAction;
use crate::store::Reading;
use crate::supervise::{self, Limits, Process, Sighting, Task};

/// Asks the engine to call `tend`.
pub type Wake = Arc<dyn Fn() + Send + Sync>;

/// Trying again will not help. What served before still does.
#[derive(Debug, thiserror::Error)]
#[error("haproxy rejects the configuration: {0}")]
pub struct Rejected(String);

#[derive(Debug)]
pub struct Outcome {
    pub method: Method,
    /// Why it took a reload.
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
    host: Arc<ProxyHost>,
    id: Id,
    wake: Wake,
    files: Files,
    /// An earlier agent was killed during a change, and may have left a haproxy starting.
    must_recount: bool,
    /// Why the serving process may not match the configuration file.
    doubt: Option<&'static str>,
    current: Option<Serving>,
    /// Oldest first.
    draining: Vec<Draining>,
    /// Of processes that have ended since the last observation.
    last_readings: Vec<Reading>,
    /// As last read. It outlasts a crash, so that dead members stay out.
    servers: Vec<ServerStats>,
    crashes: Crashes,
    /// The process died, and has not been replaced yet.
    is_bereaved: bool,
    alarm: Option<Task>,
    access_log: Option<Task>,
    warnings: Vec<String>,
}

struct Serving {
    process: Arc<Process>,
    namespace: Option<Identity>,
    /// False for an adopted process until the next two fields have been read from it.
    is_surveyed: bool,
    /// Members that are in maintenance because the agent's probes found them dead.
    withheld: BTreeSet<Id>,
    retired: Retired,
    /// Questions in a row that it has not answered.
    silences: u8,
    /// The limits of its scope, once this agent has set them.
    limits: Option<Limits>,
    _watcher: Task,
}

impl Serving {
    fn new(process: Process, wake: Wake) -> Self {
        let process = Arc::new(process);
        let watched = process.clone();
        Self {
            namespace: Identity::of_process(process.pid()).ok(),
            process,
            is_surveyed: false,
            withheld: BTreeSet::new(),
            retired: Retired::new(),
            silences: 0,
            limits: None,
            _watcher: Task::spawn(async move {
                watched.exited().await;
                wake();
            }),
        }
    }
}

impl Proxy {
    /// Takes charge of whatever runs from `directory`.
    pub fn adopt(host: Arc<ProxyHost>, id: Id, directory: PathBuf, wake: Wake) -> Self {
        let found = host.take_found(&directory);
        let files = Files::read(directory);
        if let Some(uid) = files.config().and_then(|config| Layout::parse(config).global("uid")?.parse().ok()) {
            host.users.reserve(&id, uid);
        }
        let was_interrupted = files.pending().is_some();
        let mut proxy = Self {
            host,
            id,
            wake,
            files,
            must_recount: was_interrupted,
            doubt: was_interrupted.then_some("the agent was stopped during the last change"),
            current: None,
            draining: Vec::new(),
            last_readings: Vec::new(),
            servers: Vec::new(),
            crashes: Crashes::default(),
            is_bereaved: false,
            alarm: None,
            access_log: None,
            warnings: Vec::new(),
        };
        proxy.must_recount = was_interrupted || proxy.take_charge(found).is_err();
        proxy
    }

    fn take_charge(&mut self, found: Vec<Sighting>) -> Result<()> {
        let opened: Vec<_> = found.into_iter().map(Sighting::open).collect::<Result<_, _>>()?;
        let mut processes = opened.into_iter().flatten().peekable();
        while let Some(process) = processes.next() {
            match processes.peek() {
                // It has been draining for as long as its successor has run.
                Some(successor) => {
                    let time_left = self.host.settings.max_draining_time.saturating_sub(successor.age());
                    self.draining.push(Draining::adopt(&self.id, process, time_left));
                }
                None => self.current = Some(Serving::new(process, self.wake.clone())),
            }
        }
        Ok(())
    }

    pub fn is_serving(&self) -> bool {
        self.current.as_ref().is_some_and(|serving| !serving.process.has_exited())
    }

    /// What an operator should know, if anything is wrong.
    pub fn trouble(&self) -> Option<String> {
        if self.is_bereaved && !self.respawns() {
            return Some("haproxy has died, and `check_child_processes_interval` is 0".to_owned());
        }
        let is_silent = self.current.as_ref().is_some_and(|serving| serving.silences > 0);
        self.crashes.trouble().or_else(|| is_silent.then(|| RuntimeError::Silent.to_string()))
    }

    /// Ends every process at once, draining ones too. The load balancer can be converged again afterwards.
    pub async fn destroy(&mut self) -> Result<()> {
        self.recount().await?;
        self.kill_all().await?;
        (self.access_log, self.alarm, self.doubt, self.is_bereaved) = (None, None, None, false);
        self.servers = Vec::new();
        self.crashes = Crashes::default();
        self.host.users.release(&self.id);
        self.files.clear()
    }

    async fn kill_all(&mut self) -> Result<()> {
        let serving = self.current.iter().map(|serving| &serving.process);
        for process in serving.chain(self.draining.iter().map(|draining| &draining.process)) {
            process.kill().await?;
        }
        self.current = None;
        self.last_readings.extend(self.draining.drain(..).flat_map(Draining::finish));
        Ok(())
    }

    async fn recount(&mut self) -> Result<()> {
        if self.must_recount {
            if let Some(pending) = self.files.pending() {
                supervise::await_launchers(&pending).await;
            }
            self.take_charge(host::find_again(self.files.directory())?)?;
            self.must_recount = false;
        }
        Ok(())
    }

    /// Notices the processes that have ended, and keeps the draining ones within their number.
    fn reap(&mut self) {
        let ended = self.draining.extract_if(.., |draining| draining.process.has_exited());
        self.last_readings.extend(ended.flat_map(Draining::finish));
        let excess = self.draining.len().saturating_sub(self.host.settings.max_draining_processes);
        for oldest in self.draining.drain(..excess) {
            warn!("ending haproxy {}, the oldest of more than `max_draining_processes`", oldest.process.pid());
            oldest.process.signal(Signal::KILL);
            self.last_readings.extend(oldest.finish());
        }

        let Some(dead) = self.current.take_if(|serving| serving.process.has_exited()) else { return };
        let pid = dead.process.pid();
        self.is_bereaved = true;
        if self.respawns() && self.host.settings.check_child_processes_action == ChildAction::Exit {
            error!("haproxy {pid} has died; exiting, as `check_child_processes_action` asks");
            // There is nothing to wind down: the agent is built to be killed at any moment.
            std::process::exit(1);
        }
        warn!("haproxy {pid} has died");
        self.note_crash(dead.process.age());
    }

    fn note_crash(&mut self, lifetime: Duration) {
        let pause = self.crashes.record(lifetime);
        if let Some(trouble) = self.crashes.trouble() {
            error!("{trouble}; the next start is in {:.1} s", pause.as_secs_f64());
        }
        let wake = self.wake.clone();
        self.alarm = Some(Task::spawn(async move {
            tokio::time::sleep(pause).await;
            wake();
        }));
    }

    fn respawns(&self) -> bool {
        !self.host.settings.check_child_processes_interval.is_zero()
    }

    /// Only our configurations offer the listening sockets to a successor.
    fn is_inherited(&self) -> bool {
        self.files.config().is_some_and(|config| !config.contains(" expose-fd listeners"))
    }

    fn socket(&self) -> Socket<'_> {
        Socket { directory: self.files.directory(), patience: self.host.settings.answer_timeout }
    }

    /// A session with the serving process.
    async fn session(&self) -> Result<Session, RuntimeError> {
        match &self.current {
            None => Err(RuntimeError::Absent),
            Some(_) if self.draining.is_empty() => self.socket().open().await,
            Some(serving) => self.socket().open_with(serving.process.pid()).await,
        }
    }
}
