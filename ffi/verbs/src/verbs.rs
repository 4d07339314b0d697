//! The list of verbs. The exports, their versions, the slots of a context and their defaults all
//! come from it, and `docs/symbols.md` is made from the exports.
//!
//! A line has the name of the C function, and then each of these parts that applies, in this order:
//!
//! | part | meaning |
//! |---|---|
//! | `@ N` | The entry point of that name is exported, with the version `IBVERBS_N`. |
//! | `as SLOT` | That slot of the context always holds the entry point. |
//! | `=> OP` | The provider's part is that operation of the [ops table](crate::ops). |
//! | `in [SLOT] DEFAULT` | `verbs.h` calls that slot inline, or once did, so the operation is copied there. |
//!
//! `DEFAULT` is what the slot holds if the provider lacks the operation. `entry` is the entry point,
//! and `nothing` does nothing. The others fail with `EOPNOTSUPP`, and differ in how they say so:
//! `or_null`, `or_errno`, `or_minus_one`, and `or_bad_wr` for a list of work requests.
//!
//! The heading of a group completes the sentence "the device does not support".

use crate::{
    efadv::ibvrs_efadv,
    entry::{
        address::*,
        buffer::*,
        cq::*,
        device::*,
        event::*,
        forwarded::*,
        marshal::*,
        memory::*,
        port::*,
        qp::*,
        rates::*,
        region::{ibv_reg_mr_iova2 as ibv_reg_mr_iova, *},
        srq::*,
        strings::*,
        sysfs::*,
        view::*,
    },
    hosted::{
        command::{
            address::*, counters::*, cq::*, destroy::*, device::*, flow::*, memory::*, method::*,
            post::*, qp::*, receive::*,
        },
        context::*,
        heap::*,
        registry::*,
        text::*,
    },
};

