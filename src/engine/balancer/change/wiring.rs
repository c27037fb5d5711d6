//! What comes before a port joins a network, so that the others there come to no harm.

use anyhow::{Result, bail};
use tracing::debug;

use super::LONGEST_TURN;
use crate::engine::Shared;
use crate::engine::balancer::{Balancer, NetworkState};
use crate::engine::turns::in_turn;
use crate::model::{Id, Model, Plug, Port};
use crate::net::{Holder, Reservation, instance_mac};

impl Balancer {
    /// Fails if anyone else has an address of the model. Those of the `held` ports are not asked about, nor are any
    /// that Neutron gave out.
    pub(super) async fn require_free_addresses(
        &mut self,
        shared: &Shared,
        model: &Model,
        held: &[Port],
    ) -> Result<Reservation> {
        // The election sees to the VIPs with which an instance joins its peers, but not to those that it gains later.
        let mut new = if self.namespace.is_some() { model.ports_with_vips() } else { model.ports_held() };
        for port in &mut new {
            let beside = held.iter().filter(|old| old.plug.segment() == port.plug.segment());
            let known: Vec<_> = beside.flat_map(|old| &old.addresses).map(|old| old.cidr.ip()).collect();
            port.addresses.retain(|own| !known.contains(&own.cidr.ip()));
        }
        new.retain(|port| port.plug.segment().is_some() && !port.addresses.is_empty());
        if new.is_empty() {
            return Ok(Reservation::default());
        }
        let (is_built, plugs) =
            (self.namespace.is_some(), new.iter().any(|it| matches!(it.plug, Plug::OpenVswitch { .. })));
        if plugs {
            self.note_switch_ports(model);
            self.save_record().await?;
            self.network = NetworkState::Changed;
        }
        let (id, former) = (&self.id, &mut self.former_holders);
        let is_asked = |it: &Holder| new.iter().flat_map(|port| &port.addresses).any(|own| own.cidr.ip() == it.address);
        let inquire = async {
            let inquiry =
                in_turn(&shared.inquiries, LONGEST_TURN, is_built, || shared.net.prepare_inquiry(id, &new)).await?;
            let is_settled = |holder: &Holder| is_another_of_ours(shared, id, holder) || is_active_peer(model, holder);
            match shared.net.reserve(inquiry, is_built, former, is_settled).await? {
                Ok(reservation) => {
                    former.retain(|holder| !is_asked(holder));
                    Ok(reservation)
                }
                Err(holders) => {
                    let cause = holders.first().map(Holder::to_string).unwrap_or_default();
                    former.retain(|old| holders.iter().all(|new| new.address != old.address));
                    former.extend(holders);
                    bail!("{cause}; choose another address, or free that one")
                }
            }
        };
        let result = inquire.await;
        if result.is_err() && plugs && !is_built {
            shared.net.discard_if_bare(id, &new).await.unwrap_or_else(|cause| debug!("{cause:#}"));
        }
        result
    }
}

fn is_active_peer(model: &Model, holder: &Holder) -> bool {
    model.load_balancer.vip_addresses().any(|vip| vip == holder.address)
        && model.instance.peers.iter().any(|peer| instance_mac(peer.address) == holder.mac)
}

/// The source decides between this agent's load balancers on one bridge, and lets two of them swap addresses.
fn is_another_of_ours(shared: &Shared, id: &Id, holder: &Holder) -> bool {
    let views: Vec<_> = shared.keepers.lock().values().map(|keeper| keeper.view()).collect();
    let models = views
        .iter()
        .filter(|view| view.is_built() && view.id != *id)
        .filter_map(|view| Some((view, view.model.as_ref()?)));
    models.flat_map(|(view, model)| [model.ports_with_vips(), view.leftover_ports.clone()].concat()).any(|port| {
        port.mac == holder.mac
            && port.plug.segment().is_some_and(|(bridge, _)| **bridge == holder.bridge)
            && port.addresses.iter().any(|own| own.cidr.ip() == holder.address)
    })
}
