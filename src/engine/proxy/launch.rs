//! Starting a process, and handing over to it from the one that serves.
//!
//! The agent signals the old process itself, once the new one answers. With `-sf`, a new process that cannot bind
//! would pause the old one's listeners while it tried again, and one that failed late would leave nothing serving.

use std::collections::BTreeMap;
use std::fs;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};
use tokio::process::Command;
use tracing::{debug, warn};

use super::change::Goal;
use super::files::{CONFIG, Files, PID};
use super::{Proxy, Rejected, Serving, host};
use crate::haproxy::carry::{self, StickTable};
use crate::haproxy::config::names::{STATE_FILE, STATS_SOCKET, STICKY_DIR};
use crate::haproxy::layout::Layout;
use crate::haproxy::runtime::{RuntimeError, Session, Socket};
use crate::haproxy::stats::{self, Stats};
use crate::model::Pool;
use crate::store::remove_if_present;
use crate::supervise::{Launcher, Process};

/// A process that has just started may still be busy, with thousands of servers or on a crowded host.
const FIRST_ANSWER: Duration = Duration::from_secs(60);

/// What the serving process had to say before its successor started.
#[derive(Default)]
struct Legacy {
    session: Option<Session>,
    tables: BTreeMap<String, StickTable>,
    is_hung: bool,
}

impl Proxy {
    pub(super) async fn launch(&mut self, goal: &Goal<'_>) -> Result<()> {
        let config = &goal.rendered.config;
        let mut legacy = self.interview().await;
        let mut added_keys = Vec::new();
        let rewrites = !self.files.holds(config);

        let maps = match self.prepare(goal, &legacy, rewrites, &mut added_keys) {
            Ok(maps) => maps,
            Err(cause) => return Err(self.abandon(cause, false, &added_keys)),
        };
        let takes_sockets = legacy.session.is_some() && !self.is_inherited();
        let (process, mut session) = match self.start(goal, takes_sockets).await {
            Ok(started) => started,
            Err(cause) => return Err(self.abandon(cause, rewrites, &added_keys)),
        };

        let serving = Serving::new(process, self.wake.clone());
        let replaced = self.current.replace(Serving { is_surveyed: true, withheld: goal.down.clone(), ..serving });
        if let Some(replaced) = replaced {
            if let Some(old) = &mut legacy.session
                && amend_maps(old, &mut session, &maps, &self.files).await.is_err()
            {
                legacy.session = None;
            }
            // Until it is in the scope, a restart of the agent's unit would end it, so the old one must still serve.
            self.enclose(goal.lb, false).await.unwrap_or_else(|cause| warn!("{cause:#}"));
            if legacy.is_hung {
                // It would keep its share of new connections without ever accepting them.
                replaced.process.kill().await.unwrap_or_else(|cause| warn!("{cause:#}"));
            } else {
                self.drain(replaced, legacy.session).await;
            }
        }

        (self.doubt, self.is_bereaved) = (None, false);
        if let Some(inherited) = self.files.config().filter(|_| self.is_inherited()) {
            let ended = self.files.end_inheritance(Layout::parse(inherited).frontends());
            ended.unwrap_or_else(|cause| warn!("{cause:#}"));
        }
        self.files.commit(config.clone())?;
        self.files.keep_only(STICKY_DIR, |name| maps.iter().any(|map| map.file.rsplit('/').next() == Some(name)))
    }

    async fn interview(&mut self) -> Legacy {
        let asked = async {
            let mut session = self.session().await?;
            // It must outlast the start of the new process.
            session.ask("set timeout cli 600").await?;
            let stats = Stats::parse(&session.ask(stats::OF_LISTENERS_AND_SERVERS).await?);
            Ok((carry::read_stick_tables(&mut session).await?, stats, session))
        };
        match asked.await {
            Ok((tables, stats, session)) => {
                self.note_servers(stats.servers);
                Legacy { session: Some(session), tables, is_hung: false }
            }
            Err(RuntimeError::Silent) => Legacy { is_hung: self.ask("show info").await.is_err(), ..Legacy::default() },
            Err(_) => Legacy::default(),
        }
    }

