//! What differs between the kernel's drivers.

use std::{mem::MaybeUninit, ops::RangeInclusive};

use ibvrs_abi::{kernel::ioctl::rdma_driver_id, verbs::*};
use ibvrs_core::{Errno, RecvBatch, Result, SendBatch, WorkError};

use super::{Object, Qp};
use crate::{Udata, Uverbs, Wire, refused};

/// The user-space half of a kernel driver.
///
/// The kernel makes each object and answers with the driver's private `*Reply`, from which the
/// driver's `attach_*` maps the rings. If that fails, the object is destroyed again.
#[allow(missing_docs, reason = "the types and verbs are those of `Provider`")]
pub trait Driver: Send + Sync + Sized + 'static {
    /// The kernel's id of the driver.
    const ID: rdma_driver_id;
    /// The versions of private data that this driver speaks.
    const ABI: RangeInclusive<u64>;
    /// The most inline data that the kernel grants, which no query tells.
    const MAX_INLINE: u32;
    /// The inline data that every QP has room for, whatever the kernel says it granted.
    const MIN_INLINE: u32 = 0;
    /// Whether the kernel addresses a region by its iova, instead of silently ignoring that.
    const HAS_IOVA: bool = true;

    type ContextReply: Wire;
    type MrRequest: Wire;
    type MrReply: Wire;
    type CqReply: Wire;
    type QpReply: Wire;
    type SrqReply: Wire;
    type AhReply: Wire;

    type Cq: Send + Sync;
    type Qp: Send + Sync;
    type Srq: Send + Sync;
    type Ah: Send + Sync;
    type Sends<'a>: SendBatch<Object<Self::Ah>>;
    type Recvs<'a>: RecvBatch;

    fn attach_cq(uverbs: &Uverbs, reply: Self::CqReply) -> Result<Self::Cq>;
    fn attach_qp(uverbs: &Uverbs, qp: &Qp<Self::QpReply>, has_srq: bool) -> Result<Self::Qp>;
    fn attach_srq(uverbs: &Uverbs, reply: Self::SrqReply, attr: &ibv_srq_attr)
    -> Result<Self::Srq>;
    fn attach_ah(reply: Self::AhReply) -> Result<Self::Ah>;

    fn send_operations(kind: ibv_qp_type) -> ibv_qp_create_send_ops_flags;
    fn begin_sends<'a>(uverbs: &'a Uverbs, qp: &'a Qp<Self::Qp>) -> Self::Sends<'a>;
    fn begin_recvs<'a>(
        uverbs: &'a Uverbs,
        qp: &'a Qp<Self::Qp>,
    ) -> Result<Self::Recvs<'a>, WorkError>;
    fn begin_srq_recvs<'a>(uverbs: &'a Uverbs, srq: &'a Object<Self::Srq>) -> Self::Recvs<'a>;
    fn poll_cq(
        uverbs: &Uverbs,
        cq: &Object<Self::Cq>,
        out: &mut [MaybeUninit<ibv_wc>],
    ) -> Result<usize, WorkError>;

    fn arm_cq(uverbs: &Uverbs, cq: &Object<Self::Cq>, solicited_only: bool) -> Result<(), Errno> {
        uverbs.arm_cq(cq.handle, solicited_only)
    }

    fn resize_cq(uverbs: &Uverbs, cq: &Object<Self::Cq>, entries: u32) -> Result<u32> {
        uverbs.resize_cq(cq.handle, entries, Udata::default()).map_err(refused)
    }

    fn modify_srq(
        uverbs: &Uverbs,
        srq: &Object<Self::Srq>,
        attr: &ibv_srq_attr,
        mask: ibv_srq_attr_mask,
    ) -> Result<()> {
        uverbs.modify_srq(srq.handle, attr, mask, Udata::default()).map_err(refused)
    }
}
