//! Opens the secrets of a snapshot, which the provider seals with HPKE (RFC 9180) in its base mode.
//!
//! The key lives only in this process, so a snapshot that was copied from the broker can never be opened later.

use std::collections::BTreeMap;

use anyhow::{Context, Result};
use base64::prelude::{BASE64_STANDARD, Engine};
use hpke::aead::ChaCha20Poly1305;
use hpke::kdf::HkdfSha256;
use hpke::kem::X25519HkdfSha256 as X25519;
use hpke::{Deserializable, Kem, OpModeR, Serializable};
use serde::Deserialize;

use crate::model::Id;

/// Every format has these two fields, so that any host gets as far as saying which side needs an upgrade.
#[derive(Deserialize)]
pub struct Sealed {
    /// HPKE's encapsulated key.
    sender: String,
    data: String,
}

/// PEM by its reference in the certificate manager. What the provider could not fetch is missing.
#[derive(Default, PartialEq, Deserialize)]
#[serde(default)]
pub struct Secrets {
    pub identities: BTreeMap<String, String>,
    pub trust: BTreeMap<String, String>,
}

pub struct HostKey(pub(super) <X25519 as Kem>::PrivateKey);

impl HostKey {
    pub fn generate() -> Self {
        Self(X25519::gen_keypair().0)
    }

    pub fn public(&self) -> String {
        BASE64_STANDARD.encode(X25519::sk_to_pk(&self.0).to_bytes())
    }

    /// The error never quotes what was sealed.
    pub fn open(&self, sealed: &Sealed, id: &Id, version: u64) -> Result<Secrets> {
        let open = || {
            let sender = Deserializable::from_bytes(&BASE64_STANDARD.decode(&sealed.sender).ok()?).ok()?;
            let data = BASE64_STANDARD.decode(&sealed.data).ok()?;
            let info = format!("haproxy_ns secrets {id} {version}");
            let open = hpke::single_shot_open::<ChaCha20Poly1305, HkdfSha256, X25519>;
            serde_json::from_slice(&open(&OpModeR::Base, &self.0, &sender, info.as_bytes(), &data, &[]).ok()?).ok()
        };
        open().context("its secrets were not sealed for this snapshot and this run of the agent")
    }
}
