//! The receive queue of an SRQ. Its receives complete on several CQs, and so in any order.

use std::{collections::VecDeque, sync::atomic::Ordering::*};

use ibvrs_abi::verbs::ibv_sge;
use ibvrs_core::{Error, Result, SpinGuard, SpinLock, WorkError, checked_length};

use super::{ReceiveBlock, Record};
use crate::{
    context::Context,
    os::{Backoff, Evicted, Part},
    responder::wait_for_queue,
    shared::{Cursor, Details, QpRecord, Receive, Receives, Shape},
};

pub struct SharedQueue {
    pub number: u32,
    record: Part<QpRecord>,
    state: SpinLock<State>,
}

struct State {
    block: ReceiveBlock,
    shape: Shape,
    /// By tag, the `wr_id` and the ordinal of each receive that is posted.
    requests: Vec<Option<(u64, u32)>>,
    free: VecDeque<u16>,
    /// The receives of the batch in progress.
    staged: Vec<Receive>,
    /// How many may be posted at once.
    capacity: u32,
    /// The ordinals after the last that is posted, and the latest that is completed.
    posted: u32,
    completed: u32,
}

/// Receives that requesters cannot see yet.
pub struct Staged<'a>(SpinGuard<'a, State>);

impl State {
    /// Makes room for so many receives, since posting them allocates nothing.
    fn reserve(&mut self, capacity: u32) -> Result<()> {
        let more = |length| (capacity as usize).saturating_sub(length);
        let reserved = (self.requests.try_reserve_exact(more(self.requests.len())))
            .and(self.free.try_reserve_exact(more(self.free.len())))
            .and(self.staged.try_reserve_exact(more(0)));
        crate::allocated(reserved, capacity as usize)
    }

    #[inline(always)]
    fn receives(&self) -> &Receives<'_> {
        self.block.borrow_dependent()
    }

    #[inline(always)]
    fn len(&self) -> usize {
        self.requests.len() - self.free.len()
    }

    #[inline(always)]
    fn post(&mut self, receive: Receive) {
        if let Some(Some((_, ordinal))) = self.requests.get_mut(usize::from(receive.tag)) {
            *ordinal = self.posted;
            self.receives().post(self.posted, receive);
            self.posted = self.posted.wrapping_add(1);
        }
    }
}

impl SharedQueue {
    pub fn new(context: &Context, record: &Record, capacity: u32, max_sge: u32) -> Result<Self> {
        let (block, shape) = ReceiveBlock::allocate(context, capacity, max_sge)?;
        let (requests, free, staged, posted, completed) = Default::default();
        let mut state = State { block, shape, requests, free, staged, capacity, posted, completed };
        state.reserve(capacity)?;
        let (number, record) = (record.number, record.shared.clone());
        record.settings.receives.store(shape.pack(), Release);
        Ok(Self { number, record, state: state.into() })
    }

    /// How many receives it holds, and how many SGEs each.
    pub fn size(&self) -> (u32, u32) {
        let state = self.state.lock();
        (state.capacity, state.shape.max_sge.into())
    }

    #[inline(always)]
    pub fn stage(&self) -> Staged<'_> {
        Staged(self.state.lock())
    }

    /// Completes the receive with this tag if it is posted, and returns its `wr_id`.
    #[inline]
    pub fn finish(&self, tag: u16, has_details: bool) -> Option<(u64, Option<Details>)> {
        let mut state = self.state.lock();
        let (id, ordinal) = state.requests.get_mut(usize::from(tag))?.take()?;
        state.free.push_back(tag);
        if ordinal.wrapping_sub(state.completed).cast_signed() >= 0 {
            state.completed = ordinal.wrapping_add(1);
            self.record.receiving.completed.store(state.completed, Release);
        }
        Some((id, has_details.then(|| state.receives().details(tag))))
    }

    /// Puts a receive that was taken, and not used, behind the others.
    pub fn post_again(&self, receive: Receive) {
        self.state.lock().post(receive);
    }

    pub fn resize(&self, context: &Context, capacity: u32) -> Result<()> {
        let mut state = self.state.lock();
        if state.len() > capacity as usize {
            let cause = format!("max_wr is {capacity}, and {} receives are posted", state.len());
            return Err(Error::invalid(cause));
        }
        state.reserve(capacity)?;
        if capacity > state.shape.depth() {
            let (block, shape) =
                ReceiveBlock::allocate(context, capacity, state.shape.max_sge.into())?;
            let mut backoff = Backoff::default();
            while self.try_move(context, state.receives(), (block.borrow_dependent(), shape))
                != Ok(true)
            {
                let me = context.posters.current().id();
                wait_for_queue(context.segment(), self.number, me, &mut backoff);
            }
            (state.block, state.shape) = (block, shape);
        }
        state.capacity = capacity;
        Ok(())
    }

    /// Moves the receives to a deeper queue. This takes the lock as a requester does, so that it can be
    /// taken from us too if we are stopped.
    fn try_move(
        &self,
        context: &Context,
        old: &Receives<'_>,
        (new, shape): (&Receives<'_>, Shape),
    ) -> Result<bool, Evicted> {
        let (lanes, poster) = (&context.segment().lanes, context.posters.current());
        let Some(access) = &lanes.take(&mut 0, poster, self.number, 0) else { return Ok(false) };
        let ours = |note| Cursor { qp: self.number, ..Cursor::unpack(note) }.pack();
        let Some(lock) = self.record.requests.lock.try_take(access, ours)? else {
            return Ok(false);
        };
        old.copy_to(new, Cursor::unpack(lock.note).next);
        access.guard.store(&self.record.settings.receives, shape.pack()).map(|()| true)
    }
}

impl Staged<'_> {
    #[inline]
    pub fn push(&mut self, id: u64, sges: &[ibv_sge]) -> Result<(), WorkError> {
        let state = &mut *self.0;
        checked_length(sges, state.shape.max_sge.into())?;
        if state.len() >= state.capacity as usize {
            return Err(WorkError::QueueFull(state.capacity));
        }
        let tag = state.free.pop_front().unwrap_or_else(|| {
            state.requests.push(None);
            (state.requests.len() - 1) as u16
        });
        state.requests[usize::from(tag)] = Some((id, 0));
        state.staged.push(Receive { tag, sges: sges.len() as u8 });
        state.receives().write(tag, sges);
        Ok(())
    }

    #[inline]
    pub fn commit(mut self) {
        for at in 0..self.0.staged.len() {
            let receive = self.0.staged[at];
            self.0.post(receive);
        }
        self.0.staged.clear();
    }
}

impl Drop for Staged<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        while let Some(Receive { tag, .. }) = self.0.staged.pop() {
            self.0.requests[usize::from(tag)] = None;
            self.0.free.push_front(tag);
        }
    }
}
