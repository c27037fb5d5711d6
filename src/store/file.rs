//! Files that are replaced whole, and JSON state that carries its format's version.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::Path;

use anyhow::{Context, Result, ensure};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::Value;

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

pub fn create_directory(path: &Path, mode: u32) -> Result<()> {
    // On a disk that takes no writes, even a `mkdir` with nothing to do would wait.
    if path.is_dir() {
        return Ok(());
    }
    let made = fs::DirBuilder::new().recursive(true).mode(mode).create(path);
    made.with_context(|| format!("cannot create {}", path.display()))
}

pub fn remove_if_present(path: &Path) -> Result<()> {
    removed(path, fs::remove_file(path))
}

pub fn remove_tree(path: &Path) -> Result<()> {
    removed(path, fs::remove_dir_all(path))
}

fn removed(path: &Path, removal: io::Result<()>) -> Result<()> {
    match removal {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
        other => other.with_context(|| format!("cannot remove {}", path.display())),
    }
}

/// A struct that is stored as a JSON object, beside a key `format`.
pub trait Versioned: Serialize + DeserializeOwned {
    /// Raise it, with a migration and a fixture, for a change that an earlier release would misread.
    const FORMAT: u32 = 1;
    const DURABILITY: Durability = Durability::PowerLoss;

    /// Turns state of the given format into the next. `None` if it does not have that format's shape.
    fn migrate(_format: u32, _state: &mut Value) -> Option<()> {
        None
    }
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
        if format == T::FORMAT {
            return Ok(Some(serde_json::from_slice(&bytes)?));
        }
        let mut state = serde_json::from_slice(&bytes)?;
        (format..T::FORMAT)
            .try_for_each(|format| T::migrate(format, &mut state))
            .with_context(|| format!("it does not have the shape of format {format}"))?;
        Ok(Some(serde_json::from_value(state)?))
    };
    read().with_context(|| format!("cannot read {}", path.display()))
}

/// State that cannot be read must not keep the agent from serving: the source gives the model again.
pub fn load_or_default<T: Versioned + Default>(path: &Path) -> T {
    load(path).inspect_err(|cause| tracing::warn!("{cause:#}; going on without it")).ok().flatten().unwrap_or_default()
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
        fn opens_as<T: Versioned>(name: &str, expected: &str) {
            let fixtures = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures/state");
            let mut stored: Value = serde_json::from_slice(&fs::read(fixtures.join(expected)).unwrap()).unwrap();
            stored.as_object_mut().unwrap().remove("format");
            assert_eq!(serde_json::to_value(load::<T>(&fixtures.join(name)).unwrap()).unwrap(), stored);
        }
        opens_as::<Record>("format-1/record.json", "format-2/record.json");
        opens_as::<Record>("format-2/record.json", "format-2/record.json");
        opens_as::<Record>("format-2/record-in-change.json", "format-2/record-in-change.json");
        opens_as::<Record>("format-2/record-with-peers.json", "format-2/record-with-peers.json");
        opens_as::<Ledger>("format-1/ledger.json", "format-1/ledger.json");
    }

    #[test]
    fn a_later_format_is_refused_by_number() {
        let file = tempfile::NamedTempFile::new().unwrap();
        fs::write(file.path(), r#"{"format": 99}"#).unwrap();
        assert!(format!("{:#}", load::<Ledger>(file.path()).unwrap_err()).contains("it has format 99"));
    }
}
