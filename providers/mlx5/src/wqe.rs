//! Work queue entries, which are made of segments of 16 bytes. Every field is big-endian.

use std::{ptr::NonNull, sync::Arc};

use ibvrs_abi::verbs::*;
use ibvrs_uverbs::mmio;

use crate::memory::Buffer;

/// A send queue is counted in blocks.
pub const BLOCK: usize = 64;
pub const SEGMENT: usize = 16;
/// Ends a receive's list of buffers, if that is shorter than its entry.
const INVALID_LKEY: u32 = 0x100;

pub const SEND_INVALIDATE: u8 = 0x01;
pub const WRITE: u8 = 0x08;
pub const WRITE_IMMEDIATE: u8 = 0x09;
pub const SEND: u8 = 0x0a;
pub const SEND_IMMEDIATE: u8 = 0x0b;
pub const READ: u8 = 0x10;
pub const COMPARE_SWAP: u8 = 0x11;
pub const FETCH_ADD: u8 = 0x12;
/// Changes a key's translation, which is how a window is bound.
pub const UMR: u8 = 0x25;

/// The flags of a control segment.
pub const SOLICITED: u8 = 1 << 1;
pub const SIGNALLED: u8 = 1 << 3;
/// Waits for the UMR before it.
pub const SMALL_FENCE: u8 = 1 << 5;
pub const FENCE: u8 = 1 << 7;

/// The first segment of a send.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Control {
    /// The index of its first block, and below that the opcode.
    pub index_and_opcode: u32,
    /// The QP's number, and below that the size in segments.
    pub qp_and_size: u32,
    /// They are in the last byte.
    pub flags: u32,
    pub immediate: u32,
}

#[derive(Clone, Copy)]
#[repr(C)]
pub struct Data {
    length: u32,
    lkey: u32,
    address: u64,
}

impl Data {
    pub const END: Self = Self { length: 0, lkey: INVALID_LKEY.to_be(), address: 0 };

    #[inline(always)]
    pub fn new(sge: &ibv_sge) -> Self {
        Self { length: sge.length.to_be(), lkey: sge.lkey.to_be(), address: sge.addr.to_be() }
    }

    /// There is none at the end of a list.
    #[inline(always)]
    pub fn sge(self) -> Option<ibv_sge> {
        let sge = ibv_sge {
            addr: u64::from_be(self.address),
            length: u32::from_be(self.length),
            lkey: u32::from_be(self.lkey),
        };
        (sge.lkey != INVALID_LKEY).then_some(sge)
    }
}

/// Fills a receive that has room for `room` buffers. The adapter takes a length of 0 for 2 GiB, so empty
/// buffers are left out.
///
/// # Safety
///
/// There is that room at `to`, and there are no more SGEs.
#[inline(always)]
pub unsafe fn write_buffers(mut to: NonNull<Data>, room: u32, sges: &[ibv_sge]) {
    // SAFETY: by this function's contract, `to` stays within the entry.
    unsafe {
        let end = to.add(room as usize);
        let mut add = |sge: &ibv_sge| {
            if sge.length != 0 {
                to.write(Data::new(sge));
                to = to.add(1);
            }
        };
        match sges {
            [only] => add(only),
            _ => sges.iter().for_each(add),
        }
        if to != end {
            to.write(Data::END);
        }
    }
}

/// The blocks of a send queue. Any segment of a WQE but those in its first block may lie at the start.
#[derive(Clone)]
pub struct Ring {
    start: NonNull<u8>,
    /// Its size in bytes, less one.
    mask: usize,
    _buffer: Arc<Buffer>,
}

// SAFETY: it is an address and its owner. Those who use it say why the bytes are theirs.
unsafe impl Send for Ring {}
// SAFETY: likewise.
unsafe impl Sync for Ring {}

impl Ring {
    /// # Safety
    ///
    /// The buffer has that many blocks from `offset` on, and they are a power of two, or none.
    pub unsafe fn new(buffer: Arc<Buffer>, offset: usize, blocks: u32) -> Self {
        // SAFETY: by this function's contract.
        let start = unsafe { buffer.start().add(offset) };
        Self { start, mask: (blocks as usize * BLOCK).saturating_sub(1), _buffer: buffer }
    }

