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
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Identity {
    path: String,
    /// The path with its links followed.
    target: String,
    inode: u64,
    origin: Origin,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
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
        let target = directory.canonicalize()?.display().to_string();
        Ok(Self { path, target, inode: metadata.ino(), origin })
    }

    fn is(&self, other: &Self) -> bool {
        (self.inode, &self.origin) == (other.inode, &other.origin)
    }

    /// Whether a link was swapped, which puts a whole new version in place at once and on purpose.
    fn succeeds(&self, other: &Self) -> bool {
        self.path == other.path && self.target != other.target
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
            let mut by_home = BTreeMap::<_, Vec<_>>::new();
            for id in held {
                by_home.entry(self.strays.remove(id).unwrap_or_else(|| earlier.clone())).or_default().push(id);
            }
            for (home, ids) in by_home {
                let staying = ids.iter().filter(|id| listed.contains(*id)).count();
                let moves_here = match &home {
                    Some(home) => directory.succeeds(home) && staying > 0,
                    // An earlier release recorded no directory.
                    None => staying * 2 >= ids.len(),
                };
                self.strays.extend(ids.into_iter().filter(|_| !moves_here).map(|id| (id.clone(), home.clone())));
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

    /// Lists directories in turn, as a path or `link>target`, a number and the files there. Gives the strays among `a`, `b` and `c`.
    fn strays(listings: &[(&str, u64, &str)]) -> String {
        let (mut homes, held) = (Homes::default(), ["a", "b", "c"].map(id));
        for (path, inode, files) in listings {
            let (path, target) = path.split_once('>').unwrap_or((path, path));
            let directory =
                Identity { path: path.to_owned(), target: target.to_owned(), inode: *inode, origin: Origin::Born(1) };
            let files: Vec<_> = files.chars().map(|name| id(&name.to_string())).collect();
            homes.note_listing(&directory, &files.iter().collect(), &held);
        }
        homes.strays.keys().map(|id| &**id).collect()
    }

    #[test]
    fn a_file_is_deleted_only_from_its_own_directory_or_a_new_version_of_it() {
        let (known, linked) = (("lbs", 1, "abc"), ("now>v1", 1, "abc"));
        for (case, listings, expected) in [
            ("emptied", &[known, ("lbs", 1, "")][..], ""),
            ("emptied, and renamed", &[known, ("new", 1, "")], ""),
            ("a new version", &[linked, ("now>v2", 2, "a")], ""),
            ("the same, after an empty one", &[linked, ("now>v0", 3, ""), ("now>v2", 2, "a")], ""),
            ("a link to an unrelated one", &[linked, ("now>v2", 2, "xy")], "abc"),
            ("a link to one that is then filled", &[linked, ("now>v2", 2, ""), ("now>v2", 2, "a")], "bc"),
            ("an empty one", &[known, ("lbs", 2, "")], "abc"),
            ("old files under a mount, or a copy under way", &[known, ("lbs", 2, "ab")], "c"),
            ("the same behind a link", &[linked, ("now>v1", 2, "ab")], "c"),
            ("another path", &[known, ("other", 2, "ab")], "c"),
            ("back, less a file", &[known, ("lbs", 2, ""), ("lbs", 1, "ab")], ""),
            ("none is known, and most are missing", &[("lbs", 1, "a")], "bc"),
            ("none is known, and a file is gone", &[("lbs", 1, "ab")], ""),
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
