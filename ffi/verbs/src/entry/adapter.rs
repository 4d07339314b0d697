//! Exported verbs of features that only adapters have. Each goes to the C provider as it is.
//!
//! # Safety
//!
//! The arguments are as the manual pages say.

#![allow(clippy::missing_safety_doc)]

use std::ffi::{c_int, c_void};

use ibvrs_abi::verbs::*;
use ibvrs_core::{Errno, Error};

use crate::{
    args::{Handle, InOut, Versioned},
    context::{Driver::*, InContext},
    hosted::forward,
};

/// Verbs whose first argument has the context, with the provider's operation and the sign of failure.
macro_rules! forwarded {
    ($($feature:literal {$(
        $name:ident($object:ident: $first:ty $(, $argument:ident: $type:ty)*) $(-> $output:ty)?
            = $op:ident $sign:ident;
    )+})*) => {$($(
        pub unsafe extern "C" fn $name($object: Handle<$first> $(, $argument: $type)*) $(-> $output)? {
            call!($name($object $(, $argument)*)).$sign(|| {
                let $object = $object.get()?;
                let hosted = $object.hosted($feature)?;
                forward!(hosted.$op($object $(, $argument)*))
            })
        }
    )+)*};
}

forwarded! {
    "importing objects" {
        ibv_import_pd(context: ibv_context, handle: u32) -> *mut ibv_pd = import_pd or_null;
        ibv_import_mr(pd: ibv_pd, handle: u32) -> *mut ibv_mr = import_mr or_null;
        ibv_import_dm(context: ibv_context, handle: u32) -> *mut ibv_dm = import_dm or_null;
        ibv_unimport_pd(pd: ibv_pd) = unimport_pd or_nothing;
        ibv_unimport_mr(mr: ibv_mr) = unimport_mr or_nothing;
        ibv_unimport_dm(dm: ibv_dm) = unimport_dm or_nothing;
    }
    "DMA handles" {
        ibv_alloc_dmah(context: ibv_context, attr: *mut c_void) -> *mut ibv_dmah = alloc_dmah or_null;
        ibv_dealloc_dmah(dmah: ibv_dmah) -> c_int = dealloc_dmah or_errno;
    }
    "completion counters" {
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
}

pub unsafe extern "C" fn _ibv_query_comp_cntr_caps(
    context: Handle<ibv_context>,
    limits: Versioned<c_void>,
    size: usize,
) -> c_int {
    call!(ibv_query_comp_cntr_caps(context)).or_errno(|| {
        // SAFETY: as the module requires.
        let (limits, context) = (unsafe { limits.zeroed(size) }?, context.get()?);
        let hosted = context.hosted("completion counters")?;
        forward!(hosted.query_comp_cntr_caps(context, limits, size))
    })
}

pub extern "C" fn ibv_dm_export_dmabuf_fd(dm: Handle<ibv_dm>) -> c_int {
    call!(ibv_dm_export_dmabuf_fd(dm)).or_negative(|| {
        let dm = dm.get()?;
        let hosted = dm.hosted("device memory")?;
        let export = forward!(hosted.dm_export_dmabuf_fd?(dm));
        let fd = export.ok_or(Error::unsupported("exporting device memory"))?;
        if fd < 0 { Err(hosted.refusal(fd)) } else { Ok(fd) }
    })
}

/// Any librdmacm asks this of each QP and expects a refusal, so that is not explained as a failure.
pub unsafe extern "C" fn ibv_query_ece(qp: Handle<ibv_qp>, ece: *mut ibv_ece) -> c_int {
    call!(ibv_query_ece(qp)).or_else(
        |errno| errno as c_int,
        || match qp.get()?.driver() {
            Hosted(hosted) => Ok(forward!(hosted.query_ece?(&qp, ece)).unwrap_or_else(no_ece)),
            Native(_) => Ok(no_ece()),
        },
    )
}

/// As quiet as [`ibv_query_ece`]. A peer that has no options sends the vendor 0.
pub extern "C" fn ibv_set_ece(qp: Handle<ibv_qp>, ece: InOut<'_, ibv_ece>) -> c_int {
    call!(ibv_set_ece(qp, ece)).or_else(
        |errno| errno as c_int,
        || match (qp.get()?.driver(), ece.get()?) {
            (Hosted(hosted), ece) if ece.vendor_id != 0 => {
                Ok(forward!(hosted.set_ece?(&qp, ece)).unwrap_or_else(no_ece))
            }
            _ => Ok(no_ece()),
        },
    )
}

fn no_ece() -> c_int {
    Errno::EOPNOTSUPP.set();
    Errno::EOPNOTSUPP as c_int
}

/// No native device promises the order in which a message's bytes land: they all copy with
/// instructions that may store out of order.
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
            let mut order = match qp.get()?.driver() {
                Hosted(hosted) if answerable => {
                    forward!(hosted.query_qp_data_in_order?(&qp, op, flags)).unwrap_or_default()
                }
                _ => Default::default(),
            };
            let whole = order.contains(IBV_QUERY_QP_DATA_IN_ORDER_WHOLE_MSG);
            if whole {
                order |= IBV_QUERY_QP_DATA_IN_ORDER_ALIGNED_128_BYTES;
            }
            let wants_all = flags.contains(IBV_QUERY_QP_DATA_IN_ORDER_RETURN_CAPS);
            Ok(if wants_all { order.0 } else { whole.into() })
        },
    )
}
