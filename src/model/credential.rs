//! What an identity is good for: which names, which clients, and when.

use std::collections::BTreeSet;

use openssl::pkey::Id;
use openssl::x509::X509;

use super::x509::{self, Period};
use super::{Identity, Termination};

/// In haproxy's order of preference.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum KeyKind {
    Ecdsa,
    Rsa,
    #[default]
    Other,
}

/// From best to worst.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Validity {
    Valid,
    /// Some clients find another path to a root.
    IntermediateLapsed,
    Lapsed,
}

/// A name that a client can ask for, in lower case, or `*.` and such a name. It is safe in haproxy's files.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, derive_more::Display)]
pub struct ServerName(String);

impl ServerName {
    pub const LONGEST: usize = 255;

    fn new(text: &str) -> Option<Self> {
        let host = text.strip_prefix("*.").unwrap_or(text);
        let is_plain = host.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte));
        (is_plain && !host.is_empty() && text.len() <= Self::LONGEST).then(|| Self(text.to_ascii_lowercase()))
    }

    /// The wildcard that stands for this name, unless this is one.
    pub fn wildcard(&self) -> Option<Self> {
        let (first, rest) = self.0.split_once('.')?;
        (first != "*").then(|| Self(format!("*.{rest}")))
    }
}

#[derive(Clone, Debug, Default)]
pub struct Credential {
    pub names: BTreeSet<ServerName>,
    pub key: KeyKind,
    pub period: Period,
    /// Big-endian, without leading zeros.
    pub serial: Vec<u8>,
    pub(super) algorithm: Option<Id>,
    pub(super) title: String,
    /// Each one's title, and the period of each certificate that it has in the chain.
    intermediates: Vec<(String, Vec<Period>)>,
}

impl Identity {
    pub fn credential(&self) -> &Credential {
        self.credential.get(|| Credential::read(&self.chain_pem).unwrap_or_default())
    }
}

impl Termination {
    /// The default first.
    pub fn identities(&self) -> impl Iterator<Item = &Identity> {
        std::iter::once(&self.default).chain(&self.sni)
    }
}

impl Credential {
    fn read(chain_pem: &str) -> Option<Self> {
        let chain = X509::stack_from_pem(chain_pem.as_bytes()).ok()?;
        let (leaf, issuers) = chain.split_first()?;
        // Clients ignore the common name of a certificate that has alternative names.
        let names = Some(x509::alternative_names(leaf)).filter(|names| !names.is_empty());
        let mut rest: Vec<&X509> = issuers.iter().collect();
        let mut intermediates = Vec::new();
        while let Some(&first) = rest.first() {
            let (versions, others): (Vec<&X509>, _) = rest.iter().partition(|other| {
                std::ptr::eq(**other, first) || x509::are_same(other.subject_name(), first.subject_name())
            });
            // A client goes by its own copy of a root.
            if !versions.iter().any(|version| x509::is_self_issued(version)) {
                intermediates.push((x509::title(first), versions.iter().filter_map(|it| Period::of(it)).collect()));
            }
            rest = others;
        }
        let algorithm = leaf.public_key().ok()?.id();
        Some(Self {
            algorithm: Some(algorithm),
            names: names
                .unwrap_or_else(|| x509::common_names(leaf))
                .iter()
                .flat_map(|it| ServerName::new(it))
                .collect(),
            key: match algorithm {
                Id::EC => KeyKind::Ecdsa,
                Id::RSA => KeyKind::Rsa,
                _ => KeyKind::Other,
            },
            period: Period::of(leaf)?,
            serial: leaf.serial_number().to_bn().ok()?.to_vec(),
            title: x509::title(leaf),
            intermediates,
        })
    }

    pub fn covers(&self, name: &ServerName) -> bool {
        self.names.contains(name) || name.wildcard().is_some_and(|wildcard| self.names.contains(&wildcard))
    }

    pub fn validity(&self, now: i64) -> Validity {
        let is_current = |(_, periods): &(_, Vec<Period>)| periods.iter().any(|period| period.holds(now));
        match (self.period.holds(now), self.intermediates.iter().all(is_current)) {
            (true, true) => Validity::Valid,
            (true, false) => Validity::IntermediateLapsed,
            (false, _) => Validity::Lapsed,
        }
    }

    /// Why it is not valid.
    pub(super) fn lapse(&self, now: i64) -> Option<String> {
        let own = Period::lapse(&[self.period], now).map(|why| format!("the certificate {} {why}", self.title));
        own.or_else(|| {
            self.intermediates.iter().find_map(|(title, periods)| {
                Some(format!("the intermediate {title} of {} {}", self.title, Period::lapse(periods, now)?))
            })
        })
    }

    pub(super) fn periods(&self) -> impl Iterator<Item = Period> {
        self.intermediates.iter().flat_map(|(_, periods)| periods).copied().chain([self.period])
    }
}
