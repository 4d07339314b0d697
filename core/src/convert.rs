//! Filling in C structs.

use std::ffi::c_char;

use ibvrs_abi::{kernel::write::*, verbs::*};

/// Builds a struct from another that has many fields of the same names.
///
/// The fields before the semicolon are copied, those after it are given, and any others are zero.
#[macro_export]
macro_rules! convert {
    ($from:expr => $to:ident { $($same:ident),*; $($field:ident: $value:expr,)* }) => {{
        #[allow(clippy::needless_update, clippy::redundant_field_names)]
        let converted = $to { $($same: $from.$same,)* $($field: $value,)* ..Default::default() };
        converted
    }};
}

/// As much of `text` as fits in a C array of `N` characters with its terminator.
pub fn c_text<const N: usize>(text: &[u8]) -> [c_char; N] {
    std::array::from_fn(|at| text.get(at).filter(|_| at + 1 < N).map_or(0, |&byte| byte as c_char))
}

/// An address, from the form in which the kernel reports it.
pub fn address_from_kernel(from: &ib_uverbs_ah_attr) -> ibv_ah_attr {
    convert!(from => ibv_ah_attr {
        dlid, sl, src_path_bits, static_rate, is_global, port_num;
        grh: convert!(from.grh => ibv_global_route {
            flow_label, sgid_index, hop_limit, traffic_class;
            dgid: ibv_gid { raw: from.grh.dgid },
        }),
    })
}

/// A QP's attributes, likewise.
pub fn qp_attributes_from_kernel(from: &ib_uverbs_qp_attr) -> ibv_qp_attr {
    convert!(from => ibv_qp_attr {
        path_mig_state, qkey, rq_psn, sq_psn, dest_qp_num, pkey_index, alt_pkey_index,
        en_sqd_async_notify, sq_draining, max_rd_atomic, max_dest_rd_atomic, min_rnr_timer,
        port_num, timeout, retry_cnt, rnr_retry, alt_port_num, alt_timeout;
        qp_state: ibv_qp_state(from.qp_state),
        cur_qp_state: ibv_qp_state(from.cur_qp_state),
        path_mtu: ibv_mtu(from.path_mtu),
        qp_access_flags: ibv_access_flags(from.qp_access_flags),
        ah_attr: address_from_kernel(&from.ah_attr),
        alt_ah_attr: address_from_kernel(&from.alt_ah_attr),
        cap: convert!(from => ibv_qp_cap {
            max_send_wr, max_recv_wr, max_send_sge, max_recv_sge, max_inline_data;
        }),
    })
}
