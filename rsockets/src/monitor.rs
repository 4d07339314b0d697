//! A socket's lock, and sleeping until the socket changes.
//!
//! A change has one of two sources. A completion raises an event on its armed CQ's channel, even if
//! another thread polls it first. Anything else, the taking of such an event included, is done under
//! the lock, and rings the bell of each thread that sleeps. So no wake-up is lost, and a thread that
//! has its socket to itself rings nothing.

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

use super::{options::SPIN, status::Status};
use crate::verbs::Queues;

/// How long a call may wait.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Patience {
    /// Not at all.
    None,
    /// Until then.
    Until(Instant),
    /// For as long as it takes.
    Endless,
}

impl Patience {
    /// For this long from now.
    pub fn of(time: Duration) -> Self {
        match time {
            Duration::ZERO => Self::None,
            _ => Instant::now().checked_add(time).map_or(Self::Endless, Self::Until),
        }
    }

    fn left(self) -> Option<Duration> {
        match self {
            Self::None => Some(Duration::ZERO),
            Self::Until(deadline) => Some(deadline.saturating_duration_since(Instant::now())),
            Self::Endless => None,
        }
    }

    pub(super) fn is_over(self) -> bool {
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
pub struct Bell {
    fd: EventFd,
    /// Written under the lock of a socket that has the bell, or when none has.
    rung: AtomicBool,
}

impl Bell {
    fn spare() -> Result<MutexGuard<'static, Vec<Arc<Self>>>> {
        static SPARE: PerProcess<Mutex<Vec<Arc<Bell>>>> = PerProcess::new();
        SPARE.get_or_make(|| Ok(Mutex::default())).map(lock)
    }

    /// A silent bell.
    pub fn take() -> Result<Arc<Self>> {
        // The program may have closed one that lay idle.
        while let Some(spare) = Self::spare()?.pop() {
            if spare.fd.is_open() {
                return Ok(spare);
            }
        }
        let fd = EventFd::new().doing("make a descriptor to sleep on")?;
        Ok(Arc::new(Self { fd, rung: false.into() }))
    }

    /// Keeps it for the next sleep, once no socket has it. A cancelled thread's is just dropped.
    pub fn give_back(self: Arc<Self>) -> Result<()> {
        if self.rung.swap(false, Relaxed) {
            self.fd.clear();
        }
        Self::spare().map(|mut spare| spare.push(self))
    }

    fn ring(&self) {
        if !self.rung.swap(true, Relaxed) {
            self.fd.set(false);
        }
    }

    /// Waits for it to ring. Unlike `poll`, this goes on after a handler with `SA_RESTART`.
    async fn hear(&self) -> Result<()> {
        cancellation_point(|| self.fd.wait()).await.doing("wait")
    }
}

impl AsFd for Bell {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.fd.as_fd()
    }
}

/// The bells of the threads that wait for something.
#[derive(Default)]
pub struct Sleepers(Vec<Weak<Bell>>);

impl Sleepers {
    pub fn add(&mut self, bell: &Arc<Bell>) {
        self.0.push(Arc::downgrade(bell));
    }

    pub fn remove(&mut self, bell: &Arc<Bell>) {
        self.0.retain(|other| other.strong_count() > 0 && other.as_ptr() != Arc::as_ptr(bell));
    }

    pub fn wake(&self) {
        self.0.iter().filter_map(Weak::upgrade).for_each(|bell| bell.ring());
    }
}

/// Queues, and the state of their one completion event.
pub struct Alarm<Q> {
    pub queues: Arc<Q>,
    /// An event has been asked for, and not taken.
    armed: bool,
    /// A thread waits in `take_event`.
    awaited: bool,
    taken: u64,
}

impl<Q: Queues> Alarm<Q> {
    pub fn new(queues: Q) -> Self {
        Self { queues: Arc::new(queues), armed: false, awaited: false, taken: 0 }
    }

    fn note_taken(&mut self) {
        (self.armed, self.awaited, self.taken) = (false, false, self.taken + 1);
    }
}

/// An alarm that a thread is about to `poll`.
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
    /// Whether, while it has an alarm, every change that matters comes with a completion.
    const ONLY_COMPLETIONS: bool;

    /// Deals with the completions that have arrived.
    fn progress(&mut self);
    fn status(&self) -> Status;
    fn alarms(&mut self) -> impl Iterator<Item = &mut Alarm<Self::Queues>>;
}

pub struct Monitor<S>(Mutex<Watched<S>>);

struct Watched<S> {
    state: S,
    sleepers: Sleepers,
}

impl<S: Waitable> Monitor<S> {
    pub fn new(state: S) -> Self {
        Self(Mutex::new(Watched { state, sleepers: Sleepers::default() }))
    }

    /// For what no sleeper needs to know of.
    pub fn with<T>(&self, act: impl FnOnce(&mut S) -> T) -> T {
        act(&mut lock(&self.0).state)
    }

    pub fn change<T>(&self, change: impl FnOnce(&mut S) -> T) -> T {
        let mut watched = lock(&self.0);
        let outcome = change(&mut watched.state);
        watched.sleepers.wake();
        outcome
    }

