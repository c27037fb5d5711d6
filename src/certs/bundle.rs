//! The contents of a file or secret, whichever of PEM, PKCS#12 and DER it is in.

use openssl::x509::{X509, X509Crl};

use super::chain::Certificate;
use super::key::Key;
use super::pem::{self, Block};
use super::{BadCertificate, pkcs12};

/// Revocation lists are the largest: this holds about 80,000 entries.
pub const MAX_BYTES: usize = 4 << 20;
const MAX_CERTIFICATES: usize = 1000;

#[derive(Default)]
pub struct Bundle {
    pub certificates: Vec<Vec<u8>>,
    pub revocations: Vec<Vec<u8>>,
    pub keys: Vec<Block>,
}

impl Bundle {
    pub fn read(bytes: &[u8], passphrase: Option<&[u8]>) -> Result<Bundle, BadCertificate> {
        if bytes.len() > MAX_BYTES {
            return Err(BadCertificate::TooLarge { limit: MAX_BYTES });
        }
        let blocks = if pem::is_pem(bytes) {
            pem::decode(bytes)?
        } else if X509::from_der(bytes).is_ok() {
            vec![Block::plain("CERTIFICATE", bytes)]
        } else if X509Crl::from_der(bytes).is_ok() {
            vec![Block::plain("X509 CRL", bytes)]
        } else {
            pkcs12::read(bytes, passphrase)?
        };
        let mut bundle = Bundle::default();
        for block in blocks {
            match block.label.as_str() {
                "CERTIFICATE" | "X509 CERTIFICATE" => bundle.certificates.push(block.der),
                "X509 CRL" => bundle.revocations.push(block.der),
                "PKCS7" => return Err(BadCertificate::Pkcs7),
                label if label.ends_with("PRIVATE KEY") => bundle.keys.push(block),
                // Tools leave curve parameters and signing requests beside a key.
                _ => {}
            }
        }
        if bundle.certificates.len() > MAX_CERTIFICATES {
            return Err(BadCertificate::TooManyCertificates { limit: MAX_CERTIFICATES });
        }
        Ok(bundle)
    }

    pub fn key(&self, passphrase: Option<&[u8]>) -> Result<Key, BadCertificate> {
        match &self.keys[..] {
            [] => Err(BadCertificate::NoKey),
            [key, others @ ..] if others.iter().all(|other| other.der == key.der) => Key::from_block(key, passphrase),
            _ => Err(BadCertificate::SeveralKeys),
        }
    }

    pub fn parsed_certificates(&self) -> Result<Vec<Certificate>, BadCertificate> {
        if self.certificates.is_empty() {
            return Err(BadCertificate::NoCertificate);
        }
        self.certificates
            .iter()
            .map(|der| Certificate::from_der(der).ok_or(BadCertificate::DamagedCertificate))
            .collect()
    }
}
