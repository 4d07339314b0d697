//! Keeping an atomic on cold pages apart from the requests of *other* endpoints that have the same
//! memory: those of the same process, or of any that has the same shared mapping.
//!
//! The atomic locks its word, and then waits for the writes that are announced. A write announces
//! itself, and then gives way to the words that are locked.

use super::{Access, Holder, Lock, Locked};
use crate::{
    limits::SLOT_BITS,
    os::{self, Evicted, LINE, Span},
};

const WORDS: usize = 512;
const WRITES: usize = 128;
/// Any two mappings of a word agree on its place in a page, and so on which of these lines it is in.
const LINES: usize = 4096 / LINE;

crate::shared_struct! {
    /// The note of each lock is an [`Owner`].
    pub struct Aliases {
        /// First those of words. Holding one of the rest announces a write.
        pub locks: [Lock; WORDS + WRITES],
    }
}

/// Whose memory a request is for.
#[derive(Clone, Copy)]
pub struct Owner {
    /// The only process that can have the memory, or 0. Unrelated processes seldom share a lock.
    pub process: u32,
    /// That of the endpoint in which the request has its lane.
    pub slot: u32,
}

impl Owner {
    fn pack(self) -> u32 {
        self.process << SLOT_BITS | self.slot
    }

    pub fn unpack(note: u32) -> Self {
        Self { process: note >> SLOT_BITS, slot: note % (1 << SLOT_BITS) }
    }

    fn index_of(self, line: usize) -> usize {
        (line % LINES + self.process as usize * 37) % WORDS
    }
}

/// A lock, or else the index of the one to wait for.
pub type Tried<'a> = Result<Result<Locked<'a>, usize>, Evicted>;

impl Aliases {
    /// The atomic then waits for the [`writes`](Self::writes).
    pub fn lock_word<'a>(&'a self, access: &'a Access<'a>, owner: Owner, word: usize) -> Tried<'a> {
        let index = owner.index_of(word / LINE);
        Ok(self.take(access, owner, index)?.ok_or(index))
    }

    /// The locks and holders of the writes that may be to the same memory.
    pub fn writes(&self, owner: Owner) -> impl Iterator<Item = (usize, Holder)> {
        (WORDS..WORDS + WRITES).filter_map(move |index| Some((index, self.holder(index, owner)?)))
    }

    /// Keeps atomics off these bytes.
    pub fn announce_write<'a>(
        &'a self,
        access: &'a Access<'a>,
        owner: Owner,
        bytes: Span,
    ) -> Tried<'a> {
        let index_of = |turn| WORDS + (access.thread() as usize + turn) % WRITES;
        let free =
            (0..WRITES).find_map(|turn| self.take(access, owner, index_of(turn)).transpose());
        let Some(announcement) = free.transpose()? else { return Ok(Err(index_of(0))) };
        let lines = bytes.address / LINE..(bytes.address + bytes.length).div_ceil(LINE);
        let mut words = lines.take(LINES).map(|line| owner.index_of(line));
        Ok(words.find(|&index| self.holder(index, owner).is_some()).map_or(Ok(announcement), Err))
    }

    fn take<'a>(
        &'a self,
        access: &'a Access<'a>,
        owner: Owner,
        index: usize,
    ) -> Result<Option<Locked<'a>>, Evicted> {
        self.locks[index].try_take(access, |_| owner.pack()).inspect(|_| os::fence_after_exchange())
    }

    /// Who holds a lock, if that is for memory that `owner` may have too.
    pub fn holder(&self, index: usize, owner: Owner) -> Option<Holder> {
        let (holder, note) = self.locks[index].holding()?;
        (Owner::unpack(note).process == owner.process).then_some(holder)
    }
}
