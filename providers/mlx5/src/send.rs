//! Send queues.

use std::{
    ptr::NonNull,
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicU32, AtomicU64, Ordering::*},
    },
};

use ibvrs_abi::verbs::*;
use ibvrs_core::*;
use ibvrs_uverbs::{Slots, mmio};

use crate::{address::Ah, doorbell::Register, memory::Record, wqe::*};

const INLINE: u32 = 1 << 31;
/// Says that an address vector has all of its 48 bytes.
const WHOLE_VECTOR: u32 = 1 << 31;

/// In an index of [`FLAGS`], above a request's own flags.
const AFTER_UMR: u32 = 8;

/// The flags of a control segment, as the word that holds them.
const FLAGS: [u32; 16] = {
    let (mut all, mut index) = ([0; 16], 0);
    while index < 16 {
        let flags = ibv_send_flags(index);
        let fence = match (flags.contains(IBV_SEND_FENCE), index & AFTER_UMR) {
            (true, _) => FENCE,
            (false, 0) => 0,
            (false, _) => SMALL_FENCE,
        };
        let signalled = flags.contains(IBV_SEND_SIGNALED) as u8 * SIGNALLED;
        let solicited = flags.contains(IBV_SEND_SOLICITED) as u8 * SOLICITED;
        all[index as usize] = ((fence | signalled | solicited) as u32).to_be();
        index += 1;
    }
    all
};

/// By `ibv_wr_opcode`.
const OPCODES: [u8; 16] = {
    let mut all = [UMR; 16];
    all[IBV_WR_SEND.0 as usize] = SEND;
    all[IBV_WR_SEND_WITH_IMM.0 as usize] = SEND_IMMEDIATE;
    all[IBV_WR_SEND_WITH_INV.0 as usize] = SEND_INVALIDATE;
    all[IBV_WR_RDMA_WRITE.0 as usize] = WRITE;
    all[IBV_WR_RDMA_WRITE_WITH_IMM.0 as usize] = WRITE_IMMEDIATE;
    all[IBV_WR_RDMA_READ.0 as usize] = READ;
    all[IBV_WR_ATOMIC_CMP_AND_SWP.0 as usize] = COMPARE_SWAP;
    all[IBV_WR_ATOMIC_FETCH_AND_ADD.0 as usize] = FETCH_ADD;
    all
};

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
    slots: Slots<Slot>,
    /// How many requests have been given to the adapter, and how many it is done with.
    posted: AtomicU32,
    retired: AtomicU32,
}

impl SendRing {
    pub fn new(ring: Ring, blocks: u32, kind: ibv_qp_type) -> Self {
        let slots = Slots::new(blocks, |_| Slot::default());
        Self { ring, kind, slots, posted: 0.into(), retired: 0.into() }
    }

    /// The request whose WQE starts at `block`, if there is one that is outstanding.
    #[inline(always)]
    pub fn outstanding(&self, block: u32) -> Option<&Slot> {
        let (slot, posted) = (self.slots.at(block), self.posted.load(Acquire));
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
    /// Those of `shared`, one step nearer.
    ring: Ring,
    slots: Slots<Slot>,
    /// The QP's number, where a control segment has it.
    number: u32,
    prefix: u32,
    operations: ibv_qp_create_send_ops_flags,
    cap: ibv_qp_cap,
    /// How many requests may be outstanding, which is none until the QP is ready to send.
    room: u32,
    state: ibv_qp_state,
    next_block: u32,
    /// As indexes of [`FLAGS`]: what each request has, and what the next has.
    flags: u32,
    next_flags: u32,
}

impl SendQueue {
    pub fn new(
        (shared, record, register): (Arc<SendRing>, Arc<Record>, Arc<Register>),
        (number, operations): (u32, ibv_qp_create_send_ops_flags),
        cap: ibv_qp_cap,
        signals_all: bool,
    ) -> Self {
        let (prefix, flags) =
            (prefix(shared.kind) as u32, u32::from(signals_all) * IBV_SEND_SIGNALED.0);
        let state = IBV_QPS_RESET;
        Self {
            ring: shared.ring.clone(),
            slots: shared.slots.clone(),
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
            next_flags: flags,
        }
    }

