//! What a load balancer's files and sections are called.
//!
//! Frontends, backends and servers take the ids of listeners, pools and members, as with the Python agent, so the
//! statistics of a process that it started read the same as ours.

use std::collections::{BTreeMap, BTreeSet};

use serde::Serialize;

use crate::haproxy::capabilities::Capabilities;
use crate::model::{
    Algorithm, Alpn, Id, Listener, ListenerProtocol, LoadBalancer, Persistence, Pool, PoolProtocol, Timeouts, Variant,
};

// In the load balancer's directory.
pub const STATS_SOCKET: &str = "haproxy_stats.sock";
/// Nobody else uses it, so no number of readers of the other can keep the agent out.
pub const AGENT_SOCKET: &str = "haproxy_agent.sock";
pub const STATE_FILE: &str = "haproxy.state";
pub const TLS_DIRECTORY: &str = "tls";
pub const LIST_DIRECTORY: &str = "lists";
pub const STICKY_DIR: &str = "sticky";
pub const TRIAL_DIRECTORY: &str = "trial";
pub const JAIL: &str = "jail";
/// In the jail, because haproxy looks it up for each line that it sends.
pub const ACCESS_LOG_SOCKET: &str = "log.sock";
/// Likewise. `templates/backend.j2` has haproxy log its checks' verdicts there.
pub const HEALTH_LOG_SOCKET: &str = "health.sock";

/// The file of a pool's sticky clients, which one process leaves to the next.
pub fn sticky_map(pool: &Id) -> String {
    format!("{STICKY_DIR}/{pool}.map")
}

/// The number of the list that retires a listener, far from those that haproxy hands out.
pub fn retired_list(port: u16) -> u32 {
    2_000_000_000 + u32::from(port)
}

/// A listener without `allowed_cidrs` has no file of them. Its list has this number, plus its port.
pub const OPEN_CIDR_LISTS: u32 = 2_000_100_000;
/// What is in such a list.
pub const EVERY_ADDRESS: [&str; 2] = ["0.0.0.0/0", "::/0"];

/// Something of a listener's that haproxy reads from a file, and lets the agent edit while it runs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, derive_more::Display)]
#[display("{port}.{kind}")]
pub struct List {
    pub port: u16,
    pub kind: ListKind,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, derive_more::Display)]
#[display(rename_all = "lowercase")]
pub enum ListKind {
    Certificates,
    Policies,
    Cidrs,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub(super) enum Mode {
    Http,
    Tcp,
}

impl Mode {
    pub fn of(listener: &Listener) -> Mode {
        let reads_http = listener.protocol.is_http() || listener.protocol == ListenerProtocol::Prometheus;
        if reads_http { Mode::Http } else { Mode::Tcp }
    }
}

/// A pool has one backend, and more when listeners that share it need different variants of it.
#[derive(Clone, Debug)]
pub(super) struct Backend<'a> {
    pub name: String,
    pub pool: &'a Pool,
    /// The name of the pool's first backend, which holds the stick table for all of them.
    pub primary: String,
    pub variant: Variant,
    /// A twin that speaks only HTTP/1.1, where haproxy cannot choose that for one request.
    pub is_for_websockets: bool,
    pub weight_divisor: u16,
    listeners: Vec<&'a Listener>,
}

/// One of a backend's timeouts, in milliseconds.
#[derive(Clone, Copy, Serialize)]
pub(super) struct Timeout {
    /// Of its listeners'. It also holds for checks, and for connections to members that several requests share.
    longest: u32,
    /// The listeners differ, so each request gets that of its own.
    varies: bool,
}

impl Backend<'_> {
    pub fn mode(&self) -> Mode {
        if self.variant.is_http { Mode::Http } else { Mode::Tcp }
    }

    /// `member_connect` and `member_data`.
    pub fn timeouts(&self) -> [Timeout; 2] {
        let fields: [fn(Timeouts) -> u32; 2] = [|it| it.member_connect, |it| it.member_data];
        fields.map(|field| {
            let all = || self.listeners.iter().map(|listener| field(listener.timeouts.in_force()));
            Timeout { longest: all().max().unwrap_or(field(Timeouts::default())), varies: all().min() != all().max() }
        })
    }

    /// Cookies can be seen only in HTTP mode.
    pub fn persistence(&self) -> Option<&Persistence> {
        let visible = |kind: &&Persistence| self.variant.is_http || matches!(kind, Persistence::SourceIp { .. });
        self.pool.persistence.as_ref().filter(visible)
    }

    pub fn offers_both_protocols(&self) -> bool {
        let offers = |protocol| self.pool.tls.as_ref().is_some_and(|tls| tls.options.alpn.contains(&protocol));
        self.variant.is_http && offers(Alpn::Http2) && offers(Alpn::Http11)
    }

    fn websocket_twin(&self) -> Self {
        let name = match self.name.strip_prefix('.') {
            Some(prefixed) => format!(".ws-{prefixed}"),
            None => format!(".ws.{}", self.name),
        };
        Backend { name, is_for_websockets: true, ..self.clone() }
    }
}

/// The listeners that have a frontend, named by their id, in an order that the model's does not affect.
pub(super) fn frontends(lb: &LoadBalancer) -> impl Iterator<Item = &Listener> {
    let mut listeners: Vec<_> = lb.open_listeners().filter(|each| each.protocol != ListenerProtocol::Udp).collect();
    listeners.sort_by_key(|listener| listener.port);
    listeners.into_iter()
}

