//! Certificates as checked, ordered PEM. `certs` builds these; times are seconds since the epoch.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::Label;
use super::authority::Authorities;
use super::credential::Credential;
use super::x509::Derived;

/// A certificate with its chain and its matching key.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Identity {
    /// The leaf first, then each issuer.
    pub chain_pem: String,
    pub key_pem: PrivateKey,
    /// The common name, or else the first alternative name.
    pub subject: Label,
    pub not_after: i64,
    #[serde(skip)]
    pub credential: Derived<Credential>,
    #[serde(skip)]
    pub original: Original,
}

/// Keeps what an identity was copied from alive, so that the same files need not be opened again. It is not compared.
#[derive(Clone, Default, derive_more::Debug)]
#[debug("..")]
pub struct Original {
    _held: Option<Arc<Identity>>,
}

impl Original {
    pub fn new(identity: Arc<Identity>) -> Self {
        Self { _held: Some(identity) }
    }
}

impl PartialEq for Original {
    fn eq(&self, _: &Self) -> bool {
        true
    }
}

impl Eq for Original {}

/// Unencrypted PEM that `Debug` does not show.
#[derive(Clone, PartialEq, Eq, Serialize, Deserialize, derive_more::Debug)]
#[serde(transparent)]
#[debug("PrivateKey(..)")]
pub struct PrivateKey(pub String);

/// Whom to believe about the other side's certificate.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Trust {
    pub ca_pem: String,
    pub crl_pem: Option<String>,
    #[serde(skip)]
    pub(super) authorities: Derived<Authorities>,
}

impl Trust {
    pub fn new(ca_pem: String, crl_pem: Option<String>) -> Self {
        Self { ca_pem, crl_pem, authorities: Derived::default() }
    }
}

super::keywords!(TlsVersion {
    Ssl3 = "SSLv3",
    Tls10 = "TLSv1",
    Tls11 = "TLSv1.1",
    Tls12 = "TLSv1.2",
    Tls13 = "TLSv1.3",
});

super::keywords!(Alpn { Http10 = "http/1.0", Http11 = "http/1.1", Http2 = "h2" });

/// What a listener or a pool negotiates. An empty list or `None` leaves the choice to haproxy.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct TlsOptions {
    pub versions: Vec<TlsVersion>,
    pub ciphers: Option<super::Ciphers>,
    pub alpn: Vec<Alpn>,
}
