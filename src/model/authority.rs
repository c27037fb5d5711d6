//! Whether haproxy's OpenSSL will accept what a trusted authority has signed.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::c_int;
use std::sync::{Mutex, PoisonError};

use foreign_types::ForeignType;
use openssl::x509::{CrlStatus, X509, X509PurposeId, X509VerifyResult};
use openssl_sys::{X509_V_ERR_CRL_SIGNATURE_FAILURE, X509_V_ERR_DIFFERENT_CRL_SCOPE, X509_V_ERR_UNABLE_TO_GET_CRL};

use super::Trust;
use super::revocation::{self, List, Loophole};
use super::verifier::{Objection, Verifier};
use super::x509::{self, Period};

/// The verifier hashes the lists again for each authority. This bounds the work that a file can cause.
const MOST_BYTES_HASHED: usize = 256 << 20;

/// In DER: trust settings whose list of purposes holds only `anyExtendedKeyUsage`.
const TRUSTED_FOR_ANY_USE: &[u8] = &[0x30, 0x08, 0x30, 0x06, 0x06, 0x04, 0x55, 0x1d, 0x25, 0x00];

// The `openssl` crate lacks this. It is declared as in OpenSSL's `x509v3.h`.
unsafe extern "C" {
    fn X509_check_purpose(certificate: *mut openssl_sys::X509, purpose: c_int, as_authority: c_int) -> c_int;
}

/// Whose certificates are verified.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, derive_more::Display)]
pub enum Verified {
    #[display("clients")]
    Clients,
    #[display("members")]
    Members,
}

impl Verified {
    fn purpose(self) -> X509PurposeId {
        if self == Verified::Clients { X509PurposeId::SSL_CLIENT } else { X509PurposeId::SSL_SERVER }
    }
}

/// The file that is to blame.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum TrustFile {
    Authorities,
    Revocations,
}

type Trouble = (TrustFile, String);

/// What is known of a `Trust`.
pub struct Authorities {
    all: Vec<Authority>,
    /// Those that haproxy gets.
    lists: Vec<List>,
    loophole: Option<Loophole>,
    /// By how many periods have begun or ended, because nothing else changes a verdict.
    troubles: Mutex<BTreeMap<(Verified, usize), Vec<Trouble>>>,
}

/// One certificate of `Trust::ca_pem`.
struct Authority {
    certificate: X509,
    place: usize,
    title: String,
    /// The place of the first certificate that has this one's subject and key.
    family: usize,
    period: Period,
    is_root: bool,
    /// None of its family is a root or has its issuer in the file.
    is_orphan: bool,
    has_intermediates: bool,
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

    fn trouble(&self, verified: Verified, has_lists: bool, now: i64) -> Option<Trouble> {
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

    fn explain(&self, objection: &Objection) -> Option<Trouble> {
        let words = objection.error.error_string();
        let hint = match objection.error.as_raw() {
            // An authority that signs only intermediates needs a list only for those.
            X509_V_ERR_DIFFERENT_CRL_SCOPE if objection.is_about_peer && self.has_intermediates => return None,
            X509_V_ERR_DIFFERENT_CRL_SCOPE => ": a list is only for one kind of certificate or one distribution point",
            X509_V_ERR_UNABLE_TO_GET_CRL => ": a list is indirect, only for some reasons, or names another key",
            X509_V_ERR_CRL_SIGNATURE_FAILURE => ": the lists of authorities with one name must each name their key",
            _ => "",
        };
        let file = if words.contains("CRL") { TrustFile::Revocations } else { TrustFile::Authorities };
        Some((file, format!("OpenSSL rejects certificates from {} ({words}{hint})", self.title)))
    }
}

impl Trust {
    /// `ca_pem`, with trust settings on each intermediate that has no root. OpenSSL would reject all under it.
    pub fn anchored_pem(&self, verified: Verified, now: i64) -> String {
        let blocks = self.ca_pem.split_inclusive("-----END CERTIFICATE-----\n").enumerate();
        let is_anchor =
            |place| self.authorities().all.iter().any(|it| it.place == place && it.is_anchor(verified, now));
        blocks
            .map(|(place, pem)| is_anchor(place).then(|| as_anchor(pem)).flatten().unwrap_or(pem.to_owned()))
            .collect()
    }

    /// Those on which `anchored_pem` depends.
    pub(super) fn periods(&self) -> impl Iterator<Item = Period> {
        self.authorities().all.iter().filter(|it| it.is_orphan).map(|it| it.period)
    }

    /// `crl_pem`, without the lists that OpenSSL could prefer to one that revokes more.
    pub fn sifted_crl_pem(&self) -> Option<String> {
        let sifted: String = self.authorities().lists.iter().map(|list| list.pem.as_str()).collect();
        self.crl_pem.as_ref().map(|given| if sifted.is_empty() { given.clone() } else { sifted })
    }

    pub fn loophole(&self) -> Option<&Loophole> {
        self.authorities().loophole.as_ref()
    }

    /// The bytes that the authorities' names take in a handshake.
    pub fn size_of_names(&self) -> usize {
        let names = self.authorities().all.iter().filter_map(|it| it.certificate.subject_name().to_der().ok());
        names.map(|name| size_of::<u16>() + name.len()).sum()
    }

    fn authorities(&self) -> &Authorities {
        self.authorities.get(|| read(&self.ca_pem, self.crl_pem.as_deref().unwrap_or_default()))
    }

