//! Protection domains, regions, windows, device memory and DMA handles.

use std::{
    ffi::{c_int, c_void},
    os::fd::IntoRawFd,
};

use ibvrs_abi::{kernel::write::*, private::*, verbs::*};
use ibvrs_core::{Error, Keys, Region, Result};

use super::{ask, buffers::*, method::Chain, needs};
use crate::{
    args::{Handle, In, Live, array},
    attributes::{check_place, described_region, named_fields},
    context::InContext,
};
use ibvrs_uverbs::Pd;

fn domain(pd: Live<ibv_pd>) -> Pd {
    Pd(get!(pd.handle))
}

pub extern "C" fn ibv_cmd_alloc_pd(
    context: Handle<ibv_context>,
    pd: Handle<ibv_pd>,
    cmd: Buffer<Classic<ib_uverbs_alloc_pd>>,
    size: Size<Classic<ib_uverbs_alloc_pd>>,
    reply: Buffer<ib_uverbs_alloc_pd_resp>,
    room: Size<ib_uverbs_alloc_pd_resp>,
) -> c_int {
    call!(ibv_cmd_alloc_pd(context, pd)).or_errno(|| {
        let (context, pd) = (context.get()?, pd.get()?);
        let Pd(handle) = ask(context, |uverbs| uverbs.alloc_pd(cmd.fixed(size, reply, room)))?;
        set!(pd { context: context.as_ptr(), handle: handle });
        Ok(())
    })
}

/// Fills in what every region has.
fn made(mr: Live<verbs_mr>, pd: Live<ibv_pd>, keys: Keys, kind: ibv_mr_type) {
    set!(mr {
        ibv_mr.context: get!(pd.context),
        ibv_mr.handle: keys.handle,
        ibv_mr.lkey: keys.lkey,
        ibv_mr.rkey: keys.rkey,
        mr_type: kind,
    });
}

/// Fills in the rest, for a region that may not pass through a public function, which would.
fn place(mr: Live<verbs_mr>, pd: Live<ibv_pd>, start: u64, length: u64) {
    set!(mr {
        ibv_mr.pd: pd.as_ptr(),
        ibv_mr.addr: start as *mut c_void,
        ibv_mr.length: length as usize,
    });
}

fn check_implicit(region: &Region) -> Result<()> {
    match region.access.contains(IBV_ACCESS_ON_DEMAND) && region.length == u64::MAX {
        true if region.start != 0 => Err(Error::invalid("the whole address space starts at NULL")),
        _ => Ok(()),
    }
}

pub unsafe extern "C" fn ibv_cmd_reg_mr(
    pd: Handle<ibv_pd>,
    start: u64,
    length: u64,
    iova: u64,
    access: ibv_access_flags,
    mr: Handle<verbs_mr>,
    cmd: Buffer<Classic<ib_uverbs_reg_mr>>,
    size: Size<Classic<ib_uverbs_reg_mr>>,
    reply: Buffer<ib_uverbs_reg_mr_resp>,
    room: Size<ib_uverbs_reg_mr_resp>,
) -> c_int {
    let region = Region { start, length, iova, access };
    call!(ibv_cmd_reg_mr(pd, region)).or_errno(|| {
        let (pd, mr, udata) = (pd.get()?, mr.get()?, cmd.fixed(size, reply, room));
        check_implicit(&region)?;
        // SAFETY: the application has lent the device this memory.
        let keys = ask(pd, |uverbs| unsafe { uverbs.reg_mr(domain(pd), &region, udata) })?;
        made(mr, pd, keys, IBV_MR_TYPE_MR);
        set!(mr.access = access);
        Ok(())
    })
}

