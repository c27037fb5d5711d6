//! TLS towards clients and members, and the files that it names.

use super::format::{self, Container, Parsed, Word};
use super::{Converter, Route, quoted};
use crate::certs::{self, BadCertificate};
use crate::model::{
    Alpn, Ciphers, ClientAuthentication, Hsts, Identity, ListenerProtocol, PoolProtocol, Reencryption, Termination,
    TlsOptions, TlsVersion, Trust,
};

/// Octavia's defaults.
const VERSIONS: [TlsVersion; 2] = [TlsVersion::Tls12, TlsVersion::Tls13];
const ALPN: [Alpn; 3] = [Alpn::Http2, Alpn::Http11, Alpn::Http10];
const CIPHERS: &str = "TLS_AES_128_GCM_SHA256:TLS_AES_256_GCM_SHA384:TLS_CHACHA20_POLY1305_SHA256:\
    ECDHE-ECDSA-AES128-GCM-SHA256:ECDHE-RSA-AES128-GCM-SHA256:ECDHE-ECDSA-AES256-GCM-SHA384:\
    ECDHE-RSA-AES256-GCM-SHA384:ECDHE-ECDSA-CHACHA20-POLY1305:ECDHE-RSA-CHACHA20-POLY1305:\
    DHE-RSA-AES128-GCM-SHA256:DHE-RSA-AES256-GCM-SHA384:DHE-RSA-CHACHA20-POLY1305";

