//! Opens the secrets of a snapshot: X25519, HKDF-SHA256 and ChaCha20-Poly1305.
//!
//! The key lives only in this process, so a snapshot that was copied from the broker can never be opened later.

use std::collections::BTreeMap;

use anyhow::{Context, Result, anyhow};
use base64::prelude::{BASE64_STANDARD, Engine};
use ring::rand::SystemRandom;
use ring::{aead, hkdf};
use serde::Deserialize;
use x25519_dalek::{PublicKey, StaticSecret};

use crate::model::Id;

const PURPOSE: &[u8] = b"haproxy_ns sealed secrets 1";

#[derive(Deserialize)]
pub struct Sealed {
    /// The public half of a key that the provider used for this message alone.
    sender: String,
    data: String,
}

/// PEM by its reference in the certificate manager. What the provider could not fetch is missing.
#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Secrets {
    pub identities: BTreeMap<String, String>,
    pub trust: BTreeMap<String, String>,
}

pub struct HostKey {
    secret: StaticSecret,
    public: PublicKey,
}

impl From<[u8; 32]> for HostKey {
    fn from(bytes: [u8; 32]) -> Self {
        let secret = StaticSecret::from(bytes);
        Self { public: PublicKey::from(&secret), secret }
    }
}

impl HostKey {
    pub fn generate() -> Result<Self> {
        let bytes = ring::rand::generate::<[u8; 32]>(&SystemRandom::new());
        Ok(bytes.map_err(|_| anyhow!("the kernel gave no random numbers"))?.expose().into())
    }

    pub fn public(&self) -> String {
        BASE64_STANDARD.encode(self.public)
    }

    /// The error never quotes what was sealed.
    pub fn open(&self, sealed: &Sealed, id: &Id, version: u64) -> Result<Secrets> {
        let open = || {
            let sender: [u8; 32] = BASE64_STANDARD.decode(&sealed.sender).ok()?.try_into().ok()?;
            let shared = self.secret.diffie_hellman(&sender.into());
            let salt = hkdf::Salt::new(hkdf::HKDF_SHA256, &[sender, self.public.to_bytes()].concat());
            let key = salt.extract(shared.as_bytes()).expand(&[PURPOSE], &aead::CHACHA20_POLY1305).ok()?.into();
            // Each key seals one message, so the nonce need not vary.
            let nonce = aead::Nonce::assume_unique_for_key([0; aead::NONCE_LEN]);
            let mut data = BASE64_STANDARD.decode(&sealed.data).ok()?;
            let context = aead::Aad::from(format!("{id} {version}"));
            serde_json::from_slice(aead::LessSafeKey::new(key).open_in_place(nonce, context, &mut data).ok()?).ok()
        };
        open().context("its secrets were not sealed for this snapshot and this run of the agent")
    }
}
