//! The end of each kind of object. The provider frees the memory afterwards.

use std::ffi::c_int;

use ibvrs_abi::{private::*, verbs::*};
use ibvrs_uverbs::Pd;

use super::ask;
use crate::{acks::HasEvents, args::Handle, removal::destroyed};

/// Each line has the type, the command, and the way to its argument.
macro_rules! destructors {
    ($($name:ident($type:ty) = $command:ident($($field:ident).+ $(as $wrap:ident)?) $(then $wait_for_acks:ident)?;)*) => {$(
        pub extern "C" fn $name(object: Handle<$type>) -> c_int {
            call!($name(object)).or_errno(|| {
                let object = object.get()?;
                let handle = $($wrap)?(get!(object.$($field).+));
                let outcome = ask(object, |uverbs| uverbs.$command(handle));
                destroyed(outcome$(.map(|events| HasEvents::$wait_for_acks(object, events)))?)
            })
        }
    )*};
}

destructors! {
    ibv_cmd_dealloc_pd(ibv_pd) = dealloc_pd(handle as Pd);
    ibv_cmd_dereg_mr(ibv_mr) = dereg_mr(handle);
    ibv_cmd_dealloc_mw(ibv_mw) = dealloc_mw(handle);
    ibv_cmd_free_dm(verbs_dm) = free_dm(handle);
    ibv_cmd_free_dmah(verbs_dmah) = free_dmah(handle);
    ibv_cmd_close_xrcd(verbs_xrcd) = close_xrcd(handle);
    ibv_cmd_destroy_ah(ibv_ah) = destroy_ah(handle);
    ibv_cmd_destroy_flow(ibv_flow) = destroy_flow(handle);
    ibv_cmd_destroy_flow_action(verbs_flow_action) = destroy_flow_action(handle);
    ibv_cmd_destroy_counters(verbs_counters) = destroy_counters(handle);
    ibv_cmd_destroy_comp_cntr(ibv_comp_cntr) = destroy_comp_cntr(handle);
    ibv_cmd_destroy_rwq_ind_table(ibv_rwq_ind_table) = destroy_table(ind_tbl_handle);
    ibv_cmd_destroy_cq(ibv_cq) = destroy_cq(handle) then wait_for_acks;
    ibv_cmd_destroy_qp(ibv_qp) = destroy_qp(handle) then wait_for_acks;
    ibv_cmd_destroy_srq(ibv_srq) = destroy_srq(handle) then wait_for_acks;
    ibv_cmd_destroy_wq(ibv_wq) = destroy_wq(handle) then wait_for_acks;
}
