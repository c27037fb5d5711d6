//! Binding VIP ports to this host.
//!
//! `plug_vip_port` is the server's slowest call, and at a cold start it would compete with the L2 agent's calls for the
//! very ports that we have just plugged. Models do not show a port's host, so a port that is enabled, and that nothing
//! says has moved, is presumed to be bound here and is bound again only when things are quiet.

use std::time::{Duration, Instant};

use anyhow::Result;

use super::{Agent, wire};
use crate::model::Id;

/// Long enough for an L2 agent to wire the ports of a cold start.
const DEFERRAL: Duration = Duration::from_secs(30);

impl Agent {
    /// For a load balancer that is certainly ours.
    pub(super) async fn bind_or_defer(&self, lb: &wire::LoadBalancer) -> Result<()> {
        let Some(port) = lb.vip_port.as_ref().filter(|_| lb.admin_state_up) else { return Ok(()) };
        // The Python agent clears the owner when it unplugs a port. One that is only disabled is an operator's doing.
        let must_bind = self.note(&lb.id, |notes| notes.must_bind) || port.device_owner.as_deref() == Some("");
        let is_bound = self.journal.read(|journal| journal.bound.contains(&lb.id));
        if must_bind || (!is_bound && !port.admin_state_up) {
            return self.bind(&lb.id, &port.id).await;
        }
        if !is_bound {
            self.note(&lb.id, |notes| *notes.bind_later.get_or_insert_with(Instant::now));
        }
        Ok(())
    }

    pub(super) async fn bind_deferred_ports(&self) {
        loop {
            tokio::time::sleep(DEFERRAL / 6).await;
            for id in self.engine.ids() {
                if let Err(cause) = self.bind_if_due(&id).await {
                    tracing::debug!(lb_id = %id, "{cause:#}");
                    break;
                }
            }
        }
    }

    async fn bind_if_due(&self, id: &Id) -> Result<()> {
        let waiting_since = self.notes.lock().get(id).and_then(|notes| notes.bind_later);
        if waiting_since.is_some_and(|since| since.elapsed() > DEFERRAL)
            && self.is_quiet()
            && let Some(model) = self.engine.view(id).and_then(|view| view.model.clone())
            && self.is_ours(id).await?
        {
            self.bind(id, &model.vip_port.id).await?;
        }
        Ok(())
    }

    async fn bind(&self, id: &Id, port: &Id) -> Result<()> {
        self.server.plug_vip_port(port).await?;
        self.note(id, |notes| (notes.must_bind, notes.bind_later) = (false, None));
        self.journal.edit(|journal| _ = journal.bound.insert(id.clone())).await;
        // If the port is plugged already, the L2 agent may only now be able to wire it.
        self.engine.announce(id);
        Ok(())
    }
}
