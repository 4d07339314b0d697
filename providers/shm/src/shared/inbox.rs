//! A connected QP's receives, and the messages that have consumed them.
//!
//! Message `n` answers receive `n`, and both rings have the same depth, so there is room for a
//! message whenever there is a receive for it. Neither ring has a shared index: an entry's stamp,
//! stored last, is its ordinal plus one. A small message thus crosses in one cache line.
//!
//! A line takes longer to cross between cores than all the rest of a message, and the next atomic
//! instruction waits for it. So each ring has twice the queue's depth, and its writer takes lines
//! that are not yet in use several at a time, by storing to them: some processors ignore a hint to
//! take a line that they already share.
//!
//! A QP with an SRQ has only the messages here, each of which names a receive of the pool.

#![allow(unsafe_code)]

use std::{
    fs::File,
    sync::atomic::{AtomicU32, AtomicU64, Ordering::*},
};

use ibvrs_abi::verbs::*;
use ibvrs_core::Result;

use super::{Arrivals, Body, Head, Message, Placement, Receive, Shape, receive::LINE};
use crate::os::{self, Area, Span};

/// Past this, one system call costs less than a second copy between distant cores.
const LONGEST_BUFFERED: u32 = 8 << 10;
/// How many cache lines a writer takes back from the reader at once.
const BATCH: u32 = 16;

/// Permutes each 256 ordinals, and each smaller power of two, so that the receiver's hardware sees no
/// sequence in the slots: it would prefetch those that the sender is about to write.
#[inline(always)]
fn shuffled(ordinal: u32) -> usize {
    let low = ordinal as u8;
    (ordinal & !0xff) as usize | usize::from(low.wrapping_mul(low.wrapping_mul(2).wrapping_add(37)))
}

crate::shared_struct! {
    #[repr(align(64))]
    pub struct Slot {
        stamp: AtomicU32,
        head: Head,
        /// The data itself, or in the first word the buffer's position after it.
        body: [AtomicU64; Inbox::IN_LINE / 8],
    }
}

/// A message in the inbox.
pub struct Arrival {
    pub message: Message,
    /// Its data, in this mapping, unless the sender has put that in place itself.
    pub data: Option<Span>,
    /// The buffer's position after its data, if that is there.
    buffered: Option<u32>,
}

impl Arrival {
    /// Records that this, message `ordinal`, is in place.
    #[inline(always)]
    pub fn mark_placed(&self, ordinal: u32, placement: &Placement) {
        placement.messages.store(ordinal.wrapping_add(1), Release);
        if let Some(position) = self.buffered {
            placement.buffered.store(position, Release);
        }
    }
}

/// The place in the buffer for the next message's data.
#[derive(Clone, Copy)]
pub struct Room {
    span: Span,
    /// The buffer's position after it, and how far behind that the freed part may end.
    end: u32,
    lap: u32,
}

impl Room {
    /// Whether it may be written, by this value of [`Placement::buffered`].
    #[inline(always)]
    pub fn is_free(&self, freed: u32) -> bool {
        self.end.wrapping_sub(freed) <= self.lap
    }
}

/// A mapped inbox: the messages, the receives, then a buffer for data that needs more than a line.
pub struct Inbox {
    mapping: Area,
    shape: Shape,
    receive_stride: usize,
    /// A power of two.
    buffer_length: u32,
}

impl Inbox {
    /// The most data that travels in a message's own cache line.
    pub const IN_LINE: usize = 48;

    pub(super) fn map(file: &File, offset: u64, shape: Shape) -> Result<Self> {
        let (depth, receive_stride) = (shape.depth, shape.stride()?);
        let buffer_length = (depth << 10).clamp(8 << 10, 256 << 10);
        let length = 2 * depth as usize * (LINE + receive_stride) + buffer_length as usize;
        Ok(Self { mapping: Area::map(file, offset, length)?, shape, receive_stride, buffer_length })
    }

    pub fn shape(&self) -> Shape {
        self.shape
    }

    /// Empties it in every process, and frees its pages.
    pub fn clear(&self) {
        self.mapping.clear();
    }

