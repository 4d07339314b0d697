//! The connecting end, between finding its device and sending its request.

use std::{
    fmt,
    net::{SocketAddr, ToSocketAddrs},
};

use ibvrs_abi::{
    rdmacm::*,
    verbs::{IBV_QPT_RC, ibv_mtu},
};
use ibvrs_core::block_on;
use libibverbs_rs::{Context, QueuePair, Rc};

use crate::{
    Error, Link, Options, Result,
    addresses::Attempts,
    devices::Device,
    id::{Id, private_data_of, terms},
    link::Stage,
    runtime::{Blocking, Deadline, Runtime},
};

/// The way to a listener, for connecting a QP of your own. [`Link`] has an example.
///
/// Nothing has been sent to the listener yet, so there need not be one.
#[doc(alias = "rdma_route")]
pub struct Route {
    pub(crate) id: Id,
    device: Device,
    pub(crate) options: Options,
}

impl Route {
    /// Finds the device and the path to the first of these addresses that one reaches.
    #[doc(alias("rdma_resolve_addr", "rdma_resolve_route"))]
    pub fn resolve(address: impl ToSocketAddrs) -> Result<Self> {
        Self::resolve_with(address, &Options::new())
    }

    /// As [`resolve`](Self::resolve), with the device, the source, the path and the timeout of `options`. The
    /// timeout starts again for [`connect`](Self::connect).
    #[doc(alias("rdma_resolve_addr", "rdma_resolve_route"))]
    pub fn resolve_with(address: impl ToSocketAddrs, options: &Options) -> Result<Self> {
        let attempts = Attempts::new("resolve address", address.to_socket_addrs());
        let deadline = options.deadline();
        block_on(attempts.first(|address| Self::find::<Blocking>(address, options, deadline)))
    }

    pub(crate) async fn find<R: Runtime>(
        address: SocketAddr,
        options: &Options,
        deadline: Deadline,
    ) -> Result<Self> {
        let failed = Error::of("resolve address");
        let start = async || {
            let id =
                options.devices().and_then(|devices| Id::new(devices, RDMA_PS_TCP, IBV_QPT_RC));
            let id = id.map_err(&failed)?;
            id.set_traffic_class(options.path.get_traffic_class()).map_err(&failed)?;
            id.resolve_address::<R>(options.source, address, deadline).await.map(|()| id)
        };
        let mut id = start().await?;
        id.resolve_route::<R>(None, deadline).await?;
        // An id takes a path only in place of finding one.
        let mtu = options.path.get_mtu().map(|bytes| ibv_mtu((bytes / 128).max(2).ilog2()));
        if let Some(path) = mtu.and_then(|mtu| id.raw.route().narrowed(mtu)) {
            id = start().await?;
            id.resolve_route::<R>(Some(path), deadline).await?;
        }
        Ok(Self { device: id.device().map_err(failed)?, id, options: options.clone() })
    }

    /// The device that the QP must be on.
    pub fn context(&self) -> &Context {
        self.device.context()
    }

    /// This end's address.
    #[doc(alias = "rdma_get_local_addr")]
    pub fn local_addr(&self) -> SocketAddr {
        self.id.addresses()[0]
    }

    /// The listener's.
    #[doc(alias = "rdma_get_peer_addr")]
    pub fn peer_addr(&self) -> SocketAddr {
        self.id.addresses()[1]
    }

    /// Sends a request with this [private data](crate#private-data), and waits for the answer. If
    /// that is yes, `qp` is connected and ready to send.
    ///
    /// The QP is a new one. Post its receives first, since the peer may send at once. After a
    /// failure it may be in the error state, so make another for the next attempt.
    #[doc(alias = "rdma_connect")]
    pub fn connect(self, qp: &QueuePair<Rc>, private_data: &[u8]) -> Result<Link> {
        let deadline = self.options.deadline();
        block_on(self.request::<Blocking>(qp, private_data, deadline))
    }

    pub(crate) async fn request<R: Runtime>(
        self,
        qp: &QueuePair<Rc>,
        private_data: &[u8],
        deadline: Deadline,
    ) -> Result<Link> {
        const CALL: &str = "connect";
        let Self { id, device, .. } = self;
        device.check(qp.pd().context(), "the QP").map_err(Error::of(CALL))?;
        let send = |terms| id.prepare(qp).and_then(|()| id.raw.connect(Some(terms)));
        terms(private_data).and_then(send).map_err(Error::of(CALL))?;
        let reply = id.expect::<R>(RDMA_CM_EVENT_ESTABLISHED, CALL, deadline).await?;
        Ok(Link::new(id, private_data_of(&reply).into(), Stage::Established))
    }
}

impl fmt::Debug for Route {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.id.describe("Route", f)
    }
}
