//! A listener as a frontend.

use std::net::SocketAddr;

use serde::Serialize;

use super::layer7::{self, PolicyView};
use super::names::{Mode, Routes};
use super::quote;
use super::tls::{self, TlsFiles};
use crate::model::{Hsts, InsertHeader, Listener, ListenerProtocol, LoadBalancer, Timeouts};

#[derive(Serialize)]
pub struct FrontendView<'a> {
    name: &'a str,
    protocol: ListenerProtocol,
    port: u16,
    mode: Mode,
    addresses: Vec<String>,
    tls: String,
    max_connections: Option<u32>,
    timeouts: Timeouts,
    allowed_cidrs: Vec<String>,
    policies: Vec<PolicyView<'a>>,
    forwarded_for: bool,
    headers: Vec<(InsertHeader, &'static str)>,
    hsts: Option<String>,
    default_backend: Option<&'a str>,
}

impl<'a> FrontendView<'a> {
    pub fn new(lb: &LoadBalancer, listener: &'a Listener, routes: &Routes<'a>, files: &mut TlsFiles) -> Self {
        let port = listener.port.get();
        let termination = listener.tls.as_deref();
        let header = |&header| Some((header, header_value(header, listener)?));
        FrontendView {
            name: &listener.id,
            protocol: listener.protocol,
            port,
            mode: Mode::of(listener),
            addresses: lb.vip_addresses().map(|vip| SocketAddr::new(vip, port).to_string()).collect(),
            tls: termination.map(|termination| tls::bind_options(termination, files)).unwrap_or_default(),
            max_connections: connection_limit(listener),
            timeouts: listener.timeouts,
            allowed_cidrs: listener
                .allowed_cidrs
                .iter()
                .map(|net| format!("{}/{}", net.network(), net.prefix()))
                .collect(),
            policies: layer7::policies(listener, routes),
            forwarded_for: listener.insert_headers.contains(&InsertHeader::ForwardedFor),
            headers: listener.insert_headers.iter().filter_map(header).collect(),
            hsts: termination.and_then(|termination| termination.hsts).map(hsts_value),
            default_backend: listener.default_pool.as_ref().and_then(|pool| routes.get(&(&listener.id, pool)).copied()),
        }
    }
}

/// Both of OpenStack's haproxy drivers take a limit of 0 for none.
pub fn connection_limit(listener: &Listener) -> Option<u32> {
    listener.connection_limit.filter(|&limit| limit > 0).map(|limit| limit.min(i32::MAX as u32))
}

/// The log format of a header that replaces whatever the client sent under its name.
fn header_value(header: InsertHeader, listener: &Listener) -> Option<&'static str> {
    Some(match header {
        // This one is added to, because earlier proxies have their own entries in it.
        InsertHeader::ForwardedFor => return None,
        InsertHeader::ForwardedPort => "%[dst_port]",
        InsertHeader::ForwardedProto if listener.tls.is_some() => "https",
        InsertHeader::ForwardedProto => "http",
        InsertHeader::SslClientVerify => "%[ssl_c_verify]",
        InsertHeader::SslClientHasCert => "%[ssl_c_used]",
        InsertHeader::SslClientDn => "%[ssl_c_s_dn]",
        InsertHeader::SslClientCn => "%[ssl_c_s_dn(cn)]",
        InsertHeader::SslIssuer => "%[ssl_c_i_dn]",
        InsertHeader::SslClientSha1 => "%[ssl_c_sha1,hex]",
        InsertHeader::SslClientNotBefore => "%[ssl_c_notbefore]",
        InsertHeader::SslClientNotAfter => "%[ssl_c_notafter]",
    })
}

fn hsts_value(hsts: Hsts) -> String {
    let subdomains = if hsts.include_subdomains { "; includeSubDomains" } else { "" };
    let preload = if hsts.preload { "; preload" } else { "" };
    quote::word(&format!("max-age={}{subdomains}{preload}", hsts.max_age))
}