    /// How many entries each ring has.
    #[inline(always)]
    fn entries(&self) -> usize {
        2 * self.shape.depth as usize
    }

    #[inline(always)]
    fn slot(&self, ordinal: u32) -> &Slot {
        // SAFETY: the mapping starts with that many slots.
        unsafe {
            &*self.mapping.start().cast::<Slot>().add(shuffled(ordinal) & (self.entries() - 1))
        }
    }

    #[inline(always)]
    pub fn receive(&self, ordinal: u32) -> Receive<'_> {
        let entries = self.entries();
        let offset = entries * LINE + (ordinal as usize & (entries - 1)) * self.receive_stride;
        // SAFETY: as many receives follow the slots.
        unsafe { Receive::at(self.mapping.start().add(offset), self.shape) }
    }

    /// The `length` bytes of the buffer that were stored before the position `end`.
    #[inline(always)]
    fn buffer(&self, end: u32, length: u32) -> Option<Span> {
        let start = end.wrapping_sub(length.checked_next_multiple_of(LINE as u32)?);
        let start = start & (self.buffer_length - 1);
        let offset = self.mapping.len() - (self.buffer_length - start) as usize;
        (length <= self.buffer_length - start)
            .then(|| Span::of(self.mapping.start().wrapping_add(offset), length as usize))
    }

    /// Every [`BATCH`] entries, passes the next ones of a ring to `touch`, which stores to them.
    /// They are free, since a ring is at most half full.
    #[inline(always)]
    fn take_lines(&self, ordinal: u32, ahead: u32, touch: impl Fn(u32)) {
        if ordinal.is_multiple_of(BATCH) && self.shape.depth >= 2 * BATCH {
            for n in ahead..ahead + BATCH {
                touch(ordinal.wrapping_add(n));
            }
        }
    }

    /// Writes the receive after the last that was written. It is not seen until it is offered.
    #[inline(always)]
    pub fn write_receive(&self, ordinal: u32, sges: &[ibv_sge]) {
        self.receive(ordinal).write(sges);
        self.take_lines(ordinal, BATCH, |later| self.receive(later).write(&[]));
    }

    #[inline(always)]
    pub fn offer_receive(&self, ordinal: u32) {
        self.receive(ordinal).head.state.store(ordinal.wrapping_add(1).into(), Release);
    }

    #[inline(always)]
    pub fn has_receive(&self, ordinal: u32) -> bool {
        self.receive(ordinal).head.state.load(Acquire) == ordinal.wrapping_add(1).into()
    }

    /// Adds a message with its data.
    ///
    /// # Safety
    ///
    /// `data` is readable, and `message.length` bytes long in all: at most [`Self::IN_LINE`].
    #[inline(always)]
    pub unsafe fn carry_in_line(&self, arrivals: &Arrivals, message: Message, data: &[Span]) {
        let body = &self.slot(arrivals.messages.load(Relaxed)).body;
        // SAFETY: the caller's promise, and the body is that long.
        unsafe { os::gather(data, body.as_ptr().cast_mut().cast()) };
        self.add_with(arrivals, message, Body::Near);
    }

    /// Where the next `length` bytes go in the buffer, unless they would take too much of it.
    #[inline(always)]
    pub fn room(&self, arrivals: &Arrivals, length: u32) -> Option<Room> {
        let lap = self.buffer_length;
        let size = (length <= LONGEST_BUFFERED.min(lap / 4))
            .then(|| length.next_multiple_of(LINE as u32))?;
        // Data never wraps: what does not fit before the buffer's end starts at its beginning.
        let position = arrivals.buffered.load(Relaxed);
        let until_end = lap - (position & (lap - 1));
        let end = position.wrapping_add(if size > until_end { until_end + size } else { size });
        Some(Room { span: self.buffer(end, length)?, end, lap })
    }

    /// Adds a message with its data.
    ///
    /// # Safety
    ///
    /// `data` is readable, and in all as long as the room, which is this inbox's.
    #[inline(always)]
    pub unsafe fn carry_in_buffer(
        &self,
        arrivals: &Arrivals,
        message: Message,
        data: &[Span],
        room: Room,
    ) {
        // SAFETY: the caller's promise.
        unsafe { os::gather(data, room.span.address as *mut u8) };
        self.slot(arrivals.messages.load(Relaxed)).body[0].store(room.end.into(), Relaxed);
        arrivals.buffered.store(room.end, Relaxed);
        self.add_with(arrivals, message, Body::Far);
    }

    /// Adds a message that has no data left to place.
    pub fn add(&self, arrivals: &Arrivals, message: Message) {
        self.add_with(arrivals, message, Body::Placed);
    }

    #[inline(always)]
    fn add_with(&self, arrivals: &Arrivals, message: Message, body: Body) {
        let ordinal = arrivals.messages.load(Relaxed);
        let (slot, next) = (self.slot(ordinal), ordinal.wrapping_add(1));
        slot.head.store(message, body);
        slot.stamp.store(next, Release);
        arrivals.messages.store(next, Relaxed);
        os::prefetch(self.receive(next).head);
        os::prefetch(self.receive(ordinal.wrapping_add(BATCH / 2)).head);
        // Not the very next, which the receiver looks at before it returns this one.
        self.take_lines(ordinal, 2, |later| self.slot(later).body[0].store(0, Relaxed));
    }

    #[inline(always)]
    pub fn has_message(&self, ordinal: u32) -> bool {
        self.slot(ordinal).stamp.load(Acquire) == ordinal.wrapping_add(1)
    }

    /// The message of this ordinal, if it has come. One that makes no sense reads as an error.
    #[inline(always)]
    pub fn arrival(&self, ordinal: u32) -> Option<Arrival> {
        let slot = self.has_message(ordinal).then(|| self.slot(ordinal))?;
        os::prefetch(self.slot(ordinal.wrapping_add(BATCH / 4)));
        let (mut message, body) = slot.head.load();
        let buffered = (body == Body::Far).then(|| slot.body[0].load(Relaxed) as u32);
        let data = match buffered {
            Some(end) => self.buffer(end, message.length),
            None => (body == Body::Near && message.length as usize <= Self::IN_LINE)
                .then(|| Span::of(slot.body.as_ptr().cast_mut(), message.length as usize)),
        };
        if data.is_none() && body != Body::Placed {
            message.status = IBV_WC_GENERAL_ERR;
        }
        Some(Arrival { message, data, buffered })
    }

    /// The message of this ordinal and its data, if it has come and has that in its own line.
    #[inline(always)]
    pub fn small_arrival(&self, ordinal: u32) -> Option<(Message, *const u8)> {
        let slot = self.has_message(ordinal).then(|| self.slot(ordinal))?;
        os::prefetch(self.slot(ordinal.wrapping_add(BATCH / 4)));
        let (message, body) = slot.head.load();
        let is_small = body == Body::Near && message.length as usize <= Self::IN_LINE;
        let message = Message { status: IBV_WC_SUCCESS, is_write: false, ..message };
        is_small.then_some((message, slot.body.as_ptr().cast()))
    }

    /// Replaces a message that could not be placed with its error.
    pub fn spoil(&self, ordinal: u32, failure: Message) {
        self.slot(ordinal).head.store(failure, Body::Placed);
    }
}

