//! Certificates, in the order that TLS wants: the key's own first, then each one's issuer.

use openssl::asn1::Asn1Time;
use openssl::nid::Nid;
use openssl::x509::X509;

use super::key::Key;
use super::{BadCertificate, pem};

pub struct Certificate {
    parsed: X509,
    subject: Vec<u8>,
    issuer: Vec<u8>,
    /// In seconds since the epoch.
    pub not_after: i64,
    pub pem: String,
}

impl Certificate {
    pub fn from_der(der: &[u8]) -> Option<Certificate> {
        let der = asn1::strip_tlv(der).ok()?.0.full_data();
        let parsed = X509::from_der(der).ok()?;
        let life = Asn1Time::from_unix(0).ok()?.diff(parsed.not_after()).ok()?;
        Some(Certificate {
            subject: parsed.subject_name().to_der().ok()?,
            issuer: parsed.issuer_name().to_der().ok()?,
            not_after: i64::from(life.days) * 86_400 + i64::from(life.secs),
            pem: pem::encode("CERTIFICATE", der),
            parsed,
        })
    }

    /// The common name, or else the first alternative name.
    pub fn name(&self) -> Option<String> {
        let common =
            self.parsed.subject_name().entries_by_nid(Nid::COMMONNAME).find_map(|it| it.data().to_string().ok());
        common.or_else(|| self.parsed.subject_alt_names()?.iter().find_map(|name| name.dnsname().map(str::to_owned)))
    }

    /// OpenSSL refuses to load these. Nobody checks the signature of a self-signed certificate.
    fn is_weakly_signed(&self) -> bool {
        let algorithms = self.parsed.signature_algorithm().object().nid().signature_algorithms();
        self.subject != self.issuer && algorithms.is_some_and(|used| [Nid::MD5, Nid::SHA1].contains(&used.digest))
    }
}

/// Duplicates, and certificates that are on no path from the key's, are left out.
pub fn order(mut rest: Vec<Certificate>, key: &Key) -> Result<Vec<Certificate>, BadCertificate> {
    // A renewal often keeps the key, and the old certificate stays in the file.
    let own = rest.extract_if(.., |it| it.parsed.public_key().is_ok_and(|public| public.public_eq(&key.parsed)));
    let leaf = own.max_by_key(|certificate| certificate.not_after).ok_or(BadCertificate::KeyMismatch)?;

    // A cross-signed authority has several certificates, and clients differ in which one they need.
    let mut chain = vec![leaf];
    let mut next = 0;
    while let Some(child) = chain.get(next) {
        let issuer = child.issuer.clone();
        for parent in rest.extract_if(.., |certificate| certificate.subject == issuer) {
            if !chain.iter().any(|known| known.pem == parent.pem) {
                chain.push(parent);
            }
        }
        next += 1;
    }
    if chain.iter().any(Certificate::is_weakly_signed) {
        return Err(BadCertificate::WeakSignature);
    }
    Ok(chain)
}
