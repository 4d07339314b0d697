//! What the adapter keeps for a QP.

use std::{
    cell::{Cell, RefCell},
    collections::VecDeque,
};

use ibvrs_abi::verbs::*;
use ibvrs_core::Errno;

use super::{
    Doorbell, Efa, INLINE, LEAST_SENDS, MOST_RECEIVES, MOST_SENDS, Qp, RECEIVE_BUFFERS,
    SEND_BUFFERS, WIDE_INLINE, layout::*, send::Request,
};
use crate::uverbs::{Call, NewQp, Region, Result};

const UNSOLICITED: u16 = 1;
const WIDE_IDS: u16 = 2;
/// Where the send queue starts in its mapping.
const SEND_OFFSET: usize = 0x100;

pub struct Queues {
    pub send: Ring,
    pub receive: Option<Ring>,
    /// Whether a write with immediate data takes no receive here.
    pub takes_unsolicited: bool,
    pub has_wide_ids: bool,
    /// The phase of the first lap. libefa keeps its phase across a reset, so after one it may be either.
    pub first_phase: Cell<Option<u8>>,
    /// What has left the ring, and has not completed.
    pub requests: RefCell<VecDeque<Request>>,
    pub random: RefCell<fastrand::Rng>,
}

pub struct Ring {
    pub memory: Region,
    start: usize,
    pub doorbell: Doorbell,
    pub entries: u32,
    pub stride: usize,
    pub taken: Cell<u32>,
    /// After a broken rule, until the QP is reset.
    pub is_stuck: Cell<bool>,
    pub sub_cq: u16,
}

impl Ring {
    fn new(
        call: &Call<'_>,
        [start, doorbell]: [usize; 2],
        entries: u32,
        stride: usize,
        sub_cq: u16,
    ) -> Result<Self> {
        let (doorbell, memory) = (
            Doorbell::new(call, doorbell)?,
            call.context.region((start + entries as usize * stride) as u64)?,
        );
        Ok(Self {
            memory,
            start,
            doorbell,
            entries,
            stride,
            taken: Cell::new(0),
            is_stuck: Cell::new(false),
            sub_cq,
        })
    }

    /// How many entries wait. A doorbell counts them modulo 65,536.
    pub fn waiting(&self, qp: &Qp, name: &str) -> u32 {
        let waiting = self.doorbell.read().wrapping_sub(self.taken.get()) & 0xffff;
        if waiting > self.entries && !self.is_stuck.replace(true) {
            violation!(
                "QP {} has a wrong {name} doorbell count: {waiting} wait in {} entries",
                qp.number,
                self.entries
            );
        }
        if self.is_stuck.get() { 0 } else { waiting }
    }

    /// Reads the entry that is `ahead` of the next to take.
    pub fn read(&self, ahead: u32, into: &mut [u8]) {
        let index = self.taken.get().wrapping_add(ahead) % self.entries;
        self.memory.read(self.start + index as usize * self.stride, &mut into[..self.stride]);
    }

    pub fn advance(&self, entries: u32) {
        self.taken.update(|taken| taken.wrapping_add(entries));
    }
}

impl Queues {
    pub fn reset(&self) {
        self.requests.take();
        if self.send.doorbell.read() != 0 {
            self.first_phase.set(None);
        }
        for ring in self.receive.iter().chain([&self.send]) {
            ring.doorbell.clear();
            ring.taken.set(0);
            ring.is_stuck.set(false);
        }
    }
}

pub fn create(adapter: &Efa, call: &Call<'_>, qp: &NewQp) -> Result<Queues> {
    let (request, cap): (QpRequest, _) =
        (call.request(std::mem::offset_of!(QpRequest, flags))?, qp.cap);
    if qp.has_srq
        || qp.kind != IBV_QPT_UD && (qp.kind != IBV_QPT_DRIVER || request.driver_type != 0)
    {
        return Err(Errno::EOPNOTSUPP);
    }
    let known = if adapter.is_recent { UNSOLICITED | WIDE_IDS } else { 0 };
    call.check_reserved(
        request.mask == 0 && request.reserved == [0; 5] && request.flags & !known == 0,
    )?;
    let (sends, stride) = (cap.max_send_wr, request.send_bytes / cap.max_send_wr.max(1));
    let receives = request.receive_bytes / size_of::<ReceiveDescriptor>() as u32;
    let is_wide = adapter.is_recent && stride == 128;
    if sends > MOST_SENDS
        || cap.max_recv_wr > MOST_RECEIVES
        || cap.max_send_sge > SEND_BUFFERS.into()
        || cap.max_recv_sge > RECEIVE_BUFFERS.into()
        || cap.max_inline_data > if is_wide { WIDE_INLINE } else { INLINE }.into()
    {
        return Err(Errno::EINVAL);
    }
    if !sends.is_power_of_two()
        || sends < LEAST_SENDS
        || stride != 64 && !is_wide
        || receives != 0 && !receives.is_power_of_two()
        || !(cap.max_recv_wr * cap.max_recv_sge..=MOST_RECEIVES).contains(&receives)
    {
        let QpRequest { send_bytes, receive_bytes, .. } = request;
        return Err(call.malformed(format_args!(
            "has {send_bytes} bytes of sends and {receive_bytes} of receives for {cap:?}"
        )));
    }
    let [send_sub_cq, receive_sub_cq] =
        [1, 0].map(|more| (qp.number as u16 + more) % adapter.sub_cqs());
    let send = Ring::new(call, [SEND_OFFSET, 0xc0], sends, stride as usize, send_sub_cq)?;
    let receive = (receives != 0).then(|| {
        Ring::new(call, [0, 0x80], receives, size_of::<ReceiveDescriptor>(), receive_sub_cq)
    });
    let receive = receive.transpose()?;
    let of_receives = |field: fn(&Ring) -> u64| receive.as_ref().map_or(0, field);
    call.respond(&QpReply {
        send_doorbell_key: send.doorbell.page.offset,
        send_doorbell_offset: send.doorbell.offset as u32,
        send_key: send.memory.offset,
        send_offset: SEND_OFFSET as u32,
        receive_doorbell_key: of_receives(|it| it.doorbell.page.offset),
        receive_doorbell_offset: of_receives(|it| it.doorbell.offset as u64) as u32,
        receive_key: of_receives(|it| it.memory.offset),
        receive_size: of_receives(|it| it.memory.length()),
        send_sub_cq,
        receive_sub_cq,
        ..Default::default()
    })?;
    Ok(Queues {
        send,
        receive,
        takes_unsolicited: request.flags & UNSOLICITED != 0,
        has_wide_ids: request.flags & WIDE_IDS != 0,
        first_phase: Some(0).into(),
        requests: RefCell::default(),
        random: fastrand::Rng::with_seed(adapter.seed).into(),
    })
}
