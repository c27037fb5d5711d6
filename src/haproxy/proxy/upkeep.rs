//! What happens between changes: reading statistics, replacing what has died or hangs, and repairing files.

use std::collections::{BTreeMap, BTreeSet};
use std::net::SocketAddr;
use std::time::Duration;

use anyhow::Result;
use tracing::{debug, info, warn};

use super::draining::Draining;
use super::{
    Excuse, Goal, NO_DESCRIPTORS, Observation, Proxy, Serving, Tended, access_log, draining, is_needed, sockets,
};
use crate::haproxy::config::names::{ACCESS_LOG_SOCKET, JAIL};
use crate::haproxy::layout::{Layout, Server};
use crate::haproxy::runtime::RuntimeError;
use crate::haproxy::stats::{self, ServerStats, State, Stats};
use crate::model::{Counters, Id, ListenerProtocol, LoadBalancer, Member, MemberHealth, Method, Pool, PoolProtocol};
use crate::net::Namespace;
use crate::store::{Reading, remove_if_present};
use crate::supervise::Supervised;

/// One silence may be the agent's own, as when the whole machine was paused.
const SILENCES_OF_A_HUNG_PROCESS: u8 = 2;

impl Proxy {
    /// Keeps the last good model served. With nothing wrong it makes a few system calls and asks haproxy nothing.
    pub async fn tend(&mut self, goal: Goal<'_>) -> Result<Tended> {
        let Goal { lb, namespace, down, .. } = goal;
        self.catch_up(namespace).await?;
        self.end_if_hung().await?;
        self.return_home_if_possible().await?;
        if !self.draining.is_empty() {
            Box::pin(self.bound_draining(lb)).await;
        }
        if !is_needed(lb, goal.peering()) {
            return Ok(Tended::default());
        }
        goal.lifeline().inspect(|lifeline| self.check_lifeline(lifeline));
        let Some(Supervised { process, state, .. }) = self.serving() else { return Box::pin(self.respawn(goal)).await };
        let (pid, has_retired, probes_differ) = (process.pid(), !state.retired.is_empty(), state.withheld != *down);
        let look = self.files.unless_in_order(pid);
        if look.is_some() && !self.is_inherited() && !self.files.path(JAIL).exists() {
            self.doubt.get_or_insert("haproxy's jail was deleted");
        } else if look.is_some() && self.files.lacks_a_socket() {
            self.doubt.get_or_insert("haproxy's socket was deleted");
        }

        let mut repaired = self.files.lacks_an_attachment();
        if repaired || probes_differ || self.doubt.is_some() || self.files.config().is_none() {
            if let Some(reason) = Box::pin(self.converge(goal, None)).await?.reason {
                warn!("reloaded haproxy: {reason}");
                repaired = true;
            }
        } else if let Some(look) = look {
            repaired = self.files.restore(pid)?;
            if repaired { warn!("restored haproxy's files") } else { self.files.note_in_order(look) }
        }
        if has_retired && self.host.capabilities.dynamic_servers() {
            let deleted = Box::pin(async { self.delete_retired(&mut self.session().await?).await }).await;
            deleted.unwrap_or_else(|cause| debug!("{cause}"));
        }
        self.grow(goal).await?;
        self.relay_access_log(lb)?;
        self.listen_for_verdicts(lb);
        self.enclose(lb, true).await?;
        Ok(Tended { respawned: false, repaired })
    }

    /// What cannot be read keeps its last value. `failed` are the members that have failed the agent's probes.
    pub async fn observe(&mut self, lb: &LoadBalancer, failed: &[Id]) -> Observation {
        let mut readings = Vec::new();
        if let Ok(listeners) = self.read_servers().await {
            readings = self.serving().map_or(readings, |s| draining::readings(&s.process, listeners));
            if lb.pools.iter().any(Pool::closes_connections) {
                Box::pin(self.close_unwanted(lb, failed)).await;
            }
        }
        readings.append(&mut self.last_readings);
        for draining in &self.draining {
            readings.extend(draining.readings());
        }

        // A pool that listeners share may have several backends, each with all its members.
        let mut members = BTreeMap::<Id, MemberHealth>::new();
        for server in &self.servers {
            if let Ok(id) = server.name.parse() {
                let member = members.entry(id).or_default();
                member.down |= server.state == State::Down;
                member.is_untried |= self.newcomers.is_untried(server);
                member.traffic += server.traffic;
                (member.falls, member.seconds_since_change) =
                    (member.falls.max(server.falls), server.seconds_since_change);
                member.last_check = member.last_check.take().or_else(|| server.last_check.clone());
            }
        }
        let mut observation = Observation { readings, members };
        if self.draining.iter().any(Draining::is_busy) {
            Box::pin(self.add_draining_connections(lb, &mut observation))
                .await
                .unwrap_or_else(|cause| debug!("{cause}"));
        }
        observation
    }

