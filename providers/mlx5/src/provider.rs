//! The verbs. Those that involve no queue are the kernel's commands.

use std::{
    mem::MaybeUninit,
    os::fd::{AsRawFd, BorrowedFd},
    sync::{
        Arc,
        atomic::{AtomicU32, Ordering::Relaxed},
    },
};

use ibvrs_abi::{kernel::mlx5::mlx5_ib_alloc_pd_resp, verbs::*};
use ibvrs_core::*;
use ibvrs_uverbs::{Channel, Domain, Udata, refused};

use crate::{
    Mlx5,
    address::Ah,
    cq::Cq,
    cqe::Cqe,
    qp::Qp,
    recv::Recvs,
    send::{Sends, operations},
    srq::Srq,
};

/// A memory region.
pub struct Mr {
    handle: u32,
    lkey: AtomicU32,
}

impl Mlx5 {
    fn adopt_region(&self, keys: Keys, region: &Region, is_dmabuf: bool) -> (Mr, Keys) {
        self.translations.record(keys.lkey, region, is_dmabuf);
        (Mr { handle: keys.handle, lkey: keys.lkey.into() }, keys)
    }
}

impl Provider for Mlx5 {
    type Pd = Domain;
    type Mr = Mr;
    type Mw = u32;
    type Xrcd = u32;
    type Channel = Channel;
    type Cq = Cq;
    type Qp = Qp;
    type Srq = Srq;
    type Ah = Ah;
    type Sends<'a> = Sends<'a>;
    type Recvs<'a> = Recvs<'a>;

    const STAMPS: bool = true;

    fn device(&self) -> &impl Device {
        &self.context
    }

    fn alloc_pd(&self) -> Result<Created<Domain>> {
        self.context.alloc_pd(Udata::reply(&mut mlx5_ib_alloc_pd_resp::default())).map(Domain::new)
    }

    fn dealloc_pd(&self, pd: &Domain) -> Result<()> {
        pd.dealloc(&self.context.uverbs)
    }

    unsafe fn reg_mr(&self, pd: &Domain, region: &Region) -> Result<(Mr, Keys)> {
        // SAFETY: the command has the contract of this verb.
        let keys = unsafe { self.context.reg_mr(pd.pd(), region, Udata::default()) }?;
        Ok(self.adopt_region(keys, region, false))
    }

    fn reg_dmabuf_mr(&self, pd: &Domain, fd: i32, region: &Region) -> Result<(Mr, Keys)> {
        Ok(self.adopt_region(self.context.reg_dmabuf_mr(pd.pd(), fd, region)?, region, true))
    }

    unsafe fn rereg_mr(
        &self,
        mr: &Mr,
        change: ibv_rereg_mr_flags,
        pd: &Domain,
        region: &Region,
    ) -> Result<Keys> {
        // SAFETY: the command has the contract of this verb.
        let keys = unsafe { self.context.rereg_mr(mr.handle, change, pd.pd(), region) }?;
        self.translations.rename(mr.lkey.swap(keys.lkey, Relaxed), keys.lkey);
        if change.contains(IBV_REREG_MR_CHANGE_TRANSLATION) {
            self.translations.record(keys.lkey, region, false);
        }
        Ok(keys)
    }

    fn advise_mr(&self, pd: &Domain, advice: u32, flags: u32, ranges: &[ibv_sge]) -> Result<()> {
        self.context.uverbs.advise_mr(pd.pd(), advice, flags, ranges).map_err(refused)
    }

    fn dereg_mr(&self, mr: &Mr) -> Result<()> {
        self.context.uverbs.dereg_mr(mr.handle).map_err(refused)?;
        self.translations.forget(mr.lkey.load(Relaxed));
        Ok(())
    }

    fn alloc_mw(&self, pd: &Domain, kind: ibv_mw_type) -> Result<(u32, Keys)> {
        self.context.alloc_mw(pd.pd(), kind)
    }

