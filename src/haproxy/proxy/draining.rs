//! A replaced process, from the signal that closes its listeners to its last connection.

use std::collections::{BTreeMap, BTreeSet};
use std::os::fd::RawFd;
use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use parking_lot::Mutex;
use rustix::process::Signal;
use tokio::time::{Instant, sleep, sleep_until, timeout};
use tracing::{Instrument, warn};

use super::idle::{self, Begun, Busy};
use crate::haproxy::config::names::retired_list;
use crate::haproxy::runtime::{RuntimeError, Session};
use crate::haproxy::stats::{self, Stats};
use crate::model::{Counters, Id};
use crate::store::Reading;
use crate::supervise::Process;
use crate::task::{Task, Wake, spawn_owned};

/// A client that pauses for less than this gets `Connection: close` with an answer, which no request can cross.
pub const SHORT_PAUSE: Duration = Duration::from_secs(1);
/// The same, while nothing speaks for haste.
const LONG_PAUSE: Duration = Duration::from_secs(10);

/// What a process with no connection left is given to exit.
const LAST_MOMENT: Duration = Duration::from_millis(500);

/// The port of each HTTP listener.
pub type HttpPorts = BTreeMap<String, u16>;

pub struct Draining {
    old: Arc<Old>,
    was_idle: bool,
    /// When it has used up `max_draining_time`.
    pub deadline: Option<Instant>,
    /// The listeners on which it has been told to take no more requests.
    retired: BTreeSet<String>,
    _follower: Task,
}

/// What the follower shares with the owner.
pub struct Old {
    process: Arc<Process>,
    ports: HttpPorts,
    /// The socket now belongs to the new process, so this is the only way to the old one. It also keeps that alive
    /// until its counters are final. An adopted process has none.
    session: tokio::sync::Mutex<Option<Session>>,
    /// What an earlier agent last knew of an adopted one.
    noted: Option<Busy>,
    meter: Mutex<BTreeMap<Id, Counters>>,
}

impl Old {
    pub fn new(process: Arc<Process>, ports: HttpPorts, session: Option<Session>, noted: Option<Busy>) -> Self {
        Self { process, ports, session: session.into(), noted, meter: Mutex::default() }
    }

    /// Returns once the process takes no more connections, and says whether it is known to have none left.
    pub async fn stop_accepting(&self) -> bool {
        // haproxy 2.2 shows no listener once it is stopping, so for that version this reading is the last.
        if self.read().await.is_none() {
            return false;
        }
        self.process.signal(Signal::USR1);
        for _ in 0..1000 {
            if self.talk(async |session| session.info().await).await.is_none_or(|info| info.stopping) {
                break;
            }
        }
        // 2.2 also closes its listeners a turn later than it says so.
        self.read().await == Some(0)
    }

    /// A failure ends the session.
    async fn talk<T>(&self, work: impl AsyncFnOnce(&mut Session) -> Result<T, RuntimeError>) -> Option<T> {
        let mut held = self.session.lock().await;
        let outcome = work(held.as_mut()?).await.ok();
        held.take_if(|_| outcome.is_none());
        outcome
    }

    /// Reads the counters, and gives the number of open connections.
    async fn read(&self) -> Option<u64> {
        let csv = self.talk(async |session| session.ask(stats::OF_LISTENERS).await).await?;
        let Stats { listeners, .. } = Stats::parse(&csv);
        let open = listeners.iter().map(|(_, counters)| counters.active_connections).reduce(u64::saturating_add);
        // Its open connections are counted by their sockets.
        self.meter.lock().extend(listeners.into_iter().map(|(id, it)| (id, Counters { active_connections: 0, ..it })));
        match open {
            Some(open) => Some(open),
            None => self.talk(async |session| Ok(session.info().await?.connections.into())).await,
        }
    }

    pub async fn busy(&self) -> Option<Busy> {
        let at = Timestamp::now();
        Busy::parse(at, &self.talk(async |session| session.ask("show sess").await).await?)
    }

    async fn last_known_busy(&self) -> Option<Busy> {
        self.busy().await.or_else(|| self.noted.clone())
    }

    /// Gives the number of idle connections that are left, because they have not paused for so long yet.
    async fn close_idle(&self, ports: BTreeSet<u16>, pause: Duration, begun: Begun) -> usize {
        if ports.is_empty() || self.process.has_exited() {
            return 0;
        }
        let Some(busy) = self.last_known_busy().await else { return 0 };
        let pid = self.process.pid();
        idle::close(self.process.clone(), ports, busy, pause, begun)
            .await
            .inspect_err(|cause| warn!("cannot close the idle connections of haproxy {pid}: {cause:#}"))
            .unwrap_or(0)
    }