    /// Writes what the new process reads. A respawn needs nothing new, so it goes ahead on a full disk.
    fn prepare<'a>(
        &self,
        goal: &Goal<'a>,
        legacy: &Legacy,
        rewrites: bool,
        added_keys: &mut Vec<PathBuf>,
    ) -> Result<Vec<StickyMap<'a>>> {
        let (files, config) = (&self.files, &goal.rendered.config);
        let unless_respawning =
            |written: Result<()>| written.or_else(|cause| self.current.as_ref().map_or(Ok(()), |_| Err(cause)));
        files.make_jail()?;
        if rewrites {
            files.stage(config)?;
        } else {
            unless_respawning(files.stage(""))?;
        }
        files.add_keys(&goal.rendered.files, added_keys)?;

        let old = Layout::parse(files.config().unwrap_or_default());
        let states = carry::server_states(&old, &Layout::parse(config), &self.servers, goal.down);
        // A stale one would revive old ports.
        unless_respawning(
            files.provide(STATE_FILE, &states).inspect_err(|_| drop(fs::remove_file(files.path(STATE_FILE)))),
        )?;

        let mut maps = Vec::new();
        for pool in goal.lb.pools.iter().filter(|pool| carry::has_stick_table(pool)) {
            let file = format!("{STICKY_DIR}/{}.map", pool.id);
            let earlier = fs::read_to_string(files.path(&file)).unwrap_or_default();
            let content = legacy.tables.get(&*pool.id).unwrap_or(&StickTable::default()).map(&earlier, pool);
            unless_respawning(files.make_directory(STICKY_DIR, 0o700).and_then(|()| files.provide(&file, &content)))?;
            maps.push(StickyMap { pool, file, content });
        }
        if rewrites {
            files.exchange()?;
        }
        Ok(maps)
    }

    /// Puts the files back as the serving process has them.
    fn abandon(&mut self, cause: anyhow::Error, was_exchanged: bool, added_keys: &[PathBuf]) -> anyhow::Error {
        let mut undo = || {
            if was_exchanged {
                self.files.roll_back()?;
            }
            added_keys.iter().try_for_each(|path| remove_if_present(path))?;
            if self.doubt.is_none() || self.current.is_none() {
                self.files.unstage()?;
            }
            match &self.current {
                Some(serving) => self.files.restore(serving.process.pid()).map(drop),
                None => remove_if_present(&self.files.path(PID)),
            }
        };
        undo().unwrap_or_else(|failure| warn!("{failure:#}"));
        cause
    }

    /// Returns once the new process answers, which it does only from its jail and without root.
    async fn start(&self, goal: &Goal<'_>, takes_sockets: bool) -> Result<(Process, Session)> {
        let mut command = self.haproxy();
        command.arg("-p").arg(self.files.path(PID)).arg("-D");
        if takes_sockets {
            command.args(["-x", STATS_SOCKET]);
        }
        let witness = self.files.pending();
        let launcher = goal.namespace.run(move || Launcher::spawn(command, witness)).await?;
        let (status, output) = launcher.finish().await.context("cannot start haproxy")?;
        if !status.success() {
            return Err(self.diagnose(alerts(&output).unwrap_or_else(|| status.to_string())).await);
        }
        if !output.is_empty() {
            debug!("haproxy says: {}", output.trim_end());
        }

        let process = self.find_started()?.context("haproxy died as it started")?;
        let socket = Socket { patience: FIRST_ANSWER, ..self.socket() };
        // Neither arm has an effect to cancel.
        let answered = tokio::select! {
            session = socket.open_with(process.pid()) => session.map_err(anyhow::Error::from),
            () = process.exited() => Err(anyhow!("it died")),
        };
        match answered {
            Ok(session) => Ok((process, session)),
            Err(cause) => {
                process.kill().await?;
                bail!("haproxy failed as it started: {cause}")
            }
        }
    }

    fn haproxy(&self) -> Command {
        let mut command = Command::new(&self.host.binary);
        command.current_dir(self.files.directory()).arg("-f").arg(self.files.path(CONFIG));
        command
    }

    /// A failed start may be the host's fault, such as a missing address, and pass. Only a check can tell.
    async fn diagnose(&self, complaint: String) -> anyhow::Error {
        let mut command = self.haproxy();
        command.arg("-c");
        match async { Launcher::spawn(command, None)?.finish().await }.await {
            Ok((status, output)) if status.code() == Some(1) => Rejected(alerts(&output).unwrap_or(complaint)).into(),
            _ => anyhow!("cannot start haproxy: {complaint}"),
        }
    }

    fn find_started(&self) -> Result<Option<Process>> {
        if let Some(pid) = self.files.recorded_pid() {
            return Ok(Process::open(pid)?);
        }
        // On a full disk haproxy leaves the pid file empty.
        let known = self.current.iter().map(|s| &s.process).chain(self.draining.iter().map(|d| &d.process));
        let known: Vec<_> = known.map(|process| process.pid()).collect();
        let newest = host::find_again(self.files.directory())?.pop();
        Ok(newest.map(|newest| newest.open()).transpose()?.flatten().filter(|process| !known.contains(&process.pid())))
    }
}

struct StickyMap<'a> {
    pool: &'a Pool,
    /// As the configuration names it.
    file: String,
    content: String,
}

/// Passes on the clients that the old process met while the new one was starting.
async fn amend_maps(
    old: &mut Session,
    new: &mut Session,
    maps: &[StickyMap<'_>],
    files: &Files,
) -> Result<(), RuntimeError> {
    if maps.is_empty() {
        return Ok(());
    }
    let tables = carry::read_stick_tables(old).await?;
    for StickyMap { pool, file, content } in maps {
        let Some(table) = tables.get(&*pool.id) else { continue };
        let commands = table.amendments(file, content, pool);
        for command in &commands {
            new.ask(command).await?;
        }
        if !commands.is_empty() {
            files.provide(file, &table.map(content, pool)).unwrap_or_else(|cause| warn!("{cause:#}"));
        }
    }
    Ok(())
}

/// haproxy's alerts on one line, without their prefixes.
fn alerts(output: &str) -> Option<String> {
    let alerts = output.lines().filter(|line| line.starts_with("[ALERT]"));
    let alerts =
        alerts.map(|line| line.split_once(") : ").map_or(line, |(_, text)| text).trim_start_matches("config : "));
    let summaries = ["Error(s) found in", "Fatal errors found"];
    let causes: Vec<_> =
        alerts.filter(|text| !summaries.iter().any(|summary| text.starts_with(summary))).take(3).collect();
    (!causes.is_empty()).then(|| causes.join(" "))
}
