//! The other instances, with which haproxy shares its stick tables.

use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use serde::Serialize;

use crate::model::Instance;

/// On each instance's own address, where no listener is. Connections to members take their ports from above it.
pub const PEERS_PORT: u16 = 1023;
/// How long an agent's note on its instance lasts unless it is written again.
pub const NOTE_LIFE: Duration = Duration::from_secs(25);

#[derive(Clone, Debug)]
pub struct Peering {
    pub own: IpAddr,
    pub others: Vec<IpAddr>,
}

impl Peering {
    pub fn of(instance: &Instance) -> Option<Self> {
        let mut others: Vec<_> = instance.peers.iter().map(|peer| peer.address).collect();
        others.sort();
        Some(Self { own: instance.address_among_peers()?, others })
    }
}

/// It follows the address, because a host has two for as long as only some files give its new one.
pub fn peer_name(address: IpAddr) -> String {
    format!("at_{address}")
}

#[derive(Serialize)]
pub struct PeersView {
    own: String,
    bind: SocketAddr,
    source: SocketAddr,
    others: Vec<String>,
    note_seconds: u64,
}

impl PeersView {
    pub fn new(Peering { own, others }: &Peering) -> Self {
        let server = |ip: &IpAddr| format!("{} {}", peer_name(*ip), SocketAddr::new(*ip, PEERS_PORT));
        Self {
            own: peer_name(*own),
            bind: (*own, PEERS_PORT).into(),
            source: (*own, 0).into(),
            others: others.iter().map(server).collect(),
            note_seconds: NOTE_LIFE.as_secs(),
        }
    }
}
