//! The time that a thread gives to the costly checks: walking its stack, reading a buffer, and searching.
//!
//! A program that is not busy has them for every request. One that is has them for a sample, and keeps most of its speed.

use std::cell::Cell;

use crate::now;

/// They get one part in this of a thread's time.
const SHARE: u64 = 20;
/// How many nanoseconds a thread can save up, which is enough for a burst of some dozens of requests.
const SAVINGS: u64 = 1_000_000;
/// So many are free, however slow the machine is.
const FIRST: u32 = 64;
/// A queue that asks this often, in nanoseconds, reads the clock only once in so many times.
const BUSY: u64 = 2_000;
const MOST_SKIPPED: u32 = 127;

#[derive(Clone, Copy)]
struct Account {
    /// When all that has been spent will have been earned.
    paid_at: u64,
    free: u32,
}

thread_local!(static ACCOUNT: Cell<Account> = const { Cell::new(Account { paid_at: 0, free: FIRST }) });

/// The time from its making to its end is charged to the thread.
pub struct Spending(u64);

/// Begins a costly check, if the thread can afford one.
pub fn spend() -> Option<Spending> {
    spend_at(now())
}

fn spend_at(time: u64) -> Option<Spending> {
    let account = ACCOUNT.get();
    ACCOUNT.set(Account { free: account.free.saturating_sub(1), ..account });
    (account.free != 0 || account.paid_at < time + SAVINGS * SHARE).then(|| Spending(time))
}

/// [`spend`], for a queue that may ask millions of times a second.
#[derive(Default)]
pub struct Sampler {
    asked_at: u64,
    skipped: u32,
    to_skip: u32,
}

impl Sampler {
    #[inline(always)]
    pub fn spend(&mut self) -> Option<Spending> {
        self.to_skip = match self.to_skip {
            0 => return self.ask(),
            left => left - 1,
        };
        None
    }

    #[inline(never)]
    fn ask(&mut self) -> Option<Spending> {
        let time = now();
        let (spending, is_busy) =
            (spend_at(time), time - self.asked_at < BUSY * u64::from(self.skipped + 1));
        self.skipped = if is_busy && spending.is_none() {
            (2 * self.skipped + 1).min(MOST_SKIPPED)
        } else {
            0
        };
        (self.asked_at, self.to_skip) = (time, self.skipped);
        spending
    }
}

/// Begins one that must be done.
pub fn overspend() -> Spending {
    Spending(now())
}

impl Drop for Spending {
    fn drop(&mut self) {
        let (account, time) = (ACCOUNT.get(), now());
        // A thread that was stopped or descheduled meanwhile does not pay for that for long.
        let cost = (time - self.0).min(SAVINGS);
        ACCOUNT.set(Account { paid_at: account.paid_at.max(time) + cost * SHARE, ..account });
    }
}
