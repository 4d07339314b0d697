//! Completion channels.

use std::{
    fmt,
    os::fd::{AsFd, BorrowedFd},
    sync::Arc,
};

use ibvrs_core::readiness;

use crate::{Context, Error, QueueId, Result, backend};

/// One descriptor ([`AsFd`]) for the events of many CQs. It is readable once a CQ that was
/// [armed](crate::CompletionQueue::arm) has a completion. Clones share it.
///
/// Only a program that wants to share one makes a channel: a CQ has its own by default.
#[derive(Clone)]
#[doc(alias("ibv_comp_channel", "ibv_destroy_comp_channel"))]
pub struct CompletionChannel(Arc<Shared>);

struct Shared {
    object: Box<dyn backend::Channel>,
    context: Context,
}

impl Context {
    /// Makes a channel for CQs to [share](crate::CqOptions::channel).
    #[doc(alias = "ibv_create_comp_channel")]
    pub fn create_channel(&self) -> Result<CompletionChannel> {
        let object = self.backend().create_channel().map_err(Error::of("create channel"))?;
        readiness::never_block(object.fd()).map_err(Error::of("create channel"))?;
        Ok(CompletionChannel(Arc::new(Shared { object, context: self.clone() })))
    }
}

impl CompletionChannel {
    /// Waits for an event, which needs no acknowledgement, and returns the id of its CQ.
    #[doc(alias("ibv_get_cq_event", "ibv_ack_cq_events"))]
    pub fn next_event(&self) -> Result<QueueId> {
        loop {
            if let Some(id) = self.try_next_event()? {
                return Ok(id);
            }
            readiness::wait([self.as_fd()], None).map_err(Error::of("read channel"))?;
        }
    }

    /// Takes the next event, if there is one now.
    #[doc(alias = "ibv_get_cq_event")]
    pub fn try_next_event(&self) -> Result<Option<QueueId>> {
        readiness::if_ready(self.0.object.event().map(QueueId)).map_err(Error::of("read channel"))
    }

    #[expect(clippy::borrowed_box, reason = "a `CqSpec` takes a sized channel")]
    pub(super) fn object(&self) -> &Box<dyn backend::Channel> {
        &self.0.object
    }
}

impl AsFd for CompletionChannel {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.object.fd()
    }
}

impl fmt::Debug for CompletionChannel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("CompletionChannel").field(&self.0.context).finish()
    }
}
