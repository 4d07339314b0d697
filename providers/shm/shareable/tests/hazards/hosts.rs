//! Children, and the kinds of host that a test runs on.

use std::{
    ffi::CStr,
    io::Write,
    panic::{self, AssertUnwindSafe},
    sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed},
    thread,
    time::{Duration, Instant},
};

use nix::{
    sys::wait::{WaitStatus, waitpid},
    unistd::{ForkResult, Pid, Uid, setuid},
};
use seccompiler::{BpfProgram, SeccompAction, SeccompFilter};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Host {
    /// With whatever privileges the tests have.
    AsStarted,
    OrdinaryUser,
    /// As under Docker's default filter.
    NoUserfault,
    /// The same with `IBVRS_SHM_DIRECT=1`, without which it shares nothing.
    Forced,
}

pub const EVERY_HOST: &[Host] = &[Host::AsStarted, Host::OrdinaryUser, Host::NoUserfault];
pub const SHARING: &[Host] = &[Host::AsStarted, Host::OrdinaryUser, Host::Forced];
pub const WITH_USERFAULT: &[Host] = &[Host::AsStarted, Host::OrdinaryUser];

/// Runs a test on each host.
pub fn on(hosts: &[Host], body: impl Fn()) {
    hosts.iter().for_each(|&host| isolated(host, (host == Host::Forced).then_some(c"1"), &body));
}

pub fn isolated(host: Host, direct: Option<&CStr>, body: impl FnOnce()) {
    static HOOK: std::sync::Once = std::sync::Once::new();
    // What the harness captures in a child is lost.
    HOOK.call_once(|| panic::set_hook(Box::new(|why| _ = writeln!(std::io::stderr(), "{why}"))));
    let child = start_child(|| {
        // SAFETY: there is one thread.
        unsafe {
            match direct {
                Some(value) => libc::setenv(c"IBVRS_SHM_DIRECT".as_ptr(), value.as_ptr(), 1),
                None => libc::unsetenv(c"IBVRS_SHM_DIRECT".as_ptr()),
            };
        }
        if host != Host::AsStarted && Uid::effective().is_root() {
            setuid(Uid::from_raw(65534)).unwrap();
            nix::sys::prctl::set_dumpable(true).unwrap();
        }
        if matches!(host, Host::NoUserfault | Host::Forced) {
            refuse(&[libc::SYS_userfaultfd]);
        }
        body();
    });
    assert_eq!(waitpid(child, None), Ok(WaitStatus::Exited(child, 0)), "on {host:?}");
}

pub fn start_child(body: impl FnOnce()) -> Pid {
    // SAFETY: the other threads hold no lock that the child takes.
    if let ForkResult::Parent { child } = unsafe { nix::unistd::fork() }.unwrap() {
        return child;
    }
    nix::unistd::alarm::set(30);
    // A stopped child would outlast a failed test.
    nix::sys::prctl::set_pdeathsig(nix::sys::signal::Signal::SIGKILL).unwrap();
    exit_after(body)
}

pub fn exit_after(body: impl FnOnce()) -> ! {
    let failed = panic::catch_unwind(AssertUnwindSafe(body)).is_err();
    // SAFETY: it does not return.
    unsafe { libc::_exit(failed.into()) }
}

#[track_caller]
pub fn succeeds(child: Pid) {
    assert_eq!(waitpid(child, None), Ok(WaitStatus::Exited(child, 0)));
}

/// Filters this thread's system calls: `listed` decides these, and `others` the rest.
pub fn filter(calls: &[i64], listed: SeccompAction, others: SeccompAction) {
    let rules = calls.iter().map(|&call| (call, Vec::new())).collect();
    let arch = std::env::consts::ARCH.try_into().unwrap();
    let filter = SeccompFilter::new(rules, others, listed, arch).unwrap();
    seccompiler::apply_filter(&BpfProgram::try_from(filter).unwrap()).unwrap();
}

pub fn refuse(calls: &[i64]) {
    filter(calls, SeccompAction::Errno(libc::EPERM as _), SeccompAction::Allow);
}

/// Starts a thread that is not the library's, and does nothing.
pub fn start_bystander() {
    thread::spawn(|| {
        loop {
            thread::park();
        }
    });
}

/// Repeats `round` on another thread throughout `body`, and returns how often.
pub fn beside(mut round: impl FnMut() + Send, body: impl FnOnce()) -> usize {
    let (rounds, stop) = (AtomicUsize::new(0), AtomicBool::new(false));
    thread::scope(|scope| {
        scope.spawn(|| {
            while !stop.load(Relaxed) {
                rounds.fetch_add(1, Relaxed);
                round();
            }
        });
        until(|| rounds.load(Relaxed) != 0);
        let outcome = panic::catch_unwind(AssertUnwindSafe(body));
        stop.store(true, Relaxed);
        outcome.unwrap();
    });
    rounds.into_inner()
}

#[track_caller]
pub fn until(mut condition: impl FnMut() -> bool) {
    let start = Instant::now();
    while !condition() {
        assert!(start.elapsed() < Duration::from_secs(30), "it never happened");
        thread::sleep(Duration::from_micros(50));
    }
}

pub fn thread_count() -> usize {
    std::fs::read_dir("/proc/self/task").unwrap().count()
}

/// Returns once a thread sleeps in a system call whose number and arguments start like this.
pub fn await_call(call: &str) {
    until(|| {
        let mut threads = std::fs::read_dir("/proc/self/task").unwrap().flatten();
        threads.any(|it| {
            std::fs::read_to_string(it.path().join("syscall")).is_ok_and(|it| it.starts_with(call))
        })
    });
}