    /// The byte at `offset` in the WQE that starts at `block`.
    #[inline(always)]
    pub fn at(&self, block: u32, offset: usize) -> NonNull<u8> {
        // SAFETY: the mask keeps it within the ring.
        unsafe { self.start.add((block as usize * BLOCK + offset) & self.mask) }
    }

    /// Copies bytes to `offset` in the WQE that starts at `block`.
    ///
    /// # Safety
    ///
    /// They are readable, and those bytes of the ring are the caller's.
    #[inline(always)]
    pub unsafe fn write_bytes(&self, block: u32, offset: usize, from: *const u8, length: usize) {
        let position = (block as usize * BLOCK + offset) & self.mask;
        let room = self.mask + 1 - position;
        // SAFETY: by this function's contract. What does not fit before the end goes to the start.
        unsafe {
            if length <= room {
                return mmio::copy_short(from, self.start.add(position).as_ptr(), length);
            }
            std::hint::cold_path();
            mmio::copy_short(from, self.start.add(position).as_ptr(), room);
            mmio::copy_short(from.add(room), self.start.as_ptr(), length - room);
        }
    }
}

/// What a UMR does to a window.
pub struct WindowChange {
    pub kind: ibv_mw_type,
    pub new_rkey: u32,
    /// The range of a region, which is empty if the window is to be invalid.
    pub target: ibv_sge,
    pub access: ibv_access_flags,
}

impl WindowChange {
    /// In bytes, with the control segment.
    pub fn size(&self) -> usize {
        BLOCK * if self.target.length == 0 { 2 } else { 3 }
    }

    /// The three blocks of the WQE, whose first segment is left for the caller: what to change, the new
    /// context of the key, and its translation.
    pub fn encode(&self, qp: u32) -> [u8; 3 * BLOCK] {
        const CHECK_QP: u8 = 1 << 3;
        const WITH_OFFSET_AND_INLINE: u8 = 1 << 4 | 1 << 7;
        const CHECK_FREE: u8 = 1 << 5;
        const CHANGE_KEY_AND_STATE: u64 = 1 << 13 | 1 << 29;
        const CHANGE_QP: u64 = 1 << 14;
        const CHANGE_RANGE_AND_RIGHTS: u64 = 1 << 0 | 1 << 6 | 0xf << 18;
        const FREE: u8 = 1 << 6;
        const RIGHTS: [ibv_access_flags; 4] = [
            IBV_ACCESS_LOCAL_WRITE,
            IBV_ACCESS_REMOTE_READ,
            IBV_ACCESS_REMOTE_WRITE,
            IBV_ACCESS_REMOTE_ATOMIC,
        ];

        let (binds, is_type_2) = (self.target.length != 0, self.kind == IBV_MW_TYPE_2);
        let mut wqe = [0; 3 * BLOCK];
        let mut put = |at: usize, bytes: &[u8]| wqe[at..][..bytes.len()].copy_from_slice(bytes);
        let check = if binds { CHECK_FREE } else { CHECK_QP };
        put(16, &[WITH_OFFSET_AND_INLINE | if is_type_2 { check } else { 0 }]);
        let changes =
            if is_type_2 { CHANGE_QP } else { 0 } | if binds { CHANGE_RANGE_AND_RIGHTS } else { 0 };
        put(24, &(CHANGE_KEY_AND_STATE | changes).to_be_bytes());
        let owner = if binds && is_type_2 { qp } else { 0xff_ffff };
        put(BLOCK + 4, &(owner << 8 | self.new_rkey & 0xff).to_be_bytes());
        if binds {
            let ibv_sge { addr, length, lkey } = self.target;
            // The translation's size, in segments.
            put(20, &4u16.to_be_bytes());
            let rights = RIGHTS
                .iter()
                .enumerate()
                .map(|(at, &right)| u8::from(self.access.contains(right)) << (3 + at));
            put(BLOCK + 2, &[rights.sum()]);
            put(
                BLOCK + 16,
                &if self.access.contains(IBV_ACCESS_ZERO_BASED) { 0 } else { addr }.to_be_bytes(),
            );
            put(BLOCK + 24, &u64::from(length).to_be_bytes());
            put(
                2 * BLOCK,
                &(u128::from(length) << 96 | u128::from(lkey) << 64 | u128::from(addr))
                    .to_be_bytes(),
            );
        } else {
            put(BLOCK, &[FREE]);
        }
        wqe
    }
}
