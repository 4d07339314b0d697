//! Completion queues and channels.

use core::ffi::{c_int, c_void};

use libc::{pthread_cond_t, pthread_mutex_t};

use super::{ibv_context, ibv_pd, ibv_wc_flags, ibv_wc_opcode, ibv_wc_status};

/// A function of an extended CQ that takes nothing else.
pub type CqFn<T> = Option<unsafe extern "C" fn(*mut ibv_cq_ex) -> T>;

c_flags! {
    flags ibv_create_cq_wc_flags: u64 {
        IBV_WC_EX_WITH_BYTE_LEN = 1 << 0,
        IBV_WC_EX_WITH_IMM = 1 << 1,
        IBV_WC_EX_WITH_QP_NUM = 1 << 2,
        IBV_WC_EX_WITH_SRC_QP = 1 << 3,
        IBV_WC_EX_WITH_SLID = 1 << 4,
        IBV_WC_EX_WITH_SL = 1 << 5,
        IBV_WC_EX_WITH_DLID_PATH_BITS = 1 << 6,
        IBV_WC_EX_WITH_COMPLETION_TIMESTAMP = 1 << 7,
        IBV_WC_EX_WITH_CVLAN = 1 << 8,
        IBV_WC_EX_WITH_FLOW_TAG = 1 << 9,
        IBV_WC_EX_WITH_TM_INFO = 1 << 10,
        IBV_WC_EX_WITH_COMPLETION_TIMESTAMP_WALLCLOCK = 1 << 11,
    }
    flags ibv_cq_init_attr_mask: u32 {
        IBV_CQ_INIT_ATTR_MASK_FLAGS = 1 << 0,
        IBV_CQ_INIT_ATTR_MASK_PD = 1 << 1,
    }
    flags ibv_create_cq_attr_flags: u32 {
        IBV_CREATE_CQ_ATTR_SINGLE_THREADED = 1 << 0,
        IBV_CREATE_CQ_ATTR_IGNORE_OVERRUN = 1 << 1,
    }
    flags ibv_cq_attr_mask: u32 {
        IBV_CQ_ATTR_MODERATE = 1 << 0,
    }
}

c_struct! {
    struct ibv_comp_channel {
        context: *mut ibv_context,
        fd: i32,
        refcnt: i32,
    }

    struct ibv_cq {
        context: *mut ibv_context,
        channel: *mut ibv_comp_channel,
        cq_context: *mut c_void,
        handle: u32,
        cqe: i32,
        mutex: pthread_mutex_t,
        cond: pthread_cond_t,
        comp_events_completed: u32,
        async_events_completed: u32,
    }

    struct ibv_poll_cq_attr {
        comp_mask: u32,
    }

    /// Begins with the fields of `ibv_cq`.
    struct ibv_cq_ex {
        context: *mut ibv_context,
        channel: *mut ibv_comp_channel,
        cq_context: *mut c_void,
        handle: u32,
        cqe: i32,
        mutex: pthread_mutex_t,
        cond: pthread_cond_t,
        comp_events_completed: u32,
        async_events_completed: u32,
        comp_mask: u32,
        status: ibv_wc_status,
        wr_id: u64,
        start_poll: Option<unsafe extern "C" fn(*mut ibv_cq_ex, *mut ibv_poll_cq_attr) -> c_int>,
        next_poll: CqFn<c_int>,
        end_poll: CqFn<()>,
        read_opcode: CqFn<ibv_wc_opcode>,
        read_vendor_err: CqFn<u32>,
        read_byte_len: CqFn<u32>,
        read_imm_data: CqFn<u32>,
        read_qp_num: CqFn<u32>,
        read_src_qp: CqFn<u32>,
        read_wc_flags: CqFn<ibv_wc_flags>,
        read_slid: CqFn<u32>,
        read_sl: CqFn<u8>,
        read_dlid_path_bits: CqFn<u8>,
        read_completion_ts: CqFn<u64>,
        read_cvlan: CqFn<u16>,
        read_flow_tag: CqFn<u32>,
        read_tm_info: Option<unsafe extern "C" fn(*mut ibv_cq_ex, *mut c_void)>,
        read_completion_wallclock_ns: CqFn<u64>,
    }

    struct ibv_cq_init_attr_ex {
        cqe: u32,
        cq_context: *mut c_void,
        channel: *mut ibv_comp_channel,
        comp_vector: u32,
        wc_flags: ibv_create_cq_wc_flags,
        comp_mask: ibv_cq_init_attr_mask,
        flags: ibv_create_cq_attr_flags,
        parent_domain: *mut ibv_pd,
    }

    struct ibv_modify_cq_attr {
        attr_mask: ibv_cq_attr_mask,
        cq_count as "moderate.cq_count": u16,
        cq_period as "moderate.cq_period": u16,
    }
}
