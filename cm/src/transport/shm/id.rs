//! An id on shm0, up to the moment it listens or connects: its options, addresses and port.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use ibvrs_abi::{kernel::ucma::rdma_ucm_event_resp, rdmacm::*, verbs::*};
use ibvrs_core::{Cookie, Errno, Error, Events, Result};

use super::{
    connection::{Connection, new_event},
    host::Host,
    message::Message,
    packet::ConnectionId,
    path::{PORT, PRIMARY, Path},
    ports::{BoundPort, Ports},
};
use crate::{Address, Setting, transport::Handle};

/// A channel's events, each under the handle of the id that counts it.
pub type EventQueue = Arc<Events<rdma_ucm_event_resp>>;

pub enum IdState {
    Idle,
    Bound,
    /// It waits for the link to the host of this address.
    Resolving {
        to: Address,
        until: Instant,
    },
    Resolved,
    Routed,
    Listening,
    Connected(Box<Connection>),
}

/// A request that has found no listener yet.
pub struct PendingRequest {
    pub request: Message,
    pub space: rdma_port_space,
    pub to: Address,
    /// Before the next try.
    pub pause: Duration,
    pub since: Instant,
}

/// The other end of a connection.
#[derive(Clone, Copy)]
pub struct Remote {
    pub link: ConnectionId,
    /// Ours and the peer's.
    pub ports: [u16; 2],
    /// Whether this end has sent its last packet.
    pub sent_last: bool,
}

pub struct ShmId {
    pub handle: Handle,
    /// Zero for an id from a request, until that is accepted.
    pub cookie: Cookie,
    pub queue: EventQueue,
    /// How many events it had on earlier channels.
    pub reported: u32,
    pub state: IdState,
    pub space: rdma_port_space,
    pub datagram: bool,
    pub source: Option<Address>,
    pub destination: Option<Address>,
    pub port: Option<BoundPort>,
    pub remote: Option<Remote>,
    pub pending: Option<Box<PendingRequest>>,
    pub deadline: Option<Instant>,
    pub timeout: Option<u8>,
    /// On RoCE it is the traffic class of its QP, and has no other effect.
    pub tos: u8,
    /// The port of the only device that its channel can use, if that is so.
    pub pinned: Option<u16>,
    /// Once it has a device, which a wildcard does not give. Without a destination it leads back to that.
    pub path: Option<Path>,
    /// The path that the application gave, if it did.
    pub given_path: Option<ibv_path_data>,
    /// The handles of its memberships.
    pub groups: Vec<Handle>,
    reuse: bool,
    family_only: bool,
}

impl ShmId {
    pub fn new(
        handle: Handle,
        cookie: Cookie,
        queue: EventQueue,
        space: rdma_port_space,
        datagram: bool,
    ) -> Self {
        Self {
            handle,
            cookie,
            queue,
            reported: 0,
            state: IdState::Idle,
            space,
            datagram,
            source: None,
            destination: None,
            port: None,
            remote: None,
            pending: None,
            deadline: None,
            timeout: None,
            tos: 0,
            pinned: None,
            path: None,
            given_path: None,
            groups: Vec::new(),
            reuse: false,
            family_only: false,
        }
    }

    pub fn raise(&self, event: rdma_ucm_event_resp) {
        let event = rdma_ucm_event_resp { uid: self.cookie, id: self.handle, ..event };
        if self.cookie != 0 {
            self.queue.raise(self.handle.into(), event);
        }
    }

    pub fn connection(&mut self) -> Result<&mut Connection> {
        match &mut self.state {
            IdState::Connected(connection) => Ok(connection),
            _ => Err(Error::invalid("the id has no connection")),
        }
    }

    pub fn set(&mut self, setting: Setting<'_>) -> Result<()> {
        match (setting, &self.state) {
            (Setting::Tos(tos), _) => self.tos = tos,
            (Setting::ReuseAddress(on), state)
                if matches!(state, IdState::Idle) || on && !matches!(state, IdState::Listening) =>
            {
                self.reuse = on;
            }
            (Setting::FamilyOnly(on), IdState::Idle | IdState::Bound) => self.family_only = on,
            (Setting::AckTimeout(timeout), _) if !self.datagram => self.timeout = Some(timeout),
            (Setting::Path(paths), _) => {
                let path = paths.iter().find(|path| path.flags == PRIMARY);
                let path =
                    path.ok_or(Error::invalid("no path is a primary one for both directions"))?;
                self.resolve_route()?;
                self.given_path = Some(*path);
            }
            _ => return Err(Error::invalid(format!("the id cannot take {setting:?} now"))),
        }
        Ok(())
    }

