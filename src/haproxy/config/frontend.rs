//! A listener as a frontend.

use std::collections::BTreeSet;
use std::net::SocketAddr;

use serde::Serialize;

use super::Site;
use super::attachments::Attachments;
use super::capacity::{Capacity, Room};
use super::layer7::Layer7View;
use super::names::{self, Mode, Route, Routes};
use super::templates::Leeway;
use super::{cidrs, tls};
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
    /// The patterns of each line of the ACL.
    allowed_cidrs: Vec<String>,
    knows_the_client: bool,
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
        site: &Site,
        Leeway { knows_the_client, has_room_for_entries }: Leeway,
        files: &mut Attachments,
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
            tls: termination.map(|termination| tls::bind_options(termination, port, files)).unwrap_or_default(),
            room: capacity.rooms.get(&listener.id).cloned(),
            retired_list: names::retired_list(port),
            timeouts: listener.timeouts.in_force(),
            tells_timeouts: listener.pool_ids().filter_map(route).any(|route| route.asks_for_timeouts),
            allowed_cidrs: cidrs::patterns(listener, (site.has_lists && knows_the_client).then_some(files)),
            knows_the_client,
            layer7: Layer7View::new(listener, routes, (site.has_lists && has_room_for_entries).then_some(files)),
            own_headers: InsertHeader::ALL,
            headers: &listener.insert_headers,
            hsts: termination.and_then(|termination| termination.hsts),
            default_route: listener.default_pool.as_ref().and_then(route),
        }
    }
}
