//! Keeps a poll a little behind a stream of messages.
//!
//! A receiver that has caught up reads the very cache line that the sender writes next. Each message
//! then waits for that line to come back, and the sender never gets ahead again. A short rest lets
//! messages gather, whose lines cross together. Messages that come singly are never delayed.

use std::time::{Duration, Instant};

/// How many messages of one QP, found at once, are taken for a stream.
const STREAM: usize = 6;
const REST: Duration = Duration::from_micros(1);

/// A time before which something is not worth trying.
#[derive(Default)]
pub struct Rest(Option<Instant>);

impl Rest {
    pub fn of(length: Duration) -> Self {
        Self(Some(Instant::now() + length))
    }

    /// Reads the clock only if there has been a rest.
    #[inline(always)]
    pub fn is_over(&mut self) -> bool {
        self.0.take_if(|end| Instant::now() >= *end);
        self.0.is_none()
    }
}

#[derive(Default)]
pub struct Pace(Rest);

impl Pace {
    /// Notes that a harvest has found so many messages of one QP.
    #[inline(always)]
    pub fn note(&mut self, found: usize) {
        if found >= STREAM {
            self.0 = Rest::of(REST);
        }
    }

    /// Whether a poll is to harvest. One that is not full without it waits until it is, so
    /// that it never misses a message whose sender has its completion.
    #[inline(always)]
    pub fn is_due(&mut self, has_enough: bool) -> bool {
        while !self.0.is_over() {
            if has_enough {
                return false;
            }
        }
        true
    }
}
