//! An identity from the files that hold its parts. Each is read by itself, so each can have its own form and blame.

use super::BadCertificate::{self, KeyMismatch, NoCertificate, Unrelated, UnusableCurve, WrongPassphrase};
use super::bundle::Bundle;
use super::chain::{self, Certificate};
use super::memory;
use crate::model::x509::{self, without_stray_errors};
use crate::model::{Identity, Label, PrivateKey};

/// The contents of each file or secret.
#[derive(Clone, Default)]
pub struct Parts {
    pub certificate: Vec<u8>,
    pub key: Option<Vec<u8>>,
    pub intermediates: Option<Vec<u8>>,
    pub passphrase: Option<Vec<u8>>,
}

/// Shown as Barbican and standalone files name it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, derive_more::Display)]
pub enum Part {
    #[display("certificate")]
    Certificate,
    #[display("private_key")]
    Key,
    #[display("intermediates")]
    Intermediates,
}

type Blame = (Part, BadCertificate);

impl Parts {
    pub fn identity(&self) -> Result<Identity, Blame> {
        let key = memory::key(self);
        if let Some(known) = memory::recall(&key) {
            return Ok(known);
        }
        let passphrase = self.passphrase.as_deref();
        // A passphrase from a file usually ends in a line break that is no part of it.
        let line = passphrase.and_then(|text| text.strip_suffix(b"\n")).map(|it| it.strip_suffix(b"\r").unwrap_or(it));
        let (identity, depends_on_time) = without_stray_errors(|| match self.assemble(passphrase) {
            Err((_, WrongPassphrase)) if line.is_some() => self.assemble(line),
            result => result,
        })?;
        Ok(if depends_on_time { identity } else { memory::keep(key, identity) })
    }

    /// Also says whether the key has several certificates, among which the time chooses.
    fn assemble(&self, passphrase: Option<&[u8]>) -> Result<(Identity, bool), Blame> {
        let read = |part, bytes: &[u8]| Bundle::read(bytes, passphrase).map_err(|cause| (part, cause));
        let main = read(Part::Certificate, &self.certificate)?;
        let beside_key = self.key.as_deref().map(|bytes| read(Part::Key, bytes)).transpose()?;
        let issuers = self.intermediates.as_deref().map(|bytes| read(Part::Intermediates, bytes)).transpose()?;
        let given = [
            (Part::Certificate, Some(&main)),
            (Part::Key, beside_key.as_ref()),
            (Part::Intermediates, issuers.as_ref()),
        ];
        let given: Vec<(Part, &Bundle)> = given.into_iter().filter_map(|(part, it)| Some((part, it?))).collect();
        if let Some((part, _)) = given.iter().find(|(part, it)| *part != Part::Key && it.certificates.is_empty()) {
            return Err((*part, NoCertificate));
        }
        let (holder, with_key) = beside_key.as_ref().map_or((Part::Certificate, &main), |bundle| (Part::Key, bundle));
        let key = with_key.key(passphrase).map_err(|cause| (holder, cause))?;

        let is_own = |it: &Certificate| it.belongs_to(&key);
        if !main.certificates.iter().any(is_own) {
            return Err((holder, KeyMismatch));
        }
        let all = given.iter().flat_map(|(_, bundle)| bundle.certificates.clone()).collect();
        let (chain, strangers) = chain::order(all, &key, x509::now()).ok_or((holder, KeyMismatch))?;
        let holds = |bundle: &Bundle, wanted: &Certificate| bundle.certificates.iter().any(|it| it.pem == wanted.pem);
        let part_with = |wanted| given.iter().find(|(_, it)| holds(it, wanted)).map_or(Part::Certificate, |it| it.0);
        let leaf = &chain[0];
        if leaf.has_unusable_curve() {
            return Err((part_with(leaf), UnusableCurve));
        }
        if let Some(blame) = chain.iter().find_map(|it| it.weakness().map(|cause| (part_with(it), cause))) {
            return Err(blame);
        }
        // A stranger beside a chain is harmless. One in place of a chain was meant to be the chain.
        let path = if x509::is_self_issued(&leaf.parsed) { &chain[..] } else { &chain[1..] };
        if issuers.as_ref().is_some_and(|bundle| !path.iter().any(|it| holds(bundle, it))) {
            return Err((Part::Intermediates, Unrelated));
        }
        let is_namesake = |it: &&Certificate| x509::are_same(it.parsed.subject_name(), leaf.parsed.subject_name());
        if let Some(stranger) = strangers.iter().find(|it| !is_namesake(it)).filter(|_| path.is_empty()) {
            return Err((part_with(stranger), Unrelated));
        }
        let is_rival = |it: &Certificate| it.pem != leaf.pem && is_own(it);
        let has_rival = given.iter().any(|(_, bundle)| bundle.certificates.iter().any(is_rival));
        let identity = Identity {
            subject: Label::new(&x509::name(&leaf.parsed).unwrap_or_default()),
            not_after: leaf.period.until,
            chain_pem: chain.iter().map(|certificate| certificate.pem.as_str()).collect(),
            key_pem: PrivateKey(key.pem),
            credential: Default::default(),
            original: Default::default(),
        };
        Ok((identity, has_rival))
    }
}
