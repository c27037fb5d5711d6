//! Listeners.

use std::collections::BTreeMap;
use std::num::NonZeroU16;

use super::converter::Converter;
use super::layer7::Policy;
use super::object;
use super::problem::Route;
use super::tls::ALPN;
use super::values::{Cidr, Container, Milliseconds, Seconds};
use crate::model::{self, Hsts, Id, Label, ListenerProtocol, Termination, Timeouts, keywords};

keywords!(ClientAuthentication { None = "NONE", Optional = "OPTIONAL", Mandatory = "MANDATORY" });

object! {
    /// Known by its protocol and port.
    pub struct Listener {
        #[serde(default)]
        pub name: String,
        pub protocol: model::ListenerProtocol,
        pub protocol_port: NonZeroU16,
        /// The name of the pool for requests that no policy matches.
        pub default_pool: Option<String>,
        /// On an HTTP listener, in place of `default_pool`: redirects the requests that no policy matches to the same
        /// host, path and query over HTTPS.
        #[serde(default)]
        pub redirect_to_https: bool,
        /// The port in that redirect. By default, that of the HTTPS listener, or else 443.
        pub redirect_https_port: Option<NonZeroU16>,
        /// -1, the default, is no limit.
        pub connection_limit: Option<i64>,
        /// If given, only these clients may connect.
        #[serde(default)]
        pub allowed_cidrs: Vec<Cidr>,
        /// How long a client may stay silent, such as 1h, or in milliseconds; 50s by default.
        #[schemars(with = "Option<Milliseconds>")]
        pub timeout_client_data: Option<u32>,
        /// How long connecting to a member may take, such as 2s, or in milliseconds; 5s by default.
        #[schemars(with = "Option<Milliseconds>")]
        pub timeout_member_connect: Option<u32>,
        /// How long a member may stay silent, such as 1h, or in milliseconds; 50s by default.
        #[schemars(with = "Option<Milliseconds>")]
        pub timeout_member_data: Option<u32>,
        /// How long to wait for content to inspect, such as 2s, or in milliseconds; 0 by default.
        #[schemars(with = "Option<Milliseconds>")]
        pub timeout_tcp_inspect: Option<u32>,
        /// Headers to add to each request.
        #[serde(default)]
        pub insert_headers: BTreeMap<model::InsertHeader, bool>,
        /// The certificate of a TERMINATED_HTTPS or PROMETHEUS listener.
        pub default_tls_container_ref: Option<Container>,
        /// More certificates, chosen by the name that the client asks for.
        #[serde(default)]
        pub sni_container_refs: Vec<Container>,
        /// TLSv1.2 and TLSv1.3 by default.
        pub tls_versions: Option<Vec<model::TlsVersion>>,
        /// An OpenSSL cipher list.
        pub tls_ciphers: Option<model::Ciphers>,
        /// In order of preference; h2, http/1.1 and http/1.0 by default.
        pub alpn_protocols: Option<Vec<model::Alpn>>,
        /// NONE by default.
        pub client_authentication: Option<ClientAuthentication>,
        /// A file of the authorities that sign clients' certificates.
        pub client_ca_tls_container_ref: Option<String>,
        /// A file of revoked client certificates.
        pub client_crl_container_ref: Option<String>,
        /// Such as 365d, or in seconds. Giving it switches Strict-Transport-Security on.
        #[schemars(with = "Option<Seconds>")]
        pub hsts_max_age: Option<u32>,
        #[serde(default)]
        pub hsts_include_subdomains: bool,
        #[serde(default)]
        pub hsts_preload: bool,
        /// The first that matches wins.
        #[serde(default)]
        pub l7policies: Vec<Policy>,
    }
}

