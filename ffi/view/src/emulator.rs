//! What a process does for the emulator of `ibvrs run --emulate`, which hears of its commands through a
//! seccomp filter.

use std::{
    ffi::{c_int, c_ulong},
    mem, ptr,
};

use crate::paths::{Place, Setting};

/// The emulator's process id.
pub static PROCESS: Setting = Setting::new(c"IBVRS_EMULATOR");

/// The filter passes on the calls of these descriptors.
const DESCRIPTORS: std::ops::Range<c_int> = 896..1024;
const RDMA_VERBS_IOCTL: c_ulong = 0xc018_1b01;

/// A file of `/dev/infiniband` has been opened.
pub fn adopt(fd: c_int, node: Place) -> c_int {
    let emulator = PROCESS.get().and_then(|id| id.to_str().ok()?.parse::<c_ulong>().ok());
    let Some(emulator) = emulator.filter(|_| fd >= 0) else { return fd };
    // SAFETY: the descriptor is the one just opened, and no call takes a pointer.
    unsafe {
        // Under Yama only a process's ancestors may reach its memory, unless it names another.
        libc::prctl(libc::PR_SET_PTRACER, emulator);
        // Both nodes lead to one device, so this is how the emulator tells them apart.
        if node == Place::ConnectionManager {
            libc::fcntl(fd, libc::F_SETFL, libc::fcntl(fd, libc::F_GETFL) | libc::O_APPEND);
        }
        let is_inherited = libc::fcntl(fd, libc::F_GETFD) & libc::FD_CLOEXEC == 0;
        match libc::fcntl(
            fd,
            if is_inherited { libc::F_DUPFD } else { libc::F_DUPFD_CLOEXEC },
            DESCRIPTORS.start,
        ) {
            // The ioctl works on any descriptor.
            ..0 => fd,
            moved => {
                libc::close(fd);
                moved
            }
        }
    }
}

/// The kernel's commands are not interrupted by signals, and one that waits for the emulator would be.
pub fn uninterrupted(request: c_ulong, ioctl: impl FnOnce() -> c_int) -> c_int {
    if request & c_ulong::from(u32::MAX) != RDMA_VERBS_IOCTL || PROCESS.get().is_none() {
        return ioctl();
    }
    // SAFETY: the calls get sets that they have filled in, and leave `errno` alone.
    unsafe {
        let (mut all, mut before) = mem::zeroed();
        libc::sigfillset(&raw mut all);
        libc::sigdelset(&raw mut all, libc::SIGSYS);
        libc::pthread_sigmask(libc::SIG_BLOCK, &raw const all, &raw mut before);
        let result = ioctl();
        libc::pthread_sigmask(libc::SIG_SETMASK, &raw const before, ptr::null_mut());
        result
    }
}

/// The emulator answers `ENOMSG` to a request for an event of the connection manager, if it has none. Reading
/// the channel then waits, or fails, or is interrupted or cancelled, as the kernel's command would be.
pub fn waiting_for_events(fd: c_int, write: impl Fn() -> isize) -> isize {
    loop {
        let (result, mut byte) = (write(), 0u8);
        // SAFETY: `errno` is this thread's, and there is room for the byte.
        unsafe {
            if result >= 0
                || !DESCRIPTORS.contains(&fd)
                || *libc::__errno_location() != libc::ENOMSG
            {
                return result;
            }
            if libc::read(fd, (&raw mut byte).cast(), 1) != 1 {
                return -1;
            }
        }
    }
}
