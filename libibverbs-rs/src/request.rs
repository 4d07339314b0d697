//! Requests for a send queue.

use std::{fmt, marker::PhantomData};

use ibvrs_abi::verbs::*;
use ibvrs_core::Target;

use crate::{
    Destination, Remote, Srd, Xrc, backend,
    data::{Sink, Source},
    service::{Connected, Datagram, Reliable, Service},
};

/// Something for a [`QueuePair<T>`](crate::QueuePair) to do with [data](crate::data) of type `D`.
///
/// Each operation exists only for the services that have it, and `T` is inferred from the QP.
#[must_use = "a request does nothing until it is posted"]
#[doc(alias = "ibv_send_wr")]
pub struct Request<T, D> {
    pub(crate) data: D,
    pub(crate) work: Work,
    pub(crate) destination: Option<Destination>,
    service: PhantomData<T>,
}

/// All of a request that owns nothing.
#[derive(Clone, Copy)]
pub(crate) struct Work {
    pub id: u64,
    pub opcode: ibv_wr_opcode,
    pub flags: ibv_send_flags,
    pub immediate: u32,
    pub target: Target<'static, Box<dyn backend::Address>>,
    /// The length of the remote range.
    pub room: u64,
    pub srq: Option<u32>,
    /// Why it cannot be posted.
    pub flaw: Option<&'static &'static str>,
}

impl<T, D> Request<T, D> {
    #[inline(always)]
    pub(crate) fn new(
        opcode: ibv_wr_opcode,
        data: D,
        target: Target<'static, Box<dyn backend::Address>>,
        room: u64,
    ) -> Self {
        let flags = IBV_SEND_SIGNALED;
        let work = Work { id: 0, opcode, flags, immediate: 0, target, room, srq: None, flaw: None };
        Self { data, work, destination: None, service: PhantomData }
    }

    #[inline(always)]
    fn on_memory(opcode: ibv_wr_opcode, data: D, remote: Remote) -> Self {
        let target = Target::Memory { address: remote.address(), rkey: remote.key() };
        Self::new(opcode, data, target, remote.len())
    }

    #[inline(always)]
    fn atomic(opcode: ibv_wr_opcode, data: D, word: Remote, compare_add: u64, swap: u64) -> Self {
        let (address, rkey) = (word.address(), word.key());
        let mut request = Self::new(
            opcode,
            data,
            Target::Atomic { address, rkey, compare_add, swap },
            word.len(),
        );
        request.work.flaw =
            (address % 8 != 0).then_some(&"an atomic's address is no multiple of 8");
        request
    }

    #[inline(always)]
    fn with(mut self, change: impl FnOnce(&mut Work)) -> Self {
        change(&mut self.work);
        self
    }
}

impl<T: Service, D: Source> Request<T, D> {
    /// Sends the data into the peer's next receive.
    #[inline]
    #[doc(alias("ibv_wr_send", "IBV_WR_SEND"))]
    pub fn send(data: D) -> Self
    where
        T: Connected,
    {
        Self::new(IBV_WR_SEND, data, Target::None, u64::MAX)
    }

    /// Writes the data to the start of `to`.
    #[inline]
    #[doc(alias("ibv_wr_rdma_write", "IBV_WR_RDMA_WRITE"))]
    pub fn write(data: D, to: Remote) -> Self
    where
        T: Connected,
    {
        Self::on_memory(IBV_WR_RDMA_WRITE, data, to)
    }

    /// Fills `into`, to its length, from the start of `from`.
    ///
    /// iWARP adapters, unlike siw, read only into [exposed](crate::ExposedRegion::slice) memory that
    /// is writable.
    #[inline]
    #[doc(alias("ibv_wr_rdma_read", "IBV_WR_RDMA_READ"))]
    pub fn read(into: D, from: Remote) -> Self
    where
        T: Reliable,
        D: Sink,
    {
        Self::on_memory(IBV_WR_RDMA_READ, into, from)
    }

    /// Adds to the word at the start of `word`. The old value goes into the 8 bytes of `old`.
    #[inline]
    #[doc(alias("ibv_wr_atomic_fetch_add", "IBV_WR_ATOMIC_FETCH_AND_ADD"))]
    pub fn fetch_add(old: D, word: Remote, addend: u64) -> Self
    where
        T: Reliable,
        D: Sink,
    {
        Self::atomic(IBV_WR_ATOMIC_FETCH_AND_ADD, old, word, addend, 0)
    }

    /// Sets the word at the start of `word` to `new`, if it is `expected`. The old value goes into the
    /// 8 bytes of `old`.
    #[inline]
    #[doc(alias("ibv_wr_atomic_cmp_swp", "IBV_WR_ATOMIC_CMP_AND_SWP"))]
    pub fn compare_swap(old: D, word: Remote, expected: u64, new: u64) -> Self
    where
        T: Reliable,
        D: Sink,
    {
        Self::atomic(IBV_WR_ATOMIC_CMP_AND_SWP, old, word, expected, new)
    }

    /// The number that its completion carries. The default is 0.
    #[inline]
    #[doc(alias = "wr_id")]
    pub fn id(self, id: u64) -> Self {
        self.with(|work| work.id = id)
    }

