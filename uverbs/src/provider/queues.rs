//! [`Provider`] for a kernel device.

use std::{
    mem::MaybeUninit,
    os::fd::{AsFd, AsRawFd, OwnedFd},
    sync::atomic::Ordering::Relaxed,
};

use ibvrs_abi::verbs::*;
use ibvrs_core::{
    Cookie, CqSpec, Created, EventCounts, Pd, Provider, QpGrant, QpSpec, Result, WorkError,
};

use super::{Driver, Kernel, Object, Qp};
use crate::{
    CqRequest, QpOwner, QpRequest, SrqGrant, SrqKind, SrqRequest, Udata, read_cq_event, refused,
};

impl<D: Driver> Provider for Kernel<D> {
    type Channel = OwnedFd;
    type Cq = Object<D::Cq>;
    type Qp = Qp<D::Qp>;
    type Srq = Object<D::Srq>;
    type Ah = Object<D::Ah>;
    type Sends<'a> = D::Sends<'a>;
    type Recvs<'a> = D::Recvs<'a>;

    fn create_channel(&self) -> Result<OwnedFd> {
        self.uverbs.create_channel().map_err(refused)
    }

    fn cq_event(&self, channel: &OwnedFd) -> Result<Cookie> {
        read_cq_event(channel.as_fd()).map_err(refused)
    }

    fn create_cq(&self, spec: &CqSpec<'_, OwnedFd>) -> Result<Created<Self::Cq, u32>> {
        let mut reply = D::CqReply::default();
        let request = CqRequest {
            entries: spec.entries,
            vector: spec.vector,
            channel: spec.channel.map_or(-1, AsRawFd::as_raw_fd),
            cookie: spec.cookie,
            events: self.events(),
            ignore_overrun: spec.ignore_overrun,
            timestamps: false,
            always_stamps: false,
            buffer: None,
        };
        let made = self.uverbs.create_cq(&request, Udata::reply(&mut reply));
        let made = made.map_err(|errno| {
            self.inquiry().no_cq(errno, spec.entries, spec.vector, self.vectors)
        })?;
        let handle = made.cq_handle;
        let inner = D::attach_cq(&self.uverbs, reply)
            .inspect_err(|_| _ = self.uverbs.destroy_cq(handle))?;
        Ok(Created { object: Object { handle, inner }, handle, granted: made.cqe })
    }

    fn resize_cq(&self, cq: &Self::Cq, entries: u32) -> Result<u32> {
        D::resize_cq(&self.uverbs, cq, entries)
            .map_err(|error| self.inquiry().cq_not_resized(error, entries))
    }

    fn modify_cq(&self, cq: &Self::Cq, attr: &ibv_modify_cq_attr) -> Result<()> {
        self.uverbs.modify_cq(cq.handle, attr, Udata::default()).map_err(refused)
    }

    #[inline(always)]
    fn arm_cq(&self, cq: &Self::Cq, solicited_only: bool) -> Result<(), WorkError> {
        D::arm_cq(&self.uverbs, cq, solicited_only).map_err(WorkError::Kernel)
    }

    #[inline(always)]
    fn poll_cq(&self, cq: &Self::Cq, out: &mut [MaybeUninit<ibv_wc>]) -> Result<usize, WorkError> {
        D::poll_cq(&self.uverbs, cq, out)
    }

    fn destroy_cq(&self, cq: &Self::Cq) -> Result<EventCounts> {
        self.uverbs.destroy_cq(cq.handle).map_err(refused)
    }

    fn send_operations(&self, kind: ibv_qp_type) -> ibv_qp_create_send_ops_flags {
        D::send_operations(kind)
    }

    fn create_qp(
        &self,
        spec: &QpSpec<'_, Self::Cq, Self::Srq>,
    ) -> Result<Created<Self::Qp, QpGrant>> {
        let QpSpec { kind, pd, send_cq, recv_cq, srq, cap, signal_all, cookie } = *spec;
        let request = QpRequest {
            kind,
            owner: QpOwner::Pd(pd),
            send_cq: Some(send_cq.handle),
            recv_cq: Some(recv_cq.handle),
            srq: srq.map(|srq| srq.handle),
            table: None,
            cap,
            signal_all,
            flags: None,
            cookie,
            events: self.events(),
        };
        let mut reply = D::QpReply::default();
        let (handle, mut granted) = self
            .uverbs
            .create_qp(&request, Udata::reply(&mut reply))
            .map_err(|errno| self.inquiry().no_qp(errno, &cap, srq.is_some(), D::MAX_INLINE))?;

        granted.cap.max_inline_data = granted.cap.max_inline_data.max(D::MIN_INLINE);
        let (cap, state) = (granted.cap, IBV_QPS_RESET.0.into());
        let made = Qp { handle, kind, cap, signal_all, state, inner: reply };
        let inner = D::attach_qp(&self.uverbs, &made, srq.is_some())
            .inspect_err(|_| _ = self.uverbs.destroy_qp(handle))?;
        let object = Qp { handle, kind, cap, signal_all, state: made.state, inner };
        Ok(Created { object, handle, granted })
    }

