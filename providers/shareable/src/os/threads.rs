//! This process's threads: what they are doing, and keeping them from doing things.

use std::{
    ffi::{c_int, c_void},
    mem::MaybeUninit,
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
const PREFIX: &[u8] = b"shm0-";

pub fn caller_is_the_librarys() -> bool {
    let mut name = [0u8; 16];
    let arguments = [libc::PR_GET_NAME as usize, address_of(&raw mut name)];
    // SAFETY: the kernel fills 16 bytes.
    unsafe { syscall(libc::SYS_prctl, arguments) }.is_ok() && name.starts_with(PREFIX)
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

    fn has_line(&self, thread: u32, file: &str, test: impl Fn(&[u8]) -> bool) -> bool {
        let file = self.0.open_entry(format_args!("{thread}/{file}"));
        file.and_then(|file| file.find_line(|line| Some(test(line)))) == Ok(Some(true))
    }

    /// How many threads are not the library's, if that is certain and at most 1.
    pub fn of_the_program(&self) -> Option<usize> {
        let count = || {
            let (mut all, mut theirs) = (0, 0);
            let many = self.0.find_entry(|thread| {
                all += 1;
                theirs += !self.has_line(thread, "comm", |name| name.starts_with(PREFIX)) as usize;
                (theirs > 1).then_some(())
            });
            (many == Ok(None)).then_some((all, theirs))
        };
        // A listing can miss a thread, but the count cannot.
        let (all, theirs) = count()?;
        (status("Threads:") == Some(all)).then_some(theirs)
    }

    /// Whether a thread sleeps on a futex in these pages that is not process-private. The kernel knows
    /// such a futex by what backs its page, so once that is exchanged nothing would wake the thread.
    pub fn any_waits_in(&self, pages: &Range<usize>) -> bool {
        let is_wait = |line: &[u8]| {
            let mut words = words(line);
            words.next().and_then(|number| number.parse().ok()) == Some(libc::SYS_futex)
                && words.next().and_then(hexadecimal).is_some_and(|word| pages.contains(&word))
                && (words.next().and_then(hexadecimal))
                    .is_some_and(|operation| operation & libc::FUTEX_PRIVATE_FLAG as usize == 0)
        };
        self.0.find_entry(|it| self.has_line(it, "syscall", is_wait).then_some(())) != Ok(None)
    }
}

/// Holds the calling thread's signals back until it is dropped.
pub struct BlockedSignals(u64);

impl BlockedSignals {
    pub fn new() -> Self {
        Self(swap_mask(u64::MAX))
    }
}

impl Drop for BlockedSignals {
    fn drop(&mut self) {
        swap_mask(self.0);
    }
}

fn swap_mask(new: u64) -> u64 {
    let mut old = 0;
    let arguments = [libc::SIG_SETMASK as usize, address_of(&new), address_of(&raw mut old), 8];
    // SAFETY: both masks have that size, so it cannot fail.
    let _ = unsafe { syscall(libc::SYS_rt_sigprocmask, arguments) };
    old
}

pub fn give_way() {
    // SAFETY: it takes no argument.
    let _ = unsafe { syscall(libc::SYS_sched_yield, []) };
}

/// Runs `body` to its end even if this process is stopped meanwhile, by a signal or a debugger.
///
/// It runs in a child that shares the address space, as after `vfork`, and the caller's
/// descriptors. The child's end raises no signal, and a plain `wait` does not see it. The caller has
/// blocked its signals.
pub fn run_unstoppable(mut body: &mut dyn FnMut()) -> Result<()> {
    #[repr(align(16))]
    struct Stack(#[expect(dead_code, reason = "the child uses it")] [u8; 96 << 10]);

    extern "C" fn start(body: *mut c_void) -> c_int {
        // SAFETY: leaving the process group, to escape a signal for the whole job, takes no pointer.
        // The argument is the reference below, whose thread sleeps until this returns.
        unsafe {
            let _ = syscall(libc::SYS_setpgid, []);
            (*body.cast::<&mut dyn FnMut()>())();
        }
        0
    }

    let mut stack = MaybeUninit::<Stack>::uninit();
    let flags = libc::CLONE_VM | libc::CLONE_FILES | libc::CLONE_VFORK | libc::CLONE_UNTRACED;
    // SAFETY: the child borrows this thread's storage and part of its stack, while it sleeps.
    unsafe {
        let top = stack.as_mut_ptr().add(1).cast();
        let child = Errno::result(libc::clone(start, top, flags, (&raw mut body).cast()))?;
        let arguments = [child as usize, 0, libc::__WCLONE as usize];
        while syscall(libc::SYS_wait4, arguments) == Err(Errno::EINTR) {}
    }
    Ok(())
}
