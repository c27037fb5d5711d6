//! Keeps the engine in step with the directory.

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail};
use futures_util::future::BoxFuture;
use parking_lot::Mutex;
use tokio::io::unix::AsyncFd;
use tokio::sync::{Notify, Semaphore, oneshot};

use super::claims::Claims;
use super::directory::{Directory, Look, Reading};
use super::load::{Loader, only_file};
use super::problem::{Problem, Refused};
use super::watch::Followed;
use crate::engine::{ApplyError, Engine, Source};
use crate::model::{Id, LoadBalancer, Printable};
use crate::settings::Settings;

/// How often to look for a directory that has been replaced or has come back.
const DIRECTORY_CHECK: Duration = Duration::from_secs(2);
/// Enough that one large file holds up no other, and few enough that a cold start needs few threads.
const READERS: usize = 4;

/// Serves the files in `path`. Returns only if it cannot.
pub async fn run(settings: &Settings, engine: &Engine, path: &Path) -> Result<()> {
    let directory = Directory::new(path)?;
    match directory.trouble() {
        Some(trouble) if engine.ids().is_empty() => bail!("{trouble}"),
        Some(trouble) => tracing::warn!("{trouble}; serving the last good version of each load balancer"),
        None => tracing::info!("serving the files in {}", path.display()),
    }
    let descriptor = directory.descriptor()?;
    // SAFETY: an `OwnedFd` stays open and the same for as long as its owner lives.
    let events = unsafe { AsyncFd::register(descriptor) }.map_err(std::io::Error::from)?;
    let follower = Arc::new(Follower {
        engine: engine.clone(),
        ovs_use_veth: settings.network.ovs_use_veth,
        directory: Mutex::new(directory),
        claims: Mutex::new(Claims::of(engine)),
        releases: Mutex::default(),
        readers: Semaphore::new(READERS),
        wake: Notify::new(),
    });
    engine.start(Arc::new(follower.clone()));
    loop {
        let next = follower.request_due().unwrap_or_else(|| Instant::now() + DIRECTORY_CHECK);
        // Each of these only says that it is time to look, so cancelling the others loses nothing.
        tokio::select! {
            ready = events.readable() => ready?.clear_ready(),
            () = follower.wake.notified() => {}
            () = tokio::time::sleep_until(next.into()) => {}
        }
    }
}

struct Follower {
    engine: Engine,
    ovs_use_veth: bool,
    directory: Mutex<Directory>,
    claims: Mutex<Claims>,
    releases: Mutex<HashMap<Id, oneshot::Sender<Result<()>>>>,
    readers: Semaphore,
    /// Rung when a pass has read events that the loop in `run` would otherwise miss.
    wake: Notify,
}

enum Wish {
    Serve(PathBuf, Box<LoadBalancer>),
    Remove,
    Refused(Refused),
    DirectoryUnreadable(String),
    AskLater,
}

impl Follower {
    /// Returns when to call it again.
    fn request_due(&self) -> Option<Instant> {
        let mut directory = self.directory.lock();
        let mut due = directory.take_due();
        if due.everything {
            due.ids.extend(self.engine.ids());
        }
        due.ids.iter().for_each(|id| self.engine.request(id, None));
        directory.next_due()
    }

    fn with_directory<T>(&self, act: impl FnOnce(&mut Directory) -> T) -> T {
        let mut directory = self.directory.lock();
        let result = act(&mut directory);
        if directory.next_due().is_some() {
            self.wake.notify_one();
        }
        result
    }

    fn read(&self, id: &Id, digest: &mut Option<String>) -> Wish {
        let files = match self.with_directory(|directory| directory.look(id)) {
            Look::Files(files) => files,
            Look::Deleted => return Wish::Remove,
            Look::Unreadable(trouble) => return Wish::DirectoryUnreadable(trouble),
            Look::Unsettled => return Wish::AskLater,
        };
        let loader = Loader { ovs_use_veth: self.ovs_use_veth, unsupported: &|model| self.engine.unsupported(model) };
        let mut followed = Followed::default();
        let mut follow = |path: &Path| self.directory.lock().follow(id, path, &mut followed);
        let loaded = only_file(&files).and_then(|file| loader.load_announcing(file, &mut follow, digest));
        let file = files.into_iter().next().unwrap_or_default();
        match (self.with_directory(|directory| directory.finish_reading(id, followed)), loaded) {
            (Reading::Disturbed, _) => Wish::AskLater,
            (Reading::StillOpen(name), _) => {
                let cause = format!("{} is still being written", name.display());
                let problem = Problem::new(cause, "close it, or run `lbaas-agent resync` to take it as it is");
                Wish::Refused(Refused::new(&file, [problem]))
            }
            (Reading::Sound, Ok(model)) => Wish::Serve(file, Box::new(model)),
            (Reading::Sound, Err(refused)) => Wish::Refused(refused),
        }
    }

