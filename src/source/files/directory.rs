//! Which files the directory holds, and when each is fit to be read or may be taken for deleted.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::ffi::{OsStr, OsString};
use std::io;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use super::homes::{Homes, Identity};
use super::load::{id_of, is_load_balancer_file, list};
use super::refused::Refused;
use super::watch::{Activity, Event, Followed, Watcher};
use crate::model::Id;

/// How long a file may be missing or half written without comment. Many programs save by deleting and creating.
pub const SETTLING: Duration = Duration::from_millis(500);
/// The same for a file that an editor has renamed to its backup name, which is never meant as a delete.
const EDITOR_SETTLING: Duration = Duration::from_secs(60);
const BACKUP_SUFFIXES: [&str; 2] = ["~", "___jb_old___"];

pub enum Look<T> {
    /// A save may be under way; the load balancer comes due again by itself.
    Unsettled,
    Found(T),
    Deleted,
    /// Its file was in another directory than this one.
    Elsewhere,
    Unreadable(String),
}

pub enum Reading {
    Sound,
    /// A file changed under the reader; the load balancer comes due again by itself.
    Disturbed,
    StillOpen(OsString),
}

#[derive(Default)]
pub struct Due {
    pub ids: BTreeSet<Id>,
    /// Changes may have been missed, so everything that is served needs a pass as well.
    pub everything: bool,
}

pub struct Directory {
    path: PathBuf,
    watcher: Watcher,
    /// The directory that `names` describes, or why there is none.
    identity: Result<Identity, String>,
    is_read: bool,
    homes: Homes,
    /// Gives the load balancers that this host holds.
    held: Box<dyn Fn() -> Vec<Id> + Send>,
    names: BTreeMap<Id, BTreeSet<OsString>>,
    misnamed: BTreeSet<OsString>,
    unsettled_until: HashMap<Id, Instant>,
    /// Load balancers whose missing file has been given its time to come back.
    missed: HashSet<Id>,
    undisturbed: HashSet<Id>,
    due: Due,
}

impl Directory {
    /// It is read when it is first asked anything.
    pub fn new(path: &Path, homes: Homes, held: impl Fn() -> Vec<Id> + Send + 'static) -> anyhow::Result<Self> {
        Ok(Self {
            path: std::path::absolute(path)?,
            watcher: Watcher::new()?,
            identity: Err(String::new()),
            is_read: false,
            homes,
            held: Box::new(held),
            names: BTreeMap::new(),
            misnamed: BTreeSet::new(),
            unsettled_until: HashMap::new(),
            missed: HashSet::new(),
            undisturbed: HashSet::new(),
            due: Due::default(),
        })
    }

    pub fn homes(&self) -> &Homes {
        &self.homes
    }

    pub fn descriptor(&self) -> io::Result<std::os::fd::OwnedFd> {
        self.watcher.descriptor()
    }

    pub fn trouble(&self) -> Option<&str> {
        self.identity.as_ref().err().map(String::as_str)
    }

    /// Why a file that has no id is not served.
    pub fn first_misnamed(&self) -> Option<String> {
        let name = self.misnamed.first()?;
        Some(Refused::new(&self.path.join(name), id_of(name).err()).to_string())
    }

    pub fn lists(&mut self, id: &Id) -> bool {
        self.catch_up();
        self.has(id)
    }

    fn has(&self, id: &Id) -> bool {
        self.names.contains_key(id)
    }

    /// Lists the directory again, and stops waiting for programs to close what they have written, for one load balancer
    /// or for all. Says whether a file is missing and has yet to be given its time to come back.
    pub fn start_afresh(&mut self, only: Option<&Id>) -> bool {
        self.catch_up();
        self.watcher.forget_writers(only);
        let ids = match only {
            Some(id) => {
                // Another machine's changes to a network file system raise no event.
                let is_its = |name: &OsString| id_of(name).is_ok_and(|it| it == *id);
                let listed = list(&self.path).map(|names| names.into_iter().filter(is_its).collect::<BTreeSet<_>>());
                if listed.ok() != Some(self.names.get(id).cloned().unwrap_or_default()) {
                    self.rescan();
                }
                vec![id.clone()]
            }
            None => {
                self.rescan();
                (self.held)()
            }
        };
        let (present, missing): (Vec<_>, Vec<_>) = ids.into_iter().partition(|id| self.has(id));
        present.into_iter().for_each(|id| self.on_activity(id, Activity::Saved));
        let held = if missing.is_empty() { Vec::new() } else { (self.held)() };
        missing.iter().filter(|id| held.contains(id) && matches!(self.look(id), Look::Unsettled)).count() > 0
    }

    /// The load balancers that need a pass now.
    pub fn take_due(&mut self) -> Due {
        self.catch_up();
        let now = Instant::now();
        self.due.ids.extend(self.unsettled_until.extract_if(|_, until| *until <= now).map(|(id, _)| id));
        std::mem::take(&mut self.due)
    }

    pub fn next_due(&self) -> Option<Instant> {
        match self.due.everything || !self.due.ids.is_empty() {
            true => Some(Instant::now()),
            false => self.unsettled_until.values().min().copied(),
        }
    }

    pub fn look(&mut self, id: &Id) -> Look<Vec<PathBuf>> {
        self.catch_up();
        if self.unsettled_until.contains_key(id) {
            return Look::Unsettled;
        }
        if self.identity.is_ok() && self.homes.is_stray(id) {
            return Look::Elsewhere;
        }
        if !self.has(id) && self.missed.contains(id) {
            // Only a complete listing proves a delete.
            match list(&self.path) {
                Ok(names) if names.iter().all(|name| id_of(name).ok().as_ref() != Some(id)) => return Look::Deleted,
                _ => self.rescan(),
            }
        }
        if let Err(trouble) = &self.identity {
            return Look::Unreadable(trouble.clone());
        }
        let Some(names) = self.names.get(id) else {
            self.miss(id);
            return Look::Unsettled;
        };
        self.undisturbed.insert(id.clone());
        Look::Found(names.iter().map(|name| self.path.join(name)).collect())
    }

