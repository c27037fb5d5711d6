//! TLS towards the broker, with oslo's meanings for the `ssl_*` options.

use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use lapin::tcp::RustlsConnector;
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::crypto::{WebPkiSupportedAlgorithms, verify_tls12_signature, verify_tls13_signature};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName, UnixTime};
use rustls::server::ParsedCertificate;
use rustls::{ClientConfig, DigitallySignedStruct, RootCertStore, SignatureScheme};

use crate::settings::Messaging;

/// Reads the files afresh, so that a renewed certificate is used at the next connection.
pub fn connector(settings: &Messaging) -> Result<Option<RustlsConnector>> {
    if !settings.ssl {
        return Ok(None);
    }
    #[expect(deprecated, reason = "ring lacks post-quantum key exchange, but is the one provider that is built in")]
    let provider = Arc::new(rustls::crypto::ring::default_provider());
    let builder = ClientConfig::builder_with_provider(provider).with_safe_default_protocol_versions()?;
    let verifier = Verifier {
        roots: settings.ssl_ca_file.as_deref().map(roots).transpose().context("ssl_ca_file")?,
        check_name: settings.ssl_enforce_hostname_verification,
        algorithms: builder.crypto_provider().signature_verification_algorithms,
    };
    let builder = builder.dangerous().with_custom_certificate_verifier(Arc::new(verifier));
    let config = match &settings.ssl_cert_file {
        Some(certificate) => {
            let key = settings.ssl_key_file.as_ref().unwrap_or(certificate);
            let key = PrivateKeyDer::from_pem_file(key)
                .with_context(|| format!("ssl_key_file: cannot read a key from {}", key.display()))?;
            let chain = certificates(certificate).context("ssl_cert_file")?;
            builder.with_client_auth_cert(chain, key).context("ssl_cert_file and ssl_key_file")?
        }
        None => {
            ensure!(settings.ssl_key_file.is_none(), "ssl_key_file is set without ssl_cert_file");
            builder.with_no_client_auth()
        }
    };
    Ok(Some(config.into()))
}

fn certificates(path: &Path) -> Result<Vec<CertificateDer<'static>>> {
    let found: Vec<_> = CertificateDer::pem_file_iter(path)
        .and_then(Iterator::collect)
        .with_context(|| format!("cannot read {}", path.display()))?;
    ensure!(!found.is_empty(), "{} holds no PEM certificate", path.display());
    Ok(found)
}

fn roots(path: &Path) -> Result<RootCertStore> {
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(certificates(path)?);
    ensure!(!roots.is_empty(), "{} holds no usable certificate", path.display());
    Ok(roots)
}

/// rustls's own verifier cannot check a chain without a name, or do without authorities, and oslo allows both.
#[derive(Debug)]
struct Verifier {
    roots: Option<RootCertStore>,
    check_name: bool,
    algorithms: WebPkiSupportedAlgorithms,
}

impl ServerCertVerifier for Verifier {
    fn verify_server_cert(
        &self,
        leaf: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        name: &ServerName<'_>,
        _ocsp_response: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        if let Some(roots) = &self.roots {
            let blame = |option| move |error| rustls::Error::General(format!("{error}; see {option}"));
            let leaf = ParsedCertificate::try_from(leaf)?;
            rustls::client::verify_server_cert_signed_by_trust_anchor(
                &leaf,
                roots,
                intermediates,
                now,
                self.algorithms.all,
            )
            .map_err(blame("ssl_ca_file"))?;
            if self.check_name {
                rustls::client::verify_server_name(&leaf, name).map_err(blame("ssl_enforce_hostname_verification"))?;
            }
        }
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        verify_tls12_signature(message, certificate, signature, &self.algorithms)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        verify_tls13_signature(message, certificate, signature, &self.algorithms)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.algorithms.supported_schemes()
    }
}
