//! Waiting for what announces itself in no other way.

use std::thread;
use std::time::{Duration, Instant};

/// Repeats `attempt` until it gives a value, and fails after a minute. `what` is the awaited state.
#[track_caller]
pub fn eventually<T>(what: &str, mut attempt: impl FnMut() -> Option<T>) -> T {
    let deadline = Instant::now() + Duration::from_secs(60);
    loop {
        if let Some(result) = attempt() {
            return result;
        }
        assert!(Instant::now() < deadline, "timed out waiting until {what}");
        thread::sleep(Duration::from_millis(20));
    }
}
