//! What OpenSSL says about one certificate. Times are seconds since the epoch.

use std::sync::{Arc, OnceLock};

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use openssl::asn1::{Asn1Time, Asn1TimeRef};
use openssl::error::ErrorStack;
use openssl::nid::Nid;
use openssl::pkey::Id;
use openssl::x509::{X509NameRef, X509Ref};

/// OpenSSL, at the security level that distributions set, accepts nothing smaller.
pub const MIN_RSA_BITS: u32 = 2048;

pub fn now() -> i64 {
    jiff::Timestamp::now().as_second()
}

pub fn pem(label: &str, der: &[u8]) -> String {
    const BYTES_PER_LINE: usize = 48;
    let body: String = der.chunks(BYTES_PER_LINE).map(|line| STANDARD.encode(line) + "\n").collect();
    format!("-----BEGIN {label}-----\n{body}-----END {label}-----\n")
}

/// Facts that are worked out from PEM when they are first needed. They are neither stored nor compared.
#[derive(derive_more::Debug)]
#[debug("..")]
pub struct Derived<T>(Arc<OnceLock<T>>);

impl<T> Derived<T> {
    pub(super) fn get(&self, derive: impl FnOnce() -> T) -> &T {
        self.0.get_or_init(|| without_stray_errors(derive))
    }
}

impl<T> Clone for Derived<T> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<T> Default for Derived<T> {
    fn default() -> Self {
        Self(Arc::default())
    }
}

impl<T> PartialEq for Derived<T> {
    fn eq(&self, _: &Self) -> bool {
        true
    }
}

impl<T> Eq for Derived<T> {}

/// OpenSSL queues errors by thread. One that was left there would fail the next TLS read, such as the broker's.
pub fn without_stray_errors<T>(work: impl FnOnce() -> T) -> T {
    let result = work();
    drop(ErrorStack::get());
    result
}

/// Both ends belong to it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Period {
    pub from: i64,
    pub until: i64,
}

impl Period {
    pub fn of(certificate: &X509Ref) -> Option<Self> {
        Self::between(certificate.not_before(), Some(certificate.not_after()))
    }

    pub(super) fn between(from: &Asn1TimeRef, until: Option<&Asn1TimeRef>) -> Option<Self> {
        let seconds = |time: &Asn1TimeRef| {
            let since_epoch = Asn1Time::from_unix(0).ok()?.diff(time).ok()?;
            Some(i64::from(since_epoch.days) * 86_400 + i64::from(since_epoch.secs))
        };
        Some(Self { from: seconds(from)?, until: until.map_or(Some(i64::MAX), seconds)? })
    }

    pub fn holds(self, now: i64) -> bool {
        (self.from..=self.until).contains(&now)
    }

    /// Why none of these alternatives holds, as the end of a sentence.
    pub(super) fn lapse(periods: &[Self], now: i64) -> Option<String> {
        if periods.iter().any(|period| period.holds(now)) {
            return None;
        }
        let date = |seconds| jiff::Timestamp::from_second(seconds).unwrap_or(jiff::Timestamp::MAX);
        match periods.iter().map(|period| period.from).filter(|from| *from > now).min() {
            Some(from) => Some(format!("is not valid before {}", date(from))),
            None => periods.iter().map(|period| period.until).max().map(|until| format!("expired at {}", date(until))),
        }
    }
}

/// The common name, or else the first alternative name.
pub fn name(certificate: &X509Ref) -> Option<String> {
    common_names(certificate).into_iter().chain(alternative_names(certificate)).next()
}

/// For messages, which must tell even nameless authorities apart.
pub(super) fn title(certificate: &X509Ref) -> String {
    name(certificate).map_or_else(|| title_of_name(certificate.subject_name()), |name| quoted(&name))
}

pub(super) fn title_of_name(name: &X509NameRef) -> String {
    let entry = name.entries_by_nid(Nid::COMMONNAME).next().or_else(|| name.entries().last());
    quoted(&entry.and_then(|it| it.data().to_string().ok()).unwrap_or_default())
}

fn quoted(name: &str) -> String {
    format!("{:?}", name.chars().take(64).collect::<String>())
}

pub(super) fn common_names(certificate: &X509Ref) -> Vec<String> {
    certificate.subject_name().entries_by_nid(Nid::COMMONNAME).filter_map(|it| it.data().to_string().ok()).collect()
}

pub(super) fn alternative_names(certificate: &X509Ref) -> Vec<String> {
    certificate.subject_alt_names().iter().flatten().filter_map(|name| name.dnsname().map(str::to_owned)).collect()
}

/// As verifiers compare them: letter case and the type of string do not count.
pub fn are_same(a: &X509NameRef, b: &X509NameRef) -> bool {
    a.try_cmp(b).is_ok_and(std::cmp::Ordering::is_eq)
}

pub fn is_self_issued(certificate: &X509Ref) -> bool {
    are_same(certificate.subject_name(), certificate.issuer_name())
}

/// Nobody checks the signature of a self-signed certificate.
pub fn is_weakly_signed(certificate: &X509Ref) -> bool {
    let algorithms = certificate.signature_algorithm().object().nid().signature_algorithms();
    !is_self_issued(certificate) && algorithms.is_some_and(|used| [Nid::MD5, Nid::SHA1].contains(&used.digest))
}

/// The size of its key, if that is an RSA key and too small.
pub fn too_few_bits(certificate: &X509Ref) -> Option<u32> {
    let key = certificate.public_key().ok()?;
    ([Id::RSA, Id::RSA_PSS].contains(&key.id()) && key.bits() < MIN_RSA_BITS).then(|| key.bits())
}
