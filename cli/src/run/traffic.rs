//! `ibvrs run --require-traffic`: a parent that stays, to count what the program and its descendants move.

use std::{
    env, fs,
    os::{
        fd::AsFd,
        unix::{fs::PermissionsExt, net::UnixListener},
    },
    process::{self, Command},
};

use anyhow::{Context, Result};
use ibvrs_shm::{Meter, Traffic};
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

use super::say;

const NO_TRAFFIC: i32 = 1;
const PASSED_ON: [Signal; 7] = {
    use Signal::*;
    [SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2, SIGALRM]
};
/// How often devices that have been closed are let go, in milliseconds. Their files hold memory.
const SWEEP: u16 = 1000;

/// Returns in a child, which is to become `command`. This process exits when that has.
#[allow(unsafe_code, reason = "the child goes on where a plain run would")]
pub fn supervise(command: &mut Command) -> Result<()> {
    // The path of a socket has little room, which `TMPDIR` may use up.
    let folder = TempDir::with_prefix_in("ibvrs-job-", "/dev/shm")
        .or_else(|_| TempDir::with_prefix("ibvrs-job-"));
    let folder = folder.context("cannot make a folder for --require-traffic")?;
    let socket = folder.path().join("socket");
    let listen = || {
        fs::set_permissions(&folder, fs::Permissions::from_mode(0o700))?;
        let listener = UnixListener::bind(&socket)?;
        fs::set_permissions(&socket, fs::Permissions::from_mode(0o600))?;
        listener.set_nonblocking(true).map(|()| listener)
    };
    let listener = listen().with_context(|| format!("cannot listen at {}", socket.display()))?;
    let outer = env::var_os(Meter::VARIABLE).filter(|list| !list.is_empty());
    command.env(
        Meter::VARIABLE,
        env::join_paths(outer.iter().flat_map(env::split_paths).chain([socket]))?,
    );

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
                anyhow::ensure!(getppid() == parent, "--require-traffic has lost its process");
                return Ok(mask.thread_set_mask()?);
            }
        }
    };

    // Each open device of the job takes a descriptor here.
    let _ = getrlimit(Resource::RLIMIT_NOFILE)
        .and_then(|(_, most)| setrlimit(Resource::RLIMIT_NOFILE, most, most));
    let mut job = Job { listener, open: Vec::new(), closed: Traffic::default() };
    let status = job.follow(program, &signals)?;
    drop(folder);
    let has_traffic = report(job.open.iter().fold(job.closed, |sum, meter| sum + meter.traffic()));
    process::exit(match status {
        WaitStatus::Exited(_, 0) if !has_traffic => NO_TRAFFIC,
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

struct Job {
    listener: UnixListener,
    open: Vec<Meter>,
    closed: Traffic,
}

impl Job {
    /// Counts until the program has ended, and returns how it did.
    fn follow(&mut self, program: Pid, signals: &SignalFd) -> Result<WaitStatus> {
        loop {
            let mut waits = [signals.as_fd(), self.listener.as_fd()]
                .map(|fd| PollFd::new(fd, PollFlags::POLLIN));
            let _ = poll(&mut waits, PollTimeout::from((!self.open.is_empty()).then_some(SWEEP)));
            let received =
                (waits[0].any() == Some(true)).then(|| signals.read_signal()).transpose()?;
            // What a terminal sends has reached the program too.
            if let Some(info) = received.flatten().filter(|it| it.ssi_code <= libc::SI_USER) {
                let _ =
                    Signal::try_from(info.ssi_signo.cast_signed()).and_then(|it| kill(program, it));
            }
            let status = reap(program)?;
            for meter in self.open.extract_if(.., |meter| !meter.is_running()) {
                self.closed = self.closed + meter.traffic();
            }
            self.open.extend(
                self.listener.incoming().map_while(Result::ok).filter_map(|it| Meter::receive(&it)),
            );
            if let Some(status) = status {
                return Ok(status);
            }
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

/// Prints the totals, and returns whether they are of any bytes.
fn report(Traffic { sent, sent_bytes, received, received_bytes }: Traffic) -> bool {
    say(format_args!(
        "over RDMA the job sent {sent_bytes} bytes in {sent} messages, and received {received_bytes} bytes in {received} messages"
    ));
    let has_traffic = sent_bytes != 0 || received_bytes != 0;
    if !has_traffic {
        say("--require-traffic: the job moved no byte over RDMA");
    }
    has_traffic
}
