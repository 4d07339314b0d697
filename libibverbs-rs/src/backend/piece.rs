//! The arguments and the result of the commonest posts, in forms that cross an indirect call in registers.

use std::mem::MaybeUninit;

use ibvrs_abi::verbs::ibv_sge;
use ibvrs_core::Rejected;

/// An `ibv_sge` as two words.
#[derive(Clone, Copy, Debug)]
pub struct Piece(u64, u64);

impl From<ibv_sge> for Piece {
    #[inline(always)]
    fn from(sge: ibv_sge) -> Self {
        Self(sge.addr, u64::from(sge.length) | u64::from(sge.lkey) << 32)
    }
}

impl From<Piece> for ibv_sge {
    #[inline(always)]
    fn from(Piece(addr, rest): Piece) -> Self {
        Self { addr, length: rest as u32, lkey: (rest >> 32) as u32 }
    }
}

/// Where a post that returns `false` says why.
pub struct Why(MaybeUninit<Rejected>);

impl Why {
    /// Returns whether the post has succeeded.
    #[inline(always)]
    pub(super) fn note(&mut self, outcome: Result<(), Rejected>) -> bool {
        outcome.map_err(|rejected| self.0.write(rejected)).is_ok()
    }

    /// # Safety
    ///
    /// `post` returns what its argument has [noted](Self::note).
    #[inline(always)]
    pub unsafe fn ask(post: impl FnOnce(&mut Self) -> bool) -> Result<(), Rejected> {
        let mut why = Self(MaybeUninit::uninit());
        if post(&mut why) {
            return Ok(());
        }
        std::hint::cold_path();
        // SAFETY: a failure has been noted.
        Err(unsafe { why.0.assume_init() })
    }
}
