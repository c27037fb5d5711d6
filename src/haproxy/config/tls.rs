//! The TLS options of `bind` and `server` lines, and the files that they name.

mod sni;

use std::collections::BTreeMap;

use super::ciphers::Offer;
use super::{names, quote};
use crate::digest::sha256;
use crate::model::{Alpn, Identity, Reencryption, Termination, TlsOptions, TlsVersion, Trust, Verified, x509};

/// The authorities' names go to clients as a hint, in one message. TLS has room for 64 KiB, and Java takes 32.
const MOST_BYTES_OF_NAMES: usize = 32_000;

/// Files are named for their content. So a renewal changes the configuration, which reloads haproxy, and never
/// overwrites a file that the last good configuration needs.
pub struct TlsFiles<'a> {
    pub directory: &'a str,
    pub contents: BTreeMap<String, Vec<u8>>,
}

impl TlsFiles<'_> {
    fn add(&mut self, extension: &str, content: &str) -> String {
        let name = format!("{}.{extension}", hex::encode(&sha256(content.as_bytes())[..16]));
        self.contents.insert(name.clone(), content.into());
        name
    }

    fn add_identity(&mut self, identity: &Identity) -> String {
        self.add("pem", &format!("{}{}", identity.chain_pem, identity.key_pem.0))
    }
}

pub fn bind_options(termination: &Termination, files: &mut TlsFiles) -> String {
    let lines = sni::lines(termination, x509::now()).into_iter();
    let list: String =
        lines.map(|(identity, filters)| format!("{}{filters}\n", files.add_identity(identity))).collect();
    let list = files.add("list", &list);
    // `crt-base` reaches the names in the list, but not the list's own.
    let list = quote::word(&format!("{}/{}/{list}", files.directory, names::TLS_DIRECTORY));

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

pub fn server_options(reencryption: &Reencryption, protocols: &[Alpn], files: &mut TlsFiles) -> String {
    let mut words = format!(" ssl{}", negotiation(&reencryption.options, protocols));
    match &reencryption.trust {
        Some(trust) => words += &format!(" verify required{}", trust_options(trust, Verified::Members, files)),
        None => words += " verify none",
    }
    if let Some(identity) = &reencryption.client {
        words += &format!(" crt {}", files.add_identity(identity));
    }
    words
}

pub fn alpn(protocols: &[Alpn]) -> Option<String> {
    let protocols: Vec<_> = protocols.iter().map(|protocol| protocol.as_str()).collect();
    (!protocols.is_empty()).then(|| protocols.join(","))
}

fn trust_options(trust: &Trust, verified: Verified, files: &mut TlsFiles) -> String {
    let mut words = format!(" ca-file {}", files.add("ca", &trust.anchored_pem(verified, x509::now())));
    if let Some(crl) = trust.sifted_crl_pem() {
        words += &format!(" crl-file {}", files.add("crl", &crl));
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
