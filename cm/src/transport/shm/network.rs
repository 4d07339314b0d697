//! Packets between processes, and notice of their deaths.
//!
//! A process reads one FIFO, however many connections it has. Writing never waits: what a stopped
//! peer's FIFO has no room for is kept here, apart from every other peer's. A FIFO that has lost its
//! reader reports an error, which is how a death is noticed.
//!
//! All the descriptors are in the keeper's table, and so is the thread that sleeps on them.

use std::{
    collections::{HashMap, HashSet, VecDeque},
    os::fd::{AsFd, AsRawFd, OwnedFd, RawFd},
    sync::{Arc, Mutex, Weak},
    thread::JoinHandle,
    time::{Duration, Instant},
};

use ibvrs_core::{Doing, Errno, Keeper, Kept, PrivateFd, Result, lock, spawn};
use nix::sys::{
    epoll::{EpollFlags, EpollOp},
    eventfd::{EfdFlags, EventFd},
    resource::{Resource, getrlimit},
};
use zerocopy::IntoBytes;

use super::{
    arrivals::{Arrival, Arrivals},
    folder::{Folder, ProcessId},
    packet::Packet,
};
use crate::syscall::{duplicate, epoll_create, epoll_ctl, epoll_wait, read, write};

/// How often a peer is looked at when `RLIMIT_NOFILE` leaves no descriptor to keep for it.
const POLLING: Duration = Duration::from_millis(100);

/// This process's place among the others. Dropping it is, to them, its death.
pub struct Network {
    pub own: ProcessId,
    pub arrivals: Arc<Arrivals>,
    inner: Kept<Arc<Inner>>,
    /// For work that is not waited for.
    weak: Weak<Inner>,
    thread: Option<JoinHandle<()>>,
}

struct Inner {
    folder: Folder,
    arrivals: Arc<Arrivals>,
    fifo: PrivateFd,
    /// Each peer's FIFO is there under the peer's id, and `fifo` and `wakeup` under this process's.
    epoll: PrivateFd,
    wakeup: PrivateFd,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    peers: HashMap<ProcessId, Peer>,
    /// The peers that have no descriptor.
    polled: HashSet<ProcessId>,
    /// The start of a packet that the last read cut.
    partial: Vec<u8>,
    is_stopped: bool,
}

#[derive(Default)]
struct Peer {
    fifo: Option<PrivateFd>,
    unsent: VecDeque<Packet>,
    /// Whether `epoll` is to report room in the FIFO.
    awaits_room: bool,
    /// Whether its death is of interest. If not, it is forgotten once all has been sent.
    is_watched: bool,
}

impl Network {
    pub fn start(folder: Folder, keeper: &Arc<Keeper>) -> Result<Self> {
        let (own, arrivals) = (folder.own, Arc::<Arrivals>::default());
        let inner = keeper.keep(|| Inner::new(folder, arrivals.clone()).map(Arc::new))?;
        let (weak, thread) = inner.with(|inner| {
            let served = inner.clone();
            (Arc::downgrade(inner), spawn("shm0-cm-io", move || served.run()))
        });
        Ok(Self { own, arrivals, inner, weak, thread: Some(thread?) })
    }

    /// Unless the peer's FIFO is full, the packet is there when this returns, so the process may exit.
    pub fn send(&self, to: ProcessId, packet: Packet) {
        match to == self.own {
            true => self.arrivals.add(Arrival::Packet(packet.into())),
            false => {
                self.inner.with(|inner| inner.change(to, |peer| peer.unsent.push_back(packet)))
            }
        }
    }

    /// Says whether the death of a process is to be reported.
    pub fn watch(&self, process: ProcessId, is_watched: bool) {
        if process != self.own {
            let weak = self.weak.clone();
            self.inner.keeper().post(move || {
                if let Some(inner) = weak.upgrade() {
                    inner.change(process, |peer| peer.is_watched = is_watched);
                }
            });
        }
    }

    /// Makes all that has been sent to this process arrive now.
    pub fn receive(&self) {
        self.inner.with(|inner| inner.receive(&mut lock(&inner.state)));
    }
}

impl Drop for Network {
    fn drop(&mut self) {
        self.inner.with(|inner| {
            lock(&inner.state).is_stopped = true;
            inner.wake();
        });
        // If it panicked, that has been reported.
        let _ = self.thread.take().map(JoinHandle::join);
    }
}

impl Inner {
    fn new(folder: Folder, arrivals: Arc<Arrivals>) -> Result<Self> {
        folder.sweep();
        let keep = |fd: PrivateFd| copy_to_keep(&fd).unwrap_or(fd);
        let epoll = keep(epoll_create().doing("make an epoll")?.into());
        let flags = EfdFlags::EFD_CLOEXEC | EfdFlags::EFD_NONBLOCK;
        let wakeup =
            keep(OwnedFd::from(EventFd::from_flags(flags).doing("make an eventfd")?).into());
        let fifo = keep(folder.create_fifo()?);
        let inner = Self { folder, arrivals, fifo, epoll, wakeup, state: Mutex::default() };
        for fd in [&inner.fifo, &inner.wakeup] {
            inner
                .poll_for(EpollOp::EpollCtlAdd, fd, EpollFlags::EPOLLIN, inner.folder.own)
                .doing("watch a descriptor")?;
        }
        Ok(inner)
    }

