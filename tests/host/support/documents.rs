//! Load balancer files built as JSON, in which odd text needs no thought about quoting.

use serde_json::{Value, json};

pub const VIP: &str = "192.0.2.10";
pub const VIP6: &str = "[2001:db8::10]";

/// A load balancer on `br-lb` with both VIPs. `fields` has its listeners, its pools and anything else.
pub fn balancer(fields: Value) -> String {
    let base = json!({
        "vip_address": VIP,
        "vip_network": {"bridge": "br-lb", "cidr": "192.0.2.0/24"},
        "additional_vips": [{"ip_address": "2001:db8::10", "cidr": "2001:db8::/64"}],
    });
    merged(base, fields).to_string()
}

pub fn listener(protocol: &str, port: u16, pool: &str, more: Value) -> Value {
    merged(json!({"protocol": protocol, "protocol_port": port, "default_pool": pool}), more)
}

/// A round-robin pool of members written `address:port`.
pub fn pool(name: &str, protocol: &str, members: &[&str], more: Value) -> Value {
    let members: Vec<_> = members.iter().map(|endpoint| member(endpoint, json!({}))).collect();
    merged(json!({"name": name, "protocol": protocol, "lb_algorithm": "ROUND_ROBIN", "members": members}), more)
}

pub fn member(endpoint: &str, more: Value) -> Value {
    let endpoint: std::net::SocketAddr = endpoint.parse().unwrap();
    merged(json!({"address": endpoint.ip(), "protocol_port": endpoint.port()}), more)
}

/// Checks each second, believes each result, and is patient with a slow machine.
pub fn monitor(kind: &str, more: Value) -> Value {
    merged(json!({"type": kind, "delay": 1, "timeout": 30, "max_retries": 1, "max_retries_down": 1}), more)
}

pub fn merged(mut base: Value, more: Value) -> Value {
    base.as_object_mut().unwrap().extend(more.as_object().unwrap().clone());
    base
}

/// That port of the IPv4 VIP.
pub fn vip(port: u16) -> String {
    format!("{VIP}:{port}")
}

pub fn listener_status(status: &Value, port: u16) -> &Value {
    status["listeners"].as_array().unwrap().iter().find(|listener| listener["protocol_port"] == port).unwrap()
}

/// From a load balancer's status: the operating status of a pool, then those of its members by address and port.
pub fn pool_status(status: &Value, name: &str) -> Vec<String> {
    let pool = status["pools"].as_array().unwrap().iter().find(|pool| pool["name"] == name).expect(name);
    let mut members: Vec<_> = pool["members"].as_array().unwrap().iter().collect();
    members.sort_by_key(|member| (member["address"].as_str(), member["protocol_port"].as_u64()));
    [pool].into_iter().chain(members).map(|object| object["operating_status"].as_str().unwrap().to_owned()).collect()
}
