//! Posting to a receive queue.

use std::{fmt, marker::PhantomData, mem::ManuallyDrop, ptr, sync::Arc};

use ibvrs_abi::verbs::*;
use ibvrs_core::{Rejected, WorkError};

use super::{QueuePair, SharedReceiveQueue};
use crate::{
    Context, Error, ProtectionDomain, Refused, Result,
    backend::{self, Why},
    data::{Owned, Sink},
    domain::DomainId,
    error::Cause,
    in_flight::{Entry, FreeSlot, KeepAlive, Producer},
    raw::Sge,
    service::{Receives, Service},
};

const CALL: &str = "post receive";

/// The receiving half of a QP, once it has been [split off](QueuePair::split_receives). It keeps the QP
/// alive.
pub struct ReceiveQueue<T> {
    object: backend::Handle<dyn backend::Receives>,
    producer: Producer,
    domain: DomainId,
    context: Context,
    /// What destroys the object.
    _owner: KeepAlive,
    service: PhantomData<T>,
}

impl<T: Service> ReceiveQueue<T> {
    /// Each CQ that these receives can complete on has a reservation for the producer's table.
    pub(super) fn new(
        object: Arc<dyn backend::Receives>,
        producer: Producer,
        pd: &ProtectionDomain,
        owner: KeepAlive,
    ) -> Self {
        let (domain, context) = (pd.id(), pd.context().clone());
        Self {
            object: object.into(),
            producer,
            domain,
            context,
            _owner: owner,
            service: PhantomData,
        }
    }

    /// How many receives can be outstanding.
    pub fn depth(&self) -> u32 {
        self.producer.depth()
    }

    /// Offers the whole capacity of a [`Buffer`](crate::Buffer) for the next message. It comes back in a completion with
    /// this id, or here if it is refused. A [dma-buf](crate::DmaBufRegion) can take its place.
    #[inline(always)]
    #[doc(alias = "ibv_post_recv")]
    pub fn receive<D: Owned + Sink>(
        &mut self,
        id: u64,
        into: D,
    ) -> Result<(), Refused<D::Returned>> {
        // SAFETY: such data is owned or shared.
        unsafe { self.post(id, into, 0) }
    }

    /// # Safety
    ///
    /// Memory that is borrowed stays so until the completion has been polled.
    #[inline(always)]
    pub(crate) unsafe fn post<D: Sink>(
        &mut self,
        id: u64,
        into: D,
        waiter: u32,
    ) -> Result<(), Refused<D::Returned>> {
        let mut into = ManuallyDrop::new(into);
        if T::KIND != IBV_QPT_RC {
            // Part of a message that is then lost may stay behind a shorter one.
            into.mark_all_dirty();
        }
        // SAFETY: the table keeps what is owned or shared, and the caller anything else.
        let posted = unsafe { self.enter(id, &*into, waiter) };
        let into = ManuallyDrop::into_inner(into);
        match posted {
            Ok(()) => {
                into.dispose();
                Ok(())
            }
            Err(why) => Err(Refused::new(Error::new(CALL, why), into.returned())),
        }
    }

    /// # Safety
    ///
    /// The memory is the device's until the completion. If this succeeds, `into` is only disposed of.
    #[inline(always)]
    unsafe fn enter(&mut self, id: u64, into: &impl Sink, waiter: u32) -> Result<(), Cause> {
        let room = into.room(self.domain)?;
        let free_slot = self.free_slot()?;
        // SAFETY: the caller forgets its copy of the buffer, or else `hand_over` forgets this one. The
        // memory is the device's until the completion, and the wr_id is the one just inserted.
        unsafe {
            let (buffer, opcode) = (into.as_buffer().map(|buffer| ptr::read(buffer)), IBV_WC_RECV);
            let entry = Entry { id, buffer, opcode, length: T::HEADER, waiter };
            let wr_id = free_slot.insert_receive(entry, into.holds());
            self.hand_over(wr_id, room.as_ref())
        }
    }

