//! Finds the parts of a DER value by position, so that we can look at them before OpenSSL does.

use asn1::{Asn1Readable, Tlv};

/// The values inside a sequence, an explicit tag, or an octet string that holds DER.
pub fn children(parent: Tlv<'_>) -> impl Iterator<Item = Tlv<'_>> {
    let first = asn1::strip_tlv(parent.data()).ok();
    std::iter::successors(first, |(_, rest)| asn1::strip_tlv(rest).ok()).map(|(child, _)| child)
}

/// The path `[1, 0]` leads to the first child of the second child.
pub fn at<'a, T: Asn1Readable<'a>>(root: Tlv<'a>, path: &[usize]) -> Option<T> {
    path.iter().try_fold(root, |parent, &index| children(parent).nth(index))?.parse().ok()
}

/// An object identifier, in dotted form.
pub fn oid(root: Tlv, path: &[usize]) -> Option<String> {
    at::<asn1::ObjectIdentifier>(root, path).map(|oid| oid.to_string())
}

pub const INTEGER: u8 = 0x02;
pub const BIT_STRING: u8 = 0x03;
pub const OCTET_STRING: u8 = 0x04;
pub const OID: u8 = 0x06;
pub const SEQUENCE: u8 = 0x30;
pub const FIRST_FIELD: u8 = 0xa0;
pub const SECOND_FIELD: u8 = 0xa1;
const CONSTRUCTED: u8 = 0x20;
const INDEFINITE: u8 = 0x80;
const DEEPEST: usize = 32;

pub fn tag(value: Tlv) -> u8 {
    value.full_data()[0]
}

/// The content of a string, which BER may hold in pieces.
pub fn octets(string: Tlv) -> Vec<u8> {
    match tag(string) & CONSTRUCTED {
        0 => string.data().to_vec(),
        _ => children(string).flat_map(|piece| piece.data()).copied().collect(),
    }
}

/// Takes one BER value off the input, and gives it as DER. Java and Firefox write PKCS#12 and PKCS#7 without lengths.
pub fn from_ber(input: &mut &[u8]) -> Option<Vec<u8>> {
    convert(input, DEEPEST)
}

fn convert(input: &mut &[u8], depth_left: usize) -> Option<Vec<u8>> {
    let &[mut tag, first] = input.split_off(..2)? else { return None };
    let mut inside = match first {
        INDEFINITE if tag & CONSTRUCTED != 0 => *input,
        0..INDEFINITE => input.split_off(..usize::from(first))?,
        0x81..=0x84 => {
            let digits = input.split_off(..usize::from(first - INDEFINITE))?;
            input.split_off(..digits.iter().fold(0, |length, &digit| length << 8 | usize::from(digit)))?
        }
        _ => return None,
    };
    let mut content = Vec::new();
    if tag & CONSTRUCTED == 0 {
        content.extend(inside);
    } else {
        let is_string = tag == OCTET_STRING | CONSTRUCTED;
        while if first == INDEFINITE { !inside.starts_with(&[0, 0]) } else { !inside.is_empty() } {
            let child = convert(&mut inside, depth_left.checked_sub(1)?)?;
            content.extend(if is_string { asn1::parse_single::<&[u8]>(&child).ok()? } else { &child });
        }
        if first == INDEFINITE {
            *input = inside.get(2..)?;
        }
        tag = if is_string { OCTET_STRING } else { tag };
    }
    write(tag, &[&content])
}

/// A value that holds these, one after another.
pub fn write(tag: u8, parts: &[&[u8]]) -> Option<Vec<u8>> {
    let mut der = asn1::write_single(&parts.concat().as_slice()).ok()?;
    der[0] = tag;
    Some(der)
}
