//! The verbs of queues.

use std::{mem::MaybeUninit, sync::Arc};

use ibvrs_abi::verbs::*;
use ibvrs_core::{
    Cookie, CqSpec, Created, Device, Error, EventCounts, Events, Pd, Provider, QpGrant, QpSpec,
    Result, WorkError, rules,
};

use crate::{
    Shm,
    cq::{Channel, Cq},
    limits::MAX_INLINE,
    qp::{Qp, Recvs, Sends},
    shared::Urgency,
};

/// What an RC QP can send.
pub const OPERATIONS: ibv_qp_create_send_ops_flags = IBV_QP_EX_WITH_SEND
    .union(IBV_QP_EX_WITH_SEND_WITH_IMM)
    .union(IBV_QP_EX_WITH_RDMA_WRITE)
    .union(IBV_QP_EX_WITH_RDMA_WRITE_WITH_IMM)
    .union(IBV_QP_EX_WITH_RDMA_READ)
    .union(IBV_QP_EX_WITH_ATOMIC_CMP_AND_SWP)
    .union(IBV_QP_EX_WITH_ATOMIC_FETCH_AND_ADD);

/// The type of an object that the device does not have.
pub type Never = std::convert::Infallible;

impl Provider for Shm {
    type Channel = Channel;
    type Cq = Arc<Cq>;
    type Qp = Arc<Qp>;
    type Srq = Never;
    type Ah = Never;
    type Sends<'a> = Sends<'a>;
    type Recvs<'a> = Recvs<'a>;

    fn create_channel(&self) -> Result<Channel> {
        self.node()?;
        Events::new().map(Arc::new)
    }

    fn cq_event(&self, channel: &Channel) -> Result<Cookie> {
        self.node()?;
        Ok(channel.next()?.0)
    }

    fn create_cq(&self, spec: &CqSpec<'_, Channel>) -> Result<Created<Arc<Cq>, u32>> {
        let node = self.node()?;
        rules::check_cq(&self.limits(), spec.entries)?;
        rules::check_vector(spec.vector, self.completion_vectors())?;
        let handle = node.tables().cq_slots.take()?;
        let (cq, granted) =
            Cq::new(handle, spec).inspect_err(|_| node.tables().cq_slots.free(handle))?;
        Ok(Created { object: Arc::new(cq), handle, granted })
    }

    fn resize_cq(&self, cq: &Arc<Cq>, entries: u32) -> Result<u32> {
        rules::check_cq(&self.limits(), entries)?;
        cq.resize(self.node()?, entries)
    }

    fn arm_cq(&self, cq: &Arc<Cq>, solicited_only: bool) -> Result<(), WorkError> {
        cq.arm(self.node()?, if solicited_only { Urgency::Solicited } else { Urgency::Ordinary });
        Ok(())
    }

    #[inline(always)]
    fn poll_cq(&self, cq: &Arc<Cq>, out: &mut [MaybeUninit<ibv_wc>]) -> Result<usize, WorkError> {
        cq.poll(self.node()?, out)
    }

    fn destroy_cq(&self, cq: &Arc<Cq>) -> Result<EventCounts> {
        self.end(|node| cq.close(node).inspect(|_| node.tables().cq_slots.free(cq.index)))
    }

    fn send_operations(&self, kind: ibv_qp_type) -> ibv_qp_create_send_ops_flags {
        if kind == IBV_QPT_RC { OPERATIONS } else { ibv_qp_create_send_ops_flags::empty() }
    }

    fn create_qp(&self, spec: &QpSpec<'_, Arc<Cq>, Never>) -> Result<Created<Arc<Qp>, QpGrant>> {
        let node = self.node()?;
        if spec.kind != IBV_QPT_RC {
            return Err(Error::unsupported(format_args!("QPs of type {:?}", spec.kind)));
        }
        rules::check_qp(&self.limits(), &spec.cap, false)?;
        rules::at_most("max_inline_data", spec.cap.max_inline_data, MAX_INLINE)?;
        let qp = Qp::create(node, spec)?;
        let handle = qp.index();
        Ok(Created { granted: QpGrant { number: qp.number, cap: qp.cap() }, object: qp, handle })
    }

    fn modify_qp(&self, qp: &Arc<Qp>, attr: &ibv_qp_attr, mask: ibv_qp_attr_mask) -> Result<()> {
        qp.modify(self.node()?, self, attr, mask)
    }

    fn query_qp(&self, qp: &Arc<Qp>, _: ibv_qp_attr_mask) -> Result<(ibv_qp_attr, bool)> {
        qp.query(self.node()?)
    }

    #[inline(always)]
    fn begin_sends<'a>(&'a self, qp: &'a Arc<Qp>) -> Sends<'a> {
        Sends::begin(&self.node, qp)
    }

    #[inline(always)]
    fn begin_recvs<'a>(&'a self, qp: &'a Arc<Qp>) -> Result<Recvs<'a>, WorkError> {
        Recvs::begin(self.node()?, qp)
    }

    fn destroy_qp(&self, qp: &Arc<Qp>) -> Result<EventCounts> {
        self.end(|node| qp.destroy(node))
    }

    fn create_srq(
        &self,
        _: Pd,
        _: &ibv_srq_attr,
        _: Cookie,
    ) -> Result<Created<Never, ibv_srq_attr>> {
        Err(Error::unsupported("shared receive queues"))
    }

    fn modify_srq(&self, srq: &Never, _: &ibv_srq_attr, _: ibv_srq_attr_mask) -> Result<()> {
        match *srq {}
    }

    fn query_srq(&self, srq: &Never) -> Result<ibv_srq_attr> {
        match *srq {}
    }

    fn begin_srq_recvs<'a>(&'a self, srq: &'a Never) -> Recvs<'a> {
        match *srq {}
    }

    fn destroy_srq(&self, srq: &Never) -> Result<EventCounts> {
        match *srq {}
    }

    fn create_ah(&self, _: Pd, _: &ibv_ah_attr) -> Result<Created<Never>> {
        Err(Error::unsupported("address handles"))
    }

    fn destroy_ah(&self, ah: &Never) -> Result<()> {
        match *ah {}
    }
}
