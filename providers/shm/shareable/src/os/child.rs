//! Work in a child that shares the address space, as after `vfork`. Its end raises no signal, and a
//! plain `wait` does not see it. None of this allocates.

use std::ffi::{c_int, c_void};

use ibvrs_core::Errno;

use super::{Mapping, Result, pointer, syscall, threads::BlockedSignals};

const STACK: usize = 96 << 10;

/// Runs `body` to its end even if this process is stopped meanwhile, by a signal or a debugger. It has
/// the caller's descriptors.
pub fn run_unstoppable(body: &mut dyn FnMut()) -> Result<()> {
    run(libc::CLONE_FILES, &mut || {
        // SAFETY: leaving the process group, to escape a signal for the whole job, takes no pointer.
        let _ = unsafe { syscall(libc::SYS_setpgid, []) };
        body();
    })
}

/// Runs `body` where it can open one file, although the program has used up its descriptors.
pub fn with_spare_descriptor(body: &mut dyn FnMut()) -> Result<()> {
    run(0, &mut || {
        // SAFETY: it is the child's own copy of the descriptor, which nothing there uses.
        let _ = unsafe { syscall(libc::SYS_close, [0]) };
        body();
    })
}

fn run(flags: c_int, mut body: &mut dyn FnMut()) -> Result<()> {
    extern "C" fn start(body: *mut c_void) -> c_int {
        // SAFETY: the argument is the reference below, whose thread sleeps until this returns.
        unsafe { (*body.cast::<&mut dyn FnMut()>())() };
        0
    }

    let (_signals, stack) = (BlockedSignals::new(), Mapping::anonymous(STACK)?);
    let flags = flags | libc::CLONE_VM | libc::CLONE_VFORK | libc::CLONE_UNTRACED;
    // SAFETY: the child borrows this thread's storage while it sleeps, and has ended before its stack.
    unsafe {
        let top = pointer(stack.range().end);
        let child = Errno::result(libc::clone(start, top, flags, (&raw mut body).cast()))?;
        let arguments = [child as usize, 0, libc::__WCLONE as usize];
        while syscall(libc::SYS_wait4, arguments) == Err(Errno::EINTR) {}
    }
    Ok(())
}
