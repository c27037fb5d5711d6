//! One load balancer's keepalived: a parent, and the child that speaks VRRP.
//!
//! The child is the one that is supervised. Its parent would replace it too, but only after pauses in which nobody
//! takes the VIPs away.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use parking_lot::Mutex;
use rustix::process::Signal;
use tokio::time::{Instant, sleep};

use super::config;
use crate::net::{Identity, Namespace};
use crate::settings;
use crate::store::{Durability, create_directory, remove_if_present, remove_tree, run_directory, write_atomically};
use crate::supervise::{self, Limits, OnDeath, Predecessor, Process, Program, Supervisor};
use crate::task::Wake;

const CONFIG: &str = "keepalived.conf";
/// A copy of the configuration, made once keepalived has been told of it.
const APPLIED: &str = "applied.conf";
const PARENT_PID: &str = "keepalived.pid";
const CHILD_PID: &str = "vrrp.pid";
const LONGEST_START: Duration = Duration::from_secs(20);
const BEFORE_WAKING: Duration = Duration::from_millis(200);
const BETWEEN_TURNS: Duration = Duration::from_millis(15);

/// What every load balancer's keepalived shares.
pub struct Installation {
    settings: settings::Keepalived,
    program: Arc<Program>,
    last_turn: Mutex<Instant>,
}

impl Installation {
    pub fn new(settings: &settings::Keepalived) -> Result<Arc<Self>> {
        let program = Arc::new(Program::new("keepalived", directory_of, OnDeath::Respawn)?);
        Ok(Arc::new(Self { settings: settings.clone(), program, last_turn: Mutex::new(Instant::now()) }))
    }

    pub fn advert_interval(&self) -> Duration {
        self.settings.advert_interval
    }

    /// When a host takes hundreds of VIPs at once, keepalived and the clients need its cores more than the agent does.
    pub(super) fn turn_to_wake(&self) -> Instant {
        let mut last = self.last_turn.lock();
        *last = (Instant::now() + BEFORE_WAKING).max(*last + BETWEEN_TURNS);
        *last
    }

    /// It is looked for each time, so that installing it needs no restart.
    pub fn binary(&self) -> Result<PathBuf> {
        supervise::find_program(&self.settings.binary).with_context(|| {
            let name = self.settings.binary.display();
            format!("cannot find {name}, which instances need: install keepalived, or set `binary` in [keepalived]")
        })
    }
}

fn directory_of(arguments: &[&OsStr]) -> Option<PathBuf> {
    let config = Path::new(arguments.windows(2).find(|words| words[0] == "--use-file")?[1]);
    config.parent().filter(|_| config.is_absolute() && config.ends_with(CONFIG)).map(Path::to_owned)
}

/// The network namespace of the child.
struct Place(Option<Identity>);

impl From<&Process> for Place {
    fn from(process: &Process) -> Self {
        Self(Identity::of_process(process.pid()).ok())
    }
}

pub struct Keepalived {
    pub host: Arc<Installation>,
    /// It exists from before anything is made for peers until all of that has gone.
    directory: PathBuf,
    supervisor: Supervisor<Place>,
    /// The parent alone, unless something has gone wrong.
    others: Vec<Arc<Process>>,
    applied: Option<String>,
    has_sought_strangers: bool,
}

impl Keepalived {
    pub fn adopt(host: Arc<Installation>, home: &Path, wake: Wake) -> Self {
        let directory = run_directory(home).with_extension("keepalived");
        let applied = fs::read_to_string(directory.join(APPLIED)).ok();
        let was_interrupted = applied.is_none() && directory.exists();
        let (supervisor, older) = Supervisor::adopt(host.program.clone(), directory.clone(), wake, was_interrupted);
        let mut adopted =
            Self { host, directory, supervisor, others: Vec::new(), applied, has_sought_strangers: false };
        adopted.keep(older);
        adopted
    }

    fn keep(&mut self, older: Vec<Predecessor>) {
        self.others.extend(older.into_iter().map(|it| Arc::new(it.process)));
    }

    /// Learns what has happened to the processes. With `is_shared`, another agent may have started some lately.
    pub async fn catch_up(&mut self, namespace: Option<&Namespace>, is_shared: bool) -> Result<()> {
        let older = self.supervisor.search(|| File::open(self.directory.join(CONFIG)).ok()).await?;
        self.keep(older);
        if let Some(namespace) = namespace.filter(|_| is_shared || !self.has_sought_strangers) {
            let known: Vec<_> = self.processes().map(|process| process.pid()).collect();
            let older = self.supervisor.adopt_strangers(namespace.identity().inode(), &known, is_shared)?;
            self.keep(older);
            if self.processes().count() > known.len() {
                self.applied = None;
            }
            self.has_sought_strangers = true;
        }
        self.supervisor.reap();
        Ok(())
    }

