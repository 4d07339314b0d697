//! Completion queues.

mod channel;
mod completion;
mod failure;
#[allow(unsafe_code)]
mod reader;
#[allow(unsafe_code)]
mod scope;
mod shared;

use std::{
    fmt,
    os::fd::{AsFd, BorrowedFd},
    sync::Arc,
    time::{Duration, Instant},
};

use ibvrs_core::{CqSpec, readiness};

use self::reader::Reader;
pub(crate) use self::shared::{Abandoned, CqReservation, Shared};
pub use self::{
    channel::CompletionChannel,
    completion::{Completion, Operation},
    failure::Failure,
    scope::Scope,
};
use crate::{Buffer, Context, Error, QueueId, Result};

/// How long a wait polls before it sleeps, which is about what sleeping and waking cost.
const SPIN: Duration = Duration::from_micros(20);
/// How long a wait sleeps at a time where it cannot have the channel's events.
const NAP: Duration = Duration::from_micros(100);

/// The mark of a request that a future waits for. Those of scopes are below it.
pub(crate) const FUTURE: u32 = u32::MAX;

/// How to make a CQ. A number of entries converts to this.
#[derive(Clone, Debug)]
#[must_use]
#[doc(alias = "ibv_cq_init_attr_ex")]
pub struct CqOptions {
    entries: u32,
    channel: Option<CompletionChannel>,
    vector: u32,
    overcommit: bool,
    timestamps: bool,
}

impl CqOptions {
    /// A CQ for this many completions. One that overruns loses them, so a QP is refused unless there is
    /// room for the depths of all the queues that complete here. An SRQ counts once.
    pub fn new(entries: u32) -> Self {
        Self { entries, channel: None, vector: 0, overcommit: false, timestamps: false }
    }

    /// Takes queues of any depths, for a program that limits its requests itself. After an overrun,
    /// buffers come back only when their QPs are dropped, and a [scope](CompletionQueue::scope) may
    /// never end.
    pub fn overcommit(self) -> Self {
        Self { overcommit: true, ..self }
    }

    /// Has the device note [the time](Completion::timestamp) of each completion, which makes a poll slower.
    /// Not every device can.
    #[doc(alias = "IBV_WC_EX_WITH_COMPLETION_TIMESTAMP")]
    pub fn timestamps(self) -> Self {
        Self { timestamps: true, ..self }
    }

    /// Sends its events to a shared channel, instead of to one of its own.
    pub fn channel(self, channel: &CompletionChannel) -> Self {
        Self { channel: Some(channel.clone()), ..self }
    }

    /// The [interrupt vector](crate::Limits::vectors) of its events. The default is 0.
    #[doc(alias = "comp_vector")]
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
/// A request that was posted safely comes back once: an [unsignalled](crate::Request::unsignalled) one
/// only when a later one does. [`poll`](Self::poll) never
/// waits, and [`wait`](Self::wait) sleeps. An event loop watches the descriptor ([`AsFd`]), and does
/// this before it first sleeps, whenever that is readable, and after any wait or scope, which use events
/// up:
///
/// ```
/// # let mut cq = libibverbs_rs::shm::Fabric::private()?.open()?.create_cq(16)?;
/// cq.arm()?;
/// while let Some(completion) = cq.poll()? {
///     completion.check()?;
/// }
/// # Ok::<(), libibverbs_rs::Error>(())
/// ```
///
/// Dropping it drops the completions that it holds. Its QPs go on working.
#[doc(alias("ibv_cq", "ibv_destroy_cq"))]
pub struct CompletionQueue {
    reader: Reader,
    capacity: u32,
    shares_channel: bool,
    /// The id that a scope gives its requests. One that gives up on some changes it, so that no later
    /// one takes those for its own.
    scope_id: u32,
}

impl Context {
    /// Makes a completion queue, from a number of entries or from [`CqOptions`].
    #[doc(alias("ibv_create_cq", "ibv_create_cq_ex"))]
    pub fn create_cq(&self, options: impl Into<CqOptions>) -> Result<CompletionQueue> {
        let CqOptions { entries, channel, vector, overcommit, timestamps } = options.into();
        let (shares_channel, id) = (channel.is_some(), QueueId::new());
        let channel = channel.map_or_else(|| self.create_channel(), Ok)?;
        let options = ibvrs_core::CqOptions { timestamps, ..Default::default() };
        let spec =
            CqSpec { entries, channel: Some(channel.object()), vector, options, cookie: id.0 };
        let (object, capacity) = self.backend().create_cq(&spec).map_err(Error::of("create CQ"))?;
        let limit = (!overcommit).then_some(entries);
        let reader =
            Reader::new(Shared::new(self, (object, id), channel, limit, timestamps).into());
        Ok(CompletionQueue { reader, capacity, shares_channel, scope_id: 1 })
    }
}

impl CompletionQueue {
    /// Its name in events.
    pub fn id(&self) -> QueueId {
        self.shared().id
    }

