//! Ordering memory against an adapter, and writing to its registers.
//!
//! Rust's fences order this processor against others. An adapter is outside their domain on aarch64, and on
//! x86-64 its write-combining pages are outside the ordinary rules. No emulator can show a mistake here, so
//! `tests/bench/barriers` checks the machine code of both targets.

#![allow(unsafe_code)]

use std::{
    arch::asm,
    ptr::NonNull,
    sync::atomic::{AtomicU32, AtomicU64, Ordering::*},
};

macro_rules! barrier {
    (x86_64: $x86_64:literal, aarch64: $aarch64:literal) => {
        // SAFETY: it changes no register and no byte. The compiler moves no access across it.
        unsafe {
            #[cfg(target_arch = "x86_64")]
            asm!($x86_64, options(nostack, preserves_flags));
            #[cfg(target_arch = "aarch64")]
            asm!($aarch64, options(nostack, preserves_flags));
        }
    };
}

/// Goes between writing an entry to host memory and the store that tells the adapter of it.
///
/// Without it the adapter could see the new count, and then read the entry's old bytes. x86-64 keeps
/// stores to ordinary and uncached memory in order, so there only the compiler needs telling.
#[inline(always)]
pub fn before_publishing() {
    barrier!(x86_64: "", aarch64: "dmb oshst");
}

/// Goes between seeing that a completion is ours and reading its other fields or its message.
///
/// Those loads do not depend on the first one's value, so the processor could otherwise have made them
/// already, before the adapter's writes arrived.
#[inline(always)]
pub fn after_ownership() {
    barrier!(x86_64: "lfence", aarch64: "dmb oshld");
}

/// Orders stores to write-combining pages against all others, and sends them on their way.
///
/// Before such stores, it keeps them from overtaking what they announce, such as a doorbell record or the
/// data. After them, it keeps them from waiting in the processor's buffer, and from being overtaken there
/// by the doorbell or by the next holder of the lock on another processor.
#[inline(always)]
pub fn flush() {
    barrier!(x86_64: "sfence", aarch64: "dsb st");
}

/// The [`flush`] that comes before write-combining stores, where a lock may have been taken since the last
/// store that they must follow. On x86-64 that lock's atomic instruction has done the same already.
#[inline(always)]
pub fn flush_unless_locked(has_locked: bool) {
    if !(cfg!(target_arch = "x86_64") && has_locked) {
        flush();
    }
}

/// Writes a register of 64 bits, which the adapter must get in one piece.
///
/// # Safety
///
/// It is aligned and mapped.
#[inline(always)]
pub unsafe fn write_u64(register: NonNull<u8>, bytes: [u8; 8]) {
    // SAFETY: by this function's contract. A volatile store is neither split, merged nor left out.
    unsafe {
        register.cast::<AtomicU64>().as_ref().as_ptr().write_volatile(u64::from_ne_bytes(bytes))
    }
}

/// Writes a register of 32 bits, or a doorbell record, after all earlier loads. The adapter may then
/// overwrite what those have read.
///
/// # Safety
///
/// It is aligned and mapped.
#[inline(always)]
pub unsafe fn write_u32(register: NonNull<u8>, bytes: [u8; 4]) {
    // SAFETY: by this function's contract.
    unsafe { register.cast::<AtomicU32>().as_ref().store(u32::from_ne_bytes(bytes), Release) }
}

/// Copies 64 bytes to a write-combining page, so that they leave the processor as one write.
///
/// `memcpy` would not do: it may store a byte twice or go backwards, and an adapter acts on a register's
/// first bytes.
///
/// # Safety
///
/// Both are mapped, and aligned to 64 bytes.
#[inline(always)]
pub unsafe fn write_block(to: NonNull<u8>, from: NonNull<u8>) {
    // SAFETY: by this function's contract. The loads all come first, so that nothing can evict the
    // buffer between the stores.
    #[cfg(target_arch = "x86_64")]
    unsafe {
        asm!(
            "movaps {a}, [{from}]", "movaps {b}, [{from} + 16]", "movaps {c}, [{from} + 32]", "movaps {d}, [{from} + 48]",
            "movaps [{to}], {a}", "movaps [{to} + 16], {b}", "movaps [{to} + 32], {c}", "movaps [{to} + 48], {d}",
            from = in(reg) from.as_ptr(), to = in(reg) to.as_ptr(),
            a = out(xmm_reg) _, b = out(xmm_reg) _, c = out(xmm_reg) _, d = out(xmm_reg) _,
            options(nostack, preserves_flags),
        );
    }
    // SAFETY: likewise. Some cores combine reliably only what one instruction stores.
    #[cfg(target_arch = "aarch64")]
    unsafe {
        asm!(
            "ld4 {{v0.2d-v3.2d}}, [{from}]", "st4 {{v0.2d-v3.2d}}, [{to}]",
            from = in(reg) from.as_ptr(), to = in(reg) to.as_ptr(),
            out("v0") _, out("v1") _, out("v2") _, out("v3") _,
            options(nostack, preserves_flags),
        );
    }
}

/// Copies a message of a few bytes. A call of `memcpy` would make its caller save registers on every path.
///
/// # Safety
///
/// As for [`std::ptr::copy_nonoverlapping`].
#[inline(always)]
pub unsafe fn copy_short(from: *const u8, to: *mut u8, length: usize) {
    #[inline(always)]
    unsafe fn copy<T>(from: *const u8, to: *mut u8, at: usize) {
        // SAFETY: the callers stay within the length.
        unsafe { to.add(at).cast::<T>().write_unaligned(from.add(at).cast::<T>().read_unaligned()) }
    }

    // SAFETY: each piece lies within the length. The last may overlap the one before it.
    unsafe {
        match length {
            16.. => {
                [0, length - 16].into_iter().for_each(|at| copy::<u128>(from, to, at));
                let mut at = 16;
                while at < length - 16 {
                    // This keeps the loop from being turned into that call.
                    std::hint::black_box(());
                    copy::<u128>(from, to, at);
                    at += 16;
                }
            }
            8.. => [0, length - 8].into_iter().for_each(|at| copy::<u64>(from, to, at)),
            4.. => [0, length - 4].into_iter().for_each(|at| copy::<u32>(from, to, at)),
            1.. => [0, length / 2, length - 1].into_iter().for_each(|at| copy::<u8>(from, to, at)),
            0 => {}
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_short_copy_touches_exactly_its_bytes() {
        let source: [u8; 100] = std::array::from_fn(|at| at as u8 + 1);
        for length in 0..98 {
            let mut target = [0; 100];
            // SAFETY: both have room.
            unsafe { copy_short(source.as_ptr(), target.as_mut_ptr().add(1), length) };
            assert_eq!(target[1..=length], source[..length]);
            assert!(target[0] == 0 && target[length + 1..].iter().all(|&byte| byte == 0));
        }
    }
}
