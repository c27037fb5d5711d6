//! Members as servers, in words that suit both the configuration and `add server`.

use std::collections::BTreeSet;
use std::net::IpAddr;

use super::attachments::Attachments;
use super::names::Backend;
use super::tls;
use crate::haproxy::capabilities::Capabilities;
use crate::model::{Alpn, Check, Id, Member, Persistence, Pool, PoolProtocol};

/// A consistent hash multiplies a server's number by 4,096 in 32 bits, so larger ones would land on one another.
const NUMBERS: u32 = (1 << 20) - 1;

/// What follows `server` on each line, in the order of the members' ids. It holds no quotes, which the runtime API
/// would not understand.
pub fn lines(backend: &Backend, capabilities: &Capabilities, files: &mut Attachments) -> Vec<String> {
    let shared = shared_arguments(backend, capabilities, files);
    let mut members: Vec<&Member> = backend.pool.members.iter().collect();
    members.sort_by_key(|member| &member.id);
    let mut taken = BTreeSet::new();
    let server = |member: &Member| {
        let mut number = preferred_number(&member.id);
        while !taken.insert(number) {
            number = number % NUMBERS + 1;
        }
        own_arguments(backend, member, number) + &shared
    };
    members.into_iter().map(server).collect()
}

/// The name by which the monitor knows the members. A `HostName` needs no quotes.
pub fn domain_name(pool: &Pool) -> Option<&str> {
    let name = pool.monitor_of_haproxy()?.http()?.domain_name.as_deref()?.trim_end_matches('.');
    // TLS has no way to ask for an address.
    Some(name).filter(|name| !name.is_empty() && name.parse::<IpAddr>().is_err())
}

/// Whether WebSockets need connections of another name, so that their protocol is not taken for every request's.
pub fn names_connections(backend: &Backend, capabilities: &Capabilities) -> bool {
    backend.offers_both_protocols() && capabilities.remembers_alpn()
}

/// Hashes and stick tables go by haproxy's numeric `id`. Taken from the member's own, it is the same whether the server
/// was added at run time or read from the file, and whichever others come and go.
fn preferred_number(id: &Id) -> u32 {
    let hash = crate::digest::sha256(id.as_bytes());
    hash.iter().take(4).fold(0, |number, &byte| number << 8 | u32::from(byte)) % NUMBERS + 1
}

fn own_arguments(backend: &Backend, member: &Member, number: u32) -> String {
    let weight = member.weight.div_ceil(backend.weight_divisor);
    let mut words = format!("{} {} id {number} weight {}", member.id, member.endpoint(), weight);
    if backend.persistence() == Some(&Persistence::HttpCookie) {
        words += &format!(" cookie {}", member.id);
    }
    if member.backup {
        words += " backup";
    }
    if !member.admin_state_up {
        words += " disabled";
    }
    // With a source, haproxy shares its ports, so that none of them keeps a new listener from binding. A check has the
    // same source, which must be of its family.
    if member.monitor_endpoint().is_ipv4() == member.address.is_ipv4() {
        words += if member.address.is_ipv4() { " source 0.0.0.0" } else { " source :::0" };
    }
    if backend.pool.monitor_of_haproxy().is_some() && member.monitor_endpoint() != member.endpoint() {
        let target = member.monitor_endpoint();
        if target.ip() != member.address {
            // Without the port, haproxy would take the last group of an IPv6 address for one.
            words += &format!(" addr {target}");
        }
        words += &format!(" port {}", target.port());
    }
    words
}

fn shared_arguments(backend: &Backend, capabilities: &Capabilities, files: &mut Attachments) -> String {
    let pool = backend.pool;
    let mut words = String::from(match pool.protocol {
        PoolProtocol::Proxy => " send-proxy",
        PoolProtocol::ProxyV2 if backend.variant.forwards_tls_details => " send-proxy-v2-ssl-cn",
        PoolProtocol::ProxyV2 => " send-proxy-v2",
        _ => "",
    });
    if let Some(reencryption) = &pool.tls {
        let protocols: &[Alpn] = if backend.is_for_websockets { &[Alpn::Http11] } else { &reencryption.options.alpn };
        words += &tls::server_options(reencryption, protocols, files);
        // As in Octavia, members are asked for the name that the client asked for, and verified against it.
        words += if domain_name(pool).is_some() { " sni var(txn.server_name)" } else { " sni ssl_fc_sni" };
    }
    // Few members take a WebSocket over HTTP/2, and haproxy would send it on such a connection if one were idle.
    if backend.offers_both_protocols() && capabilities.chooses_websocket_protocol() {
        words += " ws h1";
    }
    if names_connections(backend, capabilities) {
        words += " pool-conn-name var(txn.connection_name)";
    }
    if let Some(monitor) = pool.monitor_of_haproxy() {
        words += &format!(" check inter {}s rise {} fall {}", monitor.delay, monitor.rise, monitor.fall);
        if pool.close_on_failure {
            words += " on-marked-down shutdown-sessions";
        }
        if pool.close_on_failback {
            words += " on-marked-up shutdown-backup-sessions";
        }
        match (&monitor.check, &pool.tls) {
            (Check::Https(_), None) => words += " check-ssl verify none",
            // haproxy itself uses the pool's TLS for checks, except on a monitor address or port.
            (Check::Https(_) | Check::TlsHello, Some(_)) => words += " check-ssl",
            _ => {}
        }
        if pool.tls.is_some() || matches!(monitor.check, Check::Https(_)) {
            match domain_name(pool) {
                Some(name) => words += &format!(" check-sni {name}"),
                // It would ask for the VIP, and verify members against that.
                None if capabilities.takes_sni_from_host() => words += " no-check-sni-auto",
                None => {}
            }
        }
        if let Some(alpn) = pool.tls.as_ref().and_then(|reencryption| tls::alpn(&reencryption.options.alpn)) {
            words += &format!(" check-alpn {alpn}");
        }
    }
    words
}
