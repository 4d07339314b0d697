//! Moving bytes between the requester's and the responder's registered memory.
//!
//! Shared pages are reached through mappings of our own, with plain loads and stores. Cold pages are
//! never touched but by the kernel, in this process too: the program may have protected them, and that
//! must be an error and not a signal. Before each such copy we announce it, and then make sure that
//! the program still has the pages that it registered. Whoever unmaps them does the opposite.

#![allow(unsafe_code)]

use std::sync::atomic::{Ordering::*, fence};

use ibvrs_abi::verbs::*;
use ibvrs_core::Errno;
use ibvrs_shareable::{Notice, View};

use super::{Break, Data, Reason, Responder, Step, Wait, data::Buffer};
use crate::{
    context::Context,
    os::{self, Backoff, Direction, Span},
    shared::{Backing, PIECE, Segment},
};

const OURS_UNMAPPED: Reason = Reason::Local(
    IBV_WC_LOC_PROT_ERR,
    "the registered memory is no longer mapped with these rights",
);

/// The start of a buffer, as far as it is reached in one way.
#[derive(Clone, Copy)]
pub(super) enum Run {
    /// In this process.
    Mapped(Span),
    /// In the owner's.
    Cold(Span),
}

impl Run {
    #[inline(always)]
    fn span(self) -> Span {
        let (Self::Mapped(span) | Self::Cold(span)) = self;
        span
    }
}

impl Buffer<'_> {
    /// Fails with [`Break::Unmapped`], or with [`Reason::Unreachable`] if the owner's file cannot be mapped.
    #[inline(always)]
    pub(super) fn first_run(&self, owner: &Segment, view: Option<&View>) -> Step<Run> {
        let (Some(region), Span { address, length }) = (self.region, self.span) else {
            return Ok(Run::Mapped(self.span));
        };
        let (view, (backing, run)) =
            (view.ok_or(Reason::Unreachable)?, owner.backing(region, address));
        let length = length.min(run.end - address);
        match backing {
            Backing::Lost => Err(Break::Unmapped),
            Backing::Cold => Ok(Run::Cold(Span { address, length: length.min(PIECE as _) })),
            Backing::Shared => {
                let (window, start) = view.window(address).ok_or(Reason::Unreachable)?;
                let length = length.min(window.end - address);
                Ok(Run::Mapped(Span { address: start as usize + (address - window.start), length }))
            }
        }
    }

    /// Once a copy is announced: checks that its first `length` bytes are still the registered pages.
    fn confirm(
        &self,
        length: usize,
        (owner, view): (&Segment, &View),
        is_stopped: impl Fn() -> bool,
    ) -> Step<()> {
        let (notices, bytes) = (view.notices(), self.span.address..self.span.address + length);
        let notice = if notices.is_quiet() {
            Notice::Clear
        } else {
            notices.check(bytes.clone(), is_stopped)
        };
        match (notice, self.region.map(|region| owner.backing(region, bytes.start))) {
            (Notice::Wait, _) => Err(Break::Wait(Wait::Moment)),
            (_, Some((Backing::Lost, _))) => Err(Break::Unmapped),
            // An on-demand region follows its addresses.
            (Notice::Unmapped, _) if !self.is_on_demand() => Err(Break::Unmapped),
            (_, Some((Backing::Cold, run))) if run.end >= bytes.end => Ok(()),
            _ => Err(Break::Wait(Wait::Moment)),
        }
    }

    fn is_on_demand(&self) -> bool {
        self.access.contains(IBV_ACCESS_ON_DEMAND)
    }

    /// Counts a copy through the kernel, and tells the owner when sharing the region would pay.
    fn warm(&self, length: usize, owner: &Segment) {
        if self.region.is_some_and(|region| region.warm(length)) {
            owner.hot[self.region_index as usize % owner.hot.len()]
                .store(self.region_index + 1, Relaxed);
            owner.doorbell.ring();
        }
    }
}

/// The spans of a system call's local side. The kernel copies them in turn, and within one in any order,
/// so the last word is one by itself.
fn last_word_apart(address: usize, length: usize) -> [Span; 2] {
    let body = length.checked_sub(8).filter(|&body| body != 0).unwrap_or(length);
    [Span { address, length: body }, Span { address: address + body, length: length - body }]
}

