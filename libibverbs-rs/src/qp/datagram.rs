//! Where datagrams go.

use std::{fmt, sync::Arc};

use ibvrs_abi::verbs::*;
use ibvrs_core::{Target, WorkError};
use ibvrs_devices::reply_address;
use zerocopy::FromBytes;

use super::{Endpoint, QueuePair};
use crate::{
    Completion, Error, Gid, Operation, ProtectionDomain, Result, Ud, backend, domain::DomainId,
    error::note, in_flight::Dependency, service::Datagram,
};

const CALL: &str = "create destination";
/// The number by which all members of a group are reached.
const GROUP_QP: u32 = 0xff_ffff;

/// A UD or SRD QP, or a multicast group, ready to be [sent to](crate::Request::send_to) by any such QP of one
/// protection domain. Making one is a call to the kernel, and cloning one is cheap.
#[derive(Clone)]
#[doc(alias("ibv_ah", "ibv_destroy_ah"))]
pub struct Destination {
    handle: Arc<Handle>,
    number: u32,
    qkey: u32,
}

struct Handle {
    object: Box<dyn backend::Address>,
    pd: ProtectionDomain,
}

impl Dependency for Handle {}

impl Drop for Handle {
    fn drop(&mut self) {
        let _ = note("destroy address handle", self.object.destroy());
    }
}

impl ProtectionDomain {
    /// The UD QP or the group at an address that a connection manager has found. A program that
    /// exchanges [endpoints](Endpoint) uses [`QueuePair::destination`] instead.
    #[doc(alias = "ibv_create_ah")]
    pub fn create_destination(
        &self,
        address: &ibv_ah_attr,
        qp_number: u32,
        qkey: u32,
    ) -> Result<Destination> {
        let made = self.object().create_address(address);
        let handle = Handle { object: made.map_err(Error::of(CALL))?, pd: self.clone() };
        Ok(Destination { handle: Arc::new(handle), number: qp_number, qkey })
    }
}

impl Destination {
    /// The number of the QP; 0xffffff for a group.
    pub fn qp_number(&self) -> u32 {
        self.number
    }

    /// `within`, at this destination.
    #[inline(always)]
    pub(crate) fn target(
        &self,
        domain: DomainId,
        within: Target<'_, Box<dyn backend::Address>>,
    ) -> Result<Target<'_, Box<dyn backend::Address>>, WorkError> {
        if self.handle.pd.id() != domain {
            return Err(WorkError::Invalid(
                &"the destination belongs to another protection domain",
            ));
        }
        let (ah, qpn, qkey) = (&self.handle.object, self.number, self.qkey);
        Ok(match within {
            Target::Memory { address, rkey } => Target::MemoryAt { ah, qpn, qkey, address, rkey },
            _ => Target::Datagram { ah, qpn, qkey },
        })
    }

    #[inline(always)]
    pub(crate) fn as_dependency(&self) -> Arc<dyn Dependency> {
        self.handle.clone()
    }
}

impl<T: Datagram> QueuePair<T> {
    /// The QP with this [endpoint](Self::endpoint), which is of the same service.
    #[doc(alias = "ibv_create_ah")]
    pub fn destination(&self, peer: &Endpoint) -> Result<Destination> {
        let attr = self.shared.path.towards(T::KIND, peer).map_err(Error::of(CALL))?;
        self.pd.create_destination(&attr.ah_attr, peer.number, peer.psn_or_qkey)
    }
}

impl QueuePair<Ud> {
    /// The longest datagram that its port carries.
    pub fn mtu(&self) -> u32 {
        128 << self.shared.path.attr.path_mtu.0
    }

    /// The sender of a datagram that this QP has received, which is taken to have the same Q_Key. The
    /// completion must still have its buffer.
    #[doc(alias("ibv_create_ah_from_wc", "ibv_init_ah_from_wc"))]
    pub fn sender_of(&self, received: &Completion) -> Result<Destination> {
        received.check()?;
        let is_ours =
            received.operation() == Operation::Receive && received.qp_number() == self.number();
        let header = received.buffer().and_then(|it| ibv_grh::read_from_bytes(it.header()).ok());
        let Some(header) = header.filter(|_| is_ours) else {
            return Err(Error::invalid(CALL, "the completion holds no datagram of this QP's"));
        };
        let (device, attr) = (self.pd.context().provider(), &self.shared.path.attr);
        let source = Some(attr.ah_attr.grh.sgid_index);
        let address = reply_address(device, attr.port_num, &received.wc, Some(&header), source);
        let address = address.map_err(Error::of(CALL))?;
        self.pd.create_destination(&address, received.wc.src_qp, attr.qkey)
    }

    /// The multicast group with this GID and LID, whose members have this QP's Q_Key.
    ///
    /// This and [`attach`](Self::attach) tell only the device. `cm-client` joins a group by its IP
    /// address, which also tells the subnet manager or the switches.
    #[doc(alias = "ibv_create_ah")]
    pub fn group(&self, gid: Gid, lid: u16) -> Result<Destination> {
        let address = ibv_ah_attr { is_global: 1, ..self.shared.path.address(gid, lid) };
        self.pd.create_destination(&address, GROUP_QP, self.shared.path.attr.qkey)
    }

    /// Has it receive a multicast group's datagrams, until it is detached or dropped.
    #[doc(alias = "ibv_attach_mcast")]
    pub fn attach(&self, gid: Gid, lid: u16) -> Result<()> {
        self.shared.set_multicast(gid, lid, true)
    }

    /// Undoes [`attach`](Self::attach).
    #[doc(alias = "ibv_detach_mcast")]
    pub fn detach(&self, gid: Gid, lid: u16) -> Result<()> {
        self.shared.set_multicast(gid, lid, false)
    }
}

impl fmt::Debug for Destination {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Destination").field("qp_number", &self.number).finish_non_exhaustive()
    }
}
