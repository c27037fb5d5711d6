//! The messages between a host and the provider, which are all casts. `tests/fixtures/octavia` has examples.

use std::collections::BTreeMap;
use std::num::NonZeroU16;

use serde::{Deserialize, Serialize};

use super::sealing::Sealed;
use crate::model::{Address, Counters, Id, Label, Mac, OperatingStatus, Tuning};
use crate::oslo::Target;

pub const CONTROLLERS: Target = Target { topic: "haproxy_ns_controllers", version: "1.0" };
pub const HOSTS: &str = "haproxy_ns_hosts";
/// The newest snapshot format that this release reads.
pub const FORMAT: u32 = 1;

/// Traffic by listener.
pub type Totals = BTreeMap<Id, Counters>;

#[derive(Serialize)]
pub struct Heartbeat<'a> {
    pub host: &'a str,
    pub clock: u64,
    pub key: &'a str,
    pub zone: &'a str,
    pub is_draining: bool,
    pub is_stopping: bool,
}

#[derive(Default, Serialize)]
pub struct Report {
    pub host: String,
    pub id: String,
    pub version: u64,
    pub digest: String,
    /// A hash of the other fields, which stands for them in the inventory.
    pub mark: String,
    pub is_removed: bool,
    pub failure: Option<String>,
    pub operating: BTreeMap<Id, OperatingStatus>,
    pub refusals: BTreeMap<Id, String>,
}

#[derive(Serialize)]
pub struct Inventory<'a> {
    pub host: &'a str,
    pub marks: BTreeMap<Id, String>,
}

#[derive(Serialize)]
pub struct Statistics<'a> {
    pub host: &'a str,
    pub load_balancers: BTreeMap<&'a Id, &'a Totals>,
}

/// The leading controller's list of the hosts that it hears, with the clock of each one's last heartbeat.
#[derive(Deserialize)]
pub struct RollCall {
    pub leader: String,
    pub clocks: BTreeMap<String, u64>,
}

#[derive(Deserialize)]
pub struct Apply {
    pub clock: u64,
    pub snapshot: Snapshot,
}

#[derive(Deserialize)]
pub struct Remove {
    pub id: Id,
    pub version: u64,
}

/// The answer to an inventory: those of its load balancers that are still bound to this host.
#[derive(Deserialize)]
pub struct Keep {
    pub clock: u64,
    pub ids: Vec<Id>,
}

#[derive(Deserialize)]
pub struct Announce {
    pub id: Id,
}

#[derive(Deserialize)]
pub struct Snapshot {
    pub format: u32,
    pub id: Id,
    pub version: u64,
    pub digest: String,
    /// A [`LoadBalancer`]. It is read later, so that a fault in it can be reported.
    pub load_balancer: serde_json::Value,
    pub sealed: Option<Sealed>,
    /// What Octavia has on record, some of it counted by other hosts.
    pub totals: Totals,
}

/// PEM by its reference in the certificate manager. What the provider could not fetch is missing.
#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Secrets {
    pub identities: BTreeMap<String, String>,
    pub trust: BTreeMap<String, String>,
}

// From here on the fields are those of Octavia's API. What a tenant may have written badly is still a `String`.

#[derive(Deserialize)]
pub struct LoadBalancer {
    pub name: Option<Label>,
    pub admin_state_up: bool,
    pub flavor: Tuning,
    pub vip_port: Port,
    pub member_ports: Vec<Port>,
    pub listeners: Vec<Listener>,
    pub pools: Vec<Pool>,
}

#[derive(Deserialize)]
pub struct Port {
    pub id: Id,
    pub mac: Mac,
    pub mtu: Option<u32>,
    pub addresses: Vec<Address>,
}

#[derive(Deserialize)]
pub struct Listener {
    pub id: Id,
    pub name: Option<Label>,
    pub admin_state_up: bool,
    pub protocol: String,
    pub protocol_port: NonZeroU16,
    pub connection_limit: Option<i64>,
    pub default_pool_id: Option<Id>,
    pub allowed_cidrs: Vec<String>,
    pub insert_headers: Option<BTreeMap<String, String>>,
    pub timeout_client_data: Option<u32>,
    pub timeout_member_connect: Option<u32>,
    pub timeout_member_data: Option<u32>,
    pub timeout_tcp_inspect: Option<u32>,
    pub default_tls_container_ref: Option<String>,
    pub sni_container_refs: Vec<String>,
    pub client_authentication: Option<String>,
    pub client_ca_tls_container_ref: Option<String>,
    pub client_crl_container_ref: Option<String>,
    #[serde(flatten)]
    pub tls: TlsOptions,
    pub hsts_max_age: Option<u32>,
    pub hsts_include_subdomains: Option<bool>,
    pub hsts_preload: Option<bool>,
    pub l7policies: Vec<Policy>,
}

#[derive(Deserialize)]
pub struct TlsOptions {
    pub tls_ciphers: Option<String>,
    pub tls_versions: Option<Vec<String>>,
    pub alpn_protocols: Option<Vec<String>>,
}

#[derive(Deserialize)]
pub struct Policy {
    pub id: Id,
    pub name: Option<Label>,
    pub admin_state_up: bool,
    pub action: String,
    pub redirect_pool_id: Option<Id>,
    pub redirect_url: Option<String>,
    pub redirect_prefix: Option<String>,
    pub redirect_http_code: Option<u16>,
    pub rules: Vec<Rule>,
}

#[derive(Deserialize)]
pub struct Rule {
    pub id: Id,
    pub admin_state_up: bool,
    pub r#type: String,
    pub compare_type: String,
    pub key: Option<String>,
    pub value: String,
    pub invert: bool,
}

#[derive(Deserialize)]
pub struct Pool {
    pub id: Id,
    pub name: Option<Label>,
    pub admin_state_up: bool,
    pub protocol: String,
    pub lb_algorithm: String,
    pub session_persistence: Option<Persistence>,
    pub tls_enabled: bool,
    pub tls_container_ref: Option<String>,
    pub ca_tls_container_ref: Option<String>,
    pub crl_container_ref: Option<String>,
    #[serde(flatten)]
    pub tls: TlsOptions,
    pub members: Vec<Member>,
    pub healthmonitor: Option<Monitor>,
}

#[derive(Deserialize)]
pub struct Persistence {
    pub r#type: String,
    pub cookie_name: Option<String>,
    pub persistence_timeout: Option<i64>,
    pub persistence_granularity: Option<String>,
}

#[derive(Deserialize)]
pub struct Member {
    pub id: Id,
    pub name: Option<Label>,
    pub admin_state_up: bool,
    pub address: String,
    pub protocol_port: NonZeroU16,
    pub weight: Option<u16>,
    pub backup: bool,
    pub monitor_address: Option<String>,
    pub monitor_port: Option<NonZeroU16>,
    /// Why the provider has no port on the member's subnet.
    pub unreachable: Option<String>,
}

#[derive(Deserialize)]
pub struct Monitor {
    pub id: Id,
    pub admin_state_up: bool,
    pub r#type: String,
    pub delay: i64,
    pub timeout: i64,
    pub max_retries: u8,
    pub max_retries_down: u8,
    pub http_method: Option<String>,
    pub http_version: Option<f64>,
    pub url_path: Option<String>,
    pub domain_name: Option<String>,
    pub expected_codes: Option<String>,
}
