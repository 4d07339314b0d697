//! [`Provider`], in C.

#![allow(unsafe_code)]

use std::{mem::MaybeUninit, os::fd::BorrowedFd, ptr, sync::Arc};

use ibvrs_abi::verbs::*;
use ibvrs_core::{
    Cookie, CqOptions, CqSpec, Created, Device, Errno, Error, EventCounts, Keys, Provider, QpGrant,
    QpSpec, Queries, Region, Result, SpinLock, WorkError, errno_of_status, lock, rules,
};

use crate::{
    System,
    chain::Chain,
    events::{Channel, Parent, Subscriber},
    explain::Explained,
    memory::{Mr, Mw, Pd},
    object::{Owned, Raw},
    recv::{Owner, RecvQueue, Recvs},
    send::{self, Sends},
    stamps,
    status::{done, filled, offered},
    xrc::Xrcd,
};

/// How many completions to ask for at once. A provider writes only the fields that a completion
/// has, so their room is cleared first, and this bounds what that costs a poll that finds none.
const POLL_STRIDE: usize = 32;

/// A completion queue.
#[derive(Debug)]
pub struct Cq(pub(crate) Raw<ibv_cq>);

/// A queue pair.
#[derive(Debug)]
pub struct Qp {
    pub(crate) raw: Raw<ibv_qp>,
    pub(crate) kind: ibv_qp_type,
    pub(crate) cap: ibv_qp_cap,
    pub(crate) operations: ibv_qp_create_send_ops_flags,
    pub(crate) sends: SpinLock<Chain<ibv_send_wr>>,
    /// Its receive queue, or why it has none.
    recvs: Result<RecvQueue, WorkError>,
    signal_all: bool,
    /// Whether it is a further handle of a receiving XRC QP.
    pub(crate) opened: bool,
}

/// A shared receive queue.
#[derive(Debug)]
pub struct Srq {
    pub(crate) raw: Raw<ibv_srq>,
    recvs: RecvQueue,
}

/// An address handle.
#[derive(Debug)]
pub struct Ah(pub(crate) Raw<ibv_ah>);

impl System {
    /// Takes charge of a new QP. `init` is what it was made of, with the capacities granted.
    pub(crate) fn adopt_qp(
        &self,
        qp: Owned<ibv_qp, Arc<Subscriber>>,
        init: &ibv_qp_init_attr,
    ) -> Created<Qp, QpGrant> {
        // SAFETY: the QP is live.
        let (handle, number) = unsafe { ((*qp.as_ptr()).handle, (*qp.as_ptr()).qp_num) };
        let ibv_qp_init_attr { qp_type: kind, cap, .. } = *init;
        let recvs = match kind {
            IBV_QPT_XRC_SEND | IBV_QPT_XRC_RECV => {
                Err(WorkError::Invalid(&"an XRC QP has no receive queue"))
            }
            _ if !init.srq.is_null() => Err(WorkError::HasSrq),
            _ => Ok(RecvQueue::new(cap.max_recv_wr, cap.max_recv_sge)),
        };
        let object = Qp {
            raw: self.objects.qps.adopt(qp),
            kind,
            cap,
            operations: self.send_operations(kind),
            sends: Chain::new(cap.max_send_wr, cap.max_send_sge, cap.max_inline_data).into(),
            recvs,
            signal_all: init.sq_sig_all != 0,
            opened: false,
        };
        Created { object, handle, granted: QpGrant { number, cap } }
    }

    /// Takes charge of a new SRQ.
    pub(crate) fn adopt_srq(
        &self,
        srq: Owned<ibv_srq, Arc<Subscriber>>,
        handle: u32,
        granted: ibv_srq_attr,
    ) -> Created<Srq, ibv_srq_attr> {
        let recvs = RecvQueue::new(granted.max_wr, granted.max_sge);
        Created { object: Srq { raw: self.objects.srqs.adopt(srq), recvs }, handle, granted }
    }
}

