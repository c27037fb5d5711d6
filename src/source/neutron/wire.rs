//! The server's models, with only the fields that matter here.
//!
//! Each object also embeds its parents, and they their children again. No field names those repeats, so the parser
//! skips them without building anything. What a tenant typed stays loosely typed: `convert` refuses it object by object.

use serde::Deserialize;

use crate::model::{Id, Kind, ObjectRef};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "SCREAMING_SNAKE_CASE")]
pub enum Provisioning {
    Active,
    PendingCreate,
    PendingUpdate,
    PendingDelete,
    Error,
    #[default]
    #[serde(other)]
    Other,
}

impl Provisioning {
    /// Whether the server waits for the agent's word.
    pub fn is_awaited(self) -> bool {
        matches!(self, Self::PendingCreate | Self::PendingUpdate)
    }
}

#[derive(Clone, Debug, Deserialize)]
pub struct LoadBalancer {
    pub id: Id,
    pub name: Option<String>,
    pub admin_state_up: bool,
    pub provisioning_status: Provisioning,
    pub vip_address: Option<String>,
    pub vip_port: Option<Port>,
    pub listeners: Vec<Listener>,
    pub pools: Vec<Pool>,
}

#[derive(Clone, Debug, Deserialize)]
pub struct Port {
    pub id: Id,
    pub mac_address: String,
    pub admin_state_up: bool,
    pub device_owner: Option<String>,
    /// Only v1 shows it.
    #[serde(rename = "binding:host_id")]
    pub host: Option<String>,
    pub fixed_ips: Vec<FixedIp>,
    pub network: Option<Network>,
}

#[derive(Clone, Debug, Deserialize)]
pub struct Network {
    pub mtu: Option<u32>,
}

#[derive(Clone, Debug, Deserialize)]
pub struct FixedIp {
    pub ip_address: String,
    pub subnet: Subnet,
}

#[derive(Clone, Debug, Deserialize)]
pub struct Subnet {
    pub cidr: String,
    pub gateway_ip: Option<String>,
    pub host_routes: Option<Vec<HostRoute>>,
}

#[derive(Clone, Debug, Deserialize)]
pub struct HostRoute {
    pub destination: String,
    pub nexthop: String,
}

#[derive(Clone, Debug, Deserialize)]
pub struct Listener {
    pub id: Id,
    pub loadbalancer_id: Option<Id>,
    pub name: Option<String>,
    pub admin_state_up: bool,
    pub provisioning_status: Provisioning,
    pub protocol: String,
    pub protocol_port: i64,
    pub connection_limit: Option<i64>,
    pub default_pool_id: Option<Id>,
    pub default_tls_container_id: Option<String>,
    #[serde(default)]
    pub sni_containers: Vec<SniContainer>,
}

#[derive(Clone, Debug, Deserialize)]
pub struct SniContainer {
    pub tls_container_id: String,
    pub position: Option<i64>,
}

#[derive(Clone, Debug, Deserialize)]
pub struct Pool {
    pub id: Id,
    pub name: Option<String>,
    pub admin_state_up: bool,
    pub provisioning_status: Provisioning,
    pub protocol: String,
    pub lb_algorithm: String,
    pub session_persistence: Option<Persistence>,
    pub healthmonitor: Option<Monitor>,
    /// v1 has any number. The first that is enabled and sound decides.
    #[serde(skip)]
    pub candidate_monitors: Vec<Monitor>,
    pub members: Vec<Member>,
}

#[derive(Clone, Debug, Deserialize)]
pub struct Persistence {
    #[serde(rename = "type")]
    pub kind: String,
    pub cookie_name: Option<String>,
    /// In v1 it is a listener's setting and not the pool's.
    #[serde(skip)]
    pub listener: Option<Id>,
}

#[derive(Clone, Debug, Deserialize)]
pub struct Member {
    pub id: Id,
    pub name: Option<String>,
    pub admin_state_up: bool,
    pub provisioning_status: Provisioning,
    pub operating_status: Option<String>,
    pub address: String,
    pub protocol_port: i64,
    pub weight: Option<i64>,
    pub pool: Option<PoolRef>,
}

/// The pool of a member or a monitor, without all that it repeats.
#[derive(Clone, Debug, Deserialize)]
pub struct PoolRef {
    pub id: Id,
    pub loadbalancer_id: Option<Id>,
}

#[derive(Clone, Debug, Deserialize)]
pub struct Monitor {
    pub id: Id,
    pub admin_state_up: bool,
    #[serde(default)]
    pub provisioning_status: Provisioning,
    #[serde(rename = "type")]
    pub kind: String,
    pub delay: i64,
    pub timeout: i64,
    pub max_retries: i64,
    pub http_method: Option<String>,
    pub url_path: Option<String>,
    pub expected_codes: Option<String>,
}

impl LoadBalancer {
    /// Every object with its status, children before their parents.
    pub fn objects(&self) -> impl Iterator<Item = (ObjectRef, Provisioning)> {
        (self.members().map(|member| (Kind::Member.of(&member.id), member.provisioning_status)))
            .chain(self.monitors().map(|monitor| (Kind::Monitor.of(&monitor.id), monitor.provisioning_status)))
            .chain(self.pools.iter().map(|pool| (Kind::Pool.of(&pool.id), pool.provisioning_status)))
            .chain(self.listeners.iter().map(|each| (Kind::Listener.of(&each.id), each.provisioning_status)))
            .chain([(Kind::LoadBalancer.of(&self.id), self.provisioning_status)])
    }

    pub fn members(&self) -> impl Iterator<Item = &Member> {
        self.pools.iter().flat_map(|pool| &pool.members)
    }

    pub fn monitors(&self) -> impl Iterator<Item = &Monitor> {
        self.pools.iter().flat_map(|pool| pool.healthmonitor.iter().chain(&pool.candidate_monitors))
    }

    /// Whether `get_ready_devices` would list it on its host.
    pub fn is_listable(&self) -> bool {
        self.admin_state_up
            && (self.provisioning_status == Provisioning::Active || self.provisioning_status.is_awaited())
    }
}
