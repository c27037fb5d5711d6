//! Certificates, in the order that TLS wants: the key's own first, then each one's issuer.

use openssl::pkey::Id;
use openssl::x509::{X509, X509VerifyResult};

use super::der::{self, FIRST_FIELD, SEQUENCE};
use super::key::Key;
use super::{BadCertificate, pem};
use crate::model::x509::{self, Period};

/// P-256, P-384 and P-521. haproxy loads others, but clients do not offer them.
const CURVES: [&str; 3] = ["1.2.840.10045.3.1.7", "1.3.132.0.34", "1.3.132.0.35"];
/// Servers, clients, and any use.
const TLS_PURPOSES: [&str; 3] = ["1.3.6.1.5.5.7.3.1", "1.3.6.1.5.5.7.3.2", "2.5.29.37.0"];

#[derive(Clone)]
pub struct Certificate {
    pub parsed: X509,
    pub period: Period,
    pub pem: String,
    /// OpenSSL's trust settings came with it, and rule TLS out.
    pub is_distrusted: bool,
}

impl Certificate {
    pub fn from_der(der: &[u8]) -> Option<Certificate> {
        let (own, settings) = asn1::strip_tlv(der).ok()?;
        let parsed = X509::from_der(own.full_data()).ok()?;
        let names_tls = |tag| {
            let list = der::children(asn1::parse_single(settings).ok()?).find(|list| der::tag(*list) == tag)?;
            Some(der::children(list).filter_map(|it| der::oid(it, &[])).any(|it| TLS_PURPOSES.contains(&&*it)))
        };
        Some(Certificate {
            period: Period::of(&parsed)?,
            pem: pem::encode(pem::CERTIFICATE, own.full_data()),
            is_distrusted: names_tls(SEQUENCE) == Some(false) || names_tls(FIRST_FIELD) == Some(true),
            parsed,
        })
    }

    /// Why OpenSSL would refuse to load it.
    pub fn weakness(&self) -> Option<BadCertificate> {
        let small = x509::too_few_bits(&self.parsed).map(|bits| BadCertificate::SmallKey { bits });
        small.or(x509::is_weakly_signed(&self.parsed).then_some(BadCertificate::WeakSignature))
    }

    pub fn has_unusable_curve(&self) -> bool {
        let Some(key) = self.parsed.public_key().ok().filter(|key| key.id() == Id::EC) else { return false };
        let curve = key.public_key_to_der().ok().and_then(|der| der::oid(asn1::parse_single(&der).ok()?, &[0, 1]));
        curve.is_none_or(|curve| !CURVES.contains(&&*curve))
    }

    pub fn belongs_to(&self, key: &Key) -> bool {
        self.parsed.public_key().is_ok_and(|public| public.public_eq(&key.parsed))
    }

    fn has_signed(&self, child: &X509) -> bool {
        self.parsed.public_key().and_then(|key| child.verify(&key)).unwrap_or(false)
    }
}

/// The chain, without duplicates, and then the certificates that are on no path from the key's. `None` if none is the
/// key's.
pub fn order(mut rest: Vec<Certificate>, key: &Key, now: i64) -> Option<(Vec<Certificate>, Vec<Certificate>)> {
    // A renewal often keeps the key, and the old certificate stays in the file.
    let own = rest.extract_if(.., |it| it.belongs_to(key));
    let leaf = own.max_by_key(|it| (it.period.holds(now), it.period.until))?;

    // A cross-signed authority has several certificates, and clients differ in which one they need.
    let mut chain = vec![leaf];
    let mut next = 0;
    while let Some(child) = chain.get(next).map(|child| child.parsed.clone()) {
        // Only the leaf's signature is checked, so that a file cannot ask for a million checks.
        let is_parent = |it: &mut Certificate| {
            it.parsed.issued(&child) == X509VerifyResult::OK && (next > 0 || it.has_signed(&child))
        };
        for parent in rest.extract_if(.., is_parent) {
            if !chain.iter().any(|known| known.pem == parent.pem) {
                chain.push(parent);
            }
        }
        next += 1;
    }
    Some((chain, rest))
}
