//! A pool as a backend.

use std::net::IpAddr;

use percent_encoding::{AsciiSet, CONTROLS, utf8_percent_encode};
use serde::Serialize;

use super::attachments::Attachments;
use super::names::{self, Backend, Mode, Timeout};
use super::{Site, hello, quote, servers};
use crate::haproxy::capabilities::Capabilities;
use crate::model::{Algorithm, Alpn, Check, HttpCheck, HttpVersion, LoadBalancer, Persistence, Pool};

/// With all that is not ASCII, what a request line cannot carry as it is.
const BREAKS_REQUEST_LINE: &AsciiSet = &CONTROLS.add(b' ');

#[derive(Serialize)]
pub struct BackendView<'a> {
    name: &'a str,
    id: &'a str,
    mode: Mode,
    algorithm: Algorithm,
    connect: Timeout,
    data: Timeout,
    persistence: Option<&'static str>,
    cookie: Option<String>,
    /// The name that an inserted cookie had before another pool came or went.
    former_cookie: Option<String>,
    /// Names the member of a session that began in a replaced process.
    handover_cookie: Option<String>,
    names_connections: bool,
    /// What to ask members for over TLS when the client has named nothing.
    server_name: Option<&'a str>,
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
    hello: Option<String>,
}

impl<'a> BackendView<'a> {
    pub fn new(
        lb: &LoadBalancer,
        backend: &'a Backend,
        shares_cookies: bool,
        site: &Site,
        capabilities: &Capabilities,
        files: &mut Attachments,
        warnings: &mut Vec<String>,
    ) -> Self {
        let pool = backend.pool;
        let (lone, own) = (names::LONE_COOKIE.to_owned(), names::own_cookie(&pool.id));
        let (inserted, former) = if shares_cookies { (own, lone) } else { (lone, own) };
        let (persistence, cookie) = match backend.persistence() {
            None => (None, None),
            Some(Persistence::SourceIp { .. }) => (Some("SOURCE_IP"), None),
            Some(Persistence::HttpCookie) => (Some("HTTP_COOKIE"), Some(inserted)),
            Some(Persistence::AppCookie(name)) => (Some("APP_COOKIE"), Some(quote::fetch_argument(name))),
        };
        if persistence.is_none() && pool.persistence.is_some() && backend.name == backend.primary {
            warnings.push(format!(
                "pool {} has cookie persistence, which takes effect only on HTTP traffic; use SOURCE_IP",
                pool.id
            ));
        }
        let [connect, data] = backend.timeouts();
        BackendView {
            name: &backend.name,
            id: &pool.id,
            mode: backend.mode(),
            algorithm: pool.algorithm,
            connect,
            data,
            persistence,
            cookie,
            former_cookie: (persistence == Some("HTTP_COOKIE")).then_some(former),
            handover_cookie: (persistence == Some("APP_COOKIE")).then(|| names::own_cookie(&pool.id)),
            names_connections: servers::names_connections(backend, capabilities),
            server_name: servers::domain_name(pool).filter(|_| pool.tls.is_some()),
            table: &backend.primary,
            carried_clients: site.carries_clients.then(|| names::sticky_map(&pool.id)),
            monitor: pool.monitor_of_haproxy().map(|monitor| MonitorView {
                timeout: monitor.timeout,
                request: monitor.http().map(|http| request(http, pool, lb)),
                expected_codes: monitor.http().map(expected_codes),
                // A pool that uses TLS checks with a whole handshake instead.
                hello: (monitor.check == Check::TlsHello && pool.tls.is_none()).then(hello::client_hello),
            }),
            servers: servers::lines(backend, capabilities, files),
        }
    }
}

fn request(check: &HttpCheck, pool: &Pool, lb: &LoadBalancer) -> String {
    let uri = quote::word(&utf8_percent_encode(&check.path, BREAKS_REQUEST_LINE).to_string());
    let request = format!("meth {} uri {uri} ver HTTP/{}", check.method, check.version);
    // HTTP/1.1 and HTTP/2 demand a host, and the VIP is one that members already see from clients.
    let offers_http2 = pool.tls.as_ref().is_some_and(|tls| tls.options.alpn.contains(&Alpn::Http2));
    let vip =
        lb.vip_addresses().next().filter(|_| check.version == HttpVersion::Http11 || offers_http2).map(
            |vip| match vip {
                IpAddr::V4(vip) => vip.to_string(),
                IpAddr::V6(vip) => format!("[{vip}]"),
            },
        );
    match check.domain_name.as_deref().or(vip.as_deref()) {
        Some(host) => format!("{request} hdr Host {}", quote::literal_format(host)),
        None => request,
    }
}

fn expected_codes(check: &HttpCheck) -> String {
    let range = |&(first, last): &(u16, u16)| if first == last { first.to_string() } else { format!("{first}-{last}") };
    check.expected_codes.ranges().iter().map(range).collect::<Vec<_>>().join(",")
}
