//! What carries the messages of connections.
//!
//! The interface is that of the kernel's `rdma_cm` device, down to the form of its events. shm0's
//! transport imitates it, so that one state machine serves both.

mod kernel;
pub mod shm;

use std::{os::fd::AsFd, sync::Arc};

use ibvrs_abi::{kernel::ucma::*, rdmacm::*, verbs::*};
use ibvrs_core::{Cookie, Result};
use ibvrs_shm::Fabric;

use crate::{Address, Ece, Params, PrivateData, Reject, verbs::DeviceKey};

/// A choice of transport.
#[derive(Clone)]
pub enum TransportKind {
    /// The kernel's, for the kernel's devices.
    Kernel,
    /// shm0's, on one host of a fabric. With a GUID, ids keep to that device where they have a choice.
    Shm(Arc<shm::Manager>, Option<u64>),
}

impl TransportKind {
    /// shm0's, for the host of the open device with this GUID, or for that device alone. Its threads start with the first channel, and end once neither a
    /// channel nor a `TransportKind` is left.
    pub fn shm(fabric: &Fabric, guid: u64, is_alone: bool) -> Result<Self> {
        Ok(Self::Shm(shm::Manager::of(fabric, guid)?, is_alone.then_some(guid)))
    }

    pub(crate) fn open(&self) -> Result<Box<dyn Transport>> {
        Ok(match self {
            Self::Kernel => Box::new(kernel::Kernel::open()?),
            Self::Shm(manager, only) => Box::new(shm::Shm::open(manager, *only)?),
        })
    }
}

/// An option of an id.
#[derive(Clone, Copy, Debug)]
pub enum Setting<'a> {
    /// The type of service of its packets.
    Tos(u8),
    /// Whether it shares its port with other ids that do not listen.
    ReuseAddress(bool),
    /// Whether an IPv6 wildcard leaves IPv4 to others.
    FamilyOnly(bool),
    /// Its QP's timeout, as 4.096 µs times this power of two.
    AckTimeout(u8),
    /// A path to use instead of resolving one. A route event follows.
    Path(&'a [ibv_path_data]),
}

/// A transport's name for an id or a group. It may be used again once that has ended.
pub type Handle = u32;

/// Where an id is.
pub struct IdAddresses {
    pub source: Option<Address>,
    pub destination: Option<Address>,
    pub device: Option<DeviceKey>,
    pub port: u8,
    pub pkey: u16,
}

/// One channel of a transport. The calls that end something return how many events it has had.
pub trait Transport: AsFd + Send + Sync {
    fn create(&self, cookie: Cookie, space: rdma_port_space, kind: ibv_qp_type) -> Result<Handle>;
    fn destroy(&self, id: Handle) -> Result<u32>;
    /// Takes an id over from another channel, with its unread events.
    fn adopt(&self, id: Handle, from: &dyn Transport) -> Result<u32>;
    fn set(&self, id: Handle, setting: Setting<'_>) -> Result<()>;

    fn bind(&self, id: Handle, address: &Address) -> Result<()>;
    fn resolve_address(
        &self,
        id: Handle,
        from: Option<&Address>,
        to: &Address,
        ms: u32,
    ) -> Result<()>;
    fn resolve_route(&self, id: Handle, ms: u32) -> Result<()>;
    /// Asks the subnet for the providers of a service, by name or by number.
    fn resolve_service(&self, id: Handle, service: &str) -> Result<()>;

    fn addresses(&self, id: Handle) -> Result<IdAddresses>;
    /// This end's GID, and the other's.
    fn gids(&self, id: Handle) -> Result<[ibv_gid; 2]>;
    fn paths(&self, id: Handle) -> Result<Vec<ibv_path_data>>;
    fn services(&self, id: Handle) -> Result<Vec<ib_user_service_rec>>;
    fn qp_attributes(
        &self,
        id: Handle,
        state: ibv_qp_state,
    ) -> Result<(ibv_qp_attr, ibv_qp_attr_mask)>;

    fn listen(&self, id: Handle, backlog: i32) -> Result<()>;
    fn connect(&self, id: Handle, params: &Params, ece: Ece) -> Result<()>;
    /// Until this call, an id from a request has no cookie and no events.
    fn accept(&self, id: Handle, cookie: Cookie, params: &Params, ece: Ece) -> Result<()>;
    fn reject(&self, id: Handle, reason: Reject, data: &PrivateData) -> Result<()>;
    /// Tells the accepting end that this one is ready.
    fn establish(&self, id: Handle) -> Result<()>;
    fn notify(&self, id: Handle, event: ibv_event_type) -> Result<()>;
    fn disconnect(&self, id: Handle) -> Result<()>;

    fn join(
        &self,
        id: Handle,
        cookie: Cookie,
        group: &Address,
        role: rdma_cm_mc_join_flags,
    ) -> Result<Handle>;
    fn leave(&self, group: Handle) -> Result<u32>;

    fn post_event(
        &self,
        id: Handle,
        kind: rdma_cm_event_type,
        status: i32,
        value: u64,
    ) -> Result<()>;
    /// Waits as reading the descriptor would, and is a cancellation point.
    fn next_event(&self) -> Result<rdma_ucm_event_resp>;
}

/// An event's parameter, which starts with `bytes`.
fn event_param(bytes: &[u8]) -> EventParam {
    std::array::from_fn(|at| bytes.get(at).copied().unwrap_or(0))
}
