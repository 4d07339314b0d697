//! Protection domains, regions, windows, and the protection of regions from `fork`.

use std::ffi::{c_int, c_void};

use ibvrs_abi::verbs::*;
use ibvrs_core::{Error, Keys, Pd, Region, Result};

use super::{buffer, destroyed};
use crate::{
    args::{Handle, Live, array},
    context::InContext,
    fork,
};

pub extern "C" fn ibv_alloc_pd(context: Handle<ibv_context>) -> *mut ibv_pd {
    call!(ibv_alloc_pd(context)).or_null(|| {
        let context = context.get()?;
        let Pd(handle) = context.backend().alloc_pd()?;
        // SAFETY: it is the public struct itself.
        Ok(unsafe { Live::leak(Box::new(ibv_pd { context: context.as_ptr(), handle })) })
    })
}

/// # Safety
///
/// The PD is not used again, if this succeeds.
pub unsafe extern "C" fn ibv_dealloc_pd(pd: Handle<ibv_pd>) -> c_int {
    call!(ibv_dealloc_pd(pd)).or_errno(|| {
        let pd = pd.get()?;
        destroyed(pd.backend().dealloc_pd(Pd(get!(pd.handle))))?;
        // SAFETY: it was leaked as itself, and the caller gives it up.
        drop(unsafe { pd.reclaim::<ibv_pd>() });
        Ok(())
    })
}

/// Every `ibv_mr` starts one of these.
#[repr(C)]
struct Mr {
    c: ibv_mr,
    memory: Memory,
}

#[derive(Clone, Copy, PartialEq)]
enum Memory {
    /// Pages that the device holds, and which are therefore protected from `fork`.
    Pinned,
    OnDemand,
    DmaBuf,
}

impl Memory {
    fn of(access: ibv_access_flags) -> Self {
        if access.contains(IBV_ACCESS_ON_DEMAND) { Self::OnDemand } else { Self::Pinned }
    }

    fn protect(self, start: u64, length: u64) -> Result<()> {
        if self == Self::Pinned { fork::protect(start as usize, length as usize) } else { Ok(()) }
    }

    fn release(self, start: u64, length: u64) {
        if self == Self::Pinned {
            // It fails only for a range that could not have been protected.
            let _ = fork::release(start as usize, length as usize);
        }
    }
}

fn memory_of(mr: Live<ibv_mr>) -> *mut Memory {
    // SAFETY: the region is live and starts an `Mr`, so the field is in bounds.
    unsafe { &raw mut (*mr.as_ptr().cast::<Mr>()).memory }
}

/// Registers `region`, which is in the dma-buf if there is one, and else in this process.
///
/// # Safety
///
/// As for [`Device::reg_mr`](ibvrs_core::Device::reg_mr).
pub(super) unsafe fn register(
    pd: Live<ibv_pd>,
    dmabuf: Option<c_int>,
    region: &Region,
) -> Result<Live<ibv_mr>> {
    let (Region { start, length, access, .. }, domain) = (*region, Pd(get!(pd.handle)));
    let memory = dmabuf.map_or(Memory::of(access), |_| Memory::DmaBuf);
    memory.protect(start, length)?;
    let keys = match dmabuf {
        Some(fd) => pd.backend().reg_dmabuf_mr(domain, fd, region),
        // SAFETY: the caller's promise.
        None => unsafe { pd.backend().reg_mr(domain, region) },
    };
    let Keys { handle, lkey, rkey } = keys.inspect_err(|_| memory.release(start, length))?;
    let (context, addr, length) = (get!(pd.context), start as *mut c_void, length as usize);
    let c = ibv_mr { context, pd: pd.as_ptr(), addr, length, handle, lkey, rkey };
    // SAFETY: an `Mr` starts with the public struct.
    Ok(unsafe { Live::leak(Box::new(Mr { c, memory })) })
}

/// # Safety
///
/// As for [`register`].
pub unsafe extern "C" fn ibv_reg_mr_iova2(
    pd: Handle<ibv_pd>,
    addr: *mut c_void,
    length: usize,
    iova: *mut c_void,
    access: ibv_access_flags,
) -> *mut ibv_mr {
    let region = Region { start: addr as u64, length: length as u64, iova: iova as u64, access };
    call!(ibv_reg_mr(pd, addr, length, iova, access))
        // SAFETY: the caller's promise.
        .or_null(|| unsafe { register(pd.get()?, None, &region) })
}

