//! Receives that many senders take from, and the mailboxes that they deliver to.
//!
//! A pool is an SRQ, or the receive queue of a UD QP. Its ring lists the receives on offer, in order.
//! A sender takes one with a single compare-and-swap that also records who took it, and delivers with
//! another. So no sender ever waits for one that is stopped, and what a dead one held can be found.
//!
//! A connected QP gets its messages through its inbox all the same. A UD QP and an XRC SRQ have many
//! senders, and so a *mailbox*: a stack of *letters*, one for each receive, which the owner takes whole.

#![allow(unsafe_code)]

use std::{
    fs::File,
    sync::atomic::{AtomicU32, AtomicU64, Ordering::*},
};

use ibvrs_abi::verbs::{IBV_WC_GENERAL_ERR, ibv_grh};
use ibvrs_core::Result;

use super::{Body, Head, Message, Receive, Shape};
use crate::{
    fabric::MEMBER_BITS,
    limits::{MAX_QP, MTU},
    os::{self, Area, Span},
};

/// The most data that travels in a letter itself.
const NEAR: usize = 192;
pub const GRH: usize = size_of::<ibv_grh>();

crate::shared_struct! {
    #[repr(align(64))]
    pub struct Header {
        /// No receive before this ordinal is on offer. Any sender moves it on.
        next: AtomicU32,
        /// The SRQ's limit, or 0.
        limit: AtomicU32,
    }

    #[repr(align(64))]
    pub struct Letter {
        head: Head,
        /// The index of the letter that was delivered before, plus one.
        earlier: AtomicU32,
        /// The sender's QP number below its service level.
        from: AtomicU32,
        to: AtomicU32,
        grh: [AtomicU64; GRH / 8],
        near: [AtomicU64; NEAR / 8],
    }

    /// The newest letter's index plus one, below the generation that may deliver.
    #[derive(Default)]
    pub struct Mailbox {
        word: AtomicU64,
    }
}

// A receive's state. Zero is none of them.
const OFFERED: u64 = 1 << 63;
const TAKEN: u64 = 1 << 62;
const RETURNED: u64 = 1 << 61;

/// Who has a receive that is no longer on offer.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Holder {
    /// For the QP with this index. It may have been delivered since.
    Sender { member: u64, qp: u32 },
    /// Its sender could not use it.
    Returned,
}

/// A receive that a sender has taken.
#[derive(Clone, Copy, Debug)]
pub struct Taken {
    pub index: u16,
    /// Whether that has left fewer than the SRQ's limit, which is then disarmed.
    pub reached_limit: bool,
}

/// What a letter says besides its [`Message`].
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Envelope {
    pub from: u32,
    pub to: u32,
    pub sl: u8,
}

/// A mapped pool: a page for each receive's data, then the letters, the receives, the header and the
/// ring. Only what is used takes memory.
pub struct Pool {
    mapping: Area,
    shape: Shape,
    stride: usize,
}

impl Pool {
    pub(super) fn map(file: &File, offset: u64, shape: Shape) -> Result<Self> {
        let stride = shape.stride()?;
        let each = MTU as usize + size_of::<Letter>() + stride + size_of::<u64>();
        let length = shape.depth as usize * each + size_of::<Header>();
        Ok(Self { mapping: Area::map(file, offset, length)?, shape, stride })
    }

    pub fn shape(&self) -> Shape {
        self.shape
    }

    /// Empties it in every process, and frees its pages.
    pub fn clear(&self) {
        self.mapping.clear();
    }

    /// Entry `index` of an array of `size` bytes each, after arrays of `before` bytes each in all.
    #[inline(always)]
    fn entry(&self, before: usize, size: usize, index: u32) -> *mut u8 {
        let offset = self.shape.depth as usize * before + self.shape.index(index) * size;
        self.mapping.start().wrapping_add(offset)
    }

    fn page(&self, index: u16) -> *mut u8 {
        self.entry(0, MTU as usize, index.into())
    }

    fn letter(&self, index: u16) -> &Letter {
        // SAFETY: the letters follow the pages.
        unsafe { &*self.entry(MTU as usize, size_of::<Letter>(), index.into()).cast() }
    }

