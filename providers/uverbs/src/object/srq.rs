//! Shared receive queues.

use std::os::fd::BorrowedFd;

use ibvrs_abi::{
    kernel::{ioctl::*, write::*},
    verbs::*,
};
use ibvrs_core::{Cookie, Errno, EventCounts, Pd, convert};

use super::Destroy;
use crate::{Udata, Uverbs, transport::Method};

impl Uverbs {
    /// `SRQ_CREATE`. Returns the handle, and the capacities granted.
    pub fn create_srq(
        &self,
        pd: Pd,
        attr: &ibv_srq_attr,
        cookie: Cookie,
        events: BorrowedFd<'_>,
        mut udata: Udata<'_>,
    ) -> Result<(u32, ibv_srq_attr), Errno> {
        let mut granted = *attr;
        let mut method = Method::<12>::new(UVERBS_OBJECT_SRQ, UVERBS_METHOD_SRQ_CREATE);
        method
            .creates(UVERBS_ATTR_CREATE_SRQ_HANDLE)
            .value(UVERBS_ATTR_CREATE_SRQ_TYPE, u64::from(IBV_SRQT_BASIC.0))
            .value(UVERBS_ATTR_CREATE_SRQ_USER_HANDLE, cookie)
            .handle(UVERBS_ATTR_CREATE_SRQ_PD_HANDLE, pd.0)
            .value(UVERBS_ATTR_CREATE_SRQ_MAX_WR, attr.max_wr)
            .value(UVERBS_ATTR_CREATE_SRQ_MAX_SGE, attr.max_sge)
            .value(UVERBS_ATTR_CREATE_SRQ_LIMIT, attr.srq_limit)
            .fd(UVERBS_ATTR_CREATE_SRQ_EVENT_FD, events)
            .output(UVERBS_ATTR_CREATE_SRQ_RESP_MAX_WR, &mut granted.max_wr)
            .output(UVERBS_ATTR_CREATE_SRQ_RESP_MAX_SGE, &mut granted.max_sge)
            .udata(&mut udata);
        if self.try_method(&mut method)? {
            return Ok((method.created(), granted));
        }

        let request = convert!(attr => ib_uverbs_create_srq {
            max_wr, max_sge, srq_limit;
            user_handle: cookie,
            pd_handle: pd.0,
        });
        let ib_uverbs_create_srq_resp { srq_handle, max_wr, max_sge, .. } =
            self.command(IB_USER_VERBS_CMD_CREATE_SRQ, &request, udata)?;
        Ok((srq_handle, ibv_srq_attr { max_wr, max_sge, ..granted }))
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
