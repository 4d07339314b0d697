//! Scatter and gather lists whose keys have been resolved.

use std::rc::Rc;

use crate::process::Memory;

/// How much of a message is held at a time.
const CHUNK: u64 = 64 << 10;

pub enum Piece {
    Memory { memory: Rc<Memory>, address: u64, length: u64 },
    Inline(Vec<u8>),
}

impl Piece {
    fn length(&self) -> u64 {
        match self {
            Self::Memory { length, .. } => *length,
            Self::Inline(bytes) => bytes.len() as u64,
        }
    }
}

/// The process whose memory was to be read has ended.
pub struct Gone;

#[derive(Default)]
pub struct Buffer(Vec<Piece>);

impl From<Piece> for Buffer {
    fn from(piece: Piece) -> Self {
        Self(vec![piece])
    }
}

impl Buffer {
    pub fn push(&mut self, piece: Piece) {
        self.0.push(piece);
    }

    pub fn length(&self) -> u64 {
        self.0.iter().map(Piece::length).sum()
    }

    /// The pieces that hold `length` bytes from `offset` on: each with the offset into it, and the
    /// indices of the bytes that it holds.
    fn parts(
        &self,
        offset: u64,
        length: usize,
    ) -> impl Iterator<Item = (&Piece, u64, std::ops::Range<usize>)> {
        let mut end = 0;
        self.0.iter().filter_map(move |piece| {
            let start = end;
            end += piece.length();
            let (from, to) = (start.max(offset), end.min(offset + length as u64));
            (from < to)
                .then(|| (piece, from - start, (from - offset) as usize..(to - offset) as usize))
        })
    }

    /// An adapter would reach the pinned pages of memory that has been unmapped. Here they read as zeros.
    pub fn read(&self, offset: u64, length: usize) -> Result<Vec<u8>, Gone> {
        let mut bytes = vec![0; length];
        for (piece, skip, part) in self.parts(offset, length) {
            let into = &mut bytes[part];
            match piece {
                Piece::Inline(data) => into.copy_from_slice(&data[skip as usize..][..into.len()]),
                Piece::Memory { memory, address, .. } => {
                    if !memory.read(address + skip, into) && memory.is_gone() {
                        return Err(Gone);
                    }
                }
            }
        }
        Ok(bytes)
    }

    pub fn write(&self, offset: u64, bytes: &[u8]) {
        for (piece, skip, part) in self.parts(offset, bytes.len()) {
            if let Piece::Memory { memory, address, .. } = piece {
                memory.write_in_order(address + skip, &bytes[part]);
            }
        }
    }

    /// Writes the word of an atomic, which is in one piece and must not be seen half changed.
    pub fn write_at_once(&self, word: &[u8; 8]) {
        if let [Piece::Memory { memory, address, .. }] = &self.0[..] {
            memory.write(*address, word);
        }
    }

    /// Copies all of `source` to `offset`.
    pub fn fill(&self, offset: u64, source: &Self) -> Result<(), Gone> {
        let length = source.length();
        for at in (0..length).step_by(CHUNK as usize) {
            self.write(offset + at, &source.read(at, CHUNK.min(length - at) as usize)?);
        }
        Ok(())
    }
}
