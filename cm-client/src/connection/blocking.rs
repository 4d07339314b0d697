//! A connection, in code that blocks.

use std::{
    fmt,
    net::{SocketAddr, ToSocketAddrs},
    time::Duration,
};

use ibvrs_core::block_on;
use libibverbs_rs::{Completion, ProtectionDomain, Rc, Refused, Request, data::Owned};

use super::{Engine, Message};
use crate::{
    Options, Result,
    addresses::Attempts,
    runtime::{Blocking, Deadline},
};

/// How long dropping waits for the device to deliver.
const LINGER: Duration = Duration::from_millis(250);

/// A reliable connection that carries messages, whole and in order, and one-sided requests.
/// [The crate](crate) has an example.
///
/// A message is one RDMA send with no header, so the peer may be any program that uses the
/// connection manager. Sending copies it once, receiving does not, and neither allocates. One
/// thread may send while another receives.
///
/// # Flow control
///
/// It has none of its own. All its [receives](Options::receive_depth) are posted before the
/// connection is made, and each again when its [`Message`] is dropped. A message that finds none
/// fares as the transport has it:
///
/// - On InfiniBand, RoCE and `shm0` it is repeated until there is one, however long that takes.
///   Once [`send_depth`](Options::send_depth) messages wait, [`send`](Self::send) waits too.
/// - **On iWARP it ends the connection.** The application's protocol must keep the sender within
///   the receiver's depth, as requests and replies do.
///
/// # Ending
///
/// [`shutdown`](Self::shutdown) waits until all that was sent has arrived, and says if it has not.
/// Dropping gives it a quarter of a second at most, and then disconnects.
///
/// The death of the peer's process ends the connection too. That of its host is noticed only by
/// sending, as with TCP, so a side that only receives needs a [timeout](Self::set_read_timeout).
#[doc(alias("rdma_cm_id", "rdma_destroy_ep"))]
pub struct Connection {
    engine: Engine<Blocking>,
    read_timeout: Option<Duration>,
    write_timeout: Option<Duration>,
}

impl Connection {
    pub(crate) fn new(engine: Engine<Blocking>) -> Self {
        Self { engine, read_timeout: None, write_timeout: None }
    }

    /// Connects to the first of these addresses that has a listener.
    #[doc(alias("rdma_connect", "rdma_create_ep"))]
    pub fn connect(address: impl ToSocketAddrs) -> Result<Self> {
        Self::connect_with(address, &[], &Options::new())
    }

    /// As [`connect`](Self::connect), with [private data](crate#private-data) for the listener, and
    /// with options.
    #[doc(alias = "rdma_connect")]
    pub fn connect_with(
        address: impl ToSocketAddrs,
        private_data: &[u8],
        options: &Options,
    ) -> Result<Self> {
        let attempts = Attempts::new("connect", address.to_socket_addrs());
        block_on(Engine::connect(attempts, private_data, options)).map(Self::new)
    }

    /// This end's address.
    #[doc(alias = "rdma_get_local_addr")]
    pub fn local_addr(&self) -> SocketAddr {
        self.engine.link.local_addr()
    }

    /// The peer's.
    #[doc(alias = "rdma_get_peer_addr")]
    pub fn peer_addr(&self) -> SocketAddr {
        self.engine.link.peer_addr()
    }

    /// The [private data](crate#private-data) of the peer's request, or of its reply.
    pub fn private_data(&self) -> &[u8] {
        self.engine.link.private_data()
    }

    /// The domain of the buffers that it can [post](Self::post), and of the memory that its peer can
    /// be given.
    pub fn pd(&self) -> &ProtectionDomain {
        &self.engine.pd
    }

    /// Sends a message of up to [`message_size`](Options::message_size) bytes, which may be empty.
    ///
    /// It waits for room, and returns once the device has the message. [`flush`](Self::flush) tells
    /// whether it arrived. After an error, nothing of it has been sent.
    ///
    /// At the accepting end, this and the other calls that wait first wait for the peer to confirm the
    /// connection. A thread that serves several peers needs a [timeout](Self::set_write_timeout).
    #[doc(alias = "rdma_post_send")]
    pub fn send(&self, message: &[u8]) -> Result<()> {
        block_on(self.engine.send(message, Deadline::after(self.write_timeout)))
    }

