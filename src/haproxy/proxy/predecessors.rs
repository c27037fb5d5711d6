//! All of a load balancer's replaced processes: taking them in, keeping them from stale work, and bounding them.

use std::collections::BTreeSet;
use std::fs;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use futures_util::future::join_all;
use rustix::process::Signal;
use tokio::time::{Instant, timeout};
use tracing::warn;

use super::Proxy;
use super::draining::{Draining, HttpPorts, Old};
use super::idle::Busy;
use crate::haproxy::layout::Layout;
use crate::haproxy::runtime::Session;
use crate::haproxy::succession::Succession;
use crate::model::LoadBalancer;
use crate::store::{create_directory, disk};
use crate::supervise::{Predecessor, Process};

/// A file for each replaced process, with the clients that were busy as it stopped.
const DRAINING_DIR: &str = "draining";
/// Beyond this many, each reload closes the idle connections of the others.
const FEW: usize = 8;
/// haproxy's buffers and a TLS session. Without a reload, the serving process would have needed the same.
const BYTES_PER_SOCKET: u64 = 64 << 10;
/// How long `status` tells of connections that were cut.
const REMEMBERED: Duration = Duration::from_secs(24 * 3600);

/// The last time that a process was ended with its connections.
pub struct Cut {
    at: Instant,
    words: String,
}

impl Cut {
    pub fn warning(&self) -> Option<String> {
        (self.at.elapsed() < REMEMBERED).then(|| self.words.clone())
    }
}

impl Proxy {
    pub(super) fn adopt_draining(&mut self, older: Vec<Predecessor>) {
        for Predecessor { process, since_replaced } in older {
            let noted = fs::read(self.files.path(DRAINING_DIR).join(process.name())).ok();
            let noted = noted.and_then(|json| serde_json::from_slice(&json).ok());
            self.follow(Old::new(process.into(), self.http_ports(), None, noted), false, since_replaced);
        }
        self.close_replaced();
    }

    /// Tells the replaced processes to accept no more; a second signal does no harm. After a change that was cut short,
    /// one of them may be alone in serving the recorded model, so they wait until that doubt is settled.
    pub(super) fn close_replaced(&self) {
        if self.doubt.is_none() {
            self.draining.iter().for_each(|old| old.process().signal(Signal::USR1));
        }
    }

    /// Stops the process that runs the configuration file, after the corrections. Says whether it took them.
    pub(super) async fn drain(
        &mut self,
        replaced: Arc<Process>,
        mut session: Option<Session>,
        plan: &Succession,
    ) -> bool {
        let mut is_corrected = true;
        for command in &plan.corrections {
            let Some(session) = session.as_mut().filter(|_| is_corrected) else { break };
            is_corrected = session.ask(&command.to_string()).await.is_ok_and(|reply| command.succeeded(&reply));
        }
        is_corrected &= session.is_some();
        let (name, ports) = (replaced.name(), self.http_ports());
        let is_worth_noting =
            !ports.is_empty() || Layout::parse(self.files.config().unwrap_or_default()).shares_an_endpoint();
        let old = Old::new(replaced, ports, session, None);
        let was_idle = old.stop_accepting().await;
        if is_worth_noting
            && !was_idle
            && let Some(busy) = old.busy().await
        {
            self.note_busy(&name, &busy).unwrap_or_else(|cause| warn!("{cause:#}"));
        }
        self.follow(old, was_idle, Duration::ZERO);
        is_corrected
    }

    /// The next agent cannot ask the process, but a connection that was idle and has been silent since still is.
    fn note_busy(&self, process: &str, busy: &Busy) -> Result<()> {
        create_directory(&self.files.path(DRAINING_DIR), 0o700)?;
        self.files.provide(&format!("{DRAINING_DIR}/{process}"), &serde_json::to_string(busy)?)
    }

    /// Notices those that have ended.
    pub(super) fn reap_draining(&mut self) {
        let ended: Vec<_> = self.draining.extract_if(.., |old| old.process().has_exited()).collect();
        self.forget(ended);
    }

    pub(super) fn forget(&mut self, ended: Vec<Draining>) {
        if !ended.is_empty() {
            self.last_readings.extend(ended.iter().flat_map(Draining::readings));
            let left: BTreeSet<_> = self.draining.iter().map(|old| old.process().name()).collect();
            // What a stalled disk keeps now goes with the next process that ends.
            let is_kept = |name: &str| left.contains(name) || disk::is_stalled();
            self.files.keep_only(DRAINING_DIR, is_kept).unwrap_or_else(|cause| warn!("{cause:#}"));
        }
    }

