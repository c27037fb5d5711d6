//! Reading, checking and ordering certificates, and the stores that Neutron keeps them in.
//!
//! What comes out is PEM written afresh from the parts that were understood, so haproxy never reads a tenant's file.
//! OpenSSL judges each part but does not encode it again: files are named for their content, so a library that wrote a
//! key differently would reload every load balancer that has one.

mod assemble;
mod bundle;
mod chain;
mod decrypt;
mod key;
mod memory;
mod pem;
mod pkcs12;
#[cfg(test)]
#[path = "../../tests/host/support/pki.rs"]
pub mod pki;
mod scan;
mod store;
#[cfg(test)]
mod tests;

use openssl::x509::X509Crl;

use self::bundle::Bundle;
use crate::model::der;
use crate::model::x509::{MIN_RSA_BITS, without_stray_errors};

pub use self::assemble::{Part, Parts};
pub use self::bundle::MAX_BYTES;
pub use self::scan::without_byte_order_mark;
pub use self::store::{FetchError, Store};

/// Why a file or a secret cannot be used. No message holds any of its content.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum BadCertificate {
    #[error("it is not PEM, DER, PKCS#7 or PKCS#12")]
    UnknownFormat,
    #[error("it is a key in Microsoft's {0} form; convert it with `openssl rsa -inform {0}`")]
    MicrosoftKey(&'static str),
    #[error("it is larger than {limit} bytes")]
    TooLarge { limit: usize },
    #[error("it holds more than {limit} certificates")]
    TooManyCertificates { limit: usize },
    #[error("it holds more than {limit} revocation lists")]
    TooManyRevocationLists { limit: usize },
    #[error("a PEM block is damaged or cut short")]
    DamagedPem,
    #[error("its binary part is damaged, cut short or of an unknown kind")]
    DamagedDer,
    #[error("its PKCS#7 is damaged")]
    DamagedPkcs7,
    #[error("its PKCS#12 cannot be read: {0}")]
    Pkcs12(String),
    #[error("it holds no certificate")]
    NoCertificate,
    #[error("a certificate is damaged")]
    DamagedCertificate,
    #[error("a certificate is signed with SHA-1 or MD5, which OpenSSL refuses; have it issued again")]
    WeakSignature,
    #[error("the issuer of the certificate is not among its intermediates")]
    Unrelated,
    #[error("its trust settings rule out TLS")]
    Distrusted,
    #[error("it holds no revocation list")]
    NoRevocationList,
    #[error("a revocation list is damaged")]
    DamagedRevocationList,
    #[error("it holds no private key")]
    NoKey,
    #[error("it holds more than one private key")]
    SeveralKeys,
    #[error("the private key is damaged")]
    DamagedKey,
    #[error("the private key is not RSA, RSA-PSS, ECDSA or Ed25519")]
    UnknownKeyType,
    #[error("the certificate does not name the curve P-256, P-384 or P-521, so clients cannot use it")]
    UnusableCurve,
    #[error("an RSA key has {bits} bits, and OpenSSL refuses fewer than {MIN_RSA_BITS}")]
    SmallKey { bits: u32 },
    #[error("the private key does not match the certificate")]
    KeyMismatch,
    #[error("the private key is encrypted, and no passphrase was given")]
    NoPassphrase,
    #[error("the passphrase is wrong")]
    WrongPassphrase,
    #[error("the private key is encrypted in an unsupported way; convert it with `openssl pkey -aes256`")]
    UnknownEncryption,
    #[error("the private key would take too long to decrypt; convert it with `openssl pkey -aes256`")]
    CostlyEncryption,
    #[error("the reference is not {0}")]
    Reference(&'static str),
    #[error("the store has no such certificate")]
    NotInStore,
    #[error("Barbican does not let the user of [service_auth] read it; add that user to its ACL")]
    Forbidden,
}

/// From one file that holds every part.
#[cfg(test)]
pub fn identity(bytes: &[u8], passphrase: Option<&[u8]>) -> Result<crate::model::Identity, BadCertificate> {
    let parts = Parts { certificate: bytes.to_vec(), passphrase: passphrase.map(Vec::from), ..Parts::default() };
    parts.identity().map_err(|(_, cause)| cause)
}

/// The certificates of one or more authorities, for `Trust::ca_pem`.
pub fn authorities(bytes: &[u8]) -> Result<String, BadCertificate> {
    let all = without_stray_errors(|| Bundle::read(bytes, None))?.certificates;
    let trusted: String = all.iter().filter(|it| !it.is_distrusted).map(|it| it.pem.as_str()).collect();
    match (all.is_empty(), trusted.is_empty()) {
        (true, _) => Err(BadCertificate::NoCertificate),
        (_, true) => Err(BadCertificate::Distrusted),
        _ => Ok(trusted),
    }
}

/// One or more revocation lists, for `Trust::crl_pem`.
pub fn revocations(bytes: &[u8]) -> Result<String, BadCertificate> {
    let checked = |der: &Vec<u8>| match X509Crl::from_der(der) {
        Ok(_) => Ok(pem::encode(pem::CRL, der)),
        Err(_) => Err(BadCertificate::DamagedRevocationList),
    };
    without_stray_errors(|| match &Bundle::read(bytes, None)?.revocations[..] {
        [] => Err(BadCertificate::NoRevocationList),
        lists => lists.iter().map(checked).collect(),
    })
}
