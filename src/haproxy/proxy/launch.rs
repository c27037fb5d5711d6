//! Starting a process, and handing over to it from the one that serves.
//!
//! The agent signals the old process itself, once the new one answers. With `-sf`, a new process that cannot bind
//! would pause the old one's listeners while it tried again, and one that failed late would leave nothing serving.

use std::collections::BTreeMap;
use std::fs;
use std::path::PathBuf;
use std::process::Command;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use tokio::task::spawn_blocking;
use tracing::{debug, warn};

use super::files::{CONFIG, Files, PID};
use super::{Goal, Proxy, Rejected};
use crate::haproxy::carry::{self, StickTable};
use crate::haproxy::config::names::{STATE_FILE, STICKY_DIR, sticky_map};
use crate::haproxy::config::{Rendered, alerts};
use crate::haproxy::layout::Layout;
use crate::haproxy::runtime::{RuntimeError, Session, Socket};
use crate::haproxy::sharing::table_entries;
use crate::model::{LoadBalancer, Pool};
use crate::store::{create_directory, remove_if_present};
use crate::supervise::{Process, launch};

/// A process that has just started may still be busy, with thousands of servers or on a crowded host.
const FIRST_ANSWER: Duration = Duration::from_secs(60);

/// What the serving process hands to its successor.
#[derive(Default)]
struct Handover {
    session: Option<Session>,
    tables: BTreeMap<String, StickTable>,
    is_hung: bool,
}

impl Proxy {
    pub(super) async fn launch(&mut self, goal: Goal<'_>, rendered: &Rendered) -> Result<()> {
        let config = &rendered.config;
        let mut handover = self.read_handover(goal.lb).await;
        let mut added_files = Vec::new();
        let rewrites = !self.files.holds(config);

        // A process that has never answered may have members in service, and nothing says which.
        let seen = (self.serving().is_none() || handover.session.is_some() || !self.servers.is_empty())
            .then_some(&self.servers[..]);
        let states = carry::server_states(&Layout::parse(config), seen, |it| self.newcomers.contains(it), goal.down);
        let (succession, is_in_doubt) = (self.succession(config, goal.down), self.doubt.is_some());

        let maps = match self.prepare(goal, rendered, &states.file, &handover, rewrites, &mut added_files) {
            Ok(maps) => maps,
            Err(cause) => return Err(self.abandon(cause, false, &added_files)),
        };
        // A socket whose file has gone would be handed over like the rest, and stay out of reach.
        let takes_sockets = !self.is_inherited() && !self.files.lacks_a_socket();
        let sockets_from = handover.session.as_ref().map(|session| session.socket).filter(|_| takes_sockets);
        let (process, mut session) = match self.start(goal, sockets_from).await {
            Ok(started) => started,
            Err(cause) => return Err(self.abandon(cause, rewrites, &added_files)),
        };

        let replaced = self
            .supervisor
            .replace(process, |new| (new.is_known, new.is_new, new.withheld) = (true, true, goal.down.clone()));
        self.welcome(states.joining);
        self.resume_streaks(states.streaks);
        let mut is_corrected = false;
        if let Some(replaced) = replaced {
            if let Some(old) = &mut handover.session
                && amend_maps(old, &mut session, &maps, &self.files).await.is_err()
            {
                handover.session = None;
            }
            // Until it is in the scope, a restart of the agent's unit would end it, so the old one must still serve.
            self.enclose(goal.lb, false).await.unwrap_or_else(|cause| warn!("{cause:#}"));
            if handover.is_hung {
                // It would keep its share of new connections without ever accepting them.
                replaced.kill().await.unwrap_or_else(|cause| warn!("{cause:#}"));
            } else {
                is_corrected = self.drain(replaced, handover.session, &succession).await;
            }
            if goal.duty.is_some_and(|duty| duty.has_vips) {
                self.share_clients(&mut session, &maps, config).await.unwrap_or_else(|cause| warn!("{cause}"));
            }
        }

        self.doubt = None;
        self.close_replaced();
        if let Some(inherited) = self.files.config().filter(|_| self.is_inherited()) {
            let ended = self.files.end_inheritance(Layout::parse(inherited).frontends());
            ended.unwrap_or_else(|cause| warn!("{cause:#}"));
        }
        self.files.commit(config.clone())?;
        let of_newest = (is_corrected && !is_in_doubt).then_some(&succession.outdated_if_corrected);
        self.retire((!is_in_doubt).then_some(&succession.outdated), of_newest).await;
        self.files.keep_only(STICKY_DIR, |name| maps.iter().any(|map| map.file.rsplit('/').next() == Some(name)))
    }

