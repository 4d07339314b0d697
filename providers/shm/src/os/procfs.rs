//! What `/proc` says of other threads and processes.

use std::{fs, io::Write, os::unix::fs::MetadataExt, path::Path};

use ibvrs_core::{Errno, uncancellable};
use nix::{fcntl::OFlag, sys::uio::pread};

/// What a thread is doing.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum ThreadState {
    /// It may be in the middle of a store or of a copy in the kernel. So is one that cannot be seen.
    Running,
    /// It is off the processor, but perhaps in the middle of a copy.
    Blocked,
    /// It sleeps in a system call that copies nothing, in a signal's handler for instance.
    Asleep,
    /// By a signal, a debugger or the freezer.
    Stopped,
    Gone,
}

/// The state of a thread of this PID namespace. Naming its process guards against the reuse of its id.
/// This allocates nothing.
pub fn thread_state(process: Option<u32>, thread: u32) -> ThreadState {
    let read = |name: &str, text: &mut [u8]| {
        let mut path = [0; 64];
        let mut rest = &mut path[..];
        write!(rest, "/proc/{}/task/{thread}/{name}", process.unwrap_or(thread)).ok()?;
        let length = 64 - rest.len();
        let mut read = || {
            let file = super::open(&path[..length], OFlag::O_RDONLY);
            file.map(|file| pread(file, text, 0).ok())
        };
        uncancellable(|| {
            let mut outcome = read();
            if outcome == Err(Errno::EMFILE) {
                ibvrs_shareable::with_spare_descriptor(&mut || outcome = read()).ok()?;
            }
            outcome.ok()?
        })
    };
    let mut text = [0; 64];
    let Some(length) = read("stat", &mut text) else {
        // SAFETY: the signal 0 is not sent.
        let found = Errno::result(unsafe {
            match process {
                Some(process) => libc::syscall(libc::SYS_tgkill, process, thread, 0),
                None => libc::syscall(libc::SYS_tkill, thread, 0),
            }
        });
        let is_gone = matches!(found, Err(Errno::ESRCH | Errno::EINVAL));
        return if is_gone { ThreadState::Gone } else { ThreadState::Running };
    };
    // The state follows the command's name, which may hold any bytes.
    match text[..length].rsplit(|&byte| byte == b')').next() {
        Some([b' ', b'T' | b't', ..]) => ThreadState::Stopped,
        Some([b' ', b'Z' | b'X', ..]) => ThreadState::Gone,
        Some([b' ', b'R', ..]) => ThreadState::Running,
        found => {
            let is_interruptible = matches!(found, Some([b' ', b'S', ..]));
            match read("wchan", &mut text).map(|length| &text[..length]) {
                Some(b"do_freezer_trap" | b"__refrigerator") => ThreadState::Stopped,
                None | Some(b"0" | b"handle_userfault") => ThreadState::Blocked,
                Some(_) if is_interruptible => ThreadState::Asleep,
                Some(_) => ThreadState::Blocked,
            }
        }
    }
}

pub fn thread_id() -> u32 {
    nix::unistd::gettid().as_raw().cast_unsigned()
}

/// What identifies this process's PID namespace, or 0 if that cannot be told.
pub fn pid_namespace() -> u64 {
    namespace_of("/proc/self".as_ref()).unwrap_or(0)
}

/// The same for the calling thread's network namespace.
pub fn network_namespace() -> u64 {
    fs::metadata("/proc/thread-self/ns/net").map_or(0, |found| found.ino())
}

fn namespace_of(process: &Path) -> Option<u64> {
    Some(fs::metadata(process.join("ns/pid")).ok()?.ino())
}

/// Whether `/proc` is there, and is that of this PID namespace.
pub fn has_own_procfs() -> bool {
    fs::read_link("/proc/self").is_ok_and(|id| id.as_os_str() == &*std::process::id().to_string())
}

/// The id in `/proc` of the process that is called `id` in a PID namespace.
pub fn find_process(namespace: u64, id: u32) -> Option<i32> {
    let has_id = |process: &Path| {
        let status = fs::read_to_string(process.join("status")).unwrap_or_default();
        let ids = status.lines().find(|line| line.starts_with("NSpid:"));
        ids.and_then(|ids| ids.rsplit('\t').next()?.parse().ok()) == Some(id)
    };
    let processes = fs::read_dir("/proc").ok()?.flatten();
    processes
        .filter(|it| namespace_of(&it.path()) == Some(namespace) && has_id(&it.path()))
        .find_map(|it| it.file_name().to_str()?.parse().ok())
}

#[cfg(test)]
mod tests {
    use std::process::Command;

    use nix::{
        sys::{
            signal::{Signal, kill},
            wait::{WaitPidFlag, waitpid},
        },
        unistd::Pid,
    };

    use super::*;

    #[test]
    fn a_thread_is_seen_to_run_stop_and_end() {
        assert_eq!(thread_state(Some(std::process::id()), thread_id()), ThreadState::Running);
        let mut child = Command::new("sleep").arg("100").spawn().unwrap();
        let (id, pid) = (child.id(), Pid::from_raw(child.id().cast_signed()));
        kill(pid, Signal::SIGSTOP).unwrap();
        waitpid(pid, Some(WaitPidFlag::WUNTRACED)).unwrap();
        assert_eq!(thread_state(None, id), ThreadState::Stopped);
        assert_eq!(thread_state(Some(std::process::id()), id), ThreadState::Gone);
        assert_eq!(find_process(pid_namespace(), id), Some(pid.as_raw()));
        child.kill().unwrap();
        child.wait().unwrap();
        assert_eq!(thread_state(None, id), ThreadState::Gone);
    }
}
