//! Records of a board that stay at hand, so that each request need not look for them again.

#![allow(unsafe_code)]

use std::{cell::Cell, ptr::NonNull, sync::Arc};

use super::{Board, Key, QueueRecord, Record};

/// A QP's record and the board that it is on, with the key that was last found there.
#[derive(Clone)]
pub struct Held {
    board: Arc<Board>,
    qp: NonNull<QueueRecord>,
    key: Cell<Option<NonNull<Key>>>,
}

// SAFETY: the pointers stand for shared references into the board, which is `Sync`.
unsafe impl Send for Held {}

impl Held {
    /// `None` if the board has no such record.
    pub fn new(board: &Arc<Board>, index: u32) -> Option<Self> {
        Some(Self {
            board: board.clone(),
            qp: board.at::<QueueRecord>(index)?.into(),
            key: Cell::new(None),
        })
    }

    #[inline(always)]
    pub fn board(&self) -> &Board {
        &self.board
    }

    #[inline(always)]
    pub fn qp(&self) -> &QueueRecord {
        // SAFETY: a board keeps its records mapped for as long as it exists.
        unsafe { self.qp.as_ref() }
    }

    /// The newest region of the QP's context that has had this rkey.
    #[inline(always)]
    pub fn rkey(&self, rkey: u32) -> Option<&Key> {
        let is_it =
            |it: &Key| it.context.get() == self.qp().context.get() && it.is_remote.get() != 0;
        // SAFETY: as for the QP.
        let last = self.key.get().map(|key| unsafe { key.as_ref() });
        last.filter(|it| it.entry().key() == rkey.into() && it.entry().is_live() && is_it(it))
            .or_else(|| {
                let found = self.board.search(rkey.into(), &is_it)?.1;
                self.key.set(Some(found.into()));
                Some(found)
            })
    }
}
