//! Who is at work on an endpoint's memory and queues.
//!
//! A requester takes a *lane* before it reads a QP's state or a key, and keeps it while it acts on
//! what it read. Whoever takes a right away publishes that first, and then waits out the lanes that are
//! held. A holder that has stopped is not waited for but *evicted*: all its stores are
//! [guarded](crate::os::Guard) by the lane's word, so it makes none when it continues, and starts again.

use std::sync::atomic::{AtomicU32, AtomicU64, Ordering::*, fence};

use crate::{
    limits::{MAX_QP, QP_INDEX_BITS},
    os::{self, Backoff, EVICTED, Guard, Poster, Span, ThreadState, UNGUARDED},
};

/// So many requesters can be at work on one endpoint, or stopped there, before the next has to wait.
const LANES: usize = 256;

// A lane's word has five flags, the holder's thread id, the index of the QP, and a count of turns.
/// The holder was found stopped after its eviction.
const STILL: u64 = 4;
/// The request may write to registered memory.
pub const WRITES: u64 = 8;
/// It may be in a system call that copies. It neither allocates nor locks meanwhile.
const COPYING: u64 = 16;
const THREAD_SHIFT: u32 = 5;
const QP_SHIFT: u32 = THREAD_SHIFT + 22;
const TURN_SHIFT: u32 = QP_SHIFT + QP_INDEX_BITS;
pub(super) const TURN_BITS: u32 = 64 - TURN_SHIFT;

crate::shared_struct! {
    pub struct Lanes {
        /// No lane after this one has ever been taken.
        last: AtomicU32,
        lanes: [Lane; LANES],
    }

    #[repr(align(64))]
    pub struct Lane {
        word: AtomicU64,
        /// The holder's process id above its thread id, once it has come so far.
        process: AtomicU64,
        /// The `iovec`s that its system call copies from. A tracer may hold a thread that has entered
        /// the kernel, past any guard, so an eviction also makes the first address invalid.
        source: [[AtomicU64; 2]; 2],
    }
}

/// A lane's word at some time.
#[derive(Clone, Copy, PartialEq)]
pub struct Holding(u64);

impl Holding {
    #[inline(always)]
    fn thread(self) -> u32 {
        (self.0 >> THREAD_SHIFT) as u32 % (1 << (QP_SHIFT - THREAD_SHIFT))
    }

    #[inline(always)]
    fn turn(self) -> u32 {
        (self.0 >> TURN_SHIFT) as u32
    }

    /// The word of a free lane, in the next turn.
    #[inline(always)]
    fn ended(self) -> u64 {
        (self.0 | ((1 << TURN_SHIFT) - 1)).wrapping_add(1)
    }

    /// Whether there is a holder that can still store.
    fn is_active(self) -> bool {
        self.thread() != 0 && self.0 & STILL == 0
    }

    pub fn is_for(self, qp: u32) -> bool {
        (self.0 >> QP_SHIFT) as usize % MAX_QP == qp as usize % MAX_QP
    }

    pub fn writes(self) -> bool {
        self.0 & WRITES != 0
    }

    pub fn is_copying(self) -> bool {
        self.0 & COPYING != 0
    }
}

/// One holding of a lane, as a [`Lock`](super::Lock) names it.
#[derive(Clone, Copy, PartialEq)]
pub struct Holder {
    pub(super) lane: u8,
    pub(super) turn: u32,
}

/// A lane that this thread holds, until it is dropped.
pub struct Access<'a> {
    pub guard: Guard<'a>,
    lane: &'a Lane,
    index: u8,
    taken: Holding,
}

impl Lanes {
    /// Takes a lane for a request to `qp`, with or without [`WRITES`]. It tries `usual` first, and
    /// leaves the one that it took there, so that busy requesters soon have a lane each.
    ///
    /// This is a sequentially consistent fence.
    #[inline(always)]
    pub fn take<'a>(
        &'a self,
        usual: &mut u8,
        poster: &'a Poster,
        qp: u32,
        writes: u64,
    ) -> Option<Access<'a>> {
        let (thread, qp) = (u64::from(poster.id()), u64::from(qp % MAX_QP as u32));
        let holding = qp << QP_SHIFT | thread << THREAD_SHIFT | writes | poster.guard_flags();
        let taken = match self.lanes[usize::from(*usual)].try_take(holding) {
            Some(taken) => taken,
            None => self.take_any(usual, holding)?,
        };
        os::fence_after_exchange();
        let lane = &self.lanes[usize::from(*usual)];
        lane.process.store(u64::from(poster.process()) << 32 | thread, Relaxed);
        // See `has_not_begun`.
        std::sync::atomic::compiler_fence(SeqCst);
        Some(Access { guard: Guard::new(&lane.word, poster), lane, index: *usual, taken })
    }

    #[cold]
    fn take_any(&self, usual: &mut u8, holding: u64) -> Option<Holding> {
        (0..=u8::MAX).zip(&self.lanes).find_map(|(index, lane)| {
            *usual = index;
            self.last.fetch_max(index.into(), SeqCst);
            lane.try_take(holding)
        })
    }

    fn used(&self) -> &[Lane] {
        &self.lanes[..=self.last.load(SeqCst) as usize % LANES]
    }

    /// Returns once no holding that has begun, and that `matters`, can store any more. The caller is
    /// in the endpoint's PID namespace. This neither allocates nor locks.
    pub fn wait_out(&self, matters: impl Fn(Holding) -> bool) {
        fence(SeqCst);
        self.used().iter().for_each(|lane| lane.wait_out(&matters));
    }

    /// Whether a holding is over. One that `is_overdue` is evicted if its thread has stopped.
    pub fn has_ended(&self, holder: Holder, is_overdue: bool) -> bool {
        let lane = &self.lanes[usize::from(holder.lane)];
        let lasts = || Some(lane.load()).filter(|it| it.is_active() && it.turn() == holder.turn);
        lasts().filter(|_| is_overdue).inspect(|&found| lane.evict_if_stopped(found));
        lasts().is_none()
    }

    /// Frees the lanes of threads that have ended, and evicts those that have stopped.
    pub fn sweep(&self) {
        for (lane, found) in self.used().iter().map(|lane| (lane, lane.load())) {
            if found.thread() != 0 {
                lane.evict_if_stopped(found);
            }
        }
    }
}

