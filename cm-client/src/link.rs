//! The manager's side of a connection.

use std::{
    fmt,
    net::SocketAddr,
    os::fd::{AsFd, BorrowedFd},
    sync::Mutex,
};

use ibvrs_abi::rdmacm::*;
use ibvrs_core::{Errno, block_on, lock};

use crate::{
    Error, Result,
    id::Id,
    runtime::{Blocking, Deadline, Runtime},
};

/// What keeps a QP of your own connected, and tells what becomes of the connection. Dropping it
/// disconnects. It does not keep the QP alive: dropping that shuts the peer out at once, and dropping
/// the link then tells the peer so.
///
/// Its descriptor ([`AsFd`]) is readable while there is an [event](Self::try_next_event). The QP
/// learns that the peer has gone only when that event is read, so wait for this descriptor together
/// with the CQ's. With the feature `tokio`, an `AsyncLink` does that.
///
/// The QP has the timers, the retries, the read depth, the service level and the traffic class that its
/// [`PathOptions`](libibverbs_rs::PathOptions) set, for what it sends. The manager chooses the rest, and
/// by default a send that finds no receive is repeated for ever. iWARP has only the traffic class, and
/// only at the end that connects.
///
/// ```
/// use cm_client::{Event, Listener, Options, Route};
/// use libibverbs_rs::{Rc, Request};
///
/// # let options = Options::new().context(&libibverbs_rs::shm::Fabric::private()?.open()?);
/// let listener = Listener::bind_with("127.0.0.1:0", &options)?;
/// let route = Route::resolve_with(listener.local_addr(), &options)?;
/// let client = std::thread::spawn(move || {
///     let (pd, mut cq) = (route.context().create_pd()?, route.context().create_cq(32)?);
///     let mut qp = pd.create_qp::<Rc>(&cq)?;
///     let _link = route.connect(&qp, &[])?;
///     qp.post(Request::send(b"hello"))?;
///     cq.wait()?.check()?;
///     Ok::<(), cm_client::Error>(())
/// });
///
/// let request = listener.next_request()?;
/// let (pd, mut cq) = (request.context().create_pd()?, request.context().create_cq(32)?);
/// let mut qp = pd.create_qp::<Rc>(&cq)?;
/// qp.receive(0, pd.buffer(64)?)?;
/// let mut link = request.accept_qp(&qp, &[])?;
///
/// assert_eq!(link.next_event()?, Event::Established);
/// assert_eq!(link.next_event()?, Event::Disconnected);
/// assert_eq!(&cq.wait()?.into_buffer()?[..], b"hello");
/// # client.join().unwrap()?;
/// # Ok::<(), cm_client::Error>(())
/// ```
#[doc(alias("rdma_cm_id", "rdma_destroy_id"))]
pub struct Link {
    pub(crate) id: Id,
    /// Held while an event is read and acted on, so that events take effect in their order.
    state: Mutex<State>,
    private_data: Box<[u8]>,
}

struct State {
    stage: Stage,
    /// This end has disconnected.
    closed: bool,
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Stage {
    /// The peer has yet to confirm the reply.
    Accepted,
    Established,
    Ended,
    Removed,
}

/// What has become of a [`Link`]. It needs no acknowledgement.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
#[doc(alias("rdma_cm_event", "rdma_cm_event_type"))]
pub enum Event {
    /// The peer is ready to receive. Only the accepting end gets this.
    Established,
    /// Either end has disconnected, or the peer has died or given up. The QP is now in the error
    /// state, so its requests come back flushed. This is the last event.
    Disconnected,
    /// The device is being removed, which may wait until all that was made from it is dropped. The
    /// QP is in the error state if the device still answers. This is the last event.
    DeviceRemoved,
    /// The interface of the local address has a new hardware address, as after a bond's failover.
    /// The connection may no longer work.
    AddressChanged,
}

impl Link {
    pub(crate) fn new(id: Id, private_data: Box<[u8]>, stage: Stage) -> Self {
        Self { id, state: Mutex::new(State { stage, closed: false }), private_data }
    }

    /// The [private data](crate#private-data) of the peer's request, or of its reply.
    pub fn private_data(&self) -> &[u8] {
        &self.private_data
    }

    /// This end's address.
    #[doc(alias = "rdma_get_local_addr")]
    pub fn local_addr(&self) -> SocketAddr {
        self.id.addresses()[0]
    }