    /// Gives a send or a write 32 bits for the peer's completion. Such a write uses up a receive.
    #[inline]
    #[doc(alias("ibv_wr_send_imm", "ibv_wr_rdma_write_imm"))]
    pub fn immediate(self, value: u32) -> Self {
        self.with(|work| {
            work.immediate = value.to_be();
            match work.opcode {
                IBV_WR_SEND | IBV_WR_SEND_WITH_IMM => work.opcode = IBV_WR_SEND_WITH_IMM,
                IBV_WR_RDMA_WRITE | IBV_WR_RDMA_WRITE_WITH_IMM => {
                    work.opcode = IBV_WR_RDMA_WRITE_WITH_IMM;
                }
                _ => work.flaw = Some(&"only a plain send or a write can have immediate data"),
            }
        })
    }

    /// Has a send unbind the peer's [`Window`](crate::Window) that `remote` is of.
    #[inline]
    #[doc(alias("ibv_wr_send_inv", "IBV_WR_SEND_WITH_INV"))]
    pub fn unbinding(self, remote: Remote) -> Self
    where
        T: Reliable,
    {
        self.with(|work| match work.opcode {
            IBV_WR_SEND => (work.opcode, work.immediate) = (IBV_WR_SEND_WITH_INV, remote.key()),
            _ => work.flaw = Some(&"only a plain send can unbind a window"),
        })
    }

    /// Spares the device a completion for a send or a write.
    ///
    /// Posted safely, it still comes back, just before the next request of its queue that the device
    /// does report. So signal the last of a burst: until one follows, even a shutdown does not return
    /// those that have succeeded. The queue signals one request in half its depth by itself, and every
    /// read and atomic.
    #[inline]
    #[doc(alias = "IBV_SEND_SIGNALED")]
    pub fn unsignalled(self) -> Self {
        self.with(|work| work.flags -= IBV_SEND_SIGNALED)
    }

    /// Undoes [`unsignalled`](Self::unsignalled).
    #[inline]
    #[doc(alias = "IBV_SEND_SIGNALED")]
    pub fn signalled(self) -> Self {
        self.with(|work| work.flags |= IBV_SEND_SIGNALED)
    }

    /// Wakes a receiver that [waits for such messages](crate::CompletionQueue::arm_solicited).
    #[inline]
    #[doc(alias = "IBV_SEND_SOLICITED")]
    pub fn solicited(self) -> Self {
        self.with(|work| work.flags |= IBV_SEND_SOLICITED)
    }

    /// Starts it only once the queue's earlier reads and atomics have finished.
    #[inline]
    #[doc(alias = "IBV_SEND_FENCE")]
    pub fn fenced(self) -> Self
    where
        T: Reliable,
    {
        self.with(|work| work.flags |= IBV_SEND_FENCE)
    }

    /// The [id](Self::id) that it has been given.
    pub fn get_id(&self) -> u64 {
        self.work.id
    }

    /// Gives its data back.
    pub fn into_data(self) -> D {
        self.data
    }
}

impl<T: Datagram, D: Source> Request<T, D> {
    /// Sends a datagram.
    #[inline]
    #[doc(alias = "ibv_wr_set_ud_addr")]
    pub fn send_to(data: D, to: &Destination) -> Self {
        Self::new(IBV_WR_SEND, data, Target::None, u64::MAX).at(to)
    }

    #[inline(always)]
    fn at(self, peer: &Destination) -> Self {
        Self { destination: Some(peer.clone()), ..self }
    }
}

impl<D: Source> Request<Srd, D> {
    /// Writes the data to the start of `to`, which is `peer`'s. The peer must have a
    /// [destination](crate::QueuePair::destination) for this QP too.
    #[inline]
    #[doc(alias = "ibv_wr_rdma_write")]
    pub fn write_to(data: D, peer: &Destination, to: Remote) -> Self {
        Self::on_memory(IBV_WR_RDMA_WRITE, data, to).at(peer)
    }

    /// Fills `into`, to its length, from the start of `from`, which is `peer`'s. The peer must have a
    /// [destination](crate::QueuePair::destination) for this QP too.
    #[inline]
    #[doc(alias = "ibv_wr_rdma_read")]
    pub fn read_from(into: D, peer: &Destination, from: Remote) -> Self
    where
        D: Sink,
    {
        Self::on_memory(IBV_WR_RDMA_READ, into, from).at(peer)
    }
}

impl<D: Source> Request<Xrc, D> {
    /// Names the peer's SRQ by its [number](crate::SharedReceiveQueue::number), which every XRC request
    /// must. The keys of a write, a read or an atomic are those of that SRQ's protection domain.
    #[inline]
    #[doc(alias = "ibv_wr_set_xrc_srqn")]
    pub fn via(self, srq: u32) -> Self {
        self.with(|work| work.srq = Some(srq))
    }
}

impl<T, D: fmt::Debug> fmt::Debug for Request<T, D> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Work { id, opcode, flags, .. } = self.work;
        let mut fields = f.debug_struct("Request");
        fields.field("id", &id).field("opcode", &opcode).field("flags", &flags);
        fields.field("data", &self.data).finish_non_exhaustive()
    }
}
