//! An object has one status, which also says that it is disabled or, for a member, dead.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

use crate::model::{Kind, ObjectRef};
use crate::source::neutron::statuses::{self, ACTIVE, ERROR, OFFLINE, Outcome, Update};
use crate::source::neutron::wire::{self, Provisioning};

pub const DISABLED: &str = "DISABLED";

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "SCREAMING_SNAKE_CASE")]
pub enum Status {
    Active,
    Inactive,
    Disabled,
    Error,
    PendingCreate,
    PendingUpdate,
    PendingDelete,
    #[serde(other)]
    Other,
}

impl Status {
    pub fn of(update: &Update) -> Self {
        match (update.provisioning, update.operating) {
            (Some(ERROR), _) => Self::Error,
            (Some(DISABLED), _) => Self::Disabled,
            (_, Some(OFFLINE)) => Self::Inactive,
            _ => Self::Active,
        }
    }

    pub fn as_it_stands(self) -> Provisioning {
        match self {
            Self::Active | Self::Inactive => Provisioning::Active,
            Self::Error => Provisioning::Error,
            Self::PendingCreate => Provisioning::PendingCreate,
            Self::PendingUpdate => Provisioning::PendingUpdate,
            Self::PendingDelete => Provisioning::PendingDelete,
            Self::Disabled | Self::Other => Provisioning::Other,
        }
    }

    /// Changes overlap, so PENDING can be overwritten. An object also awaits a status if a cast has named it, or if the
    /// one that it has contradicts `admin_state_up`.
    pub fn provisioning(self, admin_state_up: bool, is_named: bool) -> Provisioning {
        let is_stale = is_named || (self != Self::Error && admin_state_up == (self == Self::Disabled));
        if is_stale && self != Self::PendingDelete { Provisioning::PendingUpdate } else { self.as_it_stands() }
    }
}

/// The load balancer has no status, so the VIP answers for its port and for a haproxy that cannot start.
pub fn plan(lb: &wire::LoadBalancer, mut outcome: Outcome) -> Vec<Update> {
    let vip = lb.listeners.first();
    if let Outcome::Applied { refused, .. } = &mut outcome
        && refused.contains(&Kind::LoadBalancer.of(&lb.id))
        && lb.provisioning_status != Provisioning::Error
    {
        refused.extend(vip.map(|vip| Kind::Listener.of(&vip.id)));
    }
    let mut updates = statuses::plan(lb, &outcome);
    updates.retain(|update| update.object.kind != Kind::LoadBalancer);
    if let (Outcome::Failed { still_serves: false }, Some(vip)) = (outcome, vip)
        && vip.provisioning_status == Provisioning::Active
    {
        updates.push(Update { object: Kind::Listener.of(&vip.id), provisioning: Some(ERROR), operating: None });
    }
    let disabled: BTreeSet<_> = disabled(lb).collect();
    for update in updates.iter_mut().filter(|it| it.provisioning == Some(ACTIVE) && disabled.contains(&it.object)) {
        update.provisioning = Some(DISABLED);
    }
    updates
}

fn disabled(lb: &wire::LoadBalancer) -> impl Iterator<Item = ObjectRef> {
    (lb.members().map(|it| (Kind::Member.of(&it.id), it.admin_state_up)))
        .chain(lb.monitors().map(|it| (Kind::Monitor.of(&it.id), it.admin_state_up)))
        .chain(lb.pools.iter().map(|it| (Kind::Pool.of(&it.id), it.admin_state_up)))
        .chain(lb.listeners.iter().map(|it| (Kind::Listener.of(&it.id), it.admin_state_up)))
        .filter_map(|(object, is_up)| (!is_up).then_some(object))
}
