//! Files of the [`Keeper`](ibvrs_core::Keeper)'s table. The calls that a preloaded library may have
//! replaced are bare system calls here: see [`PrivateFd`].

use std::{
    mem::MaybeUninit,
    ops::Range,
    os::fd::{AsFd, AsRawFd},
};

use ibvrs_core::{Errno, PrivateFd};
use libc::{F_OFD_GETLK, F_OFD_SETLK, F_RDLCK, F_UNLCK, F_WRLCK, c_int};
use nix::{
    NixPath,
    fcntl::{AT_FDCWD, OFlag, openat, posix_fallocate},
    sys::stat::{Mode, fchmod},
    unistd::{Whence, lseek},
};

/// Opens a file. One that this makes can be read and written by its user alone, whatever the umask.
pub fn open(path: &(impl NixPath + ?Sized), flags: OFlag) -> Result<PrivateFd, Errno> {
    open_in(AT_FDCWD, path, flags)
}

/// [`open`], for a path within a folder.
pub fn open_in(
    folder: impl AsFd,
    path: &(impl NixPath + ?Sized),
    flags: OFlag,
) -> Result<PrivateFd, Errno> {
    let mode = Mode::S_IRUSR | Mode::S_IWUSR;
    let file = PrivateFd::from(openat(folder, path, flags | OFlag::O_CLOEXEC, mode)?);
    if flags.contains(OFlag::O_CREAT) {
        fchmod(&file, mode)?;
    }
    if flags.contains(OFlag::O_RDWR) {
        // The loader, or a preloaded allocator, may log on the keeper's thread to what it takes for one
        // of the program's descriptors. No `write` succeeds from here.
        let _ = lseek(&file, i64::MAX, Whence::SeekSet);
    }
    Ok(file)
}

/// `fstat`.
#[allow(unsafe_code)]
pub fn inspect(file: impl AsFd) -> Result<libc::stat, Errno> {
    let mut found = MaybeUninit::<libc::stat>::zeroed();
    // SAFETY: on 64-bit Linux the kernel's `stat` is the C library's, and any bytes are a valid one.
    unsafe {
        Errno::result(libc::syscall(
            libc::SYS_fstat,
            file.as_fd().as_raw_fd(),
            found.as_mut_ptr(),
        ))?;
        Ok(found.assume_init())
    }
}

/// Gives a file these bytes now, since a full file system would later be a signal.
///
/// Exceeding `RLIMIT_FSIZE` sends `SIGXFSZ` too, but to the calling thread, where ours block it.
pub fn allocate(file: impl AsFd, bytes: Range<usize>) -> Result<(), Errno> {
    loop {
        match posix_fallocate(&file, bytes.start as i64, bytes.len() as i64) {
            Err(Errno::EINTR) => {}
            outcome => return outcome,
        }
    }
}

/// How an open file holds a byte. The kernel lets go of it when the process ends.
#[derive(Clone, Copy)]
pub enum Hold {
    Shared = F_RDLCK as isize,
    Alone = F_WRLCK as isize,
    Not = F_UNLCK as isize,
}

fn ask(file: impl AsFd, command: c_int, hold: Hold, at: Range<u64>) -> Result<libc::flock, Errno> {
    let (l_start, l_len) = (at.start as i64, (at.end - at.start) as i64);
    let mut request =
        libc::flock { l_type: hold as _, l_whence: libc::SEEK_SET as _, l_start, l_len, l_pid: 0 };
    // SAFETY: both commands take a `flock`.
    let status = unsafe {
        libc::syscall(libc::SYS_fcntl, file.as_fd().as_raw_fd(), command, &raw mut request)
    };
    Errno::result(status).map(|_| request)
}

/// Locks or unlocks a byte. Returns `false` if another open file is in the way.
pub fn lock_byte(file: impl AsFd, hold: Hold, byte: u64) -> Result<bool, Errno> {
    match ask(file, F_OFD_SETLK, hold, byte..byte + 1) {
        Err(Errno::EAGAIN | Errno::EACCES) => Ok(false),
        locked => locked.map(|_| true),
    }
}

/// The start of a range that another open file has locked, and that has some of these bytes.
pub fn locked_byte(file: impl AsFd, bytes: Range<u64>) -> Result<Option<u64>, Errno> {
    let found = ask(file, F_OFD_GETLK, Hold::Alone, bytes)?;
    Ok((c_int::from(found.l_type) != F_UNLCK).then_some(found.l_start as u64))
}
