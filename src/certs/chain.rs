//! Puts certificates in the order that TLS wants: the key's own first, then each one's issuer.

use x509_parser::oid_registry::{
    OID_PKCS1_MD5WITHRSAENC, OID_PKCS1_SHA1WITHRSA, OID_SHA1_WITH_RSA, OID_SIG_DSA_WITH_SHA1,
};
use x509_parser::prelude::X509Certificate;

use super::BadCertificate;
use super::key::Key;

const ECDSA_WITH_SHA1: &str = "1.2.840.10045.4.1";

/// Duplicates, and certificates that are on no path from the key's, are left out.
pub fn order<'a>(mut rest: Vec<X509Certificate<'a>>, key: &Key) -> Result<Vec<X509Certificate<'a>>, BadCertificate> {
    // A renewal often keeps the key, and the old certificate stays in the file.
    let own = rest.extract_if(.., |certificate| key.matches(certificate.public_key()));
    let leaf = own.max_by_key(|certificate| certificate.validity().not_after).ok_or(BadCertificate::KeyMismatch)?;

    // A cross-signed authority has several certificates, and clients differ in which one they need.
    let mut chain = vec![leaf];
    let mut next = 0;
    while let Some(child) = chain.get(next) {
        let issuer = child.issuer().as_raw().to_vec();
        for parent in rest.extract_if(.., |certificate| certificate.subject().as_raw() == issuer) {
            if !chain.iter().any(|known| known.as_raw() == parent.as_raw()) {
                chain.push(parent);
            }
        }
        next += 1;
    }
    if chain.iter().any(is_weakly_signed) {
        return Err(BadCertificate::WeakSignature);
    }
    Ok(chain)
}

/// OpenSSL refuses to load these. Nobody checks the signature of a self-signed certificate.
fn is_weakly_signed(certificate: &X509Certificate) -> bool {
    let algorithm = &certificate.signature_algorithm.algorithm;
    let weak = [OID_PKCS1_MD5WITHRSAENC, OID_PKCS1_SHA1WITHRSA, OID_SHA1_WITH_RSA, OID_SIG_DSA_WITH_SHA1];
    certificate.subject().as_raw() != certificate.issuer().as_raw()
        && (weak.contains(algorithm) || algorithm.to_id_string() == ECDSA_WITH_SHA1)
}