impl Provider for System {
    type Pd = Pd;
    type Mr = Mr;
    type Mw = Mw;
    type Xrcd = Xrcd;
    type Channel = Channel;
    type Cq = Cq;
    type Qp = Qp;
    type Srq = Srq;
    type Ah = Ah;
    type Sends<'a> = Sends<'a>;
    type Recvs<'a> = Recvs<'a>;

    const STAMPS: bool = true;

    fn device(&self) -> &impl Device {
        self
    }

    fn alloc_pd(&self) -> Result<Created<Pd>> {
        self.new_pd()
    }

    fn dealloc_pd(&self, pd: &Pd) -> Result<()> {
        self.objects.pds.destroy(pd)
    }

    unsafe fn reg_mr(&self, pd: &Pd, region: &Region) -> Result<(Mr, Keys)> {
        // SAFETY: it has the contract of this verb.
        unsafe { self.register(pd, region) }
    }

    fn reg_dmabuf_mr(&self, pd: &Pd, fd: i32, region: &Region) -> Result<(Mr, Keys)> {
        self.register_dmabuf(pd, fd, region)
    }

    unsafe fn rereg_mr(
        &self,
        mr: &Mr,
        change: ibv_rereg_mr_flags,
        pd: &Pd,
        region: &Region,
    ) -> Result<Keys> {
        // SAFETY: it has the contract of this verb.
        unsafe { self.reregister(mr, change, pd, region) }
    }

    fn advise_mr(&self, pd: &Pd, advice: u32, flags: u32, ranges: &[ibv_sge]) -> Result<()> {
        self.advise(pd, advice, flags, ranges)
    }

    fn dereg_mr(&self, mr: &Mr) -> Result<()> {
        self.objects.regions.destroy(mr)
    }

    fn alloc_mw(&self, pd: &Pd, kind: ibv_mw_type) -> Result<(Mw, Keys)> {
        self.new_window(pd, kind)
    }

    fn dealloc_mw(&self, mw: &Mw) -> Result<()> {
        self.objects.windows.destroy(mw)
    }

    fn open_xrcd(&self, file: Option<BorrowedFd<'_>>, oflags: i32) -> Result<Created<Xrcd>> {
        self.open_domain(file, oflags)
    }

    fn close_xrcd(&self, xrcd: &Xrcd) -> Result<()> {
        self.objects.domains.destroy(xrcd)
    }

    fn create_channel(&self) -> Result<Channel> {
        Channel::new(self)
    }

    fn cq_event(&self, channel: &Channel) -> Result<Cookie> {
        self.read_cq_event(channel)
    }

    fn create_cq(&self, spec: &CqSpec<'_, Channel>) -> Result<Created<Cq, u32>> {
        let CqSpec { entries, channel, vector, options, cookie } = *spec;
        let CqOptions { ignore_overrun, timestamps, .. } = options;
        // C takes both as an `int`, so they are checked first.
        rules::check_cq(&self.limits, entries)?;
        rules::check_vector(vector, self.completion_vectors())?;
        // Some providers take the flag, and have no function to read the time.
        if timestamps && self.query_device()?.completion_timestamp_mask == 0 {
            return Err(Error::unsupported("completion timestamps"));
        }
        let extended = (ignore_overrun || timestamps)
            .then(|| offered(self.slots.create_cq_ex, "extended CQs"));
        let (extended, context) = (extended.transpose()?, self.context.as_ptr());
        let (subscriber, user) =
            Subscriber::new(cookie, channel.cloned().map_or(Parent::None, Parent::Channel));
        let channel = channel.map_or(ptr::null_mut(), Channel::as_ptr);
        let mut attr = ibv_cq_init_attr_ex {
            cqe: entries,
            cq_context: user,
            channel,
            comp_vector: vector,
            ..Default::default()
        };
        attr.comp_mask.set(IBV_CQ_INIT_ATTR_MASK_FLAGS, ignore_overrun);
        attr.flags.set(IBV_CREATE_CQ_ATTR_IGNORE_OVERRUN, ignore_overrun);
        attr.wc_flags.set(stamps::FIELDS, timestamps);
        // SAFETY: the context and the channel outlive the CQ. An extended CQ is a plain one too.
        unsafe {
            let create = || match extended {
                Some(create) => create(context, &raw mut attr).cast(),
                None => {
                    (self.verbs.ibv_create_cq)(context, entries as _, user, channel, vector as _)
                }
            };
            let cq = Owned::new(create, self.verbs.ibv_destroy_cq, subscriber)?;
            let (handle, granted) = ((*cq.as_ptr()).handle, (*cq.as_ptr()).cqe.cast_unsigned());
            Ok(Created { object: Cq(self.objects.cqs.adopt(cq)), handle, granted })
        }
    }

