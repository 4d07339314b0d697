//! Sending datagrams.

use std::{sync::atomic::Ordering::Relaxed, time::Duration};

use ibvrs_abi::verbs::*;

use super::{
    pending::{Aim, Buffers, Request},
    requester::{NOBODY, Requester, Stage, unmappable},
    transfer::Job,
};
use crate::{
    context::{Context, Pd},
    fabric::{Group, MULTICAST_LIDS},
    limits::{LID, MTU, QP_INDEX_BITS},
    responder::{Data, Reason, STOPPED, check_port},
    shared::{GRH, Packet},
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
        let Aim::Datagram { path, qp, mut qkey } = request.aim else {
            return Err(Reason::Local(IBV_WC_LOC_QP_OP_ERR, "a datagram has no address"));
        };
        if request.length > MTU {
            return Err(Reason::Local(
                IBV_WC_LOC_LEN_ERR,
                "a datagram is longer than the port's MTU",
            ));
        }
        // A Q_Key with its top bit set stands for the QP's own.
        if qkey >> 31 != 0 {
            qkey = context
                .segment()
                .qp(route.from)
                .map_or(0, |(own, _)| own.settings.qkey.load(Relaxed));
        }
        let gid = (path.is_global != 0).then_some(path.grh.dgid);
        let grh = gid.map_or_else(ibv_grh::default, |_| header(context, &path, request));
        let (length, start) = (GRH + request.length, if gid.is_some() { 0 } else { GRH });
        let packet = route.address(request.packet(), 0);
        let packet = Packet { to: qp, qp, qkey, length, start, sl: path.sl.into(), ..packet };
        let buffers = buffers.behind(&grh);

        let outcome = match path.dlid {
            LID => self.unicast(context, gid, &packet, buffers, patience),
            _ => self.multicast(context, &path, &packet, buffers, patience),
        };
        if outcome.is_err() || path.dlid != LID {
            // What is wrong at our own end is an error even if nobody was there to take it.
            buffers.list(context, &packet, &mut Data::new(0))?;
        }
        outcome
    }

    fn unicast(
        &mut self,
        context: &Context,
        gid: Option<ibv_gid>,
        packet: &Packet,
        buffers: Buffers<'_>,
        patience: Duration,
    ) -> Result<(), Reason> {
        if gid.is_some() || context.endpoint.port().is_disturbed() {
            check_port(context, gid)?;
        }
        let peer = self.others.get(context, packet.to >> QP_INDEX_BITS);
        let peer = peer.map_err(|error| unmappable(error, NOBODY))?;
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
        let is_addressed =
            MULTICAST_LIDS.contains(&path.dlid) && packet.to == MULTICAST_QP && path.is_global != 0;
        let group = Group::new(&path.grh.dgid, path.dlid).filter(|_| is_addressed);
        let group = group.ok_or(Reason::Timeout("no port or group has the destination LID"))?;
        let groups = &context.endpoint.commons().groups;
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

/// The GRH of a datagram, as InfiniBand has it on the wire.
fn header(context: &Context, path: &ibv_ah_attr, request: &Request) -> ibv_grh {
    const TRANSPORT_HEADERS_AND_CRC: u32 = 12 + 8 + 4;
    const IBA_NEXT_HEADER: u8 = 0x1b;

    let ibv_global_route { dgid, flow_label, sgid_index, hop_limit, traffic_class } = path.grh;
    let immediate = if request.opcode == IBV_WR_SEND_WITH_IMM { 4 } else { 0 };
    let payload = TRANSPORT_HEADERS_AND_CRC + immediate + request.length.next_multiple_of(4);
    let sgid = context.endpoint.port().gid(sgid_index.into(), context.endpoint.fabric().gid());
    ibv_grh {
        version_tclass_flow: (6 << 28 | u32::from(traffic_class) << 20 | flow_label & 0xf_ffff)
            .to_be(),
        paylen: (payload as u16).to_be(),
        next_hdr: IBA_NEXT_HEADER,
        hop_limit,
        sgid: sgid.unwrap_or_default(),
        dgid,
    }
}
