//! Asking our libibverbs, which `ibvrs run` preloads beside this library.

use std::{
    ffi::{CStr, c_char, c_int, c_void},
    mem::transmute,
};

type Question = unsafe extern "C" fn(*const c_char, *mut u8, usize) -> c_int;

/// Longer than any answer.
pub type Text = [u8; 128];

/// Has one of its functions answer into `text`, with a terminator. Returns the length, or `None` with `errno` set.
///
/// # Safety
///
/// `about` is a C string, and the function, if there is one of that name, is a [`Question`].
pub unsafe fn ask(function: &CStr, about: *const c_char, text: &mut Text) -> Option<usize> {
    // SAFETY: by this function's contract. A failure must not be left for the program's `dlerror`.
    unsafe {
        let found = libc::dlsym(libc::RTLD_DEFAULT, function.as_ptr());
        let Some(question) = transmute::<*mut c_void, Option<Question>>(found) else {
            libc::dlerror();
            *libc::__errno_location() = libc::ENODEV;
            return None;
        };
        question(about, text.as_mut_ptr(), text.len()).try_into().ok()
    }
}