    fn dealloc_mw(&self, mw: &u32) -> Result<()> {
        self.context.uverbs.dealloc_mw(*mw).map_err(refused)
    }

    fn open_xrcd(&self, file: Option<BorrowedFd<'_>>, oflags: i32) -> Result<Created<u32>> {
        let fd = file.map_or(-1, |file| file.as_raw_fd());
        let handle =
            self.context.uverbs.open_xrcd(fd, oflags, Udata::default()).map_err(refused)?;
        Ok(Created { object: handle, handle, granted: () })
    }

    fn close_xrcd(&self, xrcd: &u32) -> Result<()> {
        self.context.uverbs.close_xrcd(*xrcd).map_err(refused)
    }

    fn create_channel(&self) -> Result<Channel> {
        Channel::create(&self.context.uverbs)
    }

    fn cq_event(&self, channel: &Channel) -> Result<Cookie> {
        channel.event()
    }

    fn create_cq(&self, spec: &CqSpec<'_, Channel>) -> Result<Created<Cq, u32>> {
        self.new_cq(spec)
    }

    fn resize_cq(&self, cq: &Cq, entries: u32) -> Result<u32> {
        self.resize(cq, entries)
    }

    fn modify_cq(&self, cq: &Cq, attr: &ibv_modify_cq_attr) -> Result<()> {
        self.context.uverbs.modify_cq(cq.handle, attr, Udata::default()).map_err(refused)
    }

    #[inline(always)]
    fn arm_cq(&self, cq: &Cq, solicited_only: bool) -> Result<(), WorkError> {
        cq.inner.arm(solicited_only);
        Ok(())
    }

    #[inline(always)]
    fn poll_cq(&self, cq: &Cq, out: &mut [MaybeUninit<ibv_wc>]) -> Result<usize, WorkError> {
        cq.inner.poll(out)
    }

    fn poll_stamped(
        &self,
        cq: &Cq,
        out: &mut [MaybeUninit<ibv_wc>],
        stamps: &mut [u64],
    ) -> Result<usize, WorkError> {
        ibvrs_core::poll_stamped(self, cq, out, stamps)
    }

    fn destroy_cq(&self, cq: &Cq) -> Result<EventCounts> {
        self.context.uverbs.destroy_cq(cq.handle).map_err(refused)
    }

    fn send_operations(&self, kind: ibv_qp_type) -> ibv_qp_create_send_ops_flags {
        operations(kind)
    }

    fn create_qp(&self, spec: &QpSpec<'_, Domain, Cq, Srq>) -> Result<Created<Qp, QpGrant>> {
        self.new_qp(spec)
    }

    fn xrc_target(
        &self,
        xrcd: &u32,
        number: Option<u32>,
        cookie: Cookie,
    ) -> Result<Created<Qp, u32>> {
        self.new_xrc_target(*xrcd, number, cookie)
    }

    fn modify_qp(&self, qp: &Qp, attr: &ibv_qp_attr, mask: ibv_qp_attr_mask) -> Result<()> {
        self.change_qp(qp, attr, mask)
    }

    fn query_qp(&self, qp: &Qp, mask: ibv_qp_attr_mask) -> Result<(ibv_qp_attr, bool)> {
        let (attr, signals_all) = self.context.uverbs.query_qp(qp.handle, mask).map_err(refused)?;
        Ok((ibv_qp_attr { cap: qp.inner.cap(), ..attr }, signals_all))
    }

    fn set_multicast(&self, qp: &Qp, gid: &ibv_gid, lid: u16, member: bool) -> Result<()> {
        self.context.uverbs.set_multicast(qp.handle, gid, lid, member).map_err(refused)
    }

    #[inline(always)]
    fn begin_sends<'a>(&'a self, qp: &'a Qp) -> Sends<'a> {
        Sends::begin(&qp.inner.send)
    }

    #[inline(always)]
    fn begin_recvs<'a>(&'a self, qp: &'a Qp) -> Result<Recvs<'a>, WorkError> {
        qp.inner.recv.as_ref().map(|queue| Recvs::begin(queue, false)).ok_or(WorkError::HasSrq)
    }

