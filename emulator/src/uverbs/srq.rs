//! Shared receive queues.

use std::{cell::Cell, rc::Rc};

use ibvrs_abi::{
    kernel::{ioctl::*, write::*},
    verbs::*,
};
use ibvrs_core::Errno;

use super::{Adapter, Call, Cq, Device, Number, Pd, Result, events::EventSource, xrc::XrcdHandle};
use crate::report::not_modelled;

pub struct Srq<A: Adapter> {
    pub number: Number<Self>,
    pub pd: Rc<Pd>,
    /// The domain and the CQ of one that is for XRC.
    pub xrc: Option<(Rc<XrcdHandle>, Rc<Cq<A>>)>,
    attr: Cell<ibv_srq_attr>,
    events: EventSource,
    pub ring: A::Srq,
}

impl<A: Adapter> Srq<A> {
    /// A receive has been taken, and this many are left.
    pub fn note_level(&self, left: u32) {
        if left < self.attr.get().srq_limit {
            self.attr.set(ibv_srq_attr { srq_limit: 0, ..self.attr.get() });
            self.events.raise(IBV_EVENT_SRQ_LIMIT_REACHED);
        }
    }
}

impl<A: Adapter> Device<A> {
    pub(super) fn create_srq(
        &self,
        call: &Call<'_>,
        request: ib_uverbs_create_xsrq,
        event_fd: Option<u64>,
    ) -> Result<ib_uverbs_create_srq_resp> {
        let (context, device) = (call.context, &self.identity.device);
        if device.max_srq == 0 {
            return Err(Errno::EOPNOTSUPP);
        }
        let xrc = match ibv_srq_type(request.srq_type) {
            IBV_SRQT_BASIC => None,
            IBV_SRQT_XRC => {
                Some((context.find(request.xrcd_handle)?, context.find(request.cq_handle)?))
            }
            _ => return Err(not_modelled("tag matching")),
        };
        let pd = context.find(request.pd_handle)?;
        let events = self.event_files.source(call, event_fd, request.user_handle)?;
        if request.max_wr > device.max_srq_wr.cast_unsigned()
            || request.max_sge > device.max_srq_sge.cast_unsigned()
        {
            return Err(Errno::EINVAL);
        }
        let mut attr =
            ibv_srq_attr { max_wr: request.max_wr, max_sge: request.max_sge, srq_limit: 0 };
        let srq = self.srqs.add(|number| {
            let ring = A::create_srq(call, number.get(), &mut attr, xrc.is_some())?;
            Ok(Srq { number, pd, xrc, attr: attr.into(), events, ring })
        })?;
        let srqn = if srq.xrc.is_some() { srq.number.get() } else { 0 };
        Ok(ib_uverbs_create_srq_resp {
            srq_handle: context.add(srq),
            max_wr: attr.max_wr,
            max_sge: attr.max_sge,
            srqn,
        })
    }

    pub(super) fn create_srq_by_method(&self, call: &Call<'_>) -> Result<()> {
        let handle = |id| Ok::<_, Errno>(call.optional(id)?.map_or(u32::MAX, |it| it as u32));
        let request = ib_uverbs_create_xsrq {
            pd_handle: call.number(UVERBS_ATTR_CREATE_SRQ_PD_HANDLE)? as u32,
            user_handle: call.number(UVERBS_ATTR_CREATE_SRQ_USER_HANDLE)?,
            max_wr: call.number(UVERBS_ATTR_CREATE_SRQ_MAX_WR)? as u32,
            max_sge: call.number(UVERBS_ATTR_CREATE_SRQ_MAX_SGE)? as u32,
            srq_limit: call.number(UVERBS_ATTR_CREATE_SRQ_LIMIT)? as u32,
            srq_type: call.number(UVERBS_ATTR_CREATE_SRQ_TYPE)? as u32,
            xrcd_handle: handle(UVERBS_ATTR_CREATE_SRQ_XRCD_HANDLE)?,
            cq_handle: handle(UVERBS_ATTR_CREATE_SRQ_CQ_HANDLE)?,
            ..Default::default()
        };
        call.create(UVERBS_ATTR_CREATE_SRQ_HANDLE, || {
            let made =
                self.create_srq(call, request, call.optional(UVERBS_ATTR_CREATE_SRQ_EVENT_FD)?)?;
            call.reply(UVERBS_ATTR_CREATE_SRQ_RESP_MAX_WR, &made.max_wr)?;
            call.reply(UVERBS_ATTR_CREATE_SRQ_RESP_MAX_SGE, &made.max_sge)?;
            call.reply(UVERBS_ATTR_CREATE_SRQ_RESP_SRQ_NUM, &made.srqn).map(|()| made.srq_handle)
        })
    }

    pub(super) fn modify_srq(call: &Call<'_>, request: ib_uverbs_modify_srq) -> Result<()> {
        let (srq, mask) = (
            call.context.find::<Srq<A>>(request.srq_handle)?,
            ibv_srq_attr_mask(request.attr_mask),
        );
        let mut attr = srq.attr.get();
        if mask.contains(IBV_SRQ_LIMIT) {
            attr.srq_limit = request.srq_limit;
        }
        if mask.contains(IBV_SRQ_MAX_WR) || attr.srq_limit > attr.max_wr {
            return Err(Errno::EINVAL);
        }
        srq.attr.set(attr);
        Ok(())
    }

    pub(super) fn query_srq(call: &Call<'_>, handle: u32) -> Result<ib_uverbs_query_srq_resp> {
        let ibv_srq_attr { max_wr, max_sge, srq_limit } =
            call.context.find::<Srq<A>>(handle)?.attr.get();
        Ok(ib_uverbs_query_srq_resp { max_wr, max_sge, srq_limit, reserved: 0 })
    }

    /// Returns how many of its events have been read.
    pub(super) fn destroy_srq(call: &Call<'_>, handle: u64) -> Result<u32> {
        Ok(call.context.remove::<Srq<A>>(handle)?.events.withdraw())
    }
}
