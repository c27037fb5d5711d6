//! The table of options. It drives parsing and the check for misspellings, and the sample and the reference in the
//! docs are generated from it: after a change, run `UPDATE_DOCS=1 cargo nextest run settings`.

use std::net::SocketAddr;
use std::ops::RangeInclusive;
use std::path::PathBuf;
use std::time::Duration;

use super::resolve::{Assignments, Name, Spec};
use super::values::*;

/// Where a standalone agent keeps its state unless told otherwise.
pub const STANDALONE_STATE_DIR: &str = "/var/lib/lbaas-agent";

/// Where the load balancers come from.
#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum Mode {
    Neutron,
    LbaasV1,
    Standalone,
    Octavia,
}

/// Every option, with the default that it has in this mode.
pub(super) fn defaults(mode: Mode) -> Vec<Spec> {
    let default = |spec: &Spec| match (mode, spec.name) {
        (Mode::Standalone, "state_path") => STANDALONE_STATE_DIR,
        (Mode::Standalone, "loadbalancer_state_path") => "$state_path",
        (Mode::Standalone | Mode::LbaasV1, "ovsdb_connection") => "unix:/run/openvswitch/db.sock",
        (Mode::Octavia, "control_exchange") => "octavia",
        (Mode::Octavia, "heartbeat_timeout_threshold") => "10",
        _ => spec.default,
    };
    OPTIONS.iter().map(|spec| Spec { default: default(spec), ..*spec }).collect()
}

