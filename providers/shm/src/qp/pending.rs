//! Where a send queue keeps its requests until they are carried out.

use std::collections::VecDeque;

use ibvrs_abi::verbs::*;
use ibvrs_core::{Result, SendRequest, Target, copy_sges, gather};
use zerocopy::IntoBytes;

use super::Ah;
use crate::{
    context::Context,
    limits::MAX_MESSAGE,
    memory::Binding,
    os::Span,
    responder::{Data, Reason},
    shared::{GRH, Need, Packet},
};

/// A request that has not been carried out.
#[derive(Clone, Copy)]
pub struct Request {
    pub id: u64,
    pub opcode: ibv_wr_opcode,
    pub flags: ibv_send_flags,
    /// Immediate data, or the key to invalidate.
    pub immediate: u32,
    pub length: u32,
    /// On XRC, the SRQ that it is for.
    pub srq: u32,
    pub aim: Aim,
    sges: u32,
    /// Where its SGEs or its inline data start in [`Pending::data`].
    at: usize,
}

/// What a request works on. It borrows nothing, so an address handle may go once the post returns.
#[derive(Clone, Copy)]
pub enum Aim {
    Receive,
    /// With the operands, if it is an atomic.
    Memory {
        address: u64,
        rkey: u32,
        operands: [u64; 2],
    },
    Datagram {
        path: ibv_ah_attr,
        qp: u32,
        qkey: u32,
    },
    Window(Binding),
}

impl Aim {
    #[inline(always)]
    pub fn datagram(ah: &Ah, qpn: u32, qkey: u32) -> Self {
        Self::Datagram { path: ah.path, qp: qpn & 0xff_ffff, qkey }
    }
}

impl Request {
    /// For one whose data is `length` bytes long.
    #[inline(always)]
    pub fn new(request: &SendRequest<'_, Ah>, mut length: u32, srq: u32) -> Self {
        let memory = |address, rkey, operands| Aim::Memory { address, rkey, operands };
        let aim = match request.target {
            Target::Memory { address, rkey } => memory(address, rkey, [0; 2]),
            Target::Atomic { address, rkey, compare_add, swap } => {
                memory(address, rkey, [compare_add, swap])
            }
            Target::AtomicWrite { address, rkey, value } => {
                length = 8;
                memory(address, rkey, [0, u64::from_ne_bytes(value)])
            }
            Target::Datagram { ah, qpn, qkey } => Aim::datagram(ah, qpn, qkey),
            Target::Window { rkey, new_rkey, lkey, address, length, access, .. } => {
                let access = ibv_access_flags(access);
                Aim::Window(Binding { rkey, new_rkey, lkey, access, address, length })
            }
            _ => Aim::Receive,
        };
        let (&SendRequest { id, opcode, flags, immediate, .. }, sges) =
            (request, request.sges.len() as u32);
        Self { id, opcode, flags, immediate, length, srq, aim, sges, at: 0 }
    }

    /// Whether it is carried out without the peer.
    #[inline(always)]
    pub fn is_local(&self) -> bool {
        matches!(self.opcode, IBV_WR_BIND_MW | IBV_WR_LOCAL_INV)
    }

    /// As much of its header as does not depend on the QP.
    #[inline(always)]
    pub fn packet(&self) -> Packet {
        let Self { opcode, flags, immediate, length, .. } = *self;
        let packet = Packet { opcode, flags, immediate, length, ..Packet::default() };
        match self.aim {
            Aim::Memory { address, rkey, operands } => Packet { address, rkey, operands, ..packet },
            _ => packet,
        }
    }
}

/// The requests that have not been carried out.
///
/// Both vectors have room for a full queue, and start from their beginning whenever they are empty.
/// So a queue that never waits touches only its first cache lines.
pub struct Pending {
    pub requests: VecDeque<Request>,
    data: Vec<ibv_sge>,
    /// How much of `data` each request has, and all of them together.
    stride: usize,
    capacity: usize,
}

/// The requester's own buffers of a request.
#[derive(Clone, Copy)]
pub struct Buffers<'a> {
    pub request: &'a Request,
    /// Its SGEs, or its inline data.
    data: &'a [ibv_sge],
    pub pd: u32,
    /// That of a datagram, which comes before them.
    grh: Option<&'a ibv_grh>,
}

impl Pending {
    pub fn new(cap: &ibv_qp_cap) -> Result<Self> {
        let (depth, inline) = (cap.max_send_wr as usize, cap.max_inline_data as usize);
        let stride = inline.div_ceil(size_of::<ibv_sge>()).max(cap.max_send_sge as usize);
        let (requests, capacity) = (crate::reserved(depth)?.into(), depth * stride);
        Ok(Self { requests, data: crate::reserved(capacity)?, stride, capacity })
    }

