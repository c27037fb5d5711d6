//! From single checks to a member's health. Pure.

use crate::model::{MemberHealth, Monitor};

/// What one check found, in words.
#[derive(Debug, PartialEq, Eq)]
pub enum CheckResult {
    Passed(String),
    Failed(String),
}

#[derive(Clone)]
pub struct Tally {
    pub health: MemberHealth,
    /// It has passed no check since it joined its pool.
    pub is_joining: bool,
    /// The checks in a row that have contradicted its health.
    streak: u8,
}

impl Tally {
    pub fn new(health: MemberHealth) -> Self {
        Self { is_joining: health.is_untried, health, streak: 0 }
    }

    pub fn untried() -> Self {
        Self::new(MemberHealth { down: true, is_untried: true, ..MemberHealth::default() })
    }

    /// What an earlier agent recorded of a member that it kept from traffic.
    pub fn remembered(has_failed: bool, is_joining: bool) -> Self {
        let health = MemberHealth { down: true, is_untried: !has_failed, ..MemberHealth::default() };
        Self { health, is_joining, streak: 0 }
    }

    /// Returns whether the member went down, came up or had its first verdict.
    pub fn record(&mut self, outcome: CheckResult, monitor: &Monitor) -> bool {
        let (failed, words) = match outcome {
            CheckResult::Passed(words) => (false, words),
            CheckResult::Failed(words) => (true, words),
        };
        self.health.last_check = Some(words);
        self.streak = if failed == self.health.down { 0 } else { self.streak + 1 };
        let needed = match (self.is_joining, self.health.down) {
            (true, _) => 1,
            (false, true) => monitor.rise,
            (false, false) => monitor.fall,
        };
        let changes = failed != self.health.down && self.streak >= needed;
        if changes {
            (self.health.down, self.streak, self.is_joining) = (failed, 0, false);
        }
        std::mem::take(&mut self.health.is_untried) || changes
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::example;

    /// A capital letter is a change.
    fn story(mut tally: Tally, checks: &str) -> String {
        let monitor = Monitor { rise: 2, fall: 3, ..example::tcp_monitor() };
        let letter = |check| {
            let outcome = if check == '+' { CheckResult::Passed } else { CheckResult::Failed };
            match (tally.record(outcome(String::new()), &monitor), tally.health.down) {
                (true, true) => 'D',
                (false, true) => 'd',
                (true, false) => 'U',
                (false, false) => 'u',
            }
        };
        checks.chars().map(letter).collect()
    }

    #[test]
    fn it_takes_unbroken_runs_of_separate_lengths_to_fall_and_to_rise() {
        assert_eq!(story(Tally::new(MemberHealth::default()), "--+---+-++-"), "uuuuuDdddUu");
    }

    #[test]
    fn one_pass_lets_in_a_member_that_has_never_passed() {
        assert_eq!(story(Tally::untried(), "+"), "U");
        assert_eq!(story(Tally::untried(), "--+---++"), "DdUuuDdU");
        assert_eq!(story(Tally::remembered(true, true), "+"), "U");
    }
}
