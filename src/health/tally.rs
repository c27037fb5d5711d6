//! From single checks to a member's health. Pure.

use crate::model::{MemberHealth, Monitor};

/// What one check found, in words.
#[derive(Debug, PartialEq, Eq)]
pub enum CheckResult {
    Passed(String),
    Failed(String),
}

pub struct Tally {
    pub health: MemberHealth,
    /// The checks in a row that have contradicted it.
    streak: u8,
}

impl Tally {
    pub fn new(health: MemberHealth) -> Self {
        Self { health, streak: 0 }
    }

    /// Returns whether the member went down or came back.
    pub fn record(&mut self, outcome: CheckResult, monitor: &Monitor) -> bool {
        let (failed, words) = match outcome {
            CheckResult::Passed(words) => (false, words),
            CheckResult::Failed(words) => (true, words),
        };
        self.health.last_check = Some(words);
        self.streak = if failed == self.health.down { 0 } else { self.streak + 1 };
        let changes =
            failed != self.health.down && self.streak >= if self.health.down { monitor.rise } else { monitor.fall };
        if changes {
            (self.health.down, self.streak) = (failed, 0);
        }
        changes
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::example;

    #[test]
    fn it_takes_unbroken_runs_of_separate_lengths_to_fall_and_to_rise() {
        let monitor = Monitor { rise: 2, fall: 3, ..example::tcp_monitor() };
        let mut tally = Tally::new(MemberHealth::default());
        let story = "--+---+-++-".chars().map(|check| {
            let outcome = if check == '+' { CheckResult::Passed } else { CheckResult::Failed };
            match (tally.record(outcome(String::new()), &monitor), tally.health.clone().down) {
                (true, true) => 'D',
                (false, true) => 'd',
                (true, false) => 'U',
                (false, false) => 'u',
            }
        });
        assert_eq!(story.collect::<String>(), "uuuuuDdddUu");
    }
}
