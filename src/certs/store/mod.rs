//! Where the Neutron mode gets a listener's certificates.

mod barbican;
mod keystone;
mod local;
#[cfg(test)]
mod tests;

use std::path::PathBuf;

use self::barbican::Barbican;
use super::{BadCertificate, Part, Parts};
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
    /// The same, with the part that is to blame.
    #[error("{0}: {1}")]
    BadPart(Part, BadCertificate),
}

pub enum Store {
    Local(PathBuf),
    Barbican(Box<Barbican>),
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
        let parts = match self {
            Store::Local(directory) => local::fetch(directory, reference).await?,
            Store::Barbican(barbican) => barbican.fetch(reference).await?,
        };
        // Decrypting a key is slow by design.
        let identity = tokio::task::spawn_blocking(move || parts.identity()).await;
        identity.map_err(anyhow::Error::from)?.map_err(|(part, cause)| FetchError::BadPart(part, cause))
    }
}
