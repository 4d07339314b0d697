//! Send queues.
//!
//! The ring is write-combining memory of the adapter's, which must be written in whole entries and never
//! read. So a batch is built in this process's memory, and copied there when it is committed.

use std::ptr::NonNull;

use ibvrs_abi::verbs::*;
use ibvrs_core::*;
use ibvrs_uverbs::mmio;

use crate::{
    doorbell::{Doorbell, Mapped},
    ids::Ids,
};

/// An entry is one block or two.
pub const BLOCK: usize = 64;
pub const INLINE: u16 = 32;
pub const WIDE_INLINE: u16 = 80;
pub const SGES: u32 = 2;

const SEND: u8 = 0;
const READ: u8 = 1;
pub const WRITE: u8 = 2;
/// Above the operation.
const HAS_IMMEDIATE: u8 = 1 << 4;
const IS_INLINE: u8 = 1 << 5;
const META: u8 = 1 << 7;
/// Above the phase: the entry is a request's first and last, and wants a completion.
const WHOLE_AND_SIGNALLED: u8 = 0x1c;

/// An address handle.
pub struct Ah {
    pub(crate) handle: u32,
    /// What requests and completions call it.
    pub(crate) number: u16,
}

/// The first block of an entry. Every field is little-endian.
#[derive(Clone, Copy, Default)]
#[repr(C, align(64))]
struct Wqe {
    id: u16,
    control: u8,
    flags: u8,
    qp: u16,
    /// Of the inline data, or else of the list of local buffers.
    length: u16,
    immediate: u32,
    ah: u16,
    hints: u8,
    reserved: u8,
    qkey: u32,
    reserved2: [u32; 3],
    /// A read or a write has its remote memory first. Inline data takes the place of the local buffers.
    buffers: [Descriptor; 2],
}

impl Wqe {
    #[inline(always)]
    fn aim(&mut self, ah: &Ah, qpn: u32, qkey: u32) {
        (self.qp, self.ah, self.qkey) = (qpn as u16, ah.number, qkey);
    }
}

#[derive(Clone, Copy, Default)]
#[repr(C)]
struct Descriptor {
    length: u32,
    key: u32,
    address: u64,
}

/// What a QP may send.
#[derive(Clone, Copy)]
pub struct Shape {
    pub operations: ibv_qp_create_send_ops_flags,
    pub cap: ibv_qp_cap,
    pub rdma_sges: u32,
    pub has_inline_writes: bool,
    pub signals_all: bool,
    /// In each entry.
    pub blocks: u32,
    /// The most entries that may be written between two doorbells.
    pub batch: u32,
}

pub struct SendQueue {
    pub shape: Shape,
    pub ring: Mapped,
    pub doorbell: Doorbell,
    pub ids: Ids,
    staged: Box<[Wqe]>,
    /// The request that a builder has open, for the functions that only `efadv_qp` has.
    open: NonNull<Wqe>,
    /// The number of blocks in the ring, less one.
    mask: u32,
    state: ibv_qp_state,
    posted: u32,
    /// The flags that a request may have, and the one that it must.
    implied: ibv_send_flags,
}

// SAFETY: the pointer is into its own box.
unsafe impl Send for SendQueue {}

impl SendQueue {
    /// `ring` has room for `max_send_wr` entries, which is a power of two.
    pub fn new(shape: Shape, ring: Mapped, doorbell: Doorbell, ids: Ids) -> Self {
        let mut staged: Box<[_]> =
            vec![Wqe::default(); (shape.cap.max_send_wr * shape.blocks) as usize].into();
        let (open, implied) = (
            NonNull::from(&mut *staged).cast(),
            if shape.signals_all { IBV_SEND_SIGNALED } else { Default::default() },
        );
        Self {
            shape,
            ring,
            doorbell,
            ids,
            staged,
            open,
            mask: (shape.cap.max_send_wr * shape.blocks).wrapping_sub(1),
            state: IBV_QPS_RESET,
            posted: 0,
            implied,
        }
    }

    pub fn enter(&mut self, state: ibv_qp_state) {
        self.state = state;
        if state == IBV_QPS_RESET {
            self.posted = 0;
        }
        let is_open = [IBV_QPS_RTS, IBV_QPS_SQD].contains(&state);
        self.ids.allow(u32::from(is_open) * self.shape.cap.max_send_wr, self.posted);
    }

