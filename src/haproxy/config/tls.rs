//! The TLS options of `bind` and `server` lines, and the files that they name.

mod sni;

use super::attachments::Attachments;
use super::ciphers::Offer;
use super::names::{List, ListKind};
use crate::model::{Alpn, Identity, Reencryption, Termination, TlsOptions, TlsVersion, Trust, Verified, x509};

/// The authorities' names go to clients as a hint, in one message. TLS has room for 64 KiB, and Java takes 32.
const MOST_BYTES_OF_NAMES: usize = 32_000;

/// No certificate has it. A line needs some name: haproxy 2.6 renews one with only `!*` without the listener's options,
/// and so admits clients that have no certificate.
const NO_NAME: &str = "default..invalid";

fn add_identity(stem: &str, identity: &Identity, files: &mut Attachments) -> String {
    files.add_tls(stem, "pem", format!("{}{}", identity.chain_pem, identity.key_pem.0))
}

/// No other listener or pool has the files of this one, so a running haproxy can change them without a thought for any.
pub fn bind_options(termination: &Termination, port: u16, files: &mut Attachments) -> String {
    // haproxy cannot take the first line away while it runs. So that has the default alone.
    let mut list = format!("{} {NO_NAME}\n", add_identity(&format!("{port}.default."), &termination.default, files));
    for (identity, filters) in sni::lines(termination, x509::now()) {
        list += &format!("{}{filters}\n", add_identity(&format!("{port}."), identity, files));
    }
    let list = files.add_list(List { port, kind: ListKind::Certificates }, list);

    let mut words = format!(" ssl crt-list {list}{}", negotiation(&termination.options, &termination.options.alpn));
    if let Some(authentication) = &termination.client_authentication {
        words += if authentication.required { " verify required" } else { " verify optional" };
        words += &trust_options(&authentication.trust, Verified::Clients, files);
        if authentication.trust.size_of_names() > MOST_BYTES_OF_NAMES {
            words += " no-ca-names";
        }
    }
    words
}

pub fn server_options(reencryption: &Reencryption, protocols: &[Alpn], files: &mut Attachments) -> String {
    let mut words = format!(" ssl{}", negotiation(&reencryption.options, protocols));
    match &reencryption.trust {
        Some(trust) => words += &format!(" verify required{}", trust_options(trust, Verified::Members, files)),
        None => words += " verify none",
    }
    if let Some(identity) = &reencryption.client {
        words += &format!(" crt {}", add_identity("", identity, files));
    }
    words
}

pub fn alpn(protocols: &[Alpn]) -> Option<String> {
    let protocols: Vec<_> = protocols.iter().map(|protocol| protocol.as_str()).collect();
    (!protocols.is_empty()).then(|| protocols.join(","))
}

fn trust_options(trust: &Trust, verified: Verified, files: &mut Attachments) -> String {
    let mut words = format!(" ca-file {}", files.add_tls("", "ca", trust.anchored_pem(verified, x509::now())));
    if let Some(crl) = trust.sifted_crl_pem() {
        words += &format!(" crl-file {}", files.add_tls("", "crl", crl));
    }
    words
}

fn negotiation(options: &TlsOptions, protocols: &[Alpn]) -> String {
    let Offer { oldest, newest, ciphers, suites } = Offer::new(options);
    let mut words = format!(" ssl-min-ver {} ssl-max-ver {}", version_name(oldest), version_name(newest));
    for (keyword, value) in [("ciphers", ciphers), ("ciphersuites", suites), ("alpn", alpn(protocols))] {
        if let Some(value) = value {
            words += &format!(" {keyword} {value}");
        }
    }
    words
}

fn version_name(version: TlsVersion) -> &'static str {
    if version == TlsVersion::Tls10 { "TLSv1.0" } else { version.as_str() }
}
