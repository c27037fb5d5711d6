//! haproxy's checks around a change: a member that joins passes one before it gets traffic, and reloads postpone none.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use anyhow::Result;
use tokio::time::{Instant, sleep};
use tracing::debug;

use super::{Goal, Proxy};
use crate::haproxy::carry::Streaks;
use crate::haproxy::config::CHECK_SPREAD;
use crate::haproxy::config::names::pool_of;
use crate::haproxy::layout::{Layout, Target};
use crate::haproxy::live::Command;
use crate::haproxy::runtime::{RuntimeError, Session};
use crate::haproxy::stats::{self, FirstCheck, ServerStats, State, Stats};
use crate::model::{Id, LoadBalancer, Member, Pool};
use crate::task::{Task, spawn_owned};

/// How long a change waits for a verdict that no traffic depends on.
const BRIEFLY: Duration = Duration::from_secs(1);
/// The same for one that it does.
const AT_MOST: Duration = Duration::from_secs(30);
/// How the id of a pool's copy begins.
const REHEARSAL: &str = "rehearsal-";

/// The servers that have passed no check since they joined. One is enough for them, even after a failure, because a
/// new port may be wired late.
#[derive(Default)]
pub struct Newcomers {
    servers: BTreeSet<Target>,
    /// When the last one joined, and the task that has them looked at more often for a while.
    watch: Option<(Instant, Task)>,
}

impl Newcomers {
    pub fn is_empty(&self) -> bool {
        self.servers.is_empty()
    }

    pub fn contains(&self, server: &ServerStats) -> bool {
        !self.is_empty() && self.servers.contains(&server.target())
    }

    pub fn is_untried(&self, server: &ServerStats) -> bool {
        self.contains(server) && server.state == State::Down && server.last_check.is_none()
    }
}

impl Proxy {
    pub(super) fn welcome(&mut self, joined: BTreeSet<Target>) {
        if joined.is_empty() {
            return;
        }
        self.newcomers.servers.extend(joined);
        self.newcomers.watch = Some((Instant::now(), self.remind_every(Duration::from_secs(1))));
    }

    /// Finds the servers that the last agent held back, and did not live to admit.
    pub(super) fn adopt_newcomers(&mut self) {
        let may_be_new = |server: &&ServerStats| {
            server.first_check != FirstCheck::Done || self.doubt.is_some() || is_rehearsal(&server.backend)
        };
        let down = self.servers.iter().filter(|server| server.state == State::Down && server.streak.is_some());
        self.welcome(down.filter(may_be_new).map(ServerStats::target).collect());
    }

    pub(super) fn resume_streaks(&mut self, streaks: Streaks) {
        // Checks are a second apart at least, and one that ends a streak must be seen.
        let reminders = (!streaks.is_empty()).then(|| self.remind_every(Duration::from_millis(500)));
        if let Some(serving) = self.serving_state() {
            (serving.streaks, serving.reminders) = (streaks, reminders);
        }
    }

    fn remind_every(&self, pause: Duration) -> Task {
        let (wake, began) = (self.wake.clone(), Instant::now());
        spawn_owned(async move {
            while began.elapsed() < AT_MOST {
                sleep(pause).await;
                wake();
            }
        })
    }

    /// Gives the verdicts that haproxy would have reached but for a reload, as of the last reading.
    pub(super) async fn complete_streaks(&mut self) {
        for index in 0..self.servers.len() {
            if self.servers[index].is_due_to_turn() {
                self.turn(index).await;
            }
        }
    }

    /// Takes a server that is up out, or one that is down in.
    async fn turn(&mut self, index: usize) -> bool {
        let (command, state) = match &self.servers[index] {
            up if up.state == State::Up => (Command::HoldBack(up.target()), State::Down),
            down => (Command::Admit(down.target()), State::Up),
        };
        let has_turned = self.ask(&command.to_string()).await.is_ok_and(|reply| command.succeeded(&reply));
        if has_turned {
            let server = &mut self.servers[index];
            server.state = state;
            server.streak.iter_mut().for_each(|streak| streak.length = 0);
        }
        has_turned
    }

    /// The servers whose first check has not begun although it was due.
    pub(super) async fn checks_not_begun(&self, session: &mut Session) -> Result<BTreeSet<Target>, RuntimeError> {
        sleep(CHECK_SPREAD + Duration::from_millis(2)).await;
        // The first answer may have come before haproxy looked at its timers.
        session.info().await?;
        let Stats { servers, .. } = Stats::parse(&session.ask(stats::OF_EVERYTHING).await?);
        Ok(servers
            .iter()
            .filter(|server| server.first_check == FirstCheck::NotBegun)
            .map(ServerStats::target)
            .collect())
    }

    /// Lets in the newcomers that have passed a check, as of the last reading.
    pub(super) async fn admit_newcomers(&mut self) {
        if self.newcomers.is_empty() {
            return;
        }
        let mut waiting = BTreeSet::new();
        for index in 0..self.servers.len() {
            let server = &self.servers[index];
            if server.state != State::Down || !self.newcomers.contains(server) {
                continue;
            }
            if !(server.has_passed && self.turn(index).await) {
                waiting.insert(self.servers[index].target());
            }
        }
        self.newcomers.watch.take_if(|_| waiting.is_empty());
        self.newcomers.servers = waiting;
    }

    /// Waits briefly for the newcomers' first checks, so that those that are well serve when the change is reported.
    pub async fn await_first_checks(&mut self) -> bool {
        let is_due = self.newcomers.watch.as_ref().is_some_and(|(joined, _)| joined.elapsed() < BRIEFLY);
        if is_due {
            self.await_verdicts(None).await;
        }
        is_due
    }

