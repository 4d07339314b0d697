//! What a device offers.

use ibvrs_abi::verbs::*;

use crate::Context;

/// The most that a device offers. A request for more is refused with an error that names the limit.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Limits {
    /// Queue pairs.
    pub qps: u32,
    /// Requests in a QP's send or receive queue.
    pub queue_depth: u32,
    /// Pieces of memory in one request.
    pub pieces: u32,
    /// Reads and atomics that a QP can have in flight.
    pub initiator_depth: u32,
    /// Reads and atomics that a QP can be answering at once.
    pub responder_resources: u32,
    /// Entries of a completion queue.
    pub cq_entries: u32,
    /// The interrupt vectors that a completion channel can choose from.
    pub vectors: u32,
    /// Receives in a shared receive queue; 0 if the device has none.
    pub srq_depth: u32,
    /// Registered regions.
    pub regions: u32,
    /// The bytes of one.
    pub region_size: u64,
    /// Memory windows; 0 if the device has none.
    pub windows: u32,
    /// Multicast groups; 0 if the device has none.
    pub multicast_groups: u32,
    /// Whether it has fetch-and-add and compare-and-swap.
    pub atomics: bool,
    /// Whether it has XRC.
    pub xrc: bool,
}

impl Limits {
    pub(crate) fn new(context: &Context) -> Self {
        let (attr, count) = (context.attr(), |limit: i32| limit.max(0).cast_unsigned());
        Self {
            qps: count(attr.max_qp),
            queue_depth: count(attr.max_qp_wr),
            pieces: count(attr.max_sge),
            initiator_depth: count(attr.max_qp_init_rd_atom),
            responder_resources: count(attr.max_qp_rd_atom),
            cq_entries: count(attr.max_cqe),
            vectors: context.provider().completion_vectors(),
            srq_depth: count(attr.max_srq_wr),
            regions: count(attr.max_mr),
            region_size: attr.max_mr_size,
            windows: count(attr.max_mw),
            multicast_groups: count(attr.max_mcast_grp),
            atomics: attr.atomic_cap != IBV_ATOMIC_NONE,
            xrc: attr.device_cap_flags.contains(IBV_DEVICE_XRC),
        }
    }
}
