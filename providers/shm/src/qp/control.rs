//! Changing and ending a QP.

use std::{sync::atomic::Ordering::*, time::Duration};

use ibvrs_abi::verbs::*;
use ibvrs_core::{Errno, Error, EventCounts, Queries, Result, log, rules};

use super::{Qp, QpHandle, route::Route};
use crate::{context::Context, fabric::Group, lock, os, shared::Sequence};

impl Qp {
    pub(crate) fn modify(
        &self,
        context: &Context,
        device: &dyn Queries,
        new: &ibv_qp_attr,
        mask: ibv_qp_attr_mask,
    ) -> Result<()> {
        self.refuse_inside_a_post()?;
        let _changing = lock(&self.changing);
        let (old, record) = (lock(&self.control).attributes, self.record());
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
        if mask.contains(IBV_QP_AV) {
            context.endpoint.subnet().resolve_neighbour(&context.port, &new.ah_attr)?;
        }
        if to == IBV_QPS_RESET {
            self.reset(context);
            let mut control = lock(&self.control);
            (control.attributes, control.said_last_wqe) = Default::default();
            return Ok(());
        }

        let attr = &rules::merge_attributes(old, new, mask);
        let route = Route::new(context, self.number, self.kind, attr);
        self.send.lock().requester.set_route(route, mask);
        if to == IBV_QPS_RTR && self.kind != IBV_QPT_UD {
            self.connect(context)?;
        }
        lock(&self.control).attributes = *attr;
        let settings = &record.settings;
        settings.access.store(attr.qp_access_flags.0, Relaxed);
        settings.peer.store(route.to, Relaxed);
        settings.min_rnr_timer.store(attr.min_rnr_timer.into(), Relaxed);
        settings.max_dest_rd_atomic.store(attr.max_dest_rd_atomic.into(), Relaxed);
        settings.mtu.store(route.mtu(), Relaxed);
        settings.pkey_index.store(attr.pkey_index.into(), Relaxed);
        settings.key.store(route.keys[1], Relaxed);
        if mask.contains(IBV_QP_RQ_PSN) {
            let sequence = Sequence { psn: attr.rq_psn & 0xff_ffff, ..Sequence::default() };
            record.requests.sequence.store(sequence.pack(), Relaxed);
        }
        match to {
            IBV_QPS_ERR => settings.set_state(to),
            // If a request has failed the QP meanwhile, that happened after this change.
            _ => settings.change_state(from, to),
        }
        // What the change takes away is out of use when it returns.
        if !attr.qp_access_flags.contains(old.qp_access_flags) {
            self.wait_out_requesters(context);
        }
        let mut queue = self.send.lock();
        let asks = mask.contains(IBV_QP_EN_SQD_ASYNC_NOTIFY) && new.en_sqd_async_notify != 0;
        queue.announces_drain = to == IBV_QPS_SQD && (asks || queue.announces_drain);
        queue.advance(context, self, Duration::ZERO);
        self.flush(context);
        Ok(())
    }

    /// A signal's handler that cleans up before it exits would wait for the post that it has interrupted.
    fn refuse_inside_a_post(&self) -> Result<()> {
        match self.send.is_locked() && os::is_interrupting_a_post() {
            true => Err(Error::new(Errno::EDEADLK, "a signal has interrupted a post to the QP")),
            false => Ok(()),
        }
    }

    /// Maps the peer's endpoint now, when a lack of resources can still be an error that says so.
    fn connect(&self, context: &Context) -> Result<()> {
        context.share_ahead();
        if self.kind == IBV_QPT_XRC_RECV {
            return Ok(());
        }
        match self.send.lock().requester.connect(context) {
            // An adapter does not look. The first request tries again.
            Err(error) if error.errno() == Errno::ENOENT => {
                log::warn(format_args!("QP {} has no peer yet: {error}", self.number));
                Ok(())
            }
            outcome => outcome,
        }
    }

    pub(crate) fn query(&self, context: &Context) -> Result<(ibv_qp_attr, bool)> {
        let (attr, state) = (lock(&self.control).attributes, self.state());
        // A caller that sees the error state may take the QP's buffers to be at rest.
        self.flush_quietly(context);
        let rq_psn = self.record().requests.sequence().psn;
        let attr =
            ibv_qp_attr { qp_state: state, cur_qp_state: state, cap: self.cap, rq_psn, ..attr };
        Ok((attr, self.signal_all))
    }

    pub(crate) fn set_multicast(
        &self,
        context: &Context,
        gid: &ibv_gid,
        lid: u16,
        member: bool,
    ) -> Result<()> {
        let group =
            Group::new(gid, lid, context.port.is_ethernet()).filter(|_| self.kind == IBV_QPT_UD);
        let group =
            group.ok_or(Error::invalid("it takes a UD QP, a multicast GID and a multicast LID"))?;
        let (groups, table) = (&mut lock(&self.control).groups, &context.endpoint.subnet().groups);
        let attach =
            || table.attach(context.endpoint.id(), group, self.number, |id| context.is_gone(id));
        match (groups.iter().position(|joined| joined.0 == group), member) {
            (None, true) => groups.push((group, attach()?)),
            (Some(_), true) => {}
            (Some(at), false) => table.detach(groups.swap_remove(at).1),
            (None, false) => return Err(Error::invalid("the QP is not attached to that group")),
        }
        Ok(())
    }

    /// Discards all its work. Afterwards nothing touches a buffer through this QP.
    fn reset(&self, context: &Context) {
        context.segment().refusal.tell(self.number);
        self.record().settings.set_state(IBV_QPS_RESET);
        self.wait_out_requesters(context);
        self.send.lock().clear();
        self.send_cq.purge(context, &self.receiver, || ());
        self.recv_cq.purge(context, &self.receiver, || self.receiver.rewind());
    }

    /// Ends the QP, whatever handles it has.
    pub(crate) fn destroy(&self, context: &Context) -> Result<()> {
        let _changing = lock(&self.changing);
        self.reset(context);
        context.unbind_windows_of(self.number);
        self.send_cq.detach(None);
        self.recv_cq.detach(Some(&self.receiver));
        self.receiver.record.depart(context);
        self.srq.as_ref().inspect(|srq| _ = srq.users.fetch_sub(1, SeqCst));
        let mut tables = context.tables();
        tables.qps.remove(&self.receiver.record.index());
        self.pd.map_or(Ok(()), |pd| tables.users(pd).map(|users| *users -= 1))
    }
}

impl QpHandle {
    pub(crate) fn destroy(&self, context: &Context) -> Result<EventCounts> {
        self.qp.refuse_inside_a_post()?;
        let mut control = lock(&self.qp.control);
        if let groups @ 1.. = control.groups.len() {
            return Err(Error::new(
                Errno::EBUSY,
                format!("the QP is attached to {groups} multicast groups"),
            ));
        }
        control.cookies.retain(|&cookie| cookie != self.cookie);
        let is_last = control.cookies.is_empty();
        drop(control);
        if is_last {
            self.qp.destroy(context)?;
        }
        self.xrcd.inspect(|&xrcd| context.tables().leave_domain(xrcd));
        Ok(EventCounts { completion: 0, asynchronous: context.events.forget(self.cookie) })
    }
}
