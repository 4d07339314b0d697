//! A context on a kernel device: the commands that a native provider calls, each with the provider's
//! private data, and with the cause of a refusal.
//!
//! A command whose errno says it all has no method here. A provider calls that on [`Context::uverbs`].

use std::{
    borrow::Borrow,
    os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd},
};

use ibvrs_abi::{kernel::ioctl::*, verbs::*};
use ibvrs_core::{
    AsyncEvent, Cookie, CqSpec, Created, Device, Errno, Error, EventCounts, Keys, QpGrant, QpSpec,
    Queries, Region, Result,
};

use crate::{
    CqRequest, EventFile, Inquiry, Node, Pd, QpOwner, QpRequest, SrqGrant, SrqKind, SrqRequest,
    Udata, Uverbs, Wire, read_async_event, refused,
};

/// An open kernel device, with its user context.
#[derive(Debug)]
pub struct Context<D = ()> {
    /// All of the kernel's commands.
    pub uverbs: Uverbs,
    /// What the provider has learnt of the device.
    pub driver: D,
    async_fd: OwnedFd,
    vectors: u32,
    /// Whether the kernel knows to ignore the optional access flags that a driver lacks.
    optional_access: bool,
}

/// What a provider adds to the queries of its device.
#[allow(unused_variables)]
pub trait Amendments: Send + Sync + 'static {
    /// Corrects what the kernel has said. `firmware` is the version as the kernel has it.
    fn amend(&self, attr: &mut ibv_device_attr_ex, firmware: u64) {}

    /// [`Device::clock`], if the device has one that can be read.
    fn clock(&self) -> Option<u64> {
        None
    }
}

impl Amendments for () {}

/// A queue of the kernel's, with what its provider keeps for it.
#[derive(Debug)]
#[allow(missing_docs)]
pub struct Queue<T> {
    pub handle: u32,
    pub inner: T,
}

impl Context {
    /// Opens `node`, whose kernel driver is `driver`, and makes a context on it.
    pub fn open(node: &Node, driver: rdma_driver_id, udata: Udata<'_>) -> Result<Self> {
        let uverbs = Uverbs::open(node, driver)?;
        let grant = uverbs.get_context(None, udata).map_err(refused)?;
        let async_fd = grant.async_fd.map_or_else(|| uverbs.alloc_async_fd(), Ok);
        Ok(Self {
            async_fd: async_fd.map_err(refused)?,
            vectors: grant.vectors,
            optional_access: grant.support & IB_UVERBS_CORE_SUPPORT_OPTIONAL_MR_ACCESS != 0,
            uverbs,
            driver: (),
        })
    }

    /// Adds what the provider has learnt.
    pub fn with<D>(self, driver: D) -> Context<D> {
        let Self { uverbs, async_fd, vectors, optional_access, driver: () } = self;
        Context { uverbs, driver, async_fd, vectors, optional_access }
    }
}

