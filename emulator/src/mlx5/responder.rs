//! What a request does at its destination.

use std::rc::Rc;

use ibvrs_abi::verbs::*;

use super::{
    Device, LID, MAC, Qp,
    layout::{opcode::*, *},
    receive::Target,
    request::{Failure, Obstacle, Request},
    window,
};
use crate::buffer::{Buffer, Piece};

const MTU: u64 = 4096;
const GRH: u64 = 40;
const MULTICAST: u32 = 0xff_ffff;

fn is_ours(device: &Device, lid: u16, gid: Option<[u8; 16]>) -> bool {
    (device.adapter.is_roce || lid == LID) && gid.is_none_or(|gid| gid == device.identity.gid())
}

pub fn send_datagram(device: &Device, qp: &Qp, request: &Request) -> Result<(), Failure> {
    let (to, length, is_roce) =
        (&request.destination, request.local.length(), device.adapter.is_roce);
    if length > MTU {
        return Err(Syndrome::LocalLength.into());
    }
    let gid = (is_roce || to.route.get() & 1 << 30 != 0).then_some(to.gid);
    let grh = gid.map(|gid| {
        let first = 6 << 28 | u32::from(to.traffic_class) << 20 | to.route.get() & 0xf_ffff;
        let payload = (length.next_multiple_of(4) + 24) as u16;
        [
            &first.to_be_bytes()[..],
            &payload.to_be_bytes(),
            &[0x1b, to.hop_limit],
            &device.identity.gid(),
            &gid,
        ]
        .concat()
    });
    let peers = match to.qp.get() & 0xff_ffff {
        MULTICAST => {
            let is_member =
                |peer: &Rc<Qp>| peer.groups.borrow().iter().any(|group| Some(group.0) == gid);
            device.qps.all().into_iter().filter(is_member).collect()
        }
        number if is_ours(device, to.lid.get(), gid) && (!is_roce || to.mac == MAC) => {
            Vec::from_iter(device.qps.get(number))
        }
        _ => Vec::new(),
    };
    // A Q_Key with the high bit set stands for the QP's own.
    let qkey = if to.qkey.get() >> 31 != 0 { qp.attr.get().qkey } else { to.qkey.get() };
    for peer in peers
        .iter()
        .filter(|it| it.kind == IBV_QPT_UD && it.can_receive() && it.attr.get().qkey == qkey)
    {
        // The sender of a datagram never learns what became of it.
        let _ = deliver(
            device,
            qp,
            &Target { qp: peer, srq: peer.srq.clone() },
            request,
            grh.as_deref(),
        );
    }
    Ok(())
}

/// Returns the answer to a read or an atomic.
pub fn send_connected(
    device: &Device,
    qp: &Qp,
    request: &Request,
) -> Result<Option<Buffer>, Failure> {
    let (attr, length, is_reliable) =
        (qp.attr.get(), request.local.length(), qp.kind != IBV_QPT_UC);
    if length > device.identity.port.max_msg_sz.into() {
        return Err(Syndrome::LocalLength.into());
    }
    let (path, kind) =
        (attr.ah_attr, if qp.kind == IBV_QPT_XRC_SEND { IBV_QPT_XRC_RECV } else { qp.kind });
    let peer = device.qps.get(attr.dest_qp_num).filter(|peer| {
        let theirs = peer.attr.get();
        peer.kind == kind
            && is_ours(device, path.dlid, (path.is_global != 0).then_some(path.grh.dgid.raw))
            && (!is_reliable
                || theirs.dest_qp_num == qp.number.get() && theirs.rq_psn == attr.sq_psn)
            && peer.can_receive()
    });
    let Some(peer) = peer else {
        return if is_reliable { Err(Failure::Retry(Obstacle::NoAnswer)) } else { Ok(None) };
    };
    if peer.state() == IBV_QPS_RTR && !peer.queues.is_established.replace(true) {
        peer.raise(IBV_EVENT_COMM_EST);
    }
    let answer = match respond(device, qp, &peer, request) {
        Err(_) if !is_reliable => None,
        // The responder's own errors come back under other names.
        Err(Failure::Error(Syndrome::LocalLength)) => {
            return Err(Syndrome::RemoteInvalidRequest.into());
        }
        Err(Failure::Error(Syndrome::LocalProtection)) => {
            return Err(Syndrome::RemoteOperation.into());
        }
        Err(Failure::Error(Syndrome::LocalAccess)) => return Err(Syndrome::RemoteAccess.into()),
        outcome => outcome?,
    };
    let psn = (attr.sq_psn + length.div_ceil(128 << attr.path_mtu.0).max(1) as u32) & 0xff_ffff;
    qp.change(|attr| attr.sq_psn = psn);
    peer.change(|attr| attr.rq_psn = psn);
    Ok(answer)
}

