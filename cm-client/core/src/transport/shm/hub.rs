//! All of a process's ids on one fabric, with their sockets and their timers.

use std::{
    collections::{BTreeSet, HashMap},
    os::fd::OwnedFd,
    sync::Arc,
    time::{Duration, Instant},
};

use ibvrs_abi::{kernel::ucma::rdma_ucm_event_resp, rdmacm::*};
use ibvrs_core::{Cookie, Error, Result, log};
use ibvrs_shm::Fabric;

use super::{
    connection::{ANSWER, Connection, Stage},
    endpoint::{Call, Endpoint, Queue, Role},
    message::Message,
    multicast::{self, Membership},
    ports::{Ports, Span},
    sockets::{self, Heard, TIMER, Watcher},
};
use crate::{Address, Ece, Params, PrivateData, Reject, transport::Handle};

/// How soon a listener tries again when the process has run out of descriptors.
const RETRY: Duration = Duration::from_millis(100);
/// A request that finds no listener is tried again after pauses that double. Programs tell their
/// peer a port and listen a moment later, and a network's delays hide that from them.
const FIRST_PAUSE: Duration = Duration::from_millis(1);
const LAST_PAUSE: Duration = Duration::from_millis(64);

pub struct Hub {
    pub fabric: Fabric,
    pub ports: Ports,
    pub ids: HashMap<Handle, Endpoint>,
    memberships: HashMap<Handle, Membership>,
    last_handle: Handle,
    watcher: Arc<Watcher>,
    deadlines: BTreeSet<(Instant, Handle)>,
    /// When the timer goes off. It is moved only to be sooner.
    alarm: Option<Instant>,
    retired: bool,
}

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

pub fn find(ids: &mut HashMap<Handle, Endpoint>, id: Handle) -> Result<&mut Endpoint> {
    ids.get_mut(&id).ok_or(Error::invalid("the id has been destroyed"))
}

impl Hub {
    pub fn new(fabric: &Fabric, watcher: Arc<Watcher>) -> Result<Self> {
        Ok(Self {
            fabric: fabric.clone(),
            ports: Ports::new(fabric)?,
            ids: HashMap::new(),
            memberships: HashMap::new(),
            last_handle: TIMER,
            watcher,
            deadlines: BTreeSet::new(),
            alarm: None,
            retired: false,
        })
    }

    /// Wakes the thread, to find that it is no longer needed.
    pub fn retire(&mut self) {
        self.retired = true;
        self.watcher.wake_at(Instant::now());
    }

    pub fn is_retired(&self) -> bool {
        self.retired
    }

    /// Ids and memberships share handles, since a channel counts its events by handle.
    fn new_handle(&mut self) -> Handle {
        loop {
            let handle = self.last_handle.wrapping_add(1);
            self.last_handle = handle;
            let used = self.ids.contains_key(&handle) || self.memberships.contains_key(&handle);
            if handle != TIMER && !used {
                return handle;
            }
        }
    }

    pub fn create(
        &mut self,
        cookie: Cookie,
        queue: Queue,
        space: rdma_port_space,
        datagram: bool,
    ) -> &mut Endpoint {
        let handle = self.new_handle();
        self.ids.entry(handle).or_insert(Endpoint::new(handle, cookie, queue, space, datagram))
    }

    pub fn destroy(&mut self, id: Handle) -> u32 {
        self.set_deadline(id, None);
        let groups = self.ids.get(&id).map(|end| end.groups.clone()).unwrap_or_default();
        groups.into_iter().for_each(|group| _ = self.leave(group));
        let Some(ended) = self.ids.remove(&id) else { return 0 };
        if let Role::Listening(span) = &ended.role {
            sockets::unlist(&self.fabric, span);
        }
        ended.socket.into_iter().for_each(|socket| self.watcher.close(socket));
        ended.claim.into_iter().for_each(|claim| self.ports.release(claim));
        // Requests that the application has not seen go with their listener.
        let (unread, read) = ended.queue.withdraw(id.into());
        unread.iter().filter(|event| event.id != id).for_each(|event| _ = self.destroy(event.id));
        ended.reported.wrapping_add(read)
    }

    pub fn migrate(&mut self, id: Handle, to: &Queue) -> Result<u32> {
        let moved = find(&mut self.ids, id)?;
        let from = std::mem::replace(&mut moved.queue, to.clone());
        let mut reported = moved.reported;
        for handle in [&[id], &moved.groups[..]].concat() {
            let (unread, read) = from.withdraw(handle.into());
            reported = reported.wrapping_add(read);
            self.memberships.entry(handle).and_modify(|membership| membership.reported += read);
            for event in unread {
                find(&mut self.ids, event.id)?.queue = to.clone();
                to.raise(handle.into(), event);
            }
        }
        find(&mut self.ids, id)?.reported = reported;
        Ok(reported)
    }

