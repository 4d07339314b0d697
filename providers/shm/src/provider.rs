//! The verbs.

use std::{mem::MaybeUninit, os::fd::BorrowedFd, sync::Arc};

use ibvrs_abi::verbs::*;
use ibvrs_core::{
    Cookie, CqSpec, Created, Device, Errno, Error, EventCounts, Events, Extended, Keys, Provider,
    QpGrant, QpSpec, Region, Result, WorkError, rules,
};

use crate::{
    Shm,
    context::Pd,
    cq::{Channel, Cq, Cqe},
    limits::MAX_INLINE,
    qp::{Ah, QpHandle, Sends, operations},
    receive::Recvs,
    shared::Urgency,
    srq::Srq,
    xrcd::Xrcd,
};

impl Shm {
    fn new_srq(
        &self,
        pd: Pd,
        attr: &ibv_srq_attr,
        xrc: Option<(Xrcd, &Arc<Cq>)>,
        cookie: Cookie,
    ) -> Result<Created<Arc<Srq>, ibv_srq_attr>> {
        rules::check_srq(&self.limits(), attr)?;
        let srq = Srq::create(self.present()?, pd, attr, xrc, cookie)?;
        // The limit is not an attribute of creation.
        let granted = ibv_srq_attr { srq_limit: attr.srq_limit, ..srq.query() };
        Ok(Created { handle: srq.queue.number, granted, object: srq })
    }
}

#[allow(unsafe_code)]
impl Provider for Shm {
    type Pd = Pd;
    type Mr = u32;
    type Mw = u32;
    type Xrcd = Xrcd;
    type Channel = Channel;
    type Cq = Arc<Cq>;
    type Qp = QpHandle;
    type Srq = Arc<Srq>;
    type Ah = Ah;
    type Sends<'a> = Sends<'a>;
    type Recvs<'a> = Recvs<'a>;

    const STAMPS: bool = true;

    fn device(&self) -> &impl Device {
        self
    }

    fn alloc_pd(&self) -> Result<Created<Pd>> {
        let mut tables = self.present()?.tables();
        let handle = tables.pd_slots.take()?;
        tables.pds.insert(handle, 0);
        Ok(Created { object: Pd(handle), handle, granted: () })
    }

    fn dealloc_pd(&self, &pd: &Pd) -> Result<()> {
        self.end(|context| {
            let mut tables = context.tables();
            if let users @ 1.. = *tables.users(pd)? {
                return Err(Error::new(Errno::EBUSY, format!("{users} objects still use the PD")));
            }
            tables.pds.remove(&pd.0);
            tables.pd_slots.free(pd.0);
            Ok(())
        })
    }

    unsafe fn reg_mr(&self, pd: &Pd, region: &Region) -> Result<(u32, Keys)> {
        self.present()?.register(&self.limits(), *pd, region).map(|keys| (keys.handle, keys))
    }

    unsafe fn rereg_mr(
        &self,
        mr: &u32,
        change: ibv_rereg_mr_flags,
        pd: &Pd,
        region: &Region,
    ) -> Result<Keys> {
        self.present()?.reregister(&self.limits(), *mr, change, (*pd, region))
    }

    fn advise_mr(&self, pd: &Pd, advice: u32, flags: u32, ranges: &[ibv_sge]) -> Result<()> {
        self.present()?.advise(*pd, advice, flags, ranges)
    }

    fn dereg_mr(&self, mr: &u32) -> Result<()> {
        self.end(|context| context.deregister(*mr))
    }

    fn alloc_mw(&self, pd: &Pd, kind: ibv_mw_type) -> Result<(u32, Keys)> {
        self.present()?.alloc_window(*pd, kind).map(|keys| (keys.handle, keys))
    }

    fn dealloc_mw(&self, mw: &u32) -> Result<()> {
        self.end(|context| context.dealloc_window(*mw))
    }

    fn open_xrcd(&self, file: Option<BorrowedFd<'_>>, oflags: i32) -> Result<Created<Xrcd>> {
        let object = self.present()?.open_domain(file, oflags)?;
        Ok(Created { object, handle: object.0, granted: () })
    }

