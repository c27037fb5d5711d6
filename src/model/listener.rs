//! Listeners.

use std::collections::BTreeSet;
use std::num::NonZeroU16;

use ipnetwork::IpNetwork;
use serde::{Deserialize, Serialize};

use super::fault::{Judge, LONGEST_MILLISECONDS};
use super::{Id, Identity, Label, Policy, TlsOptions, Trust, keywords};

keywords!(ListenerProtocol {
    Http = "HTTP",
    Https = "HTTPS",
    Tcp = "TCP",
    TerminatedHttps = "TERMINATED_HTTPS",
    Udp = "UDP",
    Prometheus = "PROMETHEUS",
});

keywords!(InsertHeader {
    ForwardedFor = "X-Forwarded-For",
    ForwardedPort = "X-Forwarded-Port",
    ForwardedProto = "X-Forwarded-Proto",
    SslClientVerify = "X-SSL-Client-Verify",
    SslClientHasCert = "X-SSL-Client-Has-Cert",
    SslClientDn = "X-SSL-Client-DN",
    SslClientCn = "X-SSL-Client-CN",
    SslIssuer = "X-SSL-Issuer",
    SslClientSha1 = "X-SSL-Client-SHA1",
    SslClientNotBefore = "X-SSL-Client-Not-Before",
    SslClientNotAfter = "X-SSL-Client-Not-After",
});

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Listener {
    pub id: Id,
    pub name: Label,
    pub admin_state_up: bool,
    pub protocol: ListenerProtocol,
    pub port: NonZeroU16,
    /// `None` is Octavia's -1: no limit of its own.
    pub connection_limit: Option<u32>,
    pub default_pool: Option<Id>,
    /// In place of a default pool, requests are redirected to HTTPS on this port.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub https_redirect: Option<NonZeroU16>,
    /// Empty admits everyone.
    pub allowed_cidrs: Vec<IpNetwork>,
    pub timeouts: Timeouts,
    pub insert_headers: BTreeSet<InsertHeader>,
    pub tls: Option<Box<Termination>>,
    /// In the order in which they are tried.
    pub policies: Vec<Policy>,
}

/// In milliseconds; 0 stands for the default.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Timeouts {
    pub client_data: u32,
    pub member_connect: u32,
    pub member_data: u32,
    pub tcp_inspect: u32,
}

impl Timeouts {
    /// haproxy would take 0 for never, and so keep a dead peer's connection for good.
    pub fn in_force(self) -> Self {
        let (usual, or) = (Self::default(), |own, usual| if own == 0 { usual } else { own });
        Self {
            client_data: or(self.client_data, usual.client_data),
            member_connect: or(self.member_connect, usual.member_connect),
            member_data: or(self.member_data, usual.member_data),
            ..self
        }
    }
}

impl Default for Timeouts {
    fn default() -> Self {
        Self { client_data: 50_000, member_connect: 5_000, member_data: 50_000, tcp_inspect: 0 }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Termination {
    pub default: Identity,
    pub sni: Vec<Identity>,
    pub options: TlsOptions,
    pub client_authentication: Option<ClientAuthentication>,
    pub hsts: Option<Hsts>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ClientAuthentication {
    /// MANDATORY, as against OPTIONAL.
    pub required: bool,
    pub trust: Trust,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Hsts {
    pub max_age: u32,
    pub include_subdomains: bool,
    pub preload: bool,
}

impl ListenerProtocol {
    /// Whether haproxy reads the requests and passes them on, so that headers and policies can apply.
    pub fn is_http(self) -> bool {
        matches!(self, Self::Http | Self::TerminatedHttps)
    }

    /// Whether it speaks TLS when it has a certificate.
    pub fn can_terminate(self) -> bool {
        matches!(self, Self::TerminatedHttps | Self::Prometheus)
    }
}

impl Listener {
    /// An enabled listener with Octavia's defaults and no pool.
    pub fn new(id: Id, protocol: ListenerProtocol, port: NonZeroU16) -> Self {
        Self {
            id,
            name: Label::default(),
            admin_state_up: true,
            protocol,
            port,
            connection_limit: None,
            default_pool: None,
            https_redirect: None,
            allowed_cidrs: Vec::new(),
            timeouts: Timeouts::default(),
            insert_headers: BTreeSet::new(),
            tls: None,
            policies: Vec::new(),
        }
    }

    /// The default pool and those that enabled policies name, possibly with repeats.
    pub fn pool_ids(&self) -> impl Iterator<Item = &Id> {
        let enabled = self.policies.iter().filter(|policy| policy.admin_state_up);
        self.default_pool.iter().chain(enabled.filter_map(|policy| policy.action.pool()))
    }

    pub(super) fn check(&self, judge: &mut Judge) {
        use InsertHeader::{ForwardedFor, ForwardedPort, ForwardedProto};
        let protocol = self.protocol;
        let terminates = protocol == ListenerProtocol::TerminatedHttps;
        let field = "default_tls_container_ref";
        judge.require(self.tls.is_some() || !terminates, field, "a TERMINATED_HTTPS listener needs a certificate");
        let reason = "only a TERMINATED_HTTPS or PROMETHEUS listener takes a certificate";
        judge.require(self.tls.is_none() || protocol.can_terminate(), field, reason);
        if self.https_redirect.is_some() {
            let field = "redirect_to_https";
            judge.require(protocol == ListenerProtocol::Http, field, "only an HTTP listener can redirect; remove it");
            let reason = "would get no request beside redirect_to_https; remove it, and let a policy name the pool \
                          for the requests that stay on HTTP";
            judge.require(self.default_pool.is_none(), "default_pool", reason);
        }
        for header in &self.insert_headers {
            let is_plain = matches!(header, ForwardedFor | ForwardedPort | ForwardedProto);
            let allowed = if is_plain { protocol.is_http() } else { terminates };
            judge.require(allowed, "insert_headers", format_args!("a {protocol} listener cannot insert {header}"));
        }
        let Timeouts { client_data, member_connect, member_data, tcp_inspect } = self.timeouts;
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
}
