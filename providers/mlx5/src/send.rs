//! Send queues.

use std::sync::{
    Arc,
    atomic::{AtomicBool, AtomicU32, AtomicU64, Ordering::*},
};

use ibvrs_abi::verbs::*;
use ibvrs_core::*;
use ibvrs_uverbs::mmio;

use crate::{address::Ah, doorbell::Register, memory::Record, wqe::*};

const INLINE: u32 = 1 << 31;
/// Says that an address vector has all of its 48 bytes.
const WHOLE_VECTOR: u32 = 1 << 31;

/// What a QP of this kind can send.
pub fn operations(kind: ibv_qp_type) -> ibv_qp_create_send_ops_flags {
    let sends = IBV_QP_EX_WITH_SEND | IBV_QP_EX_WITH_SEND_WITH_IMM;
    let unreliable = sends | WRITES | WINDOWS | IBV_QP_EX_WITH_SEND_WITH_INV;
    match kind {
        IBV_QPT_UD => sends,
        IBV_QPT_UC => unreliable,
        IBV_QPT_RC | IBV_QPT_XRC_SEND => unreliable | IBV_QP_EX_WITH_RDMA_READ | ATOMICS,
        _ => ibv_qp_create_send_ops_flags::empty(),
    }
}

const WRITES: ibv_qp_create_send_ops_flags =
    IBV_QP_EX_WITH_RDMA_WRITE.union(IBV_QP_EX_WITH_RDMA_WRITE_WITH_IMM);
const WINDOWS: ibv_qp_create_send_ops_flags =
    IBV_QP_EX_WITH_BIND_MW.union(IBV_QP_EX_WITH_LOCAL_INV);
const ATOMICS: ibv_qp_create_send_ops_flags =
    IBV_QP_EX_WITH_ATOMIC_CMP_AND_SWP.union(IBV_QP_EX_WITH_ATOMIC_FETCH_AND_ADD);

/// The bytes that every WQE of such a QP has before those of its operation.
fn prefix(kind: ibv_qp_type) -> usize {
    match kind {
        IBV_QPT_UD => BLOCK,
        IBV_QPT_XRC_SEND => 2 * SEGMENT,
        _ => SEGMENT,
    }
}

/// The most bytes that any of these operations needs before its data.
pub fn overhead(kind: ibv_qp_type, operations: ibv_qp_create_send_ops_flags) -> usize {
    let needs = [
        (WINDOWS, 3 * BLOCK - SEGMENT),
        (ATOMICS, 2 * SEGMENT),
        (WRITES | IBV_QP_EX_WITH_RDMA_READ, SEGMENT),
    ];
    prefix(kind) + needs.iter().find(|it| operations.intersects(it.0)).map_or(0, |it| it.1)
}

/// What is kept of the request whose WQE starts at a block.
#[derive(Default)]
pub struct Slot {
    pub id: AtomicU64,
    /// How many requests there have been, with this one.
    ordinal: AtomicU32,
    /// A UMR does not say whether it binds or invalidates.
    pub binds: AtomicBool,
}

/// What the thread that posts shares with the one that polls.
pub struct SendRing {
    pub ring: Ring,
    pub kind: ibv_qp_type,
    slots: Box<[Slot]>,
    /// How many requests have been given to the adapter, and how many it is done with.
    posted: AtomicU32,
    retired: AtomicU32,
}

impl SendRing {
    pub fn new(ring: Ring, blocks: u32, kind: ibv_qp_type) -> Self {
        let slots = std::iter::repeat_with(Slot::default).take(blocks.max(1) as usize).collect();
        Self { ring, kind, slots, posted: 0.into(), retired: 0.into() }
    }

    #[inline(always)]
    fn slot(&self, block: u32) -> &Slot {
        // SAFETY: the length is a power of two.
        unsafe { self.slots.get_unchecked(block as usize & (self.slots.len() - 1)) }
    }

    /// The request whose WQE starts at `block`, if there is one that is outstanding.
    #[inline(always)]
    pub fn outstanding(&self, block: u32) -> Option<&Slot> {
        let (slot, posted) = (self.slot(block), self.posted.load(Acquire));
        let since = posted.wrapping_sub(slot.ordinal.load(Relaxed));
        (since < posted.wrapping_sub(self.retired.load(Relaxed))).then_some(slot)
    }

