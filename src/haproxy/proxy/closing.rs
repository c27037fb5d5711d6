//! Ending the connections that a pool does not want, where haproxy does not do it by itself: after the agent's probes,
//! after a change, and in replaced processes.

use std::collections::BTreeSet;
use std::net::SocketAddr;

use anyhow::{Result, ensure};
use rustix::net::connect_unspec;
use tracing::{info, warn};

use super::draining::Draining;
use super::{Proxy, sockets};
use crate::haproxy::live::Command;
use crate::haproxy::stats::{ServerStats, State};
use crate::haproxy::unwanted::{self, Unwanted};
use crate::model::{Id, LoadBalancer, Member, Pool};
use crate::net::tcp;

impl Proxy {
    /// Whether connections depend on the agent's seeing haproxy's verdicts soon. Nothing announces those.
    pub fn relays_verdicts(&self, lb: &LoadBalancer) -> bool {
        let depends = |pool: &Pool| pool.closes_connections() && pool.monitor_of_haproxy().is_some();
        self.draining.iter().any(Draining::is_busy) && lb.pools.iter().any(depends)
    }

    /// As of the last reading. `failed` are the members that have failed the agent's probes.
    pub(super) async fn close_unwanted(&self, lb: &LoadBalancer, failed: &[Id]) {
        let is_dead = |member: &Member, server: &ServerStats| match server.state {
            State::Up => false,
            State::Down => !self.newcomers.contains(server) || (server.last_check.is_some() && !server.has_passed),
            State::Maintenance => failed.contains(&member.id),
        };
        let unwanted = unwanted::find(lb, &self.servers, is_dead);
        let complain = |cause| warn!("cannot close a member's connections: {cause:#}");
        for each in unwanted.iter().filter(|it| it.server.traffic.active_connections > 0) {
            self.close_in_serving(each).await.unwrap_or_else(complain);
        }
        for old in self.draining.iter().filter(|old| old.is_busy() && !unwanted.is_empty()) {
            if let Err(cause) = close_in_replaced(old, lb, &unwanted).await
                && old.is_busy()
            {
                complain(cause);
            }
        }
    }

    async fn close_in_serving(&self, Unwanted { member, server, reason, .. }: &Unwanted<'_>) -> Result<()> {
        let command = Command::CloseConnections(server.target());
        let reply = self.ask(&command.to_string()).await?;
        ensure!(command.succeeded(&reply), "haproxy refused `{command}`: {reply}");
        info!("closed the connections to {}, for {reason}", member.endpoint());
        Ok(())
    }
}

/// A process that is stopping takes no command about its servers, so its sockets are reset behind its back.
async fn close_in_replaced(old: &Draining, lb: &LoadBalancer, unwanted: &[Unwanted<'_>]) -> Result<()> {
    let endpoints: BTreeSet<SocketAddr> = unwanted.iter().map(|it| it.member.endpoint()).collect();
    let mut open = sockets::inspect(vec![old.process().clone()], tcp::Kind::Connected, |_, all| Ok(all)).await?;
    open.retain(|(_, socket)| endpoints.contains(&socket.peer));
    if open.is_empty() {
        return Ok(());
    }
    let (pools, mut closed) = (old.pools_of_connections().await, BTreeSet::new());
    for (number, socket) in open {
        // Another pool may have the same server as a healthy member. One that has gone may only have a new name.
        let owner = pools.get(&number).and_then(|id| lb.pools.iter().find(|pool| *pool.id == **id));
        let applies =
            |it: &&Unwanted| it.member.endpoint() == socket.peer && owner.is_none_or(|own| own.id == it.pool.id);
        if let Some(Unwanted { reason, .. }) = unwanted.iter().find(applies)
            && let Some(copy) = old.process().copy_of(number)?
            && rustix::fs::fstat(&copy)?.st_ino == socket.inode
        {
            // Unlike a shutdown, this drops what is unsent, which a member that comes back must not get late.
            connect_unspec(copy)?;
            closed.insert((socket.peer, reason));
        }
    }
    for (member, reason) in closed {
        info!("closed the connections of the replaced haproxy {} to {member}, for {reason}", old.process().pid());
    }
    Ok(())
}
