//! Copying to and from registered memory, in this process and in others.

use std::{
    fs::File,
    os::fd::AsRawFd,
    ptr::{self, copy},
    sync::atomic::{Ordering, fence},
};

use ibvrs_core::{Errno, uncancellable};

/// A range of addresses, laid out as an `iovec`.
#[derive(Clone, Copy, Debug, PartialEq)]
#[repr(C)]
pub struct Span {
    pub address: usize,
    pub length: usize,
}

impl Span {
    pub fn of<T: ?Sized>(value: *mut T, length: usize) -> Self {
        Self { address: value.cast::<u8>() as usize, length }
    }

    /// Drops up to `count` bytes from its start, and returns how many.
    #[inline(always)]
    fn advance(&mut self, count: usize) -> usize {
        let count = count.min(self.length);
        *self = Self { address: self.address + count, length: self.length - count };
        count
    }
}

/// [`copy`], without a call for the one or two words that many messages are.
#[inline(always)]
unsafe fn copy_bytes(from: *const u8, to: *mut u8, length: usize) {
    // SAFETY: the caller's promise. Both words are inside the ranges.
    unsafe {
        if !(8..=16).contains(&length) {
            return copy(from, to, length);
        }
        let read = |at| from.add(at).cast::<u64>().read_unaligned();
        let (first, last) = (read(0), read(length - 8));
        to.cast::<u64>().write_unaligned(first);
        to.add(length - 8).cast::<u64>().write_unaligned(last);
    }
}

/// Copies the spans, one after another, to `to`.
///
/// # Safety
///
/// They are readable, and `to` has room for them all.
#[inline(always)]
pub unsafe fn gather(from: &[Span], mut to: *mut u8) {
    for span in from {
        // SAFETY: the caller's promise.
        unsafe {
            copy_bytes(span.address as *const u8, to, span.length);
            to = to.add(span.length);
        }
    }
}

/// Fills the spans, one after another, from `from`.
///
/// # Safety
///
/// They are writable, and `from` has enough for them all.
#[inline(always)]
pub unsafe fn scatter(mut from: *const u8, to: &[Span]) {
    for span in to {
        // SAFETY: the caller's promise.
        unsafe {
            copy_bytes(from, span.address as *mut u8, span.length);
            from = from.add(span.length);
        }
    }
}

/// Copies between two lists in this process, as far as the shorter goes, and leaves the first
/// `skip` bytes of `to` alone.
///
/// # Safety
///
/// `from` is readable, and `to` writable.
#[inline]
pub unsafe fn copy_lists(from: &[Span], to: &[Span], mut skip: usize) {
    let (mut from, mut source) = (from.iter(), Span { address: 0, length: 0 });
    for mut target in to.iter().copied() {
        skip -= target.advance(skip);
        while target.length > 0 {
            if source.length == 0 {
                let Some(next) = from.next() else { return };
                source = *next;
            }
            let length = source.length.min(target.length);
            // SAFETY: the caller's promise.
            unsafe {
                copy_in_order(source.address as *const u8, target.address as *mut u8, length)
            };
            target.advance(source.advance(length));
        }
    }
}

/// The last word lands last, since programs poll it to see that a write has come.
///
/// # Safety
///
/// `from` is readable, and `to` writable, for `length` bytes.
#[inline(always)]
pub unsafe fn copy_in_order(from: *const u8, to: *mut u8, length: usize) {
    // SAFETY: the caller's promise.
    unsafe {
        let Some(body) = length.checked_sub(8) else {
            return (0..length).for_each(|at| to.add(at).write_volatile(from.add(at).read()));
        };
        let last = from.add(body).cast::<u64>().read_unaligned();
        if body != 0 {
            copy(from, to, body);
        }
        fence(Ordering::Release);
        to.add(body).cast::<u64>().write_unaligned(last);
    }
}

#[inline(always)]
pub fn page_size() -> usize {
    if cfg!(target_arch = "x86_64") { 4096 } else { rustix::param::page_size() }
}

/// Faults in a range as pinning it would, and so finds out whether it is mapped with these rights.
pub fn populate(start: usize, length: usize, writable: bool) -> Result<(), Errno> {
    let advice = if writable { libc::MADV_POPULATE_WRITE } else { libc::MADV_POPULATE_READ };
    // SAFETY: none of these calls changes what the memory holds.
    let status = unsafe {
        let offset = start % page_size();
        let (first, length) = ((start - offset) as *mut libc::c_void, length + offset);
        match libc::madvise(ptr::null_mut(), 0, advice) {
            0 => libc::madvise(first, length, advice),
            // Before Linux 5.14, only whether it is mapped can be asked.
            _ => libc::msync(first, length, libc::MS_ASYNC),
        }
    };
    Errno::result(status).map(drop)
}

/// Which way a copy goes.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Direction {
    ToPeer,
    FromPeer,
}

/// The way into another process's memory.
#[derive(Debug)]
pub enum Remote {
    /// `process_vm_readv` and `process_vm_writev`.
    Process(libc::pid_t),
    /// The `/proc/self/mem` that it opened itself. It is slower, and it is always allowed.
    File(File),
    /// None.
    Denied,
}

