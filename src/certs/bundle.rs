//! The certificates, revocation lists and keys of one file or secret, whatever holds them.

use asn1::Tlv;

use super::BadCertificate::{self, DamagedCertificate, DamagedPkcs7};
use super::chain::Certificate;
use super::der::{self, FIRST_FIELD, SECOND_FIELD};
use super::key::Key;
use super::pem::{Block, CERTIFICATE, CRL, PKCS7, PKCS12, TRUSTED_CERTIFICATE};
use super::{pkcs12, scan};

/// Revocation lists are the largest: this holds about 80,000 entries.
pub const MAX_BYTES: usize = 4 << 20;
const MAX_CERTIFICATES: usize = 1000;
/// Octavia's provider sends text, and puts a secret that is not text into a block with this label.
const ENCLOSED_FILE: &str = "ENCLOSED FILE";

#[derive(Default)]
pub struct Bundle {
    pub certificates: Vec<Certificate>,
    pub revocations: Vec<Vec<u8>>,
    pub keys: Vec<Block>,
    has_archive: bool,
}

impl Bundle {
    pub fn read(bytes: &[u8], passphrase: Option<&[u8]>) -> Result<Bundle, BadCertificate> {
        if bytes.len() > MAX_BYTES {
            return Err(BadCertificate::TooLarge { limit: MAX_BYTES });
        }
        let mut bundle = Bundle::default();
        for block in scan::blocks(bytes)? {
            let blocks = if block.label == ENCLOSED_FILE { scan::blocks(&block.der)? } else { vec![block] };
            blocks.into_iter().try_for_each(|block| bundle.add(block, passphrase))?;
        }
        Ok(bundle)
    }

    fn add(&mut self, block: Block, passphrase: Option<&[u8]>) -> Result<(), BadCertificate> {
        let is_pkcs7 = || asn1::parse_single(&block.der).ok().and_then(scan::label_of) == Some(PKCS7);
        match block.label.as_str() {
            PKCS7 | "PKCS #7 SIGNED DATA" | "CMS" => self.add_pkcs7(&block.der),
            // Microsoft's authorities label their chains so.
            CERTIFICATE if is_pkcs7() => self.add_pkcs7(&block.der),
            CERTIFICATE | TRUSTED_CERTIFICATE | "X509 CERTIFICATE" => self.add_certificate(&block.der),
            CRL => self.add_revocations(block.der),
            // The limit on the cost of decrypting is for one archive.
            PKCS12 if self.has_archive => Err(BadCertificate::Pkcs12("there is more than one".to_owned())),
            PKCS12 => {
                self.has_archive = true;
                pkcs12::read(&block.der, passphrase)?.into_iter().try_for_each(|block| self.add(block, None))
            }
            label => {
                // Tools leave curve parameters and signing requests beside a key.
                let is_key = label.ends_with("PRIVATE KEY");
                self.keys.extend(is_key.then_some(block));
                Ok(())
            }
        }
    }

    fn add_certificate(&mut self, der: &[u8]) -> Result<(), BadCertificate> {
        if self.certificates.len() == MAX_CERTIFICATES {
            return Err(BadCertificate::TooManyCertificates { limit: MAX_CERTIFICATES });
        }
        self.certificates.push(Certificate::from_der(der).ok_or(DamagedCertificate)?);
        Ok(())
    }

    fn add_revocations(&mut self, der: Vec<u8>) -> Result<(), BadCertificate> {
        if self.revocations.len() == MAX_CERTIFICATES {
            return Err(BadCertificate::TooManyRevocationLists { limit: MAX_CERTIFICATES });
        }
        self.revocations.push(der);
        Ok(())
    }

    fn add_pkcs7(&mut self, mut ber: &[u8]) -> Result<(), BadCertificate> {
        let whole = der::from_ber(&mut ber).ok_or(DamagedPkcs7)?;
        let whole = asn1::parse_single(&whole).map_err(|_| DamagedPkcs7)?;
        let content = der::at::<Tlv>(whole, &[1, 0]).ok_or(DamagedPkcs7)?;
        if der::oid(whole, &[0]).is_some_and(|kind| kind == scan::NETSCAPE_SEQUENCE) {
            return der::children(content).try_for_each(|item| self.add_certificate(item.full_data()));
        }
        for field in der::children(content) {
            der::children(field).try_for_each(|item| match der::tag(field) {
                FIRST_FIELD => self.add_certificate(item.full_data()),
                SECOND_FIELD => self.add_revocations(item.full_data().to_vec()),
                _ => Ok(()),
            })?;
        }
        Ok(())
    }

    pub fn key(&self, passphrase: Option<&[u8]>) -> Result<Key, BadCertificate> {
        match &self.keys[..] {
            [] => Err(BadCertificate::NoKey),
            [key, others @ ..] if others.iter().all(|other| other.der == key.der) => Key::from_block(key, passphrase),
            _ => Err(BadCertificate::SeveralKeys),
        }
    }
}
