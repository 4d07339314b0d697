//! Connections between ids: finding the listener, and the packets that follow.

use std::{
    ops::RangeInclusive,
    time::{Duration, Instant},
};

use ibvrs_abi::{kernel::ucma::rdma_ucm_event_resp, rdmacm::*};
use ibvrs_core::{Error, Result, log};

use super::{
    arrivals::Arrival,
    binding::Binding,
    connection::{CmState, Connection, RESPONSE_TIMEOUT},
    folder::ProcessId,
    id::{IdState, PendingRequest, Remote},
    id_table::{IdTable, find},
    message::Message,
    packet::{ConnectionId, Packet},
    path::Path,
    ports::ListenerLookup,
};
use crate::{Address, Ece, Params, PrivateData, Reject, transport::Handle};

/// A request that finds no listener is tried again after pauses that double. Programs tell their
/// peer a port and listen a moment later, and a network's delays hide that from them.
const FIRST_PAUSE: Duration = Duration::from_millis(1);
const LAST_PAUSE: Duration = Duration::from_millis(64);

/// What a change of a connection calls for.
#[derive(Default)]
pub struct Effect {
    pub send: Option<Message>,
    pub raise: Option<rdma_ucm_event_resp>,
}

impl Effect {
    pub fn send(message: Message) -> Self {
        Self { send: Some(message), raise: None }
    }

    pub fn raise(event: impl Into<Option<rdma_ucm_event_resp>>) -> Self {
        Self { send: None, raise: event.into() }
    }
}

impl IdTable {
    pub fn connect(&mut self, id: Handle, params: &Params, ece: Ece) -> Result<()> {
        let active_id = find(&mut self.ids, id)?;
        let (IdState::Routed, Some(from), Some(to)) =
            (&active_id.state, active_id.source, active_id.destination)
        else {
            return Err(Error::invalid("the id has no route, or has connected already"));
        };
        let mtu = active_id.given_path.map(|path| crate::route::mtu_of(&path));
        let (connection, request) =
            Connection::request(params, ece, active_id.datagram, [from, to], mtu)?;
        let space = match to {
            Address::Ib(ib) => rdma_port_space((u64::from_be(ib.sib_sid) >> 16) as u32),
            Address::Ip(_) => active_id.space,
        };
        let pending =
            PendingRequest { request, space, to, pause: FIRST_PAUSE, since: Instant::now() };
        let found = self.look_up(&pending)?;
        find(&mut self.ids, id)?.state = IdState::Connected(connection.into());
        self.deliver(id, pending, found)
    }

    /// Looks on this host, and then on the others that have the address.
    fn look_up(&self, PendingRequest { space, to, .. }: &PendingRequest) -> Result<ListenerLookup> {
        let (host, mut found) = (&self.host, ListenerLookup::Nobody);
        // Not even a wildcard listens at a group's address.
        if to.host().is_multicast() {
            return Ok(found);
        }
        let others = host.other_owners(to);
        let own = (others.is_empty() || host.owns(to)?).then(|| (host.namespace, vec![host.id]));
        let by_namespace = others.chunk_by(|a, b| a.namespace() == b.namespace());
        let others =
            by_namespace.map(|all| (all[0].namespace(), all.iter().map(|it| it.host()).collect()));
        for (namespace, hosts) in own.into_iter().chain(others) {
            match self.ports.look_up((namespace, |host| hosts.contains(&host)), *space, to)? {
                listener @ ListenerLookup::Listener(_) => return Ok(listener),
                ListenerLookup::Elsewhere => found = ListenerLookup::Elsewhere,
                ListenerLookup::Nobody => {}
            }
        }
        Ok(found)
    }

    /// Leads an id's path to the port where its listener is.
    fn aim(&mut self, id: Handle, listener: &Binding, to: &Address) -> Result<[u16; 2]> {
        let end = find(&mut self.ids, id)?;
        let near = self.host.port(end.path.unwrap_or_default().ports[0])?;
        let far = match listener.pinned {
            0 => self.host.port_for(listener.host, to, |port| port.device() == near.device())?,
            pinned => self.host.port(pinned)?,
        };
        let path = Path::between([(near, &end.source.unwrap_or(*to)), (far, to)]);
        (end.path, end.connection()?.address) = (Some(path), path.address());
        Ok(path.ports)
    }

