//! Work on the state directory's disk that nobody waits for without end, because a disk can stop answering.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, ensure};
use parking_lot::Mutex;
use rustix::fs::{AtFlags, CWD, Timespec, Timestamps, UTIME_NOW, utimensat};
use tokio::sync::Semaphore;
use tokio::time::{Instant, timeout};

use super::{Versioned, save};

/// Longer than a busy disk takes to flush a file.
pub const PATIENCE: Duration = Duration::from_secs(10);
/// What supervision waits.
pub const BRIEFLY: Duration = Duration::from_secs(1);
pub const STALLED: &str = "the disk of the state directory does not answer";

#[derive(Debug, thiserror::Error)]
#[error("{STALLED}")]
pub struct Stalled;

/// A stalled disk keeps each thread that touches it, and most must stay free for other work.
static THREADS: Semaphore = Semaphore::const_new(16);
/// When each job that has a thread began, by a number that rises.
static BEGUN: Mutex<BTreeMap<u64, Instant>> = Mutex::new(BTreeMap::new());

pub fn is_stalled() -> bool {
    BEGUN.lock().values().next().is_some_and(|began| began.elapsed() >= PATIENCE)
}

/// Runs `work` on another thread. Once begun it runs to its end, even if it is no longer waited for.
pub async fn within<T: Send + 'static>(patience: Duration, work: impl FnOnce() -> T + Send + 'static) -> Result<T> {
    ensure!(!is_stalled(), Stalled);
    let job = async {
        let thread = THREADS.acquire().await?;
        let timed = move || {
            let number = {
                let mut begun = BEGUN.lock();
                let number = begun.last_key_value().map_or(0, |(last, _)| last + 1);
                begun.insert(number, Instant::now());
                number
            };
            scopeguard::defer! { BEGUN.lock().remove(&number); drop(thread) }
            work()
        };
        Ok(tokio::task::spawn_blocking(timed).await?)
    };
    timeout(patience, job).await.map_err(|_| Stalled)?
}

/// Comes before work that writes from the runtime's own threads. A disk that is full or read-only does answer.
pub async fn await_answer(directory: &Path) -> Result<()> {
    let (directory, now) = (directory.to_owned(), Timespec { tv_sec: 0, tv_nsec: UTIME_NOW });
    let times = Timestamps { last_access: now, last_modification: now };
    within(PATIENCE, move || _ = utimensat(CWD, &directory, &times, AtFlags::empty())).await
}

/// Whether a file can be made there now. A disk that only lacks blocks counts, since haproxy can start on one.
pub async fn takes_files(directory: &Path) -> bool {
    let (directory, path) = (directory.to_owned(), directory.join(".trial"));
    let make = move || {
        super::create_directory(&directory, 0o755).is_ok()
            && File::create(&path).and_then(|_| fs::remove_file(&path)).is_ok()
    };
    within(BRIEFLY, make).await.unwrap_or(false)
}

/// Writes one file of state. A write that outlasts its caller's patience is never overtaken by a later one.
pub struct Saver {
    path: PathBuf,
    turn: Arc<tokio::sync::Mutex<()>>,
}

impl Saver {
    pub fn new(path: PathBuf) -> Self {
        Self { path, turn: Arc::default() }
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    pub async fn save<T: Versioned + Send + 'static>(&self, state: T, patience: Duration) -> Result<T> {
        let path = self.path.clone();
        ensure!(!is_stalled(), Stalled);
        let turn = timeout(patience, self.turn.clone().lock_owned()).await.map_err(|_| Stalled)?;
        let write = move || {
            let _turn = turn;
            save(&path, &state).map(|()| state)
        };
        within(patience, write).await?
    }
}
