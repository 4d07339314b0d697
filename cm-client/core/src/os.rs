//! The operating system: state that a forked child must not share, and system calls' errors.
//!
//! This crate makes its socket and `epoll` calls with rustix, which bypasses the C library.
//! `librspreload.so` replaces the C library's, and would lead them back here.

use std::{
    fmt::Display,
    os::fd::{AsRawFd, OwnedFd},
    sync::{
        Mutex, Once, OnceLock,
        atomic::{AtomicU32, Ordering::Relaxed},
    },
    time::Duration,
};

use ibvrs_core::{Doing, Errno, Result, lock};
use libc::{c_int, epoll_event};

static FORKS: AtomicU32 = AtomicU32::new(0);

/// How many forks lie between this process and its first ancestor to ask. It costs no system call.
#[allow(unsafe_code)]
pub fn generation() -> u32 {
    static COUNTING: Once = Once::new();
    extern "C" fn forked() {
        FORKS.fetch_add(1, Relaxed);
    }
    // SAFETY: the handler only adds to an atomic, and the library is never unloaded.
    COUNTING.call_once(|| _ = unsafe { libc::pthread_atfork(None, None, Some(forked)) });
    FORKS.load(Relaxed)
}

/// A value that each process makes for itself. A forked child has none of its parent's threads and
/// may not use its devices, so it leaves the parent's value alone, locks and all.
pub struct PerProcess<T> {
    value: OnceLock<T>,
    making: Mutex<()>,
    child: OnceLock<Box<Self>>,
}

impl<T> PerProcess<T> {
    /// No value yet.
    #[allow(clippy::new_without_default, reason = "it is for statics")]
    pub const fn new() -> Self {
        Self { value: OnceLock::new(), making: Mutex::new(()), child: OnceLock::new() }
    }

    fn own(&self) -> &Self {
        (0..generation()).fold(self, |parent, _| parent.child.get_or_init(|| Self::new().into()))
    }

    /// This process's value, if it has made one.
    pub fn get(&self) -> Option<&T> {
        self.own().value.get()
    }

    /// This process's value. If `make` fails, the next call tries again.
    pub fn get_or_make(&self, make: impl FnOnce() -> Result<T>) -> Result<&T> {
        let own = self.own();
        if let Some(value) = own.value.get() {
            return Ok(value);
        }
        let _making = lock(&own.making);
        match own.value.get() {
            Some(value) => Ok(value),
            None => make().map(|value| own.value.get_or_init(|| value)),
        }
    }
}

/// `epoll_wait`. It fails only if a debugger interrupts it, and then nothing is ready.
///
/// rustix's leaves an argument undefined, which Valgrind reports. The preload leaves this one alone.
#[allow(unsafe_code)]
pub fn epoll_wait(epoll: &OwnedFd, most: usize, time: Option<Duration>) -> Vec<epoll_event> {
    let mut ready = vec![epoll_event { events: 0, u64: 0 }; most.min(256)];
    let ms =
        time.map_or(-1, |time| time.as_micros().div_ceil(1000).try_into().unwrap_or(c_int::MAX));
    let (room, size) = (ready.as_mut_ptr(), ready.len() as c_int);
    // SAFETY: there is room for that many.
    let count = unsafe { libc::epoll_pwait(epoll.as_raw_fd(), room, size, ms, std::ptr::null()) };
    ready.truncate(count.try_into().unwrap_or(0));
    ready
}

/// [`Doing`], for rustix's errors.
pub trait Trying<T> {
    fn trying(self, what: impl Display) -> Result<T>;
}

impl<T> Trying<T> for rustix::io::Result<T> {
    fn trying(self, what: impl Display) -> Result<T> {
        self.map_err(|errno| Errno::from_raw(errno.raw_os_error())).doing(what)
    }
}