    async fn grant(&self, id: &Id, wish: Wish) -> Result<()> {
        match wish {
            Wish::AskLater => Ok(()),
            Wish::Serve(file, model) => self.serve(&file, *model).await,
            Wish::Remove => self.remove(id).await,
            Wish::Refused(refused) => {
                self.claims.lock().stop_waiting(id);
                self.refuse(id, &refused).await
            }
            Wish::DirectoryUnreadable(_) if self.engine.view(id).is_none() => Ok(()),
            Wish::DirectoryUnreadable(trouble) => self.keep_last_good(id, Printable(&trouble).to_string()).await,
        }
    }

    async fn serve(&self, file: &Path, model: LoadBalancer) -> Result<()> {
        let id = model.id.clone();
        let claimed = self.claims.lock().claim(&model);
        if let Err(problem) = claimed {
            return self.refuse(&id, &Refused::new(file, [problem])).await;
        }
        match self.engine.apply_whole(model).await {
            Ok(_) => {
                self.engine.set_error(&id, None);
                Ok(())
            }
            Err(ApplyError::Refused(reason)) => self.refuse(&id, &Refused::new(file, [Problem::new(reason, "")])).await,
            Err(ApplyError::Failed(cause)) => {
                self.engine.set_error(&id, Some(format!("{cause:#}")));
                // After a reboot, the version before this one may still be able to serve.
                if self.engine.view(&id).is_some_and(|view| !view.is_built) {
                    let _ = self.engine.apply_last_good(&id).await;
                }
                Err(cause)
            }
        }
    }

    async fn refuse(&self, id: &Id, refused: &Refused) -> Result<()> {
        let why = refused.to_string();
        if self.engine.view(id).is_none_or(|view| view.source_error.as_ref() != Some(&why)) {
            refused.lines().for_each(|line| tracing::warn!("refused {line}"));
        }
        self.keep_last_good(id, why).await
    }

    async fn keep_last_good(&self, id: &Id, why: String) -> Result<()> {
        self.engine.set_error(id, Some(why));
        match self.engine.apply_last_good(id).await {
            Ok(_) => Ok(()),
            Err(ApplyError::Refused(reason)) => {
                tracing::error!("cannot serve the last good version: {reason}");
                Ok(())
            }
            Err(ApplyError::Failed(cause)) => Err(cause),
        }
    }

    async fn remove(&self, id: &Id) -> Result<()> {
        self.engine.remove(id).await?;
        self.claims.lock().stop_waiting(id);
        self.directory.lock().forget(id);
        Ok(())
    }

    fn free_unused_addresses(&self, id: &Id) {
        let serving = self.engine.view(id).and_then(|view| view.model.clone());
        let waiters = self.claims.lock().settle(id, serving.as_deref());
        waiters.iter().for_each(|waiter| self.engine.request(waiter, None));
    }
}

impl Source for Arc<Follower> {
    fn pass<'a>(&'a self, id: &'a Id) -> BoxFuture<'a, Result<()>> {
        Box::pin(async move {
            let release = self.releases.lock().remove(id);
            if let Some(done) = release {
                let outcome = self.remove(id).await;
                self.free_unused_addresses(id);
                // The operator may have stopped waiting.
                let _ = done.send(outcome);
            }
            let (wish, digest) = {
                let _turn = self.readers.acquire().await?;
                let (follower, id) = (self.clone(), id.clone());
                tokio::task::spawn_blocking(move || {
                    let mut digest = None;
                    (follower.read(&id, &mut digest), digest)
                })
                .await?
            };
            if let Wish::AskLater = wish {
                return Ok(());
            }
            let result = Box::pin(self.grant(id, wish)).await;
            self.free_unused_addresses(id);
            self.engine.set_revision(id, digest);
            result
        })
    }

    fn resync(&self) -> BoxFuture<'_, Result<()>> {
        Box::pin(async move {
            let trouble = self.with_directory(|directory| {
                directory.start_afresh();
                directory.trouble().map(str::to_owned)
            });
            self.request_due();
            trouble.map_or(Ok(()), |trouble| Err(anyhow!(trouble)))
        })
    }

    fn release<'a>(&'a self, id: &'a Id) -> BoxFuture<'a, Result<()>> {
        Box::pin(async move {
            if self.with_directory(|directory| directory.lists(id)) {
                bail!("{id} still has a file in the directory; delete the file to remove it");
            }
            // Only a pass can be sure that no other pass is about to put the load balancer back.
            let (done, outcome) = oneshot::channel();
            self.releases.lock().insert(id.clone(), done);
            self.engine.request(id, None);
            outcome.await.context("another release has taken over")?
        })
    }
}
