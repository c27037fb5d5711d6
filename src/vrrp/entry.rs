//! What an instance finds out before it stands for election. keepalived would take the VIPs from any holder that sends
//! it no advertisements: a lone instance, one with another list of peers, or a stranger.

use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use futures_util::future::BoxFuture;
use parking_lot::Mutex;
use socket2::{Domain, Protocol, Socket, Type};
use tokio::net::UdpSocket;
use tokio::time::sleep;

use super::VRRP;
use crate::net::{Holder, Namespace};
use crate::task::{Task, Wake, spawn_owned};

const BETWEEN_PROBES: Duration = Duration::from_secs(1);
/// They outlast a link that blinks, and a holder that changes its own address.
const SILENCES_AFTER_HOLDER: u32 = 3;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Finding {
    Pending,
    PeerIsActive,
    /// It may still turn to `PeerIsActive`.
    Free,
    Held(Holder),
}

pub struct Entry {
    finding: Arc<Mutex<Finding>>,
    _task: Task,
}

impl Entry {
    /// `holders` asks the network who has the VIPs. They `were_held` if a peer is taken to have had them a moment ago.
    pub async fn begin(
        namespace: &Namespace,
        own: IpAddr,
        interval: Duration,
        holders: impl Fn() -> BoxFuture<'static, Result<Vec<Holder>>> + Send + Sync + 'static,
        were_held: bool,
        wake: Wake,
    ) -> Result<Self> {
        let open = move || {
            let domain = if own.is_ipv4() { Domain::IPV4 } else { Domain::IPV6 };
            let socket = Socket::new(domain, Type::RAW.nonblocking(), Some(Protocol::from(i32::from(VRRP))))?;
            Ok(UdpSocket::from_std(socket.into())?)
        };
        let socket = namespace.run(open).await.context("cannot listen for VRRP")?;
        let finding = Arc::new(Mutex::new(Finding::Pending));
        let found = finding.clone();
        let task = spawn_owned(async move {
            let note = |new: Finding| {
                if std::mem::replace(&mut *found.lock(), new.clone()) != new {
                    wake();
                }
            };
            let probe = async {
                sleep(interval * 3 / 2).await;
                let mut silences_due = if were_held { SILENCES_AFTER_HOLDER } else { 1 };
                while silences_due > 0 {
                    // A port that cannot ask is down, and is asked again.
                    match holders().await.map(|all| all.into_iter().next()) {
                        Ok(None) => silences_due -= 1,
                        Ok(Some(holder)) => {
                            silences_due = SILENCES_AFTER_HOLDER;
                            // A peer that keeps the VIPs through a change advertises only after three intervals.
                            sleep(interval * 4).await;
                            note(Finding::Held(holder));
                        }
                        Err(_) => {}
                    }
                    sleep(BETWEEN_PROBES * u32::from(silences_due > 0)).await;
                }
                note(Finding::Free);
                std::future::pending().await
            };
            // The probes have no effect to cancel.
            tokio::select! { () = hear_active_peer(&socket, own) => note(Finding::PeerIsActive), () = probe => {} }
        });
        Ok(Self { finding, _task: task })
    }

    pub fn finding(&self) -> Finding {
        self.finding.lock().clone()
    }
}

/// The filter lets only peers through. One that gives the VIPs up says so with a priority of 0.
async fn hear_active_peer(socket: &UdpSocket, own: IpAddr) {
    let mut packet = [0; 64];
    loop {
        let length = socket.recv(&mut packet).await.unwrap_or(0);
        let header = if own.is_ipv4() { usize::from(packet[0] & 0xf) * 4 } else { 0 };
        if packet[..length].get(header + 2).is_some_and(|priority| *priority > 0) {
            return;
        }
    }
}
