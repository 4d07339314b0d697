//! From an entry of a CQ to the request that it ends.

use std::sync::{Arc, atomic::Ordering::Relaxed};

use ibvrs_abi::verbs::*;
use ibvrs_uverbs::Directory;

use super::Ring;
use crate::{
    cqe::*,
    recv::RecvRing,
    scatter::Translations,
    send::SendRing,
    wqe::{self, Control, Data, SEGMENT},
};

/// What the thread that polls has. Each entry that it is given is one that the adapter has finished.
pub struct Consumer {
    pub ring: Ring,
    pub sends: Directory<SendRing>,
    pub receives: Directory<RecvRing>,
    pub translations: Arc<Translations>,
}

impl Consumer {
    /// Ends the request that an entry is for. There is none if it names no request that is outstanding,
    /// so whatever it says, only memory that the program has lent is written.
    #[inline(always)]
    #[allow(clippy::redundant_closure, reason = "a call through a reference is not inlined")]
    pub fn complete<T>(&mut self, entry: &Entry, mut done: impl FnMut(Cqe) -> T) -> Option<T> {
        if let Some(result) = self.complete_usual(
            entry,
            #[inline(always)]
            |cqe| done(cqe),
        ) {
            return Some(result);
        }
        std::hint::cold_path();
        self.complete_any(entry).map(done)
    }

    /// The same for a success of the queue that completed last, where that takes no call. `done` is in each
    /// branch, so that it is compiled for one kind of entry at a time.
    #[inline(always)]
    pub fn complete_usual<T>(&self, entry: &Entry, done: impl FnOnce(Cqe) -> T) -> Option<T> {
        let (queue, index, opcode) = (entry.queue(), entry.index(), entry.opcode());
        let cqe = |kind, id| Cqe {
            entry: entry.into(),
            kind,
            opcode,
            id,
            status: IBV_WC_SUCCESS,
            binds: false,
        };
        if entry.is_plain_request() {
            let sends = self.sends.latest(queue)?;
            let slot = sends.outstanding(index)?;
            let result = match opcode {
                ..wqe::READ => done(cqe(REQUEST, slot.id.load(Relaxed))),
                wqe::UMR => return None,
                _ => done(cqe(REQUEST, slot.id.load(Relaxed))),
            };
            sends.retire(slot);
            return Some(result);
        }
        let kind @ WRITE_IMMEDIATE..=SEND_INVALIDATE = entry.kind() else { return None };
        let receives = self.receives.latest(queue)?;
        receives.retire(
            index,
            #[inline(always)]
            || {
                let (id, buffers) = receives.entry(index);
                if entry.has_data() {
                    // SAFETY: the request is outstanding, and has room for a buffer.
                    unsafe {
                        self.translations.scatter_to_one(entry.message()?, buffers.read().sge()?)
                    }?;
                }
                Some(match kind {
                    SEND => done(cqe(SEND, id.load(Relaxed))),
                    _ => done(cqe(kind, id.load(Relaxed))),
                })
            },
        )
    }

    #[inline(never)]
    fn complete_any(&mut self, entry: &Entry) -> Option<Cqe> {
        let (index, kind, translations) = (entry.index(), entry.kind(), &*self.translations);
        let cqe = |id, status, binds| Cqe {
            entry: entry.into(),
            kind,
            opcode: entry.opcode(),
            id,
            status,
            binds,
        };
        match kind {
            REQUEST | REQUEST_ERROR => {
                let sends = self.sends.get(entry.queue())?;
                let slot = sends.outstanding(index)?;
                let status = match kind {
                    REQUEST if !entry.has_data() => IBV_WC_SUCCESS,
                    REQUEST => scatter_answer(translations, entry, sends)?,
                    _ => entry.error(),
                };
                let cqe = cqe(slot.id.load(Relaxed), status, slot.binds.load(Relaxed));
                sends.retire(slot);
                Some(cqe)
            }
            WRITE_IMMEDIATE..=SEND_INVALIDATE | RESPONSE_ERROR => {
                let receives = self.receives.get(entry.queue())?;
                receives.retire(index, || {
                    let (id, first) = receives.entry(index);
                    let status = match entry.message() {
                        _ if kind == RESPONSE_ERROR => entry.error(),
                        _ if !entry.has_data() => IBV_WC_SUCCESS,
                        // SAFETY: the request is outstanding, and has room for that many buffers.
                        Some(message) => unsafe {
                            let buffers = (0..receives.max_sge as usize)
                                .map_while(|at| first.add(at).read().sge());
                            translations.scatter(message, buffers)
                        },
                        None => IBV_WC_GENERAL_ERR,
                    };
                    Some(cqe(id.load(Relaxed), status, false))
                })
            }
            _ => None,
        }
    }
}

/// Copies the answer to a read or an atomic. There is no status unless the WQE is that request.
fn scatter_answer(
    translations: &Translations,
    entry: &Entry,
    sends: &SendRing,
) -> Option<ibv_wc_status> {
    let ring = &sends.ring;
    let (block, answer) = (entry.index(), entry.data(entry.fetched())?);
    // SAFETY: the caller has found a request outstanding at this block, so nothing writes to it.
    let control = unsafe { ring.at(block, 0).cast::<Control>().read() };
    let (first, second) =
        (u32::from_be(control.index_and_opcode), u32::from_be(control.qp_and_size));
    let is_that_request = first == block << 8 | u32::from(entry.opcode())
        && second >> 8 == u32::from_be(entry.opcode_and_qp) & 0xff_ffff;
    // Only RC has its answers delivered so, and there the buffers follow the address and the operands.
    let header = match entry.opcode() {
        wqe::READ => 2,
        wqe::COMPARE_SWAP | wqe::FETCH_ADD => 3,
        _ => return None,
    };
    // SAFETY: the WQE's segments after its header are the buffers of a request that is outstanding.
    (is_that_request && sends.kind == IBV_QPT_RC).then(|| unsafe {
        let buffers = (header..second as usize & 0x3f)
            .map_while(|at| ring.at(block, at * SEGMENT).cast::<Data>().read().sge());
        translations.scatter(answer, buffers)
    })
}