    pub fn join(&mut self, id: Handle, cookie: Cookie, group: &Address) -> Result<Handle> {
        let handle = self.new_handle();
        let member = find(&mut self.ids, id)?;
        member.check_may_join()?;
        member.groups.push(handle);
        self.memberships.insert(handle, Membership { id, reported: 0 });
        let event = rdma_ucm_event_resp { id, ..multicast::answer(group, member.space, cookie) };
        member.queue.raise(handle.into(), event);
        Ok(handle)
    }

    /// As with the kernel, a group's events count for the id too.
    pub fn leave(&mut self, group: Handle) -> u32 {
        let Some(Membership { id, reported }) = self.memberships.remove(&group) else { return 0 };
        let Some(member) = self.ids.get_mut(&id) else { return reported };
        member.groups.retain(|&other| other != group);
        let read = member.queue.forget(group.into());
        member.reported = member.reported.wrapping_add(read);
        reported + read
    }

    pub fn listen(&mut self, id: Handle) -> Result<()> {
        let listener = find(&mut self.ids, id)?;
        let span = listener.reserve(&self.fabric, &mut self.ports)?;
        let socket = sockets::listen(&self.fabric, &span)?;
        self.watcher.watch(&socket, id)?;
        (listener.role, listener.socket) = (Role::Listening(span), Some(socket));
        Ok(())
    }

    pub fn connect(&mut self, id: Handle, params: &Params, ece: Ece) -> Result<()> {
        let caller = find(&mut self.ids, id)?;
        let (Role::Routed, Some(from), Some(to)) =
            (&caller.role, caller.source, caller.destination)
        else {
            return Err(Error::invalid("the id has no route, or has connected already"));
        };
        let (connection, request) = Connection::request(params, ece, caller.datagram, [from, to])?;
        let space = match to {
            Address::Ib(ib) => rdma_port_space((u64::from_be(ib.sib_sid) >> 16) as u32),
            Address::Ip(_) => caller.space,
        };
        // Not even a wildcard listens at a group's address.
        let spans = Span::around(space, &to).ok().filter(|_| !to.host().is_multicast());
        let spans = spans.map_or(Vec::new(), Vec::from);
        let socket = sockets::call(&self.fabric, &spans)?;
        caller.role = Role::Connected(connection.into());
        self.deliver(id, Call { request, spans, pause: FIRST_PAUSE }, socket)
    }

    /// Sends a request if a listener took the call, and otherwise tries again or gives up.
    fn deliver(&mut self, id: Handle, call: Call, socket: Option<OwnedFd>) -> Result<()> {
        let caller = find(&mut self.ids, id)?;
        if let Some(socket) = socket.filter(|socket| self.watcher.watch(socket, id).is_ok()) {
            caller.socket = Some(socket);
            return self.change(id, |_| Ok(Effect::send(call.request)));
        }
        if call.pause <= LAST_PAUSE {
            let pause = call.pause;
            caller.call = Some(Box::new(Call { pause: 2 * pause, ..call }));
            self.set_deadline(id, Some(pause));
            return Ok(());
        }
        // InfiniBand knows only ports. A listener for other addresses gets the request, and refuses.
        let elsewhere = call.spans.first().is_some_and(|span| self.ports.has_listener(span));
        let refusal = if elsewhere { Reject::Consumer } else { Reject::NoListener };
        self.change(id, |connection| {
            Ok(Effect::raise(connection.rejected(refusal, PrivateData::new())))
        })
    }

    /// Changes an id's connection, and brings its socket and its timer in line with the new stage.
    pub fn change(
        &mut self,
        id: Handle,
        change: impl FnOnce(&mut Connection) -> Result<Effect>,
    ) -> Result<()> {
        let end = find(&mut self.ids, id)?;
        let connection = end.connection()?;
        let before = connection.stage;
        let (Effect { send, raise }, stage) = (change(connection)?, connection.stage);
        if let Some((socket, message)) = end.socket.as_ref().zip(send) {
            sockets::send(socket, &message);
        }
        match stage {
            Stage::Closing => end.socket.iter().for_each(sockets::end_sending),
            Stage::TimeWait | Stage::Ended => {
                end.socket.take().into_iter().for_each(|socket| self.watcher.close(socket))
            }
            _ => {}
        }
        raise.into_iter().for_each(|event| end.raise(event));
        end.call.take_if(|_| stage != before);
        if stage != before || end.deadline.is_none() {
            self.set_deadline(id, stage.limit());
        }
        Ok(())
    }

    /// Deals with whatever has arrived for an id.
    pub fn attend(&mut self, id: Handle) {
        match self.ids.get(&id).map(|end| &end.role) {
            Some(Role::Listening(_)) => self.take_callers(id),
            Some(&Role::Caller(listener)) => self.greet(id, listener),
            Some(Role::Connected(_)) => self.hear(id),
            None if id == TIMER => self.expire(),
            _ => {}
        }
    }

