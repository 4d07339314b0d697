//! Access to sysfs, which librdmacm and rdma-core's tools call.

use std::{
    ffi::{CStr, CString, OsStr, c_char, c_int},
    fs::File,
    io::Read,
    os::unix::ffi::OsStrExt,
    sync::LazyLock,
};

use ibvrs_core::{Doing, Errno, Error, Result};
use ibvrs_devices::sysfs_root;

pub extern "C" fn ibv_get_sysfs_path() -> *const c_char {
    // The path came from the environment or is a literal, so it holds no NUL.
    static PATH: LazyLock<CString> =
        LazyLock::new(|| CString::new(sysfs_root().as_os_str().as_bytes()).unwrap_or_default());
    PATH.as_ptr()
}

/// Reads a file into `buffer` as a C string without its newline, and returns its length.
///
/// # Safety
///
/// `folder` and `file` are NULL or C strings, and `buffer` is NULL or has room for `size` bytes.
pub unsafe extern "C" fn ibv_read_sysfs_file(
    folder: *const c_char,
    file: *const c_char,
    buffer: *mut u8,
    size: usize,
) -> c_int {
    // SAFETY: this function's contract makes each NULL or a C string.
    let [folder, file] =
        [folder, file].map(|text| (!text.is_null()).then(|| unsafe { CStr::from_ptr(text) }));
    call!(ibv_read_sysfs_file(folder, file, size)).or_negative(|| {
        let (folder, file) = folder.zip(file).ok_or(Error::invalid("a name is NULL"))?;
        // SAFETY: this function's contract gives `buffer` room for `size` bytes.
        unsafe { read_into(folder.to_bytes(), file.to_bytes(), buffer, size) }
    })
}

/// The body of [`ibv_read_sysfs_file`].
///
/// # Safety
///
/// As for [`give_text`].
pub unsafe fn read_into(folder: &[u8], file: &[u8], buffer: *mut u8, size: usize) -> Result<c_int> {
    // A device outside the kernel has no folder, and nothing is to be read from the root.
    if folder.is_empty() {
        return Err(Error::new(Errno::ENOENT, "the device has no folder in sysfs"));
    }
    let path = [folder, file].join(&b'/');
    let (path, mut text) = (OsStr::from_bytes(&path), Vec::new());
    File::open(path)
        .and_then(|file| file.take(size as u64).read_to_end(&mut text))
        .doing(format_args!("read {}", path.display()))?;
    text.pop_if(|last| *last == b'\n');
    // SAFETY: `give_text` asks for the same room that this function's contract does.
    unsafe { give_text(&text, buffer, size) }
}

/// Writes `text` with a terminator, and returns its length.
///
/// # Safety
///
/// `buffer` is NULL or has room for `size` bytes.
pub(super) unsafe fn give_text(text: &[u8], buffer: *mut u8, size: usize) -> Result<c_int> {
    if buffer.is_null() {
        return Err(Error::invalid("the buffer is NULL"));
    }
    if text.len() >= size {
        return Err(Error::new(Errno::EOVERFLOW, format!("the text does not fit in {size} bytes")));
    }
    // SAFETY: the text and its terminator fit in the caller's `size` bytes.
    unsafe {
        buffer.copy_from_nonoverlapping(text.as_ptr(), text.len());
        buffer.add(text.len()).write(0);
    }
    Ok(text.len() as c_int)
}
