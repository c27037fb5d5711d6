//! A listener as a frontend.

use std::collections::BTreeSet;
use std::net::SocketAddr;

use serde::Serialize;

use super::capacity::{Capacity, Room};
use super::layer7::Layer7View;
use super::names::{self, Mode, Route, Routes};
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
    room: Option<Room>,
    retired_list: u32,
    timeouts: Timeouts,
    /// A backend that it shares asks for its member timeouts.
    tells_timeouts: bool,
    allowed_cidrs: Vec<String>,
    #[serde(flatten)]
    layer7: Layer7View<'a>,
    own_headers: &'static [InsertHeader],
    headers: &'a BTreeSet<InsertHeader>,
    hsts: Option<Hsts>,
    default_route: Option<Route<'a>>,
}

impl<'a> FrontendView<'a> {
    pub fn new(
        lb: &LoadBalancer,
        listener: &'a Listener,
        routes: &Routes<'a>,
        capacity: &Capacity,
        files: &mut TlsFiles,
    ) -> Self {
        let port = listener.port.get();
        let termination = listener.tls.as_deref();
        let route = |pool| routes.get(&(&listener.id, pool)).copied();
        FrontendView {
            name: &listener.id,
            protocol: listener.protocol,
            port,
            mode: Mode::of(listener),
            addresses: lb.vip_addresses().map(|vip| SocketAddr::new(vip, port).to_string()).collect(),
            tls: termination.map(|termination| tls::bind_options(termination, files)).unwrap_or_default(),
            room: capacity.rooms.get(&listener.id).cloned(),
            retired_list: names::retired_list(port),
            timeouts: listener.timeouts.in_force(),
            tells_timeouts: listener.pool_ids().filter_map(route).any(|route| route.asks_for_timeouts),
            allowed_cidrs: listener
                .allowed_cidrs
                .iter()
                .map(|net| format!("{}/{}", net.network(), net.prefix()))
                .collect(),
            layer7: Layer7View::new(listener, routes),
            own_headers: InsertHeader::ALL,
            headers: &listener.insert_headers,
            hsts: termination.and_then(|termination| termination.hsts),
            default_route: listener.default_pool.as_ref().and_then(route),
        }
    }
}
