//! Posting to a receive queue.

use std::{fmt, marker::PhantomData, mem::ManuallyDrop, ptr, sync::Arc};

use ibvrs_abi::verbs::*;
use ibvrs_core::{Rejected, WorkError};

use super::{QueuePair, SharedReceiveQueue};
use crate::{
    Buffer, Context, Error, ProtectionDomain, Refused, Result, backend,
    data::Sink,
    domain::DomainId,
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

    /// Offers the whole capacity of a buffer for the next message. It comes back in a completion with
    /// this id, or here if it is refused.
    #[inline(always)]
    #[doc(alias = "ibv_post_recv")]
    pub fn receive(&mut self, id: u64, buffer: Buffer) -> Result<(), Refused<Buffer>> {
        let mut buffer = ManuallyDrop::new(buffer);
        if T::KIND != IBV_QPT_RC {
            // Part of a message that is then lost may stay behind a shorter one.
            buffer.mark_all_dirty();
        }
        let posted = match buffer.check_domain(self.domain) {
            // SAFETY: the table keeps the buffer. Of its two copies, one is forgotten.
            Ok(()) => unsafe { self.enter(id, &[buffer.room()], Some(&buffer), 0) },
            foreign => foreign,
        };
        posted.map_err(|why| Refused::new(Error::new(CALL, why), ManuallyDrop::into_inner(buffer)))
    }

    /// # Safety
    ///
    /// The memory stays borrowed until the completion has been polled.
    pub(crate) unsafe fn lend<D: Sink>(
        &mut self,
        id: u64,
        into: D,
        scope_id: u32,
    ) -> Result<(), Refused<D>> {
        let pieces = into.pieces(self.domain);
        // SAFETY: the borrow lasts until the completion, so the memory is the device's until then.
        let posted =
            pieces.and_then(|pieces| unsafe { self.enter(id, pieces.as_ref(), None, scope_id) });
        posted.map_err(|why| Refused::new(Error::new(CALL, why), into))
    }

    /// # Safety
    ///
    /// The memory is the device's until the completion. If this succeeds, `buffer` is forgotten.
    #[inline(always)]
    unsafe fn enter(
        &mut self,
        id: u64,
        sges: &[ibv_sge],
        buffer: Option<&Buffer>,
        scope_id: u32,
    ) -> Result<(), WorkError> {
        let free_slot = self.free_slot()?;
        // SAFETY: the caller forgets its copy of the buffer, or else `post` forgets this one. The memory
        // is the device's until the completion, and the wr_id is the one just inserted.
        unsafe {
            let (buffer, opcode) = (buffer.map(|buffer| ptr::read(buffer)), IBV_WC_RECV);
            let entry = Entry { id, buffer, opcode, length: T::HEADER, scope_id };
            let wr_id = free_slot.insert_receive(entry);
            self.post(wr_id, sges)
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
    unsafe fn post(&mut self, wr_id: u64, sges: &[ibv_sge]) -> Result<(), WorkError> {
        // SAFETY: this function has the contract of `Receives::receive`, which `receive_piece` shares.
        let posted = unsafe {
            match *sges {
                [piece] => self.object.receive_piece(wr_id, piece),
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
        Err(error)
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
        unsafe { self.post(wr_id, Sge::all(into)) }.map_err(Error::of(CALL))
    }
}

impl<T: Receives> QueuePair<T> {
    /// Offers the whole capacity of a buffer for the next message. It comes back in a completion with
    /// this id, or here if it is refused.
    #[inline(always)]
    #[doc(alias = "ibv_post_recv")]
    pub fn receive(&mut self, id: u64, buffer: Buffer) -> Result<(), Refused<Buffer>> {
        match self.receives() {
            Ok(queue) => queue.receive(id, buffer),
            Err(error) => Err(Refused::new(error, buffer)),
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
