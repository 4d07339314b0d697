//! What a provider adds for `ibv_qp_ex` and `ibv_cq_ex`, whose calls work on a ring's entries in place.

#![allow(unsafe_code)]

use std::{mem::MaybeUninit, sync::Arc};

use ibvrs_abi::verbs::*;
use nix::{sys::time::TimeValLike, time::ClockId};

use crate::{
    Batch, Errno, Error, ParentDomain, Provider, Result, SendRequest, ThreadDomain, WorkError,
};

/// A provider that can stand behind `libibverbs.so.1`.
#[allow(unused_variables)]
pub trait Extended: Provider {
    /// Sends that are being written into a QP, a part at a time.
    type Builder<'a>: SendBuilder<Self::Ah>;
    /// A completion where it lies, which is there until the poll goes on or ends.
    type Cqe: Cqe;

    /// Whether a post is so short that a loop over its list would be a large part of it. A request that
    /// comes alone then gets a copy of the code without one. That requires that no commit fails, and that
    /// a refused request can be pushed again.
    const POSTS_ALONE: bool = false;

    /// Whether each request on a QP of this kind names its destination, as those of UD and SRD do.
    #[inline(always)]
    fn is_datagram(kind: ibv_qp_type) -> bool {
        kind == IBV_QPT_UD
    }

    /// `ibv_wr_start`: locks the send queue until the builder is committed or dropped.
    fn start_sends<'a>(&'a self, qp: &'a Self::Qp) -> Self::Builder<'a>;

    /// The errno of a send that is refused. Programs know those of the device's C provider.
    fn send_errno(error: WorkError) -> Errno {
        error.errno()
    }

    /// The same for `ibv_wr_complete`.
    fn builder_errno(error: WorkError) -> Errno {
        if error.is_lack_of_room() { Errno::ENOSPC } else { error.errno() }
    }

    /// The time of day, in nanoseconds, at which the device's [clock](crate::Device::clock) showed `stamp`.
    fn wall_clock(&self, stamp: u64) -> u64 {
        let [wall, device] = [ClockId::CLOCK_REALTIME, ClockId::CLOCK_MONOTONIC]
            .map(|clock| clock.now().map_or(0, |now| now.num_nanoseconds()));
        stamp.wrapping_add_signed(wall - device)
    }

    /// `ibv_alloc_td`.
    fn alloc_td(&self) -> Result<ThreadDomain> {
        Err(Error::unsupported("thread domains"))
    }

    /// `ibv_alloc_parent_domain`: a PD that stands for `pd`.
    ///
    /// # Safety
    ///
    /// No two threads use the queues of one thread domain at once.
    unsafe fn parent_domain(&self, pd: &Self::Pd, parent: ParentDomain) -> Result<Self::Pd> {
        Err(Error::unsupported("parent domains"))
    }

    /// What `pd` has, if it is a parent domain.
    fn parent(pd: &Self::Pd) -> Option<&Arc<ParentDomain>> {
        None
    }

    /// `ibv_start_poll`. Unless the CQ is empty, other threads' extended polls wait until this one ends.
    fn start_poll(&self, cq: &Self::Cq) -> Result<Option<Self::Cqe>, WorkError>;
    /// `ibv_next_poll`: consumes the current completion if there is another.
    ///
    /// # Safety
    ///
    /// This thread has started a poll of the CQ, and has not ended it.
    unsafe fn next_poll(&self, cq: &Self::Cq) -> Result<Option<Self::Cqe>, WorkError>;
    /// `ibv_end_poll`: consumes the current completion.
    ///
    /// # Safety
    ///
    /// As for [`next_poll`](Self::next_poll).
    unsafe fn end_poll(&self, cq: &Self::Cq);
}

