//! The memory that a load balancer may use unless it is told otherwise.

use super::Proxy;
use crate::haproxy::layout::{Layout, global_section};
use crate::model::LoadBalancer;
use crate::supervise::Limits;

const MIB: u64 = 1 << 20;
/// haproxy itself, its tables and its certificates.
const BASE: u64 = 256 * MIB;
/// haproxy's buffers and TLS sessions, and both sockets' buffers when one side has stopped reading. The
/// namespace's settings bound those.
const PER_CONNECTION: u64 = 5 * MIB / 2;
/// A server's line of about 100 bytes becomes about 10 kB.
const PER_BYTE_OF_CONFIGURATION: u64 = 100;
/// Each new value is a call to systemd.
const STEP: u64 = 64 * MIB;

impl Proxy {
    pub fn limits(&self, lb: &LoadBalancer) -> Limits {
        let limits = self.host.limits(lb);
        Limits { memory_bytes: limits.memory_bytes.or_else(|| Some(self.default_memory())), ..limits }
    }

    /// Replaced processes share the scope, so what they hold is added, and a lower limit never ends them.
    fn default_memory(&self) -> u64 {
        let config = self.files.config().unwrap_or_default();
        let global = Layout::parse(global_section(config));
        let connections = global.global("maxconn").and_then(|number| number.parse().ok()).unwrap_or(0);
        let draining = self.draining.iter().map(|old| {
            let sockets = old.process().descriptors().map_or(0, |all| all.len() as u64);
            old.process().private_bytes() + sockets * PER_CONNECTION / 2
        });
        let host = nix::sys::sysinfo::sysinfo().map_or(u64::MAX, |system| system.ram_total());
        allowance(connections, config.len() as u64 * PER_BYTE_OF_CONFIGURATION + draining.sum::<u64>(), host)
    }
}

fn allowance(connections: u64, more: u64, host: u64) -> u64 {
    (BASE + connections.min(u32::MAX.into()) * PER_CONNECTION + more).next_multiple_of(STEP).min(host / 2)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_follows_the_connections_up_to_half_of_the_host() {
        let of = |connections| allowance(connections, 1, 16_384 * MIB) / MIB;
        assert_eq!([100, 2_000, 50_000].map(of), [512, 5_312, 8_192]);
    }
}