/// Each option is `[section] name: Type = "default", parser;` under its help text.
macro_rules! options {
    ($($group:ident: $Group:ident {
        $($(#[doc = $help:literal])+ [$section:ident] $name:ident: $type:ty = $default:literal, $parse:expr;)+
    })+) => {
        #[derive(Clone, Debug)]
        pub struct Settings {
            $(pub $group: $Group,)+
            /// Options that are misspelt, or set but not honoured. `logging::start` logs them.
            pub warnings: Vec<String>,
        }

        $(
            #[derive(Clone, Debug)]
            pub struct $Group {
                $($(#[doc = $help])+ pub $name: $type,)+
            }

            impl $Group {
                /// Gives an option of this group another value, if there is such an option.
                #[allow(dead_code, reason = "only the broker's options have a second source, in transport_url")]
                pub fn set(&mut self, section: &str, name: &str, text: &str) -> Option<Result<(), String>> {
                    match (section, name) {
                        $((stringify!($section), stringify!($name)) => {
                            Some(($parse)(text).map(|value| self.$name = value))
                        })+
                        _ => None,
                    }
                }
            }
        )+

        pub(super) const OPTIONS: &[Spec] = &[$($(Spec {
            section: stringify!($section),
            name: stringify!($name),
            default: $default,
            #[cfg(test)]
            help: &[$($help),+],
        },)+)+];

        impl Settings {
            pub(super) fn from_assignments(assignments: &Assignments) -> anyhow::Result<Self> {
                Ok(Self {
                    $($group: $Group {
                        $($name: assignments.value(stringify!($section), stringify!($name), $parse)?,)+
                    },)+
                    warnings: Vec::new(),
                })
            }
        }
    };
}

options! {
    agent: Agent {
        /// This host's name among a file's `instances`, or in Neutron, where it is its L2 agent's. If empty, the
        /// machine's host name.
        [DEFAULT] host: String = "", host_name;
        /// The base of `loadbalancer_state_path`. In standalone mode the default is /var/lib/lbaas-agent.
        [DEFAULT] state_path: PathBuf = "/var/lib/neutron", absolute_path;
        /// Seconds between readings of health and statistics, and between checks for drift. 0 or less means 1.
        [DEFAULT] periodic_interval: Duration = "10", seconds_or(1.0);
        /// Seconds between full comparisons with the server or the directory, which make up for lost messages.
        [DEFAULT] resync_interval: Duration = "600", interval;
        /// How many load balancers are worked on at once.
        [DEFAULT] parallelism: usize = "16", number(1..=1024);
        /// Address and port of /metrics and /healthz, such as 127.0.0.1:9876. If empty, they are off.
        [DEFAULT] metrics_address: Option<SocketAddr> = "", optional(socket_address);
        /// Seconds between heartbeats to neutron-server. 0 or empty sends none, and less than 0 means 1.
        [agent] report_interval: Duration = "30", seconds_or_off;
        /// The Octavia availability zone that this host serves.
        [agent] availability_zone: String = "nova", text;
        /// The most that the Octavia provider places here, as the sum of the flavors' sizes. If empty, there is no limit.
        [agent] capacity: Option<u32> = "", optional(number(1..=1_000_000));
    }

    logging: Logging {
        /// Log every step.
        [DEFAULT] debug: bool = "false", boolean;
        /// Log to this file, which logrotate may move or truncate at any time.
        [DEFAULT] log_file: Option<PathBuf> = "", optional(path);
        /// The directory of a relative `log_file`. By itself, it gives a file named after the program.
        [DEFAULT] log_dir: Option<PathBuf> = "", optional(path);
        /// Log to the journal, with fields. A systemd service with no log file does so anyway.
        [DEFAULT] use_journal: bool = "false", boolean;
        /// Log to standard error even when there is another destination.
        [DEFAULT] use_stderr: bool = "false", boolean;
        /// Write one JSON object a line to the file and to standard error, in place of text.
        [DEFAULT] use_json: bool = "false", boolean;
    }

    network: Network {
        /// How Neutron ports are plugged: linuxbridge or openvswitch, or the class path of either. Required in the
        /// Neutron and Octavia modes.
        [DEFAULT] interface_driver: Option<InterfaceDriver> = "", optional(interface_driver);
        /// The Open vSwitch bridge of Neutron ports.
        [DEFAULT] ovs_integration_bridge: String = "br-int", text;
        /// Plug into Open vSwitch with a veth pair in place of an internal port.
        [DEFAULT] ovs_use_veth: bool = "false", boolean;
        /// The MTU of ports under LBaaS v1, whose server does not give one. If empty, 1500.
        [DEFAULT] network_device_mtu: Option<u32> = "", optional(number(0..=65_535));
        /// The Open vSwitch database: tcp:HOST:PORT or unix:PATH. In the standalone and LBaaS v1 modes the default is
        /// unix:/run/openvswitch/db.sock.
        [ovs] ovsdb_connection: OvsdbAddress = "tcp:127.0.0.1:6640", ovsdb_address;
        /// Seconds to wait for that database. 0 or less means 10.
        [ovs] ovsdb_timeout: Duration = "10", seconds_or(10.0);
        /// How many gratuitous ARPs or neighbour advertisements announce a new address. 0 sends none.
        [haproxy] send_gratuitous_arp: u32 = "3", |value| integer(value).map(|count| count.clamp(0, 1000) as u32);
    }

    haproxy: Haproxy {
        /// The state directory. In standalone mode the default is `$state_path` itself.
        [haproxy] loadbalancer_state_path: PathBuf = "$state_path/lbaas", absolute_path;
        /// The haproxy program: a path, or a name to find on PATH.
        [haproxy] binary: PathBuf = "haproxy", path;
        /// The group that haproxy runs in. If empty, the one with its uid's number.
        [haproxy] user_group: Option<String> = "", optional(text);
        /// Each load balancer gets a uid of its own from FIRST-LAST. If empty, all run as nobody.
        [haproxy] uid_range: Option<RangeInclusive<u32>> = "70000-99999", optional(uid_range);
        /// A directory of templates that add to haproxy's configuration. They are checked at start.
        [haproxy] template_dir: Option<PathBuf> = "", optional(absolute_path);
        /// Threads of a load balancer that does not ask for a number. If empty, one, and more once it is busy.
        [haproxy] threads: Option<u16> = "", optional(number(1..=64));
        /// The most threads that a busy load balancer gains, as far as cores, `cpu_limit` and `task_limit` allow.
        [haproxy] max_threads: u16 = "8", number(1..=64);
        /// Connections of a listener with no limit, as far as descriptors allow.
        [haproxy] max_connections: u32 = "50000", number(1..=10_000_000);
        /// Memory that one load balancer's replaced processes may hold, beyond what their connections need.
        [haproxy] max_draining_memory: u64 = "1G", bytes;
        /// How many replaced processes of one load balancer may be finishing their connections. If empty, any number.
        [haproxy] max_draining_processes: Option<usize> = "", optional(number(1..=1000));
        /// Seconds that a replaced process has to finish its connections. If empty, as long as they last.
        [haproxy] max_draining_time: Option<Duration> = "", optional(interval);
        /// Seconds that haproxy has to answer the agent. One that fails to twice in a row is replaced.
        [haproxy] answer_timeout: Duration = "5", interval;
        /// Under systemd, the memory limit of each load balancer, such as 512M. If empty, it follows its connections.
        [haproxy] memory_limit: Option<u64> = "", optional(bytes);
        /// Under systemd, the CPU limit of each load balancer, in percent of one core.
        [haproxy] cpu_limit: Option<u32> = "", optional(percent);
        /// Under systemd, the most threads and processes of each load balancer.
        [haproxy] task_limit: Option<u64> = "", optional(number(2..=1_000_000));
        /// What to do when a haproxy dies: respawn it, or exit the agent.
        [agent] check_child_processes_action: ChildAction = "respawn",
            one_of(&[("respawn", ChildAction::Respawn), ("exit", ChildAction::Exit)]);
        /// 0 or empty leaves a dead haproxy alone. With any other value a death is noticed at once.
        [agent] check_child_processes_interval: Duration = "60", seconds_or_off;
    }

    keepalived: Keepalived {
        /// The keepalived program: a path, or a name to find on PATH. Only load balancers with peers need it.
        [keepalived] binary: PathBuf = "keepalived", path;
        /// Seconds between the active instance's VRRP advertisements, in hundredths. A standby takes over after three
        /// are missing.
        [keepalived] advert_interval: Duration = "0.1", hundredths;
    }

    messaging: Messaging {
        /// The broker: `rabbit://USER:PASSWORD@HOST:PORT[,USER:PASSWORD@HOST:PORT...]/VHOST`.
        [DEFAULT] transport_url: Secret = "rabbit://", secret;
        /// The exchange of the RPC topics. In Octavia mode the default is octavia. If empty, the nameless one.
        [DEFAULT] control_exchange: String = "neutron", any_text;
        /// Seconds to wait for the answer to a call. 0 or less means 60.
        [DEFAULT] rpc_response_timeout: Duration = "60", seconds_or(60.0);
        /// Connect with TLS.
        [oslo_messaging_rabbit] ssl: bool = "false", boolean;
        /// The authorities that may sign the broker's certificate. If empty, the system's.
        [oslo_messaging_rabbit] ssl_ca_file: Option<PathBuf> = "", optional(path);
        /// A client certificate for the broker.
        [oslo_messaging_rabbit] ssl_cert_file: Option<PathBuf> = "", optional(path);
        /// The key of that certificate.
        [oslo_messaging_rabbit] ssl_key_file: Option<PathBuf> = "", optional(path);
        /// Require the broker's certificate to name the host of `transport_url`.
        [oslo_messaging_rabbit] ssl_enforce_hostname_verification: bool = "true", boolean;
        /// Seconds of silence after which a connection counts as dead. In Octavia mode the default is 10. 0 or
        /// less leaves it to the broker.
        [oslo_messaging_rabbit] heartbeat_timeout_threshold: Duration = "60", seconds_or(0.0);
        /// Seconds before the first attempt to reconnect. 0 or less means 0.05.
        [oslo_messaging_rabbit] rabbit_retry_interval: Duration = "1", seconds_or(0.05);
        /// The most seconds between attempts to reconnect. With 0 or less the pauses do not grow.
        [oslo_messaging_rabbit] rabbit_interval_max: Duration = "30", seconds_or(0.0);
        /// Declare durable exchanges and queues. This and the options below should match the server's.
        [oslo_messaging_rabbit] amqp_durable_queues: bool = "false", boolean;
        /// Declare exchanges and queues that vanish when unused.
        [oslo_messaging_rabbit] amqp_auto_delete: bool = "false", boolean;
        /// Declare topic queues as mirrored classic queues.
        [oslo_messaging_rabbit] rabbit_ha_queues: bool = "false", boolean;
        /// Declare topic queues as quorum queues.
        [oslo_messaging_rabbit] rabbit_quorum_queue: bool = "false", boolean;
        /// Declare reply and fanout queues as quorum queues, in place of exclusive ones.
        [oslo_messaging_rabbit] rabbit_transient_quorum_queue: bool = "false", boolean;
        /// How often a quorum queue delivers one message. 0 leaves it to the broker, and -1 is no limit.
        [oslo_messaging_rabbit] rabbit_quorum_delivery_limit: i64 = "0", integer;
        /// How many messages a quorum queue keeps in memory. 0 or less is no limit.
        [oslo_messaging_rabbit] rabbit_quorum_max_memory_length: i64 = "0", integer;
        /// How many bytes a quorum queue keeps in memory. 0 or less is no limit.
        [oslo_messaging_rabbit] rabbit_quorum_max_memory_bytes: i64 = "0", integer;
        /// Seconds after which the broker deletes an unused reply or fanout queue. 0 is never.
        [oslo_messaging_rabbit] rabbit_transient_queues_ttl: Duration = "1800", seconds_or(0.0);
    }

    certificates: Certificates {
        /// Where the Neutron mode gets certificates: barbican or local.
        [certificates] cert_manager_type: CertificateManager = "barbican",
            one_of(&[("barbican", CertificateManager::Barbican), ("local", CertificateManager::Local)]);
        /// The directory of the local store.
        [certificates] storage_path: PathBuf = "/var/lib/neutron-lbaas/certificates", path;
    }

    service_auth: ServiceAuth {
        /// Keystone's address. Needed for Barbican only.
        [service_auth] auth_url: Option<String> = "", optional(text);
        /// Keystone's API version: 2 or 3.
        [service_auth] auth_version: KeystoneVersion = "3", keystone_version;
        /// The user who reads tenants' certificates.
        [service_auth] admin_user: String = "admin", text;
        /// That user's password.
        [service_auth] admin_password: Option<Secret> = "", optional(secret);
        /// That user's domain.
        [service_auth] admin_user_domain: String = "Default", text;
        /// That user's project.
        [service_auth] admin_tenant_name: String = "admin", text;
        /// That project's domain.
        [service_auth] admin_project_domain: String = "Default", text;
        /// The region of Barbican's endpoint. If empty, any.
        [service_auth] region: String = "RegionOne", any_text;
        /// The interface of Barbican's endpoint: public, internal or admin.
        [service_auth] endpoint_type: String = "public", text;
        /// Do not verify the certificates of Keystone and Barbican.
        [service_auth] insecure: bool = "false", boolean;
        /// The root authorities of those certificates. If empty, the system's.
        [service_auth] cafile: Option<PathBuf> = "", optional(path);
        /// A client certificate for Keystone and Barbican.
        [service_auth] certfile: Option<PathBuf> = "", optional(path);
        /// The key of that certificate.
        [service_auth] keyfile: Option<PathBuf> = "", optional(path);
    }
}

pub(super) const RABBIT: &str = "oslo_messaging_rabbit";

/// Older spellings that oslo still reads, each with its present one.
pub(super) const FORMER_NAMES: &[(Name, Name)] = &[
    (("DEFAULT", "logfile"), ("DEFAULT", "log_file")),
    (("DEFAULT", "logdir"), ("DEFAULT", "log_dir")),
    (("DEFAULT", "loadbalancer_state_path"), ("haproxy", "loadbalancer_state_path")),
    (("DEFAULT", "user_group"), ("haproxy", "user_group")),
    (("DEFAULT", "ovs_vsctl_timeout"), ("ovs", "ovsdb_timeout")),
    (("DEFAULT", "rabbit_ha_queues"), (RABBIT, "rabbit_ha_queues")),
    (("DEFAULT", "amqp_auto_delete"), (RABBIT, "amqp_auto_delete")),
    (("DEFAULT", "rabbit_host"), (RABBIT, "rabbit_host")),
    (("DEFAULT", "rabbit_hosts"), (RABBIT, "rabbit_hosts")),
    (("DEFAULT", "rabbit_port"), (RABBIT, "rabbit_port")),
    (("DEFAULT", "rabbit_userid"), (RABBIT, "rabbit_userid")),
    (("DEFAULT", "rabbit_password"), (RABBIT, "rabbit_password")),
    (("DEFAULT", "rabbit_virtual_host"), (RABBIT, "rabbit_virtual_host")),
    (("DEFAULT", "rabbit_use_ssl"), (RABBIT, "ssl")),
    ((RABBIT, "rabbit_use_ssl"), (RABBIT, "ssl")),
    ((RABBIT, "kombu_ssl_ca_certs"), (RABBIT, "ssl_ca_file")),
    ((RABBIT, "kombu_ssl_certfile"), (RABBIT, "ssl_cert_file")),
    ((RABBIT, "kombu_ssl_keyfile"), (RABBIT, "ssl_key_file")),
];
