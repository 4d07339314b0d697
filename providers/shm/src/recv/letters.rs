//! Completing the letters of a mailbox, and placing those that are datagrams.

use std::sync::atomic::Ordering::Relaxed;

use ibvrs_abi::verbs::*;

use super::{Pooled, Receiver};
use crate::{
    cq::{Completions, Origin},
    node::Node,
    os::{self, Span},
    shared::{GRH, Message, Need, Places, Receive, Standing, Unfit},
};

impl Receiver {
    #[inline(never)]
    pub(super) fn harvest_letters(
        &self,
        node: &Node,
        pooled: &Pooled,
        completions: &mut Completions,
    ) {
        let record = self.record(node);
        // Senders of datagrams hold no claim, so one may still deliver after the QP has failed. From the
        // second harvest in that state on, the application may have its buffers back.
        let was_closed = self.closed.load(Relaxed);
        self.closed.store(record.settings.state() == IBV_QPS_ERR, Relaxed);
        if !record.arrivals.mailbox.is_empty() {
            let (mut ledger, mut failed) = (pooled.ledger.lock(), was_closed);
            // No batch is open while we have the ledger, so its list is free to turn the letters round in.
            ledger.staged.extend(pooled.pool.letters(record.arrivals.mailbox.collect()));
            while let Some(index) = ledger.staged.pop() {
                let Some(id) = ledger.finish(index) else { continue };
                let (mut message, envelope, data) = pooled.pool.read(index);
                if failed {
                    message = message.failed(IBV_WC_WR_FLUSH_ERR);
                } else if let Some(data) = data {
                    message = self.place_datagram(node, pooled.pool.receive(index), message, data);
                    failed = message.status != IBV_WC_SUCCESS;
                }
                let wc = ibv_wc {
                    sl: envelope.sl,
                    ..message.completion(id, envelope.to, envelope.from)
                };
                record.placement.received.count(wc.status, wc.byte_len);
                completions.push(node, wc, Origin::Mailbox(self.number), message.urgency());
            }
            if failed && !was_closed {
                self.fail(node);
            }
        }
        if self.own_pool().is_some() && record.settings.state() == IBV_QPS_ERR {
            while let Some(id) = pooled.withdraw(node) {
                self.complete_flushed(node, id, completions);
            }
        }
    }

    /// A datagram's receive starts with room for a GRH, whether or not there is one.
    #[allow(unsafe_code)]
    fn place_datagram(
        &self,
        node: &Node,
        receive: Receive<'_>,
        message: Message,
        parts: [Span; 2],
    ) -> Message {
        let (length, mut places) = (message.length + GRH as u32, Places::new());
        let need = Need::local(self.pd, IBV_ACCESS_LOCAL_WRITE, Standing::Revoked);
        let fit = (receive.destination(length, &node.segment.keys, need, &mut places))
            .and_then(|()| places.page_in(true).map_err(Unfit::Protection));
        if let Err(unfit) = fit {
            return message.failed(unfit.status());
        }
        let (parts, skip) =
            if message.flags.contains(IBV_WC_GRH) { (&parts[..], 0) } else { (&parts[1..], GRH) };
        // SAFETY: the parts are in the pool, and the spans in writable regions, whose deregistration
        // waits for the CQ's lock that the caller has.
        unsafe { os::copy_lists(parts, &places.spans, skip) };
        Message { length, ..message }
    }
}