    /// To be called before each file is read, so that no change to it goes unseen.
    pub fn follow(&mut self, id: &Id, path: &Path, followed: &mut Followed) -> io::Result<()> {
        self.watcher.follow(id, path, followed)
    }

    /// Says whether what was read since `look` can be trusted.
    pub fn finish_reading(&mut self, id: &Id, followed: Followed) -> Reading {
        self.catch_up();
        self.watcher.keep_only(id, followed);
        match (self.undisturbed.remove(id), self.watcher.being_written(id)) {
            (false, _) => Reading::Disturbed,
            (true, Some(name)) => Reading::StillOpen(name.to_owned()),
            (true, None) => Reading::Sound,
        }
    }

    pub fn forget(&mut self, id: &Id) {
        self.missed.remove(id);
        self.homes.forget(id);
        self.watcher.keep_only(id, Followed::default());
    }

    pub fn rescan(&mut self) {
        self.is_read = true;
        self.names.clear();
        let known_misnamed = std::mem::take(&mut self.misnamed);
        let scanned = Identity::of(&self.path).and_then(|identity| {
            self.watcher.watch_main(&self.path)?;
            Ok((identity, list(&self.path)?))
        });
        let identity = match scanned {
            Ok((identity, names)) => {
                for name in names {
                    self.add_name(&name, !known_misnamed.contains(&name));
                }
                self.homes.note_listing(&identity, &self.names.keys().collect(), &(self.held)());
                Ok(identity)
            }
            Err(error) => Err(format!("cannot read the directory {}: {error}", self.path.display())),
        };
        if identity != self.identity {
            // Another directory gets its own time to fill.
            self.missed.clear();
        }
        if let (Err(trouble), Ok(_)) = (&identity, &self.identity) {
            tracing::warn!("{trouble}; its load balancers are kept as they are");
        }
        // While the directory stays unreadable there is nothing new to say.
        if identity.is_ok() || identity != self.identity {
            self.due.everything = true;
            self.due.ids.extend(self.names.keys().cloned());
        }
        self.identity = identity;
    }

    fn catch_up(&mut self) {
        let mut lost_track = false;
        for event in self.watcher.events() {
            match event {
                Event::Entry(name, activity) => self.on_entry(&name, activity),
                Event::Followed(id, activity) => self.on_activity(id, activity),
                Event::LostTrack => lost_track = true,
            }
        }
        if lost_track {
            self.due.ids.extend(self.undisturbed.drain());
        }
        // No event tells of a mount, a renamed parent, or a directory that comes back.
        if lost_track || !self.is_read || Identity::of(&self.path).ok().as_ref() != self.identity.as_ref().ok() {
            self.rescan();
        }
    }

    fn on_entry(&mut self, name: &OsStr, activity: Activity) {
        if let Some(id) = backed_up(name).filter(|id| activity == Activity::Saved && self.missed.contains(id)) {
            self.unsettled_until.insert(id, Instant::now() + EDITOR_SETTLING);
        }
        if !is_load_balancer_file(name) {
            return;
        }
        let path = self.path.join(name);
        if activity == Activity::Gone {
            self.remove_name(name);
        } else if !path.is_dir()
            && let Some(id) = self.add_name(name, true)
        {
            // A link is complete as soon as it exists.
            let is_link = activity == Activity::Created && path.is_symlink();
            self.on_activity(id, if is_link { Activity::Saved } else { activity });
        }
    }

    fn on_activity(&mut self, id: Id, activity: Activity) {
        match activity {
            Activity::Saved if self.has(&id) => {
                self.unsettled_until.remove(&id);
                self.due.ids.insert(id);
            }
            Activity::Saved | Activity::Touched => _ = self.due.ids.insert(id),
            Activity::Created | Activity::Writing | Activity::Gone => {
                self.undisturbed.remove(&id);
                self.unsettled_until.entry(id).or_insert_with(|| Instant::now() + SETTLING);
            }
        }
    }

    fn add_name(&mut self, name: &OsStr, warn: bool) -> Option<Id> {
        match id_of(name) {
            Ok(id) => {
                if self.missed.remove(&id) {
                    self.unsettled_until.remove(&id);
                }
                self.homes.forget(&id);
                self.names.entry(id.clone()).or_default().insert(name.to_owned());
                Some(id)
            }
            Err(problem) => {
                if self.misnamed.insert(name.to_owned()) && warn {
                    tracing::warn!("{}", Refused::new(&self.path.join(name), [problem]));
                }
                None
            }
        }
    }

    fn remove_name(&mut self, name: &OsStr) {
        self.misnamed.remove(name);
        let Ok(id) = id_of(name) else { return };
        let Some(names) = self.names.get_mut(&id) else { return };
        if names.remove(name) && names.is_empty() {
            self.names.remove(&id);
            self.miss(&id);
        }
        self.on_activity(id, Activity::Gone);
    }

    fn miss(&mut self, id: &Id) {
        self.missed.insert(id.clone());
        self.unsettled_until.insert(id.clone(), Instant::now() + SETTLING);
    }
}

/// The load balancer whose file an editor would rename to `name` while saving it.
fn backed_up(name: &OsStr) -> Option<Id> {
    let original = BACKUP_SUFFIXES.iter().find_map(|suffix| name.to_str()?.strip_suffix(suffix))?;
    is_load_balancer_file(original.as_ref()).then(|| id_of(original.as_ref()).ok())?
}
