//! Receive queues, of a QP or shared.

use std::{cell::Cell, rc::Rc};

use ibvrs_abi::verbs::*;
use zerocopy::{FromBytes, IntoBytes};

use super::{Cq, Device, Qp, Record, Srq, cq::Completion, cqe_version, layout::*, qp::Own};
use crate::{
    buffer::Buffer,
    process::Samples,
    report::{Hex, not_modelled},
    uverbs::{Call, Pd, Result},
};

/// The adapter follows the links between its entries, from the first.
pub struct SharedRing {
    pub record: Record,
    start: u64,
    entries: u32,
    stride: usize,
    /// What its CQEs carry, if it is for XRC.
    user_index: u32,
    /// There is none after a wrong count or link.
    head: Cell<Option<u16>>,
    taken: Cell<u16>,
}

pub fn create_srq(
    call: &Call<'_>,
    number: u32,
    attr: &mut ibv_srq_attr,
    is_xrc: bool,
) -> Result<SharedRing> {
    let request: SrqRequest = call.request(std::mem::offset_of!(SrqRequest, reserved))?;
    let entries = (attr.max_wr + 1).next_power_of_two();
    let stride = (SEGMENT * (1 + attr.max_sge.max(1) as usize)).next_power_of_two();
    let record =
        Record::new(call, request.record, request.buffer, u64::from(entries) * stride as u64)?;
    call.check_reserved(request.reserved | request.reserved2 == 0)?;
    if request.flags != 0 {
        return Err(not_modelled("WQE signatures"));
    }
    call.respond(&number)?;
    attr.max_wr = entries - 1;
    let user_index = if is_xrc && cqe_version(call) != 0 { request.user_index } else { number };
    Ok(SharedRing {
        record,
        start: request.buffer,
        entries,
        stride,
        user_index,
        head: Some(0).into(),
        taken: 0.into(),
    })
}

/// Where the messages for a QP land.
pub struct Target<'a> {
    pub qp: &'a Qp,
    pub srq: Option<Rc<Srq>>,
}

/// A receive that has not yet been taken from its queue.
pub struct Receive {
    pub index: u16,
    buffers: Vec<Data>,
    /// In an SRQ: the entry that follows, and how many then wait.
    next: u16,
    left: u16,
}

impl Receive {
    fn parse(index: u16, bytes: &[u8]) -> Self {
        let segments = bytes.chunks(SEGMENT).filter_map(|it| Data::read_from_bytes(it).ok());
        Self {
            index,
            buffers: segments.take_while(|it| it.key != INVALID_LKEY).collect(),
            next: 0,
            left: 0,
        }
    }

    /// The buffers for `length` bytes, with only the part of each that those reach.
    pub fn ranges(&self, mut length: u64) -> Option<Vec<ibv_sge>> {
        let mut ranges = Vec::new();
        for buffer in &self.buffers {
            // A length of 0 stands for 2 GiB.
            let size =
                length.min(if buffer.length == 0 { 1 << 31 } else { buffer.length.get().into() });
            ranges.push(ibv_sge {
                addr: buffer.address.get(),
                length: size as u32,
                lkey: buffer.key.get(),
            });
            length -= size;
        }
        (length == 0).then_some(ranges)
    }
}

