//! What haproxy would refuse, found beforehand so that it spoils one object and not the whole configuration.

use super::{ciphers, layer7, regex, spelling};
use crate::haproxy::capabilities::Capabilities;
use crate::model::{
    Algorithm, Check, Comparison, Fault, Invalid, Kind, Listener, ListenerProtocol, LoadBalancer, Policy, Pool,
    PoolProtocol, TlsOptions, excesses,
};

const NO_TLS: &str = "this host's haproxy was built without TLS";

pub fn unsupported(lb: &LoadBalancer, capabilities: &Capabilities) -> Vec<Fault> {
    let mut found: Vec<_> = excesses(lb, capabilities.timeouts_per_request()).map(|limit| limit.fault(lb)).collect();
    for each in &lb.listeners {
        listener(each, capabilities, &mut found);
        each.policies.iter().for_each(|each| policy(each, &mut found));
    }
    for each in lb.pools.iter().filter(|pool| pool.protocol != PoolProtocol::Udp) {
        pool(each, capabilities, &mut found);
    }
    found
}

fn tls(options: &TlsOptions, field: &'static str, capabilities: &Capabilities) -> Option<(&'static str, String)> {
    if capabilities.tls { ciphers::fault(options) } else { Some((field, NO_TLS.to_owned())) }
}

fn listener(listener: &Listener, capabilities: &Capabilities, found: &mut Vec<Fault>) {
    let mut refuse = |field, reason| found.push(Fault { object: Kind::Listener.of(&listener.id), field, reason });
    if listener.protocol == ListenerProtocol::Prometheus && !capabilities.prometheus {
        refuse("protocol", "PROMETHEUS needs a haproxy built with its exporter, and this host's is not".to_owned());
    }
    if let Some((field, reason)) = listener.tls.as_ref().and_then(|own| tls(&own.options, "protocol", capabilities)) {
        refuse(field, reason);
    }
}

fn policy(policy: &Policy, found: &mut Vec<Fault>) {
    if policy.rules.len() > layer7::MOST_RULES {
        let reason = format!("a policy can have at most {} rules", layer7::MOST_RULES);
        found.push(Fault { object: Kind::Policy.of(&policy.id), field: "rules", reason });
    }
    for rule in &policy.rules {
        let is_pattern = rule.comparison == Comparison::Regex;
        let mistake = is_pattern.then(|| regex::check(&rule.value, rule.is_on_host()).err()).flatten();
        let in_host = || spelling::host_fault(&rule.value, rule.comparison).filter(|_| rule.is_on_host());
        if let Some(mistake) = mistake.or_else(in_host) {
            let reason = Invalid::new(&rule.value, mistake).to_string();
            found.push(Fault { object: Kind::Rule.of(&rule.id), field: "value", reason });
        }
    }
}

fn pool(pool: &Pool, capabilities: &Capabilities, found: &mut Vec<Fault>) {
    let mut refuse = |field, reason| found.push(Fault { object: Kind::Pool.of(&pool.id), field, reason });
    if pool.algorithm == Algorithm::SourceIpPort && !capabilities.balance_hash() {
        let version = capabilities.version;
        refuse("lb_algorithm", format!("SOURCE_IP_PORT needs haproxy 2.6, and this host has {version}"));
    }
    if let Some((field, reason)) = pool.tls.as_ref().and_then(|own| tls(&own.options, "tls_enabled", capabilities)) {
        refuse(field, reason);
    }
    if let Some(monitor) = &pool.monitor
        && matches!(monitor.check, Check::Https(_))
        && !capabilities.tls
    {
        found.push(Fault { object: Kind::Monitor.of(&monitor.id), field: "type", reason: NO_TLS.to_owned() });
    }
}