impl Converter<'_> {
    pub(super) fn termination(&mut self, at: &Route, file: &format::Listener) -> Option<Termination> {
        use format::ClientAuthentication as Mode;
        let mode = file.client_authentication.map_or(Mode::None, |mode| mode.0);
        let authorities = ("client_ca_tls_container_ref", file.client_ca_tls_container_ref.as_deref());
        let revocations = ("client_crl_container_ref", file.client_crl_container_ref.as_deref());
        let trust_fields = [authorities, revocations].map(|(field, name)| (field, name.is_some()));
        let hsts_fields =
            [("hsts_include_subdomains", file.hsts_include_subdomains), ("hsts_preload", file.hsts_preload)];
        if file.protocol.0 != ListenerProtocol::TerminatedHttps {
            let fields = [
                ("default_tls_container_ref", file.default_tls_container_ref.is_some()),
                ("sni_container_refs", !file.sni_container_refs.is_empty()),
                ("tls_versions", file.tls_versions.is_some()),
                ("tls_ciphers", file.tls_ciphers.is_some()),
                ("alpn_protocols", file.alpn_protocols.is_some()),
                ("client_authentication", mode != Mode::None),
                ("hsts_max_age", file.hsts_max_age.is_some()),
            ];
            self.refuse_given(at, "protocol TERMINATED_HTTPS", &[&fields[..], &trust_fields, &hsts_fields].concat());
            return None;
        }
        if file.hsts_max_age.is_none() {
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
        let mut sni = self.each(&at.field("sni_container_refs"), &file.sni_container_refs, Self::identity);
        sni.sort_by(|a, b| a.chain_pem.cmp(&b.chain_pem));
        sni.dedup();
        let options = self.options(at, &file.tls_versions, &file.tls_ciphers, &file.alpn_protocols, &ALPN);
        let (include_subdomains, preload) = (file.hsts_include_subdomains, file.hsts_preload);
        Some(Termination {
            default: self.identity(&at.field("default_tls_container_ref"), file.default_tls_container_ref.as_ref()?)?,
            sni,
            options,
            client_authentication: trust.map(|trust| ClientAuthentication { required: mode == Mode::Mandatory, trust }),
            hsts: file.hsts_max_age.map(|max_age| Hsts { max_age, include_subdomains, preload }),
        })
    }

    pub(super) fn reencryption(&mut self, at: &Route, file: &format::Pool) -> Option<Reencryption> {
        let authorities = ("ca_tls_container_ref", file.ca_tls_container_ref.as_deref());
        let revocations = ("crl_container_ref", file.crl_container_ref.as_deref());
        if !file.tls_enabled {
            let fields = [
                ("tls_container_ref", file.tls_container_ref.is_some()),
                (authorities.0, authorities.1.is_some()),
                (revocations.0, revocations.1.is_some()),
                ("tls_versions", file.tls_versions.is_some()),
                ("tls_ciphers", file.tls_ciphers.is_some()),
                ("alpn_protocols", file.alpn_protocols.is_some()),
            ];
            self.refuse_given(at, "tls_enabled", &fields);
            return None;
        }
        // Only where haproxy itself speaks HTTP can it honour whatever the member picks.
        let usual_alpn: &[Alpn] = if file.protocol.0 == PoolProtocol::Http { &ALPN } else { &[] };
        Some(Reencryption {
            options: self.options(at, &file.tls_versions, &file.tls_ciphers, &file.alpn_protocols, usual_alpn),
            trust: self.trust(at, authorities, revocations),
            client: file.tls_container_ref.as_ref().and_then(|it| self.identity(&at.field("tls_container_ref"), it)),
        })
    }

    fn options(
        &mut self,
        at: &Route,
        versions: &Option<Vec<Word<TlsVersion>>>,
        ciphers: &Option<Parsed<Ciphers>>,
        alpn: &Option<Vec<Word<Alpn>>>,
        usual_alpn: &[Alpn],
    ) -> TlsOptions {
        let mut versions =
            versions.as_ref().map_or(VERSIONS.to_vec(), |words| words.iter().map(|word| word.0).collect());
        versions.sort();
        versions.dedup();
        if versions.is_empty() {
            self.refuse::<()>(&at.field("tls_versions"), "is empty", "name a version, or remove the field");
        }
        TlsOptions {
            versions,
            ciphers: ciphers.as_ref().map(|ciphers| ciphers.0.clone()).or_else(|| CIPHERS.parse().ok()),
            alpn: alpn.as_ref().map_or(usual_alpn.to_vec(), |words| words.iter().map(|word| word.0).collect()),
        }
    }

    fn identity(&mut self, at: &Route, Container(parts): &Container) -> Option<Identity> {
        let mut bundle = self.read(at, &parts.certificate)?;
        for name in parts.private_key.iter().chain(&parts.intermediates) {
            bundle.push(b'\n');
            bundle.extend(self.read(at, name)?);
        }
        let secret = match &parts.passphrase_file {
            Some(name) => Some(self.read(at, name)?),
            None => None,
        };
        let passphrase = secret.as_ref().and_then(|secret| secret.split(|byte| b"\r\n".contains(byte)).next());
        self.accept(at, &parts.certificate, certs::identity(&bundle, passphrase))
    }

    /// Each argument is a field's name and the file that it gives.
    fn trust(&mut self, at: &Route, ca: (&str, Option<&str>), crl: (&str, Option<&str>)) -> Option<Trust> {
        let Some(name) = ca.1 else {
            self.refuse_given(at, ca.0, &[(crl.0, crl.1.is_some())]);
            return None;
        };
        let ca_pem = self.pem(&at.field(ca.0), name, certs::authorities);
        let crl_pem = crl.1.and_then(|name| self.pem(&at.field(crl.0), name, certs::revocations));
        Some(Trust { ca_pem: ca_pem?, crl_pem })
    }

    fn pem(&mut self, at: &Route, name: &str, check: fn(&[u8]) -> Result<String, BadCertificate>) -> Option<String> {
        let bytes = self.read(at, name)?;
        self.accept(at, name, check(&bytes))
    }

    fn read(&mut self, at: &Route, name: &str) -> Option<Vec<u8>> {
        self.surroundings.read(name).map_err(|problem| self.note(at, problem)).ok()
    }

    fn accept<T>(&mut self, at: &Route, name: &str, result: Result<T, BadCertificate>) -> Option<T> {
        match result {
            Ok(accepted) => Some(accepted),
            Err(bad) => self.refuse(at, format!("{}: {bad}", quoted(name)), "correct that file, or name another"),
        }
    }
}
