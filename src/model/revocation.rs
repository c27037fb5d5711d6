//! Which revocation lists haproxy may be given.
//!
//! OpenSSL looks a certificate up in just one list of its issuer's, and its versions differ in which. So each list that
//! it could pick must hold everything that the others revoke, unless their numbers show that it has replaced them.

use std::collections::{BTreeMap, BTreeSet};

use asn1::Tlv;
use foreign_types::{ForeignType, ForeignTypeRef};
use openssl::asn1::Asn1OctetStringRef;
use openssl::nid::Nid;
use openssl::x509::{ReasonCode, X509, X509Crl, X509RevokedRef};
use openssl_sys as ffi;

use super::der;
use super::x509::{self, Period};

/// How many authorities of one name are tried as the signer of a list. It bounds the work that a file can cause.
const MOST_NAMESAKES: usize = 8;

/// The tags of the fields of an issuing distribution point (RFC 5280, section 5.2.5).
const POINT: u8 = der::FIRST_FIELD;
const ONLY_PEERS: u8 = 0x81;
const ONLY_AUTHORITIES: u8 = 0x82;
const ONLY_SOME_REASONS: u8 = 0x83;
const INDIRECT: u8 = 0x84;
const ONLY_ATTRIBUTES: u8 = 0x85;

/// Why a revoked certificate could pass. Each holds the title of the lists' issuer.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Loophole {
    #[error("haproxy cannot add the delta list of {0} to a full one")]
    Delta(String),
    #[error("haproxy ignores the indirect list of {0}")]
    Indirect(String),
    #[error("haproxy reads only one of the lists of {0}, and none holds all that they revoke")]
    Scattered(String),
}

pub(super) struct List {
    pub pem: String,
    pub parsed: X509Crl,
    /// The places of the authorities that have signed it.
    pub signers: Vec<usize>,
    pub is_delta: bool,
    /// In DER, which sorts as the numbers do.
    number: Option<Vec<u8>>,
    /// The fields of its issuing distribution point that are set, by tag.
    limits: BTreeMap<u8, Vec<u8>>,
    serials: BTreeSet<Vec<u8>>,
}

impl List {
    fn read(pem: &str, authorities: &[X509]) -> Option<List> {
        let parsed = X509Crl::from_pem(pem.as_bytes()).ok()?;
        let namesakes =
            authorities.iter().enumerate().filter(|(_, it)| x509::are_same(it.subject_name(), parsed.issuer_name()));
        let signers = namesakes.take(MOST_NAMESAKES).filter(|(_, it)| has_signed(it, &parsed));
        let serial =
            |entry: &X509RevokedRef| Some(entry.serial_number().to_bn().ok()?.to_hex_str().ok()?.as_bytes().to_vec());
        let entries = parsed.get_revoked().into_iter().flatten();
        let mut limits = fields(&parsed, Nid::ISSUING_DISTRIBUTION_POINT);
        limits.retain(|tag, value| *tag == ONLY_SOME_REASONS || value != &[0]);
        Some(List {
            pem: pem.to_owned(),
            signers: signers.map(|(place, _)| place).collect(),
            is_delta: extension(&parsed, Nid::DELTA_CRL).is_some(),
            number: extension(&parsed, Nid::CRL_NUMBER).map(Vec::from),
            limits,
            serials: entries.filter(|entry| !is_lifted(entry)).filter_map(serial).collect(),
            parsed,
        })
    }

    pub fn period(&self) -> Option<Period> {
        Period::between(self.parsed.last_update(), self.parsed.next_update())
    }

    fn has(&self, tag: u8) -> bool {
        self.limits.contains_key(&tag)
    }

    /// Whether every OpenSSL takes it for the whole truth about the certificates that it covers.
    fn is_full(&self) -> bool {
        !self.is_delta && ![ONLY_SOME_REASONS, INDIRECT, ONLY_ATTRIBUTES].into_iter().any(|tag| self.has(tag))
    }

    fn overlaps(&self, other: &List) -> bool {
        let excludes = |a: &List, b: &List| a.has(ONLY_PEERS) && b.has(ONLY_AUTHORITIES);
        !excludes(self, other) && !excludes(other, self)
    }

    fn covers_all_of(&self, other: &List) -> bool {
        let is_shared = |tag| self.limits.get(&tag).is_none_or(|own| other.limits.get(&tag) == Some(own));
        [POINT, ONLY_PEERS, ONLY_AUTHORITIES].into_iter().all(is_shared)
    }

    /// A later list may revoke less, because holds end and expired certificates are dropped.
    fn replaces(&self, other: &List) -> bool {
        other.number.is_some() && self.number > other.number && self.is_full() && self.covers_all_of(other)
    }
}

