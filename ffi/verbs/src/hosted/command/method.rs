//! The attributes that a provider adds to a method, and methods that are all its own.

use std::{ffi::c_int, ptr::NonNull, slice};

use ibvrs_abi::{kernel::ioctl::ib_uverbs_attr, private::*, verbs::ibv_context};
use ibvrs_core::{Errno, Error};
use ibvrs_uverbs::{Encoding, Udata};
use smallvec::SmallVec;

use super::ask;
use crate::args::{Handle, Live};

/// NULL, or the first of a provider's linked blocks of attributes.
#[repr(transparent)]
#[derive(Clone, Copy, Debug, Default)]
pub struct Chain(Option<NonNull<ibv_command_buffer>>);

impl Chain {
    fn blocks(self) -> impl Iterator<Item = Live<ibv_command_buffer>> {
        // SAFETY: only C makes a chain that is not empty, and it lasts for the call.
        let first = self.0.map(|block| unsafe { Live::at(block) });
        std::iter::successors(first, |&block| follow!(block.next).optional())
    }

    fn flags(self) -> ibv_command_buffer_flags {
        self.blocks().map(|block| get!(block.flags)).collect()
    }

    /// Each block's attributes, which follow its header.
    fn parts<'a>(self) -> impl Iterator<Item = &'a mut [ib_uverbs_attr]> {
        // SAFETY: they are set up to `next_attr`, and the callers hold one part at a time.
        self.blocks().map(|block| unsafe {
            let first = block.as_ptr().add(1).cast::<ib_uverbs_attr>();
            slice::from_raw_parts_mut(first, get!(block.next_attr).offset_from_unsigned(first))
        })
    }

    /// Lends `command` all the attributes in one piece. The provider gets them back as the kernel
    /// left them, since firmware explains a refusal in an output.
    fn lend<T>(
        self,
        command: impl FnOnce(&mut [ib_uverbs_attr]) -> Result<T, Errno>,
    ) -> Result<T, Errno> {
        // The provider met a buffer that no attribute can describe.
        if self.flags().contains(BUFFER_ERROR) {
            return Err(Errno::EINVAL);
        }
        let mut all = SmallVec::<[_; 32]>::new();
        self.parts().for_each(|part| all.extend_from_slice(part));
        let outcome = command(&mut all);
        self.parts().flatten().zip(all).for_each(|(place, attribute)| *place = attribute);
        outcome
    }

    /// Runs `command` with the attributes added to `udata`.
    pub(super) fn with<T>(
        self,
        udata: Udata<'_>,
        command: impl FnOnce(Udata<'_>) -> Result<T, Errno>,
    ) -> Result<T, Errno> {
        let udata = udata
            .needing(self.flags().contains(FALLBACK_REQUIRE_EX), Encoding::Extended)
            .needing(self.flags().contains(FALLBACK_IOCTL_ONLY), Encoding::Native);
        // SAFETY: the provider lends the kernel what its attributes point to.
        self.lend(|all| command(unsafe { udata.with_attributes(all) }))
    }

    /// Runs `command` with the attributes and no other private data.
    pub(super) fn alone<T>(
        self,
        command: impl FnOnce(Udata<'_>) -> Result<T, Errno>,
    ) -> Result<T, Errno> {
        self.with(Udata::default(), command)
    }
}

/// How much room a provider gives a block that has `own` attributes and links to `chain`.
pub extern "C" fn __ioctl_final_num_attrs(own: u32, chain: Chain) -> u32 {
    chain.parts().fold(own, |count, part| count + part.len() as u32)
}

pub extern "C" fn execute_ioctl(context: Handle<ibv_context>, chain: Chain) -> c_int {
    call!(execute_ioctl(context, chain)).or_errno(|| {
        let first = chain.blocks().next().ok_or(Error::invalid("the method is NULL"))?;
        let (object, method) = (get!(first.hdr.object_id), get!(first.hdr.method_id));
        ask(context.get()?, |uverbs| {
            // SAFETY: the provider lends the kernel what its attributes point to.
            chain.lend(|all| unsafe { uverbs.driver_method(object, method, all) })
        })
    })
}