    /// Gives the request that a builder has open these hints.
    pub fn hint(&mut self, hints: u8) {
        // SAFETY: it points to one of the staged entries.
        unsafe { self.open.as_mut().hints = hints }
    }

    #[cold]
    fn why_refused(&self, flags: ibv_send_flags) -> WorkError {
        match flags {
            _ if self.ids.room() == 0 => WorkError::State(self.state),
            _ if !(flags | self.implied).contains(IBV_SEND_SIGNALED) => {
                WorkError::Invalid(&"every send on EFA must be signalled")
            }
            _ if !(IBV_SEND_SIGNALED | IBV_SEND_INLINE).contains(flags) => {
                WorkError::Invalid(&"EFA has no fences, solicited events or checksums")
            }
            _ => WorkError::QueueFull(self.ids.room()),
        }
    }
}

/// Requests that have been staged.
pub struct Sends<'a> {
    queue: QueueGuard<'a, SendQueue>,
    /// How many entries there have been, without these and with them.
    first: u32,
    posted: u32,
    /// Where the next goes.
    next: NonNull<Wqe>,
    has_locked: bool,
}

impl<'a> Sends<'a> {
    #[inline(always)]
    pub fn begin(lock: &'a QueueLock<SendQueue>) -> Self {
        // SAFETY: `raw` is unsafe because it could unlock, and this only looks.
        let has_locked = unsafe { lock.raw() }.is_needed();
        let mut queue = lock.lock();
        let (posted, next) = (queue.posted, NonNull::from(&mut *queue.staged).cast());
        Self { queue, first: posted, posted, next, has_locked }
    }

    #[inline(always)]
    fn check(&mut self, request: &SendRequest<'_, Ah>) -> Result<(), WorkError> {
        let queue = &mut *self.queue;
        if !queue.ids.has_free(self.posted)
            || (request.flags | queue.implied) - IBV_SEND_INLINE != IBV_SEND_SIGNALED
        {
            return Err(queue.why_refused(request.flags));
        }
        Ok(())
    }

    /// Stages a request without its data. Nothing counts it until it is [added](Self::add).
    ///
    /// # Safety
    ///
    /// It has been [checked](Self::check).
    #[inline(always)]
    unsafe fn stage(&mut self, request: &SendRequest<'_, Ah>) -> Result<NonNull<Wqe>, WorkError> {
        let (shape, opcode) = (&self.queue.shape, request.opcode);
        let (control, immediate) = match (opcode, request.target) {
            (IBV_WR_SEND, _) => (SEND, 0),
            (IBV_WR_SEND_WITH_IMM, _) => (SEND | HAS_IMMEDIATE, u32::from_be(request.immediate)),
            _ if !shape.operations.intersects(operation_bit(opcode)) => {
                return Err(WorkError::Opcode(opcode));
            }
            (IBV_WR_RDMA_READ, Target::Memory { .. }) => (READ, 0),
            (IBV_WR_RDMA_WRITE, Target::Memory { .. }) => (WRITE, 0),
            (_, Target::Memory { .. }) => (WRITE | HAS_IMMEDIATE, u32::from_be(request.immediate)),
            _ => {
                return Err(WorkError::Invalid(
                    &"reads and writes on EFA need ibv_wr_*, which can name their peer",
                ));
            }
        };
        let flags = WHOLE_AND_SIGNALLED | u8::from(self.posted & shape.cap.max_send_wr != 0);
        let id = self.queue.ids.take(self.posted, request.id);
        // SAFETY: there is a staged entry for each id.
        unsafe {
            if shape.blocks != 1 {
                self.next.add(1).write(Wqe::default());
            }
            self.next.write(Wqe::default());
            let wqe = self.next.as_mut();
            (wqe.id, wqe.control, wqe.flags, wqe.immediate) =
                (id, META | control, flags, immediate);
            match request.target {
                Target::Datagram { ah, qpn, qkey } => wqe.aim(ah, qpn, qkey),
                Target::Memory { address, rkey } => {
                    (wqe.buffers[0].key, wqe.buffers[0].address) = (rkey, address)
                }
                _ => {}
            }
        }
        Ok(self.next)
    }

    #[inline(always)]
    fn add(&mut self) {
        self.posted = self.posted.wrapping_add(1);
        // SAFETY: an entry has been staged there, so this is at most the end.
        self.next = unsafe { self.next.add(self.queue.shape.blocks as usize) };
    }

