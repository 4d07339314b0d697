//! Buffers that the library allocates, to be registered.

use std::ffi::{c_int, c_void};

use ibvrs_abi::verbs::*;
use ibvrs_core::{Doing, Errno, Error, Region, Result};
use memmap2::MmapMut;

use super::memory::register;
use crate::args::{Handle, Live, Out};

/// What C knows as the opaque `struct ibv_buf`.
pub struct Buffer {
    pd: *mut ibv_pd,
    start: u64,
    size: u64,
    _pages: MmapMut,
}

pub extern "C" fn ibv_alloc_buf(
    pd: Handle<ibv_pd>,
    size: usize,
    buffer: Out<'_, *mut Buffer>,
) -> *mut c_void {
    call!(ibv_alloc_buf(pd, size)).or_else(
        |_| std::ptr::null_mut(),
        || {
            let (pd, place) = (pd.get()?.as_ptr(), buffer.get()?);
            let mut pages = MmapMut::map_anon(size)
                .map_err(|_| Errno::ENOMEM)
                .doing(format_args!("allocate {size} bytes"))?;
            let start = pages.as_mut_ptr();
            let buffer = Buffer { pd, start: start as u64, size: size as u64, _pages: pages };
            place.write(Box::into_raw(Box::new(buffer)));
            Ok(start.cast())
        },
    )
}

/// # Safety
///
/// Neither the buffer nor its memory is used again.
pub unsafe extern "C" fn ibv_free_buf(buffer: Handle<Buffer>) {
    // SAFETY: it was leaked as itself, and the caller gives it up.
    call!(ibv_free_buf(buffer))
        .or_nothing(|| buffer.get().map(|b| drop(unsafe { b.reclaim::<Buffer>() })));
}

/// Checks that the buffer was allocated for `pd`, and that `region` lies inside it.
pub(super) fn check_holds(
    buffer: &Handle<Buffer>,
    pd: Live<ibv_pd>,
    region: &Region,
) -> Result<()> {
    let buffer = buffer.get()?;
    let end =
        region.start.checked_sub(get!(buffer.start)).and_then(|at| at.checked_add(region.length));
    if get!(buffer.pd) != pd.as_ptr() {
        Err(Error::invalid("the buffer was allocated for another PD"))
    } else if end.is_none_or(|end| end > get!(buffer.size)) {
        Err(Error::invalid(format!(
            "the range is not within the buffer's {} bytes",
            get!(buffer.size)
        )))
    } else {
        Ok(())
    }
}

/// # Safety
///
/// As for [`register`].
pub unsafe extern "C" fn ibv_reg_buf_mr(
    pd: Handle<ibv_pd>,
    buffer: Handle<Buffer>,
    addr: *mut c_void,
    length: usize,
    access: ibv_access_flags,
) -> *mut ibv_mr {
    let region = Region { start: addr as u64, length: length as u64, iova: addr as u64, access };
    call!(ibv_reg_buf_mr(pd, buffer, addr, length, access)).or_null(|| {
        check_holds(&buffer, pd.get()?, &region)?;
        // SAFETY: the caller's promise.
        unsafe { register(pd.get()?, None, &region) }
    })
}

pub extern "C" fn ibv_export_buf_dmabuf_fd(buffer: Handle<Buffer>) -> c_int {
    call!(ibv_export_buf_dmabuf_fd(buffer)).or_minus_one(|| {
        buffer.get()?;
        Err(Error::new(Errno::ENODATA, "the buffer is ordinary memory, not a dma-buf"))
    })
}
