//! XRC on a native provider. Each `ibv_xrcd` starts a `verbs_xrcd`, and each `ibv_srq` a `verbs_srq`.

use std::{ffi::c_int, os::fd::BorrowedFd};

use ibvrs_abi::{private::*, verbs::*};
use ibvrs_core::{Error, Result, Xrcd};

use crate::{
    args::{Handle, In, Live, Out},
    context::{InContext, Member},
};

/// The domain behind a pointer, which must be of the same context as `neighbour`.
///
/// # Safety
///
/// The pointer is NULL or live.
pub(super) unsafe fn domain(neighbour: Live<impl Member>, xrcd: *mut ibv_xrcd) -> Result<Xrcd> {
    // SAFETY: the caller's promise.
    let xrcd = neighbour.beside(unsafe { Handle::new(xrcd.cast::<verbs_xrcd>()) }.get()?)?;
    Ok(Xrcd(get!(xrcd.handle)))
}

pub extern "C" fn open_xrcd(
    context: Handle<ibv_context>,
    attr: In<'_, ibv_xrcd_init_attr>,
) -> *mut ibv_xrcd {
    call!(ibv_open_xrcd(context, attr)).or_null(|| {
        let (context, attr, all) = (context.get()?, attr.get()?, ibv_xrcd_init_attr_mask::all());
        if !all.contains(attr.comp_mask) {
            return Err(Error::unsupported(format_args!("a comp_mask of {:?}", attr.comp_mask)));
        }
        if attr.comp_mask != all {
            return Err(Error::invalid(format!("comp_mask must be {all:?}")));
        }
        // SAFETY: the descriptor is only inspected, and one that is not open gives an error there.
        let file = (attr.fd != -1).then(|| unsafe { BorrowedFd::borrow_raw(attr.fd) });
        let Xrcd(handle) = context.native()?.open_xrcd(file, attr.oflags)?;
        let xrcd = ibv_xrcd { context: context.as_ptr() };
        // SAFETY: it starts with the public struct.
        Ok(unsafe {
            Live::leak(Box::new(verbs_xrcd { xrcd, comp_mask: VERBS_XRCD_HANDLE, handle }))
        })
    })
}

/// # Safety
///
/// The domain is not used again, if this succeeds.
pub unsafe extern "C" fn close_xrcd(xrcd: Handle<verbs_xrcd>) -> c_int {
    call!(ibv_close_xrcd(xrcd)).or_errno(|| {
        let xrcd = xrcd.get()?;
        xrcd.native()?.close_xrcd(Xrcd(get!(xrcd.handle)))?;
        // SAFETY: it was leaked as itself, and the caller gives it up.
        drop(unsafe { xrcd.reclaim::<verbs_xrcd>() });
        Ok(())
    })
}

/// # Safety
///
/// `attr.xrcd` is NULL or live if the mask names it.
pub unsafe extern "C" fn open_qp(
    context: Handle<ibv_context>,
    attr: In<'_, ibv_qp_open_attr>,
) -> *mut ibv_qp {
    call!(ibv_open_qp(context, attr)).or_null(|| {
        let (context, attr) = (context.get()?, attr.get()?);
        let (native, needed) =
            (context.native()?, ibv_qp_open_attr_mask::all() - IBV_QP_OPEN_ATTR_CONTEXT);
        if native.send_operations(IBV_QPT_XRC_SEND).is_empty() {
            return Err(Error::unsupported("XRC"));
        }
        if !attr.comp_mask.contains(needed) || attr.qp_type != IBV_QPT_XRC_RECV {
            return Err(Error::invalid(format!(
                "it needs {needed:?}, and the type IBV_QPT_XRC_RECV"
            )));
        }
        // SAFETY: the caller's promise.
        native.xrc_target(
            context,
            unsafe { domain(context, attr.xrcd) }?,
            Some(attr.qp_num),
            attr.qp_context,
        )
    })
}

pub extern "C" fn get_srq_num(srq: Handle<verbs_srq>, number: Out<'_, u32>) -> c_int {
    call!(ibv_get_srq_num(srq)).or_errno(|| {
        let srq = srq.get()?;
        number.fill(|| match get!(srq.srq_type) {
            IBV_SRQT_XRC => Ok(get!(srq.srq.handle)),
            _ => Err(Error::unsupported("numbers for SRQs outside XRC")),
        })
    })
}
