//! A datagram socket's UD QP on one of the host's addresses.

use std::{collections::VecDeque, mem::MaybeUninit, net::SocketAddr, sync::Arc};

use ibvrs_abi::verbs::*;
use ibvrs_cm::{Address, verbs::QueuePair};
use ibvrs_core::Result;

use super::wire::{Header, parse_ud, ud_header};
use crate::{
    buffer::{Buffer, Gather, Scatter},
    monitor::CqNotifier,
    options::{LOW_WATER, Options},
    service::Id,
    verbs::{DataPath, Operation, Payload, Queues, SendWr},
};

/// A UD receive starts with room for a routing header.
const GRH: usize = size_of::<ibv_grh>();
/// The buffer is made of these, first for the receives and then for the sends.
const SLOT: usize = (GRH + LOW_WATER).next_multiple_of(64);

/// A datagram in its slot.
#[derive(Clone, Copy)]
pub struct Arrival {
    pub from: SocketAddr,
    slot: usize,
    start: usize,
    pub length: usize,
}

pub struct UdQp<D: DataPath> {
    pub address: SocketAddr,
    /// It receives the event for the removal of the device.
    pub id: Arc<Id<D>>,
    pub notifier: CqNotifier<D::Queues>,
    pub arrivals: VecDeque<Arrival>,
    header: Header,
    buffer: Buffer<D>,
    receives: usize,
    sends: usize,
    free: Vec<usize>,
}

impl<D: DataPath> UdQp<D> {
    pub fn new(id: Arc<Id<D>>, address: SocketAddr, options: &Options) -> Result<Self> {
        // The UDP socket has the port. This id only finds the device.
        id.bind(&Address::Ip(address).with_port(0))?;
        let device = id.device()?;
        let depth = |depth: u32, bytes: u32| {
            depth.min(bytes / LOW_WATER as u32).min(device.attributes().max_qp_wr).max(1)
        };
        let mut cap = ibv_qp_cap {
            max_send_wr: depth(options.send_depth, options.send_buffer),
            max_recv_wr: depth(options.receive_depth, options.receive_buffer),
            max_send_sge: 1,
            max_recv_sge: 1,
            max_inline_data: 0,
        };
        let (sends, receives) = (cap.max_send_wr as usize, cap.max_recv_wr as usize);
        let notifier = CqNotifier::new(device.create_queues(IBV_QPT_UD, &mut cap)?);
        id.prepare_qp(&notifier.queues.qp())?;
        let buffer = Buffer::new(&device, (receives + sends) * SLOT, IBV_ACCESS_LOCAL_WRITE)?;
        let (arrivals, free) =
            (VecDeque::with_capacity(receives), (receives..receives + sends).collect());
        let port = Self {
            address,
            id,
            notifier,
            arrivals,
            header: ud_header(address),
            buffer,
            receives,
            sends,
            free,
        };
        (0..receives).try_for_each(|slot| port.post_receive(slot)).map(|()| port)
    }

    pub fn qp_num(&self) -> u32 {
        self.notifier.queues.qp().number()
    }

    fn post_receive(&self, slot: usize) -> Result<()> {
        self.notifier.queues.receive(slot as u64, self.buffer.sge(slot * SLOT, GRH + LOW_WATER))
    }

    /// Returns how many datagrams have arrived.
    pub fn progress(&mut self) -> u64 {
        let before = self.arrivals.len();
        let mut room = [MaybeUninit::uninit(); 16];
        while let Ok(completions @ [_, ..]) = self.notifier.queues.poll(&mut room) {
            for completion in completions {
                let slot = completion.wr_id as usize;
                if slot >= self.receives {
                    self.free.push(slot);
                } else if let Some(arrival) = self.inspect(slot, completion) {
                    self.arrivals.push_back(arrival);
                } else if completion.status != IBV_WC_WR_FLUSH_ERR {
                    // It is dropped, as UDP would drop it. If the QP has failed, so are all after it.
                    let _ = self.post_receive(slot);
                }
            }
        }
        (self.arrivals.len() - before) as u64
    }

    fn inspect(&self, slot: usize, completion: &ibv_wc) -> Option<Arrival> {
        let length = (completion.byte_len as usize)
            .checked_sub(GRH)
            .filter(|_| completion.status == IBV_WC_SUCCESS)?;
        let head: [u8; 24] = self.buffer.get(slot * SLOT + GRH);
        let (from, header) = parse_ud(&head[..length.min(head.len())])?;
        Some(Arrival { from, slot, start: GRH + header, length: length - header })
    }

    /// Copies out the oldest datagram, as far as there is room.
    pub fn read(&mut self, into: &mut Scatter<'_, '_>, peek: bool) -> Option<Arrival> {
        let arrival @ Arrival { slot, start, length, .. } = *self.arrivals.front()?;
        into.fill(length, |at, piece| self.buffer.read(slot * SLOT + start + at, piece));
        if !peek {
            self.arrivals.pop_front();
            // That fails only if the QP has, and this datagram is whole either way.
            let _ = self.post_receive(slot);
        }
        Some(arrival)
    }

    /// How much data a packet of this size holds.
    pub fn capacity(&self, mtu: usize) -> usize {
        mtu.min(LOW_WATER) - self.header.len()
    }

    pub fn has_room(&self) -> bool {
        !self.free.is_empty()
    }

    pub fn is_idle(&self) -> bool {
        self.free.len() == self.sends
    }

    /// Sends data that fits in a packet, if there is room.
    pub fn send(
        &mut self,
        data: &mut Gather<'_>,
        address: &D::AddressHandle,
        qp_num: u32,
    ) -> Result<Option<()>> {
        let Some(slot) = self.free.pop() else { return Ok(None) };
        let (start, header, length) = (slot * SLOT, self.header.len(), data.left());
        self.buffer.write(start, &self.header);
        data.take_all(length, |at, piece| self.buffer.write(start + header + at, piece));
        let payload =
            Payload::Registered([self.buffer.sge(start, header + length), ibv_sge::default()]);
        let work = SendWr {
            id: Some(slot as u64),
            payload,
            operation: Operation::SendTo { address, qp_num },
        };
        self.notifier.queues.send(work, None).inspect_err(|_| self.free.push(slot)).map(Some)
    }
}
