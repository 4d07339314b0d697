//! Memory regions. Each `ibv_mr` starts a `verbs_mr`, whichever provider made it.

use std::ffi::{c_int, c_void};

use ibvrs_abi::{kernel::ioctl::IB_UVERBS_CORE_SUPPORT_OPTIONAL_MR_ACCESS, private::*, verbs::*};
use ibvrs_core::{Error, Region, Result};

use super::buffer;
use crate::{
    args::{Handle, Live},
    attributes::{changed_region, check_place, described_region, named_fields},
    context::InContext,
    fork::DontFork,
    ops::{Diagnosis, op},
};

/// Protects the pages from `fork`, if the kernel is going to pin them for the device.
fn protect(object: impl InContext, region: &Region) -> Result<DontFork> {
    match object.private().pins_pages && !region.access.contains(IBV_ACCESS_ON_DEMAND) {
        true => DontFork::new(region.start as usize, region.length as usize),
        false => Ok(DontFork::default()),
    }
}

/// Drops the optional access flags for a kernel that would refuse them.
fn acceptable(pd: Live<ibv_pd>, access: ibv_access_flags) -> ibv_access_flags {
    let device = pd.private().device.whole();
    match get!(device.core_support) & IB_UVERBS_CORE_SUPPORT_OPTIONAL_MR_ACCESS {
        0 => access - IBV_ACCESS_OPTIONAL_RANGE,
        _ => access,
    }
}

/// Registers `region`, which is in the dma-buf if there is one, and else in this process.
/// `described` is the same request for a provider that has `reg_mr_ex`.
///
/// # Safety
///
/// The application lends the memory to the device, as ibv_reg_mr(3) describes: until the region is
/// deregistered, the device and its peers may do to it whatever `region.access` allows.
unsafe fn register(
    pd: Live<ibv_pd>,
    dmabuf: Option<c_int>,
    region: &Region,
    described: Option<&mut ibv_mr_init_attr>,
) -> Result<Live<ibv_mr>> {
    let protection = if dmabuf.is_some() { DontFork::default() } else { protect(pd, region)? };
    let Region { start, length, iova, access } = *region;
    let why: Diagnosis<'_> = &|why, errno| why.no_region(errno, region);
    let mr = match (described, dmabuf) {
        (Some(attr), _) => op!(pd.reg_mr_ex(attr) else why),
        (None, Some(fd)) => op!(pd.reg_dmabuf_mr(start, length, iova, fd, access) else why),
        (None, None) => {
            op!(pd.reg_mr(start as *mut c_void, length, iova, acceptable(pd, access)) else why)
        }
    }?;
    set!(mr {
        context: get!(pd.context),
        pd: pd.as_ptr(),
        addr: region.start as *mut c_void,
        length: region.length as usize,
    });
    protection.keep_for(mr);
    Ok(mr)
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
        // SAFETY: the application lends the device this memory, as ibv_reg_mr(3) describes.
        .or_null(|| unsafe { register(pd.get()?, None, &region, None) })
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
    // SAFETY: the application lends the device this memory, as ibv_reg_mr(3) describes.
    unsafe { ibv_reg_mr_iova2(pd, addr, length, addr, access) }
}

pub extern "C" fn ibv_reg_dmabuf_mr(
    pd: Handle<ibv_pd>,
    offset: u64,
    length: u64,
    iova: u64,
    fd: c_int,
    access: ibv_access_flags,
) -> *mut ibv_mr {
    let region = Region { start: offset, length, iova, access };
    call!(ibv_reg_dmabuf_mr(pd, offset, length, iova, fd, access))
        // SAFETY: the region is none of this process's memory.
        .or_null(|| unsafe { register(pd.get()?, Some(fd), &region, None) })
}

