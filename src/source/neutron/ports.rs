//! Binding VIP ports to this host.
//!
//! `plug_vip_port` is the server's slowest call, and at a cold start it would compete with the L2 agent's calls for the
//! very ports that we have just plugged. v2's models do not show a port's host, so a port that is enabled, and that
//! nothing says has moved, is presumed to be bound here and is bound again only when things are quiet.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Result;
use parking_lot::Mutex;

use super::parts::Parts;
use super::wire;
use crate::model::Id;

/// Long enough for an L2 agent to wire the ports of a cold start.
const DEFERRAL: Duration = Duration::from_secs(30);

#[derive(Clone, Copy, PartialEq)]
enum Due {
    /// The binding may name another host.
    Now,
    /// The binding is probably in place already.
    DeferredSince(Instant),
}

pub struct Binder {
    parts: Arc<Parts>,
    due: Mutex<BTreeMap<Id, Due>>,
}

impl Binder {
    pub fn new(parts: Arc<Parts>) -> Self {
        Self { parts, due: Mutex::default() }
    }

    pub fn note_arrival(&self, id: &Id) {
        self.due.lock().insert(id.clone(), Due::Now);
    }

    pub fn forget_deferral(&self, id: &Id) {
        self.due.lock().extract_if(id..=id, |_, due| *due != Due::Now).for_each(drop);
    }

    pub fn forget(&self, id: &Id) {
        self.due.lock().remove(id);
    }

    /// For a load balancer that is certainly ours.
    pub async fn bind_or_defer(&self, lb: &wire::LoadBalancer) -> Result<()> {
        let Some(port) = lb.vip_port.as_ref().filter(|_| lb.admin_state_up) else { return Ok(()) };
        // The Python agent clears the owner when it unplugs a port. One that is only disabled is an operator's doing.
        let must_bind = self.due.lock().get(&lb.id) == Some(&Due::Now)
            || port.device_owner.as_deref() == Some("")
            || port.host.as_ref().is_some_and(|host| *host != self.parts.settings.host);
        let is_bound = self.parts.journal.read(|journal| journal.bound.contains(&lb.id));
        if must_bind || (!is_bound && !port.admin_state_up) {
            return self.bind(&lb.id, &port.id).await;
        }
        if !is_bound && port.host.is_none() {
            self.due.lock().entry(lb.id.clone()).or_insert(Due::DeferredSince(Instant::now()));
        }
        Ok(())
    }

    pub async fn bind_deferred_ports(&self) {
        loop {
            tokio::time::sleep(DEFERRAL / 6).await;
            for id in self.parts.engine.ids() {
                if let Err(cause) = self.bind_if_due(&id).await {
                    tracing::debug!(lb_id = %id, "{cause:#}");
                    break;
                }
            }
        }
    }

    async fn bind_if_due(&self, id: &Id) -> Result<()> {
        let Parts { engine, roster, inbox, .. } = &*self.parts;
        let is_overdue =
            matches!(self.due.lock().get(id), Some(Due::DeferredSince(since)) if since.elapsed() > DEFERRAL);
        if is_overdue
            && roster.is_in_sync()
            && engine.queue_depth() == 0
            && !inbox.is_withdrawn()
            && let Some(model) = engine.view(id).and_then(|view| view.model.clone())
            && self.parts.is_ours(id).await?
        {
            self.bind(id, &model.instance.vip_port.id).await?;
        }
        Ok(())
    }

    async fn bind(&self, id: &Id, port: &Id) -> Result<()> {
        self.parts.server.plug_vip_port(port).await?;
        self.forget(id);
        self.parts.journal.edit(|journal| _ = journal.bound.insert(id.clone())).await;
        // If the port is plugged already, the L2 agent may only now be able to wire it.
        self.parts.engine.announce(id);
        Ok(())
    }
}
