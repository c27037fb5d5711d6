//! Notices another copy of a load balancer on the network, by its announcements.

use anyhow::{Context, Result};
use tokio::net::UdpSocket;

use super::layout::namespace_name;
use super::packet::{self, equals, keep, load, load_fact};
use super::{Namespace, frames};
use crate::model::{Mac, Model};

const LONGEST_ANNOUNCEMENT: usize = 128;

/// Returns when a frame arrives that is this load balancer's own announcement of a VIP, with its own MAC address.
pub async fn announced_elsewhere(Model { load_balancer: lb, instance }: &Model) -> Result<()> {
    let mac = instance.vip_port.mac;
    let namespace = Namespace::open(&namespace_name(&lb.id))?.context("the namespace is gone")?;
    let socket = scopeguard::guard(namespace.run(move || listen(mac)).await?, packet::close);
    drop(namespace);
    let ours: Vec<_> = lb.vip_addresses().map(|vip| frames::announcement(mac, vip)).collect();
    let mut frame = [0; LONGEST_ANNOUNCEMENT];
    loop {
        let length = socket.recv(&mut frame).await?;
        // A switch may have padded it.
        if ours.iter().any(|announcement| frame[..length].starts_with(announcement)) {
            return Ok(());
        }
    }
}

/// Hears only frames that come in with this source address, so traffic never wakes the agent.
fn listen(Mac([.., a, b, c, d]): Mac) -> Result<UdpSocket> {
    const END_OF_SOURCE: u32 = 8;
    let program = [
        load_fact(libc::SKF_AD_PKTTYPE),
        equals(libc::PACKET_OUTGOING.into(), 3, 0),
        load(libc::BPF_W, END_OF_SOURCE),
        equals(u32::from_be_bytes([a, b, c, d]), 0, 1),
        keep(LONGEST_ANNOUNCEMENT),
        keep(0),
    ];
    packet::listen(libc::ETH_P_ALL, None, &program)
}
