//! Logs in to Keystone with `[service_auth]`, and finds Barbican in its catalog.

use std::fs;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use openssl::pkey::PKey;
use reqwest::header::HeaderValue;
use reqwest::{Certificate, Client, Identity, Response, redirect};
use serde_json::{Value, json};
use tokio::sync::Mutex;

use crate::settings::{KeystoneVersion, ServiceAuth};

const TIMEOUT: Duration = Duration::from_secs(15);

pub struct Keystone {
    auth: ServiceAuth,
    /// Held while logging in, so that many callers cause one login.
    session: Mutex<Option<Arc<Session>>>,
}

pub struct Session {
    pub http: Client,
    pub token: HeaderValue,
    pub key_manager: String,
}

impl Keystone {
    pub fn new(auth: ServiceAuth) -> Keystone {
        Keystone { auth, session: Mutex::default() }
    }

    /// The current session, or a new one if there is none or it is the one that was `refused`.
    pub async fn session(&self, refused: Option<&Arc<Session>>) -> Result<Arc<Session>> {
        // Waiting counts too, or each caller in the queue would add its own timeout to that of the next.
        let session = async {
            let mut current = self.session.lock().await;
            current.take_if(|current| refused.is_some_and(|refused| Arc::ptr_eq(current, refused)));
            match &*current {
                Some(session) => Ok(session.clone()),
                None => Ok(current.insert(Arc::new(self.log_in().await?)).clone()),
            }
        };
        tokio::time::timeout(TIMEOUT, session).await.context("Keystone does not answer")?
    }

    async fn log_in(&self) -> Result<Session> {
        let auth = &self.auth;
        let url = auth.auth_url.as_deref().context("[service_auth] auth_url is not set")?.trim_end_matches('/');
        let password = auth.admin_password.as_ref().context("[service_auth] admin_password is not set")?.expose();
        let interface = auth.endpoint_type.trim_end_matches("URL");
        let http = client(auth)?;

        let (token, key_manager) = match auth.auth_version {
            KeystoneVersion::V3 => {
                let user =
                    json!({"name": auth.admin_user, "domain": {"name": auth.admin_user_domain}, "password": password});
                let project = json!({"name": auth.admin_tenant_name, "domain": {"name": auth.admin_project_domain}});
                let identity = json!({"methods": ["password"], "password": {"user": user}});
                let request = json!({"auth": {"identity": identity, "scope": {"project": project}}});
                let response =
                    post(&http, &format!("{}/v3/auth/tokens", url.trim_end_matches("/v3")), &request).await?;
                let token = response.headers().get("X-Subject-Token").cloned();
                let body: Value = response.json().await.context("cannot read Keystone's answer")?;
                let endpoint =
                    endpoints(&body["token"]["catalog"], &auth.region).find(|it| it["interface"] == interface);
                (token, endpoint.map(|endpoint| endpoint["url"].clone()))
            }
            KeystoneVersion::V2 => {
                let credentials = json!({"username": auth.admin_user, "password": password});
                let request =
                    json!({"auth": {"passwordCredentials": credentials, "tenantName": auth.admin_tenant_name}});
                let response = post(&http, &format!("{}/v2.0/tokens", url.trim_end_matches("/v2.0")), &request).await?;
                let body: Value = response.json().await.context("cannot read Keystone's answer")?;
                let token = body["access"]["token"]["id"].as_str().and_then(|token| token.parse().ok());
                let endpoint = endpoints(&body["access"]["serviceCatalog"], &auth.region).next();
                (token, endpoint.map(|endpoint| endpoint[format!("{interface}URL")].clone()))
            }
        };
        let mut token: HeaderValue = token.context("Keystone's answer has no token")?;
        token.set_sensitive(true);
        let key_manager = key_manager.as_ref().and_then(Value::as_str).with_context(|| {
            format!("Keystone's catalog has no {interface} key-manager in {}; check [service_auth]", auth.region)
        })?;
        Ok(Session { http, token, key_manager: key_manager.to_owned() })
    }
}

async fn post(http: &Client, url: &str, request: &Value) -> Result<Response> {
    let response = http.post(url).json(request).send().await.context("cannot reach Keystone")?;
    let status = response.status();
    ensure!(!status.is_client_error(), "Keystone answered {status}; check [service_auth]");
    ensure!(status.is_success(), "Keystone answered {status}");
    Ok(response)
}

fn endpoints<'a>(catalog: &'a Value, region: &'a str) -> impl Iterator<Item = &'a Value> {
    let items = |list: &'a Value| list.as_array().into_iter().flatten();
    items(catalog)
        .filter(|service| service["type"] == "key-manager")
        .flat_map(move |service| items(&service["endpoints"]))
        .filter(move |endpoint| region.is_empty() || endpoint["region"] == region || endpoint["region_id"] == region)
}

fn client(auth: &ServiceAuth) -> Result<Client> {
    let read = |path: &Path| fs::read(path).with_context(|| format!("cannot read {}", path.display()));
    // A redirect would take the token or the password to another host.
    let mut builder = Client::builder().timeout(TIMEOUT).redirect(redirect::Policy::none());
    if cfg!(test) {
        // The tests' servers are on loopback, where a proxy from the environment would not find them.
        builder = builder.no_proxy();
    }
    if auth.insecure {
        builder = builder.tls_danger_accept_invalid_certs(true);
    } else if let Some(path) = &auth.cafile {
        builder = builder.tls_certs_only(Certificate::from_pem_bundle(&read(path)?).context("[service_auth] cafile")?);
    }
    if let Some(path) = &auth.certfile {
        let (chain, key) = (read(path)?, read(auth.keyfile.as_ref().unwrap_or(path))?);
        // With no passphrase at all, OpenSSL would ask for one on the terminal.
        let key = PKey::private_key_from_pem_passphrase(&key, b"").and_then(|key| key.private_key_to_pem_pkcs8());
        let identity = || anyhow::Ok(Identity::from_pkcs8_pem(&chain, &key?)?);
        builder = builder.identity(identity().context("[service_auth] certfile and keyfile")?);
    }
    builder.build().context("cannot set up TLS for Keystone")
}