    /// Frees the blocks of this request, and of those before it, which were not signalled.
    #[inline(always)]
    pub fn retire(&self, slot: &Slot) {
        self.retired.store(slot.ordinal.load(Relaxed), Release);
    }
}

/// What only the thread that posts has.
pub struct SendQueue {
    pub shared: Arc<SendRing>,
    pub record: Arc<Record>,
    pub register: Arc<Register>,
    /// The QP's number, where a control segment has it.
    number: u32,
    prefix: u32,
    operations: ibv_qp_create_send_ops_flags,
    cap: ibv_qp_cap,
    /// How many requests may be outstanding, which is none until the QP is ready to send.
    room: u32,
    state: ibv_qp_state,
    next_block: u32,
    /// The flags of each request, and those that the next has too.
    flags: u8,
    fence: u8,
}

impl SendQueue {
    pub fn new(
        (shared, record, register): (Arc<SendRing>, Arc<Record>, Arc<Register>),
        (number, operations): (u32, ibv_qp_create_send_ops_flags),
        cap: ibv_qp_cap,
        signals_all: bool,
    ) -> Self {
        let (prefix, flags) = (prefix(shared.kind) as u32, if signals_all { SIGNALLED } else { 0 });
        let state = IBV_QPS_RESET;
        Self {
            shared,
            record,
            register,
            number: number << 8,
            prefix,
            operations,
            cap,
            room: 0,
            state,
            next_block: 0,
            flags,
            fence: 0,
        }
    }

    /// After RESET, no completion of this queue's is left.
    pub fn enter(&mut self, state: ibv_qp_state) {
        self.state = state;
        self.room = if state.0 >= IBV_QPS_RTS.0 { self.cap.max_send_wr } else { 0 };
        if state == IBV_QPS_RESET {
            (self.next_block, self.fence) = (0, 0);
            self.shared.retired.store(self.shared.posted.load(Relaxed), Relaxed);
            self.record.set_second(0);
        }
    }

    #[cold]
    fn why_no_room(&self) -> WorkError {
        if self.state.0 < IBV_QPS_RTS.0 {
            WorkError::State(self.state)
        } else {
            WorkError::QueueFull(self.room)
        }
    }
}

/// WQEs that are in the ring, beyond what its doorbell record counts.
pub struct Sends<'a> {
    queue: QueueGuard<'a, SendQueue>,
    /// How many requests there have been, with these.
    posted: u32,
    /// Where the last starts, and its size in bytes, which is 0 before the first.
    block: u32,
    size: u32,
    /// How much of it comes before its data.
    header: u32,
    opcode: ibv_wr_opcode,
    fence: u8,
    srq: u32,
}

#[inline(always)]
fn is_atomic(opcode: ibv_wr_opcode) -> bool {
    matches!(opcode, IBV_WR_ATOMIC_CMP_AND_SWP | IBV_WR_ATOMIC_FETCH_AND_ADD)
}

impl<'a> Sends<'a> {
    #[inline(always)]
    pub fn begin(queue: &'a QueueLock<SendQueue>) -> Self {
        let queue = queue.lock();
        let (posted, block, fence) =
            (queue.shared.posted.load(Relaxed), queue.next_block, queue.fence);
        Self { queue, posted, block, size: 0, header: 0, opcode: IBV_WR_SEND, fence, srq: 0 }
    }

    #[inline(always)]
    fn end(&self) -> u32 {
        self.block.wrapping_add(self.size.div_ceil(BLOCK as u32))
    }

    /// Each request that passes has room for a WQE of the greatest size.
    #[inline(always)]
    fn check(&self, request: &SendRequest<'_, Ah>) -> Result<(), WorkError> {
        let queue = &*self.queue;
        if self.posted.wrapping_sub(queue.shared.retired.load(Acquire)) >= queue.room {
            return Err(queue.why_no_room());
        }
        if !queue.operations.intersects(operation_bit(request.opcode)) {
            return Err(WorkError::Opcode(request.opcode));
        }
        match request.target {
            Target::Window { length: 0x8000_0001.., .. } => {
                Err(WorkError::Unsupported(&"windows of more than 2 GiB"))
            }
            _ => Ok(()),
        }
    }