    /// Looks again for the listener of a request that found none.
    pub fn retry_request(&mut self, id: Handle, pending: PendingRequest) -> Result<()> {
        match self.look_up(&pending) {
            Ok(found) => self.deliver(id, pending, found),
            Err(error) => {
                log::warn(format_args!("a request on shm0 fails: {error}"));
                self.change(id, |connection| Ok(Effect::raise(connection.give_up(error.errno()))))
            }
        }
    }

    /// Sends a request if it has a listener, and otherwise tries again or gives up.
    fn deliver(
        &mut self,
        id: Handle,
        pending: PendingRequest,
        found: ListenerLookup,
    ) -> Result<()> {
        let is_open = find(&mut self.ids, id)?.path.is_none_or(|path| self.host.is_open(&path));
        let refusal = match found {
            ListenerLookup::Listener(listener) => {
                let link = ConnectionId { peer: listener.process, is_active: true, active_id: id };
                let ports = self.aim(id, &listener, &pending.to)?;
                let mut packet = Packet::new(self.network.own, link, ports, Some(&pending.request));
                packet.listener = listener.id;
                self.attach(id, link, ports)?;
                self.network.send(link.peer, packet);
                self.set_deadline(id, CmState::ReqSent.limit());
                return Ok(());
            }
            // A rejection would not get through either.
            _ if !is_open && pending.since.elapsed() >= RESPONSE_TIMEOUT => {
                return self.change(id, |connection| Ok(Effect::raise(connection.time_out())));
            }
            _ if !is_open || pending.pause <= LAST_PAUSE => {
                let pause = pending.pause.min(LAST_PAUSE);
                self.set_deadline(id, Some(pause));
                find(&mut self.ids, id)?.pending =
                    Some(Box::new(PendingRequest { pause: 2 * pause, ..pending }));
                return Ok(());
            }
            // InfiniBand knows only ports. A listener for other addresses gets the request, and refuses.
            ListenerLookup::Elsewhere => Reject::Consumer,
            ListenerLookup::Nobody => Reject::NoListener,
        };
        self.change(id, |connection| {
            Ok(Effect::raise(connection.rejected(refusal, PrivateData::new())))
        })
    }

    /// Changes an id's connection, and brings its peer and its timer in line with the new state.
    pub fn change(
        &mut self,
        id: Handle,
        change: impl FnOnce(&mut Connection) -> Result<Effect>,
    ) -> Result<()> {
        let end = find(&mut self.ids, id)?;
        let connection = end.connection()?;
        let before = connection.state;
        let (Effect { send, raise }, state) = (change(connection)?, connection.state);
        if let Some((Remote { link, ports, .. }, message)) = end.remote.zip(send) {
            self.send(link, ports, Some(&message));
        }
        match state {
            CmState::DreqSent => self.end_sending(id),
            CmState::TimeWait | CmState::Idle => self.detach(id),
            _ => {}
        }
        let end = find(&mut self.ids, id)?;
        raise.into_iter().for_each(|event| end.raise(event));
        if state != before {
            end.pending = None;
            self.set_deadline(id, state.limit());
        }
        Ok(())
    }

    fn send(&self, link: ConnectionId, ports: [u16; 2], message: Option<&Message>) {
        self.network.send(link.peer, Packet::new(self.network.own, link, ports, message));
    }

    fn end_sending(&mut self, id: Handle) {
        if let Some(remote) = self.ids.get_mut(&id).and_then(|end| end.remote.as_mut())
            && !std::mem::replace(&mut remote.sent_last, true)
        {
            let Remote { link, ports, .. } = *remote;
            self.send(link, ports, None);
        }
    }

    /// Has the packets of a connection, and the death of its peer, come to this id.
    fn attach(&mut self, id: Handle, link: ConnectionId, ports: [u16; 2]) -> Result<()> {
        find(&mut self.ids, id)?.remote = Some(Remote { link, ports, sent_last: false });
        if self.connections.range(all_with(link.peer)).next().is_none() {
            self.network.watch(link.peer, true);
        }
        self.connections.insert(link, id);
        Ok(())
    }

    /// Tells the id's peer, if it has one, that the connection is over, and ignores what follows.
    pub fn detach(&mut self, id: Handle) {
        self.end_sending(id);
        if let Some(Remote { link, .. }) = self.ids.get_mut(&id).and_then(|end| end.remote.take()) {
            self.connections.remove(&link);
            if self.connections.range(all_with(link.peer)).next().is_none() {
                self.network.watch(link.peer, false);
            }
        }
    }

