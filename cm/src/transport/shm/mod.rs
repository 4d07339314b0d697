//! shm0's connection manager, which behaves as the kernel's does on InfiniBand.
//!
//! Ports are entries in the fabric's folder, and each process takes its messages on a FIFO there. So
//! nothing leaves the host, no daemon is needed, and no id costs a descriptor.
//!
//! - `connection` and `message`: the protocol, without I/O.
//! - `endpoint`, `ports`, `binding` and `path`: an id's addresses.
//! - `multicast`: the addresses of groups.
//! - `hub` and `exchange`: the process's ids on one fabric, and their connections.
//! - `folder`, `network`, `packet` and `arrivals`: reaching other processes.
//! - `manager`: the thread that serves the ids.

mod arrivals;
mod binding;
pub mod connection;
mod endpoint;
mod exchange;
mod folder;
mod hub;
mod manager;
pub mod message;
mod multicast;
mod network;
mod packet;
mod path;
mod ports;

use std::{
    os::fd::{AsFd, BorrowedFd},
    sync::{Arc, Mutex, MutexGuard},
};

use ibvrs_abi::{kernel::ucma::*, rdmacm::*, verbs::*};
use ibvrs_core::{Cookie, Errno, Error, Events, Result, lock};
use zerocopy::IntoBytes;

pub use self::manager::Manager;
use self::{
    connection::{Connection, Stage, notice},
    endpoint::{Endpoint, Queue, Role},
    exchange::Effect,
    hub::{Hub, find},
    message::Message,
};
use super::{Handle, Location, Setting, Transport, event_param};
use crate::{Address, Ece, Params, PrivateData, Reject, verbs::DeviceKey};

/// A channel.
pub struct Shm {
    hub: Arc<Mutex<Hub>>,
    queue: Queue,
    manager: Arc<Manager>,
}

impl Shm {
    pub fn open(manager: &Arc<Manager>) -> Result<Self> {
        let (hub, queue) = (manager.hub()?, Arc::new(Events::new()?));
        Ok(Self { hub, queue, manager: manager.clone() })
    }

    fn check_process(&self) -> Result<()> {
        let cause = "the channel was opened before fork(), and belongs to the parent";
        self.manager.is_ours().then_some(()).ok_or(Error::new(Errno::EACCES, cause))
    }

    fn hub(&self) -> Result<MutexGuard<'_, Hub>> {
        self.check_process().map(|()| lock(&self.hub))
    }

    fn with<T>(&self, id: Handle, act: impl FnOnce(&mut Endpoint) -> Result<T>) -> Result<T> {
        act(find(&mut self.hub()?.ids, id)?)
    }

    fn send(
        &self,
        id: Handle,
        make: impl FnOnce(&mut Connection) -> Result<Message>,
    ) -> Result<()> {
        self.hub()?.change(id, |connection| make(connection).map(Effect::send))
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
        Ok(self.hub()?.create(cookie, self.queue.clone(), space, kind == IBV_QPT_UD).handle)
    }

    fn destroy(&self, id: Handle) -> Result<u32> {
        Ok(self.hub()?.destroy(id))
    }

    fn adopt(&self, id: Handle, _: &dyn Transport) -> Result<u32> {
        self.hub()?.migrate(id, &self.queue)
    }

    fn set(&self, id: Handle, setting: Setting<'_>) -> Result<()> {
        self.with(id, |end| end.set(setting))
    }

    fn bind(&self, id: Handle, address: &Address) -> Result<()> {
        let Hub { ids, fabric, ports, .. } = &mut *self.hub()?;
        find(ids, id)?.bind(fabric, ports, address)
    }

    fn resolve_address(
        &self,
        id: Handle,
        from: Option<&Address>,
        to: &Address,
        _: u32,
    ) -> Result<()> {
        let Hub { ids, fabric, ports, .. } = &mut *self.hub()?;
        find(ids, id)?.resolve_address(fabric, ports, from, to)
    }

    fn resolve_route(&self, id: Handle, _: u32) -> Result<()> {
        self.with(id, Endpoint::resolve_route)
    }

    fn resolve_service(&self, _: Handle, _: &str) -> Result<()> {
        Err(Error::unsupported("service records"))
    }

    fn location(&self, id: Handle) -> Result<Location> {
        let Hub { ids, fabric, .. } = &mut *self.hub()?;
        let (end, key) = (find(ids, id)?, DeviceKey { guid: fabric.guid().to_be(), index: None });
        let (source, destination, device) =
            (end.source, end.destination, end.is_placed().then_some(key));
        Ok(Location { source, destination, device, port: path::PORT, pkey: path::PKEY })
    }

    fn gids(&self, id: Handle) -> Result<[ibv_gid; 2]> {
        let Hub { ids, fabric, .. } = &mut *self.hub()?;
        Ok([fabric.gid(), find(ids, id)?.destination.map(|_| fabric.gid()).unwrap_or_default()])
    }

    fn paths(&self, id: Handle) -> Result<Vec<ibv_path_data>> {
        let Hub { ids, fabric, .. } = &mut *self.hub()?;
        let end = find(ids, id)?;
        let routed = matches!(end.role, Role::Routed | Role::Connected(_));
        Ok(Vec::from_iter(routed.then(|| end.path.unwrap_or_else(|| path::path(fabric)))))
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
        let Hub { ids, fabric, ports, .. } = &mut *self.hub()?;
        find(ids, id)?.listen(fabric, ports)
    }

    fn connect(&self, id: Handle, params: &Params, ece: Ece) -> Result<()> {
        self.hub()?.connect(id, params, ece)
    }

    fn accept(&self, id: Handle, cookie: Cookie, params: &Params, ece: Ece) -> Result<()> {
        let mut hub = self.hub()?;
        let accepted =
            hub.change(id, |connection| connection.accept(params, ece).map(Effect::send));
        // As with the kernel, a request that could not be accepted is rejected, if it is still open.
        accepted.inspect_err(|_| {
            _ = hub.change(id, |connection| {
                connection.reject(Reject::Consumer, &PrivateData::new()).map(Effect::send)
            })
        })?;
        find(&mut hub.ids, id).map(|end| end.cookie = cookie)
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
        self.hub()?.change(id, |connection| connection.assume_ready().map(Effect::raise))
    }

    fn disconnect(&self, id: Handle) -> Result<()> {
        let mut hub = self.hub()?;
        // Data overtakes the hub's thread easily, so the peer may be ready without it knowing.
        if find(&mut hub.ids, id)?.connection()?.stage == Stage::Replied {
            hub.network.receive();
            hub.take_arrivals();
        }
        hub.change(id, |connection| {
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
        self.hub()?.join(id, cookie, group)
    }

    fn leave(&self, group: Handle) -> Result<u32> {
        Ok(self.hub()?.leave(group))
    }

    fn post_event(
        &self,
        id: Handle,
        kind: rdma_cm_event_type,
        status: i32,
        value: u64,
    ) -> Result<()> {
        let event =
            rdma_ucm_event_resp { param: event_param(value.as_bytes()), ..notice(kind, status) };
        find(&mut self.hub()?.ids, id).map(|end| end.raise(event))
    }

    fn next_event(&self) -> Result<rdma_ucm_event_resp> {
        self.check_process()?;
        self.queue.next().map(|(_, event)| event)
    }
}
