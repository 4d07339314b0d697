//! Locks on bytes of a file. They belong to the open file, and so end with a process that dies.

use std::{fs::File, ops::Range};

use ibvrs_core::{Errno, Result};
use libc::{F_UNLCK, F_WRLCK, c_int};
use nix::fcntl::{FcntlArg, fcntl};

fn request(kind: c_int, bytes: Range<u64>) -> libc::flock {
    let (l_start, l_len) = (bytes.start as i64, (bytes.end - bytes.start) as i64);
    libc::flock { l_type: kind as _, l_whence: libc::SEEK_SET as _, l_start, l_len, l_pid: 0 }
}

/// Locks the bytes, or returns `false` if another open file has.
pub fn lock(file: &File, kind: c_int, bytes: Range<u64>) -> Result<bool, Errno> {
    match fcntl(file, FcntlArg::F_OFD_SETLK(&request(kind, bytes))) {
        Err(Errno::EAGAIN | Errno::EACCES) => Ok(false),
        locked => locked.map(|_| true),
    }
}

/// A range that another open file has locked, and that has some of these bytes.
pub fn holder(file: &File, bytes: Range<u64>) -> Result<Option<Range<u64>>, Errno> {
    let mut found = request(F_WRLCK, bytes);
    fcntl(file, FcntlArg::F_OFD_GETLK(&mut found))?;
    let range = found.l_start as u64..(found.l_start + found.l_len) as u64;
    Ok((c_int::from(found.l_type) != F_UNLCK).then_some(range))
}
