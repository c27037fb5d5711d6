//! A VIP comes and goes, and can move to another pool with its port. A namespace lasts only as long as its VIP.

use anyhow::{Result, ensure};

use crate::engine::{Engine, View};
use crate::model::Id;
use crate::source::neutron::inbox::{Inbox, Message};
use crate::source::neutron::wire;

fn port_of(view: &View) -> Option<&Id> {
    Some(&view.model.as_ref()?.instance.vip_port.id)
}

/// Whether what this host has of the pool was built for a VIP that is no longer the pool's.
pub fn has_left(view: &View, pool: &wire::LoadBalancer) -> bool {
    pool.listeners.is_empty() || port_of(view).zip(pool.vip_port.as_ref()).is_some_and(|(old, new)| *old != new.id)
}

/// Returns once no other pool on this host has this one's port, since the two would take the device from each other.
///
/// Only a pool without a port waits, and only for one with a port, so no two wait for each other.
pub async fn await_port(engine: &Engine, inbox: &Inbox, pool: &wire::LoadBalancer) -> Result<()> {
    let is_new = engine.view(&pool.id).is_none_or(|view| view.model.is_none());
    let Some(port) = pool.vip_port.as_ref().filter(|_| is_new) else { return Ok(()) };
    let holder = || engine.views().into_iter().find(|view| port_of(view) == Some(&port.id));
    if let Some(former) = holder() {
        inbox.post(&former.id, Message::Resync(None));
        engine.request(&former.id, None);
        engine.settled(Some(&former.id)).await;
        ensure!(holder().is_none(), "its VIP has yet to leave the pool {}", former.id);
    }
    Ok(())
}