    /// After RESET, no completion of this queue's is left.
    pub fn enter(&mut self, state: ibv_qp_state) {
        self.state = state;
        self.room = if state.0 >= IBV_QPS_RTS.0 { self.cap.max_send_wr } else { 0 };
        if state == IBV_QPS_RESET {
            (self.next_block, self.next_flags) = (0, self.flags);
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
    wqe: NonNull<Control>,
    size: u32,
    /// How much of it comes before its data.
    header: u32,
    opcode: ibv_wr_opcode,
    next_flags: u32,
    srq: u32,
}

#[inline(always)]
fn is_atomic(opcode: ibv_wr_opcode) -> bool {
    matches!(opcode, IBV_WR_ATOMIC_CMP_AND_SWP | IBV_WR_ATOMIC_FETCH_AND_ADD)
}

#[inline(always)]
fn is_umr(opcode: ibv_wr_opcode) -> bool {
    matches!(opcode, IBV_WR_BIND_MW | IBV_WR_LOCAL_INV)
}

impl<'a> Sends<'a> {
    #[inline(always)]
    pub fn begin(queue: &'a QueueLock<SendQueue>) -> Self {
        let queue = queue.lock();
        let (posted, block, next_flags) =
            (queue.shared.posted.load(Relaxed), queue.next_block, queue.next_flags);
        let (wqe, opcode) = (NonNull::dangling(), IBV_WR_RDMA_WRITE);
        Self { queue, posted, block, wqe, size: 0, header: 0, opcode, next_flags, srq: 0 }
    }

    #[inline(always)]
    fn end(&self) -> u32 {
        self.block.wrapping_add(self.size.wrapping_add(BLOCK as u32 - 1) / BLOCK as u32)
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
    fn check_sges(&self, sges: &[ibv_sge], is_atomic: bool) -> Result<(), WorkError> {
        match sges {
            _ if sges.len() > self.queue.cap.max_send_sge as usize => {
                Err(WorkError::TooManySges(self.queue.cap.max_send_sge))
            }
            [ibv_sge { length: 8.., .. }] if is_atomic => Ok(()),
            _ if is_atomic => Err(WorkError::Invalid(&"an atomic needs one buffer of 8 bytes")),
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
        let (queue, block, posted) = (&*self.queue, self.end(), self.posted.wrapping_add(1));
        let (slot, wqe) = (queue.slots.at(block), queue.ring.at(block, 0));
        let opcode = OPCODES[request.opcode.0 as usize % OPCODES.len()];
        let control = Control {
            index_and_opcode: (u32::from(block as u16) << 8 | u32::from(opcode)).to_be(),
            qp_and_size: 0,
            flags: FLAGS[((request.flags.0 % AFTER_UMR) | self.next_flags) as usize % FLAGS.len()],
            immediate: match request.opcode {
                IBV_WR_SEND_WITH_IMM | IBV_WR_RDMA_WRITE_WITH_IMM => request.immediate,
                IBV_WR_SEND_WITH_INV | IBV_WR_LOCAL_INV => request.immediate.to_be(),
                _ => 0,
            },
        };
        let prefix = queue.prefix;
        (self.block, self.wqe, self.posted) = (block, wqe.cast(), posted);
        (self.opcode, self.header, self.next_flags) = (request.opcode, prefix, queue.flags);
        slot.id.store(request.id, Relaxed);
        slot.ordinal.store(posted, Relaxed);
        // SAFETY: the WQE's blocks are free, and all of this but a UMR lies in the first.
        unsafe {
            wqe.cast().write(control);
            if is_umr(request.opcode) {
                return self.write_umr(request);
            }
            if prefix == 2 * SEGMENT as u32 {
                std::hint::cold_path();
                self.write_srq();
            }
            let words = wqe.add(prefix as usize).cast::<[u64; 2]>();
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
        unsafe { self.wqe.add(1).cast::<[u32; 4]>().write([self.srq.to_be(), 0, 0, 0]) }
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
            let (ring, bytes) = (&queue.ring, change.encode(queue.number >> 8));
            queue.slots.at(block).binds.store(window.is_some(), Relaxed);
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
        self.next_flags |= AFTER_UMR;
    }

    /// # Safety
    ///
    /// There is a last WQE, and it has been filled up to `size`.
    #[inline(always)]
    unsafe fn set_size(&mut self, size: u32) {
        self.size = size;
        let word = (self.queue.number | (size / SEGMENT as u32)).to_be();
        // SAFETY: the WQE is this batch's.
        unsafe { self.wqe.as_mut().qp_and_size = word };
    }

    /// The adapter takes a length of 0 for 2 GiB, so empty buffers are left out.
    ///
    /// # Safety
    ///
    /// They have been [checked](Self::check_sges) for the last WQE, which is no UMR.
    #[inline(always)]
    unsafe fn write_sges(&mut self, sges: &[ibv_sge], is_atomic: bool) {
        let (ring, mut size) = (&self.queue.ring, self.header);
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
        let (ring, header) = (&self.queue.ring, self.header as usize);
        // SAFETY: by this function's contract, the WQE has room for the bytes and the word before them.
        unsafe {
            if length == 0 {
                return self.set_size(self.header);
            }
            ring.at(self.block, header).cast::<u32>().write((length | INLINE).to_be());
            let mut offset = header + 4;
            for (from, length) in buffers {
                ring.write_bytes(self.block, offset, from, length);
                offset += length;
            }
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
            if is_umr(request.opcode) {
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
                let is_atomic = is_atomic(request.opcode);
                self.check_sges(request.sges, is_atomic)?;
                self.write_header(request);
                self.write_sges(request.sges, is_atomic);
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
        // SAFETY: they are checked first, and by the trait's contract a request is open.
        unsafe {
            if !is_umr(self.opcode) && !is_atomic(self.opcode) {
                return self.check_sges(sges, false).map(|()| self.write_sges(sges, false));
            }
            std::hint::cold_path();
            match is_atomic(self.opcode) {
                true => self.check_sges(sges, true).map(|()| self.write_sges(sges, true)),
                false if sges.is_empty() => Ok(()),
                false => Err(NO_DATA),
            }
        }
    }

    #[inline(always)]
    unsafe fn set_inline(&mut self, buffers: &[ibv_data_buf]) -> Result<(), WorkError> {
        let length = checked_inline(self.opcode, buffers, self.queue.cap.max_inline_data)?;
        if is_umr(self.opcode) {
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
        // SAFETY: the WQE of a datagram has the vector in the rest of its first block.
        unsafe {
            let vector = self.wqe.add(1).cast::<[u32; 12]>().as_ptr();
            vector.write(ah.vector);
            ((*vector)[0], (*vector)[2]) = (qkey.to_be(), (qpn & 0xff_ffff | WHOLE_VECTOR).to_be());
        }
    }

    #[inline(always)]
    unsafe fn set_srq(&mut self, srq: u32) {
        self.srq = srq;
        if !is_umr(self.opcode) {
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
        (queue.next_block, queue.next_flags) = (end, self.next_flags);
        queue.shared.posted.store(self.posted, Release);
        // An adapter that is still at work on this queue reads the record without waiting for a doorbell.
        mmio::before_publishing();
        queue.record.set_second(end & 0xffff);
        queue.register.ring(
            &queue.ring,
            (self.block, self.wqe.cast()),
            if is_alone { self.size } else { 0 },
        );
        Ok(())
    }
}
