//! Completions, and the events that announce them.

use std::{
    cell::Cell,
    rc::{Rc, Weak},
};

use ibvrs_abi::{kernel::write::*, verbs::*};
use ibvrs_core::Errno;
use zerocopy::IntoBytes;

use super::{Cq, Mlx5, Qp, Record, cycles, doorbell, layout::*};
use crate::{
    process::Samples,
    report::not_modelled,
    uverbs::{Call, Result},
};

/// The first request to arm is the word 0, which could not be told from no request.
const NEVER_ARMED: u32 = u32::MAX;
const INDEX: u32 = 0xff_ffff;
const SOLICITED_ONLY: u32 = 1 << 24;

#[derive(Clone, Copy)]
struct Entries {
    start: u64,
    count: u32,
    size: u32,
}

pub struct Ring {
    entries: Cell<Entries>,
    record: Record,
    uar: Weak<doorbell::Uar>,
    ignores_overrun: bool,
    has_overrun: Cell<bool>,
    was_armed: Cell<bool>,
    /// How many CQEs had been written: by now, at the last event, and with the last solicited one.
    written: Cell<u32>,
    announced: Cell<u32>,
    solicited: Cell<u32>,
}

impl Ring {
    /// How long a message can be that arrives in its CQE.
    pub fn room_for_data(&self) -> u64 {
        (self.entries.get().size / 2).into()
    }

    fn unread(&self) -> Option<u32> {
        Some(self.written.get().wrapping_sub(self.record.read(CQES_READ)?) & INDEX)
    }

    pub fn trace(&self) {
        self.record.trace("cq");
        self.uar.upgrade().iter().for_each(|uar| trace!(" arming={:016x}", uar.arming()));
    }
}

/// Checks a new ring, with the record that it is to have.
fn check_entries(call: &Call<'_>, entries: Entries, record: u64) -> Result<Record> {
    let (size, length) = (entries.size, u64::from(entries.count) * u64::from(entries.size));
    if size != 64 && size != 128 {
        return Err(call.malformed(format_args!("has CQEs of {size} bytes")));
    }
    let record = Record::new(call, record, entries.start, length)?;
    let is_blank = |end| {
        let last = call.memory.get::<u8>(entries.start + end - 1).unwrap_or(0);
        last >> 4 == CqeKind::Invalid as u8 || last & 1 != 0
    };
    if !is_blank(size.into()) || !is_blank(length) {
        call.malformed(format_args!("has not marked all of its {} CQEs invalid", entries.count));
    }
    Ok(record)
}

pub fn create(
    adapter: &Mlx5,
    call: &Call<'_>,
    number: u32,
    core: &ib_uverbs_ex_create_cq,
) -> Result<(Ring, u32)> {
    const NAMES_UAR: u16 = 2;

    let request: CqRequest = call.request(std::mem::offset_of!(CqRequest, compresses))?;
    let uar = doorbell::find_uar(
        adapter,
        call,
        (request.flags & NAMES_UAR != 0).then_some(request.uar.into()),
    )?;
    let entries = Entries {
        start: request.buffer,
        count: (core.cqe + 1).next_power_of_two(),
        size: request.entry_size,
    };
    let record = check_entries(call, entries, request.record)?;
    call.check_reserved(request.reserved == [0; 6] && request.flags < 8 && core.flags < 4)?;
    if request.compresses != 0 {
        return Err(not_modelled("CQE compression"));
    }
    if core.comp_channel >= 0 {
        call.memory.write(record.address + ARMING, NEVER_ARMED.as_bytes());
    }
    call.respond(&number)?;
    let (has_overrun, was_armed, written, announced, solicited) = Default::default();
    let ring = Ring {
        entries: entries.into(),
        record,
        uar: Rc::downgrade(&uar),
        ignores_overrun: core.flags & IB_UVERBS_CQ_FLAGS_IGNORE_OVERRUN != 0,
        has_overrun,
        was_armed,
        written,
        announced,
        solicited,
    };
    Ok((ring, entries.count - 1))
}

/// The adapter ends the old ring with a CQE that says so, and goes on in the new.
pub fn resize(call: &Call<'_>, cq: &Cq, wanted: u32) -> Result<u32> {
    let (request, old): (ResizeRequest, _) =
        (call.request(size_of::<ResizeRequest>())?, cq.ring.entries.get());
    let new = Entries {
        start: request.buffer,
        count: (wanted + 1).next_power_of_two(),
        size: request.entry_size.into(),
    };
    call.check_reserved(request.reserved == [0; 6])?;
    check_entries(call, new, cq.ring.record.address)?;
    if cq.ring.unread().is_none_or(|unread| unread >= new.count.min(old.count)) {
        return Err(Errno::EINVAL);
    }
    if new.count != old.count {
        write(cq, CqeKind::Resize, Cqe::default(), &[]);
        cq.ring.entries.set(new);
    }
    Ok(new.count - 1)
}