    fn resize_cq(&self, cq: &Cq, entries: u32) -> Result<u32> {
        rules::check_cq(&self.limits, entries)?;
        let cq = self.objects.cqs.get(&cq.0)?;
        // SAFETY: the CQ is live.
        unsafe {
            done(|| (self.verbs.ibv_resize_cq)(cq.as_ptr(), entries.cast_signed()))?;
            Ok((*cq.as_ptr()).cqe.cast_unsigned())
        }
    }

    fn modify_cq(&self, cq: &Cq, attr: &ibv_modify_cq_attr) -> Result<()> {
        let modify = offered(self.slots.modify_cq, "CQ moderation")?;
        let (cq, mut attr) = (self.objects.cqs.get(&cq.0)?, *attr);
        // SAFETY: the CQ is live.
        done(|| unsafe { modify(cq.as_ptr(), &raw mut attr) })
    }

    #[inline(always)]
    fn arm_cq(&self, cq: &Cq, solicited_only: bool) -> Result<(), WorkError> {
        // SAFETY: the CQ is this device's, and live.
        match unsafe { (self.data_path.req_notify_cq)(cq.0.as_ptr(), solicited_only.into()) } {
            0 => Ok(()),
            status => Err(WorkError::Kernel(errno_of_status(status))),
        }
    }

    #[inline(always)]
    fn poll_cq(&self, cq: &Cq, out: &mut [MaybeUninit<ibv_wc>]) -> Result<usize, WorkError> {
        let mut total = 0;
        for room in out.chunks_mut(POLL_STRIDE) {
            room.fill(MaybeUninit::zeroed());
            let (length, start) = (room.len() as i32, room.as_mut_ptr().cast());
            // SAFETY: the CQ is this device's and live, and there is that much room.
            let count = unsafe { (self.data_path.poll_cq)(cq.0.as_ptr(), length, start) };
            match count {
                0.. => total += count as usize,
                // What has been taken from the queue must not be lost.
                _ if total > 0 => {}
                // These two are providers' private codes, and no errnos.
                -2..0 => return Err(WorkError::Kernel(Errno::EIO)),
                _ => return Err(WorkError::Kernel(errno_of_status(count))),
            }
            if count < length {
                break;
            }
        }
        Ok(total)
    }

    fn poll_stamped(
        &self,
        cq: &Cq,
        out: &mut [MaybeUninit<ibv_wc>],
        stamps: &mut [u64],
    ) -> Result<usize, WorkError> {
        // SAFETY: the CQ is this device's and live, and one that notes times has those fields.
        unsafe { stamps::poll(cq.0.as_ptr().cast(), out, stamps) }
    }

    fn destroy_cq(&self, cq: &Cq) -> Result<EventCounts> {
        Ok(self.objects.cqs.destroy(&cq.0)?.counts())
    }

    fn send_operations(&self, kind: ibv_qp_type) -> ibv_qp_create_send_ops_flags {
        send::operations(self, kind)
    }

