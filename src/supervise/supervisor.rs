//! Keeps one process running: adopts it or sees it start, notices its death, and says when to start the next.

use std::fs::File;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};
use tracing::{error, warn};

use super::census::Sighting;
use super::crashes::{Crashes, STABLE};
use super::launch::await_launchers;
use super::process::Process;
use super::program::{OnDeath, Program};
use super::scope::{Limits, is_in_scope, scope_name};
use crate::task::{Task, Wake, spawn_owned};

/// `S` is what the owner knows of one process, and goes with it.
pub struct Supervisor<S> {
    program: Arc<Program>,
    directory: PathBuf,
    /// Called when the process exits, and when a pause before the next start ends.
    wake: Wake,
    pub current: Option<Supervised<S>>,
    /// What was found at adoption, for as long as that may be incomplete.
    unsettled: Option<Vec<Sighting>>,
    /// The process died, and has not been replaced yet.
    has_died: bool,
    crashes: Crashes,
    _pause: Option<Task>,
}

pub struct Supervised<S> {
    pub process: Arc<Process>,
    pub state: S,
    /// The limits of its scope, once this agent has set them.
    limits: Option<Limits>,
    _watcher: Task,
}

/// A process that an earlier agent replaced, and that still runs.
pub struct Predecessor {
    pub process: Process,
    pub since_replaced: Duration,
}

impl<S: for<'a> From<&'a Process>> Supervisor<S> {
    /// Takes charge of the newest process that runs from `directory`. With `was_interrupted`, an earlier agent may have
    /// left one starting, so all of them wait for `search`.
    pub fn adopt(
        program: Arc<Program>,
        directory: PathBuf,
        wake: Wake,
        was_interrupted: bool,
    ) -> (Self, Vec<Predecessor>) {
        let found = program.take_found(&directory);
        let (crashes, unsettled) = (Crashes::default(), Some(found.clone()));
        let mut supervisor =
            Self { program, directory, wake, current: None, unsettled, has_died: false, crashes, _pause: None };
        let predecessors = if was_interrupted { Vec::new() } else { supervisor.take_charge(found).unwrap_or_default() };
        (supervisor, predecessors)
    }

    /// The next process will run from there.
    pub fn move_to(&mut self, directory: PathBuf) {
        self.directory = directory;
    }

    /// Finishes an adoption that could not be finished at once. `witness` is the file that launchers were given.
    pub async fn search(&mut self, witness: impl FnOnce() -> Option<File>) -> Result<Vec<Predecessor>> {
        if self.unsettled.is_none() {
            return Ok(Vec::new());
        }
        if let Some(witness) = witness() {
            await_launchers(&witness).await;
        }
        self.take_charge(self.program.find_again(&self.directory)?)
    }

    /// Finds the processes in the namespace with this inode that are not `known`: they run from another directory, as
    /// this one's earlier name. The newest is supervised unless one is already, and the rest are returned.
    pub fn adopt_strangers(&mut self, network: u64, known: &[u32], recent: bool) -> Result<Vec<Predecessor>> {
        let mut found = self.program.take_in_network(network, recent)?;
        found.retain(|sighting| !known.contains(&sighting.pid()));
        if self.current.is_none() {
            return self.take_charge(found);
        }
        let opened: Vec<_> = found.into_iter().map(Sighting::open).collect::<Result<_, _>>()?;
        Ok(opened
            .into_iter()
            .flatten()
            .map(|process| Predecessor { process, since_replaced: Duration::ZERO })
            .collect())
    }

    fn take_charge(&mut self, found: Vec<Sighting>) -> Result<Vec<Predecessor>> {
        let opened: Vec<_> = found.into_iter().map(Sighting::open).collect::<Result<_, _>>()?;
        let (mut processes, mut predecessors) = (opened.into_iter().flatten().peekable(), Vec::new());
        while let Some(process) = processes.next() {
            match processes.peek() {
                Some(successor) => predecessors.push(Predecessor { process, since_replaced: successor.age() }),
                None => drop(self.replace(process, |_| {})),
            }
        }
        self.unsettled = None;
        Ok(predecessors)
    }

    /// Finds the process that a launcher has just left, and returns it once `ready` does. One that fails is killed.
    /// Without a pid, as when a full disk left the pid file empty, it is the newest that is not in `known`.
    pub async fn await_start<T, F: Future<Output = Result<T>>>(
        &self,
        pid: Option<u32>,
        known: &[u32],
        ready: impl FnOnce(u32) -> F,
    ) -> Result<(Process, T)> {
        let name = self.program.name;
        let process = match pid {
            Some(pid) => Process::open(pid)?,
            None => self.program.find_again(&self.directory)?.pop().map(Sighting::open).transpose()?.flatten(),
        };
        let process = process.filter(|process| !known.contains(&process.pid()));
        let process = process.with_context(|| format!("{name} died as it started"))?;
        // Neither arm has an effect to cancel.
        let answer = tokio::select! {
            answer = ready(process.pid()) => answer,
            () = process.exited() => Err(anyhow!("it died")),
        };
        match answer {
            Ok(answer) => Ok((process, answer)),
            Err(cause) => {
                process.kill().await?;
                bail!("{name} failed as it started: {cause}")
            }
        }
    }