impl Target<'_> {
    pub fn pd(&self) -> &Rc<Pd> {
        self.qp.pd.as_ref().or(self.srq.as_ref().map(|srq| &srq.pd)).expect("XRC has found an SRQ")
    }

    fn cq(&self) -> &Cq {
        let of_srq = self.srq.as_ref().and_then(|srq| Some(&srq.xrc.as_ref()?.1));
        self.qp.recv_cq.as_ref().or(of_srq).expect("XRC has found an SRQ")
    }

    /// How long a message can be that arrives in its CQE.
    pub fn room_in_cqe(&self) -> u64 {
        if self.qp.queues.own.as_ref().is_some_and(|own| own.scatters) {
            self.cq().ring.room_for_data()
        } else {
            0
        }
    }

    pub fn resolve(&self, device: &Device, ranges: Vec<ibv_sge>) -> Option<Buffer> {
        let (pd, mut buffer) =
            (self.srq.as_ref().map_or_else(|| self.pd(), |srq| &srq.pd), Buffer::default());
        for range in ranges {
            buffer.push(device.resolve(
                (pd, self.qp.number.get()),
                range,
                IBV_ACCESS_LOCAL_WRITE,
            )?);
        }
        Some(buffer)
    }

    /// The next receive, which stays where it is until it is [completed](Self::complete).
    pub fn peek(&self) -> Option<Receive> {
        match &self.srq {
            Some(srq) => peek_shared(srq),
            None => peek_own(self.qp, self.qp.queues.own.as_ref()?),
        }
    }

    /// `cqe` has what is known of the message.
    pub fn complete(
        &self,
        receive: &Receive,
        (kind, mut cqe): (CqeKind, Cqe),
        syndrome: Option<Syndrome>,
        is_solicited: bool,
        data: &[u8],
    ) {
        let own = self.qp.queues.own.as_ref();
        trace!(
            "qp {} receive {} {}\n",
            self.qp.number,
            receive.index,
            Hex(receive.buffers.as_bytes(), None)
        );
        match (&self.srq, own) {
            (Some(srq), _) => take_shared(srq, receive),
            (None, own) => own.iter().for_each(|own| own.receive.advance(1)),
        }
        let user_index =
            own.and_then(|own| own.user_index).or(self.srq.as_ref().map(|srq| srq.ring.user_index));
        cqe.user_index.set(user_index.unwrap_or(0));
        cqe.index.set(receive.index);
        Completion { cq: self.cq(), kind, cqe, syndrome, is_solicited, data }.write(self.qp);
    }
}

fn peek_own(qp: &Qp, own: &Own) -> Option<Receive> {
    let ring = Some(&own.receive).filter(|ring| ring.is_usable())?;
    let waiting = Some(ring.waiting(own.record.read(RECEIVES_POSTED)?)).filter(|&it| it != 0)?;
    if u32::from(waiting) > ring.entries {
        violation!(
            "QP {} has a wrong receive doorbell count: {waiting} wait in {} entries",
            qp.number,
            ring.entries
        );
        ring.is_stuck.set(true);
        qp.fail(IBV_EVENT_QP_FATAL);
        return None;
    }
    let mut bytes = vec![0; ring.stride];
    qp.memory.read(ring.address(0), &mut bytes).then(|| Receive::parse(ring.taken.get(), &bytes))
}

fn peek_shared(srq: &Srq) -> Option<Receive> {
    let (ring, head) = (&srq.ring, srq.ring.head.get()?);
    let left = (ring.record.read(RECEIVES_POSTED)? as u16)
        .wrapping_sub(ring.taken.get())
        .checked_sub(1)?;
    if u32::from(left) >= ring.entries {
        violation!(
            "SRQ {} has a wrong doorbell count: {} wait in {} entries",
            srq.number,
            left + 1,
            ring.entries
        );
        ring.head.set(None);
        return None;
    }
    let mut bytes = vec![0; ring.stride];
    ring.record.memory.read(ring.start + u64::from(head) * ring.stride as u64, &mut bytes).then(
        || {
            let next = u16::from_be_bytes([bytes[2], bytes[3]]);
            Receive { next, left, ..Receive::parse(head, &bytes[SEGMENT..]) }
        },
    )
}

fn take_shared(srq: &Srq, &Receive { index, next, left, .. }: &Receive) {
    let ring = &srq.ring;
    ring.taken.update(|taken| taken.wrapping_add(1));
    ring.head.set(Some(next).filter(|&next| u32::from(next) < ring.entries));
    if ring.head.get().is_none() {
        violation!("SRQ {}: WQE {index} links to {next}, of {} entries", srq.number, ring.entries);
    }
    srq.note_level(left.into());
}

/// Completes the receives of a QP that is in the error state, and says whether it had any.
pub fn flush(qp: &Qp, samples: &mut Samples) -> bool {
    let Some(own) =
        qp.queues.own.as_ref().filter(|it| qp.state() == IBV_QPS_ERR && it.receive.is_usable())
    else {
        return false;
    };
    let has_any =
        own.record.sample(samples, RECEIVES_POSTED).is_some_and(|it| own.receive.waiting(it) != 0);
    let target = Target { qp, srq: None };
    while has_any && let Some(receive) = target.peek() {
        target.complete(
            &receive,
            (CqeKind::Send, Cqe::default()),
            Some(Syndrome::Flushed),
            false,
            &[],
        );
    }
    has_any
}
