//! What the emulator needs of the host: a filter that hands over commands, and a helper that outlasts
//! the programs. None of it takes a privilege or a namespace.

#![allow(unsafe_code)]

mod filter;
mod helper;
mod listener;

use std::{fs, os::unix::fs::FileTypeExt, thread};

use ibvrs_core::{Doing, Errno, Error, Result};

pub use self::{
    helper::{ask_for_prompt_wakeups, fork_helper},
    listener::{Listener, Notification, SystemCall, status},
};

/// What the device's node leads to. rdma-core wants a character device, and this one refuses all writes.
pub const NODE: &str = "/dev/full";

/// Says what keeps the emulator from running here, if anything does.
pub fn check() -> Result<()> {
    check_host()?;
    // A filter goes with its thread.
    let trial = thread::Builder::new().spawn(filter::install).doing("start a thread")?;
    trial.join().expect("installing a filter does not panic").map(drop)
}

/// The part of [`check`] that the filter would not show.
pub fn check_host() -> Result<()> {
    const CAP_SYS_PTRACE: u64 = 1 << 19;

    let refuse = |cause: &str| Err(Error::new(Errno::EPERM, format!("the emulator needs {cause}")));
    if !fs::metadata(NODE).is_ok_and(|node| node.file_type().is_char_device()) {
        return refuse("/dev/full, which stands in for the device's node");
    }
    let Ok(status) = fs::read_to_string("/proc/self/status") else {
        return refuse("/proc, through which it reaches the program's memory");
    };
    let capabilities = status.lines().find_map(|line| line.strip_prefix("CapEff:"));
    let capabilities = capabilities.and_then(|it| u64::from_str_radix(it.trim(), 16).ok());
    match fs::read_to_string("/proc/sys/kernel/yama/ptrace_scope").unwrap_or_default().trim() {
        "2" if capabilities.unwrap_or(0) & CAP_SYS_PTRACE != 0 => Ok(()),
        "2" | "3" => {
            refuse("to reach the program's memory; set kernel.yama.ptrace_scope to 0 or 1")
        }
        _ => Ok(()),
    }
}