    /// How many completions the device has made room for, which may be more than was asked.
    #[doc(alias = "cqe")]
    pub fn capacity(&self) -> u32 {
        self.capacity
    }

    /// Changes its number of entries. Not every device can.
    #[doc(alias = "ibv_resize_cq")]
    pub fn resize(&mut self, entries: u32) -> Result<()> {
        self.capacity = self.shared().resize(entries).map_err(Error::of("resize CQ"))?;
        Ok(())
    }

    /// Takes the next completion, if there is one now. An error is that of the CQ itself.
    #[inline(always)]
    #[doc(alias("ibv_poll_cq", "ibv_start_poll", "ibv_next_poll"))]
    pub fn poll(&mut self) -> Result<Option<Completion>> {
        self.reader.next(None)
    }

    /// As [`poll`](Self::poll), but the [unsignalled](crate::Request::unsignalled) requests before a
    /// completion have none of their own. They have succeeded, and their buffers are appended to `spare`
    /// in one step, oldest first.
    ///
    /// One that its queue has had to signal, or that a scope has polled, still has its completion.
    ///
    /// ```
    /// use libibverbs_rs::{Access, Rc, Request};
    /// # let context = libibverbs_rs::shm::Fabric::private()?.open()?;
    /// # let (pd, mut cq) = (context.create_pd()?, context.create_cq(64)?);
    /// # let mut qp = pd.create_qp::<Rc>(&cq)?;
    /// # qp.connect(&qp.endpoint())?;
    /// # let theirs = pd.allocate(8)?.expose(Access::WRITE)?;
    /// # let remote = theirs.remote();
    ///
    /// for _ in 0..3 {
    ///     qp.post(Request::write(pd.buffer(8)?, remote).unsignalled())?;
    /// }
    /// qp.post(Request::write(pd.buffer(8)?, remote))?;
    ///
    /// let mut spare = Vec::new();
    /// while spare.len() < 4 {
    ///     if let Some(last) = cq.poll_reclaiming(&mut spare)? {
    ///         spare.push(last.into_buffer()?);
    ///     }
    /// }
    /// # Ok::<(), libibverbs_rs::Error>(())
    /// ```
    #[inline(always)]
    pub fn poll_reclaiming(&mut self, spare: &mut Vec<Buffer>) -> Result<Option<Completion>> {
        self.reader.next(Some(spare))
    }

    /// Waits for the next completion. It polls for a few microseconds, and then sleeps on its channel.
    /// With a shared channel it leaves the events alone, and looks again every 100 µs.
    #[doc(alias = "ibv_get_cq_event")]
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
                readiness::wait([self.as_fd()], left).map_err(Error::of("wait for CQ"))?;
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
    #[doc(alias = "ibv_req_notify_cq")]
    pub fn arm(&mut self) -> Result<()> {
        self.arm_for(false)
    }

    /// As [`arm`](Self::arm), but only a failure or the receive of a
    /// [solicited](crate::Request::solicited) message raises the event.
    #[doc(alias = "ibv_req_notify_cq")]
    pub fn arm_solicited(&mut self) -> Result<()> {
        self.arm_for(true)
    }

    fn arm_for(&mut self, solicited_only: bool) -> Result<()> {
        while !self.shares_channel && self.shared().channel.try_next_event()?.is_some() {}
        self.shared().object.arm(solicited_only).map_err(Error::of("arm CQ"))
    }

    pub(crate) fn shared(&self) -> &Arc<Shared> {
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
