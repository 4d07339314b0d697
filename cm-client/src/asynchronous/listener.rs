//! Listening, in async code.

use std::{fmt, net::SocketAddr};

use tokio::net::{ToSocketAddrs, lookup_host};

use super::{AsyncConnection, runtime::Tokio};
use crate::{
    ConnectRequest, Options, Result, acceptor::Acceptor, addresses::Attempts, runtime::Deadline,
};

/// A [`Listener`](crate::Listener) for tokio. [`AsyncConnection`] has an example.
pub struct AsyncListener(Acceptor<Tokio>);

impl AsyncListener {
    /// Listens at the first of these addresses that is free. A wildcard listens on every device,
    /// and port 0 asks for a free one.
    #[doc(alias("rdma_bind_addr", "rdma_listen"))]
    pub async fn bind(address: impl ToSocketAddrs) -> Result<Self> {
        Self::bind_with(address, &Options::new()).await
    }

    /// As [`bind`](Self::bind), on the device of `options`, and with its sizes for each connection.
    #[doc(alias("rdma_bind_addr", "rdma_listen"))]
    pub async fn bind_with(address: impl ToSocketAddrs, options: &Options) -> Result<Self> {
        let attempts = Attempts::new("bind", lookup_host(address).await);
        attempts.first(|address| Acceptor::bind(address, options)).await.map(Self)
    }

    /// The address that it listens at.
    #[doc(alias = "rdma_get_local_addr")]
    pub fn local_addr(&self) -> SocketAddr {
        self.0.id.addresses()[0]
    }

    /// Waits for a request, and accepts it with no private data. Returns the peer's address too.
    ///
    /// If it is cancelled, no request has been taken.
    #[doc(alias = "rdma_accept")]
    pub async fn accept(&self) -> Result<(AsyncConnection, SocketAddr)> {
        let engine = self.0.accept(Deadline::NEVER).await?;
        let peer = engine.link.peer_addr();
        Ok((AsyncConnection(engine), peer))
    }

    /// Waits for a request, and leaves the answer to the caller, such as [`AsyncConnection::accept`].
    ///
    /// If it is cancelled, no request has been taken.
    #[doc(alias = "rdma_get_request")]
    pub async fn next_request(&self) -> Result<ConnectRequest> {
        self.0.next_request(Deadline::NEVER).await
    }
}

impl fmt::Debug for AsyncListener {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("AsyncListener").field(&self.local_addr()).finish()
    }
}
