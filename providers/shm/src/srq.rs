//! Shared receive queues, plain and of XRC.

use std::sync::{
    Arc, Mutex,
    atomic::{AtomicUsize, Ordering::*},
};

use ibvrs_abi::verbs::*;
use ibvrs_core::{Cookie, Errno, Error, EventCounts, Pd, Result, Subject, Xrcd, rules};

use crate::{
    cq::Cq,
    limits::MAX_WR,
    lock,
    node::Node,
    recv::{Pooled, Queue, Receiver},
    shared::{SRQ, Shape, Waiter},
};

pub struct Srq {
    pub(crate) pd: Pd,
    pub(crate) pooled: Arc<Pooled>,
    /// Only one of XRC gets messages itself, and has a domain and a CQ.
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
        node: &Node,
        pd: Pd,
        attr: &ibv_srq_attr,
        xrc: Option<(Xrcd, &Arc<Cq>)>,
        cookie: Cookie,
    ) -> Result<Arc<Self>> {
        // The pool is as deep as any can be, so that a resize only changes how much of it is used.
        let (record, shape) =
            (node.lease_record()?, Shape { depth: MAX_WR, max_sge: attr.max_sge.max(1) });
        let pooled = Arc::new(Pooled::new(node, record.1, shape, attr.max_wr)?);
        let receiver = Receiver::new(record, pd.0, Queue::Mailbox(pooled.clone()));
        let (xrcd, cq) = xrc.map_or((None, &node.no_cq), |(xrcd, cq)| (Some(xrcd), cq));
        let (cq, cookie) = (cq.clone(), Some(cookie).into());
        let srq = Arc::new(Self { pd, pooled, receiver, xrcd, cq, users: 0.into(), cookie });

        let mut tables = node.tables();
        tables.users(pd)?;
        let identity = xrcd.map_or(Ok(0), |xrcd| tables.join_domain(xrcd))?;
        *tables.users(pd)? += 1;
        tables.srqs.insert(srq.receiver.index(), srq.clone());
        drop(tables);
        let record = srq.receiver.record(node);
        record.own.xrcd.store(identity, Relaxed);
        record.settings.pd.store(pd.0, Relaxed);
        record.settings.source.store(srq.receiver.number, Relaxed);
        record.settings.describe(SRQ, shape);
        srq.cq.attach(node, Some(&srq.receiver));
        record.settings.set_state(IBV_QPS_RTS);
        node.segment.existing.insert(srq.receiver.number);
        Ok(srq)
    }

    pub(crate) fn is_xrc(&self) -> bool {
        self.xrcd.is_some()
    }

    pub(crate) fn query(&self) -> ibv_srq_attr {
        let (max_wr, pool) = (self.pooled.capacity(), &self.pooled.pool);
        ibv_srq_attr { max_wr, max_sge: pool.shape().max_sge, srq_limit: pool.limit().load(SeqCst) }
    }

    pub(crate) fn modify(
        &self,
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
        self.pooled.resize(attr.max_wr).map_err(|posted| {
            Error::invalid(format!("max_wr is {}, and {posted} receives are posted", attr.max_wr))
        })?;
        if mask.contains(IBV_SRQ_LIMIT) {
            self.pooled.pool.limit().store(attr.srq_limit, SeqCst);
        }
        Ok(())
    }

    pub(crate) fn harvest(&self, node: &Node) -> bool {
        self.cq.harvest_from(node, &self.receiver)
    }

    /// Does the progress thread's work for this SRQ.
    pub(crate) fn attend(&self, node: &Node) {
        self.pooled.reclaim(node);
        self.harvest(node);
        for kind in node.take_events(self.receiver.number, Subject::Srq) {
            lock(&self.cookie).inspect(|&cookie| node.events.raise(cookie, kind));
        }
    }

    pub(crate) fn destroy(&self, node: &Node) -> Result<EventCounts> {
        if let users @ 1.. = self.users.load(SeqCst) {
            return Err(Error::new(Errno::EBUSY, format!("{users} QPs still use the SRQ")));
        }
        let cookie = lock(&self.cookie).take().ok_or(Error::invalid("the SRQ is destroyed"))?;
        let waiter = &mut Waiter::new(&node.member, "destroying an SRQ");
        self.receiver.record(node).settings.set_state(IBV_QPS_RESET);
        self.receiver.settle(node, waiter);
        self.receiver.reset(node, &self.cq, waiter);
        self.cq.detach(Some(&self.receiver));
        self.receiver.depart(node);
        let mut tables = node.tables();
        tables.srqs.remove(&self.receiver.index());
        self.xrcd.inspect(|&xrcd| tables.leave_domain(xrcd));
        *tables.users(self.pd)? -= 1;
        Ok(EventCounts { completion: 0, asynchronous: node.events.forget(cookie) })
    }
}
