//! A connection, in async code.

use std::{fmt, net::SocketAddr};

use libibverbs_rs::{Completion, ProtectionDomain, Rc, Refused, Request, data::Owned};
use tokio::net::{ToSocketAddrs, lookup_host};

use super::runtime::Tokio;
use crate::{
    ConnectRequest, Message, Options, Result, addresses::Attempts, connection::Engine,
    runtime::Deadline,
};

/// A [`Connection`](crate::Connection) for tokio, with the same
/// [flow control](crate::Connection#flow-control). The two kinds connect to each other.
///
/// Each method says what cancelling it means: none loses a message.
///
/// **Dropping it disconnects at once**, so call [`shutdown`](Self::shutdown) after the last message.
///
/// No call waits for a peer on the runtime's thread. Making a connection does take the system
/// calls that create its queues and register its buffers there.
///
/// ```
/// use cm_client::{AsyncConnection, AsyncListener, Options};
///
/// # #[tokio::main(flavor = "current_thread")]
/// # async fn main() -> cm_client::Result<()> {
/// # let options = Options::new().context(&libibverbs_rs::shm::Fabric::private()?.open()?);
/// let listener = AsyncListener::bind_with("127.0.0.1:0", &options).await?;
/// let connecting = AsyncConnection::connect_with(listener.local_addr(), &[], &options);
/// let (client, (server, _)) = tokio::try_join!(connecting, listener.accept())?;
///
/// client.send(b"hello").await?;
/// client.shutdown().await?;
/// assert_eq!(server.recv().await?.as_deref(), Some(&b"hello"[..]));
/// assert!(server.recv().await?.is_none());
/// # Ok(())
/// # }
/// ```
///
/// # Panics
///
/// Making a listener or a connection panics outside a runtime with I/O enabled. A
/// [timeout for connecting](crate::Options::connect_timeout) needs its timers too.
pub struct AsyncConnection(pub(super) Engine<Tokio>);

impl AsyncConnection {
    /// Connects to the first of these addresses that has a listener.
    ///
    /// If it is cancelled, the request is withdrawn.
    #[doc(alias = "rdma_connect")]
    pub async fn connect(address: impl ToSocketAddrs) -> Result<Self> {
        Self::connect_with(address, &[], &Options::new()).await
    }

    /// As [`connect`](Self::connect), with [private data](crate#private-data) for the listener, and
    /// with options.
    #[doc(alias = "rdma_connect")]
    pub async fn connect_with(
        address: impl ToSocketAddrs,
        private_data: &[u8],
        options: &Options,
    ) -> Result<Self> {
        let attempts = Attempts::new("connect", lookup_host(address).await);
        Engine::connect(attempts, private_data, options).await.map(Self)
    }

    /// [Accepts](ConnectRequest::accept) a request, from either kind of listener.
    #[doc(alias = "rdma_accept")]
    pub fn accept(request: ConnectRequest, private_data: &[u8]) -> Result<Self> {
        request.open(private_data).map(Self)
    }

    /// This end's address.
    #[doc(alias = "rdma_get_local_addr")]
    pub fn local_addr(&self) -> SocketAddr {
        self.0.link.local_addr()
    }

    /// The peer's.
    #[doc(alias = "rdma_get_peer_addr")]
    pub fn peer_addr(&self) -> SocketAddr {
        self.0.link.peer_addr()
    }

    /// The [private data](crate#private-data) of the peer's request, or of its reply.
    pub fn private_data(&self) -> &[u8] {
        self.0.link.private_data()
    }

    /// See [`pd`](crate::Connection::pd).
    pub fn pd(&self) -> &ProtectionDomain {
        &self.0.pd
    }

    /// Waits for room, and [sends](crate::Connection::send) a message.
    ///
    /// If it is cancelled, nothing of the message has been sent.
    #[doc(alias = "rdma_post_send")]
    pub async fn send(&self, message: &[u8]) -> Result<()> {
        self.0.send(message, Deadline::NEVER).await
    }

    /// Waits for the next message, or for [the end of the stream](crate::Connection::recv).
    ///
    /// If it is cancelled, no message has been taken.
    #[doc(alias("rdma_post_recv", "rdma_get_recv_comp"))]
    pub async fn recv(&self) -> Result<Option<Message<'_>>> {
        self.0.recv(Deadline::NEVER).await
    }

    /// [Posts](crate::Connection::post) a request, which never waits.
    #[doc(alias("rdma_post_read", "rdma_post_write"))]
    pub fn post<D: Owned>(&self, request: Request<Rc, D>) -> Result<(), Refused<D::Returned>> {
        self.0.post(request)
    }

    /// [Posts a request and waits for its own completion](crate::Connection::execute), so that any number of
    /// tasks can each have requests in flight.
    ///
    /// If it is cancelled, a request that has been posted goes on. Once it has finished, the next call that
    /// sends, executes or flushes drops its buffer.
    #[doc(alias("rdma_post_read", "rdma_post_write"))]
    pub async fn execute<D: Owned>(&self, request: Request<Rc, D>) -> Result<Completion> {
        self.0.execute(request, Deadline::NEVER).await
    }

    /// Waits for [the completion](crate::Connection::next_completion) of such a request.
    ///
    /// If it is cancelled, the completion and its buffer are there for the next call.
    #[doc(alias = "rdma_get_send_comp")]
    pub async fn next_completion(&self) -> Result<Option<Completion>> {
        self.0.next_completion(Deadline::NEVER).await
    }

    /// Waits until [all has been delivered](crate::Connection::flush).
    ///
    /// If it is cancelled, delivery goes on.
    pub async fn flush(&self) -> Result<()> {
        self.0.flush(Deadline::NEVER).await
    }

    /// Flushes, and [disconnects](crate::Connection::shutdown).
    ///
    /// If it is cancelled, the connection stays open.
    #[doc(alias = "rdma_disconnect")]
    pub async fn shutdown(&self) -> Result<()> {
        self.0.shutdown(Deadline::NEVER).await
    }

    /// Disconnects at once, and gives up what has not been delivered. Other tasks stop waiting.
    #[doc(alias = "rdma_disconnect")]
    pub fn abort(&self) -> Result<()> {
        self.0.link.disconnect()
    }
}

impl fmt::Debug for AsyncConnection {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.link.describe("AsyncConnection", f)
    }
}
