//! What the preload of `ibvrs run` asks about shm0's hosts. It has none of that knowledge itself.

use std::ffi::{CStr, c_char, c_int};

use ibvrs_core::{Errno, Error};
use ibvrs_shm::Host;

use super::sysfs::give_text;
use crate::call::{Call, already_explained};

/// Gives the text of a file such as `shm0/ports/1/state`, and returns its length or -1.
///
/// # Safety
///
/// `file` is a C string, and `text` has room for `size` bytes.
pub unsafe extern "C" fn ibvrs_read_attribute(
    file: *const c_char,
    text: *mut u8,
    size: usize,
) -> c_int {
    // SAFETY: this function's contract makes `file` a C string.
    let file = unsafe { CStr::from_ptr(file) }.to_string_lossy();
    Call("reading sysfs").or_negative(|| {
        let (device, file) = file.split_once('/').unwrap_or_default();
        let adapter = Host::from_env()?.adapters()?.into_iter().find(|it| it.name() == device);
        let adapter = adapter
            .ok_or_else(|| Error::new(Errno::ENODEV, format!("the host has no {device}")))?;
        // Programs read the holes of a table as a matter of course.
        let found = adapter.read(file).map_err(|error| already_explained(error.errno()))?;
        // SAFETY: this function's contract gives `text` room for `size` bytes.
        unsafe { give_text(found.as_bytes(), text, size) }
    })
}

/// Gives the address of the host of this name, and returns its length, or 0 if there is no such host.
///
/// # Safety
///
/// As for [`ibvrs_read_attribute`].
pub unsafe extern "C" fn ibvrs_resolve_host(
    name: *const c_char,
    text: *mut u8,
    size: usize,
) -> c_int {
    // SAFETY: this function's contract makes `name` a C string.
    let name = unsafe { CStr::from_ptr(name) }.to_string_lossy();
    Call("looking up a host").or_negative(|| {
        let address = Host::from_env().ok().and_then(|host| host.resolve(&name));
        let address = address.map(|it| it.to_string()).unwrap_or_default();
        // SAFETY: this function's contract gives `text` room for `size` bytes.
        unsafe { give_text(address.as_bytes(), text, size) }
    })
}