/// Every enabled pool but UDP ones has a backend, so that its members are checked before any listener uses it.
pub(super) fn backends<'a>(lb: &'a LoadBalancer, capabilities: &Capabilities) -> Vec<Backend<'a>> {
    let mut users: BTreeMap<&Id, Vec<&Listener>> = BTreeMap::new();
    for listener in frontends(lb) {
        for pool in listener.pool_ids() {
            users.entry(pool).or_default().push(listener);
        }
    }
    let mut pools: Vec<_> =
        lb.pools.iter().filter(|pool| pool.admin_state_up && pool.protocol != PoolProtocol::Udp).collect();
    pools.sort_by_key(|pool| &pool.id);

    let listener_ids: BTreeSet<&Id> = lb.listeners.iter().map(|listener| &listener.id).collect();

    let mut backends: Vec<Backend> = Vec::new();
    for pool in pools {
        let mut users = users.remove(&pool.id).unwrap_or_default();
        let variant = |listener| Variant::new(pool, listener, capabilities.timeouts_per_request());
        // The primary must be able to see cookies if any backend of the pool can.
        users.sort_by_key(|&listener| !variant(Some(listener)).is_http);
        // Later versions of haproxy refuse a frontend and a backend of one name.
        let primary = if listener_ids.contains(&pool.id) { format!(".pool.{}", pool.id) } else { pool.id.to_string() };
        let backend = |name, variant, listeners| Backend {
            name,
            pool,
            primary: primary.clone(),
            variant,
            is_for_websockets: false,
            weight_divisor: 1,
            listeners,
        };

        let first = backends.len();
        backends.push(backend(primary.clone(), variant(users.first().copied()), Vec::new()));
        for listener in users {
            let variant = variant(Some(listener));
            if let Some(same) = backends[first..].iter_mut().find(|backend| backend.variant == variant) {
                same.listeners.push(listener);
            } else {
                let name = format!(".port{}.{}", listener.port, pool.id);
                backends.push(backend(name, variant, vec![listener]));
            }
        }
    }
    if !capabilities.chooses_websocket_protocol() {
        let used = backends.iter().filter(|backend| backend.offers_both_protocols() && !backend.listeners.is_empty());
        backends.extend(used.map(Backend::websocket_twin).collect::<Vec<_>>());
    }
    scale_hashed_weights(&mut backends);
    backends
}

/// A consistent hash takes haproxy about 800 bytes for each unit of weight, and time to start in proportion. The
/// divisor is a power of two, so that few changes move it.
fn scale_hashed_weights(backends: &mut [Backend]) {
    const MOST_WEIGHT: u64 = 100_000;
    let is_hashed =
        |backend: &&mut Backend| matches!(backend.pool.algorithm, Algorithm::SourceIp | Algorithm::SourceIpPort);
    let mut hashed: Vec<_> = backends.iter_mut().filter(is_hashed).collect();
    let members = || hashed.iter().flat_map(|backend| &backend.pool.members);
    let fits = |divisor: &u16| members().map(|it| u64::from(it.weight.div_ceil(*divisor))).sum::<u64>() <= MOST_WEIGHT;
    let divisor = (0..8).map(|power| 1 << power).find(fits).unwrap_or(256);
    hashed.iter_mut().for_each(|backend| backend.weight_divisor = divisor);
}

/// The persistence cookie of a pool that has the name to itself, as with the Python agent and the amphora.
pub(super) const LONE_COOKIE: &str = "SRV";

/// Whether two pools would use that cookie. A browser keeps one of each name for a host, whatever the port.
pub(super) fn shares_cookies(backends: &[Backend]) -> bool {
    let uses_it = |backend: &&Backend| match backend.persistence() {
        Some(Persistence::AppCookie(name)) => &**name == LONE_COOKIE,
        other => other == Some(&Persistence::HttpCookie),
    };
    let users = backends.iter().filter(|backend| !backend.listeners.is_empty()).filter(uses_it);
    users.map(|backend| &backend.pool.id).collect::<BTreeSet<_>>().len() > 1
}

/// The cookie of a pool that is not alone.
pub(super) fn own_cookie(pool: &Id) -> String {
    format!("{LONE_COOKIE}_{}", hex::encode(&crate::digest::sha256(pool.as_bytes())[..6]))
}

/// What a request notes of the pool that a policy chose. It stays the same as policies come and go, and is never 0.
pub(super) fn pool_number(pool: &Id) -> u64 {
    let digest = crate::digest::sha256(pool.as_bytes());
    (digest[..8].iter().fold(0, |number, byte| number << 8 | u64::from(*byte)) >> 2) + 1
}

/// The id of a backend's pool. No id starts with a dot, so a name that does has a prefix that ends at the next.
pub fn pool_of(backend: &str) -> &str {
    backend.strip_prefix('.').and_then(|rest| rest.split_once('.')).map_or(backend, |(_, pool)| pool)
}

/// The backends through which a listener reaches a pool.
#[derive(Clone, Copy, Default, Serialize)]
pub(super) struct Route<'a> {
    pub backend: &'a str,
    pub websocket_backend: Option<&'a str>,
    /// They take their timeouts from the listener.
    pub asks_for_timeouts: bool,
}

/// By the ids of the listener and the pool. A disabled pool has none.
pub(super) type Routes<'a> = BTreeMap<(&'a Id, &'a Id), Route<'a>>;

pub(super) fn routes<'a>(backends: &'a [Backend]) -> Routes<'a> {
    let mut routes = Routes::new();
    for backend in backends {
        let asks_for_timeouts = backend.timeouts().iter().any(|timeout| timeout.varies);
        for listener in &backend.listeners {
            let route = routes.entry((&listener.id, &backend.pool.id)).or_default();
            route.asks_for_timeouts = asks_for_timeouts;
            if backend.is_for_websockets {
                route.websocket_backend = Some(&backend.name);
            } else {
                route.backend = &backend.name;
            }
        }
    }
    routes
}
