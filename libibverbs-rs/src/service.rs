//! The transport services of queue pairs, as types, and what each can do.

use ibvrs_abi::verbs::*;

/// A reliable connection. It has every operation.
#[derive(Clone, Copy, Debug)]
#[doc(alias = "IBV_QPT_RC")]
pub enum Rc {}

/// An unreliable connection: sends and writes, which may be lost.
#[derive(Clone, Copy, Debug)]
#[doc(alias = "IBV_QPT_UC")]
pub enum Uc {}

/// Unreliable datagrams: sends of up to one MTU, to any UD QP or multicast group.
#[derive(Clone, Copy, Debug)]
#[doc(alias = "IBV_QPT_UD")]
pub enum Ud {}

/// EFA's scalable reliable datagrams: sends, reads and writes to any SRD QP. Each arrives once or fails, but
/// they arrive and complete in any order. Every request is signalled.
#[derive(Clone, Copy, Debug)]
#[doc(alias("IBV_QPT_DRIVER", "EFADV_QP_DRIVER_TYPE_SRD", "efadv_create_qp_ex"))]
pub enum Srd {}

/// The sending end of an extended reliable connection, whose requests each
/// [name an SRQ](crate::Request::via) of an [`XrcDomain`](crate::XrcDomain).
#[derive(Clone, Copy, Debug)]
#[doc(alias = "IBV_QPT_XRC_SEND")]
pub enum Xrc {}

impl Ud {
    /// The bytes that a receive needs beyond those of the datagram, for its routing header.
    #[doc(alias = "ibv_grh")]
    pub const HEADER: u32 = 40;
}

/// Whether each request of such a QP names its destination.
pub(crate) const fn is_datagram(kind: ibv_qp_type) -> bool {
    matches!(kind, IBV_QPT_UD | IBV_QPT_DRIVER)
}

pub(crate) mod sealed {
    pub trait Kind: Send + Sync + 'static {
        const KIND: ibvrs_abi::verbs::ibv_qp_type;
        /// The bytes before a received message.
        const HEADER: u32 = 0;
        const IS_DATAGRAM: bool = super::is_datagram(Self::KIND);
    }
}

impl sealed::Kind for Rc {
    const KIND: ibv_qp_type = IBV_QPT_RC;
}

impl sealed::Kind for Uc {
    const KIND: ibv_qp_type = IBV_QPT_UC;
}

impl sealed::Kind for Ud {
    const KIND: ibv_qp_type = IBV_QPT_UD;
    const HEADER: u32 = Self::HEADER;
}

impl sealed::Kind for Srd {
    const KIND: ibv_qp_type = IBV_QPT_DRIVER;
}

impl sealed::Kind for Xrc {
    const KIND: ibv_qp_type = IBV_QPT_XRC_SEND;
}

/// [`Rc`], [`Uc`], [`Ud`], [`Srd`] or [`Xrc`].
#[doc(alias = "ibv_qp_type")]
pub trait Service: sealed::Kind {}
impl Service for Rc {}
impl Service for Uc {}
impl Service for Ud {}
impl Service for Srd {}
impl Service for Xrc {}

/// A service whose requests each name their [`Destination`](crate::Destination).
#[diagnostic::on_unimplemented(
    message = "a `{Self}` queue pair has one peer",
    note = "its messages are posted with `Request::send`"
)]
pub trait Datagram: Receives {}
impl Datagram for Ud {}
impl Datagram for Srd {}

/// A service with one peer, which can be sent and written to.
#[diagnostic::on_unimplemented(
    message = "a `{Self}` queue pair has no connection",
    note = "datagrams are posted with `Request::send_to`"
)]
pub trait Connected: Service {}
impl Connected for Rc {}
impl Connected for Uc {}
impl Connected for Xrc {}

/// A service that has RDMA reads and atomics.
#[diagnostic::on_unimplemented(message = "a `{Self}` queue pair has no RDMA reads or atomics")]
pub trait Reliable: Connected {}
impl Reliable for Rc {}
impl Reliable for Xrc {}

/// A service whose queue pairs receive.
#[diagnostic::on_unimplemented(message = "a `{Self}` queue pair only sends")]
pub trait Receives: Service {}
impl Receives for Rc {}
impl Receives for Uc {}
impl Receives for Ud {}
impl Receives for Srd {}
