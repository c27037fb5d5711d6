//! Where the Neutron mode gets a listener's certificates.

mod barbican;
mod keystone;
mod local;
#[cfg(test)]
mod tests;

use std::path::PathBuf;

use self::barbican::Barbican;
use super::BadCertificate;
use crate::model::Identity;
use crate::settings::{CertificateManager, Settings};

#[derive(Debug, thiserror::Error)]
pub enum FetchError {
    /// Says nothing about the certificate: keep the one in service, and try again.
    #[error("the certificate store is unavailable: {0:#}")]
    Unreachable(#[from] anyhow::Error),
    /// The store answered, and asking again will not help.
    #[error(transparent)]
    Bad(#[from] BadCertificate),
}

pub enum Store {
    Local(PathBuf),
    Barbican(Box<Barbican>),
}

/// What both stores keep under one reference.
#[derive(Clone)]
struct Parts {
    certificate: Vec<u8>,
    key: Vec<u8>,
    intermediates: Option<Vec<u8>>,
    passphrase: Option<Vec<u8>>,
}

impl Store {
    /// Contacts nothing, so a cloud that has no TLS listener needs no Keystone settings.
    pub fn new(settings: &Settings) -> Store {
        match settings.certificates.cert_manager_type {
            CertificateManager::Local => Store::Local(settings.certificates.storage_path.clone()),
            CertificateManager::Barbican => Store::Barbican(Box::new(Barbican::new(&settings.service_auth))),
        }
    }

    /// `reference` is a tenant's text, unchecked.
    pub async fn fetch(&self, reference: &str) -> Result<Identity, FetchError> {
        let Parts { certificate, key, intermediates, passphrase } = match self {
            Store::Local(directory) => local::fetch(directory, reference).await?,
            Store::Barbican(barbican) => barbican.fetch(reference).await?,
        };
        let bundle = [certificate, key, intermediates.unwrap_or_default()].join(&b'\n');
        // Decrypting a key is slow by design.
        let identity = tokio::task::spawn_blocking(move || super::identity(&bundle, passphrase.as_deref())).await;
        Ok(identity.map_err(anyhow::Error::from)??)
    }
}
