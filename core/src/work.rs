//! Work requests, and the batches that carry them into a queue.
//!
//! A request is a view of the caller's own data, which a provider encodes straight into its ring.

#![allow(unsafe_code)]

use ibvrs_abi::verbs::*;

use crate::{WorkError, gather};

/// A request for a send queue.
#[derive(Debug)]
pub struct SendRequest<'a, Ah> {
    /// Comes back in the completion.
    pub id: u64,
    /// The operation.
    pub opcode: ibv_wr_opcode,
    /// With `IBV_SEND_INLINE`, the data is copied during the post and its keys are ignored.
    pub flags: ibv_send_flags,
    /// Immediate data in network byte order, or the key to invalidate.
    pub immediate: u32,
    /// What the opcode works on.
    pub target: Target<'a, Ah>,
    /// The local data.
    pub sges: &'a [ibv_sge],
}

/// What a [`SendRequest`] works on.
#[derive(Debug)]
#[allow(missing_docs)]
pub enum Target<'a, Ah> {
    /// The connected peer's next receive, or nothing.
    None,
    /// A receive of any UD QP.
    Datagram { ah: &'a Ah, qpn: u32, qkey: u32 },
    /// The peer's memory, to read or write.
    Memory { address: u64, rkey: u32 },
    /// That of any SRD QP's owner. Only a [`SendBatch`] takes it: a builder has a setter for the QP.
    MemoryAt { ah: &'a Ah, qpn: u32, qkey: u32, address: u64, rkey: u32 },
    /// Eight bytes of the peer's memory.
    Atomic { address: u64, rkey: u32, compare_add: u64, swap: u64 },
    /// Eight bytes of the peer's memory, to overwrite at once.
    AtomicWrite { address: u64, rkey: u32, value: [u8; 8] },
    /// The peer's memory, to flush.
    Flush { address: u64, rkey: u32, length: u32, placement: u8, level: u8 },
    /// A local window, to bind to a range of the region `lkey` under a new key.
    Window {
        kind: ibv_mw_type,
        rkey: u32,
        new_rkey: u32,
        lkey: u32,
        address: u64,
        length: u64,
        access: u32,
    },
}

impl<Ah> Clone for Target<'_, Ah> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<Ah> Copy for Target<'_, Ah> {}

impl<Ah> SendRequest<'_, Ah> {
    /// Whether the data is to be copied during the post.
    #[inline(always)]
    pub fn is_inline(&self) -> bool {
        self.flags.contains(IBV_SEND_INLINE)
    }

    /// Checks the request against the send queue's limits, and returns the length of its data.
    #[inline(always)]
    pub fn checked_length(&self, cap: &ibv_qp_cap) -> Result<u32, WorkError> {
        if !self.is_inline() {
            return checked_length(self.sges, cap.max_send_sge);
        }
        check_inline_opcode(self.opcode)?;
        // Inline data takes no SGE of the queue's, so one buffer is always allowed.
        match checked_length(self.sges, cap.max_send_sge.max(1))? {
            length if length > cap.max_inline_data => {
                Err(WorkError::InlineTooLong(cap.max_inline_data))
            }
            length => Ok(length),
        }
    }

    /// Copies the data, buffer after buffer, to `to`.
    ///
    /// # Safety
    ///
    /// Each SGE is readable memory of this process, and `to` has room for their sum.
    #[inline(always)]
    pub unsafe fn copy_inline(&self, to: *mut u8) {
        let buffer =
            |sge: &ibv_sge| ibv_data_buf { addr: sge.addr as _, length: sge.length as usize };
        // SAFETY: `gather` asks the same of the buffers and of `to` as this function does.
        unsafe { gather(self.sges.iter().map(buffer), to) }
    }
}

/// Only data that is sent can be inline: see `IBV_SEND_INLINE` in ibv_post_send(3).
#[inline(always)]
pub(crate) fn check_inline_opcode(opcode: ibv_wr_opcode) -> Result<(), WorkError> {
    match opcode {
        IBV_WR_RDMA_READ | IBV_WR_ATOMIC_CMP_AND_SWP | IBV_WR_ATOMIC_FETCH_AND_ADD => {
            Err(WorkError::Invalid(&"a read or an atomic cannot be inline"))
        }
        _ => Ok(()),
    }
}

/// Checks that there are at most `max_sge` SGEs, and returns their total length.
#[inline(always)]
pub fn checked_length(sges: &[ibv_sge], max_sge: u32) -> Result<u32, WorkError> {
    if sges.len() > max_sge as usize {
        return Err(WorkError::TooManySges(max_sge));
    }
    match sges {
        [only] => Ok(only.length),
        _ => sges
            .iter()
            .try_fold(0u32, |sum, sge| sum.checked_add(sge.length))
            .ok_or(WorkError::MessageTooLong(u32::MAX)),
    }
}

