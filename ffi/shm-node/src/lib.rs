//! A library that `ibvrs run` preloads, so that shm0 seems to have a device node.
//!
//! UCX passes over a device unless `stat` and `access` find a readable and writable character
//! device of its name in `/dev/infiniband`. It never opens that, and only root could make one. So
//! where those calls find nothing at shm0's path, they answer for `/dev/null` instead.

#![allow(unsafe_code, reason = "the whole crate stands in for functions of the C library")]

use std::{
    ffi::{CStr, c_char, c_int, c_void},
    io, mem, ptr,
    sync::atomic::{AtomicPtr, Ordering::Relaxed},
};

const NODE: &CStr = c"/dev/infiniband/shm0";
const STAND_IN: &CStr = c"/dev/null";

/// The definition of a function that ours hides: the C library's, or a later preload's.
struct Next {
    name: &'static CStr,
    address: AtomicPtr<c_void>,
}

impl Next {
    /// Takes no lock of its own, since threads that race find the same address.
    fn find(&self) -> *mut c_void {
        let mut address = self.address.load(Relaxed);
        if address.is_null() {
            // SAFETY: the name is a C string.
            address = unsafe { libc::dlsym(libc::RTLD_NEXT, self.name.as_ptr()) };
            self.address.store(address, Relaxed);
        }
        address
    }
}

/// Asks about `path`, and about the stand-in if that was the missing node.
///
/// # Safety
///
/// `ask` must give `ENOENT` only for a C string, as a system call does.
unsafe fn look_up(path: *const c_char, ask: impl Fn(*const c_char) -> c_int) -> c_int {
    let answer = ask(path);
    let missing = answer != 0 && io::Error::last_os_error().raw_os_error() == Some(libc::ENOENT);
    // SAFETY: the kernel has read the string. A bad pointer would have given `EFAULT`.
    if missing && unsafe { CStr::from_ptr(path) } == NODE { ask(STAND_IN.as_ptr()) } else { answer }
}

/// Defines each function in terms of the one that it hides. `$path` names its path argument.
macro_rules! interpose {
    ($($name:ident $symbol:literal ($($argument:ident: $type:ty),*) at $path:ident;)*) => {$(
        #[doc = concat!("The C library's `", stringify!($name), "`, which also knows the node.")]
        ///
        /// # Safety
        ///
        /// As for the C library's.
        #[unsafe(no_mangle)]
        pub unsafe extern "C" fn $name($($argument: $type),*) -> c_int {
            type Function = unsafe extern "C" fn($($type),*) -> c_int;
            static NEXT: Next = Next { name: $symbol, address: AtomicPtr::new(ptr::null_mut()) };

            // A signal handler may call this function but not `dlsym`, so that runs at loading.
            // Only the constructors of other libraries can come sooner.
            #[used]
            #[unsafe(link_section = ".init_array")]
            static AT_LOADING: extern "C" fn() = {
                extern "C" fn find() {
                    NEXT.find();
                }
                find
            };

            // SAFETY: the address is null, or that of a function with this signature.
            let next = unsafe { mem::transmute::<*mut c_void, Option<Function>>(NEXT.find()) };
            let Some(next) = next else {
                // SAFETY: `errno` is this thread's.
                unsafe { *libc::__errno_location() = libc::ENOSYS };
                return -1;
            };
            // SAFETY: `next` makes a system call, with the caller's arguments or another path.
            unsafe { look_up($path, |$path| next($($argument),*)) }
        }
    )*};
}

interpose! {
    access c"access" (path: *const c_char, mode: c_int) at path;
    stat c"stat" (path: *const c_char, status: *mut libc::stat) at path;
    stat64 c"stat64" (path: *const c_char, status: *mut libc::stat64) at path;
    // What programs call that were built on glibc before 2.33, as conda's are.
    __xstat c"__xstat" (version: c_int, path: *const c_char, status: *mut libc::stat) at path;
    __xstat64 c"__xstat64" (version: c_int, path: *const c_char, status: *mut libc::stat64) at path;
}
