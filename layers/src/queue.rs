//! QPs, SRQs and CQs: each call is counted, and then passed to the checks if requests are followed.

use std::fmt;

use ibvrs_abi::verbs::*;

use crate::{
    Context, Port,
    board::{CqRecord, QueueRecord, Record, SRQ},
    check::connection,
    now, objects,
    trace::{self, Kind},
};

/// A QP or an SRQ.
#[derive(Clone, Copy)]
pub struct Queue<'a> {
    pub(crate) context: &'a Context,
    pub(crate) index: u32,
    pub(crate) record: &'static QueueRecord,
}

/// A CQ.
#[derive(Clone, Copy)]
pub struct CompletionQueue<'a> {
    pub(crate) context: &'a Context,
    pub(crate) index: u32,
    pub(crate) record: &'static CqRecord,
}

macro_rules! either {
    ($($type:ident),*) => {$(
        impl $type<'_> {
            /// False once it has been destroyed.
            #[inline(always)]
            pub fn is_live(self) -> bool {
                self.record.entry().is_live()
            }

            /// A word that the ops table keeps here.
            #[inline(always)]
            pub fn below(self) -> usize {
                self.record.below.get() as usize
            }

            /// Sets that.
            pub fn set_below(self, word: usize) {
                self.record.below.set(word as u64);
            }
        }
    )*};
}

either!(Queue, CompletionQueue);

impl fmt::Display for Queue<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.record.fmt(f)
    }
}

impl Queue<'_> {
    /// How many SGEs a request and a receive may have. No more are read.
    #[inline(always)]
    pub fn max_sges(self) -> (u32, u32) {
        (self.record.max_send_sge.get(), self.record.max_recv_sge.get())
    }

    #[inline(always)]
    pub(crate) fn is_signalled(self, flags: ibv_send_flags) -> bool {
        flags.contains(IBV_SEND_SIGNALED) || self.record.signals_all.get() != 0
    }

    /// Whether it is a UD QP.
    #[inline(always)]
    pub fn is_datagram(self) -> bool {
        self.record.kind() == IBV_QPT_UD
    }

    /// Counts requests, by their lengths and flags, before they are posted.
    #[inline(always)]
    pub fn count_sends(self, requests: impl Iterator<Item = (u64, ibv_send_flags)>) {
        self.record
            .sending
            .post(requests.map(|(length, flags)| (length, self.is_signalled(flags))));
    }

    /// Uncounts those that were refused.
    pub fn uncount_sends(self, requests: impl Iterator<Item = (u64, ibv_send_flags)>) {
        self.record
            .sending
            .take_back(requests.map(|(length, flags)| (length, self.is_signalled(flags))));
    }

    /// Counts receives, or with a negative count those that were refused.
    #[inline(always)]
    pub fn count_receives(self, count: i64) {
        self.record.receiving.post(count);
    }

    /// Records what `ibv_modify_qp` has done.
    pub fn modified(
        self,
        attr: &ibv_qp_attr,
        mask: ibv_qp_attr_mask,
        query: impl FnOnce(u8) -> Option<Port>,
    ) {
        let (record, path) = (self.record, &self.record.path);
        macro_rules! copy {
            ($($bit:ident $field:ident $value:expr,)*) => {
                $(if mask.contains($bit) { path.$field.set($value); })*
            };
        }
        copy! {
            IBV_QP_PORT port_num attr.port_num,
            IBV_QP_DEST_QPN dest_qp_num attr.dest_qp_num & connection::PSN_MASK,
            IBV_QP_PATH_MTU path_mtu attr.path_mtu.0,
            IBV_QP_QKEY qkey attr.qkey,
            IBV_QP_SQ_PSN sq_psn attr.sq_psn & connection::PSN_MASK,
            IBV_QP_RQ_PSN rq_psn attr.rq_psn & connection::PSN_MASK,
            IBV_QP_ACCESS_FLAGS qp_access_flags attr.qp_access_flags.0,
            IBV_QP_MAX_QP_RD_ATOMIC max_rd_atomic attr.max_rd_atomic,
            IBV_QP_MAX_DEST_RD_ATOMIC max_dest_rd_atomic attr.max_dest_rd_atomic,
            IBV_QP_MIN_RNR_TIMER min_rnr_timer attr.min_rnr_timer,
            IBV_QP_RNR_RETRY rnr_retry attr.rnr_retry,
            IBV_QP_RETRY_CNT retry_cnt attr.retry_cnt,
            IBV_QP_TIMEOUT timeout attr.timeout,
        }
        let address = mask.contains(IBV_QP_AV).then_some(&attr.ah_attr);
        if self.context.mode.explains && mask.intersects(IBV_QP_PORT | IBV_QP_AV) {
            self.set_addresses(address, query);
        }
        if !mask.contains(IBV_QP_STATE) || attr.qp_state == record.state() {
            return;
        }
        match attr.qp_state {
            IBV_QPS_RESET => self.reset(),
            // iWARP's QPs are connected by the kernel, with attributes that are not known here.
            IBV_QPS_RTR if address.is_some() || !record.is_connected() => {
                record.ready_at.set(now())
            }
            _ => {}
        }
        self.enter(attr.qp_state);
        if attr.qp_state == IBV_QPS_RTR && self.context.mode.explains {
            self.connected();
        }
    }

    fn set_addresses(self, address: Option<&ibv_ah_attr>, query: impl FnOnce(u8) -> Option<Port>) {
        let (context, path) = (self.context, &self.record.path);
        let source = address.filter(|it| it.is_global != 0).map(|it| it.grh.sgid_index);
        let Some(mut port) = context.port(path.port_num.get() as u8, source, query) else { return };
        port.gids.sort_by_key(|it| Some(it.0) != source.map(u32::from));
        port.gids.dedup_by_key(|it| it.1.raw);
        let mut own = port.gids.iter().map(|it| context.digest(it.1.raw));
        for place in &path.addresses {
            place.set(port.lid.map(|lid| context.digest(lid)).or_else(|| own.next()).unwrap_or(0));
        }
        match address {
            Some(address) => {
                let dgid: [u64; 2] = zerocopy::transmute!(address.grh.dgid.raw);
                path.destination.set(context.destination(&port, address));
                path.dlid.set(address.dlid);
                path.dgid.iter().zip(dgid).for_each(|(place, half)| place.set(half));
            }
            None if self.record.kind() == IBV_QPT_UD => path.path_mtu.set(port.mtu.0),
            None => {}
        }
    }

    /// Records a state that a call, a completion or an event has shown.
    pub fn enter(self, state: ibv_qp_state) {
        if self.record.state.0.swap(state.0, std::sync::atomic::Ordering::AcqRel) != state.0
            && self.context.mode.traces
        {
            trace::instant(Kind::Connection, &format!("{state:?}"), self.record.number(), 0);
        }
    }

    fn reset(self) {
        self.record.ready_at.set(0_u64);
        self.record.reset_at.set(now());
        self.record.sending.abandon();
        self.record.receiving.abandon();
        if self.context.mode.tracks {
            self.abandon_work();
        }
    }

    /// Records that an SRQ has been resized.
    pub fn resized(self, max_wr: u32) {
        self.record.max_recv_wr.set(max_wr);
    }

    /// Records its end.
    pub fn destroyed(self) {
        if self.context.mode.tracks {
            self.abandon_work();
        }
        self.context.board.retire::<QueueRecord>(self.index);
    }

    /// Whether `call` may go on, if it is not [live](Self::is_live). Its address may be another object's by now.
    #[cold]
    pub fn is_usable(self, call: &str) -> bool {
        objects::is_usable(call, self.record.address.get())
    }

    /// The queue that its receives come from.
    #[inline(always)]
    pub(crate) fn receiver(self) -> Self {
        let srq = self.record.srq().and_then(|index| Some((index, self.context.board.at(index)?)));
        srq.map_or(self, |(index, record)| Self { index, record, ..self })
    }

    /// What findings call it.
    pub(crate) fn name(self) -> &'static str {
        if self.record.kind() == SRQ { "the SRQ" } else { "the QP" }
    }
}