    fn create_qp(&self, spec: &QpSpec<'_, Pd, Cq, Srq>) -> Result<Created<Qp, QpGrant>> {
        let QpSpec { kind, pd, send_cq, recv_cq, srq, cap, signal_all, cookie, .. } = *spec;
        if self.send_operations(kind).is_empty() {
            return Err(Error::unsupported(format_args!("QPs of type {kind:?}")));
        }
        let (pd, cqs) = (self.objects.pds.get(pd)?, &self.objects.cqs);
        let (send_cq, recv_cq) = (cqs.get(&send_cq.0)?, cqs.get(&recv_cq.0)?);
        let srq = srq.map(|srq| self.objects.srqs.get(&srq.raw)).transpose()?;
        let (subscriber, qp_context) = Subscriber::new(cookie, Parent::None);
        let mut init = ibv_qp_init_attr {
            qp_context,
            send_cq: send_cq.as_ptr(),
            recv_cq: recv_cq.as_ptr(),
            srq: srq.as_ref().map_or(ptr::null_mut(), |srq| srq.as_ptr()),
            cap,
            qp_type: kind,
            sq_sig_all: signal_all.into(),
        };
        if kind == IBV_QPT_DRIVER {
            let more = (spec.driver.service_level, subscriber);
            // SAFETY: those objects are live.
            let (qp, operations) = unsafe { self.create_srd(pd.as_ptr(), &mut init, more) }?;
            let mut made = self.adopt_qp(qp, &init);
            made.object.operations = operations;
            return Ok(made);
        }
        let only_sends = kind == IBV_QPT_XRC_SEND;
        if only_sends {
            (init.recv_cq, init.srq) = (ptr::null_mut(), ptr::null_mut());
            (init.cap.max_recv_wr, init.cap.max_recv_sge) = (0, 0);
        }
        // SAFETY: those objects are live, and the context outlives the tables.
        let qp = unsafe {
            let create = || (self.verbs.ibv_create_qp)(pd.as_ptr(), &raw mut init);
            Owned::new(create, self.verbs.ibv_destroy_qp, subscriber)
                .explained(|_| rules::check_qp(&self.limits, &cap, only_sends || srq.is_some()))?
        };
        Ok(self.adopt_qp(qp, &init))
    }

    fn xrc_target(
        &self,
        xrcd: &Xrcd,
        number: Option<u32>,
        cookie: Cookie,
    ) -> Result<Created<Qp, u32>> {
        self.target_in_domain(xrcd, number, cookie)
    }

    fn modify_qp(&self, qp: &Qp, attr: &ibv_qp_attr, mask: ibv_qp_attr_mask) -> Result<()> {
        // mlx5 would clear a doorbell record, which only the handle that made the QP has.
        if qp.opened && mask.contains(IBV_QP_STATE) && attr.qp_state == IBV_QPS_RESET {
            return Err(Error::unsupported("resetting a QP through a handle that only opened it"));
        }
        let (live, mut copy) = (self.objects.qps.get(&qp.raw)?, *attr);
        // SAFETY: the QP is live.
        done(|| unsafe { (self.verbs.ibv_modify_qp)(live.as_ptr(), &raw mut copy, mask) })
            .explained(|_| self.check_change(qp, attr, mask))
    }

    fn query_qp(&self, qp: &Qp, mask: ibv_qp_attr_mask) -> Result<(ibv_qp_attr, bool)> {
        let (live, mut init) = (self.objects.qps.get(&qp.raw)?, Default::default());
        // SAFETY: the QP is live.
        filled(|attr| unsafe {
            (self.verbs.ibv_query_qp)(live.as_ptr(), attr, mask, &raw mut init)
        })
        .map(|attr| (attr, qp.signal_all))
    }

    fn set_multicast(&self, qp: &Qp, gid: &ibv_gid, lid: u16, member: bool) -> Result<()> {
        let qp = self.objects.qps.get(&qp.raw)?;
        let verb = if member { self.verbs.ibv_attach_mcast } else { self.verbs.ibv_detach_mcast };
        let mut groups = lock(&self.objects.groups);
        // SAFETY: the QP is live.
        done(|| unsafe { verb(qp.as_ptr(), gid, lid) })?;
        groups.retain(|group| (group.0.as_ptr(), group.1, group.2) != (qp.as_ptr(), *gid, lid));
        groups.extend(member.then(|| (qp.raw(), *gid, lid)));
        Ok(())
    }

