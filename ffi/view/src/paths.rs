//! Which paths lead elsewhere.
//!
//! - With `IBVRS_VIEW`, the RDMA folders of `/sys/class` and `/dev` are those below that folder.
//! - shm0's node is `/dev/null`. UCX passes over a device unless it finds a character device of its name
//!   that it may read and write, and never opens that.

use std::{
    ffi::{CStr, c_char},
    ptr,
    sync::atomic::{AtomicPtr, Ordering::Relaxed},
};

use crate::next::Failure;

/// A variable, as it was when the library was loaded. A program may clear its environment later.
pub struct Setting(&'static CStr, AtomicPtr<c_char>);

impl Setting {
    pub const fn new(name: &'static CStr) -> Self {
        Self(name, AtomicPtr::new(ptr::null_mut()))
    }

    pub fn get(&self) -> Option<&'static CStr> {
        // SAFETY: the name is a C string, and the strings that a process starts with are never freed.
        unsafe {
            if self.1.load(Relaxed).is_null() {
                let value = libc::getenv(self.0.as_ptr());
                self.1
                    .store(if value.is_null() { c"".as_ptr().cast_mut() } else { value }, Relaxed);
            }
            Some(CStr::from_ptr(self.1.load(Relaxed))).filter(|value| !value.is_empty())
        }
    }
}

static VIEW: Setting = Setting::new(c"IBVRS_VIEW");

#[used]
#[unsafe(link_section = ".init_array")]
static AT_LOADING: extern "C" fn() = {
    extern "C" fn read_settings() {
        let _ = (VIEW.get(), crate::emulator::PROCESS.get());
    }
    read_settings
};

/// A file of the emulator's in `/dev/infiniband`.
#[derive(Clone, Copy, PartialEq)]
pub enum Node {
    Verbs,
    ConnectionManager,
}

/// Calls `body` with the path that stands for this one, and with the node that it is, if it is one.
///
/// # Safety
///
/// `path` is NULL or a C string.
pub unsafe fn translated<T: Failure>(
    path: *const c_char,
    body: impl FnOnce(*const c_char, Option<Node>) -> T,
) -> T {
    // SAFETY: by this function's contract.
    let bytes = if path.is_null() { &[] } else { unsafe { CStr::from_ptr(path) }.to_bytes() };
    let mut names =
        bytes.split(|&byte| byte == b'/').filter(|name| !name.is_empty() && name != b".");
    let node = match [(); 3].map(|()| names.next().filter(|_| bytes.starts_with(b"/"))) {
        [Some(b"dev"), Some(b"infiniband"), Some(b"shm0")] if names.next().is_none() => {
            return body(c"/dev/null".as_ptr(), None);
        }
        [Some(b"dev"), Some(b"infiniband"), Some(b"rdma_cm")] => Some(Node::ConnectionManager),
        [Some(b"dev"), Some(b"infiniband"), _] => Some(Node::Verbs),
        [Some(b"sys"), Some(b"class"), Some(class)] if class.starts_with(b"infiniband") => None,
        _ => return body(path, None),
    };
    match VIEW.get() {
        Some(view) => below(view.to_bytes(), bytes, |path| body(path, node)),
        None => body(path, None),
    }
}

/// This is apart so that other paths need no room on the stack.
#[inline(never)]
fn below<T: Failure>(folder: &[u8], path: &[u8], body: impl FnOnce(*const c_char) -> T) -> T {
    let mut whole = [0u8; libc::PATH_MAX as usize];
    if folder.len() + path.len() >= whole.len() {
        return T::with(libc::ENAMETOOLONG);
    }
    std::iter::zip(&mut whole, folder.iter().chain(path)).for_each(|(to, from)| *to = *from);
    body(whole.as_ptr().cast())
}
