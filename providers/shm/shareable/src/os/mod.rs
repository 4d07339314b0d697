//! The kernel's interfaces, in a form that is fit for use inside `malloc`.
//!
//! Apart from starting a [`Worker`], nothing here allocates, sets `errno`, is a cancellation point, or passes
//! through the C library, where our own hooks and UCX's would take it for an act of the program's.

#![allow(unsafe_code)]

mod child;
mod descriptor;
mod lock;
mod mapping;
mod maps;
mod slab;
pub mod threads;
pub mod userfault;
mod worker;

use std::{ffi::c_long, ops::Range};

use ibvrs_core::{Errno, errno_of};

pub use self::{
    child::{run_unstoppable, with_spare_descriptor},
    descriptor::Descriptor,
    lock::{Guard, Lock},
    mapping::{Mapping, READ_WRITE, advise, fault_in, is_locked, pointer},
    maps::{Maps, Vma},
    slab::Slab,
    worker::Worker,
};

pub type Result<T, E = Errno> = std::result::Result<T, E>;

/// Reads this process's memory without risking a fault. Unlike `/proc/self/mem`, that is open to a process
/// that is not dumpable.
pub fn read_memory(address: usize, into: &mut [u8]) -> Result<usize> {
    let ranges = [into.as_mut_ptr().expose_provenance(), address].map(|start| [start, into.len()]);
    let [local, remote] = ranges.each_ref().map(|iovec| iovec.as_ptr().expose_provenance());
    // SAFETY: each pair is an `iovec`, and the one that is written is the buffer.
    unsafe {
        let thread = syscall(libc::SYS_gettid, [])?;
        syscall(libc::SYS_process_vm_readv, [thread, local, 1, remote, 1])
    }
}

/// Makes a system call. The arguments that are left out are 0.
///
/// # Safety
///
/// The call's own conditions hold.
pub unsafe fn syscall<const N: usize>(number: c_long, arguments: [usize; N]) -> Result<usize> {
    let [a, b, c, d, e, f] = std::array::from_fn(|at| arguments.get(at).copied().unwrap_or(0));
    let status: isize;
    #[cfg(target_arch = "x86_64")]
    // SAFETY: these are the kernel's registers, and the caller answers for the effects.
    unsafe {
        std::arch::asm!(crate::own_system_call!(), inlateout("rax") number as isize => status, in("rdi") a,
            in("rsi") b, in("rdx") c, in("r10") d, in("r8") e, in("r9") f, lateout("rcx") _,
            lateout("r11") _, options(nostack));
    }
    #[cfg(target_arch = "aarch64")]
    // SAFETY: these are the kernel's registers, and the caller answers for the effects.
    unsafe {
        std::arch::asm!(crate::own_system_call!(), in("x8") number, inlateout("x0") a as isize => status, in("x1") b,
            in("x2") c, in("x3") d, in("x4") e, in("x5") f, options(nostack));
    }
    match status {
        -4095..0 => Err(errno_of(-status as i32)),
        _ => Ok(status as usize),
    }
}

/// The address of a value that the kernel is to read or fill.
pub fn address_of<T: ?Sized>(value: *const T) -> usize {
    value.cast::<u8>().expose_provenance()
}

/// The size of the base pages.
#[inline]
pub fn page_size() -> usize {
    if cfg!(target_arch = "x86_64") {
        return 4096;
    }
    // SAFETY: it only reads a constant of the process.
    unsafe { libc::getauxval(libc::AT_PAGESZ) as usize }
}

/// The pages that hold any of these bytes.
pub fn pages_touching(start: usize, length: usize) -> Range<usize> {
    let mask = page_size() - 1;
    start & !mask..start.saturating_add(length).saturating_add(mask) & !mask
}

/// The pages that lie wholly inside these bytes.
pub fn pages_inside(bytes: &Range<usize>) -> Range<usize> {
    let mask = page_size() - 1;
    bytes.start.saturating_add(mask) & !mask..bytes.end & !mask
}

/// The soft value of a resource limit, if there is one.
pub fn limit(resource: u32) -> Option<u64> {
    let mut limits = [u64::MAX; 2];
    let arguments = [0, resource as usize, 0, address_of(&raw mut limits)];
    // SAFETY: the kernel fills two words.
    let _ = unsafe { syscall(libc::SYS_prlimit64, arguments) };
    Some(limits[0]).filter(|&limit| limit != u64::MAX)
}