impl Remote {
    /// Copies between two lists of spans, of the same total length, in order. Returns how many
    /// bytes came before the first that failed, or an error if none did.
    ///
    /// # Safety
    ///
    /// The spans that are written may be written. A bad address is only an error.
    #[inline]
    pub unsafe fn copy(
        &self,
        direction: Direction,
        local: &[Span],
        remote: &[Span],
    ) -> Result<usize, Errno> {
        match self {
            Self::Process(pid) => {
                let call = match direction {
                    Direction::ToPeer => libc::process_vm_writev,
                    Direction::FromPeer => libc::process_vm_readv,
                };
                let (ours, theirs) = (local.as_ptr().cast(), remote.as_ptr().cast());
                // SAFETY: a `Span` is an `iovec`, and the caller vouches for what is written.
                let done =
                    unsafe { call(*pid, ours, local.len() as _, theirs, remote.len() as _, 0) };
                Errno::result(done).map(isize::cast_unsigned)
            }
            Self::File(file) => {
                // SAFETY: the caller's promise.
                uncancellable(|| unsafe { through(file, direction, local, remote) })
            }
            Self::Denied => Err(Errno::EPERM),
        }
    }
}

unsafe fn through(
    file: &File,
    direction: Direction,
    local: &[Span],
    remote: &[Span],
) -> Result<usize, Errno> {
    let (mut local, mut done) = (local.iter().copied(), 0);
    let mut ours = Span { address: 0, length: 0 };
    for mut theirs in remote.iter().copied() {
        while theirs.length > 0 {
            if ours.length == 0 {
                ours = local.next().ok_or(Errno::EINVAL)?;
                continue;
            }
            let (fd, at, length) =
                (file.as_raw_fd(), theirs.address as i64, ours.length.min(theirs.length));
            // SAFETY: the caller vouches for what is written.
            let moved = Errno::result(unsafe {
                match direction {
                    Direction::ToPeer => libc::pwrite(fd, ours.address as _, length, at),
                    Direction::FromPeer => libc::pread(fd, ours.address as _, length, at),
                }
            });
            let moved = match moved {
                Ok(moved @ 1..) => moved.cast_unsigned(),
                _ if done > 0 => return Ok(done),
                // The file is empty once its process has gone.
                other => return Err(other.err().unwrap_or(Errno::ESRCH)),
            };
            theirs.advance(ours.advance(moved));
            done += moved;
        }
    }
    Ok(done)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn ways() -> [Remote; 2] {
        let file = File::options().read(true).write(true).open("/proc/self/mem").unwrap();
        [Remote::Process(std::process::id().cast_signed()), Remote::File(file)]
    }

    fn cut(buffer: &mut [u8], random: &mut fastrand::Rng) -> Vec<Span> {
        let mut ends: Vec<usize> = (0..5).map(|_| random.usize(..=buffer.len())).collect();
        ends.extend([0, buffer.len()]);
        ends.sort_unstable();
        let start = buffer.as_mut_ptr();
        ends.windows(2).map(|at| Span::of(start.wrapping_add(at[0]), at[1] - at[0])).collect()
    }

    #[test]
    fn both_ways_copy_between_lists_that_are_cut_differently() {
        let mut random = fastrand::Rng::with_seed(4);
        for remote in ways() {
            for direction in [Direction::ToPeer, Direction::FromPeer].repeat(100) {
                let length = random.usize(1..10_000);
                let [mut ours, mut theirs] = [(); 2].map(|()| vec![0; length]);
                random.fill(&mut ours);
                random.fill(&mut theirs);
                let source = if direction == Direction::ToPeer { &ours } else { &theirs }.clone();
                let (local, far) = (cut(&mut ours, &mut random), cut(&mut theirs, &mut random));
                // SAFETY: the spans cover the two vectors.
                assert_eq!(unsafe { remote.copy(direction, &local, &far) }, Ok(length));
                assert!(ours == source && theirs == source);
            }
        }
    }

    #[test]
    fn lists_in_one_process_are_copied_however_they_are_cut() {
        let mut random = fastrand::Rng::with_seed(9);
        for _ in 0..2000 {
            let (length, skip) = (random.usize(..200), random.usize(..50));
            let (mut from, mut to) = (vec![0; length], vec![0; skip + length + 3]);
            random.fill(&mut from);
            let (source, target) = (cut(&mut from, &mut random), cut(&mut to, &mut random));
            // SAFETY: the spans cover the two vectors.
            unsafe { copy_lists(&source, &target, skip) };
            assert_eq!(to, [&vec![0; skip][..], &from, &[0; 3]].concat());
        }
    }

    #[test]
    fn both_ways_stop_at_a_bad_address() {
        for remote in ways() {
            let (mut ours, mut theirs) = ([7u8; 16], [0u8; 8]);
            let local = [Span::of(&raw mut ours, 16)];
            let far = [Span::of(&raw mut theirs, 8), Span { address: 8, length: 8 }];
            // SAFETY: only `theirs` can be written.
            unsafe {
                assert_eq!(remote.copy(Direction::ToPeer, &local, &far), Ok(8));
                assert!(remote.copy(Direction::ToPeer, &local, &far[1..]).is_err());
            }
            assert_eq!(theirs, [7; 8]);
        }
    }
}
