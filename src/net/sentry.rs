//! Notices other machines that use the addresses of the ports that the agent attaches itself.
//!
//! The kernel hands over only frames that claim one of those addresses, so a load balancer without a rival costs nothing.

use std::collections::HashMap;
use std::future::pending;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use futures_util::future::select_all;
use ipnetwork::IpNetwork;
use libc::{BPF_B, BPF_W};
use parking_lot::Mutex;
use rustix::net::netdevice;
use tokio::net::UdpSocket;
use tokio::time::{sleep, timeout};
use tracing::debug;

use super::Namespace;
use super::frames::{self, LONGEST_CLAIM};
use super::layout::{Device, Layout, is_link_local};
use super::packet::{self, equals, keep, load};
use super::probe::{ARP_SENDER, END_OF_TARGET, Holder, ICMP_TYPE, Probe, keep_if_end_of};
use crate::model::Mac;
use crate::task::{Task, spawn_owned};

const LEAST_GAP: Duration = Duration::from_secs(1);
const GAP_WITH_RIVAL: Duration = Duration::from_secs(10);
/// A machine that had an address may come back without a word. It is asked for at growing gaps, up to this one.
const LAST_GAP: Duration = Duration::from_secs(3600);
/// More frames than a socket holds.
const MOST_WAITING: usize = 1024;

#[derive(Default)]
pub struct Sentries {
    by_namespace: Mutex<HashMap<String, Post>>,
    /// A broadcast is copied to every port of the bridge, so only one load balancer probes at a time.
    turn: tokio::sync::Mutex<()>,
}

#[derive(Default)]
struct Post {
    ports: Arc<[Guarded]>,
    /// Those before the last change of a MAC, whose answers may still be on their way.
    earlier: Arc<[Guarded]>,
    rivals: Vec<Holder>,
    /// Whether another machine has lately had one of the addresses.
    is_wary: bool,
    /// Whether this instance has the VIPs that it shares with peers.
    is_active: bool,
    task: Option<Task>,
}

#[derive(Clone, PartialEq, Eq)]
struct Guarded {
    inner: String,
    outer: String,
    bridge: String,
    mac: Mac,
    addresses: Vec<IpNetwork>,
}

impl Guarded {
    fn of(device: &Device, is_active: bool) -> Option<Self> {
        let Device { inner, outer, mac, .. } = device;
        let all = device.addresses.iter().chain(device.floating.iter().filter(|_| is_active));
        let addresses = all.copied().filter(|cidr| !is_link_local(cidr.ip())).collect();
        Some(Self { inner: inner.clone(), outer: outer.clone(), bridge: device.bridge()?.into(), mac: *mac, addresses })
    }

    fn has(&self, address: IpAddr) -> bool {
        self.addresses.iter().any(|cidr| cidr.ip() == address)
    }
}

impl Sentries {
    /// Call it before the layout is built, so that no other sentry takes its announcements for a stranger's.
    pub fn guard(self: &Arc<Self>, namespace: &Namespace, layout: &Layout) {
        let mut posts = self.by_namespace.lock();
        let is_active = posts.get(namespace.name()).is_some_and(|post| post.is_active);
        let ports: Arc<[_]> = layout.devices.iter().filter_map(|device| Guarded::of(device, is_active)).collect();
        if ports.is_empty() {
            posts.remove(namespace.name());
            return;
        }
        let post = posts.entry(namespace.name().into()).or_default();
        if post.ports != ports || post.task.is_none() {
            post.rivals.retain(|rival| ports.iter().any(|port| port.bridge == rival.bridge && port.has(rival.address)));
            if post.ports.iter().any(|old| ports.iter().all(|new| new.mac != old.mac)) {
                post.earlier = post.ports.clone();
            }
            post.ports = ports.clone();
            post.task = Some(spawn_owned(self.clone().stand(namespace.clone(), ports)));
        }
    }

    /// Has the next `guard` look out for a machine that had one of the addresses.
    pub fn warn(&self, namespace: String) {
        let mut posts = self.by_namespace.lock();
        let post = posts.entry(namespace).or_default();
        (post.is_wary, post.task) = (true, None);
    }

    /// Has the next `guard` include the VIPs that float, or leave them out.
    pub fn note_role(&self, namespace: &str, is_active: bool) {
        self.by_namespace.lock().entry(namespace.into()).or_default().is_active = is_active;
    }

    pub fn dismiss(&self, namespace: &str) {
        self.by_namespace.lock().remove(namespace);
    }

    pub fn rivals(&self, namespace: &str) -> Vec<Holder> {
        self.by_namespace.lock().get(namespace).map(|post| post.rivals.clone()).unwrap_or_default()
    }

    /// Whether this device of the host is a port of one of this agent's load balancers.
    pub fn guards(&self, outer: &str) -> bool {
        self.any_port(|port| port.outer == outer)
    }

    fn any_port(&self, is_it: impl Fn(&Guarded) -> bool) -> bool {
        self.by_namespace.lock().values().flat_map(|post| post.ports.iter().chain(&*post.earlier)).any(is_it)
    }

