//! What this source must remember across a restart.

use std::collections::{BTreeMap, BTreeSet};

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tracing::warn;

use super::ownership::Doubt;
use crate::engine::Engine;
use crate::model::Id;
use crate::store::disk::{self, Saver};
use crate::store::{self, Versioned};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Entries {
    host: String,
    /// Why the server's list may leave out each of these although it is ours, or have moved it.
    pub doubts: BTreeMap<Id, Doubt>,
    /// The load balancers whose ports we have bound to `host`.
    pub bound: BTreeSet<Id>,
    /// Those that we put in ERROR, and may take out of it.
    pub failed: BTreeSet<Id>,
}

impl Versioned for Entries {}

impl Entries {
    pub fn cast_doubt(&mut self, ids: Vec<Id>, doubt: Doubt) {
        self.bound.clear();
        for id in ids {
            // A lost binding stays the explanation, whatever happens later.
            let known = self.doubts.entry(id).or_insert(doubt);
            if doubt == Doubt::NewRow {
                *known = doubt;
            }
        }
    }

    pub fn forget(&mut self, id: &Id) {
        self.doubts.remove(id);
        self.bound.remove(id);
        self.failed.remove(id);
    }
}

/// `neutron.json` in the state directory.
pub struct Journal {
    file: Saver,
    entries: Mutex<Entries>,
    saved: tokio::sync::Mutex<Entries>,
}

impl Journal {
    pub fn open(engine: &Engine, host: &str) -> Self {
        let path = engine.state_directory().join("neutron.json");
        let saved: Entries = store::load_or_default(&path);
        let mut entries = Entries { host: host.to_owned(), ..saved.clone() };
        if !saved.host.is_empty() && saved.host != host {
            warn!(
                "host has changed from {} to {host}, and the server binds load balancers to the old name",
                saved.host
            );
            entries.cast_doubt(engine.ids(), Doubt::NewRow);
        }
        Self { file: Saver::new(path), entries: entries.into(), saved: saved.into() }
    }

    pub fn read<T>(&self, read: impl FnOnce(&Entries) -> T) -> T {
        read(&self.entries.lock())
    }

    pub async fn edit(&self, edit: impl FnOnce(&mut Entries)) {
        edit(&mut self.entries.lock());
        self.save().await;
    }

    /// A full or stalled disk must not stop the agent, so a failure is logged and the next edit tries again.
    pub async fn save(&self) {
        let mut saved = self.saved.lock().await;
        let Some(entries) = self.read(|entries| (*entries != *saved).then(|| entries.clone())) else { return };
        match self.file.save(entries, disk::PATIENCE).await {
            Ok(entries) => *saved = entries,
            Err(cause) => warn!("{cause:#}"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::example::id;

    #[test]
    fn format_1_is_read_and_a_revival_never_hides_a_lost_binding() {
        let path = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures/state/format-1/neutron.json");
        let mut entries: Entries = store::load(path.as_ref()).unwrap().unwrap();
        assert_eq!((entries.host.as_str(), entries.bound.len(), entries.failed.len()), ("network-1", 1, 1));

        entries.cast_doubt(vec![id("orphan"), id("web")], Doubt::Revived);
        assert_eq!(entries.doubts, [(id("orphan"), Doubt::NewRow), (id("web"), Doubt::Revived)].into());
        assert!(entries.bound.is_empty());
        entries.cast_doubt(vec![id("web")], Doubt::NewRow);
        assert_eq!(entries.doubts[&id("web")], Doubt::NewRow);
    }
}
