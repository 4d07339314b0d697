//! What a listener or a connection may be told.

use std::{
    net::{IpAddr, SocketAddr},
    time::Duration,
};

use libibverbs_rs::{Context, PathOptions, ProtectionDomain};

use crate::{devices::Devices, runtime::Deadline};

/// The device and the sizes of a connection, or of all those that a listener accepts.
///
/// A [`Connection`](crate::Connection) registers a buffer of the message size for each entry of its
/// two queues, which by default makes 128 KiB.
///
/// ```
/// use cm_client::{Listener, Options};
/// use libibverbs_rs::shm::Fabric;
///
/// // Its ports are the fabric's own, so tests that run in parallel may all use the same.
/// let context = Fabric::private()?.open()?;
/// let options = Options::new().context(&context).message_size(1 << 20).receive_depth(4);
/// let listener = Listener::bind_with("127.0.0.1:7471", &options)?;
/// # Ok::<(), cm_client::Error>(())
/// ```
#[derive(Clone, Debug)]
#[must_use]
#[doc(alias = "rdma_conn_param")]
pub struct Options {
    context: Option<Context>,
    pub(crate) pd: Option<ProtectionDomain>,
    pub(crate) source: Option<SocketAddr>,
    pub(crate) path: PathOptions,
    pub(crate) send_depth: u32,
    pub(crate) receive_depth: u32,
    pub(crate) message_size: u32,
    connect_timeout: Option<Duration>,
}

impl Options {
    /// The defaults, which each method gives.
    pub fn new() -> Self {
        Self {
            context: None,
            pd: None,
            source: None,
            path: PathOptions::new(),
            send_depth: 16,
            receive_depth: 16,
            message_size: 4096,
            connect_timeout: None,
        }
    }

    /// Uses this open device and no other, in place of [the default ones](crate#devices). A listener
    /// rejects the requests that reach another. Each connection gets a PD of its own.
    pub fn context(mut self, context: &Context) -> Self {
        (self.context, self.pd) = (Some(context.clone()), None);
        self
    }

    /// Uses this PD and its device, so that connections can share buffers. Every peer can then
    /// reach all the exposed memory of the PD whose key it has, or guesses.
    pub fn pd(mut self, pd: &ProtectionDomain) -> Self {
        (self.context, self.pd) = (Some(pd.context().clone()), Some(pd.clone()));
        self
    }

    /// Connects from this address of the host, and so from its device. By default the routing
    /// table chooses.
    pub fn source(mut self, address: impl Into<IpAddr>) -> Self {
        self.source = Some((address.into(), 0).into());
        self
    }

    /// The timers, the retries, the read depth and the classes of a connection's QP, for what it sends.
    ///
    /// At the end that connects, the MTU and the traffic class also go into the route, and so hold for both
    /// directions. That is all that a [`Route`](crate::Route) takes from here.
    ///
    /// ```
    /// use libibverbs_rs::PathOptions;
    ///
    /// let options = cm_client::Options::new().path(PathOptions::new().traffic_class(106).mtu(1024));
    /// ```
    #[doc(alias = "rdma_set_option")]
    pub fn path(mut self, path: PathOptions) -> Self {
        self.path = path;
        self
    }

    /// How many messages may be on their way at once, and as many requests. The default is 16.
    pub fn send_depth(mut self, depth: u32) -> Self {
        self.send_depth = depth;
        self
    }

    /// How many messages may wait to be received. The default is 16.
    pub fn receive_depth(mut self, depth: u32) -> Self {
        self.receive_depth = depth;
        self
    }

    /// The most bytes of a message, in either direction. The default is 4096.
    ///
    /// The two ends do not negotiate it. A message that is too long for its receiver ends the
    /// connection, with an error at both ends.
    pub fn message_size(mut self, bytes: u32) -> Self {
        self.message_size = bytes;
        self
    }

    /// How long connecting may take, not counting the lookup of a name. By default it takes as long
    /// as the manager keeps trying, which is about a minute if the peer does not answer.
    pub fn connect_timeout(mut self, timeout: Duration) -> Self {
        self.connect_timeout = Some(timeout);
        self
    }

    pub(crate) fn devices(&self) -> ibvrs_core::Result<Devices> {
        Devices::choose(self.context.as_ref())
    }

    pub(crate) fn deadline(&self) -> Deadline {
        Deadline::after(self.connect_timeout)
    }
}

impl Default for Options {
    fn default() -> Self {
        Self::new()
    }
}
