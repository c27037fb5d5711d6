//! Whether members are still in use, also after they have left their pools.

use std::collections::BTreeSet;
use std::net::SocketAddr;

use anyhow::{Context, Result, ensure};

use super::Balancer;
use crate::engine::Usage;
use crate::model::{Id, LoadBalancer, Member, Printable};
use crate::store::KnownMember;
use crate::udp;

const MOST_FORMER_MEMBERS: usize = 256;

impl Balancer {
    /// Each name is a member's name, id, address, or address and port. It stands for every member that it fits.
    pub fn endpoints_of(&self, names: &[String]) -> Result<BTreeSet<SocketAddr>> {
        let present = self.record.model.iter().flat_map(|model| model.load_balancer.members());
        let all: Vec<_> = present.map(known).chain(self.record.former_members.iter().cloned()).collect();
        let mut endpoints = BTreeSet::new();
        for name in names {
            let fits = |it: &&KnownMember| {
                *it.id == **name
                    || (it.name.as_str() == name && !name.is_empty())
                    || name.parse() == Ok(it.endpoint)
                    || name.parse() == Ok(it.endpoint.ip())
            };
            let found: Vec<_> = all.iter().filter(fits).map(|it| it.endpoint).collect();
            let (id, name) = (&self.id, Printable(name));
            ensure!(!found.is_empty(), "{id} has no member \"{name}\"; `lbaas-agent status {id}` lists them");
            endpoints.extend(found);
        }
        Ok(endpoints)
    }

    pub async fn usage(&mut self, members: BTreeSet<SocketAddr>) -> Result<Usage> {
        let (namespace, model) =
            self.namespace.clone().zip(self.record.model.clone()).context("it is not running on this host")?;
        let lb = &model.load_balancer;
        let mut open = self.proxy.connections_to(&namespace, &members).await?;
        if lb.has_udp_listener() {
            open = open.saturating_add(udp::flows_to(&namespace, members.clone()).await?);
        }
        let in_service = lb.serving_pools().flat_map(|pool| {
            // Sticky clients come back to a member that has no weight.
            pool.members.iter().filter(|it| it.admin_state_up && (it.weight > 0 || pool.persistence.is_some()))
        });
        let in_service = in_service.map(Member::endpoint).filter(|it| members.contains(it)).collect();
        Ok(Usage { members, open, in_service })
    }

    /// Without this, a member that has been removed could not be told from a typing error.
    pub(super) fn remember_former_members(&mut self, new: &LoadBalancer) {
        let Some(old) = self.record.model.clone() else { return };
        let mut seen: BTreeSet<(&Id, SocketAddr)> = new.members().map(|it| (&it.id, it.endpoint())).collect();
        let earlier = std::mem::take(&mut self.record.former_members);
        let all: Vec<_> = old.load_balancer.members().map(known).chain(earlier).collect();
        let former = all.iter().filter(|it| seen.insert((&it.id, it.endpoint)));
        self.edit_record().former_members = former.take(MOST_FORMER_MEMBERS).cloned().collect();
    }
}

fn known(member: &Member) -> KnownMember {
    KnownMember { id: member.id.clone(), name: member.name.clone(), endpoint: member.endpoint() }
}
