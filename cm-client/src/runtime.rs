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

    /// Lets several callers wait for the same descriptors, though only one of them can read each event.
    type Crowd: Default;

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

    /// Waits until `is_due`, which only the end of some caller's `listen` makes true. It runs its own, or
    /// leaves that to another, and returns the outcome of its own.
    async fn wait_among<T>(
        crowd: &Self::Crowd,
        is_due: impl Fn() -> bool,
        listen: impl Future<Output = Result<T>>,
        deadline: Deadline,
    ) -> Result<Option<T>>;
}

/// Waits by putting the thread to sleep. Its futures are run with [`ibvrs_core::block_on`].
pub(crate) struct Blocking;

impl Runtime for Blocking {
    type Watch = ();
    type Turn = Mutex<()>;
    /// Whether a thread listens. A second could sleep through an event that the first has read.
    type Crowd = (Mutex<bool>, Condvar);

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

    async fn wait_among<T>(
        (has_listener, changed): &Self::Crowd,
        is_due: impl Fn() -> bool,
        listen: impl Future<Output = Result<T>>,
        deadline: Deadline,
    ) -> Result<Option<T>> {
        {
            let (mut is_taken, must_wait) = (has_listener.lock(), |it: &mut bool| *it && !is_due());
            match deadline.0 {
                Some((end, _)) => _ = changed.wait_while_until(&mut is_taken, must_wait, end),
                None => changed.wait_while(&mut is_taken, must_wait),
            }
            if is_due() {
                return Ok(None);
            } else if std::mem::replace(&mut *is_taken, true) {
                return Err(deadline.missed());
            }
        }
        let heard = listen.await;
        *has_listener.lock() = false;
        changed.notify_all();
        heard.map(Some)
    }
}
