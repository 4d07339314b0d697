//! shm0's connection manager, which behaves as the kernel's does on InfiniBand.
//!
//! Ports are entries in the fabric's folder, and each process takes its messages on a FIFO there. So
//! nothing leaves the host, no daemon is needed, and no id costs a descriptor.
//!
//! - `connection` and `message`: the protocol, without I/O.
//! - `id`, `ports` and `binding`: an id's addresses.
//! - `host`, `resolution` and `path`: the ports that they lead to. `transit`: the links between those.
//! - `multicast`: the addresses of groups.
//! - `id_table` and `exchange`: the process's ids on one fabric, and their connections.
//! - `folder`, `network`, `packet` and `arrivals`: reaching other processes.
//! - `manager`: the thread that serves the ids.

mod arrivals;
mod binding;
pub mod connection;
mod exchange;
mod folder;
mod host;
mod id;
mod id_table;
mod manager;
pub mod message;
mod multicast;
mod network;
mod packet;
mod path;
mod ports;
mod resolution;
mod transit;

use std::{
    os::fd::{AsFd, BorrowedFd},
    sync::{Arc, Mutex, MutexGuard},
};

use ibvrs_abi::{kernel::ucma::*, rdmacm::*, verbs::*};
use ibvrs_core::{Cookie, Errno, Error, Events, Result, lock};
use zerocopy::IntoBytes;

pub use self::manager::Manager;
use self::{
    connection::{CmState, Connection, new_event},
    exchange::Effect,
    id::{EventQueue, IdState, ShmId},
    id_table::{IdTable, find},
    message::Message,
};
use super::{Handle, IdAddresses, Setting, Transport, event_param};
use crate::{Address, Ece, Params, PrivateData, Reject, verbs::DeviceKey};

/// A channel.
pub struct Shm {
    table: Arc<Mutex<IdTable>>,
    queue: EventQueue,
    manager: Arc<Manager>,
    /// The port of the only device that its ids can use, if that is so.
    pinned: Option<u16>,
}

impl Shm {
    pub fn open(manager: &Arc<Manager>, only: Option<u64>) -> Result<Self> {
        let (table, queue) = (manager.table()?, Arc::new(Events::new()?));
        let pinned = only.and_then(|guid| Some(lock(&table).host.subnet.find(guid)?.number()));
        Ok(Self { table, queue, manager: manager.clone(), pinned })
    }

    fn check_process(&self) -> Result<()> {
        let cause = "the channel was opened before fork(), and belongs to the parent";
        self.manager.is_ours().then_some(()).ok_or(Error::new(Errno::EACCES, cause))
    }

    fn table(&self) -> Result<MutexGuard<'_, IdTable>> {
        self.check_process().map(|()| lock(&self.table))
    }

    fn with<T>(&self, id: Handle, act: impl FnOnce(&mut ShmId) -> Result<T>) -> Result<T> {
        act(find(&mut self.table()?.ids, id)?)
    }

    fn send(
        &self,
        id: Handle,
        make: impl FnOnce(&mut Connection) -> Result<Message>,
    ) -> Result<()> {
        self.table()?.change(id, |connection| make(connection).map(Effect::send))
    }
}

impl AsFd for Shm {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.queue.as_fd()
    }
}

impl Transport for Shm {
    fn create(&self, cookie: Cookie, space: rdma_port_space, kind: ibv_qp_type) -> Result<Handle> {
        if !ports::SPACES.contains(&space) {
            return Err(Error::invalid(format!("{space:?} is no port space")));
        }
        let mut table = self.table()?;
        let id = table.create(cookie, self.queue.clone(), space, kind == IBV_QPT_UD);
        id.pinned = self.pinned;
        Ok(id.handle)
    }

    fn destroy(&self, id: Handle) -> Result<u32> {
        Ok(self.table()?.destroy(id))
    }

    fn adopt(&self, id: Handle, _: &dyn Transport) -> Result<u32> {
        self.table()?.migrate(id, &self.queue)
    }

    fn set(&self, id: Handle, setting: Setting<'_>) -> Result<()> {
        self.with(id, |end| end.set(setting))
    }

    fn bind(&self, id: Handle, address: &Address) -> Result<()> {
        let IdTable { ids, host, ports, .. } = &mut *self.table()?;
        find(ids, id)?.bind(host, ports, address)
    }

    fn resolve_address(
        &self,
        id: Handle,
        from: Option<&Address>,
        to: &Address,
        ms: u32,
    ) -> Result<()> {
        self.table()?.resolve_address(id, from, to, ms)
    }

    fn resolve_route(&self, id: Handle, _: u32) -> Result<()> {
        self.with(id, ShmId::resolve_route)
    }

