//! All of a process's ids on one fabric, and their timers.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::{Duration, Instant},
};

use ibvrs_abi::{kernel::ucma::rdma_ucm_event_resp, rdmacm::*};
use ibvrs_core::{Cookie, Error, Keeper, Result};
use ibvrs_shm::Fabric;

use super::{
    connection::new_event,
    exchange::Effect,
    folder::Folder,
    host::Host,
    id::{EventQueue, IdState, ShmId},
    multicast::{self, Membership},
    network::Network,
    packet::ConnectionId,
    ports::Ports,
    transit::Transit,
};
use crate::{Address, transport::Handle};

pub struct IdTable {
    pub host: Host,
    pub ports: Ports,
    pub network: Network,
    pub transit: Transit,
    pub ids: BTreeMap<Handle, ShmId>,
    /// The ids that have a peer, in the order of the peers' processes.
    pub connections: BTreeMap<ConnectionId, Handle>,
    memberships: BTreeMap<Handle, Membership>,
    last_handle: Handle,
    deadlines: BTreeSet<(Instant, Handle)>,
    /// When the thread wakes by itself. It is woken only to make that sooner.
    next_wakeup: Option<Instant>,
    retired: bool,
}

pub fn find(ids: &mut BTreeMap<Handle, ShmId>, id: Handle) -> Result<&mut ShmId> {
    ids.get_mut(&id).ok_or(Error::invalid("the id has been destroyed"))
}

impl IdTable {
    pub fn new(fabric: &Fabric, guid: u64) -> Result<Self> {
        let host = Host::of(fabric, guid)?;
        let (folder, keeper) = (Folder::prepare(fabric)?, Keeper::get()?);
        Ok(Self {
            network: Network::start(folder.clone(), &keeper)?,
            ports: Ports::new(folder, (host.id, host.namespace), keeper),
            host,
            transit: Transit::default(),
            ids: BTreeMap::new(),
            connections: BTreeMap::new(),
            memberships: BTreeMap::new(),
            last_handle: 0,
            deadlines: BTreeSet::new(),
            next_wakeup: None,
            retired: false,
        })
    }

    /// Wakes the thread, to find that it is no longer needed.
    pub fn retire(&mut self) {
        self.retired = true;
        self.network.arrivals.wake();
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
            if !used {
                return handle;
            }
        }
    }

    pub fn create(
        &mut self,
        cookie: Cookie,
        queue: EventQueue,
        space: rdma_port_space,
        datagram: bool,
    ) -> &mut ShmId {
        let handle = self.new_handle();
        self.ids.entry(handle).or_insert(ShmId::new(handle, cookie, queue, space, datagram))
    }

    pub fn destroy(&mut self, id: Handle) -> u32 {
        self.set_deadline(id, None);
        let groups = self.ids.get(&id).map(|end| end.groups.clone()).unwrap_or_default();
        groups.into_iter().for_each(|group| _ = self.leave(group));
        // The port goes first, so that a peer that learns of the end finds it free.
        if let Some(port) = self.ids.get_mut(&id).and_then(|end| end.port.take()) {
            self.ports.release(port);
        }
        self.detach(id);
        let Some(ended) = self.ids.remove(&id) else { return 0 };
        // Requests that the application has not seen go with their listener.
        let (unread, read) = ended.queue.withdraw(id.into());
        unread.iter().filter(|event| event.id != id).for_each(|event| _ = self.destroy(event.id));
        ended.reported.wrapping_add(read)
    }

    pub fn migrate(&mut self, id: Handle, to: &EventQueue) -> Result<u32> {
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
        let path = member.check_may_join()?;
        member.groups.push(handle);
        self.memberships.insert(handle, Membership { id, reported: 0 });
        let event =
            rdma_ucm_event_resp { id, ..multicast::answer(group, &path, member.space, cookie) };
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

    pub fn set_deadline(&mut self, id: Handle, after: Option<Duration>) {
        let Some(end) = self.ids.get_mut(&id) else { return };
        let deadline = after.map(|after| Instant::now() + after);
        if let Some(old) = std::mem::replace(&mut end.deadline, deadline) {
            self.deadlines.remove(&(old, id));
        }
        self.deadlines.extend(deadline.map(|deadline| (deadline, id)));
        if deadline.is_some_and(|deadline| {
            self.next_wakeup.is_none_or(|next_wakeup| deadline < next_wakeup)
        }) {
            self.next_wakeup = deadline;
            self.network.arrivals.wake();
        }
    }

    /// Deals with what has arrived and what is due, and returns when to do so again at the latest.
    pub fn progress(&mut self) -> Option<Instant> {
        self.take_arrivals();
        let held = self.take_from_transit();
        let now = Instant::now();
        while let Some(&(_, id)) = self.deadlines.first().filter(|(deadline, _)| *deadline <= now) {
            self.set_deadline(id, None);
            let Some(end) = self.ids.get_mut(&id) else { continue };
            let outcome = match (&end.state, end.pending.take()) {
                (&IdState::Resolving { to, until }, _) => self.go_on_resolving(id, to, until),
                (_, Some(pending)) => self.retry_request(id, *pending),
                _ => self.change(id, |connection| Ok(Effect::raise(connection.time_out()))),
            };
            // Only a resolution can fail, if the host's addresses cannot be listed.
            if let Some((error, end)) = outcome.err().zip(self.ids.get(&id)) {
                end.raise(new_event(RDMA_CM_EVENT_ADDR_ERROR, -(error.errno() as i32)));
            }
        }
        self.next_wakeup =
            self.deadlines.first().map(|&(deadline, _)| deadline).into_iter().chain(held).min();
        self.next_wakeup
    }
}