    fn follow(&mut self, old: Old, was_idle: bool, since_replaced: Duration) {
        let time_left = self.host.settings.max_draining_time.map(|time| time.saturating_sub(since_replaced));
        let deadline = time_left.and_then(|left| Instant::now().checked_add(left));
        self.draining.push(Draining::follow(&self.id, old, was_idle, deadline, self.wake.clone()));
    }

    fn http_ports(&self) -> HttpPorts {
        Layout::parse(self.files.config().unwrap_or_default()).http_ports()
    }

    /// Returns once no replaced process takes another request for the `outdated` listeners, or for any. The newest
    /// goes by `of_newest` if there is one.
    pub(super) async fn retire(&mut self, outdated: Option<&BTreeSet<String>>, of_newest: Option<&BTreeSet<String>>) {
        let newest_first = self.draining.iter_mut().rev().enumerate();
        join_all(newest_first.map(|(age, old)| old.retire(of_newest.filter(|_| age == 0).or(outdated)))).await;
        if self.draining.len() > FEW {
            join_all(self.draining.iter().map(Draining::close_idle)).await;
        }
    }

    /// Ends the replaced processes that are past a bound, after giving each the chance to end by itself.
    pub(super) async fn bound_draining(&mut self, lb: &LoadBalancer) {
        if self.past_a_bound(lb).is_none() {
            return;
        }
        if self.doubt.is_none() {
            self.retire(None, None).await;
            join_all(self.draining.iter().map(end_if_idle)).await;
            self.reap_draining();
        }
        while let Some((index, bound)) = self.past_a_bound(lb) {
            let old = self.draining.remove(index);
            let open = old.open_connections().await;
            old.process().signal(Signal::KILL);
            if open != Some(0) {
                let count = match open {
                    None => "its open connections".to_owned(),
                    Some(count) => format!("{count} open connection{}", if count == 1 { "" } else { "s" }),
                };
                let words = format!("ended haproxy {} with {count}, for `{bound}`", old.process().pid());
                warn!("{words}");
                let words = format!("at {:.0}, {words}", jiff::Timestamp::now());
                self.last_cut = Some(Cut { at: Instant::now(), words });
            }
            self.forget(vec![old]);
        }
    }

    /// The process to end next, and the setting that demands it.
    fn past_a_bound(&self, lb: &LoadBalancer) -> Option<(usize, &'static str)> {
        let settings = &self.host.settings;
        let busy = || self.draining.iter().enumerate().filter(|(_, old)| old.is_busy());
        if let Some((index, _)) = busy().find(|(_, old)| old.deadline.is_some_and(|at| at <= Instant::now())) {
            return Some((index, "max_draining_time"));
        }
        if settings.max_draining_processes.is_some_and(|most| busy().count() > most) {
            return busy().next().map(|(oldest, _)| (oldest, "max_draining_processes"));
        }
        // The kernel would otherwise choose what to kill in a scope that is full.
        let (most, bound) = match self.host.limits(lb).memory_bytes.map(|limit| limit / 2) {
            Some(half) if half < settings.max_draining_memory => (half, "memory_limit"),
            _ => (settings.max_draining_memory, "max_draining_memory"),
        };
        let sizes: Vec<_> = busy().map(|(index, old)| (index, old.process(), old.process().private_bytes())).collect();
        if sizes.iter().map(|(.., bytes)| bytes).sum::<u64>() <= most {
            return None;
        }
        let overhead = |(index, process, bytes): (usize, &Arc<Process>, u64)| {
            let sockets = process.descriptors().map_or(0, |all| all.len() as u64);
            (index, sockets, bytes.saturating_sub(sockets * BYTES_PER_SOCKET))
        };
        let overheads: Vec<_> = sizes.into_iter().map(overhead).collect();
        let is_over = overheads.iter().map(|(.., bytes)| bytes).sum::<u64>() > most;
        let least_used =
            overheads.iter().filter(|(.., bytes)| is_over && *bytes > 0).min_by_key(|(_, sockets, _)| sockets);
        least_used.map(|(index, ..)| (*index, bound))
    }
}

/// A process takes a moment to notice that its idle connections have been closed.
async fn end_if_idle(old: &Draining) {
    for _ in 0..10 {
        if old.open_connections().await == Some(0) {
            let _ = old.process().kill().await;
        }
        if timeout(Duration::from_millis(10), old.process().exited()).await.is_ok() {
            return;
        }
    }
}
