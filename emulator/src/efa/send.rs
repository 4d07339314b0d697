//! Send queues, and the requests that have left them.

use std::{
    rc::Rc,
    time::{Duration, Instant},
};

use ibvrs_abi::verbs::*;
use zerocopy::IntoBytes;

use super::{
    Device, INLINE, MTU, Qp, RDMA_SIZE, SEND_BUFFERS, WIDE_INLINE,
    cq::{self, OF_SEND},
    layout::*,
    receive,
};
use crate::{
    buffer::{Buffer, Piece},
    report::Hex,
};

const META: u8 = 0x80;
const PHASE: u8 = 1;
const FIRST_AND_LAST: u8 = 0xc;
const WANTS_COMPLETION: u8 = 0x10;
const UD_MTU: u32 = 4096;
const RNR_PAUSE: Duration = Duration::from_millis(1);
/// The most requests that change places among themselves.
const MOST_REORDERED: usize = 8;

pub struct Request {
    wqe: SendWqe,
    is_malformed: bool,
    since: Instant,
}

/// Says whether any request has ended.
pub fn run(device: &Device, qp: &Qp) -> bool {
    if !qp.is_sending() {
        return false;
    }
    fetch(qp);
    let mut requests = qp.queues.requests.borrow_mut();
    let before = requests.len();
    requests.retain(|Request { wqe, is_malformed, since }| {
        let status = match (qp.state(), is_malformed) {
            (IBV_QPS_RTS, false) => carry_out(device, qp, wqe).err(),
            (IBV_QPS_RTS, true) => Some(Status::Unsupported),
            _ => Some(Status::Flushed),
        };
        let retries = qp.attr.get().rnr_retry;
        if status == Some(Status::RemoteNotReady)
            && (retries == 7 || since.elapsed() < RNR_PAUSE * retries.into())
        {
            return true;
        }
        if status.is_some() || wqe.flags & WANTS_COMPLETION != 0 {
            let [length, ah, source_qp] = zerocopy::transmute!(wqe.wide_id);
            let flags = OF_SEND | (wqe.operation() & 7) << 4;
            cq::complete(
                qp,
                Cqe { id: wqe.id, flags, length, ah, source_qp, ..Default::default() },
                status,
            );
        }
        false
    });
    requests.len() != before
}

/// SRD promises no order, so no request of those that are fetched together keeps its place, unless it is
/// left over at the end.
fn fetch(qp: &Qp) {
    let (ring, mut requests) = (&qp.queues.send, qp.queues.requests.borrow_mut());
    let held = requests.len();
    for _ in 0..ring.waiting(qp, "send") {
        let (mut wqe, index) = (SendWqe::default(), ring.taken.get() as u16);
        ring.read(0, wqe.as_mut_bytes());
        trace!("qp {} send {index} {}\n", qp.number, Hex(&wqe.as_bytes()[..ring.stride], None));
        let is_one_too_many = requests.len() >= ring.entries as usize;
        let fault = if is_one_too_many {
            Some("is one more than the queue holds")
        } else {
            fault_in(qp, &wqe)
        };
        fault.iter().for_each(|fault| violation!("QP {}: send WQE {index} {fault}", qp.number));
        requests.push_back(Request { wqe, is_malformed: fault.is_some(), since: Instant::now() });
        ring.advance(1);
    }
    let (mut rest, mut random) =
        (&mut requests.make_contiguous()[held..], qp.queues.random.borrow_mut());
    while qp.kind == IBV_QPT_DRIVER && rest.len() > 1 {
        let group;
        (group, rest) = rest.split_at_mut(random.usize(2..=MOST_REORDERED).min(rest.len()));
        (1..group.len()).rev().for_each(|last| group.swap(last, random.usize(..last)));
    }
}

