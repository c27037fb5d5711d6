//! keepalived's configuration. Pure.

use std::net::IpAddr;
use std::time::Duration;

use super::Stance;
use crate::model::Model;
use crate::net::{LIFELINE, Sight};

/// Advertisements go to peers alone, so every load balancer can have the same.
const ROUTER_ID: u8 = 76;

/// `None` while the port or the lifeline is missing.
pub fn render(model: &Model, sight: &Sight, stance: Stance, interval: Duration) -> Option<String> {
    let (priority, between_announcements) = (stance.priority, u8::from(stance.keeps_announcing));
    let ((device, index), lifeline) = (sight.port.as_ref()?, sight.lifeline?);
    let (own, mac) = (model.instance.address_among_peers()?, model.instance.vip_port.mac);
    let peers: String = model.instance.peers.iter().map(|peer| format!("        {}\n", peer.address)).collect();
    // An instance ignores a peer that advertises other addresses than its own, so two versions of a file would both be
    // active. Only this one is advertised, and it never leaves the namespace.
    let token = if own.is_ipv4() { "127.0.0.112" } else { "100::112" };
    // As host addresses, and deprecated, the VIPs are never the source of a connection to a member.
    let vip = |vip: IpAddr| {
        let rest = if vip.is_ipv4() { "32" } else { "128 preferred_lft 0" };
        format!("        {vip}/{rest} noprefixroute dev {device}\n")
    };
    let (vips, seconds) = (model.load_balancer.vip_addresses().map(vip).collect::<String>(), interval.as_secs_f64());
    // Without a router_id, keepalived would look the host's name up in the tenant's network, and wait for the answer.
    Some(format!(
        "# {own} with MAC {mac} on device {index}, and lifeline {lifeline}.
# Written by lbaas-agent, which undoes any edit.
global_defs {{
    router_id lbaas-agent
    vrrp_version 3
    vrrp_priority -20
    max_auto_priority -1
}}
vrrp_instance vips {{
    state BACKUP
    nopreempt
    priority {priority}
    virtual_router_id {ROUTER_ID}
    advert_int {seconds}
    interface {device}
    unicast_src_ip {own}
    unicast_ttl 255
    unicast_peer {{
{peers}    }}
    track_interface {{
        {LIFELINE}
    }}
    higher_prio_send_advert true
    garp_master_repeat 1
    garp_master_delay 0
    garp_master_refresh {between_announcements}
    garp_lower_prio_repeat 1
    garp_lower_prio_delay 0
    virtual_ipaddress {{
        {token} dev lo
    }}
    virtual_ipaddress_excluded {{
{vips}    }}
}}
"
    ))
}

/// What a running keepalived cannot be reloaded across.
pub fn seat(config: &str) -> &str {
    config.lines().next().unwrap_or_default()
}

pub fn priority(config: &str) -> Option<u8> {
    config.lines().find_map(|line| line.trim().strip_prefix("priority ")?.parse().ok())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::example;

    #[test]
    fn keepalived_is_given_a_name_so_that_it_asks_no_name_server() {
        let mut model = example::model(example::web());
        model.instance.vip_port.addresses = vec![example::address("192.0.2.11/24")];
        model.instance.peers = vec![example::peer("b", "192.0.2.12")];
        let (port, vips) = (Some(("port".to_owned(), 2)), [].into());
        let sight = Sight { port, has_link: true, vips, lifeline: Some(3), is_lifeline_up: true };
        let stance = Stance { can_serve: true, priority: 100, keeps_announcing: false };
        assert!(render(&model, &sight, stance, Duration::from_secs(1)).unwrap().contains("\n    router_id "));
    }
}