    /// Deals with whatever has arrived.
    pub fn take_arrivals(&mut self) {
        for arrival in self.network.arrivals.take() {
            match arrival {
                Arrival::Packet(packet) => self.take_from_link(*packet),
                Arrival::Death(process) => self.peer_died(process),
            }
        }
    }

    fn take_from_link(&mut self, packet: Packet) {
        match self.transit.pass(&self.host, packet) {
            Some(packet) => self.take_packet(&packet),
            None => self.network.arrivals.wake(),
        }
    }

    /// Deals with what the links have held up until now, and returns when to do so again.
    pub fn take_from_transit(&mut self) -> Option<Instant> {
        let (packets, next) = self.transit.release(&self.host);
        packets.iter().for_each(|packet| self.take_packet(packet));
        next
    }

    fn take_packet(&mut self, packet: &Packet) {
        // It fails only for an id that has gone, which needs nothing more.
        let _ = match self.connections.get(&packet.connection()) {
            Some(&id) => self.receive(id, packet),
            None => self.take_request(packet),
        };
    }

    /// Turns the first packet of a connection into a request to the application.
    fn take_request(&mut self, packet: &Packet) -> Result<()> {
        let (link, ports) = (packet.connection(), [packet.ports[1], packet.ports[0]]);
        let (info, datagram, source, destination) = match packet.message(false) {
            Some(Ok(Message::Request { info, datagram, source, destination }))
                if !link.is_active =>
            {
                (info, datagram, source, destination)
            }
            Some(Err(fault)) => {
                warn_of_bad_message(fault);
                self.send(link, ports, None);
                return Ok(());
            }
            // It is for a connection that this end has left.
            _ => return Ok(()),
        };
        let listener = self.ids.get(&packet.listener);
        let Some(listener) =
            listener.filter(|it| matches!(it.state, IdState::Listening) && it.datagram == datagram)
        else {
            self.send(
                link,
                ports,
                Some(&Message::Rejection(Reject::NoListener, PrivateData::new())),
            );
            return Ok(());
        };
        let (queue, uid) = (listener.queue.clone(), listener.cookie);
        let (timeout, tos) = (listener.timeout, listener.tos);
        let path = Path::between([
            (self.host.port(ports[0])?, &destination),
            (self.host.port(ports[1])?, &source),
        ]);
        let (connection, event) = Connection::requested(
            info,
            datagram,
            matches!(destination, Address::Ip(_)),
            path.address(),
        );
        let passive_id = self.create(0, queue.clone(), listener.space, datagram);
        (passive_id.source, passive_id.destination) =
            (Some(destination.or_loopback()), Some(source));
        (passive_id.state, passive_id.timeout) = (IdState::Connected(connection.into()), timeout);
        (passive_id.path, passive_id.tos) = (Some(path), tos);
        let id = passive_id.handle;
        queue.raise(packet.listener.into(), rdma_ucm_event_resp { uid, id, ..event });
        self.attach(id, link, ports)
    }

    fn receive(&mut self, id: Handle, packet: &Packet) -> Result<()> {
        let message = packet.message(find(&mut self.ids, id)?.datagram);
        self.change(id, |connection| {
            let received = match message {
                Some(message) => message.and_then(|message| connection.receive(message)),
                None => Ok(connection.peer_ended()),
            };
            Ok(Effect::raise(received.unwrap_or_else(|fault| {
                warn_of_bad_message(fault);
                let event = connection.peer_ended();
                connection.disconnect();
                event
            })))
        })
    }

    /// Its kernel would send the last packet of each of its connections.
    fn peer_died(&mut self, process: ProcessId) {
        for id in Vec::from_iter(self.connections.range(all_with(process)).map(|(_, &id)| id)) {
            let Some(remote) = self.ids.get_mut(&id).and_then(|end| end.remote.as_mut()) else {
                continue;
            };
            let Remote { link, ports: [ours, theirs], .. } = *remote;
            remote.sent_last = true;
            let from_there =
                ConnectionId { peer: self.network.own, is_active: !link.is_active, ..link };
            self.take_from_link(Packet::new(process, from_there, [theirs, ours], None));
        }
    }
}

fn all_with(peer: ProcessId) -> RangeInclusive<ConnectionId> {
    let first = ConnectionId { peer, is_active: false, active_id: Handle::MIN };
    first..=ConnectionId { peer, is_active: true, active_id: Handle::MAX }
}

fn warn_of_bad_message(fault: &str) {
    log::warn(format_args!("a connection on shm0 is ended, for a message from its peer: {fault}"));
}
