//! Making, changing and destroying the objects of any provider.

use std::{
    ffi::c_void,
    os::fd::{AsFd, AsRawFd},
};

use ibvrs_abi::{private::verbs_srq, verbs::*};
use ibvrs_core::{
    Cookie, CqSpec, Created, Device, EventCounts, Pd, Provider, QpSpec, Result, Xrcd,
};

use super::{
    builder::Builder,
    object::{Ah, Channel, Cq, Qp, Srq},
    poll::CqHead,
};
use crate::args::Live;

/// What C asks of a new CQ.
pub struct CqRequest {
    pub context: Live<ibv_context>,
    pub channel: Option<Live<ibv_comp_channel>>,
    pub user: *mut c_void,
    pub entries: u32,
    pub vector: u32,
    pub flags: ibv_create_cq_attr_flags,
    pub timestamps: bool,
}

/// What C asks of a new QP.
pub struct QpRequest<'a> {
    pub pd: Live<ibv_pd>,
    pub send_cq: Live<ibv_cq>,
    pub recv_cq: Live<ibv_cq>,
    pub srq: Option<Live<ibv_srq>>,
    /// Its capacities are updated to those granted.
    pub attr: &'a mut ibv_qp_init_attr,
    /// Whether it is to have the `ibv_wr_*` functions.
    pub extended: bool,
}

/// A provider of any type, in terms of C's objects.
///
/// Every object passed to a method must be of this backend's context, which `Live::driver` and
/// `Live::beside` see to: the methods cast it to the provider's type. A `destroy_*` ends the provider's
/// object, and the `free` that follows ends its memory, so that acknowledgements can arrive in
/// between.
pub trait Backend: Device {
    fn create_channel(&self, context: Live<ibv_context>) -> Result<Live<ibv_comp_channel>>;
    fn cq_event(&self, channel: Live<ibv_comp_channel>) -> Result<Cookie>;
    fn create_cq(&self, request: CqRequest) -> Result<Live<ibv_cq>>;
    fn resize_cq(&self, cq: Live<ibv_cq>, entries: u32) -> Result<u32>;
    fn modify_cq(&self, cq: Live<ibv_cq>, attr: &ibv_modify_cq_attr) -> Result<()>;
    fn destroy_cq(&self, cq: Live<ibv_cq>) -> Result<EventCounts>;
    fn send_operations(&self, kind: ibv_qp_type) -> ibv_qp_create_send_ops_flags;
    fn create_qp(&self, request: QpRequest<'_>) -> Result<Live<ibv_qp>>;
    fn xrc_target(
        &self,
        context: Live<ibv_context>,
        xrcd: Xrcd,
        number: Option<u32>,
        user: *mut c_void,
    ) -> Result<Live<ibv_qp>>;
    fn modify_qp(&self, qp: Live<ibv_qp>, attr: &ibv_qp_attr, mask: ibv_qp_attr_mask)
    -> Result<()>;
    fn query_qp(&self, qp: Live<ibv_qp>, mask: ibv_qp_attr_mask) -> Result<(ibv_qp_attr, bool)>;
    fn set_multicast(&self, qp: Live<ibv_qp>, gid: &ibv_gid, lid: u16, member: bool) -> Result<()>;
    fn destroy_qp(&self, qp: Live<ibv_qp>) -> Result<EventCounts>;
    fn create_srq(
        &self,
        pd: Live<ibv_pd>,
        user: *mut c_void,
        attr: &mut ibv_srq_attr,
        xrc: Option<(Xrcd, Live<ibv_cq>)>,
    ) -> Result<Live<ibv_srq>>;
    fn modify_srq(
        &self,
        srq: Live<ibv_srq>,
        attr: &ibv_srq_attr,
        mask: ibv_srq_attr_mask,
    ) -> Result<()>;
    fn query_srq(&self, srq: Live<ibv_srq>) -> Result<ibv_srq_attr>;
    fn destroy_srq(&self, srq: Live<ibv_srq>) -> Result<EventCounts>;
    fn create_ah(&self, pd: Live<ibv_pd>, attr: &ibv_ah_attr) -> Result<Live<ibv_ah>>;
    fn destroy_ah(&self, ah: Live<ibv_ah>) -> Result<()>;

    /// Frees an object's memory.
    ///
    /// # Safety
    ///
    /// The object is not used again.
    unsafe fn free(&self, object: AnyObject);
}

/// An object that a [`Backend`] made.
pub enum AnyObject {
    Channel(Live<ibv_comp_channel>),
    Cq(Live<ibv_cq>),
    Qp(Live<ibv_qp>),
    Srq(Live<ibv_srq>),
    Ah(Live<ibv_ah>),
}

/// The provider's object behind a C object, as long as the variable that holds that.
macro_rules! inner {
    ($type:ident, $object:expr) => {{
        let object = $object.as_ptr();
        // SAFETY: the object is live and of this backend's context, so `P` made it.
        &unsafe { $type::<P>::of(object) }.inner
    }};
}

impl<P: Provider> Backend for P {
    fn create_channel(&self, context: Live<ibv_context>) -> Result<Live<ibv_comp_channel>> {
        let inner = Provider::create_channel(self)?;
        let c = ibv_comp_channel {
            context: context.as_ptr(),
            fd: inner.as_fd().as_raw_fd(),
            refcnt: 0,
        };
        // SAFETY: the C part is the public struct, and a context outlives its objects.
        Ok(unsafe { Channel::<P>::create(self, c, |_| Ok((inner, ()))) }?.0)
    }