    fn all_ports(&self) -> BTreeSet<u16> {
        self.ports.values().copied().collect()
    }

    /// Returns once the process has gone.
    async fn count_to_the_end(&self) {
        let mut pause = Duration::from_millis(10);
        let left = loop {
            // A thread may accept once more after the process has said that it stops, so a first 0 is not final.
            sleep(pause).await;
            if let left @ (None | Some(0)) = self.read().await {
                break left;
            }
            pause = (pause * 2).min(Duration::from_secs(1));
        };
        *self.session.lock().await = None;
        // It would also wait for its checks, whose verdicts are of no use any more.
        if left.is_some() && timeout(LAST_MOMENT, self.process.exited()).await.is_err() {
            self.process.signal(Signal::KILL);
        }
        self.process.exited().await;
    }
}

impl Draining {
    /// `wake` is called when the process ends, and at the deadline.
    pub fn follow(id: &Id, old: Old, was_idle: bool, deadline: Option<Instant>, wake: Wake) -> Self {
        let old = Arc::new(old);
        let followed = old.clone();
        let work = async move {
            let hastened = async {
                loop {
                    let next = Instant::now() + LONG_PAUSE;
                    sleep_until(deadline.filter(|at| (Instant::now()..next).contains(at)).unwrap_or(next)).await;
                    if deadline.is_some_and(|at| at <= Instant::now()) {
                        wake();
                    }
                    followed.close_idle(followed.all_ports(), LONG_PAUSE, Begun::Spared).await;
                }
            };
            // The second never ends, and has nothing to finish once the process has.
            tokio::select! { () = followed.count_to_the_end() => wake(), () = hastened => {} }
        };
        let follower = spawn_owned(work.instrument(tracing::info_span!(parent: None, "drain", lb_id = %id)));
        Self { old, was_idle, deadline, retired: BTreeSet::new(), _follower: follower }
    }

    pub fn process(&self) -> &Arc<Process> {
        &self.old.process
    }

    /// Whether it may still have connections.
    pub fn is_busy(&self) -> bool {
        !self.was_idle && !self.process().has_exited()
    }

    /// Returns once these listeners, or all, take no further request on a connection that they have.
    pub async fn retire(&mut self, listeners: Option<&BTreeSet<String>>) {
        let is_due = |name: &String| listeners.is_none_or(|it| it.contains(name)) && !self.retired.contains(name);
        let due: HttpPorts = self.old.ports.clone().into_iter().filter(|(name, _)| is_due(name)).collect();
        if due.is_empty() || !self.is_busy() {
            return;
        }
        // What is not silent by then is sending the head of a request.
        let (began, ports) = (Instant::now(), due.values().copied().collect::<BTreeSet<_>>());
        let (mut pause, mut was_clear) = (Duration::from_millis(5), false);
        loop {
            let is_clear = self.old.close_idle(ports.clone(), SHORT_PAUSE, Begun::Closed).await == 0;
            // A client that was busy at one look may have had its answer by the next.
            if (is_clear && was_clear) || began.elapsed() >= SHORT_PAUSE * 5 / 4 {
                break;
            }
            was_clear = is_clear;
            sleep(pause).await;
            pause = (pause * 2).min(SHORT_PAUSE / 10);
        }
        // An answer that began before the process stopped leaves its connection open.
        for (name, port) in due {
            self.old.talk(async |session| session.ask(&format!("add acl #{} {name}", retired_list(port))).await).await;
            self.retired.insert(name);
        }
    }

    /// Closes the connections that are idle, without waiting for any to become so.
    pub async fn close_idle(&self) {
        self.old.close_idle(self.old.all_ports(), SHORT_PAUSE, Begun::Spared).await;
    }

    /// The pool of each connection to a member, by descriptor, as far as that is known.
    pub async fn pools_of_connections(&self) -> BTreeMap<RawFd, String> {
        self.old.last_known_busy().await.map(|busy| busy.pools).unwrap_or_default()
    }

    /// `None` if it cannot be asked.
    pub async fn open_connections(&self) -> Option<u64> {
        self.old.read().await
    }

    pub fn readings(&self) -> Vec<Reading> {
        readings(self.process(), self.old.meter.lock().clone())
    }
}

pub fn readings(process: &Process, counters: impl IntoIterator<Item = (Id, Counters)>) -> Vec<Reading> {
    let meter = format!("haproxy {}", process.name());
    counters.into_iter().map(|(listener, counters)| Reading { meter: meter.clone(), listener, counters }).collect()
}
