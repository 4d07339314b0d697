//! Listening, in code that blocks.

use std::{
    fmt, iter,
    net::{SocketAddr, ToSocketAddrs},
    os::fd::{AsFd, BorrowedFd},
    time::Duration,
};

use ibvrs_core::block_on;

use crate::{
    ConnectRequest, Connection, Options, Result,
    acceptor::Acceptor,
    addresses::Attempts,
    runtime::{Blocking, Deadline},
};

/// Waits for connections at an IP address and a port. [The crate](crate) has an example.
///
/// The ports are the manager's own, apart from TCP's, except on iWARP. Dropping the listener frees
/// its port and rejects the requests that have not been taken. Its connections go on.
///
/// Its descriptor ([`AsFd`]) is readable while there may be a request.
#[doc(alias = "rdma_cm_id")]
pub struct Listener {
    acceptor: Acceptor<Blocking>,
    timeout: Option<Duration>,
}

impl Listener {
    /// Listens at the first of these addresses that is free. A wildcard listens on every device,
    /// and port 0 asks for a free one.
    #[doc(alias("rdma_bind_addr", "rdma_listen"))]
    pub fn bind(address: impl ToSocketAddrs) -> Result<Self> {
        Self::bind_with(address, &Options::new())
    }

    /// As [`bind`](Self::bind), on the device of `options`, and with its sizes for each connection.
    #[doc(alias("rdma_bind_addr", "rdma_listen"))]
    pub fn bind_with(address: impl ToSocketAddrs, options: &Options) -> Result<Self> {
        let attempts = Attempts::new("bind", address.to_socket_addrs());
        let acceptor = block_on(attempts.first(|address| Acceptor::bind(address, options)))?;
        Ok(Self { acceptor, timeout: None })
    }

    /// The address that it listens at.
    #[doc(alias("rdma_get_local_addr", "rdma_get_src_port"))]
    pub fn local_addr(&self) -> SocketAddr {
        self.acceptor.id.addresses()[0]
    }

    /// Waits for a request, and accepts it with no private data. Returns the peer's address too.
    ///
    /// It does not wait for the peer to confirm, so one that stalls holds up no other.
    #[doc(alias = "rdma_accept")]
    pub fn accept(&self) -> Result<(Connection, SocketAddr)> {
        let engine = block_on(self.acceptor.accept(Deadline::after(self.timeout)))?;
        let peer = engine.link.peer_addr();
        Ok((Connection::new(engine), peer))
    }

    /// [Accepts](Self::accept) one connection after another, without end.
    pub fn incoming(&self) -> impl Iterator<Item = Result<Connection>> {
        iter::repeat_with(|| self.accept().map(|(connection, _)| connection))
    }

    /// Waits for a request, and leaves the answer to the caller.
    #[doc(alias = "rdma_get_request")]
    pub fn next_request(&self) -> Result<ConnectRequest> {
        block_on(self.acceptor.next_request(Deadline::after(self.timeout)))
    }

    /// Sets the [timeout](crate#timeouts) of each wait for a request. By default there is none.
    pub fn set_timeout(&mut self, timeout: Option<Duration>) {
        self.timeout = timeout;
    }
}

impl AsFd for Listener {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.acceptor.id.as_fd()
    }
}

impl fmt::Debug for Listener {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Listener").field(&self.local_addr()).finish()
    }
}
