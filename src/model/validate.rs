//! Checks a whole tree. The rules that span objects are here, and each object's own are in its `check`.

use std::collections::{BTreeMap, BTreeSet};

use super::circles::Circles;
use super::fault::Judge;
use super::*;

/// Everything that keeps this load balancer from being served as written.
pub fn faults(lb: &LoadBalancer) -> Vec<Fault> {
    let mut found = Vec::new();
    tuning(&mut Judge::new(&mut found, Kind::LoadBalancer, &lb.id), &lb.tuning);

    let pools: BTreeMap<&Id, &Pool> = lb.pools.iter().map(|pool| (&pool.id, pool)).collect();
    let mut sockets = BTreeSet::new();
    for each in &lb.listeners {
        let judge = &mut Judge::new(&mut found, Kind::Listener, &each.id);
        let is_new = sockets.insert((each.protocol == ListenerProtocol::Udp, each.port));
        judge.require(is_new, "protocol_port", format_args!("another listener already uses port {}", each.port));
        each.check(judge);
        if let Some(id) = &each.default_pool {
            pairing(judge, "default_pool", each.protocol, id, &pools);
        }
        for child in &each.policies {
            policy(&mut Judge::new(&mut found, Kind::Policy, &child.id), child, each, &pools);
            for child in &child.rules {
                child.check(&mut Judge::new(&mut found, Kind::Rule, &child.id));
            }
        }
    }

    let circles = Circles::of(lb);
    for each in &lb.pools {
        each.check(&mut Judge::new(&mut found, Kind::Pool, &each.id));
        if let Some(child) = &each.monitor {
            child.check(&mut Judge::new(&mut found, Kind::Monitor, &child.id), each);
        }
        let mut endpoints = BTreeSet::new();
        for child in &each.members {
            let judge = &mut Judge::new(&mut found, Kind::Member, &child.id);
            let endpoint = child.endpoint();
            judge.require(endpoints.insert(endpoint), "address", format_args!("{endpoint} is in the pool already"));
            child.check(judge, each, lb);
            circles.check(judge, child, each);
        }
    }
    found
}

impl Model {
    /// The faults of the instance, and then those of the load balancer.
    pub fn faults(&self) -> Vec<Fault> {
        let mut found = Vec::new();
        let judge = &mut Judge::new(&mut found, Kind::LoadBalancer, &self.load_balancer.id);
        let mut seen = BTreeSet::new();
        for (place, port) in self.ports_with_vips().iter().enumerate() {
            let field = if place == 0 { "vip_network" } else { "member_networks" };
            port.check(judge, field);
            for ip in port.addresses.iter().map(|address| address.cidr.ip()) {
                judge.require(seen.insert(ip), field, format_args!("{ip} is given twice"));
            }
        }
        self.instance.check_among_peers(judge, &self.load_balancer);
        found.extend(faults(&self.load_balancer));
        found
    }
}

fn tuning(judge: &mut Judge, &Tuning { threads, max_connections, memory_mib }: &Tuning) {
    judge.require(threads.is_none_or(|n| (1..=64).contains(&n)), "threads", "must be from 1 to 64");
    judge.require(max_connections != Some(0), "max_connections", "must be at least 1");
    judge.require(memory_mib.is_none_or(|mib| mib >= 16), "memory_mib", "must be at least 16");
}

/// Octavia's table of which pools a listener may use.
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
            let known = REDIRECT_CODES.contains(code);
            judge.require(known, "redirect_http_code", "must be 301, 302, 303, 307 or 308");
        }
    }
    if let Action::RedirectPrefix { prefix, .. } = &policy.action {
        // Browsers take a backslash for a slash.
        let stem = prefix.trim_end_matches(['/', '\\']);
        let leaves_host_open = stem.ends_with(':') || stem.is_empty() && prefix.contains('\\');
        judge.require(!leaves_host_open, "redirect_prefix", "has no host, so the client's path would name one; add it");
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
            (|lb| lb.vips[0].gateway = "2001:db8::1".parse().ok(), "loadbalancer lb vip_network"),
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
        let found = |model: &Model| -> Vec<_> {
            model.faults().iter().map(|fault| format!("{} {}", fault.object, fault.field)).collect()
        };
        let mut model = example::model(example::web());
        assert_eq!(model.faults(), []);
        model.instance.vip_port.mtu = Some(10);
        assert_eq!(found(&model), ["loadbalancer lb vip_network"]);
        for (spoil, expected) in cases {
            let mut lb = example::web();
            spoil(&mut lb);
            assert_eq!(found(&example::model(lb)), [*expected]);
        }
    }
}