    fn destroy_qp(&self, qp: &Qp) -> Result<EventCounts> {
        self.context.uverbs.destroy_qp(qp.handle).map_err(refused).inspect(|_| qp.inner.clean(true))
    }

    fn create_srq(
        &self,
        pd: &Domain,
        attr: &ibv_srq_attr,
        cookie: Cookie,
    ) -> Result<Created<Srq, ibv_srq_attr>> {
        self.new_srq((pd, attr, cookie), None)
    }

    fn create_xrc_srq(
        &self,
        pd: &Domain,
        attr: &ibv_srq_attr,
        (xrcd, cq): (&u32, &Cq),
        cookie: Cookie,
    ) -> Result<Created<Srq, ibv_srq_attr>> {
        self.new_srq((pd, attr, cookie), Some((*xrcd, cq)))
    }

    fn modify_srq(&self, srq: &Srq, attr: &ibv_srq_attr, mask: ibv_srq_attr_mask) -> Result<()> {
        self.context.modify_srq(srq.handle, attr, mask, Udata::default())
    }

    fn query_srq(&self, srq: &Srq) -> Result<ibv_srq_attr> {
        self.context.uverbs.query_srq(srq.handle).map_err(refused)
    }

    #[inline(always)]
    fn begin_srq_recvs<'a>(&'a self, srq: &'a Srq) -> Recvs<'a> {
        Recvs::begin(&srq.inner.queue, true)
    }

    fn destroy_srq(&self, srq: &Srq) -> Result<EventCounts> {
        self.end_srq(srq)
    }

    fn create_ah(&self, pd: &Domain, attr: &ibv_ah_attr) -> Result<Created<Ah>> {
        self.new_ah(pd.pd(), attr)
    }

    fn destroy_ah(&self, ah: &Ah) -> Result<()> {
        ah.handle.map_or(Ok(()), |handle| self.context.uverbs.destroy_ah(handle).map_err(refused))
    }
}

impl Extended for Mlx5 {
    type Builder<'a> = Sends<'a>;
    type Cqe = Cqe;

    const POSTS_ALONE: bool = true;

    #[inline(always)]
    fn start_sends<'a>(&'a self, qp: &'a Qp) -> Sends<'a> {
        self.begin_sends(qp)
    }

    fn send_errno(error: WorkError) -> Errno {
        if matches!(error, WorkError::State(_)) {
            Errno::ENOMEM
        } else {
            Self::builder_errno(error)
        }
    }

    fn builder_errno(error: WorkError) -> Errno {
        if error.is_lack_of_room() { Errno::ENOMEM } else { error.errno() }
    }

    fn wall_clock(&self, stamp: u64) -> u64 {
        self.context.driver.time_of_day(stamp).unwrap_or(0)
    }

    /// Its QPs get a register of their own.
    fn alloc_td(&self) -> Result<ThreadDomain> {
        Ok(Arc::new(self.registers.for_thread(&self.context.uverbs)?))
    }

    unsafe fn parent_domain(&self, pd: &Domain, parent: ParentDomain) -> Result<Domain> {
        pd.with_parent(parent)
    }

    fn parent(pd: &Domain) -> Option<&Arc<ParentDomain>> {
        pd.parent()
    }

    #[inline(always)]
    fn start_poll(&self, cq: &Cq) -> Result<Option<Cqe>, WorkError> {
        cq.inner.start_poll()
    }

    #[inline(always)]
    unsafe fn next_poll(&self, cq: &Cq) -> Result<Option<Cqe>, WorkError> {
        // SAFETY: by this verb's contract, this thread has the lock that `start_poll` kept.
        unsafe { cq.inner.next_poll() }
    }

    #[inline(always)]
    unsafe fn end_poll(&self, cq: &Cq) {
        // SAFETY: likewise.
        unsafe { cq.inner.end_poll() }
    }
}
