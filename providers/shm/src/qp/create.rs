//! Making a QP.

use std::sync::{Arc, Mutex, atomic::Ordering::*};

use ibvrs_abi::verbs::*;
use ibvrs_core::{Cookie, Error, Pd, QpSpec, Result, Xrcd};

use super::{
    Books, Qp, QpHandle,
    send::{SendQueue, operations},
};
use crate::{
    cq::Cq,
    limits::{MAX_QP, QP_INDEX_BITS},
    lock,
    node::Node,
    recv::{OwnQueue, Pooled, Queue, Receiver},
    shared::{Claim, Shape},
    srq::Srq,
};

/// The inbox of a QP with an SRQ. When it is full, the progress thread empties it into the CQ.
const MESSAGES_ONLY: Shape = Shape { depth: 256, max_sge: 0 };

type Spec<'a> = QpSpec<'a, Arc<Cq>, Arc<Srq>>;

/// The capacities as an adapter would round them.
fn granted(spec: &Spec<'_>) -> ibv_qp_cap {
    let (asked, receives) = (spec.cap, spec.srq.is_none() && spec.kind != IBV_QPT_XRC_SEND);
    ibv_qp_cap {
        max_send_wr: asked.max_send_wr.next_power_of_two(),
        max_recv_wr: if receives { asked.max_recv_wr.next_power_of_two() } else { 0 },
        max_send_sge: asked.max_send_sge.max(1),
        max_recv_sge: if receives { asked.max_recv_sge.max(1) } else { 0 },
        // Inline data takes the place of the SGEs.
        max_inline_data: asked.max_inline_data.div_ceil(16).max(asked.max_send_sge) * 16,
    }
}

impl QpHandle {
    /// Makes a QP from a spec that is within the device's limits.
    pub(crate) fn create(node: &Node, spec: &Spec<'_>) -> Result<Self> {
        if spec.srq.is_some_and(|srq| srq.is_xrc()) {
            return Err(Error::invalid("an SRQ of XRC is not attached to a QP"));
        }
        let qp = Qp::create(node, spec, Some(spec.pd), 0)?;
        Ok(Self { qp, cookie: spec.cookie, xrcd: None })
    }

    /// Makes a QP that receives for XRC or, given a `number`, one more handle of it.
    pub(crate) fn target(
        node: &Node,
        xrcd: Xrcd,
        number: Option<u32>,
        cookie: Cookie,
    ) -> Result<Self> {
        let identity = node.tables().join_domain(xrcd)?;
        let (kind, cq) = (IBV_QPT_XRC_RECV, &node.no_cq);
        let (pd, cap, signal_all) = (Pd(0), ibv_qp_cap::default(), false);
        let spec =
            QpSpec { kind, pd, send_cq: cq, recv_cq: cq, srq: None, cap, signal_all, cookie };
        let qp = match number {
            None => Qp::create(node, &spec, None, identity),
            Some(number) => Qp::open(node, number, identity, cookie),
        };
        Ok(Self {
            qp: qp.inspect_err(|_| node.tables().leave_domain(xrcd))?,
            cookie,
            xrcd: Some(xrcd),
        })
    }
}

impl Qp {
    fn create(node: &Node, spec: &Spec<'_>, pd: Option<Pd>, xrcd: u64) -> Result<Arc<Self>> {
        let (cap, (lease, number)) = (granted(spec), node.lease_record()?);
        let mut shape = Shape { depth: cap.max_recv_wr.max(1), max_sge: cap.max_recv_sge };
        let queue = match (spec.kind, spec.srq) {
            (IBV_QPT_XRC_SEND | IBV_QPT_XRC_RECV, _) => Queue::None,
            (IBV_QPT_UD, None) => {
                Queue::Mailbox(Arc::new(Pooled::new(node, number, shape, shape.depth)?))
            }
            (IBV_QPT_UD, Some(srq)) => Queue::Mailbox(srq.pooled.clone()),
            (_, None) => Queue::Own(OwnQueue::new(node.segment.inbox(number, shape)?)),
            (_, Some(srq)) => {
                shape = MESSAGES_ONLY;
                Queue::Shared(node.segment.inbox(number, shape)?, srq.pooled.clone())
            }
        };
        let source = match &queue {
            Queue::Shared(_, pool) | Queue::Mailbox(pool) => pool.number,
            _ => 0,
        };
        let qp = Arc::new(Self {
            number,
            kind: spec.kind,
            pd,
            cap,
            signal_all: spec.signal_all,
            operations: operations(spec.kind),
            send_cq: spec.send_cq.clone(),
            recv_cq: spec.recv_cq.clone(),
            srq: spec.srq.cloned(),
            changing: Mutex::default(),
            books: Mutex::new(Books { cookies: vec![spec.cookie], ..Books::default() }),
            send: SendQueue::new(&cap).into(),
            sending: Claim::default(),
            receiver: Receiver::new(
                (lease, number),
                spec.srq.map_or(spec.pd, |srq| srq.pd).0,
                queue,
            ),
        });
        if let Some(pd) = pd {
            *node.tables().users(pd)? += 1;
        }
        qp.srq.as_ref().inspect(|srq| _ = srq.users.fetch_add(1, SeqCst));
        let record = qp.record(node);
        record.own.xrcd.store(xrcd, Relaxed);
        record.settings.pd.store(qp.domain().0, Relaxed);
        record.settings.source.store(source, Relaxed);
        record.settings.describe(spec.kind, shape);
        qp.send_cq.attach(node, None);
        qp.recv_cq.attach(node, Some(&qp.receiver));
        node.segment.existing.insert(number);
        let (mut tables, index) = (node.tables(), qp.receiver.index());
        tables.qps.insert(index, qp.clone());
        if spec.kind == IBV_QPT_UD {
            tables.datagram_qps.insert(index, qp.clone());
        }
        Ok(qp)
    }

    fn open(node: &Node, number: u32, xrcd: u64, cookie: Cookie) -> Result<Arc<Self>> {
        if number >> QP_INDEX_BITS != node.member.slot() {
            return Err(Error::unsupported("opening a QP that another context has made"));
        }
        let missing = || Error::invalid(format!("the domain has no QP {number:#x}"));
        let qp = node
            .qp(number % MAX_QP as u32)
            .filter(|qp| qp.record(node).own.xrcd.load(Relaxed) == xrcd);
        let qp = qp.ok_or_else(missing)?;
        match &mut lock(&qp.books).cookies {
            cookies if cookies.is_empty() => return Err(missing()),
            cookies => cookies.push(cookie),
        }
        Ok(qp)
    }
}
