//! A socket's lock, and sleeping until the socket changes.
//!
//! A change has one of two sources. A completion raises an event on its armed CQ's channel, even if
//! another thread polls it first. Anything else, the taking of such an event included, is done under
//! the lock, and signals the [`Wakeup`] of each thread that sleeps. So no wake-up is lost, and a
//! thread that has its socket to itself signals nothing.

use std::{
    os::fd::{AsFd, AsRawFd, BorrowedFd},
    sync::{
        Arc, Mutex, MutexGuard, Weak,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

use ibvrs_core::{
    Doing, Errno, Error, EventFd, PerProcess, Result, cancellable_poll, cancellation_point, lock,
};
use libc::{POLLIN, pollfd};
use nix::sys::epoll::EpollFlags;

use super::{options::SPIN, readiness::Readiness};
use crate::verbs::Queues;

/// How long a call may wait.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Timeout {
    /// Not at all.
    Zero,
    /// Until then.
    Until(Instant),
    /// For as long as it takes.
    Never,
}

impl Timeout {
    /// For this long from now.
    pub fn of(time: Duration) -> Self {
        match time {
            Duration::ZERO => Self::Zero,
            _ => Instant::now().checked_add(time).map_or(Self::Never, Self::Until),
        }
    }

    fn left(self) -> Option<Duration> {
        match self {
            Self::Zero => Some(Duration::ZERO),
            Self::Until(deadline) => Some(deadline.saturating_duration_since(Instant::now())),
            Self::Never => None,
        }
    }

    pub(super) fn has_expired(self) -> bool {
        self.left() == Some(Duration::ZERO)
    }

    /// `poll`.
    pub(super) async fn poll(self, fds: &mut [pollfd]) -> Result<usize> {
        cancellation_point(|| cancellable_poll(fds, self.left())).await.doing("wait")
    }
}

/// Asks `poll` whether the descriptor is readable.
pub fn readable(fd: BorrowedFd<'_>) -> pollfd {
    pollfd { fd: fd.as_raw_fd(), events: POLLIN, revents: 0 }
}

/// The first moments of a wait, in which polling is quicker than sleeping.
#[derive(Default)]
pub struct Spin {
    until: Option<Instant>,
    over: bool,
}

impl Spin {
    pub fn goes_on(&mut self) -> bool {
        if !self.over {
            let now = Instant::now();
            self.over = now >= *self.until.get_or_insert(now + *SPIN);
        }
        !self.over
    }
}

/// What wakes one sleeping thread.
pub struct Wakeup {
    fd: EventFd,
    /// Written under the lock of a socket that has the wakeup, or when none has.
    signalled: AtomicBool,
}

impl Wakeup {
    fn spare() -> Result<MutexGuard<'static, Vec<Arc<Self>>>> {
        static SPARE: PerProcess<Mutex<Vec<Arc<Wakeup>>>> = PerProcess::new();
        SPARE.get_or_make(|| Ok(Mutex::default())).map(lock)
    }

    /// One that has not been signalled.
    pub fn take() -> Result<Arc<Self>> {
        // The program may have closed one that lay idle.
        while let Some(spare) = Self::spare()?.pop() {
            if spare.fd.is_open() {
                return Ok(spare);
            }
        }
        let fd = EventFd::new().doing("make a descriptor to sleep on")?;
        Ok(Arc::new(Self { fd, signalled: false.into() }))
    }

    /// Keeps it for the next sleep, once no socket has it. A cancelled thread's is just dropped.
    pub fn give_back(self: Arc<Self>) -> Result<()> {
        if self.signalled.swap(false, Relaxed) {
            self.fd.clear();
        }
        Self::spare().map(|mut spare| spare.push(self))
    }

    fn signal(&self) {
        if !self.signalled.swap(true, Relaxed) {
            self.fd.set(false);
        }
    }

    /// Waits until it is signalled. Unlike `poll`, this goes on after a handler with `SA_RESTART`.
    async fn wait(&self) -> Result<()> {
        cancellation_point(|| self.fd.wait()).await.doing("wait")
    }
}

