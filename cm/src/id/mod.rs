//! Ids: their lives, and the state that the other files here act on.

mod connect;
mod events;
mod multicast;
mod qp;
mod resolve;

use std::sync::{
    Arc, Mutex, MutexGuard,
    atomic::{AtomicU64, Ordering::Relaxed},
};

use ibvrs_abi::{rdmacm::*, verbs::*};
use ibvrs_core::{Cookie, Errno, Error, Result, lock};

use self::{multicast::Group, resolve::AddrInfoState};
use crate::{
    Channel, Ece, Outstanding, Route, Setting,
    acks::Acks,
    transport::{Handle, Transport},
    verbs::{Device, QueuePair},
};

/// What the program sees of an id, such as C's `struct rdma_cm_id`. These are called with the id
/// locked.
pub trait PublicId: Sized + Send + Sync + 'static {
    /// The devices that it uses.
    type Device: Device;

    /// The QP that the id is to move, if there is one.
    fn qp(&self) -> Option<impl QueuePair>;
    /// The public id of a connection that was requested from this listener.
    fn for_request(&self) -> Self;
    /// The id is now on this channel.
    fn set_channel(&self, _channel: &Arc<Channel<Self>>) {}
    /// The id is now on this device, for good.
    fn set_device(&self, _device: &Self::Device) {}
    /// More is known about its route.
    fn set_route(&self, _route: &Route) {}
}

/// A listener, or one end of a connection or of datagram traffic. Dropping it disconnects.
#[repr(C)]
pub struct Id<F: PublicId> {
    /// First, so that C can hold a pointer to the id.
    public_id: F,
    cookie: Cookie,
    space: rdma_port_space,
    qp_type: ibv_qp_type,
    pub(crate) acks: Arc<Acks>,
    state: Mutex<State<F>>,
}

struct State<F: PublicId> {
    /// `None` once the id has ended, when its handle may be another's.
    transport_id: Option<TransportId<F>>,
    device: Option<F::Device>,
    route: Route,
    /// The depths that a request asked for.
    requested_depths: (u8, u8),
    local_ece: Ece,
    remote_ece: Ece,
    /// The connection failed here, and the application has been told.
    failed: bool,
    groups: Vec<Group>,
    lookup: AddrInfoState,
}

struct TransportId<F: PublicId> {
    channel: Arc<Channel<F>>,
    /// The channel is this id's alone, and its calls are synchronous.
    private: bool,
    handle: Handle,
}

impl<F: PublicId> State<F> {
    fn transport_id(&self) -> Result<&TransportId<F>> {
        self.transport_id.as_ref().ok_or(Error::invalid("the id has been destroyed"))
    }

    fn transport(&self) -> Result<(&dyn Transport, Handle)> {
        self.transport_id()
            .map(|transport_id| (&*transport_id.channel.transport, transport_id.handle))
    }

    fn device(&self) -> Result<&F::Device> {
        let cause = "the id has no device until it is bound to one, or has resolved an address";
        self.device.as_ref().ok_or(Error::invalid(cause))
    }
}

fn new_cookie() -> Cookie {
    static NEXT: AtomicU64 = AtomicU64::new(1);
    NEXT.fetch_add(1, Relaxed)
}

impl<F: PublicId> Id<F> {
    /// Makes an id on `channel`, or a synchronous one on a channel of its own.
    pub fn new(
        channel: Option<Arc<Channel<F>>>,
        public_id: F,
        space: rdma_port_space,
        qp_type: ibv_qp_type,
    ) -> Result<Arc<Self>> {
        let (private, cookie) = (channel.is_none(), new_cookie());
        let channel = channel.map_or_else(Channel::open, Ok)?;
        let handle = channel.transport.create(cookie, space, qp_type)?;
        Ok(Self::at(TransportId { channel, private, handle }, cookie, public_id, space, qp_type))
    }

    fn at(
        transport_id: TransportId<F>,
        cookie: Cookie,
        public_id: F,
        space: rdma_port_space,
        qp_type: ibv_qp_type,
    ) -> Arc<Self> {
        let channel = transport_id.channel.clone();
        let state = Mutex::new(State {
            transport_id: Some(transport_id),
            device: None,
            route: Route::default(),
            requested_depths: (0, 0),
            local_ece: Ece::default(),
            remote_ece: Ece::default(),
            failed: false,
            groups: Vec::new(),
            lookup: AddrInfoState::None,
        });
        public_id.set_channel(&channel);
        let id = Arc::new(Self { public_id, cookie, space, qp_type, acks: Arc::default(), state });
        channel.register(cookie, &id);
        id
    }

