//! Pools, members and monitors.

use std::net::IpAddr;
use std::num::NonZeroU16;

use schemars::JsonSchema;
use serde::Deserialize;

use super::converter::Converter;
use super::object;
use super::problem::Route;
use super::tls::ALPN;
use super::values::{Codes, Container, Seconds, Version};
use crate::model::{
    self, Alpn, Check, HttpCheck, HttpMethod, HttpVersion, Id, Label, PoolProtocol, Reencryption, keywords,
};

object! {
    pub struct Pool {
        /// What listeners and policies call it.
        pub name: String,
        pub protocol: model::PoolProtocol,
        pub lb_algorithm: model::Algorithm,
        pub session_persistence: Option<Persistence>,
        /// Speaks TLS to the members.
        #[serde(default)]
        pub tls_enabled: bool,
        /// The client certificate to show to members.
        pub tls_container_ref: Option<Container>,
        /// A file of the authorities that sign members' certificates. Without it they are not verified.
        pub ca_tls_container_ref: Option<String>,
        /// A file of revoked member certificates.
        pub crl_container_ref: Option<String>,
        /// TLSv1.2 and TLSv1.3 by default.
        pub tls_versions: Option<Vec<model::TlsVersion>>,
        /// An OpenSSL cipher list.
        pub tls_ciphers: Option<model::Ciphers>,
        /// In order of preference; for an HTTP pool, h2, http/1.1 and http/1.0 by default.
        pub alpn_protocols: Option<Vec<model::Alpn>>,
        pub healthmonitor: Option<Monitor>,
        /// Ends a member's connections when its checks take it out. UDP's flows always end then.
        pub close_on_failure: Option<bool>,
        /// Ends the connections to backups once another member takes new ones again.
        #[serde(default)]
        pub close_on_failback: bool,
        /// Write [] for none.
        #[serde(default)]
        pub members: Vec<Member>,
    }
}

keywords!(PersistenceType { SourceIp = "SOURCE_IP", HttpCookie = "HTTP_COOKIE", AppCookie = "APP_COOKIE" });

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Persistence {
    #[serde(rename = "type")]
    pub kind: PersistenceType,
    /// For APP_COOKIE.
    pub cookie_name: Option<model::Token>,
    /// Such as 10m, or in seconds, for SOURCE_IP in a UDP pool.
    #[schemars(with = "Option<Seconds>")]
    pub persistence_timeout: Option<u32>,
    /// A netmask that groups clients, for SOURCE_IP in a UDP pool.
    pub persistence_granularity: Option<IpAddr>,
}

object! {
    /// Known by its address and port.
    pub struct Member {
        #[serde(default)]
        pub name: String,
        pub address: IpAddr,
        pub protocol_port: NonZeroU16,
        /// 0 to 256; 1 by default. 0 takes no new connections.
        pub weight: Option<u16>,
        /// Used only when every other member is down.
        #[serde(default)]
        pub backup: bool,
        /// Checked instead of `address`.
        pub monitor_address: Option<IpAddr>,
        /// Checked instead of `protocol_port`.
        pub monitor_port: Option<NonZeroU16>,
    }
}

keywords!(MonitorType {
    Http = "HTTP",
    Https = "HTTPS",
    TlsHello = "TLS-HELLO",
    Tcp = "TCP",
    Ping = "PING",
    UdpConnect = "UDP-CONNECT",
});

object! {
    pub struct Monitor {
        #[serde(rename = "type")]
        pub kind: MonitorType,
        /// The time between checks, such as 1m, or in seconds.
        #[schemars(with = "Seconds")]
        pub delay: u32,
        /// How long one check may take, such as 5s, or in seconds.
        #[schemars(with = "Seconds")]
        pub timeout: u32,
        /// Successes that bring a member back, 1 to 10.
        pub max_retries: u8,
        /// Failures that take a member out, 1 to 10; 3 by default.
        pub max_retries_down: Option<u8>,
        /// GET by default.
        pub http_method: Option<model::HttpMethod>,
        /// 1.0, the default, or 1.1.
        #[schemars(with = "Option<Version>")]
        pub http_version: Option<model::HttpVersion>,
        /// / by default.
        pub url_path: Option<model::UrlPath>,
        /// The Host header; needs http_version 1.1.
        pub domain_name: Option<model::HostName>,
        /// Such as 200, the default, "200,202" or 200-204.
        pub expected_codes: Option<Codes>,
        #[serde(default, rename = "name")]
        _name: String,
    }
}