impl AsFd for Wakeup {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.fd.as_fd()
    }
}

/// The wakeups of the threads that wait for something.
#[derive(Default)]
pub struct WaitQueue(Vec<Weak<Wakeup>>);

impl WaitQueue {
    pub fn add(&mut self, wakeup: &Arc<Wakeup>) {
        self.0.push(Arc::downgrade(wakeup));
    }

    pub fn remove(&mut self, wakeup: &Arc<Wakeup>) {
        self.0.retain(|other| other.strong_count() > 0 && other.as_ptr() != Arc::as_ptr(wakeup));
    }

    pub fn wake(&self) {
        self.0.iter().filter_map(Weak::upgrade).for_each(|wakeup| wakeup.signal());
    }
}

/// Queues, and the state of their CQ's completion event. Arming yields one event, and only for a
/// completion that comes later: see ibv_req_notify_cq(3).
pub struct CqNotifier<Q> {
    pub queues: Arc<Q>,
    /// An event has been asked for, and not taken.
    armed: bool,
    /// A thread waits in `take_event`.
    awaited: bool,
    taken: u64,
}

impl<Q: Queues> CqNotifier<Q> {
    pub fn new(queues: Q) -> Self {
        Self { queues: Arc::new(queues), armed: false, awaited: false, taken: 0 }
    }

    fn note_taken(&mut self) {
        (self.armed, self.awaited, self.taken) = (false, false, self.taken + 1);
    }
}

/// A completion channel that a thread is about to `poll`.
pub struct Watch<Q> {
    pub queues: Arc<Q>,
    taken: u64,
    fired: bool,
}

impl<Q> Watch<Q> {
    /// Takes `poll`'s answer about its channel.
    pub fn note(&mut self, answer: &pollfd) {
        self.fired = answer.revents & POLLIN != 0;
    }
}

/// The state of a socket.
pub trait Waitable {
    type Queues: Queues;
    /// Whether, while it has a CQ, every change that matters comes with a completion.
    const ONLY_COMPLETIONS: bool;

    /// Deals with the completions that have arrived.
    fn progress(&mut self);
    fn readiness(&self) -> Readiness;
    fn notifiers(&mut self) -> impl Iterator<Item = &mut CqNotifier<Self::Queues>>;
}

pub struct Monitor<S>(Mutex<Watched<S>>);

struct Watched<S> {
    state: S,
    waiters: WaitQueue,
}

impl<S: Waitable> Monitor<S> {
    pub fn new(state: S) -> Self {
        Self(Mutex::new(Watched { state, waiters: WaitQueue::default() }))
    }

    /// For what no waiter needs to know of.
    pub fn with<T>(&self, act: impl FnOnce(&mut S) -> T) -> T {
        act(&mut lock(&self.0).state)
    }

    pub fn change<T>(&self, change: impl FnOnce(&mut S) -> T) -> T {
        let mut watched = lock(&self.0);
        let outcome = change(&mut watched.state);
        watched.waiters.wake();
        outcome
    }

    /// Repeats `attempt` until it gives something. Once the timeout has expired, the error is `EAGAIN`.
    pub async fn wait<T>(
        &self,
        timeout: Timeout,
        mut attempt: impl FnMut(&mut S) -> Result<Option<T>>,
    ) -> Result<T> {
        let (simple, mut spin) =
            (S::ONLY_COMPLETIONS && timeout == Timeout::Never, Spin::default());
        loop {
            let next = {
                let watched = &mut *lock(&self.0);
                if let Some(done) = attempt(&mut watched.state)? {
                    return Ok(done);
                }
                watched.state.progress();
                if let Some(done) = attempt(&mut watched.state)? {
                    return Ok(done);
                } else if timeout.has_expired() {
                    return Err(Error::new(Errno::EAGAIN, "the rsocket is not ready"));
                }
                // What completed before an arming raises no event, so another look follows one.
                if watched.state.notifiers().next().is_some() && spin.goes_on() || watched.arm()? {
                    continue;
                }
                watched.plan_sleep(simple)?
            };
            match next {
                Sleep::OnEvent(queues) => {
                    let _reader = Reader(self);
                    cancellation_point(|| queues.take_event()).await?;
                }
                Sleep::OnBell(wakeup, mut watches) => {
                    let slept = match simple {
                        true => wakeup.wait().await,
                        false => poll_watches(&wakeup, &mut watches, timeout).await,
                    };
                    self.unwatch(&wakeup, &watches);
                    wakeup.give_back().and(slept)?;
                }
            }
        }
    }

