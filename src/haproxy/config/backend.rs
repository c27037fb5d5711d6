//! A pool as a backend.

use std::net::IpAddr;

use percent_encoding::{AsciiSet, CONTROLS, utf8_percent_encode};
use serde::Serialize;

use super::names::{self, Backend, Mode};
use super::tls::TlsFiles;
use super::{Site, quote, servers};
use crate::model::{Algorithm, Check, HttpCheck, HttpVersion, LoadBalancer, Persistence, Timeouts};

/// With all that is not ASCII, what a request line cannot carry as it is.
const BREAKS_REQUEST_LINE: &AsciiSet = &CONTROLS.add(b' ');

#[derive(Serialize)]
pub struct BackendView<'a> {
    name: &'a str,
    id: &'a str,
    mode: Mode,
    algorithm: Algorithm,
    timeouts: Timeouts,
    persistence: Option<&'static str>,
    cookie: Option<String>,
    /// The backend that declares the pool's stick table.
    table: &'a str,
    /// The file of the clients that the previous process knew.
    carried_clients: Option<String>,
    monitor: Option<MonitorView>,
    servers: Vec<String>,
}

#[derive(Serialize)]
struct MonitorView {
    timeout: u32,
    request: Option<String>,
    expected_codes: Option<String>,
    hello: bool,
}

impl<'a> BackendView<'a> {
    pub fn new(
        lb: &LoadBalancer,
        backend: &'a Backend,
        site: &Site,
        files: &mut TlsFiles,
        warnings: &mut Vec<String>,
    ) -> Self {
        let pool = backend.pool;
        let (persistence, cookie) = match backend.persistence() {
            None => (None, None),
            Some(Persistence::SourceIp { .. }) => (Some("SOURCE_IP"), None),
            Some(Persistence::HttpCookie) => (Some("HTTP_COOKIE"), None),
            Some(Persistence::AppCookie(name)) => (Some("APP_COOKIE"), Some(quote::fetch_argument(name))),
        };
        if persistence.is_none() && pool.persistence.is_some() && backend.name == backend.primary {
            warnings.push(format!(
                "pool {} has cookie persistence, which takes effect only on HTTP traffic; use SOURCE_IP",
                pool.id
            ));
        }
        BackendView {
            name: &backend.name,
            id: &pool.id,
            mode: backend.variant.mode,
            algorithm: pool.algorithm,
            timeouts: backend.variant.timeouts,
            persistence,
            cookie,
            table: &backend.primary,
            carried_clients: site.carries_clients.then(|| names::sticky_map(&pool.id)),
            monitor: servers::own_monitor(pool).map(|monitor| {
                let http = match &monitor.check {
                    Check::Http(http) | Check::Https(http) => Some(http),
                    _ => None,
                };
                MonitorView {
                    timeout: monitor.timeout,
                    request: http.map(|http| request(http, lb)),
                    expected_codes: http.map(expected_codes),
                    // A pool that uses TLS checks with a whole handshake instead.
                    hello: monitor.check == Check::TlsHello && pool.tls.is_none(),
                }
            }),
            servers: servers::lines(backend, files),
        }
    }
}

fn request(check: &HttpCheck, lb: &LoadBalancer) -> String {
    let uri = quote::word(&utf8_percent_encode(&check.path, BREAKS_REQUEST_LINE).to_string());
    let request = format!("meth {} uri {uri} ver HTTP/{}", check.method, check.version);
    // HTTP/1.1 demands a host, and the VIP is one that members already see from clients.
    let vip = lb.vip_addresses().next().filter(|_| check.version == HttpVersion::Http11).map(|vip| match vip {
        IpAddr::V4(vip) => vip.to_string(),
        IpAddr::V6(vip) => format!("[{vip}]"),
    });
    match check.domain_name.as_deref().or(vip.as_deref()) {
        Some(host) => format!("{request} hdr Host {}", quote::literal_format(host)),
        None => request,
    }
}

fn expected_codes(check: &HttpCheck) -> String {
    let range = |&(first, last): &(u16, u16)| if first == last { first.to_string() } else { format!("{first}-{last}") };
    check.expected_codes.ranges().iter().map(range).collect::<Vec<_>>().join(",")
}
