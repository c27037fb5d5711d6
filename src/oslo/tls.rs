//! TLS towards the broker, with oslo's `ssl_*` options. Unlike oslo, it always checks the broker's certificate.

use std::path::Path;
use std::sync::{Arc, OnceLock};

use anyhow::{Context, Result, ensure};
use openssl::pkey::PKey;
use openssl::ssl::{SslConnector, SslContextBuilder, SslMethod, SslVerifyMode, SslVersion};
use openssl::x509::X509;
use openssl::x509::store::X509StoreBuilder;
use openssl::x509::verify::X509VerifyFlags;
use openssl_sys::{
    X509_V_ERR_CERT_HAS_EXPIRED, X509_V_ERR_CERT_NOT_YET_VALID, X509_V_ERR_HOSTNAME_MISMATCH,
    X509_V_ERR_IP_ADDRESS_MISMATCH,
};

use crate::settings::Messaging;

/// How the cause starts when the broker's certificate is at fault.
pub const CERTIFICATE_REFUSED: &str = "its certificate is refused";

/// For one connection.
pub struct Tls {
    pub connector: SslConnector,
    /// Why the broker's certificate was refused, which the handshake's own error does not say.
    refusal: Arc<OnceLock<String>>,
}

impl Tls {
    pub fn explain(&self, error: std::io::Error) -> std::io::Error {
        self.refusal.get().cloned().map_or(error, std::io::Error::other)
    }
}

/// Reads the files afresh, so that a renewed certificate is used at the next connection.
pub fn connector(settings: &Messaging) -> Result<Option<Tls>> {
    if !settings.ssl {
        return Ok(None);
    }
    // It trusts the system's authorities.
    let mut builder = SslConnector::builder(SslMethod::tls_client())?;
    builder.set_min_proto_version(Some(SslVersion::TLS1_2))?;
    if let Some(path) = &settings.ssl_ca_file {
        let mut authorities = X509StoreBuilder::new()?;
        certificates(path).context("ssl_ca_file")?.into_iter().try_for_each(|each| authorities.add_cert(each))?;
        // An intermediate authority is enough, without its root.
        authorities.set_flags(X509VerifyFlags::PARTIAL_CHAIN)?;
        builder.set_cert_store(authorities.build());
    }
    let stranger = match settings.ssl_ca_file {
        Some(_) => "ssl_ca_file must hold the authority that signed it",
        None => "set [oslo_messaging_rabbit] ssl_ca_file to the authority that signed it, or add that to the system's",
    };
    let refusal = Arc::new(OnceLock::new());
    let (cause, checks_name) = (refusal.clone(), settings.ssl_enforce_hostname_verification);
    builder.set_verify_callback(SslVerifyMode::PEER, move |is_good, context| {
        let error = context.error();
        let remedy = match error.as_raw() {
            _ if is_good => return true,
            X509_V_ERR_HOSTNAME_MISMATCH | X509_V_ERR_IP_ADDRESS_MISMATCH if !checks_name => return true,
            X509_V_ERR_HOSTNAME_MISMATCH | X509_V_ERR_IP_ADDRESS_MISMATCH => {
                "use one of its names in transport_url, or see ssl_enforce_hostname_verification"
            }
            X509_V_ERR_CERT_HAS_EXPIRED | X509_V_ERR_CERT_NOT_YET_VALID => "renew it, or correct this host's clock",
            _ => stranger,
        };
        _ = cause.set(format!("{CERTIFICATE_REFUSED}: {error}; {remedy}"));
        false
    });
    match &settings.ssl_cert_file {
        Some(path) => identify(&mut builder, path, settings.ssl_key_file.as_ref().unwrap_or(path))?,
        None => ensure!(settings.ssl_key_file.is_none(), "ssl_key_file is set without ssl_cert_file"),
    }
    Ok(Some(Tls { connector: builder.build(), refusal }))
}

fn identify(builder: &mut SslContextBuilder, certificate: &Path, key: &Path) -> Result<()> {
    let mut chain = certificates(certificate).context("ssl_cert_file")?;
    builder.set_certificate(&chain.remove(0)).context("ssl_cert_file")?;
    chain.into_iter().try_for_each(|issuer| builder.add_extra_chain_cert(issuer)).context("ssl_cert_file")?;
    // With no passphrase at all, OpenSSL would ask for one on the terminal.
    let read = || anyhow::Ok(PKey::private_key_from_pem_passphrase(&std::fs::read(key)?, b"")?);
    let key = read().with_context(|| format!("ssl_key_file: cannot read a key from {}", key.display()))?;
    builder.set_private_key(&key).and_then(|()| builder.check_private_key()).context("ssl_cert_file and ssl_key_file")
}

fn certificates(path: &Path) -> Result<Vec<X509>> {
    let read = || anyhow::Ok(X509::stack_from_pem(&std::fs::read(path)?)?);
    let found = read().with_context(|| format!("cannot read {}", path.display()))?;
    ensure!(!found.is_empty(), "{} holds no PEM certificate", path.display());
    Ok(found)
}

#[cfg(test)]
mod tests {
    use crate::certs::pki::Pki;
    use crate::settings::Settings;

    #[test]
    fn a_file_that_cannot_be_used_is_named_by_its_option() {
        let pki = Pki::new();
        pki.issue("agent");
        pki.openssl("pkey -in agent.key -aes256 -passout pass:sesame -out sealed.key");
        pki.openssl("genpkey -algorithm ed25519 -out other.key");
        let option = |name, file| format!("{name} = {}\n", pki.path(file).display());
        let with_key = |file| option("ssl_cert_file", "agent.crt") + &option("ssl_key_file", file);
        for (options, expected) in [
            (option("ssl_cert_file", "agent.pem"), None),
            (option("ssl_ca_file", "agent.key"), Some("ssl_ca_file")),
            (option("ssl_cert_file", "missing"), Some("ssl_cert_file")),
            (option("ssl_key_file", "agent.key"), Some("ssl_key_file is set without")),
            (with_key("sealed.key"), Some("ssl_key_file: cannot read a key")),
            (with_key("ca.key"), Some("ssl_cert_file and ssl_key_file")),
            (with_key("other.key"), Some("ssl_cert_file and ssl_key_file")),
        ] {
            let settings = Settings::parse(&format!("[oslo_messaging_rabbit]\nssl = true\n{options}")).unwrap();
            match (super::connector(&settings.messaging), expected) {
                (Ok(Some(_)), None) => {}
                (Err(error), Some(start)) => assert!(error.to_string().starts_with(start), "{error:#}"),
                (result, _) => panic!("{options}: {:?}", result.err()),
            }
        }
    }
}
