//! Exported verbs around which the library has little or nothing to do.
//!
//! # Safety
//!
//! The arguments are as the manual pages say.

#![allow(clippy::missing_safety_doc)]

use std::{
    ffi::{c_int, c_void},
    mem::offset_of,
};

use ibvrs_abi::{private::verbs_context_ops, verbs::*};
use ibvrs_core::{Errno, errno_of_status};

use crate::{
    args::{Handle, InOut, Versioned},
    context::InContext,
    ops::op,
};

/// Verbs whose first argument has the context, with the provider's operation and the sign of failure.
macro_rules! forwarded {
    ($(
        $name:ident($object:ident: $first:ty $(, $argument:ident: $type:ty)*) $(-> $output:ty)?
            = $op:ident $sign:ident;
    )*) => {$(
        pub unsafe extern "C" fn $name($object: Handle<$first> $(, $argument: $type)*) $(-> $output)? {
            call!($name($object $(, $argument)*)).$sign(|| {
                let $object = $object.get()?;
                op!($object.$op($($argument),*))
            })
        }
    )*};
}

forwarded! {
    ibv_import_pd(context: ibv_context, handle: u32) -> *mut ibv_pd = import_pd or_null;
    ibv_import_mr(pd: ibv_pd, handle: u32) -> *mut ibv_mr = import_mr or_null;
    ibv_import_dm(context: ibv_context, handle: u32) -> *mut ibv_dm = import_dm or_null;
    ibv_unimport_pd(pd: ibv_pd) = unimport_pd or_nothing;
    ibv_unimport_mr(mr: ibv_mr) = unimport_mr or_nothing;
    ibv_unimport_dm(dm: ibv_dm) = unimport_dm or_nothing;

    ibv_alloc_dmah(context: ibv_context, attr: *mut c_void) -> *mut ibv_dmah = alloc_dmah or_null;
    ibv_dealloc_dmah(dmah: ibv_dmah) -> c_int = dealloc_dmah or_errno;

    ibv_create_comp_cntr(context: ibv_context, attr: *mut c_void) -> *mut ibv_comp_cntr
        = create_comp_cntr or_null;
    ibv_qp_attach_comp_cntr(qp: ibv_qp, counter: *mut ibv_comp_cntr, attr: *mut c_void) -> c_int
        = qp_attach_comp_cntr or_errno;
    ibv_set_comp_cntr(counter: ibv_comp_cntr, value: u64) -> c_int = set_comp_cntr or_errno;
    ibv_inc_comp_cntr(counter: ibv_comp_cntr, amount: u64) -> c_int = inc_comp_cntr or_errno;
    ibv_read_comp_cntr(counter: ibv_comp_cntr, value: *mut u64) -> c_int = read_comp_cntr or_errno;
    ibv_set_err_comp_cntr(counter: ibv_comp_cntr, value: u64) -> c_int
        = set_err_comp_cntr or_errno;
    ibv_inc_err_comp_cntr(counter: ibv_comp_cntr, amount: u64) -> c_int
        = inc_err_comp_cntr or_errno;
    ibv_read_err_comp_cntr(counter: ibv_comp_cntr, value: *mut u64) -> c_int
        = read_err_comp_cntr or_errno;
    ibv_destroy_comp_cntr(counter: ibv_comp_cntr) -> c_int = destroy_comp_cntr or_errno;
}

pub unsafe extern "C" fn _ibv_query_comp_cntr_caps(
    context: Handle<ibv_context>,
    limits: Versioned<c_void>,
    size: usize,
) -> c_int {
    call!(ibv_query_comp_cntr_caps(context)).or_errno(|| {
        // SAFETY: `verbs.h` passes the size of the struct that `limits` points to.
        let (limits, context) = (unsafe { limits.zeroed(size) }?, context.get()?);
        op!(context.query_comp_cntr_caps(limits, size))
    })
}

pub extern "C" fn ibv_dm_export_dmabuf_fd(dm: Handle<ibv_dm>) -> c_int {
    call!(ibv_dm_export_dmabuf_fd(dm)).or_negative(|| {
        let dm = dm.get()?;
        let private = dm.private();
        match op!(dm.dm_export_dmabuf_fd?()) {
            None => Err(private.lacks(offset_of!(verbs_context_ops, dm_export_dmabuf_fd))),
            Some(fd @ 0..) => Ok(fd),
            Some(status) => Err((private.ops.explain)(dm.context(), errno_of_status(status), None)),
        }
    })
}

/// Any librdmacm asks this of each QP and expects a refusal, so that is not explained as a failure.
pub unsafe extern "C" fn ibv_query_ece(qp: Handle<ibv_qp>, ece: *mut ibv_ece) -> c_int {
    call!(ibv_query_ece(qp)).or_else(
        |errno| errno as c_int,
        || qp.get().map(|qp| op!(qp.query_ece?(ece)).unwrap_or_else(no_ece)),
    )
}

/// As quiet as [`ibv_query_ece`]. A peer that has no options sends the vendor 0.
pub extern "C" fn ibv_set_ece(qp: Handle<ibv_qp>, ece: InOut<'_, ibv_ece>) -> c_int {
    call!(ibv_set_ece(qp, ece)).or_else(
        |errno| errno as c_int,
        || match (qp.get()?, ece.get()?) {
            (_, ibv_ece { vendor_id: 0, .. }) => Ok(no_ece()),
            (qp, ece) => Ok(op!(qp.set_ece?(ece)).unwrap_or_else(no_ece)),
        },
    )
}

fn no_ece() -> c_int {
    Errno::EOPNOTSUPP.set();
    Errno::EOPNOTSUPP as c_int
}

/// A provider that lacks the operation promises no order. That goes for the software devices, which
/// copy with instructions that may store out of order.
pub extern "C" fn ibv_query_qp_data_in_order(
    qp: Handle<ibv_qp>,
    op: ibv_wr_opcode,
    flags: ibv_query_qp_data_in_order_flags,
) -> u32 {
    // Only on x86 is the processor known to see a device's writes in their order.
    let answerable = ibv_query_qp_data_in_order_flags::all().contains(flags)
        && (cfg!(target_arch = "x86_64") || flags.contains(IBV_QUERY_QP_DATA_IN_ORDER_DEVICE_ONLY));
    call!(ibv_query_qp_data_in_order(qp, op, flags)).or_else(
        |_| 0,
        || {
            let qp = qp.get()?;
            let order = if answerable { op!(qp.query_qp_data_in_order?(op, flags)) } else { None };
            let mut order = order.unwrap_or_default();
            let whole = order.contains(IBV_QUERY_QP_DATA_IN_ORDER_WHOLE_MSG);
            if whole {
                order |= IBV_QUERY_QP_DATA_IN_ORDER_ALIGNED_128_BYTES;
            }
            let wants_all = flags.contains(IBV_QUERY_QP_DATA_IN_ORDER_RETURN_CAPS);
            Ok(if wants_all { order.0 } else { whole.into() })
        },
    )
}
