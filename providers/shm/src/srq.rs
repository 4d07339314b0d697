//! Shared receive queues, plain and of XRC.

use std::sync::{
    Arc, Mutex,
    atomic::{AtomicUsize, Ordering::*},
};

use ibvrs_abi::verbs::*;
use ibvrs_core::{Cookie, Errno, Error, EventCounts, Result, Subject, rules};

use crate::{
    context::{Context, Pd},
    cq::Cq,
    lock,
    receive::{Queue, Receiver, Record, SharedQueue},
    shared::{LIMIT_REACHED, SRQ},
    xrcd::Xrcd,
};

pub struct Srq {
    pub(crate) pd: Pd,
    pub(crate) queue: Arc<SharedQueue>,
    /// Only one of XRC gets requests itself, and has a domain and a CQ.
    pub(crate) receiver: Arc<Receiver>,
    xrcd: Option<Xrcd>,
    cq: Arc<Cq>,
    /// How many QPs draw on it.
    pub(crate) users: AtomicUsize,
    /// `None` once it is destroyed.
    cookie: Mutex<Option<Cookie>>,
}

impl Srq {
    /// Makes an SRQ of attributes that are within the device's limits.
    pub(crate) fn create(
        context: &Context,
        pd: Pd,
        attr: &ibv_srq_attr,
        xrc: Option<(Xrcd, &Arc<Cq>)>,
        cookie: Cookie,
    ) -> Result<Arc<Self>> {
        let record = Record::new(context)?;
        let queue = Arc::new(SharedQueue::new(context, &record, attr.max_wr, attr.max_sge.max(1))?);
        let receiver = Arc::new(Receiver { record, queue: Queue::Shared(queue.clone()) });
        let (xrcd, cq) = xrc.map_or((None, &context.no_cq), |(xrcd, cq)| (Some(xrcd), cq));
        let (cq, cookie) = (cq.clone(), Some(cookie).into());
        let srq = Arc::new(Self { pd, queue, receiver, xrcd, cq, users: 0.into(), cookie });

        let (mut tables, record) = (context.tables(), &srq.receiver.record);
        tables.users(pd)?;
        let identity = xrcd.map_or(Ok(0), |xrcd| tables.join_domain(xrcd))?;
        *tables.users(pd)? += 1;
        tables.srqs.insert(record.index(), srq.clone());
        drop(tables);
        record.shared.settings.srq.store(0, Relaxed);
        record.describe(context, SRQ, pd.0, identity, srq.cq.place);
        srq.cq.attach(Some(&srq.receiver));
        record.shared.settings.set_state(IBV_QPS_RTS);
        Ok(srq)
    }

    pub(crate) fn is_xrc(&self) -> bool {
        self.xrcd.is_some()
    }

    pub(crate) fn query(&self) -> ibv_srq_attr {
        let ((max_wr, max_sge), limit) =
            (self.queue.size(), &self.receiver.record.shared.requests.limit);
        ibv_srq_attr { max_wr, max_sge, srq_limit: limit.load(SeqCst) as u32 }
    }

    pub(crate) fn modify(
        &self,
        context: &Context,
        limits: &ibv_device_attr,
        new: &ibv_srq_attr,
        mask: ibv_srq_attr_mask,
    ) -> Result<()> {
        let mut attr = self.query();
        if mask.contains(IBV_SRQ_MAX_WR) {
            attr.max_wr = new.max_wr;
            rules::check_srq(limits, &attr)?;
        }
        if mask.contains(IBV_SRQ_LIMIT) {
            attr.srq_limit = new.srq_limit;
        }
        rules::at_most("srq_limit", attr.srq_limit, attr.max_wr)?;
        self.queue.resize(context, attr.max_wr)?;
        if mask.contains(IBV_SRQ_LIMIT) {
            let limit = &self.receiver.record.shared.requests.limit;
            limit.update(SeqCst, SeqCst, |old| old & LIMIT_REACHED | u64::from(attr.srq_limit));
        }
        Ok(())
    }

    /// Does the progress thread's work for this SRQ.
    pub(crate) fn attend(&self, context: &Context) {
        let record = &self.receiver.record;
        let (events, has_overrun) = record.take_events(Subject::Srq);
        self.cq.attend(context, has_overrun);
        let limit = record.shared.requests.limit.fetch_and(!LIMIT_REACHED, SeqCst);
        let reached = (limit & LIMIT_REACHED != 0).then_some(IBV_EVENT_SRQ_LIMIT_REACHED);
        for kind in events.chain(reached) {
            lock(&self.cookie).inspect(|&cookie| context.events.raise(cookie, kind));
        }
    }

    pub(crate) fn destroy(&self, context: &Context) -> Result<EventCounts> {
        if let users @ 1.. = self.users.load(SeqCst) {
            return Err(Error::new(Errno::EBUSY, format!("{users} QPs still use the SRQ")));
        }
        let cookie = lock(&self.cookie).take().ok_or(Error::invalid("the SRQ is destroyed"))?;
        let record = &self.receiver.record;
        record.shared.settings.set_state(IBV_QPS_RESET);
        // A request to one of XRC may be in the name of any QP.
        if self.is_xrc() {
            context.segment().lanes.wait_out(|_| true);
        }
        self.cq.purge(context, &self.receiver, || self.receiver.rewind());
        self.cq.detach(Some(&self.receiver));
        record.depart(context);
        let mut tables = context.tables();
        tables.srqs.remove(&record.index());
        self.xrcd.inspect(|&xrcd| tables.leave_domain(xrcd));
        *tables.users(self.pd)? -= 1;
        Ok(EventCounts { completion: 0, asynchronous: context.events.forget(cookie) })
    }
}
