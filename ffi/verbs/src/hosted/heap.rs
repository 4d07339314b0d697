//! Buffers from the dma-buf heap whose memory a confidential guest shares with its host.

use std::{
    ffi::{c_int, c_void},
    fs::File,
    os::fd::{AsRawFd, FromRawFd, IntoRawFd, OwnedFd},
    ptr,
};

use ibvrs_abi::kernel::dma_heap::*;
use ibvrs_core::{Doing, Errno};

use crate::args::{Handle, In, Live, Out};

const HEAP: &str = "/dev/dma_heap/system_cc_shared";

pub extern "C" fn ibv_dmabuf_heap_cc_shared_init() -> *mut File {
    call!(ibv_dmabuf_heap_cc_shared_init()).or_null(|| {
        let heap = File::options().read(true).write(true).open(HEAP);
        // SAFETY: C sees no field of it.
        Ok(unsafe { Live::leak(Box::new(heap.doing(format_args!("open {HEAP}"))?)) })
    })
}

/// # Safety
///
/// The heap is not used again.
pub unsafe extern "C" fn ibv_dmabuf_heap_destroy(heap: Handle<File>) {
    call!(ibv_dmabuf_heap_destroy(heap))
        // SAFETY: it was leaked as itself, and the caller gives it up.
        .or_nothing(|| heap.get().map(|heap| drop(unsafe { heap.reclaim::<File>() })));
}

pub extern "C" fn ibv_dmabuf_heap_alloc(
    heap: In<'_, File>,
    size: usize,
    fd: Out<'_, c_int>,
) -> *mut c_void {
    call!(ibv_dmabuf_heap_alloc(size)).or_else(
        |_| ptr::null_mut(),
        || {
            let (heap, place) = (heap.get()?.as_raw_fd(), fd.get()?);
            let fd_flags = libc::O_RDWR | libc::O_CLOEXEC;
            let mut request =
                dma_heap_allocation_data { len: size as u64, fd_flags, ..Default::default() };
            // SAFETY: the request is the one of this ioctl, which gives a new descriptor. The mapping
            // is new too.
            unsafe {
                Errno::result(libc::ioctl(heap, DMA_HEAP_IOCTL_ALLOC as _, &raw mut request))
                    .doing(format_args!("allocate {size} bytes from {HEAP}"))?;
                let (buffer, access) =
                    (OwnedFd::from_raw_fd(request.fd), libc::PROT_READ | libc::PROT_WRITE);
                let start =
                    libc::mmap(ptr::null_mut(), size, access, libc::MAP_SHARED, request.fd, 0);
                let start = Errno::result(start).doing("map the buffer")?;
                place.write(buffer.into_raw_fd());
                Ok(start)
            }
        },
    )
}

/// # Safety
///
/// The arguments are those of one allocation, which is not used again.
pub unsafe extern "C" fn ibv_dmabuf_heap_free(start: *mut c_void, size: usize, fd: c_int) {
    // SAFETY: `ibv_dmabuf_heap_alloc` made the descriptor and the mapping, and both are given up.
    call!(ibv_dmabuf_heap_free(start, size, fd)).or_nothing(|| unsafe {
        drop(OwnedFd::from_raw_fd(fd));
        Errno::result(libc::munmap(start, size)).map(drop).doing("unmap the buffer")
    });
}
