//! Memory regions. Each `ibv_mr` starts a `verbs_mr`, whichever provider made it.

use std::ffi::{c_int, c_void};

use ibvrs_abi::{private::*, verbs::*};
use ibvrs_core::{Error, Keys, Pd, Region, Result};

use super::{buffer, removal::destroyed};
use crate::{
    args::{Handle, Live},
    context::{
        Driver::{self, *},
        InContext,
    },
    fork::Pinned,
    hosted::forward,
    native::Backend,
};

/// Protects the pages from `fork`, if the kernel is going to hold them for the device.
fn pin(driver: &Driver, region: &Region) -> Result<Pinned> {
    let is_in_user_space = matches!(driver, Native(native) if native.command_fd().is_none());
    match is_in_user_space || region.access.contains(IBV_ACCESS_ON_DEMAND) {
        true => Ok(Pinned::default()),
        false => Pinned::new(region.start as usize, region.length as usize),
    }
}

/// Registers `region`, which is in the dma-buf if there is one, and else in this process.
/// `described` is the same request for a C provider that has `reg_mr_ex`.
///
/// # Safety
///
/// As for [`Device::reg_mr`](ibvrs_core::Device::reg_mr).
unsafe fn register(
    pd: Live<ibv_pd>,
    dmabuf: Option<c_int>,
    region: &Region,
    described: Option<&mut ibv_mr_init_attr>,
) -> Result<Live<ibv_mr>> {
    let pinned = if dmabuf.is_some() { Pinned::default() } else { pin(pd.driver(), region)? };
    let mr = match pd.driver() {
        // SAFETY: the caller's promise.
        Native(native) => unsafe { register_natively(&**native, pd, dmabuf, region) }?,
        Hosted(hosted) => {
            let Region { start, length, iova, access } = *region;
            let made = match (described, dmabuf) {
                (Some(attr), _) => forward!(hosted.reg_mr_ex(pd, attr)),
                (None, Some(fd)) => {
                    forward!(hosted.reg_dmabuf_mr(pd, start, length, iova, fd, access))
                }
                (None, None) => {
                    let (addr, access) = (start as *mut c_void, hosted.acceptable(access));
                    forward!(hosted.reg_mr(pd, addr, length, iova, access))
                }
            };
            hosted.explain(made, |why, errno| why.no_region(errno, region))?
        }
    };
    set!(mr {
        context: get!(pd.context),
        pd: pd.as_ptr(),
        addr: region.start as *mut c_void,
        length: region.length as usize,
    });
    pinned.keep_for(mr);
    Ok(mr)
}

