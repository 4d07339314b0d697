//! Stream sockets.
//!
//! - `wire` and `flow`: the protocol, without I/O.
//! - `connection`, `sender` and `mappings`: the data path.
//! - `setup`: connecting and accepting. `settings`: options.

pub mod connection;
mod flow;
mod mappings;
mod sender;
mod settings;
mod setup;
pub mod wire;

use std::sync::{Arc, Mutex, Weak};

use ibvrs_abi::{rdmacm::RDMA_PS_TCP, verbs::IBV_QPT_RC};
use ibvrs_cm::Address;
use ibvrs_core::{Errno, Error, Result, block_on, lock};
use nix::sys::epoll::EpollFlags;

use self::{
    connection::Connection,
    mappings::Mappings,
    setup::{Backlog, Pending},
};
use super::{
    Timeout,
    buffer::{Gather, Scatter},
    closed,
    monitor::{CqNotifier, Monitor, Waitable},
    options::Options,
    readiness::Readiness,
    service::{Id, Owner, Service},
};
use crate::verbs::DataPath;

/// A `SOCK_STREAM` rsocket.
pub struct Stream<D: DataPath> {
    pub(super) monitor: Monitor<State<D>>,
    service: Arc<Service<D>>,
    /// The wildcard of its family.
    any: Address,
    /// Held by a call that waits until it has moved all its data, so that two do not mix theirs.
    sending: Mutex<()>,
    receiving: Mutex<()>,
}

/// How a receive takes its data.
#[derive(Clone, Copy, PartialEq)]
pub enum ReceiveMode {
    /// What there is.
    Some,
    /// Until the buffers are full.
    All,
    /// What there is, leaving it to be read again.
    Peek,
}

pub(super) struct State<D: DataPath> {
    phase: Phase<D>,
    id: Arc<Id<D>>,
    connection: Option<Connection<D>>,
    options: Options,
    /// Why connecting or the connection failed, until that has been reported.
    error: Option<Error>,
    hung_up: bool,
    /// A listener's count for [`Readiness`].
    arrivals: u64,
}

enum Phase<D: DataPath> {
    Fresh,
    Listening(Backlog<D>),
    /// A listener that has been shut down. It keeps its port, and refuses requests.
    ShutDown,
    Connecting {
        to: Address,
        tries: u32,
    },
    Accepting(Weak<Stream<D>>),
    Open,
    Failed,
    Closed,
}

impl<D: DataPath> State<D> {
    /// The connection, or `None` while it is being made.
    fn open(&mut self) -> Result<Option<&mut Connection<D>>> {
        match self.phase {
            Phase::Open | Phase::Connecting { .. } => {
                Ok(self.connection.as_mut().filter(|_| matches!(self.phase, Phase::Open)))
            }
            Phase::Closed => Err(closed()),
            _ => Err(self.error.take().unwrap_or_else(not_connected)),
        }
    }

    /// Disconnects. That flushes the QP, which wakes any thread that waits for a completion.
    fn hang_up(&mut self) {
        if !std::mem::replace(&mut self.hung_up, true) {
            // It fails if there is no connection to end.
            let _ = self.id.disconnect();
        }
    }
}

fn not_connected() -> Error {
    Error::new(Errno::ENOTCONN, "the rsocket is not connected")
}

impl<D: DataPath> Waitable for State<D> {
    type Queues = D::Queues;
    const ONLY_COMPLETIONS: bool = true;

    fn progress(&mut self) {
        if let (Phase::Open, Some(connection)) = (&self.phase, &mut self.connection) {
            connection.progress();
            if let Some(failure) = connection.failure.as_ref().filter(|_| !self.hung_up) {
                self.error = Some(failure.clone());
                self.hang_up();
            }
        }
    }

    fn readiness(&self) -> Readiness {
        let flags = match (&self.phase, &self.connection) {
            (Phase::Open, Some(connection)) => return connection.readiness(),
            (Phase::Listening(backlog), _) if backlog.is_readable() => EpollFlags::EPOLLIN,
            (Phase::Failed, _) => EpollFlags::EPOLLIN | EpollFlags::EPOLLOUT | EpollFlags::EPOLLERR,
            (Phase::ShutDown | Phase::Closed, _) => EpollFlags::EPOLLHUP,
            _ => EpollFlags::empty(),
        };
        Readiness { flags, arrivals: self.arrivals, stalls: 0 }
    }

