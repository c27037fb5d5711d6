//! Which pools an instance can reach, and whether it hears anybody at all.

use std::collections::BTreeSet;
use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use futures_util::future::select_ok;
use tokio::net::TcpSocket;
use tokio::time::timeout;

use crate::digest::sha256;
use crate::model::{Id, LoadBalancer, Member, MemberHealth, Model, Pool, PoolProtocol, Port};
use crate::net::{self, Namespace};
use crate::small_map::SmallMap;

/// For a member to accept, after one lost request for its MAC.
pub const CONNECTING: Duration = Duration::from_millis(1500);
const ROLL_CALL: Duration = Duration::from_millis(200);
const MOST_ASKED: usize = 8;
pub const ALL_POOLS: u32 = u32::MAX;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Reach {
    /// It has members, and reaches none.
    pub is_blind: bool,
    /// Each pool in which it reaches none sets one of 24 bits.
    pub lost_pools: u32,
    /// It has tried every pool that has no monitor.
    pub is_thorough: bool,
}

impl Reach {
    /// Pools are compared only where both instances have the same.
    pub fn falls_short_of(self, other: Self, has_same_pools: bool) -> bool {
        (self.is_blind && !other.is_blind) || (has_same_pools && self.lost_pools & !other.lost_pools != 0)
    }

    pub fn exceeds(self, other: Self, has_same_pools: bool) -> bool {
        other.falls_short_of(self, has_same_pools) && !self.falls_short_of(other, has_same_pools)
    }

    /// A pool without a monitor is tried if its requests are `failing`, or its bit is among the `suspects`.
    pub async fn find(
        namespace: &Namespace,
        lb: &LoadBalancer,
        health: &SmallMap<Id, MemberHealth>,
        (failing, suspects): (&BTreeSet<Id>, u32),
    ) -> Self {
        let (mut reach, mut reaches_any) = (Self::default(), false);
        for pool in lb.serving_pools().filter(|pool| in_use(pool).next().is_some()) {
            let is_suspect = || failing.contains(&pool.id) || (suspects != 0 && suspects & bit(pool) != 0);
            let is_reached = if pool.enabled_monitor().is_some() {
                in_use(pool).any(|member| health.get(&member.id).is_none_or(|it| !it.down || it.is_untried))
            } else {
                pool.protocol == PoolProtocol::Udp || !is_suspect() || Box::pin(any_accepts(namespace, pool)).await
            };
            reaches_any |= is_reached;
            reach.lost_pools |= if is_reached { 0 } else { bit(pool) };
        }
        Self { is_blind: reach.lost_pools != 0 && !reaches_any, is_thorough: suspects == ALL_POOLS, ..reach }
    }

    /// How long a peer may lag behind in its verdict on the lost pools. It looks once in each `poll`.
    pub fn lag(self, lb: &LoadBalancer, poll: Duration) -> Duration {
        let lag =
            |pool: &Pool| pool.enabled_monitor().map_or(poll, |it| Duration::from_secs(it.delay.into()).mul_f32(1.1));
        let lost = lb.serving_pools().filter(|pool| self.lost_pools & bit(pool) != 0);
        lost.map(lag).max().unwrap_or_default() + CONNECTING
    }
}

fn bit(pool: &Pool) -> u32 {
    1 << (sha256(pool.id.as_bytes())[0] % 24)
}

fn in_use(pool: &Pool) -> impl Iterator<Item = &Member> {
    pool.members.iter().filter(|member| member.admin_state_up && member.weight > 0)
}

async fn any_accepts(namespace: &Namespace, pool: &Pool) -> bool {
    let members: Vec<_> = in_use(pool).take(MOST_ASKED).map(Member::endpoint).collect();
    let open = |to: SocketAddr| Ok((if to.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?, to));
    let Ok(sockets): anyhow::Result<Vec<_>> = namespace.run(move || members.into_iter().map(open).collect()).await
    else {
        return true;
    };
    let first = select_ok(sockets.into_iter().map(|(socket, to)| Box::pin(socket.connect(to))));
    matches!(timeout(CONNECTING, first).await, Ok(Ok(_)))
}

/// Whether no peer, and no router or member on the VIPs' network answers. If it has neither, the other networks are asked.
pub async fn is_isolated(namespace: &Namespace, model: &Model) -> bool {
    let neighbours = |port: &Port| -> Vec<IpAddr> {
        let members = model.load_balancer.members().map(|member| member.address);
        let is_vip = |ip: &IpAddr| model.load_balancer.vip_addresses().any(|vip| vip == *ip);
        let near = members.filter(|ip| !is_vip(ip) && port.addresses.iter().any(|own| own.cidr.contains(*ip)));
        let mut seen = BTreeSet::new();
        port.addresses
            .iter()
            .flat_map(|own| own.routers())
            .chain(near)
            .filter(|ip| seen.insert(*ip))
            .take(MOST_ASKED)
            .collect()
    };
    let Some(mut asked) = model.instance.ports().map(neighbours).find(|found| !found.is_empty()) else { return false };
    asked.extend(model.instance.peers.iter().map(|peer| peer.address));
    matches!(net::anyone_answers(namespace, asked, ROLL_CALL).await, Ok(false))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_peer_is_better_only_if_it_reaches_all_that_this_instance_does_and_more() {
        let lost = |lost_pools, is_blind| Reach { lost_pools, is_blind, is_thorough: false };
        assert!(lost(0b01, false).exceeds(lost(0b11, false), true));
        assert!(!lost(0b01, false).exceeds(lost(0b11, false), false));
        assert!(!lost(0b01, false).exceeds(lost(0b10, false), true));
        assert!(!lost(0b11, true).exceeds(lost(0b11, true), true));
        assert!(lost(0b01, false).exceeds(lost(0b10, true), false));
    }
}
