//! `<rdma/ib_user_verbs.h>` and `<rdma/ib_user_sa.h>`: the commands of `write()` and
//! `UVERBS_METHOD_INVOKE_WRITE`, and the records of the event files.

mod address;
mod cq;
mod device;
mod flow;
mod memory;
mod post;
mod qp;
mod wq;
mod xrc;

pub use self::{address::*, cq::*, device::*, flow::*, memory::*, post::*, qp::*, wq::*, xrc::*};

c_const! {
    u32 {
        IB_USER_VERBS_ABI_VERSION = 6,
        IB_USER_VERBS_CMD_FLAG_EXTENDED = 0x8000_0000,
    }
    u32 {
        IB_USER_VERBS_CMD_GET_CONTEXT = 0,
        IB_USER_VERBS_CMD_QUERY_DEVICE = 1,
        IB_USER_VERBS_CMD_QUERY_PORT = 2,
        IB_USER_VERBS_CMD_ALLOC_PD = 3,
        IB_USER_VERBS_CMD_DEALLOC_PD = 4,
        IB_USER_VERBS_CMD_CREATE_AH = 5,
        IB_USER_VERBS_CMD_DESTROY_AH = 8,
        IB_USER_VERBS_CMD_REG_MR = 9,
        IB_USER_VERBS_CMD_REREG_MR = 11,
        IB_USER_VERBS_CMD_DEREG_MR = 13,
        IB_USER_VERBS_CMD_ALLOC_MW = 14,
        IB_USER_VERBS_CMD_DEALLOC_MW = 16,
        IB_USER_VERBS_CMD_CREATE_COMP_CHANNEL = 17,
        IB_USER_VERBS_CMD_CREATE_CQ = 18,
        IB_USER_VERBS_CMD_RESIZE_CQ = 19,
        IB_USER_VERBS_CMD_DESTROY_CQ = 20,
        IB_USER_VERBS_CMD_POLL_CQ = 21,
        IB_USER_VERBS_CMD_REQ_NOTIFY_CQ = 23,
        IB_USER_VERBS_CMD_CREATE_QP = 24,
        IB_USER_VERBS_CMD_QUERY_QP = 25,
        IB_USER_VERBS_CMD_MODIFY_QP = 26,
        IB_USER_VERBS_CMD_DESTROY_QP = 27,
        IB_USER_VERBS_CMD_POST_SEND = 28,
        IB_USER_VERBS_CMD_POST_RECV = 29,
        IB_USER_VERBS_CMD_ATTACH_MCAST = 30,
        IB_USER_VERBS_CMD_DETACH_MCAST = 31,
        IB_USER_VERBS_CMD_CREATE_SRQ = 32,
        IB_USER_VERBS_CMD_MODIFY_SRQ = 33,
        IB_USER_VERBS_CMD_QUERY_SRQ = 34,
        IB_USER_VERBS_CMD_DESTROY_SRQ = 35,
        IB_USER_VERBS_CMD_POST_SRQ_RECV = 36,
        IB_USER_VERBS_CMD_OPEN_XRCD = 37,
        IB_USER_VERBS_CMD_CLOSE_XRCD = 38,
        IB_USER_VERBS_CMD_CREATE_XSRQ = 39,
        IB_USER_VERBS_CMD_OPEN_QP = 40,
    }
    u32 {
        IB_USER_VERBS_EX_CMD_QUERY_DEVICE = 1,
        IB_USER_VERBS_EX_CMD_CREATE_CQ = 18,
        IB_USER_VERBS_EX_CMD_CREATE_QP = 24,
        IB_USER_VERBS_EX_CMD_MODIFY_QP = 26,
        IB_USER_VERBS_EX_CMD_CREATE_FLOW = 50,
        IB_USER_VERBS_EX_CMD_DESTROY_FLOW = 51,
        IB_USER_VERBS_EX_CMD_CREATE_WQ = 52,
        IB_USER_VERBS_EX_CMD_MODIFY_WQ = 53,
        IB_USER_VERBS_EX_CMD_DESTROY_WQ = 54,
        IB_USER_VERBS_EX_CMD_CREATE_RWQ_IND_TBL = 55,
        IB_USER_VERBS_EX_CMD_DESTROY_RWQ_IND_TBL = 56,
        IB_USER_VERBS_EX_CMD_MODIFY_CQ = 57,
    }
    u32 {
        IB_UVERBS_CQ_FLAGS_TIMESTAMP_COMPLETION = 1 << 0,
        IB_UVERBS_CQ_FLAGS_IGNORE_OVERRUN = 1 << 1,
        IB_UVERBS_CREATE_QP_MASK_IND_TABLE = 1 << 0,
    }
}

wire_struct! {
    struct ib_uverbs_cmd_hdr {
        command: u32,
        in_words: u16,
        out_words: u16,
    }
    struct ib_uverbs_ex_cmd_hdr {
        response: u64,
        provider_in_words: u16,
        provider_out_words: u16,
        cmd_hdr_reserved: u32,
    }
    struct ib_uverbs_async_event_desc {
        element: u64,
        event_type: u32,
        reserved: u32,
    }
    struct ib_uverbs_comp_event_desc {
        cq_handle: u64,
    }
}
