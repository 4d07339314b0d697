//! The helper's process.
//!
//! It is no child of the program's, and has a session of its own. So the program keeps the process id,
//! the signals, the terminal and the exit status of `ibvrs run`, with nothing to pass on.

use std::{
    fs::{self, File},
    io::{IoSlice, IoSliceMut, Read, Write},
    os::{
        fd::{AsRawFd, FromRawFd, OwnedFd, RawFd},
        unix::net::UnixStream,
    },
    panic::{self, AssertUnwindSafe},
};

use ibvrs_core::{Doing, Errno, Result};
use nix::{
    sys::{
        prctl,
        resource::{Resource, getrlimit, setrlimit},
        signal::{SigSet, Signal},
        socket::{ControlMessage, ControlMessageOwned, MsgFlags, recvmsg, sendmsg},
        wait::waitpid,
    },
    unistd::{ForkResult, chdir, fork, getpid, setsid},
};
use tempfile::TempDir;

use super::{Listener, filter};

/// Starts a helper that runs `body` and then removes `folder`, and puts this process under its filter.
/// Returns the helper's id. `body` gets a descriptor that becomes readable when this process ends.
pub fn fork_helper(
    folder: TempDir,
    trace: Option<File>,
    body: impl FnOnce(Listener, Option<OwnedFd>, Option<File>),
) -> Result<i32> {
    let ((mut ours, theirs), program) = (UnixStream::pair().doing("make a socket")?, getpid());
    // SAFETY: the process has one thread.
    match unsafe { fork() }.doing("start the emulator")? {
        ForkResult::Parent { child } => _ = waitpid(child, None),
        // SAFETY: it still has one thread. The descriptors that are closed belong to the program, or to
        // values that this process never returns to.
        ForkResult::Child => unsafe {
            if setsid().is_ok() && fork().is_ok_and(|result| result.is_child()) {
                close_all_but([theirs.as_raw_fd(), trace.as_ref().map_or(-1, AsRawFd::as_raw_fd)]);
                settle();
                let program =
                    Errno::result(libc::syscall(libc::SYS_pidfd_open, program.as_raw(), 0));
                let program = program.ok().map(|fd| OwnedFd::from_raw_fd(fd as RawFd));
                if let Some(listener) = greet(theirs) {
                    let _ =
                        panic::catch_unwind(AssertUnwindSafe(|| body(listener, program, trace)));
                }
                drop(folder);
            }
            libc::_exit(0)
        },
    }
    drop(theirs);
    let mut id = [0; 4];
    ours.read_exact(&mut id).map_err(|_| Errno::EAGAIN).doing("start the emulator")?;
    let _its_own = folder.keep();
    let listener = filter::install()?;
    let rights = [ControlMessage::ScmRights(&[listener.as_raw_fd()])];
    sendmsg::<()>(ours.as_raw_fd(), &[IoSlice::new(&[0])], &rights, MsgFlags::empty(), None)
        .doing("hand the filter to the emulator")?;
    Ok(i32::from_ne_bytes(id))
}

/// Whoever reads a pipe of the program's must not wait for the helper too. Standard error stays.
///
/// # Safety
///
/// Nothing uses the other descriptors afterwards.
unsafe fn close_all_but(kept: [RawFd; 2]) {
    let entries = fs::read_dir("/proc/self/fd").into_iter().flatten().flatten();
    let open = Vec::from_iter(entries.filter_map(|it| it.file_name().to_str()?.parse().ok()));
    for fd in open.into_iter().filter(|fd| *fd != libc::STDERR_FILENO && !kept.contains(fd)) {
        // SAFETY: by this function's contract.
        unsafe { libc::close(fd) };
    }
}

fn settle() {
    let _ = (prctl::set_name(c"ibvrs-emulator"), chdir("/"));
    let _ = SigSet::from_iter([Signal::SIGPIPE, Signal::SIGXFSZ]).thread_set_mask();
    for resource in [Resource::RLIMIT_NOFILE, Resource::RLIMIT_FSIZE] {
        let _ = getrlimit(resource).and_then(|(_, most)| setrlimit(resource, most, most));
    }
}

/// Sends our id, and receives the listener, unless the program has given up.
fn greet(mut program: UnixStream) -> Option<Listener> {
    program.write_all(&getpid().as_raw().to_ne_bytes()).ok()?;
    let (mut byte, mut space) = ([0], nix::cmsg_space!(RawFd));
    let mut data = [IoSliceMut::new(&mut byte)];
    let message =
        recvmsg::<()>(program.as_raw_fd(), &mut data, Some(&mut space), MsgFlags::empty());
    match message.ok()?.cmsgs().ok()?.next()? {
        ControlMessageOwned::ScmRights(fds) => {
            // SAFETY: the descriptor has just arrived, so nothing else owns it.
            Some(Listener(unsafe { OwnedFd::from_raw_fd(*fds.first()?) }))
        }
        _ => None,
    }
}

/// Programs spin while they wait for the adapter. A short slice lets the helper cut in, from Linux 6.12.
pub fn ask_for_prompt_wakeups() {
    let _ = prctl::set_timerslack(1000);
    // SAFETY: it is all integers, and the calls get its size.
    unsafe {
        let mut attr: libc::sched_attr = std::mem::zeroed();
        let known =
            libc::syscall(libc::SYS_sched_getattr, 0, &raw mut attr, size_of_val(&attr), 0) == 0;
        if known && attr.sched_policy == libc::SCHED_OTHER as u32 {
            attr.sched_runtime = 100_000;
            libc::syscall(libc::SYS_sched_setattr, 0, &attr, 0);
        }
    }
}
