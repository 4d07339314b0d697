//! Datagram sockets. `wire` says how they work.

mod peers;
mod qp;
mod udp;
pub mod wire;

use std::{
    collections::{HashMap, VecDeque},
    net::SocketAddr,
    sync::Arc,
};

use ibvrs_abi::rdmacm::SOL_RDMA;
use ibvrs_cm::Address;
use ibvrs_core::{Errno, Error, Result, block_on};
use libc::{SO_TYPE, SOCK_DGRAM, SOL_SOCKET, c_int};
use nix::sys::epoll::EpollFlags;

use self::{
    peers::{Path, Peer},
    qp::UdQp,
    udp::Udp,
};
use super::{
    Timeout,
    buffer::{Gather, Scatter},
    closed,
    monitor::{CqNotifier, Monitor, Waitable},
    options::{LOW_WATER, Options},
    readiness::Readiness,
    service::Service,
};
use crate::verbs::DataPath;

/// A `SOCK_DGRAM` rsocket.
pub struct Datagram<D: DataPath> {
    pub(super) monitor: Monitor<State<D>>,
    service: Arc<Service<D>>,
}

pub(super) struct State<D: DataPath> {
    /// `None` once it is closed.
    udp: Option<Udp>,
    options: Options,
    connected: Option<SocketAddr>,
    /// What has come by UDP.
    udp_queue: VecDeque<(SocketAddr, Vec<u8>)>,
    qps: Vec<UdQp<D>>,
    /// The QP that is read first next time, so that a busy one starves no other.
    turn: usize,
    /// As in [`Readiness`].
    arrivals: u64,
    stalls: u64,
    /// After the QPs, so that no send is left when an address handle is destroyed.
    peers: HashMap<SocketAddr, Peer<D>>,
}

impl<D: DataPath> Waitable for State<D> {
    type Queues = D::Queues;
    const ONLY_COMPLETIONS: bool = false;

    fn progress(&mut self) {
        self.arrivals += self.qps.iter_mut().map(UdQp::progress).sum::<u64>();
    }

    fn readiness(&self) -> Readiness {
        let mut flags = EpollFlags::empty();
        flags.set(
            EpollFlags::EPOLLIN,
            !self.udp_queue.is_empty() || self.qps.iter().any(|qp| !qp.arrivals.is_empty()),
        );
        flags.set(EpollFlags::EPOLLOUT, self.qps.iter().all(UdQp::has_room));
        flags.set(EpollFlags::EPOLLHUP, self.udp.is_none());
        Readiness { flags, arrivals: self.arrivals, stalls: self.stalls }
    }

    fn notifiers(&mut self) -> impl Iterator<Item = &mut CqNotifier<D::Queues>> {
        self.qps.iter_mut().map(|qp| &mut qp.notifier)
    }
}

impl<D: DataPath> State<D> {
    fn udp(&self) -> Result<&Udp> {
        self.udp.as_ref().ok_or_else(closed)
    }
}

fn ip(address: &Address) -> Result<SocketAddr> {
    match address {
        Address::Ip(ip) => Ok(*ip),
        Address::Ib(_) => {
            Err(Error::new(Errno::EAFNOSUPPORT, "datagram rsockets take IP addresses"))
        }
    }
}

impl<D: DataPath> Datagram<D> {
    pub(super) fn new(service: Arc<Service<D>>, any: Address) -> Result<Arc<Self>> {
        let state = State {
            udp: Some(Udp::new(ip(&any)?)?),
            options: Options::configured(),
            connected: None,
            udp_queue: VecDeque::new(),
            qps: Vec::new(),
            turn: 0,
            arrivals: 0,
            stalls: 0,
            peers: HashMap::new(),
        };
        let datagram = Arc::new(Self { monitor: Monitor::new(state), service });
        datagram
            .monitor
            .with(|state| datagram.service.add_datagram(&state.udp()?.fd, &datagram))?;
        Ok(datagram)
    }

    /// `bind`.
    pub fn bind(&self, address: &Address) -> Result<()> {
        self.monitor.with(|state| state.udp()?.bind(ip(address)?))
    }

    /// `connect`, which sets where data goes by default.
    pub fn connect(self: &Arc<Self>, to: &Address) -> Result<()> {
        let to = ip(to)?;
        self.monitor.change(|state| {
            state.udp()?.connect(to)?;
            self.qp_for(state, to).map(|_| state.connected = Some(to))
        })
    }

