//! Changing and ending a QP.

use std::{sync::atomic::Ordering::*, time::Duration};

use ibvrs_abi::verbs::*;
use ibvrs_core::{Errno, Error, EventCounts, Queries, Result, log, rules};

use super::{Qp, QpHandle, link::Route};
use crate::{fabric::Group, lock, node::Node, shared::Waiter};

/// How long becoming ready to receive waits to meet the peer. The first send tries again.
const INTRODUCTION: Duration = Duration::from_millis(200);

impl Qp {
    pub(crate) fn modify(
        &self,
        node: &Node,
        device: &dyn Queries,
        new: &ibv_qp_attr,
        mask: ibv_qp_attr_mask,
    ) -> Result<()> {
        let _changing = lock(&self.changing);
        let (old, record) = (lock(&self.books).attributes, self.record(node));
        let from = record.settings.state();
        let to = rules::check_transition(self.kind, from, new, mask)?;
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
            let mut books = lock(&self.books);
            (books.attributes, books.said_last_wqe) = Default::default();
            return Ok(());
        }

        let attr = &rules::merge_attributes(old, new, mask);
        lock(&self.books).attributes = *attr;
        let settings = &record.settings;
        settings.access.store(attr.qp_access_flags.0, SeqCst);
        settings.peer.store(attr.dest_qp_num & 0xff_ffff, Relaxed);
        settings.rnr_timer.store(attr.min_rnr_timer.into(), Relaxed);
        settings.pkey_index.store(attr.pkey_index.into(), Relaxed);
        settings.qkey.store(attr.qkey, Relaxed);
        if mask.contains(IBV_QP_RQ_PSN) {
            record.arrivals.psn.store(attr.rq_psn & 0xff_ffff, Relaxed);
        }
        self.send.lock().link.set_route(Route::new(node, self.number, self.kind, attr), mask);
        match to {
            IBV_QPS_ERR => settings.set_state(to),
            // If a request has failed the QP meanwhile, that happened after this change.
            _ => _ = settings.change_state(from, to),
        }
        // What the change takes away is out of use when it returns.
        if to == IBV_QPS_ERR || !attr.qp_access_flags.contains(old.qp_access_flags) {
            self.settle(node, &mut Waiter::new(&node.member, "changing a QP"));
        }
        let mut queue = self.send.lock();
        match to {
            IBV_QPS_RTR if self.kind != IBV_QPT_UD && self.kind != IBV_QPT_XRC_RECV => {
                if let Err(error) = queue.link.connect(node, INTRODUCTION) {
                    log::warn(format_args!("QP {:#x} has no peer yet: {error}", self.number));
                }
            }
            IBV_QPS_ERR => {
                self.receiver.fail(node);
                // Datagrams are placed only by this.
                self.harvest(node);
            }
            // No request is half done while we have the queue, so it is drained already.
            IBV_QPS_SQD if new.en_sqd_async_notify != 0 => self.raise(node, IBV_EVENT_SQ_DRAINED),
            _ => {}
        }
        queue.advance(node, self);
        Ok(())
    }

    pub(crate) fn query(&self, node: &Node) -> Result<(ibv_qp_attr, bool)> {
        let (attr, record) = (lock(&self.books).attributes, self.record(node));
        let state = record.settings.state();
        if state == IBV_QPS_ERR {
            // The caller may now take the QP's buffers to be at rest.
            self.harvest(node);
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

    pub(crate) fn set_multicast(
        &self,
        node: &Node,
        gid: &ibv_gid,
        lid: u16,
        member: bool,
    ) -> Result<()> {
        let group = Group::new(gid, lid).filter(|_| self.kind == IBV_QPT_UD);
        let group =
            group.ok_or(Error::invalid("it takes a UD QP, a multicast GID and a multicast LID"))?;
        let (groups, table) = (&mut lock(&self.books).groups, node.member.groups());
        match (groups.iter().position(|joined| joined.0 == group), member) {
            (None, true) => groups.push((group, table.attach(&node.member, group, self.number)?)),
            (Some(_), true) => {}
            (Some(at), false) => table.detach(groups.swap_remove(at).1),
            (None, false) => return Err(Error::invalid("the QP is not attached to that group")),
        }
        Ok(())
    }

    /// Discards all its work. Afterwards nothing touches a buffer through this QP.
    fn reset(&self, node: &Node, doing: &'static str) {
        let (record, waiter) = (self.record(node), &mut Waiter::new(&node.member, doing));
        record.settings.set_state(IBV_QPS_RESET);
        record.arrivals.visit.wait_out(waiter);
        self.send.lock().clear();
        self.send_cq.purge(self.number, || ());
        self.receiver.reset(node, &self.recv_cq, waiter);
    }

    /// Ends the QP, whatever handles it has.
    pub(crate) fn destroy(&self, node: &Node) -> Result<()> {
        let _changing = lock(&self.changing);
        self.reset(node, "destroying a QP");
        node.unbind_windows_of(self.number);
        self.send_cq.detach(None);
        self.recv_cq.detach(Some(&self.receiver));
        self.receiver.depart(node);
        self.srq.as_ref().inspect(|srq| _ = srq.users.fetch_sub(1, SeqCst));
        let mut tables = node.tables();
        tables.qps.remove(&self.receiver.index());
        tables.datagram_qps.remove(&self.receiver.index());
        self.pd.map_or(Ok(()), |pd| tables.users(pd).map(|users| *users -= 1))
    }
}

impl QpHandle {
    pub(crate) fn destroy(&self, node: &Node) -> Result<EventCounts> {
        let mut books = lock(&self.qp.books);
        if let groups @ 1.. = books.groups.len() {
            return Err(Error::new(
                Errno::EBUSY,
                format!("the QP is attached to {groups} multicast groups"),
            ));
        }
        books.cookies.retain(|&cookie| cookie != self.cookie);
        let is_last = books.cookies.is_empty();
        drop(books);
        if is_last {
            self.qp.destroy(node)?;
        }
        self.xrcd.inspect(|&xrcd| node.tables().leave_domain(xrcd));
        Ok(EventCounts { completion: 0, asynchronous: node.events.forget(self.cookie) })
    }
}
