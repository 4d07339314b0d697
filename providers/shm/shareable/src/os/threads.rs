//! This process's threads: what they are doing, and keeping them from doing things.

use std::{
    ffi::{c_int, c_long},
    ops::Range,
};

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
    name.trim_ascii_end() == b"ibvrs-watchdog"
        || matches!(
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

/// Whether a seccomp filter judges the calling thread's system calls. Only making one shows whether the
/// filter kills for it.
pub fn is_filtered() -> bool {
    status("Seccomp:").is_some_and(|mode| mode != 0)
}

/// The calling thread's id as `/proc` knows it, which may be that of another PID namespace.
pub fn id_in_proc() -> Option<usize> {
    status("Pid:")
}

/// The system call that a thread sleeps in.
struct Call {
    number: c_long,
    arguments: [usize; 3],
}

impl Call {
    fn parse(line: &[u8]) -> Option<Self> {
        let mut words = words(line);
        let number = words.next()?.parse().ok()?;
        let arguments = [(); 3].map(|()| words.next().and_then(hexadecimal).unwrap_or(0));
        Some(Self { number, arguments })
    }

    fn waits_in(&self, pages: &Range<usize>) -> bool {
        let [word, operation, _] = self.arguments;
        // A wait that was stopped and continued goes on under the second number.
        matches!(self.number, libc::SYS_futex | libc::SYS_restart_syscall)
            && pages.contains(&word)
            && operation & libc::FUTEX_PRIVATE_FLAG as usize == 0
    }

    fn may_read_into(&self, pages: &Range<usize>) -> bool {
        let [_, buffer, length] = self.arguments;
        match self.number {
            libc::SYS_read | libc::SYS_pread64 => {
                buffer < pages.end && pages.start < buffer.saturating_add(length)
            }
            number => matches!(number, libc::SYS_readv | libc::SYS_preadv | libc::SYS_preadv2),
        }
    }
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
        self.any_call(|_, call| call.waits_in(pages))
    }

    /// Whether a thread may [wait in](Self::any_waits_in) these pages, or sleep in an `O_DIRECT` read into
    /// them. The disk has them meanwhile, and the kernel does not count them as pinned.
    pub fn any_holds(&self, pages: &Range<usize>) -> bool {
        self.any_call(|thread, call| {
            let is_direct =
                |fd| self.flags_of(thread, fd).is_none_or(|it| it & libc::O_DIRECT != 0);
            call.waits_in(pages) || call.may_read_into(pages) && is_direct(call.arguments[0])
        })
    }

    fn flags_of(&self, thread: u32, fd: usize) -> Option<c_int> {
        let file = self.0.open_entry(format_args!("{thread}/fdinfo/{fd}")).ok()?;
        let flags = |line: &[u8]| {
            c_int::from_str_radix(words(line.strip_prefix(b"flags:")?).next()?, 8).ok()
        };
        file.find_line(flags).ok()?
    }

    /// Whether `test` may hold for some thread, with the system call that it sleeps in.
    fn any_call(&self, test: impl Fn(u32, Call) -> bool) -> bool {
        let test = |thread, line: &[u8]| Call::parse(line).is_some_and(|call| test(thread, call));
        let may_hold = |thread| match self.has_line(thread, "syscall", |line| test(thread, line)) {
            Ok(holds) => holds,
            Err(Errno::ENOENT | Errno::ESRCH) => false,
            // The process is not dumpable.
            Err(_) => true,
        };
        self.0.find_entry(|thread| may_hold(thread).then_some(())) != Ok(None)
    }

    /// Whether a thread's control block is in these pages, as after `pthread_attr_setstack`. A child
    /// that it forks needs that at once. The kernel knows of the list of robust mutexes in that block.
    pub fn any_lives_in(&self, pages: &Range<usize>) -> bool {
        let lives_there = |thread: u32| {
            let (mut list, mut length) = (0usize, 0usize);
            let arguments =
                [thread as usize, address_of(&raw mut list), address_of(&raw mut length)];
            // SAFETY: the kernel writes one word to each address.
            unsafe { syscall(libc::SYS_get_robust_list, arguments) }.is_ok()
                && pages.contains(&list)
        };
        let is_the_programs = |thread| self.has_line(thread, "comm", is_the_librarys) != Ok(true);
        let found = |thread| (lives_there(thread) && is_the_programs(thread)).then_some(());
        self.0.find_entry(found) != Ok(None)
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
