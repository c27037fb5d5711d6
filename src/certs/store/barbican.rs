//! Certificate containers in Barbican.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use anyhow::{Context, anyhow};
use parking_lot::Mutex;
use reqwest::StatusCode;
use reqwest::header::ACCEPT;
use serde::Deserialize;
use uuid::Uuid;

use super::keystone::Keystone;
use super::{FetchError, Parts};
use crate::certs::{BadCertificate, MAX_BYTES};
use crate::settings::ServiceAuth;

/// A certificate container never changes, so a run of changes to one load balancer need not ask each time.
const KEEP: Duration = Duration::from_secs(300);

pub struct Barbican {
    keystone: Keystone,
    recent: Mutex<HashMap<Uuid, (Instant, Parts)>>,
}

#[derive(Deserialize)]
struct Container {
    #[serde(default)]
    secret_refs: Vec<SecretRef>,
}

#[derive(Deserialize)]
struct SecretRef {
    name: Option<String>,
    secret_ref: String,
}

impl Barbican {
    pub fn new(auth: &ServiceAuth) -> Barbican {
        Barbican { keystone: Keystone::new(auth.clone()), recent: Mutex::default() }
    }

    pub(super) async fn fetch(&self, reference: &str) -> Result<Parts, FetchError> {
        let id = uuid_in(reference)?;
        if let Some(parts) = self.recall(id) {
            return Ok(parts);
        }
        let container = self.get(&format!("containers/{id}"), "application/json").await?;
        let container: Container =
            serde_json::from_slice(&container).context("Barbican's answer is not a container")?;
        let (certificate, key, intermediates, passphrase) = tokio::try_join!(
            self.secret(&container, "certificate"),
            self.secret(&container, "private_key"),
            self.secret(&container, "intermediates"),
            self.secret(&container, "private_key_passphrase"),
        )?;
        let parts =
            Parts { certificate: certificate.ok_or(BadCertificate::NoCertificate)?, key, intermediates, passphrase };
        self.recent.lock().insert(id, (Instant::now(), parts.clone()));
        Ok(parts)
    }

    fn recall(&self, id: Uuid) -> Option<Parts> {
        let mut recent = self.recent.lock();
        recent.retain(|_, (fetched, _)| fetched.elapsed() < KEEP);
        recent.get(&id).map(|(_, parts)| parts.clone())
    }

    async fn secret(&self, container: &Container, name: &str) -> Result<Option<Vec<u8>>, FetchError> {
        let Some(secret) = container.secret_refs.iter().find(|secret| secret.name.as_deref() == Some(name)) else {
            return Ok(None);
        };
        let path = format!("secrets/{}/payload", uuid_in(&secret.secret_ref)?);
        self.get(&path, "application/octet-stream").await.map(Some)
    }

    async fn get(&self, path: &str, accept: &str) -> Result<Vec<u8>, FetchError> {
        let mut response = self.send(path, accept).await?;
        match response.status() {
            StatusCode::OK => {}
            StatusCode::NOT_FOUND => return Err(BadCertificate::NotInStore.into()),
            StatusCode::FORBIDDEN => return Err(BadCertificate::Forbidden.into()),
            status => return Err(FetchError::Unreachable(anyhow!("Barbican answered {status}"))),
        }
        let mut body = Vec::new();
        while let Some(chunk) = response.chunk().await.context("cannot read Barbican's answer")? {
            body.extend_from_slice(&chunk);
            if body.len() > MAX_BYTES {
                return Err(BadCertificate::TooLarge { limit: MAX_BYTES }.into());
            }
        }
        Ok(body)
    }

    /// A token is used until Barbican refuses it, which covers expiry and revocation alike.
    async fn send(&self, path: &str, accept: &str) -> anyhow::Result<reqwest::Response> {
        let mut refused = None;
        loop {
            let session = self.keystone.session(refused.as_ref()).await?;
            let base = session.key_manager.trim_end_matches('/').trim_end_matches("/v1");
            let request = session.http.get(format!("{base}/v1/{path}"));
            let request = request.header("X-Auth-Token", session.token.clone()).header(ACCEPT, accept);
            let response = request.send().await.context("cannot reach Barbican")?;
            if response.status() != StatusCode::UNAUTHORIZED || refused.is_some() {
                return Ok(response);
            }
            refused = Some(session);
        }
    }
}

/// A reference is a tenant's text. The rest of it is dropped, so that our token goes only to the catalog's endpoint.
fn uuid_in(reference: &str) -> Result<Uuid, BadCertificate> {
    let last = reference.trim().trim_end_matches('/').rsplit('/').next().unwrap_or_default();
    Uuid::try_parse(last).map_err(|_| BadCertificate::Reference("a URL that ends in a UUID"))
}