impl Responder<'_> {
    /// Copies up to `most` of the request's next bytes, which `theirs` has too. Returns whether those
    /// were the last.
    #[inline]
    pub(super) fn copy(&mut self, direction: Direction, theirs: &Data<'_>, most: u32) -> Step {
        let mut bytes = self.next_bytes(most);
        self.check_privately(theirs, direction)?;
        while !bytes.is_empty() {
            let (ours, theirs) = (self.request.data.first_of(&bytes), theirs.first_of(&bytes));
            bytes.start += self.copy_run(direction, &ours, &theirs)? as u32;
            self.progress.done = bytes.start;
        }
        Ok(self.progress.done >= self.request.packet.length)
    }

    /// Copies the start of two buffers, and returns how much.
    #[inline]
    pub(super) fn copy_run(
        &self,
        direction: Direction,
        ours: &Buffer<'_>,
        theirs: &Buffer<'_>,
    ) -> Step<usize> {
        let (context, peer) = (self.request.context, self.request.peer);
        let near =
            ours.first_run(context.segment(), Some(&context.view)).map_err(blame_ourselves)?;
        let far = theirs.first_run(&peer.segment, peer.view.as_deref())?;
        let length = near.span().length.min(far.span().length);
        let (Run::Mapped(near), Run::Mapped(far)) = (near, far) else {
            return self.copy_through_kernel(direction, (ours, near), (theirs, far), length);
        };
        let (from, to) = if direction == Direction::ToPeer { (near, far) } else { (far, near) };
        // SAFETY: both are mapped for good, and were checked for this access in the lane that we hold.
        unsafe { self.access.guard.copy(from.address as _, to.address as _, length) }?;
        Ok(length)
    }

    #[inline(never)]
    fn copy_through_kernel(
        &self,
        direction: Direction,
        (ours, near): (&Buffer<'_>, Run),
        (theirs, far): (&Buffer<'_>, Run),
        length: usize,
    ) -> Step<usize> {
        let (context, peer) = (self.request.context, self.request.peer);
        let (local, remote) =
            (last_word_apart(near.span().address, length), Span { length, ..far.span() });
        let source = if direction == Direction::ToPeer { local } else { [remote; 2] };
        let _announced = match (direction, far) {
            (Direction::ToPeer, Run::Cold(_)) => self.exclude_atomics(theirs, length)?,
            _ => None,
        };
        let copying = self.request.poster.copying.enter_unfenced();
        let copied = self.access.copying(source, |source| -> Step<_> {
            if let Run::Cold(_) = near {
                ours.confirm(length, (context.segment(), &context.view), || false)
                    .map_err(blame_ourselves)?;
            }
            let owner = match (far, &peer.view) {
                (Run::Cold(_), Some(view)) => theirs
                    .confirm(length, (&peer.segment, view), || peer.is_stopped())
                    .map(|()| &peer.segment)?,
                _ => context.segment(),
            };
            let (local, remote) = match direction {
                Direction::ToPeer => (source, &raw const remote),
                Direction::FromPeer => (&raw const local, source.cast()),
            };
            // SAFETY: both ranges were checked for this access, and are the pages that were registered.
            Ok(unsafe { self.access.guard.process_vm(&owner.liveness, direction, local, remote) }?)
        })?;
        drop(copying);
        for (buffer, run, owner) in [(ours, near, context.segment()), (theirs, far, &peer.segment)]
        {
            if let Run::Cold(_) = run {
                buffer.warm(length, owner);
            }
        }
        if let Ok(length @ 1..) = copied {
            return Ok(length);
        }
        self.access.guard.check()?;
        match self.partial {
            _ if !peer.is_alive() => Err(Reason::PeerGone.into()),
            None => Err(Reason::Unreachable.into()),
            Some(_) => {
                self.access.guard.forgo()?;
                copy_own_run(context, direction, Span { length, ..near.span() }, theirs)
            }
        }
    }
}

fn blame_ourselves(cause: Break) -> Break {
    if let Break::Unmapped = cause { OURS_UNMAPPED.into() } else { cause }
}

/// Copies between memory of this library's, which has the message from the byte `start` on, and
/// registered memory of this process, which plays the peer. The caller is [using its
/// keys](os::Poster::using_keys), and `registered` has all the bytes.
///
/// # Safety
///
/// `plain` may be read, or with [`Direction::FromPeer`] written.
pub unsafe fn copy_own(
    context: &Context,
    direction: Direction,
    (mut plain, start): (Span, u32),
    registered: &Data<'_>,
) -> Result<(), Reason> {
    let (mut bytes, mut backoff) = (start..start + plain.length as u32, Backoff::default());
    while !bytes.is_empty() {
        match copy_own_run(context, direction, plain, &registered.first_of(&bytes)) {
            Ok(length) => {
                plain = Span { address: plain.address + length, length: plain.length - length };
                bytes.start += length as u32;
            }
            Err(Break::Wait(_)) => backoff.pause(),
            Err(_) => return Err(OURS_UNMAPPED),
        }
    }
    Ok(())
}

/// As an adapter does, this reaches pages that the program has protected since it registered them.
fn copy_own_run(
    context: &Context,
    direction: Direction,
    plain: Span,
    buffer: &Buffer<'_>,
) -> Step<usize> {
    let run = buffer.first_run(context.segment(), Some(&context.view))?;
    let (address, length) = (run.span().address, run.span().length.min(plain.length));
    if let Run::Mapped(_) = run {
        let (from, to) = if direction == Direction::ToPeer {
            (plain.address, address)
        } else {
            (address, plain.address)
        };
        for (from, to) in last_word_apart(from, length).into_iter().zip(last_word_apart(to, length))
        {
            fence(Release);
            // SAFETY: one range is the caller's, and the other is mapped for good and registered for this.
            unsafe { (from.address as *const u8).copy_to(to.address as *mut u8, to.length) };
        }
        return Ok(length);
    }
    let announced = |copy: &dyn Fn() -> Result<usize, Errno>| -> Step<_> {
        let _copying = context.posters.current().copying.enter();
        buffer.confirm(length, (context.segment(), &context.view), || false)?;
        Ok(copy().ok().filter(|&length| length != 0))
    };
    let (local, remote) = (last_word_apart(plain.address, length), Span { address, length });
    buffer.warm(length, context.segment());
    // SAFETY: one range is the caller's, and the other is the pages that were registered for this.
    let copy = || unsafe { os::process_vm(os::thread_id(), direction, &local, &remote) };
    if let Some(length) = announced(&copy)? {
        return Ok(length);
    }
    // An on-demand region has only the rights that its pages have now.
    let writes = direction == Direction::ToPeer;
    if buffer.is_on_demand() && ibvrs_shareable::populate(address, length, writes).is_err() {
        return Err(Break::Unmapped);
    }
    // SAFETY: the same.
    let force = || announced(&|| unsafe { os::force(direction, local[0], address) });
    context.endpoint.keeper().run(force)?.ok_or(Break::Unmapped)
}
