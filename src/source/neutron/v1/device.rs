//! The answer to `get_logical_device`, as a v2 model.

use std::collections::BTreeSet;

use serde::Deserialize;

use super::statuses::Status;
use crate::model::{Id, Kind, LoadBalancer, ObjectRef};
use crate::source::neutron::inbox::Fetch;
use crate::source::neutron::statuses::{OFFLINE, ONLINE};
use crate::source::neutron::wire::{self, Provisioning};

/// What a pass knows before it fetches.
#[derive(Clone, Copy)]
pub struct Context<'a> {
    pub fetch: &'a Fetch,
    pub served: Option<&'a LoadBalancer>,
    /// It is listed here, or was cast to this host.
    pub is_ours: bool,
}

#[derive(Deserialize)]
pub struct Device {
    pub driver: String,
    pub pool: Pool,
    vip: Option<Vip>,
    members: Vec<Member>,
    healthmonitors: Vec<wire::Monitor>,
}

#[derive(Deserialize)]
pub struct Pool {
    id: Id,
    name: Option<String>,
    admin_state_up: bool,
    pub status: Status,
    protocol: String,
    lb_method: String,
    /// These two also have the objects that `Device` leaves out.
    members: Vec<Id>,
    health_monitors_status: Vec<Association>,
}

#[derive(Deserialize)]
struct Association {
    monitor_id: Id,
    status: Status,
}

#[derive(Deserialize)]
struct Vip {
    id: Id,
    name: Option<String>,
    admin_state_up: bool,
    status: Status,
    address: Option<String>,
    port: Option<wire::Port>,
    protocol: String,
    protocol_port: i64,
    connection_limit: Option<i64>,
    session_persistence: Option<wire::Persistence>,
}

#[derive(Deserialize)]
struct Member {
    id: Id,
    admin_state_up: bool,
    status: Status,
    address: String,
    protocol_port: i64,
    weight: Option<i64>,
}

impl Device {
    /// The server leaves out what is DISABLED or in ERROR. These are such objects that the pass must see all the same.
    ///
    /// Any may have changed unseen: a monitor's update does not make it PENDING, and our answer to one update of a member
    /// can overwrite the PENDING of the next. And one in ERROR would take its last good version with it.
    pub fn left_out(&self, Context { fetch, served, is_ours }: Context) -> Vec<ObjectRef> {
        let is_listable = self.pool.admin_state_up && !matches!(self.pool.status, Status::Error | Status::Disabled);
        if is_listable && !is_ours {
            // The pass will send no status.
            return Vec::new();
        }
        let may_have_changed = |object: &ObjectRef| fetch.is_resync || fetch.awaited.contains(object);
        let shown: BTreeSet<_> = self.members.iter().map(|member| &member.id).collect();
        let serving = served.into_iter().flat_map(LoadBalancer::members).filter(|member| member.admin_state_up);
        let serving: BTreeSet<_> = serving.map(|member| &member.id).collect();
        let members = self.pool.members.iter().filter(|id| !shown.contains(id)).map(|id| Kind::Member.of(id));
        let monitors = self.pool.health_monitors_status.iter().filter_map(|Association { monitor_id, status }| {
            let monitor = Kind::Monitor.of(monitor_id);
            (*status == Status::Error || (*status == Status::Disabled && may_have_changed(&monitor))).then_some(monitor)
        });
        members.filter(|member| may_have_changed(member) || serving.contains(&member.id)).chain(monitors).collect()
    }

    /// The model has no MTU of its own.
    pub fn into_model(self, named: &BTreeSet<ObjectRef>, mtu: Option<u32>) -> wire::LoadBalancer {
        let Self { pool, mut vip, members, healthmonitors: mut monitors, .. } = self;
        // Without a VIP nothing checks a member, so none is dead.
        let is_checked = vip.is_some();
        let provisioning = |object, status: Status, is_up| {
            status.provisioning(is_up, named.contains(&object) || (status == Status::Inactive && !is_checked))
        };
        for monitor in &mut monitors {
            let association = pool.health_monitors_status.iter().find(|it| it.monitor_id == monitor.id);
            let status = association.map_or(Status::Other, |association| association.status);
            monitor.provisioning_status = provisioning(Kind::Monitor.of(&monitor.id), status, monitor.admin_state_up);
        }
        monitors.sort_by(|a, b| a.id.cmp(&b.id));
        let member = |it: Member| wire::Member {
            provisioning_status: provisioning(Kind::Member.of(&it.id), it.status, it.admin_state_up),
            operating_status: Some(if it.status == Status::Inactive { OFFLINE } else { ONLINE }.to_owned()),
            id: it.id,
            name: None,
            admin_state_up: it.admin_state_up,
            address: it.address,
            protocol_port: it.protocol_port,
            weight: it.weight,
            pool: None,
        };
        let listener = |it: Vip| wire::Listener {
            provisioning_status: provisioning(Kind::Listener.of(&it.id), it.status, it.admin_state_up),
            id: it.id,
            loadbalancer_id: None,
            name: it.name,
            admin_state_up: it.admin_state_up,
            protocol: it.protocol,
            protocol_port: it.protocol_port,
            connection_limit: it.connection_limit,
            default_pool_id: Some(pool.id.clone()),
            default_tls_container_id: None,
            sni_containers: Vec::new(),
        };
        let port = vip.as_mut().and_then(|vip| vip.port.take());
        let persistence = vip.as_mut().and_then(|vip| {
            Some(wire::Persistence { listener: Some(vip.id.clone()), ..vip.session_persistence.take()? })
        });
        wire::LoadBalancer {
            id: pool.id.clone(),
            name: pool.name.clone(),
            // A disabled pool keeps its VIP, which refuses each request. The status says only whether it is listed.
            admin_state_up: true,
            provisioning_status: if pool.admin_state_up { pool.status.as_it_stands() } else { Provisioning::Other },
            vip_address: vip.as_ref().and_then(|vip| vip.address.clone()),
            vip_port: port.map(|port| wire::Port { network: Some(wire::Network { mtu }), ..port }),
            listeners: vip.map(listener).into_iter().collect(),
            pools: vec![wire::Pool {
                provisioning_status: provisioning(Kind::Pool.of(&pool.id), pool.status, pool.admin_state_up),
                members: members.into_iter().map(member).collect(),
                id: pool.id,
                name: pool.name,
                admin_state_up: pool.admin_state_up,
                protocol: pool.protocol,
                lb_algorithm: pool.lb_method,
                session_persistence: persistence,
                healthmonitor: None,
                candidate_monitors: monitors,
            }],
        }
    }
}
