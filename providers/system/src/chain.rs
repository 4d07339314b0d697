//! The linked list in which a batch gathers, to be posted with one call.

#![allow(unsafe_code)]

use std::ptr;

use ibvrs_abi::verbs::*;
use ibvrs_bindings::Post;
use ibvrs_core::{Errno, Rejected, SendRequest, SpinGuard, SpinLock, WorkError};

/// A work request as C has it.
pub trait Request {
    /// Its fields `next`, `sg_list` and `num_sge`.
    fn links(&mut self) -> (&mut *mut Self, &mut *mut ibv_sge, &mut i32);
}

impl Request for ibv_send_wr {
    #[inline(always)]
    fn links(&mut self) -> (&mut *mut Self, &mut *mut ibv_sge, &mut i32) {
        (&mut self.next, &mut self.sg_list, &mut self.num_sge)
    }
}

impl Request for ibv_recv_wr {
    #[inline(always)]
    fn links(&mut self) -> (&mut *mut Self, &mut *mut ibv_sge, &mut i32) {
        (&mut self.next, &mut self.sg_list, &mut self.num_sge)
    }
}

/// The requests of one batch, with copies of all that they borrowed.
///
/// The vectors have room for a whole queue from the start, so they never move, and may point into
/// each other. Only as much of that room is ever touched as the longest batch takes.
#[derive(Debug)]
pub struct Chain<R> {
    requests: Vec<R>,
    sges: Vec<ibv_sge>,
    inline: Vec<u8>,
    depth: u32,
}

// SAFETY: the pointers are followed only by the thread that has just written them.
unsafe impl<R> Send for Chain<R> {}

impl<R: Request> Chain<R> {
    pub fn new(depth: u32, max_sge: u32, max_inline: u32) -> Self {
        let room = |each: u32| depth as usize * each as usize;
        Self {
            requests: Vec::with_capacity(room(1)),
            // Inline data takes an SGE here, even on a queue that has none.
            sges: Vec::with_capacity(room(max_sge.max(1))),
            inline: Vec::with_capacity(room(max_inline)),
            depth,
        }
    }

    /// Locks a chain, and empties it of the last batch.
    #[inline(always)]
    pub fn begin(chain: &SpinLock<Self>) -> SpinGuard<'_, Self> {
        let mut chain = chain.lock();
        chain.requests.clear();
        chain.sges.clear();
        chain.inline.clear();
        chain
    }

    pub fn requests(&self) -> &[R] {
        &self.requests
    }

    #[inline(always)]
    pub fn check_room(&self) -> Result<(), WorkError> {
        let full = self.requests.len() == self.depth as usize;
        if full { Err(WorkError::QueueFull(self.depth)) } else { Ok(()) }
    }

    /// Adds a request, whose `next` is NULL, with a copy of `sges`.
    ///
    /// # Safety
    ///
    /// There is [room](Self::check_room), and there are no more SGEs than the chain was made for.
    #[inline(always)]
    pub unsafe fn push(&mut self, mut request: R, sges: &[ibv_sge]) {
        let (_, list, count) = request.links();
        (*list, *count) = (self.sges.as_mut_ptr().wrapping_add(self.sges.len()), sges.len() as i32);
        // SAFETY: there is room, so the vector has capacity for that many more SGEs, which this writes.
        unsafe {
            ibvrs_core::copy_sges(sges, *list);
            self.sges.set_len(self.sges.len() + sges.len());
        }
        self.requests.push(request);
    }

    /// Copies the `length` bytes of an inline request, which the provider will not read until the
    /// batch is posted, and returns where they are now.
    ///
    /// # Safety
    ///
    /// The data is readable, and has that length, which is within what the chain was made for.
    /// There is [room](Self::check_room) for the request, which is pushed next.
    #[inline(always)]
    pub unsafe fn keep<Ah>(&mut self, request: &SendRequest<'_, Ah>, length: u32) -> ibv_sge {
        // SAFETY: the data is readable, and the vector has capacity for its `length` bytes, which this writes.
        unsafe {
            let copy = self.inline.as_mut_ptr().add(self.inline.len());
            request.copy_inline(copy);
            self.inline.set_len(self.inline.len() + length as usize);
            ibv_sge { addr: copy.expose_provenance() as u64, length, lkey: 0 }
        }
    }

    /// Links the requests, and posts them.
    ///
    /// # Safety
    ///
    /// `queue` is live, `post` is its provider's, and the requests are fit for it.
    #[inline(always)]
    pub unsafe fn post<Q>(&mut self, post: Post<Q, R>, queue: *mut Q) -> Result<(), Rejected> {
        let (first, count) = (self.requests.as_mut_ptr(), self.requests.len());
        if count == 0 {
            return Ok(());
        }
        let mut refused = ptr::null_mut();
        // SAFETY: the indices are in bounds, and `post` is the function of this live queue.
        let status = unsafe {
            (1..count).for_each(|at| *(*first.add(at - 1)).links().0 = first.add(at));
            post(queue, first, &raw mut refused)
        };
        if status == 0 { Ok(()) } else { Err(self.rejected(status, refused)) }
    }

    /// A provider that names no request has taken them all, and failed to tell the device.
    #[cold]
    fn rejected(&self, status: i32, refused: *const R) -> Rejected {
        let at = self.requests.iter().position(|request| ptr::eq(request, refused));
        let error = match ibvrs_core::errno_of_status(status) {
            Errno::ENOMEM if at.is_some() => WorkError::QueueFull(self.depth),
            errno => WorkError::Kernel(errno),
        };
        Rejected { accepted: at.unwrap_or(self.requests.len()), error }
    }
}
