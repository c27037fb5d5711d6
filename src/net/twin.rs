//! Notices another copy of a load balancer on the network, by its announcements.

use anyhow::{Context, Result};
use libc::{BPF_ABS, BPF_JEQ, BPF_JMP, BPF_K, BPF_LD, BPF_RET, BPF_W};
use tokio::net::UdpSocket;

use super::layout::namespace_name;
use super::packet::{self, instruction};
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
        instruction(BPF_LD | BPF_W | BPF_ABS, (libc::SKF_AD_OFF + libc::SKF_AD_PKTTYPE) as u32, 0, 0),
        instruction(BPF_JMP | BPF_JEQ | BPF_K, libc::PACKET_OUTGOING.into(), 3, 0),
        instruction(BPF_LD | BPF_W | BPF_ABS, END_OF_SOURCE, 0, 0),
        instruction(BPF_JMP | BPF_JEQ | BPF_K, u32::from_be_bytes([a, b, c, d]), 0, 1),
        instruction(BPF_RET | BPF_K, LONGEST_ANNOUNCEMENT as u32, 0, 0),
        instruction(BPF_RET | BPF_K, 0, 0, 0),
    ];
    packet::listen(libc::ETH_P_ALL, &program)
}
