//! Receive queues.

use std::rc::Rc;

use ibvrs_abi::verbs::*;
use zerocopy::IntoBytes;

use super::{
    Device, Qp,
    cq::{self, OF_RECEIVE},
    layout::*,
};
use crate::{buffer::Buffer, report::Hex};

const FIRST: u32 = 1 << 30;
const LAST: u32 = 1 << 31;
const KEY: u32 = 0xff_ffff;
const WITH_IMMEDIATE: u8 = 8;
const UNSOLICITED: u8 = 0x80;
const NO_AH: u16 = 0xffff;
const GRH: u64 = 40;

/// The descriptors of the next receive, which stays where it is until it is [taken](take).
pub fn peek(qp: &Qp) -> Option<Vec<ReceiveDescriptor>> {
    let ring = qp.queues.receive.as_ref()?;
    let waiting = Some(ring.waiting(qp, "receive")).filter(|&it| it != 0)?;
    let mut receive = Vec::new();
    for ahead in 0..waiting.min(qp.attr.get().cap.max_recv_sge) {
        let mut descriptor = ReceiveDescriptor::default();
        ring.read(ahead, descriptor.as_mut_bytes());
        receive.push(descriptor);
        match descriptor.key & !KEY ^ if ahead == 0 { FIRST } else { 0 } {
            0 => {}
            LAST => return Some(receive),
            _ => break,
        }
    }
    violation!(
        "QP {}: receive WQE {} has wrong first, last or reserved bits",
        qp.number,
        ring.taken.get() as u16
    );
    ring.is_stuck.set(true);
    None
}

/// Returns the receive's id.
fn take(qp: &Qp, receive: &[ReceiveDescriptor]) -> u16 {
    let Some((ring, first)) = qp.queues.receive.as_ref().zip(receive.first()) else { return 0 };
    trace!(
        "qp {} receive {} {}\n",
        qp.number,
        ring.taken.get() as u16,
        Hex(receive.as_bytes(), None)
    );
    ring.advance(receive.len() as u32);
    first.id
}

fn resolve(
    device: &Device,
    qp: &Qp,
    receive: &[ReceiveDescriptor],
    length: u64,
) -> Result<Buffer, Status> {
    let mut buffer = Buffer::default();
    for descriptor in receive {
        let length = (length - buffer.length()).min(descriptor.length.into()) as u32;
        let range = ibv_sge { addr: descriptor.address, length, lkey: descriptor.key & KEY };
        buffer.push(
            device.resolve(qp.domain(), range, IBV_ACCESS_LOCAL_WRITE).ok_or(Status::BadKey)?,
        );
    }
    if buffer.length() < length { Err(Status::BadLength) } else { Ok(buffer) }
}

/// Announces a send or a write at `peer`. An error is the sender's.
pub fn deliver(
    device: &Device,
    qp: &Qp,
    peer: &Qp,
    wqe: &SendWqe,
    data: &Buffer,
) -> Result<(), Status> {
    let is_write = wqe.operation() == WRITE;
    let is_unsolicited = is_write && peer.queues.takes_unsolicited;
    let receive =
        if is_unsolicited { Vec::new() } else { peek(peer).ok_or(Status::RemoteNotReady)? };
    let skip = if qp.kind == IBV_QPT_UD { GRH } else { 0 };
    let length = skip + data.length();
    let status = match (!is_write).then(|| resolve(device, peer, &receive, length)).transpose() {
        Ok(Some(buffer)) => {
            buffer.fill(skip, data).map(|()| None).map_err(|_| Status::RemoteAbort)?
        }
        outcome => outcome.err(),
    };
    let gid = device.identity.gid();
    let back = device
        .ahs
        .all()
        .into_iter()
        .find(|ah| ah.gid == gid && Rc::ptr_eq(&ah.pd, peer.domain().0));
    let flag = |flag: u8, is_set: bool| if is_set { flag } else { 0 };
    let mut cqe = Cqe {
        id: take(peer, &receive),
        flags: OF_RECEIVE
            | wqe.operation() << 4
            | flag(WITH_IMMEDIATE, wqe.has_immediate())
            | flag(UNSOLICITED, is_unsolicited),
        length: length as u16,
        ah: back.map_or(NO_AH, |ah| ah.index),
        source_qp: qp.number.get() as u16,
        immediate: wqe.immediate,
        ..Default::default()
    };
    if is_write {
        cqe.more[..2].copy_from_slice(&((length >> 16) as u16).to_le_bytes());
    } else if cqe.ah == NO_AH && peer.recv_cq.as_ref().is_some_and(|cq| cq.ring.tells_source) {
        cqe.more = gid;
    }
    cq::complete(peer, cqe, status);
    status.map_or(Ok(()), |it| {
        Err(if it == Status::BadLength { Status::RemoteBadLength } else { Status::RemoteFailure })
    })
}

/// Completes the receives of a QP that is in the error state, and says whether it had any.
pub fn flush(qp: &Qp) -> bool {
    let receives = std::iter::from_fn(|| (qp.state() == IBV_QPS_ERR).then(|| peek(qp))?);
    let complete = |it: Vec<_>| {
        cq::complete(
            qp,
            Cqe { id: take(qp, &it), flags: OF_RECEIVE, ..Default::default() },
            Some(Status::Flushed),
        )
    };
    receives.map(complete).count() != 0
}
