//! Making and accepting connections, which the service thread does event by event.

use std::{
    collections::VecDeque,
    os::fd::OwnedFd,
    sync::{Arc, Weak},
};

use ibvrs_abi::rdmacm::*;
use ibvrs_cm::{Address, Detail, Params, PrivateData, Reject, Setting};
use ibvrs_core::{Errno, Error, Result, log};
use zerocopy::IntoBytes;

use super::{Phase, State, Stream, connection::Connection, wire::ConnData};
use crate::{
    reserve_number,
    service::Event,
    verbs::{DataPath, Queues},
};

/// Each try to resolve an address or a route may take twice as long as the last, from a second on.
const TRIES: u32 = 7;
/// Requests are accepted as they come, whatever the backlog, until this many wait for the program.
const MIN_BACKLOG: usize = 1024;
/// A request to a GID starts with room for the header that one to an IP address has.
const IP_HEADER: usize = 36;

/// A listener's connections that the application has not taken.
pub struct Backlog<D: DataPath> {
    limit: usize,
    opening: Vec<Pending<D>>,
    ready: VecDeque<Pending<D>>,
    /// What the process lacked for a request, until `accept` has reported it.
    shortage: Option<Error>,
}

/// A connection, and its descriptor. Were that made later, a long backlog could leave none for it.
pub type Pending<D> = (Arc<Stream<D>>, OwnedFd);

impl<D: DataPath> Backlog<D> {
    pub fn new(limit: i32) -> Self {
        Self {
            limit: MIN_BACKLOG.max(limit.max(0) as usize),
            opening: Vec::new(),
            ready: VecDeque::new(),
            shortage: None,
        }
    }

    pub fn is_readable(&self) -> bool {
        !self.ready.is_empty() || self.shortage.is_some()
    }

    pub fn take(&mut self) -> Result<Option<Pending<D>>> {
        match self.ready.pop_front() {
            None => self.shortage.take().map_or(Ok(None), Err),
            ready => Ok(ready),
        }
    }
}

impl<D: DataPath> Stream<D> {
    pub(crate) fn handle_event(self: &Arc<Self>, event: &Event<D>) {
        if event.kind == RDMA_CM_EVENT_CONNECT_REQUEST {
            return self.answer(event).unwrap_or_else(|error| {
                log::warn(format_args!("an rsocket rejects a request: {error}"));
                // Dropping the id would reject it too.
                let _ = event.id.reject(Reject::Consumer, &PrivateData::new());
                self.note_shortage(error);
            });
        }
        let (listener, is_open) = self.monitor.change(|state| {
            let listener = match &state.phase {
                Phase::Accepting(listener) => listener.upgrade(),
                _ => None,
            };
            state.handle_event(event).unwrap_or_else(|error| state.give_up(error));
            (
                listener.filter(|_| !matches!(state.phase, Phase::Accepting(_))),
                matches!(state.phase, Phase::Open),
            )
        });
        listener.iter().for_each(|listener| {
            listener.monitor.change(|state| {
                if let Phase::Listening(Backlog { opening, ready, .. }) = &mut state.phase {
                    let opened =
                        opening.extract_if(.., |(other, _)| Arc::ptr_eq(other, self)).last();
                    ready.extend(opened.filter(|_| is_open));
                    state.arrivals += u64::from(is_open);
                }
            })
        });
    }

    /// Has `accept` fail as TCP's does, if it was for lack of something that a request was rejected.
    fn note_shortage(&self, error: Error) {
        self.monitor.change(|state| {
            if let Phase::Listening(backlog) = &mut state.phase
                && error.is_shortage()
            {
                backlog.shortage = Some(error);
                state.arrivals += 1;
            }
        });
    }

    /// Accepts a request to this listener.
    fn answer(self: &Arc<Self>, event: &Event<D>) -> Result<()> {
        let options = self.monitor.with(|state| match &state.phase {
            Phase::Listening(backlog)
                if backlog.opening.len() + backlog.ready.len() < backlog.limit =>
            {
                Ok(state.options.clone())
            }
            _ => Err(Error::new(Errno::ECONNREFUSED, "the listener is full, or shut down")),
        })?;
        let number = reserve_number()?;
        let stream = Self::around(self.service.clone(), event.id.clone(), self.any, options);
        stream.monitor.with(|state| state.accept(event, Arc::downgrade(self)))?;
        self.monitor.with(|state| {
            if let Phase::Listening(backlog) = &mut state.phase {
                backlog.opening.push((stream, number));
            }
        });
        Ok(())
    }
}

impl<D: DataPath> State<D> {
    pub(super) fn resolve(&mut self, to: Address, tries: u32) -> Result<()> {
        self.id.resolve_address(None, &to, 1000 << tries)?;
        self.phase = Phase::Connecting { to, tries };
        Ok(())
    }