    /// Watches this process from now on, and gives the one before it to the caller to end.
    pub fn replace(&mut self, process: Process, fill_in: impl FnOnce(&mut S)) -> Option<Arc<Process>> {
        let mut state = S::from(&process);
        fill_in(&mut state);
        let process = Arc::new(process);
        let (watched, wake) = (process.clone(), self.wake.clone());
        let watcher = spawn_owned(async move {
            watched.exited().await;
            wake();
        });
        self.has_died = false;
        self.current.replace(Supervised { process, state, limits: None, _watcher: watcher }).map(|old| old.process)
    }

    /// For when no process should run. Gives the current one to the caller to end, and forgets all crashes.
    pub fn release(&mut self) -> Option<Arc<Process>> {
        (self.has_died, self.crashes, self._pause) = (false, Crashes::default(), None);
        self.current.take().map(|old| old.process)
    }

    pub fn is_running(&self) -> bool {
        self.current.as_ref().is_some_and(|current| !current.process.has_exited())
            || self.unsettled.iter().flatten().any(|found| matches!(found.open(), Ok(Some(it)) if !it.has_exited()))
    }

    /// Takes note of a death, or of a process that has outlived a run of them.
    pub fn reap(&mut self) {
        let Some(dead) = self.current.take_if(|current| current.process.has_exited()) else {
            if self.crashes.trouble().is_some() && self.current.as_ref().is_some_and(|it| it.process.age() >= STABLE) {
                self.crashes = Crashes::default();
            }
            return;
        };
        let (name, pid) = (self.program.name, dead.process.pid());
        self.has_died = true;
        if self.program.on_death == OnDeath::EndAgent {
            error!("{name} {pid} has died; exiting, as `check_child_processes_action` asks");
            // There is nothing to wind down: the agent is built to be killed at any moment.
            std::process::exit(1);
        }
        warn!("{name} {pid} has died");
        self.note_crash(dead.process.age());
    }

    /// A start that failed counts with a lifetime of zero.
    pub fn note_crash(&mut self, lifetime: Duration) {
        let pause = self.crashes.record(lifetime);
        if let Some(trouble) = self.crashes.trouble() {
            error!("{} {trouble}; the next start is in {:.1} s", self.program.name, pause.as_secs_f64());
        }
        let wake = self.wake.clone();
        self._pause = Some(spawn_owned(async move {
            tokio::time::sleep(pause).await;
            wake();
        }));
    }

    pub fn is_pausing(&self) -> bool {
        self.crashes.is_pausing()
    }

    pub fn respawns(&self) -> bool {
        self.program.on_death != OnDeath::OnlyReport
    }

    /// Whether a missing process should be started now, without being asked for.
    pub fn may_respawn(&self) -> bool {
        !self.is_pausing() && (self.respawns() || !self.has_died)
    }

    /// What an operator should know, if anything is wrong.
    pub fn trouble(&self) -> Option<String> {
        let name = self.program.name;
        if self.has_died && !self.respawns() {
            return Some(format!("{name} has died, and `check_child_processes_interval` is 0"));
        }
        self.crashes.trouble().map(|trouble| format!("{name} {trouble}"))
    }

    /// Under systemd, keeps the process and its `predecessors` in the scope of the load balancer `owner`. The limits of a
    /// scope that an earlier agent made are set only with `renew`, so that adoption need not wait for systemd.
    pub async fn enclose(
        &mut self,
        owner: &str,
        predecessors: &[Arc<Process>],
        limits: Limits,
        renew: bool,
    ) -> Result<()> {
        let (Some(systemd), Some(current)) = (&self.program.systemd, &mut self.current) else { return Ok(()) };
        if current.limits == Some(limits) {
            return Ok(());
        }
        let scope = scope_name(owner);
        if current.limits.is_none() && !renew && is_in_scope(&current.process, &scope) {
            return Ok(());
        }
        let description = format!("{} of load balancer {owner}", self.program.name);
        let strays = predecessors.iter().filter(|process| !is_in_scope(process, &scope));
        for process in std::iter::once(&current.process).chain(strays).collect::<Vec<_>>() {
            Box::pin(systemd.enclose(&scope, &description, process, limits)).await?;
        }
        current.limits = Some(limits);
        Ok(())
    }
}
