//! Batches that gather requests in the kernel's format, and commit as commands.

use ibvrs_abi::{kernel::write::*, verbs::ibv_sge};
use ibvrs_core::{
    Batch, RecvBatch, Rejected, SendBatch, SendRequest, SpinGuard, SpinLock, WorkError,
    checked_length, operation_bit,
};
use ibvrs_uverbs::{Bytes, Driver, Object, Qp, RecvQueue, Uverbs, encode_send};

use crate::{Generic, Queues};

/// The longest command: an ioctl attribute's length has 16 bits.
const COMMAND_BYTES: usize = u16::MAX as usize;

/// The requests of one batch. The vectors have room for a whole queue from the start.
#[derive(Debug)]
pub struct Staging<Request> {
    requests: Vec<Request>,
    /// How many of `sges` each request has.
    counts: Vec<usize>,
    sges: Vec<ibv_sge>,
    command: Bytes,
    depth: u32,
    max_sge: u32,
}

impl<Request> Staging<Request> {
    pub(crate) fn new(depth: u32, max_sge: u32) -> Self {
        let (depth, sges) = (depth as usize, depth as usize * max_sge as usize);
        let bytes = depth * size_of::<Request>() + sges * size_of::<ibv_sge>();
        Self {
            requests: Vec::with_capacity(depth),
            counts: Vec::with_capacity(depth),
            sges: Vec::with_capacity(sges),
            command: Bytes::with_capacity(
                COMMAND_BYTES.min(size_of::<ib_uverbs_post_send>() + bytes),
            ),
            depth: depth as u32,
            max_sge,
        }
    }

    pub(crate) fn begin(lock: &SpinLock<Self>) -> SpinGuard<'_, Self> {
        let mut staging = lock.lock();
        staging.requests.clear();
        staging.counts.clear();
        staging.sges.clear();
        staging
    }

    fn push(&mut self, request: Request, sges: &[ibv_sge]) -> Result<(), WorkError> {
        if self.requests.len() == self.depth as usize {
            return Err(WorkError::QueueFull(self.depth));
        }
        self.requests.push(request);
        self.counts.push(sges.len());
        self.sges.extend_from_slice(sges);
        Ok(())
    }

    /// Posts the requests with as few commands as their length allows.
    fn commit(
        &mut self,
        post: impl Fn(&[Request], &[ibv_sge], &mut Bytes) -> Result<(), Rejected>,
    ) -> Result<(), Rejected> {
        let longest = size_of::<Request>() + self.max_sge.max(1) as usize * size_of::<ibv_sge>();
        let at_once = ((COMMAND_BYTES - size_of::<ib_uverbs_post_send>()) / longest).max(1);
        let (mut done, mut rest) = (0, &self.sges[..]);
        for (requests, counts) in self.requests.chunks(at_once).zip(self.counts.chunks(at_once)) {
            let sges;
            (sges, rest) = rest.split_at(counts.iter().sum());
            post(requests, sges, &mut self.command)
                .map_err(|failed| Rejected { accepted: done + failed.accepted, ..failed })?;
            done += requests.len();
        }
        Ok(())
    }
}

/// A batch of sends.
pub struct Sends<'a> {
    pub(crate) staging: SpinGuard<'a, Staging<ib_uverbs_send_wr>>,
    pub(crate) uverbs: &'a Uverbs,
    pub(crate) qp: &'a Qp<Queues>,
}

#[allow(unsafe_code)]
impl SendBatch<Object<()>> for Sends<'_> {
    unsafe fn push(&mut self, request: &SendRequest<'_, Object<()>>) -> Result<(), WorkError> {
        if !Generic::send_operations(self.qp.kind).intersects(operation_bit(request.opcode)) {
            return Err(WorkError::Opcode(request.opcode));
        }
        if request.checked_length(&self.qp.cap)? > Generic::MAX_INLINE && request.is_inline() {
            return Err(WorkError::InlineTooLong(Generic::MAX_INLINE));
        }
        self.staging.push(encode_send(request, |ah| ah.handle), request.sges)
    }
}

impl Batch for Sends<'_> {
    fn commit(mut self) -> Result<(), Rejected> {
        let (uverbs, qp) = (self.uverbs, self.qp.handle);
        self.staging
            .commit(|requests, sges, command| uverbs.post_sends(qp, requests, sges, command))
    }
}

/// A batch of receives.
pub struct Recvs<'a> {
    pub(crate) staging: SpinGuard<'a, Staging<ib_uverbs_recv_wr>>,
    pub(crate) uverbs: &'a Uverbs,
    pub(crate) to: RecvQueue,
}

#[allow(unsafe_code)]
impl RecvBatch for Recvs<'_> {
    unsafe fn push(&mut self, wr_id: u64, sges: &[ibv_sge]) -> Result<(), WorkError> {
        checked_length(sges, self.staging.max_sge)?;
        let encoded = ib_uverbs_recv_wr { wr_id, num_sge: sges.len() as u32, reserved: 0 };
        self.staging.push(encoded, sges)
    }
}

impl Batch for Recvs<'_> {
    fn commit(mut self) -> Result<(), Rejected> {
        let (uverbs, to) = (self.uverbs, self.to);
        self.staging
            .commit(|requests, sges, command| uverbs.post_recvs(to, requests, sges, command))
    }
}

#[cfg(test)]
mod tests {
    use std::cell::RefCell;

    use ibvrs_core::Errno;

    use super::*;

    #[test]
    fn a_long_batch_splits_with_each_request_keeping_its_sges() {
        let mut staging = Staging::<u64>::new(5000, 3);
        for id in 0..5000 {
            staging
                .push(id, &[ibv_sge { addr: id, ..Default::default() }; 3][..id as usize % 4])
                .unwrap();
        }
        let (seen, error) = (RefCell::new(Vec::new()), WorkError::Kernel(Errno::ENOMEM));
        let result = staging.commit(|requests, sges, _| {
            let owners = requests.iter().flat_map(|&id| vec![id; id as usize % 4]);
            assert!(owners.eq(sges.iter().map(|sge| sge.addr)));
            assert!(size_of_val(requests) + size_of_val(sges) < COMMAND_BYTES);
            seen.borrow_mut().extend_from_slice(requests);
            let refused = requests.iter().position(|&id| id == 4321);
            refused.map_or(Ok(()), |accepted| Err(Rejected { accepted, error }))
        });
        assert_eq!(result, Err(Rejected { accepted: 4321, error }));
        assert!(seen.take().into_iter().take(4322).eq(0..4322));
    }
}
