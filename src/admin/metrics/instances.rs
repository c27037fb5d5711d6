//! The series about roles and peers.

use std::fmt;
use std::sync::Arc;

use prometheus_client::metrics::MetricType;

use super::{Families, Labels};
use crate::engine::{PeerView, View};
use crate::model::Role;

pub(super) fn encode(out: &mut Families, views: &[Arc<View>]) -> fmt::Result {
    // Two hosts may have load balancers that have only their id in common.
    let labels = |view: &View, more: Labels| {
        let vip = view.load_balancer().and_then(|lb| lb.vip_addresses().next()).map(|vip| vip.to_string());
        [vec![("lb_id", view.id.to_string()), ("vip", vip.unwrap_or_default())], more].concat()
    };
    let rows = views.iter().map(|view| (labels(view, vec![("role", view.role().to_string())]), 1));
    out.gauges("load_balancer_role", "1, with this instance's role as a label", rows)?;

    let pairs = || views.iter().filter_map(|view| Some((view, view.pair.as_ref()?)));
    let rows = pairs().map(|(view, _)| (labels(view, Vec::new()), view.takeovers));
    out.family(
        "load_balancer_takeovers",
        "Times that this instance took the VIPs from a peer",
        MetricType::Counter,
        rows,
    )?;
    for role in [Role::Active, Role::Standby] {
        let rows = pairs().map(|(view, pair)| (labels(view, Vec::new()), pair.count(role) as u64));
        out.gauges(&format!("load_balancer_{role}_instances"), &format!("Instances known here to be {role}"), rows)?;
    }

    let peers = || pairs().flat_map(|(view, pair)| pair.peers.iter().map(move |peer| (view, peer)));
    let named = |it: &PeerView| vec![("peer", it.peer.host.to_string()), ("peer_address", it.peer.address.to_string())];
    let role = |it: &PeerView| vec![("role", it.role.map_or("unknown", Role::as_str).to_owned())];
    let rows = peers().map(|(view, it)| (labels(view, [named(it), role(it)].concat()), 1));
    out.gauges("peer_role", "1, with the peer's role as a label", rows)?;
    let differs = |it: &PeerView| it.peer.is_former || it.has_same_version == Some(false);
    let rows = peers().map(|(view, it)| (labels(view, named(it)), differs(it).into()));
    out.gauges("peer_version_differs", "1 while the peer serves another version", rows)
}
