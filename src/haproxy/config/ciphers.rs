//! TLS versions and cipher lists, as OpenSSL will take them.

use std::collections::BTreeSet;

use crate::model::{Keyword, TlsOptions, TlsVersion};

/// The ciphers for TLS 1.2 and older that OpenSSL 1.1.1 and 3 can use with an RSA or an ECDSA certificate.
/// A hardened build may lack some. If that leaves a list with none, it is haproxy that refuses it.
pub const CIPHERS: &str = "\
    AES128-CCM AES128-CCM8 AES128-GCM-SHA256 AES128-SHA AES128-SHA256 AES256-CCM AES256-CCM8 AES256-GCM-SHA384 \
    AES256-SHA AES256-SHA256 ARIA128-GCM-SHA256 ARIA256-GCM-SHA384 CAMELLIA128-SHA CAMELLIA128-SHA256 \
    CAMELLIA256-SHA CAMELLIA256-SHA256 DHE-RSA-AES128-CCM DHE-RSA-AES128-CCM8 DHE-RSA-AES128-GCM-SHA256 \
    DHE-RSA-AES128-SHA DHE-RSA-AES128-SHA256 DHE-RSA-AES256-CCM DHE-RSA-AES256-CCM8 DHE-RSA-AES256-GCM-SHA384 \
    DHE-RSA-AES256-SHA DHE-RSA-AES256-SHA256 DHE-RSA-ARIA128-GCM-SHA256 DHE-RSA-ARIA256-GCM-SHA384 \
    DHE-RSA-CAMELLIA128-SHA DHE-RSA-CAMELLIA128-SHA256 DHE-RSA-CAMELLIA256-SHA DHE-RSA-CAMELLIA256-SHA256 \
    DHE-RSA-CHACHA20-POLY1305 ECDHE-ARIA128-GCM-SHA256 ECDHE-ARIA256-GCM-SHA384 ECDHE-ECDSA-AES128-CCM \
    ECDHE-ECDSA-AES128-CCM8 ECDHE-ECDSA-AES128-GCM-SHA256 ECDHE-ECDSA-AES128-SHA ECDHE-ECDSA-AES128-SHA256 \
    ECDHE-ECDSA-AES256-CCM ECDHE-ECDSA-AES256-CCM8 ECDHE-ECDSA-AES256-GCM-SHA384 ECDHE-ECDSA-AES256-SHA \
    ECDHE-ECDSA-AES256-SHA384 ECDHE-ECDSA-ARIA128-GCM-SHA256 ECDHE-ECDSA-ARIA256-GCM-SHA384 \
    ECDHE-ECDSA-CAMELLIA128-SHA256 ECDHE-ECDSA-CAMELLIA256-SHA384 ECDHE-ECDSA-CHACHA20-POLY1305 \
    ECDHE-RSA-AES128-GCM-SHA256 ECDHE-RSA-AES128-SHA ECDHE-RSA-AES128-SHA256 ECDHE-RSA-AES256-GCM-SHA384 \
    ECDHE-RSA-AES256-SHA ECDHE-RSA-AES256-SHA384 ECDHE-RSA-CAMELLIA128-SHA256 ECDHE-RSA-CAMELLIA256-SHA384 \
    ECDHE-RSA-CHACHA20-POLY1305";

/// Words that select several ciphers, some of which TLS 1.0 can use. `+` joins words to narrow the choice.
const FAMILIES: &str = "ALL DEFAULT HIGH RSA kRSA aRSA DH DHE EDH kDHE kEDH ECDH ECDHE EECDH kECDHE kEECDH ECDSA \
                        aECDSA AES AES128 AES256 CAMELLIA CAMELLIA128 CAMELLIA256 SHA SHA1 SSLv3 TLSv1 TLSv1.0";
/// Those that select only ciphers of TLS 1.2.
const NEWER_FAMILIES: &str = "AESGCM AESCCM AESCCM8 ARIA ARIA128 ARIA256 ARIAGCM CHACHA20 SHA256 SHA384 TLSv1.2";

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
        let (suites, mut ciphers): (Vec<_>, Vec<_>) = entries(options).partition(|entry| is_in(SUITES, entry));
        if !suites.is_empty() && ciphers.iter().all(|entry| oldest_version(entry).is_none()) {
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
    if let Some(entry) = entries(options).find(|entry| !is_well_formed(entry)) {
        return Some(format!("OpenSSL cannot read \"{entry}\"; `openssl ciphers` lists the names"));
    }
    let Some(reach) = entries(options).filter_map(oldest_version).min() else {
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

fn entries(options: &TlsOptions) -> impl Iterator<Item = &str> {
    options.ciphers.as_deref().unwrap_or_default().split(':').filter(|entry| !entry.is_empty())
}

fn is_in(list: &str, name: &str) -> bool {
    list.split(' ').any(|known| known == name)
}

/// OpenSSL skips a name that it does not know, as lists written for other builds rely on, but not bad syntax.
fn is_well_formed(entry: &str) -> bool {
    if let Some(command) = entry.strip_prefix('@') {
        return command == "STRENGTH"
            || matches!(command.strip_prefix("SECLEVEL="), Some("0" | "1" | "2" | "3" | "4" | "5"));
    }
    let selection = entry.strip_prefix(['!', '-', '+']).unwrap_or(entry);
    selection.split('+').all(|name| !name.is_empty() && !name.contains(['!', '@']))
}

/// The oldest version that can use what this entry adds, or `None` if it adds nothing.
fn oldest_version(entry: &str) -> Option<TlsVersion> {
    if is_in(SUITES, entry) {
        return Some(TlsVersion::Tls13);
    }
    let of_name = |name: &str| {
        if is_in(FAMILIES, name) || (is_in(CIPHERS, name) && name.ends_with("-SHA")) {
            Some(TlsVersion::Tls10)
        } else {
            (is_in(NEWER_FAMILIES, name) || is_in(CIPHERS, name)).then_some(TlsVersion::Tls12)
        }
    };
    entry.split('+').try_fold(TlsVersion::Tls10, |oldest, name| Some(oldest.max(of_name(name)?)))
}
