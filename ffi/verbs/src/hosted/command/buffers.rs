//! The buffers in which a provider passes its private data.
//!
//! Each starts with room for the core's part, and goes on with the driver's. We lay out the core's
//! request ourselves, so of a command only the rest is read.

use std::{marker::PhantomData, slice};

use ibvrs_abi::kernel::write::{ib_uverbs_cmd_hdr, ib_uverbs_ex_cmd_hdr};
use ibvrs_uverbs::Udata;

/// NULL, or a buffer whose core part is a `T`.
#[repr(transparent)]
pub struct Buffer<T>(*mut u8, PhantomData<T>);

/// The size of such a buffer. Only C makes either, and passes them together.
#[repr(transparent)]
#[derive(Clone, Copy)]
pub struct Size<T>(usize, PhantomData<T>);

/// The core part of a classic command.
#[repr(C)]
pub struct Classic<T>(ib_uverbs_cmd_hdr, T);

/// The core part of an extended one.
#[repr(C)]
pub struct Extended<T>(ib_uverbs_cmd_hdr, ib_uverbs_ex_cmd_hdr, T);

impl<T> Size<T> {
    pub fn shrink_to(&mut self, length: usize) {
        self.0 = self.0.min(length);
    }
}

impl<T> Buffer<T> {
    /// The driver's part of a command.
    pub fn input<'a>(self, size: Size<T>) -> &'a [u8] {
        match size.0.checked_sub(size_of::<T>()).filter(|_| !self.0.is_null()) {
            // SAFETY: the buffer has that size, and lasts for the call that it was passed to.
            Some(length) => unsafe { slice::from_raw_parts(self.0.add(size_of::<T>()), length) },
            None => &[],
        }
    }

    /// The core's part of a reply, and the driver's.
    pub fn output<'a>(self, size: Size<T>) -> (&'a mut [u8], &'a mut [u8]) {
        if self.0.is_null() || size.0 < size_of::<T>() {
            return Default::default();
        }
        // SAFETY: as in `input`.
        unsafe { slice::from_raw_parts_mut(self.0, size.0) }.split_at_mut(size_of::<T>())
    }

    /// Private data for a command that has no reply.
    pub fn alone<'a>(self, size: Size<T>) -> Udata<'a> {
        Udata::bytes(self.input(size), &mut [], &mut [])
    }

    /// Private data for a command of which the provider builds no part.
    pub fn reply<'a>(self, size: Size<T>) -> Udata<'a> {
        let (core, driver) = self.output(size);
        Udata::bytes(&[], core, driver)
    }

    /// Private data for a command that is always a fixed struct, whose reply the provider gets whole.
    pub fn fixed<'a, R>(self, size: Size<T>, reply: Buffer<R>, room: Size<R>) -> Udata<'a> {
        let (core, driver) = reply.output(room);
        Udata::bytes(self.input(size), core, driver)
    }

    /// Private data for a command that may be a method, which has no core reply to read.
    pub fn either<'a, R>(self, size: Size<T>, reply: Buffer<R>, room: Size<R>) -> Udata<'a> {
        Udata::bytes(self.input(size), &mut [], reply.output(room).1)
    }
}
