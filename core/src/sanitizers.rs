//! Keeping the sanitizers of a program from blaming it for what they cannot see of ours.

#![allow(unsafe_code)]

use std::{
    ffi::{c_char, c_int, c_void},
    mem::transmute,
    ptr::NonNull,
    sync::LazyLock,
};

use crate::glibc::find;

/// Tells LeakSanitizer that a value which is in no heap, stack or static holds pointers.
pub fn declare_root<T>(value: &'static T) {
    type Register<T> = unsafe extern "C" fn(*const T, usize);

    if let Some(address) = find(c"__lsan_register_root_region") {
        // SAFETY: that is the function's signature, and the value stays where it is.
        unsafe { transmute::<NonNull<c_void>, Register<T>>(address)(value, size_of::<T>()) };
    }
}

/// Takes the name of a file, and a line.
type Annotation = unsafe extern "C" fn(*const c_char, c_int);

/// ThreadSanitizer's two, which begin and end the ignoring of a thread. A thread of the program's looks
/// them up, since it may have the loader's lock, and the loader may log that to one of its descriptors.
pub static ANNOTATIONS: LazyLock<Option<(Annotation, Annotation)>> = LazyLock::new(|| {
    // SAFETY: that is the signature of both.
    let find = |name| Some(unsafe { transmute::<NonNull<c_void>, Annotation>(find(name)?) });
    find(c"AnnotateIgnoreWritesBegin").zip(find(c"AnnotateIgnoreWritesEnd"))
});

/// While this lasts, ThreadSanitizer ignores the calling thread. It sees our `malloc` and `free` but not
/// our locks, and would report them as races.
pub struct Unwatched(());

impl Unwatched {
    pub fn begin() -> Self {
        // SAFETY: the name is a C string.
        ANNOTATIONS.inspect(|(begin, _)| unsafe { begin(c"".as_ptr(), 0) });
        Self(())
    }
}

impl Drop for Unwatched {
    fn drop(&mut self) {
        // SAFETY: the name is a C string.
        ANNOTATIONS.inspect(|(_, end)| unsafe { end(c"".as_ptr(), 0) });
    }
}
