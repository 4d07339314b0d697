//! Learning how to reach a peer by UD: from which QP, to which QP, and along which path.

use std::{net::SocketAddr, sync::Arc};

use ibvrs_abi::{rdmacm::*, verbs::IBV_QPT_UD};
use ibvrs_cm::Address;
use ibvrs_core::{Error, Result, log};

use super::{
    Datagram, State,
    qp::UdQp,
    wire::{parse_udp, udp_header},
};
use crate::{
    options::LOW_WATER,
    service::{Event, Id, Owner},
    verbs::DataPath,
};

/// Peers past this many are not remembered, and are always sent to by UDP.
const MAX_PEERS: usize = 1 << 16;
const RESOLVE_MS: u32 = 2000;

pub struct Peer<D: DataPath> {
    /// The address of the QP that faces it.
    source: SocketAddr,
    pub qp_num: u32,
    pub path: Path<D>,
}

pub enum Path<D: DataPath> {
    Unknown,
    /// This id is finding it.
    Resolving {
        _id: Arc<Id<D>>,
    },
    Resolved {
        address: D::AddressHandle,
        mtu: usize,
    },
}

impl<D: DataPath> State<D> {
    pub(super) fn send_udp(&self, qp: usize, data: Option<&[&[u8]]>, to: SocketAddr) -> Result<()> {
        let qp = &self.qps[qp];
        let header = udp_header(qp.address.ip(), qp.qp_num(), data.is_some());
        self.udp()?.send(&header, data.unwrap_or_default(), to)
    }
}

impl<D: DataPath> Datagram<D> {
    fn new_id(self: &Arc<Self>, about: SocketAddr) -> Result<Arc<Id<D>>> {
        let id = self.service.new_id(RDMA_PS_UDP, IBV_QPT_UD)?;
        id.public_id().owner.get_or_init(|| Owner::Datagram(Arc::downgrade(self), about));
        Ok(id)
    }

    /// The index of the QP that faces `to`, which is made if it is the first to.
    pub(super) fn qp_for(self: &Arc<Self>, state: &mut State<D>, to: SocketAddr) -> Result<usize> {
        let (udp, known) = (state.udp()?, state.peers.get(&to).map(|peer| peer.source));
        let source = known.map_or_else(|| udp.source_for(to), Ok)?;
        let qp = state.qps.iter().take_while(|qp| qp.address != source).count();
        if qp == state.qps.len() {
            state.qps.push(UdQp::new(self.new_id(source)?, source, &state.options)?);
        }
        if known.is_none() && state.peers.len() < MAX_PEERS {
            state.peers.insert(to, Peer { source, qp_num: 0, path: Path::Unknown });
        }
        Ok(qp)
    }

    /// The UDP socket has a datagram.
    pub(crate) fn read_udp(self: &Arc<Self>) {
        let mut room = [0; 2 * LOW_WATER];
        self.monitor.change(|state| {
            let (bytes, from) = state.udp.as_ref()?.receive(&mut room)?;
            let (qp_num, data) = parse_udp(bytes)?;
            let has_room =
                state.udp_queue.len() <= state.options.receive_buffer as usize / LOW_WATER;
            state.udp_queue.extend(data.filter(|_| has_room).map(|data| (from, data.to_vec())));
            state.arrivals += u64::from(data.is_some() && has_room);
            self.learn_peer(state, from, qp_num, data.is_some())
                .inspect_err(|error| stays_on_udp(from, error))
                .ok()
        });
    }

    /// Notes a peer's QP, tells it ours if it asks, and starts to find the path to it.
    fn learn_peer(
        self: &Arc<Self>,
        state: &mut State<D>,
        from: SocketAddr,
        qp_num: u32,
        asks: bool,
    ) -> Result<()> {
        let qp = self.qp_for(state, from)?;
        if asks {
            state.send_udp(qp, None, from)?;
        }
        let Some(peer) = state.peers.get_mut(&from) else { return Ok(()) };
        peer.qp_num = qp_num;
        if matches!(peer.path, Path::Unknown) {
            let (id, source) = (self.new_id(from)?, Address::Ip(peer.source).with_port(0));
            id.resolve_address(Some(&source), &Address::Ip(from), RESOLVE_MS)?;
            peer.path = Path::Resolving { _id: id };
        }
        Ok(())
    }

    /// An event of the id that was made for a QP's address, or for a peer's.
    pub(crate) fn handle_event(&self, event: &Event<D>, about: SocketAddr) {
        let step = || match event.kind {
            RDMA_CM_EVENT_ADDR_RESOLVED => event.id.resolve_route(RESOLVE_MS).map(|()| None),
            RDMA_CM_EVENT_ROUTE_RESOLVED => {
                let route = event.id.route();
                let path = route.records().next().ok_or(Error::unsupported("paths"))?;
                let address = event.id.device()?.create_address(route.port, &path)?;
                Ok(Some(Path::Resolved { address, mtu: 128 << path.mtu.clamp(1, 5) }))
            }
            RDMA_CM_EVENT_DEVICE_REMOVAL => {
                self.monitor.change(|state| {
                    if state.qps.extract_if(.., |qp| Arc::ptr_eq(&qp.id, &event.id)).count() > 0 {
                        state.peers.retain(|_, peer| peer.source != about);
                    }
                });
                Ok(None)
            }
            _ => event.outcome().map(|()| None),
        };
        if let Some(path) =
            step().inspect_err(|error| stays_on_udp(about, error)).unwrap_or(Some(Path::Unknown))
        {
            self.monitor.with(|state| state.peers.get_mut(&about).map(|peer| peer.path = path));
        }
    }
}

fn stays_on_udp(peer: SocketAddr, error: &Error) {
    log::warn(format_args!("an rsocket's datagrams to {peer} stay on UDP: {error}"));
}
