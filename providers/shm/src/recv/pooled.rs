//! The owner's side of a pool: an SRQ, or the receive queue of a UD QP.

use std::{collections::HashMap, sync::atomic::Ordering::SeqCst};

use ibvrs_abi::verbs::ibv_sge;
use ibvrs_core::{Result, SpinLock, WorkError, checked_length};

use crate::{
    node::Node,
    shared::{Holder, Pool, Shape, Waiter},
};

pub struct Pooled {
    pub pool: Pool,
    /// That of the record that it belongs to.
    pub number: u32,
    pub(super) ledger: SpinLock<Ledger>,
}

/// Which receives are posted. It is private, so a peer cannot make one complete twice.
#[derive(Default)]
pub(super) struct Ledger {
    /// By index, the `wr_id` of each receive that is posted.
    ids: Vec<Option<u64>>,
    free: Vec<u16>,
    /// The receives of the batch in progress.
    pub staged: Vec<u16>,
    /// How many may be posted at once, which for an SRQ can change.
    capacity: u32,
    /// How many offers there have been.
    offers: u32,
    generation: u32,
}

impl Ledger {
    fn len(&self) -> usize {
        self.ids.len() - self.free.len()
    }

    /// Writes a receive, which is not seen until it is offered.
    #[inline]
    pub fn stage(&mut self, pool: &Pool, id: u64, sges: &[ibv_sge]) -> Result<(), WorkError> {
        checked_length(sges, pool.shape().max_sge)?;
        if self.len() >= self.capacity as usize {
            return Err(WorkError::QueueFull(self.capacity));
        }
        let index = self.free.pop().unwrap_or_else(|| {
            self.ids.push(None);
            (self.ids.len() - 1) as u16
        });
        self.ids[usize::from(index)] = Some(id);
        self.staged.push(index);
        pool.receive(index).write(sges);
        Ok(())
    }

    #[inline]
    pub fn offer(&mut self, pool: &Pool, index: u16) {
        pool.offer(index, self.offers, self.generation);
        self.offers = self.offers.wrapping_add(1);
    }

    #[inline]
    pub fn finish(&mut self, index: u16) -> Option<u64> {
        self.ids.get_mut(usize::from(index))?.take().inspect(|_| self.free.push(index))
    }

    /// Makes room, so that posting allocates nothing.
    fn set_capacity(&mut self, capacity: u32) {
        self.capacity = capacity;
        self.ids.reserve((capacity as usize).saturating_sub(self.ids.len()));
        for list in [&mut self.free, &mut self.staged] {
            list.reserve((capacity as usize).saturating_sub(list.len()));
        }
    }
}

impl Pooled {
    /// `capacity` is at most the shape's depth.
    pub fn new(node: &Node, number: u32, shape: Shape, capacity: u32) -> Result<Self> {
        let generation = node.segment.qp(number).settings.generation.load(SeqCst);
        let mut ledger = Ledger { generation, ..Ledger::default() };
        ledger.set_capacity(capacity);
        Ok(Self { pool: node.segment.pool(number, shape)?, number, ledger: ledger.into() })
    }

    pub fn capacity(&self) -> u32 {
        self.ledger.lock().capacity
    }

    /// Fails with how many receives are posted, if those are more.
    pub fn resize(&self, capacity: u32) -> Result<(), usize> {
        let mut ledger = self.ledger.lock();
        (ledger.len() <= capacity as usize)
            .then(|| ledger.set_capacity(capacity))
            .ok_or(ledger.len())
    }

    pub(super) fn is_empty(&self) -> bool {
        self.ledger.lock().len() == 0
    }

    /// Frees a receive that has been consumed, and returns its `wr_id` if it was posted at all.
    #[inline]
    pub(super) fn finish(&self, index: u16) -> Option<u64> {
        self.ledger.lock().finish(index)
    }

    /// Takes the oldest receive on offer, as a sender would, and frees it.
    pub(super) fn withdraw(&self, node: &Node) -> Option<u64> {
        let mut ledger = self.ledger.lock();
        let taken = self.pool.take(ledger.generation, node.member.id(), self.number)?;
        ledger.finish(taken.index)
    }

    /// The receives that are posted and no longer on offer.
    fn held(&self) -> Vec<(u16, Holder)> {
        let ledger = self.ledger.lock();
        let posted = (0..).zip(&ledger.ids).filter(|(_, id)| id.is_some());
        posted.filter_map(|(index, _)| Some((index, self.pool.holder(index)?))).collect()
    }

    /// Offers again the receives that senders gave back, or held when they died.
    pub fn reclaim(&self, node: &Node) {
        let mut lost = HashMap::new();
        for (index, holder) in self.held() {
            // What a dead sender did deliver leaves the ledger with a harvest.
            let harvest = |qp| match (node.qp(qp), node.srq(qp)) {
                (Some(qp), _) => qp.harvest(node),
                (_, srq) => srq.is_none_or(|srq| srq.harvest(node)),
            };
            if let Holder::Sender { member, qp } = holder
                && !*lost
                    .entry((member, qp))
                    .or_insert_with(|| node.member.is_gone(member) && harvest(qp))
            {
                continue;
            }
            let mut ledger = self.ledger.lock();
            let posted = ledger.ids.get(usize::from(index)).is_some_and(Option::is_some);
            if posted && self.pool.holder(index) == Some(holder) {
                ledger.offer(&self.pool, index);
            }
        }
    }

    /// Discards all its receives. No mailbox takes its letters any more, so a sender that still holds
    /// one gives it back; until then, that may be writing to the memory that is about to be reused.
    pub(super) fn empty(&self, node: &Node, waiter: &mut Waiter<'_>) {
        let at_work = |(_, holder)| matches!(holder, Holder::Sender { member, .. } if !node.member.is_gone(member));
        loop {
            while self.withdraw(node).is_some() {}
            if !self.held().into_iter().any(at_work) {
                break;
            }
            waiter.pause();
        }
        let mut ledger = self.ledger.lock();
        self.pool.clear();
        ledger.ids.clear();
        ledger.free.clear();
        (ledger.offers, ledger.generation) =
            (0, node.segment.qp(self.number).settings.generation.load(SeqCst));
    }
}
