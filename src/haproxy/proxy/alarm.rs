//! Wakes the keeper when haproxy finds a member dead or alive, so that the news does not wait for the next poll.

use std::time::Duration;

use anyhow::Result;
use tokio::time::{Instant, timeout_at};
use tracing::debug;

use super::{Proxy, log_socket};
use crate::haproxy::config::names::{HEALTH_LOG_SOCKET, JAIL};
use crate::model::LoadBalancer;
use crate::store::{disk, remove_if_present};
use crate::task::spawn_owned;

/// Members that fail together, or flap, cost one poll in this time.
const QUIET: Duration = Duration::from_secs(1);

impl Proxy {
    /// A failure only leaves the news to the poll.
    pub(super) fn listen_for_verdicts(&mut self, lb: &LoadBalancer) {
        if !disk::is_stalled() {
            self.try_to_listen(lb).unwrap_or_else(|cause| debug!("{cause:#}"));
        }
    }

    fn try_to_listen(&mut self, lb: &LoadBalancer) -> Result<()> {
        let jail = self.files.path(JAIL);
        if lb.pools.iter().all(|pool| pool.monitor_of_haproxy().is_none()) {
            return self.alarm.take().map_or(Ok(()), |_| remove_if_present(&jail.join(HEALTH_LOG_SOCKET)));
        }
        if self.is_inherited() || self.alarm.is_some() && jail.join(HEALTH_LOG_SOCKET).exists() {
            return Ok(());
        }
        let (socket, _context) = log_socket::bind(&jail, HEALTH_LOG_SOCKET, self.host.users.of(&self.id)?.uid)?;
        let wake = self.wake.clone();
        self.alarm = Some(spawn_owned(async move {
            // What a line says is read from the statistics, which are to be trusted more.
            let mut line = [0; 1];
            let mut is_due = false;
            while std::mem::take(&mut is_due) || socket.recv(&mut line).await.is_ok() {
                wake();
                let until = Instant::now() + QUIET;
                while Instant::now() < until && timeout_at(until, socket.recv(&mut line)).await.is_ok() {
                    is_due = true;
                }
            }
        }));
        Ok(())
    }
}
