//! Whether haproxy's OpenSSL will accept what a trusted authority has signed.

use std::ffi::c_int;

use foreign_types::ForeignType;
use openssl::nid::Nid;
use openssl::x509::{CrlStatus, X509, X509Crl, X509PurposeId, X509VerifyResult};
use openssl_sys::{X509_CRL_get_ext_by_NID, X509_get_key_usage, X509v3_KU_CRL_SIGN};

use super::Trust;
use super::x509::{self, Period};

/// How many authorities of one name are tried as the signer of a list. It bounds the work that a file can cause.
const MOST_NAMESAKES: usize = 8;

/// In DER: trust settings whose list of purposes holds only `anyExtendedKeyUsage`.
const TRUSTED_FOR_ANY_USE: &[u8] = &[0x30, 0x08, 0x30, 0x06, 0x06, 0x04, 0x55, 0x1d, 0x25, 0x00];

// The `openssl` crate lacks this. It is declared as in OpenSSL's `x509v3.h`.
unsafe extern "C" {
    fn X509_check_purpose(certificate: *mut openssl_sys::X509, purpose: c_int, as_authority: c_int) -> c_int;
}

/// Whose certificates are verified.
#[derive(Clone, Copy, Debug, PartialEq, Eq, derive_more::Display)]
pub enum Verified {
    #[display("clients")]
    Clients,
    #[display("members")]
    Members,
}

/// The file that is to blame.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum TrustFile {
    Authorities,
    Revocations,
}

/// One certificate of `Trust::ca_pem`.
#[derive(Clone, Debug)]
pub struct Authority {
    place: usize,
    title: String,
    /// The place of the first certificate that has this one's subject.
    family: usize,
    period: Period,
    is_root: bool,
    /// Neither it nor a namesake is a root or has its issuer in the file.
    is_orphan: bool,
    vouches_for: Vec<Verified>,
    is_weak: bool,
    is_revoked: bool,
    /// Of the revocation lists that it has signed.
    lists: Vec<Period>,
}

impl Authority {
    /// An intermediate that was given without its root, and so has to stand in for one. OpenSSL ignores its dates then.
    fn is_anchor(&self, verified: Verified, now: i64) -> bool {
        self.is_orphan && self.period.holds(now) && self.vouches_for.contains(&verified)
    }

    fn trouble(&self, verified: Verified, has_lists: bool, now: i64) -> Option<(TrustFile, String)> {
        use TrustFile::{Authorities, Revocations};
        let title = &self.title;
        // A peer's own certificate is trusted if it is self-signed, and is harmless beside its issuer.
        match (self.vouches_for.is_empty(), self.is_root, self.is_orphan) {
            (true, false, false) => return None,
            (true, true, _) => {}
            _ if self.vouches_for.contains(&verified) => {}
            _ => return Some((Authorities, format!("{title} is not an authority for the certificates of {verified}"))),
        }
        Some(if let Some(why) = Period::lapse(&[self.period], now) {
            (Authorities, format!("the authority {title} {why}"))
        } else if self.is_weak {
            (Authorities, format!("the authority {title} has a small RSA key, or is signed with SHA-1 or MD5"))
        } else if !has_lists {
            return None;
        } else if self.is_orphan {
            (Authorities, format!("revocation lists need the whole chain, and the issuer of {title} is missing"))
        } else if self.is_revoked {
            (Revocations, format!("the authority {title} is revoked"))
        } else if self.lists.is_empty() {
            (Revocations, format!("each authority needs a full revocation list, and there is none from {title}"))
        } else {
            (Revocations, format!("the revocation list of {title} {}", Period::lapse(&self.lists, now)?))
        })
    }
}

impl Trust {
    /// `ca_pem`, with trust settings on each intermediate that has no root. OpenSSL would reject all under it.
    pub fn anchored_pem(&self, verified: Verified, now: i64) -> String {
        let blocks = self.ca_pem.split_inclusive("-----END CERTIFICATE-----\n").enumerate();
        let is_anchor = |place| self.authorities().iter().any(|it| it.place == place && it.is_anchor(verified, now));
        blocks
            .map(|(place, pem)| is_anchor(place).then(|| as_anchor(pem)).flatten().unwrap_or(pem.to_owned()))
            .collect()
    }

    /// Those on which `anchored_pem` depends.
    pub(super) fn periods(&self) -> impl Iterator<Item = Period> {
        self.authorities().iter().filter(|it| it.is_orphan).map(|it| it.period)
    }

