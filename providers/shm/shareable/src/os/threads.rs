//! This process's threads: what they are doing, and keeping them from doing things.

use std::{ffi::c_int, ops::Range};

use ibvrs_core::Errno;

use super::{
    Descriptor, Result, address_of,
    descriptor::{hexadecimal, words},
    syscall,
};

/// The library's threads are known by name, because librdmacm starts some, and shares no variable with
/// libibverbs.
fn is_the_librarys(name: &[u8]) -> bool {
    let name = name.split(|&byte| byte == 0).next().unwrap_or_default();
    matches!(
        name.trim_ascii_end().strip_prefix(b"shm0-"),
        Some(b"keeper" | b"pages" | b"monitor" | b"progress" | b"cm" | b"cm-io")
    )
}

pub fn caller_is_the_librarys() -> bool {
    let mut name = [0u8; 16];
    let arguments = [libc::PR_GET_NAME as usize, address_of(&raw mut name)];
    // SAFETY: the kernel fills 16 bytes.
    unsafe { syscall(libc::SYS_prctl, arguments) }.is_ok() && is_the_librarys(&name)
}

/// A number from the process's status in `/proc`, such as `Threads:`.
pub fn status(field: &str) -> Option<usize> {
    let file = Descriptor::open(format_args!("/proc/thread-self/status"), libc::O_RDONLY).ok()?;
    file.find_line(|line| words(line.strip_prefix(field.as_bytes())?).next()?.parse().ok()).ok()?
}

/// The calling thread's id as `/proc` knows it, which may be that of another PID namespace.
pub fn id_in_proc() -> Option<usize> {
    status("Pid:")
}

pub struct Threads(Descriptor);

impl Threads {
    pub fn open() -> Result<Self> {
        Descriptor::open(format_args!("/proc/self/task"), libc::O_DIRECTORY).map(Self)
    }

    fn has_line(&self, thread: u32, file: &str, test: impl Fn(&[u8]) -> bool) -> Result<bool> {
        let file = self.0.open_entry(format_args!("{thread}/{file}"))?;
        Ok(file.find_line(|line| Some(test(line)))? == Some(true))
    }

    /// How many threads are not the library's, if that is certain and at most 1.
    pub fn of_the_program(&self) -> Option<usize> {
        let count = || {
            let (mut all, mut theirs) = (0, 0);
            let many = self.0.find_entry(|thread| {
                all += 1;
                theirs += usize::from(self.has_line(thread, "comm", is_the_librarys) != Ok(true));
                (theirs > 1).then_some(())
            });
            (many == Ok(None)).then_some((all, theirs))
        };
        // A listing can miss a thread, but the count cannot.
        let (all, theirs) = count()?;
        (status("Threads:") == Some(all)).then_some(theirs)
    }

    /// Whether a thread may sleep on a futex in these pages that is not process-private. The kernel knows
    /// such a futex by what backs its page, so once that is exchanged nothing would wake the thread.
    pub fn any_waits_in(&self, pages: &Range<usize>) -> bool {
        let is_wait = |line: &[u8]| {
            let mut words = words(line);
            // A wait that was stopped and continued goes on under the second number.
            let number = words.next().and_then(|number| number.parse().ok());
            matches!(number, Some(libc::SYS_futex | libc::SYS_restart_syscall))
                && words.next().and_then(hexadecimal).is_some_and(|word| pages.contains(&word))
                && (words.next().and_then(hexadecimal))
                    .is_some_and(|operation| operation & libc::FUTEX_PRIVATE_FLAG as usize == 0)
        };
        let may_wait = |thread| match self.has_line(thread, "syscall", is_wait) {
            Ok(waits) => waits,
            Err(Errno::ENOENT | Errno::ESRCH) => false,
            // The process is not dumpable.
            Err(_) => true,
        };
        self.0.find_entry(|thread| may_wait(thread).then_some(())) != Ok(None)
    }
}

/// Holds the calling thread's signals back until it is dropped. A sandbox's `SIGSYS` is let through,
/// since blocking it would kill the process.
pub struct BlockedSignals(u64);

impl BlockedSignals {
    pub fn new() -> Self {
        Self(change_mask(libc::SIG_BLOCK, !(1 << (libc::SIGSYS - 1))))
    }
}

impl Drop for BlockedSignals {
    fn drop(&mut self) {
        change_mask(libc::SIG_SETMASK, self.0);
    }
}

fn change_mask(how: c_int, mask: u64) -> u64 {
    let mut old = 0;
    let arguments = [how as usize, address_of(&mask), address_of(&raw mut old), 8];
    // SAFETY: both masks have that size, so it cannot fail.
    let _ = unsafe { syscall(libc::SYS_rt_sigprocmask, arguments) };
    old
}

pub fn give_way() {
    // SAFETY: it takes no argument.
    let _ = unsafe { syscall(libc::SYS_sched_yield, []) };
}
