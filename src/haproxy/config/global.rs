//! The process as a whole: its files, and its size.

use serde::Serialize;

use super::capacity::Capacity;
use super::names::{self, Backend};
use super::peers::PeersView;
use super::{Renderer, Site, quote};
use crate::model::LoadBalancer;

/// As with the Python agent. An entry takes memory only while it is in use.
const LEAST_STICK_ENTRIES: u64 = 10_240;

#[derive(Serialize)]
pub struct GlobalView {
    uid: u32,
    gid: u32,
    jail: String,
    threads: u16,
    max_connections: u64,
    extra_descriptors: u64,
    check_spread: u128,
    stats_socket: &'static str,
    agent_socket: &'static str,
    state_file: String,
    has_http_client: bool,
    idle_close_on_response: bool,
    deletes_headers_by_pattern: bool,
    tls_directory: Option<String>,
    tls_sessions: u64,
    stick_entries: u64,
    access_log: Option<String>,
    peers: Option<PeersView>,
}

impl GlobalView {
    pub fn new(
        lb: &LoadBalancer,
        backends: &[Backend],
        renderer: &Renderer,
        site: &Site,
        directory: &str,
        capacity: &Capacity,
    ) -> GlobalView {
        let path = |name| quote::word(&format!("{directory}/{name}"));
        let max_connections = capacity.connections;
        let terminates = names::frontends(lb).any(|listener| listener.tls.is_some());
        let uses_tls = terminates || backends.iter().any(|backend| backend.pool.tls.is_some());
        GlobalView {
            uid: site.uid,
            gid: site.gid,
            jail: path(names::JAIL),
            threads: lb.tuning.threads.unwrap_or(renderer.settings.threads),
            max_connections,
            extra_descriptors: capacity.extra_descriptors,
            check_spread: super::CHECK_SPREAD.as_millis(),
            stats_socket: names::STATS_SOCKET,
            agent_socket: names::AGENT_SOCKET,
            state_file: path(names::STATE_FILE),
            has_http_client: renderer.capabilities.http_client_verifies(),
            idle_close_on_response: renderer.capabilities.idle_close_on_response(),
            deletes_headers_by_pattern: renderer.capabilities.deletes_headers_by_pattern(),
            tls_directory: uses_tls.then(|| path(names::TLS_DIRECTORY)),
            // The cache is touched whole at start, and haproxy's default of 20,000 sessions takes 4 MB.
            tls_sessions: (max_connections / 2).clamp(100, 20_000),
            stick_entries: LEAST_STICK_ENTRIES.max(max_connections * 5),
            access_log: lb.access_log.then(|| format!("/{}", names::ACCESS_LOG_SOCKET)),
            peers: site.peering.as_ref().map(PeersView::new),
        }
    }
}