    fn state(&self) -> MutexGuard<'_, State<F>> {
        lock(&self.state)
    }

    /// What the program sees.
    pub fn public_id(&self) -> &F {
        &self.public_id
    }

    /// Runs `change` while nothing uses the public id's QP, so that it can take the QP away.
    pub fn exclusively<T>(&self, change: impl FnOnce(&F) -> T) -> T {
        let _state = self.state();
        change(&self.public_id)
    }

    /// Whether it finds UD services, rather than making connections.
    pub fn is_datagram(&self) -> bool {
        self.qp_type == IBV_QPT_UD
    }

    /// The channel of a synchronous id, on which the outcome of each call arrives.
    pub fn private_channel(&self) -> Option<Arc<Channel<F>>> {
        self.state()
            .transport_id
            .as_ref()
            .filter(|transport_id| transport_id.private)
            .map(|transport_id| transport_id.channel.clone())
    }

    /// Its device. It has none until it is bound to one, or has resolved an address.
    pub fn device(&self) -> Result<F::Device> {
        self.state().device().cloned()
    }

    /// What is known about its route.
    pub fn route(&self) -> Route {
        self.state().route.clone()
    }

    /// Sets an option.
    pub fn set(&self, setting: Setting<'_>) -> Result<()> {
        self.state().transport().and_then(|(transport, id)| transport.set(id, setting))
    }

    /// Raises an event of the application's own.
    pub fn post_event(&self, status: i32, value: u64) -> Result<()> {
        let state = self.state();
        let (transport, id) = state.transport()?;
        transport.post_event(id, RDMA_CM_EVENT_USER, status, value)
    }

    /// Moves the id and its unread events to `channel`, or makes it synchronous. `wait` is given the
    /// events that were read from the old one.
    pub fn migrate(
        self: &Arc<Self>,
        channel: Option<Arc<Channel<F>>>,
        wait: impl FnOnce(Outstanding),
    ) -> Result<()> {
        let mut state = self.state();
        let (old, private) = (state.transport_id()?, channel.is_none());
        if private && old.private {
            return Err(Error::invalid("the id is synchronous already"));
        }
        let (old, handle) = (old.channel.clone(), old.handle);
        let channel = channel.map_or_else(|| old.sibling(), Ok)?;
        let cookies = self.cookies(&state);
        cookies.iter().for_each(|&cookie| channel.register(cookie, self));
        let adopted = channel.transport.adopt(handle, &*old.transport);
        let left = if adopted.is_ok() { &old } else { &channel };
        if adopted.is_ok() {
            self.public_id.set_channel(&channel);
            state.transport_id = Some(TransportId { channel: channel.clone(), private, handle });
        }
        drop(state);
        // A thread that has just read an event from the old channel must still find the id there.
        let outcome = adopted.map(|reported| wait(self.acks.of(reported)));
        if !Arc::ptr_eq(&old, &channel) {
            cookies.iter().for_each(|&cookie| left.unregister(cookie));
        }
        outcome
    }

    fn cookies(&self, state: &State<F>) -> Vec<Cookie> {
        state.groups.iter().map(|group| group.cookie).chain([self.cookie]).collect()
    }

    /// Destroys the id now: it disconnects, frees its port, and has no more events. `wait` is given
    /// those that were read.
    pub fn end_and(&self, wait: impl FnOnce(Outstanding)) -> Result<()> {
        let mut state = self.state();
        let Some(TransportId { channel, handle, .. }) = state.transport_id.take() else {
            return Ok(());
        };
        let (destroyed, cookies) = (channel.transport.destroy(handle), self.cookies(&state));
        drop(state);
        let outcome = match destroyed.map(|reported| wait(self.acks.of(reported))) {
            // In a forked child the id is the parent's, and only the copy goes.
            Err(error) if error.errno() == Errno::EACCES => Ok(()),
            outcome => outcome,
        };
        cookies.into_iter().for_each(|cookie| channel.unregister(cookie));
        outcome
    }

    /// [`end_and`](Self::end_and), without waiting.
    pub fn end(&self) -> Result<()> {
        self.end_and(drop)
    }
}

impl<F: PublicId> Drop for Id<F> {
    fn drop(&mut self) {
        // If the transport refuses, the id ends with its channel.
        let _ = self.end();
    }
}
