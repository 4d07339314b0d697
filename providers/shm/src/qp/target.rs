//! What a sender keeps of its peer's QP, and how it chooses a message's way there.
//!
//! A message is *carried* in the inbox, for the receiver to copy out, or the sender *lands* it in
//! the receive's buffers. Carrying copies twice, but on two cores at once and with no system call.

#![allow(unsafe_code)]

use std::{
    hint::spin_loop,
    sync::{Arc, atomic::Ordering::*},
    time::{Duration, Instant},
};

use super::Obstacle;
use crate::{
    fabric::{Peer, SharedPool},
    os::Span,
    shared::{Inbox, Message, QpRecord},
};

/// From this length on, a message is landed if that takes only plain stores.
const STRAIGHT: u32 = 1024;
/// How long a receiver that polls may take to make room.
const PROMPTLY: Duration = Duration::from_micros(30);

/// The peer's QP, once it has been seen ready.
pub struct Target {
    pub inbox: Inbox,
    /// That of its SRQ, with that one's PD.
    pub pool: Option<(Arc<SharedPool>, u32)>,
    pub generation: u32,
    /// Whether messages may be in the inbox that are not in place.
    pub unplaced: bool,
    /// How much of the inbox's buffer was last seen freed, and how many of its messages completed.
    freed: u32,
    pub completed: u32,
}

impl Target {
    #[cold]
    pub fn map(peer: &Peer, qp: u32, generation: u32) -> Result<Self, Obstacle> {
        let record = peer.segment.qp(qp);
        let unmapped = |_| Obstacle::Silence("the peer's QP cannot be mapped");
        let pool = match record.settings.source.load(Relaxed) {
            0 => None,
            srq => Some((
                peer.pool(srq).map_err(unmapped)?,
                peer.segment.qp(srq).settings.pd.load(Relaxed),
            )),
        };
        Ok(Self {
            inbox: peer.segment.inbox(qp, record.settings.shape()).map_err(unmapped)?,
            pool,
            generation,
            unplaced: true,
            freed: record.placement.buffered.load(Relaxed),
            completed: record.placement.completed.load(Relaxed),
        })
    }

    /// Adds a message to the inbox with its data, unless that is better landed.
    ///
    /// # Safety
    ///
    /// `data` is readable, and `message.length` bytes long in all.
    #[inline(always)]
    pub unsafe fn try_carry(
        &mut self,
        record: &QpRecord,
        message: Message,
        data: &[Span],
        is_shared: impl FnOnce() -> bool,
    ) -> bool {
        let carried = match message.length as usize <= Inbox::IN_LINE {
            // SAFETY: the caller's promise, and the length was just checked.
            true => unsafe {
                self.inbox.carry_in_line(&record.arrivals, message, data);
                true
            },
            false if message.length >= STRAIGHT && is_shared() => false,
            // SAFETY: the caller's promise.
            false => unsafe { self.try_buffer(record, message, data) },
        };
        self.unplaced |= carried;
        carried
    }

    #[inline(never)]
    unsafe fn try_buffer(&mut self, record: &QpRecord, message: Message, data: &[Span]) -> bool {
        let Some(room) = self.inbox.room(&record.arrivals, message.length) else { return false };
        let (mut since, freed) = (None, &record.placement.buffered);
        if !room.is_free(self.freed) {
            self.freed = freed.load(Acquire);
        }
        while !room.is_free(self.freed) {
            if since.get_or_insert_with(Instant::now).elapsed() > PROMPTLY {
                return false;
            }
            spin_loop();
            self.freed = freed.load(Acquire);
        }
        // SAFETY: the caller's promise, and the room is for this length.
        unsafe { self.inbox.carry_in_buffer(&record.arrivals, message, data, room) };
        true
    }
}