/// # Safety
///
/// As for [`register`].
unsafe fn register_natively(
    native: &dyn Backend,
    pd: Live<ibv_pd>,
    dmabuf: Option<c_int>,
    region: &Region,
) -> Result<Live<ibv_mr>> {
    let pd = Pd(get!(pd.handle));
    let (mr_type, Keys { handle, lkey, rkey }) = match dmabuf {
        Some(fd) => (IBV_MR_TYPE_DMABUF_MR, native.reg_dmabuf_mr(pd, fd, region)?),
        // SAFETY: the caller's promise.
        None => (IBV_MR_TYPE_MR, unsafe { native.reg_mr(pd, region) }?),
    };
    let ibv_mr = ibv_mr { handle, lkey, rkey, ..Default::default() };
    // SAFETY: it starts with the public struct.
    Ok(unsafe { Live::leak(Box::new(verbs_mr { ibv_mr, mr_type, access: region.access })) })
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
    // SAFETY: the caller's promise.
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

/// A copy of a struct that may be an older, shorter one: the fields that its `comp_mask` names.
pub fn named_fields(given: Live<ibv_mr_init_attr>) -> ibv_mr_init_attr {
    let (length, access, comp_mask) =
        (get!(given.length), get!(given.access), get!(given.comp_mask));
    let mut attr = ibv_mr_init_attr { length, access, comp_mask, ..Default::default() };
    macro_rules! copy {
        ($($bit:ident $field:ident)*) => {
            $(if comp_mask.contains($bit) { attr.$field = get!(given.$field); })*
        };
    }
    copy! {
        IBV_REG_MR_MASK_IOVA iova IBV_REG_MR_MASK_ADDR addr IBV_REG_MR_MASK_FD fd
        IBV_REG_MR_MASK_FD_OFFSET fd_offset IBV_REG_MR_MASK_DMAH dmah IBV_REG_MR_MASK_BUF buf
    }
    attr
}

/// The dma-buf, if any, and the region that the attributes describe.
pub fn described_region(attr: &ibv_mr_init_attr) -> (Option<c_int>, Region) {
    let has = |bit| attr.comp_mask.contains(bit);
    let start = if has(IBV_REG_MR_MASK_ADDR) { attr.addr as u64 } else { attr.fd_offset };
    let iova = if has(IBV_REG_MR_MASK_IOVA) { attr.iova } else { start };
    let region = Region { start, length: attr.length as u64, iova, access: attr.access };
    (has(IBV_REG_MR_MASK_FD).then_some(attr.fd), region)
}

/// Checks that the mask names one place for the memory.
pub fn check_place(mask: ibv_mr_init_attr_mask) -> Result<()> {
    let in_dmabuf = IBV_REG_MR_MASK_FD | IBV_REG_MR_MASK_FD_OFFSET | IBV_REG_MR_MASK_IOVA;
    let place = mask & (in_dmabuf | IBV_REG_MR_MASK_ADDR);
    if place == in_dmabuf || place - IBV_REG_MR_MASK_IOVA == IBV_REG_MR_MASK_ADDR {
        return Ok(());
    }
    Err(Error::invalid(format!("{mask:?} names neither an address, nor just {in_dmabuf:?}")))
}

/// # Safety
///
/// As for [`register`], and `attr.buf` is NULL or live.
pub(super) unsafe fn register_described(
    pd: Live<ibv_pd>,
    mut attr: ibv_mr_init_attr,
) -> Result<Live<ibv_mr>> {
    if attr.comp_mask.contains(IBV_REG_MR_MASK_BUF) {
        // SAFETY: the caller's promise.
        buffer::resolve(unsafe { Handle::new(attr.buf.cast()) }.get()?, pd, &mut attr)?;
    }
    let mut takes_all = false;
    if let Hosted(hosted) = pd.driver() {
        (attr.access, takes_all) =
            (hosted.acceptable(attr.access), hosted.ops().reg_mr_ex.is_some());
    }
    if !takes_all {
        let mask = attr.comp_mask;
        if !(ibv_mr_init_attr_mask::all() - IBV_REG_MR_MASK_DMAH).contains(mask) {
            return Err(Error::unsupported(format_args!("registering with {mask:?}")));
        }
        check_place(mask)?;
    }
    let (dmabuf, region) = described_region(&attr);
    // SAFETY: the caller's promise.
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
        // SAFETY: the caller's promise.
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
            // SAFETY: as the module says.
            let whole = unsafe { mr.cast::<verbs_mr>() };
            check_change(get!(whole.mr_type), change, !addr.is_null() && length != 0, access)?;
            let new_pd = change
                .contains(IBV_REREG_MR_CHANGE_PD)
                .then(|| mr.beside(pd.get()?))
                .transpose()?;
            let (start, size) = match change.contains(IBV_REREG_MR_CHANGE_TRANSLATION) {
                true => (addr as u64, length),
                false => (get!(mr.addr) as u64, get!(mr.length) as u64),
            };
            let region = Region { start, length: size, iova: start, access };

            let before = Pinned::of(mr);
            let changed = (|| {
                stage.set(IBV_REREG_MR_ERR_DONT_FORK_NEW);
                let may_pin = before.is_some() || change.contains(IBV_REREG_MR_CHANGE_ACCESS);
                let after = if may_pin { pin(mr.driver(), &region)? } else { Pinned::default() };
                stage.set(IBV_REREG_MR_ERR_CMD);
                match mr.driver() {
                    Hosted(hosted) => {
                        forward!(hosted.rereg_mr(mr, change, &pd, addr, length, access))?
                    }
                    Native(native) => {
                        let domain = Pd(new_pd.map_or(0, |pd| get!(pd.handle)));
                        // SAFETY: the caller's promise.
                        let keys =
                            unsafe { native.rereg_mr(get!(mr.handle), change, domain, &region) }?;
                        set!(mr { lkey: keys.lkey, rkey: keys.rkey });
                    }
                }
                Ok(after)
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
                addr: start as *mut c_void,
                length: size as usize,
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
        let pinned = Pinned::of(mr);
        match mr.driver() {
            Hosted(hosted) => forward!(hosted.dereg_mr(mr)),
            Native(native) => destroyed(native.dereg_mr(get!(mr.handle)))
                // SAFETY: it was leaked as that, and the caller gives it up.
                .map(|()| drop(unsafe { mr.reclaim::<verbs_mr>() })),
        }
        .inspect_err(|_| pinned.keep_for(mr))
    })
}
