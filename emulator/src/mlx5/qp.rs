//! What the adapter keeps for a QP.

use std::{cell::Cell, rc::Weak, time::Instant};

use ibvrs_abi::verbs::*;

use super::{
    MOST_ENTRIES, Mlx5, Record, cqe_version,
    doorbell::{self, Rung, Uar},
    layout::*,
    request::Obstacle,
};
use crate::{
    report::not_modelled,
    uverbs::{Call, NewQp, Result},
};

const SCATTERS: u32 = 1 << 1;
const ALWAYS_SCATTERS: u32 = 1 << 8;
const NAMES_UAR: u32 = 1 << 10;

pub struct Queues {
    /// The target of XRC has none.
    pub own: Option<Own>,
    /// Whether a packet has arrived in RTR.
    pub is_established: Cell<bool>,
}

pub struct Own {
    pub record: Record,
    pub send: Ring,
    pub receive: Ring,
    pub user_index: Option<u32>,
    pub uar: Weak<Uar>,
    /// Whether short messages arrive in their CQEs.
    pub scatters: bool,
    /// Whether the answers to signalled reads do so even if other requests are not signalled.
    pub always_scatters: bool,
    /// What the first request is waiting for, and since when.
    pub waiting: Cell<Option<(Obstacle, Instant)>>,
    pub rung: Rung,
}

pub struct Ring {
    pub start: u64,
    pub entries: u32,
    pub stride: usize,
    /// How many entries have been taken, as doorbell records count them.
    pub taken: Cell<u16>,
    /// After a wrong count, until the QP is reset.
    pub is_stuck: Cell<bool>,
}

impl Ring {
    fn new(start: u64, entries: u32, stride: usize) -> Self {
        Self { start, entries, stride, taken: Cell::new(0), is_stuck: Cell::new(false) }
    }

    fn end(&self) -> u64 {
        self.start.wrapping_add(u64::from(self.entries) * self.stride as u64)
    }

    pub fn is_usable(&self) -> bool {
        self.entries != 0 && !self.is_stuck.get()
    }

    /// How many entries wait, if the record says `posted`.
    pub fn waiting(&self, posted: u32) -> u16 {
        (posted as u16).wrapping_sub(self.taken.get())
    }

    /// Of the entry that is `ahead` of the next to take.
    pub fn address(&self, ahead: usize) -> u64 {
        let index = (usize::from(self.taken.get()) + ahead) % self.entries as usize;
        self.start + (index * self.stride) as u64
    }

    pub fn advance(&self, entries: u16) {
        self.taken.update(|taken| taken.wrapping_add(entries));
    }
}

impl Queues {
    pub fn reset(&self) {
        self.is_established.set(false);
        let Some(own) = &self.own else { return };
        own.waiting.set(None);
        for ring in [&own.send, &own.receive] {
            ring.taken.set(0);
            ring.is_stuck.set(false);
        }
    }
}

pub fn create(adapter: &Mlx5, call: &Call<'_>, qp: &NewQp) -> Result<(Queues, ibv_qp_cap)> {
    let own = match qp.kind {
        IBV_QPT_XRC_RECV => None,
        IBV_QPT_RC | IBV_QPT_UC | IBV_QPT_UD | IBV_QPT_XRC_SEND => {
            Some(create_own(adapter, call, qp)?)
        }
        _ => return Err(not_modelled("DC and raw packet QPs")),
    };
    // The register is the library's choice, so the index of one is marked invalid.
    call.respond(&[1u32 << 31, 0, 0, 0, 0, 0, 0, 0, 0, 0])?;
    // Only the library knows the limits of the send queue.
    let receives = own
        .as_ref()
        .map_or((0, 0), |it| (it.receive.entries, (it.receive.stride / SEGMENT) as u32));
    let cap =
        ibv_qp_cap { max_recv_wr: receives.0, max_recv_sge: receives.1, ..Default::default() };
    Ok((Queues { own, is_established: Cell::new(false) }, cap))
}

fn create_own(adapter: &Mlx5, call: &Call<'_>, qp: &NewQp) -> Result<Own> {
    let request: QpRequest = call.request(std::mem::offset_of!(QpRequest, send_buffer))?;
    let QpRequest { send_blocks, receive_shift, flags, user_index, .. } = request;
    let uar = doorbell::find_uar(adapter, call, (flags & NAMES_UAR != 0).then_some(request.uar))?;
    if flags & !(SCATTERS | ALWAYS_SCATTERS | NAMES_UAR) != 0 {
        return Err(not_modelled("WQE signatures and the other flags of an mlx5 QP"));
    }
    let has_receives = !qp.has_srq && qp.kind != IBV_QPT_XRC_SEND && qp.cap.max_recv_wr != 0;
    let receives = if has_receives { request.receives } else { 0 };
    let is_size = |count: u32| count == 0 || count.is_power_of_two() && count <= MOST_ENTRIES;
    if !is_size(send_blocks)
        || !is_size(receives)
        || receives != 0 && !(4..=9).contains(&receive_shift)
    {
        return Err(call.malformed(format_args!(
            "asks for {send_blocks} send blocks, and {receives} receives of shift {receive_shift}"
        )));
    }
    let user_index = (cqe_version(call) != 0).then_some(user_index);
    if user_index >= Some(0xff_ffff) {
        return Err(call.malformed("has a user index of more than 24 bits"));
    }
    let receive =
        Ring::new(request.buffer, receives, if receives == 0 { 0 } else { 1 << receive_shift });
    let send = Ring::new(receive.end(), send_blocks, BLOCK);
    Ok(Own {
        record: Record::new(
            call,
            request.record,
            request.buffer,
            send.end().wrapping_sub(request.buffer),
        )?,
        send,
        receive,
        user_index,
        uar: uar.add_user(qp.number),
        scatters: flags & SCATTERS != 0 && [IBV_QPT_RC, IBV_QPT_UC].contains(&qp.kind),
        always_scatters: flags & ALWAYS_SCATTERS != 0,
        waiting: Cell::new(None),
        rung: Rung::default(),
    })
}
