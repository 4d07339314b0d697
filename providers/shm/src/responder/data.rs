//! The buffers of a request or of a receive.

use std::ops::Range;

use arrayvec::ArrayVec;
use ibvrs_abi::verbs::*;

use crate::{
    limits::MAX_SGE,
    os::Span,
    shared::{KeyRecord, Need, Registered, Segment},
};

/// Bytes in their owner's address space.
#[derive(Clone, Copy)]
pub struct Buffer<'a> {
    pub span: Span,
    /// The record of their region. `None` for memory of this library's, which is always there.
    pub region: Option<&'a KeyRecord>,
    pub region_index: u32,
    /// The rights of their key.
    pub access: ibv_access_flags,
}

/// Buffers that hold a range of a message's bytes.
pub struct Data<'a> {
    /// A datagram's GRH is one more.
    buffers: ArrayVec<Buffer<'a>, { MAX_SGE as usize + 1 }>,
    bytes: Range<u32>,
}

impl<'a> Data<'a> {
    /// The first buffer will be for the byte `start`.
    #[inline(always)]
    pub fn new(start: u32) -> Self {
        Self { buffers: ArrayVec::new(), bytes: start..start }
    }

    #[inline(always)]
    pub fn bytes(&self) -> Range<u32> {
        self.bytes.clone()
    }

    #[inline(always)]
    fn add(&mut self, buffer: Buffer<'a>) {
        self.bytes.end += buffer.span.length as u32;
        self.buffers.push(buffer);
    }

    #[inline(always)]
    pub fn push(&mut self, Registered { span, grant, region }: Registered<'a>) {
        let (region_index, access) = (grant.region_index, grant.region.access);
        self.add(Buffer { span, region: Some(region), region_index, access });
    }

    /// Adds memory of this library's.
    ///
    /// # Safety
    ///
    /// It stays mapped for as long as `self`, and may be read and, if data comes back, written.
    #[inline(always)]
    #[allow(unsafe_code)]
    pub unsafe fn push_plain(&mut self, span: Span) {
        self.add(Buffer { span, region: None, region_index: 0, access: Default::default() });
    }

    /// Adds the buffers of a list with local keys, as far as the byte `end` or as far as it goes.
    #[inline(always)]
    pub fn push_list(
        &mut self,
        segment: &'a Segment,
        sges: impl Iterator<Item = ibv_sge>,
        end: u32,
        need: Need,
    ) -> Result<(), &'static str> {
        for sge in sges {
            // The key of no bytes is not looked at.
            if let length @ 1.. = sge.length.min(end - self.bytes.end) {
                self.push(segment.translate((sge.lkey, sge.addr, length.into()), need)?);
            }
        }
        Ok(())
    }

    /// What one buffer has of these bytes, from the first on. That one is among ours.
    #[inline(always)]
    pub fn first_of(&self, bytes: &Range<u32>) -> Buffer<'a> {
        let mut offset = (bytes.start - self.bytes.start) as usize;
        for &buffer @ Buffer { span: Span { address, length }, .. } in &self.buffers {
            if offset < length {
                let length = (length - offset).min(bytes.len());
                return Buffer { span: Span { address: address + offset, length }, ..buffer };
            }
            offset -= length;
        }
        unreachable!("the buffers lack a byte of their range")
    }

    pub fn buffers(&self) -> &[Buffer<'a>] {
        &self.buffers
    }
}
