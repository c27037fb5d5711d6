//! Finds the PEM blocks and DER values of a file. `cat` puts them together in any mix, with any text between.

use asn1::Tlv;
use encoding_rs::Encoding;
use openssl::x509::{X509Crl, X509Req};

use super::BadCertificate::{self, DamagedDer, DamagedPem, MicrosoftKey, UnknownFormat};
use super::der::{self, BIT_STRING, INTEGER, OCTET_STRING, OID, SEQUENCE};
use super::key::{ENCRYPTED_PKCS8, PKCS1, PKCS8, SEC1};
use super::pem::{self, Block, CERTIFICATE, CRL, PKCS7, PKCS12, TRUSTED_CERTIFICATE};

const SIGNED_DATA: &str = "1.2.840.113549.1.7.2";
/// A list of certificates, in the same envelope as PKCS#7.
pub const NETSCAPE_SEQUENCE: &str = "2.16.840.1.113730.2.5";

/// Text that Windows has saved as UTF-16 becomes UTF-8, and any byte-order mark goes.
pub fn without_byte_order_mark(bytes: &[u8]) -> Vec<u8> {
    match Encoding::for_bom(bytes) {
        Some((encoding, _)) => encoding.decode(bytes).0.into_owned().into_bytes(),
        None => bytes.to_vec(),
    }
}

/// A DER value gets the label that PEM has for it.
pub fn blocks(bytes: &[u8]) -> Result<Vec<Block>, BadCertificate> {
    match bytes {
        [0x1e, 0xf1, 0xb5, 0xb0, ..] => return Err(MicrosoftKey("PVK")),
        [7, 2, 0, 0, _, _, _, _, b'R', b'S', b'A', b'2', ..] => return Err(MicrosoftKey("MSBLOB")),
        _ => {}
    }
    // Decoding UTF-8 would spoil any DER that follows the text.
    let is_utf8 = bytes.starts_with("\u{feff}".as_bytes());
    let bytes = if is_utf8 { bytes.to_vec() } else { without_byte_order_mark(bytes) };
    let (mut rest, mut blocks) = (&bytes[..], Vec::new());
    while let Some((&first, after)) = rest.split_first() {
        if rest.starts_with(pem::BEGIN.as_bytes()) {
            blocks.push(pem::take(&mut rest).ok_or(DamagedPem)?);
        } else if let Some(block) = take_der(&mut rest) {
            blocks.push(block);
        } else if (INTEGER..=OID).contains(&first) || rest.starts_with(&[SEQUENCE, 0x80]) {
            // No text has these, and every certificate does. Passing over them could lose a part of the chain.
            return Err(if blocks.is_empty() && bytes[0] != SEQUENCE { UnknownFormat } else { DamagedDer });
        } else {
            rest = after;
        }
    }
    if blocks.is_empty() { Err(UnknownFormat) } else { Ok(blocks) }
}

fn take_der(input: &mut &[u8]) -> Option<Block> {
    let mut rest = *input;
    let block = match rest {
        [SEQUENCE, 0x80, ..] => {
            let der = der::from_ber(&mut rest)?;
            Block::plain(label_of(asn1::parse_single(&der).ok()?)?, &der)
        }
        [SEQUENCE, ..] => {
            let value;
            (value, rest) = asn1::strip_tlv(rest).ok()?;
            let label = label_of(value)?;
            match asn1::strip_tlv(rest) {
                Ok((next, after)) if label == CERTIFICATE && is_trust_settings(next) => {
                    rest = after;
                    Block::plain(TRUSTED_CERTIFICATE, &[value.full_data(), next.full_data()].concat())
                }
                _ => Block::plain(label, value.full_data()),
            }
        }
        _ => return None,
    };
    *input = rest;
    Some(block)
}

/// `openssl x509 -trustout` writes them after the certificate: lists of purposes, and an alias.
fn is_trust_settings(value: Tlv) -> bool {
    let is_setting = |part: Tlv| der::tag(part) == 0x0c || der::children(part).all(|it| der::tag(it) == OID);
    der::tag(value) == SEQUENCE && label_of(value).is_none() && der::children(value).all(is_setting)
}

/// Goes by the shape alone, so that OpenSSL sees no key before its type is known.
pub fn label_of(value: Tlv) -> Option<&'static str> {
    let tags: Vec<u8> = der::children(value).take(7).map(der::tag).collect();
    Some(match tags[..] {
        [OID, ..] if [SIGNED_DATA, NETSCAPE_SEQUENCE].contains(&&*der::oid(value, &[0])?) => PKCS7,
        [INTEGER, ..] if der::at(value, &[0]) == Some(3_u8) => PKCS12,
        [SEQUENCE, SEQUENCE, BIT_STRING] if X509Crl::from_der(value.full_data()).is_ok() => CRL,
        [SEQUENCE, SEQUENCE, BIT_STRING] if X509Req::from_der(value.full_data()).is_ok() => "CERTIFICATE REQUEST",
        [SEQUENCE, SEQUENCE, BIT_STRING] => CERTIFICATE,
        [SEQUENCE, OCTET_STRING] => ENCRYPTED_PKCS8,
        [INTEGER, SEQUENCE, OCTET_STRING, ..] => PKCS8,
        [INTEGER, OCTET_STRING, ..] => SEC1,
        [INTEGER, INTEGER, _, _, _, _] => "DSA PRIVATE KEY",
        [INTEGER, INTEGER, _, _, _, _, _] => PKCS1,
        _ => return None,
    })
}