/// # Safety
///
/// As for [`register`], and `attr.buf` is NULL or live.
pub(super) unsafe fn register_described(
    pd: Live<ibv_pd>,
    mut attr: ibv_mr_init_attr,
) -> Result<Live<ibv_mr>> {
    if attr.comp_mask.contains(IBV_REG_MR_MASK_BUF) {
        // SAFETY: this function's contract makes the buffer NULL or live.
        buffer::resolve(unsafe { Handle::new(attr.buf.cast()) }.get()?, pd, &mut attr)?;
    }
    attr.access = acceptable(pd, attr.access);
    let takes_all = pd.private().ops.verbs.reg_mr_ex.is_some();
    if !takes_all {
        let mask = attr.comp_mask;
        if !(ibv_mr_init_attr_mask::all() - IBV_REG_MR_MASK_DMAH).contains(mask) {
            return Err(Error::unsupported(format_args!("registering with {mask:?}")));
        }
        check_place(mask)?;
    }
    let (dmabuf, region) = described_region(&attr);
    // SAFETY: the application lends the device this memory, as ibv_reg_mr(3) describes.
    unsafe { register(pd, dmabuf, &region, takes_all.then_some(&mut attr)) }
}

/// # Safety
///
/// As for [`register_described`].
pub unsafe extern "C" fn ibv_reg_mr_ex(
    pd: Handle<ibv_pd>,
    attr: Handle<ibv_mr_init_attr>,
) -> *mut ibv_mr {
    call!(ibv_reg_mr_ex(pd, attr))
        // SAFETY: the application lends the device this memory, as ibv_reg_mr(3) describes.
        .or_null(|| unsafe { register_described(pd.get()?, named_fields(attr.get()?)) })
}

/// # Safety
///
/// As for [`register`], with the region as changed.
pub unsafe extern "C" fn ibv_rereg_mr(
    mr: Handle<ibv_mr>,
    change: ibv_rereg_mr_flags,
    pd: Handle<ibv_pd>,
    addr: *mut c_void,
    length: u64,
    access: ibv_access_flags,
) -> c_int {
    // The sign of a failure says how far the call got.
    let stage = std::cell::Cell::new(IBV_REREG_MR_ERR_INPUT);
    call!(ibv_rereg_mr(mr, change, pd, addr, length, access)).or_else(
        |_| stage.get(),
        || {
            let mr = mr.get()?;
            // SAFETY: every provider makes its regions as `verbs_mr`.
            let whole = unsafe { mr.cast::<verbs_mr>() };
            check_change(get!(whole.mr_type), change, !addr.is_null() && length != 0, access)?;
            let new_pd = change
                .contains(IBV_REREG_MR_CHANGE_PD)
                .then(|| mr.same_context(pd.get()?))
                .transpose()?;
            let region = changed_region(mr, change, (addr, length), access);

            let before = DontFork::of(mr);
            let changed = (|| {
                stage.set(IBV_REREG_MR_ERR_DONT_FORK_NEW);
                let may_pin = before.is_some() || change.contains(IBV_REREG_MR_CHANGE_ACCESS);
                let after = if may_pin { protect(mr, &region)? } else { DontFork::default() };
                stage.set(IBV_REREG_MR_ERR_CMD);
                op!(mr.rereg_mr(change, &pd, addr, length, access)).map(|()| after)
            })();
            match changed {
                Ok(after) => after.keep_for(mr),
                Err(error) => {
                    before.keep_for(mr);
                    return Err(error);
                }
            }
            set!(mr {
                pd: new_pd.map_or(get!(mr.pd), Live::as_ptr),
                addr: region.start as *mut c_void,
                length: region.length as usize,
            });
            Ok(0)
        },
    )
}

fn check_change(
    kind: ibv_mr_type,
    change: ibv_rereg_mr_flags,
    has_range: bool,
    access: ibv_access_flags,
) -> Result<()> {
    Err(Error::invalid(if kind != IBV_MR_TYPE_MR {
        "a null, imported or dma-buf region cannot be re-registered"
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
        // Taken first, since another region may get the address as soon as this one is freed.
        let protection = DontFork::of(mr);
        op!(mr.dereg_mr()).inspect_err(|_| protection.keep_for(mr))
    })
}