    /// # Safety
    ///
    /// The entry has been staged, and has this operation.
    #[inline(always)]
    unsafe fn write_sges(
        &self,
        mut place: NonNull<Wqe>,
        operation: u8,
        sges: &[ibv_sge],
    ) -> Result<(), WorkError> {
        let most = if operation == SEND {
            self.queue.shape.cap.max_send_sge
        } else {
            self.queue.shape.rdma_sges
        };
        let local = |sge: &ibv_sge| Descriptor {
            length: sge.length,
            key: sge.lkey & 0xff_ffff,
            address: sge.addr,
        };
        // SAFETY: by this function's contract.
        let wqe = unsafe { place.as_mut() };
        match (sges, operation) {
            _ if sges.len() > most as usize => {
                std::hint::cold_path();
                return Err(WorkError::TooManySges(most));
            }
            ([only], SEND) => wqe.buffers[0] = local(only),
            ([first, second], SEND) => wqe.buffers = [local(first), local(second)],
            ([only], _) => (wqe.buffers[0].length, wqe.buffers[1]) = (only.length, local(only)),
            _ => wqe.buffers[0].length = 0,
        }
        wqe.length = sges.len() as u16;
        Ok(())
    }

    /// # Safety
    ///
    /// As for [`write_sges`](Self::write_sges). The buffers are readable, and their sum is `length`, which
    /// is within the QP's limit.
    #[inline(always)]
    unsafe fn write_inline(
        &self,
        place: NonNull<Wqe>,
        operation: u8,
        buffers: impl Iterator<Item = (*const u8, usize)>,
        length: u32,
    ) -> Result<(), WorkError> {
        let wqe = place.as_ptr();
        // SAFETY: by this function's contract. An entry has room for the QP's limit, and for a write's
        // remote memory too if it has inline writes.
        unsafe {
            let mut to = (&raw mut (*wqe).buffers).cast::<u8>();
            if operation != SEND {
                if !self.queue.shape.has_inline_writes {
                    return Err(WorkError::Invalid(
                        &"an inline write needs EFADV_QP_FLAGS_INLINE_WRITE",
                    ));
                }
                ((*wqe).buffers[0].length, to) = (length, to.add(size_of::<Descriptor>()));
            }
            for (from, length) in buffers {
                mmio::copy_short(from, to, length);
                to = to.add(length);
            }
            ((*wqe).control, (*wqe).length) = ((*wqe).control | IS_INLINE, length as u16);
        }
        Ok(())
    }

    /// The request that a builder has open, and its operation.
    #[inline(always)]
    fn last(&self) -> (NonNull<Wqe>, u8) {
        // SAFETY: it points to one of the staged entries.
        (self.queue.open, unsafe { self.queue.open.as_ref() }.control & 0xf)
    }
}

impl SendBatch<Ah> for Sends<'_> {
    #[inline(always)]
    unsafe fn push(&mut self, request: &SendRequest<'_, Ah>) -> Result<(), WorkError> {
        self.check(request)?;
        // SAFETY: it has been checked, and a datagram is a send. The caller answers for inline data.
        unsafe {
            match (request.target, request.opcode) {
                (Target::Datagram { .. }, _) => self.push_checked(request, SEND, Target::None),
                (
                    Target::MemoryAt { ah, qpn, qkey, address, rkey },
                    IBV_WR_RDMA_READ | IBV_WR_RDMA_WRITE | IBV_WR_RDMA_WRITE_WITH_IMM,
                ) => {
                    let request =
                        SendRequest { target: Target::Memory { address, rkey }, ..*request };
                    self.push_checked(&request, WRITE, Target::Datagram { ah, qpn, qkey })
                }
                _ => Err(WorkError::Invalid(&"a request on EFA needs an address handle")),
            }
        }
    }
}

