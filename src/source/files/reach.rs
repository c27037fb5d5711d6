//! Access to the directory, always from a blocking thread: it may be on a mount that has stopped answering.

use std::collections::{BTreeSet, HashMap};
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use parking_lot::Mutex;
use tokio::sync::{Notify, Semaphore, oneshot, watch};
use tokio::task::{JoinHandle, spawn_blocking};
use tokio::time::timeout;

use super::directory::Directory;
use super::homes::Homes;
use crate::engine::Engine;
use crate::model::Id;
use crate::store::{self, disk};
use crate::task::spawn_vital;

/// Enough that one large file holds up no other, and few enough that a cold start needs few threads.
const READERS: usize = 4;
const PATIENCE: Duration = Duration::from_secs(5);

/// The load balancers that need a pass, when to ask again, and why the directory cannot be read.
type News = (BTreeSet<Id>, Option<Instant>, Option<String>);

#[derive(Debug, thiserror::Error)]
#[error("{} does not answer", .0.display())]
pub struct Silent(pub PathBuf);

pub struct Reach {
    path: PathBuf,
    engine: Engine,
    directory: Mutex<Directory>,
    readers: Arc<Semaphore>,
    /// A look at the directory that has outlasted `PATIENCE`.
    overdue: Mutex<Option<JoinHandle<News>>>,
    is_silent: watch::Sender<bool>,
    /// The file that each reader is waiting for.
    awaited: Mutex<HashMap<Id, PathBuf>>,
    must_rescan: AtomicBool,
    homes: watch::Sender<Homes>,
    news: Notify,
}

impl Reach {
    /// The descriptor becomes readable when something happens in the directory.
    pub fn new(path: &Path, engine: &Engine) -> Result<(Arc<Self>, OwnedFd)> {
        let file = disk::Saver::new(engine.state_directory().join("files.json"));
        let (homes, holder) = (store::load_or_default::<Homes>(file.path()), engine.clone());
        let directory = Directory::new(path, homes.clone(), move || holder.ids())?;
        let (descriptor, (homes, to_save)) = (directory.descriptor()?, watch::channel(homes));
        spawn_vital(keep_saved(to_save, file));
        let reach = Self {
            path: std::path::absolute(path)?,
            engine: engine.clone(),
            directory: directory.into(),
            readers: Arc::new(Semaphore::new(READERS)),
            overdue: Mutex::default(),
            is_silent: watch::Sender::new(false),
            awaited: Mutex::default(),
            must_rescan: false.into(),
            homes,
            news: Notify::new(),
        };
        Ok((Arc::new(reach), descriptor))
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Only for work that `read` runs.
    pub fn with<T>(&self, act: impl FnOnce(&mut Directory) -> T) -> T {
        let mut directory = self.directory.lock();
        let before = directory.next_due();
        let result = act(&mut directory);
        // It may have read events that would otherwise go unheeded.
        if directory.next_due().is_some_and(|due| Some(due) != before) {
            self.news.notify_one();
        }
        if *self.homes.borrow() != *directory.homes() {
            self.homes.send_replace(directory.homes().clone());
        }
        result
    }

    /// Has every file read again.
    pub fn rescan_soon(&self) {
        self.must_rescan.store(true, Relaxed);
        self.news.notify_one();
    }

    /// Returns when it is time to call `take_due`.
    pub async fn has_news(&self) {
        self.news.notified().await;
    }

    /// Runs work that touches the directory, and gives up on it if that falls silent.
    async fn run<T: Send + 'static>(&self, work: impl FnOnce() -> T + Send + 'static) -> Result<Result<T, Silent>> {
        let done = async {
            let turn = self.readers.clone().acquire_owned().await?;
            Ok(Ok(spawn_blocking(move || (work(), turn).0).await?))
        };
        self.unless_silent(done).await
    }

    async fn unless_silent<T>(
        &self,
        done: impl Future<Output = Result<Result<T, Silent>>>,
    ) -> Result<Result<T, Silent>> {
        let mut is_silent = self.is_silent.subscribe();
        // Work that is given up on runs to its end, and every load balancer has a pass once the directory answers.
        tokio::select! {
            biased;
            _ = is_silent.wait_for(|is_silent| *is_silent) => Ok(Err(Silent(self.path.clone()))),
            done = done => done,
        }
    }