    fn notifiers(&mut self) -> impl Iterator<Item = &mut CqNotifier<D::Queues>> {
        let is_open = matches!(self.phase, Phase::Open);
        self.connection
            .iter_mut()
            .filter(move |_| is_open)
            .map(|connection| &mut connection.notifier)
    }
}

impl<D: DataPath> Stream<D> {
    pub(super) fn new(service: Arc<Service<D>>, any: Address) -> Result<Arc<Self>> {
        let id = service.new_id(RDMA_PS_TCP, IBV_QPT_RC)?;
        Ok(Self::around(service, id, any, Options::configured()))
    }

    fn around(
        service: Arc<Service<D>>,
        id: Arc<Id<D>>,
        any: Address,
        options: Options,
    ) -> Arc<Self> {
        Arc::new_cyclic(|stream| {
            id.public_id().owner.get_or_init(|| Owner::Stream(stream.clone()));
            let state = State {
                phase: Phase::Fresh,
                id,
                connection: None,
                options,
                error: None,
                hung_up: false,
                arrivals: 0,
            };
            Self {
                monitor: Monitor::new(state),
                service,
                any,
                sending: Mutex::default(),
                receiving: Mutex::default(),
            }
        })
    }

    /// `bind`.
    pub fn bind(&self, address: &Address) -> Result<()> {
        self.monitor.with(|state| state.id.bind(address))
    }

    /// `listen`.
    pub fn listen(&self, backlog: i32) -> Result<()> {
        self.service.check()?;
        self.monitor.with(|state| {
            match state.phase {
                Phase::Listening(_) => return Ok(()),
                Phase::ShutDown => {}
                _ => {
                    if state.id.route().source.is_none() {
                        state.id.bind(&self.any)?;
                    }
                    state.id.listen(backlog)?;
                }
            }
            state.phase = Phase::Listening(Backlog::new(backlog));
            Ok(())
        })
    }

    pub(super) async fn accept(&self, timeout: Timeout) -> Result<Pending<D>> {
        self.service.check()?;
        let take = |state: &mut State<D>| match &mut state.phase {
            Phase::Listening(backlog) => backlog.take(),
            Phase::Closed => Err(closed()),
            _ => Err(state.error.take().unwrap_or(Error::invalid("the rsocket does not listen"))),
        };
        let (stream, number) = self.monitor.wait(timeout, take).await?;
        stream.monitor.with(|state| stream.schedule_probe(state));
        Ok((stream, number))
    }

    /// `connect`.
    pub async fn connect(&self, to: &Address, timeout: Timeout) -> Result<()> {
        self.service.check()?;
        self.monitor.with(|state| match state.phase {
            Phase::Fresh => state.resolve(*to, 0),
            Phase::Listening(_) | Phase::ShutDown => {
                Err(Error::invalid("the rsocket is a listener"))
            }
            _ => Ok(()),
        })?;
        self.monitor.wait(timeout, |state| Ok(state.open()?.map(drop))).await.map_err(|error| {
            match error.errno() {
                Errno::EAGAIN => Error::new(Errno::EINPROGRESS, "the connection is being made"),
                _ => error,
            }
        })
    }

    /// `getsockname`.
    pub fn local_address(&self) -> Address {
        self.monitor.with(|state| state.id.route().source).unwrap_or(self.any)
    }

    /// `getpeername`.
    pub fn peer_address(&self) -> Result<Address> {
        self.monitor.with(|state| {
            state
                .id
                .route()
                .destination
                .filter(|_| matches!(state.phase, Phase::Open))
                .ok_or_else(not_connected)
        })
    }

    /// Repeats `step`, which is given how much has been moved, until that is `total` or it moves
    /// nothing. An error is reported only if nothing was moved; the next call meets it again.
    async fn transfer(
        &self,
        total: usize,
        timeout: Timeout,
        mut step: impl FnMut(&mut Connection<D>, usize) -> Result<Option<usize>>,
    ) -> Result<usize> {
        let mut done = 0;
        loop {
            let attempt = |state: &mut State<D>| {
                state.open()?.map_or(Ok(None), |connection| step(connection, done))
            };
            match self.monitor.wait(timeout, attempt).await {
                Ok(moved) if moved > 0 && done + moved < total => done += moved,
                Ok(moved) => return Ok(done + moved),
                Err(error) => return if done > 0 { Ok(done) } else { Err(error) },
            }
        }
    }

