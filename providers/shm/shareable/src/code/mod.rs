//! Looking through the program's code for system calls that the hooks would miss.
//!
//! Shared pages are not the private ones that the program takes them for, and only a hook can hide that
//! from `mremap`, `madvise` and `clone`. So nothing is shared unasked in a program that could make one of
//! those with an instruction of its own, as Go, rustix and the sanitizers do.

#[cfg(any(test, target_arch = "aarch64"))]
mod aarch64;
mod segments;
#[cfg(target_arch = "x86_64")]
mod x86_64;

use std::{ffi::c_long, ops::Range};

#[cfg(target_arch = "aarch64")]
use self::aarch64 as processor;
#[cfg(target_arch = "x86_64")]
use self::x86_64 as processor;
use crate::{
    hooks,
    os::{self, Maps, Vma},
    ranges::RangeMap,
};

/// The text of a system call instruction of the library's own, for `asm!`. The instruction before it
/// does nothing, and tells the search to pass over it.
#[cfg(target_arch = "x86_64")]
#[macro_export]
macro_rules! own_system_call {
    () => {
        "nop dword ptr [rax + 0x69627672]\nsyscall"
    };
}

/// The text of a system call instruction of the library's own, for `asm!`. The instruction before it
/// does nothing, and tells the search to pass over it.
#[cfg(target_arch = "aarch64")]
#[macro_export]
macro_rules! own_system_call {
    () => {
        "movz xzr, 0x6962\nsvc 0"
    };
}

/// More code than this takes too long to read inside a verb, so it counts as unsafe.
const MOST_CODE: usize = 64 << 20;
/// The same for code that has no file, which must be read anew each time. Hooks need a few pages.
const MOST_GENERATED_CODE: usize = 256 << 10;
const CHUNK: usize = 16 << 10;
/// How much of the code before an instruction the processors' searches look at.
const CONTEXT: usize = 192;

/// Whether a call with this number does the same to shared pages as to private ones, and replaces none.
fn is_harmless(number: c_long) -> bool {
    #[cfg(target_arch = "x86_64")]
    if number == libc::SYS_fork {
        return false;
    }
    !matches!(
        number,
        libc::SYS_mmap
            | libc::SYS_munmap
            | libc::SYS_mremap
            | libc::SYS_madvise
            | libc::SYS_process_madvise
            | libc::SYS_mprotect
            | libc::SYS_pkey_mprotect
            | libc::SYS_brk
            | libc::SYS_clone
            | libc::SYS_clone3
    )
}

/// The search must allocate nothing, and the decoder builds its tables on first use.
pub fn prepare() {
    #[cfg(target_arch = "x86_64")]
    processor::prepare();
}

/// Whether any code that is mapped now may bypass the hooks. `harmless` remembers the files that need
/// not be read again, by their identity.
pub fn has_inline_calls(maps: &Maps, harmless: &mut RangeMap<[u64; 2]>) -> os::Result<bool> {
    let hooked = hooks::addresses_of_the_system().map(|address| maps.at(address));
    let is_hooked = |vma: &Vma| {
        (hooked.iter().flatten())
            .any(|it| it.range == vma.range || it.has_file() && it.identity == vma.identity)
    };
    let (mut in_files, mut generated) = (0, 0);
    for vma in maps.executable().filter(|vma| !is_hooked(vma)) {
        let is_fixed = vma.has_file() && vma.protection & libc::PROT_WRITE == 0;
        if is_fixed && harmless.all(&vma.range, |identity| identity == vma.identity) {
            continue;
        }
        *(if is_fixed { &mut in_files } else { &mut generated }) += vma.range.len();
        let code = if is_fixed { segments::code_in(&vma, maps) } else { vma.range.clone() };
        if in_files > MOST_CODE || generated > MOST_GENERATED_CODE || search(&code)? {
            return Ok(true);
        }
        if is_fixed {
            harmless.reserve()?;
            harmless.set(&vma.range, vma.identity);
        }
    }
    Ok(false)
}

/// The kernel does the reading, since another thread may unload the code meanwhile.
fn search(code: &Range<usize>) -> os::Result<bool> {
    // An instruction may straddle two chunks.
    let mut buffer = [0; CONTEXT + CHUNK + 4];
    for start in code.clone().step_by(CHUNK) {
        let context = CONTEXT.min(start - code.start);
        let wanted = context + (CHUNK + 4).min(code.end - start);
        let length = os::read_memory(start - context, &mut buffer[..wanted])?;
        let mut numbers = processor::system_calls(&buffer[..length], context);
        if numbers.any(|number| !number.is_some_and(is_harmless)) {
            return Ok(true);
        }
    }
    Ok(false)
}