// The second versions of 33 of these, with the structs of 2006, are left out, and so is
// `ibv_register_driver`.
verbs! {
    "this verb" {
        ibv_get_device_list @ 1.1;
        ibv_free_device_list @ 1.1;
        ibv_get_device_name @ 1.1;
        ibv_get_device_guid @ 1.1;
        ibv_get_device_index @ 1.9;
        ibv_open_device @ 1.1;
        ibv_close_device @ 1.1 => free_context;
        ibv_query_device @ 1.1 as ops._compat_query_device;
        ibv_query_device_ex => query_device_ex in [query_device_ex] or_errno;
        ibv_get_async_event @ 1.1 => async_event in [ops._compat_async_event] nothing;
        ibv_ack_async_event @ 1.1;

        ibv_query_port @ 1.1 as ops._compat_query_port;
        query_port_sized as query_port => query_port;
        ibv_query_port_speed @ 1.16 => query_port_speed;
        ibv_query_gid @ 1.1;
        _ibv_query_gid_ex @ 1.11;
        _ibv_query_gid_table @ 1.11;
        ibv_query_pkey @ 1.1;
        ibv_get_pkey_index @ 1.5;

        ibv_alloc_pd @ 1.1 => alloc_pd in [ops._compat_alloc_pd] or_null;
        ibv_dealloc_pd @ 1.1 => dealloc_pd in [ops._compat_dealloc_pd] or_errno;
        ibv_reg_mr @ 1.1 => reg_mr in [ops._compat_reg_mr] or_null;
        ibv_reg_mr_iova @ 1.7;
        ibv_reg_mr_iova2 @ 1.8;
        ibv_reg_mr_ex @ 1.15 => reg_mr_ex in [reg_mr_ex] entry;
        ibv_reg_dmabuf_mr @ 1.12 => reg_dmabuf_mr;
        ibv_rereg_mr @ 1.1 => rereg_mr in [ops._compat_rereg_mr] or_errno;
        ibv_dereg_mr @ 1.1 => dereg_mr in [ops._compat_dereg_mr] or_errno;
        ibv_alloc_buf @ 1.17 => alloc_buf in [alloc_buf] entry;
        ibv_free_buf @ 1.17 => free_buf in [free_buf] entry;
        ibv_reg_buf_mr @ 1.17;
        ibv_export_buf_dmabuf_fd @ 1.18;
        ibv_fork_init @ 1.1;
        ibv_is_fork_initialized @ 1.13;
        ibv_dontfork_range @ 1.1;
        ibv_dofork_range @ 1.1;

        ibv_create_comp_channel @ 1.0;
        ibv_destroy_comp_channel @ 1.0;
        ibv_create_cq @ 1.1 => create_cq in [ops._compat_create_cq] or_null;
        ibv_create_cq_ex as create_cq_ex => create_cq_ex;
        ibv_resize_cq @ 1.1 => resize_cq in [ops._compat_resize_cq] or_errno;
        ibv_modify_cq => modify_cq in [modify_cq] or_errno;
        ibv_destroy_cq @ 1.1 => destroy_cq in [ops._compat_destroy_cq] or_errno;
        ibv_poll_cq => poll_cq in [ops.poll_cq] or_minus_one;
        ibv_req_notify_cq => req_notify_cq in [ops.req_notify_cq] or_errno;
        ibv_get_cq_event @ 1.1 => cq_event in [ops._compat_cq_event] nothing;
        ibv_ack_cq_events @ 1.1;

        ibv_create_qp @ 1.1 => create_qp in [ops._compat_create_qp] or_null;
        ibv_create_qp_ex => create_qp_ex in [create_qp_ex] or_null;
        ibv_qp_to_qp_ex @ 1.6;
        ibv_modify_qp @ 1.1 => modify_qp in [ops._compat_modify_qp] or_errno;
        ibv_query_qp @ 1.1 => query_qp in [ops._compat_query_qp] or_errno;
        ibv_query_qp_data_in_order @ 1.14 => query_qp_data_in_order;
        ibv_set_ece @ 1.10 => set_ece;
        ibv_query_ece @ 1.10 => query_ece;
        ibv_attach_mcast @ 1.1 => attach_mcast in [ops._compat_attach_mcast] or_errno;
        ibv_detach_mcast @ 1.1 => detach_mcast in [ops._compat_detach_mcast] or_errno;
        ibv_destroy_qp @ 1.1 => destroy_qp in [ops._compat_destroy_qp] or_errno;
        ibv_post_send => post_send in [ops.post_send] or_bad_wr;
        ibv_post_recv => post_recv in [ops.post_recv] or_bad_wr;

        ibv_create_srq @ 1.1 => create_srq in [ops._compat_create_srq] or_null;
        ibv_create_srq_ex => create_srq_ex in [create_srq_ex] or_null;
        ibv_modify_srq @ 1.1 => modify_srq in [ops._compat_modify_srq] or_errno;
        ibv_query_srq @ 1.1 => query_srq in [ops._compat_query_srq] or_errno;
        ibv_destroy_srq @ 1.1 => destroy_srq in [ops._compat_destroy_srq] or_errno;
        ibv_post_srq_recv => post_srq_recv in [ops.post_srq_recv] or_bad_wr;

        ibv_create_ah @ 1.1 => create_ah in [ops._compat_create_ah] or_null;
        ibv_init_ah_from_wc @ 1.1;
        ibv_create_ah_from_wc @ 1.1;
        ibv_destroy_ah @ 1.1 => destroy_ah in [ops._compat_destroy_ah] or_errno;
        ibv_resolve_eth_l2_from_gid @ 1.1;

        ibv_event_type_str @ 1.1;
        ibv_node_type_str @ 1.1;
        ibv_port_state_str @ 1.1;
        ibv_wc_status_str @ 1.1;
        ibv_rate_to_mult @ 1.0;
        mult_to_ibv_rate @ 1.0;
        ibv_rate_to_mbps @ 1.1;
        mbps_to_ibv_rate @ 1.1;
        ibv_get_sysfs_path @ 1.0;
        ibv_read_sysfs_file @ 1.0;
        ibv_copy_ah_attr_from_kern @ 1.1;
        ibv_copy_qp_attr_from_kern @ 1.0;
        ibv_copy_path_rec_from_kern @ 1.0;
        ibv_copy_path_rec_to_kern @ 1.0;
    }
    "reading its clock" {
        ibv_query_rt_values_ex => query_rt_values in [query_rt_values] or_errno;
    }
    "advice about on-demand paging" {
        ibv_advise_mr => advise_mr in [advise_mr] or_errno;
    }
    "memory windows" {
        ibv_alloc_mw => alloc_mw in [ops.alloc_mw] or_null;
        ibv_bind_mw => bind_mw in [ops.bind_mw] or_errno;
        ibv_dealloc_mw => dealloc_mw in [ops.dealloc_mw] or_errno;
    }
    "XRC" {
        ibv_open_xrcd => open_xrcd in [open_xrcd] or_null;
        ibv_close_xrcd => close_xrcd in [close_xrcd] or_errno;
        ibv_open_qp => open_qp in [open_qp] or_null;
        ibv_get_srq_num => get_srq_num in [get_srq_num] or_errno;
    }
    "tag matching" {
        ibv_post_srq_ops => post_srq_ops in [post_srq_ops] or_bad_wr;
    }
    "rate limits" {
        ibv_modify_qp_rate_limit => modify_qp_rate_limit in [modify_qp_rate_limit] or_errno;
    }
    "null regions" {
        ibv_alloc_null_mr => alloc_null_mr in [alloc_null_mr] or_null;
    }
    "thread and parent domains" {
        ibv_alloc_td => alloc_td in [alloc_td] or_null;
        ibv_dealloc_td => dealloc_td in [dealloc_td] or_errno;
        ibv_alloc_parent_domain => alloc_parent_domain in [alloc_parent_domain] or_null;
    }
    "device memory" {
        ibv_alloc_dm => alloc_dm in [alloc_dm] or_null;
        ibv_free_dm => free_dm in [free_dm] or_errno;
        ibv_reg_dm_mr => reg_dm_mr in [reg_dm_mr] or_null;
    }
    "exporting device memory" {
        ibv_dm_export_dmabuf_fd @ 1.16 => dm_export_dmabuf_fd in [dm_export_dmabuf_fd] entry;
    }
    "DMA handles" {
        ibv_alloc_dmah @ 1.15 => alloc_dmah in [alloc_dmah] entry;
        ibv_dealloc_dmah @ 1.15 => dealloc_dmah in [dealloc_dmah] entry;
    }
    "importing objects" {
        ibv_import_device @ 1.10;
        ibv_import_pd @ 1.10 => import_pd;
        ibv_import_mr @ 1.10 => import_mr;
        ibv_import_dm @ 1.13 => import_dm;
        ibv_unimport_pd @ 1.10 => unimport_pd;
        ibv_unimport_mr @ 1.10 => unimport_mr;
        ibv_unimport_dm @ 1.13 => unimport_dm;
    }
    "work queues" {
        ibv_create_wq => create_wq in [create_wq] or_null;
        ibv_modify_wq => modify_wq in [modify_wq] or_errno;
        ibv_destroy_wq => destroy_wq in [destroy_wq] or_errno;
        ibv_create_rwq_ind_table => create_rwq_ind_table in [create_rwq_ind_table] or_null;
        ibv_destroy_rwq_ind_table => destroy_rwq_ind_table in [destroy_rwq_ind_table] or_errno;
    }
    "flow steering" {
        ibv_create_flow => create_flow in [ibv_create_flow, old_create_flow] or_null;
        ibv_destroy_flow => destroy_flow in [ibv_destroy_flow, old_destroy_flow] or_errno;
        ibv_create_flow_action_esp => create_flow_action_esp in [create_flow_action_esp] or_null;
        ibv_modify_flow_action_esp => modify_flow_action_esp in [modify_flow_action_esp] or_errno;
        ibv_destroy_flow_action => destroy_flow_action in [destroy_flow_action] or_errno;
    }
    "flow counters" {
        ibv_create_counters => create_counters in [create_counters] or_null;
        ibv_attach_counters_point_flow => attach_counters_point_flow
            in [attach_counters_point_flow] or_errno;
        ibv_read_counters => read_counters in [read_counters] or_errno;
        ibv_destroy_counters => destroy_counters in [destroy_counters] or_errno;
    }
    "completion counters" {
        _ibv_query_comp_cntr_caps @ 1.18 => query_comp_cntr_caps;
        ibv_create_comp_cntr @ 1.18 => create_comp_cntr;
        ibv_qp_attach_comp_cntr @ 1.18 => qp_attach_comp_cntr;
        ibv_set_comp_cntr @ 1.18 => set_comp_cntr;
        ibv_inc_comp_cntr @ 1.18 => inc_comp_cntr;
        ibv_read_comp_cntr @ 1.18 => read_comp_cntr;
        ibv_set_err_comp_cntr @ 1.18 => set_err_comp_cntr;
        ibv_inc_err_comp_cntr @ 1.18 => inc_err_comp_cntr;
        ibv_read_err_comp_cntr @ 1.18 => read_err_comp_cntr;
        ibv_destroy_comp_cntr @ 1.18 => destroy_comp_cntr;
    }
}

