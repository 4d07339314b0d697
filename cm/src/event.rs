//! Events, and what a failed one means.

use std::sync::Arc;

use ibvrs_abi::{rdmacm::*, verbs::ibv_ah_attr};
use ibvrs_core::{Errno, Error, Result, errno_of};

use crate::{Id, Params, PrivateData, PublicId, Reject, acks::Acks};

/// Something that happened to an id. Dropping it acknowledges it.
pub struct Event<F: PublicId> {
    /// The id. For a connection request it is new.
    pub id: Arc<Id<F>>,
    /// For a connection request, the id that listened.
    pub listener: Option<Arc<Id<F>>>,
    /// What happened.
    pub kind: rdma_cm_event_type,
    /// Zero, a negative errno, or a positive reason from the peer.
    pub status: i32,
    /// What came with it.
    pub detail: Detail,
    /// Why it is a failure, if acting on it here made it one.
    pub fault: Option<Error>,
    /// The count of the group that it is about.
    pub(crate) group: Option<Arc<Acks>>,
}

/// The contents of an [`Event`].
#[derive(Clone, Debug)]
pub enum Detail {
    /// The peer's parameters, with the two depths as this end needs them.
    Connection(Params),
    /// How to send to a UD service or a multicast group.
    Datagram {
        /// From the service.
        private_data: PrivateData,
        /// For the address handle.
        address: ibv_ah_attr,
        /// For each send.
        qp_num: u32,
        /// For each send.
        qkey: u32,
        /// For a group, what was given when joining it.
        tag: Option<usize>,
    },
    /// What was given to [`Id::post_event`].
    User(u64),
}

impl<F: PublicId> Event<F> {
    /// The event as the result of the call that led to it.
    pub fn outcome(&self) -> Result<()> {
        let errno = match (self.kind, self.status) {
            (_, 0) => return Ok(()),
            (RDMA_CM_EVENT_REJECTED, _) => Errno::ECONNREFUSED,
            (_, status) => errno_of(status.wrapping_abs()),
        };
        let peer = self.id.route().destination.map_or("the peer".to_owned(), |to| to.to_string());
        let cause = match (self.kind, self.status) {
            (RDMA_CM_EVENT_ADDR_ERROR, _) => format!("no RDMA device reaches {peer}"),
            (RDMA_CM_EVENT_ROUTE_ERROR, _) => format!("there is no path to {peer}"),
            (RDMA_CM_EVENT_REJECTED, status) if status == Reject::NoListener as i32 => {
                format!("nothing listens at {peer}")
            }
            (RDMA_CM_EVENT_REJECTED, status) if status == Reject::Consumer as i32 => {
                format!("the program at {peer} rejected the connection, or ended")
            }
            (RDMA_CM_EVENT_REJECTED, 1..) => format!("{peer} rejected it: reason {}", self.status),
            (RDMA_CM_EVENT_UNREACHABLE, 1..) => format!("{peer} has no such datagram service"),
            (RDMA_CM_EVENT_UNREACHABLE, _) => format!("{peer} does not answer"),
            (kind, _) => format!("{kind:?} with {peer}: {}", errno.desc()),
        };
        Err(Error::new(errno, cause))
    }
}

impl<F: PublicId> Drop for Event<F> {
    fn drop(&mut self) {
        self.group.iter().for_each(|acks| acks.add());
        self.listener.as_ref().unwrap_or(&self.id).acks.add();
    }
}