    /// The connections that any process has to these members now, whether or not they are still in a pool.
    pub async fn connections_to(&mut self, namespace: &Namespace, members: &BTreeSet<SocketAddr>) -> Result<u64> {
        self.catch_up(namespace).await?;
        let mut unasked: Vec<_> = self.draining.iter().map(|old| old.process().clone()).collect();
        let mut open = 0;
        if let Some(serving) = self.serving().map(|serving| serving.process.clone()) {
            // Its sockets would include checks, and connections that only wait to be reused.
            let Stats { servers, .. } = self.read_stats().await?;
            if servers.iter().all(|server| server.endpoint.is_some()) {
                let theirs = servers.iter().filter(|server| server.endpoint.is_some_and(|at| members.contains(&at)));
                open = theirs.map(|server| server.traffic.active_connections).fold(0, u64::saturating_add);
            } else {
                unasked.push(serving);
            }
        }
        let by_peer = sockets::connections(unasked, members.iter().copied()).await?.by_peer;
        Ok(by_peer.into_values().fold(open, u64::saturating_add))
    }

    /// A replaced process cannot always be asked, but its sockets can be counted.
    async fn add_draining_connections(&self, lb: &LoadBalancer, observation: &mut Observation) -> Result<()> {
        let pools = || lb.pools.iter().filter(|pool| pool.protocol != PoolProtocol::Udp);
        let members = || pools().flat_map(|pool| &pool.members);
        let processes = self.draining.iter().map(|old| old.process().clone()).collect();
        let open = sockets::connections(processes, members().map(Member::endpoint)).await?;
        for member in members() {
            let count = open.by_peer.get(&member.endpoint()).copied().unwrap_or(0);
            observation.members.entry(member.id.clone()).or_default().traffic.active_connections += count;
        }
        for listener in lb.listeners.iter().filter(|listener| listener.protocol != ListenerProtocol::Udp) {
            observation.readings.extend(open.by_port.get(&listener.port.get()).map(|&active_connections| Reading {
                meter: "draining".to_owned(),
                listener: listener.id.clone(),
                counters: Counters { active_connections, ..Counters::default() },
            }));
        }
        Ok(())
    }

    /// Learns what has happened to the processes since the last call, or under the last agent.
    pub(super) async fn catch_up(&mut self, namespace: &Namespace) -> Result<()> {
        self.finish_adoption(Some(namespace)).await?;
        self.reap();
        let Some(serving) = self.serving() else { return Ok(()) };
        if serving.state.namespace != Some(namespace.identity()) {
            // The ports have left that namespace, so its connections are beyond saving.
            warn!("ending haproxy {}, which is not in {} any more", serving.process.pid(), namespace.name());
            self.kill_all().await?;
        } else if !serving.state.is_known && serving.state.silences == 0 {
            Box::pin(self.read_adopted()).await;
        }
        Ok(())
    }

    /// Reads from an adopted process what its file does not show.
    async fn read_adopted(&mut self) {
        let Some(pid) = self.serving().map(|serving| serving.process.pid()) else { return };
        // The process that served may have died with the agent, which makes a draining one the newest.
        let asked = async { self.socket().open_with(pid).await?.ask(stats::OF_EVERYTHING).await }.await;
        let Ok(Stats { servers, .. }) = self.note_answer(asked).map(|csv| Stats::parse(&csv)) else { return };
        let Some(Supervised { state: serving, .. }) = &mut self.supervisor.current else { return };
        let layout = Layout::parse(self.files.config().unwrap_or_default());
        for server in servers.iter().filter(|server| server.state == State::Maintenance) {
            let target = server.target();
            match layout.servers.get(&target) {
                Some(Server { disabled: true, .. }) => {}
                Some(_) => serving.withheld.extend(server.name.parse()),
                None => drop(serving.retired.insert(target, Server { disabled: true, ..Server::default() })),
            }
        }
        serving.is_known = true;
        self.note_servers(servers);
        self.adopt_newcomers();
    }

    async fn respawn(&mut self, goal: Goal<'_>) -> Result<Tended> {
        if !self.supervisor.may_respawn() {
            return Ok(Tended::default());
        }
        let started = async {
            self.take_refuge_if_need_be().await?;
            self.converge(goal, None).await
        }
        .await;
        self.start_failure = started.as_ref().err().map(|cause| format!("{cause:#}"));
        let effect = started.inspect_err(|_| self.supervisor.note_crash(Duration::ZERO))?;
        info!("started haproxy again");
        Ok(Tended { respawned: effect.method == Method::Start, repaired: false })
    }

