//! Which paths lead elsewhere.
//!
//! `IBVRS_VIEW` names a folder that stands in for the root. The RDMA folders of `/sys/class` and `/dev` are
//! those below it, and so is each of their entries that the machine does not have. An emulator hides the
//! machine's own.
//!
//! `/dev/infiniband/shmN` is `/dev/null` even without a view. UCX passes over a device unless it finds a
//! character device of its name that it may read and write, and never opens that.

use std::{
    ffi::{CStr, c_char, c_int},
    mem::MaybeUninit,
    ptr,
    sync::atomic::{AtomicPtr, Ordering::Relaxed},
};

use crate::{emulator, next::Failure};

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

pub static VIEW: Setting = Setting::new(c"IBVRS_VIEW");

#[used]
#[unsafe(link_section = ".init_array")]
static AT_LOADING: extern "C" fn() = {
    extern "C" fn read_settings() {
        let _ = (VIEW.get(), crate::names::HOST.get(), emulator::PROCESS.get());
    }
    read_settings
};

/// What a path may lead to.
#[derive(Clone, Copy, PartialEq)]
pub enum Place {
    Elsewhere,
    /// It is relative, or has come from resolving a path of the view.
    Unknown,
    Sysfs,
    Verbs,
    ConnectionManager,
}

/// Calls `body` with the path that stands for this one.
///
/// # Safety
///
/// `path` is NULL or a C string.
pub unsafe fn translated<T: Failure>(
    path: *const c_char,
    body: impl FnOnce(*const c_char, Place) -> T,
) -> T {
    // SAFETY: by this function's contract.
    let bytes = if path.is_null() { &[] } else { unsafe { CStr::from_ptr(path) }.to_bytes() };
    let view = VIEW.get().map(CStr::to_bytes);
    let mut names =
        bytes.split(|&byte| byte == b'/').filter(|name| !name.is_empty() && name != b".");
    let (place, entry) = match [(); 4].map(|()| names.next().filter(|_| bytes.starts_with(b"/"))) {
        [Some(b"dev"), Some(b"infiniband"), Some([b's', b'h', b'm', b'0'..=b'7']), None] => {
            return body(c"/dev/null".as_ptr(), Place::Elsewhere);
        }
        [Some(b"dev"), Some(b"infiniband"), entry @ Some(b"rdma_cm"), _] => {
            (Place::ConnectionManager, entry)
        }
        [Some(b"dev"), Some(b"infiniband"), entry, _] => (Place::Verbs, entry),
        [Some(b"sys"), Some(b"class"), Some(b"infiniband" | b"infiniband_verbs"), entry] => {
            (Place::Sysfs, entry)
        }
        [Some(b"sys"), Some(b"class"), entry @ Some(class), _]
            if class.starts_with(b"infiniband") =>
        {
            (Place::Sysfs, entry)
        }
        [Some(b"sys"), Some(b"devices"), Some(b"platform"), Some(device)]
            if device.starts_with(b"ibvrs-shm") =>
        {
            (Place::Sysfs, None)
        }
        _ if view.is_some_and(|view| bytes.starts_with(view) || !bytes.starts_with(b"/")) => {
            return body(path, Place::Unknown);
        }
        _ => return body(path, Place::Elsewhere),
    };
    let entry =
        entry.map(|entry| &bytes[..entry.as_ptr_range().end.addr() - bytes.as_ptr().addr()]);
    let is_hidden = || emulator::PROCESS.get().is_some() || !entry.is_some_and(exists);
    // A process that has changed its user or its root may no longer reach the view.
    match view.filter(|view| is_hidden() && exists(view)) {
        Some(view) => joined(view, bytes, |path| body(path, place)),
        None => body(path, Place::Elsewhere),
    }
}

fn exists(path: &[u8]) -> bool {
    let mut status = MaybeUninit::<libc::stat>::uninit();
    // SAFETY: the path is a C string, there is room for a `stat`, and `errno` is this thread's.
    unsafe {
        let errno = *libc::__errno_location();
        let found = joined(b"", path, |path| {
            libc::syscall(libc::SYS_newfstatat, libc::AT_FDCWD, path, status.as_mut_ptr(), 0)
                as c_int
        });
        *libc::__errno_location() = errno;
        found == 0
    }
}

/// This is apart so that other paths need no room on the stack.
#[inline(never)]
fn joined<T: Failure>(folder: &[u8], path: &[u8], body: impl FnOnce(*const c_char) -> T) -> T {
    let mut whole = [0u8; libc::PATH_MAX as usize];
    if folder.len() + path.len() >= whole.len() {
        return T::with(libc::ENAMETOOLONG);
    }
    std::iter::zip(&mut whole, folder.iter().chain(path)).for_each(|(to, from)| *to = *from);
    body(whole.as_ptr().cast())
}
