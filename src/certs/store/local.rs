//! neutron-lbaas's `local` store: `REF.crt`, `REF.key`, and optionally `REF.int` and `REF.pass`, in one directory.

use std::io::ErrorKind;
use std::path::Path;

use anyhow::Context;
use tokio::io::AsyncReadExt;

use super::{FetchError, Parts};
use crate::certs::{BadCertificate, MAX_BYTES};

/// Leaves room for the extension within a file name's 255 bytes.
const MAX_NAME: usize = 250;

pub async fn fetch(directory: &Path, name: &str) -> Result<Parts, FetchError> {
    let plain = name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte));
    if !plain || name.is_empty() || name.starts_with('.') || name.len() > MAX_NAME {
        return Err(BadCertificate::Reference("a plain file name").into());
    }
    // A directory that is gone, such as a lost mount, says nothing about the certificate.
    tokio::fs::metadata(directory).await.with_context(|| format!("cannot open {}", directory.display()))?;

    let part = async |extension| read(&directory.join(format!("{name}.{extension}"))).await;
    Ok(Parts {
        certificate: part("crt").await?.ok_or(BadCertificate::NotInStore)?,
        key: part("key").await?,
        intermediates: part("int").await?,
        passphrase: part("pass").await?,
    })
}

async fn read(path: &Path) -> anyhow::Result<Option<Vec<u8>>> {
    let mut bytes = Vec::new();
    // One byte past the limit is enough for the parser to refuse it.
    let read = async { tokio::fs::File::open(path).await?.take(MAX_BYTES as u64 + 1).read_to_end(&mut bytes).await };
    match read.await {
        Ok(_) => Ok(Some(bytes)),
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        Err(error) => Err(error).with_context(|| format!("cannot read {}", path.display())),
    }
}
