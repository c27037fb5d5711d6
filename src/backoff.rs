//! Retry delays.

use std::time::Duration;

/// Delays that double up to a limit. Each is shortened by a random part, so that hosts do not retry in step.
#[derive(Clone, Debug)]
pub struct Backoff {
    first: Duration,
    longest: Duration,
    failures: u32,
}

impl Backoff {
    pub const fn new(first: Duration, longest: Duration) -> Self {
        Self { first, longest, failures: 0 }
    }

    pub fn next_delay(&mut self) -> Duration {
        let full = self.first.saturating_mul(2u32.saturating_pow(self.failures)).min(self.longest);
        self.failures = self.failures.saturating_add(1);
        full.mul_f64(0.5 + fastrand::f64() / 2.0)
    }

    pub fn reset(&mut self) {
        self.failures = 0;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn delays_double_up_to_the_limit_and_start_over() {
        let mut backoff = Backoff::new(Duration::from_secs(2), Duration::from_secs(10));
        for full in [2.0, 4.0, 8.0].into_iter().chain([10.0; 100]) {
            assert!((full / 2.0..=full).contains(&backoff.next_delay().as_secs_f64()));
        }
        backoff.reset();
        assert!(backoff.next_delay() <= Duration::from_secs(2));
    }
}