/// A batch whose requests are [opened](Self::open) and then completed by setters, in any order, as
/// ibv_wr_post(3) describes. A setter that is called again replaces what it set.
///
/// # Safety
///
/// A setter is called only after an `open`, and after an error the builder is only dropped. Before the
/// next `open` or the commit, a datagram is given its destination and an atomic its buffer. What a
/// request names belongs to the device as for [`SendBatch::push`](crate::SendBatch::push).
#[allow(clippy::missing_safety_doc, reason = "the trait's contract covers each method")]
pub trait SendBuilder<Ah>: Batch {
    /// Adds a request that has no SGEs and is not inline.
    unsafe fn open(&mut self, request: &SendRequest<'_, Ah>) -> Result<(), WorkError>;
    /// Gives the last request these buffers.
    unsafe fn set_sges(&mut self, sges: &[ibv_sge]) -> Result<(), WorkError>;
    /// Gives the last request a copy of these bytes, which are readable now.
    unsafe fn set_inline(&mut self, buffers: &[ibv_data_buf]) -> Result<(), WorkError>;
    /// Gives the last request of a [datagram](Extended::is_datagram) QP its destination.
    unsafe fn set_destination(&mut self, ah: &Ah, qpn: u32, qkey: u32);
    /// Names the SRQ that an XRC QP's last request, and those after it, are for.
    #[inline(always)]
    unsafe fn set_srq(&mut self, _srq: u32) {}
}

/// Points to a completion queue entry.
///
/// # Safety
///
/// Its methods are called only while it is the current one of a poll.
#[allow(clippy::missing_safety_doc, reason = "the trait's contract covers each method")]
pub trait Cqe: Copy {
    /// The completion. This is inlined into a function for each field, which reads only that.
    unsafe fn read(self) -> ibv_wc;
    /// Its time, if the CQ [notes that](Provider::STAMPS).
    #[inline(always)]
    unsafe fn timestamp(self) -> u64 {
        0
    }
}

/// [`Provider::poll_stamped`], by an extended poll.
pub fn poll_stamped<P: Extended>(
    provider: &P,
    cq: &P::Cq,
    out: &mut [MaybeUninit<ibv_wc>],
    stamps: &mut [u64],
) -> Result<usize, WorkError> {
    let room = out.len().min(stamps.len());
    let mut current = if room == 0 { None } else { provider.start_poll(cq)? };
    let mut count = 0;
    // SAFETY: each entry is read while it is the current one, and a poll that has started is ended once.
    unsafe {
        while let Some(entry) = current {
            (out[count], stamps[count]) = (MaybeUninit::new(entry.read()), entry.timestamp());
            count += 1;
            // What has been taken must not be lost. The next poll meets an error again.
            current = if count < room { provider.next_poll(cq).unwrap_or(None) } else { None };
        }
        if count != 0 {
            provider.end_poll(cq);
        }
    }
    Ok(count)
}

/// Checks that a request of this opcode can carry `buffers` inline, and returns their total length.
#[inline(always)]
pub fn checked_inline(
    opcode: ibv_wr_opcode,
    buffers: &[ibv_data_buf],
    max_inline_data: u32,
) -> Result<u32, WorkError> {
    crate::work::check_inline_opcode(opcode)?;
    buffers.iter().try_fold(0, |sum, buffer| match buffer.length {
        length if length > (max_inline_data - sum) as usize => {
            Err(WorkError::InlineTooLong(max_inline_data))
        }
        1.. if buffer.addr.is_null() => Err(WorkError::Invalid(&"a pointer to data is NULL")),
        length => Ok(sum + length as u32),
    })
}

/// Copies `buffers`, one after the other, to `to`.
///
/// # Safety
///
/// Each is readable, and `to` has room for their sum.
#[inline(always)]
pub unsafe fn gather(buffers: impl IntoIterator<Item = ibv_data_buf>, mut to: *mut u8) {
    for ibv_data_buf { addr, length } in buffers.into_iter().filter(|buffer| buffer.length != 0) {
        // SAFETY: the buffer is readable, and `to` has advanced by only the lengths before this one.
        unsafe {
            to.copy_from_nonoverlapping(addr.cast(), length);
            to = to.add(length);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn inline_lengths_neither_wrap_nor_pass_the_limit() {
        let check = |lengths: &[usize]| {
            let addr = std::ptr::dangling_mut();
            let buffers =
                Vec::from_iter(lengths.iter().map(|&length| ibv_data_buf { addr, length }));
            checked_inline(IBV_WR_SEND, &buffers, 64)
        };
        assert_eq!(check(&[60, 0, 4]), Ok(64));
        for lengths in [[60, 5], [1, usize::MAX], [1 << 32, 1]] {
            assert_eq!(check(&lengths), Err(WorkError::InlineTooLong(64)));
        }
    }
}
