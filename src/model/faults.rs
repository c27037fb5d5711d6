//! The rules that span fields and objects, which no single type can hold.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::net::IpAddr;

use super::*;

/// haproxy keeps times as milliseconds in 31 bits.
const LONGEST_MILLISECONDS: u32 = i32::MAX as u32;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Fault {
    pub object: ObjectRef,
    /// The field at fault, by its name in Octavia's API.
    pub field: &'static str,
    /// The cause and, where there is one, the remedy.
    pub reason: String,
}

impl fmt::Display for Fault {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: {}", self.field, self.reason)
    }
}

/// Collects the faults of one object.
struct Judge<'a> {
    object: ObjectRef,
    found: &'a mut Vec<Fault>,
}

impl<'a> Judge<'a> {
    fn new(found: &'a mut Vec<Fault>, kind: Kind, id: &Id) -> Self {
        Self { object: kind.of(id), found }
    }

    fn require(&mut self, holds: bool, field: &'static str, reason: impl fmt::Display) {
        if !holds {
            self.found.push(Fault { object: self.object.clone(), field, reason: reason.to_string() });
        }
    }
}

/// Everything that keeps this model from being served as written.
pub fn faults(lb: &LoadBalancer) -> Vec<Fault> {
    let mut found = Vec::new();
    load_balancer(&mut Judge::new(&mut found, Kind::LoadBalancer, &lb.id), lb);

    let pools: BTreeMap<&Id, &Pool> = lb.pools.iter().map(|pool| (&pool.id, pool)).collect();
    let mut sockets = BTreeSet::new();
    for each in &lb.listeners {
        let judge = &mut Judge::new(&mut found, Kind::Listener, &each.id);
        let is_new = sockets.insert((each.protocol == ListenerProtocol::Udp, each.port));
        judge.require(is_new, "protocol_port", format_args!("another listener already uses port {}", each.port));
        listener(judge, each);
        if let Some(id) = &each.default_pool {
            pairing(judge, "default_pool", each.protocol, id, &pools);
        }
        for child in &each.policies {
            policy(&mut Judge::new(&mut found, Kind::Policy, &child.id), child, each, &pools);
            for child in &child.rules {
                rule(&mut Judge::new(&mut found, Kind::Rule, &child.id), child);
            }
        }
    }

    for each in &lb.pools {
        pool(&mut Judge::new(&mut found, Kind::Pool, &each.id), each);
        if let Some(child) = &each.monitor {
            monitor(&mut Judge::new(&mut found, Kind::Monitor, &child.id), child, each);
        }
        let mut endpoints = BTreeSet::new();
        for child in &each.members {
            let judge = &mut Judge::new(&mut found, Kind::Member, &child.id);
            let endpoint = child.endpoint();
            judge.require(endpoints.insert(endpoint), "address", format_args!("{endpoint} is in the pool already"));
            member(judge, child, each, lb);
        }
    }
    found
}

fn is_unicast(address: IpAddr) -> bool {
    let address = address.to_canonical();
    !(address.is_unspecified() || address.is_multicast() || address == IpAddr::from([255; 4]))
}

fn load_balancer(judge: &mut Judge, lb: &LoadBalancer) {
    let mut seen = BTreeSet::new();
    for port in lb.ports() {
        let field = if port.id == lb.vip_port.id { "vip_network" } else { "member_networks" };
        judge.require(!port.addresses.is_empty(), field, "the port has no address");
        let least_mtu = if port.addresses.iter().any(|address| address.cidr.is_ipv6()) { 1280 } else { 68 };
        let mtu_fits = port.mtu.is_none_or(|mtu| (least_mtu..=65535).contains(&mtu));
        judge.require(mtu_fits, field, format_args!("mtu must be from {least_mtu} to 65535"));
        if let Plug::OpenVswitch { vlan: Some(vlan), .. } = port.plug {
            judge.require((1..=4094).contains(&vlan), field, "vlan must be from 1 to 4094");
        }
        for address in &port.addresses {
            let ip = address.cidr.ip();
            judge.require(is_unicast(ip) && !ip.is_loopback(), field, format_args!("{ip} cannot be a host's address"));
            judge.require(seen.insert(ip), field, format_args!("{ip} is given twice"));
            for hop in address.gateway.iter().chain(address.host_routes.iter().map(|route| &route.nexthop)) {
                let usable = hop.is_ipv4() == ip.is_ipv4() && is_unicast(*hop) && *hop != ip;
                judge.require(usable, field, format_args!("{hop} cannot be a gateway for {ip}"));
            }
            for Route { destination, nexthop } in &address.host_routes {
                let same_family = destination.is_ipv4() == nexthop.is_ipv4();
                judge.require(same_family, field, format_args!("{nexthop} cannot lead to {destination}"));
            }
        }
    }
    let Tuning { threads, max_connections, memory_mib } = lb.tuning;
    judge.require(threads.is_none_or(|n| (1..=64).contains(&n)), "threads", "must be from 1 to 64");
    judge.require(max_connections != Some(0), "max_connections", "must be at least 1");
    judge.require(memory_mib.is_none_or(|mib| mib >= 16), "memory_mib", "must be at least 16");
}

