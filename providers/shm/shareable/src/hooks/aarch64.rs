//! The hooks' machine code on aarch64.
//!
//! A site is an `svc`. It is replaced by a `b`, which the architecture allows while other threads run it.

use std::{
    arch::{asm, naked_asm},
    ffi::c_long,
};

use super::calls::{Call, Resume, intercept};
use crate::os::pointer;

pub const STUB_SIZE: usize = 64;
/// Less than a branch's 128 MiB by more than the size of the C library.
pub const REACH: usize = 96 << 20;

const SVC: u32 = 0xd400_0001;
const B: u32 = 0x1400_0000;

fn instructions(code: &[u8]) -> impl Iterator<Item = u32> {
    code.as_chunks().0.iter().map(|&bytes| u32::from_le_bytes(bytes))
}

fn branch(from: usize, to: usize) -> u32 {
    B | (to.wrapping_sub(from) >> 2) as u32 & 0x03ff_ffff
}

/// Where `code` makes any system call. The hook passes over those that are not its own.
pub fn sites(code: &[u8], _number: Option<c_long>) -> impl Iterator<Item = usize> {
    instructions(code).enumerate().filter(|it| it.1 == SVC).map(|it| 4 * it.0)
}

/// Whether another library has overwritten the entry with a jump to its own version: a `b`, or a `br`
/// after the moves that build its address.
pub fn starts_with_jump(code: &[u8]) -> bool {
    instructions(code).next().is_some_and(|first| first & 0xfc00_0000 == B)
        || instructions(code).take(8).any(|instruction| instruction & 0xffff_fc1f == 0xd61f_0000)
}

/// Calls [`entry`], and goes back as that says. It will be at `address`.
///
/// # Safety
///
/// `site` is one of [`sites`].
pub unsafe fn stub(site: usize, address: usize) -> [u8; STUB_SIZE] {
    const RESTORE: u32 = 0xa8c1_7bf0; // ldp x16, x30, [sp], 16

    let entry = entry as *const () as usize;
    let words: [u32; STUB_SIZE / 4] = [
        0xa9bf_7bf0, // stp x16, x30, [sp, -16]!
        0x5800_01b0, // ldr x16, the last two words
        0xd63f_0200, // blr x16
        0x3708_00f0, // tbnz x16, 1, the third RESTORE
        0xb500_0090, // cbnz x16, the second RESTORE
        RESTORE,
        SVC,
        branch(address + 28, site + 4),
        RESTORE,
        branch(address + 36, site + 4),
        RESTORE,
        0x9100_003f, // mov sp, x1
        branch(address + 48, site + 4),
        0,
        entry as u32,
        (entry >> 32) as u32,
    ];
    std::array::from_fn(|at| words[at / 4].to_le_bytes()[at % 4])
}

/// # Safety
///
/// `site` is one of [`sites`] and is writable, and `stub` is its [`stub`], within reach.
pub unsafe fn jump(site: usize, stub: usize) {
    // SAFETY: the store is of one instruction, and the rest makes the instruction caches see it.
    unsafe {
        pointer::<u32>(site).write_volatile(branch(site, stub));
        asm!("dc cvau, {0}", "dsb ish", "ic ivau, {0}", "dsb ish", "isb", in(reg) site);
    }
}

/// Called with a system call's registers. It returns a [`Resume`] in x16, and the result in x0 if
/// the call has been made. The other registers are intact.
#[unsafe(naked)]
unsafe extern "C" fn entry() {
    naked_asm!(
        "hint 34", // bti c
        "sub sp, sp, 720",
        // A `Call` is x8, and then x0 to x5.
        "str x8, [sp]",
        ".irp n, 0,1,2,3,4,5,6,7,8,9,10,11,12,13,14,15,17,18",
        "str x\\n, [sp, 8 + 8 * \\n]",
        ".endr",
        "mrs x16, nzcv",
        "stp x16, x30, [sp, 176]",
        ".irp n, 0,1,2,3,4,5,6,7,8,9,10,11,12,13,14,15,16,17,18,19,20,21,22,23,24,25,26,27,28,29,30,31",
        "str q\\n, [sp, 208 + 16 * \\n]",
        ".endr",
        "mov x0, sp",
        "bl {intercept}",
        "mov x16, x0",
        "cbz x16, 2f",
        "ldr x0, [sp]",
        "str x0, [sp, 8]",
        "2:",
        ".irp n, 0,1,2,3,4,5,6,7,8,9,10,11,12,13,14,15,16,17,18,19,20,21,22,23,24,25,26,27,28,29,30,31",
        "ldr q\\n, [sp, 208 + 16 * \\n]",
        ".endr",
        "ldp x0, x30, [sp, 176]",
        "msr nzcv, x0",
        ".irp n, 0,1,2,3,4,5,6,7,8,9,10,11,12,13,14,15,17,18",
        "ldr x\\n, [sp, 8 + 8 * \\n]",
        ".endr",
        "add sp, sp, 720",
        "ret",
        intercept = sym intercept,
    );
    const _: extern "C" fn(&mut Call) -> Resume = intercept;
}

/// Valgrind's client request, which on a processor changes nothing and gives 0.
pub fn ask_valgrind(request: [usize; 6]) -> usize {
    let mut answer = 0;
    // SAFETY: the rotations add up to two whole turns.
    unsafe {
        asm!("ror x12, x12, 3", "ror x12, x12, 13", "ror x12, x12, 51", "ror x12, x12, 61",
            "orr x10, x10, x10", in("x4") &request, inout("x3") answer, options(nostack));
    }
    answer
}
