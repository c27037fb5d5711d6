//! Files that are replaced whole, and JSON state that carries its format's version.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

/// What a write must outlast.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Durability {
    /// The agent's death. Enough for what describes running processes or is rebuilt from a model.
    Crash,
    /// A power cut: the file is then the old or the new version. It costs an `fsync`.
    PowerLoss,
}

/// Replaces `path` so that a reader sees all of the old content or all of the new. One writer at a time.
pub fn write_atomically(path: &Path, content: &[u8], mode: u32, durability: Durability) -> Result<()> {
    let mut name = std::ffi::OsString::from(".");
    name.push(path.file_name().unwrap_or_default());
    name.push(".new");
    let temporary = path.with_file_name(name);
    let write = || -> io::Result<()> {
        let create = || File::options().write(true).create_new(true).mode(mode).open(&temporary);
        let mut file = match create() {
            Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {
                fs::remove_file(&temporary).and_then(|()| create())
            }
            other => other,
        }?;
        file.write_all(content)?;
        if durability == Durability::PowerLoss {
            file.sync_data()?;
        }
        fs::rename(&temporary, path)
    };
    write()
        .inspect_err(|_| drop(fs::remove_file(&temporary)))
        .with_context(|| format!("cannot write {}", path.display()))
}

pub fn remove_if_present(path: &Path) -> Result<()> {
    match fs::remove_file(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
        other => other.with_context(|| format!("cannot remove {}", path.display())),
    }
}

/// A struct that is stored as a JSON object, beside a key `format`.
pub trait Versioned: Serialize + DeserializeOwned {
    /// Raise it, with a migration and a fixture, for a change that an earlier release would misread.
    const FORMAT: u32 = 1;
    const DURABILITY: Durability = Durability::PowerLoss;
}

/// Writes state that only root can read.
pub fn save<T: Versioned>(path: &Path, state: &T) -> Result<()> {
    #[derive(Serialize)]
    struct Stamped<'a, T> {
        format: u32,
        #[serde(flatten)]
        state: &'a T,
    }
    write_atomically(path, &serde_json::to_vec(&Stamped { format: T::FORMAT, state })?, 0o600, T::DURABILITY)
}

/// `None` if there is no such file.
pub fn load<T: Versioned>(path: &Path) -> Result<Option<T>> {
    #[derive(Deserialize)]
    struct Stamp {
        format: u32,
    }
    let read = || -> Result<Option<T>> {
        let bytes = match fs::read(path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
            other => other?,
        };
        let Stamp { format } = serde_json::from_slice(&bytes)?;
        ensure!(format <= T::FORMAT, "it has format {format}, and this release reads up to {}: upgrade", T::FORMAT);
        Ok(Some(serde_json::from_slice(&bytes)?))
    };
    read().with_context(|| format!("cannot read {}", path.display()))
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::PermissionsExt;

    use super::*;
    use crate::store::{Ledger, Record};

    #[test]
    fn state_is_private_and_replaces_what_a_crash_left() {
        let directory = tempfile::tempdir().unwrap();
        let path = directory.path().join("ledger.json");
        assert_eq!(load::<Ledger>(&path).unwrap(), None);
        fs::write(directory.path().join(".ledger.json.new"), "half").unwrap();
        save(&path, &Ledger::default()).unwrap();
        assert_eq!(load(&path).unwrap(), Some(Ledger::default()));
        assert_eq!(fs::metadata(&path).unwrap().permissions().mode() & 0o777, 0o600);
        assert_eq!(fs::read_dir(directory.path()).unwrap().count(), 1);
    }

    #[test]
    fn released_formats_open_whole() {
        fn survives<T: Versioned>(name: &str) {
            let path = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures/state/format-1").join(name);
            let mut stored: serde_json::Value = serde_json::from_slice(&fs::read(&path).unwrap()).unwrap();
            stored.as_object_mut().unwrap().remove("format");
            assert_eq!(serde_json::to_value(load::<T>(&path).unwrap()).unwrap(), stored);
        }
        survives::<Record>("record.json");
        survives::<Ledger>("ledger.json");
    }

    #[test]
    fn a_later_format_is_refused_by_number() {
        let file = tempfile::NamedTempFile::new().unwrap();
        fs::write(file.path(), r#"{"format": 99}"#).unwrap();
        assert!(format!("{:#}", load::<Ledger>(file.path()).unwrap_err()).contains("it has format 99"));
    }
}