    async fn stand(self: Arc<Self>, namespace: Namespace, ports: Arc<[Guarded]>) {
        while let Err(cause) = self.watch(&namespace, &ports).await {
            debug!(namespace = namespace.name(), "cannot listen for other users of its addresses: {cause:#}");
            sleep(GAP_WITH_RIVAL).await;
        }
    }

    async fn watch(&self, namespace: &Namespace, ports: &Arc<[Guarded]>) -> Result<()> {
        let guarded = ports.clone();
        let open = move || [false, true].into_iter().filter_map(|is_ipv6| listen(&guarded, is_ipv6)).collect();
        let sockets: Vec<_> = Box::pin(namespace.run(open)).await?;
        let sockets = scopeguard::guard(sockets, |all| all.into_iter().for_each(packet::close));
        let is_wary = self.by_namespace.lock().get(namespace.name()).is_some_and(|post| post.is_wary);
        let mut gap = is_wary.then_some(LEAST_GAP);
        loop {
            let heard = hear_of_rival(&sockets, ports);
            match gap {
                Some(gap) => timeout(gap, heard).await.unwrap_or(Ok(()))?,
                None => heard.await?,
            }
            // Boxed, so that a sleeping sentry is small.
            let found = Box::pin(self.find_rivals(namespace, ports, &sockets)).await;
            // The answers to those probes are no news.
            std::iter::from_fn(|| take_frame(&sockets, ports)).take(MOST_WAITING).for_each(drop);
            if let Some(post) = self.by_namespace.lock().get_mut(namespace.name()) {
                // A port that cannot ask is being built or repaired.
                let is_news = found.as_ref().is_ok_and(|found| *found != post.rivals);
                post.rivals = found.unwrap_or_else(|_| post.rivals.clone());
                let next = if is_news { Some(LEAST_GAP) } else { gap.map(|gap| gap.mul_f32(1.5)) };
                gap = if post.rivals.is_empty() {
                    next.filter(|gap| *gap < LAST_GAP)
                } else {
                    next.min(Some(GAP_WITH_RIVAL))
                };
                post.is_wary = gap.is_some();
            }
            sleep(LEAST_GAP).await;
        }
    }

    async fn find_rivals(
        &self,
        namespace: &Namespace,
        ports: &[Guarded],
        sockets: &[UdpSocket],
    ) -> Result<Vec<Holder>> {
        let (_turn, mut found) = (self.turn.lock().await, Vec::new());
        for Guarded { inner, bridge, mac, addresses, .. } in ports.iter().cloned() {
            // A socket looks the name up in its own namespace.
            let device = netdevice::name_to_index(sockets.first().context("there is no address")?, &inner)?;
            found.extend(Probe { namespace: Some(namespace.clone()), device, mac, bridge, addresses }.holders().await?);
        }
        // The source decides between this agent's load balancers, and lets two of them swap addresses.
        found.retain(|rival| !self.any_port(|port| port.mac == rival.mac && port.bridge == rival.bridge));
        Ok(found)
    }
}

async fn hear_of_rival(sockets: &[UdpSocket], ports: &[Guarded]) -> Result<()> {
    if sockets.is_empty() {
        return pending().await;
    }
    while take_frame(sockets, ports) != Some(true) {
        tokio::task::coop::consume_budget().await;
        select_all(sockets.iter().map(|socket| Box::pin(socket.readable()))).await.0?;
    }
    Ok(())
}

/// Takes one frame if any is waiting, and says whether another machine uses one of the ports' addresses in it.
fn take_frame(sockets: &[UdpSocket], ports: &[Guarded]) -> Option<bool> {
    let mut frame = [0; LONGEST_CLAIM];
    let length = sockets.iter().find_map(|socket| socket.try_recv(&mut frame).ok())?;
    let claim = frames::claim(&frame[..length]).filter(|it| !it.is_probe);
    Some(claim.is_some_and(|it| ports.iter().any(|port| port.has(it.address) && port.mac != it.mac)))
}

/// Hears ARP from one of the addresses, or neighbour advertisements for one. `None` if the ports lack the family.
fn listen(ports: &[Guarded], is_ipv6: bool) -> Option<Result<UdpSocket>> {
    let all = ports.iter().flat_map(|port| &port.addresses).map(IpNetwork::ip);
    let mut addresses = all.filter(|address| address.is_ipv6() == is_ipv6).peekable();
    addresses.peek()?;
    let (ether_type, mut program) = if is_ipv6 {
        let advertisement = equals(frames::ADVERTISEMENT.into(), 1, 0);
        (libc::ETH_P_IPV6, vec![load(BPF_B, ICMP_TYPE), advertisement, keep(0), load(BPF_W, END_OF_TARGET)])
    } else {
        (libc::ETH_P_ARP, vec![load(BPF_W, ARP_SENDER)])
    };
    program.extend(keep_if_end_of(addresses));
    Some(packet::listen(ether_type, None, &program))
}