    fn handle_event(&mut self, event: &Event<D>) -> Result<()> {
        let timed_out = event.status == -(Errno::ETIMEDOUT as i32);
        match (&mut self.phase, event.kind) {
            (_, RDMA_CM_EVENT_ADDR_CHANGE | RDMA_CM_EVENT_TIMEWAIT_EXIT) => {}
            (Phase::Connecting { tries, .. }, RDMA_CM_EVENT_ADDR_RESOLVED) => {
                *tries = 0;
                match &self.options.route[..] {
                    [] => self.id.resolve_route(1000)?,
                    paths => self.id.set(Setting::Path(paths))?,
                }
            }
            (&mut Phase::Connecting { to, tries }, RDMA_CM_EVENT_ADDR_ERROR)
                if timed_out && tries + 1 < TRIES =>
            {
                self.resolve(to, tries + 1)?
            }
            (Phase::Connecting { tries, .. }, RDMA_CM_EVENT_ROUTE_ERROR)
                if timed_out && *tries + 1 < TRIES =>
            {
                *tries += 1;
                self.id.resolve_route(1000 << *tries)?;
            }
            (Phase::Connecting { .. }, RDMA_CM_EVENT_ROUTE_RESOLVED) => self.request()?,
            (Phase::Connecting { .. }, RDMA_CM_EVENT_ESTABLISHED) => {
                let (_, peer) = conn_data(event, 0)?;
                self.connection.iter_mut().for_each(|connection| connection.set_peer(peer));
                self.phase = Phase::Open;
            }
            (Phase::Accepting(_), RDMA_CM_EVENT_ESTABLISHED) => self.phase = Phase::Open,
            // The event that says it was established may have been lost, and data may have come.
            (
                Phase::Accepting(_) | Phase::Open,
                RDMA_CM_EVENT_DISCONNECTED | RDMA_CM_EVENT_DEVICE_REMOVAL,
            ) => {
                self.phase = Phase::Open;
                self.hang_up();
                if let Some(connection) = &mut self.connection {
                    connection.progress();
                    connection.end();
                }
            }
            (Phase::Open | Phase::Fresh | Phase::ShutDown | Phase::Failed | Phase::Closed, _) => {}
            (_, RDMA_CM_EVENT_DEVICE_REMOVAL) => {
                return Err(Error::new(Errno::ENODEV, "the device has been removed"));
            }
            (Phase::Listening(_), _) => {}
            _ => {
                return event.outcome().and(Err(Error::new(Errno::ECONNRESET, "the peer gave up")));
            }
        }
        Ok(())
    }

    fn give_up(&mut self, error: Error) {
        (self.phase, self.error, self.connection) = (Phase::Failed, Some(error), None);
        self.hang_up();
    }

    /// Makes the queues, and returns the connection data after `preamble` zeros.
    fn create_queues(&mut self, preamble: usize) -> Result<(&mut Connection<D>, PrivateData)> {
        let connection =
            self.connection.insert(Connection::new(&self.id.device()?, &mut self.options)?);
        let queues = self.id.public_id().queues.get_or_init(|| connection.notifier.queues.clone());
        self.id.prepare_qp(&queues.qp())?;
        let conn_data = connection.open()?.encode();
        Ok((
            connection,
            std::iter::repeat_n(0, preamble).chain(conn_data.as_bytes().iter().copied()).collect(),
        ))
    }

    fn preamble(&self) -> usize {
        if matches!(self.id.route().source, Some(Address::Ib(_))) { IP_HEADER } else { 0 }
    }

    fn request(&mut self) -> Result<()> {
        let (_, private_data) = self.create_queues(self.preamble())?;
        // No stream reads, but an iWARP adapter may do so once as it connects.
        let initiator_depth = self.id.device()?.attributes().is_iwarp().into();
        let params = Params {
            private_data,
            responder_resources: 0,
            initiator_depth,
            flow_control: 1,
            ..Default::default()
        };
        self.id.connect(Some(params))
    }

    fn accept(&mut self, event: &Event<D>, listener: Weak<Stream<D>>) -> Result<()> {
        let (params, peer) = conn_data(event, self.preamble())?;
        let (connection, private_data) = self.create_queues(0)?;
        connection.accept(peer);
        self.phase = Phase::Accepting(listener);
        self.id.accept(Some(Params { private_data, ..params.clone() }))
    }
}

fn conn_data<D: DataPath>(event: &Event<D>, preamble: usize) -> Result<(&Params, ConnData)> {
    let refuse = |fault| Error::new(Errno::EOPNOTSUPP, format!("the peer is no rsocket: {fault}"));
    let Detail::Connection(params) = &event.detail else {
        return Err(refuse("it is a UD service"));
    };
    Ok((
        params,
        ConnData::parse(params.private_data.get(preamble..).unwrap_or_default()).map_err(refuse)?,
    ))
}
