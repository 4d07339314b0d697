//! The thread that works for all rsockets while their application does not.

use std::{
    collections::BTreeMap,
    net::SocketAddr,
    os::fd::{AsFd, AsRawFd, OwnedFd, RawFd},
    sync::{Arc, Mutex, OnceLock, Weak},
    time::{Duration, Instant},
};

use ibvrs_abi::{rdmacm::rdma_port_space, verbs::ibv_qp_type};
use ibvrs_core::{Result, block_on, lock, spawn};
use rustix::event::epoll::{self, EventData, EventFlags};

use super::{Datagram, Stream, new_epoll, new_eventfd};
use crate::{
    Channel, Face,
    os::{Trying, epoll_wait},
    verbs::{DataPath, QueuePair, Queues},
};

pub type Id<D> = crate::Id<Owner<D>>;
pub type Event<D> = crate::Event<Owner<D>>;

/// Whose an id is.
pub struct Owner<D: DataPath> {
    pub party: OnceLock<Party<D>>,
    pub queues: OnceLock<Arc<D::Queues>>,
}

pub enum Party<D: DataPath> {
    Stream(Weak<Stream<D>>),
    /// The id is that of the port with this address, or finds the path to the peer with it.
    Datagram(Weak<Datagram<D>>, SocketAddr),
}

impl<D: DataPath> Default for Owner<D> {
    fn default() -> Self {
        Self { party: OnceLock::new(), queues: OnceLock::new() }
    }
}

impl<D: DataPath> Face for Owner<D> {
    type Device = D;

    fn qp(&self) -> Option<impl QueuePair> {
        self.queues.get().map(|queues| queues.qp())
    }

    fn offspring(&self) -> Self {
        Self::default()
    }
}

type Probe<D> = (Instant, Weak<Stream<D>>);

pub struct Service<D: DataPath> {
    channel: Arc<Channel<Owner<D>>>,
    epoll: OwnedFd,
    /// Says that `probes` has changed.
    nudge: OwnedFd,
    /// By the descriptors of their UDP sockets.
    datagrams: Mutex<BTreeMap<RawFd, Weak<Datagram<D>>>>,
    /// When each stream with `SO_KEEPALIVE` is next probed, by its address.
    probes: Mutex<BTreeMap<usize, Probe<D>>>,
}

impl<D: DataPath> Service<D> {
    pub fn start() -> Result<Arc<Self>> {
        let service = Arc::new(Self {
            channel: Channel::open()?,
            epoll: new_epoll()?,
            nudge: new_eventfd("make an eventfd")?,
            datagrams: Mutex::default(),
            probes: Mutex::default(),
        });
        rustix::io::ioctl_fionbio(&service.channel, true).trying("make a channel non-blocking")?;
        service.watch(&service.channel)?;
        service.watch(&service.nudge)?;
        let shared = service.clone();
        spawn("rsockets", move || shared.run()).map(|_| service)
    }

    pub fn new_id(&self, space: rdma_port_space, kind: ibv_qp_type) -> Result<Arc<Id<D>>> {
        Id::new(Some(self.channel.clone()), Owner::default(), space, kind)
    }

    pub fn add_datagram(&self, udp: &OwnedFd, datagram: &Arc<Datagram<D>>) -> Result<()> {
        lock(&self.datagrams).insert(udp.as_raw_fd(), Arc::downgrade(datagram));
        self.watch(udp)
    }

    pub fn remove_datagram(&self, udp: &OwnedFd) {
        lock(&self.datagrams).remove(&udp.as_raw_fd());
        // It fails only if it was never added.
        let _ = epoll::delete(&self.epoll, udp);
    }

    /// Has the stream probed after this long, or no more.
    pub fn schedule_probe(&self, stream: &Arc<Stream<D>>, after: Option<Duration>) {
        let (mut probes, key) = (lock(&self.probes), Arc::as_ptr(stream).addr());
        probes.remove(&key);
        if let Some(after) = after {
            probes.insert(key, (Instant::now() + after, Arc::downgrade(stream)));
            // An eventfd has room for all the nudges there can be.
            let _ = rustix::io::write(&self.nudge, &1u64.to_ne_bytes());
        }
    }

    fn watch(&self, fd: &impl AsFd) -> Result<()> {
        let data = EventData::new_u64(fd.as_fd().as_raw_fd() as u64);
        epoll::add(&self.epoll, fd, data, EventFlags::IN).trying("watch a descriptor")
    }

    fn run(&self) -> ! {
        let mut next_probe = None::<Instant>;
        loop {
            let left = next_probe.map(|due| due.saturating_duration_since(Instant::now()));
            let mut nudged = false;
            for fd in epoll_wait(&self.epoll, 16, left).iter().map(|event| event.u64 as RawFd) {
                if fd == self.nudge.as_raw_fd() {
                    nudged = rustix::io::read(&self.nudge, &mut [0; 8]).is_ok();
                } else if fd == self.channel.as_fd().as_raw_fd() {
                    block_on(self.channel.next_event()).into_iter().for_each(dispatch);
                } else {
                    let datagram = lock(&self.datagrams).get(&fd).and_then(Weak::upgrade);
                    datagram.iter().for_each(Datagram::read_udp);
                }
            }
            if nudged || next_probe.is_some_and(|due| due <= Instant::now()) {
                next_probe = self.probe();
            }
        }
    }

    /// Probes the streams that are due, and returns when the next is.
    fn probe(&self) -> Option<Instant> {
        let now = Instant::now();
        let due: Vec<_> = lock(&self.probes).extract_if(.., |_, (due, _)| *due <= now).collect();
        due.into_iter()
            .filter_map(|(_, (_, stream))| stream.upgrade())
            .for_each(|stream| stream.probe());
        lock(&self.probes).values().map(|&(due, _)| due).min()
    }
}

fn dispatch<D: DataPath>(event: Event<D>) {
    match event.listener.as_ref().unwrap_or(&event.id).face().party.get() {
        Some(Party::Stream(stream)) => {
            stream.upgrade().iter().for_each(|stream| stream.hear(&event))
        }
        Some(Party::Datagram(datagram, peer)) => {
            datagram.upgrade().iter().for_each(|datagram| datagram.hear(&event, *peer))
        }
        None => {}
    }
}
