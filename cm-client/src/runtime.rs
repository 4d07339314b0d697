//! The two ways to wait.
//!
//! Each call that waits is written once, as a future over a [`Runtime`]. [`Blocking`] sleeps inside
//! `poll`, so its futures finish at their first.

use std::{
    os::fd::{AsFd, BorrowedFd},
    time::{Duration, Instant},
};

use ibvrs_core::{Errno, Error, Result, readiness};
use parking_lot::{Condvar, Mutex};

/// When a wait ends at the latest.
#[derive(Clone, Copy)]
pub(crate) struct Deadline(Option<(Instant, Duration)>);

impl Deadline {
    pub const NEVER: Self = Self(None);

    pub fn after(timeout: Option<Duration>) -> Self {
        Self(timeout.and_then(|timeout| Some((Instant::now().checked_add(timeout)?, timeout))))
    }

    pub fn left(self) -> Option<Duration> {
        self.0.map(|(end, _)| end.saturating_duration_since(Instant::now()))
    }

    pub fn missed(self) -> Error {
        match self.0.map_or(Duration::ZERO, |(_, timeout)| timeout) {
            Duration::ZERO => Error::new(Errno::EAGAIN, "it would have to wait"),
            timeout => Error::new(Errno::ETIMEDOUT, format!("the timeout of {timeout:?} ran out")),
        }
    }
}

/// A descriptor, with what the runtime keeps to wait for it.
pub(crate) type Source<'a, R> = (BorrowedFd<'a>, &'a <R as Runtime>::Watch);

pub(crate) trait Runtime {
    type Watch;
    /// Lets one caller at a time wait for something. With two, one could take the wake-up that the
    /// other is about to sleep for.
    type Turn: Default;

    /// Wakes those that wait for something that another caller does.
    type Bell: Default;

    /// How long to poll a CQ before waiting for its event.
    const SPIN: Duration;

    /// A descriptor can have one watch at a time.
    fn watch(owner: impl AsFd + Send + Sync + 'static) -> Result<Self::Watch>;

    /// Waits until either source may have become readable. The caller has just found both empty.
    async fn readable(
        first: Source<'_, Self>,
        second: Option<Source<'_, Self>>,
        deadline: Deadline,
    ) -> Result<()>;

    /// Waits for the turn, which lasts until the result is dropped.
    async fn take(turn: &Self::Turn, deadline: Deadline) -> Result<impl Sized>;

    /// Waits until `is_due`. Whoever makes that true [rings](Self::ring) afterwards.
    async fn park(bell: &Self::Bell, is_due: impl Fn() -> bool, deadline: Deadline) -> Result<()>;

    fn ring(bell: &Self::Bell);
}

/// Waits by putting the thread to sleep. Its futures are run with [`ibvrs_core::block_on`].
pub(crate) struct Blocking;

impl Runtime for Blocking {
    type Watch = ();
    type Turn = Mutex<()>;
    type Bell = (Mutex<()>, Condvar);

    /// About what it costs to sleep and be woken.
    const SPIN: Duration = Duration::from_micros(20);

    fn watch(_: impl AsFd) -> Result<()> {
        Ok(())
    }

    async fn readable(
        first: Source<'_, Self>,
        second: Option<Source<'_, Self>>,
        deadline: Deadline,
    ) -> Result<()> {
        let left = deadline.left();
        if left == Some(Duration::ZERO) {
            return Err(deadline.missed());
        }
        readiness::wait([first.0, second.unwrap_or(first).0], left)
    }

    async fn take(turn: &Self::Turn, deadline: Deadline) -> Result<impl Sized> {
        match deadline.0 {
            Some((end, _)) => turn.try_lock_until(end).ok_or_else(|| deadline.missed()),
            None => Ok(turn.lock()),
        }
    }

    async fn park(bell: &Self::Bell, is_due: impl Fn() -> bool, deadline: Deadline) -> Result<()> {
        let (mut guard, is_early) = (bell.0.lock(), |(): &mut ()| !is_due());
        match deadline.0 {
            Some((end, _)) if bell.1.wait_while_until(&mut guard, is_early, end).timed_out() => {
                return Err(deadline.missed());
            }
            Some(_) => {}
            None => bell.1.wait_while(&mut guard, is_early),
        }
        Ok(())
    }

    fn ring(bell: &Self::Bell) {
        drop(bell.0.lock());
        bell.1.notify_all();
    }
}
