//! The accepting end, between hearing a request and answering it.

use std::{fmt, net::SocketAddr};

use ibvrs_cm::Reject;
use ibvrs_core::Errno;
use libibverbs_rs::{Context, QueuePair, Rc};

use crate::{
    Connection, Error, Link, Options, Result,
    connection::{Engine, Queues},
    devices::Device,
    id::{Id, gave_up, private_data, terms},
    link::Stage,
    runtime::Runtime,
};

/// The most private data that every transport takes in a reply.
const REPLY: usize = 196;

/// A peer's request to connect, which waits for an answer. Dropping it rejects it.
///
/// No answer waits for the peer, so all may be given in async code.
///
/// ```
/// use cm_client::{Connection, Listener, Options};
///
/// # let options = Options::new().context(&libibverbs_rs::shm::Fabric::private()?.open()?);
/// let listener = Listener::bind_with("127.0.0.1:0", &options)?;
/// let address = listener.local_addr();
/// let client = std::thread::spawn(move || Connection::connect_with(address, b"v1", &options));
///
/// let request = listener.next_request()?;
/// if request.private_data().starts_with(b"v2") {
///     request.accept(b"welcome")?.send(b"hello")?;
/// } else {
///     request.reject(b"try v2")?;
/// }
///
/// let refusal = client.join().unwrap().unwrap_err();
/// assert!(refusal.rejection().unwrap().starts_with(b"try v2"));
/// # Ok::<(), cm_client::Error>(())
/// ```
#[must_use = "dropping it rejects the peer"]
#[doc(alias = "RDMA_CM_EVENT_CONNECT_REQUEST")]
pub struct ConnectRequest {
    pub(crate) id: Id,
    pub(crate) device: Device,
    pub(crate) private_data: Box<[u8]>,
    pub(crate) options: Options,
}

impl ConnectRequest {
    /// The [private data](crate#private-data) that the peer sent.
    pub fn private_data(&self) -> &[u8] {
        &self.private_data
    }

    /// The device that it came to.
    pub fn context(&self) -> &Context {
        self.device.context()
    }

    /// The address that it came to.
    #[doc(alias = "rdma_get_local_addr")]
    pub fn local_addr(&self) -> SocketAddr {
        self.id.addresses()[0]
    }

    /// The peer's.
    #[doc(alias = "rdma_get_peer_addr")]
    pub fn peer_addr(&self) -> SocketAddr {
        self.id.addresses()[1]
    }

    /// Accepts with this private data, and the listener's options.
    #[doc(alias = "rdma_accept")]
    pub fn accept(self, private_data: &[u8]) -> Result<Connection> {
        self.open(private_data).map(Connection::new)
    }

    pub(crate) fn open<R: Runtime>(self, private_data: &[u8]) -> Result<Engine<R>> {
        let queues = Queues::new(self.context(), &self.options)?;
        Engine::new(self.accept_qp(&queues.sender.qp, private_data)?, queues)
    }

    /// Accepts with a new QP of your own, on the request's [device](Self::context).
    ///
    /// Post its receives first, since the peer may send at once. Send on it only after the link's
    /// [`Established`](crate::Event::Established), or the peer's first message.
    #[doc(alias = "rdma_accept")]
    pub fn accept_qp(self, qp: &QueuePair<Rc>, private_data: &[u8]) -> Result<Link> {
        let Self { id, device, private_data: theirs, .. } = self;
        let terms = terms(private_data).map_err(Error::of("accept"))?;
        device.check(qp.pd().context(), "the QP").map_err(Error::of("accept"))?;
        let Err(error) = id.prepare(qp).and_then(|()| id.raw.accept(Some(terms))) else {
            return Ok(Link::new(id, theirs, Stage::Accepted));
        };
        // The manager has no word for a request that was withdrawn, but this is its only objection
        // to one with a sound QP and a reply that fits.
        let withdrawn = matches!(error.errno(), Errno::EINVAL | Errno::ECONNRESET | Errno::EPIPE)
            && private_data.len() <= REPLY
            && !id.raw.public_id().has_refused();
        Err(Error::of("accept")(if withdrawn { gave_up() } else { error }))
    }

    /// Refuses with this private data, which the peer finds in [`Error::rejection`]. If the data is
    /// too long, the request is rejected without it.
    #[doc(alias = "rdma_reject")]
    pub fn reject(self, private_data: &[u8]) -> Result<()> {
        let reject = |data| self.id.raw.reject(Reject::Consumer, &data);
        self::private_data(private_data).and_then(reject).map_err(Error::of("reject"))
    }
}

impl fmt::Debug for ConnectRequest {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.id.describe("ConnectRequest", f)
    }
}
