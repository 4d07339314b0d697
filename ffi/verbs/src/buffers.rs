//! The buffers of `ibv_alloc_buf` whose memory the library owns.

#![allow(unsafe_code)]

use std::{collections::BTreeMap, ffi::c_void, sync::Mutex};

use ibvrs_abi::{private::ibv_buf, verbs::ibv_pd};
use ibvrs_core::lock;

use crate::args::Live;

/// What owns each buffer's pages, by the address of its `ibv_buf`. Finding it here and not through
/// the PD lets a buffer be freed after its PD.
static PAGES: Mutex<BTreeMap<usize, Box<dyn Send>>> = Mutex::new(BTreeMap::new());

/// Makes a buffer of the memory at `addr`, which `pages` frees when it is dropped.
pub fn keep(
    pd: Live<ibv_pd>,
    (addr, size): (*mut c_void, usize),
    pages: impl Send + 'static,
) -> *mut ibv_buf {
    let buffer = Box::into_raw(Box::new(ibv_buf { addr, size, pd: pd.as_ptr(), dmabuf_fd: -1 }));
    lock(&PAGES).insert(buffer.addr(), Box::new(pages));
    buffer
}

/// Frees the buffer if [`keep`] made it, and says whether it did.
///
/// # Safety
///
/// Such a buffer and its memory are not used again.
pub unsafe fn free(buffer: Live<ibv_buf>) -> bool {
    let pages = lock(&PAGES).remove(&buffer.as_ptr().addr());
    // SAFETY: only `keep` adds to the map, and it leaked the buffer as this type.
    pages.map(|_| drop(unsafe { buffer.reclaim::<ibv_buf>() })).is_some()
}
