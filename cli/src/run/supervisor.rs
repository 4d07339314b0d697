//! A parent that stays, for the options of `ibvrs run` that have something to say once the job has ended.

use std::{
    fs,
    os::{
        fd::{AsFd, BorrowedFd},
        unix::{fs::PermissionsExt, net::UnixListener},
    },
    path::Path,
    process,
};

use anyhow::{Context, Result};
use nix::{
    libc,
    poll::{PollFd, PollFlags, PollTimeout, poll},
    sys::{
        prctl,
        resource::{Resource, getrlimit, setrlimit},
        signal::{SigHandler, SigSet, SigmaskHow, Signal, kill, raise, signal},
        signalfd::{SfdFlags, SignalFd},
        wait::{WaitPidFlag, WaitStatus, waitpid},
    },
    unistd::{ForkResult, Pid, fork, getpid, getppid},
};
use tempfile::TempDir;

/// The status of a job that has exited with 0, and that an observer fails.
const FAILED: i32 = 1;
const PASSED_ON: [Signal; 7] = {
    use Signal::*;
    [SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2, SIGALRM]
};
/// How often observers get a turn when nothing happens, in milliseconds.
const PERIOD: u16 = 1000;

/// What follows a job.
pub trait Observer {
    /// Where the job's processes reach it.
    fn socket(&self) -> Option<BorrowedFd<'_>> {
        None
    }

    /// Does what is due. It is called once more after the program has ended.
    fn attend(&mut self) {}

    /// Has its say, and returns whether the job passes.
    fn finish(self: Box<Self>) -> bool;
}

/// Makes the folder that a job shares with its observers.
pub fn folder() -> Result<TempDir> {
    // The path of a socket has little room, which `TMPDIR` may use up.
    let folder = TempDir::with_prefix_in("ibvrs-job-", "/dev/shm")
        .or_else(|_| TempDir::with_prefix("ibvrs-job-"));
    let private =
        |it: TempDir| fs::set_permissions(&it, fs::Permissions::from_mode(0o700)).map(|()| it);
    folder.and_then(private).context("cannot make a folder for the job")
}

/// Listens there, without blocking.
pub fn listen(socket: &Path) -> Result<UnixListener> {
    let listen = || {
        let listener = UnixListener::bind(socket)?;
        fs::set_permissions(socket, fs::Permissions::from_mode(0o600))?;
        listener.set_nonblocking(true).map(|()| listener)
    };
    listen().with_context(|| format!("cannot listen at {}", socket.display()))
}

/// Returns in a child, which is to become the program. This process exits when that has.
#[allow(unsafe_code, reason = "the child goes on where a plain run would")]
pub fn supervise(folder: TempDir, mut observers: Vec<Box<dyn Observer>>) -> Result<()> {
    let awaited = SigSet::from_iter(PASSED_ON) | Signal::SIGCHLD;
    let (signals, parent) = (SignalFd::with_flags(&awaited, SfdFlags::SFD_CLOEXEC)?, getpid());
    let mask = awaited.thread_swap_mask(SigmaskHow::SIG_BLOCK)?;
    // SAFETY: the process has one thread, and neither disposition is a handler.
    let program = unsafe {
        // Were the signal ignored, the child's status would be lost.
        let inherited = signal(Signal::SIGCHLD, SigHandler::SigDfl)?;
        match fork().context("cannot start the program")? {
            ForkResult::Parent { child } => child,
            ForkResult::Child => {
                let _parents = folder.keep();
                signal(Signal::SIGCHLD, inherited)?;
                prctl::set_pdeathsig(Signal::SIGKILL)?;
                anyhow::ensure!(getppid() == parent, "the job has lost its parent");
                return Ok(mask.thread_set_mask()?);
            }
        }
    };

    // Each open device of the job may take a descriptor here.
    let _ = getrlimit(Resource::RLIMIT_NOFILE)
        .and_then(|(_, most)| setrlimit(Resource::RLIMIT_NOFILE, most, most));
    let status = follow(program, &signals, &mut observers)?;
    drop(folder);
    ibvrs_layers::board::Board::sweep();
    let failures = observers.into_iter().map(Observer::finish).filter(|passes| !passes).count();
    process::exit(match status {
        WaitStatus::Exited(_, 0) if failures != 0 => FAILED,
        WaitStatus::Signaled(_, fatal, _) => {
            let _ = setrlimit(Resource::RLIMIT_CORE, 0, 0);
            // SAFETY: the default action is no handler.
            let _ = unsafe { signal(fatal, SigHandler::SigDfl) };
            let _ = SigSet::from(fatal).thread_unblock().and_then(|()| raise(fatal));
            128 + fatal as i32
        }
        WaitStatus::Exited(_, code) => code,
        _ => unreachable!("the program has ended"),
    })
}

/// Serves the observers until the program has ended, and returns how it did.
fn follow(
    program: Pid,
    signals: &SignalFd,
    observers: &mut [Box<dyn Observer>],
) -> Result<WaitStatus> {
    loop {
        let sockets = observers.iter().filter_map(|it| it.socket());
        let mut waits = Vec::from_iter(
            [signals.as_fd()]
                .into_iter()
                .chain(sockets)
                .map(|fd| PollFd::new(fd, PollFlags::POLLIN)),
        );
        let _ = poll(&mut waits, PollTimeout::from(PERIOD));
        let received = (waits[0].any() == Some(true)).then(|| signals.read_signal()).transpose()?;
        // What a terminal sends has reached the program too.
        if let Some(info) = received.flatten().filter(|it| it.ssi_code <= libc::SI_USER) {
            let _ = Signal::try_from(info.ssi_signo.cast_signed()).and_then(|it| kill(program, it));
        }
        let status = reap(program)?;
        observers.iter_mut().for_each(|it| it.attend());
        if let Some(status) = status {
            return Ok(status);
        }
    }
}

/// How the program has ended, if it has. As a container's first process, this also collects its orphans.
fn reap(program: Pid) -> Result<Option<WaitStatus>> {
    loop {
        match waitpid(None, Some(WaitPidFlag::WNOHANG)).context("cannot wait for the program")? {
            WaitStatus::StillAlive => return Ok(None),
            status if status.pid() == Some(program) => return Ok(Some(status)),
            _ => {}
        }
    }
}