fn fault_in(qp: &Qp, wqe: &SendWqe) -> Option<&'static str> {
    let (queues, operation, length) = (&qp.queues, wqe.operation(), usize::from(wqe.length));
    let lap = (queues.send.taken.get() / queues.send.entries) as u8;
    let first_phase = queues.first_phase.get().unwrap_or(wqe.flags & PHASE);
    queues.first_phase.set(Some(first_phase));
    let most_inline = if queues.send.stride == 128 {
        WIDE_INLINE
    } else if operation == SEND {
        INLINE
    } else {
        0
    };
    let buffers = if wqe.is_inline() { &[] } else { wqe.local().get(..length).unwrap_or_default() };
    let local_length =
        if wqe.is_inline() { wqe.length.into() } else { buffers.first().map_or(0, |it| it.length) };
    let faults = [
        ((wqe.flags ^ first_phase ^ lap) & PHASE != 0, "has the wrong phase"),
        (
            wqe.control & 0xc0 != META || wqe.flags & !(PHASE | WANTS_COMPLETION) != FIRST_AND_LAST,
            "lacks the meta, first or last bit, or has a reserved one",
        ),
        (
            wqe.hints > 3
                || wqe.reserved != 0
                || wqe.reserved2 != [0; 6]
                || !queues.has_wide_ids && wqe.wide_id != [0; 6],
            "has reserved bytes set",
        ),
        (
            operation > WRITE
                || operation != SEND && qp.kind == IBV_QPT_UD
                || operation == READ && (wqe.has_immediate() || wqe.is_inline()),
            "has an operation that the QP lacks",
        ),
        (wqe.is_inline() && wqe.length > most_inline, "has too much inline data"),
        (
            !wqe.is_inline() && wqe.length > if operation == SEND { SEND_BUFFERS } else { 1 },
            "has too many buffers",
        ),
        (buffers.iter().any(|it| it.key >> 24 != 0), "has a local key of more than 24 bits"),
        (
            operation != SEND && wqe.descriptors[0].length != local_length,
            "has two lengths that differ",
        ),
    ];
    faults.into_iter().find_map(|(is_made, fault)| is_made.then_some(fault))
}

fn range(descriptor: &Descriptor) -> ibv_sge {
    ibv_sge { addr: descriptor.address, length: descriptor.length, lkey: descriptor.key }
}

fn local_data(device: &Device, qp: &Qp, wqe: &SendWqe) -> Result<Buffer, Status> {
    if wqe.is_inline() {
        return Ok(Piece::Inline(wqe.local().as_bytes()[..wqe.length.into()].to_vec()).into());
    }
    let access =
        if wqe.operation() == READ { IBV_ACCESS_LOCAL_WRITE } else { ibv_access_flags::empty() };
    let mut buffer = Buffer::default();
    for descriptor in &wqe.local()[..wqe.length.into()] {
        buffer.push(device.resolve(qp.domain(), range(descriptor), access).ok_or(Status::BadKey)?);
    }
    Ok(buffer)
}

fn carry_out(device: &Device, qp: &Qp, wqe: &SendWqe) -> Result<(), Status> {
    let ah = device
        .ahs
        .all()
        .into_iter()
        .find(|ah| ah.index == wqe.ah && Rc::ptr_eq(&ah.pd, qp.domain().0));
    let (ah, local) = (ah.ok_or(Status::BadAh)?, local_data(device, qp, wqe)?);
    let most = match (wqe.operation(), qp.kind) {
        (SEND, IBV_QPT_UD) => UD_MTU,
        (SEND, _) => MTU,
        _ => RDMA_SIZE,
    };
    if local.length() > most.into() {
        return Err(Status::BadLength);
    }
    let outcome = match ah.gid == device.identity.gid() {
        true => arrive(device, qp, wqe, &local),
        false => Err(Status::Unreachable),
    };
    // The sender of a datagram never learns what became of it.
    if qp.kind == IBV_QPT_UD { Ok(()) } else { outcome }
}

fn arrive(device: &Device, qp: &Qp, wqe: &SendWqe, local: &Buffer) -> Result<(), Status> {
    let peer = device
        .qps
        .get(wqe.qp.into())
        .filter(|it| it.kind == qp.kind && it.attr.get().qkey == wqe.qkey && it.can_receive());
    let peer = peer.ok_or(Status::RemoteBadQp)?;
    if wqe.operation() != SEND {
        let right =
            if wqe.operation() == READ { IBV_ACCESS_REMOTE_READ } else { IBV_ACCESS_REMOTE_WRITE };
        let remote = Buffer::from(
            device
                .resolve(peer.domain(), range(&wqe.descriptors[0]), right)
                .ok_or(Status::RemoteBadAddress)?,
        );
        if wqe.has_immediate() && !peer.queues.takes_unsolicited && receive::peek(&peer).is_none() {
            return Err(Status::RemoteNotReady);
        }
        let (to, from) = if wqe.operation() == READ { (local, &remote) } else { (&remote, local) };
        to.fill(0, from).map_err(|_| Status::RemoteAbort)?;
        if !wqe.has_immediate() {
            return Ok(());
        }
    }
    receive::deliver(device, qp, &peer, wqe, local)
}