    /// `getsockname`.
    pub fn local_address(&self) -> Result<Address> {
        self.monitor.with(|state| state.udp()?.local_address().map(Address::Ip))
    }

    /// `getpeername`.
    pub fn peer_address(&self) -> Result<Address> {
        let peer = self.monitor.with(|state| state.connected).map(Address::Ip);
        peer.ok_or(Error::new(Errno::ENOTCONN, "the rsocket is not connected"))
    }

    /// `sendmsg`.
    pub async fn send(
        self: &Arc<Self>,
        pieces: &[&[u8]],
        to: Option<&Address>,
        timeout: Timeout,
    ) -> Result<usize> {
        let (mut data, to) = (Gather::new(pieces), to.map(ip).transpose()?);
        let (to, is_new) = self.monitor.with(|state| {
            let to = to.or(state.connected);
            to.map(|to| (to, !state.peers.contains_key(&to)))
                .ok_or(Error::new(Errno::EDESTADDRREQ, "the datagram has no address"))
        })?;
        if is_new {
            // A new QP is one more thing for waiters to watch.
            self.monitor.change(|state| self.qp_for(state, to))?;
        }
        let length = data.left();
        let attempt = |state: &mut State<D>| {
            let qp = self.qp_for(state, to)?;
            let via = &mut state.qps[qp];
            let most = via.capacity(LOW_WATER);
            match state.peers.get(&to) {
                _ if length > most => {
                    Err(Error::new(Errno::EMSGSIZE, format!("a datagram holds {most} bytes")))
                }
                Some(Peer { qp_num, path: Path::Resolved { address, mtu }, .. })
                    if length <= via.capacity(*mtu) =>
                {
                    let sent = via.send(&mut data, address, *qp_num)?;
                    state.stalls += u64::from(sent.is_none());
                    Ok(sent)
                }
                _ => state.send_udp(qp, Some(pieces), to).map(Some),
            }
        };
        self.monitor.wait(timeout, attempt).await.map(|()| length)
    }

    /// `recvmsg`. Returns the datagram's whole length, and its sender.
    pub async fn receive(
        &self,
        pieces: &mut [&mut [u8]],
        peek: bool,
        timeout: Timeout,
    ) -> Result<(usize, Address)> {
        let mut room = Scatter::new(pieces);
        self.monitor
            .wait(timeout, |state| {
                state.udp()?;
                if let Some((from, data)) = state.udp_queue.front() {
                    let found = (data.len(), Address::Ip(*from));
                    room.fill(data.len(), |at, piece| {
                        piece.copy_from_slice(&data[at..][..piece.len()])
                    });
                    state.udp_queue.pop_front_if(|_| !peek);
                    return Ok(Some(found));
                }
                let count = state.qps.len();
                Ok((state.turn..state.turn + count).map(|turn| turn % count).find_map(|qp| {
                    let arrival = state.qps[qp].read(&mut room, peek)?;
                    state.turn = qp + usize::from(!peek);
                    Some((arrival.length, Address::Ip(arrival.from)))
                }))
            })
            .await
    }

    /// `setsockopt`. What is not about RDMA is the UDP socket's to take or refuse.
    pub fn set_option(&self, level: c_int, name: c_int, value: &[u8]) -> Result<()> {
        self.monitor.with(|state| {
            let fixed = !state.qps.is_empty();
            if level == SOL_RDMA {
                return state.options.set(level, name, value, fixed);
            }
            state
                .udp()?
                .set_option(level, name, value)
                .map(|()| _ = state.options.set(level, name, value, fixed))
        })
    }

    /// `getsockopt`.
    pub fn option(&self, level: c_int, name: c_int) -> Result<Vec<u8>> {
        match (level, name) {
            (SOL_SOCKET, SO_TYPE) => Ok(SOCK_DGRAM.to_ne_bytes().to_vec()),
            _ => self.monitor.with(|state| state.options.get(level, name)),
        }
    }

    pub(super) fn close(&self) {
        let timeout = Timeout::of(self.monitor.with(|state| state.options.linger()));
        // What is still queued after that is lost, as a datagram may be.
        let _ = block_on(
            self.monitor
                .wait(timeout, |state| Ok(state.qps.iter().all(UdQp::is_idle).then_some(()))),
        );
        self.monitor.change(|state| {
            state.udp.take().iter().for_each(|udp| self.service.remove_datagram(&udp.fd))
        });
    }
}
