//! An id of the manager, on a channel of its own.

use std::{
    fmt,
    net::SocketAddr,
    os::fd::{AsFd, BorrowedFd},
    sync::Arc,
    time::Duration,
};

use ibvrs_abi::{rdmacm::*, verbs::ibv_qp_type};
use ibvrs_cm::{Address, Channel, Detail, Params, PrivateData, Reject, Setting};
use ibvrs_core::{Errno, block_on, readiness};
use libibverbs_rs::{QueuePair, Rc};

use crate::{
    Error, Result,
    devices::{Device, Devices},
    public_id::PublicId,
    runtime::{Deadline, Runtime},
};

pub(crate) type RawEvent = ibvrs_cm::Event<PublicId>;

/// How long the kernel may take to find an address or a path, unless the caller has less time.
const RESOLVING: Duration = Duration::from_secs(10);

/// Its descriptor is readable while it has an event.
pub(crate) struct Id {
    pub raw: Arc<ibvrs_cm::Id<PublicId>>,
    channel: Arc<Channel<PublicId>>,
}

impl Id {
    pub fn new(
        devices: Devices,
        space: rdma_port_space,
        kind: ibv_qp_type,
    ) -> ibvrs_core::Result<Self> {
        let channel = never_blocking(Channel::open_for(devices)?)?;
        let raw = ibvrs_cm::Id::new(Some(channel.clone()), PublicId::default(), space, kind)?;
        Ok(Self { raw, channel })
    }

    /// Takes over the id that came with a request to this listener.
    pub fn adopt(&self, request: &RawEvent) -> ibvrs_core::Result<Self> {
        let (raw, channel) = (request.id.clone(), never_blocking(self.channel.sibling()?)?);
        raw.migrate(Some(channel.clone()), drop)?;
        Ok(Self { raw, channel })
    }

    pub fn device(&self) -> ibvrs_core::Result<Device> {
        self.raw.device()
    }

    /// This end's address, and the peer's. One that it does not have is the IPv4 wildcard.
    pub fn addresses(&self) -> [SocketAddr; 2] {
        let route = self.raw.route();
        [route.source, route.destination].map(|end| match end {
            Some(Address::Ip(address)) => address,
            _ => ([0; 4], 0).into(),
        })
    }

    pub fn describe(&self, name: &str, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [local, peer] = self.addresses();
        f.debug_struct(name).field("local", &local).field("peer", &peer).finish_non_exhaustive()
    }

    /// Makes `qp` the one that the id connects.
    pub fn prepare(&self, qp: &QueuePair<Rc>) -> ibvrs_core::Result<()> {
        let control = qp.control();
        // On iWARP it is an option of the socket, which the manager has yet to open.
        self.set_traffic_class(control.traffic_class())?;
        self.raw.prepare_qp(&self.raw.public_id().adopt(control))
    }

    pub fn set_traffic_class(&self, class: Option<u8>) -> ibvrs_core::Result<()> {
        class.map_or(Ok(()), |class| self.raw.set(Setting::Tos(class)))
    }

    pub fn watch<R: Runtime>(&self) -> ibvrs_core::Result<R::Watch> {
        R::watch(self.channel.clone())
    }

    pub fn try_event(&self) -> ibvrs_core::Result<Option<RawEvent>> {
        match block_on(self.channel.next_event()) {
            Err(error) if error.errno() == Errno::EAGAIN => Ok(None),
            event => event.map(Some),
        }
    }