    fn cq_event(&self, channel: Live<ibv_comp_channel>) -> Result<Cookie> {
        Provider::cq_event(self, inner!(Channel, channel))
    }

    fn create_cq(&self, request: CqRequest) -> Result<Live<ibv_cq>> {
        let CqRequest { context, channel, user, entries, vector, flags, timestamps } = request;
        let c = CqHead::new::<P>(
            timestamps,
            ibv_cq_ex {
                context: context.as_ptr(),
                channel: channel.map_or(std::ptr::null_mut(), Live::as_ptr),
                cq_context: user,
                ..Default::default()
            },
        );
        let channel = channel.map(|channel| inner!(Channel, channel));
        let ignore_overrun = flags.contains(IBV_CREATE_CQ_ATTR_IGNORE_OVERRUN);
        let make = |cookie| {
            let spec = CqSpec { entries, channel, vector, ignore_overrun, cookie };
            let made = Provider::create_cq(self, &spec)?;
            if timestamps {
                self.stamp_cq(&made.object)
                    .inspect_err(|_| _ = Provider::destroy_cq(self, &made.object))?;
            }
            Ok(split(made))
        };
        // SAFETY: the C part starts with an `ibv_cq`, and a context outlives its objects.
        let (cq, (handle, granted)) = unsafe { Cq::<P>::create::<ibv_cq, _>(self, c, make) }?;
        set!(cq.handle = handle);
        set!(cq.cqe = granted.cast_signed());
        Ok(cq)
    }

    fn resize_cq(&self, cq: Live<ibv_cq>, entries: u32) -> Result<u32> {
        Provider::resize_cq(self, inner!(Cq, cq), entries)
    }

    fn modify_cq(&self, cq: Live<ibv_cq>, attr: &ibv_modify_cq_attr) -> Result<()> {
        Provider::modify_cq(self, inner!(Cq, cq), attr)
    }

    fn destroy_cq(&self, cq: Live<ibv_cq>) -> Result<EventCounts> {
        Provider::destroy_cq(self, inner!(Cq, cq))
    }

    fn send_operations(&self, kind: ibv_qp_type) -> ibv_qp_create_send_ops_flags {
        Provider::send_operations(self, kind)
    }

    fn create_qp(&self, request: QpRequest<'_>) -> Result<Live<ibv_qp>> {
        let QpRequest { pd, send_cq, recv_cq, srq, attr, extended } = request;
        let qp_base = ibvrs_core::convert!(attr => ibv_qp {
            qp_context, send_cq, recv_cq, srq, qp_type;
            context: get!(pd.context),
            pd: pd.as_ptr(),
        });
        let functions = if extended { Builder::<P>::functions() } else { Default::default() };
        let make = |cookie| {
            let spec = QpSpec {
                kind: attr.qp_type,
                pd: Pd(get!(pd.handle)),
                send_cq: inner!(Cq, send_cq),
                recv_cq: inner!(Cq, recv_cq),
                srq: srq.map(|srq| inner!(Srq, srq)),
                cap: attr.cap,
                signal_all: attr.sq_sig_all != 0,
                cookie,
            };
            let (qp, made) = split(Provider::create_qp(self, &spec)?);
            Ok(((qp, extended.then(|| Builder::new(attr.qp_type, &made.1.cap))), made))
        };
        let c = ibv_qp_ex { qp_base, ..functions };
        // SAFETY: the C part starts with an `ibv_qp`, and a context outlives its objects.
        let (qp, (handle, granted)) = unsafe { Qp::<P>::create::<ibv_qp, _>(self, c, make) }?;
        set!(qp.handle = handle);
        set!(qp.qp_num = granted.number);
        attr.cap = granted.cap;
        Ok(qp)
    }