    #[inline(always)]
    fn free_slot(&mut self) -> Result<FreeSlot<'_>, WorkError> {
        self.producer.next_free(|| self.context.abandoned_cqs().sweep())
    }

    /// Hands the receive that was just inserted to the device, or rolls it back.
    ///
    /// # Safety
    ///
    /// As for [`backend::Receives::receive`]. The wr_id is the producer's last.
    #[inline(always)]
    unsafe fn hand_over(&mut self, wr_id: u64, sges: &[ibv_sge]) -> Result<(), Cause> {
        // SAFETY: this function has the contract of `Receives::receive`, which `receive_piece` shares.
        let posted = unsafe {
            match *sges {
                [piece] => Why::ask(|why| self.object.receive_piece(wr_id, piece.into(), why)),
                _ => self.object.receive(wr_id, sges),
            }
        };
        let Err(Rejected { accepted, error }) = posted else { return Ok(()) };
        std::hint::cold_path();
        // Whatever else failed, the queue has it now.
        if accepted != 0 {
            return Ok(());
        }
        // SAFETY: a receive that is refused has not reached the device.
        unsafe { self.producer.roll_back() };
        Err(error.into())
    }

    /// Posts a [raw](crate::raw) receive.
    ///
    /// # Safety
    ///
    /// Until it has completed, or the queue has been destroyed, its memory stays registered and
    /// nothing refers to it.
    #[inline(always)]
    #[doc(alias = "ibv_post_recv")]
    pub unsafe fn receive_raw(&mut self, id: u64, into: &[Sge]) -> Result<()> {
        let wr_id = self.free_slot().map_err(Error::of(CALL))?.insert_raw_receive(id);
        // SAFETY: the caller keeps the memory, and the wr_id was just inserted.
        unsafe { self.hand_over(wr_id, Sge::all(into)) }.map_err(Error::of(CALL))
    }
}

impl<T: Receives> QueuePair<T> {
    /// Offers the whole capacity of a [`Buffer`](crate::Buffer) for the next message. It comes back in a
    /// completion with this id, or here if it is refused. A [dma-buf](crate::DmaBufRegion) can take its place.
    #[inline(always)]
    #[doc(alias = "ibv_post_recv")]
    pub fn receive<D: Owned + Sink>(
        &mut self,
        id: u64,
        into: D,
    ) -> Result<(), Refused<D::Returned>> {
        match self.receives() {
            Ok(queue) => queue.receive(id, into),
            Err(error) => Err(Refused::new(error, into.returned())),
        }
    }

    /// Posts a [raw](crate::raw) receive.
    ///
    /// # Safety
    ///
    /// As for [`ReceiveQueue::receive_raw`].
    #[inline(always)]
    #[doc(alias = "ibv_post_recv")]
    pub unsafe fn receive_raw(&mut self, id: u64, into: &[Sge]) -> Result<()> {
        // SAFETY: this function has the contract of `ReceiveQueue::receive_raw`.
        unsafe { self.receives()?.receive_raw(id, into) }
    }

    /// Takes the receive queue away, so that one thread can post receives while another posts sends.
    /// `None` if it has been taken, or the QP has an SRQ.
    pub fn split_receives(&mut self) -> Option<ReceiveQueue<T>> {
        self.receives.take()
    }

    #[inline(always)]
    pub(crate) fn receives(&mut self) -> Result<&mut ReceiveQueue<T>> {
        let none =
            WorkError::Invalid(&"the QP has an SRQ, or its receive queue has been split off");
        self.receives.as_mut().ok_or_else(|| Error::new(CALL, none))
    }
}

impl<T: Service> SharedReceiveQueue<T> {
    /// Posts a [raw](crate::raw) receive, of one piece.
    ///
    /// # Safety
    ///
    /// As for [`ReceiveQueue::receive_raw`].
    #[inline(always)]
    #[doc(alias = "ibv_post_srq_recv")]
    pub unsafe fn receive_raw(&mut self, id: u64, into: &[Sge]) -> Result<()> {
        // SAFETY: this function has the contract of `ReceiveQueue::receive_raw`.
        unsafe { self.queue.receive_raw(id, into) }
    }
}

impl<T> fmt::Debug for ReceiveQueue<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ReceiveQueue")
            .field("depth", &self.producer.depth())
            .finish_non_exhaustive()
    }
}
