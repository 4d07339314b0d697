//! Completions, and the events that announce them.

use std::{
    cell::Cell,
    time::{Duration, Instant},
};

use ibvrs_abi::kernel::write::ib_uverbs_ex_create_cq;
use ibvrs_core::Errno;
use zerocopy::IntoBytes;

use super::{Cq, Doorbell, Efa, Qp, layout::*};
use crate::uverbs::{Call, Region, Result};

const WITH_CHANNEL: u8 = 1;
const WITH_SOURCE: u8 = 2;
const WIDE_IDS: u8 = 4;
pub const OF_SEND: u8 = 1 << 1;
pub const OF_RECEIVE: u8 = 2 << 1;
/// How long a completion lies unread before it fires a CQ that may or may not be armed.
const PATIENCE: Duration = Duration::from_millis(20);

#[derive(Clone, Copy, PartialEq, PartialOrd)]
enum Armed {
    No,
    /// Arming and polling write one register, so a poll can erase an arming that the model never saw.
    Perhaps,
    Yes,
}

pub struct Ring {
    memory: Region,
    pub doorbell: Doorbell,
    entries: u32,
    stride: usize,
    pub tells_source: bool,
    /// For each sub-CQ.
    written: Vec<Cell<u32>>,
    /// Their sum at the last event.
    announced: Cell<u32>,
    has_overrun: Cell<bool>,
    armed: Cell<Armed>,
    last_doorbell: Cell<u32>,
    unread_since: Cell<Option<Instant>>,
}

impl Ring {
    fn written(&self) -> u32 {
        self.written.iter().fold(0, |sum, it| sum.wrapping_add(it.get()))
    }

    fn unread(&self, doorbell: u32) -> u32 {
        self.written().wrapping_sub(doorbell) & 0xffff
    }
}

pub fn create(
    adapter: &Efa,
    call: &Call<'_>,
    number: u32,
    core: &ib_uverbs_ex_create_cq,
) -> Result<Ring> {
    if core.flags != 0 {
        return Err(Errno::EOPNOTSUPP);
    }
    let CqRequest { mask, entry_size, sub_cqs, flags, reserved } =
        call.request(std::mem::offset_of!(CqRequest, flags))?;
    let known = WITH_CHANNEL | WITH_SOURCE | if adapter.is_recent { WIDE_IDS } else { 0 };
    call.check_reserved(mask == 0 && reserved == [0; 5] && flags & !known == 0)?;
    let (entries, tells_source) = (core.cqe, flags & WITH_SOURCE != 0);
    if entry_size != 32 && (entry_size != 16 || tells_source)
        || sub_cqs != adapter.sub_cqs()
        || !entries.is_power_of_two()
    {
        return Err(call.malformed(format_args!(
            "asks for {sub_cqs} sub-CQs of {entries} entries of {entry_size} bytes"
        )));
    }
    if core.comp_channel >= 0 && flags & WITH_CHANNEL == 0 {
        return Err(call.malformed("has a channel, and its driver data does not say so"));
    }
    let (memory, doorbell) = (
        call.context.region((entries * entry_size * u32::from(sub_cqs)).into())?,
        Doorbell::new(call, 0x40)?,
    );
    call.respond(&CqReply {
        mask: 1,
        reserved: 0,
        ring_key: memory.offset,
        ring_size: memory.length(),
        number,
        doorbell_offset: doorbell.offset as u32,
        doorbell_key: doorbell.page.offset,
    })?;
    let (announced, has_overrun, last_doorbell, unread_since) = Default::default();
    let (stride, written, armed) =
        (entry_size as usize, vec![Cell::new(0); sub_cqs.into()], Armed::No.into());
    Ok(Ring {
        memory,
        doorbell,
        entries,
        stride,
        tells_source,
        written,
        announced,
        has_overrun,
        armed,
        last_doorbell,
        unread_since,
    })
}

/// Says whether the CQ has fired.
pub fn check_arming(cq: &Cq) -> bool {
    let (ring, doorbell) = (&cq.ring, cq.ring.doorbell.read());
    if !cq.has_channel() {
        return false;
    }
    if ring.last_doorbell.replace(doorbell) != doorbell {
        ring.unread_since.set(None);
        let armed = if doorbell >> 31 != 0 { Armed::Yes } else { Armed::Perhaps };
        if doorbell >> 29 & 3 == cq.sequence() && armed > ring.armed.get() {
            ring.armed.set(armed);
        }
    }
    if ring.unread(doorbell) == 0 || ring.written() == ring.announced.get() {
        return false;
    }
    ring.unread_since.update(|since| since.or_else(|| Some(Instant::now())));
    let is_overdue = ring.unread_since.get().is_some_and(|since| since.elapsed() > PATIENCE);
    let fires = ring.armed.get() >= if is_overdue { Armed::Perhaps } else { Armed::Yes };
    if fires {
        fire(cq);
    }
    fires
}

fn fire(cq: &Cq) {
    cq.ring.armed.set(Armed::No);
    cq.ring.announced.set(cq.ring.written());
    cq.notify();
}

pub fn complete(qp: &Qp, mut cqe: Cqe, status: Option<Status>) {
    let (cq, sub_cq) = match cqe.flags & OF_SEND {
        0 => (&qp.recv_cq, qp.queues.receive.as_ref().map_or(0, |ring| ring.sub_cq)),
        _ => (&qp.send_cq, qp.queues.send.sub_cq),
    };
    let Some(cq) = cq else { return };
    let (ring, sub_cq) = (&cq.ring, usize::from(sub_cq));
    let room = ring.entries * ring.written.len() as u32;
    if ring.unread(ring.doorbell.read()) >= room && !ring.has_overrun.replace(true) {
        violation!("CQ {} overruns: its doorbell leaves all {room} entries unread", cq.number);
    }
    status
        .iter()
        .for_each(|status| trace!("qp {} request {:#x} fails: {status:?}\n", qp.number, cqe.id));
    check_arming(cq);
    let index = ring.written[sub_cq].replace(ring.written[sub_cq].get().wrapping_add(1));
    cqe.flags |= u8::from(index & ring.entries == 0);
    (cqe.qp, cqe.status) = (qp.number.get() as u16, status.map_or(0, |it| it as u8));
    // The byte with the phase comes last.
    let at = (sub_cq * ring.entries as usize + (index % ring.entries) as usize) * ring.stride;
    ring.memory.write(at + 4, &cqe.as_bytes()[4..ring.stride]);
    ring.memory.write(at, &cqe.as_bytes()[..4]);
    if ring.armed.get() == Armed::Yes {
        fire(cq);
    }
}