    #[inline(always)]
    fn check_sges(&self, opcode: ibv_wr_opcode, sges: &[ibv_sge]) -> Result<(), WorkError> {
        match sges {
            _ if sges.len() > self.queue.cap.max_send_sge as usize => {
                Err(WorkError::TooManySges(self.queue.cap.max_send_sge))
            }
            [ibv_sge { length: 8.., .. }] if is_atomic(opcode) => Ok(()),
            _ if is_atomic(opcode) => {
                Err(WorkError::Invalid(&"an atomic needs one buffer of 8 bytes"))
            }
            // The adapter would take the length's top bit for the mark of inline data.
            _ if sges.iter().any(|sge| sge.length & INLINE != 0) => {
                Err(WorkError::MessageTooLong(INLINE - 1))
            }
            _ => Ok(()),
        }
    }

    /// Starts a WQE, without its data and its size.
    ///
    /// # Safety
    ///
    /// The request has been [checked](Self::check).
    #[inline(always)]
    unsafe fn write_header(&mut self, request: &SendRequest<'_, Ah>) {
        (self.block, self.posted, self.opcode) =
            (self.end(), self.posted.wrapping_add(1), request.opcode);
        let (queue, flags) = (&*self.queue, request.flags);
        let (slot, wqe) = (queue.shared.slot(self.block), queue.shared.ring.at(self.block, 0));
        slot.id.store(request.id, Relaxed);
        slot.ordinal.store(self.posted, Relaxed);
        let fence = if flags.contains(IBV_SEND_FENCE) { FENCE } else { self.fence };
        let flags = queue.flags
            | fence
            | (u8::from(flags.contains(IBV_SEND_SIGNALED)) * SIGNALLED)
            | (u8::from(flags.contains(IBV_SEND_SOLICITED)) * SOLICITED);
        let (opcode, immediate) = match request.opcode {
            IBV_WR_SEND => (SEND, 0),
            IBV_WR_RDMA_WRITE => (WRITE, 0),
            IBV_WR_RDMA_READ => (READ, 0),
            IBV_WR_SEND_WITH_IMM => (SEND_IMMEDIATE, request.immediate),
            IBV_WR_RDMA_WRITE_WITH_IMM => (WRITE_IMMEDIATE, request.immediate),
            IBV_WR_SEND_WITH_INV => (SEND_INVALIDATE, request.immediate.to_be()),
            IBV_WR_ATOMIC_CMP_AND_SWP => (COMPARE_SWAP, 0),
            IBV_WR_ATOMIC_FETCH_AND_ADD => (FETCH_ADD, 0),
            _ => (UMR, request.immediate.to_be()),
        };
        let index_and_opcode = ((self.block & 0xffff) << 8 | u32::from(opcode)).to_be();
        (self.header, self.fence) = (queue.prefix, 0);
        // SAFETY: the WQE's blocks are free, and all of this but a UMR lies in the first.
        unsafe {
            let control = wqe.cast::<Control>().as_ptr();
            ((*control).index_and_opcode, (*control).flags) =
                (index_and_opcode, u32::from(flags).to_be());
            (*control).immediate = immediate;
            if opcode == UMR {
                return self.write_umr(request);
            }
            if queue.prefix == 2 * SEGMENT as u32 {
                self.write_srq();
            }
            let words = wqe.add(queue.prefix as usize).cast::<[u64; 2]>();
            let remote = |address: u64, rkey: u32| {
                words.write([address.to_be(), (u64::from(rkey) << 32).to_be()])
            };
            match request.target {
                Target::Datagram { ah, qpn, qkey } => self.set_destination(ah, qpn, qkey),
                Target::Memory { address, rkey } => {
                    remote(address, rkey);
                    self.header += SEGMENT as u32;
                }
                Target::Atomic { address, rkey, compare_add, swap } => {
                    remote(address, rkey);
                    words.add(1).write(
                        if opcode == FETCH_ADD { [compare_add, 0] } else { [swap, compare_add] }
                            .map(u64::to_be),
                    );
                    self.header += 2 * SEGMENT as u32;
                }
                _ => {}
            }
        }
    }

