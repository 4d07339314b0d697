//! Waiting for another thread that will not say when it has finished.

use std::{
    hint::spin_loop,
    thread,
    time::{Duration, Instant},
};

use ibvrs_core::uncancellable;

/// Most of what is waited for takes less, if its thread has a processor.
const SPIN: Duration = Duration::from_micros(10);
const SLEEPS: [Duration; 2] = [Duration::from_micros(20), Duration::from_millis(10)];

/// Spins at first, and then sleeps. It does not yield: beside programs that poll, a thread that
/// yields loses a whole time slice, and one that sleeps gets the processor back when it wakes.
#[derive(Default)]
pub struct Backoff {
    since: Option<Instant>,
}

impl Backoff {
    /// How long ago the first pause was.
    pub fn waited(&self) -> Duration {
        self.since.map_or(Duration::ZERO, |since| since.elapsed())
    }

    /// Whether the other thread has taken so long that it may not be running.
    pub fn is_overdue(&self) -> bool {
        self.waited() > 10 * SPIN
    }

    /// Waits a little, and the longer the longer it has waited.
    pub fn pause(&mut self) {
        match self.since.get_or_insert_with(Instant::now).elapsed() {
            waited if waited < SPIN => (0..8).for_each(|_| spin_loop()),
            waited => uncancellable(|| thread::sleep((waited / 64).clamp(SLEEPS[0], SLEEPS[1]))),
        }
    }

    /// Spins until `done`, for a few microseconds at most. Returns whether it is.
    pub fn spin_until(done: impl Fn() -> bool) -> bool {
        let start = Instant::now();
        while !done() {
            if start.elapsed() > SPIN {
                return false;
            }
            spin_loop();
        }
        true
    }
}