pub unsafe extern "C" fn ibv_cmd_reg_mr_ex(
    pd: Handle<ibv_pd>,
    mr: Handle<verbs_mr>,
    attr: Handle<ibv_mr_init_attr>,
) -> c_int {
    call!(ibv_cmd_reg_mr_ex(pd, attr)).or_errno(|| {
        let (pd, mr, attr) = (pd.get()?, mr.get()?, attr.get()?);
        let mask = get!(attr.comp_mask);
        check_place(mask)?;
        let (dmabuf, region) = described_region(&named_fields(attr));
        if dmabuf.is_none() {
            check_implicit(&region)?;
        }
        let steering = match mask.contains(IBV_REG_MR_MASK_DMAH) {
            true => Some(handle_of!(attr.dmah as verbs_dmah)),
            false => None,
        };
        // SAFETY: the application has lent the device this memory.
        let keys =
            ask(pd, |uverbs| unsafe { uverbs.reg_mr_ex(domain(pd), &region, dmabuf, steering) })?;
        made(mr, pd, keys, dmabuf.map_or(IBV_MR_TYPE_MR, |_| IBV_MR_TYPE_DMABUF_MR));
        set!(mr.access = region.access);
        Ok(())
    })
}

pub unsafe extern "C" fn ibv_cmd_rereg_mr(
    mr: Handle<ibv_mr>,
    change: ibv_rereg_mr_flags,
    start: u64,
    length: u64,
    iova: u64,
    access: ibv_access_flags,
    pd: Handle<ibv_pd>,
    cmd: Buffer<Classic<ib_uverbs_rereg_mr>>,
    size: Size<Classic<ib_uverbs_rereg_mr>>,
    reply: Buffer<ib_uverbs_rereg_mr_resp>,
    room: Size<ib_uverbs_rereg_mr_resp>,
) -> c_int {
    let region = Region { start, length, iova, access };
    call!(ibv_cmd_rereg_mr(mr, change, region)).or_errno(|| {
        let (mr, udata) = (mr.get()?, cmd.fixed(size, reply, room));
        let pd = if change.contains(IBV_REREG_MR_CHANGE_PD) { domain(pd.get()?) } else { Pd(0) };
        let handle = get!(mr.handle);
        // SAFETY: the application has lent the device this memory.
        let keys =
            ask(mr, |uverbs| unsafe { uverbs.rereg_mr(handle, change, pd, &region, udata) })?;
        set!(mr { lkey: keys.lkey, rkey: keys.rkey });
        Ok(())
    })
}

/// `chain` is an argument only from release 54 on.
pub extern "C" fn ibv_cmd_reg_dmabuf_mr(
    pd: Handle<ibv_pd>,
    start: u64,
    length: u64,
    iova: u64,
    fd: c_int,
    access: ibv_access_flags,
    mr: Handle<verbs_mr>,
    chain: std::mem::MaybeUninit<Chain>,
) -> c_int {
    let region = Region { start, length, iova, access };
    call!(ibv_cmd_reg_dmabuf_mr(pd, fd, region)).or_errno(|| {
        let (pd, mr) = (pd.get()?, mr.get()?);
        // SAFETY: the provider's release passes it.
        let chain = pd.private().layout.dmabuf_chain.then(|| unsafe { chain.assume_init() });
        let keys = ask(pd, |uverbs| {
            chain
                .unwrap_or_default()
                .alone(|udata| uverbs.reg_dmabuf_mr(domain(pd), fd, &region, udata))
        })?;
        made(mr, pd, keys, IBV_MR_TYPE_DMABUF_MR);
        place(mr, pd, start, length);
        Ok(())
    })
}

pub extern "C" fn ibv_cmd_query_mr(pd: Handle<ibv_pd>, mr: Handle<verbs_mr>, handle: u32) -> c_int {
    call!(ibv_cmd_query_mr(pd, handle)).or_errno(|| {
        let (pd, mr) = (pd.get()?, mr.get()?);
        let (keys, length) = ask(pd, |uverbs| uverbs.query_mr(handle))?;
        made(mr, pd, keys, IBV_MR_TYPE_IMPORTED_MR);
        place(mr, pd, 0, length);
        Ok(())
    })
}

pub unsafe extern "C" fn ibv_cmd_advise_mr(
    pd: Handle<ibv_pd>,
    advice: u32,
    flags: u32,
    ranges: *const ibv_sge,
    count: u32,
) -> c_int {
    // SAFETY: ibv_advise_mr(3) requires a list of that many elements.
    let ranges = unsafe { array(ranges, count as usize) };
    call!(ibv_cmd_advise_mr(pd, advice, flags, ranges)).or_errno(|| {
        let (pd, ranges) = (pd.get()?, ranges.ok_or(Error::invalid("sg_list is NULL"))?);
        ask(pd, |uverbs| uverbs.advise_mr(domain(pd), advice, flags, ranges))
    })
}