impl Converter<'_> {
    /// Without its policies.
    pub fn listener(&mut self, at: &Route, id: &Id, spec: &Listener) -> model::Listener {
        let connection_limit = spec.connection_limit.filter(|limit| ![-1, 0].contains(limit)).and_then(|limit| {
            let remedy = "write a number of connections, or -1 for no limit";
            let limit = i32::try_from(limit).ok().and_then(|limit| u32::try_from(limit).ok());
            limit.or_else(|| self.refuse(&at.field("connection_limit"), "is out of range", remedy))
        });
        let usual = Timeouts::default();
        model::Listener {
            name: Label::new(&spec.name),
            admin_state_up: spec.admin_state_up,
            connection_limit,
            default_pool: spec.default_pool.as_ref().and_then(|name| self.pool_named(&at.field("default_pool"), name)),
            allowed_cidrs: spec.allowed_cidrs.iter().map(|cidr| cidr.0).collect(),
            timeouts: Timeouts {
                client_data: spec.timeout_client_data.unwrap_or(usual.client_data),
                member_connect: spec.timeout_member_connect.unwrap_or(usual.member_connect),
                member_data: spec.timeout_member_data.unwrap_or(usual.member_data),
                tcp_inspect: spec.timeout_tcp_inspect.unwrap_or(usual.tcp_inspect),
            },
            insert_headers: spec.insert_headers.iter().filter(|(_, on)| **on).map(|(header, _)| *header).collect(),
            tls: self.termination(at, spec).map(Box::new),
            ..model::Listener::new(id.clone(), spec.protocol, spec.protocol_port)
        }
    }

    fn termination(&mut self, at: &Route, spec: &Listener) -> Option<Termination> {
        use ClientAuthentication as Mode;
        let mode = spec.client_authentication.unwrap_or(Mode::None);
        let authorities = ("client_ca_tls_container_ref", spec.client_ca_tls_container_ref.as_deref());
        let revocations = ("client_crl_container_ref", spec.client_crl_container_ref.as_deref());
        let trust_fields = [authorities, revocations].map(|(field, name)| (field, name.is_some()));
        let hsts_fields =
            [("hsts_include_subdomains", spec.hsts_include_subdomains), ("hsts_preload", spec.hsts_preload)];
        let is_plain_exporter =
            spec.protocol == ListenerProtocol::Prometheus && spec.default_tls_container_ref.is_none();
        if is_plain_exporter || !spec.protocol.can_terminate() {
            let needs = if is_plain_exporter { "default_tls_container_ref" } else { "protocol TERMINATED_HTTPS" };
            let protections = [
                ("default_tls_container_ref", spec.default_tls_container_ref.is_some()),
                ("sni_container_refs", !spec.sni_container_refs.is_empty()),
                ("client_authentication", mode != Mode::None),
            ];
            self.refuse_unmet(at, needs, &protections);
            let fields = [
                ("tls_versions", spec.tls_versions.is_some()),
                ("tls_ciphers", spec.tls_ciphers.is_some()),
                ("alpn_protocols", spec.alpn_protocols.is_some()),
                ("hsts_max_age", spec.hsts_max_age.is_some()),
            ];
            self.refuse_given(at, needs, &[&fields[..], &trust_fields, &hsts_fields].concat());
            return None;
        }
        if spec.hsts_max_age.is_none() {
            self.refuse_given(at, "hsts_max_age", &hsts_fields);
        }
        let trust = match (mode, authorities.1) {
            (Mode::None, _) => {
                self.refuse_given(at, "client_authentication OPTIONAL or MANDATORY", &trust_fields);
                None
            }
            (_, None) => self.refuse(at, format!("{} is missing", authorities.0), "name the clients' CA file"),
            (_, Some(_)) => self.trust(at, authorities, revocations),
        };
        let mut sni = Vec::new();
        for (index, container) in spec.sni_container_refs.iter().enumerate() {
            sni.extend(self.identity(&at.field("sni_container_refs").item(index), container));
        }
        sni.sort_by(|a, b| a.chain_pem.cmp(&b.chain_pem));
        sni.dedup();
        let options = self.options(at, &spec.tls_versions, &spec.tls_ciphers, &spec.alpn_protocols, &ALPN);
        let (include_subdomains, preload) = (spec.hsts_include_subdomains, spec.hsts_preload);
        Some(Termination {
            default: self.identity(&at.field("default_tls_container_ref"), spec.default_tls_container_ref.as_ref()?)?,
            sni,
            options,
            client_authentication: trust
                .map(|trust| model::ClientAuthentication { required: mode == Mode::Mandatory, trust }),
            hsts: spec.hsts_max_age.map(|max_age| Hsts { max_age, include_subdomains, preload }),
        })
    }
}
