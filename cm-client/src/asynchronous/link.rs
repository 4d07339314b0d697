//! Connecting QPs of the program's own, in async code.

use std::{fmt, net::SocketAddr};

use ibvrs_core::readiness::Watch;
use libibverbs_rs::{Context, QueuePair, Rc};
use tokio::net::{ToSocketAddrs, lookup_host};

use super::runtime::Tokio;
use crate::{Error, Event, Link, Options, Result, Route, addresses::Attempts};

/// A [`Route`] for tokio. [`AsyncLink`] has an example.
pub struct AsyncRoute(Route);

impl AsyncRoute {
    /// Finds the device and the path to the first of these addresses that one reaches.
    #[doc(alias("rdma_resolve_addr", "rdma_resolve_route"))]
    pub async fn resolve(address: impl ToSocketAddrs) -> Result<Self> {
        Self::resolve_with(address, &Options::new()).await
    }

    /// The same [with options](Route::resolve_with).
    #[doc(alias("rdma_resolve_addr", "rdma_resolve_route"))]
    pub async fn resolve_with(address: impl ToSocketAddrs, options: &Options) -> Result<Self> {
        let attempts = Attempts::new("resolve address", lookup_host(address).await);
        let deadline = options.deadline();
        attempts.first(|address| Route::find::<Tokio>(address, options, deadline)).await.map(Self)
    }

    /// The device that the QP must be on.
    pub fn context(&self) -> &Context {
        self.0.context()
    }

    /// This end's address.
    #[doc(alias = "rdma_get_local_addr")]
    pub fn local_addr(&self) -> SocketAddr {
        self.0.local_addr()
    }

    /// The listener's.
    #[doc(alias = "rdma_get_peer_addr")]
    pub fn peer_addr(&self) -> SocketAddr {
        self.0.peer_addr()
    }

    /// [Connects](Route::connect) a new QP.
    ///
    /// If it is cancelled, the request is withdrawn.
    #[doc(alias = "rdma_connect")]
    pub async fn connect(self, qp: &QueuePair<Rc>, private_data: &[u8]) -> Result<AsyncLink> {
        let deadline = self.0.options.deadline();
        AsyncLink::new(self.0.request::<Tokio>(qp, private_data, deadline).await?)
    }
}

/// A [`Link`] for tokio. It costs one descriptor and no task, so thousands of QPs can each have one, and
/// share an SRQ and a [`Dispatcher`](libibverbs_rs::Dispatcher).
///
/// The QP learns that the peer has gone only while some task waits for an event here.
///
/// ```
/// use cm_client::{AsyncLink, AsyncListener, AsyncRoute, Options};
/// use libibverbs_rs::{Dispatcher, Rc, Request};
///
/// # #[tokio::main(flavor = "current_thread")]
/// # async fn main() -> cm_client::Result<()> {
/// # let context = libibverbs_rs::shm::Fabric::private()?.open()?;
/// # let options = Options::new().context(&context);
/// let (pd, dispatcher) = (context.create_pd()?, Dispatcher::spawn(context.create_cq(1024)?)?);
/// let mut srq = pd.create_srq::<Rc>(64)?;
/// srq.receive(0, pd.buffer(64)?)?;
/// let listener = AsyncListener::bind_with("127.0.0.1:0", &options).await?;
///
/// let server = async {
///     let request = listener.next_request().await?;
///     let qp = dispatcher.qp_builder(&pd).srq(&srq).build()?;
///     let mut link = AsyncLink::new(request.accept_qp(&qp, &[])?)?;
///     link.ended().await
/// };
/// let client = async {
///     let route = AsyncRoute::resolve_with(listener.local_addr(), &options).await?;
///     let qp = dispatcher.qp_builder::<Rc>(&pd).build()?;
///     let _link = route.connect(&qp, &[]).await?;
///     dispatcher.adopt(qp)?.post(Request::send(b"hello")).await?;
///     Ok(())
/// };
/// tokio::try_join!(server, client)?;
/// assert_eq!(&dispatcher.next().await?.into_buffer()?[..], b"hello");
/// # Ok(())
/// # }
/// ```
pub struct AsyncLink {
    watch: Watch,
    link: Link,
}

impl AsyncLink {
    /// Takes a link, such as that of [`accept_qp`](crate::ConnectRequest::accept_qp).
    ///
    /// # Panics
    ///
    /// Outside a runtime that has I/O enabled.
    pub fn new(link: Link) -> Result<Self> {
        Ok(Self {
            watch: link.id.watch::<Tokio>().map_err(Error::of("register with tokio"))?,
            link,
        })
    }

    /// Waits for [the next event](Link::next_event).
    ///
    /// If it is cancelled, no event has been taken.
    #[doc(alias("rdma_get_cm_event", "rdma_ack_cm_event"))]
    pub async fn next_event(&mut self) -> Result<Event> {
        self.link.wait::<Tokio>(&self.watch).await
    }

    /// Passes over events until the last, and returns at once if that has been read.
    pub async fn ended(&mut self) -> Result<()> {
        while !self.link.has_ended() {
            self.next_event().await?;
        }
        Ok(())
    }

    /// The [private data](crate#private-data) of the peer's request, or of its reply.
    pub fn private_data(&self) -> &[u8] {
        self.link.private_data()
    }

    /// This end's address.
    #[doc(alias = "rdma_get_local_addr")]
    pub fn local_addr(&self) -> SocketAddr {
        self.link.local_addr()
    }

    /// The peer's.
    #[doc(alias = "rdma_get_peer_addr")]
    pub fn peer_addr(&self) -> SocketAddr {
        self.link.peer_addr()
    }

    /// [Disconnects](Link::disconnect), without waiting.
    #[doc(alias = "rdma_disconnect")]
    pub fn disconnect(&self) -> Result<()> {
        self.link.disconnect()
    }
}

impl fmt::Debug for AsyncRoute {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.id.describe("AsyncRoute", f)
    }
}

impl fmt::Debug for AsyncLink {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.link.describe("AsyncLink", f)
    }
}