/// # Safety
///
/// As for [`register`].
pub unsafe extern "C" fn ibv_reg_mr(
    pd: Handle<ibv_pd>,
    addr: *mut c_void,
    length: usize,
    access: ibv_access_flags,
) -> *mut ibv_mr {
    // SAFETY: the caller's promise.
    unsafe { ibv_reg_mr_iova2(pd, addr, length, addr, access) }
}

pub extern "C" fn ibv_reg_dmabuf_mr(
    pd: Handle<ibv_pd>,
    offset: u64,
    length: usize,
    iova: u64,
    fd: c_int,
    access: ibv_access_flags,
) -> *mut ibv_mr {
    let region = Region { start: offset, length: length as u64, iova, access };
    call!(ibv_reg_dmabuf_mr(pd, offset, length, iova, fd, access))
        // SAFETY: the region is none of this process's memory.
        .or_null(|| unsafe { register(pd.get()?, Some(fd), &region) })
}

/// # Safety
///
/// As for [`register`], and `attr.buf` is NULL or live if the mask names it. The struct may be an
/// older, shorter one, which has the fields that its `comp_mask` names.
pub unsafe extern "C" fn ibv_reg_mr_ex(
    pd: Handle<ibv_pd>,
    attr: Handle<ibv_mr_init_attr>,
) -> *mut ibv_mr {
    call!(ibv_reg_mr_ex(pd, attr)).or_null(|| {
        let (pd, attr) = (pd.get()?, attr.get()?);
        let mask = get!(attr.comp_mask);
        if !(ibv_mr_init_attr_mask::all() - IBV_REG_MR_MASK_DMAH).contains(mask) {
            return Err(Error::unsupported(format_args!("registering with {mask:?}")));
        }
        let in_dmabuf = IBV_REG_MR_MASK_FD | IBV_REG_MR_MASK_FD_OFFSET | IBV_REG_MR_MASK_IOVA;
        let (dmabuf, start) = if mask == in_dmabuf {
            (Some(get!(attr.fd)), get!(attr.fd_offset))
        } else if mask - IBV_REG_MR_MASK_IOVA - IBV_REG_MR_MASK_BUF == IBV_REG_MR_MASK_ADDR {
            (None, get!(attr.addr) as u64)
        } else {
            let cause = format!("{mask:?} names neither an address, nor just {in_dmabuf:?}");
            return Err(Error::invalid(cause));
        };
        let iova = if mask.contains(IBV_REG_MR_MASK_IOVA) { get!(attr.iova) } else { start };
        let region =
            Region { start, length: get!(attr.length) as u64, iova, access: get!(attr.access) };
        // SAFETY: the caller's promise.
        unsafe {
            if mask.contains(IBV_REG_MR_MASK_BUF) {
                buffer::check_holds(&Handle::new(get!(attr.buf).cast()), pd, &region)?;
            }
            register(pd, dmabuf, &region)
        }
    })
}

/// # Safety
///
/// As for [`register`], with the region as changed.
pub unsafe extern "C" fn ibv_rereg_mr(
    mr: Handle<ibv_mr>,
    change: ibv_rereg_mr_flags,
    pd: Handle<ibv_pd>,
    addr: *mut c_void,
    length: usize,
    access: ibv_access_flags,
) -> c_int {
    // The sign of a failure says how far the call got.
    let stage = std::cell::Cell::new(IBV_REREG_MR_ERR_INPUT);
    call!(ibv_rereg_mr(mr, change, pd, addr, length, access)).or_else(
        |_| stage.get(),
        || {
            let mr = mr.get()?;
            // SAFETY: the region is live.
            let before = unsafe { memory_of(mr).read() };
            let moves = change.contains(IBV_REREG_MR_CHANGE_TRANSLATION);
            let new_access = change.contains(IBV_REREG_MR_CHANGE_ACCESS);
            check_change(before, change, !addr.is_null() && length != 0, access)?;
            let pd = change
                .contains(IBV_REREG_MR_CHANGE_PD)
                .then(|| mr.beside(pd.get()?))
                .transpose()?;

            let old = (get!(mr.addr) as u64, get!(mr.length) as u64);
            let (start, length) = if moves { (addr as u64, length as u64) } else { old };
            let after = if new_access { Memory::of(access) } else { before };
            stage.set(IBV_REREG_MR_ERR_DONT_FORK_NEW);
            after.protect(start, length)?;

            stage.set(IBV_REREG_MR_ERR_CMD);
            let region = Region { start, length, iova: start, access };
            let domain = Pd(pd.map_or(0, |pd| get!(pd.handle)));
            // SAFETY: the caller's promise.
            let keys = unsafe { mr.backend().rereg_mr(get!(mr.handle), change, domain, &region) }
                .inspect_err(|_| after.release(start, length))?;
            before.release(old.0, old.1);
            // SAFETY: the region is live, and only this call changes it.
            unsafe { memory_of(mr).write(after) };
            set!(mr.pd = pd.map_or(get!(mr.pd), Live::as_ptr));
            set!(mr.addr = start as *mut c_void);
            set!(mr.length = length as usize);
            set!(mr.lkey = keys.lkey);
            set!(mr.rkey = keys.rkey);
            Ok(0)
        },
    )
}

