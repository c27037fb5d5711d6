//! What TLS towards clients and towards members share: options, certificates and authorities.

use super::converter::{Content, Converter, Origin};
use super::problem::Route;
use super::values::{Container, ContainerParts};
use crate::certs::{self, BadCertificate, Part, Parts};
use crate::model::{Alpn, Ciphers, Identity, TlsOptions, TlsVersion, Trust};

/// Octavia's defaults.
const VERSIONS: [TlsVersion; 2] = [TlsVersion::Tls12, TlsVersion::Tls13];
pub const ALPN: [Alpn; 3] = [Alpn::Http2, Alpn::Http11, Alpn::Http10];
const CIPHERS: &str = "TLS_AES_128_GCM_SHA256:TLS_AES_256_GCM_SHA384:TLS_CHACHA20_POLY1305_SHA256:\
    ECDHE-ECDSA-AES128-GCM-SHA256:ECDHE-RSA-AES128-GCM-SHA256:ECDHE-ECDSA-AES256-GCM-SHA384:\
    ECDHE-RSA-AES256-GCM-SHA384:ECDHE-ECDSA-CHACHA20-POLY1305:ECDHE-RSA-CHACHA20-POLY1305:\
    DHE-RSA-AES128-GCM-SHA256:DHE-RSA-AES256-GCM-SHA384:DHE-RSA-CHACHA20-POLY1305";

impl Converter<'_> {
    pub(super) fn options(
        &mut self,
        at: &Route,
        versions: &Option<Vec<TlsVersion>>,
        ciphers: &Option<Ciphers>,
        alpn: &Option<Vec<Alpn>>,
        usual_alpn: &[Alpn],
    ) -> TlsOptions {
        let is_file = self.origin == Origin::File;
        let (usual_versions, usual_alpn) = if is_file { (&VERSIONS[..], usual_alpn) } else { (&[][..], &[][..]) };
        let mut versions = versions.as_deref().unwrap_or(usual_versions).to_vec();
        versions.sort();
        versions.dedup();
        if versions.is_empty() && is_file {
            self.refuse::<()>(&at.field("tls_versions"), "is empty", "name a version, or remove the field");
        }
        TlsOptions {
            versions,
            ciphers: ciphers.clone().or_else(|| CIPHERS.parse().ok().filter(|_| is_file)),
            alpn: alpn.as_deref().unwrap_or(usual_alpn).to_vec(),
        }
    }

    pub(super) fn identity(&mut self, at: &Route, container: &Container) -> Option<Identity> {
        let parts = match container {
            Container::Whole(name) => &ContainerParts { certificate: name.clone(), ..ContainerParts::default() },
            Container::Parts(parts) => parts,
        };
        let mut optional = |name: &Option<String>| match name {
            Some(name) => self.read(at, name, Content::Identity).map(Some),
            None => Some(None),
        };
        let (certificate, key) = (optional(&Some(parts.certificate.clone()))??, optional(&parts.private_key)?);
        let (intermediates, secret) = (optional(&parts.intermediates)?, optional(&parts.passphrase_file)?);
        let passphrase = secret.map(|secret| {
            let text = certs::without_byte_order_mark(&secret);
            text.into_iter().take_while(|byte| !b"\r\n".contains(byte)).collect()
        });
        let open = || Parts { certificate, key, intermediates, passphrase }.identity();
        let (part, cause) = match self.identities.entry(parts.clone()).or_insert_with(open).clone() {
            Ok(identity) => return Some(identity),
            Err(blame) => blame,
        };
        let name = match part {
            Part::Certificate => None,
            Part::Key => parts.private_key.as_ref(),
            Part::Intermediates => parts.intermediates.as_ref(),
        };
        self.accept(at, name.unwrap_or(&parts.certificate), Err(cause))
    }

    /// Each argument is a field's name and the file that it gives.
    pub(super) fn trust(&mut self, at: &Route, ca: (&str, Option<&str>), crl: (&str, Option<&str>)) -> Option<Trust> {
        let Some(name) = ca.1 else {
            self.refuse_given(at, ca.0, &[(crl.0, crl.1.is_some())]);
            return None;
        };
        let ca_pem = self.pem(&at.field(ca.0), name, certs::authorities);
        let crl_pem = crl.1.and_then(|name| self.pem(&at.field(crl.0), name, certs::revocations));
        let trust = Trust::new(ca_pem?, crl_pem);
        if let Some(name) = crl.1
            && let Some(loophole) = trust.loophole()
        {
            let cause = format!("{name:?}: {loophole}, so a revoked certificate could pass");
            return self.refuse(&at.field(crl.0), cause, "give one full, current list from each authority");
        }
        Some(trust)
    }

    fn pem(&mut self, at: &Route, name: &str, check: fn(&[u8]) -> Result<String, BadCertificate>) -> Option<String> {
        let bytes = self.read(at, name, Content::Trust)?;
        self.accept(at, name, check(&bytes))
    }

    fn read(&mut self, at: &Route, name: &str, content: Content) -> Option<Vec<u8>> {
        (self.read)(name, content).map_err(|problem| self.note(at, problem)).ok()
    }

    fn accept<T>(&mut self, at: &Route, name: &str, result: Result<T, BadCertificate>) -> Option<T> {
        match result {
            Ok(accepted) => Some(accepted),
            Err(bad) => self.refuse(at, format!("{name:?}: {bad}"), "correct that file, or name another"),
        }
    }
}
