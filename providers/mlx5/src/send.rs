//! Send queues: their sizes, and how far they are filled.

mod batch;

use std::{
    hint::cold_path,
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicU32, AtomicU64, Ordering::*},
    },
};

use ibvrs_abi::verbs::*;
use ibvrs_core::WorkError;
use ibvrs_uverbs::Slots;

pub use self::batch::Sends;
use crate::{doorbell::Register, memory::Record, wqe::*};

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

/// A whole number of segments, as the word of a control segment that counts them in its last byte.
#[inline(always)]
fn size_bits(size: u32) -> u32 {
    (size << (24 - SEGMENT.ilog2())).to_le()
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
    /// The QP's number, as the word of a control segment that holds it.
    number: u32,
    prefix: u32,
    /// That word, for a WQE that has only its prefix.
    bare: u32,
    operations: ibv_qp_create_send_ops_flags,
    cap: ibv_qp_cap,
    /// How many requests may be outstanding, which is none until the QP is ready to send.
    room: u32,
    state: ibv_qp_state,
    /// The count of requests at which there is no room, unless more have completed since the last look.
    limit: u32,
    /// What each request has, as an index of the table of flags.
    flags: u32,
    committed: Position,
    /// Where XRC requests go.
    srq: u32,
}

/// How far a queue has been filled.
#[derive(Clone, Copy, Default)]
#[repr(C)]
struct Position {
    /// How many requests there have been.
    posted: u32,
    /// Where the last starts, and its size in bytes.
    block: u32,
    size: u32,
    /// What the next has, as an index of the table of flags.
    next_flags: u32,
}

impl Position {
    /// The next block that is free.
    #[inline(always)]
    fn end(&self) -> u32 {
        self.block.wrapping_add(self.size.wrapping_add(BLOCK as u32 - 1) / BLOCK as u32)
    }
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
            number: (number << 8).to_be(),
            prefix,
            bare: (number << 8).to_be() | size_bits(prefix),
            operations,
            cap,
            room: 0,
            state,
            limit: 0,
            srq: 0,
            flags,
            committed: Position { next_flags: flags, ..Default::default() },
        }
    }

    /// After RESET, no completion of this queue's is left.
    pub fn enter(&mut self, state: ibv_qp_state) {
        self.state = state;
        self.room = if state.0 >= IBV_QPS_RTS.0 { self.cap.max_send_wr } else { 0 };
        let posted = self.committed.posted;
        self.limit = posted;
        if state == IBV_QPS_RESET {
            self.committed = Position { posted, next_flags: self.flags, ..Default::default() };
            self.shared.retired.store(posted, Relaxed);
            self.record.set_second(0);
        }
    }

    /// Whether another request fits after `posted`. It seldom reads what the thread that polls writes.
    #[inline(always)]
    fn has_room(&mut self, posted: u32) -> bool {
        if posted == self.limit {
            cold_path();
            let used = posted.wrapping_sub(self.shared.retired.load(Acquire));
            self.limit = posted.wrapping_add(self.room.saturating_sub(used));
        }
        posted != self.limit
    }

    #[inline(always)]
    fn why_no_room(&self) -> WorkError {
        if self.state.0 < IBV_QPS_RTS.0 {
            WorkError::State(self.state)
        } else {
            WorkError::QueueFull(self.room)
        }
    }
}
