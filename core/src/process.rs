//! State that a forked child must not share with its parent.

use std::sync::{
    Mutex, Once, OnceLock,
    atomic::{AtomicU32, Ordering::Relaxed},
};

use nix::libc;

use crate::{Result, lock};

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