pub extern "C" fn ibv_cmd_alloc_mw(
    pd: Handle<ibv_pd>,
    kind: ibv_mw_type,
    mw: Handle<ibv_mw>,
    cmd: Buffer<Classic<ib_uverbs_alloc_mw>>,
    size: Size<Classic<ib_uverbs_alloc_mw>>,
    reply: Buffer<ib_uverbs_alloc_mw_resp>,
    room: Size<ib_uverbs_alloc_mw_resp>,
) -> c_int {
    call!(ibv_cmd_alloc_mw(pd, kind)).or_errno(|| {
        let (pd, mw, udata) = (pd.get()?, mw.get()?, cmd.fixed(size, reply, room));
        let Keys { handle, rkey, .. } = ask(pd, |uverbs| uverbs.alloc_mw(domain(pd), kind, udata))?;
        set!(mw {
            context: get!(pd.context),
            pd: pd.as_ptr(),
            rkey: rkey,
            handle: handle,
            mw_type: kind
        });
        Ok(())
    })
}

pub extern "C" fn ibv_cmd_alloc_dm(
    context: Handle<ibv_context>,
    attr: In<'_, ibv_alloc_dm_attr>,
    dm: Handle<verbs_dm>,
    chain: Chain,
) -> c_int {
    call!(ibv_cmd_alloc_dm(context, attr)).or_errno(|| {
        let (context, attr, dm) = (context.get()?, attr.get()?, dm.get()?);
        let handle = ask(context, |uverbs| chain.alone(|udata| uverbs.alloc_dm(attr, udata)))?;
        set!(dm { dm.context: context.as_ptr(), handle: handle });
        if context.private().layout.has_dm_handle {
            set!(dm { dm.comp_mask: IBV_DM_MASK_HANDLE, dm.handle: handle });
        }
        Ok(())
    })
}

pub extern "C" fn ibv_cmd_reg_dm_mr(
    pd: Handle<ibv_pd>,
    dm: Handle<verbs_dm>,
    start: u64,
    length: u64,
    access: ibv_access_flags,
    mr: Handle<verbs_mr>,
    chain: Chain,
) -> c_int {
    let region = Region { start, length, iova: 0, access };
    call!(ibv_cmd_reg_dm_mr(pd, dm, region)).or_errno(|| {
        let (pd, dm, mr) = (pd.get()?, dm.get()?, mr.get()?);
        // Device memory has no address in this process.
        needs(access, IBV_ACCESS_ZERO_BASED)?;
        let keys = ask(pd, |uverbs| {
            chain.alone(|udata| uverbs.reg_dm_mr(domain(pd), get!(dm.handle), &region, udata))
        })?;
        made(mr, pd, keys, IBV_MR_TYPE_MR);
        place(mr, pd, 0, length);
        Ok(())
    })
}

pub extern "C" fn ibv_cmd_export_dmabuf_fd(context: Handle<ibv_context>, page: u64) -> c_int {
    call!(ibv_cmd_export_dmabuf_fd(context, page))
        .or_negative(|| Ok(ask(context.get()?, |uverbs| uverbs.export_dmabuf(page))?.into_raw_fd()))
}

pub extern "C" fn ibv_cmd_alloc_dmah(
    context: Handle<ibv_context>,
    dmah: Handle<verbs_dmah>,
    attr: In<'_, ibv_dmah_init_attr>,
) -> c_int {
    call!(ibv_cmd_alloc_dmah(context)).or_errno(|| {
        let (context, dmah, attr) = (context.get()?, dmah.get()?, attr.get()?);
        let handle = ask(context, |uverbs| uverbs.alloc_dmah(attr))?;
        set!(dmah { dmah.context: context.as_ptr(), handle: handle });
        Ok(())
    })
}
