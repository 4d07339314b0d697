//! Keeps a poll a little behind a stream of messages.
//!
//! A receiver that has caught up reads the very cache line that the requester writes next. Each message
//! then waits for that line to come back, and the requester never gets ahead again. A short rest lets
//! messages gather, whose lines cross together. Messages that come singly are never delayed.

use std::time::{Duration, Instant};

/// How many messages in a row are taken for a stream.
const STREAM: usize = 6;
const REST: Duration = Duration::from_micros(1);

/// A time before which something is not worth trying.
#[derive(Default)]
pub struct Rest(Option<Instant>);

impl Rest {
    pub fn of(length: Duration) -> Self {
        Self(Instant::now().checked_add(length))
    }

    /// How much of it is left. Reads the clock only if there has been a rest.
    #[inline(always)]
    pub fn left(&mut self) -> Option<Duration> {
        let left = self.0?.checked_duration_since(Instant::now());
        self.0.take_if(|_| left.is_none());
        left
    }
}

#[derive(Default)]
pub struct Pace {
    rest: Rest,
    /// How many entries have been taken since the ring was last found empty.
    streak: usize,
}

impl Pace {
    /// Notes that a poll has taken so many entries, and whether those were all.
    #[inline(always)]
    pub fn note(&mut self, taken: usize, is_empty: bool) {
        self.streak += taken;
        if is_empty && std::mem::take(&mut self.streak) >= STREAM {
            self.rest = Rest::of(REST);
        }
    }

    /// Returns when a poll may look at the ring. It does not skip the look, since it must never miss a
    /// message whose requester has its completion.
    #[inline(always)]
    pub fn wait(&mut self) {
        while self.rest.left().is_some() {}
    }
}