    fn modify_qp(&self, qp: &Self::Qp, attr: &ibv_qp_attr, mask: ibv_qp_attr_mask) -> Result<()> {
        self.uverbs.modify_qp(qp.handle, attr, mask, Udata::default()).map_err(|errno| {
            self.inquiry().qp_not_modified(errno, qp.handle, qp.kind, attr, mask)
        })?;
        if mask.contains(IBV_QP_STATE) {
            qp.state.store(attr.qp_state.0, Relaxed);
        }
        Ok(())
    }

    fn query_qp(&self, qp: &Self::Qp, mask: ibv_qp_attr_mask) -> Result<(ibv_qp_attr, bool)> {
        self.uverbs.query_qp(qp.handle, mask).map_err(refused)
    }

    fn set_multicast(&self, qp: &Self::Qp, gid: &ibv_gid, lid: u16, member: bool) -> Result<()> {
        self.uverbs.set_multicast(qp.handle, gid, lid, member).map_err(refused)
    }

    #[inline(always)]
    fn begin_sends<'a>(&'a self, qp: &'a Self::Qp) -> Self::Sends<'a> {
        D::begin_sends(&self.uverbs, qp)
    }

    #[inline(always)]
    fn begin_recvs<'a>(&'a self, qp: &'a Self::Qp) -> Result<Self::Recvs<'a>, WorkError> {
        D::begin_recvs(&self.uverbs, qp)
    }

    fn destroy_qp(&self, qp: &Self::Qp) -> Result<EventCounts> {
        self.uverbs.destroy_qp(qp.handle).map_err(refused)
    }

    fn create_srq(
        &self,
        pd: Pd,
        attr: &ibv_srq_attr,
        cookie: Cookie,
    ) -> Result<Created<Self::Srq, ibv_srq_attr>> {
        let mut reply = D::SrqReply::default();
        let request =
            SrqRequest { kind: SrqKind::Basic, pd, attr: *attr, cookie, events: self.events() };
        let SrqGrant { handle, attr: granted, .. } = self
            .uverbs
            .create_srq(&request, Udata::reply(&mut reply))
            .map_err(|errno| self.inquiry().no_srq(errno, attr))?;
        let inner = D::attach_srq(&self.uverbs, reply, &granted)
            .inspect_err(|_| _ = self.uverbs.destroy_srq(handle))?;
        Ok(Created { object: Object { handle, inner }, handle, granted })
    }

    fn modify_srq(
        &self,
        srq: &Self::Srq,
        attr: &ibv_srq_attr,
        mask: ibv_srq_attr_mask,
    ) -> Result<()> {
        D::modify_srq(&self.uverbs, srq, attr, mask)
            .map_err(|error| self.inquiry().srq_not_modified(error, srq.handle, attr, mask))
    }

    fn query_srq(&self, srq: &Self::Srq) -> Result<ibv_srq_attr> {
        self.uverbs.query_srq(srq.handle).map_err(refused)
    }

    #[inline(always)]
    fn begin_srq_recvs<'a>(&'a self, srq: &'a Self::Srq) -> Self::Recvs<'a> {
        D::begin_srq_recvs(&self.uverbs, srq)
    }

    fn destroy_srq(&self, srq: &Self::Srq) -> Result<EventCounts> {
        self.uverbs.destroy_srq(srq.handle).map_err(refused)
    }

    fn create_ah(&self, pd: Pd, attr: &ibv_ah_attr) -> Result<Created<Self::Ah>> {
        let mut reply = D::AhReply::default();
        let handle = self
            .uverbs
            .create_ah(pd, attr, 0, Udata::reply(&mut reply))
            .map_err(|errno| self.inquiry().no_address(errno, attr))?;
        let inner = D::attach_ah(reply).inspect_err(|_| _ = self.uverbs.destroy_ah(handle))?;
        Ok(Created { object: Object { handle, inner }, handle, granted: () })
    }

    fn destroy_ah(&self, ah: &Self::Ah) -> Result<()> {
        self.uverbs.destroy_ah(ah.handle).map_err(refused)
    }
}