    /// Waits for the event of this kind, which says that `call` has succeeded.
    pub async fn expect<R: Runtime>(
        &self,
        kind: rdma_cm_event_type,
        call: &'static str,
        deadline: Deadline,
    ) -> Result<RawEvent> {
        let failed = Error::of(call);
        let watch = self.watch::<R>().map_err(&failed)?;
        loop {
            let Some(event) = self.try_event().map_err(&failed)? else {
                R::readable((self.as_fd(), &watch), None, deadline).await.map_err(&failed)?;
                continue;
            };
            match event.outcome() {
                Ok(()) if event.kind == kind => return Ok(event),
                Ok(()) if event.kind == RDMA_CM_EVENT_DEVICE_REMOVAL => {
                    return Err(failed(removed()));
                }
                Ok(()) if event.kind == RDMA_CM_EVENT_DISCONNECTED => {
                    return Err(failed(gave_up()));
                }
                Ok(()) => {}
                Err(cause) if is_rejection(&event) => {
                    return Err(Error::rejected(call, cause, private_data_of(&event)));
                }
                Err(cause) => return Err(failed(event.fault.clone().unwrap_or(cause))),
            }
        }
    }

    /// Finds the device that reaches `to`.
    pub async fn resolve_address<R: Runtime>(
        &self,
        from: Option<SocketAddr>,
        to: SocketAddr,
        deadline: Deadline,
    ) -> Result<()> {
        const CALL: &str = "resolve address";
        let (from, to) = (from.map(Address::Ip), Address::Ip(to));
        let started = self.raw.resolve_address(from.as_ref(), &to, milliseconds(deadline));
        started.map_err(Error::of(CALL))?;
        self.expect::<R>(RDMA_CM_EVENT_ADDR_RESOLVED, CALL, deadline).await.map(drop)
    }

    /// Finds the path from that device, or takes the given one.
    pub async fn resolve_route<R: Runtime>(
        &self,
        given: Option<ibv_path_data>,
        deadline: Deadline,
    ) -> Result<()> {
        const CALL: &str = "resolve route";
        let started = match given {
            Some(path) => self.raw.set(Setting::Path(&[path])),
            None => self.raw.resolve_route(milliseconds(deadline)),
        };
        started.map_err(Error::of(CALL))?;
        self.expect::<R>(RDMA_CM_EVENT_ROUTE_RESOLVED, CALL, deadline).await.map(drop)
    }
}

impl AsFd for Id {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.channel.as_fd()
    }
}

fn never_blocking(channel: Arc<Channel<PublicId>>) -> ibvrs_core::Result<Arc<Channel<PublicId>>> {
    readiness::never_block(channel.as_fd()).map(|()| channel)
}

fn milliseconds(deadline: Deadline) -> u32 {
    deadline.left().unwrap_or(RESOLVING).min(RESOLVING).as_millis().max(1) as u32
}

/// Whether the peer's program refused, and not its manager. iWARP gives no reason but an errno.
fn is_rejection(event: &RawEvent) -> bool {
    let has_data = event.status < 0 && !private_data_of(event).is_empty();
    event.kind == RDMA_CM_EVENT_REJECTED && (event.status == Reject::Consumer as i32 || has_data)
}

/// The manager checks the limit of the message that carries it.
pub(crate) fn private_data(bytes: &[u8]) -> ibvrs_core::Result<PrivateData> {
    bytes.try_into().map_err(|_| {
        let (length, most) = (bytes.len(), PrivateData::new().capacity());
        let cause = format!("{length} bytes of private data, but no message holds over {most}");
        ibvrs_core::Error::invalid(cause)
    })
}

/// As many reads and atomics at once as both devices have, and a send that finds no receive is
/// repeated for ever.
pub(crate) fn terms(bytes: &[u8]) -> ibvrs_core::Result<Params> {
    Ok(Params { private_data: private_data(bytes)?, flow_control: 1, ..Params::default() })
}

pub(crate) fn private_data_of(event: &RawEvent) -> &[u8] {
    match &event.detail {
        Detail::Connection(params) => &params.private_data,
        _ => &[],
    }
}

pub(crate) fn removed() -> ibvrs_core::Error {
    ibvrs_core::Error::new(Errno::ENODEV, "the device has been removed")
}

pub(crate) fn gave_up() -> ibvrs_core::Error {
    ibvrs_core::Error::new(Errno::ECONNABORTED, "the peer has given up")
}
