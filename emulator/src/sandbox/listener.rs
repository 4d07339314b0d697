//! The helper's end of the filter.

use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd};

use ibvrs_core::Errno;
use libc::{seccomp_notif, seccomp_notif_addfd, seccomp_notif_resp};

use crate::process::Thread;

const RECV: libc::Ioctl = libc::_IOWR::<seccomp_notif>(b'!' as u32, 0);
const SEND: libc::Ioctl = libc::_IOWR::<seccomp_notif_resp>(b'!' as u32, 1);
const ID_VALID: libc::Ioctl = libc::_IOW::<u64>(b'!' as u32, 2);
const ADDFD: libc::Ioctl = libc::_IOW::<seccomp_notif_addfd>(b'!' as u32, 3);

/// It is readable while a call waits, and hangs up when the last filtered process has ended.
pub struct Listener(pub(super) OwnedFd);

/// What a thread has asked of one of its descriptors.
#[derive(Clone, Copy)]
pub enum SystemCall {
    Ioctl {
        address: u64,
    },
    Write {
        address: u64,
        length: u64,
    },
    Mmap {
        offset: u64,
        length: u64,
    },
    /// With the place for a `statx`, or else for a `stat`.
    Status {
        address: u64,
        is_extended: bool,
    },
}

/// What such a call says of a file.
pub fn status(file: BorrowedFd<'_>, is_extended: bool) -> Result<Vec<u8>, Errno> {
    let mut bytes =
        vec![0u8; if is_extended { size_of::<libc::statx>() } else { size_of::<libc::stat>() }];
    let (fd, to) = (file.as_raw_fd(), bytes.as_mut_ptr());
    // SAFETY: there is room for the struct that each writes.
    let result = unsafe {
        match is_extended {
            true => libc::syscall(
                libc::SYS_statx,
                fd,
                c"".as_ptr(),
                libc::AT_EMPTY_PATH,
                libc::STATX_BASIC_STATS,
                to,
            ),
            false => libc::syscall(libc::SYS_fstat, fd, to),
        }
    };
    Errno::result(result).map(|_| bytes)
}

/// A call whose thread is waiting.
pub struct Notification<'a> {
    listener: &'a Listener,
    id: u64,
    pub thread: Thread,
    pub fd: RawFd,
    pub call: SystemCall,
}

impl AsFd for Listener {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

impl Listener {
    /// # Safety
    ///
    /// `argument` is what `request` takes.
    unsafe fn ask<T>(&self, request: libc::Ioctl, argument: &mut T) -> Result<i32, Errno> {
        // SAFETY: by this function's contract, the kernel touches only the argument.
        Errno::result(unsafe {
            libc::ioctl(self.0.as_raw_fd(), request, std::ptr::from_mut(argument))
        })
    }

    /// There is none if its thread has been killed meanwhile.
    pub fn receive(&self) -> Option<Notification<'_>> {
        // SAFETY: it is all integers, and the request takes one that is zeroed.
        let request = unsafe {
            let mut request: seccomp_notif = std::mem::zeroed();
            self.ask(RECV, &mut request).ok().map(|_| request)
        }?;
        let [first, second, third, _, fifth, sixth] = request.data.args;
        let (fd, call) = match request.data.nr.into() {
            libc::SYS_ioctl => (first, SystemCall::Ioctl { address: third }),
            libc::SYS_write => (first, SystemCall::Write { address: second, length: third }),
            libc::SYS_fstat => (first, SystemCall::Status { address: second, is_extended: false }),
            libc::SYS_newfstatat => {
                (first, SystemCall::Status { address: third, is_extended: false })
            }
            libc::SYS_statx => (first, SystemCall::Status { address: fifth, is_extended: true }),
            _ => (fifth, SystemCall::Mmap { offset: sixth, length: second }),
        };
        let thread = Thread(request.pid);
        Some(Notification { listener: self, id: request.id, thread, fd: fd as RawFd, call })
    }
}

impl Notification<'_> {
    /// Whether the thread still waits, so that whatever was opened by its id is its own.
    pub fn is_waiting(&self) -> bool {
        // SAFETY: the request takes an id.
        unsafe { self.listener.ask(ID_VALID, &mut { self.id }) }.is_ok()
    }

    /// Gives the thread's process this file, in place of a descriptor or as a new one.
    pub fn give(&self, file: BorrowedFd<'_>, replacing: Option<RawFd>) -> Result<RawFd, Errno> {
        let mut request = seccomp_notif_addfd {
            id: self.id,
            flags: replacing.map_or(0, |_| libc::SECCOMP_ADDFD_FLAG_SETFD as u32),
            srcfd: file.as_raw_fd().cast_unsigned(),
            newfd: replacing.unwrap_or(0).cast_unsigned(),
            newfd_flags: libc::O_CLOEXEC as u32,
        };
        // SAFETY: the request takes this struct.
        unsafe { self.listener.ask(ADDFD, &mut request) }
    }

    /// Ends the call with this result or, given none, lets the kernel make it.
    pub fn answer(self, result: Option<Result<u64, Errno>>) {
        let mut reply = seccomp_notif_resp { id: self.id, val: 0, error: 0, flags: 0 };
        match result {
            None => reply.flags = libc::SECCOMP_USER_NOTIF_FLAG_CONTINUE as u32,
            Some(Ok(value)) => reply.val = value.cast_signed(),
            Some(Err(errno)) => reply.error = -(errno as i32),
        }
        // SAFETY: the request takes this struct. It fails only if the thread has been killed.
        let _ = unsafe { self.listener.ask(SEND, &mut reply) };
    }
}
