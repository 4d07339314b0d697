//! Counters of flows, and of completions.

use super::ibv_context;

c_flags! {
    /// The kernel's bits are the same.
    flags ibv_qp_attach_comp_cntr_op: u32 {
        IBV_QP_ATTACH_COMP_CNTR_OP_SEND = 1 << 0,
        IBV_QP_ATTACH_COMP_CNTR_OP_RECV = 1 << 1,
        IBV_QP_ATTACH_COMP_CNTR_OP_RDMA_READ = 1 << 2,
        IBV_QP_ATTACH_COMP_CNTR_OP_REMOTE_RDMA_READ = 1 << 3,
        IBV_QP_ATTACH_COMP_CNTR_OP_RDMA_WRITE = 1 << 4,
        IBV_QP_ATTACH_COMP_CNTR_OP_REMOTE_RDMA_WRITE = 1 << 5,
    }
}

c_struct! {
    struct ibv_counters {
        context: *mut ibv_context,
    }

    struct ibv_counters_init_attr {
        comp_mask: u32,
    }

    struct ibv_comp_cntr {
        context: *mut ibv_context,
        handle: u32,
    }

    struct ibv_comp_cntr_caps {
        max_value: u64,
        max_counters: u32,
        supported_qp_attach_ops: ibv_qp_attach_comp_cntr_op,
    }

    struct ibv_qp_attach_comp_cntr_attr {
        comp_mask: u32,
        op_mask: ibv_qp_attach_comp_cntr_op,
    }
}