    /// The peer's.
    #[doc(alias = "rdma_get_peer_addr")]
    pub fn peer_addr(&self) -> SocketAddr {
        self.id.addresses()[1]
    }

    /// Waits for the next event. After the last, the error is of the kind
    /// [`NotConnected`](std::io::ErrorKind::NotConnected).
    #[doc(alias("rdma_get_cm_event", "rdma_ack_cm_event"))]
    pub fn next_event(&mut self) -> Result<Event> {
        block_on(self.wait::<Blocking>(&()))
    }

    /// It has one caller at a time.
    pub(crate) async fn wait<R: Runtime>(&self, watch: &R::Watch) -> Result<Event> {
        let failed = Error::of("read event");
        loop {
            if let Some(event) = self.try_next_event()? {
                return Ok(event);
            }
            if self.has_ended() {
                return Err(failed(ibvrs_core::Error::new(Errno::ENOTCONN, "the link has ended")));
            }
            R::readable((self.as_fd(), watch), None, Deadline::NEVER).await.map_err(&failed)?;
        }
    }

    /// Takes the next event, if there is one now.
    #[doc(alias = "rdma_get_cm_event")]
    pub fn try_next_event(&self) -> Result<Option<Event>> {
        let mut state = lock(&self.state);
        while let Some(raw) = self.id.try_event().map_err(Error::of("read event"))? {
            let (stage, event) = match (raw.kind, state.stage) {
                (_, Stage::Ended | Stage::Removed) => continue,
                (RDMA_CM_EVENT_ESTABLISHED, _) => (Stage::Established, Event::Established),
                (RDMA_CM_EVENT_ADDR_CHANGE, stage) => (stage, Event::AddressChanged),
                (RDMA_CM_EVENT_DEVICE_REMOVAL, _) => (Stage::Removed, Event::DeviceRemoved),
                (
                    RDMA_CM_EVENT_DISCONNECTED
                    | RDMA_CM_EVENT_REJECTED
                    | RDMA_CM_EVENT_UNREACHABLE
                    | RDMA_CM_EVENT_CONNECT_ERROR,
                    _,
                ) => (Stage::Ended, Event::Disconnected),
                _ => continue,
            };
            state.stage = stage;
            // Either fails only where the peer or the device has left it nothing to do.
            if matches!(stage, Stage::Ended | Stage::Removed) {
                let _ = (self.id.raw.disconnect(), self.id.raw.public_id().flush());
            } else if state.closed && event == Event::Established {
                let _ = self.id.raw.disconnect();
                continue;
            }
            return Ok(Some(event));
        }
        Ok(None)
    }

    /// Ends the connection without waiting, and flushes the requests that have not completed.
    /// [`Disconnected`](Event::Disconnected) follows once the peer has answered, which a program
    /// does when it reads its own. It does nothing to a link that has ended.
    #[doc(alias = "rdma_disconnect")]
    pub fn disconnect(&self) -> Result<()> {
        let mut state = lock(&self.state);
        if std::mem::replace(&mut state.closed, true) {
            return Ok(());
        }
        match state.stage {
            // The manager disconnects only what is established, so that is left for the event.
            Stage::Accepted => self.id.raw.public_id().flush(),
            Stage::Established => self.id.raw.disconnect().or_else(|error| match error.errno() {
                // On iWARP the peer's closing stops the QP, before the event is read.
                Errno::EINVAL | Errno::ECONNRESET => self.id.raw.public_id().flush(),
                _ => Err(error),
            }),
            Stage::Ended | Stage::Removed => Ok(()),
        }
        .map_err(Error::of("disconnect"))
    }

    pub(crate) fn stage(&self) -> Stage {
        lock(&self.state).stage
    }

    /// Whether its last event has been read.
    pub(crate) fn has_ended(&self) -> bool {
        matches!(self.stage(), Stage::Ended | Stage::Removed)
    }

    /// Whether the QP has been stopped, by either end.
    pub(crate) fn is_over(&self) -> bool {
        let state = lock(&self.state);
        state.closed || matches!(state.stage, Stage::Ended | Stage::Removed)
    }

    pub(crate) fn describe(&self, name: &str, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.id.describe(name, f)
    }
}

impl Drop for Link {
    fn drop(&mut self) {
        // Destroying the id ends the connection in any case.
        let _ = self.disconnect();
    }
}

impl AsFd for Link {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.id.as_fd()
    }
}

impl fmt::Debug for Link {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.describe("Link", f)
    }
}
