//! The thread that introduces a member to whoever connects to its socket.

use std::{
    fs::{self, File},
    io::{
        ErrorKind::{NotFound, PermissionDenied},
        IoSlice,
    },
    os::{
        fd::{AsFd, AsRawFd},
        unix::net::{UnixListener, UnixStream},
    },
    path::PathBuf,
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicU64, Ordering::SeqCst},
        mpsc,
    },
    thread::{self, JoinHandle},
    time::Duration,
};

use ibvrs_core::{Doing, Errno, Result, log, spawn};
use nix::{
    poll::{PollFd, PollFlags, PollTimeout, poll},
    sys::socket::{ControlMessage, MsgFlags, Shutdown, getsockopt, sendmsg, shutdown, sockopt},
    unistd::geteuid,
};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::Member;
use crate::{os::RobustList, shared::Segment};

/// All that is ever said on a socket. The segment comes with it, then the file of the member's
/// shareable memory if it has one, and then its `/proc/self/mem` if it could open that.
#[derive(Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(super) struct Hello {
    pub id: u64,
    /// The address of a word that holds `id`, for the peer to try its access on.
    pub sample: u64,
    pub has_shareable: u64,
}

/// The running thread. It also keeps the segment's pulse, which so stops when it is dropped.
pub struct Greeter {
    thread: Option<JoinHandle<()>>,
    state: Arc<State>,
    path: PathBuf,
}

struct State {
    listener: UnixListener,
    segment: Arc<Segment>,
    id: u64,
    sample: AtomicU64,
    robust: RobustList,
    stop: AtomicBool,
}

impl Greeter {
    pub fn start(member: &Member, segment: Arc<Segment>) -> Result<Self> {
        let (path, id) = (member.fabric().socket(member.slot()), member.id());
        // A member that was killed leaves its socket.
        let _ = fs::remove_file(&path);
        let listener = UnixListener::bind(&path)
            .and_then(|listener| listener.set_nonblocking(true).map(|()| listener))
            .doing(format_args!("listen on {}", path.display()))?;
        let state = State {
            listener,
            segment,
            id,
            sample: id.into(),
            robust: RobustList::default(),
            stop: false.into(),
        };
        let mut greeter = Self { thread: None, state: Arc::new(state), path };

        let ((report, started), state) = (mpsc::channel(), greeter.state.clone());
        greeter.thread = Some(spawn("shm0-greeter", move || {
            // SAFETY: the `Greeter` keeps the state until it has joined this thread.
            #[allow(unsafe_code)]
            let _ = report.send(unsafe { state.segment.pulse.start(&state.robust) });
            state.serve();
        })?);
        started.recv().unwrap_or(Err(Errno::EIO)).doing("register a robust futex")?;
        Ok(greeter)
    }
}

impl Drop for Greeter {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.path);
        self.state.stop.store(true, SeqCst);
        let _ = shutdown(self.state.listener.as_raw_fd(), Shutdown::Both);
        let _ = self.thread.take().map(JoinHandle::join);
    }
}

impl State {
    /// Waits in `poll`, since a waiting `accept` holds a descriptor's number, and the program's
    /// `dup2` onto that would fail.
    fn serve(&self) {
        loop {
            let _ = poll(
                &mut [PollFd::new(self.listener.as_fd(), PollFlags::POLLIN)],
                PollTimeout::NONE,
            );
            if self.stop.load(SeqCst) {
                return;
            }
            match self.listener.accept() {
                Ok((stream, _)) => {
                    // A call is also how the member learns that the port has changed.
                    self.segment.doorbell.ring();
                    // A peer that is not greeted fails its own requests.
                    if let Err(error) = self.greet(&stream) {
                        log::warn(format_args!("shm0: {error}"));
                    }
                }
                // Descriptors or memory may be free again later.
                Err(_) => thread::sleep(Duration::from_millis(20)),
            }
        }
    }

    fn greet(&self, stream: &UnixStream) -> Result<()> {
        let visitor = getsockopt(stream, sockopt::PeerCredentials).doing("identify a peer")?;
        if visitor.uid() != geteuid().as_raw() {
            return Err(Errno::EACCES).doing(format_args!("admit the user {}", visitor.uid()));
        }
        let memory = match File::options().read(true).write(true).open("/proc/thread-self/mem") {
            // The process is not dumpable, or has no /proc. Any other failure may pass, so the peer
            // is left to call again.
            Err(error) if matches!(error.kind(), PermissionDenied | NotFound) => None,
            opened => Some(opened.doing("open this process's memory for a peer")?),
        };
        let shareable = ibvrs_shareable::file().ok();
        let files = [Some(self.segment.file()), shareable.as_deref(), memory.as_ref()];
        let fds: Vec<_> = files.into_iter().flatten().map(File::as_raw_fd).collect();
        let (sample, has_shareable) = (self.sample.as_ptr() as u64, shareable.is_some().into());
        let hello = Hello { id: self.id, sample, has_shareable };
        let (data, rights) = ([IoSlice::new(hello.as_bytes())], [ControlMessage::ScmRights(&fds)]);
        let flags = MsgFlags::MSG_NOSIGNAL | MsgFlags::MSG_DONTWAIT;
        match sendmsg::<()>(stream.as_raw_fd(), &data, &rights, flags, None) {
            // It only knocked.
            Err(Errno::EPIPE) => Ok(()),
            sent => sent.doing("greet a peer").map(drop),
        }
    }
}