#[cfg(test)]
mod tests {
    use std::collections::{HashSet, VecDeque};

    use super::*;
    use crate::{limits::*, shared::Segment};

    fn bytes(span: Span) -> Vec<u8> {
        // SAFETY: the tests pass spans of a live inbox.
        unsafe { std::slice::from_raw_parts(span.address as *const u8, span.length) }.to_vec()
    }

    #[test]
    fn messages_come_out_as_they_went_in_while_every_count_wraps() {
        let (segment, mut random) = (Segment::create().unwrap(), fastrand::Rng::with_seed(7));
        let (record, inbox) =
            (segment.qp(1), segment.inbox(1, Shape { depth: 16, max_sge: 1 }).unwrap());
        let (arrivals, placement) = (&record.arrivals, &record.placement);
        let (mut next, freed) = (u32::MAX - 999, 0u32.wrapping_sub(1 << 20));
        arrivals.messages.store(next, Relaxed);
        [&arrivals.buffered, &placement.buffered].iter().for_each(|at| at.store(freed, Relaxed));

        let (mut model, mut refused) = (VecDeque::new(), 0);
        for _ in 0..20_000 {
            if model.len() < 16 && random.usize(..5) < 3 {
                let most = [Inbox::IN_LINE, 200, 4096][random.usize(..3)];
                let mut data = vec![0; random.usize(..=most)];
                random.fill(&mut data);
                let message = Message {
                    status: IBV_WC_SUCCESS,
                    length: data.len() as u32,
                    flags: [IBV_WC_WITH_IMM, IBV_WC_WITH_INV, ibv_wc_flags::empty()]
                        [random.usize(..3)],
                    word: random.u32(..),
                    receive: random.u16(..),
                    is_write: false,
                    solicited: random.bool(),
                };
                let spans = [Span::of(data.as_mut_ptr(), data.len())];
                let room = inbox.room(arrivals, message.length).unwrap();
                if data.len() <= Inbox::IN_LINE {
                    // SAFETY: the span is the vector.
                    unsafe { inbox.carry_in_line(arrivals, message, &spans) };
                } else if room.is_free(placement.buffered.load(Relaxed)) {
                    // SAFETY: the span is the vector.
                    unsafe { inbox.carry_in_buffer(arrivals, message, &spans, room) };
                } else {
                    refused += 1;
                    continue;
                }
                model.push_back((message, data));
            } else {
                let arrival = inbox.arrival(next);
                let found = arrival.as_ref().map(|it| (it.message, bytes(it.data.unwrap())));
                assert_eq!(found, model.pop_front());
                if let Some(arrival) = arrival {
                    arrival.mark_placed(next, placement);
                    next = next.wrapping_add(1);
                }
            }
        }
        assert!(next < 20_000 && (1..5_000).contains(&refused), "{next} {refused}");
    }

