//! A replaced process, from the signal that closes its listeners to its last connection.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use rustix::process::Signal;
use tracing::warn;

use crate::haproxy::runtime::{RuntimeError, Session};
use crate::haproxy::stats::{self, Stats};
use crate::model::{Counters, Id};
use crate::store::Reading;
use crate::supervise::Process;
use crate::task::{Task, Wake, spawn_owned};

type Meter = Arc<Mutex<BTreeMap<Id, Counters>>>;

/// What a process told as it stopped accepting connections.
#[derive(Default)]
pub struct Closing {
    session: Option<Session>,
    meter: Meter,
    /// It had none left.
    was_idle: bool,
}

pub struct Draining {
    pub process: Arc<Process>,
    meter: Meter,
    was_idle: bool,
    _follower: Task,
}

impl Draining {
    /// Kills the process after `time`. Without a session, as after an adoption, its counters are out of reach.
    pub fn follow(id: &Id, process: Arc<Process>, closing: Closing, time: Duration, wake: Wake) -> Self {
        let Closing { session, meter, was_idle } = closing;
        let (id, followed, counters) = (id.clone(), process.clone(), meter.clone());
        let follower = spawn_owned(async move {
            let drained = async {
                if let Some(session) = session {
                    let _ = count_to_the_end(session, &counters).await;
                }
                counters.lock().values_mut().for_each(|counters| counters.active_connections = 0);
                followed.exited().await;
            };
            if tokio::time::timeout(time, drained).await.is_err() {
                warn!(lb_id = %id, "ending haproxy {}, which has used up `max_draining_time`", followed.pid());
                followed.signal(Signal::KILL);
                followed.exited().await;
            }
            wake();
        });
        Self { process, meter, was_idle, _follower: follower }
    }

    /// Whether it may still have connections.
    pub fn is_busy(&self) -> bool {
        !self.was_idle && !self.process.has_exited()
    }

    pub fn readings(&self) -> Vec<Reading> {
        readings(&self.process, self.meter.lock().clone())
    }

    /// The last readings of a process that has ended or is being killed.
    pub fn finish(self) -> Vec<Reading> {
        self.meter.lock().values_mut().for_each(|counters| counters.active_connections = 0);
        self.readings()
    }
}

pub fn readings(process: &Process, counters: impl IntoIterator<Item = (Id, Counters)>) -> Vec<Reading> {
    let meter = format!("haproxy {}", process.name());
    counters.into_iter().map(|(listener, counters)| Reading { meter: meter.clone(), listener, counters }).collect()
}

/// Returns once the process takes no more connections, as far as `session` can tell.
pub async fn stop_accepting(process: &Process, mut session: Session) -> Closing {
    let meter = Meter::default();
    let stop = async {
        // haproxy 2.2 shows no listener once it is stopping, so for that version this reading is the last.
        read(&mut session, &meter).await?;
        process.signal(Signal::USR1);
        for _ in 0..1000 {
            if session.info().await?.stopping {
                break;
            }
        }
        // 2.2 also closes its listeners a turn later than it says so.
        read(&mut session, &meter).await
    };
    let left = stop.await.ok();
    Closing { session: left.map(|_| session), meter, was_idle: left == Some(Some(0)) }
}

/// The socket now belongs to the new process, so this session is the only way to the old one's counters. It also
/// keeps that process alive until they are final.
async fn count_to_the_end(mut session: Session, meter: &Meter) -> Result<(), RuntimeError> {
    let mut pause = Duration::from_millis(10);
    while read(&mut session, meter).await? > Some(0) {
        tokio::time::sleep(pause).await;
        pause = (pause * 2).min(Duration::from_secs(1));
    }
    Ok(())
}

/// Gives the number of open connections, unless no listener is shown.
async fn read(session: &mut Session, meter: &Meter) -> Result<Option<u64>, RuntimeError> {
    let Stats { listeners, .. } = Stats::parse(&session.ask(stats::OF_LISTENERS).await?);
    let open = listeners.iter().map(|(_, counters)| counters.active_connections).reduce(u64::saturating_add);
    meter.lock().extend(listeners);
    Ok(open)
}