    /// Repeats `attempt` until it gives something. Out of patience, the error is `EAGAIN`.
    pub async fn wait<T>(
        &self,
        patience: Patience,
        mut attempt: impl FnMut(&mut S) -> Result<Option<T>>,
    ) -> Result<T> {
        let (simple, mut spin) =
            (S::ONLY_COMPLETIONS && patience == Patience::Endless, Spin::default());
        loop {
            let next = {
                let watched = &mut *lock(&self.0);
                if let Some(done) = attempt(&mut watched.state)? {
                    return Ok(done);
                }
                watched.state.progress();
                if let Some(done) = attempt(&mut watched.state)? {
                    return Ok(done);
                } else if patience.is_over() {
                    return Err(Error::new(Errno::EAGAIN, "the rsocket is not ready"));
                }
                // What completed before an arming raises no event, so another look follows one.
                if watched.state.alarms().next().is_some() && spin.goes_on() || watched.arm()? {
                    continue;
                }
                watched.plan_sleep(simple)?
            };
            match next {
                Sleep::OnEvent(queues) => {
                    let _reader = Reader(self);
                    cancellation_point(|| queues.take_event()).await?;
                }
                Sleep::OnBell(bell, mut watches) => {
                    let slept = match simple {
                        true => bell.hear().await,
                        false => poll_watches(&bell, &mut watches, patience).await,
                    };
                    self.unwatch(&bell, &watches);
                    bell.give_back().and(slept)?;
                }
            }
        }
    }

    pub fn status(&self) -> Status {
        self.with(|state| {
            state.progress();
            state.status()
        })
    }

    /// Prepares to sleep. Whatever the status, [`unwatch`](Self::unwatch) must follow.
    pub fn watch(&self, bell: &Arc<Bell>) -> (Status, Vec<Watch<S::Queues>>) {
        let mut watched = lock(&self.0);
        let failed = if watched.arm().is_ok() { EpollFlags::empty() } else { EpollFlags::EPOLLERR };
        watched.state.progress();
        let status = watched.state.status();
        (Status { flags: status.flags | failed, ..status }, watched.enrol(bell))
    }

    pub fn unwatch(&self, bell: &Arc<Bell>, watches: &[Watch<S::Queues>]) {
        let Watched { state, sleepers } = &mut *lock(&self.0);
        sleepers.remove(bell);
        for alarm in state.alarms() {
            let fired = watches.iter().any(|watch| {
                watch.fired
                    && Arc::ptr_eq(&watch.queues, &alarm.queues)
                    && watch.taken == alarm.taken
            });
            // If no other thread has taken the event or is about to, taking it cannot block.
            if fired && !alarm.awaited && alarm.queues.take_event().is_ok() {
                alarm.note_taken();
                sleepers.wake();
            }
        }
    }
}

enum Sleep<Q> {
    /// The usual case, which takes one system call.
    OnEvent(Arc<Q>),
    OnBell(Arc<Bell>, Vec<Watch<Q>>),
}

/// The thread in `take_event`. If it leaves without the event, that counts as taken all the same:
/// arming once too often is harmless.
struct Reader<'a, S: Waitable>(&'a Monitor<S>);

impl<S: Waitable> Drop for Reader<'_, S> {
    fn drop(&mut self) {
        self.0.change(|state| state.alarms().for_each(Alarm::note_taken));
    }
}

impl<S: Waitable> Watched<S> {
    fn plan_sleep(&mut self, simple: bool) -> Result<Sleep<S::Queues>> {
        if let Some(alarm) = self.state.alarms().next().filter(|alarm| simple && !alarm.awaited) {
            alarm.awaited = true;
            return Ok(Sleep::OnEvent(alarm.queues.clone()));
        }
        let bell = Bell::take()?;
        let watches = self.enrol(&bell);
        Ok(Sleep::OnBell(bell, watches))
    }

    /// Returns whether any alarm needed it.
    fn arm(&mut self) -> Result<bool> {
        self.state.alarms().filter(|alarm| !alarm.armed).try_fold(false, |_, alarm| {
            alarm.queues.arm()?;
            alarm.armed = true;
            Ok(true)
        })
    }

    fn enrol(&mut self, bell: &Arc<Bell>) -> Vec<Watch<S::Queues>> {
        self.sleepers.add(bell);
        let watch = |alarm: &mut Alarm<S::Queues>| Watch {
            queues: alarm.queues.clone(),
            taken: alarm.taken,
            fired: false,
        };
        self.state.alarms().map(watch).collect()
    }
}

async fn poll_watches<Q: Queues>(
    bell: &Bell,
    watches: &mut [Watch<Q>],
    patience: Patience,
) -> Result<()> {
    let channels = watches.iter().map(|watch| watch.queues.as_fd());
    let mut fds: Vec<_> = channels.chain([bell.as_fd()]).map(readable).collect();
    patience.poll(&mut fds).await?;
    watches.iter_mut().zip(&fds).for_each(|(watch, fd)| watch.note(fd));
    Ok(())
}
