//! inotify, in terms of directory entries: which load balancers depend on an entry, and whether it is being written.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::ffi::{OsStr, OsString};
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::path::{Component, Path, PathBuf};

use anyhow::Context;
use inotify::{EventMask, Inotify, WatchDescriptor, WatchMask};

use crate::model::Id;

/// The kernel's own limit on symbolic links in one path.
const MAX_LINKS: usize = 40;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Activity {
    Created,
    Writing,
    /// Closed after writing, or renamed into place.
    Saved,
    Touched,
    Gone,
}

#[derive(Debug)]
pub enum Event {
    /// Something happened to a name in the main directory.
    Entry(OsString, Activity),
    /// Something happened to a file or link that this load balancer was read from.
    Followed(Id, Activity),
    /// The kernel dropped events, or the main directory itself moved.
    LostTrack,
}

type Entry = (WatchDescriptor, OsString);

pub struct Watcher {
    inotify: Inotify,
    main: Option<WatchDescriptor>,
    followers: HashMap<WatchDescriptor, HashMap<OsString, BTreeSet<Id>>>,
    followed: HashMap<Id, HashSet<Entry>>,
    being_written: HashSet<Entry>,
}

impl Watcher {
    pub fn new() -> anyhow::Result<Self> {
        let inotify =
            Inotify::init().context("cannot start inotify; check the sysctl fs.inotify.max_user_instances")?;
        let (followers, followed, being_written) = Default::default();
        Ok(Self { inotify, main: None, followers, followed, being_written })
    }

    /// Becomes readable when `events` has something to return.
    pub fn descriptor(&self) -> io::Result<OwnedFd> {
        self.inotify.as_fd().try_clone_to_owned()
    }

    pub fn watch_main(&mut self, directory: &Path) -> io::Result<()> {
        let watch = self.add(directory)?;
        if let Some(former) = self.main.replace(watch) {
            self.drop_if_unused(former);
        }
        Ok(())
    }

    /// Reports changes to `path`, and to every symbolic link on the way to it, as changes to `id`.
    pub fn follow(&mut self, id: &Id, path: &Path, entries: &mut Followed) -> io::Result<()> {
        let first = trail(path);
        self.follow_trail(id, &first, entries)?;
        // A link may have been swapped before its directory was watched. Any later swap raises an event.
        let second = trail(path);
        if second == first { Ok(()) } else { self.follow_trail(id, &second, entries) }
    }

    fn follow_trail(&mut self, id: &Id, trail: &[(PathBuf, OsString)], entries: &mut Followed) -> io::Result<()> {
        for (directory, name) in trail {
            let watch = match self.add(directory) {
                // It went away just now, which the read that comes next will report.
                Err(error) if matches!(error.kind(), io::ErrorKind::NotFound | io::ErrorKind::NotADirectory) => {
                    continue;
                }
                other => other?,
            };
            self.followers.entry(watch.clone()).or_default().entry(name.clone()).or_default().insert(id.clone());
            self.followed.entry(id.clone()).or_default().insert((watch.clone(), name.clone()));
            entries.0.insert((watch, name.clone()));
        }
        Ok(())
    }

    /// Stops following whatever `id` depended on, other than `entries`.
    pub fn keep_only(&mut self, id: &Id, entries: Followed) {
        let before = self.followed.remove(id).unwrap_or_default();
        for (watch, name) in before.difference(&entries.0) {
            let Some(names) = self.followers.get_mut(watch) else { continue };
            if names.get_mut(name).is_some_and(|ids| ids.remove(id) && ids.is_empty()) {
                names.remove(name);
            }
            self.drop_if_unused(watch.clone());
        }
        if !entries.0.is_empty() {
            self.followed.insert(id.clone(), entries.0);
        }
    }

    /// The name of a file of `id` that a program has written to and not yet closed.
    pub fn being_written(&self, id: &Id) -> Option<&OsStr> {
        let entry = self.followed.get(id)?.iter().find(|entry| self.being_written.contains(entry))?;
        Some(&entry.1)
    }

    /// Those of one load balancer's files, or of all.
    pub fn forget_writers(&mut self, only: Option<&Id>) {
        let is_meant =
            |entry: &Entry| only.is_none_or(|id| self.followed.get(id).is_some_and(|its| its.contains(entry)));
        self.being_written.retain(|entry| !is_meant(entry));
    }