    async fn end_if_hung(&mut self) -> Result<()> {
        if self.silences() > 0 {
            let _ = self.read_stats().await;
        }
        let must_end = self.silences() >= SILENCES_OF_A_HUNG_PROCESS && self.supervisor.respawns();
        if let Some(hung) = self.serving().filter(|_| must_end) {
            warn!("ending haproxy {}, which has stopped answering", hung.process.pid());
            hung.process.kill().await?;
            self.reap();
        }
        Ok(())
    }

    /// Acts on what the serving process shows, and gives its listeners' counters.
    pub(super) async fn read_servers(&mut self) -> Result<Vec<(Id, Counters)>, RuntimeError> {
        let stats = self.read_stats().await?;
        self.note_crowds(&stats);
        if let Some(serving) = self.serving_state() {
            serving.failures.note(&stats, serving.is_new);
        }
        self.note_servers(stats.servers);
        self.complete_streaks().await;
        self.admit_newcomers().await;
        Ok(stats.listeners)
    }

    async fn read_stats(&mut self) -> Result<Stats, RuntimeError> {
        let asked = self.ask(stats::OF_EVERYTHING).await;
        self.note_answer(asked).map(|csv| Stats::parse(&csv))
    }

    /// One command to the serving process.
    pub(super) async fn ask(&self, command: &str) -> Result<String, RuntimeError> {
        if self.serving().is_some() && self.draining.is_empty() {
            self.socket().ask(command).await
        } else {
            Box::pin(self.session()).await?.ask(command).await
        }
    }

    fn note_answer<T>(&mut self, answer: Result<T, RuntimeError>) -> Result<T, RuntimeError> {
        let excuse = if matches!(answer, Err(RuntimeError::Silent)) { self.excuse() } else { None };
        let Some(Supervised { state: serving, .. }) = &mut self.supervisor.current else { return answer };
        let is_news = match &answer {
            Ok(_) => {
                (serving.silences, serving.lacks_descriptors) = (0, false);
                false
            }
            // Its connections are sound, so it is replaced by a reload and not killed.
            Err(RuntimeError::Silent) if excuse.is_some() => {
                (serving.silences, serving.lacks_descriptors) = (0, excuse == Some(Excuse::NoDescriptors));
                let reason =
                    if serving.lacks_descriptors { NO_DESCRIPTORS } else { "readers have filled haproxy's socket" };
                self.doubt.replace(reason).is_none()
            }
            Err(RuntimeError::Silent) => {
                serving.silences = serving.silences.saturating_add(1);
                serving.silences == 1
            }
            Err(RuntimeError::Absent) => self.doubt.replace("haproxy was not listening on its socket").is_none(),
            Err(RuntimeError::Broken(_)) => false,
        };
        if is_news {
            (self.wake)();
        }
        answer
    }

    /// A new process has a member's state from the state file, but not the checks behind it.
    pub(super) fn note_servers(&mut self, mut servers: Vec<ServerStats>) {
        if let Some(Serving { streaks, reminders, .. }) = self.serving_state() {
            streaks.add_to(&mut servers);
            reminders.take_if(|_| streaks.is_empty());
        }
        if servers.iter().any(|server| server.streak.is_some() && server.last_check.is_none()) {
            let earlier: BTreeMap<_, _> = self.servers.iter().map(|server| (&server.name, server)).collect();
            for server in servers.iter_mut().filter(|server| server.streak.is_some() && server.last_check.is_none()) {
                let same =
                    earlier.get(&server.name).filter(|it| (it.state, it.endpoint) == (server.state, server.endpoint));
                server.last_check = same.and_then(|earlier| earlier.last_check.clone());
            }
        }
        servers.shrink_to_fit();
        self.servers = servers;
    }

    pub(super) fn relay_access_log(&mut self, lb: &LoadBalancer) -> Result<()> {
        let socket = || self.files.path(JAIL).join(ACCESS_LOG_SOCKET);
        if !lb.access_log {
            return self.access_log.take().map_or(Ok(()), |_| remove_if_present(&socket()));
        }
        if self.access_log.is_none() || !socket().exists() {
            self.files.make_jail()?;
            let uid = self.host.users.of(&self.id)?.uid;
            self.access_log = Some(access_log::relay(&self.id, &self.files.path(JAIL), uid)?);
        }
        Ok(())
    }
}
