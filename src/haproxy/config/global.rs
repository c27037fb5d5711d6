//! The process as a whole: its files, and its size.

use serde::Serialize;

use super::names::{self, Backend};
use super::{Renderer, Site, frontend, quote};
use crate::model::LoadBalancer;

/// Pollers, pipes and the runtime socket's clients, for the largest number of threads.
const SPARE_DESCRIPTORS: u64 = 256;
/// As with the Python agent. An entry takes memory only while it is in use.
const LEAST_STICK_ENTRIES: u64 = 10_240;
/// haproxy counts descriptors in an `int`, and each connection's slot takes memory from the start.
const MOST_CONNECTIONS: u64 = 1_000_000;

#[derive(Serialize)]
pub struct GlobalView {
    uid: u32,
    gid: u32,
    jail: String,
    threads: u16,
    max_connections: u64,
    stats_socket: &'static str,
    state_file: String,
    has_http_client: bool,
    idle_close_on_response: bool,
    tls_directory: Option<String>,
    tls_sessions: u64,
    stick_entries: u64,
    access_log: Option<String>,
}

impl GlobalView {
    pub fn new(
        lb: &LoadBalancer,
        backends: &[Backend],
        renderer: &Renderer,
        site: &Site,
        directory: &str,
        warnings: &mut Vec<String>,
    ) -> GlobalView {
        let path = |name| quote::word(&format!("{directory}/{name}"));
        let wanted = wanted_connections(lb, renderer.settings.max_connections);
        let possible = possible_connections(lb, backends, site);
        if wanted > possible {
            warnings.push(if possible == MOST_CONNECTIONS {
                format!("connections are capped at {possible}, not {wanted}: that is the most for one load balancer")
            } else {
                let limit = site.max_descriptors;
                format!(
                    "connections are capped at {possible}, not {wanted}, to fit the limit of {limit} open files; \
                     raise LimitNOFILE for more"
                )
            });
        }
        let max_connections = wanted.min(possible);

        let terminates = names::frontends(lb).any(|listener| listener.tls.is_some());
        let uses_tls = terminates || backends.iter().any(|backend| backend.pool.tls.is_some());
        GlobalView {
            uid: site.uid,
            gid: site.gid,
            jail: path(names::JAIL),
            threads: lb.tuning.threads.unwrap_or(renderer.settings.threads),
            max_connections,
            stats_socket: names::STATS_SOCKET,
            state_file: path(names::STATE_FILE),
            has_http_client: renderer.capabilities.http_client_verifies(),
            idle_close_on_response: renderer.capabilities.idle_close_on_response(),
            tls_directory: uses_tls.then(|| path(names::TLS_DIRECTORY)),
            // The cache is touched whole at start, and haproxy's default of 20,000 sessions takes 4 MB.
            tls_sessions: (max_connections / 2).clamp(100, 20_000),
            stick_entries: LEAST_STICK_ENTRIES.max(max_connections * 5),
            access_log: lb.access_log.then(|| format!("/{}", names::ACCESS_LOG_SOCKET)),
        }
    }
}

fn wanted_connections(lb: &LoadBalancer, of_unlimited_listener: u32) -> u64 {
    let of_listener = |listener| u64::from(frontend::connection_limit(listener).unwrap_or(of_unlimited_listener));
    lb.tuning.max_connections.map_or_else(|| names::frontends(lb).map(of_listener).sum(), u64::from).max(1)
}

/// haproxy does not start unless it can have two descriptors for each connection and one for each socket and check.
fn possible_connections(lb: &LoadBalancer, backends: &[Backend], site: &Site) -> u64 {
    let sockets = names::frontends(lb).count() * lb.vip_addresses().count();
    let monitored = backends.iter().filter(|backend| backend.pool.enabled_monitor().is_some());
    let checks: usize = monitored.map(|backend| backend.pool.members.len()).sum();
    // In large steps, because moving the limit takes a reload and adding a member should not.
    let usual = (site.max_descriptors / 8).min(4096);
    let reserved = SPARE_DESCRIPTORS + ((sockets + checks) as u64).next_power_of_two().max(usual);
    (site.max_descriptors.saturating_sub(reserved) / 2).clamp(1, MOST_CONNECTIONS)
}