/// Answers with a NAK, after which a reliable responder is in the error state.
fn refuse(peer: &Qp, syndrome: Syndrome) -> Failure {
    if peer.kind != IBV_QPT_UC {
        peer.fail(if syndrome == Syndrome::RemoteAccess {
            IBV_EVENT_QP_ACCESS_ERR
        } else {
            IBV_EVENT_QP_REQ_ERR
        });
    }
    syndrome.into()
}

fn respond(
    device: &Device,
    qp: &Qp,
    peer: &Qp,
    request: &Request,
) -> Result<Option<Buffer>, Failure> {
    let mut target = Target { qp: peer, srq: peer.srq.clone() };
    if let Some(domain) = &peer.xrcd {
        let srq = device
            .srqs
            .get(request.srq)
            .filter(|srq| srq.xrc.as_ref().is_some_and(|it| Rc::ptr_eq(&it.0.0, domain)));
        target.srq = Some(srq.ok_or_else(|| refuse(peer, Syndrome::RemoteInvalidRequest))?);
    }
    // Every packet but a message's last is exactly of the path's MTU.
    let [ours, theirs] = [qp, peer].map(|end| 128 << end.attr.get().path_mtu.0);
    if ours != theirs && request.local.length() > u64::min(ours, theirs) {
        return Err(if request.control.fetches() {
            Syndrome::BadResponse.into()
        } else {
            refuse(peer, Syndrome::RemoteInvalidRequest)
        });
    }
    match request.remote {
        Some(remote) => access(device, qp, &target, request, remote),
        None => deliver(device, qp, &target, request, None).map(|()| None),
    }
}

fn access(
    device: &Device,
    qp: &Qp,
    target: &Target<'_>,
    request: &Request,
    remote: Remote,
) -> Result<Option<Buffer>, Failure> {
    let (peer, control, attr) = (target.qp, &request.control, target.qp.attr.get());
    let right = match control.opcode {
        READ => IBV_ACCESS_REMOTE_READ,
        WRITE | WRITE_IMMEDIATE => IBV_ACCESS_REMOTE_WRITE,
        _ => IBV_ACCESS_REMOTE_ATOMIC,
    };
    if control.opcode == WRITE_IMMEDIATE && target.peek().is_none() {
        return Err(Failure::Retry(Obstacle::NoReceive));
    }
    if !attr.qp_access_flags.contains(right)
        || control.fetches() && attr.max_dest_rd_atomic == 0
        || control.is_atomic() && !remote.address.get().is_multiple_of(8)
    {
        return Err(refuse(peer, Syndrome::RemoteInvalidRequest));
    }
    let range = ibv_sge {
        addr: remote.address.get(),
        length: request.local.length() as u32,
        lkey: remote.key.get(),
    };
    let piece = device.resolve((target.pd(), peer.number.get()), range, right);
    let Some(memory) = piece.map(Buffer::from) else {
        // A write with immediate data has taken its receive by now, and that reports the error.
        let takes_receive = control.opcode == WRITE_IMMEDIATE && peer.kind != IBV_QPT_UC;
        let Some(receive) = target.peek().filter(|_| takes_receive) else {
            return Err(refuse(peer, Syndrome::RemoteAccess));
        };
        let cqe = (CqeKind::WriteImmediate, Cqe::default());
        target.complete(&receive, cqe, Some(Syndrome::LocalAccess), false, &[]);
        peer.enter(IBV_QPS_ERR);
        return Err(Syndrome::RemoteAccess.into());
    };
    match control.opcode {
        READ => return Ok(Some(memory)),
        WRITE | WRITE_IMMEDIATE => memory.fill(0, &request.local)?,
        opcode => {
            let bytes = memory.read(0, 8)?;
            let (old, operand) = (
                u64::from_ne_bytes(bytes[..].try_into().unwrap_or_default()),
                request.operands.swap_or_add.get(),
            );
            let new = if opcode == FETCH_ADD {
                Some(old.wrapping_add(operand))
            } else {
                (request.operands.compare == old).then_some(operand)
            };
            new.iter().for_each(|new| memory.write_at_once(&new.to_ne_bytes()));
            return Ok(Some(Piece::Inline(bytes).into()));
        }
    }
    if control.opcode == WRITE_IMMEDIATE {
        deliver(device, qp, target, request, None)?;
    }
    Ok(None)
}

