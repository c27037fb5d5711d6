//! The top of a standalone file: what the spec leaves to each source. As there, comments are what an editor shows.

use std::net::IpAddr;
use std::sync::LazyLock;

use schemars::{JsonSchema, Schema};
use serde::Deserialize;
use serde_json::Value;

use crate::model;
use crate::source::spec::{Cidr, Listener, Pool, object};

pub static SCHEMA: LazyLock<Schema> = LazyLock::new(|| {
    let mut schema = schemars::schema_for!(LoadBalancer);
    // Otherwise a file that is cut short would empty its last pool. Octavia's members are read apart from their pool.
    if let Some(Value::Array(required)) = schema.pointer_mut("/$defs/Pool/required") {
        required.push("members".into());
    }
    schema
});

object! {
    /// One load balancer of `lbaas-agent standalone`. The file's name without its extension is its id.
    pub struct LoadBalancer {
        /// Shown by `status`, which also finds a load balancer by it.
        #[serde(default)]
        pub name: String,
        /// The address that clients connect to.
        pub vip_address: IpAddr,
        /// The network that `vip_address` is on.
        #[schemars(extend("examples" = [{"bridge": "br-lb", "cidr": "192.0.2.0/24"}]))]
        pub vip_network: Network,
        /// More addresses on the same bridge, of either family.
        #[serde(default)]
        pub additional_vips: Vec<AdditionalVip>,
        /// Other networks that members are on. Each gets a port, which carries no listener.
        #[serde(default)]
        pub member_networks: Vec<Network>,
        /// The hosts that share the VIPs, each of which gets this same file. One has them, and the others stand by.
        #[serde(default)]
        pub instances: Vec<Instance>,
        /// Write [] for none.
        pub listeners: Vec<Listener>,
        #[serde(default)]
        pub pools: Vec<Pool>,
        /// More than the host's defaults, for a busy load balancer.
        #[serde(default)]
        pub tuning: model::Tuning,
        /// Logs each request or connection through the agent.
        #[serde(default)]
        pub access_log: bool,
        /// Where an editor finds this schema.
        #[serde(rename = "$schema")]
        _schema: Option<String>,
    }
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Network {
    /// An existing Linux bridge.
    pub bridge: Option<model::DeviceName>,
    /// An existing Open vSwitch bridge, instead of `bridge`.
    pub ovs_bridge: Option<model::DeviceName>,
    /// The VLAN tag on `ovs_bridge`.
    pub vlan: Option<u16>,
    /// The subnet, such as 192.0.2.0/24.
    pub cidr: Cidr,
    /// The load balancer's own address. Required on a member network unless there are `instances`, and only there.
    pub address: Option<IpAddr>,
    pub gateway_ip: Option<IpAddr>,
    #[serde(default)]
    pub host_routes: Vec<HostRoute>,
    /// By default, the bridge's.
    pub mtu: Option<u32>,
    /// By default, one derived from the id and the address.
    pub mac_address: Option<model::Mac>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Instance {
    /// The `host` setting of its agent, which by default is the machine's host name.
    pub host: model::HostName,
    /// Its own address on `vip_network`.
    pub address: IpAddr,
    /// One on each member network, and one in the subnet of any additional VIP that members are in.
    #[serde(default)]
    pub additional_addresses: Vec<IpAddr>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct AdditionalVip {
    pub ip_address: IpAddr,
    /// By default, that of `vip_network`.
    pub cidr: Option<Cidr>,
    pub gateway_ip: Option<IpAddr>,
    #[serde(default)]
    pub host_routes: Vec<HostRoute>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct HostRoute {
    pub destination: Cidr,
    pub nexthop: IpAddr,
}