    /// Has `epoll` report these events of `fd` under the id of `process`.
    fn poll_for(
        &self,
        operation: EpollOp,
        fd: &PrivateFd,
        events: EpollFlags,
        process: ProcessId,
    ) -> Result<(), Errno> {
        epoll_ctl(&self.epoll, operation, fd.as_fd().as_raw_fd(), events, process.0)
    }

    fn change(&self, process: ProcessId, change: impl FnOnce(&mut Peer)) {
        let state = &mut *lock(&self.state);
        change(state.peers.entry(process).or_default());
        let was_polling = !state.polled.is_empty();
        self.serve(state, process);
        if !was_polling && !state.polled.is_empty() {
            self.wake();
        }
    }

    fn wake(&self) {
        // An eventfd has room for all the calls there can be.
        let _ = write(&self.wakeup, &1u64.to_ne_bytes());
    }

    fn run(&self) {
        let mut next_poll = None::<Instant>;
        loop {
            let left = next_poll.map(|due| due.saturating_duration_since(Instant::now()));
            let events = epoll_wait(&self.epoll, 64, left);
            // Before the state is looked at, so that a later change wakes the thread again.
            let _ = read(&self.wakeup, &mut [0; 8]);
            let state = &mut *lock(&self.state);
            if state.is_stopped {
                return;
            }
            for event in events {
                match ProcessId(event.u64) {
                    own if own == self.folder.own => self.receive(state),
                    peer if event.events & libc::EPOLLERR as u32 != 0 => {
                        self.peer_died(state, peer)
                    }
                    peer => self.serve(state, peer),
                }
            }
            if next_poll.take_if(|due| *due <= Instant::now()).is_some() {
                state.polled.clone().into_iter().for_each(|peer| self.serve(state, peer));
            }
            if !state.polled.is_empty() {
                next_poll.get_or_insert_with(|| Instant::now() + POLLING);
            }
        }
    }

    fn receive(&self, state: &mut State) {
        let mut piece = [0; 4096];
        while let Ok(length) = read(&self.fifo, &mut piece) {
            state.partial.extend(&piece[..length]);
            if length < piece.len() {
                break;
            }
        }
        for packet in Packet::extract(&mut state.partial) {
            self.arrivals.add(Arrival::Packet(packet.into()));
        }
    }

    /// Sends a peer what it has room for, and arranges to learn of more room or of its death.
    fn serve(&self, state: &mut State, process: ProcessId) {
        let Some(peer) = state.peers.get_mut(&process) else { return };
        if !self.flush(process, peer) {
            return self.peer_died(state, process);
        }
        let is_needed = peer.is_watched || !peer.unsent.is_empty();
        if is_needed && peer.fifo.is_none() {
            state.polled.insert(process);
        } else {
            state.polled.remove(&process);
        }
        if !is_needed {
            state.peers.remove(&process);
        }
    }

    /// Returns `false` if the peer has died. Any other failure leaves it without a descriptor.
    fn flush(&self, process: ProcessId, peer: &mut Peer) -> bool {
        let is_new = peer.fifo.is_none();
        let fifo = match peer
            .fifo
            .take()
            .map_or_else(|| self.folder.open_fifo(process), |it| Ok(Some(it)))
        {
            Ok(Some(fifo)) => fifo,
            Ok(None) => return false,
            Err(_) => return true,
        };
        while let Some(packet) = peer.unsent.front() {
            // The `SIGPIPE` is for this thread, which blocks it for good.
            match write(&fifo, packet.as_bytes()) {
                Ok(_) => _ = peer.unsent.pop_front(),
                Err(Errno::EPIPE) => return false,
                Err(_) => break,
            }
        }
        let awaits_room = !peer.unsent.is_empty();
        let flags = if awaits_room { EpollFlags::EPOLLOUT } else { EpollFlags::empty() };
        let register =
            |operation, fd: &PrivateFd| self.poll_for(operation, fd, flags, process).is_ok();
        peer.fifo = match is_new {
            true => copy_to_keep(&fifo).filter(|it| register(EpollOp::EpollCtlAdd, it)),
            false if awaits_room == peer.awaits_room => Some(fifo),
            false => register(EpollOp::EpollCtlMod, &fifo).then_some(fifo),
        };
        peer.awaits_room = awaits_room;
        true
    }

    fn peer_died(&self, state: &mut State, process: ProcessId) {
        state.polled.remove(&process);
        if state.peers.remove(&process).is_some() {
            self.receive(state);
            self.arrivals.add(Arrival::Death(process));
            self.folder.remove(process);
        }
    }
}

impl Drop for Inner {
    fn drop(&mut self) {
        self.folder.remove(self.folder.own);
    }
}

/// `RLIMIT_NOFILE` binds the keeper's table too, and the program may lower it at any time. So the lowest
/// numbers, and the upper half, are left for what is open only a moment.
fn copy_to_keep(fd: &PrivateFd) -> Option<PrivateFd> {
    const LOWEST: RawFd = 5;

    let copy = duplicate(fd, LOWEST).ok()?;
    let (most, _) = getrlimit(Resource::RLIMIT_NOFILE).ok()?;
    ((copy.as_fd().as_raw_fd() as u64) < most / 2).then_some(copy)
}
