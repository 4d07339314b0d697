//! Working through a send queue, as the requester.

use std::time::{Duration, Instant};

use ibvrs_abi::verbs::*;
use zerocopy::FromBytes;

use super::{
    Device, Qp,
    cq::Completion,
    layout::*,
    qp::Own,
    request::{Failure, Obstacle, Wqe},
    responder, window,
};
use crate::{process::Samples, report::Hex};

/// What a request that has been carried out leaves for its CQE.
#[derive(Default)]
struct Done {
    length: u64,
    answer: Vec<u8>,
}

/// Says whether any request has ended.
pub fn run(device: &Device, qp: &Qp, samples: &mut Samples) -> bool {
    let Some(own) = qp.queues.own.as_ref().filter(|own| own.send.is_usable() && qp.is_sending())
    else {
        return false;
    };
    let ring = &own.send;
    if own.record.sample(samples, BLOCKS_POSTED).is_none_or(|posted| ring.waiting(posted) == 0) {
        return false;
    }
    let (Some(posted), before) = (own.record.read(BLOCKS_POSTED), ring.taken.get()) else {
        return false;
    };
    while let left @ 1.. = ring.waiting(posted)
        && let Some(bytes) = fetch(qp, own, left)
        && run_one(device, qp, own, &bytes)
    {}
    ring.taken.get() != before
}

/// The blocks of the next WQE, of which `left` have been posted.
fn fetch(qp: &Qp, own: &Own, left: u16) -> Option<Vec<u8>> {
    let block = |ahead| qp.memory.get::<[u8; BLOCK]>(own.send.address(ahead));
    let mut bytes = block(0)?.to_vec();
    let blocks = Control::read_from_prefix(&bytes).ok()?.0.size().div_ceil(BLOCK);
    let fault = match left {
        left if u32::from(left) > own.send.entries => "which is more than the queue holds",
        left if usize::from(left) < blocks => "which ends inside a WQE",
        _ => {
            return (1..blocks)
                .try_for_each(|ahead| block(ahead).map(|it| bytes.extend(it)))
                .map(|()| bytes);
        }
    };
    violation!("QP {} has a wrong send doorbell count: {left} blocks wait, {fault}", qp.number);
    own.send.is_stuck.set(true);
    qp.fail(IBV_EVENT_QP_FATAL);
    None
}

/// Says whether the request has ended.
fn run_one(device: &Device, qp: &Qp, own: &Own, blocks: &[u8]) -> bool {
    let (control, index) = (
        Control::read_from_prefix(blocks).map(|it| it.0).unwrap_or_default(),
        own.send.taken.get(),
    );
    let (bytes, is_new) = (&blocks[..control.size().max(SEGMENT)], own.waiting.get().is_none());
    if is_new {
        trace!("qp {} send {index} {}\n", qp.number, Hex(bytes, None));
    }
    own.rung.note(&device.adapter, &own.uar, bytes, is_new);
    let pauses = |(obstacle, since): (_, Instant)| {
        obstacle == Obstacle::NoReceive && since.elapsed() < rnr_pause(device, qp)
    };
    let outcome = match qp.state() {
        IBV_QPS_RTS if own.waiting.get().is_some_and(pauses) => return false,
        IBV_QPS_RTS => carry_out(device, Wqe { qp, index, control, rest: &bytes[SEGMENT..] }),
        _ => Err(Syndrome::Flushed.into()),
    };
    let (done, syndrome) = match outcome {
        Ok(done) => (done, None),
        Err(Failure::Error(syndrome)) => (Done::default(), Some(syndrome)),
        Err(Failure::Retry(obstacle)) => match give_up(device, qp, own, obstacle) {
            None => return false,
            syndrome => (Done::default(), syndrome),
        },
    };
    // The state changes first, so that whoever has seen the completion finds the QP in it.
    if syndrome.is_some() && qp.state() == IBV_QPS_RTS {
        qp.enter(if [IBV_QPT_UC, IBV_QPT_UD].contains(&qp.kind) {
            IBV_QPS_SQE
        } else {
            IBV_QPS_ERR
        });
    }
    if let Some(cq) = qp.send_cq.as_ref().filter(|_| syndrome.is_some() || control.is_signalled()) {
        let cqe = Cqe {
            length: (done.length as u32).into(),
            opcode_and_qp: (u32::from(control.opcode) << 24).into(),
            user_index: own.user_index.unwrap_or(0).into(),
            index: index.into(),
            ..Default::default()
        };
        Completion {
            cq,
            kind: CqeKind::Request,
            cqe,
            syndrome,
            is_solicited: false,
            data: &done.answer,
        }
        .write(qp);
    }
    if syndrome.is_none() {
        own.rung.expect(index);
    }
    own.waiting.set(None);
    own.send.advance((blocks.len() / BLOCK) as u16);
    true
}

fn carry_out(device: &Device, wqe: Wqe<'_>) -> Result<Done, Failure> {
    let (qp, control) = (wqe.qp, wqe.control);
    wqe.check_control()?;
    match control.opcode {
        opcode::NOP => return Ok(Done::default()),
        opcode::UMR => return window::change(device, &wqe).map(|()| Done::default()),
        _ => {}
    }
    let request = wqe.parse(device)?;
    let mut done = Done { length: request.local.length(), answer: Vec::new() };
    if qp.kind == IBV_QPT_UD {
        responder::send_datagram(device, qp, &request)?;
    } else if let Some(answer) = responder::send_connected(device, qp, &request)? {
        if request.has_wrong_key {
            return Err(Syndrome::LocalProtection.into());
        }
        // An answer can go into a CQE only if there is one, so mlx5_ib asks that all be signalled.
        let fits = |own: &Own| {
            own.scatters && (qp.signals_all || own.always_scatters) && control.is_signalled()
        };
        let room = qp.send_cq.as_ref().map_or(0, |cq| cq.ring.room_for_data());
        match qp.queues.own.as_ref().is_some_and(fits) && done.length <= room {
            true => done.answer = answer.read(0, done.length as usize)?,
            false => request.local.fill(0, &answer)?,
        }
    }
    Ok(done)
}

/// The error for an obstacle, once the retries would have been used up.
fn give_up(device: &Device, qp: &Qp, own: &Own, obstacle: Obstacle) -> Option<Syndrome> {
    let since =
        own.waiting.get().filter(|it| it.0 == obstacle).map_or_else(Instant::now, |it| it.1);
    own.waiting.set(Some((obstacle, since)));
    let (attr, waited) = (qp.attr.get(), since.elapsed());
    if obstacle == Obstacle::NoAnswer {
        let timeout =
            Duration::from_nanos(4096 << (attr.timeout & 31)) * (u32::from(attr.retry_cnt) + 1);
        return (attr.timeout != 0 && waited > timeout).then_some(Syndrome::RetriesExceeded);
    }
    (attr.rnr_retry < 7 && waited >= rnr_pause(device, qp) * attr.rnr_retry.into())
        .then_some(Syndrome::RnrRetriesExceeded)
}

/// How long the responder asks for, when it has no receive.
fn rnr_pause(device: &Device, qp: &Qp) -> Duration {
    let peer = device.qps.get(qp.attr.get().dest_qp_num);
    // The codes stand for 10, 20, 30, 40, 60 and 80 microseconds and so on, with 0 last.
    Duration::from_micros(match peer.map_or(0, |peer| peer.attr.get().min_rnr_timer & 31) {
        0 => 10 << 16,
        1 => 10,
        code => [10, 15][usize::from(code % 2)] << (code / 2),
    })
}
