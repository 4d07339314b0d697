//! A QP's receives, and the messages that have consumed them.
//!
//! Message `n` answers receive `n`, and both rings have the same depth, so there is room for a
//! message whenever there is a receive for it. Neither ring has a shared index: an entry's stamp,
//! stored last, is its ordinal plus one. A small message thus crosses in one cache line.

#![allow(unsafe_code)]

use std::{
    fs::File,
    sync::atomic::{AtomicU32, AtomicU64, Ordering::*},
};

use ibvrs_abi::verbs::*;
use ibvrs_core::{Errno, Error, Result};
use memmap2::{MmapRaw, UncheckedAdvice};

use super::{Arrivals, Keys, Need, Placement, Spans, Urgency};
use crate::{
    limits::{MAX_SGE, MAX_WR},
    os::{self, Span},
};

const LINE: usize = 64;
/// The most data that travels in a message's own cache line.
const IN_LINE: usize = 48;
/// Past this, one system call costs less than a second copy.
const LONGEST_BUFFERED: u32 = 16 << 10;

crate::shared_struct! {
    #[repr(align(64))]
    pub struct Slot {
        stamp: AtomicU32,
        length: AtomicU32,
        immediate: AtomicU32,
        /// The `ibv_wc_status` in the low byte, and the flags below above it.
        flags: AtomicU32,
        /// The data itself, or in the first word the buffer's position after it.
        body: [AtomicU64; IN_LINE / 8],
    }

    /// Followed by its SGEs.
    pub struct ReceiveHead {
        stamp: AtomicU32,
        sges: AtomicU32,
        unused: AtomicU64,
    }

    pub struct SharedSge {
        address: AtomicU64,
        length: AtomicU32,
        key: AtomicU32,
    }
}

const HAS_IMMEDIATE: u32 = 1 << 8;
const IS_WRITE: u32 = 1 << 9;
const IS_SOLICITED: u32 = 1 << 10;
const IS_IN_LINE: u32 = 1 << 11;
const IS_BUFFERED: u32 = 1 << 12;

/// What a receive's completion says of the message that consumed it.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Message {
    pub status: ibv_wc_status,
    pub length: u32,
    pub immediate: Option<u32>,
    /// Whether it is an RDMA write, which leaves the receive's buffers alone.
    pub is_write: bool,
    pub solicited: bool,
}