    #[inline(always)]
    pub fn receive(&self, index: u16) -> Receive<'_> {
        let start = self.entry(MTU as usize + size_of::<Letter>(), self.stride, index.into());
        // SAFETY: the receives follow the letters.
        unsafe { Receive::at(start, self.shape) }
    }

    /// The header, and the ring's entry for an ordinal: that plus one, above a receive's index.
    #[inline(always)]
    fn ring(&self, ordinal: u32) -> (&Header, &AtomicU64) {
        let header =
            self.entry(MTU as usize + size_of::<Letter>() + self.stride, 0, 0).cast::<Header>();
        // SAFETY: the header follows the receives, and has the ring after it.
        unsafe { (&*header, &*header.add(1).cast::<AtomicU64>().add(self.shape.index(ordinal))) }
    }

    pub fn limit(&self) -> &AtomicU32 {
        &self.ring(0).0.limit
    }

    /// Offers a receive that is written. `generation` is that of the pool's record.
    #[inline(always)]
    pub fn offer(&self, index: u16, ordinal: u32, generation: u32) {
        self.receive(index).head.state.store(offered(ordinal, generation), Release);
        self.ring(ordinal)
            .1
            .store(u64::from(ordinal.wrapping_add(1)) << 32 | u64::from(index), Release);
    }

    /// The receive that was offered as this ordinal or a whole number of rounds later, if any was.
    #[inline(always)]
    fn listed(&self, ordinal: u32) -> Option<u16> {
        let entry = self.ring(ordinal).1.load(Acquire);
        let index = self.shape.index(entry as u32) as u16;
        (((entry >> 32) as u32).wrapping_sub(ordinal).cast_signed() > 0).then_some(index)
    }

    /// Takes the oldest receive on offer, for `member` to send to `qp`.
    #[inline]
    pub fn take(&self, generation: u32, member: u64, qp: u32) -> Option<Taken> {
        let (Header { next, limit }, _) = self.ring(0);
        let mine = TAKEN | u64::from(qp % MAX_QP as u32) << MEMBER_BITS | member;
        // Each round is lost only to a sender that succeeds, unless the memory is corrupt.
        for _ in 0..1 << 16 {
            let ordinal = next.load(Acquire);
            let index = self.listed(ordinal)?;
            let state = &self.receive(index).head.state;
            let won = state.compare_exchange(offered(ordinal, generation), mine, SeqCst, Acquire);
            // A sender of an earlier generation must not step over the offers of this one.
            if won.is_err_and(|found| found & OFFERED != 0 && found as u32 == ordinal) {
                return None;
            }
            let _ = next.compare_exchange(ordinal, ordinal.wrapping_add(1), AcqRel, Relaxed);
            if won.is_ok() {
                let low =
                    |limit: u32| limit != 0 && self.listed(ordinal.wrapping_add(limit)).is_none();
                let reached_limit = low(limit.load(Relaxed)) && limit.swap(0, SeqCst) != 0;
                return Some(Taken { index, reached_limit });
            }
        }
        None
    }

    /// Gives up a receive that was taken, for its owner to offer again.
    pub fn give_back(&self, index: u16) {
        self.receive(index).head.state.store(RETURNED, SeqCst);
    }

    /// `None` while it is on offer.
    pub fn holder(&self, index: u16) -> Option<Holder> {
        match self.receive(index).head.state.load(SeqCst) {
            state if state & OFFERED != 0 => None,
            state if state & TAKEN != 0 => Some(Holder::Sender {
                member: state % (1 << MEMBER_BITS),
                qp: (state >> MEMBER_BITS) as u32 % MAX_QP as u32,
            }),
            _ => Some(Holder::Returned),
        }
    }

    /// Writes the letter of the receive that `message` names. Without `data`, that is in place.
    ///
    /// # Safety
    ///
    /// `data` is readable, and `message.length` bytes long in all, which is at most the MTU.
    pub unsafe fn write(
        &self,
        message: Message,
        envelope: Envelope,
        grh: [u64; GRH / 8],
        data: Option<&[Span]>,
    ) {
        let letter = self.letter(message.receive);
        let (body, to) = match data {
            None => (Body::Placed, std::ptr::null_mut()),
            Some(_) if message.length as usize <= NEAR => {
                (Body::Near, letter.near.as_ptr().cast_mut().cast())
            }
            Some(_) => (Body::Far, self.page(message.receive)),
        };
        // SAFETY: the caller's promise, and there is that much room.
        unsafe { os::gather(data.unwrap_or_default(), to) };
        letter.head.store(message, body);
        letter.from.store(u32::from(envelope.sl) << 24 | envelope.from, Relaxed);
        letter.to.store(envelope.to, Relaxed);
        letter.grh.iter().zip(grh).for_each(|(to, word)| to.store(word, Relaxed));
    }

    /// A letter, with its GRH and its data if it carries any. One that makes no sense reads as an error.
    pub fn read(&self, index: u16) -> (Message, Envelope, Option<[Span; 2]>) {
        let letter = self.letter(index);
        let ((message, body), from) = (letter.head.load(), letter.from.load(Relaxed));
        let envelope = Envelope {
            from: from & 0xff_ffff,
            to: letter.to.load(Relaxed),
            sl: (from >> 24) as u8,
        };
        let (grh, length) =
            (Span::of(letter.grh.as_ptr().cast_mut(), GRH), message.length as usize);
        let data = match body {
            Body::Placed => return (message, envelope, None),
            Body::Near if length <= NEAR => Span::of(letter.near.as_ptr().cast_mut(), length),
            Body::Far if length <= MTU as usize => Span::of(self.page(index), length),
            _ => return (message.failed(IBV_WC_GENERAL_ERR), envelope, None),
        };
        (message, envelope, Some([grh, data]))
    }

    /// The indices of the letters from `newest` back, as a mailbox gave it. They may repeat if the
    /// memory is corrupt.
    pub fn letters(&self, newest: u32) -> impl Iterator<Item = u16> {
        let index = |link: u32| link.checked_sub(1).map(|index| self.shape.index(index) as u16);
        std::iter::successors(index(newest), move |&later| {
            index(self.letter(later).earlier.load(Relaxed))
        })
        .take(self.shape.depth as usize)
    }
}