    /// One cause for each authority that has no certificate in working order.
    pub(super) fn troubles(&self, verified: Verified, now: i64) -> Vec<Trouble> {
        let Authorities { all, lists, troubles, .. } = self.authorities();
        let periods = all.iter().map(|it| it.period).chain(lists.iter().filter_map(List::period));
        // OpenSSL takes the last second of a period for its end.
        let passed = periods.flat_map(|it| [it.from, it.until, it.until.saturating_add(1)]).filter(|at| *at <= now);
        let mut known = troubles.lock().unwrap_or_else(PoisonError::into_inner);
        let find = || x509::without_stray_errors(|| self.find_troubles(verified, now));
        known.entry((verified, passed.count())).or_insert_with(find).clone()
    }

    /// Our own rules come first, because they can name dates and files. OpenSSL's verifier has the last word.
    fn find_troubles(&self, verified: Verified, now: i64) -> Vec<Trouble> {
        let Authorities { all, lists, .. } = self.authorities();
        let mut by_family = BTreeMap::new();
        for authority in all {
            let trouble = authority.trouble(verified, self.crl_pem.is_some(), now);
            if trouble.is_none() || !by_family.contains_key(&authority.family) {
                by_family.insert(authority.family, (authority, trouble));
            }
        }
        let (troubled, sound): (Vec<_>, Vec<_>) = by_family.into_values().partition(|(_, trouble)| trouble.is_some());
        let named: BTreeSet<_> = troubled.iter().map(|(it, _)| identity_of(&it.certificate)).collect();
        let trusted = all.iter().map(|it| (&it.certificate, it.is_anchor(verified, now)));
        let verifier = Verifier::new(trusted, lists.iter().map(|it| &it.parsed), verified.purpose(), now);
        let issuers = sound.iter().map(|(it, _)| it).filter(|it| it.vouches_for.contains(&verified));
        let most = MOST_BYTES_HASHED / self.crl_pem.as_ref().map_or(1, |pem| pem.len().max(1));
        let rejected = issuers.take(most).filter_map(|authority| {
            let objection = verifier.as_ref()?.objection(&authority.certificate)?;
            let is_news = !objection.chain.iter().any(|it| named.contains(&identity_of(it)));
            authority.explain(&objection).filter(|_| is_news)
        });
        troubled.into_iter().filter_map(|(_, trouble)| trouble).chain(rejected).collect()
    }
}

/// An authority that is renewed keeps this, and one that gets a new key does not.
fn identity_of(certificate: &X509) -> (u32, Vec<u8>) {
    let key = certificate.public_key().and_then(|key| key.public_key_to_der());
    (certificate.subject_name_hash(), key.unwrap_or_default())
}

fn as_anchor(pem: &str) -> Option<String> {
    let certificate = x509::without_stray_errors(|| X509::from_pem(pem.as_bytes()).and_then(|it| it.to_der())).ok()?;
    Some(x509::pem("TRUSTED CERTIFICATE", &[&certificate, TRUSTED_FOR_ANY_USE].concat()))
}

fn read(ca_pem: &str, crl_pem: &str) -> Authorities {
    let all = X509::stack_from_pem(ca_pem.as_bytes()).unwrap_or_default();
    let (lists, loophole) = revocation::sift(crl_pem, &all);
    let signed_by = |place| lists.iter().filter(move |list| !list.is_delta && list.signers.contains(&place));
    let identities: Vec<_> = all.iter().map(identity_of).collect();
    let issuer_of = |child: &X509| all.iter().position(|parent| parent.issued(child) == X509VerifyResult::OK);
    let family_of = |own| identities.iter().position(|other| other == own);
    let kin: Vec<_> = all
        .iter()
        .zip(&identities)
        .map(|(it, own)| (family_of(own), issuer_of(it), x509::is_self_issued(it)))
        .collect();
    let authority = |(place, certificate): (usize, &X509)| {
        let (family, issuer, is_root) = kin[place];
        let is_orphan = !kin.iter().any(|&(other, issuer, is_root)| other == family && (is_root || issuer.is_some()));
        let revokes = |list: &List| matches!(list.parsed.get_by_cert(certificate), CrlStatus::Revoked(_));
        let is_parent_of = |(&(_, issuer, is_root), child): (&(_, Option<usize>, bool), &X509)| {
            !is_root
                && issuer.is_some_and(|issuer| kin[issuer].0 == family)
                && [Verified::Clients, Verified::Members].into_iter().any(|it| vouches(child, it))
        };
        let (name, key) = &identities[place];
        let mut title = x509::title(certificate);
        if identities.iter().any(|other| other.0 == *name && other.1 != *key) {
            title += &format!(
                " with serial number {:.40}",
                hex::encode_upper(certificate.serial_number().to_bn().ok()?.to_vec())
            );
        }
        Some(Authority {
            certificate: certificate.clone(),
            place,
            title,
            family: family?,
            has_intermediates: kin.iter().zip(&all).any(is_parent_of),
            period: Period::of(certificate)?,
            is_root,
            is_orphan,
            vouches_for: [Verified::Clients, Verified::Members]
                .into_iter()
                .filter(|it| vouches(certificate, *it))
                .collect(),
            is_weak: x509::too_few_bits(certificate).is_some() || (!is_orphan && x509::is_weakly_signed(certificate)),
            is_revoked: issuer.is_some_and(|issuer| signed_by(issuer).any(revokes)),
            lists: signed_by(place).filter_map(List::period).collect(),
        })
    };
    let all = all.iter().enumerate().filter_map(authority).collect();
    Authorities { all, lists, loophole, troubles: Mutex::default() }
}

fn vouches(certificate: &X509, verified: Verified) -> bool {
    // SAFETY: the certificate outlives the call.
    let verdict = unsafe { X509_check_purpose(certificate.as_ptr(), verified.purpose().as_raw(), 1) };
    // Higher numbers are old ways of marking an authority, which count only for a root.
    verdict == 1 || (verdict > 1 && x509::is_self_issued(certificate))
}
