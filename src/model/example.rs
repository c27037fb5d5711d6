//! Small models for unit tests to start from.

use std::num::NonZeroU16;

use super::*;

pub fn id(text: &str) -> Id {
    text.parse().unwrap()
}

pub fn port_number(number: u16) -> NonZeroU16 {
    number.try_into().unwrap()
}

/// Member `m<n>` at `192.0.2.<20 + n>:8000`.
pub fn member(n: u8) -> Member {
    Member::new(id(&format!("m{n}")), [192, 0, 2, 20 + n].into(), port_number(8000))
}

pub fn tcp_monitor() -> Monitor {
    Monitor { id: id("monitor"), admin_state_up: true, check: Check::Tcp, delay: 2, timeout: 1, rise: 2, fall: 3 }
}

/// Load balancer `lb` at 192.0.2.10, with listener `http` on port 80 and pool `web` of members `m1` and `m2`.
pub fn web() -> LoadBalancer {
    let listener = Listener::new(id("http"), ListenerProtocol::Http, port_number(80));
    let pool = Pool::new(id("web"), PoolProtocol::Http, Algorithm::RoundRobin);
    LoadBalancer {
        listeners: vec![Listener { default_pool: Some(id("web")), ..listener }],
        pools: vec![Pool { members: vec![member(1), member(2)], ..pool }],
        ..LoadBalancer::new(id("lb"), vec![address("192.0.2.10/24")])
    }
}

pub fn address(cidr: &str) -> Address {
    Address { cidr: cidr.parse().unwrap(), gateway: None, host_routes: Vec::new() }
}

/// The load balancer alone on `br-lb`.
pub fn model(load_balancer: LoadBalancer) -> Model {
    let port = Port {
        id: id("0123456789abcdef"),
        plug: Plug::LinuxBridge { bridge: Some("br-lb".parse().unwrap()) },
        mac: "fa:16:3e:00:00:01".parse().unwrap(),
        mtu: None,
        addresses: Vec::new(),
    };
    Model { load_balancer, instance: Instance::alone(port, Vec::new()) }
}

pub fn peer(host: &str, address: &str) -> Peer {
    Peer {
        host: host.parse().unwrap(),
        address: address.parse().unwrap(),
        second_address: None,
        mac: None,
        is_former: false,
    }
}
