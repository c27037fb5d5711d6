//! The certificates and keys of a PKCS#12 file (RFC 7292), as the blocks that PEM would have for them.
//!
//! OpenSSL's `PKCS12_parse` pays whatever a file asks for decrypting it, and one encrypted part can hide another. So
//! we go from part to part, and have OpenSSL decrypt each.

use std::collections::VecDeque;

use asn1::Tlv;

use super::BadCertificate::{self, CostlyEncryption, Pkcs12, UnknownFormat, WrongPassphrase};
use super::der::{SEQUENCE, at, children, from_ber, oid};
use super::pem::{Block, CERTIFICATE, CRL};
use super::{decrypt, key};

/// Tools write two: the certificates, and the key.
const MAX_ENCRYPTED_PARTS: usize = 8;

const DATA: &str = "1.2.840.113549.1.7.1";
const ENCRYPTED_DATA: &str = "1.2.840.113549.1.7.6";
const KEY_BAG: &str = "1.2.840.113549.1.12.10.1.1";
const ENCRYPTED_KEY_BAG: &str = "1.2.840.113549.1.12.10.1.2";
const CERTIFICATE_BAG: &str = "1.2.840.113549.1.12.10.1.3";
const CRL_BAG: &str = "1.2.840.113549.1.12.10.1.4";
const BAG_OF_BAGS: &str = "1.2.840.113549.1.12.10.1.6";

pub fn read(mut bytes: &[u8], passphrase: Option<&[u8]>) -> Result<Vec<Block>, BadCertificate> {
    let archive = from_ber(&mut bytes).ok_or(UnknownFormat)?;
    let archive = asn1::parse_single(&archive).map_err(|_| UnknownFormat)?;
    // The passphrase may be for another file. The format tells an empty one from none, and tools write either.
    let given = passphrase.filter(|phrase| !phrase.is_empty()).map(Some);
    let mut attempts = given.into_iter().chain([Some(&[][..]), None]).map(|phrase| unpack(archive, phrase));
    let unopened = if passphrase.is_some() { WrongPassphrase } else { BadCertificate::NoPassphrase };
    attempts.find(|result| !matches!(result, Err(WrongPassphrase))).unwrap_or(Err(unopened))
}

fn unpack(archive: Tlv, passphrase: Option<&[u8]>) -> Result<Vec<Block>, BadCertificate> {
    decrypt::verify(archive, passphrase)?;
    let damaged = || Pkcs12("a part is damaged, or of an unknown kind".to_owned());
    let mut allowance = 0..MAX_ENCRYPTED_PARTS;
    let mut open = |encrypted: Tlv, index| {
        allowance.next().ok_or(CostlyEncryption)?;
        let plain = decrypt::open(encrypted, index, passphrase)?;
        // One wrong passphrase in 256 leaves valid padding.
        let mut rest = &plain[..];
        from_ber(&mut rest).filter(|der| rest.is_empty() && der[0] == SEQUENCE).ok_or(WrongPassphrase)
    };
    let mut blocks = Vec::new();
    // Each safe and each bag is an identifier, and then a value inside an explicit tag.
    let enclosed = |parent: Tlv, path: &[usize]| from_ber(&mut at(parent, path)?);
    let safes = enclosed(archive, &[1, 1, 0]).ok_or_else(damaged)?;
    for safe in children(asn1::parse_single(&safes).map_err(|_| damaged())?) {
        let bags = match oid(safe, &[0]).as_deref() {
            Some(DATA) => enclosed(safe, &[1, 0]).ok_or_else(damaged)?,
            Some(ENCRYPTED_DATA) => open(at(safe, &[1, 0, 1]).ok_or_else(damaged)?, 1)?,
            _ => return Err(damaged()),
        };
        let mut bags: VecDeque<Tlv> = children(asn1::parse_single(&bags).map_err(|_| damaged())?).collect();
        while let Some(bag) = bags.pop_front() {
            let value: Tlv = at(bag, &[1, 0]).ok_or_else(damaged)?;
            blocks.push(match oid(bag, &[0]).as_deref() {
                Some(KEY_BAG) => Block::plain(key::PKCS8, value.full_data()),
                Some(ENCRYPTED_KEY_BAG) => Block::plain(key::PKCS8, &open(value, 0)?),
                Some(CERTIFICATE_BAG) => Block::plain(CERTIFICATE, at(value, &[1, 0]).ok_or_else(damaged)?),
                Some(CRL_BAG) => Block::plain(CRL, at(value, &[1, 0]).ok_or_else(damaged)?),
                Some(BAG_OF_BAGS) => {
                    bags.extend(children(value));
                    continue;
                }
                _ => continue,
            });
        }
    }
    Ok(blocks)
}
