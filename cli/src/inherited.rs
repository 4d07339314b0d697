//! What Rust's runtime changes before `main`, and a launcher must pass on as it found it.
//!
//! The runtime ignores `SIGPIPE`, and gives it its default action for `exec`. It also opens
//! `/dev/null` on each standard descriptor that is closed.

#![allow(unsafe_code, reason = "it runs before the runtime starts")]

use std::mem::MaybeUninit;
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::ptr;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use nix::libc;
use nix::sys::signal::{SigHandler, Signal, signal};

static IGNORED_SIGPIPE: AtomicBool = AtomicBool::new(false);

#[used]
#[unsafe(link_section = ".init_array")]
static AT_LOADING: extern "C" fn() = record;

extern "C" fn record() {
    let mut action = MaybeUninit::<libc::sigaction>::zeroed();
    // SAFETY: this only reads the action, and zeros are a valid one.
    let action = unsafe {
        libc::sigaction(libc::SIGPIPE, ptr::null(), action.as_mut_ptr());
        action.assume_init()
    };
    IGNORED_SIGPIPE.store(action.sa_sigaction == libc::SIG_IGN, Relaxed);

    // The runtime leaves these stand-ins alone, and `exec` closes them again.
    for fd in 0..=libc::STDERR_FILENO {
        // SAFETY: the path is a C string. All lower numbers are open, so it takes this one.
        unsafe {
            if libc::fcntl(fd, libc::F_GETFD) < 0 {
                libc::open(c"/dev/null".as_ptr(), libc::O_RDWR | libc::O_CLOEXEC);
            }
        }
    }
}

/// Has `command` start with the `SIGPIPE` that this program started with.
pub fn pass_on(command: &mut Command) {
    if IGNORED_SIGPIPE.load(Relaxed) {
        // SAFETY: ignoring a signal installs no handler, and is async-signal-safe.
        unsafe { command.pre_exec(|| Ok(signal(Signal::SIGPIPE, SigHandler::SigIgn).map(drop)?)) };
    }
}