export!(ibvrs_efadv as ibvrs_efadv "@@" "IBVRS_PRIVATE");
export!(ibvrs_provider_of as ibvrs_provider_of "@@" "IBVRS_PRIVATE");
export!(ibvrs_read_attribute as ibvrs_read_attribute "@@" "IBVRS_PRIVATE");
export!(ibvrs_resolve_host as ibvrs_resolve_host "@@" "IBVRS_PRIVATE");

// What C providers call, under the numbers of the private ABIs that have it.
private! {
    [65 64 59 57 34]:
        __ioctl_final_num_attrs __verbs_log _verbs_init_and_alloc_context execute_ioctl
        ibv_cmd_advise_mr ibv_cmd_alloc_dm ibv_cmd_alloc_mw ibv_cmd_alloc_pd ibv_cmd_attach_mcast
        ibv_cmd_close_xrcd ibv_cmd_create_ah ibv_cmd_create_counters ibv_cmd_create_cq
        ibv_cmd_create_flow ibv_cmd_create_flow_action_esp ibv_cmd_create_qp ibv_cmd_create_qp_ex
        ibv_cmd_create_rwq_ind_table ibv_cmd_create_srq ibv_cmd_create_srq_ex ibv_cmd_create_wq
        ibv_cmd_dealloc_mw ibv_cmd_dealloc_pd ibv_cmd_dereg_mr ibv_cmd_destroy_ah
        ibv_cmd_destroy_counters ibv_cmd_destroy_cq ibv_cmd_destroy_flow ibv_cmd_destroy_flow_action
        ibv_cmd_destroy_qp ibv_cmd_destroy_rwq_ind_table ibv_cmd_destroy_srq ibv_cmd_destroy_wq
        ibv_cmd_detach_mcast ibv_cmd_free_dm ibv_cmd_modify_cq ibv_cmd_modify_flow_action_esp
        ibv_cmd_modify_qp ibv_cmd_modify_qp_ex ibv_cmd_modify_srq ibv_cmd_modify_wq ibv_cmd_open_qp
        ibv_cmd_open_xrcd ibv_cmd_poll_cq ibv_cmd_post_recv ibv_cmd_post_send ibv_cmd_post_srq_recv
        ibv_cmd_query_context ibv_cmd_query_device_any ibv_cmd_query_mr ibv_cmd_query_port
        ibv_cmd_query_qp ibv_cmd_query_srq ibv_cmd_read_counters ibv_cmd_reg_dm_mr
        ibv_cmd_reg_dmabuf_mr ibv_cmd_reg_mr ibv_cmd_req_notify_cq ibv_cmd_rereg_mr
        ibv_cmd_resize_cq ibv_query_gid_type ibv_read_ibdev_sysfs_file ibv_wr_opcode_str
        verbs_init_cq verbs_open_device verbs_set_ops verbs_uninit_context;
    [65 64 59 57]: ibv_cmd_get_context;
    [65 64 59]:
        ibv_cmd_alloc_dmah ibv_cmd_create_cq_ex ibv_cmd_create_cq_ex2 ibv_cmd_export_dmabuf_fd
        ibv_cmd_free_dmah ibv_cmd_query_port_speed ibv_cmd_reg_mr_ex;
    [65 64]:
        ibv_cmd_create_qp_ex2 ibv_dmabuf_heap_alloc ibv_dmabuf_heap_cc_shared_init
        ibv_dmabuf_heap_destroy ibv_dmabuf_heap_free;
    [34]: verbs_register_driver_34;
    [57]: verbs_register_driver_57;
    [59]: verbs_register_driver_59;
    [64]: verbs_register_driver_64;
    [65]:
        ibv_cmd_create_comp_cntr ibv_cmd_destroy_comp_cntr ibv_cmd_inc_comp_cntr
        ibv_cmd_inc_err_comp_cntr ibv_cmd_qp_attach_comp_cntr ibv_cmd_query_comp_cntr_caps
        ibv_cmd_read_comp_cntr ibv_cmd_read_err_comp_cntr ibv_cmd_set_comp_cntr
        ibv_cmd_set_err_comp_cntr;
    [66]: verbs_register_driver_66;
    [67]: verbs_register_driver_67;
    [68]: verbs_register_driver_68;
    [69]: verbs_register_driver_69;
    [70]: verbs_register_driver_70;
    [71]: verbs_register_driver_71;
}

export!(verbs_register_driver_65 as verbs_register_driver_65 "@@" "IBVERBS_PRIVATE_65");

// These have gained an argument since.
older!(get_context_34 as ibv_cmd_get_context: 34);
older!(create_cq_ex_34 as ibv_cmd_create_cq_ex: 57 34);
older!(create_cq_ex2_34 as ibv_cmd_create_cq_ex2: 57 34);
older!(create_qp_ex2_34 as ibv_cmd_create_qp_ex2: 59 57 34);