fn check_change(
    memory: Memory,
    change: ibv_rereg_mr_flags,
    has_range: bool,
    access: ibv_access_flags,
) -> Result<()> {
    Err(Error::invalid(if memory == Memory::DmaBuf {
        "a dma-buf region cannot be re-registered"
    } else if !ibv_rereg_mr_flags::all().contains(change) {
        "the flags have unknown bits"
    } else if change.contains(IBV_REREG_MR_CHANGE_TRANSLATION) && !has_range {
        "IBV_REREG_MR_CHANGE_TRANSLATION needs an address and a length"
    } else if !change.contains(IBV_REREG_MR_CHANGE_ACCESS) && !access.is_empty() {
        "access flags need IBV_REREG_MR_CHANGE_ACCESS"
    } else {
        return Ok(());
    }))
}

/// # Safety
///
/// The region is not used again, if this succeeds.
pub unsafe extern "C" fn ibv_dereg_mr(mr: Handle<ibv_mr>) -> c_int {
    call!(ibv_dereg_mr(mr)).or_errno(|| {
        let mr = mr.get()?;
        destroyed(mr.backend().dereg_mr(get!(mr.handle)))?;
        // SAFETY: it was leaked as an `Mr`, and the caller gives it up.
        let Mr { c, memory } = *unsafe { mr.reclaim() };
        memory.release(c.addr as u64, c.length as u64);
        Ok(())
    })
}

/// # Safety
///
/// `ranges` has `count` elements.
pub unsafe extern "C" fn advise_mr(
    pd: Handle<ibv_pd>,
    advice: u32,
    flags: u32,
    ranges: *const ibv_sge,
    count: u32,
) -> c_int {
    // SAFETY: the caller's promise.
    let ranges = unsafe { array(ranges, count as usize) };
    call!(ibv_advise_mr(pd, advice, flags, ranges)).or_errno(|| {
        let (pd, ranges) = (pd.get()?, ranges.ok_or(Error::invalid("sg_list is NULL"))?);
        pd.backend().advise_mr(Pd(get!(pd.handle)), advice, flags, ranges)
    })
}

pub extern "C" fn alloc_mw(pd: Handle<ibv_pd>, mw_type: ibv_mw_type) -> *mut ibv_mw {
    call!(ibv_alloc_mw(pd, mw_type)).or_null(|| {
        let pd = pd.get()?;
        let Keys { handle, rkey, .. } = pd.backend().alloc_mw(Pd(get!(pd.handle)), mw_type)?;
        let c = ibv_mw { context: get!(pd.context), pd: pd.as_ptr(), rkey, handle, mw_type };
        // SAFETY: it is the public struct itself.
        Ok(unsafe { Live::leak(Box::new(c)) })
    })
}

/// # Safety
///
/// The window is not used again, if this succeeds.
pub unsafe extern "C" fn dealloc_mw(mw: Handle<ibv_mw>) -> c_int {
    call!(ibv_dealloc_mw(mw)).or_errno(|| {
        let mw = mw.get()?;
        destroyed(mw.backend().dealloc_mw(get!(mw.handle)))?;
        // SAFETY: it was leaked as itself, and the caller gives it up.
        drop(unsafe { mw.reclaim::<ibv_mw>() });
        Ok(())
    })
}

pub extern "C" fn ibv_fork_init() -> c_int {
    call!(ibv_fork_init()).or_errno(fork::enable)
}

pub extern "C" fn ibv_is_fork_initialized() -> ibv_fork_status {
    call!(ibv_is_fork_initialized()).or_else(|_| IBV_FORK_DISABLED, || Ok(fork::status()))
}

pub extern "C" fn ibv_dontfork_range(base: *mut c_void, size: usize) -> c_int {
    call!(ibv_dontfork_range(base, size)).or_minus_one(|| fork::protect(base as usize, size))
}

pub extern "C" fn ibv_dofork_range(base: *mut c_void, size: usize) -> c_int {
    call!(ibv_dofork_range(base, size)).or_minus_one(|| fork::release(base as usize, size))
}