impl<D> Context<D> {
    /// Finds out why the kernel has refused a command.
    pub fn inquiry(&self) -> Inquiry<'_> {
        Inquiry(&self.uverbs)
    }

    fn events(&self) -> EventFile {
        EventFile { fd: self.async_fd.as_raw_fd(), is_later: false }
    }

    /// The region without the optional access flags, if this kernel would refuse those.
    fn acceptable(&self, region: &Region) -> Region {
        let mut region = *region;
        if !self.optional_access {
            region.access -= IBV_ACCESS_OPTIONAL_RANGE;
        }
        region
    }

    /// `ALLOC_PD`.
    pub fn alloc_pd(&self, udata: Udata<'_>) -> Result<Created<Pd>> {
        let pd = self.uverbs.alloc_pd(udata).map_err(|errno| self.inquiry().no_pd(errno))?;
        Ok(Created { object: pd, handle: pd.0, granted: () })
    }

    /// `REG_MR`.
    ///
    /// # Safety
    ///
    /// As for [`Provider::reg_mr`](ibvrs_core::Provider::reg_mr).
    #[allow(unsafe_code)]
    pub unsafe fn reg_mr(&self, pd: Pd, region: &Region, udata: Udata<'_>) -> Result<Keys> {
        // SAFETY: the range is the one that the caller answers for, with no more rights.
        unsafe { self.uverbs.reg_mr(pd, &self.acceptable(region), udata) }
            .map_err(|errno| self.inquiry().no_region(errno, region))
    }

    /// `REG_DMABUF_MR`.
    pub fn reg_dmabuf_mr(&self, pd: Pd, fd: i32, region: &Region) -> Result<Keys> {
        self.uverbs
            .reg_dmabuf_mr(pd, fd, &self.acceptable(region), Udata::default())
            .map_err(refused)
    }

    /// `REREG_MR`.
    ///
    /// # Safety
    ///
    /// As for [`Provider::rereg_mr`](ibvrs_core::Provider::rereg_mr).
    #[allow(unsafe_code)]
    pub unsafe fn rereg_mr(
        &self,
        mr: u32,
        change: ibv_rereg_mr_flags,
        pd: Pd,
        region: &Region,
    ) -> Result<Keys> {
        // SAFETY: the range is the one that the caller answers for, with no more rights.
        unsafe { self.uverbs.rereg_mr(mr, change, pd, &self.acceptable(region), Udata::default()) }
            .map_err(refused)
    }

    /// `ALLOC_MW`. Returns the handle apart too.
    pub fn alloc_mw(&self, pd: Pd, kind: ibv_mw_type) -> Result<(u32, Keys)> {
        let made = self.uverbs.alloc_mw(pd, kind, Udata::default());
        made.map(|keys| (keys.handle, keys)).map_err(|errno| self.inquiry().no_window(errno, kind))
    }

    /// Gives a new queue what `attach` has made of it, or destroys it again if that has failed.
    fn adopt<T, Granted>(
        &self,
        (handle, granted): (u32, Granted),
        attached: Result<T>,
        destroy: fn(&Uverbs, u32) -> Result<EventCounts, Errno>,
    ) -> Result<Created<Queue<T>, Granted>> {
        let inner = attached.inspect_err(|_| _ = destroy(&self.uverbs, handle))?;
        Ok(Created { object: Queue { handle, inner }, handle, granted })
    }

    /// `CQ_CREATE`, which grants a number of entries.
    ///
    /// As for the other queues, `private` is the driver's part of the command. `attach` gets the driver's
    /// part of the reply with what was granted, and maps the rings.
    pub fn create_cq<Reply: Wire, T>(
        &self,
        spec: &CqSpec<'_, impl AsFd>,
        private: &impl Wire,
        attach: impl FnOnce(Reply, u32) -> Result<T>,
    ) -> Result<Created<Queue<T>, u32>> {
        let CqSpec { entries, channel, vector, options, cookie } = *spec;
        let request = CqRequest {
            entries,
            vector,
            channel: channel.map_or(-1, |channel| channel.as_fd().as_raw_fd()),
            cookie,
            events: self.events(),
            ignore_overrun: options.ignore_overrun,
            timestamps: options.timestamps,
            always_stamps: true,
            buffer: None,
        };
        let mut reply = Reply::default();
        let made = self.uverbs.create_cq(&request, Udata::new(private, &mut reply));
        let made =
            made.map_err(|errno| self.inquiry().no_cq(errno, entries, vector, self.vectors))?;
        self.adopt((made.cq_handle, made.cqe), attach(reply, made.cqe), Uverbs::destroy_cq)
    }

    /// `QP_CREATE`. `max_inline` is the most inline data that the driver grants, which no query tells.
    /// `attach` gets the QP's handle too.
    pub fn create_qp<Reply: Wire, T, Cq, Srq>(
        &self,
        spec: &QpSpec<'_, impl Borrow<Pd>, Queue<Cq>, Queue<Srq>>,
        max_inline: u32,
        private: &impl Wire,
        attach: impl FnOnce(Reply, u32, &mut QpGrant) -> Result<T>,
    ) -> Result<Created<Queue<T>, QpGrant>> {
        let QpSpec { kind, pd, send_cq, recv_cq, srq, cap, signal_all, cookie, .. } = *spec;
        let request = QpRequest {
            kind,
            owner: QpOwner::Pd(*pd.borrow()),
            send_cq: Some(send_cq.handle),
            recv_cq: (kind != IBV_QPT_XRC_SEND).then_some(recv_cq.handle),
            srq: srq.map(|srq| srq.handle),
            table: None,
            cap,
            signal_all,
            flags: None,
            cookie,
            events: self.events(),
        };
        let mut reply = Reply::default();
        let made = self.uverbs.create_qp(&request, Udata::new(private, &mut reply));
        let (handle, mut granted) =
            made.map_err(|errno| self.inquiry().no_qp(errno, &cap, srq.is_some(), max_inline))?;
        let attached = attach(reply, handle, &mut granted);
        self.adopt((handle, granted), attached, Uverbs::destroy_qp)
    }

    /// `QP_CREATE` of the target of XRC or, given its `number`, `OPEN_QP`. Returns its handle and its number.
    pub fn xrc_target(
        &self,
        xrcd: u32,
        number: Option<u32>,
        cookie: Cookie,
        udata: Udata<'_>,
    ) -> Result<(u32, u32)> {
        let kind = IBV_QPT_XRC_RECV;
        if let Some(number) = number {
            let opened = self.uverbs.open_qp(xrcd, number, kind, cookie, Udata::default());
            return opened.map(|handle| (handle, number)).map_err(refused);
        }
        let (send_cq, recv_cq, srq, table, cap, signal_all, flags) = Default::default();
        let (owner, events) = (QpOwner::Xrcd(xrcd), self.events());
        let request = QpRequest {
            kind,
            owner,
            send_cq,
            recv_cq,
            srq,
            table,
            cap,
            signal_all,
            flags,
            cookie,
            events,
        };
        self.uverbs
            .create_qp(&request, udata)
            .map(|(handle, granted)| (handle, granted.number))
            .map_err(refused)
    }

    /// `MODIFY_QP`, of the QP with this handle and kind.
    pub fn modify_qp(
        &self,
        (qp, kind): (u32, ibv_qp_type),
        attr: &ibv_qp_attr,
        mask: ibv_qp_attr_mask,
        udata: Udata<'_>,
    ) -> Result<()> {
        let modified = self.uverbs.modify_qp(qp, attr, mask, udata);
        modified.map_err(|errno| self.inquiry().qp_not_modified(errno, qp, kind, attr, mask))
    }

    /// `SRQ_CREATE`. `attach` gets what was granted too.
    pub fn create_srq<Reply: Wire, T>(
        &self,
        (kind, pd, attr, cookie): (SrqKind, Pd, &ibv_srq_attr, Cookie),
        private: &impl Wire,
        attach: impl FnOnce(Reply, &ibv_srq_attr) -> Result<T>,
    ) -> Result<Created<Queue<T>, ibv_srq_attr>> {
        let (events, mut reply) = (self.events(), Reply::default());
        let request = SrqRequest { kind, pd, attr: *attr, cookie, events };
        let made = self.uverbs.create_srq(&request, Udata::new(private, &mut reply));
        let SrqGrant { handle, attr: granted, number } =
            made.map_err(|errno| self.inquiry().no_srq(errno, attr))?;
        let made = self.adopt((handle, granted), attach(reply, &granted), Uverbs::destroy_srq)?;
        Ok(Created {
            handle: if matches!(kind, SrqKind::Xrc { .. }) { number } else { handle },
            ..made
        })
    }

    /// `MODIFY_SRQ`.
    pub fn modify_srq(
        &self,
        srq: u32,
        attr: &ibv_srq_attr,
        mask: ibv_srq_attr_mask,
        udata: Udata<'_>,
    ) -> Result<()> {
        let modified = self.uverbs.modify_srq(srq, attr, mask, udata).map_err(refused);
        modified.map_err(|error| self.inquiry().srq_not_modified(error, srq, attr, mask))
    }
}

