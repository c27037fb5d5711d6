//! Counters in words: totals at first, and rates once there is an earlier reading.

use std::collections::HashMap;
use std::time::Instant;

use crate::model::{Counters, ObjectRef};

pub struct Meter {
    began: Instant,
    /// Since the frame before; `None` during the first.
    seconds: Option<f64>,
    earlier: HashMap<ObjectRef, Counters>,
    current: HashMap<ObjectRef, Counters>,
}

pub struct Traffic {
    pub active: String,
    pub connections: String,
    pub bytes_in: String,
    pub bytes_out: String,
}

impl Default for Meter {
    fn default() -> Self {
        Self { began: Instant::now(), seconds: None, earlier: HashMap::new(), current: HashMap::new() }
    }
}

impl Meter {
    pub fn next_frame(&mut self, now: Instant) {
        self.seconds = Some(now.duration_since(self.began).as_secs_f64());
        self.began = now;
        self.earlier = std::mem::take(&mut self.current);
    }

    pub fn read(&mut self, object: ObjectRef, now: Counters) -> Traffic {
        let earlier = self.earlier.get(&object).copied().unwrap_or(now);
        self.current.insert(object, now);
        let show = |field: fn(&Counters) -> u64, words: fn(f64) -> String| match self.seconds {
            Some(seconds) => format!("{}/s", words(field(&now).saturating_sub(field(&earlier)) as f64 / seconds)),
            None => words(field(&now) as f64),
        };
        Traffic {
            active: now.active_connections.to_string(),
            connections: show(|counters| counters.total_connections, |count| format!("{count:.0}")),
            bytes_in: show(|counters| counters.bytes_in, bytes),
            bytes_out: show(|counters| counters.bytes_out, bytes),
        }
    }
}

fn bytes(mut count: f64) -> String {
    let mut unit = "B";
    for larger in ["KiB", "MiB", "GiB", "TiB", "PiB"] {
        if count >= 1024.0 {
            (count, unit) = (count / 1024.0, larger);
        }
    }
    format!("{count:.*} {unit}", usize::from(unit != "B"))
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;
    use crate::model::{Kind, example::id};

    #[test]
    fn totals_give_way_to_rates_and_a_reset_is_no_negative_rate() {
        let mut meter = Meter::default();
        let mut frame = |total_connections, bytes_in| {
            let counters = Counters { total_connections, bytes_in, ..Counters::default() };
            let traffic = meter.read(Kind::Member.of(&id("m")), counters);
            meter.next_frame(meter.began + Duration::from_secs(2));
            [traffic.connections, traffic.bytes_in]
        };
        assert_eq!(frame(10, 1000), ["10", "1000 B"]);
        assert_eq!(frame(30, 1000 + (3 << 20)), ["10/s", "1.5 MiB/s"]);
        assert_eq!(frame(0, 0), ["0/s", "0 B/s"]);
    }
}