    /// Waits for the next message.
    ///
    /// `None` is the end of the stream: either end has disconnected, or the peer has died or no
    /// longer answers. The messages that had arrived come first, as they do before an error.
    #[doc(alias("rdma_post_recv", "rdma_get_recv_comp"))]
    pub fn recv(&self) -> Result<Option<Message<'_>>> {
        block_on(self.engine.recv(Deadline::after(self.read_timeout)))
    }

    /// Posts a request, such as a read or a write of the peer's memory, in order with the messages.
    /// Its buffer comes back from [`next_completion`](Self::next_completion), or here if it is
    /// refused. A request that fails ends the connection.
    ///
    /// This never waits. With [`send_depth`](Options::send_depth) completions yet to be taken, the
    /// error is of the kind [`WouldBlock`](std::io::ErrorKind::WouldBlock). Every request is
    /// signalled, and none may have the id `u64::MAX`.
    ///
    /// At the accepting end, a request that is the very first call may reach the peer too early and
    /// have to be repeated. A [`flush`](Self::flush) before it waits until the peer is ready.
    ///
    /// ```
    /// use libibverbs_rs::{Access, Remote, Request};
    /// # use cm_client::{Connection, Listener, Options};
    /// # let options = Options::new().context(&libibverbs_rs::shm::Fabric::private()?.open()?);
    /// # let listener = Listener::bind_with("127.0.0.1:0", &options)?;
    /// # let address = listener.local_addr();
    /// # let client = std::thread::spawn(move || Connection::connect_with(address, &[], &options));
    /// # let (server, client) = (listener.accept()?.0, client.join().unwrap()?);
    ///
    /// let table = server.pd().allocate(4096)?.expose(Access::READ)?;
    /// table.write(0, b"hello");
    /// server.send(&table.remote().to_bytes())?;
    ///
    /// let message = client.recv()?.expect("the server is still there");
    /// let table = Remote::from_bytes(message[..].try_into()?);
    /// client.post(Request::read(client.pd().buffer(5)?, table))?;
    /// let read = client.next_completion()?.expect("a request is outstanding");
    /// assert_eq!(&read.into_buffer()?[..], b"hello");
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    #[doc(alias("rdma_post_read", "rdma_post_write"))]
    pub fn post<D: Owned>(&self, request: Request<Rc, D>) -> Result<(), Refused<D::Returned>> {
        self.engine.post(request)
    }

    /// Waits for room, posts a request, and waits for its own completion, so that any number of threads can
    /// each have requests in flight. It fails if the request is refused or fails.
    ///
    /// After an error the request's buffer is dropped. A request that has been posted goes on after a
    /// timeout. Once it has finished, the next call that sends, executes or flushes drops its buffer. Until it
    /// has, it takes room from [`post`](Self::post) too.
    #[doc(alias("rdma_post_read", "rdma_post_write"))]
    pub fn execute<D: Owned>(&self, request: Request<Rc, D>) -> Result<Completion> {
        block_on(self.engine.execute(request, Deadline::after(self.write_timeout)))
    }

    /// Waits for the completion of a request that was [posted](Self::post). Returns `None` if there
    /// is no such request. After the connection has ended they still come back, as failures.
    #[doc(alias = "rdma_get_send_comp")]
    pub fn next_completion(&self) -> Result<Option<Completion>> {
        block_on(self.engine.next_completion(Deadline::after(self.write_timeout)))
    }

    /// Waits until the peer's device has every message, and every request has completed. On iWARP
    /// that only means that TCP has the messages.
    pub fn flush(&self) -> Result<()> {
        block_on(self.engine.flush(Deadline::after(self.write_timeout)))
    }

    /// [Flushes](Self::flush), and disconnects. That ends both directions, since RDMA has no
    /// half-closed connection: what the peer is still sending is lost.
    #[doc(alias = "rdma_disconnect")]
    pub fn shutdown(&self) -> Result<()> {
        block_on(self.engine.shutdown(Deadline::after(self.write_timeout)))
    }

    /// Disconnects at once, and gives up what has not been delivered. Other threads stop waiting.
    #[doc(alias = "rdma_disconnect")]
    pub fn abort(&self) -> Result<()> {
        self.engine.link.disconnect()
    }

    /// Sets the [timeout](crate#timeouts) of [`recv`](Self::recv). By default there is none.
    pub fn set_read_timeout(&mut self, timeout: Option<Duration>) {
        self.read_timeout = timeout;
    }

    /// Sets that of the other calls that wait.
    pub fn set_write_timeout(&mut self, timeout: Option<Duration>) {
        self.write_timeout = timeout;
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        if !self.engine.is_idle() {
            let _ = block_on(self.engine.flush(Deadline::after(Some(LINGER))));
        }
    }
}

impl fmt::Debug for Connection {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.engine.link.describe("Connection", f)
    }
}