    /// The parent comes first, or it would replace the child.
    fn processes(&self) -> impl Iterator<Item = &Arc<Process>> {
        self.others.iter().chain(self.supervisor.current.as_ref().map(|child| &child.process))
    }

    pub fn has_left_traces(&self) -> bool {
        self.processes().next().is_some() || self.directory.exists()
    }

    pub fn leave_trace(&self) -> Result<()> {
        create_directory(&self.directory, 0o755)
    }

    pub fn is_running(&self) -> bool {
        self.supervisor.is_running()
    }

    /// Whether both processes are sound, and can go over to `config` as they run.
    pub fn can_take(&self, config: &str, namespace: &Namespace) -> bool {
        let (Some(child), [parent]) = (&self.supervisor.current, &self.others[..]) else { return false };
        self.applied.as_deref().map(config::seat) == Some(config::seat(config))
            && child.state.0 == Some(namespace.identity())
            && child.process.is_running_under(parent)
    }

    pub fn priority(&self) -> Option<u8> {
        config::priority(self.applied.as_deref()?)
    }

    pub fn reload(&mut self, config: String) -> Result<()> {
        if self.applied.as_ref() != Some(&config) {
            self.write(CONFIG, &config)?;
            self.others.iter().for_each(|parent| parent.signal(Signal::HUP));
            self.write(APPLIED, &config)?;
            self.applied = Some(config);
        }
        Ok(())
    }

    fn write(&self, name: &str, config: &str) -> Result<()> {
        self.leave_trace()?;
        write_atomically(&self.directory.join(name), config.as_bytes(), 0o600, Durability::Crash)
    }

    /// Whether it has died too often to be started now.
    pub fn is_pausing(&self) -> bool {
        self.supervisor.is_pausing()
    }

    pub fn trouble(&self) -> Option<String> {
        self.supervisor.trouble()
    }

    /// None may be running.
    pub async fn start(&mut self, namespace: &Namespace, config: String) -> Result<()> {
        let started = self.launch(namespace, &config).await;
        let child = started.inspect_err(|_| self.supervisor.note_crash(Duration::ZERO))?;
        self.supervisor.replace(child, |_| {});
        self.write(APPLIED, &config)?;
        self.applied = Some(config);
        Ok(())
    }

    async fn launch(&mut self, namespace: &Namespace, config: &str) -> Result<Process> {
        [APPLIED, PARENT_PID, CHILD_PID].iter().try_for_each(|name| remove_if_present(&self.directory.join(name)))?;
        self.write(CONFIG, config)?;
        let mut command = Command::new(self.host.binary()?);
        // The agent logs each change of role, and a syslog that does not read would hold up the advertisements.
        command.args(["--vrrp", "--no-syslog"]);
        for (flag, name) in [("--use-file", CONFIG), ("--pid", PARENT_PID), ("--vrrp_pid", CHILD_PID)] {
            command.arg(flag).arg(self.directory.join(name));
        }
        let witness = File::open(self.directory.join(CONFIG))?;
        let launched = namespace.run(move || supervise::launch(&command, Some(witness), None)).await;
        let (status, output) = launched.context("cannot start keepalived")?;
        ensure!(status.success(), "cannot start keepalived: {status} {}", output.trim());

        let parent = Arc::new(self.await_pid(PARENT_PID, None).await?);
        self.others.push(parent.clone());
        self.await_pid(CHILD_PID, Some(&parent)).await
    }

    async fn await_pid(&self, file: &str, parent: Option<&Process>) -> Result<Process> {
        let deadline = Instant::now() + LONGEST_START;
        while Instant::now() < deadline && !parent.is_some_and(Process::has_exited) {
            let text = fs::read_to_string(self.directory.join(file)).unwrap_or_default();
            if let Some(pid) = text.strip_suffix('\n').and_then(|pid| pid.parse().ok()) {
                return Process::open(pid)?.context("keepalived died as it started");
            }
            sleep(Duration::from_millis(3)).await;
        }
        bail!(
            "keepalived failed as it started; try `keepalived -t -f {}` in the namespace",
            self.directory.join(CONFIG).display()
        )
    }

    /// The VIPs stay where they are. After SIGTERM it would linger for a second.
    pub async fn kill(&mut self) -> Result<()> {
        for process in self.processes() {
            process.kill().await?;
        }
        (self.supervisor.current, self.others, self.applied) = (None, Vec::new(), None);
        Ok(())
    }

    pub fn forget(&mut self) -> Result<()> {
        self.supervisor.release();
        remove_tree(&self.directory)
    }

    /// Puts it in haproxy's scope, which has these limits.
    pub async fn enclose(&mut self, owner: &str, limits: impl FnOnce() -> Limits) -> Result<()> {
        if self.host.program.has_scopes() {
            self.supervisor.enclose(owner, &self.others, limits(), false).await?;
        }
        Ok(())
    }
}
