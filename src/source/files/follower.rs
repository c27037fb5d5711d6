//! Keeps the engine in step with the directory.

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow, bail};
use futures_util::future::BoxFuture;
use parking_lot::Mutex;
use tokio::io::unix::AsyncFd;
use tokio::sync::{Notify, Semaphore};

use super::claims::{Claims, ports_in_use};
use super::convert::Loader;
use super::directory::{Directory, Look, Reading};
use super::load::only_file;
use super::ports::with_served_ids;
use super::refused::Refused;
use super::watch::Followed;
use crate::engine::{ApplyError, Engine, Pass, Report, Source, View, Want};
use crate::model::{Id, Model, Printable};
use crate::settings::Settings;
use crate::source::spec::Problem;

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
        leftover_counts: Mutex::default(),
        readers: Semaphore::new(READERS),
        wake: Notify::new(),
    });
    engine.start(follower.clone());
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
    /// Of the load balancers that have any.
    leftover_counts: Mutex<HashMap<Id, usize>>,
    readers: Semaphore,
    /// Notified when a pass has read events that the loop in `run` would otherwise miss.
    wake: Notify,
}

type Loaded = Result<(PathBuf, Box<Model>), Refused>;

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

    fn read(&self, id: &Id, digest: &mut Option<String>) -> Look<Loaded> {
        let files = match self.with_directory(|directory| directory.look(id)) {
            Look::Found(files) => files,
            Look::Deleted => return Look::Deleted,
            Look::Unreadable(trouble) => return Look::Unreadable(trouble),
            Look::Unsettled => return Look::Unsettled,
        };
        let loader = Loader { ovs_use_veth: self.ovs_use_veth, unsupported: &|model| self.engine.unsupported(model) };
        let mut followed = Followed::default();
        let mut follow = |path: &Path| self.directory.lock().follow(id, path, &mut followed);
        let loaded = only_file(&files).and_then(|file| loader.load_announcing(file, &mut follow, digest));
        let file = files.into_iter().next().unwrap_or_default();
        match (self.with_directory(|directory| directory.finish_reading(id, followed)), loaded) {
            (Reading::Disturbed, _) => Look::Unsettled,
            (Reading::StillOpen(name), _) => {
                let cause = format!("{} is still being written", name.display());
                let problem = Problem::new(cause, "close it, or run `lbaas-agent resync` to take it as it is");
                Look::Found(Err(Refused::new(&file, [problem])))
            }
            (Reading::Sound, loaded) => Look::Found(loaded.map(|model| (file, Box::new(model)))),
        }
    }

    /// `None` if there is nothing to tell the engine.
    fn report_on(&self, id: &Id, finding: Look<Loaded>) -> Option<Report> {
        let refused = match finding {
            Look::Unsettled => return None,
            Look::Deleted => return Some(Report::of(Want::Remove)),
            Look::Unreadable(trouble) => {
                let report = Report::of(Want::LastGood).with_error(Printable(&trouble).to_string());
                return self.engine.view(id).and(Some(report));
            }
            Look::Found(Ok((file, model))) => match self.claims.lock().claim(&model) {
                Ok(()) => return Some(Report::of(Want::ServeWhole(with_served_ids(*model, &self.engine)))),
                Err(problem) => Refused::new(&file, [problem]),
            },
            Look::Found(Err(refused)) => {
                self.claims.lock().stop_waiting(id);
                refused
            }
        };
        let why = refused.to_string();
        if self.engine.view(id).is_none_or(|view| view.remarks.error.as_ref() != Some(&why)) {
            refused.lines().for_each(|line| tracing::warn!("refused {line}"));
        }
        Some(Report::of(Want::LastGood).with_error(why))
    }

    /// Gives the engine the report, and passes on the addresses that this frees.
    async fn submit(&self, pass: Pass, report: Report) -> Result<()> {
        let (id, is_removal) = (pass.id().clone(), matches!(report.want, Want::Remove));
        let result = pass.report(report).await;
        if is_removal && result.is_ok() {
            self.claims.lock().stop_waiting(&id);
            self.directory.lock().forget(&id);
        }
        let view = self.engine.view(&id);
        let waiters = self.claims.lock().settle(&id, &view.as_deref().map(ports_in_use).unwrap_or_default());
        waiters.iter().for_each(|waiter| self.engine.request(waiter, None));
        match result {
            Ok(()) | Err(ApplyError::Refused(_)) => Ok(()),
            Err(ApplyError::Failed(cause)) => Err(cause),
        }
    }
}

impl Source for Follower {
    fn pass(self: Arc<Self>, pass: Pass) -> BoxFuture<'static, Result<()>> {
        Box::pin(async move {
            let (finding, digest) = {
                let _turn = self.readers.acquire().await?;
                let (follower, id) = (self.clone(), pass.id().clone());
                tokio::task::spawn_blocking(move || {
                    let mut digest = None;
                    (follower.read(&id, &mut digest), digest)
                })
                .await?
            };
            let Some(mut report) = self.report_on(pass.id(), finding) else { return Ok(()) };
            report.remarks.revision = digest;
            Box::pin(self.submit(pass, report)).await
        })
    }

    fn release(self: Arc<Self>, pass: Pass) -> BoxFuture<'static, Result<()>> {
        Box::pin(async move {
            let id = pass.id();
            if self.with_directory(|directory| directory.lists(id)) {
                bail!("{id} still has a file in the directory; delete the file to remove it");
            }
            self.submit(pass, Report::of(Want::Remove)).await
        })
    }

    /// When a leftover port goes, a pass frees its address for other files.
    fn observed(&self, view: &Arc<View>) {
        let (mut counts, count) = (self.leftover_counts.lock(), view.leftover_ports.len());
        let before = if count == 0 { counts.remove(&view.id) } else { counts.insert(view.id.clone(), count) };
        if before > Some(count) {
            self.engine.request(&view.id, None);
        }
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
}
