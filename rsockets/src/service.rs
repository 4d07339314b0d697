//! The thread that works for all rsockets while their application does not.

use std::{
    collections::BTreeMap,
    mem::ManuallyDrop,
    net::SocketAddr,
    os::fd::{AsFd, AsRawFd, OwnedFd, RawFd},
    sync::{Arc, Mutex, OnceLock, Weak},
    time::{Duration, Instant},
};

use ibvrs_abi::{rdmacm::rdma_port_space, verbs::ibv_qp_type};
use ibvrs_cm::{
    Channel, PublicId,
    syscall::{epoll_ctl, epoll_wait},
    verbs::QueuePair,
};
use ibvrs_core::{Doing, Errno, Error, EventFd, Result, block_on, lock, spawn};
use nix::{
    fcntl::{FcntlArg, OFlag, fcntl},
    sys::epoll::{EpollFlags, EpollOp},
};

use super::{Datagram, Stream, new_epoll};
use crate::verbs::{DataPath, Queues};

pub type Id<D> = ibvrs_cm::Id<SocketId<D>>;
pub type Event<D> = ibvrs_cm::Event<SocketId<D>>;

/// Whose an id is.
pub struct SocketId<D: DataPath> {
    pub owner: OnceLock<Owner<D>>,
    pub queues: OnceLock<Arc<D::Queues>>,
}

pub enum Owner<D: DataPath> {
    Stream(Weak<Stream<D>>),
    /// The id is that of the port with this address, or finds the path to the peer with it.
    Datagram(Weak<Datagram<D>>, SocketAddr),
}

impl<D: DataPath> Default for SocketId<D> {
    fn default() -> Self {
        Self { owner: OnceLock::new(), queues: OnceLock::new() }
    }
}

impl<D: DataPath> PublicId for SocketId<D> {
    type Device = D;

    fn qp(&self) -> Option<impl QueuePair> {
        self.queues.get().map(|queues| queues.qp())
    }

    fn for_request(&self) -> Self {
        Self::default()
    }
}

/// When each stream with `SO_KEEPALIVE` is next probed. A stream is named by its address.
struct Probes<D: DataPath> {
    times: BTreeMap<usize, Instant>,
    queue: BTreeMap<(Instant, usize), Weak<Stream<D>>>,
}

pub struct Service<D: DataPath> {
    channel: Arc<Channel<SocketId<D>>>,
    epoll: OwnedFd,
    /// Says that the first of `probes` is sooner than it was.
    probes_changed: EventFd,
    /// By the descriptors of their UDP sockets.
    datagrams: Mutex<BTreeMap<RawFd, Weak<Datagram<D>>>>,
    probes: Mutex<Probes<D>>,
}

impl<D: DataPath> Service<D> {
    pub fn start() -> Result<Arc<Self>> {
        let service = Arc::new(Self {
            channel: Channel::open()?,
            epoll: new_epoll()?,
            probes_changed: EventFd::new().doing("make a descriptor to sleep on")?,
            datagrams: Mutex::default(),
            probes: Mutex::new(Probes { times: BTreeMap::new(), queue: BTreeMap::new() }),
        });
        fcntl(&service.channel, FcntlArg::F_SETFL(OFlag::O_NONBLOCK))
            .doing("make a channel non-blocking")?;
        service.watch(&service.channel)?;
        service.watch(&service.probes_changed)?;
        // The thread ends only if the descriptors' numbers have become the program's, so it keeps them
        // from ever being closed.
        let shared = service.clone();
        spawn("rsockets", move || ManuallyDrop::new(shared).run()).map(|_| service)
    }

    /// Fails once the program has closed the descriptors that it did not know of, as daemons do.
    pub fn check(&self) -> Result<()> {
        let cause = "the program has closed descriptors that this rsocket depends on";
        self.probes_changed.is_open().then_some(()).ok_or(Error::new(Errno::EBADF, cause))
    }

    pub fn new_id(&self, space: rdma_port_space, kind: ibv_qp_type) -> Result<Arc<Id<D>>> {
        Id::new(Some(self.channel.clone()), SocketId::default(), space, kind)
    }

    pub fn add_datagram(&self, udp: &OwnedFd, datagram: &Arc<Datagram<D>>) -> Result<()> {
        lock(&self.datagrams).insert(udp.as_raw_fd(), Arc::downgrade(datagram));
        self.watch(udp)
    }

    pub fn remove_datagram(&self, udp: &OwnedFd) {
        lock(&self.datagrams).remove(&udp.as_raw_fd());
        // It fails only if it was never added.
        let _ = self.check().map(|()| self.control(EpollOp::EpollCtlDel, udp));
    }

    /// Has the stream probed after this long, or no more.
    pub fn schedule_probe(&self, stream: &Arc<Stream<D>>, after: Option<Duration>) {
        let (Probes { times, queue }, key) = (&mut *lock(&self.probes), Arc::as_ptr(stream).addr());
        times.remove(&key).and_then(|due| queue.remove(&(due, key)));
        if let Some(due) = after.map(|after| Instant::now() + after) {
            if queue.first_key_value().is_none_or(|(&(first, _), _)| due < first) {
                self.probes_changed.set(false);
            }
            times.insert(key, due);
            queue.insert((due, key), Arc::downgrade(stream));
        }
    }

    fn watch(&self, fd: &impl AsFd) -> Result<()> {
        self.control(EpollOp::EpollCtlAdd, fd).doing("watch a descriptor")
    }

    fn control(&self, operation: EpollOp, fd: &impl AsFd) -> Result<(), Errno> {
        let fd = fd.as_fd().as_raw_fd();
        epoll_ctl(&self.epoll, operation, fd, EpollFlags::EPOLLIN, fd as u64)
    }

    fn run(&self) {
        loop {
            let left = self.probe().map(|due| due.saturating_duration_since(Instant::now()));
            let ready = self.check().map(|()| epoll_wait(&self.epoll, 16, left));
            let Ok(ready) = ready else { return };
            for fd in ready.iter().map(|event| event.u64 as RawFd) {
                if fd == self.probes_changed.as_fd().as_raw_fd() {
                    self.probes_changed.clear();
                } else if fd == self.channel.as_fd().as_raw_fd() {
                    block_on(self.channel.next_event()).into_iter().for_each(dispatch);
                } else {
                    let datagram = lock(&self.datagrams).get(&fd).and_then(Weak::upgrade);
                    datagram.iter().for_each(Datagram::read_udp);
                }
            }
        }
    }

    /// Probes the streams that are due, and returns when the next is.
    fn probe(&self) -> Option<Instant> {
        let now = Instant::now();
        loop {
            let mut probes = lock(&self.probes);
            let first = probes.queue.first_entry()?;
            let (due, key) = *first.key();
            if due > now {
                return Some(due);
            }
            let stream = first.remove();
            probes.times.remove(&key);
            drop(probes);
            stream.upgrade().iter().for_each(Stream::probe);
        }
    }
}

fn dispatch<D: DataPath>(event: Event<D>) {
    match event.listener.as_ref().unwrap_or(&event.id).public_id().owner.get() {
        Some(Owner::Stream(stream)) => {
            stream.upgrade().iter().for_each(|stream| stream.handle_event(&event))
        }
        Some(Owner::Datagram(datagram, peer)) => {
            datagram.upgrade().iter().for_each(|datagram| datagram.handle_event(&event, *peer))
        }
        None => {}
    }
}
