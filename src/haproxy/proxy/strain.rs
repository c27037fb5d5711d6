//! Noticing that haproxy's threads are not enough. `config/threads.rs` says why it starts with one.

use std::time::Duration;

use nix::time::ClockId;
use nix::unistd::Pid;
use tokio::time::Instant;

use super::Proxy;
use crate::haproxy::config::{grown_threads, sets_threads};
use crate::model::LoadBalancer;
use crate::supervise::Supervised;

/// A shorter burst would be over before a reload could help.
const SHORTEST_STRAIN: Duration = Duration::from_secs(3);
/// Of the threads' time. Beyond it, requests begin to queue. Time spent waiting for a core does not count, since on a
/// host that is itself short of them more threads would not help.
const BUSY_SHARE: f64 = 0.75;

/// The processor time that a process had used at one moment.
#[derive(Clone, Copy)]
pub struct Usage {
    at: Instant,
    used: Duration,
}

impl Usage {
    fn of(pid: u32) -> Option<Self> {
        let used = ClockId::pid_cpu_clock_id(Pid::from_raw(pid.cast_signed())).and_then(ClockId::now).ok()?;
        Some(Self { at: Instant::now(), used: used.into() })
    }

    fn cores_since(self, earlier: Self) -> f64 {
        self.used.saturating_sub(earlier.used).div_duration_f64(self.at - earlier.at)
    }
}

impl Proxy {
    /// The number of threads that the serving process should have, if that is more than it has.
    pub(super) fn threads_needed(&mut self, lb: &LoadBalancer) -> Option<u16> {
        let Supervised { process, state, .. } = self.supervisor.current.as_mut()?;
        if state.usage.is_some_and(|earlier| earlier.at.elapsed() < SHORTEST_STRAIN) {
            return None;
        }
        let now = Usage::of(process.pid())?;
        let cores = now.cores_since(state.usage.replace(now)?);
        // Nearly every poll ends here.
        if cores < BUSY_SHARE {
            return None;
        }
        let config = self.files.config().filter(|config| sets_threads(config))?;
        more_threads(grown_threads(config), cores, self.host.most_threads(lb)?)
    }
}

/// Doubling keeps the reloads few, and they never shrink, so no load can make them flap.
fn more_threads(threads: u16, cores_used: f64, most: u16) -> Option<u16> {
    (threads < most && cores_used >= BUSY_SHARE * f64::from(threads)).then(|| threads.saturating_mul(2).min(most))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn threads_double_while_all_are_busy_and_up_to_the_limit() {
        let cases = [(1, 0.7), (1, 0.8), (2, 1.4), (2, 1.6), (4, 4.0), (6, 6.0)];
        let grown = cases.map(|(threads, cores)| more_threads(threads, cores, 6));
        assert_eq!(grown, [None, Some(2), None, Some(4), Some(6), None]);
    }
}
