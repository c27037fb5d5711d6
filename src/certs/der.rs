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