    /// Everything that has happened since the last call. Never blocks.
    pub fn events(&mut self) -> Vec<Event> {
        let (mut buffer, mut events) = ([0; 4096], Vec::new());
        while let Ok(batch) = self.inotify.read_events(&mut buffer) {
            for event in batch {
                match event.name {
                    Some(name) => self.on_entry((event.wd, name.to_owned()), event.mask, &mut events),
                    None => self.on_directory(&event.wd, event.mask, &mut events),
                }
            }
        }
        events
    }

    fn on_entry(&mut self, entry: Entry, mask: EventMask, events: &mut Vec<Event>) {
        let activity = match mask.difference(EventMask::ISDIR) {
            EventMask::CREATE => Activity::Created,
            EventMask::CLOSE_WRITE | EventMask::MOVED_TO => Activity::Saved,
            EventMask::DELETE | EventMask::MOVED_FROM => Activity::Gone,
            other if other.contains(EventMask::MODIFY) => Activity::Writing,
            _ => Activity::Touched,
        };
        let (watch, name) = &entry;
        if self.main.as_ref() == Some(watch) {
            events.push(Event::Entry(name.clone(), activity));
        }
        let followers = self.followers.get(watch).and_then(|names| names.get(name));
        events.extend(followers.into_iter().flatten().map(|id| Event::Followed(id.clone(), activity)));
        match activity {
            Activity::Writing => self.being_written.insert(entry),
            Activity::Touched => false,
            Activity::Created | Activity::Saved | Activity::Gone => self.being_written.remove(&entry),
        };
    }

    fn on_directory(&mut self, watch: &WatchDescriptor, mask: EventMask, events: &mut Vec<Event>) {
        if mask.contains(EventMask::Q_OVERFLOW) {
            self.forget_writers(None);
            events.push(Event::LostTrack);
        } else if mask.intersects(EventMask::MOVE_SELF | EventMask::DELETE_SELF | EventMask::UNMOUNT) {
            let followers = self.followers.get(watch).into_iter().flat_map(HashMap::values).flatten();
            events.extend(followers.map(|id| Event::Followed(id.clone(), Activity::Gone)));
            events.extend((self.main.as_ref() == Some(watch)).then_some(Event::LostTrack));
        }
    }

    fn add(&self, directory: &Path) -> io::Result<WatchDescriptor> {
        let reading = WatchMask::OPEN | WatchMask::ACCESS | WatchMask::CLOSE_NOWRITE;
        let mask = (WatchMask::ALL_EVENTS - reading) | WatchMask::EXCL_UNLINK | WatchMask::ONLYDIR;
        self.inotify.watches().add(directory, mask).map_err(|error| match error.kind() {
            io::ErrorKind::StorageFull => io::Error::other("the sysctl fs.inotify.max_user_watches is used up"),
            _ => error,
        })
    }

    fn drop_if_unused(&mut self, watch: WatchDescriptor) {
        if self.main.as_ref() != Some(&watch) && self.followers.get(&watch).is_none_or(HashMap::is_empty) {
            self.followers.remove(&watch);
            self.being_written.retain(|(directory, _)| *directory != watch);
            // This fails only if the kernel has removed the watch along with its directory.
            let _ = self.inotify.watches().remove(watch);
        }
    }
}

/// The entries that one reading of a load balancer went through.
#[derive(Default)]
pub struct Followed(HashSet<Entry>);

/// The directory entries that decide what an absolute path holds: each symbolic link on the way, then the file itself
/// or the first name that is missing.
pub fn trail(path: &Path) -> Vec<(PathBuf, OsString)> {
    let (mut trail, mut directory, mut rest) = (Vec::new(), PathBuf::new(), path.to_owned());
    while trail.len() < MAX_LINKS {
        let mut components = rest.components();
        let Some(component) = components.next() else { break };
        let mut after = components.as_path().to_owned();
        match component {
            Component::Normal(name) => {
                let here = directory.join(name);
                let kind = here.symlink_metadata().map(|it| it.file_type()).ok();
                if let Some(Ok(target)) = kind.is_some_and(|it| it.is_symlink()).then(|| here.read_link()) {
                    trail.push((directory.clone(), name.to_owned()));
                    after = target.join(after);
                } else if after.as_os_str().is_empty() || !kind.is_some_and(|it| it.is_dir()) {
                    trail.push((directory, name.to_owned()));
                    break;
                } else {
                    directory = here;
                }
            }
            Component::ParentDir => _ = directory.pop(),
            other => directory.push(other),
        }
        rest = after;
    }
    trail
}
