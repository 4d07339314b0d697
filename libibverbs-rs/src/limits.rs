//! What a device offers.

use ibvrs_abi::verbs::*;

/// The most that a device offers. A request for more is refused with an error that names the limit.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
#[doc(alias = "ibv_device_attr")]
pub struct Limits {
    /// Queue pairs.
    #[doc(alias = "max_qp")]
    pub qps: u32,
    /// Requests in a QP's send or receive queue.
    #[doc(alias = "max_qp_wr")]
    pub queue_depth: u32,
    /// Pieces of memory in one request.
    #[doc(alias = "max_sge")]
    pub pieces: u32,
    /// Reads and atomics that a QP can have in flight.
    #[doc(alias = "max_qp_init_rd_atom")]
    pub initiator_depth: u32,
    /// Reads and atomics that a QP can be answering at once.
    #[doc(alias = "max_qp_rd_atom")]
    pub responder_resources: u32,
    /// Entries of a completion queue.
    #[doc(alias = "max_cqe")]
    pub cq_entries: u32,
    /// The interrupt vectors that a completion channel can choose from.
    #[doc(alias = "num_comp_vectors")]
    pub vectors: u32,
    /// Receives in a shared receive queue; 0 if the device has none.
    #[doc(alias = "max_srq_wr")]
    pub srq_depth: u32,
    /// Registered regions.
    #[doc(alias = "max_mr")]
    pub regions: u32,
    /// The bytes of one.
    #[doc(alias = "max_mr_size")]
    pub region_size: u64,
    /// Memory windows; 0 if the device has none.
    #[doc(alias = "max_mw")]
    pub windows: u32,
    /// Multicast groups; 0 if the device has none.
    #[doc(alias = "max_mcast_grp")]
    pub multicast_groups: u32,
    /// Whether it has fetch-and-add and compare-and-swap.
    #[doc(alias = "atomic_cap")]
    pub atomics: bool,
    /// Whether it has XRC.
    pub xrc: bool,
    /// Whether it has [on-demand paging](crate::Access::ON_DEMAND).
    #[doc(alias = "odp_caps")]
    pub on_demand_paging: bool,
    /// The ticks of [its clock](crate::Context::clock) in a millisecond; 0 if it has none.
    #[doc(alias = "hca_core_clock")]
    pub clock_khz: u64,
}

impl Limits {
    pub(crate) fn new(extended: &ibv_device_attr_ex, vectors: u32) -> Self {
        let (attr, count) = (&extended.orig_attr, |limit: i32| limit.max(0).cast_unsigned());
        Self {
            qps: count(attr.max_qp),
            queue_depth: count(attr.max_qp_wr),
            pieces: count(attr.max_sge),
            initiator_depth: count(attr.max_qp_init_rd_atom),
            responder_resources: count(attr.max_qp_rd_atom),
            cq_entries: count(attr.max_cqe),
            vectors,
            srq_depth: count(attr.max_srq_wr),
            regions: count(attr.max_mr),
            region_size: attr.max_mr_size,
            windows: count(attr.max_mw),
            multicast_groups: count(attr.max_mcast_grp),
            atomics: attr.atomic_cap != IBV_ATOMIC_NONE,
            xrc: attr.device_cap_flags.contains(IBV_DEVICE_XRC),
            on_demand_paging: extended.odp_caps.general_caps & IBV_ODP_SUPPORT.0 != 0,
            clock_khz: extended.hca_core_clock,
        }
    }
}
