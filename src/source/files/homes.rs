//! Which directory each load balancer's file was last in. A file is deleted only if it is missing from that one.

use std::collections::{BTreeMap, BTreeSet};
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::time::SystemTime;
use std::{fs, io};

use serde::{Deserialize, Serialize};

use crate::model::Id;
use crate::store::Versioned;

/// Tells a directory from another at the same path.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Identity {
    path: String,
    inode: u64,
    origin: Origin,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Origin {
    /// Microseconds since the epoch. Unlike a device's number, this is the same after a reboot, and new for a reused inode.
    Born(u64),
    Device(u64),
}

impl Identity {
    pub fn of(directory: &Path) -> io::Result<Self> {
        let metadata = fs::metadata(directory)?;
        let birth = metadata.created().ok().and_then(|at| at.duration_since(SystemTime::UNIX_EPOCH).ok());
        let origin = birth
            .filter(|it| !it.is_zero())
            .map_or(Origin::Device(metadata.dev()), |it| Origin::Born(it.as_micros() as u64));
        let path = directory.components().collect::<std::path::PathBuf>().display().to_string();
        Ok(Self { path, inode: metadata.ino(), origin })
    }

    fn is(&self, other: &Self) -> bool {
        (self.inode, &self.origin) == (other.inode, &other.origin)
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Homes {
    /// The last that could be listed.
    directory: Option<Identity>,
    /// The load balancers whose files were never in that one, each with its own directory if that is known.
    strays: BTreeMap<Id, Option<Identity>>,
}

impl Versioned for Homes {}

impl Homes {
    /// Takes in a listing. A new directory is judged once, so that filling it file by file deletes nothing.
    pub fn note_listing(&mut self, directory: &Identity, listed: &BTreeSet<&Id>, held: &[Id]) {
        let earlier = self.directory.replace(directory.clone());
        if !earlier.as_ref().is_some_and(|earlier| earlier.is(directory)) {
            let (staying, missing): (Vec<_>, Vec<_>) =
                held.iter().filter(|id| !self.is_stray(id)).partition(|id| listed.contains(id));
            // A new version at the same path may drop most files. At another path, one name in common may be chance.
            let is_same_path = earlier.as_ref().is_none_or(|earlier| earlier.path == directory.path);
            if staying.len() <= if is_same_path { 0 } else { missing.len() } {
                self.strays.extend(missing.into_iter().map(|id| (id.clone(), earlier.clone())));
            }
        }
        self.strays.retain(|id, home| !listed.contains(id) && !home.as_ref().is_some_and(|home| home.is(directory)));
    }

    pub fn is_stray(&self, id: &Id) -> bool {
        self.strays.contains_key(id)
    }

    /// Its file has come, or it has been removed.
    pub fn forget(&mut self, id: &Id) {
        self.strays.remove(id);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::example::id;

    /// Lists directories in turn, as a path, a number and the files there. Gives the strays among `a`, `b` and `c`.
    fn strays(listings: &[(&str, u64, &str)]) -> String {
        let (mut homes, held) = (Homes::default(), ["a", "b", "c"].map(id));
        for (path, inode, files) in listings {
            let directory = Identity { path: (*path).to_owned(), inode: *inode, origin: Origin::Born(1) };
            let files: Vec<_> = files.chars().map(|name| id(&name.to_string())).collect();
            homes.note_listing(&directory, &files.iter().collect(), &held);
        }
        homes.strays.keys().map(|id| &**id).collect()
    }

    #[test]
    fn a_file_is_deleted_only_from_its_own_directory_or_a_new_version_of_it() {
        let known = ("/lbs", 1, "abc");
        for (case, listings, expected) in [
            ("emptied", &[known, ("/lbs", 1, "")][..], ""),
            ("emptied, and renamed", &[known, ("/new", 1, "")], ""),
            ("a new version", &[known, ("/lbs", 2, "a")], ""),
            ("a copy elsewhere", &[known, ("/new", 2, "ab")], ""),
            ("an empty one", &[known, ("/lbs", 2, "")], "abc"),
            ("an unrelated one", &[known, ("/lbs", 2, "xy")], "abc"),
            ("one name in common", &[known, ("/other", 2, "ax")], "bc"),
            ("filled slowly", &[known, ("/lbs", 2, ""), ("/lbs", 2, "a")], "bc"),
            ("back, less a file", &[known, ("/lbs", 2, ""), ("/lbs", 1, "ab")], ""),
            ("none is known, and it is empty", &[("/lbs", 1, "")], "abc"),
            ("none is known, and a file is gone", &[("/lbs", 1, "a")], ""),
        ] {
            assert_eq!(strays(listings), expected, "{case}");
        }
    }

    #[test]
    fn format_1_is_read_and_written() {
        let fixture = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures/state/format-1/files.json");
        let homes: Homes = crate::store::load(fixture.as_ref()).unwrap().unwrap();
        assert!(homes.is_stray(&id("web")) && homes.is_stray(&id("old")));
        let copy = tempfile::NamedTempFile::new().unwrap();
        crate::store::save(copy.path(), &homes).unwrap();
        assert_eq!(fs::read_to_string(copy).unwrap(), fs::read_to_string(fixture).unwrap().trim());
    }
}
