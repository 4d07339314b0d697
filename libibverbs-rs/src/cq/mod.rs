//! Completion queues.

mod channel;
mod completion;
mod failure;
#[allow(unsafe_code)]
pub(crate) mod reader;
#[allow(unsafe_code)]
mod scope;

use std::{
    collections::VecDeque,
    fmt,
    os::fd::{AsFd, BorrowedFd},
    sync::Arc,
    time::{Duration, Instant},
};

use ibvrs_core::CqSpec;

use self::reader::Reader;
pub use self::{
    channel::CompletionChannel,
    completion::{Completion, Operation},
    failure::Failure,
    scope::Scope,
};
use crate::{Context, Error, QueueId, Result, descriptor};

/// How long a wait polls before it sleeps, which is about what sleeping and waking cost.
const SPIN: Duration = Duration::from_micros(20);
/// How long a wait sleeps at a time where it cannot have the channel's events.
const NAP: Duration = Duration::from_micros(100);

/// How to make a CQ. A number of entries converts to this.
#[derive(Clone, Debug)]
#[must_use]
pub struct CqOptions {
    entries: u32,
    channel: Option<CompletionChannel>,
    vector: u32,
}

impl CqOptions {
    /// A CQ for at least this many completions. It fails for good if more arrive than it holds, so
    /// give it the sum of the depths of its queues.
    pub fn new(entries: u32) -> Self {
        Self { entries, channel: None, vector: 0 }
    }

    /// Sends its events to a shared channel, instead of to one of its own.
    pub fn channel(self, channel: &CompletionChannel) -> Self {
        Self { channel: Some(channel.clone()), ..self }
    }

    /// The [interrupt vector](crate::Limits::vectors) of its events. The default is 0.
    pub fn vector(self, vector: u32) -> Self {
        Self { vector, ..self }
    }
}

impl From<u32> for CqOptions {
    fn from(entries: u32) -> Self {
        Self::new(entries)
    }
}

/// Where finished requests come back, with their buffers.
///
/// Every request that was posted safely comes back exactly once. [`poll`](Self::poll) never
/// waits, and [`wait`](Self::wait) sleeps. An event loop watches the descriptor ([`AsFd`]), and does
/// this before it first sleeps and whenever that is readable:
///
/// ```
/// # let mut cq = libibverbs_rs::shm::Fabric::private()?.open()?.create_cq(16)?;
/// cq.arm()?;
/// while let Some(completion) = cq.poll()? {
///     completion.check()?;
/// }
/// # Ok::<(), libibverbs_rs::Error>(())
/// ```
pub struct CompletionQueue {
    /// What a scope has polled, and is not its own.
    backlog: VecDeque<Completion>,
    reader: Reader,
    capacity: u32,
    shares_channel: bool,
    /// Why a scope had to give up on its completions, which a later one could take for its own.
    fault: Option<Error>,
}

impl Context {
    /// Makes a completion queue, from a number of entries or from [`CqOptions`].
    pub fn create_cq(&self, options: impl Into<CqOptions>) -> Result<CompletionQueue> {
        let CqOptions { entries, channel, vector } = options.into();
        let (shares_channel, id) = (channel.is_some(), QueueId::new());
        let channel = channel.map_or_else(|| self.create_channel(), Ok)?;
        let (object, cookie) = (Some(channel.object()), id.0);
        let spec = CqSpec { entries, channel: object, vector, ignore_overrun: false, cookie };
        let (object, capacity) = self.backend().create_cq(&spec).map_err(Error::of("create CQ"))?;
        let (backlog, reader) = (VecDeque::new(), Reader::new(object, id, channel));
        Ok(CompletionQueue { backlog, reader, capacity, shares_channel, fault: None })
    }
}

impl CompletionQueue {
    /// Its name in events.
    pub fn id(&self) -> QueueId {
        self.shared().id
    }

    /// How many completions it holds.
    pub fn capacity(&self) -> u32 {
        self.capacity
    }

    /// Makes it hold at least `entries`.
    pub fn resize(&mut self, entries: u32) -> Result<()> {
        self.capacity = self.shared().object.resize(entries).map_err(Error::of("resize CQ"))?;
        Ok(())
    }

    /// Takes the next completion, if there is one now. An error is that of the CQ itself.
    #[inline(always)]
    pub fn poll(&mut self) -> Result<Option<Completion>> {
        if !self.backlog.is_empty() {
            std::hint::cold_path();
            return Ok(self.backlog.pop_front());
        }
        self.poll_device()
    }

    #[inline(always)]
    fn poll_device(&mut self) -> Result<Option<Completion>> {
        self.reader.next().map_err(Error::of("poll CQ"))
    }

    /// Waits for the next completion. It polls for a few microseconds, and then sleeps on its channel.
    /// With a shared channel it leaves the events alone, and looks again every 100 µs.
    pub fn wait(&mut self) -> Result<Completion> {
        loop {
            if let Some(completion) = self.wait_until(None, Self::poll)? {
                return Ok(completion);
            }
        }
    }

    /// As [`wait`](Self::wait), but returns `None` once the time is up.
    pub fn wait_timeout(&mut self, time: Duration) -> Result<Option<Completion>> {
        self.wait_until(Instant::now().checked_add(time), Self::poll)
    }

    fn wait_until(
        &mut self,
        deadline: Option<Instant>,
        poll: impl Fn(&mut Self) -> Result<Option<Completion>>,
    ) -> Result<Option<Completion>> {
        let (mut start, mut is_armed) = (None, false);
        loop {
            if let Some(completion) = poll(self)? {
                return Ok(Some(completion));
            }
            let now = Instant::now();
            let left = deadline.map(|deadline| deadline.saturating_duration_since(now));
            if left.is_some_and(|left| left.is_zero()) {
                return Ok(None);
            } else if now - *start.get_or_insert(now) < SPIN {
                std::hint::spin_loop();
            } else if self.shares_channel {
                std::thread::sleep(left.map_or(NAP, |left| left.min(NAP)));
            } else if std::mem::take(&mut is_armed) {
                descriptor::wait(self.as_fd(), left).map_err(Error::of("wait for CQ"))?;
            } else {
                self.arm()?;
                is_armed = true;
            }
        }
    }

    /// Asks for one event, at the next completion that arrives. Those that are in the queue raise
    /// none, so poll until there are no more before sleeping.
    ///
    /// If the channel is the CQ's own, this reads its earlier events too.
    pub fn arm(&mut self) -> Result<()> {
        self.arm_for(false)
    }

    /// As [`arm`](Self::arm), but only a failure or the receive of a
    /// [solicited](crate::Request::solicited) message raises the event.
    pub fn arm_solicited(&mut self) -> Result<()> {
        self.arm_for(true)
    }

    fn arm_for(&mut self, solicited_only: bool) -> Result<()> {
        while !self.shares_channel && self.shared().channel.try_next_event()?.is_some() {}
        self.shared().object.arm(solicited_only).map_err(Error::of("arm CQ"))
    }

    pub(crate) fn shared(&self) -> &Arc<reader::Shared> {
        &self.reader.shared
    }

    #[cfg(feature = "tokio")]
    pub(crate) fn shares_channel(&self) -> bool {
        self.shares_channel
    }
}

/// The descriptor of its channel.
impl AsFd for CompletionQueue {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.shared().channel.as_fd()
    }
}

impl fmt::Debug for CompletionQueue {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut fields = f.debug_struct("CompletionQueue");
        fields.field("id", &self.id()).field("capacity", &self.capacity).finish_non_exhaustive()
    }
}
