//! What a parent domain adds to a PD.

#![allow(unsafe_code)]

use std::{any::Any, fmt::Debug, ptr::NonNull, sync::Arc};

use crate::Result;

/// What a provider keeps for a thread domain.
pub type ThreadDomain = Arc<dyn Any + Send + Sync>;

/// The queues that are made in a parent domain share this, and so keep it busy.
#[derive(Debug)]
pub struct ParentDomain {
    /// With one, they take no lock.
    pub thread: Option<ThreadDomain>,
    /// It is asked first for the memory of their rings.
    pub allocator: Option<Box<dyn Allocator>>,
}

/// The program's own source of memory. `kind` says what that is for, in the provider's numbers.
///
/// # Safety
///
/// The memory has the size and the alignment, and is the caller's alone until it is freed.
pub unsafe trait Allocator: Debug + Send + Sync {
    /// There is none if the program leaves it to the provider.
    fn alloc(&self, size: usize, alignment: usize, kind: u64) -> Result<Option<NonNull<u8>>>;

    /// # Safety
    ///
    /// The memory has come from here, and is not used again.
    unsafe fn free(&self, memory: NonNull<u8>, kind: u64);
}