    fn authorities(&self) -> &[Authority] {
        self.authorities.get(|| read(&self.ca_pem, self.crl_pem.as_deref().unwrap_or_default()))
    }

    /// One cause for each authority that has no certificate in working order.
    pub(super) fn troubles(&self, verified: Verified, now: i64) -> Vec<(TrustFile, String)> {
        let mut by_family = std::collections::BTreeMap::new();
        for authority in self.authorities() {
            let trouble = authority.trouble(verified, self.crl_pem.is_some(), now);
            if trouble.is_none() || !by_family.contains_key(&authority.family) {
                by_family.insert(authority.family, trouble);
            }
        }
        by_family.into_values().flatten().collect()
    }
}

fn as_anchor(pem: &str) -> Option<String> {
    let certificate = x509::without_stray_errors(|| X509::from_pem(pem.as_bytes()).and_then(|it| it.to_der())).ok()?;
    Some(x509::pem("TRUSTED CERTIFICATE", &[&certificate, TRUSTED_FOR_ANY_USE].concat()))
}

fn read(ca_pem: &str, crl_pem: &str) -> Vec<Authority> {
    let all = X509::stack_from_pem(ca_pem.as_bytes()).unwrap_or_default();
    let blocks = crl_pem.split_inclusive("-----END X509 CRL-----\n");
    let lists: Vec<_> = blocks.filter_map(|block| X509Crl::from_pem(block.as_bytes()).ok()).collect();
    let mut signed = vec![Vec::new(); all.len()];
    for list in lists.iter().filter(|list| !is_delta(list)) {
        let namesakes =
            all.iter().zip(&mut signed).filter(|(it, _)| x509::are_same(it.subject_name(), list.issuer_name()));
        for (_, own) in namesakes.take(MOST_NAMESAKES).filter(|(certificate, _)| has_signed(certificate, list)) {
            own.push(list);
        }
    }
    let issuer_of = |child: &X509| all.iter().position(|parent| parent.issued(child) == X509VerifyResult::OK);
    let family_of = |own: &X509| all.iter().position(|other| x509::are_same(other.subject_name(), own.subject_name()));
    let kin: Vec<_> = all.iter().map(|it| (family_of(it), issuer_of(it), x509::is_self_issued(it))).collect();
    let authority = |(place, certificate): (usize, &X509)| {
        let (family, issuer, is_root) = kin[place];
        let is_orphan = !kin.iter().any(|&(other, issuer, is_root)| other == family && (is_root || issuer.is_some()));
        let revokes = |list: &&X509Crl| matches!(list.get_by_cert(certificate), CrlStatus::Revoked(_));
        Some(Authority {
            place,
            title: x509::title(certificate),
            family: family?,
            period: Period::of(certificate)?,
            is_root,
            is_orphan,
            vouches_for: [Verified::Clients, Verified::Members]
                .into_iter()
                .filter(|it| vouches(certificate, *it))
                .collect(),
            is_weak: x509::too_few_bits(certificate).is_some() || (!is_orphan && x509::is_weakly_signed(certificate)),
            is_revoked: issuer.is_some_and(|issuer| signed[issuer].iter().any(revokes)),
            lists: signed[place].iter().filter_map(|it| Period::between(it.last_update(), it.next_update())).collect(),
        })
    };
    all.iter().enumerate().filter_map(authority).collect()
}

fn vouches(certificate: &X509, verified: Verified) -> bool {
    let purpose = if verified == Verified::Clients { X509PurposeId::SSL_CLIENT } else { X509PurposeId::SSL_SERVER };
    // SAFETY: the certificate outlives the call.
    let verdict = unsafe { X509_check_purpose(certificate.as_ptr(), purpose.as_raw(), 1) };
    // Higher numbers are old ways of marking an authority, which count only for a root.
    verdict == 1 || (verdict > 1 && x509::is_self_issued(certificate))
}

fn has_signed(certificate: &X509, list: &X509Crl) -> bool {
    // SAFETY: the certificate outlives the call.
    let may_sign = unsafe { X509_get_key_usage(certificate.as_ptr()) } & X509v3_KU_CRL_SIGN != 0;
    may_sign && certificate.public_key().and_then(|key| list.verify(&key)).unwrap_or(false)
}

/// haproxy does not ask OpenSSL to use these.
fn is_delta(list: &X509Crl) -> bool {
    // SAFETY: the list outlives the call.
    unsafe { X509_CRL_get_ext_by_NID(list.as_ptr(), Nid::DELTA_CRL.as_raw(), -1) >= 0 }
}
