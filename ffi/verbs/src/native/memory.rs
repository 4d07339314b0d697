//! Protection domains, XRC domains, regions, windows and buffers.

use std::{
    ffi::{c_int, c_void},
    os::fd::BorrowedFd,
};

use ibvrs_abi::{private::*, verbs::*};
use ibvrs_core::{Device, Error, Extended, Keys, Region};

use super::{
    object::{Mr, Mw, Pd, Xrcd},
    post::bind_mw,
};
use crate::{
    args::{In, Live, Out, array},
    attributes::changed_region,
    buffers,
    call::Call,
    context::InContext,
};

pub fn set_ops<P: Extended>(provider: &P, table: &mut verbs_context_ops) {
    set_ops!(table: alloc_pd dealloc_pd open_xrcd close_xrcd alloc_mw bind_mw dealloc_mw);
    set_ops!(table: reg_mr reg_dmabuf_mr rereg_mr advise_mr dereg_mr);
    if provider.device().wants_shareable_buffers() {
        set_ops!(table: alloc_buf);
    }
}

extern "C" fn alloc_pd<P: Extended>(context: Live<ibv_context>) -> *mut ibv_pd {
    Call("ibv_alloc_pd").or_null(|| {
        let provider = context.private().provider::<P>()?;
        let pd = provider.alloc_pd()?;
        Ok(Pd::wrap(provider, ibv_pd { context: context.as_ptr(), handle: pd.handle }, pd.object))
    })
}

unsafe extern "C" fn dealloc_pd<P: Extended>(pd: Live<ibv_pd>) -> c_int {
    // SAFETY: the contract of an operation makes it `P`'s, and the application gives it up.
    Call("ibv_dealloc_pd").or_errno(|| unsafe { Pd::<P>::destroy(pd, P::dealloc_pd) })
}

extern "C" fn open_xrcd<P: Extended>(
    context: Live<ibv_context>,
    attr: In<'_, ibv_xrcd_init_attr>,
) -> *mut ibv_xrcd {
    call!(ibv_open_xrcd(context, attr)).or_null(|| {
        let (attr, all) = (attr.get()?, ibv_xrcd_init_attr_mask::all());
        if !all.contains(attr.comp_mask) {
            return Err(Error::unsupported(format_args!("a comp_mask of {:?}", attr.comp_mask)));
        }
        if attr.comp_mask != all {
            return Err(Error::invalid(format!("comp_mask must be {all:?}")));
        }
        // SAFETY: the descriptor is only inspected, and one that is not open gives an error there.
        let file = (attr.fd != -1).then(|| unsafe { BorrowedFd::borrow_raw(attr.fd) });
        let provider = context.private().provider::<P>()?;
        let domain = provider.open_xrcd(file, attr.oflags)?;
        let xrcd = ibv_xrcd { context: context.as_ptr() };
        let c = verbs_xrcd { xrcd, comp_mask: VERBS_XRCD_HANDLE, handle: domain.handle };
        Ok(Xrcd::wrap(provider, c, domain.object))
    })
}

unsafe extern "C" fn close_xrcd<P: Extended>(xrcd: Live<ibv_xrcd>) -> c_int {
    call!(ibv_close_xrcd(xrcd))
        // SAFETY: the contract of an operation makes it `P`'s, and the application gives it up.
        .or_errno(|| unsafe { Xrcd::<P>::destroy(xrcd, P::close_xrcd) })
}

/// The entry point fills in the PD, the address and the length.
fn wrap_mr<P: Extended>(
    pd: &Pd<P>,
    mr_type: ibv_mr_type,
    region: &Region,
    (mr, keys): (P::Mr, Keys),
) -> Live<ibv_mr> {
    let (context, Keys { handle, lkey, rkey }) = (pd.public().context().as_ptr(), keys);
    let ibv_mr = ibv_mr { context, handle, lkey, rkey, ..Default::default() };
    Mr::wrap(pd.provider(), verbs_mr { ibv_mr, mr_type, access: region.access }, mr)
}

unsafe extern "C" fn reg_mr<P: Extended>(
    pd: &Pd<P>,
    addr: *mut c_void,
    length: u64,
    iova: u64,
    access: ibv_access_flags,
) -> *mut ibv_mr {
    Call("ibv_reg_mr").or_null(|| {
        let region = Region { start: addr as u64, length, iova, access };
        // SAFETY: the application lends the device this memory, as ibv_reg_mr(3) describes.
        let made = unsafe { pd.provider().reg_mr(&pd.inner, &region) }?;
        Ok(wrap_mr(pd, IBV_MR_TYPE_MR, &region, made))
    })
}

