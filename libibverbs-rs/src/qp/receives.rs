//! Posting to a receive queue.

use std::{fmt, marker::PhantomData, mem::ManuallyDrop, ptr, sync::Arc};

use ibvrs_abi::verbs::*;
use ibvrs_core::{Rejected, WorkError};

use super::{QueuePair, SharedReceiveQueue, sends::check_raw_id};
use crate::{
    Buffer, Error, Refused, Result, backend,
    data::Sink,
    domain::DomainId,
    ledger::{Clerk, Entry, Keep},
    raw::Sge,
    service::{Receives, Service},
};

const CALL: &str = "post receive";

/// The receiving half of a QP, once it has been [split off](QueuePair::split_receives). It keeps the QP
/// alive.
pub struct ReceiveQueue<T> {
    object: backend::Handle<dyn backend::Receives>,
    clerk: Clerk,
    domain: DomainId,
    /// What destroys the object.
    _owner: Keep,
    service: PhantomData<T>,
}

impl<T: Service> ReceiveQueue<T> {
    /// Each CQ that these receives can complete on has a tenancy of the clerk's ledger.
    pub(super) fn new(
        object: Arc<dyn backend::Receives>,
        clerk: Clerk,
        domain: DomainId,
        owner: Keep,
    ) -> Self {
        Self { object: object.into(), clerk, domain, _owner: owner, service: PhantomData }
    }

    /// How many receives can be outstanding.
    pub fn depth(&self) -> u32 {
        self.clerk.depth()
    }

    /// Offers the whole capacity of a buffer for the next message. It comes back in a completion with
    /// this id, or here if it is refused.
    #[inline(always)]
    pub fn receive(&mut self, id: u64, buffer: Buffer) -> Result<(), Refused<Buffer>> {
        let buffer = ManuallyDrop::new(buffer);
        let posted = match buffer.check_domain(self.domain) {
            // SAFETY: the ledger keeps the buffer. Of its two copies, one is forgotten.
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
        loan: u32,
    ) -> Result<(), Refused<D>> {
        let pieces = into.pieces(self.domain);
        // SAFETY: the caller's promise.
        let posted =
            pieces.and_then(|pieces| unsafe { self.enter(id, pieces.as_ref(), None, loan) });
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
        loan: u32,
    ) -> Result<(), WorkError> {
        let vacancy = self.clerk.next_vacant()?;
        // SAFETY: the caller's promise. A receive that is refused has not reached the device.
        unsafe {
            let (buffer, opcode) = (buffer.map(|buffer| ptr::read(buffer)), IBV_WC_RECV);
            let entry = Entry { id, buffer, opcode, length: T::HEADER, loan };
            let ticket = vacancy.file_receive(entry);
            self.post(ticket, sges).inspect_err(|_| self.clerk.withdraw())
        }
    }

    /// # Safety
    ///
    /// As for [`backend::Receives::receive`].
    #[inline(always)]
    unsafe fn post(&self, id: u64, sges: &[ibv_sge]) -> Result<(), WorkError> {
        // SAFETY: the caller's promise.
        let posted = unsafe {
            match *sges {
                [piece] => self.object.receive_piece(id, piece),
                _ => self.object.receive(id, sges),
            }
        };
        match posted {
            Err(Rejected { accepted: 0, error }) => Err(error),
            // Whatever else failed, the queue has it now.
            _ => Ok(()),
        }
    }

    /// Posts a [raw](crate::raw) receive.
    ///
    /// # Safety
    ///
    /// Until it has completed, or the queue has been destroyed, its memory stays registered and
    /// nothing refers to it.
    #[inline(always)]
    pub unsafe fn receive_raw(&mut self, id: u64, into: &[Sge]) -> Result<()> {
        // SAFETY: the caller's promise.
        let posted = check_raw_id(id).and_then(|()| unsafe { self.post(id, Sge::all(into)) });
        posted.map_err(Error::of(CALL))
    }
}

impl<T: Receives> QueuePair<T> {
    /// Offers the whole capacity of a buffer for the next message. It comes back in a completion with
    /// this id, or here if it is refused.
    #[inline(always)]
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
    pub unsafe fn receive_raw(&mut self, id: u64, into: &[Sge]) -> Result<()> {
        // SAFETY: the caller's promise.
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
    pub unsafe fn receive_raw(&mut self, id: u64, into: &[Sge]) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.queue.receive_raw(id, into) }
    }
}

impl<T> fmt::Debug for ReceiveQueue<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ReceiveQueue").field("depth", &self.clerk.depth()).finish_non_exhaustive()
    }
}
