//! The settings that a program has given its mappings, which a new mapping in their place lacks.

#![allow(unsafe_code)]

use std::{ffi::c_int, iter, ops::Range};

use crate::{
    os::{self, Maps, Result, address_of, syscall},
    ranges::RangeMap,
};

/// Each advice that a program relies on: what gives it, what takes it back, and its name in `smaps`.
const KINDS: [(c_int, c_int, &str); 5] = [
    (libc::MADV_DONTFORK, libc::MADV_DOFORK, "dc"),
    (libc::MADV_WIPEONFORK, libc::MADV_KEEPONFORK, "wf"),
    (libc::MADV_DONTDUMP, libc::MADV_DODUMP, "dd"),
    (libc::MADV_HUGEPAGE, libc::MADV_NOHUGEPAGE, "hg"),
    (libc::MADV_MERGEABLE, libc::MADV_UNMERGEABLE, "mg"),
];

/// The kernel shows advice only in `smaps`, which is slow. So that is read once, and the hooks keep
/// this record up to date.
#[derive(Default)]
pub struct Advice {
    given: [RangeMap<()>; KINDS.len()],
    /// Protection keys.
    keys: RangeMap<usize>,
    is_complete: bool,
}

impl Advice {
    pub fn is_recorded(advice: c_int) -> bool {
        KINDS.iter().any(|&(give, take_back, _)| advice == give || advice == take_back)
    }

    pub fn record(&mut self, pages: &Range<usize>, advice: c_int) {
        for (&(give, take_back, _), given) in iter::zip(&KINDS, &mut self.given) {
            if advice == give {
                given.set(pages, ());
            } else if advice == take_back {
                given.clear(pages);
            }
        }
    }

    pub fn record_key(&mut self, pages: &Range<usize>, key: usize) {
        if key == 0 { self.keys.clear(pages) } else { self.keys.set(pages, key) }
    }

    pub fn unmapped(&mut self, pages: &Range<usize>) {
        self.given.iter_mut().for_each(|given| given.clear(pages));
        self.keys.clear(pages);
    }

    pub fn moved(&mut self, from: &Range<usize>, to: usize) {
        let distance = to.wrapping_sub(from.start);
        self.given.iter_mut().for_each(|given| given.shift(from, distance, |()| ()));
        self.keys.shift(from, distance, |key| key);
    }

    /// Gives `to` the advice of the page at `from`, as growing a mapping does.
    pub fn extend(&mut self, from: usize, to: &Range<usize>) {
        let having = self.given.iter_mut().filter(|given| given.overlaps(&(from..from + 1)));
        having.for_each(|given| given.set(to, ()));
    }

    /// Like [`extend`](Self::extend), but tells the kernel and not the record.
    pub fn repeat(&self, from: usize, to: &Range<usize>) {
        let having = iter::zip(KINDS, &self.given).filter(|it| it.1.overlaps(&(from..from + 1)));
        having.for_each(|((advice, ..), _)| _ = os::advise(to, advice));
    }

    pub fn overlaps(&self, pages: &Range<usize>) -> bool {
        self.given.iter().any(|given| given.overlaps(pages)) || self.keys.overlaps(pages)
    }

    /// The parts of `pages` that have this advice.
    pub fn parts(&self, pages: &Range<usize>, advice: c_int) -> impl Iterator<Item = Range<usize>> {
        let given = iter::zip(&KINDS, &self.given).filter(move |(kind, _)| kind.0 == advice);
        given.flat_map(|(_, given)| given.within(pages)).map(|(part, ())| part)
    }

    /// Whether these pages of one mapping are known to have no advice, key or NUMA policy.
    pub fn is_plain(&mut self, pages: &Range<usize>) -> bool {
        self.is_complete = self.is_complete || self.read_earlier_advice().is_ok();
        self.is_complete && !self.overlaps(pages) && Policy::of(pages.start).is_none()
    }

    fn read_earlier_advice(&mut self) -> Result<()> {
        // We keep our own mappings from children, which is not the program's advice.
        Maps::for_each_private_flag(|pages, flag, key| {
            if let Some(&(advice, ..)) = KINDS.iter().find(|kind| kind.2 == flag) {
                self.record(pages, advice);
            }
            self.record_key(pages, key);
        })
    }

    /// Gives a new mapping what is recorded for its addresses, as far as the kernel allows.
    pub fn replay(&self, pages: &Range<usize>, protection: c_int) {
        for (advice, ..) in KINDS {
            self.parts(pages, advice).for_each(|it| _ = os::advise(&it, advice));
        }
        for (part, key) in self.keys.within(pages) {
            let arguments = [part.start, part.len(), protection as usize, key];
            // SAFETY: the pages get the rights that the program gave them.
            let _ = unsafe { syscall(libc::SYS_pkey_mprotect, arguments) };
        }
    }
}

/// The settings of one mapping that the kernel tells cheaply.
pub struct Placement {
    is_locked: bool,
    policy: Option<Policy>,
}

impl Placement {
    pub fn of(pages: &Range<usize>) -> Self {
        Self { is_locked: os::is_locked(pages), policy: Policy::of(pages.start) }
    }

    /// As far as the kernel allows.
    pub fn apply(&self, pages: &Range<usize>) {
        const MPOL_MF_MOVE: usize = 1 << 1;

        let (start, length) = (pages.start, pages.len());
        // SAFETY: neither call changes a byte, and the mask has that many bits.
        unsafe {
            if let Some(Policy { mode, nodes }) = &self.policy {
                let (mode, nodes) = (*mode as usize, address_of(nodes));
                let _ = syscall(libc::SYS_mbind, [start, length, mode, nodes, NODES, MPOL_MF_MOVE]);
            }
            if self.is_locked {
                let _ = syscall(libc::SYS_mlock, [start, length]);
            }
        }
    }
}

const NODES: usize = 1024;

struct Policy {
    mode: c_int,
    nodes: [u64; NODES / 64],
}

impl Policy {
    /// What `mbind` has set.
    fn of(address: usize) -> Option<Self> {
        const MPOL_F_ADDR: usize = 1 << 1;

        let mut policy = Self { mode: 0, nodes: [0; _] };
        let (mode, nodes) = (address_of(&raw mut policy.mode), address_of(&raw mut policy.nodes));
        // SAFETY: the kernel fills the mode, and a mask of that many bits.
        unsafe { syscall(libc::SYS_get_mempolicy, [mode, nodes, NODES, address, MPOL_F_ADDR]) }
            .ok()?;
        Some(policy).filter(|policy| policy.mode != 0)
    }
}
