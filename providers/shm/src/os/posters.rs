//! The threads of this process that carry out requests, and what each is in the middle of.

use std::{
    cell::Cell,
    iter::successors,
    sync::{
        LazyLock, OnceLock,
        atomic::{AtomicPtr, AtomicU32, AtomicU64, Ordering::*},
    },
};

use ibvrs_core::PerProcess;

use super::{Backoff, UNGUARDED};

/// A list that only grows, so that walking it takes no lock. An ended thread's entry is used again.
pub struct Posters {
    process: u32,
    first: OnceLock<Box<Poster>>,
}

/// One thread.
#[repr(align(64))]
pub struct Poster {
    list: &'static Posters,
    /// Its thread's id, or 0 while the entry is free.
    id: AtomicU32,
    /// [`UNGUARDED`] or 0.
    flags: AtomicU64,
    sequence: AtomicPtr<u64>,
    ignored: AtomicU64,
    /// From before it reads a local key until it has done with that memory.
    pub using_keys: Phase,
    /// From before it checks that registered memory of this process is still mapped, until the kernel
    /// has copied it. It neither allocates nor locks meanwhile, since `free` may be waiting for it.
    pub copying: Phase,
    next: OnceLock<Box<Poster>>,
}

/// A count that is odd while its thread is in some stretch of code.
#[derive(Default)]
pub struct Phase(AtomicU32);

/// Ends the stretch when dropped.
pub struct InPhase<'a>(&'a Phase, u32);

impl Phase {
    fn is_entered(&self) -> bool {
        self.0.load(Relaxed) % 2 == 1
    }

    /// Others are sure to see it only after the caller's next sequentially consistent fence.
    #[inline(always)]
    pub fn enter_unfenced(&self) -> InPhase<'_> {
        let count = self.0.load(Relaxed) | 1;
        self.0.store(count, Relaxed);
        InPhase(self, count)
    }

    #[inline(always)]
    pub fn enter(&self) -> InPhase<'_> {
        let count = self.0.fetch_add(1, SeqCst) | 1;
        super::fence_after_exchange();
        InPhase(self, count)
    }
}

impl Drop for InPhase<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        self.0.0.store(self.1.wrapping_add(1), Release);
    }
}

thread_local! {
    static CURRENT: Cell<Option<&'static Poster>> = const { Cell::new(None) };
    static HAS_ABANDONED: Cell<bool> = const { Cell::new(false) };
    static AT_EXIT: AtExit = const { AtExit };
}

/// Whether the caller is the handler of a signal that came while its thread carried out a request.
pub fn is_interrupting_a_post() -> bool {
    HAS_ABANDONED.get() || CURRENT.get().is_some_and(|poster| poster.using_keys.is_entered())
}

struct AtExit;

impl Drop for AtExit {
    fn drop(&mut self) {
        if let Some(poster) = CURRENT.take() {
            poster.abandon_phases();
            poster.id.store(0, Release);
        }
    }
}

impl Posters {
    /// This process's list.
    pub fn get() -> &'static Self {
        static LIST: PerProcess<Posters> = PerProcess::new();
        LIST.get_or_make(|| Ok(Self { process: std::process::id(), first: OnceLock::new() }))
            .expect("making it cannot fail")
    }

    /// The calling thread.
    #[inline(always)]
    pub fn current(&'static self) -> &'static Poster {
        // The thread that forked has an entry of its parent's list.
        CURRENT.get().filter(|it| std::ptr::eq(it.list, self)).unwrap_or_else(|| self.join())
    }

    #[cold]
    fn join(&'static self) -> &'static Poster {
        let (id, mut link) = (super::thread_id(), &self.first);
        let poster: &Poster = loop {
            let poster = link.get_or_init(|| {
                let (id, flags, sequence, ignored, using_keys, copying, next) = Default::default();
                Poster { list: self, id, flags, sequence, ignored, using_keys, copying, next }
                    .into()
            });
            if poster.id.compare_exchange(0, id, Acquire, Relaxed).is_ok() {
                break poster;
            }
            link = &poster.next;
        };
        let sequence = registered_sequence();
        poster.sequence.store(sequence.unwrap_or(poster.ignored.as_ptr()), Relaxed);
        poster.flags.store(if sequence.is_some() { 0 } else { UNGUARDED }, Relaxed);
        // A thread that is ending already keeps its entry.
        let _ = AT_EXIT.try_with(|_| ());
        CURRENT.set(Some(poster));
        poster
    }

    /// Waits until every other thread that is in a phase now has left it. The caller can be in one only
    /// if it is a signal's handler, which typically cleans up and exits.
    pub fn wait_out(&self, phase: impl Fn(&Poster) -> &Phase) {
        for poster in successors(self.first.get(), |poster| poster.next.get()) {
            let (Phase(count), mut backoff) = (phase(poster), Backoff::default());
            let found = count.load(SeqCst);
            if found % 2 == 1 && poster.id() == super::thread_id() {
                poster.abandon_phases();
            }
            while found % 2 == 1 && count.load(Acquire) == found {
                backoff.pause();
            }
        }
    }
}

impl Poster {
    /// For its own thread, in the handler of a signal that has interrupted them.
    fn abandon_phases(&self) {
        HAS_ABANDONED.set(HAS_ABANDONED.get() || self.using_keys.is_entered());
        for Phase(count) in [&self.using_keys, &self.copying] {
            count.store(count.load(Relaxed).wrapping_add(1) & !1, Release);
        }
    }

    #[inline(always)]
    pub fn id(&self) -> u32 {
        self.id.load(Relaxed)
    }

    #[inline(always)]
    pub fn process(&self) -> u32 {
        self.list.process
    }

    /// What the word of this thread's [`Guard`](super::Guard) starts with.
    #[inline(always)]
    pub fn guard_flags(&self) -> u64 {
        self.flags.load(Relaxed)
    }

    #[inline(always)]
    pub(super) fn sequence(&self) -> *mut u64 {
        self.sequence.load(Relaxed)
    }
}

/// The field `rseq_cs` of the `struct rseq` that glibc has registered for the calling thread.
fn registered_sequence() -> Option<*mut u64> {
    // SAFETY: the symbol, where there is one, is a constant `ptrdiff_t`.
    static OFFSET: LazyLock<Option<isize>> = LazyLock::new(|| unsafe {
        libc::dlsym(libc::RTLD_DEFAULT, c"__rseq_offset".as_ptr()).cast::<isize>().as_ref().copied()
    });

    let offset = OFFSET.filter(|_| cfg!(target_arch = "x86_64"))?;
    // SAFETY: on x86-64 a `pthread_t` is the thread pointer, from which the offset leads to the
    // structure. Its second field is negative unless the kernel keeps it up.
    unsafe {
        let area = (libc::pthread_self() as *mut u8).offset(offset);
        (area.cast::<i32>().add(1).read_volatile() >= 0).then(|| area.cast::<u64>().add(1))
    }
}