pub fn retire(cq: &Cq) {
    if cq.ring.was_armed.get() && cq.ring.uar.upgrade().is_some_and(|uar| uar.arming() == 0) {
        violation!(
            "CQ {} was armed in its doorbell record, but no doorbell was rung for it",
            cq.number
        );
    }
}

fn has_room(cq: &Cq) -> bool {
    let (ring, count) = (&cq.ring, cq.ring.entries.get().count);
    let Some(unread) = ring.unread().filter(|_| !ring.has_overrun.get()) else { return false };
    if unread >= count && !ring.ignores_overrun {
        let what = if unread == count { "overruns" } else { "has a wrong consumer index" };
        violation!(
            "CQ {} {what}: it has {count} entries, and its doorbell record leaves {unread} unread",
            cq.number
        );
        ring.has_overrun.set(true);
        cq.events.raise(IBV_EVENT_CQ_ERR);
    }
    !ring.has_overrun.get()
}

/// Up to 32 bytes of data take the place of the CQE's first half. Up to 64 go before it.
fn write(cq: &Cq, kind: CqeKind, mut cqe: Cqe, data: &[u8]) -> bool {
    if !has_room(cq) {
        return false;
    }
    let (Entries { start, count, size }, index) = (cq.ring.entries.get(), cq.ring.written.get());
    let (place, flag) = match data.len() {
        0 => (0, 0),
        1..=32 => (64, 4),
        _ => (0, 8),
    };
    cqe.kind_and_owner = (kind as u8) << 4 | flag | u8::from(index & count != 0);
    let mut entry = [[0u8; 64], zerocopy::transmute!(cqe)];
    let entry = entry.as_mut_bytes();
    entry[place..][..data.len()].copy_from_slice(data);
    let address = start + u64::from(index % count) * u64::from(size);
    cq.ring.record.memory.write_in_order(address, &entry[128 - size as usize..]);
    cq.ring.written.set(index.wrapping_add(1));
    true
}

/// A completion that is about to be written.
pub struct Completion<'a> {
    pub cq: &'a Cq,
    pub kind: CqeKind,
    pub cqe: Cqe,
    pub syndrome: Option<Syndrome>,
    pub is_solicited: bool,
    pub data: &'a [u8],
}

impl Completion<'_> {
    pub fn write(self, qp: &Qp) {
        let Self { cq, mut kind, mut cqe, syndrome, is_solicited, mut data } = self;
        cqe.opcode_and_qp |= qp.number.get();
        cqe.timestamp.set(syndrome.map_or_else(cycles, |it| it as u64));
        if let Some(syndrome) = syndrome {
            let (error, queue) = match kind {
                CqeKind::Request => (CqeKind::RequestError, "send"),
                _ => (CqeKind::ResponseError, "receive"),
            };
            trace!("qp {} {queue} {} fails: {syndrome:?}\n", qp.number, cqe.index);
            (kind, data) = (error, &[]);
        }
        if !write(cq, kind, cqe, data) {
            qp.fail(IBV_EVENT_QP_FATAL);
        } else if is_solicited || syndrome.is_some() {
            cq.ring.solicited.set(cq.ring.written.get());
        }
    }
}

/// An armed CQ fires when it holds a CQE that is past both the index that it was armed with and its last
/// event. The request counts if its sequence number is that of the events so far.
pub fn check_arming(cq: &Cq, samples: &mut Samples) -> bool {
    let ring = &cq.ring;
    let fires = |request: u32| {
        let newest =
            if request & SOLICITED_ONLY != 0 { &ring.solicited } else { &ring.written }.get();
        ring.was_armed.update(|was_armed| was_armed || request != NEVER_ARMED);
        request != NEVER_ARMED
            && request >> 28 & 3 == cq.sequence()
            && (1..INDEX / 2).contains(&(newest.wrapping_sub(request) & INDEX))
            && newest.wrapping_sub(ring.announced.get()).cast_signed() > 0
    };
    let fires = cq.has_channel()
        && ring.record.sample(samples, ARMING).is_some_and(fires)
        && ring.record.read(ARMING).is_some_and(fires);
    if fires {
        ring.announced.set(ring.written.get());
        cq.notify();
    }
    fires
}