    /// # Safety
    ///
    /// The last WQE is one of XRC, and no UMR.
    #[inline(always)]
    unsafe fn write_srq(&self) {
        // SAFETY: its second segment is for this.
        unsafe {
            self.queue.shared.ring.at(self.block, SEGMENT).cast::<[u32; 4]>().write([
                self.srq.to_be(),
                0,
                0,
                0,
            ])
        }
    }

    /// # Safety
    ///
    /// The last WQE has only its control segment.
    #[inline(always)]
    unsafe fn write_umr(&mut self, request: &SendRequest<'_, Ah>) {
        #[cold]
        unsafe fn write(
            queue: &SendQueue,
            block: u32,
            window: Option<u32>,
            change: WindowChange,
        ) -> u32 {
            let (ring, bytes) = (&queue.shared.ring, change.encode(queue.number >> 8));
            queue.shared.slot(block).binds.store(window.is_some(), Relaxed);
            // SAFETY: a QP that may send this has room for it in each WQE.
            unsafe {
                window.iter().for_each(|rkey| {
                    (*ring.at(block, 0).cast::<Control>().as_ptr()).immediate = rkey.to_be()
                });
                ring.write_bytes(
                    block,
                    SEGMENT,
                    bytes[SEGMENT..].as_ptr(),
                    change.size() - SEGMENT,
                );
            }
            change.size() as u32
        }

        let (window, change) = match request.target {
            Target::Window { kind, rkey, new_rkey, lkey, address, length, access } => {
                let target = ibv_sge { addr: address, length: length as u32, lkey };
                (
                    Some(rkey),
                    WindowChange { kind, new_rkey, target, access: ibv_access_flags(access) },
                )
            }
            _ => (
                None,
                WindowChange {
                    kind: IBV_MW_TYPE_2,
                    new_rkey: 0,
                    target: Default::default(),
                    access: Default::default(),
                },
            ),
        };
        // SAFETY: by this function's contract.
        self.header = unsafe { write(&self.queue, self.block, window, change) };
        self.fence = SMALL_FENCE;
    }

    #[inline(always)]
    fn is_umr(&self) -> bool {
        self.fence != 0
    }

    /// # Safety
    ///
    /// There is a last WQE, and it has been filled up to `size`.
    #[inline(always)]
    unsafe fn set_size(&mut self, size: u32) {
        self.size = size;
        let control = self.queue.shared.ring.at(self.block, 0).cast::<Control>().as_ptr();
        // SAFETY: the WQE is this batch's.
        unsafe { (*control).qp_and_size = (self.queue.number | (size / SEGMENT as u32)).to_be() };
    }

    /// The adapter takes a length of 0 for 2 GiB, so empty buffers are left out.
    ///
    /// # Safety
    ///
    /// They have been [checked](Self::check_sges) for the last WQE, which is no UMR.
    #[inline(always)]
    unsafe fn write_sges(&mut self, sges: &[ibv_sge]) {
        let (ring, mut size, is_atomic) =
            (&self.queue.shared.ring, self.header, is_atomic(self.opcode));
        let mut add = |sge: &ibv_sge| {
            if sge.length != 0 {
                let data =
                    Data::new(&ibv_sge { length: if is_atomic { 8 } else { sge.length }, ..*sge });
                // SAFETY: the WQE has room for as many as were allowed.
                unsafe { ring.at(self.block, size as usize).cast().write(data) };
                size += SEGMENT as u32;
            }
        };
        match sges {
            [only] => add(only),
            _ => sges.iter().for_each(add),
        }
        // SAFETY: by this function's contract there is a WQE.
        unsafe { self.set_size(size) }
    }

    /// # Safety
    ///
    /// The buffers are readable, and their sum is `length`, which is within the QP's limit. The last WQE
    /// is no UMR.
    #[inline(always)]
    unsafe fn write_inline(
        &mut self,
        buffers: impl Iterator<Item = (*const u8, usize)>,
        length: u32,
    ) {
        let (ring, header) = (&self.queue.shared.ring, self.header as usize);
        // SAFETY: by this function's contract, the WQE has room for the bytes and the word before them.
        unsafe {
            if length == 0 {
                return self.set_size(self.header);
            }
            ring.at(self.block, header).cast::<u32>().write((length | INLINE).to_be());
            buffers.fold(header + 4, |offset, (from, length)| {
                ring.write_bytes(self.block, offset, from, length);
                offset + length
            });
            self.set_size((self.header + 4 + length + 15) & !15);
        }
    }
}