impl CompletionQueue<'_> {
    /// Records that it has been resized.
    pub fn resized(self, cqe: u32) {
        if self.record.cqe.get() != 0 {
            self.record.cqe.set(cqe);
        }
    }

    /// Records its end.
    pub fn destroyed(self) {
        self.context.board.retire::<CqRecord>(self.index);
    }
}

impl Context {
    /// Records the completions that a poll of the CQ at this address has given.
    #[inline(always)]
    pub fn completed(&self, cq: u64, completions: &[ibv_wc]) {
        let mut last = None::<(u32, Queue<'_>)>;
        for wc in completions {
            if last.is_none_or(|(number, _)| number != wc.qp_num) {
                last = self.qp(wc.qp_num, None).filter(|qp| qp.is_live()).map(|qp| (wc.qp_num, qp));
            }
            let Some((_, qp)) = last else { continue };
            let is_receive = match wc.status {
                IBV_WC_SUCCESS => wc.opcode.0 & IBV_WC_RECV.0 != 0,
                _ => qp.failed_in_receive_queue(cq, wc),
            };
            if is_receive {
                qp.record.receiving.complete(wc);
                if qp.record.srq().is_some() {
                    qp.receiver().record.receiving.complete(wc);
                }
            } else {
                qp.record.sending.complete(wc.status);
            }
            if self.mode.tracks || wc.status != IBV_WC_SUCCESS {
                qp.retire(wc, is_receive);
            }
        }
    }
}