/// Copies SGEs into a queue's entry. The stores are volatile so that they stay a short loop:
/// a call of `memcpy` would make every post save its registers.
///
/// # Safety
///
/// `to` is aligned and has room for them.
#[inline(always)]
pub unsafe fn copy_sges(sges: &[ibv_sge], to: *mut ibv_sge) {
    // SAFETY: `to` is aligned and has room for `sges.len()` elements, and no more are written.
    unsafe {
        match sges {
            [only] => to.write(*only),
            _ => sges.iter().enumerate().for_each(|(at, sge)| to.add(at).write_volatile(*sge)),
        }
    }
}

/// The bit that stands for `opcode` in [`Provider::send_operations`](crate::Provider).
#[inline(always)]
pub fn operation_bit(opcode: ibv_wr_opcode) -> ibv_qp_create_send_ops_flags {
    match opcode {
        // Up to here, the two enumerations are in the same order.
        ibv_wr_opcode(value) if value <= IBV_WR_TSO.0 => ibv_qp_create_send_ops_flags(1 << value),
        IBV_WR_FLUSH => IBV_QP_EX_WITH_FLUSH,
        IBV_WR_ATOMIC_WRITE => IBV_QP_EX_WITH_ATOMIC_WRITE,
        _ => ibv_qp_create_send_ops_flags::empty(),
    }
}

/// A commit that failed part of the way.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Rejected {
    /// How many requests, from the first, the queue took.
    pub accepted: usize,
    /// Why it did not take the next or, if it took all, why the device may not know.
    pub error: WorkError,
}

/// Requests that the device has not seen yet. Dropping a batch discards them.
pub trait Batch {
    /// Hands all the requests to the device, with as few doorbells as that allows.
    fn commit(self) -> Result<(), Rejected>;
}

/// A batch for a send queue.
pub trait SendBatch<Ah>: Batch {
    /// Adds a request. One that is refused leaves the batch as it was.
    ///
    /// # Safety
    ///
    /// Inline data is readable now. Other data, and the address handle, belong to the device until
    /// the request completes.
    unsafe fn push(&mut self, request: &SendRequest<'_, Ah>) -> Result<(), WorkError>;

    /// On an XRC QP, names the SRQ that the next requests are for.
    #[inline(always)]
    fn aim_at_srq(&mut self, _srq: u32) {}

    /// Promises that the next request is the last, and that the batch is committed if that is
    /// accepted. The provider may then carry it out without waiting for the commit.
    #[inline(always)]
    fn ends_with_next(&mut self) {}
}

/// A batch for a receive queue.
pub trait RecvBatch: Batch {
    /// Adds a request. One that is refused leaves the batch as it was.
    ///
    /// # Safety
    ///
    /// The buffers belong to the device until the request completes.
    unsafe fn push(&mut self, id: u64, sges: &[ibv_sge]) -> Result<(), WorkError>;
}

#[cfg(test)]
mod tests {
    use super::*;

    fn sges(lengths: &[u32]) -> Vec<ibv_sge> {
        lengths.iter().map(|&length| ibv_sge { length, ..Default::default() }).collect()
    }

    fn check(opcode: ibv_wr_opcode, flags: ibv_send_flags, of: &[u32]) -> Result<u32, WorkError> {
        let (target, sges) = (Target::<()>::None, &sges(of));
        let cap = ibv_qp_cap { max_send_sge: 2, max_inline_data: 64, ..Default::default() };
        SendRequest { id: 0, opcode, flags, immediate: 0, target, sges }.checked_length(&cap)
    }

    #[test]
    fn a_sum_that_wraps_is_refused() {
        let wrapped = check(IBV_WR_SEND, IBV_SEND_INLINE, &[u32::MAX, 2]);
        assert_eq!(wrapped, Err(WorkError::MessageTooLong(u32::MAX)));
    }

    #[test]
    fn limits_are_inclusive() {
        assert_eq!(check(IBV_WR_SEND, IBV_SEND_INLINE, &[60, 4]), Ok(64));
        assert_eq!(
            check(IBV_WR_SEND, IBV_SEND_INLINE, &[60, 5]),
            Err(WorkError::InlineTooLong(64))
        );
        assert_eq!(check(IBV_WR_SEND, IBV_SEND_FENCE, &[60, 5]), Ok(65));
        assert_eq!(check(IBV_WR_SEND, IBV_SEND_FENCE, &[1; 3]), Err(WorkError::TooManySges(2)));
    }

    #[test]
    fn a_read_cannot_be_inline() {
        let read = check(IBV_WR_RDMA_READ, IBV_SEND_INLINE, &[8]);
        assert!(matches!(read, Err(WorkError::Invalid(_))));
    }

    #[test]
    fn each_opcode_maps_to_the_bit_of_its_name() {
        for opcode in (0..32).map(ibv_wr_opcode) {
            let name = format!("{opcode:?}").replace("IBV_WR_", "IBV_QP_EX_WITH_");
            let named = ibv_qp_create_send_ops_flags::from_name(&name).unwrap_or_default();
            assert_eq!(operation_bit(opcode), named, "{opcode:?}");
        }
    }
}
