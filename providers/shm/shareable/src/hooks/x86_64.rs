//! The hooks' machine code on x86_64.
//!
//! A site is the five-byte instruction just before a `syscall`. It is replaced by a jump of the same
//! length, in one store, so a thread that is running the function meets either the old instruction or
//! the new.

use std::{
    arch::{asm, naked_asm},
    ffi::c_long,
};

use super::calls::{Call, Resume, intercept};
use crate::os::pointer;

pub const STUB_SIZE: usize = 32;
/// Less than a jump's 2 GiB by more than the size of the C library.
pub const REACH: usize = 1 << 30;

const LENGTH: usize = 5;
const SYSCALL: [u8; 2] = [0x0f, 0x05];

/// Where `code` is about to make this call, or any call if it is the `syscall` function.
pub fn sites(code: &[u8], number: Option<c_long>) -> impl Iterator<Item = usize> {
    let instruction = match number.map(|number| number.to_le_bytes()) {
        // mov eax, NUMBER
        Some([a, b, c, d, ..]) => [0xb8, a, b, c, d],
        // mov r9, [rsp + 8]
        None => [0x4c, 0x8b, 0x4c, 0x24, 0x08],
    };
    let is_site = move |bytes: &[u8]| bytes[..LENGTH] == instruction && bytes[LENGTH..] == SYSCALL;
    code.windows(LENGTH + 2).enumerate().filter(move |it| is_site(it.1)).map(|it| it.0)
}

/// Whether another library has overwritten the entry with a jump to its own version.
pub fn starts_with_jump(code: &[u8]) -> bool {
    let code = code.strip_prefix(&[0xf3, 0x0f, 0x1e, 0xfa]).unwrap_or(code);
    // jmp rel32, jmp [rip + disp32], or a movabs to rax or r11 for the jump that follows.
    matches!(code, [0xe9, ..] | [0xff, 0x25, ..] | [0x48, 0xb8, ..] | [0x49, 0xbb, ..])
}

/// The displaced instruction, and a jump to [`entry`] in the two registers that `syscall` destroys.
///
/// # Safety
///
/// `site` is one of [`sites`].
pub unsafe fn stub(site: usize, _address: usize) -> [u8; STUB_SIZE] {
    // SAFETY: the code is readable.
    let displaced = unsafe { pointer::<[u8; LENGTH]>(site).read() };
    let parts: [&[u8]; 6] = [
        &displaced,
        &[0x48, 0xb9], // movabs rcx
        &(site + LENGTH).to_le_bytes(),
        &[0x49, 0xbb], // movabs r11
        &(entry as *const () as usize).to_le_bytes(),
        &[0x41, 0xff, 0xe3], // jmp r11
    ];
    let mut bytes = parts.into_iter().flatten().copied();
    std::array::from_fn(|_| bytes.next().unwrap_or(0xcc))
}

/// # Safety
///
/// `site` is one of [`sites`] and is writable, and `stub` is its [`stub`], within reach.
pub unsafe fn jump(site: usize, stub: usize) {
    // SAFETY: the word's other three bytes are written back as they were.
    unsafe {
        let mut word = pointer::<[u8; 8]>(site).read();
        word[0] = 0xe9;
        word[1..LENGTH].copy_from_slice(&(stub.wrapping_sub(site + LENGTH) as u32).to_le_bytes());
        asm!("mov [{}], {}", in(reg) site, in(reg) u64::from_le_bytes(word), options(nostack));
    }
}

/// Entered with a system call's registers, and the address of its instruction in rcx. It goes on as
/// [`intercept`] says, with the other registers intact.
#[unsafe(naked)]
unsafe extern "C" fn entry() {
    naked_asm!(
        "lea rsp, [rsp - 128]", // the red zone
        ".irp register, rcx, r9, r8, r10, rdx, rsi, rdi, rax, rbp",
        "push \\register",
        ".endr",
        "mov rbp, rsp",
        "and rsp, -16",
        "sub rsp, 256",
        ".irp n, 0,1,2,3,4,5,6,7,8,9,10,11,12,13,14,15",
        "movaps [rsp + 16 * \\n], xmm\\n",
        ".endr",
        "lea rdi, [rbp + 8]",
        "call {intercept}",
        "mov r11, rax",
        ".irp n, 0,1,2,3,4,5,6,7,8,9,10,11,12,13,14,15",
        "movaps xmm\\n, [rsp + 16 * \\n]",
        ".endr",
        "mov rsp, rbp",
        ".irp register, rbp, rax, rdi, rsi, rdx, r10, r8, r9, rcx",
        "pop \\register",
        ".endr",
        "lea rsp, [rsp + 128]",
        "test r11, 2",
        "cmovnz rsp, rsi",
        "and r11, 1",
        "lea rcx, [rcx + 2 * r11]",
        "jmp rcx",
        intercept = sym intercept,
    );
    const _: extern "C" fn(&mut Call) -> Resume = intercept;
}

/// Valgrind's client request, which on a processor changes nothing and gives 0.
pub fn ask_valgrind(request: [usize; 6]) -> usize {
    let mut answer = 0;
    // SAFETY: the rotations add up to two whole turns.
    unsafe {
        asm!("rol rdi, 3", "rol rdi, 13", "rol rdi, 61", "rol rdi, 51", "xchg rbx, rbx",
            in("rax") &request, inout("rdx") answer, options(nostack));
    }
    answer
}