    fn resolve_service(&self, _: Handle, _: &str) -> Result<()> {
        Err(Error::unsupported("service records"))
    }

    fn addresses(&self, id: Handle) -> Result<IdAddresses> {
        let IdTable { ids, host, .. } = &mut *self.table()?;
        let &mut ShmId { source, destination, path, .. } = find(ids, id)?;
        let port = path.map(|path| host.port(path.ports[0])).transpose()?;
        let device = port.map(|port| DeviceKey { guid: port.guid().to_be(), index: None });
        Ok(IdAddresses { source, destination, device, port: path::PORT, pkey: path::PKEY })
    }

    fn gids(&self, id: Handle) -> Result<[ibv_gid; 2]> {
        self.with(id, |end| {
            let [ours, theirs] = end.path.unwrap_or_default().gids;
            Ok([ours, end.destination.map(|_| theirs).unwrap_or_default()])
        })
    }

    fn paths(&self, id: Handle) -> Result<Vec<ibv_path_data>> {
        self.with(id, |end| {
            let routed =
                end.path.filter(|_| matches!(end.state, IdState::Routed | IdState::Connected(_)));
            Ok(Vec::from_iter(routed.map(|path| end.given_path.unwrap_or_else(|| path.record()))))
        })
    }

    fn services(&self, _: Handle) -> Result<Vec<ib_user_service_rec>> {
        Err(Error::unsupported("service records"))
    }

    fn qp_attributes(
        &self,
        id: Handle,
        state: ibv_qp_state,
    ) -> Result<(ibv_qp_attr, ibv_qp_attr_mask)> {
        self.with(id, |end| end.qp_attributes(state))
    }

    /// On InfiniBand a request past the backlog is repeated until there is room. Here it waits.
    fn listen(&self, id: Handle, _: i32) -> Result<()> {
        let IdTable { ids, host, ports, .. } = &mut *self.table()?;
        find(ids, id)?.listen(host, ports)
    }

    fn connect(&self, id: Handle, params: &Params, ece: Ece) -> Result<()> {
        self.table()?.connect(id, params, ece)
    }

    fn accept(&self, id: Handle, cookie: Cookie, params: &Params, ece: Ece) -> Result<()> {
        let mut table = self.table()?;
        let accepted =
            table.change(id, |connection| connection.accept(params, ece).map(Effect::send));
        // As with the kernel, a request that could not be accepted is rejected, if it is still open.
        accepted.inspect_err(|_| {
            _ = table.change(id, |connection| {
                connection.reject(Reject::Consumer, &PrivateData::new()).map(Effect::send)
            })
        })?;
        find(&mut table.ids, id).map(|end| end.cookie = cookie)
    }

    fn reject(&self, id: Handle, reason: Reject, data: &PrivateData) -> Result<()> {
        self.send(id, |connection| connection.reject(reason, data))
    }

    fn establish(&self, id: Handle) -> Result<()> {
        self.send(id, Connection::establish)
    }

    fn notify(&self, id: Handle, event: ibv_event_type) -> Result<()> {
        if event != IBV_EVENT_COMM_EST {
            return Err(Error::invalid(format!("a connection on shm0 has no use for {event:?}")));
        }
        self.table()?.change(id, |connection| connection.assume_ready().map(Effect::raise))
    }

    fn disconnect(&self, id: Handle) -> Result<()> {
        let mut table = self.table()?;
        // Data overtakes the manager's thread easily, so the peer may be ready without it knowing.
        if find(&mut table.ids, id)?.connection()?.state == CmState::RepSent {
            table.network.receive();
            table.take_arrivals();
        }
        table.change(id, |connection| {
            connection.disconnect();
            Ok(Effect::default())
        })
    }

    /// Anyone may send to a group, and receiving is a matter between the QP and the device.
    fn join(
        &self,
        id: Handle,
        cookie: Cookie,
        group: &Address,
        _: rdma_cm_mc_join_flags,
    ) -> Result<Handle> {
        self.table()?.join(id, cookie, group)
    }

    fn leave(&self, group: Handle) -> Result<u32> {
        Ok(self.table()?.leave(group))
    }

    fn post_event(
        &self,
        id: Handle,
        kind: rdma_cm_event_type,
        status: i32,
        value: u64,
    ) -> Result<()> {
        let event =
            rdma_ucm_event_resp { param: event_param(value.as_bytes()), ..new_event(kind, status) };
        find(&mut self.table()?.ids, id).map(|end| end.raise(event))
    }

    fn next_event(&self) -> Result<rdma_ucm_event_resp> {
        self.check_process()?;
        self.queue.next().map(|(_, event)| event)
    }
}