    pub fn bind(&mut self, host: &Host, ports: &mut Ports, address: &Address) -> Result<()> {
        if !matches!(self.state, IdState::Idle) {
            return Err(Error::invalid("the id is bound already"));
        }
        if !host.owns(address)? {
            return Err(Error::new(Errno::EADDRNOTAVAIL, format!("{address} is not this host's")));
        }
        let (space, address) = self.qualify(address)?;
        let device = host.port_for(host.id, &address, |port| Some(port.number()) == self.pinned)?;
        let device = Some(device).filter(|_| !address.host().is_unspecified());
        let id = (self.handle, device.map(|it| it.number()).or(self.pinned).unwrap_or(0));
        let (address, port) = ports.bind(id, space, address, self.family_only, self.reuse)?;
        self.path = device.map(|device| Path::between([(device, &address); 2]));
        (self.state, self.source, self.port) = (IdState::Bound, Some(address), Some(port));
        Ok(())
    }

    /// The port space of an address, and the address in full. A service id names its own space, of
    /// which its mask may leave bits open.
    pub fn qualify(&self, address: &Address) -> Result<(rdma_port_space, Address)> {
        let Address::Ib(ib) = *address else { return Ok((self.space, *address)) };
        let (id, mask) = (u64::from_be(ib.sib_sid), u64::from_be(ib.sib_sid_mask));
        let fits = |space: &rdma_port_space| {
            [*space, RDMA_PS_IB].contains(&self.space)
                && (u64::from(space.0) << 16 ^ id) & mask & RDMA_IB_IP_PS_MASK == 0
        };
        let space =
            [RDMA_PS_IB, RDMA_PS_TCP, RDMA_PS_UDP].into_iter().find(fits).ok_or_else(|| {
                Error::new(
                    Errno::EPROTONOSUPPORT,
                    format!("{address} is not in the id's port space"),
                )
            })?;
        let sib_sid = (u64::from(space.0) << 16 | id & mask & RDMA_IB_IP_PORT_MASK).to_be();
        Ok((space, Address::Ib(sockaddr_ib { sib_sid, sib_sid_mask: u64::MAX, ..ib })))
    }

    pub fn listen(&mut self, host: &Host, ports: &mut Ports) -> Result<()> {
        if matches!(self.state, IdState::Idle) {
            self.bind(host, ports, &Address::Ip(([0; 4], 0).into()))?;
        }
        let (IdState::Bound, Some(source), Some(port)) =
            (&self.state, &self.source, &mut self.port)
        else {
            return Err(Error::invalid("the id listens already, or has resolved an address"));
        };
        ports.listen(port, source, self.family_only)?;
        self.state = IdState::Listening;
        Ok(())
    }

    pub fn resolve_route(&mut self) -> Result<()> {
        if !matches!(self.state, IdState::Resolved) {
            return Err(Error::invalid("the id has no resolved address, or has a route already"));
        }
        self.state = IdState::Routed;
        self.raise(new_event(RDMA_CM_EVENT_ROUTE_RESOLVED, 0));
        Ok(())
    }

    /// Returns the path that it would send from.
    pub fn check_may_join(&self) -> Result<Path> {
        if !self.datagram {
            return Err(Error::invalid("only a UD id can join a group"));
        }
        let path = self.path.filter(|_| matches!(self.state, IdState::Bound | IdState::Resolved));
        path.ok_or(Error::invalid("the id has no device yet, listens, or has a route"))
    }

    pub fn qp_attributes(
        &mut self,
        qp_state: ibv_qp_state,
    ) -> Result<(ibv_qp_attr, ibv_qp_attr_mask)> {
        if self.path.is_none() {
            return Err(Error::invalid("the id has no device yet"));
        }
        let (datagram, timeout) = (self.datagram, self.timeout);
        let place = ibv_qp_attr { port_num: PORT, ..Default::default() };
        let placed = IBV_QP_PKEY_INDEX | IBV_QP_PORT;
        let (mut attributes, mask) = match (self.connection(), qp_state) {
            _ if datagram => (ibv_qp_attr { qkey: RDMA_UDP_QKEY, ..place }, placed | IBV_QP_QKEY),
            (Err(_), _) => (place, placed | IBV_QP_ACCESS_FLAGS),
            (Ok(connection), IBV_QPS_INIT) => (
                ibv_qp_attr { qp_access_flags: connection.access(), ..place },
                placed | IBV_QP_ACCESS_FLAGS,
            ),
            (Ok(connection), IBV_QPS_RTR) => (
                connection.attributes(timeout)?,
                IBV_QP_AV
                    | IBV_QP_PATH_MTU
                    | IBV_QP_DEST_QPN
                    | IBV_QP_RQ_PSN
                    | IBV_QP_MAX_DEST_RD_ATOMIC
                    | IBV_QP_MIN_RNR_TIMER,
            ),
            (Ok(connection), IBV_QPS_RTS) => (
                connection.attributes(timeout)?,
                IBV_QP_SQ_PSN
                    | IBV_QP_TIMEOUT
                    | IBV_QP_RETRY_CNT
                    | IBV_QP_RNR_RETRY
                    | IBV_QP_MAX_QP_RD_ATOMIC,
            ),
            _ => {
                return Err(Error::invalid(format!(
                    "a connection has no attributes for {qp_state:?}"
                )));
            }
        };
        attributes.ah_attr.grh.traffic_class = self.tos * attributes.ah_attr.is_global;
        Ok((ibv_qp_attr { qp_state, ..attributes }, mask | IBV_QP_STATE))
    }
}
