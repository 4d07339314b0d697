//! shm0's own mappings and copies. Loom is told of each copy into a queue, and nobody sleeps.

#[path = "../../../providers/shm/src/os/mapping.rs"]
mod mapping;
#[path = "../../../providers/shm/src/os/memory.rs"]
mod memory;

// Being `std::os` as well, it has that module's contents too.
pub use real::os::*;

pub use self::{mapping::*, memory::*};
use crate::{model, sync::atomic::AtomicU32};

/// # Safety
///
/// As for the real one.
pub unsafe fn gather(from: &[Span], to: *mut u8) {
    model::writes(to.addr());
    // SAFETY: the caller's promise.
    unsafe { memory::gather(from, to) };
}

crate::shared_struct! {
    pub struct Doorbell {
        unused: AtomicU32,
    }

    pub struct Pulse {
        unused: AtomicU32,
    }
}

impl Doorbell {
    pub fn ring(&self) {}
}
