//! The certificates and keys of a PKCS#12 file (RFC 7292), as the blocks that PEM would have for them.
//!
//! OpenSSL's `PKCS12_parse` pays whatever a file asks for decrypting it, and one encrypted part can hide another. So
//! we go from part to part, and have OpenSSL decrypt each.

use asn1::Tlv;

use super::BadCertificate::{self, CostlyEncryption, Pkcs12, UnknownFormat, WrongPassphrase};
use super::der::{at, children, oid};
use super::pem::Block;
use super::{decrypt, key};

/// Tools write two: the certificates, and the key.
const MAX_ENCRYPTED_PARTS: usize = 8;

const DATA: &str = "1.2.840.113549.1.7.1";
const ENCRYPTED_DATA: &str = "1.2.840.113549.1.7.6";
const KEY_BAG: &str = "1.2.840.113549.1.12.10.1.1";
const ENCRYPTED_KEY_BAG: &str = "1.2.840.113549.1.12.10.1.2";
const CERTIFICATE_BAG: &str = "1.2.840.113549.1.12.10.1.3";

pub fn read(bytes: &[u8], passphrase: Option<&[u8]>) -> Result<Vec<Block>, BadCertificate> {
    let archive = asn1::parse_single(bytes).map_err(|_| UnknownFormat)?;
    let phrase = passphrase.unwrap_or_default();
    let result = match unpack(archive, Some(phrase)) {
        // The format tells an empty passphrase from none, and tools differ in which they write.
        Err(WrongPassphrase) if phrase.is_empty() => unpack(archive, None),
        result => result,
    };
    match result {
        Err(WrongPassphrase) if passphrase.is_none() => Err(BadCertificate::NoPassphrase),
        result => result,
    }
}

fn unpack(archive: Tlv, passphrase: Option<&[u8]>) -> Result<Vec<Block>, BadCertificate> {
    decrypt::verify(archive, passphrase)?;
    let damaged = || Pkcs12("a part is damaged, or of an unknown kind".to_owned());
    let mut allowance = 0..MAX_ENCRYPTED_PARTS;
    let mut open = |encrypted: Tlv, index| {
        allowance.next().ok_or(CostlyEncryption)?;
        let plain = decrypt::open(encrypted, index, passphrase)?;
        // One wrong passphrase in 256 leaves valid padding.
        asn1::parse_single::<asn1::Sequence>(&plain).map_err(|_| WrongPassphrase)?;
        Ok::<_, BadCertificate>(plain)
    };
    let mut blocks = Vec::new();
    // Each safe and each bag is an identifier, and then a value inside an explicit tag.
    for safe in children(at(archive, &[1, 1, 0, 0]).ok_or_else(damaged)?) {
        let bags = match oid(safe, &[0]).as_deref() {
            Some(DATA) => at::<&[u8]>(safe, &[1, 0]).ok_or_else(damaged)?.to_vec(),
            Some(ENCRYPTED_DATA) => open(at(safe, &[1, 0, 1]).ok_or_else(damaged)?, 1)?,
            _ => return Err(damaged()),
        };
        for bag in children(asn1::parse_single(&bags).map_err(|_| damaged())?) {
            let value: Tlv = at(bag, &[1, 0]).ok_or_else(damaged)?;
            blocks.push(match oid(bag, &[0]).as_deref() {
                Some(KEY_BAG) => Block::plain(key::PKCS8, value.full_data()),
                Some(ENCRYPTED_KEY_BAG) => Block::plain(key::PKCS8, &open(value, 0)?),
                Some(CERTIFICATE_BAG) => Block::plain("CERTIFICATE", at(value, &[1, 0]).ok_or_else(damaged)?),
                _ => continue,
            });
        }
    }
    Ok(blocks)
}