    fn close_xrcd(&self, xrcd: &Xrcd) -> Result<()> {
        self.end(|context| context.close_domain(*xrcd))
    }

    fn create_channel(&self) -> Result<Channel> {
        self.present()?;
        Events::new().map(Arc::new)
    }

    fn cq_event(&self, channel: &Channel) -> Result<Cookie> {
        self.context()?;
        Ok(channel.next()?.0)
    }

    fn create_cq(&self, spec: &CqSpec<'_, Channel>) -> Result<Created<Arc<Cq>, u32>> {
        let context = self.present()?;
        rules::check_cq(&self.limits(), spec.entries)?;
        rules::check_vector(spec.vector, self.completion_vectors())?;
        let handle = context.tables().cq_slots.take()?;
        let (cq, granted) = Cq::new(&context.heap, handle, spec)
            .inspect_err(|_| context.tables().cq_slots.free(handle))?;
        Ok(Created { object: Arc::new(cq), handle, granted })
    }

    fn resize_cq(&self, cq: &Arc<Cq>, entries: u32) -> Result<u32> {
        rules::check_cq(&self.limits(), entries)?;
        cq.resize(self.present()?, entries)
    }

    fn arm_cq(&self, cq: &Arc<Cq>, solicited_only: bool) -> Result<(), WorkError> {
        cq.arm(self.context()?, Urgency::of(solicited_only));
        Ok(())
    }

    #[inline(always)]
    fn poll_cq(&self, cq: &Arc<Cq>, out: &mut [MaybeUninit<ibv_wc>]) -> Result<usize, WorkError> {
        cq.poll(self.context()?, out, drop)
    }

    fn poll_stamped(
        &self,
        cq: &Arc<Cq>,
        out: &mut [MaybeUninit<ibv_wc>],
        stamps: &mut [u64],
    ) -> Result<usize, WorkError> {
        ibvrs_core::poll_stamped(self, cq, out, stamps)
    }

    fn destroy_cq(&self, cq: &Arc<Cq>) -> Result<EventCounts> {
        self.end(|context| cq.close(context).inspect(|_| context.tables().cq_slots.free(cq.index)))
    }

    fn send_operations(&self, kind: ibv_qp_type) -> ibv_qp_create_send_ops_flags {
        operations(kind)
    }

    fn create_qp(
        &self,
        spec: &QpSpec<'_, Pd, Arc<Cq>, Arc<Srq>>,
    ) -> Result<Created<QpHandle, QpGrant>> {
        if operations(spec.kind).is_empty() {
            return Err(Error::unsupported(format_args!("QPs of type {:?}", spec.kind)));
        }
        rules::check_qp(
            &self.limits(),
            &spec.cap,
            spec.srq.is_some() || spec.kind == IBV_QPT_XRC_SEND,
        )?;
        rules::at_most("max_inline_data", spec.cap.max_inline_data, MAX_INLINE)?;
        let object = QpHandle::create(self.present()?, spec)?;
        let (handle, granted) = (
            object.qp.receiver.record.index(),
            QpGrant { number: object.qp.number, cap: object.qp.cap },
        );
        Ok(Created { object, handle, granted })
    }

    fn xrc_target(
        &self,
        &xrcd: &Xrcd,
        number: Option<u32>,
        cookie: Cookie,
    ) -> Result<Created<QpHandle, u32>> {
        let object = QpHandle::target(self.present()?, xrcd, number, cookie)?;
        Ok(Created { handle: object.qp.receiver.record.index(), granted: object.qp.number, object })
    }

    fn modify_qp(
        &self,
        handle: &QpHandle,
        attr: &ibv_qp_attr,
        mask: ibv_qp_attr_mask,
    ) -> Result<()> {
        handle.qp.modify(self.present()?, self, attr, mask)
    }

    fn query_qp(&self, handle: &QpHandle, _: ibv_qp_attr_mask) -> Result<(ibv_qp_attr, bool)> {
        handle.qp.query(self.present()?)
    }