    /// Adds a request whose data is `length` bytes long.
    ///
    /// # Safety
    ///
    /// The request is within the QP's capacities, and so is the queue with it. Inline data is
    /// readable.
    #[inline(always)]
    #[allow(unsafe_code)]
    pub unsafe fn push(&mut self, request: &SendRequest<'_, Ah>, length: u32, srq: u32) {
        let at = self.next_place();
        let data = &mut self.data[at..][..self.stride];
        if request.is_inline() {
            // SAFETY: the data is readable and within the capacities, and the stride holds `max_inline_data` bytes.
            unsafe { request.copy_inline(data.as_mut_bytes().as_mut_ptr()) };
        } else {
            // SAFETY: the stride holds `max_send_sge` SGEs.
            unsafe { copy_sges(request.sges, data.as_mut_ptr()) };
        }
        self.requests.push_back(Request { at, ..Request::new(request, length, srq) });
    }

    /// The request that was added last, in a queue that has one.
    #[inline(always)]
    pub fn last(&mut self) -> &mut Request {
        self.requests.back_mut().expect("a setter comes after an operation")
    }

    /// Says what data the last request has, and returns the room for that.
    #[inline(always)]
    fn describe_data(&mut self, length: u32, sges: Option<u32>) -> &mut [ibv_sge] {
        let request = self.last();
        request.flags.set(IBV_SEND_INLINE, sges.is_none());
        request.sges = sges.unwrap_or(1);
        // An atomic write has its eight bytes among its operands.
        if request.opcode != IBV_WR_ATOMIC_WRITE {
            request.length = length;
        }
        let at = request.at;
        &mut self.data[at..][..self.stride]
    }

    /// Gives the last request these SGEs, which are within the QP's capacity and `length` bytes long.
    #[inline(always)]
    pub fn set_sges(&mut self, sges: &[ibv_sge], length: u32) {
        self.describe_data(length, Some(sges.len() as u32))[..sges.len()].copy_from_slice(sges);
    }

    /// Gives the last request a copy of these bytes, which are within the QP's capacity.
    ///
    /// # Safety
    ///
    /// The buffers are readable, and `length` is their sum.
    #[inline(always)]
    #[allow(unsafe_code)]
    pub unsafe fn set_inline(&mut self, buffers: &[ibv_data_buf], length: u32) {
        let room = &mut self.describe_data(length, None).as_mut_bytes()[..length as usize];
        // SAFETY: the buffers are readable, and `room` is as long as their sum.
        unsafe { gather(buffers.iter().copied(), room.as_mut_ptr()) };
    }

    /// The buffers of a request, for a QP of this PD.
    #[inline(always)]
    pub fn buffers(&self, index: usize, pd: u32) -> Buffers<'_> {
        let request = &self.requests[index];
        Buffers { request, data: &self.data[request.at..][..self.stride], pd, grh: None }
    }

    /// The place in `data` for one more request.
    #[inline(always)]
    fn next_place(&mut self) -> usize {
        let after = self.requests.back().map_or(0, |last| last.at + self.stride);
        let at = if after == self.capacity { 0 } else { after };
        if self.data.len() == at {
            self.data.resize(at + self.stride, ibv_sge::default());
        }
        at
    }
}

impl<'a> Buffers<'a> {
    pub fn behind(self, grh: &'a ibv_grh) -> Self {
        Self { grh: Some(grh), ..self }
    }

    /// Its one buffer, if that is all that it has.
    #[inline(always)]
    pub fn only(&self) -> Option<ibv_sge> {
        match self.request.flags.contains(IBV_SEND_INLINE) {
            true => Some(ibv_sge {
                addr: self.data.as_ptr() as u64,
                length: self.request.length,
                lkey: 0,
            }),
            false => (self.request.sges == 1).then(|| self.data[0]),
        }
    }

    /// The checks that need no key.
    pub fn check_length(&self) -> Result<(), Reason> {
        let why = match self.request.length {
            length if length > MAX_MESSAGE => "it is longer than the port's max_msg_sz",
            length if length != 8 && self.request.packet().is_atomic() => {
                "an atomic's buffer is not 8 bytes long"
            }
            _ => return Ok(()),
        };
        Err(Reason::Local(IBV_WC_LOC_LEN_ERR, why))
    }

    /// Checks the local keys, and lists the buffers. They stay good while the caller is
    /// [using keys](crate::os::Poster::using_keys).
    #[inline]
    #[allow(unsafe_code)]
    pub fn list(
        &self,
        context: &'a Context,
        packet: &Packet,
        into: &mut Data<'a>,
    ) -> Result<(), Reason> {
        let plain = |start: *const u8, length: u32| Span {
            address: start as usize,
            length: length as usize,
        };
        if let Some(grh) = self.grh {
            // SAFETY: the list lives no longer than the header, and no data comes back for a datagram.
            unsafe { into.push_plain(plain(std::ptr::from_ref(grh).cast(), GRH)) };
        }
        if self.request.opcode == IBV_WR_ATOMIC_WRITE {
            return Ok(());
        } else if self.request.flags.contains(IBV_SEND_INLINE) {
            // SAFETY: the same holds for inline data, which is as long as the request.
            unsafe { into.push_plain(plain(self.data.as_ptr().cast(), self.request.length)) };
            return Ok(());
        }
        let (sges, need) =
            (&self.data[..self.request.sges as usize], Need::local(self.pd, packet.reads()));
        let listed = into.push_list(context.segment(), sges.iter().copied(), packet.length, need);
        listed.map_err(|why| Reason::Local(IBV_WC_LOC_PROT_ERR, why))
    }
}