    /// Runs the reading of one load balancer, which calls `touch` before it reads a file. A file on another mount that
    /// does not answer then holds up no other load balancer.
    pub async fn read<T: Send + 'static>(
        self: &Arc<Self>,
        id: &Id,
        work: impl FnOnce() -> T + Send + 'static,
    ) -> Result<Result<T, Silent>> {
        let awaited = || self.awaited.lock().get(id).cloned().map(Silent);
        let done = async {
            if let Some(silent) = awaited() {
                return Ok(Err(silent));
            }
            let (_turn, (sender, mut outcome)) = (self.readers.acquire().await?, oneshot::channel());
            let (engine, id) = (self.engine.clone(), id.clone());
            // A thread of its own, because it may never return. If it is late, another pass is due.
            std::thread::Builder::new()
                .spawn(move || sender.send(work()).unwrap_or_else(|_| engine.request(&id, None)))?;
            loop {
                match (timeout(PATIENCE, &mut outcome).await, awaited()) {
                    (Ok(outcome), _) => return Ok(Ok(outcome.context("the reading panicked, which is a bug")?)),
                    (Err(_), Some(silent)) => return Ok(Err(silent)),
                    (Err(_), None) => {}
                }
            }
        };
        self.unless_silent(done).await
    }

    pub fn touch(&self, id: &Id, path: &Path) {
        self.awaited.lock().insert(id.clone(), path.to_owned());
        drop(std::fs::metadata(path));
        self.awaited.lock().remove(id);
    }

    pub async fn ask<T: Send + 'static>(
        self: &Arc<Self>,
        act: impl FnOnce(&mut Directory) -> T + Send + 'static,
    ) -> Result<T> {
        let this = self.clone();
        Ok(self.run(move || this.with(act)).await??)
    }

    /// Requests the passes that are due, without waiting for the caller of `take_due` to.
    pub async fn ask_for_passes(self: &Arc<Self>) -> Result<()> {
        let this = self.clone();
        Ok(self.run(move || drop(this.look())).await??)
    }

    /// Also finds out whether the directory answers. It has one caller.
    pub async fn take_due(self: &Arc<Self>) -> Result<News> {
        let (this, overdue) = (self.clone(), self.overdue.lock().take());
        let mut look = overdue.unwrap_or_else(|| spawn_blocking(move || this.look()));
        let answer = timeout(PATIENCE, &mut look).await.ok().transpose()?;
        let has_changed = self.is_silent.send_replace(answer.is_none()) != answer.is_none();
        let (mut due, next, trouble) = answer.unwrap_or_else(|| {
            *self.overdue.lock() = Some(look);
            let trouble = Silent(self.path.clone()).to_string();
            if has_changed {
                tracing::warn!("{trouble}; its load balancers are kept as they are");
            }
            (BTreeSet::new(), Some(Instant::now()), Some(trouble))
        });
        if has_changed {
            due.extend(self.engine.ids());
            // Passes learn nothing while it is silent.
            self.rescan_soon();
        }
        Ok((due, next, trouble))
    }

    fn look(&self) -> News {
        self.with(|directory| {
            if self.must_rescan.swap(false, Relaxed) {
                directory.rescan();
            }
            let mut due = directory.take_due();
            if due.everything {
                due.ids.extend(self.engine.ids());
            }
            // Under the lock, so that whoever has it next knows that these have been requested.
            if self.engine.source().is_some() {
                std::mem::take(&mut due.ids).iter().for_each(|id| self.engine.request(id, None));
            }
            (due.ids, directory.next_due(), directory.trouble().map(str::to_owned))
        })
    }
}

/// Without it, the next agent would judge a directory again that has been partly filled since.
async fn keep_saved(mut homes: watch::Receiver<Homes>, file: disk::Saver) {
    while homes.changed().await.is_ok() {
        let mut has_failed = false;
        while let Err(cause) = {
            let latest = homes.borrow_and_update().clone();
            file.save(latest, disk::PATIENCE).await
        } {
            if !std::mem::replace(&mut has_failed, true) {
                tracing::warn!("{cause:#}; trying again");
            }
            tokio::time::sleep(PATIENCE).await;
        }
    }
}
