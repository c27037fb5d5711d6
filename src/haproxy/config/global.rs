//! The process as a whole: its files, and its size.

use serde::Serialize;

use super::capacity::Capacity;
use super::names::{self, Backend, Mode};
use super::peers::PeersView;
use super::threads::Threads;
use super::{Renderer, Site, quote};
use crate::model::LoadBalancer;

/// As with the Python agent. An entry takes memory only while it is in use.
const LEAST_STICK_ENTRIES: u64 = 10_240;
/// For a load balancer that only relays bytes. With HTTP, the buffer is also the limit on a request's head.
const RELAY_BUFFER_BYTES: u64 = 96 << 10;

#[derive(Serialize)]
pub struct GlobalView {
    uid: u32,
    gid: u32,
    jail: String,
    threads: u16,
    threads_note: Option<String>,
    max_connections: u64,
    extra_descriptors: u64,
    pipes: u64,
    buffer_bytes: Option<u64>,
    splices_http: bool,
    splices_https: bool,
    check_spread: u128,
    stats_socket: &'static str,
    agent_socket: &'static str,
    state_file: String,
    has_http_client: bool,
    idle_close_on_response: bool,
    deletes_headers_by_pattern: bool,
    has_websocket_backends: bool,
    tls_directory: Option<&'static str>,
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
        let reads_http = names::frontends(lb).any(|listener| Mode::of(listener) == Mode::Http);
        let uses_tls = terminates || backends.iter().any(|backend| backend.pool.tls.is_some());
        let threads = Threads::new(lb, &renderer.settings, site);
        GlobalView {
            uid: site.uid,
            gid: site.gid,
            jail: path(names::JAIL),
            threads: threads.count,
            threads_note: threads.note,
            max_connections,
            extra_descriptors: capacity.extra_descriptors,
            pipes: capacity.pipes,
            buffer_bytes: (!reads_http).then_some(RELAY_BUFFER_BYTES),
            splices_http: renderer.capabilities.splices_http(),
            splices_https: reads_http && renderer.capabilities.counts_spliced_bytes(),
            check_spread: super::CHECK_SPREAD.as_millis(),
            stats_socket: names::STATS_SOCKET,
            agent_socket: names::AGENT_SOCKET,
            state_file: path(names::STATE_FILE),
            has_http_client: renderer.capabilities.http_client_verifies(),
            idle_close_on_response: renderer.capabilities.idle_close_on_response(),
            deletes_headers_by_pattern: renderer.capabilities.deletes_headers_by_pattern(),
            has_websocket_backends: backends.iter().any(|backend| backend.is_for_websockets),
            tls_directory: uses_tls.then_some(names::TLS_DIRECTORY),
            // The cache is touched whole at start, and haproxy's default of 20,000 sessions takes 4 MB.
            tls_sessions: (max_connections / 2).clamp(100, 20_000),
            stick_entries: LEAST_STICK_ENTRIES.max(max_connections * 5),
            access_log: lb.access_log.then(|| format!("/{}", names::ACCESS_LOG_SOCKET)),
            peers: site.peering.as_ref().map(PeersView::new),
        }
    }
}
