//! The `efadv_*` functions of the native EFA provider, which `libefa.so.1` calls.
//!
//! # Safety
//!
//! Each is found through the context of its first argument, so that is one of [`Efa`]'s. The structs have
//! grown from release to release, and `size` says how much of one the caller has.

use std::{
    ffi::{c_int, c_void},
    mem::offset_of,
    ptr,
};

use ibvrs_abi::{efadv::*, verbs::*};
use ibvrs_core::{DriverOptions, Error, Result};
use ibvrs_efa::Efa;

use super::{
    cq,
    object::{Ah, Cq, Mr, Pd, Qp},
    qp,
};
use crate::{
    args::{Handle, In, InOut, Live, Versioned, array},
    call::Call,
    context::InContext,
};

fn check_size(size: u32, least: usize) -> Result<usize> {
    match size as usize {
        size if size < least => {
            Err(Error::invalid(format!("inlen is {size}, and must be at least {least}")))
        }
        size => Ok(size),
    }
}

/// Reads a struct that starts with a `comp_mask`, and is made of integers and pointers.
unsafe fn read<T: Default>(from: *const u8, size: u32, least: usize) -> Result<T> {
    // SAFETY: as the module requires.
    let bytes = unsafe { array(from, check_size(size, least)?) }
        .ok_or(Error::invalid("the attributes are NULL"))?;
    let (known, unknown) = bytes.split_at(bytes.len().min(size_of::<T>()));
    if bytes[..8].iter().chain(unknown).any(|&byte| byte != 0) {
        return Err(Error::invalid(
            "comp_mask or a field that is newer than this library is not 0",
        ));
    }
    let mut value = T::default();
    // SAFETY: there is room for them, and any bytes are a value.
    unsafe { (&raw mut value).cast::<u8>().copy_from_nonoverlapping(known.as_ptr(), known.len()) };
    Ok(value)
}

pub unsafe extern "C" fn efadv_query_device(
    context: Live<ibv_context>,
    attr: Versioned<efadv_device_attr>,
    size: u32,
) -> c_int {
    call!(efadv_query_device(context, size)).or_errno(|| {
        let size = check_size(size, offset_of!(efadv_device_attr, device_caps))?;
        // SAFETY: as the module requires.
        unsafe { attr.write(&[context.private().provider::<Efa>()?.describe_device()], size) }
    })
}

pub unsafe extern "C" fn efadv_query_ah(
    ah: &Ah<Efa>,
    attr: Versioned<efadv_ah_attr>,
    size: u32,
) -> c_int {
    call!(efadv_query_ah(ah, size)).or_errno(|| {
        // SAFETY: as the module requires.
        unsafe {
            attr.write(
                &[Efa::describe_ah(&ah.inner)],
                check_size(size, offset_of!(efadv_ah_attr, reserved))?,
            )
        }
    })
}

pub unsafe extern "C" fn efadv_query_mr(
    mr: &Mr<Efa>,
    attr: Versioned<efadv_mr_attr>,
    size: u32,
) -> c_int {
    call!(efadv_query_mr(mr, size)).or_errno(|| {
        let size = check_size(size, size_of::<efadv_mr_attr>())?;
        // SAFETY: as the module requires.
        unsafe { attr.write(&[mr.provider().describe_mr(&mr.inner)?], size) }
    })
}

pub unsafe extern "C" fn efadv_query_cq(
    cq: &Cq<Efa>,
    attr: Versioned<efadv_cq_attr>,
    size: u32,
) -> c_int {
    call!(efadv_query_cq(cq, size)).or_errno(|| {
        // SAFETY: as the module requires.
        unsafe {
            attr.write(
                &[Efa::describe_cq(&cq.inner.0)],
                check_size(size, offset_of!(efadv_cq_attr, doorbell))?,
            )
        }
    })
}

pub unsafe extern "C" fn efadv_query_qp_wqs(
    qp: &Qp<Efa>,
    sends: Versioned<efadv_wq_attr>,
    receives: Versioned<efadv_wq_attr>,
    size: u32,
) -> c_int {
    call!(efadv_query_qp_wqs(qp, size)).or_errno(|| {
        let (size, [send_queue, recv_queue]) =
            (check_size(size, offset_of!(efadv_wq_attr, caps))?, Efa::describe_qp(&qp.inner.0));
        // SAFETY: as the module requires.
        unsafe {
            sends.write(&[send_queue], size).and_then(|()| receives.write(&[recv_queue], size))
        }
    })
}

fn depth(call: Call, body: impl FnOnce() -> Result<u32>) -> c_int {
    call.or_else(|errno| -(errno as c_int), || body().map(u32::cast_signed))
}

