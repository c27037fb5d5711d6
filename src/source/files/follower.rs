//! Keeps the engine in step with the directory.

use std::collections::HashMap;
use std::net::IpAddr;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use futures_util::future::BoxFuture;
use parking_lot::Mutex;
use tokio::io::unix::AsyncFd;

use super::claims::{Claims, ports_in_use};
use super::convert::Loader;
use super::directory::{Look, Reading, SETTLING};
use super::load::only_file;
use super::membership::{self, Parting};
use super::ports::with_served_ids;
use super::reach::{Reach, Silent};
use super::refused::Refused;
use super::watch::Followed;
use crate::engine::{ApplyError, Engine, Pass, Report, Source, View, Want};
use crate::model::{Id, Model, Printable};
use crate::settings::Settings;
use crate::source::spec::Problem;

/// How often to look for a directory that has been replaced or has come back.
const DIRECTORY_CHECK: Duration = Duration::from_secs(2);

/// Serves the files in `path`. Returns only if it cannot.
pub async fn run(settings: &Settings, engine: &Engine, path: &Path) -> Result<()> {
    let (reach, descriptor) = Reach::new(path, engine)?;
    // SAFETY: an `OwnedFd` stays open and the same for as long as its owner lives.
    let events = unsafe { AsyncFd::register(descriptor) }.map_err(std::io::Error::from)?;
    let follower = Arc::new(Follower {
        engine: engine.clone(),
        directory: std::path::absolute(path)?,
        ovs_use_veth: settings.network.ovs_use_veth,
        host: settings.agent.host.clone(),
        unlisted: Mutex::default(),
        reach,
        claims: Mutex::new(Claims::of(engine)),
        leftover_counts: Mutex::default(),
    });
    let (reach, mut has_started) = (&follower.reach, false);
    let mut scanned = Instant::now();
    loop {
        // What another machine changes on a network file system raises no event.
        if scanned.elapsed() >= settings.agent.resync_interval {
            scanned = Instant::now();
            reach.rescan_soon();
        }
        let (due, next, trouble) = reach.take_due().await?;
        if !std::mem::replace(&mut has_started, true) {
            match trouble {
                Some(trouble) if engine.ids().is_empty() => bail!("{trouble}"),
                Some(trouble) => tracing::warn!("{trouble}; serving the last good version of each load balancer"),
                None => tracing::info!("serving the files in {}", path.display()),
            }
            engine.start(follower.clone());
        }
        due.iter().for_each(|id| engine.request(id, None));
        // Each of these only says that it is time to look, so cancelling the others loses nothing.
        tokio::select! {
            ready = events.readable() => ready?.clear_ready(),
            () = reach.has_news() => {}
            () = tokio::time::sleep_until(next.unwrap_or_else(|| Instant::now() + DIRECTORY_CHECK).into()) => {}
        }
    }
}

struct Follower {
    engine: Engine,
    directory: PathBuf,
    ovs_use_veth: bool,
    host: String,
    /// The instances that their files no longer list, each with the addresses of those that they do.
    unlisted: Mutex<HashMap<Id, Vec<IpAddr>>>,
    reach: Arc<Reach>,
    claims: Mutex<Claims>,
    /// Of the load balancers that have any.
    leftover_counts: Mutex<HashMap<Id, usize>>,
}

type Loaded = Result<(PathBuf, Box<Model>), Refused>;

impl Follower {
    /// Takes the files of one load balancer, or of all, as they are now.
    async fn start_afresh(&self, only: Option<Id>) -> Result<()> {
        let afresh = self.reach.ask(move |directory| {
            let is_one_missing = directory.start_afresh(only.as_ref());
            let misnamed = directory.first_misnamed().filter(|_| only.is_none());
            (is_one_missing, directory.trouble().map(str::to_owned).or(misnamed))
        });
        let (is_one_missing, trouble) = afresh.await?;
        if is_one_missing {
            tokio::time::sleep(SETTLING).await;
        }
        self.reach.ask_for_passes().await?;
        trouble.map_or(Ok(()), |trouble| bail!(trouble))
    }

