//! A send WQE, taken apart and checked.

use ibvrs_abi::verbs::*;
use zerocopy::FromBytes;

use super::{
    Device, Qp,
    layout::{opcode::*, *},
};
use crate::buffer::{Buffer, Gone, Piece};

const SOLICITED: u8 = 2;
const SIGNALLED: u8 = 8;

/// What an adapter tries again for.
#[derive(Clone, Copy, PartialEq)]
pub enum Obstacle {
    NoAnswer,
    NoReceive,
}

/// Why a request has not been carried out.
#[derive(Clone, Copy)]
pub enum Failure {
    Error(Syndrome),
    Retry(Obstacle),
}

impl From<Syndrome> for Failure {
    fn from(syndrome: Syndrome) -> Self {
        Self::Error(syndrome)
    }
}

impl From<Gone> for Failure {
    fn from(_: Gone) -> Self {
        Self::Retry(Obstacle::NoAnswer)
    }
}

impl Control {
    pub fn size(&self) -> usize {
        (self.qp_and_size.get() & 0x3f) as usize * SEGMENT
    }

    pub fn is_signalled(&self) -> bool {
        self.flags & SIGNALLED != 0
    }

    pub fn is_solicited(&self) -> bool {
        self.flags & SOLICITED != 0
    }

    pub fn is_atomic(&self) -> bool {
        matches!(self.opcode, COMPARE_SWAP | FETCH_ADD)
    }

    /// Whether the data comes from the responder.
    pub fn fetches(&self) -> bool {
        self.is_atomic() || self.opcode == READ
    }
}

/// A WQE that has just been read from its queue.
pub struct Wqe<'a> {
    pub qp: &'a Qp,
    pub index: u16,
    pub control: Control,
    /// What follows the control segment.
    pub rest: &'a [u8],
}

/// A request that has a peer.
#[derive(Default)]
pub struct Request {
    pub control: Control,
    pub srq: u32,
    pub destination: AddressVector,
    pub remote: Option<Remote>,
    pub operands: Operands,
    pub local: Buffer,
    /// The buffer for an answer has a wrong key, which shows only when that answer comes.
    pub has_wrong_key: bool,
}

impl Wqe<'_> {
    pub fn malformed(&self, what: &str) -> Failure {
        let (opcode, size) = (self.control.opcode, self.control.size());
        violation!(
            "QP {}: send WQE {} (opcode {opcode:#x}, {size} bytes) {what}",
            self.qp.number,
            self.index
        );
        Syndrome::LocalQpOperation.into()
    }

    pub fn check_control(&self) -> Result<(), Failure> {
        let (control, kind) = (&self.control, self.qp.kind);
        if control.index != self.index {
            return Err(self.malformed("carries another index"));
        }
        if control.qp_and_size.get() >> 8 != self.qp.number.get() {
            return Err(self.malformed("carries another QP's number"));
        }
        let is_reserved = control.qp_and_size.get() & 0xc0 != 0
            || control.reserved != 0
            || control.flags & 0x11 != 0;
        if control.size() == 0 || control.modifier != 0 || is_reserved {
            return Err(self.malformed("has no size, or has reserved bits set"));
        }
        // libmlx5 posts any of these for the program, and leaves it to the adapter to refuse them.
        let is_allowed = match control.opcode {
            NOP | SEND | SEND_IMMEDIATE => true,
            WRITE | WRITE_IMMEDIATE | UMR => kind != IBV_QPT_UD,
            READ | COMPARE_SWAP | FETCH_ADD | SEND_INVALIDATE => {
                ![IBV_QPT_UD, IBV_QPT_UC].contains(&kind)
            }
            _ => return Err(self.malformed("has an opcode that is unknown or not modelled")),
        };
        if is_allowed { Ok(()) } else { Err(Syndrome::LocalQpOperation.into()) }
    }

    fn take<T: FromBytes>(&mut self) -> Result<T, Failure> {
        let (value, rest) = T::read_from_prefix(self.rest)
            .map_err(|_| self.malformed("is too short for its opcode"))?;
        self.rest = rest;
        Ok(value)
    }

    pub fn parse(mut self, device: &Device) -> Result<Request, Failure> {
        let control = self.control;
        let mut request = Request { control, ..Default::default() };
        if self.qp.kind == IBV_QPT_UD {
            let first: [u8; SEGMENT] = self.take()?;
            let more: [u8; 2 * SEGMENT] = if first[8] & 0x80 != 0 { self.take()? } else { [0; _] };
            request.destination =
                AddressVector::read_from_bytes(&[&first[..], &more].concat()).unwrap_or_default();
        } else if self.qp.kind == IBV_QPT_XRC_SEND {
            request.srq = u32::from_be(self.take::<[u32; 4]>()?[0]);
        }
        if control.fetches() || matches!(control.opcode, WRITE | WRITE_IMMEDIATE) {
            request.remote = Some(self.take()?);
        }
        if control.is_atomic() {
            request.operands = self.take()?;
        }
        while !self.rest.is_empty() {
            let piece = self.take_data(device, &mut request.has_wrong_key)?;
            request.local.push(piece);
        }
        if control.is_atomic() && request.local.length() != 8 {
            return Err(Syndrome::LocalLength.into());
        }
        Ok(request)
    }

    fn take_data(&mut self, device: &Device, has_wrong_key: &mut bool) -> Result<Piece, Failure> {
        let (bytes, fetches) = (self.rest, self.control.fetches());
        let Data { length, key, address } = self.take()?;
        if length.get() & INLINE != 0 {
            let end = 4 + (length.get() & !INLINE) as usize;
            let data = bytes
                .get(4..end)
                .ok_or_else(|| self.malformed("has inline data that runs past its end"))?;
            self.rest = &bytes[end.next_multiple_of(SEGMENT)..];
            return if fetches {
                Err(Syndrome::LocalQpOperation.into())
            } else {
                Ok(Piece::Inline(data.to_vec()))
            };
        }
        if length == 0 {
            return Err(
                self.malformed("has a data segment of length 0, which the adapter takes for 2 GiB")
            );
        }
        let range = ibv_sge { addr: address.get(), length: length.get(), lkey: key.get() };
        let access = if fetches { IBV_ACCESS_LOCAL_WRITE } else { ibv_access_flags::empty() };
        match device.resolve(self.qp.domain(), range, access) {
            None if fetches => {
                *has_wrong_key = true;
                Ok(Piece::Inline(vec![0; range.length as usize]))
            }
            piece => piece.ok_or(Syndrome::LocalProtection.into()),
        }
    }
}
