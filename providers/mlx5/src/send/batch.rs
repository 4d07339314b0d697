//! Writing requests to a send queue.

use std::{
    hint::cold_path,
    mem::{self, MaybeUninit},
    ptr::NonNull,
    sync::atomic::Ordering::*,
};

use ibvrs_abi::verbs::*;
use ibvrs_core::*;
use ibvrs_uverbs::mmio;

use super::{Position, SendQueue, size_bits};
use crate::{address::Ah, wqe::*};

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

/// WQEs that are in the ring, beyond what its doorbell record counts.
pub struct Sends<'a> {
    queue: QueueGuard<'a, SendQueue>,
    at: Position,
    /// It is there once the batch has a WQE.
    last: MaybeUninit<Last>,
}

#[derive(Clone, Copy)]
struct Last {
    wqe: NonNull<Control>,
    /// How much of it comes before its data.
    header: u32,
    opcode: ibv_wr_opcode,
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
        Self { at: queue.committed, queue, last: MaybeUninit::uninit() }
    }

    /// # Safety
    ///
    /// The batch has a WQE.
    #[inline(always)]
    unsafe fn last(&self) -> &Last {
        // SAFETY: making one has set this.
        unsafe { self.last.assume_init_ref() }
    }

    /// Each request that passes has room for a WQE of the greatest size. Returns its ordinal.
    #[inline(always)]
    fn check(&mut self, request: &SendRequest<'_, Ah>) -> Result<u32, WorkError> {
        let (queue, posted) = (&mut *self.queue, self.at.posted);
        if !queue.has_room(posted) {
            cold_path();
            return Err(queue.why_no_room());
        }
        if !queue.operations.intersects(operation_bit(request.opcode)) {
            cold_path();
            return Err(WorkError::Opcode(request.opcode));
        }
        match request.target {
            Target::Window { length: 0x8000_0001.., .. } => {
                Err(WorkError::Unsupported(&"windows of more than 2 GiB"))
            }
            _ => Ok(posted.wrapping_add(1)),
        }
    }

    #[inline(always)]
    fn check_sges(&self, sges: &[ibv_sge], is_atomic: bool) -> Result<(), WorkError> {
        let most = self.queue.cap.max_send_sge;
        let error = match sges {
            _ if sges.len() > most as usize => WorkError::TooManySges(most),
            [ibv_sge { length: 8.., .. }] if is_atomic => return Ok(()),
            _ if is_atomic => WorkError::Invalid(&"an atomic needs one buffer of 8 bytes"),
            // The adapter would take the length's top bit for the mark of inline data.
            _ if sges.iter().any(|sge| sge.length & INLINE != 0) => {
                WorkError::MessageTooLong(INLINE - 1)
            }
            _ => return Ok(()),
        };
        cold_path();
        Err(error)
    }

    /// Makes a WQE that has no data yet.
    ///
    /// # Safety
    ///
    /// The request has been [checked](Self::check).
    #[inline(always)]
    unsafe fn write_header(&mut self, request: &SendRequest<'_, Ah>, posted: u32) {
        let (queue, block) = (&*self.queue, self.at.end());
        (self.at.block, self.at.posted) = (block, posted);
        let slot = queue.slots.at(block);
        slot.id.store(request.id, Relaxed);
        slot.ordinal.store(posted, Relaxed);
        let flags =
            (request.flags.0 % AFTER_UMR) | mem::replace(&mut self.at.next_flags, queue.flags);
        let (prefix, opcode) = (queue.prefix, OPCODES[request.opcode.0 as usize % OPCODES.len()]);
        let more = match request.target {
            Target::Memory { .. } => SEGMENT as u32,
            Target::Atomic { .. } => 2 * SEGMENT as u32,
            _ => 0,
        };
        let size = prefix + more;
        let wqe = queue.ring.at(block, 0);
        self.last.write(Last { wqe: wqe.cast(), header: size, opcode: request.opcode });
        self.at.size = size;
        // SAFETY: the WQE's blocks are free, and all of this but a UMR lies in the first. The flags have no
        // higher bit than `AFTER_UMR`.
        unsafe {
            wqe.cast().write(Control {
                index_and_opcode: (u32::from(block as u16) << 8 | u32::from(opcode)).to_be(),
                qp_and_size: queue.bare.wrapping_add(size_bits(more)),
                flags: *FLAGS.get_unchecked(flags as usize),
                immediate: match request.opcode {
                    IBV_WR_SEND_WITH_IMM | IBV_WR_RDMA_WRITE_WITH_IMM => request.immediate,
                    IBV_WR_SEND_WITH_INV | IBV_WR_LOCAL_INV => request.immediate.to_be(),
                    _ => 0,
                },
            });
            if is_umr(request.opcode) {
                return self.write_umr(request);
            }
            if prefix == 2 * SEGMENT as u32 {
                cold_path();
                self.write_srq();
            }
            let words = wqe.add(prefix as usize).cast::<[u64; 2]>();
            let remote = |address: u64, rkey: u32| {
                words.write([address.to_be(), (u64::from(rkey) << 32).to_be()])
            };
            match request.target {
                Target::Datagram { ah, qpn, qkey } => self.set_destination(ah, qpn, qkey),
                Target::Memory { address, rkey } => remote(address, rkey),
                Target::Atomic { address, rkey, compare_add, swap } => {
                    remote(address, rkey);
                    words.add(1).write(
                        if opcode == FETCH_ADD { [compare_add, 0] } else { [swap, compare_add] }
                            .map(u64::to_be),
                    );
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
            self.last().wqe.add(1).cast::<[u32; 4]>().write([self.queue.srq.to_be(), 0, 0, 0])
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
            let (ring, bytes) = (&queue.ring, change.encode(u32::from_be(queue.number) >> 8));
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
        unsafe { self.set_size(write(&self.queue, self.at.block, window, change)) };
        self.at.next_flags |= AFTER_UMR;
    }

    /// # Safety
    ///
    /// There is a last WQE, and it has been filled up to `size`.
    #[inline(always)]
    unsafe fn set_size(&mut self, size: u32) {
        self.at.size = size;
        // SAFETY: the WQE is this batch's.
        unsafe { (*self.last().wqe.as_ptr()).qp_and_size = self.queue.number | size_bits(size) };
    }

    /// The adapter takes a length of 0 for 2 GiB, so empty buffers are left out.
    ///
    /// # Safety
    ///
    /// They have been [checked](Self::check_sges) for the last WQE, which is no UMR.
    #[inline(always)]
    unsafe fn write_sges(&mut self, sges: &[ibv_sge], is_atomic: bool) {
        // SAFETY: by this function's contract there is a WQE.
        let mut size = unsafe { self.last() }.header;
        for sge in sges {
            if sge.length != 0 {
                let data =
                    Data::new(&ibv_sge { length: if is_atomic { 8 } else { sge.length }, ..*sge });
                // SAFETY: the WQE has room for as many as were allowed.
                unsafe { self.queue.ring.at(self.at.block, size as usize).cast().write(data) };
                size += SEGMENT as u32;
            }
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
        // SAFETY: by this function's contract, the WQE has room for the bytes and the word before them.
        unsafe {
            let (ring, header) = (&self.queue.ring, self.last().header as usize);
            if length == 0 {
                return self.set_size(self.last().header);
            }
            ring.at(self.at.block, header).cast::<u32>().write((length | INLINE).to_be());
            let mut offset = header + 4;
            for (from, length) in buffers {
                ring.write_bytes(self.at.block, offset, from, length);
                offset += length;
            }
            self.set_size((self.last().header + 4 + length + 15) & !15);
        }
    }
}

impl SendBatch<Ah> for Sends<'_> {
    #[inline(always)]
    unsafe fn push(&mut self, request: &SendRequest<'_, Ah>) -> Result<(), WorkError> {
        let ordinal = self.check(request)?;
        // SAFETY: nothing is written until all has been checked. The caller answers for inline data.
        unsafe {
            if is_umr(request.opcode) {
                self.write_header(request, ordinal);
            } else if request.is_inline() {
                let length = request.checked_length(&self.queue.cap)?;
                self.write_header(request, ordinal);
                self.write_inline(
                    request.sges.iter().map(|sge| (sge.addr as *const u8, sge.length as usize)),
                    length,
                );
            } else {
                let is_atomic = is_atomic(request.opcode);
                self.check_sges(request.sges, is_atomic)?;
                self.write_header(request, ordinal);
                self.write_sges(request.sges, is_atomic);
            }
        }
        Ok(())
    }

    #[inline(always)]
    fn aim_at_srq(&mut self, srq: u32) {
        self.queue.srq = srq;
    }
}

const NO_DATA: WorkError = WorkError::Invalid(&"a request that changes a window has no data");

impl SendBuilder<Ah> for Sends<'_> {
    #[inline(always)]
    unsafe fn open(&mut self, request: &SendRequest<'_, Ah>) -> Result<(), WorkError> {
        let ordinal = self.check(request)?;
        // SAFETY: it has been checked.
        unsafe { self.write_header(request, ordinal) };
        Ok(())
    }

    #[inline(always)]
    unsafe fn set_sges(&mut self, sges: &[ibv_sge]) -> Result<(), WorkError> {
        // SAFETY: they are checked first, and by the trait's contract a request is open.
        unsafe {
            if !is_umr(self.last().opcode) && !is_atomic(self.last().opcode) {
                return self.check_sges(sges, false).map(|()| self.write_sges(sges, false));
            }
            cold_path();
            match is_atomic(self.last().opcode) {
                true => self.check_sges(sges, true).map(|()| self.write_sges(sges, true)),
                false if sges.is_empty() => Ok(()),
                false => Err(NO_DATA),
            }
        }
    }

    #[inline(always)]
    unsafe fn set_inline(&mut self, buffers: &[ibv_data_buf]) -> Result<(), WorkError> {
        // SAFETY: by the trait's contract, a request is open.
        let opcode = unsafe { self.last() }.opcode;
        let length = checked_inline(opcode, buffers, self.queue.cap.max_inline_data)?;
        if is_umr(opcode) {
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
            let vector = self.last().wqe.add(1).cast::<[u32; 12]>().as_ptr();
            vector.write(ah.vector);
            ((*vector)[0], (*vector)[2]) = (qkey.to_be(), (qpn & 0xff_ffff | WHOLE_VECTOR).to_be());
        }
    }

    #[inline(always)]
    unsafe fn set_srq(&mut self, srq: u32) {
        self.queue.srq = srq;
        // SAFETY: by the trait's contract, a request of an XRC QP is open.
        unsafe {
            if !is_umr(self.last().opcode) {
                self.write_srq();
            }
        }
    }
}

impl Batch for Sends<'_> {
    #[inline(always)]
    fn commit(mut self) -> Result<(), Rejected> {
        let (queue, at) = (&mut *self.queue, &self.at);
        let count = at.posted.wrapping_sub(queue.committed.posted);
        if count == 0 {
            return Ok(());
        }
        queue.committed = *at;
        queue.shared.posted.store(at.posted, Release);
        // An adapter that is still at work on this queue reads the record without waiting for a doorbell.
        mmio::before_publishing();
        queue.record.set_second(at.end() & 0xffff);
        // SAFETY: the batch has a WQE.
        let wqe = unsafe { self.last.assume_init_ref() }.wqe.cast();
        queue.register.ring(&queue.ring, (at.block, wqe), (count == 1).then_some(at.size));
        Ok(())
    }
}
