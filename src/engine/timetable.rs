//! When each load balancer is polled.

use std::time::Duration;

use tokio::time::Instant;

/// Waking a sleeping core costs more than a poll does, so polls share a few instants in each interval. With fewer, a
/// change would wait behind a longer burst.
pub const POLL_SLOTS: u32 = 20;

pub struct Timetable {
    start: Instant,
    interval: Duration,
}

impl Timetable {
    pub fn new(interval: Duration) -> Self {
        Self { start: Instant::now(), interval }
    }

    pub fn interval(&self) -> Duration {
        self.interval
    }

    /// The slot's first instant after `now`.
    pub fn next(&self, slot: u32, now: Instant) -> Instant {
        let offset = self.interval * slot / POLL_SLOTS;
        let since_last = (now - self.start + self.interval - offset).as_nanos() % self.interval.as_nanos();
        now + (self.interval - Duration::from_nanos_u128(since_last))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_slot_comes_once_in_each_interval_however_late_the_last_poll_was() {
        let table = Timetable::new(Duration::from_secs(POLL_SLOTS.into()));
        let next = |slot, now| (table.next(slot, table.start + Duration::from_millis(now)) - table.start).as_millis();
        assert_eq!([0, 2999, 3000, 3001, 70_000].map(|now| next(3, now)), [3000, 3000, 23_000, 23_000, 83_000]);
        assert_eq!(next(0, 0), 20_000);
    }
}