    fn xrc_target(
        &self,
        context: Live<ibv_context>,
        xrcd: Xrcd,
        number: Option<u32>,
        qp_context: *mut c_void,
    ) -> Result<Live<ibv_qp>> {
        let (context, qp_type) = (context.as_ptr(), IBV_QPT_XRC_RECV);
        let state = if number.is_some() { IBV_QPS_UNKNOWN } else { IBV_QPS_RESET };
        let qp_base = ibv_qp { context, qp_context, state, qp_type, ..Default::default() };
        let make = |cookie| {
            let (qp, made) = split(Provider::xrc_target(self, xrcd, number, cookie)?);
            Ok(((qp, None), made))
        };
        let c = ibv_qp_ex { qp_base, ..Default::default() };
        // SAFETY: the C part starts with an `ibv_qp`, and a context outlives its objects.
        let (qp, (handle, number)) = unsafe { Qp::<P>::create::<ibv_qp, _>(self, c, make) }?;
        set!(qp { handle: handle, qp_num: number });
        Ok(qp)
    }

    fn modify_qp(
        &self,
        qp: Live<ibv_qp>,
        attr: &ibv_qp_attr,
        mask: ibv_qp_attr_mask,
    ) -> Result<()> {
        Provider::modify_qp(self, &inner!(Qp, qp).0, attr, mask)
    }

    fn query_qp(&self, qp: Live<ibv_qp>, mask: ibv_qp_attr_mask) -> Result<(ibv_qp_attr, bool)> {
        Provider::query_qp(self, &inner!(Qp, qp).0, mask)
    }

    fn set_multicast(&self, qp: Live<ibv_qp>, gid: &ibv_gid, lid: u16, member: bool) -> Result<()> {
        Provider::set_multicast(self, &inner!(Qp, qp).0, gid, lid, member)
    }

    fn destroy_qp(&self, qp: Live<ibv_qp>) -> Result<EventCounts> {
        Provider::destroy_qp(self, &inner!(Qp, qp).0)
    }

    fn create_srq(
        &self,
        pd: Live<ibv_pd>,
        srq_context: *mut c_void,
        attr: &mut ibv_srq_attr,
        xrc: Option<(Xrcd, Live<ibv_cq>)>,
    ) -> Result<Live<ibv_srq>> {
        let srq = ibv_srq {
            context: get!(pd.context),
            srq_context,
            pd: pd.as_ptr(),
            ..Default::default()
        };
        let c = verbs_srq {
            srq,
            srq_type: xrc.map_or(IBV_SRQT_BASIC, |_| IBV_SRQT_XRC),
            ..Default::default()
        };
        let pd = Pd(get!(pd.handle));
        let make = |cookie| match xrc {
            None => Provider::create_srq(self, pd, attr, cookie).map(split),
            Some((xrcd, cq)) => {
                self.create_xrc_srq(pd, attr, (xrcd, inner!(Cq, cq)), cookie).map(split)
            }
        };
        // SAFETY: the C part starts with the public struct, and a context outlives its objects.
        let (srq, (handle, granted)) = unsafe { Srq::<P>::create::<ibv_srq, _>(self, c, make) }?;
        set!(srq.handle = handle);
        *attr = granted;
        Ok(srq)
    }

    fn modify_srq(
        &self,
        srq: Live<ibv_srq>,
        attr: &ibv_srq_attr,
        mask: ibv_srq_attr_mask,
    ) -> Result<()> {
        Provider::modify_srq(self, inner!(Srq, srq), attr, mask)
    }

    fn query_srq(&self, srq: Live<ibv_srq>) -> Result<ibv_srq_attr> {
        Provider::query_srq(self, inner!(Srq, srq))
    }

    fn destroy_srq(&self, srq: Live<ibv_srq>) -> Result<EventCounts> {
        Provider::destroy_srq(self, inner!(Srq, srq))
    }

    fn create_ah(&self, pd: Live<ibv_pd>, attr: &ibv_ah_attr) -> Result<Live<ibv_ah>> {
        let Created { object, handle, .. } = Provider::create_ah(self, Pd(get!(pd.handle)), attr)?;
        let c = ibv_ah { context: get!(pd.context), pd: pd.as_ptr(), handle };
        // SAFETY: the C part is the public struct, and a context outlives its objects.
        Ok(unsafe { Ah::<P>::create(self, c, |_| Ok((object, ()))) }?.0)
    }

    fn destroy_ah(&self, ah: Live<ibv_ah>) -> Result<()> {
        Provider::destroy_ah(self, inner!(Ah, ah))
    }

    unsafe fn free(&self, object: AnyObject) {
        // SAFETY: `P` made the object as that type, and the caller gives it up.
        unsafe {
            match object {
                AnyObject::Channel(channel) => drop(channel.reclaim::<Channel<P>>()),
                AnyObject::Cq(cq) => drop(cq.reclaim::<Cq<P>>()),
                AnyObject::Qp(qp) => drop(qp.reclaim::<Qp<P>>()),
                AnyObject::Srq(srq) => drop(srq.reclaim::<Srq<P>>()),
                AnyObject::Ah(ah) => drop(ah.reclaim::<Ah<P>>()),
            }
        }
    }
}

fn split<T, G>(created: Created<T, G>) -> (T, (u32, G)) {
    (created.object, (created.handle, created.granted))
}
