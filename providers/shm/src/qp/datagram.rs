//! Sending datagrams. The data travels in the letter, so a sender never touches the receiver's memory.

use std::sync::atomic::Ordering::Relaxed;

use ibvrs_abi::verbs::*;
use ibvrs_core::Pd;

use super::{
    Obstacle,
    link::Link,
    mailboxes::Addressee,
    obstacle::check_port,
    pending::{Aim, Pending},
};
use crate::{
    fabric::{Group, MULTICAST_LIDS},
    limits::{LID, MTU},
    node::Node,
    shared::{Envelope, Places},
};

/// The QP number that stands for all of a group.
const MULTICAST_QP: u32 = 0xff_ffff;

/// An address handle.
pub struct Ah {
    pub(crate) pd: Pd,
    pub(crate) path: ibv_ah_attr,
}

impl Link {
    /// Sends the first request. One that nobody takes is dropped.
    #[inline(never)]
    #[allow(unsafe_code)]
    pub fn send_datagram(
        &mut self,
        node: &Node,
        pd: u32,
        pending: &Pending,
    ) -> Result<(), Obstacle> {
        let (request, mut ours, route) = (&pending.requests[0], Places::new(), self.route);
        let Aim::Datagram { path, qp, mut qkey } = request.aim else {
            return Err(Obstacle::Local(IBV_WC_LOC_QP_OP_ERR, "a datagram has no address"));
        };
        if request.length > MTU {
            return Err(Obstacle::Local(
                IBV_WC_LOC_LEN_ERR,
                "a datagram is longer than the port's MTU",
            ));
        }
        pending.local(node, pd, request, &mut ours)?;
        // A Q_Key with its top bit set stands for the QP's own.
        if qkey >> 31 != 0 {
            qkey = node.segment.qp(route.from).settings.qkey.load(Relaxed);
        }
        let mut message = request.message(0);
        message.flags.set(IBV_WC_GRH, path.is_global != 0);
        let grh = if path.is_global != 0 {
            header(node, &path, message.length, message.flags)
        } else {
            [0; 5]
        };
        let deliver = |to: &Addressee, gid: Option<ibv_gid>| {
            let settings = &to.record().settings;
            let pkeys = [route.pkey_index, settings.pkey_index.load(Relaxed)];
            if gid.is_some() || pkeys != [0; 2] || node.member.port().is_disturbed() {
                check_port(node, gid, pkeys)?;
            }
            if settings.qkey.load(Relaxed) != qkey {
                return Err(Obstacle::Silence("the receiver has another Q_Key"));
            }
            let receive = to.take_receive(node).ok_or(Obstacle::NoReceive(0))?;
            let envelope = Envelope { from: route.from, to: to.number, sl: path.sl };
            // SAFETY: our buffers are registered or inline, and add up to at most the MTU.
            unsafe {
                to.deliver(
                    crate::shared::Message { receive, ..message },
                    envelope,
                    grh,
                    Some(&ours.spans),
                )
            };
            Ok(())
        };

        if path.dlid == LID {
            let gid = (path.is_global != 0).then_some(path.grh.dgid);
            return deliver(self.mailboxes.find(node, IBV_QPT_UD, qp)?, gid);
        }
        let addressed =
            MULTICAST_LIDS.contains(&path.dlid) && qp == MULTICAST_QP && path.is_global != 0;
        let group = Group::new(&path.grh.dgid, path.dlid).filter(|_| addressed);
        let group = group.ok_or(Obstacle::Silence("no port or group has the destination LID"))?;
        let members = || node.member.groups().members(group);
        // All are met first, so that a second try sends to none of them twice.
        for (_, qp) in members() {
            if let Err(busy @ Obstacle::Busy(_)) = self.mailboxes.find(node, IBV_QPT_UD, qp) {
                return Err(busy);
            }
        }
        for (member, qp) in members() {
            if let Some(to) =
                self.mailboxes.find(node, IBV_QPT_UD, qp).ok().filter(|to| to.peer.id == member)
            {
                // Each receiver drops it or not by itself.
                let _ = deliver(to, None);
            }
        }
        Ok(())
    }
}

/// The GRH of a datagram, as InfiniBand has it on the wire.
fn header(node: &Node, path: &ibv_ah_attr, length: u32, flags: ibv_wc_flags) -> [u64; 5] {
    const TRANSPORT_HEADERS_AND_CRC: u32 = 12 + 8 + 4;
    const IBA_NEXT_HEADER: u8 = 0x1b;

    let ibv_global_route { dgid, flow_label, sgid_index, hop_limit, traffic_class } = path.grh;
    let immediate = if flags.contains(IBV_WC_WITH_IMM) { 4 } else { 0 };
    let grh = ibv_grh {
        version_tclass_flow: (6 << 28 | u32::from(traffic_class) << 20 | flow_label & 0xf_ffff)
            .to_be(),
        paylen: ((TRANSPORT_HEADERS_AND_CRC + immediate + length.next_multiple_of(4)) as u16)
            .to_be(),
        next_hdr: IBA_NEXT_HEADER,
        hop_limit,
        sgid: node
            .member
            .port()
            .gid(sgid_index.into(), node.member.fabric().gid())
            .unwrap_or_default(),
        dgid,
    };
    zerocopy::transmute!(grh)
}