    fn receive(&self, id: Handle) -> Heard {
        let socket = self.ids.get(&id).and_then(|end| Some((end.socket.as_ref()?, end.datagram)));
        socket.map_or(Heard::Nothing, |(socket, datagram)| sockets::receive(socket, datagram))
    }

    fn take_callers(&mut self, id: Handle) {
        while let Some(Endpoint { socket: Some(listening), queue, space, datagram, .. }) =
            self.ids.get(&id)
        {
            let socket = match sockets::answer(listening) {
                Ok(Some(socket)) => socket,
                Ok(None) => return,
                Err(error) => {
                    log::warn(format_args!("a listener on shm0 {error}"));
                    return self.set_deadline(id, Some(RETRY));
                }
            };
            let watcher = self.watcher.clone();
            let caller = self.create(0, queue.clone(), *space, *datagram);
            let (handle, watched) = (caller.handle, watcher.watch(&socket, caller.handle));
            (caller.role, caller.socket) = (Role::Caller(id), Some(socket));
            match watched {
                Ok(()) => self.set_deadline(handle, Some(ANSWER)),
                Err(_) => _ = self.destroy(handle),
            }
        }
    }

    /// Turns a socket's first message into a request to the application.
    fn greet(&mut self, id: Handle, listener: Handle) {
        let request = match self.receive(id) {
            Heard::Nothing => return,
            Heard::Message(message) => Some(*message),
            Heard::Garbage(fault) => {
                complain(fault);
                None
            }
            Heard::End => None,
        };
        let [Some(caller), listener] = self.ids.get_disjoint_mut([&id, &listener]) else { return };
        match (request, listener) {
            (Some(Message::Request { terms, datagram, source, destination }), Some(listener))
                if datagram == listener.datagram =>
            {
                let (connection, event) =
                    Connection::requested(terms, datagram, matches!(destination, Address::Ip(_)));
                (caller.source, caller.destination) =
                    (Some(destination.or_loopback()), Some(source));
                (caller.role, caller.queue) =
                    (Role::Connected(connection.into()), listener.queue.clone());
                caller.timeout = listener.timeout;
                let event = rdma_ucm_event_resp { uid: listener.cookie, id, ..event };
                listener.queue.raise(listener.handle.into(), event);
                self.set_deadline(id, None);
                self.hear(id);
            }
            _ => {
                let refusal = Message::Rejection(Reject::NoListener, PrivateData::new());
                caller.socket.iter().for_each(|socket| sockets::send(socket, &refusal));
                self.destroy(id);
            }
        }
    }

    fn hear(&mut self, id: Handle) {
        let mut open = true;
        while open {
            let heard = self.receive(id);
            let _ = self.change(id, |connection| {
                let heard = match heard {
                    Heard::Nothing | Heard::End => {
                        open = false;
                        Ok(matches!(heard, Heard::End).then(|| connection.hear_end()).flatten())
                    }
                    Heard::Message(message) => connection.hear(*message),
                    Heard::Garbage(fault) => Err(fault),
                };
                let raise = heard.unwrap_or_else(|fault| {
                    complain(fault);
                    open = false;
                    let event = connection.hear_end();
                    connection.disconnect();
                    event
                });
                Ok(Effect::raise(raise))
            });
        }
    }

    fn set_deadline(&mut self, id: Handle, after: Option<Duration>) {
        let Some(end) = self.ids.get_mut(&id) else { return };
        let deadline = after.map(|after| Instant::now() + after);
        if let Some(old) = std::mem::replace(&mut end.deadline, deadline) {
            self.deadlines.remove(&(old, id));
        }
        self.deadlines.extend(deadline.map(|deadline| (deadline, id)));
        self.set_alarm();
    }

    fn set_alarm(&mut self) {
        if let Some(&(first, _)) = self.deadlines.first()
            && self.alarm.is_none_or(|alarm| first < alarm)
        {
            self.watcher.wake_at(*self.alarm.insert(first));
        }
    }

    fn expire(&mut self) {
        let now = Instant::now();
        while let Some(&(_, id)) = self.deadlines.first().filter(|(deadline, _)| *deadline <= now) {
            self.set_deadline(id, None);
            if let Some(call) = self.ids.get_mut(&id).and_then(|end| end.call.take()) {
                let socket = sockets::call(&self.fabric, &call.spans).ok().flatten();
                let _ = self.deliver(id, *call, socket);
                continue;
            }
            match self.ids.get(&id).map(|end| &end.role) {
                Some(Role::Listening(_)) => self.take_callers(id),
                Some(Role::Caller(_)) => _ = self.destroy(id),
                _ => _ = self.change(id, |connection| Ok(Effect::raise(connection.time_out()))),
            }
        }
        self.alarm = None;
        self.set_alarm();
    }
}

fn complain(fault: &str) {
    log::warn(format_args!("a connection on shm0 is ended, for a message from its peer: {fault}"));
}
