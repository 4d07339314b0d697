//! Registered memory, and the callers' buffers that are copied to and from it.

#![allow(unsafe_code)]

use ibvrs_abi::verbs::{ibv_access_flags, ibv_sge};
use ibvrs_core::{Doing, Result};
use memmap2::{MmapOptions, MmapRaw};
use zerocopy::{FromBytes, IntoBytes};

use crate::verbs::{DataPath, Region};

/// Zeroed pages that the device may write at any time, so no reference to them is ever made.
pub struct Buffer<D: DataPath> {
    /// First, so that it is deregistered before it is unmapped.
    region: D::Region,
    pages: MmapRaw,
}

impl<D: DataPath> Buffer<D> {
    pub fn new(device: &D, length: usize, access: ibv_access_flags) -> Result<Self> {
        let pages = MmapOptions::new()
            .len(length)
            .map_anon()
            .doing(format_args!("allocate {length} bytes"))?;
        let pages = MmapRaw::from(pages);
        // SAFETY: the pages outlast the region, and are only copied to and from.
        Ok(Self { region: unsafe { device.register(pages.as_mut_ptr(), length, access) }?, pages })
    }

    fn at(&self, offset: usize, length: usize) -> *mut u8 {
        assert!(offset <= self.pages.len() && length <= self.pages.len() - offset);
        self.pages.as_mut_ptr().wrapping_add(offset)
    }

    pub fn read(&self, offset: usize, into: &mut [u8]) {
        // SAFETY: the range is in the pages. If a peer writes there meanwhile, it garbles its data.
        unsafe { self.at(offset, into.len()).copy_to_nonoverlapping(into.as_mut_ptr(), into.len()) }
    }

    pub fn write(&mut self, offset: usize, from: &[u8]) {
        // SAFETY: the range is in the pages.
        unsafe { self.at(offset, from.len()).copy_from_nonoverlapping(from.as_ptr(), from.len()) }
    }

    pub fn get<T: FromBytes + IntoBytes>(&self, offset: usize) -> T {
        let mut value = T::new_zeroed();
        self.read(offset, value.as_mut_bytes());
        value
    }

    /// A range, for this end's requests.
    pub fn sge(&self, offset: usize, length: usize) -> ibv_sge {
        ibv_sge {
            addr: self.at(offset, length).addr() as u64,
            length: length as u32,
            lkey: self.region.lkey(),
        }
    }

    pub fn rkey(&self) -> u32 {
        self.region.rkey()
    }
}

/// The part of a caller's data that has not been sent.
pub struct Gather<'a> {
    current: &'a [u8],
    rest: &'a [&'a [u8]],
    left: usize,
}

impl<'a> Gather<'a> {
    pub fn new(pieces: &'a [&'a [u8]]) -> Self {
        Self { current: &[], rest: pieces, left: pieces.iter().map(|piece| piece.len()).sum() }
    }

    pub fn left(&self) -> usize {
        self.left
    }

    /// Takes the next bytes, as far as they lie together.
    pub fn take(&mut self, most: usize) -> &'a [u8] {
        while let ([], [next, rest @ ..]) = (self.current, self.rest) {
            (self.current, self.rest) = (next, rest);
        }
        let taken;
        (taken, self.current) = self.current.split_at(most.min(self.current.len()));
        self.left -= taken.len();
        taken
    }

    /// Takes `length` bytes, each piece with its offset among them.
    pub fn take_all(&mut self, length: usize, mut each: impl FnMut(usize, &[u8])) {
        let mut done = 0;
        while let piece @ [_, ..] = self.take(length - done) {
            each(done, piece);
            done += piece.len();
        }
    }
}

/// The part of a caller's buffers that has not been filled.
pub struct Scatter<'a, 'b> {
    current: &'a mut [u8],
    rest: std::slice::IterMut<'a, &'b mut [u8]>,
    left: usize,
}

impl<'a, 'b> Scatter<'a, 'b> {
    pub fn new(pieces: &'a mut [&'b mut [u8]]) -> Self {
        let left = pieces.iter().map(|piece| piece.len()).sum();
        Self { current: &mut [], rest: pieces.iter_mut(), left }
    }

    pub fn left(&self) -> usize {
        self.left
    }

    /// Has up to `length` bytes filled, each piece with its offset among them. Returns how many.
    pub fn fill(&mut self, length: usize, mut each: impl FnMut(usize, &mut [u8])) -> usize {
        let (length, mut done) = (length.min(self.left), 0);
        while done < length {
            if self.current.is_empty() {
                self.current = self.rest.next().map_or(&mut [], |piece| piece);
            }
            let (current, piece);
            current = std::mem::take(&mut self.current);
            (piece, self.current) = current.split_at_mut(current.len().min(length - done));
            each(done, piece);
            done += piece.len();
        }
        self.left -= length;
        length
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn bytes_keep_their_order_however_both_sides_are_cut() {
        for seed in 0..300 {
            let mut random = fastrand::Rng::with_seed(seed);
            let mut pieces = || {
                Vec::from_iter(
                    (0..6).map(|_| Vec::from_iter((0..random.usize(..5)).map(|_| random.u8(..)))),
                )
            };
            let (from, mut to) = (pieces(), pieces());
            let (sources, mut sinks) = (
                Vec::from_iter(from.iter().map(Vec::as_slice)),
                Vec::from_iter(to.iter_mut().map(Vec::as_mut_slice)),
            );
            let (mut gather, mut scatter) = (Gather::new(&sources), Scatter::new(&mut sinks));
            let total = gather.left().min(scatter.left());
            while gather.left().min(scatter.left()) > 0 {
                let mut chunk = vec![0; random.usize(..=gather.left())];
                gather.take_all(chunk.len(), |at, piece| {
                    chunk[at..][..piece.len()].copy_from_slice(piece)
                });
                scatter.fill(chunk.len(), |at, piece| {
                    piece.copy_from_slice(&chunk[at..][..piece.len()])
                });
            }
            assert_eq!(to.concat()[..total], from.concat()[..total], "seed {seed}");
        }
    }
}
