//! Notices an instance of a load balancer that is no peer of this one, by its announcements.

use std::collections::BTreeSet;

use anyhow::{Context, Result};
use rustix::net::netdevice;

use super::frames::{self, Claim, LONGEST_CLAIM};
use super::layout::{inner_name, namespace_name};
use super::{Namespace, packet, probe};
use crate::model::Model;

/// Returns when a MAC that is neither this instance's nor a peer's claims a VIP.
pub async fn announced_elsewhere(Model { load_balancer: lb, instance }: &Model) -> Result<()> {
    let (mac, device) = (instance.vip_port.mac, inner_name(&instance.vip_port));
    let vips: BTreeSet<_> = lb.vip_addresses().collect();
    let (namespace, about) =
        (Namespace::open(&namespace_name(&lb.id))?.context("the namespace is gone")?, vips.clone());
    let listen = move || {
        let index = netdevice::name_to_index(std::os::unix::net::UnixDatagram::unbound()?, &device)?;
        probe::listen(index, mac, &about)
    };
    let socket = scopeguard::guard(namespace.run(listen).await?, packet::close);
    drop(namespace);
    let is_known = |sender| sender == mac || instance.peers.iter().any(|peer| peer.mac == Some(sender));
    let is_foreign = |claim: Claim| !claim.is_probe && vips.contains(&claim.address) && !is_known(claim.mac);
    let mut frame = [0; LONGEST_CLAIM];
    loop {
        let length = socket.recv(&mut frame).await?;
        if frames::claim(&frame[..length]).is_some_and(is_foreign) {
            return Ok(());
        }
    }
}