impl<D: Amendments> Device for Context<D> {
    fn command_fd(&self) -> Option<BorrowedFd<'_>> {
        Some(self.uverbs.as_fd())
    }

    fn async_fd(&self) -> BorrowedFd<'_> {
        self.async_fd.as_fd()
    }

    fn async_event(&self) -> Result<AsyncEvent> {
        read_async_event(self.async_fd()).map_err(refused)
    }

    fn completion_vectors(&self) -> u32 {
        self.vectors
    }

    fn clock(&self) -> Result<u64> {
        self.driver.clock().ok_or_else(|| Error::unsupported("reading its clock"))
    }
}

impl<D: Amendments> Queries for Context<D> {
    fn query_device(&self) -> Result<ibv_device_attr_ex> {
        let (mut attr, reply) =
            self.uverbs.query_device_with(true, Udata::default()).map_err(refused)?;
        self.driver.amend(&mut attr, reply.base.fw_ver);
        Ok(attr)
    }

    fn query_port(&self, port: u8) -> Result<ibv_port_attr> {
        self.inquiry().query_port(port)
    }

    fn query_port_speed(&self, port: u32) -> Result<u64> {
        self.inquiry().query_port_speed(port)
    }

    fn query_gid(&self, port: u32, index: u32) -> Result<Option<ibv_gid_entry>> {
        self.inquiry().query_gid(port, index)
    }

    fn query_gids(&self) -> Result<Vec<ibv_gid_entry>> {
        self.inquiry().query_gids()
    }

    fn query_pkey(&self, port: u8, index: u32) -> Result<u16> {
        self.inquiry().query_pkey(port, index)
    }
}
