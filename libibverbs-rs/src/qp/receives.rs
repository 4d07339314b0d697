//! Posting to a receive queue.

use std::{fmt, marker::PhantomData, mem::ManuallyDrop, ptr, sync::Arc};

use ibvrs_abi::verbs::*;
use ibvrs_core::{Rejected, WorkError};

use super::{QueuePair, SharedReceiveQueue};
use crate::{
    Buffer, Context, Error, ProtectionDomain, Refused, Result, backend,
    data::Sink,
    domain::DomainId,
    ledger::{Clerk, Entry, Keep, Vacancy},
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
    context: Context,
    /// What destroys the object.
    _owner: Keep,
    service: PhantomData<T>,
}

impl<T: Service> ReceiveQueue<T> {
    /// Each CQ that these receives can complete on has a tenancy of the clerk's ledger.
    pub(super) fn new(
        object: Arc<dyn backend::Receives>,
        clerk: Clerk,
        pd: &ProtectionDomain,
        owner: Keep,
    ) -> Self {
        let (domain, context) = (pd.id(), pd.context().clone());
        Self { object: object.into(), clerk, domain, context, _owner: owner, service: PhantomData }
    }

    /// How many receives can be outstanding.
    pub fn depth(&self) -> u32 {
        self.clerk.depth()
    }

    /// Offers the whole capacity of a buffer for the next message. It comes back in a completion with
    /// this id, or here if it is refused.
    #[inline(always)]
    pub fn receive(&mut self, id: u64, buffer: Buffer) -> Result<(), Refused<Buffer>> {
        let mut buffer = ManuallyDrop::new(buffer);
        if T::KIND != IBV_QPT_RC {
            // Part of a message that is then lost may stay behind a shorter one.
            buffer.mark_all_dirty();
        }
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
        let vacancy = self.vacancy()?;
        // SAFETY: the caller's promise.
        unsafe {
            let (buffer, opcode) = (buffer.map(|buffer| ptr::read(buffer)), IBV_WC_RECV);
            let entry = Entry { id, buffer, opcode, length: T::HEADER, loan };
            let ticket = vacancy.file_receive(entry);
            self.post(ticket, sges)
        }
    }

    #[inline(always)]
    fn vacancy(&mut self) -> Result<Vacancy<'_>, WorkError> {
        self.clerk.next_vacant(|| self.context.abandoned_cqs().sweep())
    }

    /// Hands the receive that was just filed to the device, or withdraws it.
    ///
    /// # Safety
    ///
    /// As for [`backend::Receives::receive`]. The ticket is the clerk's last.
    #[inline(always)]
    unsafe fn post(&mut self, ticket: u64, sges: &[ibv_sge]) -> Result<(), WorkError> {
        // SAFETY: the caller's promise.
        let posted = unsafe {
            match *sges {
                [piece] => self.object.receive_piece(ticket, piece),
                _ => self.object.receive(ticket, sges),
            }
        };
        let Err(Rejected { accepted, error }) = posted else { return Ok(()) };
        std::hint::cold_path();
        // Whatever else failed, the queue has it now.
        if accepted != 0 {
            return Ok(());
        }
        // SAFETY: a receive that is refused has not reached the device.
        unsafe { self.clerk.withdraw() };
        Err(error)
    }

    /// Posts a [raw](crate::raw) receive.
    ///
    /// # Safety
    ///
    /// Until it has completed, or the queue has been destroyed, its memory stays registered and
    /// nothing refers to it.
    #[inline(always)]
    pub unsafe fn receive_raw(&mut self, id: u64, into: &[Sge]) -> Result<()> {
        let ticket = self.vacancy().map_err(Error::of(CALL))?.file_raw_receive(id);
        // SAFETY: the caller keeps the memory, and the ticket was just filed.
        unsafe { self.post(ticket, Sge::all(into)) }.map_err(Error::of(CALL))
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