impl Lane {
    fn load(&self) -> Holding {
        Holding(self.word.load(SeqCst))
    }

    #[inline(always)]
    fn try_take(&self, holding: u64) -> Option<Holding> {
        let found = Holding(self.word.load(Relaxed));
        let taken = found.0 >> TURN_SHIFT << TURN_SHIFT | holding;
        (found.thread() == 0 && self.replace(found, taken)).then_some(Holding(taken))
    }

    #[inline(always)]
    fn replace(&self, found: Holding, new: u64) -> bool {
        self.word.compare_exchange(found.0, new, SeqCst, Relaxed).is_ok()
    }

    fn wait_out(&self, matters: impl Fn(Holding) -> bool) {
        let (mut found, mut backoff) = (self.load(), Backoff::default());
        let turn = found.turn();
        while found.is_active() && found.turn() == turn && matters(found) {
            if backoff.is_overdue() {
                self.evict_if_stopped(found);
                if found.0 & UNGUARDED != 0 && self.has_not_begun(found.thread()) {
                    return;
                }
            }
            backoff.pause();
            found = self.load();
        }
    }

    /// Whether the thread was off its processor, and had still not put its name here afterwards. A holder does
    /// that before it reads anything, so it is yet to see what the caller has published. This also passes over a
    /// damaged word that names a stranger, who could be neither evicted nor waited out.
    #[cold]
    fn has_not_begun(&self, thread: u32) -> bool {
        let is_named = || self.process.load(SeqCst) as u32 == thread;
        !is_named() && os::thread_state(None, thread) != ThreadState::Running && !is_named()
    }

    /// An evicted lane stays its holder's, whose guard and system call still look at it.
    #[cold]
    fn evict_if_stopped(&self, found: Holding) {
        let (thread, named) = (found.thread(), self.process.load(Relaxed));
        let process = (named as u32 == thread).then_some((named >> 32) as u32);
        let is_halted = |state| match state {
            ThreadState::Running => false,
            ThreadState::Blocked => !found.is_copying() || process.is_none(),
            ThreadState::Asleep | ThreadState::Stopped | ThreadState::Gone => true,
        };
        let (state, evicted) = (os::thread_state(process, thread), Holding(found.0 | EVICTED));
        if state == ThreadState::Gone {
            self.replace(found, found.ended());
        } else if thread == os::thread_id() {
            // We are the handler of a signal that has interrupted it.
            self.source[0][0].store(0, SeqCst);
            self.replace(found, evicted.0 | STILL);
        } else if is_halted(state) && found.0 & UNGUARDED == 0 && self.replace(found, evicted.0) {
            self.source[0][0].store(0, SeqCst);
            // It may have run since the first look, and passed a guard just before the eviction.
            if is_halted(os::thread_state(process, thread)) {
                self.replace(evicted, evicted.0 | STILL);
            }
        }
    }
}

impl Access<'_> {
    #[inline(always)]
    pub fn holder(&self) -> Holder {
        Holder { lane: self.index, turn: self.taken.turn() }
    }

    #[inline(always)]
    pub fn thread(&self) -> u32 {
        self.taken.thread()
    }

    /// Waits out the other holders whose requests write.
    pub fn wait_out_writers(&self, lanes: &Lanes) {
        fence(SeqCst);
        let others = lanes.used().iter().filter(|&lane| !std::ptr::eq(lane, self.lane));
        others.for_each(|lane| lane.wait_out(Holding::writes));
    }

    /// Runs `copy`, which neither allocates nor locks, after a sequentially consistent fence. It gets
    /// the spans to copy from, in a place where an eviction spoils them.
    pub fn copying<T>(&self, source: [Span; 2], copy: impl FnOnce(*const [Span; 2]) -> T) -> T {
        for ([address, length], span) in self.lane.source.iter().zip(source) {
            address.store(span.address as u64, Relaxed);
            length.store(span.length as u64, Relaxed);
        }
        self.lane.word.fetch_or(COPYING, SeqCst);
        os::fence_after_exchange();
        let outcome = copy(self.lane.source.as_ptr().cast());
        self.lane.word.fetch_and(!COPYING, Release);
        outcome
    }
}

impl Drop for Access<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        self.lane.word.store(self.taken.ended(), Release);
    }
}
