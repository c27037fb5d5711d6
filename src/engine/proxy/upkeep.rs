//! What happens between changes: reading statistics, replacing what has died or hangs, and repairing files.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use anyhow::Result;
use tracing::{debug, info, warn};

use super::crashes::{Crashes, STABLE};
use super::{Observation, Proxy, Tended, access_log, draining};
use crate::haproxy::config::names::{ACCESS_LOG_SOCKET, JAIL};
use crate::haproxy::layout::{Layout, Server, Target};
use crate::haproxy::runtime::RuntimeError;
use crate::haproxy::stats::{self, ServerStats, State, Stats};
use crate::model::{Id, LoadBalancer, MemberHealth, Method};
use crate::net::Namespace;
use crate::store::remove_if_present;
use crate::supervise::{is_in_scope, scope_name};

/// One silence may be the agent's own, as when the whole machine was paused.
const SILENCES_OF_A_HUNG_PROCESS: u8 = 2;

impl Proxy {
    /// Keeps the last good model served. With nothing wrong it makes a few system calls and asks haproxy nothing.
    pub async fn tend(&mut self, lb: &LoadBalancer, namespace: &Namespace, down: &BTreeSet<Id>) -> Result<Tended> {
        self.catch_up(namespace).await?;
        self.end_if_hung().await?;
        if !lb.needs_haproxy() {
            return Ok(Tended::default());
        }
        let Some(serving) = &self.current else { return Box::pin(self.respawn(lb, namespace, down)).await };
        if self.crashes.trouble().is_some() && serving.process.age() >= STABLE {
            self.crashes = Crashes::default();
        }
        let (pid, has_retired, verdicts_changed) =
            (serving.process.pid(), !serving.retired.is_empty(), serving.withheld != *down);
        if !self.is_inherited() && !self.files.path(JAIL).exists() {
            self.doubt = Some("haproxy's jail was deleted");
        }

        let mut repaired = self.files.lacks_a_key();
        if repaired || verdicts_changed || self.doubt.is_some() || self.files.config().is_none() {
            if let Some(reason) = Box::pin(self.converge(lb, namespace, down)).await?.reason {
                warn!("reloaded haproxy: {reason}");
                repaired = true;
            }
        } else if self.files.restore(pid)? {
            warn!("restored haproxy's files");
            repaired = true;
        }
        if has_retired && self.host.capabilities.dynamic_servers() {
            let deleted = Box::pin(async { self.delete_retired(&mut self.session().await?).await }).await;
            deleted.unwrap_or_else(|cause| debug!("{cause}"));
        }
        self.relay_access_log(lb)?;
        self.enclose(lb, true).await?;
        Ok(Tended { respawned: false, repaired })
    }

