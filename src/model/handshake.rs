//! Whether a certificate's key goes with a listener's versions and ciphers.

use std::sync::LazyLock;

use openssl::error::ErrorStack;
use openssl::pkey::Id;
use openssl::ssl::{Ssl, SslContext, SslMethod};

use super::{Identity, Termination, TlsVersion};

/// Takes out the ciphers that encrypt nothing, or that need something other than an RSA or ECDSA certificate.
const USABLE: &str = "!eNULL:!aNULL:!aDSS:!PSK:!SRP";

/// Fails if the list is malformed, or leaves no usable cipher for TLS 1.2 or older.
pub fn select_ciphers(list: &str) -> Result<(), ErrorStack> {
    static CONTEXT: LazyLock<Result<SslContext, ErrorStack>> =
        LazyLock::new(|| Ok(SslContext::builder(SslMethod::tls())?.build()));
    Ssl::new(CONTEXT.as_ref().map_err(Clone::clone)?)?.set_cipher_list(&format!("{list}:{USABLE}"))
}

impl Termination {
    /// Why no client can complete a handshake with this certificate. The suites of TLS 1.3 go with any key.
    pub fn mismatch(&self, identity: &Identity) -> Option<String> {
        let newest = *self.options.versions.iter().max().filter(|newest| **newest < TlsVersion::Tls13)?;
        let credential = identity.credential();
        let (key, others, needs_tls_12, example) = match credential.algorithm? {
            Id::RSA => ("RSA", "!aECDSA", false, "RSA"),
            Id::RSA_PSS => ("RSA-PSS", "!aECDSA:!kRSA", true, "RSA"),
            Id::EC => ("ECDSA", "!aRSA", false, "ECDSA"),
            _ => ("Ed25519", "!aRSA", true, "ECDSA"),
        };
        let key = format!("the {key} key of the certificate {}", credential.title);
        let (too_new, rest) = match newest {
            TlsVersion::Tls12 => ("", "GCM-SHA256"),
            _ if needs_tls_12 => return Some(format!("{newest} cannot use {key}; add TLSv1.2 to tls_versions")),
            _ => (":!TLSv1.2", "SHA"),
        };
        let list = self.options.ciphers.as_deref().unwrap_or("DEFAULT");
        select_ciphers(&format!("{list}:{others}{too_new}")).err()?;
        Some(format!("no cipher can use {key}; add one such as ECDHE-{example}-AES128-{rest} to tls_ciphers"))
    }
}