#[inline(always)]
fn offered(ordinal: u32, generation: u32) -> u64 {
    OFFERED | u64::from(generation) << 32 | u64::from(ordinal)
}

impl Mailbox {
    /// Delivers a letter that is written, unless the mailbox is of another generation by now.
    pub fn deliver(&self, pool: &Pool, index: u16, generation: u32) -> bool {
        let link = |word: u64| {
            pool.letter(index).earlier.store(word as u32, Relaxed);
            ((word >> 32) as u32 == generation).then_some(word >> 32 << 32 | (u64::from(index) + 1))
        };
        self.word.fetch_update(SeqCst, Relaxed, link).is_ok()
    }

    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.word.load(Relaxed) as u32 == 0
    }

    /// Takes all the letters, and returns the link to the newest.
    pub fn collect(&self) -> u32 {
        self.word.fetch_and(!0 << 32, SeqCst) as u32
    }

    /// As [`collect`](Self::collect), and shuts out the senders of any other generation.
    pub fn renew(&self, generation: u32) -> u32 {
        self.word.swap(u64::from(generation) << 32, SeqCst) as u32
    }
}

#[cfg(test)]
mod tests {
    use std::thread;

    use super::*;
    use crate::{limits::*, shared::Segment};

    fn pool(depth: u32) -> Pool {
        Segment::create().unwrap().pool(3, Shape { depth, max_sge: 1 }).unwrap()
    }

    #[test]
    fn each_receive_goes_to_one_sender_and_each_senders_letters_stay_in_order() {
        const EACH: u32 = 3000;
        let (pool, mailbox) = (pool(8), Mailbox::default());
        (0..8).for_each(|index| pool.offer(index, index.into(), 0));
        let send = |from: u32| {
            for to in 0..EACH {
                let taken = std::iter::repeat_with(|| pool.take(0, from.into(), 0))
                    .find_map(|taken| taken.or_else(|| (thread::yield_now(), None).1));
                let receive = taken.unwrap().index;
                let message = Message { receive, ..pool.read(0).0 };
                // SAFETY: there is no data.
                unsafe { pool.write(message, Envelope { from, to, sl: 0 }, [0; 5], None) };
                assert!(mailbox.deliver(&pool, receive, 0));
            }
        };
        thread::scope(|scope| {
            (0..3).for_each(|from| _ = scope.spawn(move || send(from)));
            let (mut seen, mut ordinal) = ([0; 3], 8);
            while seen != [EACH; 3] {
                for index in pool.letters(mailbox.collect()).collect::<Vec<_>>().into_iter().rev() {
                    let Envelope { from, to, .. } = pool.read(index).1;
                    assert_eq!(
                        pool.holder(index),
                        Some(Holder::Sender { member: from.into(), qp: 0 })
                    );
                    assert_eq!(std::mem::replace(&mut seen[from as usize], to + 1), to);
                    pool.offer(index, ordinal, 0);
                    ordinal += 1;
                }
                thread::yield_now();
            }
        });
    }

    #[test]
    fn the_limit_is_reached_once_when_fewer_are_left() {
        let pool = pool(8);
        (0..5).for_each(|index| pool.offer(index, index.into(), 0));
        pool.limit().store(3, Relaxed);
        let reached = std::iter::from_fn(|| pool.take(0, 1, 1)).map(|taken| taken.reached_limit);
        assert!(reached.eq([false, false, true, false, false]));
    }

    #[test]
    fn a_sender_of_another_generation_neither_takes_nor_delivers() {
        let (pool, mailbox) = (pool(2), Mailbox::default());
        pool.offer(1, 0, 7);
        mailbox.renew(7);
        assert!(
            pool.take(6, 1, 1).is_none() && !mailbox.deliver(&pool, 1, 6) && mailbox.is_empty()
        );
        assert_eq!(pool.take(7, 1, 1).unwrap().index, 1);
    }

    #[test]
    fn the_largest_pool_fits_its_place() {
        let largest = Segment::create().unwrap().pool(0, Shape { depth: MAX_WR, max_sge: MAX_SGE });
        assert!(largest.unwrap().mapping.len() as u64 <= crate::shared::QUEUE_STRIDE);
    }
}