    #[inline(always)]
    fn begin_sends<'a>(&'a self, qp: &'a Qp) -> Sends<'a> {
        Sends::begin(self, qp)
    }

    #[inline(always)]
    fn begin_recvs<'a>(&'a self, qp: &'a Qp) -> Result<Recvs<'a>, WorkError> {
        let recvs = qp.recvs.as_ref().map_err(|&error| error)?;
        Ok(recvs.begin(&self.data_path, Owner::Qp(&qp.raw)))
    }

    fn destroy_qp(&self, qp: &Qp) -> Result<EventCounts> {
        Ok(self.objects.qps.destroy(&qp.raw)?.counts())
    }

    fn create_srq(
        &self,
        pd: &Pd,
        attr: &ibv_srq_attr,
        cookie: Cookie,
    ) -> Result<Created<Srq, ibv_srq_attr>> {
        let (pd, (subscriber, srq_context)) =
            (self.objects.pds.get(pd)?, Subscriber::new(cookie, Parent::None));
        let mut init = ibv_srq_init_attr { srq_context, attr: *attr };
        // SAFETY: the PD is live, and the context outlives the tables.
        unsafe {
            let create = || (self.verbs.ibv_create_srq)(pd.as_ptr(), &raw mut init);
            let srq = Owned::new(create, self.verbs.ibv_destroy_srq, subscriber)
                .explained(|_| rules::check_srq(&self.limits, attr))?;
            let handle = (*srq.as_ptr()).handle;
            Ok(self.adopt_srq(srq, handle, init.attr))
        }
    }

    fn create_xrc_srq(
        &self,
        pd: &Pd,
        attr: &ibv_srq_attr,
        xrc: (&Xrcd, &Cq),
        cookie: Cookie,
    ) -> Result<Created<Srq, ibv_srq_attr>> {
        self.srq_in_domain(pd, attr, xrc, cookie)
    }

    fn modify_srq(&self, srq: &Srq, attr: &ibv_srq_attr, mask: ibv_srq_attr_mask) -> Result<()> {
        let (live, mut attr) = (self.objects.srqs.get(&srq.raw)?, *attr);
        // SAFETY: the SRQ is live.
        done(|| unsafe { (self.verbs.ibv_modify_srq)(live.as_ptr(), &raw mut attr, mask) })?;
        if mask.contains(IBV_SRQ_MAX_WR) {
            srq.recvs.resize(self.query_srq(srq).unwrap_or(attr).max_wr);
        }
        Ok(())
    }

    fn query_srq(&self, srq: &Srq) -> Result<ibv_srq_attr> {
        let srq = self.objects.srqs.get(&srq.raw)?;
        // SAFETY: the SRQ is live.
        filled(|attr| unsafe { (self.verbs.ibv_query_srq)(srq.as_ptr(), attr) })
    }

    #[inline(always)]
    fn begin_srq_recvs<'a>(&'a self, srq: &'a Srq) -> Recvs<'a> {
        srq.recvs.begin(&self.data_path, Owner::Srq(&srq.raw))
    }

    fn destroy_srq(&self, srq: &Srq) -> Result<EventCounts> {
        Ok(self.objects.srqs.destroy(&srq.raw)?.counts())
    }

    fn create_ah(&self, pd: &Pd, attr: &ibv_ah_attr) -> Result<Created<Ah>> {
        let (pd, mut copy) = (self.objects.pds.get(pd)?, *attr);
        // SAFETY: the PD is live, and the context outlives the tables.
        unsafe {
            let create = || (self.verbs.ibv_create_ah)(pd.as_ptr(), &raw mut copy);
            let ah = Owned::new(create, self.verbs.ibv_destroy_ah, ())
                .explained(|_| rules::check_address(self, attr))?;
            let handle = (*ah.as_ptr()).handle;
            Ok(Created { object: Ah(self.objects.addresses.adopt(ah)), handle, granted: () })
        }
    }

    fn destroy_ah(&self, ah: &Ah) -> Result<()> {
        self.objects.addresses.destroy(&ah.0)
    }
}
