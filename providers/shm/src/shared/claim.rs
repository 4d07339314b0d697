//! A lock that survives the death of its holder.

use std::{
    sync::atomic::{AtomicU64, Ordering::*},
    thread,
    time::{Duration, Instant},
};

use ibvrs_core::log;

use crate::fabric::{MEMBER_BITS, Member};

const HOLDER: u64 = (1 << MEMBER_BITS) - 1;
/// Added by each taking, so that a watcher can tell one holding from the same member's next.
const TURN: u64 = 1 << MEMBER_BITS;
/// How long a request waits for a claim before it is put aside to be retried.
const BRIEFLY: Duration = Duration::from_micros(200);

crate::shared_struct! {
    /// Holds the id of the member that has it. It is taken from a member that is gone, and never
    /// from one that is only stopped, which may yet finish what it began.
    ///
    /// Taking is sequentially consistent: a holder sees what was stored before someone last found
    /// the claim free, which is what [`wait_out`](Self::wait_out) is for.
    #[derive(Default)]
    pub struct Claim {
        word: AtomicU64,
    }
}

/// A claim, until this is dropped.
#[must_use]
pub struct Held<'a> {
    word: &'a AtomicU64,
    turn: u64,
}

impl Drop for Held<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        self.word.store(self.turn, Release);
    }
}

impl Claim {
    #[inline(always)]
    pub fn try_take(&self, me: &Member) -> Option<Held<'_>> {
        let free = self.word.load(Relaxed) & !HOLDER;
        let turn = free.wrapping_add(TURN);
        self.word.compare_exchange(free, turn | me.id(), SeqCst, Relaxed).ok()?;
        Some(Held { word: &self.word, turn })
    }

    /// Takes a claim that nobody else can want now, with a plain store. It is not sure to be seen
    /// until after a fence.
    #[inline(always)]
    pub fn take_alone(&self, me: &Member) -> Held<'_> {
        let turn = (self.word.load(Relaxed) & !HOLDER).wrapping_add(TURN);
        self.word.store(turn | me.id(), Relaxed);
        Held { word: &self.word, turn }
    }

    /// Takes the claim unless a living member has it.
    #[inline(always)]
    pub fn take(&self, me: &Member) -> Option<Held<'_>> {
        self.try_take(me).or_else(|| self.is_free(me).then(|| self.try_take(me))?)
    }

    /// As [`take`](Self::take), after waiting as long as a running holder should need.
    #[inline(always)]
    pub fn take_soon(&self, me: &Member) -> Option<Held<'_>> {
        self.try_take(me).or_else(|| self.contend(me))
    }

    #[cold]
    fn contend(&self, me: &Member) -> Option<Held<'_>> {
        let start = Instant::now();
        while start.elapsed() < BRIEFLY {
            if self.word.load(Relaxed) & HOLDER != 0 {
                thread::yield_now();
            } else if let Some(held) = self.try_take(me) {
                return Some(held);
            }
        }
        self.take(me)
    }

    /// Whether anyone is recorded as the holder, alive or not.
    pub fn is_held(&self) -> bool {
        self.holding().is_some()
    }

    /// Whether no living member has the claim. It is released for one that is gone.
    #[cold]
    pub fn is_free(&self, me: &Member) -> bool {
        let word = self.word.load(SeqCst);
        word & HOLDER == 0
            || me.is_gone(word & HOLDER)
                && self.word.compare_exchange(word, word & !HOLDER, SeqCst, SeqCst).is_ok()
    }

    /// Waits until whoever has the claim now is done with it, or gone.
    pub fn wait_out(&self, waiter: &mut Waiter<'_>) {
        let word = self.word.load(SeqCst);
        while word & HOLDER != 0 && self.word.load(SeqCst) == word && !self.is_free(waiter.me) {
            waiter.pause();
        }
    }

    /// What tells the present holding from all others, if anyone is recorded as the holder.
    pub fn holding(&self) -> Option<u64> {
        Some(self.word.load(SeqCst)).filter(|word| word & HOLDER != 0)
    }

    /// Waits for the end of a [`holding`](Self::holding), for as long as a short one lasts.
    pub fn passes_soon(&self, holding: u64, me: &Member) -> bool {
        let start = Instant::now();
        while self.word.load(SeqCst) == holding {
            if start.elapsed() > BRIEFLY {
                return self.is_free(me);
            }
            thread::yield_now();
        }
        true
    }

    /// Waits for the claim, however long that takes.
    pub fn wait_for(&self, waiter: &mut Waiter<'_>) -> Held<'_> {
        loop {
            match self.take(waiter.me) {
                Some(held) => return held,
                None => waiter.pause(),
            }
        }
    }
}

/// A control call that cannot return while a peer is at work, and says so once if that lasts.
pub struct Waiter<'a> {
    me: &'a Member,
    doing: &'static str,
    since: Option<Instant>,
    said: bool,
}

impl<'a> Waiter<'a> {
    pub fn new(me: &'a Member, doing: &'static str) -> Self {
        Self { me, doing, since: None, said: false }
    }

    pub fn pause(&mut self) {
        let waited = self.since.get_or_insert_with(Instant::now).elapsed();
        if waited > log::PATIENCE && !std::mem::replace(&mut self.said, true) {
            log::say(format_args!(
                "{} waits for a peer that is stopped in the middle of a copy; continue or kill it",
                self.doing
            ));
        }
        if waited < BRIEFLY {
            thread::yield_now();
        } else {
            thread::sleep((waited / 4).min(Duration::from_millis(20)));
        }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::AtomicBool;

    use super::*;
    use crate::Fabric;

    fn members() -> (tempfile::TempDir, Member, Member) {
        let folder = tempfile::tempdir().unwrap();
        let fabric = Fabric::at(folder.path().join("fabric")).unwrap();
        (folder, Member::join(&fabric).unwrap(), Member::join(&fabric).unwrap())
    }

    #[test]
    fn a_claim_is_taken_from_the_dead_and_never_from_the_living() {
        let ((_folder, first, second), claim) = (members(), Claim::default());
        std::mem::forget(claim.take(&first).unwrap());
        assert!(claim.take_soon(&second).is_none() && claim.take(&first).is_none());
        drop(first);
        assert!(claim.take(&second).is_some());
        assert!(!claim.is_held());
    }

    #[test]
    fn waiting_out_ends_though_the_holder_takes_it_again() {
        let ((_folder, first, second), claim) = (members(), Claim::default());
        let (released, held) = (AtomicBool::new(false), claim.take(&first).unwrap());
        thread::scope(|scope| {
            let waiter = scope.spawn(|| {
                claim.wait_out(&mut Waiter::new(&second, "a test"));
                assert!(released.load(SeqCst));
            });
            thread::sleep(Duration::from_millis(20));
            released.store(true, SeqCst);
            drop(held);
            while !waiter.is_finished() {
                let _again = claim.take(&first).unwrap();
                thread::sleep(Duration::from_millis(1));
            }
        });
    }
}
