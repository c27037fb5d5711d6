//! TLS versions and cipher lists, as OpenSSL will take them.

use std::collections::BTreeSet;

use crate::model::{TlsOptions, TlsVersion, select_ciphers as select};

const SSL_R_INVALID_COMMAND: i32 = 280;

/// Those of TLS 1.3.
const SUITES: &str = "TLS_AES_128_GCM_SHA256 TLS_AES_256_GCM_SHA384 TLS_CHACHA20_POLY1305_SHA256 \
                      TLS_AES_128_CCM_SHA256 TLS_AES_128_CCM_8_SHA256";

/// Octavia has one list of ciphers, where OpenSSL has one for TLS 1.3 and another for older versions.
pub struct Offer {
    pub oldest: TlsVersion,
    pub newest: TlsVersion,
    pub ciphers: Option<String>,
    pub suites: Option<String>,
}

impl Offer {
    pub fn new(options: &TlsOptions) -> Offer {
        let (mut oldest, newest) = range(options);
        let (suites, mut ciphers) = entries(options);
        if !suites.is_empty() && oldest_version(&ciphers).is_none() {
            oldest = TlsVersion::Tls13;
            ciphers.clear();
        }
        if oldest < TlsVersion::Tls12 {
            if ciphers.is_empty() {
                ciphers.push("DEFAULT");
            }
            // These versions sign their handshakes with SHA-1, which OpenSSL 3 allows at no other level.
            ciphers.push("@SECLEVEL=0");
        }
        let joined = |entries: Vec<&str>| (!entries.is_empty()).then(|| entries.join(":"));
        Offer { oldest, newest, ciphers: joined(ciphers), suites: joined(suites) }
    }
}

/// The field at fault and why, if OpenSSL would refuse these options or could not honour them.
pub fn fault(options: &TlsOptions) -> Option<(&'static str, String)> {
    let versions = versions_fault(options).map(|reason| ("tls_versions", reason));
    versions.or_else(|| ciphers_fault(options).map(|reason| ("tls_ciphers", reason)))
}

fn versions_fault(options: &TlsOptions) -> Option<String> {
    let asked: BTreeSet<_> = options.versions.iter().collect();
    if asked.contains(&TlsVersion::Ssl3) {
        return Some("SSLv3 is not supported, because OpenSSL is built without it".to_owned());
    }
    let between = **asked.first()?..=**asked.last()?;
    let gap = TlsVersion::ALL.iter().find(|version| between.contains(*version) && !asked.contains(version))?;
    Some(format!("OpenSSL offers a range of versions, so {gap} cannot be left out; add it, or drop the older ones"))
}

fn ciphers_fault(options: &TlsOptions) -> Option<String> {
    options.ciphers.as_ref()?;
    let (suites, ciphers) = entries(options);
    if let Some(entry) = ciphers.iter().find(|entry| !is_well_formed(entry)) {
        return Some(format!("OpenSSL cannot read \"{entry}\"; `openssl ciphers` lists the names"));
    }
    let Some(reach) = oldest_version(&ciphers).or(suites.first().map(|_| TlsVersion::Tls13)) else {
        return Some("names no cipher that OpenSSL can use; `openssl ciphers` lists the names".to_owned());
    };
    let (oldest, newest) = range(options);
    if oldest < TlsVersion::Tls12 && reach > oldest {
        return Some(format!("has no cipher that {oldest} can use; add one such as ECDHE-RSA-AES128-SHA"));
    }
    (reach > newest).then(|| format!("has no cipher that {newest} can use"))
}

fn range(options: &TlsOptions) -> (TlsVersion, TlsVersion) {
    let versions = || options.versions.iter().copied();
    (versions().min().unwrap_or(TlsVersion::Tls12), versions().max().unwrap_or(TlsVersion::Tls13))
}

/// The suites of TLS 1.3, and all other entries.
fn entries(options: &TlsOptions) -> (Vec<&str>, Vec<&str>) {
    let entries = options.ciphers.as_deref().unwrap_or_default().split(':').filter(|entry| !entry.is_empty());
    entries.partition(|entry| SUITES.split(' ').any(|suite| suite == *entry))
}

/// OpenSSL skips a name that it does not know, as lists written for other builds rely on, but not bad syntax.
fn is_well_formed(entry: &str) -> bool {
    select(entry).err().is_none_or(|stack| stack.errors().iter().all(|it| it.reason_code() != SSL_R_INVALID_COMMAND))
}

/// The oldest version that can use one of these ciphers, or `None` if they amount to none.
fn oldest_version(ciphers: &[&str]) -> Option<TlsVersion> {
    let list = ciphers.join(":");
    select(&list).ok()?;
    Some(if select(&format!("{list}:!TLSv1.2")).is_ok() { TlsVersion::Tls10 } else { TlsVersion::Tls12 })
}