impl Sends<'_> {
    /// # Safety
    ///
    /// The request has been [checked](Self::check), is a send just if `operation` is, and its inline data is
    /// readable.
    #[inline(always)]
    unsafe fn push_checked(
        &mut self,
        request: &SendRequest<'_, Ah>,
        operation: u8,
        peer: Target<'_, Ah>,
    ) -> Result<(), WorkError> {
        // SAFETY: by this function's contract.
        unsafe {
            let mut wqe = self.stage(request)?;
            if let Target::Datagram { ah, qpn, qkey } = peer {
                wqe.as_mut().aim(ah, qpn, qkey);
            }
            match request.is_inline() {
                true => {
                    let length = request.checked_length(&self.queue.shape.cap)?;
                    self.write_inline(
                        wqe,
                        operation,
                        request.sges.iter().map(|it| (it.addr as *const u8, it.length as usize)),
                        length,
                    )?;
                }
                false => self.write_sges(wqe, operation, request.sges)?,
            }
        }
        self.add();
        Ok(())
    }
}

impl SendBuilder<Ah> for Sends<'_> {
    #[inline(always)]
    unsafe fn open(&mut self, request: &SendRequest<'_, Ah>) -> Result<(), WorkError> {
        self.check(request)?;
        // SAFETY: it has been checked.
        self.queue.open = unsafe { self.stage(request) }?;
        self.add();
        Ok(())
    }

    #[inline(always)]
    unsafe fn set_sges(&mut self, sges: &[ibv_sge]) -> Result<(), WorkError> {
        let (mut wqe, operation) = self.last();
        // SAFETY: by the trait's contract a request is open.
        unsafe {
            wqe.as_mut().control &= !IS_INLINE;
            // Each gets its own copy of the code.
            match operation {
                SEND => self.write_sges(wqe, SEND, sges),
                _ => self.write_sges(wqe, WRITE, sges),
            }
        }
    }

    #[inline(always)]
    unsafe fn set_inline(&mut self, buffers: &[ibv_data_buf]) -> Result<(), WorkError> {
        let (wqe, operation) = self.last();
        let opcode = if operation == READ { IBV_WR_RDMA_READ } else { IBV_WR_SEND };
        let length = checked_inline(opcode, buffers, self.queue.shape.cap.max_inline_data)?;
        // SAFETY: the length has been checked, and the trait's contract covers the rest.
        unsafe {
            self.write_inline(
                wqe,
                operation,
                buffers.iter().map(|it| (it.addr.cast_const().cast(), it.length)),
                length,
            )
        }
    }

    #[inline(always)]
    unsafe fn set_destination(&mut self, ah: &Ah, qpn: u32, qkey: u32) {
        // SAFETY: it points to one of the staged entries.
        unsafe { self.queue.open.as_mut() }.aim(ah, qpn, qkey);
    }
}

impl Batch for Sends<'_> {
    #[inline(always)]
    fn commit(mut self) -> Result<(), Rejected> {
        let queue = &mut *self.queue;
        let (first, count) = (self.first, self.posted.wrapping_sub(self.first));
        queue.posted = self.posted;
        // The adapter may read a request's data as soon as its entry arrives.
        mmio::flush_unless_locked(self.has_locked);
        if count == 1 && queue.shape.blocks == 1 {
            queue.copy(0, first);
            queue.announce(self.posted);
        } else {
            SendQueue::copy_all(self.queue, first, count);
        }
        Ok(())
    }
}

impl SendQueue {
    /// Copies a staged block to this block of the ring, whose index wraps.
    #[inline(always)]
    fn copy(&self, staged: u32, block: u32) {
        let block = (block & self.mask) as usize;
        // SAFETY: the ring has as many blocks as can be staged, and the adapter is done with this one.
        unsafe {
            let from = NonNull::from(&*self.staged).cast::<Wqe>().add(staged as usize);
            mmio::write_block(self.ring.start().add(block * BLOCK), from.cast());
        }
    }

    #[inline(always)]
    fn announce(&self, posted: u32) {
        // The entries must have left the processor's buffers before the doorbell does.
        mmio::flush();
        self.doorbell.ring(posted & 0xffff);
    }

    /// It takes the lock along, so that its callers keep nothing in registers over the call.
    #[inline(never)]
    fn copy_all(queue: QueueGuard<'_, Self>, first: u32, count: u32) {
        let Shape { blocks, batch, .. } = queue.shape;
        for start in (0..count).step_by(batch as usize) {
            if start != 0 {
                // The next entries must not overtake the doorbell that makes room for them.
                mmio::flush();
            }
            let end = count.min(start + batch);
            (start * blocks..end * blocks).for_each(|block| {
                queue.copy(block, first.wrapping_mul(blocks).wrapping_add(block))
            });
            queue.announce(first.wrapping_add(end));
        }
    }
}
