//! From single checks to a verdict on a member. Pure.

use crate::model::{MemberHealth, Monitor};

/// What one check found, in words.
#[derive(Debug, PartialEq, Eq)]
pub enum Outcome {
    Passed(String),
    Failed(String),
}

pub struct Verdict {
    down: bool,
    last_check: Option<String>,
    /// The checks in a row that have contradicted `down`.
    streak: u8,
}

impl Verdict {
    pub fn new(health: MemberHealth) -> Self {
        Self { down: health.down, last_check: health.last_check, streak: 0 }
    }

    /// Returns whether the verdict changed.
    pub fn record(&mut self, outcome: Outcome, monitor: &Monitor) -> bool {
        let (failed, words) = match outcome {
            Outcome::Passed(words) => (false, words),
            Outcome::Failed(words) => (true, words),
        };
        self.last_check = Some(words);
        self.streak = if failed == self.down { 0 } else { self.streak + 1 };
        let changes = failed != self.down && self.streak >= if self.down { monitor.rise } else { monitor.fall };
        if changes {
            (self.down, self.streak) = (failed, 0);
        }
        changes
    }

    pub fn health(&self) -> MemberHealth {
        MemberHealth { down: self.down, last_check: self.last_check.clone(), ..MemberHealth::default() }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::example;

    #[test]
    fn it_takes_unbroken_runs_of_separate_lengths_to_fall_and_to_rise() {
        let monitor = Monitor { rise: 2, fall: 3, ..example::tcp_monitor() };
        let mut verdict = Verdict::new(MemberHealth::default());
        let story = "--+---+-++-".chars().map(|check| {
            let outcome = if check == '+' { Outcome::Passed } else { Outcome::Failed };
            match (verdict.record(outcome(String::new()), &monitor), verdict.health().down) {
                (true, true) => 'D',
                (false, true) => 'd',
                (true, false) => 'U',
                (false, false) => 'u',
            }
        });
        assert_eq!(story.collect::<String>(), "uuuuuDdddUu");
    }
}
