//! Posted receives, as senders read them.

#![allow(unsafe_code)]

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use ibvrs_abi::verbs::*;
use ibvrs_core::{Errno, Error, Result};

use super::{Keys, Need, Place, Places};
use crate::limits::{MAX_SGE, MAX_WR};

pub(super) const LINE: usize = 64;

crate::shared_struct! {
    /// Followed by its SGEs.
    pub struct ReceiveHead {
        /// Whether it is on offer, in the terms of the queue that it is in.
        pub state: AtomicU64,
        sges: AtomicU64,
    }

    pub struct SharedSge {
        address: AtomicU64,
        key_and_length: AtomicU64,
    }
}

impl SharedSge {
    #[inline(always)]
    fn load(&self) -> ibv_sge {
        let (addr, rest) = (self.address.load(Relaxed), self.key_and_length.load(Relaxed));
        ibv_sge { addr, length: rest as u32, lkey: (rest >> 32) as u32 }
    }

    #[inline(always)]
    fn store(&self, ibv_sge { addr, length, lkey }: ibv_sge) {
        self.address.store(addr, Relaxed);
        self.key_and_length.store(u64::from(lkey) << 32 | u64::from(length), Relaxed);
    }
}

/// The sizes of a queue of receives.
#[derive(Clone, Copy, Debug)]
pub struct Shape {
    /// A power of two.
    pub depth: u32,
    pub max_sge: u32,
}

impl Shape {
    /// The distance between two receives, if the shape is one that a queue can have.
    pub(super) fn stride(self) -> Result<usize> {
        if !self.depth.is_power_of_two() || self.depth > MAX_WR || self.max_sge > MAX_SGE {
            return Err(Error::new(Errno::EPROTO, "a queue's shared state is corrupt"));
        }
        let size = size_of::<ReceiveHead>() + self.max_sge as usize * size_of::<SharedSge>();
        Ok(size.next_multiple_of(LINE))
    }

    /// The entry of a ring that an ordinal, or any other number, stands for.
    #[inline(always)]
    pub(super) fn index(self, ordinal: u32) -> usize {
        (ordinal & (self.depth - 1)) as usize
    }
}

/// Why a receive cannot take a message.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Unfit {
    TooShort,
    Protection(&'static str),
}

impl Unfit {
    /// How the receive completes.
    pub fn status(self) -> ibv_wc_status {
        match self {
            Self::TooShort => IBV_WC_LOC_LEN_ERR,
            Self::Protection(_) => IBV_WC_LOC_PROT_ERR,
        }
    }
}

/// One receive.
#[derive(Clone, Copy)]
pub struct Receive<'a> {
    pub(super) head: &'a ReceiveHead,
    room: &'a [SharedSge],
}

impl Receive<'_> {
    /// # Safety
    ///
    /// A mapping has [`Shape::stride`] bytes at `start`, which is aligned, for the lifetime.
    #[inline(always)]
    pub(super) unsafe fn at(start: *const u8, shape: Shape) -> Self {
        let head = start.cast::<ReceiveHead>();
        // SAFETY: the caller's promise.
        unsafe {
            Self {
                head: &*head,
                room: std::slice::from_raw_parts(head.add(1).cast(), shape.max_sge as usize),
            }
        }
    }

    /// Writes at most `max_sge` SGEs, which are not seen until the receive is offered.
    #[inline(always)]
    pub fn write(self, sges: &[ibv_sge]) {
        self.head.sges.store(sges.len() as u64, Relaxed);
        self.room.iter().zip(sges).for_each(|(to, &sge)| to.store(sge));
    }

    /// [`destination`](Self::destination), for the usual receive: one whose first buffer is
    /// [resident](Keys::resident) and takes the whole message.
    #[inline(always)]
    pub fn first(self, length: u32, keys: &Keys, need: Need) -> Option<Place> {
        let sge = self.room.first().filter(|_| self.head.sges.load(Relaxed) != 0)?.load();
        if length <= sge.length { keys.resident(ibv_sge { length, ..sge }, need) } else { None }
    }

    /// Finds where, in its owner's address space, it puts a message of `length` bytes.
    #[inline(always)]
    pub fn destination(
        self,
        length: u32,
        keys: &Keys,
        need: Need,
        places: &mut Places,
    ) -> Result<(), Unfit> {
        let sges =
            self.room.iter().take(self.head.sges.load(Relaxed) as usize).map(SharedSge::load);
        match keys.translate_list(sges, length, need, places) {
            Ok(0) => Ok(()),
            Ok(_) => Err(Unfit::TooShort),
            Err(why) => Err(Unfit::Protection(why)),
        }
    }
}