    /// What cannot be read keeps its last value.
    pub async fn observe(&mut self) -> Observation {
        let mut readings = Vec::new();
        if let Ok(Stats { listeners, servers }) = self.read_stats().await {
            self.note_servers(servers);
            readings = self.current.as_ref().map_or(readings, |s| draining::readings(&s.process, listeners));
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
                member.traffic += server.traffic;
                member.last_check = member.last_check.take().or_else(|| server.last_check.clone());
            }
        }
        Observation { readings, members }
    }

    /// Learns what has happened to the processes since the last call, or under the last agent.
    pub(super) async fn catch_up(&mut self, namespace: &Namespace) -> Result<()> {
        self.recount().await?;
        self.reap();
        let Some(serving) = &self.current else { return Ok(()) };
        if serving.namespace != Some(namespace.identity()) {
            // The ports have left that namespace, so its connections are beyond saving.
            warn!("ending haproxy {}, which is not in {} any more", serving.process.pid(), namespace.name());
            self.kill_all().await?;
        } else if !serving.is_surveyed && serving.silences == 0 {
            Box::pin(self.survey()).await;
        }
        Ok(())
    }

    /// Reads from an adopted process what its file does not show.
    async fn survey(&mut self) {
        let Some(pid) = self.current.as_ref().map(|serving| serving.process.pid()) else { return };
        // The process that served may have died with the agent, which makes a draining one the newest.
        let asked = async { self.socket().open_with(pid).await?.ask(stats::OF_LISTENERS_AND_SERVERS).await }.await;
        let Ok(Stats { servers, .. }) = self.note_answer(asked).map(|csv| Stats::parse(&csv)) else { return };
        let Some(serving) = &mut self.current else { return };
        let layout = Layout::parse(self.files.config().unwrap_or_default());
        for server in servers.iter().filter(|server| server.state == State::Maintenance) {
            let target = Target { backend: server.backend.clone(), name: server.name.clone() };
            match layout.servers.get(&target) {
                Some(Server { disabled: true, .. }) => {}
                Some(_) => serving.withheld.extend(server.name.parse()),
                None => drop(serving.retired.insert(target, Server { disabled: true, ..Server::default() })),
            }
        }
        serving.is_surveyed = true;
        self.note_servers(servers);
    }

    async fn respawn(&mut self, lb: &LoadBalancer, namespace: &Namespace, down: &BTreeSet<Id>) -> Result<Tended> {
        if self.crashes.is_pausing() || (self.is_bereaved && !self.respawns()) {
            return Ok(Tended::default());
        }
        let outcome = self.converge(lb, namespace, down).await.inspect_err(|_| self.note_crash(Duration::ZERO))?;
        info!("started haproxy again");
        Ok(Tended { respawned: outcome.method == Method::Start, repaired: false })
    }

    async fn end_if_hung(&mut self) -> Result<()> {
        if self.current.as_ref().is_some_and(|serving| serving.silences > 0) {
            let _ = self.read_stats().await;
        }
        let hung = self.current.as_ref().filter(|serving| serving.silences >= SILENCES_OF_A_HUNG_PROCESS);
        if let Some(hung) = hung.filter(|_| self.respawns()) {
            warn!("ending haproxy {}, which has stopped answering", hung.process.pid());
            hung.process.kill().await?;
            self.reap();
        }
        Ok(())
    }

    async fn read_stats(&mut self) -> Result<Stats, RuntimeError> {
        let asked = self.ask(stats::OF_LISTENERS_AND_SERVERS).await;
        self.note_answer(asked).map(|csv| Stats::parse(&csv))
    }

    /// One command to the serving process.
    pub(super) async fn ask(&self, command: &str) -> Result<String, RuntimeError> {
        if self.current.is_some() && self.draining.is_empty() {
            self.socket().ask(command).await
        } else {
            Box::pin(self.session()).await?.ask(command).await
        }
    }

    fn note_answer<T>(&mut self, answer: Result<T, RuntimeError>) -> Result<T, RuntimeError> {
        let Some(serving) = &mut self.current else { return answer };
        let is_news = match &answer {
            Ok(_) => {
                serving.silences = 0;
                false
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

    /// A new process has a member's verdict from the state file, but not the words of the check behind it.
    pub(super) fn note_servers(&mut self, mut servers: Vec<ServerStats>) {
        if servers.iter().any(|server| server.health.is_some() && server.last_check.is_none()) {
            let earlier: BTreeMap<_, _> = self.servers.iter().map(|server| (&server.name, server)).collect();
            for server in servers.iter_mut().filter(|server| server.health.is_some() && server.last_check.is_none()) {
                let same = earlier.get(&server.name).filter(|earlier| earlier.state == server.state);
                server.last_check = same.and_then(|earlier| earlier.last_check.clone());
            }
        }
        self.servers = servers;
    }

    pub(super) fn relay_access_log(&mut self, lb: &LoadBalancer) -> Result<()> {
        let socket = || self.files.path(JAIL).join(ACCESS_LOG_SOCKET);
        if !lb.access_log {
            return self.access_log.take().map_or(Ok(()), |_| remove_if_present(&socket()));
        }
        if self.access_log.is_none() || !socket().exists() {
            self.files.make_jail()?;
            self.access_log =
                Some(access_log::relay(&self.id, &self.files.path(JAIL), self.host.users.of(&self.id)?.uid)?);
        }
        Ok(())
    }

    /// Under systemd, keeps the processes in the load balancer's scope. The limits of a scope that an earlier agent
    /// made are set only with `renew`, so that adoption does not wait for a call for each load balancer.
    pub(super) async fn enclose(&mut self, lb: &LoadBalancer, renew: bool) -> Result<()> {
        let (Some(systemd), Some(serving)) = (&self.host.systemd, &mut self.current) else { return Ok(()) };
        let limits = self.host.limits(lb);
        if serving.limits == Some(limits) {
            return Ok(());
        }
        let scope = scope_name(&self.id);
        if serving.limits.is_none() && !renew && is_in_scope(&serving.process, &scope) {
            return Ok(());
        }
        let description = format!("haproxy of load balancer {}", self.id);
        let draining = self.draining.iter().map(|draining| &draining.process);
        let strays = draining.filter(|process| !is_in_scope(process, &scope));
        for process in std::iter::once(&serving.process).chain(strays).collect::<Vec<_>>() {
            Box::pin(systemd.enclose(&scope, &description, process, limits)).await?;
        }
        serving.limits = Some(limits);
        Ok(())
    }
}
