//! Buffers that the library or a provider allocates, to be registered.

use std::{
    ffi::{c_int, c_void},
    ptr,
};

use ibvrs_abi::{private::ibv_buf, verbs::*};
use ibvrs_core::{Doing, Errno, Error, Result};
use memmap2::MmapMut;

use super::region::register_described;
use crate::{
    args::{Handle, Live, Out},
    buffers,
    context::InContext,
    ops::op,
};

pub extern "C" fn ibv_alloc_buf(
    pd: Handle<ibv_pd>,
    size: usize,
    buffer: Out<'_, *mut ibv_buf>,
) -> *mut c_void {
    call!(ibv_alloc_buf(pd, size)).or_else(
        |_| ptr::null_mut(),
        || {
            let (pd, place) = (pd.get()?, buffer.get()?);
            if pd.private().ops.verbs.alloc_buf.is_some() {
                return op!(pd.alloc_buf(size, place)).map(Live::as_ptr);
            }
            let mut pages = MmapMut::map_anon(size)
                .map_err(|_| Errno::ENOMEM)
                .doing(format_args!("allocate {size} bytes"))?;
            let addr = pages.as_mut_ptr().cast();
            place.write(buffers::keep(pd, (addr, size), pages));
            Ok(addr)
        },
    )
}

/// # Safety
///
/// Neither the buffer nor its memory is used again. The PD of a provider's buffer is live.
pub unsafe extern "C" fn ibv_free_buf(buffer: Handle<ibv_buf>) {
    call!(ibv_free_buf(buffer)).or_nothing(|| {
        let buffer = buffer.get()?;
        // SAFETY: ibv_alloc_buf(3) forbids any use of a buffer after this call.
        if unsafe { buffers::free(buffer) } {
            return Ok(());
        }
        // SAFETY: this is a provider's buffer, whose PD this function's contract keeps live.
        let pd = unsafe { Handle::new(get!(buffer.pd)) }.get()?;
        let free = pd.private().ops.verbs.free_buf.ok_or(Error::unsupported("this buffer"))?;
        // SAFETY: the operation is that of the provider which allocated the buffer.
        unsafe { free(buffer.as_ptr()) };
        Ok(())
    });
}

/// Makes attributes that name a part of `buffer` name its memory instead.
pub(super) fn resolve(
    buffer: Live<ibv_buf>,
    pd: Live<ibv_pd>,
    attr: &mut ibv_mr_init_attr,
) -> Result<()> {
    let (size, fd) = (get!(buffer.size), get!(buffer.dmabuf_fd));
    let in_dmabuf = IBV_REG_MR_MASK_FD | IBV_REG_MR_MASK_FD_OFFSET;
    let implied = if fd == -1 { in_dmabuf } else { in_dmabuf | IBV_REG_MR_MASK_IOVA };
    if attr.comp_mask & (implied | IBV_REG_MR_MASK_ADDR) != IBV_REG_MR_MASK_ADDR {
        return Err(Error::invalid(format!("a buffer needs an address, and none of {implied:?}")));
    }
    if get!(buffer.pd) != pd.as_ptr() {
        return Err(Error::invalid("the buffer was allocated for another PD"));
    }
    let offset = (attr.addr.addr().checked_sub(get!(buffer.addr).addr()))
        .filter(|offset| offset.checked_add(attr.length).is_some_and(|end| end <= size))
        .ok_or_else(|| {
            Error::invalid(format!("the range is not within the buffer's {size} bytes"))
        })?;
    attr.comp_mask -= IBV_REG_MR_MASK_BUF;
    if fd != -1 {
        attr.comp_mask = (attr.comp_mask - IBV_REG_MR_MASK_ADDR) | implied;
        (attr.fd, attr.fd_offset, attr.iova) = (fd, offset as u64, attr.addr as u64);
    }
    Ok(())
}

/// # Safety
///
/// As for [`register_described`].
pub unsafe extern "C" fn ibv_reg_buf_mr(
    pd: Handle<ibv_pd>,
    buffer: Handle<ibv_buf>,
    addr: *mut c_void,
    length: usize,
    access: ibv_access_flags,
) -> *mut ibv_mr {
    let (comp_mask, buf) = (IBV_REG_MR_MASK_BUF | IBV_REG_MR_MASK_ADDR, buffer.as_ptr().cast());
    let attr = ibv_mr_init_attr { length, access, comp_mask, addr, buf, ..Default::default() };
    call!(ibv_reg_buf_mr(pd, buffer, addr, length, access))
        // SAFETY: `buffer` is NULL or live, and the application lends the device its memory.
        .or_null(|| unsafe { register_described(pd.get()?, attr) })
}

pub extern "C" fn ibv_export_buf_dmabuf_fd(buffer: Handle<ibv_buf>) -> c_int {
    call!(ibv_export_buf_dmabuf_fd(buffer)).or_negative(|| {
        let buffer = buffer.get()?;
        match get!(buffer.dmabuf_fd) {
            ..0 => Err(Error::new(Errno::ENODATA, "the buffer is ordinary memory, not a dma-buf")),
            // SAFETY: it only makes a descriptor.
            fd => Errno::result(unsafe { libc::fcntl(fd, libc::F_DUPFD_CLOEXEC, 0) })
                .doing("duplicate the buffer's descriptor"),
        }
    })
}
