//! When to start a process that has died.

use std::time::Duration;

use tokio::time::Instant;

use crate::backoff::Backoff;

/// A process that lives this long is taken to be sound.
pub const STABLE: Duration = Duration::from_secs(10);
/// Early deaths in a row that are answered at once.
const FORGIVEN: u32 = 5;

pub struct Crashes {
    in_a_row: u32,
    backoff: Backoff,
    pause_ends: Option<Instant>,
}

impl Default for Crashes {
    fn default() -> Self {
        Self { in_a_row: 0, backoff: Backoff::new(Duration::from_secs(1), Duration::from_secs(30)), pause_ends: None }
    }
}

impl Crashes {
    /// Counts a death or a failed start, and gives the pause before the next start.
    pub fn record(&mut self, lifetime: Duration) -> Duration {
        if lifetime >= STABLE {
            *self = Self::default();
        }
        self.in_a_row += 1;
        let pause = if self.in_a_row > FORGIVEN { self.backoff.next_delay() } else { Duration::ZERO };
        self.pause_ends = Some(Instant::now() + pause);
        pause
    }

    pub fn is_pausing(&self) -> bool {
        self.pause_ends.is_some_and(|end| Instant::now() < end)
    }

    pub fn trouble(&self) -> Option<String> {
        (self.in_a_row > FORGIVEN).then(|| format!("keeps dying: {} times in a row", self.in_a_row))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn only_a_run_of_early_deaths_is_backed_off_and_reported() {
        let mut crashes = Crashes::default();
        for _ in 0..FORGIVEN {
            assert_eq!(crashes.record(Duration::ZERO), Duration::ZERO);
            assert!(!crashes.is_pausing() && crashes.trouble().is_none());
        }
        let pause = crashes.record(Duration::ZERO);
        assert!(crashes.is_pausing() && crashes.trouble().is_some());
        tokio::time::sleep(pause).await;
        assert!(!crashes.is_pausing());
        assert_eq!(crashes.record(STABLE), Duration::ZERO);
        assert_eq!(crashes.trouble(), None);
    }
}