    /// `sendmsg`.
    pub async fn send(&self, pieces: &[&[u8]], timeout: Timeout) -> Result<usize> {
        let (mut data, _turn) =
            (Gather::new(pieces), (timeout != Timeout::Zero).then(|| lock(&self.sending)));
        self.transfer(data.left(), timeout, |connection, done| connection.write(&mut data, done))
            .await
    }

    /// `riowrite`. It stops short at the end of what the peer has mapped.
    pub async fn send_mapped(&self, data: &[u8], offset: u64, timeout: Timeout) -> Result<usize> {
        let pieces = [data];
        let mut data = Gather::new(&pieces);
        self.transfer(data.left(), timeout, |connection, done| {
            connection.write_mapped(&mut data, done, offset.wrapping_add(done as u64))
        })
        .await
    }

    /// `recvmsg`.
    pub async fn receive(
        &self,
        pieces: &mut [&mut [u8]],
        reading: ReceiveMode,
        timeout: Timeout,
    ) -> Result<usize> {
        let mut room = Scatter::new(pieces);
        let whole = reading == ReceiveMode::All;
        let _turn = (whole && timeout != Timeout::Zero).then(|| lock(&self.receiving));
        self.transfer(if whole { room.left() } else { 0 }, timeout, |connection, _| {
            match room.left() {
                0 => Ok(Some(0)),
                _ => connection.read(&mut room, reading == ReceiveMode::Peek),
            }
        })
        .await
    }

    /// `riomap`.
    ///
    /// # Safety
    ///
    /// The buffer stays mapped, and may be written at any time, until `unmap` or the socket's closing.
    #[allow(unsafe_code)]
    pub unsafe fn map(
        &self,
        start: *mut u8,
        length: usize,
        offset: u64,
        for_peer: bool,
    ) -> Result<()> {
        self.monitor.with(|state| {
            let device = state.id.device()?;
            let connection = state.open()?.ok_or_else(not_connected)?;
            let table = for_peer.then(|| connection.peer.table.entries());
            // SAFETY: `unmap` removes the mapping and closing drops them all, and this function's
            // contract keeps the buffer mapped until then.
            unsafe { connection.mappings.add(&device, start, length, offset, table) }
        })
    }

    /// `riounmap`.
    pub fn unmap(&self, start: usize, length: usize) -> Result<()> {
        self.monitor.with(|state| {
            let connection =
                state.connection.as_mut().ok_or(Error::invalid("nothing is mapped"))?;
            connection.mappings.remove(start, length)
        })
    }

    /// `shutdown`. It waits until the peer's device has what was sent, so that the process may exit,
    /// but not for longer than it lingers without getting any further.
    pub fn shut_down(&self, reading: bool, writing: bool) -> Result<()> {
        // The connections that a listener had not handed over end here, after its lock is released.
        let _backlog = self.monitor.change(|state| {
            let stops_listening = reading && matches!(state.phase, Phase::Listening(_));
            stops_listening.then(|| std::mem::replace(&mut state.phase, Phase::ShutDown))
        });
        let (mut left, linger) = self.monitor.change(|state| {
            let linger = state.options.linger();
            let (Phase::Open, Some(connection)) = (&state.phase, &mut state.connection) else {
                return (0, linger);
            };
            connection.shut_down(reading, writing);
            (if writing { connection.undelivered() } else { 0 }, linger)
        });
        let mut timeout = Timeout::of(linger);
        while left > 0 {
            let fewer = |state: &mut State<D>| {
                Ok(Some(state.open()?.map_or(0, |connection| connection.undelivered()))
                    .filter(|&now| now < left))
            };
            match block_on(self.monitor.wait(timeout, fewer)) {
                Ok(now) => (left, timeout) = (now, Timeout::of(linger)),
                Err(error) if error.errno() == Errno::EINTR => {}
                Err(error) if error.errno() == Errno::EAGAIN => {
                    return Err(Error::new(
                        Errno::ETIMEDOUT,
                        format!("the peer has taken nothing for {linger:?}"),
                    ));
                }
                Err(error) => return Err(error),
            }
        }
        Ok(())
    }

    /// It is closed even if that fails, which means that data may be lost.
    pub(super) fn close(self: &Arc<Self>) -> Result<()> {
        let delivered = self.shut_down(true, true);
        self.service.schedule_probe(self, None);
        self.monitor.change(|state| {
            if let Some(connection) = &mut state.connection {
                connection.mappings = Mappings::new();
                state.hang_up();
            }
            // If the transport refuses, the id ends with the process.
            let _ = state.id.end();
            state.phase = Phase::Closed;
        });
        delivered
    }
}
