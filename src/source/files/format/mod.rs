//! The standalone file, field by field. These types both parse it and give its JSON Schema, so their comments are
//! what an editor shows.

mod values;

use std::collections::BTreeMap;
use std::net::IpAddr;

use schemars::JsonSchema;
use serde::Deserialize;

use crate::model::{self, keywords};
pub use values::{Cidr, Container, Parsed, PortNumber, Word};

pub fn schema() -> schemars::Schema {
    schemars::schema_for!(LoadBalancer)
}

/// Declares one of Octavia's objects, with the fields that all of them have.
macro_rules! object {
    ($(#[$meta:meta])* pub struct $name:ident { $($fields:tt)* }) => {
        $(#[$meta])*
        #[derive(Deserialize, JsonSchema)]
        #[serde(deny_unknown_fields)]
        pub struct $name {
            $($fields)*
            /// False keeps the object configured but out of service.
            #[serde(default = "enabled")]
            pub admin_state_up: bool,
            /// A note for whoever reads the file.
            #[serde(default, rename = "description")]
            _description: String,
            /// Labels for your own tools.
            #[serde(rename = "tags")]
            _tags: Option<Vec<String>>,
        }
    };
}

fn enabled() -> bool {
    true
}

object! {
    /// One load balancer of `lbaas-agent standalone`. The file's name without its extension is its id.
    pub struct LoadBalancer {
        /// Shown by `status`, which also finds a load balancer by it.
        #[serde(default)]
        pub name: String,
        /// The address that clients connect to.
        pub vip_address: Parsed<IpAddr>,
        /// The network that `vip_address` is on.
        pub vip_network: Network,
        /// More addresses on the same bridge, of either family.
        #[serde(default)]
        pub additional_vips: Vec<AdditionalVip>,
        /// Other networks that members are on. Each gets a port, which carries no listener.
        #[serde(default)]
        pub member_networks: Vec<Network>,
        #[serde(default)]
        pub listeners: Vec<Listener>,
        #[serde(default)]
        pub pools: Vec<Pool>,
        /// More than the host's defaults, for a busy load balancer.
        #[serde(default)]
        pub tuning: Tuning,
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
    pub bridge: Option<Parsed<model::DeviceName>>,
    /// An existing Open vSwitch bridge, instead of `bridge`.
    pub ovs_bridge: Option<Parsed<model::DeviceName>>,
    /// The VLAN tag on `ovs_bridge`.
    pub vlan: Option<u16>,
    /// The subnet, such as 192.0.2.0/24.
    pub cidr: Parsed<Cidr>,
    /// The load balancer's own address. Required on a member network, and only there.
    pub address: Option<Parsed<IpAddr>>,
    pub gateway_ip: Option<Parsed<IpAddr>>,
    #[serde(default)]
    pub host_routes: Vec<HostRoute>,
    pub mtu: Option<u32>,
    /// By default, one derived from the id and the address.
    pub mac_address: Option<Parsed<model::Mac>>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct AdditionalVip {
    pub ip_address: Parsed<IpAddr>,
    /// By default, that of `vip_network`.
    pub cidr: Option<Parsed<Cidr>>,
    pub gateway_ip: Option<Parsed<IpAddr>>,
    #[serde(default)]
    pub host_routes: Vec<HostRoute>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct HostRoute {
    pub destination: Parsed<Cidr>,
    pub nexthop: Parsed<IpAddr>,
}

#[derive(Default, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Tuning {
    /// haproxy's threads.
    pub threads: Option<u16>,
    /// Connections at once, over all listeners.
    pub max_connections: Option<u32>,
    /// A memory limit in MiB.
    pub memory_mib: Option<u32>,
}

keywords!(ClientAuthentication { None = "NONE", Optional = "OPTIONAL", Mandatory = "MANDATORY" });

object! {
    /// Known by its protocol and port.
    pub struct Listener {
        #[serde(default)]
        pub name: String,
        pub protocol: Word<model::ListenerProtocol>,
        pub protocol_port: PortNumber,
        /// The name of the pool for requests that no policy matches.
        pub default_pool: Option<String>,
        /// -1, the default, is no limit.
        pub connection_limit: Option<i64>,
        /// If given, only these clients may connect.
        #[serde(default)]
        pub allowed_cidrs: Vec<Parsed<Cidr>>,
        /// Milliseconds that a client may stay silent; 50000 by default.
        pub timeout_client_data: Option<u32>,
        /// Milliseconds to connect to a member; 5000 by default.
        pub timeout_member_connect: Option<u32>,
        /// Milliseconds that a member may stay silent; 50000 by default.
        pub timeout_member_data: Option<u32>,
        /// Milliseconds to wait for content to inspect; 0 by default.
        pub timeout_tcp_inspect: Option<u32>,
        /// Headers to add to each request.
        #[serde(default)]
        pub insert_headers: BTreeMap<Word<model::InsertHeader>, bool>,
        /// The certificate of a TERMINATED_HTTPS listener.
        pub default_tls_container_ref: Option<Container>,
        /// More certificates, chosen by the name that the client asks for.
        #[serde(default)]
        pub sni_container_refs: Vec<Container>,
        /// TLSv1.2 and TLSv1.3 by default.
        pub tls_versions: Option<Vec<Word<model::TlsVersion>>>,
        /// An OpenSSL cipher list.
        pub tls_ciphers: Option<Parsed<model::Ciphers>>,
        /// In order of preference; h2, http/1.1 and http/1.0 by default.
        pub alpn_protocols: Option<Vec<Word<model::Alpn>>>,
        /// NONE by default.
        pub client_authentication: Option<Word<ClientAuthentication>>,
        /// A PEM file of the authorities that sign clients' certificates.
        pub client_ca_tls_container_ref: Option<String>,
        /// A PEM file of revoked client certificates.
        pub client_crl_container_ref: Option<String>,
        /// Seconds. Giving it switches Strict-Transport-Security on.
        pub hsts_max_age: Option<u32>,
        #[serde(default)]
        pub hsts_include_subdomains: bool,
        #[serde(default)]
        pub hsts_preload: bool,
        /// The first that matches wins.
        #[serde(default)]
        pub l7policies: Vec<Policy>,
    }
}

keywords!(Action {
    Reject = "REJECT",
    RedirectToPool = "REDIRECT_TO_POOL",
    RedirectToUrl = "REDIRECT_TO_URL",
    RedirectPrefix = "REDIRECT_PREFIX",
});

object! {
    /// Matches a request when all its rules do.
    pub struct Policy {
        #[serde(default)]
        pub name: String,
        pub action: Word<Action>,
        /// Its place among the listener's policies, from 1. By default, the order written.
        pub position: Option<std::num::NonZeroU32>,
        /// A pool's name, for REDIRECT_TO_POOL.
        pub redirect_pool: Option<String>,
        /// For REDIRECT_TO_URL.
        pub redirect_url: Option<Parsed<model::Line>>,
        /// For REDIRECT_PREFIX.
        pub redirect_prefix: Option<Parsed<model::Line>>,
        /// 301, 302, 303, 307 or 308; 302 by default.
        pub redirect_http_code: Option<u16>,
        #[serde(default)]
        pub rules: Vec<Rule>,
    }
}

object! {
    pub struct Rule {
        #[serde(rename = "type")]
        pub kind: Word<model::RuleType>,
        pub compare_type: Word<model::Comparison>,
        /// The name of the header, cookie or DN field.
        pub key: Option<Parsed<model::Token>>,
        pub value: Parsed<model::Line>,
        #[serde(default)]
        pub invert: bool,
        #[serde(default, rename = "name")]
        _name: String,
    }
}

object! {
    pub struct Pool {
        /// What listeners and policies call it.
        pub name: String,
        pub protocol: Word<model::PoolProtocol>,
        pub lb_algorithm: Word<model::Algorithm>,
        pub session_persistence: Option<Persistence>,
        /// Speaks TLS to the members.
        #[serde(default)]
        pub tls_enabled: bool,
        /// The client certificate to show to members.
        pub tls_container_ref: Option<Container>,
        /// A PEM file of the authorities that sign members' certificates. Without it they are not verified.
        pub ca_tls_container_ref: Option<String>,
        /// A PEM file of revoked member certificates.
        pub crl_container_ref: Option<String>,
        /// TLSv1.2 and TLSv1.3 by default.
        pub tls_versions: Option<Vec<Word<model::TlsVersion>>>,
        /// An OpenSSL cipher list.
        pub tls_ciphers: Option<Parsed<model::Ciphers>>,
        /// In order of preference; for an HTTP pool, h2, http/1.1 and http/1.0 by default.
        pub alpn_protocols: Option<Vec<Word<model::Alpn>>>,
        pub healthmonitor: Option<Monitor>,
        #[serde(default)]
        pub members: Vec<Member>,
    }
}

keywords!(PersistenceType { SourceIp = "SOURCE_IP", HttpCookie = "HTTP_COOKIE", AppCookie = "APP_COOKIE" });

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Persistence {
    #[serde(rename = "type")]
    pub kind: Word<PersistenceType>,
    /// For APP_COOKIE.
    pub cookie_name: Option<Parsed<model::Token>>,
    /// Seconds, for SOURCE_IP in a UDP pool.
    pub persistence_timeout: Option<u32>,
    /// A netmask that groups clients, for SOURCE_IP in a UDP pool.
    pub persistence_granularity: Option<Parsed<IpAddr>>,
}

object! {
    /// Known by its address and port.
    pub struct Member {
        #[serde(default)]
        pub name: String,
        pub address: Parsed<IpAddr>,
        pub protocol_port: PortNumber,
        /// 0 to 256; 1 by default. 0 takes no new connections.
        pub weight: Option<u16>,
        /// Used only when every other member is down.
        #[serde(default)]
        pub backup: bool,
        /// Checked instead of `address`.
        pub monitor_address: Option<Parsed<IpAddr>>,
        /// Checked instead of `protocol_port`.
        pub monitor_port: Option<PortNumber>,
    }
}

keywords!(MonitorType {
    Http = "HTTP",
    Https = "HTTPS",
    TlsHello = "TLS-HELLO",
    Tcp = "TCP",
    Ping = "PING",
    UdpConnect = "UDP-CONNECT",
});

object! {
    pub struct Monitor {
        #[serde(rename = "type")]
        pub kind: Word<MonitorType>,
        /// Seconds between checks.
        pub delay: u32,
        /// Seconds that one check may take.
        pub timeout: u32,
        /// Successes that bring a member back, 1 to 10.
        pub max_retries: u8,
        /// Failures that take a member out, 1 to 10; 3 by default.
        pub max_retries_down: Option<u8>,
        /// GET by default.
        pub http_method: Option<Word<model::HttpMethod>>,
        /// 1.0, the default, or 1.1.
        #[schemars(with = "Option<Parsed<model::HttpVersion>>")]
        pub http_version: Option<Word<model::HttpVersion>>,
        /// / by default.
        pub url_path: Option<Parsed<model::UrlPath>>,
        /// The Host header; needs http_version 1.1.
        pub domain_name: Option<Parsed<model::HostName>>,
        /// Such as 200, the default, "200,202" or 200-204.
        pub expected_codes: Option<Parsed<model::ExpectedCodes>>,
        #[serde(default, rename = "name")]
        _name: String,
    }
}
