//! The part of a peer's memory that can be mapped: a file in which a page's offset is its address.

use std::{fs::File, sync::OnceLock};

use super::{Area, Span};
use crate::limits::MAX_MESSAGE;

/// A window starts at a multiple of this and is twice as long, so any message fits in one.
const STEP: usize = MAX_MESSAGE as usize;

/// With its start. One that could not be mapped is not tried again.
type Window = OnceLock<(usize, Option<Area>)>;

/// Windows on the file, mapped on first use and kept. They take address space, and no memory.
pub struct View {
    file: File,
    /// A hash table.
    windows: Box<[Window; 64]>,
}

impl View {
    pub fn new(file: File) -> Self {
        Self { file, windows: Box::new([const { OnceLock::new() }; 64]) }
    }

    /// Where a span of the peer's, of at most a message's length, is in this process.
    #[inline(always)]
    pub fn find(&self, span: Span) -> Option<Span> {
        let (step, offset) = (span.address / STEP, span.address % STEP);
        let window = match self.windows[step % 64].get() {
            Some((start, window)) if *start == step => window.as_ref()?,
            _ => self.probe(step)?,
        };
        Some(Span::of(window.start().wrapping_add(offset), span.length))
    }

    #[inline(never)]
    fn probe(&self, step: usize) -> Option<&Area> {
        let map = || (step, self.map(step));
        let mut windows = (step..step + 64).map(|at| self.windows[at % 64].get_or_init(map));
        windows.find(|window| window.0 == step)?.1.as_ref()
    }

    #[cold]
    fn map(&self, step: usize) -> Option<Area> {
        let window = Area::map(&self.file, (step * STEP) as u64, 2 * STEP).ok();
        window.filter(|window| window.keep_from_children().is_ok())
    }
}
