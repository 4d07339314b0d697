//! A lock between processes that is taken from a holder who stops or dies.
//!
//! Its holder also holds a [lane](super::Lanes), and its word names that holding. Once the holding is
//! over, by eviction for instance, anyone may release the lock. Nobody waits for a lock while in a lane.

use std::{
    sync::atomic::{AtomicU64, Ordering::*},
    time::Duration,
};

use super::{Access, Holder, lanes::TURN_BITS};
use crate::os::{self, Backoff, Evicted};

/// Who has waited so long goes before the others.
const STARVED: Duration = Duration::from_millis(1);
/// For how many microseconds they give way to it, unless it asks again. It may have been stopped.
const COURTESY: u32 = 400;

const HELD: u64 = 1;

crate::shared_struct! {
    pub struct Lock {
        /// From the lowest bit: [`HELD`], the holder's lane and turn, and a *note* of 32 bits. That is
        /// the user's, and changes in one step with the lock.
        word: AtomicU64,
        /// The id of a starved thread above the time at which it last asked, or 0.
        wanted: AtomicU64,
    }
}

/// Releases the lock when dropped, unless its holder has been evicted.
pub struct Locked<'a> {
    lock: &'a Lock,
    access: &'a Access<'a>,
    /// What the release leaves in the word.
    pub note: u32,
}

fn holding(word: u64) -> Option<(Holder, u32)> {
    let holder = Holder { lane: (word >> 1) as u8, turn: word as u32 >> 9 };
    (word & HELD != 0).then_some((holder, (word >> 32) as u32))
}

fn microseconds() -> u32 {
    (os::clock() / 1000) as u32
}

impl Lock {
    /// Whether it is held or waited for. The caller has just taken a lane.
    #[inline(always)]
    pub fn is_in_demand(&self) -> bool {
        self.word.load(SeqCst) & HELD | self.wanted.load(Relaxed) != 0
    }

    /// Its holder and its note, if it is held.
    pub fn holding(&self) -> Option<(Holder, u32)> {
        holding(self.word.load(SeqCst))
    }

    /// For the owner of what it guards, when nobody can be using that.
    pub fn reset(&self) {
        self.word.store(0, Relaxed);
    }

    /// Takes it and changes its note, unless it is held or it is another's turn.
    #[inline]
    pub fn try_take<'a>(
        &'a self,
        access: &'a Access<'a>,
        note: impl FnOnce(u32) -> u32,
    ) -> Result<Option<Locked<'a>>, Evicted> {
        const { assert!(9 + TURN_BITS == 32) };
        let (found, wanted) = (self.word.load(Relaxed), self.wanted.load(Relaxed));
        if found & HELD != 0 || wanted != 0 && self.gives_way(wanted, access.thread()) {
            return Ok(None);
        }
        let (Holder { lane, turn }, note) = (access.holder(), note((found >> 32) as u32));
        let taken = u64::from(note) << 32 | u64::from(turn) << 9 | u64::from(lane) << 1 | HELD;
        if access.guard.compare_and_swap(&self.word, found, taken)? != found {
            return Ok(None);
        }
        if wanted != 0 {
            let _ = self.wanted.compare_exchange(wanted, 0, Relaxed, Relaxed);
        }
        Ok(Some(Locked { lock: self, access, note }))
    }

    #[cold]
    fn gives_way(&self, wanted: u64, me: u32) -> bool {
        wanted >> 32 != me.into() && microseconds().wrapping_sub(wanted as u32) < COURTESY
    }

    /// Waits a little, outside any lane, after a try has failed.
    ///
    /// `abandoned` gets the holder and the note. If that holding is over, it works out how far it
    /// came, and returns the note to release the lock with.
    #[cold]
    pub fn wait(
        &self,
        me: u32,
        backoff: &mut Backoff,
        abandoned: impl FnOnce(Holder, u32) -> Option<u32>,
    ) {
        let found = self.word.load(SeqCst);
        if let Some(note) = holding(found).and_then(|(holder, note)| abandoned(holder, note)) {
            let _ = self.word.compare_exchange(found, u64::from(note) << 32, SeqCst, Relaxed);
            return;
        }
        if backoff.waited() >= STARVED {
            let ask = |wanted| {
                let mine = u64::from(me) << 32 | u64::from(microseconds());
                (wanted == 0 || !self.gives_way(wanted, me)).then_some(mine)
            };
            if self.wanted.fetch_update(Relaxed, Relaxed, ask).is_ok()
                && Backoff::spin_until(|| self.word.load(Relaxed) & HELD == 0)
            {
                return;
            }
        }
        backoff.pause();
    }
}

impl Locked<'_> {
    /// Releases it, and says whether the note has taken effect.
    pub fn release(self) -> Result<(), Evicted> {
        std::mem::ManuallyDrop::new(self).store_note()
    }

    #[inline(always)]
    fn store_note(&self) -> Result<(), Evicted> {
        self.access.guard.store(&self.lock.word, u64::from(self.note) << 32)
    }
}

impl Drop for Locked<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        let _ = self.store_note();
    }
}
