//! What providers' objects hold after the public struct, and what they pass with a command.

use core::ffi::c_void;

use crate::{kernel::ioctl::*, verbs::*};

c_enum! {
    enum ibv_mr_type: u32 {
        IBV_MR_TYPE_MR = 0,
        IBV_MR_TYPE_NULL_MR = 1,
        IBV_MR_TYPE_IMPORTED_MR = 2,
        IBV_MR_TYPE_DMABUF_MR = 3,
    }
}

c_flags! {
    flags create_cq_cmd_flags: u32 {
        CREATE_CQ_CMD_FLAGS_TS_IGNORED_EX = 1 << 0,
        CREATE_CQ_CMD_FLAGS_WITH_MEM_VA = 1 << 1,
        CREATE_CQ_CMD_FLAGS_WITH_MEM_DMABUF = 1 << 2,
    }
    /// The bit fields of `ibv_command_buffer`, on a little-endian machine.
    flags ibv_command_buffer_flags: u8 {
        BUFFER_ERROR = 1 << 0,
        FALLBACK_REQUIRE_EX = 1 << 1,
        FALLBACK_IOCTL_ONLY = 1 << 2,
    }
}

c_const! {
    u32 {
        VERBS_XRCD_HANDLE = 1 << 0,
        VERBS_QP_XRCD = 1 << 0,
        VERBS_QP_EX = 1 << 1,
        IBV_FLOW_ACTION_ESP = 1,
    }
}

c_struct! {
    /// One link in a chain of attributes. Its own follow `hdr`, up to `next_attr`.
    struct ibv_command_buffer {
        next: *mut ibv_command_buffer,
        next_attr: *mut ib_uverbs_attr,
        last_attr: *mut ib_uverbs_attr,
        uhw: [u8; 4],
        flags: ibv_command_buffer_flags,
        hdr: ib_uverbs_ioctl_hdr,
    }

    struct ibv_buf {
        addr: *mut c_void,
        size: usize,
        pd: *mut ibv_pd,
        dmabuf_fd: i32,
    }

    struct verbs_mr {
        ibv_mr: ibv_mr,
        mr_type: ibv_mr_type,
        access: ibv_access_flags,
    }

    struct verbs_dm {
        dm: ibv_dm,
        handle: u32,
    }

    struct verbs_dmah {
        dmah: ibv_dmah,
        handle: u32,
    }

    /// Memory for a CQ. `start` is an address, or an offset into the dma-buf `fd`.
    struct verbs_create_cq_prov_attr {
        length: u64,
        start: u64,
        fd: i32,
    }

    struct verbs_xrcd {
        xrcd: ibv_xrcd,
        comp_mask: u32,
        handle: u32,
    }

    struct verbs_srq {
        srq: ibv_srq,
        srq_type: ibv_srq_type,
        xrcd: *mut ibv_xrcd,
        cq: *mut ibv_cq,
        srq_num: u32,
    }

    /// The part of `verbs_qp` that follows the release's `ibv_qp_ex`.
    struct verbs_qp_tail {
        comp_mask: u32,
        xrcd: *mut ibv_xrcd,
    }

    struct verbs_flow_action {
        action: ibv_flow_action,
        handle: u32,
        action_type as "type": u32,
    }

    struct verbs_counters {
        counters: ibv_counters,
        handle: u32,
    }
}
