//! The contents of a file or secret, whichever of PEM, PKCS#12 and DER it is in.

use p12_keystore::Pkcs12Archive;
use p12_keystore::error::Error as Pkcs12Error;
use x509_parser::prelude::{CertificateRevocationList, FromDer, X509Certificate};

use super::key::Key;
use super::{BadCertificate, pem};

/// Revocation lists are the largest: this holds about 80,000 entries.
pub const MAX_BYTES: usize = 4 << 20;
const MAX_CERTIFICATES: usize = 1000;

#[derive(Default)]
pub struct Bundle {
    pub certificates: Vec<Vec<u8>>,
    pub revocations: Vec<Vec<u8>>,
    keys: Vec<pem::Block>,
}

impl Bundle {
    pub fn read(bytes: &[u8], passphrase: Option<&[u8]>) -> Result<Bundle, BadCertificate> {
        if bytes.len() > MAX_BYTES {
            return Err(BadCertificate::TooLarge { limit: MAX_BYTES });
        }
        let bundle = if pem::is_pem(bytes) {
            Bundle::from_pem(bytes)?
        } else if X509Certificate::from_der(bytes).is_ok() {
            Bundle { certificates: vec![bytes.to_vec()], ..Bundle::default() }
        } else if CertificateRevocationList::from_der(bytes).is_ok() {
            Bundle { revocations: vec![bytes.to_vec()], ..Bundle::default() }
        } else {
            Bundle::from_pkcs12(bytes, passphrase)?
        };
        if bundle.certificates.len() > MAX_CERTIFICATES {
            return Err(BadCertificate::TooManyCertificates { limit: MAX_CERTIFICATES });
        }
        Ok(bundle)
    }

    fn from_pem(bytes: &[u8]) -> Result<Bundle, BadCertificate> {
        let mut bundle = Bundle::default();
        for block in pem::decode(bytes)? {
            match block.label.as_str() {
                "CERTIFICATE" | "X509 CERTIFICATE" => bundle.certificates.push(block.der),
                "X509 CRL" => bundle.revocations.push(block.der),
                "PKCS7" => return Err(BadCertificate::Pkcs7),
                label if label.ends_with("PRIVATE KEY") => bundle.keys.push(block),
                // Tools leave curve parameters and signing requests beside a key.
                _ => {}
            }
        }
        Ok(bundle)
    }

    fn from_pkcs12(bytes: &[u8], passphrase: Option<&[u8]>) -> Result<Bundle, BadCertificate> {
        let password = str::from_utf8(passphrase.unwrap_or_default()).map_err(|_| BadCertificate::WrongPassphrase)?;
        let archive = Pkcs12Archive::from_pkcs12(bytes, password).map_err(|error| match error {
            Pkcs12Error::MacError(_) if passphrase.is_none() => BadCertificate::NoPassphrase,
            Pkcs12Error::MacError(_) => BadCertificate::WrongPassphrase,
            Pkcs12Error::DerError(_) => BadCertificate::UnknownFormat,
            other => BadCertificate::Pkcs12(other.to_string()),
        })?;
        let block = |der: &[u8]| pem::Block { label: "PRIVATE KEY".to_owned(), encryption: None, der: der.to_vec() };
        Ok(Bundle {
            certificates: archive.certs.iter().map(|bag| bag.cert.as_der().to_vec()).collect(),
            revocations: Vec::new(),
            keys: archive.keys.iter().map(|bag| block(bag.key.as_der())).collect(),
        })
    }

    pub fn key(&self, passphrase: Option<&[u8]>) -> Result<Key, BadCertificate> {
        match &self.keys[..] {
            [] => Err(BadCertificate::NoKey),
            [key, others @ ..] if others.iter().all(|other| other.der == key.der) => Key::from_block(key, passphrase),
            _ => Err(BadCertificate::SeveralKeys),
        }
    }

    pub fn parsed_certificates(&self) -> Result<Vec<X509Certificate<'_>>, BadCertificate> {
        if self.certificates.is_empty() {
            return Err(BadCertificate::NoCertificate);
        }
        let parsed = self.certificates.iter().map(|der| X509Certificate::from_der(der));
        parsed.map(|parsed| parsed.map(|(_, found)| found).map_err(|_| BadCertificate::DamagedCertificate)).collect()
    }
}