    /// Waits longer for the newcomers of a backend that would otherwise lose its last server to the `coming` layout.
    pub(super) async fn await_verdicts(&mut self, coming: Option<&Layout<'_>>) {
        let mut pause = Duration::from_millis(2);
        while let Some(waited) = self.newcomers.watch.as_ref().map(|(joined, _)| joined.elapsed()) {
            if self.read_servers().await.is_err() {
                return;
            }
            let stays = |server: &&ServerStats| {
                let wanted = coming.and_then(|layout| layout.servers.get(&server.target()));
                wanted.is_some_and(|it| !it.disabled && it.weight > 0 && !it.has("backup"))
            };
            let up = || self.servers.iter().filter(|server| server.state == State::Up);
            let serving: BTreeSet<_> = up().map(|server| &server.backend).collect();
            let served: BTreeSet<_> = up().filter(stays).map(|server| &server.backend).collect();
            let is_awaited = |server: &ServerStats| {
                let is_at_stake = serving.contains(&server.backend) || is_rehearsal(&server.backend);
                let is_needed = coming.is_some() && is_at_stake && !served.contains(&server.backend);
                let patience = if is_needed && server.first_check == FirstCheck::UnderWay { AT_MOST } else { BRIEFLY };
                self.newcomers.is_untried(server) && waited < patience
            };
            if !self.servers.iter().any(is_awaited) {
                return;
            }
            sleep(pause).await;
            pause = (pause * 3 / 2).min(Duration::from_millis(50));
        }
    }

    /// A new process would have no member for a pool until a first check had passed, although the listener serves now.
    /// Gives the earlier model with a copy of each such pool that no listener uses, to make those checks beforehand.
    pub(super) fn rehearsal(&self, goal: Goal<'_>) -> Result<Option<LoadBalancer>> {
        let Some(earlier) = goal.earlier else { return Ok(None) };
        let seen = stats::by_member(&self.servers);
        let state = |member: &Member| seen.find(&member.id, member.endpoint()).map(|server| server.state);
        let up = self.servers.iter().filter(|server| server.state == State::Up);
        let alive: BTreeSet<&str> = up.map(|server| pool_of(&server.backend)).collect();
        let serving = earlier.open_listeners().filter(|it| it.pool_ids().any(|pool| alive.contains(&**pool)));
        let ports: BTreeSet<_> = serving.map(|listener| listener.port).collect();
        let listeners = goal.lb.open_listeners().filter(|listener| ports.contains(&listener.port));
        let in_use: BTreeSet<&Id> = listeners.flat_map(|listener| listener.pool_ids()).collect();
        let would_be_empty = |pool: &&Pool| {
            let usable = || pool.members.iter().filter(|it| it.admin_state_up && it.weight > 0);
            let has_primary = usable().any(|member| !member.backup);
            let states = || usable().filter(|member| member.backup != has_primary).map(state);
            (pool.admin_state_up && pool.monitor_of_haproxy().is_some() && in_use.contains(&pool.id))
                && states().any(|state| state.is_none())
                && states().all(|state| state != Some(State::Up))
        };
        let mut copies = Vec::new();
        for pool in goal.lb.pools.iter().filter(would_be_empty) {
            let id = format!("{REHEARSAL}{}", hex::encode(&crate::digest::sha256(pool.id.as_bytes())[..8])).parse()?;
            copies.push(Pool { id, persistence: None, ..pool.clone() });
        }
        Ok((!copies.is_empty())
            .then(|| LoadBalancer { pools: [&earlier.pools[..], &copies].concat(), ..earlier.clone() }))
    }

    /// Reads the servers for a reload. That abandons the checks in progress, so reloads in a row could keep a slow one
    /// from ever ending. Once they have for a monitor's whole delay, this waits for it.
    pub(super) async fn last_verdicts(
        &mut self,
        session: &mut Session,
        lb: &LoadBalancer,
    ) -> Result<Vec<ServerStats>, RuntimeError> {
        let delays: BTreeMap<&str, Duration> = (lb.pools.iter())
            .filter_map(|pool| Some((&*pool.id, Duration::from_secs(pool.monitor_of_haproxy()?.delay.into()))))
            .collect();
        let members: BTreeSet<&str> = lb.members().filter(|it| it.admin_state_up).map(|it| &*it.id).collect();
        let (began, postponed) = (Instant::now(), self.checks_postponed.get_or_insert_with(Instant::now).elapsed());
        loop {
            let Stats { servers, .. } = Stats::parse(&session.ask(stats::OF_EVERYTHING).await?);
            let is_unfinished = |it: &&ServerStats| {
                it.streak.is_some() && it.state != State::Maintenance && it.first_check != FirstCheck::Done
            };
            let unfinished = servers.iter().filter(is_unfinished).filter(|it| members.contains(&*it.name));
            let unfinished: Vec<_> =
                unfinished.filter_map(|it| Some((it, *delays.get(pool_of(&it.backend))?))).collect();
            // A dead member often never answers, and has no traffic to lose.
            let patience = |server: &ServerStats| if server.state == State::Up { AT_MOST * 2 } else { BRIEFLY };
            if !unfinished.iter().any(|(server, delay)| postponed >= *delay && began.elapsed() < patience(server)) {
                if unfinished.iter().all(|(_, delay)| postponed >= *delay) {
                    self.checks_postponed = None;
                }
                return Ok(servers);
            }
            debug!("the reload waits for a check that is overdue");
            sleep(Duration::from_millis(20)).await;
        }
    }
}

fn is_rehearsal(backend: &str) -> bool {
    backend.starts_with(REHEARSAL)
}
