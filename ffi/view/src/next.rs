//! Hiding a function of the C library, and calling it.

use std::{
    ffi::{c_int, c_void},
    ptr,
    sync::atomic::{AtomicPtr, Ordering::Relaxed},
};

/// The definition of a function that ours hides: the C library's, or a later preload's.
pub struct Next {
    /// It ends with a NUL.
    name: &'static str,
    address: AtomicPtr<c_void>,
}

impl Next {
    pub const fn new(name: &'static str) -> Self {
        Self { name, address: AtomicPtr::new(ptr::null_mut()) }
    }

    /// Takes no lock of its own, since threads that race find the same address.
    pub fn find(&self) -> *mut c_void {
        let mut address = self.address.load(Relaxed);
        if address.is_null() {
            // SAFETY: the name is a C string. A failure must not be left for the program's `dlerror`.
            unsafe {
                address = libc::dlsym(libc::RTLD_NEXT, self.name.as_ptr().cast());
                address.is_null().then(|| libc::dlerror());
            }
            self.address.store(address, Relaxed);
        }
        address
    }
}

/// The result of a function that fails.
pub trait Failure: Sized {
    const VALUE: Self;

    fn with(errno: c_int) -> Self {
        // SAFETY: `errno` is this thread's.
        unsafe { *libc::__errno_location() = errno };
        Self::VALUE
    }
}

impl Failure for c_int {
    const VALUE: Self = -1;
}

impl Failure for isize {
    const VALUE: Self = -1;
}

impl Failure for *mut c_void {
    const VALUE: Self = ptr::null_mut();
}

/// Defines a function whose body can call the one that it hides. A thread may be cancelled in that, so the
/// body owns nothing that needs dropping.
macro_rules! interpose {
    ($name:ident($($argument:ident: $type:ty),*) -> $result:ty, |$next:ident| $body:expr) => {
        #[doc = concat!("The C library's `", stringify!($name), "`, which also knows our devices.")]
        ///
        /// # Safety
        ///
        /// As for the C library's.
        #[unsafe(no_mangle)]
        pub unsafe extern "C-unwind" fn $name($($argument: $type),*) -> $result {
            type Function = unsafe extern "C-unwind" fn($($type),*) -> $result;
            static NEXT: next::Next = next::Next::new(concat!(stringify!($name), "\0"));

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

            // SAFETY: the address is null, or that of a function with this signature. It gets the caller's
            // arguments, or another path.
            unsafe {
                match std::mem::transmute::<*mut c_void, Option<Function>>(NEXT.find()) {
                    Some($next) => $body,
                    None => next::Failure::with(libc::ENOSYS),
                }
            }
        }
    };
}
