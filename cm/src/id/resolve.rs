//! Giving an id its addresses, its device and its path.

use ibvrs_abi::rdmacm::*;
use ibvrs_core::{Errno, Error, Result};
use libc::AF_IB;

use super::{Id, PublicId, State};
use crate::{
    Address,
    addrinfo::AddrInfo,
    verbs::{Device, DeviceAttributes},
};

/// How far the lookup of a name has come.
pub enum AddrInfoState {
    None,
    Pending,
    Found(Vec<AddrInfo>),
}

impl<F: PublicId> Id<F> {
    /// Takes a local address. Unless it is a wildcard, that chooses the device.
    pub fn bind(&self, address: &Address) -> Result<()> {
        let state = &mut *self.state();
        state.transport().and_then(|(transport, id)| transport.bind(id, address))?;
        self.query_addresses(state)
    }

    /// [`bind`](Self::bind), as `rdma_bind_addr` does it.
    ///
    /// With the kernel a loopback address chooses no device, and on shm0 it does, so that servers can be
    /// tested there. But libfabric binds a synchronous id to any port of the loopback just to ask, and if that
    /// has a device, gives all its endpoints the address 127.0.0.1. Such an id gets the kernel's answer.
    pub fn bind_for_c(&self, address: &Address) -> Result<()> {
        if address.port() != 0 || !address.host().is_loopback() || self.private_channel().is_none()
        {
            return self.bind(address);
        }
        let state = &mut *self.state();
        let (transport, id) = state.transport()?;
        transport.bind(id, address)?;
        state.route.source = transport.addresses(id)?.source;
        self.public_id.set_route(&state.route);
        Ok(())
    }

    /// Starts to accept requests.
    pub fn listen(&self, backlog: i32) -> Result<()> {
        let state = &mut *self.state();
        state.transport().and_then(|(transport, id)| transport.listen(id, backlog))?;
        // An id that was not bound has just been given a port.
        if state.route.source.is_none() { self.query_addresses(state) } else { Ok(()) }
    }

    /// Starts to find the device that reaches `to`, taking at most `ms` milliseconds.
    pub fn resolve_address(&self, from: Option<&Address>, to: &Address, ms: u32) -> Result<()> {
        let state = &mut *self.state();
        state
            .transport()
            .and_then(|(transport, id)| transport.resolve_address(id, from, to, ms))?;
        state.route.destination = Some(*to);
        self.public_id.set_route(&state.route);
        Ok(())
    }

    /// Starts to find the path.
    pub fn resolve_route(&self, ms: u32) -> Result<()> {
        let state = self.state();
        state.device()?;
        state.transport().and_then(|(transport, id)| transport.resolve_route(id, ms))
    }

    /// Starts to ask the subnet who provides `service`. The id must be bound to a GID.
    pub fn resolve_service(&self, service: &str) -> Result<()> {
        let state = &mut *self.state();
        state.lookup.check_idle()?;
        state.transport().and_then(|(transport, id)| transport.resolve_service(id, service))?;
        state.lookup = AddrInfoState::Pending;
        Ok(())
    }

    /// Keeps what a lookup by name found, and raises the event that says so.
    pub fn announce_lookup(&self, found: AddrInfo) -> Result<()> {
        let state = &mut *self.state();
        state.lookup.check_idle()?;
        let (transport, id) = state.transport()?;
        // The kernel lets a program raise only two kinds of event, so one carries the real kind.
        transport.post_event(
            id,
            RDMA_CM_EVENT_INTERNAL,
            0,
            RDMA_CM_EVENT_ADDRINFO_RESOLVED.0.into(),
        )?;
        state.lookup = AddrInfoState::Found(vec![found]);
        Ok(())
    }

    /// Takes the result of either lookup.
    pub fn take_lookup(&self) -> Result<Vec<AddrInfo>> {
        let lookup = &mut self.state().lookup;
        let AddrInfoState::Found(found) = lookup else {
            return Err(Error::new(Errno::ENOENT, "no lookup has finished on this id"));
        };
        let found = std::mem::take(found);
        *lookup = AddrInfoState::None;
        Ok(found)
    }

    /// Learns the addresses, and the device and the GIDs once there is one.
    pub(super) fn query_addresses(&self, state: &mut State<F>) -> Result<()> {
        let found = state.transport().and_then(|(transport, id)| transport.addresses(id))?;
        if let (None, Some(key)) = (&state.device, found.device) {
            let device = F::Device::find(&state.transport_id()?.channel.registry, key)?;
            self.public_id.set_device(state.device.insert(device));
            (state.route.port, state.route.pkey) = (found.port, found.pkey);
        }
        // The kernel tells no GIDs on RoCE, where they are the IP addresses.
        let is_kernels_roce = |it: &DeviceAttributes| it.is_kernels && it.is_roce(found.port);
        let roce = state.device.as_ref().map(|device| is_kernels_roce(device.attributes()));
        [state.route.sgid, state.route.dgid] = match (roce, found.source, found.destination) {
            (None, ..) => Default::default(),
            (Some(true), Some(from), Some(to)) => [from.gid(), to.gid()],
            _ => state.transport().and_then(|(transport, id)| transport.gids(id))?,
        };
        state.route.source = found.source;
        state.route.destination = found.destination.or(state.route.destination);
        self.public_id.set_route(&state.route);
        Ok(())
    }

    pub(super) fn query_paths(&self, state: &mut State<F>) -> Result<()> {
        if !state.device()?.attributes().is_iwarp() {
            state.route.paths =
                state.transport().and_then(|(transport, id)| transport.paths(id))?;
            self.public_id.set_route(&state.route);
        }
        Ok(())
    }

    pub(super) fn query_services(&self, state: &mut State<F>) -> Result<()> {
        state.lookup = AddrInfoState::None;
        let services = state.transport().and_then(|(transport, id)| transport.services(id))?;
        if services.is_empty() {
            return Err(Error::new(Errno::ENOENT, "the subnet knows no such service"));
        }
        self.query_addresses(state)?;
        let found = services.iter().map(|service| AddrInfo {
            flags: RAI_SA,
            family: AF_IB,
            space: RDMA_PS_IB,
            destination: Some(Address::Ib(sockaddr_ib {
                sib_pkey: service.pkey,
                sib_sid: service.id,
                sib_sid_mask: u64::MAX,
                ..Address::service(service.gid, RDMA_PS_IB, 0)
            })),
            ..Default::default()
        });
        state.lookup = AddrInfoState::Found(found.collect());
        Ok(())
    }
}

impl AddrInfoState {
    fn check_idle(&self) -> Result<()> {
        let busy =
            Error::new(Errno::EBUSY, "the result of the id's last lookup has not been taken");
        matches!(self, Self::None).then_some(()).ok_or(busy)
    }
}