    /// Only the active instance knows better than its peers where a client belongs.
    async fn share_clients(&self, new: &mut Session, maps: &[StickyMap<'_>], config: &str) -> Result<(), RuntimeError> {
        let layout = Layout::parse(config);
        for StickyMap { pool, file, .. } in maps {
            let map = fs::read_to_string(self.files.path(file)).unwrap_or_default();
            new.tell(&table_entries(&map, pool, &layout)).await?;
        }
        Ok(())
    }

    async fn read_handover(&mut self, lb: &LoadBalancer) -> Handover {
        let asked = async {
            let mut session = self.session().await?;
            // It must outlast the start of the new process.
            session.ask("set timeout cli 600").await?;
            let servers = self.last_verdicts(&mut session, lb).await?;
            Ok((
                carry::read_stick_tables(&mut session, self.files.config().unwrap_or_default()).await?,
                servers,
                session,
            ))
        };
        match asked.await {
            Ok((tables, servers, session)) => {
                self.note_servers(servers);
                Handover { session: Some(session), tables, is_hung: false }
            }
            Err(RuntimeError::Silent) => {
                let is_hung = self.ask("show info").await.is_err() && self.excuse().is_none();
                Handover { is_hung, ..Handover::default() }
            }
            Err(_) => Handover::default(),
        }
    }

    /// Writes what the new process reads. A respawn needs nothing new, so it goes ahead on a full disk.
    fn prepare<'a>(
        &self,
        goal: Goal<'a>,
        rendered: &Rendered,
        states: &str,
        handover: &Handover,
        rewrites: bool,
        added_files: &mut Vec<PathBuf>,
    ) -> Result<Vec<StickyMap<'a>>> {
        let (files, config) = (&self.files, &rendered.config);
        let unless_respawning =
            |written: Result<()>| written.or_else(|cause| self.serving().map_or(Ok(()), |_| Err(cause)));
        files.make_jail()?;
        if rewrites {
            files.stage(config)?;
        } else {
            unless_respawning(files.stage(""))?;
        }
        files.add_attachments(&rendered.files, added_files)?;

        // A stale one would revive old ports.
        unless_respawning(
            files.provide(STATE_FILE, states).inspect_err(|_| drop(fs::remove_file(files.path(STATE_FILE)))),
        )?;

        let mut maps = Vec::new();
        for pool in goal.lb.pools.iter().filter(|pool| carry::has_stick_table(pool)) {
            let file = sticky_map(&pool.id);
            let earlier = fs::read_to_string(files.path(&file)).unwrap_or_default();
            let content = handover.tables.get(&*pool.id).unwrap_or(&StickTable::default()).map(&earlier, pool);
            let made = create_directory(&files.path(STICKY_DIR), 0o700);
            unless_respawning(made.and_then(|()| files.provide(&file, &content)))?;
            maps.push(StickyMap { pool, file, earlier, content });
        }
        if rewrites {
            files.exchange()?;
        }
        Ok(maps)
    }

    /// Puts the files back as the serving process has them.
    fn abandon(&mut self, cause: anyhow::Error, was_exchanged: bool, added_files: &[PathBuf]) -> anyhow::Error {
        let mut undo = || {
            if was_exchanged {
                self.files.roll_back()?;
            }
            added_files.iter().try_for_each(|path| remove_if_present(path))?;
            if self.doubt.is_none() || self.serving().is_none() {
                self.files.unstage()?;
            }
            match self.serving() {
                Some(serving) => self.files.restore(serving.process.pid()).map(drop),
                None => remove_if_present(&self.files.path(PID)),
            }
        };
        undo().unwrap_or_else(|failure| warn!("{failure:#}"));
        cause
    }

    /// Returns once the new process answers, which it does only from its jail and without root.
    async fn start(&self, goal: Goal<'_>, sockets_from: Option<&str>) -> Result<(Process, Session)> {
        let mut command = self.haproxy();
        command.arg("-p").arg(self.files.path(PID)).arg("-D");
        if let Some(socket) = sockets_from {
            command.args(["-x", socket]);
        }
        let (witness, lifeline) = (self.files.pending(), goal.lifeline().cloned());
        let launched = goal.namespace.run(move || launch(&command, witness, lifeline.as_deref())).await;
        let (status, output) = launched.context("cannot start haproxy")?;
        if !status.success() {
            return Err(self.diagnose(alerts(&output).unwrap_or_else(|| status.to_string())).await);
        }
        if !output.is_empty() {
            debug!("haproxy says: {}", output.trim_end());
        }

        let socket = Socket { patience: FIRST_ANSWER, ..self.socket() };
        let known: Vec<_> = self.processes().iter().map(|process| process.pid()).collect();
        let answers = |pid| async move { Ok(socket.open_with(pid).await?) };
        self.supervisor.await_start(self.files.recorded_pid(), &known, answers).await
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
        match spawn_blocking(move || launch(&command, None, None)).await {
            Ok(Ok((status, output))) if status.code() == Some(1) => {
                Rejected(alerts(&output).unwrap_or(complaint)).into()
            }
            _ => anyhow!("cannot start haproxy: {complaint}"),
        }
    }
}

struct StickyMap<'a> {
    pool: &'a Pool,
    /// As the configuration names it.
    file: String,
    /// What the old process has loaded, and what the new one has.
    earlier: String,
    content: String,
}

/// Passes on the clients that the old process met while the new one was starting, and keeps its own for it.
async fn amend_maps(
    old: &mut Session,
    new: &mut Session,
    maps: &[StickyMap<'_>],
    files: &Files,
) -> Result<(), RuntimeError> {
    if maps.is_empty() {
        return Ok(());
    }
    let tables = carry::read_stick_tables(old, files.config().unwrap_or_default()).await?;
    let has_clients = old.info().await?.connections > 0;
    for StickyMap { pool, file, earlier, content } in maps {
        let Some(table) = tables.get(&*pool.id) else { continue };
        let commands = table.amendments(file, content, pool);
        new.tell(&commands).await?;
        // It empties its table as it stops, and may have requests still to come.
        if has_clients {
            old.tell(&table.amendments(file, earlier, pool)).await?;
        }
        if !commands.is_empty() {
            files.provide(file, &table.map(content, pool)).unwrap_or_else(|cause| warn!("{cause:#}"));
        }
    }
    Ok(())
}