pub unsafe extern "C" fn efadv_get_max_sq_depth(
    context: Live<ibv_context>,
    attr: *const u8,
    size: u32,
) -> c_int {
    depth(call!(efadv_get_max_sq_depth(context, size)), || {
        // SAFETY: as the module requires.
        let attr: efadv_sq_depth_attr =
            unsafe { read(attr, size, size_of::<efadv_sq_depth_attr>()) }?;
        let limits = [attr.max_send_sge, attr.max_rdma_sge, attr.max_inline_data];
        context
            .private()
            .provider::<Efa>()?
            .most_sends(limits, attr.flags & EFADV_SQ_DEPTH_ATTR_INLINE_WRITE != 0)
    })
}

pub unsafe extern "C" fn efadv_get_max_rq_depth(
    context: Live<ibv_context>,
    attr: *const u8,
    size: u32,
) -> c_int {
    depth(call!(efadv_get_max_rq_depth(context, size)), || {
        let least = offset_of!(efadv_rq_depth_attr, max_recv_sge) + size_of::<u32>();
        // SAFETY: as the module requires. The struct ends with padding, which is not looked at.
        let attr: efadv_rq_depth_attr = unsafe { read(attr, size.min(least as u32), least) }?;
        context.private().provider::<Efa>()?.most_receives(attr.max_recv_sge)
    })
}

fn check_driver_type(kind: ibv_qp_type) -> Result<()> {
    match kind {
        IBV_QPT_DRIVER => Ok(()),
        other => Err(Error::invalid(format!("qp_type is {other:?}, and must be IBV_QPT_DRIVER"))),
    }
}

pub unsafe extern "C" fn efadv_create_driver_qp(
    pd: &Pd<Efa>,
    attr: InOut<'_, ibv_qp_init_attr>,
    kind: u32,
) -> *mut ibv_qp {
    call!(efadv_create_driver_qp(pd, kind)).or_null(|| {
        let attr = attr.get()?;
        check_driver_type(attr.qp_type)?;
        // SAFETY: efadv_create_driver_qp(3) makes the queues NULL or live.
        unsafe { qp::create(pd, attr, None, Some(DriverOptions { kind, ..Default::default() })) }
    })
}

pub unsafe extern "C" fn efadv_create_qp_ex(
    context: Live<ibv_context>,
    attr: Handle<ibv_qp_init_attr_ex>,
    more: *const u8,
    size: u32,
) -> *mut ibv_qp {
    call!(efadv_create_qp_ex(context, size)).or_null(|| {
        // SAFETY: as the module requires.
        let (attr, more): (_, efadv_qp_init_attr) =
            (attr.get()?, unsafe { read(more, size, offset_of!(efadv_qp_init_attr, flags)) }?);
        check_driver_type(get!(attr.qp_type))?;
        if more.reserved != 0 {
            return Err(Error::invalid("the reserved field is not 0"));
        }
        if more.wr_flags & !EFADV_WR_EX_WITH_PROCESSING_HINTS != 0 {
            return Err(Error::unsupported(format_args!("the wr_flags {:#x}", more.wr_flags)));
        }
        let driver =
            DriverOptions { kind: more.driver_qp_type, flags: more.flags, service_level: more.sl };
        // SAFETY: efadv_create_qp_ex(3) asks the same of the attributes as ibv_create_qp_ex(3).
        unsafe { qp::create_extended::<Efa>(context, attr, Some(driver)) }
    })
}

pub unsafe extern "C" fn efadv_create_cq(
    context: Live<ibv_context>,
    attr: In<'_, ibv_cq_init_attr_ex>,
    more: *const u8,
    size: u32,
) -> *mut ibv_cq {
    call!(efadv_create_cq(context, attr, size)).or_null(|| {
        // SAFETY: as the module requires.
        let more: efadv_cq_init_attr =
            unsafe { read(more, size, offset_of!(efadv_cq_init_attr, flags)) }?;
        if more.flags != 0 {
            return Err(Error::unsupported("CQs in the program's own memory"));
        }
        let attr = attr.get()?;
        // SAFETY: efadv_create_cq(3) asks the same of the attributes as ibv_create_cq_ex(3).
        let cq = unsafe { cq::create::<Efa>(context, attr, more.wc_flags) }?;
        // SAFETY: that makes the channel NULL or live.
        let channel = unsafe { Handle::new(attr.channel) };
        crate::layer::adopt_cq(crate::entry::cq::init(cq, context, &channel, attr.cq_context));
        Ok(cq)
    })
}

pub extern "C" fn efadv_cq_from_ibv_cq_ex(cq: &Cq<Efa>) -> *mut efadv_cq {
    Efa::direct_cq(&cq.inner.0)
}

pub extern "C" fn efadv_qp_from_ibv_qp_ex(qp: &Qp<Efa>) -> *mut efadv_qp {
    Efa::direct_qp(&qp.inner.0)
}

pub extern "C" fn efadv_create_comp_cntr() -> *mut c_void {
    Call("efadv_create_comp_cntr")
        .or_else(|_| ptr::null_mut(), || Err(Error::unsupported("completion counters")))
}
