//! Shared receive queues.

use ibvrs_abi::{
    kernel::{ioctl::*, write::*},
    verbs::*,
};
use ibvrs_core::{Cookie, Errno, EventCounts, convert};

use super::{Destroy, EventFile};
use crate::{Encoding, Pd, Udata, Uverbs, transport::Method};

/// A type of SRQ, with the handles of the objects that it needs.
#[derive(Clone, Copy, Debug)]
#[allow(missing_docs)]
pub enum SrqKind {
    Basic,
    Xrc { xrcd: u32, cq: u32 },
    TagMatching { cq: u32, max_tags: u32 },
}

/// What to make an SRQ of.
#[derive(Clone, Copy, Debug)]
#[allow(missing_docs)]
pub struct SrqRequest {
    pub kind: SrqKind,
    pub pd: Pd,
    pub attr: ibv_srq_attr,
    pub cookie: Cookie,
    pub events: EventFile,
}

/// What a new SRQ was granted. Only one of XRC has a number.
#[derive(Clone, Copy, Debug)]
#[allow(missing_docs)]
pub struct SrqGrant {
    pub handle: u32,
    pub attr: ibv_srq_attr,
    pub number: u32,
}

impl Uverbs {
    /// `SRQ_CREATE`.
    pub fn create_srq(&self, spec: &SrqRequest, udata: Udata<'_>) -> Result<SrqGrant, Errno> {
        let mut udata = udata.needing(spec.events.is_later, Encoding::Native);
        let mut grant = SrqGrant { handle: 0, attr: spec.attr, number: 0 };
        let mut method = Method::<15>::new(UVERBS_OBJECT_SRQ, UVERBS_METHOD_SRQ_CREATE);
        method
            .creates(UVERBS_ATTR_CREATE_SRQ_HANDLE)
            .value(UVERBS_ATTR_CREATE_SRQ_USER_HANDLE, spec.cookie)
            .handle(UVERBS_ATTR_CREATE_SRQ_PD_HANDLE, spec.pd.0)
            .value(UVERBS_ATTR_CREATE_SRQ_MAX_WR, spec.attr.max_wr)
            .value(UVERBS_ATTR_CREATE_SRQ_MAX_SGE, spec.attr.max_sge)
            .value(UVERBS_ATTR_CREATE_SRQ_LIMIT, spec.attr.srq_limit)
            .fd(UVERBS_ATTR_CREATE_SRQ_EVENT_FD, spec.events.fd)
            .output(UVERBS_ATTR_CREATE_SRQ_RESP_MAX_WR, &mut grant.attr.max_wr)
            .output(UVERBS_ATTR_CREATE_SRQ_RESP_MAX_SGE, &mut grant.attr.max_sge);
        let mut request = convert!(spec.attr => ib_uverbs_create_xsrq {
            max_wr, max_sge, srq_limit;
            user_handle: spec.cookie,
            pd_handle: spec.pd.0,
        });
        let kind = match spec.kind {
            SrqKind::Basic => IBV_SRQT_BASIC,
            SrqKind::Xrc { xrcd, cq } => {
                (request.xrcd_handle, request.cq_handle) = (xrcd, cq);
                method
                    .handle(UVERBS_ATTR_CREATE_SRQ_XRCD_HANDLE, xrcd)
                    .handle(UVERBS_ATTR_CREATE_SRQ_CQ_HANDLE, cq)
                    .output(UVERBS_ATTR_CREATE_SRQ_RESP_SRQ_NUM, &mut grant.number);
                IBV_SRQT_XRC
            }
            SrqKind::TagMatching { cq, max_tags } => {
                (request.max_num_tags, request.cq_handle) = (max_tags, cq);
                method
                    .handle(UVERBS_ATTR_CREATE_SRQ_CQ_HANDLE, cq)
                    .value(UVERBS_ATTR_CREATE_SRQ_MAX_NUM_TAGS, max_tags);
                IBV_SRQT_TM
            }
        };
        method.value(UVERBS_ATTR_CREATE_SRQ_TYPE, u64::from(kind.0));
        if self.try_method(method.udata(&mut udata))? {
            return Ok(SrqGrant { handle: method.created(), ..grant });
        }

        let ib_uverbs_create_srq_resp { srq_handle, max_wr, max_sge, srqn } = match kind {
            IBV_SRQT_BASIC => {
                let request = convert!(request => ib_uverbs_create_srq {
                    user_handle, pd_handle, max_wr, max_sge, srq_limit;
                });
                self.command(IB_USER_VERBS_CMD_CREATE_SRQ, &request, udata)?
            }
            _ => {
                request.srq_type = kind.0;
                self.command(IB_USER_VERBS_CMD_CREATE_XSRQ, &request, udata)?
            }
        };
        let attr = ibv_srq_attr { max_wr, max_sge, ..spec.attr };
        Ok(SrqGrant { handle: srq_handle, attr, number: srqn })
    }

    /// `MODIFY_SRQ`.
    pub fn modify_srq(
        &self,
        srq_handle: u32,
        attr: &ibv_srq_attr,
        mask: ibv_srq_attr_mask,
        udata: Udata<'_>,
    ) -> Result<(), Errno> {
        let request = ib_uverbs_modify_srq {
            srq_handle,
            attr_mask: mask.0,
            max_wr: if mask.contains(IBV_SRQ_MAX_WR) { attr.max_wr } else { 0 },
            srq_limit: if mask.contains(IBV_SRQ_LIMIT) { attr.srq_limit } else { 0 },
        };
        self.command(IB_USER_VERBS_CMD_MODIFY_SRQ, &request, udata)
    }

    /// `QUERY_SRQ`.
    pub fn query_srq(&self, srq_handle: u32) -> Result<ibv_srq_attr, Errno> {
        let request = ib_uverbs_query_srq { srq_handle, ..Default::default() };
        let ib_uverbs_query_srq_resp { max_wr, max_sge, srq_limit, .. } =
            self.command(IB_USER_VERBS_CMD_QUERY_SRQ, &request, Udata::default())?;
        Ok(ibv_srq_attr { max_wr, max_sge, srq_limit })
    }

    /// `SRQ_DESTROY`.
    pub fn destroy_srq(&self, srq_handle: u32) -> Result<EventCounts, Errno> {
        let ids = Destroy {
            object: UVERBS_OBJECT_SRQ,
            method: UVERBS_METHOD_SRQ_DESTROY,
            handle_attribute: UVERBS_ATTR_DESTROY_SRQ_HANDLE,
            reply_attribute: Some(UVERBS_ATTR_DESTROY_SRQ_RESP),
            command: IB_USER_VERBS_CMD_DESTROY_SRQ,
        };
        let request = ib_uverbs_destroy_srq { srq_handle, ..Default::default() };
        let reply: ib_uverbs_destroy_srq_resp = self.destroy(ids, srq_handle, &request)?;
        Ok(EventCounts { completion: 0, asynchronous: reply.events_reported })
    }
}