extern "C" fn reg_dmabuf_mr<P: Extended>(
    pd: &Pd<P>,
    offset: u64,
    length: u64,
    iova: u64,
    fd: c_int,
    access: ibv_access_flags,
) -> *mut ibv_mr {
    Call("ibv_reg_dmabuf_mr").or_null(|| {
        let region = Region { start: offset, length, iova, access };
        let made = pd.provider().reg_dmabuf_mr(&pd.inner, fd, &region)?;
        Ok(wrap_mr(pd, IBV_MR_TYPE_DMABUF_MR, &region, made))
    })
}

unsafe extern "C" fn rereg_mr<P: Extended>(
    mr: &Mr<P>,
    change: ibv_rereg_mr_flags,
    pd: *mut ibv_pd,
    addr: *mut c_void,
    length: u64,
    access: ibv_access_flags,
) -> c_int {
    Call("ibv_rereg_mr").or_errno(|| {
        let c = mr.public();
        let pd = if change.contains(IBV_REREG_MR_CHANGE_PD) { pd } else { get!(c.pd) };
        // SAFETY: with that flag ibv_rereg_mr(3) requires a live PD, and a region's own is live.
        let pd = unsafe { Pd::<P>::named(c.context(), pd) }?;
        let region = changed_region(c, change, (addr, length), access);
        // SAFETY: the application lends the device the changed region, as ibv_rereg_mr(3) describes.
        let keys = unsafe { mr.provider().rereg_mr(&mr.inner, change, &pd.inner, &region) }?;
        set!(c { lkey: keys.lkey, rkey: keys.rkey });
        Ok(())
    })
}

unsafe extern "C" fn advise_mr<P: Extended>(
    pd: &Pd<P>,
    advice: u32,
    flags: u32,
    ranges: *const ibv_sge,
    count: u32,
) -> c_int {
    // SAFETY: ibv_advise_mr(3) requires a list of that many elements.
    let ranges = unsafe { array(ranges, count as usize) };
    call!(ibv_advise_mr(pd, advice, flags, ranges)).or_errno(|| {
        let ranges = ranges.ok_or(Error::invalid("sg_list is NULL"))?;
        pd.provider().advise_mr(&pd.inner, advice, flags, ranges)
    })
}

unsafe extern "C" fn dereg_mr<P: Extended>(mr: Live<ibv_mr>) -> c_int {
    Call("ibv_dereg_mr")
        // SAFETY: the contract of an operation makes it `P`'s, and the application gives it up.
        .or_errno(|| unsafe { Mr::<P>::destroy(mr, P::dereg_mr) })
}

extern "C" fn alloc_mw<P: Extended>(pd: &Pd<P>, mw_type: ibv_mw_type) -> *mut ibv_mw {
    call!(ibv_alloc_mw(pd, mw_type)).or_null(|| {
        let (mw, Keys { handle, rkey, .. }) = pd.provider().alloc_mw(&pd.inner, mw_type)?;
        let context = pd.public().context().as_ptr();
        let c = ibv_mw { context, pd: pd.public().as_ptr(), rkey, handle, mw_type };
        Ok(Mw::wrap(pd.provider(), c, mw))
    })
}

unsafe extern "C" fn dealloc_mw<P: Extended>(mw: Live<ibv_mw>) -> c_int {
    call!(ibv_dealloc_mw(mw))
        // SAFETY: the contract of an operation makes it `P`'s, and the application gives it up.
        .or_errno(|| unsafe { Mw::<P>::destroy(mw, P::dealloc_mw) })
}

/// Memory that the device's peers can map. The library frees it, so there is no `free_buf`.
extern "C" fn alloc_buf<P: Extended>(
    pd: &Pd<P>,
    size: usize,
    buffer: Out<'_, *mut ibv_buf>,
) -> *mut c_void {
    Call("ibv_alloc_buf").or_else(
        |_| std::ptr::null_mut(),
        || {
            let (place, pages) = (buffer.get()?, ibvrs_shareable::Buffer::new(size)?);
            let addr = pages.as_ptr().cast();
            place.write(buffers::keep(pd.public(), (addr, size), pages));
            Ok(addr)
        },
    )
}
