//! Giving a listener with no limit its full size when it needs it, and a busy process more threads.
//! `config/capacity.rs` says why a listener starts small.

use std::io;
use std::os::fd::{OwnedFd, RawFd};
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use rustix::event::{PollFd, PollFlags, Timespec, epoll, poll};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;
use tokio::time::sleep;
use tracing::{Instrument, info, warn};

use super::{Goal, Proxy, sockets};
use crate::haproxy::config::growth;
use crate::haproxy::stats::Stats;
use crate::net::tcp;
use crate::supervise::{Process, Supervised};
use crate::task::{Wake, spawn_owned};

/// haproxy accepts a client sooner than this unless a listener is full.
const WAITING: Duration = Duration::from_millis(50);
const BETWEEN_LOOKS: Duration = Duration::from_millis(250);

impl Proxy {
    pub(super) fn note_crowds(&mut self, stats: &Stats) {
        let of_clients = stats.listeners.iter().map(|(_, it)| it.active_connections).fold(0, u64::saturating_add);
        let to_members = stats.servers.iter().map(|it| it.traffic.active_connections).fold(0, u64::saturating_add);
        if of_clients == 0 {
            return;
        }
        // Which listener's HTTP/2 clients these are is not shown.
        let multiplexed = to_members.saturating_sub(of_clients);
        let thresholds = growth(self.files.config().unwrap_or_default()).thresholds;
        for (listener, counters) in stats.listeners.iter().filter(|(_, it)| it.active_connections > 0) {
            let load = counters.active_connections.saturating_add(multiplexed);
            if thresholds.get(&**listener).is_some_and(|&at| load >= at) && self.crowded.insert(listener.to_string()) {
                (self.wake)();
            }
        }
    }

    pub(super) async fn grow(&mut self, goal: Goal<'_>) -> Result<()> {
        if !self.crowded.is_empty() {
            let listeners = Vec::from_iter(self.crowded.iter().cloned()).join(", ");
            Box::pin(self.converge(goal, None)).await?;
            info!("made room for more connections on {listeners}");
        }
        if let Some(threads) = self.threads_needed(goal.lb) {
            self.more_threads = Some(threads);
            let reloaded = Box::pin(self.converge(goal, None)).await;
            // After a failure it has to be found busy again, and meanwhile live changes stay live.
            self.more_threads = None;
            reloaded?;
            info!("gave haproxy {threads} threads, because it is busy");
        }
        self.watch_for_crowds();
        Ok(())
    }

    /// Clients that find a listener full must not have to wait for the next poll.
    pub(super) fn watch_for_crowds(&mut self) {
        let Some(Supervised { process, state, .. }) = &mut self.supervisor.current else { return };
        state.doorbell.get_or_insert_with(|| {
            let (process, wake) = (process.clone(), self.wake.clone());
            let threshold = growth(self.files.config().unwrap_or_default()).thresholds.into_values().min();
            let work = async move {
                if let Some(threshold) = threshold
                    && let Err(cause) = ring_when_crowded(process, threshold, wake).await
                {
                    warn!("cannot watch haproxy's listeners, so they grow only at a poll: {cause:#}");
                }
            };
            spawn_owned(work.instrument(tracing::info_span!(parent: None, "growth", lb_id = %self.id)))
        });
    }
}

async fn ring_when_crowded(process: Arc<Process>, threshold: u64, wake: Wake) -> Result<()> {
    let numbers = |_: &tcp::Table, found: Vec<_>| Ok(Vec::from_iter(found.into_iter().map(|(number, _)| number)));
    let listeners = sockets::inspect(vec![process.clone()], tcp::Kind::Listening, numbers).await?;
    loop {
        // SAFETY: an `OwnedFd` stays open, under one number, for as long as the `AsyncFd` owns it.
        let watch = unsafe { AsyncFd::register_with_interest(watch(&process, &listeners)?, Interest::READABLE) }?;
        drop(watch.readable().await?);
        // A busy load balancer would otherwise wake the agent for each connection.
        let watch = watch.into_inner();
        sleep(WAITING).await;
        if poll(&mut [PollFd::new(&watch, PollFlags::IN)], Some(&Timespec::default())) == Ok(1) {
            wake();
        }
        drop(watch);
        sleep(BETWEEN_LOOKS).await;
        // A few HTTP/2 clients can fill a listener with requests, and none of them waits to be accepted.
        let counted = process.clone();
        if tokio::task::spawn_blocking(move || counted.descriptors()).await??.len() as u64 >= threshold * 2 {
            wake();
        }
    }
}

/// Readable while a client waits to be accepted. It keeps none of the sockets open, so they close with haproxy.
fn watch(process: &Process, listeners: &[RawFd]) -> io::Result<OwnedFd> {
    let watch = epoll::create(epoll::CreateFlags::CLOEXEC)?;
    for &number in listeners {
        if let Some(socket) = process.copy_of(number)? {
            epoll::add(&watch, socket, epoll::EventData::new_u64(0), epoll::EventFlags::IN)?;
        }
    }
    Ok(watch)
}
