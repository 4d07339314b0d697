//! shm0's own mappings, and models of what it has from the kernel. Nobody sleeps.

#[path = "../../../providers/shm/src/os/file.rs"]
mod file;
#[path = "../../../providers/shm/src/os/growing.rs"]
mod growing;
#[path = "../../../providers/shm/src/os/mapping.rs"]
mod mapping;

// Being `std::os` as well, it has that module's contents too.
pub use real::os::*;
use real::time::Duration;

pub use self::{file::*, growing::*, mapping::*};
use crate::{
    model,
    sync::atomic::{AtomicU32, AtomicU64, Ordering::*, fence},
};

#[derive(Clone, Copy)]
pub struct Span {
    pub address: usize,
    pub length: usize,
}

crate::shared_struct! {
    pub struct Doorbell {
        pub rings: AtomicU32,
    }

    pub struct Liveness {
        unused: AtomicU32,
    }
}

impl Doorbell {
    pub fn ring(&self) {
        self.rings.fetch_add(1, SeqCst);
    }
}

impl Liveness {
    pub fn is_alive(&self) -> bool {
        true
    }
}

pub fn sleep_while(_: &AtomicU32, _: u32, _: Option<Duration>) {
    loom::thread::yield_now();
}

pub fn wake(_: &AtomicU32) {}

pub fn clock() -> u64 {
    0
}

pub fn fence_after_exchange() {
    fence(SeqCst);
}

/// Every wait is overdue at once, and nobody starves.
#[derive(Default)]
pub struct Backoff {}

impl Backoff {
    pub fn waited(&self) -> Duration {
        Duration::ZERO
    }

    pub fn is_overdue(&self) -> bool {
        true
    }

    pub fn pause(&mut self) {
        loom::thread::yield_now();
    }

    pub fn spin_until(done: impl Fn() -> bool) -> bool {
        done()
    }
}

#[derive(Clone, Copy, PartialEq)]
pub enum ThreadState {
    Running,
    Blocked,
    Asleep,
    Stopped,
    Gone,
}

/// The id of a thread that has died. A model acts as it only before it starts any other.
pub const DEAD: u32 = 9;

pub fn thread_state(_: Option<u32>, thread: u32) -> ThreadState {
    model::between_stops(|stops| match stops {
        _ if thread == DEAD => ThreadState::Gone,
        true => ThreadState::Stopped,
        false => ThreadState::Running,
    })
}

/// No lane names it.
pub fn thread_id() -> u32 {
    0
}

/// A thread with this id. Local keys are not modelled.
pub struct Poster {
    id: u32,
    pub using_keys: Phase,
}

pub struct Phase;

impl Phase {
    pub fn enter_unfenced(&self) -> &Self {
        self
    }
}

impl Poster {
    pub const fn new(id: u32) -> Self {
        Self { id, using_keys: Phase }
    }

    pub fn id(&self) -> u32 {
        self.id
    }

    pub fn process(&self) -> u32 {
        self.id
    }

    pub fn guard_flags(&self) -> u64 {
        0
    }
}

pub const EVICTED: u64 = 1;
pub const UNGUARDED: u64 = 2;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Evicted;

/// What a restartable sequence promises: no thread is found stopped between its check and its store.
pub struct Guard<'a>(&'a AtomicU64);

impl<'a> Guard<'a> {
    pub fn new(word: &'a AtomicU64, _: &Poster) -> Self {
        Self(word)
    }

    fn run<T>(&self, body: impl FnOnce() -> T) -> Result<T, Evicted> {
        model::between_stops(|stops| {
            let is_evicted = stops && !model::is_weakened() && self.0.load(Relaxed) & EVICTED != 0;
            if is_evicted { Err(Evicted) } else { Ok(body()) }
        })
    }

    pub fn store(&self, to: &AtomicU64, value: u64) -> Result<(), Evicted> {
        self.run(|| to.store(value, Release))
    }

    pub fn compare_and_swap(&self, at: &AtomicU64, old: u64, new: u64) -> Result<u64, Evicted> {
        self.run(|| at.compare_exchange(old, new, SeqCst, SeqCst).unwrap_or_else(|found| found))
    }

    /// Loom is told of the write.
    ///
    /// # Safety
    ///
    /// As for the real one.
    pub unsafe fn copy(&self, from: *const u8, to: *mut u8, length: usize) -> Result<(), Evicted> {
        self.run(|| {
            model::writes(to.addr());
            // SAFETY: the caller may copy these bytes.
            unsafe { from.copy_to(to, length) };
        })
    }
}