fn listener(judge: &mut Judge, listener: &Listener) {
    use InsertHeader::{ForwardedFor, ForwardedPort, ForwardedProto};
    let protocol = listener.protocol;
    let terminates = protocol == ListenerProtocol::TerminatedHttps;
    let field = "default_tls_container_ref";
    judge.require(listener.tls.is_some() || !terminates, field, "a TERMINATED_HTTPS listener needs a certificate");
    judge.require(listener.tls.is_none() || terminates, field, "only a TERMINATED_HTTPS listener takes a certificate");
    for header in &listener.insert_headers {
        let is_plain = matches!(header, ForwardedFor | ForwardedPort | ForwardedProto);
        let allowed = if is_plain { protocol.is_http() } else { terminates };
        judge.require(allowed, "insert_headers", format_args!("a {protocol} listener cannot insert {header}"));
    }
    let Timeouts { client_data, member_connect, member_data, tcp_inspect } = listener.timeouts;
    for (field, milliseconds) in [
        ("timeout_client_data", client_data),
        ("timeout_member_connect", member_connect),
        ("timeout_member_data", member_data),
        ("timeout_tcp_inspect", tcp_inspect),
    ] {
        let fits = milliseconds <= LONGEST_MILLISECONDS;
        judge.require(fits, field, format_args!("must be at most {LONGEST_MILLISECONDS} ms, about 24 days"));
    }
}

/// Octavia's table of which pools a listener may use, and the persistence that the listener can see.
fn pairing(judge: &mut Judge, field: &'static str, listener: ListenerProtocol, id: &Id, pools: &BTreeMap<&Id, &Pool>) {
    use PoolProtocol::*;
    let Some(pool) = pools.get(id) else {
        return judge.require(false, field, format_args!("there is no pool {id}"));
    };
    let allowed: &[PoolProtocol] = match listener {
        ListenerProtocol::Http | ListenerProtocol::TerminatedHttps => &[Http, Proxy, ProxyV2],
        ListenerProtocol::Https => &[Https, Tcp, Proxy, ProxyV2],
        ListenerProtocol::Tcp => &[Http, Https, Tcp, Proxy, ProxyV2],
        ListenerProtocol::Udp => &[Udp],
        ListenerProtocol::Prometheus => &[],
    };
    let protocol = pool.protocol;
    let reason = format_args!("a {listener} listener cannot use a {protocol} pool");
    judge.require(allowed.contains(&protocol), field, reason);
}

fn policy(judge: &mut Judge, policy: &Policy, listener: &Listener, pools: &BTreeMap<&Id, &Pool>) {
    let protocol = listener.protocol;
    judge.require(protocol.is_http(), "action", format_args!("a {protocol} listener cannot have L7 policies"));
    match &policy.action {
        Action::Reject => {}
        Action::RedirectToPool(id) => pairing(judge, "redirect_pool", protocol, id, pools),
        Action::RedirectToUrl { code, .. } | Action::RedirectPrefix { code, .. } => {
            let known = [301, 302, 303, 307, 308].contains(code);
            judge.require(known, "redirect_http_code", "must be 301, 302, 303, 307 or 308");
        }
    }
}

fn rule(judge: &mut Judge, rule: &Rule) {
    use RuleType::*;
    let kind = rule.kind;
    let takes_key = matches!(kind, Header | Cookie | SslDnField);
    judge.require(rule.key.is_some() || !takes_key, "key", format_args!("a {kind} rule needs a key"));
    judge.require(rule.key.is_none() || takes_key, "key", format_args!("a {kind} rule takes no key"));
    let is_equality = rule.comparison == Comparison::EqualTo;
    match kind {
        SslConnHasCert => {
            judge.require(
                rule.value.eq_ignore_ascii_case("true"),
                "value",
                "must be True; use invert for the opposite",
            );
            judge.require(is_equality, "compare_type", "must be EQUAL_TO");
        }
        SslVerifyResult => {
            let is_number = rule.value.bytes().all(|byte| byte.is_ascii_digit()) && rule.value.len() <= 9;
            judge.require(is_number, "value", "must be OpenSSL's result as a number; 0 is success");
            judge.require(is_equality, "compare_type", "must be EQUAL_TO");
        }
        _ => {}
    }
}