    #[test]
    fn ordinals_that_are_in_a_ring_together_have_different_slots() {
        for entries in (1..=10).map(|bits| 1u32 << bits) {
            for first in [0, 1, 77, 255, 1000, u32::MAX - 100] {
                let slot = |n| shuffled(first.wrapping_add(n)) % entries as usize;
                assert_eq!((0..entries).map(slot).collect::<HashSet<_>>().len(), entries as usize);
            }
        }
    }

    #[test]
    fn noise_in_a_slot_never_points_outside_the_mapping() {
        let (segment, mut random) = (Segment::create().unwrap(), fastrand::Rng::with_seed(8));
        let inbox = segment.inbox(0, Shape { depth: 1, max_sge: 0 }).unwrap();
        let (slot, start) = (inbox.slot(0), inbox.mapping.start() as usize);
        slot.stamp.store(1, Relaxed);
        for _ in 0..100_000 {
            let (message, _) = slot.head.load();
            let length = random.u32(..) >> random.u32(..32);
            slot.head
                .store(Message { length, ..message }, [Body::Near, Body::Far][random.usize(..2)]);
            slot.body[0].store(random.u64(..), Relaxed);
            if let Some(data) = inbox.arrival(0).unwrap().data {
                assert!(
                    start <= data.address
                        && data.address + data.length <= start + inbox.mapping.len()
                );
            }
        }
    }

    #[test]
    fn the_largest_inbox_fits_its_place_and_a_larger_is_refused() {
        let segment = Segment::create().unwrap();
        let largest = segment.inbox(u32::MAX, Shape { depth: MAX_WR, max_sge: MAX_SGE }).unwrap();
        assert!(largest.mapping.len() as u64 <= crate::shared::QUEUE_STRIDE);
        for (depth, max_sge) in [(0, 1), (3, 1), (MAX_WR * 2, 1), (4, MAX_SGE + 1)] {
            assert!(segment.inbox(0, Shape { depth, max_sge }).is_err());
        }
    }
}
