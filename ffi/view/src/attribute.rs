//! Files of the view whose text is made when they are opened, as sysfs's is.
//!
//! Such a file is a placeholder that holds its own name, and has a mode that no other file has a use for.
//! It is recognised once it is open, so it does not matter by which link, working folder or descriptor of
//! a folder the program came to it. Its descriptor is then replaced by one for the text.

use std::{ffi::c_int, mem::MaybeUninit};

use crate::library::{Text, ask};

const MODE: libc::mode_t = libc::S_IFREG | libc::S_ISVTX | 0o444;
const START: &[u8] = b"ibvrs attribute ";

/// Makes a descriptor that has just been opened give the text of now, if it is a placeholder's. Returns
/// `false`, with `errno` set, if there is no text.
///
/// The calls are bare, since this may be a thread whose descriptors other preloads do not know.
pub fn refresh(fd: c_int) -> bool {
    let (mut status, mut name): (_, Text) = (MaybeUninit::<libc::stat>::zeroed(), [0; _]);
    // SAFETY: each call gets room of the size that it is told, any bytes are a `stat`, and the last byte
    // of `name` stays its terminator. The only descriptor that is closed is the one made here.
    unsafe {
        let errno = *libc::__errno_location();
        libc::syscall(libc::SYS_fstat, fd, status.as_mut_ptr());
        if status.assume_init().st_mode == MODE {
            libc::syscall(libc::SYS_pread64, fd, name.as_mut_ptr(), name.len() - 1, 0);
        }
        if let Some(name) = name.strip_prefix(START) {
            let mut text = [0; _];
            let Some(length) = ask(c"ibvrs_read_attribute", name.as_ptr().cast(), &mut text) else {
                return false;
            };
            text[length] = b'\n';
            let made = libc::memfd_create(c"sysfs".as_ptr(), libc::MFD_CLOEXEC);
            let is_inherited = libc::syscall(libc::SYS_fcntl, fd, libc::F_GETFD) == 0;
            let is_done = made >= 0
                && libc::syscall(libc::SYS_pwrite64, made, text.as_ptr(), length + 1, 0) > 0
                && libc::syscall(
                    libc::SYS_dup3,
                    made,
                    fd,
                    if is_inherited { 0 } else { libc::O_CLOEXEC },
                ) >= 0;
            (made >= 0).then(|| libc::syscall(libc::SYS_close, made));
            if !is_done {
                return false;
            }
        }
        *libc::__errno_location() = errno;
    }
    true
}
