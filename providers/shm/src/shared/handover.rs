//! Handing a request to the responder's own progress thread, piece by piece, where the host does not
//! let the requester reach that one's memory.
//!
//! A handover is in the requester's segment, with a buffer for the data. So the responder touches no
//! memory of the requester's program, and neither has to wait for the other before it takes memory back.

use std::{
    iter::successors,
    sync::atomic::{AtomicU32, AtomicU64, Ordering::*},
    time::Duration,
};

use zerocopy::{FromBytes, IntoBytes, transmute};

use super::{Packet, Progress, Segment};
use crate::{
    limits::MAX_QP,
    os::{self, Span},
};

/// One piece of a request, and on its way back what came of it.
#[derive(Clone, Copy, Default, FromBytes, IntoBytes)]
#[repr(C)]
pub struct Message {
    pub packet: Packet,
    pub progress: Progress,
    /// Which bytes of the request the buffer is for.
    pub piece: [u32; 2],
    /// In the responder's own code.
    pub outcome: [u32; 2],
}

const WORDS: usize = size_of::<Message>() / 8;

// The state is one of these phases, perhaps with `DEFERRED`, below the responder's slot.
const IDLE: u32 = 0;
const POSTED: u32 = 1;
const TAKEN: u32 = 2;
const ANSWERED: u32 = 3;
const PHASE: u32 = 3;
/// The requester no longer sleeps on the state, and wants its progress thread woken.
const DEFERRED: u32 = 4;

crate::shared_struct! {
    /// It is never freed, since a responder may be looking at it.
    #[repr(align(64))]
    pub struct Handover {
        state: AtomicU32,
        /// The place of the segment's next one.
        pub next: AtomicU32,
        message: [AtomicU64; WORDS],
        data: [AtomicU64; 8 << 10],
    }
}

impl Segment {
    pub fn all_handovers(&self) -> impl Iterator<Item = &Handover> {
        let at = |place: &AtomicU32| self.at::<Handover>(place.load(Acquire));
        successors(at(&self.handovers), move |it| at(&it.next)).take(2 * MAX_QP)
    }
}

impl Handover {
    /// The buffer, which is the responder's from [`take`](Self::take) to [`answer`](Self::answer).
    pub fn buffer(&self) -> Span {
        Span { address: self.data.as_ptr() as usize, length: size_of_val(&self.data) }
    }

    fn write(&self, message: Message) {
        let words: [u64; WORDS] = transmute!(message);
        self.message.iter().zip(words).for_each(|(to, word)| to.store(word, Relaxed));
    }

    fn read(&self) -> Message {
        transmute!(self.message.each_ref().map(|word| word.load(Relaxed)))
    }

    /// For the requester: offers it to the endpoint in `slot`, which is still to be told.
    pub fn post(&self, slot: u32, message: Message) {
        self.write(message);
        self.state.store(slot << 3 | POSTED, Release);
    }

    /// For the requester: the answer, if it comes within `patience`. If not, the responder will ring.
    pub fn collect(&self, patience: Duration) -> Option<Message> {
        let end = os::clock() + patience.as_nanos() as u64;
        loop {
            let (state, left) = (self.state.load(Acquire), end.saturating_sub(os::clock()));
            if state & PHASE == ANSWERED {
                return Some(self.read());
            } else if state & DEFERRED != 0 {
                return None;
            } else if left == 0 {
                self.state.fetch_or(DEFERRED, Relaxed);
            } else {
                os::sleep_while(&self.state, state, Some(Duration::from_nanos(left)));
            }
        }
    }

    /// For the requester: takes the request back. Returns `false` if the responder is at work on it.
    pub fn withdraw(&self) -> bool {
        let withdraw = |state| (state & PHASE != TAKEN).then_some(IDLE);
        self.state.fetch_update(Acquire, Acquire, withdraw).is_ok()
    }

    /// For the responder in `slot`: the request, if there is one for it.
    pub fn take(&self, slot: u32) -> Option<Message> {
        let take = |state| (state & !DEFERRED == slot << 3 | POSTED).then_some(state + 1);
        self.state.fetch_update(Acquire, Relaxed, take).ok().map(|_| self.read())
    }

    /// For the responder. Returns whether it is to wake the requester's progress thread.
    pub fn answer(&self, message: Message) -> bool {
        self.write(message);
        let is_deferred = self.state.fetch_or(ANSWERED, Release) & DEFERRED != 0;
        if !is_deferred {
            os::wake(&self.state);
        }
        is_deferred
    }
}