/// Consumes a receive. An error is the one that it has completed with.
fn deliver(
    device: &Device,
    qp: &Qp,
    target: &Target<'_>,
    request: &Request,
    grh: Option<&[u8]>,
) -> Result<(), Failure> {
    let (control, is_datagram) = (&request.control, qp.kind == IBV_QPT_UD);
    let receive = target.peek().ok_or(Failure::Retry(Obstacle::NoReceive))?;
    let skip = if is_datagram { GRH } else { 0 };
    let (length, mut data) = (skip + request.local.length(), Vec::new());
    let mut place = || -> Result<(), Failure> {
        let ranges = receive.ranges(length).ok_or(Syndrome::LocalLength)?;
        // The library copies what arrives in the CQE, so no key is checked for that.
        let buffer = (length > target.room_in_cqe())
            .then(|| target.resolve(device, ranges).ok_or(Syndrome::LocalProtection));
        let buffer = buffer.transpose()?;
        if control.opcode == SEND_INVALIDATE
            && !window::invalidate_key(device, target, control.immediate.get())
        {
            return Err(Syndrome::LocalAccess.into());
        }
        match buffer {
            Some(buffer) => {
                buffer.write(0, grh.unwrap_or_default());
                buffer.fill(skip, &request.local)?;
            }
            None => data = request.local.read(0, length as usize)?,
        }
        Ok(())
    };
    let syndrome = match if control.opcode == WRITE_IMMEDIATE { Ok(()) } else { place() } {
        Ok(()) => None,
        Err(Failure::Error(syndrome)) => Some(syndrome),
        retry => return retry,
    };
    let level =
        if is_datagram { request.destination.rate_and_level } else { qp.attr.get().ah_attr.sl };
    let level = if device.adapter.is_roce { 0 } else { u32::from(level & 15) };
    let cqe = Cqe {
        source_lid: device.identity.port.lid.into(),
        source: (u32::from(grh.is_some()) << 28 | level << 24 | qp.number.get()).into(),
        immediate: if control.opcode == SEND { 0.into() } else { control.immediate },
        length: (length as u32).into(),
        ..Default::default()
    };
    let kind = match control.opcode {
        WRITE_IMMEDIATE => CqeKind::WriteImmediate,
        SEND_IMMEDIATE => CqeKind::SendImmediate,
        SEND_INVALIDATE => CqeKind::SendInvalidate,
        _ => CqeKind::Send,
    };
    target.complete(&receive, (kind, cqe), syndrome, control.is_solicited(), &data);
    syndrome.map_or(Ok(()), |syndrome| {
        // Any sender can cause this, so it must not end a datagram service.
        if !(is_datagram && syndrome == Syndrome::LocalLength) {
            target.qp.enter(IBV_QPS_ERR);
        }
        Err(syndrome.into())
    })
}
