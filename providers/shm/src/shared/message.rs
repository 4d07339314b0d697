//! What a receive's completion says of the message that consumed it.

use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use ibvrs_abi::verbs::*;

use super::Urgency;
use crate::limits::LID;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Message {
    pub status: ibv_wc_status,
    pub length: u32,
    /// `IBV_WC_WITH_IMM` or `IBV_WC_WITH_INV` says what `word` is.
    pub flags: ibv_wc_flags,
    pub word: u32,
    /// Whether it is an RDMA write, which leaves the receive's buffers alone.
    pub is_write: bool,
    pub solicited: bool,
    /// The index of the receive.
    pub receive: u16,
}

impl Message {
    #[inline(always)]
    pub fn urgency(&self) -> Urgency {
        match self.solicited || self.status != IBV_WC_SUCCESS {
            true => Urgency::Solicited,
            false => Urgency::Ordinary,
        }
    }

    /// The same receive, consumed by a failure.
    pub fn failed(self, status: ibv_wc_status) -> Self {
        Self { status, length: 0, flags: ibv_wc_flags::empty(), word: 0, ..self }
    }

    #[inline(always)]
    pub fn completion(&self, wr_id: u64, qp_num: u32, src_qp: u32) -> ibv_wc {
        ibv_wc {
            wr_id,
            status: self.status,
            opcode: if self.is_write { IBV_WC_RECV_RDMA_WITH_IMM } else { IBV_WC_RECV },
            byte_len: self.length,
            imm_data: self.word,
            wc_flags: self.flags,
            qp_num,
            src_qp,
            slid: LID,
            ..Default::default()
        }
    }
}

/// Where a message's data is.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Body {
    /// In the receive's buffers already, or nowhere.
    Placed = 0,
    /// Beside the message.
    Near = 1,
    /// In the queue's buffer.
    Far = 2,
}

crate::shared_struct! {
    /// A [`Message`] in shared memory.
    pub struct Head {
        length: AtomicU32,
        word: AtomicU32,
        /// From the lowest bit: 8 of status, 4 of flags, `is_write`, `solicited`, 2 of [`Body`],
        /// and 16 of the receive.
        rest: AtomicU32,
    }
}

const FLAGS: ibv_wc_flags = IBV_WC_GRH.union(IBV_WC_WITH_IMM).union(IBV_WC_WITH_INV);

impl Head {
    #[inline(always)]
    pub fn store(&self, message: Message, body: Body) {
        let marks =
            u32::from(message.is_write) | u32::from(message.solicited) << 1 | (body as u32) << 2;
        let rest = message.status.0 | message.flags.0 << 8 | marks << 12;
        self.length.store(message.length, Relaxed);
        self.word.store(message.word, Relaxed);
        self.rest.store(rest | u32::from(message.receive) << 16, Relaxed);
    }

    #[inline(always)]
    pub fn load(&self) -> (Message, Body) {
        let rest = self.rest.load(Relaxed);
        let message = Message {
            status: ibv_wc_status(rest & 0xff),
            length: self.length.load(Relaxed),
            flags: ibv_wc_flags(rest >> 8) & FLAGS,
            word: self.word.load(Relaxed),
            is_write: rest & 1 << 12 != 0,
            solicited: rest & 1 << 13 != 0,
            receive: (rest >> 16) as u16,
        };
        let body = match rest >> 14 & 3 {
            0 => Body::Placed,
            1 => Body::Near,
            _ => Body::Far,
        };
        (message, body)
    }
}
