//! Event channels.

use std::{
    collections::BTreeMap,
    os::fd::{AsFd, AsRawFd, BorrowedFd},
    sync::{Arc, Mutex, Weak},
};

use ibvrs_abi::{kernel::ucma::rdma_ucm_event_resp, rdmacm::*};
use ibvrs_core::{Cookie, Result, cancellation_point, lock};

use crate::{Event, Id, PublicId, transport::Transport, verbs::Device};

/// Where the events of some ids arrive. Its descriptor is readable while there is one.
#[repr(C)]
pub struct Channel<F: PublicId> {
    /// First, so that C can hold a pointer to the channel.
    c: rdma_event_channel,
    pub(crate) transport: Box<dyn Transport>,
    /// An event names its id, or one of the id's groups, by a cookie that is never used again.
    ids: Mutex<BTreeMap<Cookie, Weak<Id<F>>>>,
    /// Last, since it keeps shm0's folder in place for the transport.
    pub(crate) registry: Registry<F>,
}

type Registry<F> = <<F as PublicId>::Device as Device>::Registry;

impl<F: PublicId> Channel<F> {
    /// Opens a channel for the process's devices.
    pub fn open() -> Result<Arc<Self>> {
        Self::open_for(Default::default())
    }

    /// Opens a channel for these devices.
    pub fn open_for(registry: Registry<F>) -> Result<Arc<Self>> {
        let transport = F::Device::transport_kind(&registry)?.open()?;
        let c = rdma_event_channel { fd: transport.as_fd().as_raw_fd() };
        Ok(Arc::new(Self { c, transport, ids: Mutex::default(), registry }))
    }

    /// Opens another channel for the same devices.
    pub fn sibling(&self) -> Result<Arc<Self>> {
        Self::open_for(self.registry.clone())
    }

    /// Waits for an event, unless the descriptor is `O_NONBLOCK`.
    pub async fn next_event(self: &Arc<Self>) -> Result<Event<F>> {
        loop {
            if let Some(event) =
                self.process_event(&cancellation_point(|| self.transport.next_event()).await?)?
            {
                return Ok(event);
            }
        }
    }

    fn process_event(self: &Arc<Self>, raw: &rdma_ucm_event_resp) -> Result<Option<Event<F>>> {
        let id = lock(&self.ids).get(&raw.uid).and_then(Weak::upgrade);
        if id.is_none() && rdma_cm_event_type(raw.event) == RDMA_CM_EVENT_CONNECT_REQUEST {
            // The listener is gone, and this rejects the request.
            let _ = self.transport.destroy(raw.id);
        }
        id.map_or(Ok(None), |id| id.process_event(self, raw))
    }

    /// Ends the ids that are still on the channel, as closing its descriptor would.
    pub fn end_ids(&self) {
        let ids = std::mem::take(&mut *lock(&self.ids));
        ids.values().filter_map(Weak::upgrade).for_each(|id| _ = id.end());
    }

    pub(crate) fn register(&self, cookie: Cookie, id: &Arc<Id<F>>) {
        lock(&self.ids).insert(cookie, Arc::downgrade(id));
    }

    pub(crate) fn unregister(&self, cookie: Cookie) {
        lock(&self.ids).remove(&cookie);
    }
}

impl<F: PublicId> AsFd for Channel<F> {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.transport.as_fd()
    }
}