    fn set_multicast(
        &self,
        handle: &QpHandle,
        gid: &ibv_gid,
        lid: u16,
        member: bool,
    ) -> Result<()> {
        match member {
            true => handle.qp.set_multicast(self.present()?, gid, lid, true),
            false => self.end(|context| handle.qp.set_multicast(context, gid, lid, false)),
        }
    }

    #[inline(always)]
    fn begin_sends<'a>(&'a self, handle: &'a QpHandle) -> Sends<'a> {
        Sends::begin(&self.context, &handle.qp)
    }

    #[inline(always)]
    fn begin_recvs<'a>(&'a self, handle: &'a QpHandle) -> Result<Recvs<'a>, WorkError> {
        Ok(Recvs::of_qp(&self.context, &handle.qp))
    }

    fn destroy_qp(&self, handle: &QpHandle) -> Result<EventCounts> {
        self.end(|context| handle.destroy(context))
    }

    fn create_srq(
        &self,
        &pd: &Pd,
        attr: &ibv_srq_attr,
        cookie: Cookie,
    ) -> Result<Created<Arc<Srq>, ibv_srq_attr>> {
        self.new_srq(pd, attr, None, cookie)
    }

    fn create_xrc_srq(
        &self,
        &pd: &Pd,
        attr: &ibv_srq_attr,
        (&xrcd, cq): (&Xrcd, &Arc<Cq>),
        cookie: Cookie,
    ) -> Result<Created<Arc<Srq>, ibv_srq_attr>> {
        self.new_srq(pd, attr, Some((xrcd, cq)), cookie)
    }

    fn modify_srq(
        &self,
        srq: &Arc<Srq>,
        attr: &ibv_srq_attr,
        mask: ibv_srq_attr_mask,
    ) -> Result<()> {
        srq.modify(self.present()?, &self.limits(), attr, mask)
    }

    fn query_srq(&self, srq: &Arc<Srq>) -> Result<ibv_srq_attr> {
        self.present().map(|_| srq.query())
    }

    #[inline(always)]
    fn begin_srq_recvs<'a>(&'a self, srq: &'a Arc<Srq>) -> Recvs<'a> {
        Recvs::of_srq(&self.context, &srq.queue)
    }

    fn destroy_srq(&self, srq: &Arc<Srq>) -> Result<EventCounts> {
        self.end(|context| srq.destroy(context))
    }

    fn create_ah(&self, &pd: &Pd, attr: &ibv_ah_attr) -> Result<Created<Ah>> {
        rules::check_address(self, attr)?;
        self.present()?.endpoint.subnet().resolve_neighbour(&self.context.port, attr)?;
        *self.present()?.tables().users(pd)? += 1;
        Ok(Created { object: Ah { pd, path: *attr }, handle: 0, granted: () })
    }

    fn destroy_ah(&self, ah: &Ah) -> Result<()> {
        self.end(|context| context.tables().users(ah.pd).map(|users| *users -= 1))
    }
}

#[allow(unsafe_code)]
impl Extended for Shm {
    type Builder<'a> = Sends<'a>;
    type Cqe = Cqe;

    #[inline(always)]
    fn start_sends<'a>(&'a self, handle: &'a QpHandle) -> Sends<'a> {
        self.begin_sends(handle)
    }

    #[inline(always)]
    fn start_poll(&self, cq: &Arc<Cq>) -> Result<Option<Cqe>, WorkError> {
        cq.start_poll(self.context()?)
    }

    #[inline(always)]
    unsafe fn next_poll(&self, cq: &Arc<Cq>) -> Result<Option<Cqe>, WorkError> {
        // SAFETY: by this verb's contract, this thread has the lock that `start_poll` kept.
        unsafe { cq.next_poll(self.context()?) }
    }

    #[inline(always)]
    unsafe fn end_poll(&self, cq: &Arc<Cq>) {
        // SAFETY: likewise.
        unsafe { cq.end_poll() }
    }
}
