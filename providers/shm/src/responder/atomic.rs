//! Atomics.
//!
//! On shared pages they are the processor's own. On cold pages one is a read and a write through the
//! kernel. The endpoint's lock keeps out all its other writes, and the [`Aliases`] those through other
//! endpoints.

#![allow(unsafe_code)]

use std::sync::atomic::{AtomicU64, Ordering::*};

use ibvrs_abi::verbs::*;
use ibvrs_core::Errno;

use super::{Break, Data, Reason, Request, Responder, Step, Wait, copy::Run, data::Buffer};
use crate::{
    context::Context,
    fabric::slot_of,
    os::{Backoff, Direction, Span},
    shared::{Aliases, Locked, Owner, apply_atomic},
};

impl<'a> Responder<'a> {
    /// Leaves the old value in the request's buffer, which is memory of this library's.
    pub(super) fn atomic(&mut self, exclusive: Option<Locked<'a>>) -> Step {
        let (packet, data) = (self.request.packet, self.request.data);
        if !packet.address.is_multiple_of(8) || packet.length != 8 {
            let why = "an atomic's address is not aligned";
            return Err(Reason::Nak(IBV_WC_REM_INV_REQ_ERR, why).into());
        }
        let theirs = self.remote()?;
        self.check_privately(&theirs, Direction::ToPeer)?;
        self.accept(None)?;
        let old =
            match theirs.buffers()[0].first_run(self.segment, self.request.peer.view.as_deref())? {
                Run::Mapped(Span { address, length: 8 }) if address.is_multiple_of(8) => {
                    // SAFETY: the word is aligned and mapped for good, and was checked for this access.
                    apply_atomic(self.access, packet, unsafe { AtomicU64::from_ptr(address as _) })?
                }
                _ => self.read_and_write(&theirs, exclusive)?,
            };
        if let [Buffer { span: Span { address, length: 8 }, region: None, .. }] = *data.buffers() {
            // SAFETY: memory without a region may be written if data comes back.
            unsafe { (address as *mut u64).write_unaligned(old) };
        }
        self.progress.done = 8;
        Ok(true)
    }

    fn read_and_write(&self, theirs: &Data<'_>, exclusive: Option<Locked<'a>>) -> Step<u64> {
        let (access, word) = (self.access, &theirs.buffers()[0]);
        let _exclusive = match exclusive {
            Some(held) => held,
            None => {
                self.segment.atomics.try_take(access, |_| 0)?.ok_or(Break::Wait(Wait::Atomics))?
            }
        };
        let _word = self.alias(word).map(|owner| self.lock_word(owner, word)).transpose()?;
        access.wait_out_writers(&self.segment.lanes);

        let copy = |direction, value: &mut u64| -> Step<()> {
            let (mut ours, mut bytes) = (Data::new(0), 0..8);
            // SAFETY: the value outlives the list.
            unsafe { ours.push_plain(Span { address: value as *mut u64 as usize, length: 8 }) };
            while !bytes.is_empty() {
                let (ours, theirs) = (ours.first_of(&bytes), theirs.first_of(&bytes));
                bytes.start += self.copy_run(direction, &ours, &theirs)? as u32;
            }
            Ok(())
        };
        let mut old = 0;
        copy(Direction::FromPeer, &mut old)?;
        let mut new = self.request.packet.applied_to(old);
        if new != old {
            copy(Direction::ToPeer, &mut new)?;
        }
        Ok(old)
    }

    fn aliases(&self) -> &'a Aliases {
        &self.request.context.endpoint.subnet().aliases
    }

    /// Whose a buffer is, if another endpoint may have it too.
    fn alias(&self, buffer: &Buffer<'_>) -> Option<Owner> {
        let process = match buffer.region?.is_private() {
            true if self.segment.has_siblings.load(SeqCst) == 0 => return None,
            true => self.segment.identity.process.load(Relaxed),
            false => 0,
        };
        Some(Owner { process, slot: slot_of(self.request.peer.id) })
    }

    fn lock_word(&self, owner: Owner, word: &Buffer<'_>) -> Step<Locked<'a>> {
        let (aliases, Request { context, poster, .. }) = (self.aliases(), self.request);
        let locked = aliases.lock_word(self.access, owner, word.span.address)?;
        let locked = locked.map_err(|index| Break::Wait(Wait::Alias(index)))?;
        for (index, holder) in aliases.writes(owner) {
            let mut backoff = Backoff::default();
            while aliases.holder(index, owner) == Some(holder) {
                self.access.guard.check()?;
                wait_for_alias(context, index, poster.id(), &mut backoff);
            }
        }
        Ok(locked)
    }

    /// Keeps the atomics of other endpoints off the first bytes of a cold buffer that is to be written.
    pub(super) fn exclude_atomics(
        &self,
        buffer: &Buffer<'_>,
        length: usize,
    ) -> Step<Option<Locked<'a>>> {
        let has_the_word = self.request.packet.is_indivisible();
        let Some(owner) = self.alias(buffer).filter(|_| !has_the_word) else { return Ok(None) };
        let bytes = Span { length, ..buffer.span };
        let announced = self.aliases().announce_write(self.access, owner, bytes)?;
        announced.map(Some).map_err(|index| Break::Wait(Wait::Alias(index)))
    }
}

/// Waits a little for a lock of the [`Aliases`], whose holder may be at work on any endpoint.
pub(super) fn wait_for_alias(context: &Context, index: usize, me: u32, backoff: &mut Backoff) {
    let is_overdue = backoff.is_overdue();
    context.endpoint.subnet().aliases.locks[index].wait(me, backoff, |holder, note| {
        let has_ended = is_overdue
            && match context.peer(Owner::unpack(note).slot) {
                Err(error) => error.errno() == Errno::ENOENT,
                Ok(other) if other.is_near => other.segment.lanes.has_ended(holder, true),
                Ok(other) => {
                    other.segment.jammed.store(1, Relaxed);
                    other.segment.doorbell.ring();
                    other.segment.lanes.has_ended(holder, false)
                }
            };
        has_ended.then_some(note)
    });
}
