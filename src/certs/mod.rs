//! Reading, checking and ordering certificates, and the stores that Neutron keeps them in.
//!
//! What comes out is PEM written afresh from the parts that were understood, so haproxy never reads a tenant's file.
//! OpenSSL judges each part but does not encode it again: files are named for their content, so a library that wrote a
//! key differently would reload every load balancer that has one.

mod bundle;
mod chain;
mod decrypt;
mod der;
mod key;
mod pem;
mod pkcs12;
#[cfg(test)]
#[path = "../../tests/host/support/pki.rs"]
pub mod pki;
mod store;
#[cfg(test)]
mod tests;

use openssl::error::ErrorStack;
use openssl::x509::X509Crl;

use self::bundle::Bundle;
use crate::model::{Identity, Label, PrivateKey};

pub use self::bundle::MAX_BYTES;
pub use self::store::{FetchError, Store};

/// Why a file or a secret cannot be used. No message holds any of its content.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum BadCertificate {
    #[error("it is neither PEM nor PKCS#12")]
    UnknownFormat,
    #[error("it is larger than {limit} bytes")]
    TooLarge { limit: usize },
    #[error("it holds more than {limit} certificates")]
    TooManyCertificates { limit: usize },
    #[error("a PEM block is damaged or cut short")]
    DamagedPem,
    #[error("it holds PKCS#7; convert that with `openssl pkcs7 -print_certs`")]
    Pkcs7,
    #[error("its PKCS#12 cannot be read: {0}")]
    Pkcs12(String),
    #[error("it holds no certificate")]
    NoCertificate,
    #[error("a certificate is damaged")]
    DamagedCertificate,
    #[error("a certificate is signed with SHA-1 or MD5, which OpenSSL refuses; have it issued again")]
    WeakSignature,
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
    #[error("the private key is not RSA, ECDSA or Ed25519")]
    UnknownKeyType,
    #[error("the RSA key has {bits} bits, and OpenSSL refuses fewer than {least}")]
    SmallKey { bits: usize, least: usize },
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

/// A certificate, its key and its chain, from PKCS#12 or from PEM blocks in any order.
pub fn identity(bytes: &[u8], passphrase: Option<&[u8]>) -> Result<Identity, BadCertificate> {
    let attempt = |passphrase| read(bytes, passphrase, |bundle| identity_in(bundle, passphrase));
    match attempt(passphrase) {
        // A passphrase from a file usually ends in a line break that is no part of it.
        Err(BadCertificate::WrongPassphrase) => {
            let line = passphrase.and_then(|text| text.strip_suffix(b"\n")).ok_or(BadCertificate::WrongPassphrase)?;
            attempt(Some(line.strip_suffix(b"\r").unwrap_or(line)))
        }
        result => result,
    }
}

/// The certificates of one or more authorities, for `Trust::ca_pem`.
pub fn authorities(bytes: &[u8]) -> Result<String, BadCertificate> {
    read(bytes, None, |bundle| Ok(bundle.parsed_certificates()?.into_iter().map(|each| each.pem).collect()))
}

/// One or more revocation lists, for `Trust::crl_pem`.
pub fn revocations(bytes: &[u8]) -> Result<String, BadCertificate> {
    let checked = |der: &Vec<u8>| match X509Crl::from_der(der) {
        Ok(_) => Ok(pem::encode("X509 CRL", der)),
        Err(_) => Err(BadCertificate::DamagedRevocationList),
    };
    read(bytes, None, |bundle| match &bundle.revocations[..] {
        [] => Err(BadCertificate::NoRevocationList),
        lists => lists.iter().map(checked).collect(),
    })
}

fn read<T>(
    bytes: &[u8],
    passphrase: Option<&[u8]>,
    take: impl FnOnce(Bundle) -> Result<T, BadCertificate>,
) -> Result<T, BadCertificate> {
    let result = Bundle::read(bytes, passphrase).and_then(take);
    // OpenSSL queues errors by thread. One that was left there would fail the next TLS read, such as the broker's.
    drop(ErrorStack::get());
    result
}

fn identity_in(bundle: Bundle, passphrase: Option<&[u8]>) -> Result<Identity, BadCertificate> {
    let certificates = bundle.parsed_certificates()?;
    let key = bundle.key(passphrase)?;
    let chain = chain::order(certificates, &key)?;
    Ok(Identity {
        subject: Label::new(&chain[0].name().unwrap_or_default()),
        not_after: chain[0].not_after,
        chain_pem: chain.into_iter().map(|certificate| certificate.pem).collect(),
        key_pem: PrivateKey(key.pem),
    })
}
