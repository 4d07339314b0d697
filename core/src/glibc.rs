//! What glibc knows about threads.
//!
//! What it has no public call for is looked up by name, so the libraries load on a C library that lacks it.

#![allow(unsafe_code)]

use std::{
    ffi::{CStr, c_void},
    io,
    mem::{MaybeUninit, transmute},
    ptr::NonNull,
    sync::{
        LazyLock,
        atomic::{AtomicU32, Ordering::SeqCst},
    },
};

use nix::libc;

pub fn find(name: &CStr) -> Option<NonNull<c_void>> {
    // SAFETY: the name is a C string.
    NonNull::new(unsafe { libc::dlsym(libc::RTLD_DEFAULT, name.as_ptr()) })
}

/// How much of a new thread's stack the C library may take. The program's thread-local variables are
/// there, and they can be of any size.
pub static STACK_OVERHEAD: LazyLock<usize> = LazyLock::new(|| {
    type Minimum = unsafe extern "C" fn(*const libc::pthread_attr_t) -> usize;

    let Some(address) = find(c"__pthread_get_minstack") else { return 0 };
    let mut attributes = MaybeUninit::uninit();
    // SAFETY: that is the function's signature, as Rust's own runtime calls it. Default attributes
    // own nothing, and making them cannot fail.
    unsafe {
        libc::pthread_attr_init(attributes.as_mut_ptr());
        transmute::<NonNull<c_void>, Minimum>(address)(attributes.as_ptr())
    }
});

/// glibc's count of running threads, which it exports for debuggers since 2.34. A thread that ends
/// takes one off, and calls `exit(0)` if that leaves none.
///
/// Leaving our threads out of it makes the program's last thread do that, at once and with its own
/// descriptors and signal mask. Watching for that moment instead would need `/proc`, and polling.
static RUNNING: LazyLock<Option<&AtomicU32>> = LazyLock::new(|| {
    // SAFETY: it is an `unsigned int` of the C library's, which changes it only atomically.
    find(c"__nptl_nthreads").map(|address| unsafe { address.cast().as_ref() })
});

/// Starts a thread that does not keep the process alive. The thread waits until this has returned,
/// and drops a [`CountedAgain`] as it ends.
pub fn start_uncounted<T>(start: impl FnOnce() -> io::Result<T>) -> io::Result<T> {
    let Some(running) = *RUNNING else { return start() };
    let is_exiting = running.load(SeqCst) == 0;
    let thread = start()?;
    if running.fetch_sub(1, SeqCst) == 1 && !is_exiting {
        // The caller is one of our threads, and the program's last one ended while the new one counted.
        std::process::exit(0);
    }
    Ok(thread)
}

/// Dropping it makes up for the one that glibc takes off when this thread ends.
pub struct CountedAgain;

impl Drop for CountedAgain {
    fn drop(&mut self) {
        // At zero `exit` is running, and one of its handlers is closing a device. The count must not
        // fall to zero again, or this thread would call `exit` too.
        let add = |count| Some(if count == 0 { 2 } else { count + 1 });
        RUNNING.inspect(|running| _ = running.fetch_update(SeqCst, SeqCst, add));
    }
}

/// Takes the calling thread's stack out of the program's `mlockall`. An ordinary user may lock 8 MiB in all.
pub fn unlock_stack() {
    let (mut attributes, mut start, mut size) = (MaybeUninit::uninit(), std::ptr::null_mut(), 0);
    // SAFETY: the attributes are used only once they are filled, and unlocking changes no byte.
    unsafe {
        if libc::pthread_getattr_np(libc::pthread_self(), attributes.as_mut_ptr()) == 0 {
            libc::pthread_attr_getstack(attributes.as_ptr(), &raw mut start, &raw mut size);
            libc::pthread_attr_destroy(attributes.as_mut_ptr());
            libc::munlock(start, size);
        }
    }
}
