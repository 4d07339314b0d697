//! The time that a thread gives to the costly checks: walking its stack, reading a buffer, and searching.
//!
//! A program that is not busy has them for every request. One that is has them for a sample, and keeps most of its speed.

use std::cell::Cell;

use crate::now;

/// They get one part in this of a thread's time.
const SHARE: u64 = 12;
/// How many nanoseconds a thread can save up, which is enough for a burst of some dozens of requests.
const SAVINGS: u64 = 1_000_000;
/// So many are free, however slow the machine is.
const FIRST: u32 = 64;
/// In debt, a thread that asks this often reads the clock only once in so many times.
const BUSY: u64 = 2_000;
const MOST_SKIPPED: u32 = 63;

#[derive(Clone, Copy)]
struct Account {
    /// When all that has been spent will have been earned.
    paid_at: u64,
    asked_at: u64,
    free: u32,
    skipped: u32,
}

thread_local! {
    static ACCOUNT: Cell<Account> = const { Cell::new(Account { paid_at: 0, asked_at: 0, free: FIRST, skipped: 0 }) };
    static TO_SKIP: Cell<u32> = const { Cell::new(0) };
}

/// The time from its making to its end is charged to the thread.
pub struct Spending(u64);

/// Begins a costly check, if the thread can afford one.
#[inline(always)]
pub fn spend() -> Option<Spending> {
    TO_SKIP.with(|left| match left.get() {
        0 => ask(left),
        count => {
            left.set(count - 1);
            None
        }
    })
}

#[inline(never)]
fn ask(to_skip: &Cell<u32>) -> Option<Spending> {
    let (mut account, time) = (ACCOUNT.get(), now());
    let may = account.free != 0 || account.paid_at < time + SAVINGS * SHARE;
    let is_busy = time - account.asked_at < BUSY * u64::from(account.skipped + 1);
    account.skipped = if is_busy && !may { (2 * account.skipped + 1).min(MOST_SKIPPED) } else { 0 };
    (account.asked_at, account.free) = (time, account.free.saturating_sub(1));
    to_skip.set(account.skipped);
    ACCOUNT.set(account);
    may.then(|| Spending(time))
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
