//! Sending datagrams.

use std::{net::Ipv6Addr, time::Duration};

use ibvrs_abi::verbs::*;

use super::{
    pending::{Aim, Buffers, Request},
    requester::{NOBODY, Requester, Stage, unmappable},
    transfer::Job,
};
use crate::{
    context::{Context, Pd},
    fabric::Group,
    limits::{MTU, QP_INDEX_BITS},
    responder::{Data, Reason, STOPPED},
    shared::{GRH, Packet},
    subnet::Port,
};

/// The QP number that stands for all of a group.
const MULTICAST_QP: u32 = 0xff_ffff;

/// An address handle.
pub struct Ah {
    pub(crate) pd: Pd,
    pub(crate) path: ibv_ah_attr,
}

impl Requester {
    /// Sends the first request. The caller drops one that nobody takes.
    pub(super) fn send_datagram(
        &mut self,
        context: &Context,
        buffers: Buffers<'_>,
        patience: Duration,
    ) -> Result<(), Reason> {
        let (request, route) = (buffers.request, &self.route);
        let Aim::Datagram { path, qp, qkey } = request.aim else {
            return Err(Reason::Local(IBV_WC_LOC_QP_OP_ERR, "a datagram has no address"));
        };
        if request.length > MTU {
            return Err(Reason::Local(
                IBV_WC_LOC_LEN_ERR,
                "a datagram is longer than the port's MTU",
            ));
        }
        // A Q_Key with its top bit set stands for the QP's own.
        let key = if qkey >> 31 != 0 { route.keys[0] } else { qkey };
        let has_grh = path.is_global != 0;
        let grh = if has_grh { header(&context.port, &path, request) } else { ibv_grh::default() };
        let (length, start) = (GRH + request.length, if has_grh { 0 } else { GRH });
        let packet = route.address_in_full(context, request.packet(), 0);
        let packet = Packet { to: qp, qp, key, length, start, sl: path.sl.into(), ..packet };
        let buffers = buffers.behind(&grh);

        let outcome = match qp {
            MULTICAST_QP => self.multicast(context, &path, &packet, buffers, patience),
            _ => self.unicast(context, Some(&path), &packet, buffers, patience),
        };
        if outcome.is_err() || qp == MULTICAST_QP {
            // What is wrong at our own end is an error even if nobody was there to take it.
            buffers.list(context, &packet, &mut Data::new(0))?;
        }
        outcome
    }

    /// A member of a group needs no `path` that leads to it.
    fn unicast(
        &mut self,
        context: &Context,
        path: Option<&ibv_ah_attr>,
        packet: &Packet,
        buffers: Buffers<'_>,
        patience: Duration,
    ) -> Result<(), Reason> {
        let peer = self.others.get(context, packet.to >> QP_INDEX_BITS);
        let peer = peer.map_err(|error| unmappable(error, NOBODY))?;
        let (ours, theirs) = (&*context.port, &*peer.port);
        let way =
            path.map_or_else(|| ours.is_connected_to(theirs), |path| ours.reaches(path, theirs));
        way.map_err(Reason::Timeout)?;
        if !self.transfer.is_staged() && ours.loses_datagram(theirs) {
            return Err(Reason::Timeout("the link has lost it"));
        }
        match self.transfer.run(&Job { context, peer, packet, buffers, patience }) {
            Err(Reason::HandedOver) if peer.is_stopped() => Err(STOPPED),
            outcome => outcome,
        }
    }

    fn multicast(
        &mut self,
        context: &Context,
        path: &ibv_ah_attr,
        packet: &Packet,
        buffers: Buffers<'_>,
        patience: Duration,
    ) -> Result<(), Reason> {
        let group = Group::new(&path.grh.dgid, path.dlid, context.port.is_ethernet());
        let group = group
            .filter(|_| path.is_global != 0)
            .ok_or(Reason::Timeout("its address is no group's"))?;
        let groups = &context.endpoint.subnet().groups;
        let mut next = if let Stage::Member(index) = self.stage { index } else { 0 };
        while let Some((index, owner, qp)) = groups.member(group, next) {
            (self.stage, next) = (Stage::Member(index), index + 1);
            if self.others.get(context, qp >> QP_INDEX_BITS).is_ok_and(|peer| peer.id == owner) {
                let packet = &Packet { to: qp, qp, ..*packet };
                // Each member drops it or not by itself.
                if let Err(reason @ (Reason::Local(..) | Reason::Busy | Reason::HandedOver)) =
                    self.unicast(context, None, packet, buffers, patience)
                {
                    return Err(reason);
                }
            } else if context.is_gone(owner) {
                groups.forget(index, owner, context.endpoint.id());
            }
            self.transfer.clear();
        }
        Ok(())
    }

    /// Gives up on the member of a group that the first request waits for. Returns `false` if it is no
    /// request to a group.
    pub fn skip_member(&mut self) -> bool {
        let Stage::Member(index) = self.stage else { return false };
        self.transfer.clear();
        self.stage = Stage::Member(index + 1);
        true
    }
}

/// The 40 bytes before a datagram: a GRH or, on RoCE v2, an IP header that ends there.
fn header(port: &Port, path: &ibv_ah_attr, request: &Request) -> ibv_grh {
    const TRANSPORT_HEADERS_AND_CRC: u32 = 12 + 8 + 4;
    const IBA_NEXT_HEADER: u8 = 0x1b;
    const UDP: u8 = libc::IPPROTO_UDP as u8;
    const UDP_HEADER: u32 = 8;

    let ibv_global_route { dgid, flow_label, sgid_index, hop_limit, traffic_class } = path.grh;
    let is_udp = port.gid_type(sgid_index.into()) == IBV_GID_TYPE_ROCE_V2;
    let immediate = if request.opcode == IBV_WR_SEND_WITH_IMM { 4 } else { 0 };
    let headers = TRANSPORT_HEADERS_AND_CRC + immediate + if is_udp { UDP_HEADER } else { 0 };
    let payload = (headers + request.length.next_multiple_of(4)) as u16;
    let source = port.gid(sgid_index.into()).unwrap_or(Ipv6Addr::UNSPECIFIED);
    if let Some(from) = source.to_ipv4_mapped().filter(|_| is_udp) {
        const LENGTH: u16 = 20;
        const DO_NOT_FRAGMENT: u16 = 0x4000;

        let (from, to) = (from.to_bits(), u128::from_be_bytes(dgid.raw) as u32);
        let (first, third) =
            (0x4500 | u16::from(traffic_class), u16::from_be_bytes([hop_limit, UDP]));
        let mut words = [0; 20];
        words[10..15].copy_from_slice(&[first, LENGTH + payload, 0, DO_NOT_FRAGMENT, third]);
        words[16..].copy_from_slice(&[from >> 16, from, to >> 16, to].map(|half| half as u16));
        let sum: u32 = words.iter().map(|&word| u32::from(word)).sum();
        words[15] = !((sum - 1) % 0xffff + 1) as u16;
        return zerocopy::transmute!(words.map(u16::to_be));
    }
    ibv_grh {
        version_tclass_flow: (6 << 28 | u32::from(traffic_class) << 20 | flow_label & 0xf_ffff)
            .to_be(),
        paylen: payload.to_be(),
        next_hdr: if is_udp { UDP } else { IBA_NEXT_HEADER },
        hop_limit,
        sgid: ibv_gid { raw: source.octets() },
        dgid,
    }
}