    pub fn readiness(&self) -> Readiness {
        self.with(|state| {
            state.progress();
            state.readiness()
        })
    }

    /// Prepares to sleep. Whatever the status, [`unwatch`](Self::unwatch) must follow.
    pub fn watch(&self, wakeup: &Arc<Wakeup>) -> (Readiness, Vec<Watch<S::Queues>>) {
        let mut watched = lock(&self.0);
        let failed = if watched.arm().is_ok() { EpollFlags::empty() } else { EpollFlags::EPOLLERR };
        watched.state.progress();
        let status = watched.state.readiness();
        (Readiness { flags: status.flags | failed, ..status }, watched.add_waiter(wakeup))
    }

    pub fn unwatch(&self, wakeup: &Arc<Wakeup>, watches: &[Watch<S::Queues>]) {
        let Watched { state, waiters } = &mut *lock(&self.0);
        waiters.remove(wakeup);
        for notifier in state.notifiers() {
            let fired = watches.iter().any(|watch| {
                watch.fired
                    && Arc::ptr_eq(&watch.queues, &notifier.queues)
                    && watch.taken == notifier.taken
            });
            // If no other thread has taken the event or is about to, taking it cannot block.
            if fired && !notifier.awaited && notifier.queues.take_event().is_ok() {
                notifier.note_taken();
                waiters.wake();
            }
        }
    }
}

enum Sleep<Q> {
    /// The usual case, which takes one system call.
    OnEvent(Arc<Q>),
    OnBell(Arc<Wakeup>, Vec<Watch<Q>>),
}

/// The thread in `take_event`. If it leaves without the event, that counts as taken all the same:
/// arming once too often is harmless.
struct Reader<'a, S: Waitable>(&'a Monitor<S>);

impl<S: Waitable> Drop for Reader<'_, S> {
    fn drop(&mut self) {
        self.0.change(|state| state.notifiers().for_each(CqNotifier::note_taken));
    }
}

impl<S: Waitable> Watched<S> {
    fn plan_sleep(&mut self, simple: bool) -> Result<Sleep<S::Queues>> {
        if let Some(notifier) =
            self.state.notifiers().next().filter(|notifier| simple && !notifier.awaited)
        {
            notifier.awaited = true;
            return Ok(Sleep::OnEvent(notifier.queues.clone()));
        }
        let wakeup = Wakeup::take()?;
        let watches = self.add_waiter(&wakeup);
        Ok(Sleep::OnBell(wakeup, watches))
    }

    /// Returns whether any CQ needed it.
    fn arm(&mut self) -> Result<bool> {
        self.state.notifiers().filter(|notifier| !notifier.armed).try_fold(false, |_, notifier| {
            notifier.queues.arm()?;
            notifier.armed = true;
            Ok(true)
        })
    }

    fn add_waiter(&mut self, wakeup: &Arc<Wakeup>) -> Vec<Watch<S::Queues>> {
        self.waiters.add(wakeup);
        let watch = |notifier: &mut CqNotifier<S::Queues>| Watch {
            queues: notifier.queues.clone(),
            taken: notifier.taken,
            fired: false,
        };
        self.state.notifiers().map(watch).collect()
    }
}

async fn poll_watches<Q: Queues>(
    wakeup: &Wakeup,
    watches: &mut [Watch<Q>],
    timeout: Timeout,
) -> Result<()> {
    let channels = watches.iter().map(|watch| watch.queues.as_fd());
    let mut fds: Vec<_> = channels.chain([wakeup.as_fd()]).map(readable).collect();
    timeout.poll(&mut fds).await?;
    watches.iter_mut().zip(&fds).for_each(|(watch, fd)| watch.note(fd));
    Ok(())
}