    fn read(&self, id: &Id, digest: &mut Option<String>) -> Look<Loaded> {
        let files = match self.reach.with(|directory| directory.look(id)) {
            Look::Found(files) => files,
            Look::Deleted => return Look::Deleted,
            Look::Elsewhere => return Look::Elsewhere,
            Look::Unreadable(trouble) => return Look::Unreadable(trouble),
            Look::Unsettled => return Look::Unsettled,
        };
        let loader = Loader {
            ovs_use_veth: self.ovs_use_veth,
            host: &self.host,
            unsupported: &|model| self.engine.unsupported(model),
        };
        let mut followed = Followed::default();
        let mut follow = |path: &Path| {
            self.reach.touch(id, path);
            self.reach.with(|directory| directory.follow(id, path, &mut followed))
        };
        let loaded = only_file(&files).and_then(|file| loader.load_announcing(file, &mut follow, digest));
        let file = files.into_iter().next().unwrap_or_default();
        match (self.reach.with(|directory| directory.finish_reading(id, followed)), loaded) {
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
        self.unlisted.lock().remove(id);
        let view = self.engine.view(id);
        let refused = match finding {
            Look::Unsettled => return None,
            Look::Deleted => return Some(Report::of(Want::Remove)),
            Look::Elsewhere => return view.map(|view| self.report_on_stray(&view)),
            Look::Unreadable(trouble) => {
                let report = Report::of(Want::LastGood).with_error(Printable(&trouble).to_string());
                return view.and(Some(report));
            }
            Look::Found(Ok((file, model))) if !membership::is_for(&model, &self.host) => {
                self.claims.lock().stop_waiting(id);
                let Parting { successors, problem } = membership::parting(&model, &self.host);
                if view.as_ref().is_some_and(|view| membership::may_leave(view, &successors)) {
                    // The next pass says why there is nothing here.
                    self.engine.request(id, None);
                    return Some(Report::of(Want::Remove));
                }
                self.unlisted.lock().insert(id.clone(), successors);
                Refused::new(&file, [problem])
            }
            Look::Found(Ok((file, model))) => match self.claims.lock().claim(&model) {
                Ok(()) => {
                    let model = membership::with_former_peers(*model, view.as_deref());
                    return Some(Report::of(Want::ServeWhole(with_served_ids(model, &self.engine))));
                }
                Err(problem) => Refused::new(&file, [problem]),
            },
            Look::Found(Err(refused)) => {
                self.claims.lock().stop_waiting(id);
                refused
            }
        };
        let why = refused.to_string();
        if view.is_none_or(|view| view.remarks.error.as_ref() != Some(&why)) {
            refused.lines().for_each(|line| tracing::warn!("refused {line}"));
        }
        Some(Report::of(Want::LastGood).with_error(why))
    }

    fn explain(&self, Silent(path): Silent) -> Look<Loaded> {
        if path == self.reach.path() {
            return Look::Unreadable(Silent(path).to_string());
        }
        Look::Found(Err(Refused::new(&path, [Problem::new("it does not answer", "check the mount that it is on")])))
    }

    fn report_on_stray(&self, view: &View) -> Report {
        if view.model.is_none() && !view.is_built() {
            return Report::of(Want::Remove);
        }
        let (id, path) = (&view.id, self.reach.path().display().to_string());
        let why = format!(
            "{} is not the directory that had its file, so it serves on; \
             bring back that directory or the file, or remove it with `lbaas-agent release {id}`",
            Printable(&path)
        );
        if view.remarks.error.as_ref() != Some(&why) {
            tracing::warn!("{why}");
        }
        self.claims.lock().stop_waiting(id);
        Report::of(Want::LastGood).with_error(why)
    }

    /// Gives the engine the report, and passes on the addresses that this frees.
    async fn submit(&self, pass: Pass, report: Report) -> Result<()> {
        let (id, is_removal) = (pass.id().clone(), matches!(report.want, Want::Remove));
        let result = pass.report(report).await;
        if is_removal && result.is_ok() {
            self.claims.lock().stop_waiting(&id);
            let removed = id.clone();
            // If the directory does not answer, what it remembers does no harm.
            drop(self.reach.ask(move |directory| directory.forget(&removed)).await);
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
    fn directory(&self) -> Option<&Path> {
        Some(&self.directory)
    }

    fn pass(self: Arc<Self>, pass: Pass) -> BoxFuture<'static, Result<()>> {
        Box::pin(async move {
            let (follower, id) = (self.clone(), pass.id().clone());
            let read = move || {
                let mut digest = None;
                (follower.read(&id, &mut digest), digest)
            };
            let (finding, digest) =
                self.reach.read(pass.id(), read).await?.unwrap_or_else(|silent| (self.explain(silent), None));
            let Some(mut report) = self.report_on(pass.id(), finding) else { return Ok(()) };
            report.remarks.revision = digest;
            Box::pin(self.submit(pass, report)).await
        })
    }

    fn release(self: Arc<Self>, pass: Pass) -> BoxFuture<'static, Result<()>> {
        Box::pin(async move {
            let (id, asked) = (pass.id(), pass.id().clone());
            if self.reach.ask(move |directory| directory.lists(&asked)).await? {
                bail!("{id} still has a file in the directory; delete the file to remove it");
            }
            self.submit(pass, Report::of(Want::Remove)).await
        })
    }

    /// When a leftover port goes, a pass frees its address for other files. Others wait for a peer to go or to come.
    fn observed(&self, view: &Arc<View>) {
        let (mut counts, count) = (self.leftover_counts.lock(), view.leftover_ports.len());
        let before = if count == 0 { counts.remove(&view.id) } else { counts.insert(view.id.clone(), count) };
        let may_leave = self.unlisted.lock().get(&view.id).is_some_and(|others| membership::may_leave(view, others));
        if before > Some(count) || may_leave || (view.error().is_none() && membership::has_lost_a_former_peer(view)) {
            self.engine.request(&view.id, None);
        }
    }

    fn resync(&self) -> BoxFuture<'_, Result<()>> {
        Box::pin(self.start_afresh(None))
    }

    fn resync_one(&self, _: &Engine, id: &Id) -> BoxFuture<'_, Result<()>> {
        Box::pin(self.start_afresh(Some(id.clone())))
    }
}