/// The lists without those that another makes needless and that could hide a revocation, and what is still amiss.
pub(super) fn sift(crl_pem: &str, authorities: &[X509]) -> (Vec<List>, Option<Loophole>) {
    let blocks = crl_pem.split_inclusive("-----END X509 CRL-----\n");
    let lists: Vec<_> = blocks.filter_map(|block| List::read(block, authorities)).collect();
    let (mut left_out, mut loophole) = (BTreeSet::new(), None);
    for places in by_issuer(&lists) {
        let is_replaced = |old: &List| !old.has(INDIRECT) && places.iter().any(|&new| lists[new].replaces(old));
        let (replaced, places): (Vec<usize>, Vec<_>) = places.iter().partition(|&&place| is_replaced(&lists[place]));
        left_out.extend(replaced);
        let own = || places.iter().map(|&place| &lists[place]);
        // What a list must hold depends only on the kinds of certificate that it covers.
        let mut revoked = BTreeMap::new();
        let mut is_complete = |list: &List| {
            let all = || own().filter(|it| it.overlaps(list)).flat_map(|it| &it.serials).collect::<BTreeSet<_>>().len();
            *revoked.entry([ONLY_PEERS, ONLY_AUTHORITIES].map(|tag| list.has(tag))).or_insert_with(all)
                == list.serials.len()
        };
        let (sound, others): (Vec<usize>, _) =
            places.iter().partition(|&&place| lists[place].is_full() && is_complete(&lists[place]));
        for place in others {
            let list = &lists[place];
            let title = x509::title_of_name(list.parsed.issuer_name());
            let is_needless = sound.iter().any(|&other| lists[other].covers_all_of(list));
            // A record from before such lists were refused still serves, and then its full list must count.
            if is_needless || (list.is_delta && own().any(List::is_full)) {
                left_out.insert(place);
            }
            if list.has(INDIRECT) && !list.serials.is_empty() {
                // Its entries may be about the certificates of any authority.
                loophole = Some(Loophole::Indirect(title));
            } else if list.is_delta && !is_needless {
                loophole = Some(Loophole::Delta(title));
            } else if list.is_full() && !is_needless {
                loophole.get_or_insert(Loophole::Scattered(title));
            }
        }
    }
    let kept = lists.into_iter().enumerate().filter(|(place, _)| !left_out.contains(place));
    (kept.map(|(_, list)| list).collect(), loophole)
}

/// The places of the lists of each name and key.
fn by_issuer(lists: &[List]) -> Vec<Vec<usize>> {
    const KEY_ID: u8 = 0x80;
    let key_ids: Vec<_> =
        lists.iter().map(|it| fields(&it.parsed, Nid::AUTHORITY_KEY_IDENTIFIER).remove(&KEY_ID)).collect();
    let mut groups = BTreeMap::<_, Vec<usize>>::new();
    for (place, list) in lists.iter().enumerate() {
        let is_alike = |other: &usize| {
            let other = &lists[*other];
            other.signers == list.signers && x509::are_same(other.parsed.issuer_name(), list.parsed.issuer_name())
        };
        let alike: Vec<_> = (0..lists.len()).filter(is_alike).collect();
        // The key of an intermediate that only peers send is known by nothing but what its lists say.
        let goes_by_id = list.signers.is_empty() && alike.iter().all(|&other| key_ids[other].is_some());
        groups.entry((alike.first().copied(), goes_by_id.then_some(&key_ids[place]))).or_default().push(place);
    }
    groups.into_values().collect()
}

fn has_signed(certificate: &X509, list: &X509Crl) -> bool {
    // SAFETY: the certificate outlives the call.
    let may_sign = unsafe { ffi::X509_get_key_usage(certificate.as_ptr()) } & ffi::X509v3_KU_CRL_SIGN != 0;
    may_sign && certificate.public_key().and_then(|key| list.verify(&key)).unwrap_or(false)
}

/// Such an entry of a delta list ends a hold.
fn is_lifted(entry: &X509RevokedRef) -> bool {
    let reason = entry.extension::<ReasonCode>().ok().flatten().and_then(|(_, code)| code.get_i64().ok());
    reason == Some(ffi::CRL_REASON_REMOVE_FROM_CRL.into())
}

/// The contents of the fields of an extension, by tag.
fn fields(list: &X509Crl, name: Nid) -> BTreeMap<u8, Vec<u8>> {
    let value = extension(list, name).and_then(|mut ber| der::from_ber(&mut ber)).unwrap_or_default();
    let fields = asn1::parse_single::<Tlv>(&value).into_iter().flat_map(der::children);
    fields.map(|field| (der::tag(field), field.data().to_vec())).collect()
}

fn extension(list: &X509Crl, name: Nid) -> Option<&[u8]> {
    // SAFETY: the place is one that OpenSSL has just found, and the value belongs to the list, which stays borrowed.
    unsafe {
        let place = ffi::X509_CRL_get_ext_by_NID(list.as_ptr(), name.as_raw(), -1);
        let found = (place >= 0).then(|| ffi::X509_CRL_get_ext(list.as_ptr(), place))?;
        Some(Asn1OctetStringRef::from_ptr(ffi::X509_EXTENSION_get_data(found).cast()).as_slice())
    }
}
