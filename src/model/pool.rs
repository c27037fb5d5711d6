//! Pools, members and health monitors.

use std::net::{IpAddr, SocketAddr};
use std::num::NonZeroU16;
use std::ops::Not;

use serde::{Deserialize, Serialize};

use super::fault::{Judge, LONGEST_MILLISECONDS};
use super::network::is_unicast;
use super::{HostName, Id, Identity, Invalid, Label, LoadBalancer, TlsOptions, Token, Trust, UrlPath, keywords};

keywords!(PoolProtocol {
    Http = "HTTP",
    Https = "HTTPS",
    Tcp = "TCP",
    Proxy = "PROXY",
    ProxyV2 = "PROXYV2",
    Udp = "UDP",
});

keywords!(Algorithm {
    RoundRobin = "ROUND_ROBIN",
    LeastConnections = "LEAST_CONNECTIONS",
    SourceIp = "SOURCE_IP",
    SourceIpPort = "SOURCE_IP_PORT",
});

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Pool {
    pub id: Id,
    pub name: Label,
    pub admin_state_up: bool,
    pub protocol: PoolProtocol,
    pub algorithm: Algorithm,
    pub persistence: Option<Persistence>,
    pub tls: Option<Box<Reencryption>>,
    pub monitor: Option<Monitor>,
    pub members: Vec<Member>,
    /// A member's connections end when it is found dead. UDP's flows do anyway.
    #[serde(default, skip_serializing_if = "Not::not")]
    pub close_on_failure: bool,
    /// The backups' connections end once another member takes new ones.
    #[serde(default, skip_serializing_if = "Not::not")]
    pub close_on_failback: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Persistence {
    /// The timeout, in seconds, and the granularity, a netmask, are for UDP pools only.
    SourceIp {
        timeout: Option<u32>,
        granularity: Option<IpAddr>,
    },
    HttpCookie,
    AppCookie(Token),
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Reencryption {
    pub options: TlsOptions,
    /// Without it, members' certificates are not verified.
    pub trust: Option<Trust>,
    pub client: Option<Identity>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Member {
    /// Unique across the load balancer's pools.
    pub id: Id,
    pub name: Label,
    pub admin_state_up: bool,
    pub address: IpAddr,
    pub port: NonZeroU16,
    /// 0 to 256; 0 takes no new connections.
    pub weight: u16,
    pub backup: bool,
    pub monitor_address: Option<IpAddr>,
    pub monitor_port: Option<NonZeroU16>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Monitor {
    pub id: Id,
    pub admin_state_up: bool,
    pub check: Check,
    /// Seconds between checks.
    pub delay: u32,
    /// Seconds that one check may take.
    pub timeout: u32,
    /// Successes that bring a member back.
    pub rise: u8,
    /// Failures that take a member out.
    pub fall: u8,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Check {
    Http(HttpCheck),
    Https(HttpCheck),
    TlsHello,
    Tcp,
    Ping,
    UdpConnect,
}

keywords!(HttpMethod {
    Get = "GET",
    Head = "HEAD",
    Post = "POST",
    Put = "PUT",
    Delete = "DELETE",
    Trace = "TRACE",
    Options = "OPTIONS",
    Connect = "CONNECT",
    Patch = "PATCH",
});

keywords!(HttpVersion { Http10 = "1.0", Http11 = "1.1" });

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct HttpCheck {
    pub method: HttpMethod,
    pub path: UrlPath,
    pub version: HttpVersion,
    pub domain_name: Option<HostName>,
    pub expected_codes: ExpectedCodes,
}

/// Inclusive ranges of HTTP statuses, parsed from `200`, `200,202` or `200-204`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ExpectedCodes(Vec<(u16, u16)>);

impl ExpectedCodes {
    pub fn ranges(&self) -> &[(u16, u16)] {
        &self.0
    }
}

impl std::str::FromStr for ExpectedCodes {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        let code = |text: &str| text.trim().parse().ok().filter(|code| (100..=999).contains(code));
        let range = |part: &str| {
            let (first, last) = part.split_once('-').unwrap_or((part, part));
            code(first).zip(code(last)).filter(|(first, last)| first <= last)
        };
        let ranges = (text.len() <= 255).then(|| text.split(',').map(range).collect()).flatten();
        ranges.map(Self).ok_or_else(|| Invalid::new(text, "is not a list of HTTP statuses such as 200,202 or 200-204"))
    }
}

impl Pool {
    /// An enabled, empty pool.
    pub fn new(id: Id, protocol: PoolProtocol, algorithm: Algorithm) -> Self {
        Self {
            id,
            name: Label::default(),
            admin_state_up: true,
            protocol,
            algorithm,
            persistence: None,
            tls: None,
            monitor: None,
            members: Vec::new(),
            close_on_failure: false,
            close_on_failback: false,
        }
    }

    pub fn closes_connections(&self) -> bool {
        self.close_on_failure || self.close_on_failback
    }

    pub fn enabled_monitor(&self) -> Option<&Monitor> {
        self.monitor.as_ref().filter(|monitor| monitor.admin_state_up)
    }

    /// Whether the agent, not haproxy, checks the members.
    pub fn is_probed_by_agent(&self) -> bool {
        self.enabled_monitor().is_some_and(|monitor| self.protocol == PoolProtocol::Udp || monitor.check == Check::Ping)
    }

    /// The monitor, if it is one that haproxy runs.
    pub fn monitor_of_haproxy(&self) -> Option<&Monitor> {
        self.enabled_monitor().filter(|_| !self.is_probed_by_agent())
    }

    pub(super) fn check(&self, judge: &mut Judge) {
        let is_udp = self.protocol == PoolProtocol::Udp;
        let reason = "LEAST_CONNECTIONS cannot balance UDP: nftables cannot compare members' flows; use ROUND_ROBIN";
        judge.require(!is_udp || self.algorithm != Algorithm::LeastConnections, "lb_algorithm", reason);
        judge.require(!is_udp || self.tls.is_none(), "tls_enabled", "a UDP pool cannot use TLS");
        let reason = "session_persistence would lead the clients back to the backup; remove one of the two";
        judge.require(!self.close_on_failback || self.persistence.is_none(), "close_on_failback", reason);
        let field = "session_persistence";
        match &self.persistence {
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
}

impl Member {
    /// An enabled member of weight 1.
    pub fn new(id: Id, address: IpAddr, port: NonZeroU16) -> Self {
        Self {
            id,
            name: Label::default(),
            admin_state_up: true,
            address,
            port,
            weight: 1,
            backup: false,
            monitor_address: None,
            monitor_port: None,
        }
    }

    pub fn endpoint(&self) -> SocketAddr {
        SocketAddr::new(self.address, self.port.get())
    }

    pub fn monitor_endpoint(&self) -> SocketAddr {
        SocketAddr::new(self.monitor_address.unwrap_or(self.address), self.monitor_port.unwrap_or(self.port).get())
    }

    pub(super) fn check(&self, judge: &mut Judge, pool: &Pool, lb: &LoadBalancer) {
        judge.require(self.weight <= 256, "weight", "must be from 0 to 256");
        // haproxy reads an unspecified address as "the address that the client asked for", which would loop.
        for (field, address) in [("address", Some(self.address)), ("monitor_address", self.monitor_address)] {
            judge.require(address.is_none_or(is_unicast), field, "must be the address of one host");
        }
        if pool.protocol == PoolProtocol::Udp {
            judge.require(!self.address.is_loopback(), "address", "the kernel does not forward UDP to loopback");
            let reachable = lb.vip_addresses().any(|vip| vip.is_ipv4() == self.address.is_ipv4());
            let reason = "the kernel cannot forward UDP between IPv4 and IPv6, and no VIP is of this member's family";
            judge.require(reachable, "address", reason);
        }
    }
}

impl Monitor {
    pub fn http(&self) -> Option<&HttpCheck> {
        match &self.check {
            Check::Http(http) | Check::Https(http) => Some(http),
            _ => None,
        }
    }

    pub(super) fn check(&self, judge: &mut Judge, pool: &Pool) {
        let longest = LONGEST_MILLISECONDS / 1000;
        for (field, seconds) in [("delay", self.delay), ("timeout", self.timeout)] {
            judge.require((1..=longest).contains(&seconds), field, format_args!("must be from 1 to {longest} seconds"));
        }
        for (field, count) in [("max_retries", self.rise), ("max_retries_down", self.fall)] {
            judge.require((1..=10).contains(&count), field, "must be from 1 to 10");
        }
        if pool.protocol == PoolProtocol::Udp {
            let possible = !matches!(self.check, Check::Https(_) | Check::TlsHello);
            judge.require(possible, "type", "a UDP pool is checked with UDP-CONNECT, TCP, HTTP or PING");
        } else {
            judge.require(self.check != Check::UdpConnect, "type", "UDP-CONNECT checks only a UDP pool");
        }
        if let Some(check) = self.http() {
            let can_be_sent = check.domain_name.is_none() || check.version == HttpVersion::Http11;
            judge.require(can_be_sent, "domain_name", "needs http_version 1.1");
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn expected_codes_are_single_listed_or_ranges() {
        assert_eq!("200, 300-302".parse::<ExpectedCodes>().unwrap().ranges(), [(200, 200), (300, 302)]);
        for bad in ["", "20", "204-200", "200,", "2xx", "200|.*"] {
            assert!(bad.parse::<ExpectedCodes>().is_err(), "{bad:?}");
        }
    }
}
