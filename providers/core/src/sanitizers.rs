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

/// ThreadSanitizer's. The thread that starts another finds them, since it may have the loader's lock.
#[derive(Clone, Copy)]
pub struct Annotations(Option<(Annotation, Annotation)>);

impl Annotations {
    pub fn find() -> Self {
        // Once, and so by a thread of the program's: the loader may log this to one of its descriptors.
        static FOUND: LazyLock<Annotations> = LazyLock::new(|| {
            // SAFETY: that is the signature of both.
            let find =
                |name| Some(unsafe { transmute::<NonNull<c_void>, Annotation>(find(name)?) });
            Annotations(find(c"AnnotateIgnoreWritesBegin").zip(find(c"AnnotateIgnoreWritesEnd")))
        });
        *FOUND
    }
}

/// While this lasts, ThreadSanitizer ignores the calling thread. It sees our `malloc` and `free` but not
/// our locks, and would report them as races.
pub struct Unwatched(Annotations);

impl Unwatched {
    pub fn begin(annotations: Annotations) -> Self {
        // SAFETY: the name is a C string.
        annotations.0.inspect(|(begin, _)| unsafe { begin(c"".as_ptr(), 0) });
        Self(annotations)
    }
}

impl Drop for Unwatched {
    fn drop(&mut self) {
        // SAFETY: the name is a C string.
        self.0.0.inspect(|(_, end)| unsafe { end(c"".as_ptr(), 0) });
    }
}
