//! Waiting for a condition.

use std::fmt::Debug;
use std::thread::sleep;
use std::time::{Duration, Instant};

/// How long anything may take on a slow and busy machine. Only a failing test waits this long.
pub const PATIENCE: Duration = Duration::from_secs(60);

/// Calls `attempt` until it succeeds. If it never does, the test fails with the last error.
#[track_caller]
pub fn eventually<T, E: Debug>(what: &str, mut attempt: impl FnMut() -> Result<T, E>) -> T {
    let deadline = Instant::now() + PATIENCE;
    let mut pause = Duration::from_millis(5);
    loop {
        match attempt() {
            Ok(value) => return value,
            Err(last) => assert!(Instant::now() < deadline, "gave up waiting for {what}; last seen: {last:?}"),
        }
        sleep(pause);
        pause = (pause * 3 / 2).min(Duration::from_millis(100));
    }
}

#[track_caller]
pub fn wait_for(what: &str, mut is_true: impl FnMut() -> bool) {
    eventually(what, || is_true().then_some(()).ok_or(false));
}

/// Waits until `observe` gives `expected`.
#[track_caller]
pub fn wait_for_eq<T: Debug + PartialEq<U>, U: Debug>(what: &str, mut observe: impl FnMut() -> T, expected: U) {
    eventually(&format!("{what} to be {expected:?}"), || {
        let seen = observe();
        if seen == expected { Ok(()) } else { Err(seen) }
    });
}