impl Converter<'_> {
    /// Without its members and its monitor.
    pub fn pool(&mut self, at: &Route, id: &Id, spec: &Pool) -> model::Pool {
        let persistence = spec.session_persistence.as_ref();
        if spec.protocol == PoolProtocol::Udp && spec.close_on_failure == Some(false) {
            self.refuse::<()>(&at.field("close_on_failure"), "UDP flows to a dead member always end", "remove it");
        }
        model::Pool {
            close_on_failure: spec.close_on_failure.unwrap_or(false),
            close_on_failback: spec.close_on_failback,
            name: Label::new(&spec.name),
            admin_state_up: spec.admin_state_up,
            persistence: persistence.and_then(|it| self.persistence(&at.field("session_persistence"), it)),
            tls: self.reencryption(at, spec).map(Box::new),
            ..model::Pool::new(id.clone(), spec.protocol, spec.lb_algorithm)
        }
    }

    pub fn member(&self, id: &Id, spec: &Member) -> model::Member {
        model::Member {
            name: Label::new(&spec.name),
            admin_state_up: spec.admin_state_up,
            weight: spec.weight.unwrap_or(1),
            backup: spec.backup,
            monitor_address: spec.monitor_address,
            monitor_port: spec.monitor_port,
            ..model::Member::new(id.clone(), spec.address, spec.protocol_port)
        }
    }

    fn reencryption(&mut self, at: &Route, spec: &Pool) -> Option<Reencryption> {
        let authorities = ("ca_tls_container_ref", spec.ca_tls_container_ref.as_deref());
        let revocations = ("crl_container_ref", spec.crl_container_ref.as_deref());
        if !spec.tls_enabled {
            let fields = [
                ("tls_container_ref", spec.tls_container_ref.is_some()),
                (authorities.0, authorities.1.is_some()),
                (revocations.0, revocations.1.is_some()),
                ("tls_versions", spec.tls_versions.is_some()),
                ("tls_ciphers", spec.tls_ciphers.is_some()),
                ("alpn_protocols", spec.alpn_protocols.is_some()),
            ];
            self.refuse_given(at, "tls_enabled", &fields);
            return None;
        }
        // Only where haproxy itself speaks HTTP can it honour whatever the member picks.
        let usual_alpn: &[Alpn] = if spec.protocol == PoolProtocol::Http { &ALPN } else { &[] };
        Some(Reencryption {
            options: self.options(at, &spec.tls_versions, &spec.tls_ciphers, &spec.alpn_protocols, usual_alpn),
            trust: self.trust(at, authorities, revocations),
            client: spec.tls_container_ref.as_ref().and_then(|it| self.identity(&at.field("tls_container_ref"), it)),
        })
    }

    fn persistence(&mut self, at: &Route, spec: &Persistence) -> Option<model::Persistence> {
        use PersistenceType::{AppCookie, HttpCookie, SourceIp};
        let (timeout, granularity) = (spec.persistence_timeout, spec.persistence_granularity);
        if spec.kind != SourceIp {
            let fields =
                [("persistence_timeout", timeout.is_some()), ("persistence_granularity", granularity.is_some())];
            self.refuse_given(at, "type SOURCE_IP", &fields);
        }
        if spec.kind != AppCookie {
            self.refuse_given(at, "type APP_COOKIE", &[("cookie_name", spec.cookie_name.is_some())]);
        }
        match (spec.kind, &spec.cookie_name) {
            (SourceIp, _) => Some(model::Persistence::SourceIp { timeout, granularity }),
            (HttpCookie, _) => Some(model::Persistence::HttpCookie),
            (AppCookie, Some(name)) => Some(model::Persistence::AppCookie(name.clone())),
            (AppCookie, None) => self.refuse(at, "cookie_name is missing", "name the application's cookie"),
        }
    }

    pub fn monitor(&mut self, at: &Route, id: &Id, spec: &Monitor) -> Option<model::Monitor> {
        use MonitorType::{Http, Https, Ping, Tcp, TlsHello, UdpConnect};
        let check = match spec.kind {
            Http => Check::Http(http_check(spec)?),
            Https => Check::Https(http_check(spec)?),
            TlsHello => Check::TlsHello,
            Tcp => Check::Tcp,
            Ping => Check::Ping,
            UdpConnect => Check::UdpConnect,
        };
        if !matches!(spec.kind, Http | Https) {
            let fields = [
                ("http_method", spec.http_method.is_some()),
                ("http_version", spec.http_version.is_some()),
                ("url_path", spec.url_path.is_some()),
                ("domain_name", spec.domain_name.is_some()),
                ("expected_codes", spec.expected_codes.is_some()),
            ];
            self.refuse_given(at, "type HTTP or HTTPS", &fields);
        }
        Some(model::Monitor {
            id: id.clone(),
            admin_state_up: spec.admin_state_up,
            check,
            delay: spec.delay,
            timeout: spec.timeout,
            rise: spec.max_retries,
            fall: spec.max_retries_down.unwrap_or(3),
        })
    }
}

fn http_check(spec: &Monitor) -> Option<HttpCheck> {
    Some(HttpCheck {
        method: spec.http_method.unwrap_or(HttpMethod::Get),
        path: spec.url_path.clone().or_else(|| "/".parse().ok())?,
        version: spec.http_version.unwrap_or(HttpVersion::Http10),
        domain_name: spec.domain_name.clone(),
        expected_codes: spec.expected_codes.as_ref().map_or("200", |codes| &codes.0).parse().ok()?,
    })
}