fn pool(judge: &mut Judge, pool: &Pool) {
    let is_udp = pool.protocol == PoolProtocol::Udp;
    let reason = "LEAST_CONNECTIONS cannot balance UDP: nftables cannot compare members' flows; use ROUND_ROBIN";
    judge.require(!is_udp || pool.algorithm != Algorithm::LeastConnections, "lb_algorithm", reason);
    judge.require(!is_udp || pool.tls.is_none(), "tls_enabled", "a UDP pool cannot use TLS");
    let field = "session_persistence";
    match &pool.persistence {
        None => {}
        Some(Persistence::SourceIp { timeout, granularity }) => {
            let reason = "persistence_timeout and persistence_granularity are for UDP pools only";
            judge.require(is_udp || (timeout.is_none() && granularity.is_none()), field, reason);
            judge.require(*timeout != Some(0), field, "persistence_timeout must be at least 1");
            let is_netmask = granularity.is_none_or(|mask| ipnetwork::ip_mask_to_prefix(mask).is_ok());
            judge.require(is_netmask, field, "persistence_granularity must be a netmask such as 255.255.255.0");
        }
        Some(Persistence::HttpCookie | Persistence::AppCookie(_)) => {
            judge.require(!is_udp, field, "UDP has no cookies; use SOURCE_IP");
        }
    }
}

fn monitor(judge: &mut Judge, monitor: &Monitor, pool: &Pool) {
    let longest = LONGEST_MILLISECONDS / 1000;
    for (field, seconds) in [("delay", monitor.delay), ("timeout", monitor.timeout)] {
        judge.require((1..=longest).contains(&seconds), field, format_args!("must be from 1 to {longest} seconds"));
    }
    for (field, count) in [("max_retries", monitor.rise), ("max_retries_down", monitor.fall)] {
        judge.require((1..=10).contains(&count), field, "must be from 1 to 10");
    }
    if pool.protocol == PoolProtocol::Udp {
        let possible = !matches!(monitor.check, Check::Https(_) | Check::TlsHello);
        judge.require(possible, "type", "a UDP pool is checked with UDP-CONNECT, TCP, HTTP or PING");
    } else {
        judge.require(monitor.check != Check::UdpConnect, "type", "UDP-CONNECT checks only a UDP pool");
    }
    if let Check::Http(check) | Check::Https(check) = &monitor.check {
        let can_be_sent = check.domain_name.is_none() || check.version == HttpVersion::Http11;
        judge.require(can_be_sent, "domain_name", "needs http_version 1.1");
    }
}

fn member(judge: &mut Judge, member: &Member, pool: &Pool, lb: &LoadBalancer) {
    judge.require(member.weight <= 256, "weight", "must be from 0 to 256");
    // haproxy reads an unspecified address as "the address that the client asked for", which would loop.
    for (field, address) in [("address", Some(member.address)), ("monitor_address", member.monitor_address)] {
        judge.require(address.is_none_or(is_unicast), field, "must be the address of one host");
    }
    if pool.protocol == PoolProtocol::Udp {
        judge.require(!member.address.is_loopback(), "address", "the kernel does not forward UDP to loopback");
        let reachable = lb.vips().any(|vip| vip.is_ipv4() == member.address.is_ipv4());
        let reason = "the kernel cannot forward UDP between IPv4 and IPv6, and no VIP is of this member's family";
        judge.require(reachable, "address", reason);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::example::{self, id};

    #[test]
    fn each_fault_names_its_object_and_field() {
        type Spoil = fn(&mut LoadBalancer);
        let cases: &[(Spoil, &str)] = &[
            (|lb| lb.vip_port.addresses[0].gateway = "2001:db8::1".parse().ok(), "loadbalancer lb vip_network"),
            (|lb| lb.vip_port.mtu = Some(10), "loadbalancer lb vip_network"),
            (|lb| lb.listeners.push(Listener { id: id("b"), ..lb.listeners[0].clone() }), "listener b protocol_port"),
            (|lb| lb.listeners[0].protocol = ListenerProtocol::Udp, "listener http default_pool"),
            (|lb| lb.listeners[0].default_pool = Some(id("other")), "listener http default_pool"),
            (|lb| lb.listeners[0].timeouts.client_data = u32::MAX, "listener http timeout_client_data"),
            (|lb| lb.listeners[0].insert_headers = [InsertHeader::SslIssuer].into(), "listener http insert_headers"),
            (|lb| lb.pools[0].members[0].weight = 257, "member m1 weight"),
            (|lb| lb.pools[0].members[0].address = [0; 4].into(), "member m1 address"),
            (|lb| lb.pools[0].members[1].address = lb.pools[0].members[0].address, "member m2 address"),
            (
                |lb| lb.pools[0].monitor = Some(Monitor { check: Check::UdpConnect, ..example::tcp_monitor() }),
                "healthmonitor monitor type",
            ),
        ];
        assert_eq!(faults(&example::web()), []);
        for (spoil, expected) in cases {
            let mut lb = example::web();
            spoil(&mut lb);
            let found: Vec<_> = faults(&lb).iter().map(|fault| format!("{} {}", fault.object, fault.field)).collect();
            assert_eq!(found, [*expected]);
        }
    }
}
