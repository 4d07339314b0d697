//! Atomics.
//!
//! On shared pages they are the processor's own. On private pages one is a read and a write through the
//! kernel, under two locks. The endpoint's keeps out all its other writes. One of the commons keeps out
//! atomics through other endpoints that have registered the same word.

#![allow(unsafe_code)]

use std::sync::atomic::{AtomicU64, Ordering::*};

use ibvrs_abi::verbs::*;
use ibvrs_core::Errno;

use super::{Break, Data, Reason, Responder, Step, Wait, copy::Run, data::Buffer};
use crate::{
    context::Context,
    fabric::slot_of,
    os::{Backoff, Direction, Span},
    shared::{Locked, PRIVATE, apply_atomic},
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
        let old = match theirs.buffers()[0].first_run(self.request.peer.view.as_deref())? {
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
        // Any two mappings of a word agree on its place in a page. Unrelated processes seldom share a lock.
        let is_private = word.access.contains(PRIVATE);
        let process = if is_private { self.segment.identity.process.load(Relaxed) } else { 0 };
        let locks = &self.request.context.endpoint.commons().atomics;
        let index = (word.span.address / 8).wrapping_add(process as usize * 37) % locks.len();
        let _word = locks[index].try_take(access, |_| slot_of(self.request.peer.id))?;
        let _word = _word.ok_or(Break::Wait(Wait::Word(index)))?;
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
}

/// Waits a little for a lock of the commons, whose holder may be at work on any endpoint.
pub(super) fn wait_for_word(context: &Context, index: usize, me: u32, backoff: &mut Backoff) {
    let is_overdue = backoff.is_overdue();
    context.endpoint.commons().atomics[index].wait(me, backoff, |holder, slot| {
        let has_ended = is_overdue
            && match context.peer(slot) {
                Err(error) => error.errno() == Errno::ENOENT,
                Ok(other) if other.is_near => other.segment.lanes.has_ended(holder, true),
                Ok(other) => {
                    other.segment.jammed.store(1, Relaxed);
                    other.segment.doorbell.ring();
                    other.segment.lanes.has_ended(holder, false)
                }
            };
        has_ended.then_some(slot)
    });
}
