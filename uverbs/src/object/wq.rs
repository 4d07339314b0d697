//! Work queues, and their indirection tables.

use ibvrs_abi::{
    kernel::{ioctl::*, write::*},
    verbs::*,
};
use ibvrs_core::{Cookie, Errno, EventCounts, convert};
use zerocopy::IntoBytes;

use super::{Destroy, EventFile};
use crate::{Encoding, Pd, Udata, Uverbs, transport::Method};

/// What to make a work queue of.
#[derive(Clone, Copy, Debug)]
#[allow(missing_docs)]
pub struct WqRequest {
    pub wq_type: u32,
    pub pd: Pd,
    pub cq: u32,
    pub max_wr: u32,
    pub max_sge: u32,
    pub flags: ibv_wq_flags,
    pub cookie: Cookie,
    pub events: EventFile,
}

impl Uverbs {
    /// `WQ_CREATE`.
    pub fn create_wq(
        &self,
        spec: &WqRequest,
        udata: Udata<'_>,
    ) -> Result<ib_uverbs_ex_create_wq_resp, Errno> {
        let mut udata = udata.needing(spec.events.is_later, Encoding::Native);
        let mut reply = ib_uverbs_ex_create_wq_resp::default();
        let mut method = Method::<14>::new(UVERBS_OBJECT_WQ, UVERBS_METHOD_WQ_CREATE);
        method
            .creates(UVERBS_ATTR_CREATE_WQ_HANDLE)
            .handle(UVERBS_ATTR_CREATE_WQ_PD_HANDLE, spec.pd.0)
            .handle(UVERBS_ATTR_CREATE_WQ_CQ_HANDLE, spec.cq)
            .value(UVERBS_ATTR_CREATE_WQ_USER_HANDLE, spec.cookie)
            .value(UVERBS_ATTR_CREATE_WQ_TYPE, u64::from(spec.wq_type))
            .value(UVERBS_ATTR_CREATE_WQ_MAX_WR, spec.max_wr)
            .value(UVERBS_ATTR_CREATE_WQ_MAX_SGE, spec.max_sge)
            .value(UVERBS_ATTR_CREATE_WQ_FLAGS, spec.flags)
            .fd(UVERBS_ATTR_CREATE_WQ_EVENT_FD, spec.events.fd)
            .output(UVERBS_ATTR_CREATE_WQ_RESP_MAX_WR, &mut reply.max_wr)
            .output(UVERBS_ATTR_CREATE_WQ_RESP_MAX_SGE, &mut reply.max_sge)
            .output(UVERBS_ATTR_CREATE_WQ_RESP_WQ_NUM, &mut reply.wqn);
        if self.try_method(method.udata(&mut udata))? {
            return Ok(ib_uverbs_ex_create_wq_resp { wq_handle: method.created(), ..reply });
        }

        let request = convert!(spec => ib_uverbs_ex_create_wq {
            wq_type, max_wr, max_sge;
            user_handle: spec.cookie,
            pd_handle: spec.pd.0,
            cq_handle: spec.cq,
            create_flags: spec.flags.0,
        });
        self.extended(IB_USER_VERBS_EX_CMD_CREATE_WQ, &request, udata)
    }

    /// `EX_MODIFY_WQ`.
    pub fn modify_wq(&self, wq: u32, attr: &ibv_wq_attr, udata: Udata<'_>) -> Result<(), Errno> {
        let request = convert!(attr => ib_uverbs_ex_modify_wq {
            wq_state, curr_wq_state;
            wq_handle: wq,
            attr_mask: attr.attr_mask.0,
            flags: attr.flags.0,
            flags_mask: attr.flags_mask.0,
        });
        self.extended(IB_USER_VERBS_EX_CMD_MODIFY_WQ, &request, udata)
    }

    /// `WQ_DESTROY`.
    pub fn destroy_wq(&self, wq_handle: u32) -> Result<EventCounts, Errno> {
        let mut reply = ib_uverbs_ex_destroy_wq_resp::default();
        let mut method = Method::<2>::new(UVERBS_OBJECT_WQ, UVERBS_METHOD_WQ_DESTROY);
        method
            .handle(UVERBS_ATTR_DESTROY_WQ_HANDLE, wq_handle)
            .output(UVERBS_ATTR_DESTROY_WQ_RESP, &mut reply.events_reported);
        if !self.try_method(&mut method)? {
            let request = ib_uverbs_ex_destroy_wq { comp_mask: 0, wq_handle };
            reply = self.extended(IB_USER_VERBS_EX_CMD_DESTROY_WQ, &request, Udata::default())?;
        }
        Ok(EventCounts { completion: 0, asynchronous: reply.events_reported })
    }

    /// `EX_CREATE_RWQ_IND_TBL`, of a number of work queues that is a power of two.
    pub fn create_table(
        &self,
        queues: &[u32],
        udata: Udata<'_>,
    ) -> Result<ib_uverbs_ex_create_rwq_ind_table_resp, Errno> {
        let log_ind_tbl_size = queues.len().trailing_zeros();
        let head = ib_uverbs_ex_create_rwq_ind_table { comp_mask: 0, log_ind_tbl_size };
        let mut request = [head.as_bytes(), queues.as_bytes()].concat();
        request.resize(request.len().next_multiple_of(8), 0);
        let reply: ib_uverbs_ex_create_rwq_ind_table_resp =
            self.extended(IB_USER_VERBS_EX_CMD_CREATE_RWQ_IND_TBL, &request[..], udata)?;
        (reply.response_length as usize >= size_of_val(&reply))
            .then_some(reply)
            .ok_or(Errno::EINVAL)
    }

    /// `RWQ_IND_TBL_DESTROY`.
    pub fn destroy_table(&self, ind_tbl_handle: u32) -> Result<(), Errno> {
        let ids = Destroy {
            object: UVERBS_OBJECT_RWQ_IND_TBL,
            method: UVERBS_METHOD_RWQ_IND_TBL_DESTROY,
            handle_attribute: UVERBS_ATTR_DESTROY_RWQ_IND_TBL_HANDLE,
            reply_attribute: None,
            command: IB_USER_VERBS_CMD_FLAG_EXTENDED | IB_USER_VERBS_EX_CMD_DESTROY_RWQ_IND_TBL,
        };
        self.destroy(
            ids,
            ind_tbl_handle,
            &ib_uverbs_ex_destroy_rwq_ind_table { comp_mask: 0, ind_tbl_handle },
        )
    }
}
