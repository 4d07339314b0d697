//! Creating, changing and ending a QP.

use std::{
    sync::{Arc, Mutex, atomic::Ordering::*},
    time::Duration,
};

use ibvrs_abi::verbs::*;
use ibvrs_core::{Error, EventCounts, QpSpec, Queries, Result, log, rules};

use super::{Qp, link::Route, recv::RecvQueue, send::SendQueue};
use crate::{
    cq::Cq,
    limits::QP_INDEX_BITS,
    lock,
    node::Node,
    shared::{Claim, Shape, Waiter},
    slots::Lease,
};

/// How long becoming ready to receive waits to meet the peer. The first send tries again.
const INTRODUCTION: Duration = Duration::from_millis(200);

impl Qp {
    /// Makes a QP from a spec that is within the device's limits.
    pub(crate) fn create<Srq>(node: &Node, spec: &QpSpec<'_, Arc<Cq>, Srq>) -> Result<Arc<Self>> {
        let (asked, lease) = (spec.cap, Lease::take(&node.qp_slots)?);
        let cap = ibv_qp_cap {
            max_send_wr: asked.max_send_wr.next_power_of_two(),
            max_recv_wr: asked.max_recv_wr.next_power_of_two(),
            max_send_sge: asked.max_send_sge.max(1),
            max_recv_sge: asked.max_recv_sge.max(1),
            // Inline data takes the place of the SGEs.
            max_inline_data: asked.max_inline_data.div_ceil(16).max(asked.max_send_sge) * 16,
        };
        let index = lease.index();
        let shape = Shape { depth: cap.max_recv_wr, max_sge: cap.max_recv_sge };
        let qp = Arc::new(Self {
            number: node.member.slot() << QP_INDEX_BITS | index,
            pd: spec.pd,
            cap,
            signal_all: spec.signal_all,
            cookie: spec.cookie,
            send_cq: spec.send_cq.clone(),
            recv_cq: spec.recv_cq.clone(),
            changing: Mutex::default(),
            attributes: Mutex::new(Some(ibv_qp_attr::default())),
            send: SendQueue::new(&cap).into(),
            sending: Claim::default(),
            recv: RecvQueue::new(node.segment.inbox(index, shape)?),
            lease,
        });
        *node.tables().users(spec.pd)? += 1;
        // Peers read these only after a change of state has published them.
        let settings = &qp.record(node).settings;
        settings.depth.store(shape.depth, Relaxed);
        settings.max_sge.store(shape.max_sge, Relaxed);
        settings.pd.store(spec.pd.0, Relaxed);
        settings.recv_cq.store(qp.recv_cq.index, Relaxed);
        settings.watched.store(0, Relaxed);
        qp.send_cq.attach(None);
        qp.recv_cq.attach(Some(&qp));
        node.tables().qps.insert(index, qp.clone());
        Ok(qp)
    }

    pub(crate) fn cap(&self) -> ibv_qp_cap {
        self.cap
    }

    pub(crate) fn modify(
        &self,
        node: &Node,
        device: &dyn Queries,
        new: &ibv_qp_attr,
        mask: ibv_qp_attr_mask,
    ) -> Result<()> {
        let _changing = lock(&self.changing);
        let (old, record) = (lock(&self.attributes).ok_or_else(destroyed)?, self.record(node));
        let from = record.settings.state();
        let to = rules::check_transition(IBV_QPT_RC, from, new, mask)?;
        rules::check_attributes(device, old.port_num, new, mask)?;
        if mask.contains(IBV_QP_CUR_STATE) && new.cur_qp_state != from {
            let claimed = new.cur_qp_state;
            return Err(Error::invalid(format!("cur_qp_state is {claimed:?}, not {from:?}")));
        }
        if mask.intersects(IBV_QP_ALT_PATH | IBV_QP_PATH_MIG_STATE) {
            return Err(Error::unsupported("alternate paths"));
        }
        if to == IBV_QPS_RESET {
            self.reset(node, "resetting a QP");
            *lock(&self.attributes) = Some(ibv_qp_attr::default());
            return Ok(());
        }

        let attr = &rules::merge_attributes(old, new, mask);
        *lock(&self.attributes) = Some(*attr);
        let settings = &record.settings;
        settings.access.store(attr.qp_access_flags.0, SeqCst);
        settings.peer.store(attr.dest_qp_num & 0xff_ffff, Relaxed);
        settings.rnr_timer.store(attr.min_rnr_timer.into(), Relaxed);
        if mask.contains(IBV_QP_RQ_PSN) {
            record.arrivals.psn.store(attr.rq_psn & 0xff_ffff, Relaxed);
        }
        self.send.lock().link.set_route(Route::new(self.number, attr), mask);
        // If the peer has failed the QP meanwhile, that happened after this change.
        settings.change_state(from, to);
        // What the change takes away is out of use when it returns.
        if to == IBV_QPS_ERR || !attr.qp_access_flags.contains(old.qp_access_flags) {
            self.settle(node, &mut Waiter::new(&node.member, "changing a QP"));
        }
        let mut queue = self.send.lock();
        match to {
            IBV_QPS_RTR => {
                if let Err(error) = queue.link.connect(node, INTRODUCTION) {
                    log::warn(format_args!("QP {:#x} has no peer yet: {error}", self.number));
                }
            }
            IBV_QPS_ERR => self.fail(node),
            // No request is half done while we have the queue, so it is drained already.
            IBV_QPS_SQD if new.en_sqd_async_notify != 0 => self.raise(node, IBV_EVENT_SQ_DRAINED),
            _ => {}
        }
        queue.advance(node, self);
        Ok(())
    }

    pub(crate) fn query(&self, node: &Node) -> Result<(ibv_qp_attr, bool)> {
        let (attr, record) = (lock(&self.attributes).ok_or_else(destroyed)?, self.record(node));
        let state = record.settings.state();
        if state == IBV_QPS_ERR {
            // The caller may now take the QP's buffers to be at rest.
            self.recv_cq.harvest_from(node, self);
        }
        let attr = ibv_qp_attr {
            qp_state: state,
            cur_qp_state: state,
            cap: self.cap,
            rq_psn: record.arrivals.psn.load(Relaxed),
            ..attr
        };
        Ok((attr, self.signal_all))
    }

    /// Discards all its work, with the messages that are not in place yet: their completions are
    /// dropped too, and the application may have reused their buffers. Afterwards nothing touches
    /// a buffer through this QP.
    fn reset(&self, node: &Node, doing: &'static str) {
        let (record, waiter) = (self.record(node), &mut Waiter::new(&node.member, doing));
        record.settings.set_state(IBV_QPS_RESET);
        record.arrivals.visit.wait_out(waiter);
        self.send.lock().clear();
        self.send_cq.purge(self.number, || ());
        let _placing = record.placement.claim.wait_for(waiter);
        self.recv_cq.purge(self.number, || {
            self.recv.clear();
            record.rewind();
        });
    }

    pub(crate) fn destroy(&self, node: &Node) -> Result<EventCounts> {
        let _changing = lock(&self.changing);
        lock(&self.attributes).take().ok_or_else(destroyed)?;
        self.reset(node, "destroying a QP");
        self.send_cq.detach(None);
        self.recv_cq.detach(Some(self));
        let mut tables = node.tables();
        tables.qps.remove(&self.index());
        *tables.users(self.pd)? -= 1;
        Ok(EventCounts { completion: 0, asynchronous: node.events.forget(self.cookie) })
    }
}

fn destroyed() -> Error {
    Error::invalid("the QP is destroyed")
}
