//! The haproxies of the Python v1 agent. The engine keeps their namespaces, but knows only v2's files, so it starts
//! its own haproxy beside each on the same port. The old one is then told to finish its connections.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::io::ErrorKind::{ConnectionRefused, NotFound};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use parking_lot::Mutex;
use rustix::process::Signal;
use tokio::net::UnixStream;
use tracing::{info, warn};

use crate::engine::Engine;
use crate::model::Id;
use crate::store::{remove_tree, socket_path};
use crate::supervise::{OnDeath, Process, Program, Supervisor};

const CONFIG: &str = "conf";
const SOCKET: &str = "sock";

/// The pools that the Python agent has a directory for.
pub fn pools_of_python_agent(state: &Path) -> Vec<Id> {
    let entries = std::fs::read_dir(state).into_iter().flatten().flatten();
    let names = entries.filter(|it| it.path().join(CONFIG).exists()).filter_map(|it| it.file_name().into_string().ok());
    names.filter(|name| uuid::Uuid::try_parse(name).is_ok()).filter_map(|name| name.parse().ok()).collect()
}

#[derive(Default)]
pub struct Takeover {
    /// For each pool that has yet to be taken over, oldest first.
    processes: Mutex<BTreeMap<Id, Vec<Arc<Process>>>>,
    /// How long a process has to stop accepting before it counts as hung.
    patience: Duration,
}

struct Stateless;

impl From<&Process> for Stateless {
    fn from(_: &Process) -> Self {
        Self
    }
}

impl Takeover {
    pub fn find(state: &Path, patience: Duration) -> Result<Self> {
        let program = Arc::new(Program::new("haproxy", directory_of, OnDeath::OnlyReport)?);
        let with_processes = |id: Id| {
            let (mut newest, older) =
                Supervisor::<Stateless>::adopt(program.clone(), state.join(&*id), Arc::new(|| {}), false);
            (id, older.into_iter().map(|older| Arc::new(older.process)).chain(newest.release()).collect())
        };
        Ok(Self {
            processes: Mutex::new(pools_of_python_agent(state).into_iter().map(with_processes).collect()),
            patience,
        })
    }

    /// Makes their namespaces the engine's, so that each gets a pass even if its pool has been deleted.
    pub async fn claim_namespaces(&self, engine: &Engine) {
        let ids: Vec<Id> = self.processes.lock().keys().cloned().collect();
        for id in ids {
            engine.adopt_orphan(&id).await.unwrap_or_else(|cause| warn!(lb_id = %id, "{cause:#}"));
        }
    }

    pub fn still_serves(&self, id: &Id) -> bool {
        self.processes.lock().get(id).is_some_and(|processes| processes.iter().any(|it| !it.has_exited()))
    }

    /// For after each report to the engine. The old haproxy serves on until a model has taken its place.
    pub async fn finish_if_due(&self, engine: &Engine, id: &Id) {
        let view = engine.view(id).filter(|view| view.is_built());
        let is_due = view.as_ref().is_none_or(|view| view.model.is_some());
        let Some(processes) = is_due.then(|| self.processes.lock().remove(id)).flatten() else {
            return;
        };
        let directory = engine.state_directory().join(&**id);
        processes.iter().for_each(|process| process.signal(if view.is_some() { Signal::USR1 } else { Signal::KILL }));
        if let Some(newest) = processes.last() {
            if tokio::time::timeout(self.patience, socket_closed(&directory)).await.is_err() {
                // It would keep its share of new connections without ever accepting them.
                newest.kill().await.unwrap_or_else(|cause| warn!("{cause:#}"));
            }
            info!("stopped the Python agent's haproxy");
        }
        remove_tree(&directory).unwrap_or_else(|cause| warn!("{cause:#}"));
    }
}

/// haproxy closes it together with its listeners.
async fn socket_closed(directory: &Path) {
    let Ok((path, _directory)) = socket_path(directory, SOCKET) else { return };
    while !UnixStream::connect(&path).await.is_err_and(|cause| matches!(cause.kind(), ConnectionRefused | NotFound)) {
        tokio::time::sleep(Duration::from_millis(5)).await;
    }
}

/// It runs `haproxy -f DIRECTORY/conf -p DIRECTORY/pid`.
fn directory_of(arguments: &[&OsStr]) -> Option<PathBuf> {
    let [_, flag, config, ..] = arguments else { return None };
    let config = Path::new(config);
    config.parent().filter(|_| *flag == "-f" && config.ends_with(CONFIG)).map(Path::to_owned)
}
