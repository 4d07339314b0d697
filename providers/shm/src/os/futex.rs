//! Words in shared memory that the kernel takes part in.

use std::{
    ptr,
    sync::atomic::{AtomicU32, AtomicUsize, Ordering::*},
    time::Duration,
};

use ibvrs_core::Errno;
use nix::sys::time::TimeSpec;

crate::shared_struct! {
    /// Wakes one thread from any process. Ringing costs a system call only if the thread sleeps.
    #[repr(align(64))]
    pub struct Doorbell {
        state: AtomicU32,
    }

    /// Says whether a thread still runs: when it ends in any way, the kernel marks the word, and
    /// does so before its process id can be reused.
    pub struct Liveness {
        owner: AtomicU32,
    }
}

/// Sleeps if the word has this value, until any process wakes it or the time is up.
pub fn sleep_while(word: &AtomicU32, value: u32, limit: Option<Duration>) {
    let limit = limit.map(TimeSpec::from_duration);
    let limit = limit.as_ref().map_or(ptr::null(), |limit| limit.as_ref());
    // SAFETY: the kernel reads the word and the optional `timespec`.
    unsafe { libc::syscall(libc::SYS_futex, word.as_ptr(), libc::FUTEX_WAIT, value, limit) };
}

/// Wakes the thread that sleeps on the word.
pub fn wake(word: &AtomicU32) {
    // SAFETY: waking reads no memory.
    unsafe { libc::syscall(libc::SYS_futex, word.as_ptr(), libc::FUTEX_WAKE, 1) };
}

const QUIET: u32 = 0;
const ASLEEP: u32 = 1;
/// Ringing leaves `ASLEEP` set, so that if one ringer dies before its system call, the next wakes.
const RUNG: u32 = 2;

impl Doorbell {
    pub fn ring(&self) {
        if self.state.fetch_or(RUNG, SeqCst) & ASLEEP != 0 {
            wake(&self.state);
        }
    }

    /// Rings without believing the word, which a stray store may have cleared under the sleeper.
    pub fn insist(&self) {
        self.state.fetch_or(RUNG, SeqCst);
        wake(&self.state);
    }

    /// Sleeps until the bell rings or the time is up, unless it rang since the last call.
    pub fn wait(&self, limit: Option<Duration>) {
        if self.state.compare_exchange(QUIET, ASLEEP, SeqCst, SeqCst).is_ok() {
            sleep_while(&self.state, ASLEEP, limit);
        }
        self.state.swap(QUIET, SeqCst);
    }
}

/// The kernel's `robust_list_head`, followed by the list's only entry.
#[derive(Default)]
#[repr(C)]
pub struct RobustList {
    first: AtomicUsize,
    /// From an entry to its word.
    offset: AtomicUsize,
    pending: AtomicUsize,
    entry: AtomicUsize,
}

impl Liveness {
    /// Ties the word to the calling thread, which loses the use of robust mutexes.
    ///
    /// # Safety
    ///
    /// The word and `list` stay where they are until the thread has ended.
    pub unsafe fn start(&self, list: &RobustList) -> Result<(), Errno> {
        let (head, entry) = (ptr::from_ref(list) as usize, list.entry.as_ptr() as usize);
        list.first.store(entry, Relaxed);
        list.entry.store(head, Relaxed);
        list.offset.store((self.owner.as_ptr() as usize).wrapping_sub(entry), Relaxed);
        // SAFETY: the list is well formed, and the caller keeps it so.
        let thread = unsafe {
            Errno::result(libc::syscall(libc::SYS_set_robust_list, head, 3 * size_of::<usize>()))?;
            libc::gettid()
        };
        self.owner.store(thread.cast_unsigned(), SeqCst);
        Ok(())
    }

    /// The thread's id in its own PID namespace. The kernel makes it 0 when the thread ends.
    #[inline(always)]
    pub fn thread(&self) -> u32 {
        self.owner.load(Acquire) & libc::FUTEX_TID_MASK
    }

    #[cfg(target_arch = "x86_64")]
    pub(super) fn as_ptr(&self) -> *const u32 {
        self.owner.as_ptr()
    }

    #[inline(always)]
    pub fn is_alive(&self) -> bool {
        self.thread() != 0
    }
}

#[cfg(test)]
mod tests {
    use std::{sync::mpsc, thread};

    use super::*;

    #[test]
    fn a_liveness_word_ends_with_its_thread() {
        let word: &Liveness = Box::leak(Box::new(Liveness { owner: 0.into() }));
        let (started, running) = mpsc::sync_channel(0);
        let thread = thread::spawn(move || {
            // SAFETY: both are leaked.
            unsafe { word.start(Box::leak(Box::default())) }.unwrap();
            (0..2).for_each(|_| started.send(()).unwrap());
        });
        running.recv().unwrap();
        assert!(word.is_alive());
        running.recv().unwrap();
        thread.join().unwrap();
        assert!(!word.is_alive());
    }

    #[test]
    fn no_ring_is_lost() {
        let [there, back] = [(); 2].map(|()| Doorbell { state: QUIET.into() });
        let turn = AtomicU32::new(0);
        let play = |mine: &Doorbell, theirs: &Doorbell, parity| {
            for step in (parity..4000).step_by(2) {
                while turn.load(SeqCst) != step {
                    mine.wait(None);
                }
                turn.store(step + 1, SeqCst);
                theirs.ring();
            }
        };
        thread::scope(|scope| {
            scope.spawn(|| play(&there, &back, 1));
            play(&back, &there, 0);
        });
        assert_eq!(turn.into_inner(), 4000);
    }
}