impl Message {
    #[inline(always)]
    pub fn urgency(&self) -> Urgency {
        match self.solicited || self.status != IBV_WC_SUCCESS {
            true => Urgency::Solicited,
            false => Urgency::Ordinary,
        }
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

/// Why a receive cannot take a message.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Unfit {
    TooShort,
    Protection(&'static str),
}

/// The sizes of an inbox.
#[derive(Clone, Copy, Debug)]
pub struct Shape {
    /// A power of two.
    pub depth: u32,
    pub max_sge: u32,
}

/// A mapped inbox: the messages, the receives, then a buffer for data that needs more than a line.
pub struct Inbox {
    mapping: MmapRaw,
    shape: Shape,
    receive_stride: usize,
    /// A power of two.
    buffer_length: u32,
}

impl Inbox {
    pub(super) fn map(file: &File, offset: u64, shape: Shape) -> Result<Self> {
        let Shape { depth, max_sge } = shape;
        if !depth.is_power_of_two() || depth > MAX_WR || max_sge > MAX_SGE {
            return Err(Error::new(Errno::EPROTO, "a QP's shared state is corrupt"));
        }
        let receive = size_of::<ReceiveHead>() + max_sge as usize * size_of::<SharedSge>();
        let receive_stride = receive.next_multiple_of(LINE);
        let buffer_length = (depth << 10).clamp(8 << 10, 256 << 10);
        let length = depth as usize * (LINE + receive_stride) + buffer_length as usize;
        Ok(Self { mapping: os::map(file, offset, length)?, shape, receive_stride, buffer_length })
    }

    pub fn shape(&self) -> Shape {
        self.shape
    }

    /// Empties it in every process, and frees its pages.
    pub fn clear(&self) {
        // SAFETY: it is all atomics and raw bytes, which may change at any time.
        unsafe {
            // On a `memfd` this fails only if the pages are locked.
            if self.mapping.unchecked_advise(UncheckedAdvice::Remove).is_err() {
                self.mapping.as_mut_ptr().write_bytes(0, self.mapping.len());
            }
        }
    }

    #[inline(always)]
    fn index(&self, ordinal: u32) -> usize {
        (ordinal & (self.shape.depth - 1)) as usize
    }

    #[inline(always)]
    fn slot(&self, ordinal: u32) -> &Slot {
        // SAFETY: the mapping starts with `depth` slots.
        unsafe { &*self.mapping.as_ptr().cast::<Slot>().add(self.index(ordinal)) }
    }

    #[inline(always)]
    fn receive(&self, ordinal: u32) -> (&ReceiveHead, &[SharedSge]) {
        let offset = self.shape.depth as usize * LINE + self.index(ordinal) * self.receive_stride;
        // SAFETY: `depth` receives follow the slots, each with room for `max_sge` SGEs.
        unsafe {
            let head = self.mapping.as_ptr().add(offset).cast::<ReceiveHead>();
            (&*head, std::slice::from_raw_parts(head.add(1).cast(), self.shape.max_sge as usize))
        }
    }

    /// The `length` bytes of the buffer that were stored before the position `end`.
    #[inline(always)]
    fn buffer(&self, end: u32, length: u32) -> Option<Span> {
        let start = end.wrapping_sub(length.checked_next_multiple_of(LINE as u32)?);
        let start = start & (self.buffer_length - 1);
        let offset = self.mapping.len() - (self.buffer_length - start) as usize;
        (length <= self.buffer_length - start)
            .then(|| Span::of(self.mapping.as_mut_ptr().wrapping_add(offset), length as usize))
    }

    /// Writes a receive of at most `max_sge` SGEs, which is not seen until it is offered.
    #[inline(always)]
    pub fn write_receive(&self, ordinal: u32, sges: &[ibv_sge]) {
        let (head, room) = self.receive(ordinal);
        head.sges.store(sges.len() as u32, Relaxed);
        for (to, sge) in room.iter().zip(sges) {
            to.address.store(sge.addr, Relaxed);
            to.length.store(sge.length, Relaxed);
            to.key.store(sge.lkey, Relaxed);
        }
    }

    #[inline(always)]
    pub fn offer_receive(&self, ordinal: u32) {
        self.receive(ordinal).0.stamp.store(ordinal.wrapping_add(1), Release);
    }

    #[inline(always)]
    pub fn has_receive(&self, ordinal: u32) -> bool {
        self.receive(ordinal).0.stamp.load(Acquire) == ordinal.wrapping_add(1)
    }

    /// Finds where, in its owner's address space, a receive puts a message of `length` bytes.
    #[inline(always)]
    pub fn destination(
        &self,
        ordinal: u32,
        length: u32,
        keys: &Keys,
        need: Need,
        spans: &mut Spans,
    ) -> Result<(), Unfit> {
        let (head, room) = self.receive(ordinal);
        let sges = room.iter().take(head.sges.load(Relaxed) as usize).map(|sge| ibv_sge {
            addr: sge.address.load(Relaxed),
            length: sge.length.load(Relaxed),
            lkey: sge.key.load(Relaxed),
        });
        match keys.translate_list(sges, length, need, spans) {
            Ok(0) => Ok(()),
            Ok(_) => Err(Unfit::TooShort),
            Err(why) => Err(Unfit::Protection(why)),
        }
    }

    /// Adds a message with its data, if the inbox can hold that now.
    ///
    /// `freed` is the last value read of [`Placement::buffered`], which is read again only when the
    /// buffer seems full.
    ///
    /// # Safety
    ///
    /// `data` is readable, and `message.length` bytes long in all.
    #[inline(always)]
    pub unsafe fn try_carry(
        &self,
        (arrivals, placement): (&Arrivals, &Placement),
        freed: &mut u32,
        message: Message,
        data: &[Span],
    ) -> bool {
        let (slot, length) = (self.slot(arrivals.messages.load(Relaxed)), message.length);
        if length as usize <= IN_LINE {
            // SAFETY: the caller's promise, and the body is that long.
            unsafe { os::gather(data, slot.body.as_ptr().cast_mut().cast()) };
            self.add_with(arrivals, message, IS_IN_LINE);
            return true;
        }
        if length > LONGEST_BUFFERED.min(self.buffer_length / 4) {
            return false;
        }
        // Data never wraps: what does not fit before the buffer's end starts at its beginning.
        let (position, size) =
            (arrivals.buffered.load(Relaxed), length.next_multiple_of(LINE as u32));
        let until_end = self.buffer_length - (position & (self.buffer_length - 1));
        let end = position.wrapping_add(if size > until_end { until_end + size } else { size });
        if end.wrapping_sub(*freed) > self.buffer_length {
            *freed = placement.buffered.load(Acquire);
        }
        let room = end.wrapping_sub(*freed) <= self.buffer_length;
        let Some(to) = self.buffer(end, length).filter(|_| room) else { return false };
        // SAFETY: the caller's promise, and the span is that long and in the mapping.
        unsafe { os::gather(data, to.address as *mut u8) };
        slot.body[0].store(end.into(), Relaxed);
        arrivals.buffered.store(end, Relaxed);
        self.add_with(arrivals, message, IS_BUFFERED);
        true
    }

    /// Adds a message that has no data left to place.
    pub fn add(&self, arrivals: &Arrivals, message: Message) {
        self.add_with(arrivals, message, 0);
    }

    #[inline(always)]
    fn add_with(&self, arrivals: &Arrivals, message: Message, body: u32) {
        let ordinal = arrivals.messages.load(Relaxed);
        let (slot, next) = (self.slot(ordinal), ordinal.wrapping_add(1));
        let flag = |set: bool, flag: u32| if set { flag } else { 0 };
        let flags = flag(message.immediate.is_some(), HAS_IMMEDIATE)
            | flag(message.is_write, IS_WRITE)
            | flag(message.solicited, IS_SOLICITED);
        slot.length.store(message.length, Relaxed);
        slot.immediate.store(message.immediate.unwrap_or(0), Relaxed);
        slot.flags.store(message.status.0 | flags | body, Relaxed);
        slot.stamp.store(next, Release);
        arrivals.messages.store(next, Relaxed);
        os::prefetch(self.receive(next).0);
    }

    #[inline(always)]
    pub fn has_message(&self, ordinal: u32) -> bool {
        self.slot(ordinal).stamp.load(Acquire) == ordinal.wrapping_add(1)
    }

    /// The message of this ordinal, if it has come. One that makes no sense reads as an error.
    #[inline(always)]
    pub fn arrival(&self, ordinal: u32) -> Option<Arrival> {
        let slot = self.has_message(ordinal).then(|| self.slot(ordinal))?;
        let (flags, length) = (slot.flags.load(Relaxed), slot.length.load(Relaxed));
        let buffered = (flags & IS_BUFFERED != 0).then(|| slot.body[0].load(Relaxed) as u32);
        let data = match buffered {
            Some(end) => self.buffer(end, length),
            None => (flags & IS_IN_LINE != 0 && length as usize <= IN_LINE)
                .then(|| Span::of(slot.body.as_ptr().cast_mut(), length as usize)),
        };
        let corrupt = data.is_none() && flags & (IS_IN_LINE | IS_BUFFERED) != 0;
        let message = Message {
            status: if corrupt { IBV_WC_GENERAL_ERR } else { ibv_wc_status(flags & 0xff) },
            length,
            immediate: (flags & HAS_IMMEDIATE != 0).then(|| slot.immediate.load(Relaxed)),
            is_write: flags & IS_WRITE != 0,
            solicited: flags & IS_SOLICITED != 0,
        };
        Some(Arrival { message, data, buffered })
    }

    /// Turns a message that could not be placed into an error.
    pub fn spoil(&self, ordinal: u32, status: ibv_wc_status) {
        self.slot(ordinal).flags.store(status.0, Relaxed);
    }
}

#[cfg(test)]
mod tests {
    use std::collections::VecDeque;

    use super::*;
    use crate::shared::Segment;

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
        let (mut next, mut freed) = (u32::MAX - 999, 0u32.wrapping_sub(1 << 20));
        arrivals.messages.store(next, Relaxed);
        [&arrivals.buffered, &placement.buffered].iter().for_each(|at| at.store(freed, Relaxed));

        let (mut model, mut refused) = (VecDeque::new(), 0);
        for _ in 0..20_000 {
            if model.len() < 16 && random.usize(..5) < 3 {
                let most = [IN_LINE, 200, 4096][random.usize(..3)];
                let mut data = vec![0; random.usize(..=most)];
                random.fill(&mut data);
                let message = Message {
                    status: IBV_WC_SUCCESS,
                    length: data.len() as u32,
                    immediate: random.bool().then(|| random.u32(..)),
                    is_write: false,
                    solicited: random.bool(),
                };
                let spans = [Span::of(data.as_mut_ptr(), data.len())];
                // SAFETY: the span is the vector.
                match unsafe { inbox.try_carry((arrivals, placement), &mut freed, message, &spans) }
                {
                    true => model.push_back((message, data)),
                    false => refused += 1,
                }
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
    fn noise_in_a_slot_never_points_outside_the_mapping() {
        let (segment, mut random) = (Segment::create().unwrap(), fastrand::Rng::with_seed(8));
        let inbox = segment.inbox(0, Shape { depth: 1, max_sge: 0 }).unwrap();
        let (slot, start) = (inbox.slot(0), inbox.mapping.as_ptr() as usize);
        slot.stamp.store(1, Relaxed);
        for _ in 0..100_000 {
            slot.flags.store(random.u32(..), Relaxed);
            slot.length.store(random.u32(..) >> random.u32(..32), Relaxed);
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
        assert!(largest.mapping.len() as u64 <= crate::shared::INBOX_STRIDE);
        for (depth, max_sge) in [(0, 1), (3, 1), (MAX_WR * 2, 1), (4, MAX_SGE + 1)] {
            assert!(segment.inbox(0, Shape { depth, max_sge }).is_err());
        }
    }
}
