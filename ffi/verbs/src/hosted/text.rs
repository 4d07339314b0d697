//! The two private functions that take a `printf` format.
//!
//! Stable Rust cannot define a function with variable arguments. So each is a few instructions that
//! make a `va_list` as the platform's ABI lays it out, and pass its address as one more argument.

use std::{
    arch::naked_asm,
    ffi::{CStr, c_char, c_int, c_void},
};

use ibvrs_abi::private::verbs_sysfs_dev;
use ibvrs_core::{Errno, Error, log};

use crate::{args::Handle, call::Call, entry::sysfs::read_into};

/// The address of a `va_list`, which is how both ABIs pass one.
#[repr(transparent)]
struct Arguments(*mut c_void);

unsafe extern "C" {
    fn vasprintf(text: *mut *mut c_char, format: *const c_char, arguments: Arguments) -> c_int;
}

/// The body of a function with `$named` integer arguments and then variable ones. The last two say
/// which register holds the argument after the named ones, on x86-64 and on AArch64.
macro_rules! variadic {
    ($function:ident, $named:literal, $x86_64:literal, $aarch64:literal) => {{
        // The list is at the bottom of the frame, and the saved registers are above it.
        #[cfg(target_arch = "x86_64")]
        naked_asm!(
            ".cfi_startproc",
            "sub rsp, 216",
            ".cfi_adjust_cfa_offset 216",
            "mov [rsp + 56], rcx",
            "mov [rsp + 64], r8",
            "mov [rsp + 72], r9",
            ".irp n, 0, 1, 2, 3, 4, 5, 6, 7",
            r"movaps [rsp + 80 + 16 * \n], xmm\n",
            ".endr",
            "mov dword ptr [rsp], 8 * {named}",
            "mov dword ptr [rsp + 4], 48",
            "lea rax, [rsp + 224]",
            "mov [rsp + 8], rax",
            "lea rax, [rsp + 32]",
            "mov [rsp + 16], rax",
            concat!("mov ", $x86_64, ", rsp"),
            "call {function}",
            "add rsp, 216",
            ".cfi_adjust_cfa_offset -216",
            "ret",
            ".cfi_endproc",
            named = const $named,
            function = sym $function,
        );
        #[cfg(target_arch = "aarch64")]
        naked_asm!(
            ".cfi_startproc",
            "stp x29, x30, [sp, -224]!",
            ".cfi_def_cfa_offset 224",
            ".cfi_offset x29, -224",
            ".cfi_offset x30, -216",
            "mov x29, sp",
            "stp q0, q1, [sp, 48]",
            "stp q2, q3, [sp, 80]",
            "stp q4, q5, [sp, 112]",
            "stp q6, q7, [sp, 144]",
            "stp x2, x3, [sp, 176]",
            "stp x4, x5, [sp, 192]",
            "stp x6, x7, [sp, 208]",
            "add x9, sp, 224",
            "stp x9, x9, [sp, 16]",
            "add x9, sp, 176",
            "str x9, [sp, 32]",
            "mov w9, -8 * (8 - {named})",
            "mov w10, -128",
            "stp w9, w10, [sp, 40]",
            concat!("add ", $aarch64, ", sp, 16"),
            "bl {function}",
            "ldp x29, x30, [sp], 224",
            ".cfi_restore x29",
            ".cfi_restore x30",
            ".cfi_def_cfa_offset 0",
            "ret",
            ".cfi_endproc",
            named = const $named,
            function = sym $function,
        );
    }};
}

/// # Safety
///
/// `format` is a C string that fits the arguments.
unsafe fn print(format: *const c_char, arguments: Arguments) -> Option<Vec<u8>> {
    let mut text = std::ptr::null_mut();
    // SAFETY: the format fits the arguments, by this function's contract. On success the text is ours to free.
    unsafe {
        let length = usize::try_from(vasprintf(&raw mut text, format, arguments)).ok()?;
        let copy = std::slice::from_raw_parts(text.cast(), length).to_vec();
        libc::free(text.cast());
        Some(copy)
    }
}

/// # Safety
///
/// It is called as `(context, level, format, ...)`.
#[unsafe(naked)]
pub unsafe extern "C" fn __verbs_log() {
    variadic!(relay, 3, "rcx", "x3")
}

unsafe extern "C" fn relay(
    _: *mut c_void,
    level: u32,
    format: *const c_char,
    arguments: Arguments,
) {
    // Providers log between a failure and their use of its `errno`, which `%m` reads too.
    let errno = Errno::last_raw();
    log::relay(level, || {
        Errno::set_raw(errno);
        // SAFETY: `__verbs_log` is declared like `printf`, so the format fits the arguments.
        unsafe { print(format, arguments) }
    });
    Errno::set_raw(errno);
}

/// # Safety
///
/// It is called as `(buffer, size, device, format, ...)`, with room for `size` bytes.
#[unsafe(naked)]
pub unsafe extern "C" fn ibv_read_ibdev_sysfs_file() {
    variadic!(read_file, 4, "r8", "x4")
}

unsafe extern "C" fn read_file(
    buffer: *mut u8,
    size: usize,
    device: Handle<verbs_sysfs_dev>,
    format: *const c_char,
    arguments: Arguments,
) -> c_int {
    // SAFETY: the function is declared like `printf`, and `size` is that of the provider's buffer.
    // The path was terminated when the device was bound.
    Call("ibv_read_ibdev_sysfs_file").or_negative(|| unsafe {
        let folder = CStr::from_ptr((&raw const (*device.get()?.as_ptr()).ibdev_path).cast());
        let file =
            print(format, arguments).ok_or(Error::invalid("the name cannot be formatted"))?;
        read_into(folder.to_bytes(), &file, buffer, size)
    })
}