impl SendBatch<Ah> for Sends<'_> {
    #[inline(always)]
    unsafe fn push(&mut self, request: &SendRequest<'_, Ah>) -> Result<(), WorkError> {
        self.check(request)?;
        // SAFETY: nothing is written until all has been checked. The caller answers for inline data.
        unsafe {
            if matches!(request.opcode, IBV_WR_BIND_MW | IBV_WR_LOCAL_INV) {
                self.write_header(request);
                self.set_size(self.header);
            } else if request.is_inline() {
                let length = request.checked_length(&self.queue.cap)?;
                self.write_header(request);
                self.write_inline(
                    request.sges.iter().map(|sge| (sge.addr as *const u8, sge.length as usize)),
                    length,
                );
            } else {
                self.check_sges(request.opcode, request.sges)?;
                self.write_header(request);
                self.write_sges(request.sges);
            }
        }
        Ok(())
    }

    #[inline(always)]
    fn aim_at_srq(&mut self, srq: u32) {
        self.srq = srq;
    }
}

const NO_DATA: WorkError = WorkError::Invalid(&"a request that changes a window has no data");

impl SendBuilder<Ah> for Sends<'_> {
    #[inline(always)]
    unsafe fn open(&mut self, request: &SendRequest<'_, Ah>) -> Result<(), WorkError> {
        self.check(request)?;
        // SAFETY: it has been checked.
        unsafe {
            self.write_header(request);
            self.set_size(self.header);
        }
        Ok(())
    }

    #[inline(always)]
    unsafe fn set_sges(&mut self, sges: &[ibv_sge]) -> Result<(), WorkError> {
        if self.is_umr() {
            return if sges.is_empty() { Ok(()) } else { Err(NO_DATA) };
        }
        self.check_sges(self.opcode, sges)?;
        // SAFETY: they have been checked, and by the trait's contract a request is open.
        unsafe { self.write_sges(sges) };
        Ok(())
    }

    #[inline(always)]
    unsafe fn set_inline(&mut self, buffers: &[ibv_data_buf]) -> Result<(), WorkError> {
        let length = checked_inline(self.opcode, buffers, self.queue.cap.max_inline_data)?;
        if self.is_umr() {
            return Err(NO_DATA);
        }
        // SAFETY: the length has been checked, and the trait's contract covers the rest.
        unsafe {
            self.write_inline(
                buffers.iter().map(|it| (it.addr.cast_const().cast(), it.length)),
                length,
            )
        };
        Ok(())
    }

    #[inline(always)]
    unsafe fn set_destination(&mut self, ah: &Ah, qpn: u32, qkey: u32) {
        let vector = self.queue.shared.ring.at(self.block, SEGMENT).cast::<[u32; 12]>().as_ptr();
        // SAFETY: the WQE of a datagram has the vector in the rest of its first block.
        unsafe {
            vector.write(ah.vector);
            ((*vector)[0], (*vector)[2]) = (qkey.to_be(), (qpn & 0xff_ffff | WHOLE_VECTOR).to_be());
        }
    }

    #[inline(always)]
    unsafe fn set_srq(&mut self, srq: u32) {
        self.srq = srq;
        if !self.is_umr() {
            // SAFETY: by the trait's contract, a request of an XRC QP is open.
            unsafe { self.write_srq() }
        }
    }
}

impl Batch for Sends<'_> {
    #[inline(always)]
    fn commit(mut self) -> Result<(), Rejected> {
        if self.size == 0 {
            return Ok(());
        }
        let end = self.end();
        let queue = &mut *self.queue;
        let is_alone = self.posted.wrapping_sub(queue.shared.posted.load(Relaxed)) == 1;
        (queue.next_block, queue.fence) = (end, self.fence);
        queue.shared.posted.store(self.posted, Release);
        // An adapter that is still at work on this queue reads the record without waiting for a doorbell.
        mmio::before_publishing();
        queue.record.set_second(end & 0xffff);
        queue.register.ring(
            &queue.shared.ring,
            self.block,
            if is_alone { self.size as usize } else { 0 },
        );
        Ok(())
    }
}
