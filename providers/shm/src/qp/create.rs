//! Making a QP.

use std::sync::{Arc, Mutex, atomic::Ordering::*};

use ibvrs_abi::verbs::*;
use ibvrs_core::{Cookie, Error, QpSpec, Result};

use super::{Control, Qp, QpHandle, operations, send::SendQueue};
use crate::{
    context::{Context, Pd},
    cq::Cq,
    limits::{MAX_QP, QP_INDEX_BITS},
    lock,
    receive::{OwnQueue, Queue, Receiver, Record},
    shared::Shape,
    srq::Srq,
    xrcd::Xrcd,
};

type Spec<'a> = QpSpec<'a, Pd, Arc<Cq>, Arc<Srq>>;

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
    pub(crate) fn create(context: &Context, spec: &Spec<'_>) -> Result<Self> {
        if spec.srq.is_some_and(|srq| srq.is_xrc()) {
            return Err(Error::invalid("an SRQ of XRC is not attached to a QP"));
        }
        let qp = Qp::create(context, spec, Some(*spec.pd), 0)?;
        Ok(Self { qp, cookie: spec.cookie, xrcd: None })
    }

    /// Makes a QP that receives for XRC or, given a `number`, one more handle of it.
    pub(crate) fn target(
        context: &Context,
        xrcd: Xrcd,
        number: Option<u32>,
        cookie: Cookie,
    ) -> Result<Self> {
        let identity = context.tables().join_domain(xrcd)?;
        let (kind, cq) = (IBV_QPT_XRC_RECV, &context.no_cq);
        let (pd, (driver, operations, srq, cap, signal_all)) = (&Pd(0), Default::default());
        let spec = QpSpec {
            kind,
            driver,
            operations,
            pd,
            send_cq: cq,
            recv_cq: cq,
            srq,
            cap,
            signal_all,
            cookie,
        };
        let qp = match number {
            None => Qp::create(context, &spec, None, identity),
            Some(number) => Qp::open(context, number, identity, cookie),
        };
        Ok(Self {
            qp: qp.inspect_err(|_| context.tables().leave_domain(xrcd))?,
            cookie,
            xrcd: Some(xrcd),
        })
    }
}

impl Qp {
    fn create(context: &Context, spec: &Spec<'_>, pd: Option<Pd>, xrcd: u64) -> Result<Arc<Self>> {
        let (cap, record) = (granted(spec), Record::new(context)?);
        let (queue, shape) = match (spec.kind, spec.srq) {
            (IBV_QPT_XRC_SEND | IBV_QPT_XRC_RECV, _) => (Queue::None, Shape::default()),
            (_, Some(srq)) => (Queue::Shared(srq.queue.clone()), Shape::default()),
            (_, None) => {
                let queue = OwnQueue::new(context, cap.max_recv_wr, cap.max_recv_sge)?;
                let shape = queue.shape;
                (Queue::Own(queue), shape)
            }
        };
        let srq = if let Queue::Shared(queue) = &queue { queue.number } else { 0 };
        let qp = Arc::new(Self {
            number: record.number,
            kind: spec.kind,
            pd,
            cap,
            signal_all: spec.signal_all,
            operations: operations(spec.kind),
            send_cq: spec.send_cq.clone(),
            recv_cq: spec.recv_cq.clone(),
            srq: spec.srq.cloned(),
            changing: Mutex::default(),
            control: Mutex::new(Control { cookies: vec![spec.cookie], ..Control::default() }),
            send: SendQueue::new(&cap)?.into(),
            receiver: Arc::new(Receiver { record, queue }),
        });
        if let Some(pd) = pd {
            *context.tables().users(pd)? += 1;
        }
        qp.srq.as_ref().inspect(|srq| _ = srq.users.fetch_add(1, SeqCst));
        let record = &qp.receiver.record;
        record.shared.settings.receives.store(shape.pack(), Relaxed);
        record.shared.settings.srq.store(srq, Relaxed);
        record.describe(context, spec.kind, qp.domain().0, xrcd, qp.recv_cq.place);
        qp.send_cq.attach(None);
        qp.recv_cq.attach(Some(&qp.receiver));
        context.tables().qps.insert(record.index(), qp.clone());
        Ok(qp)
    }

    fn open(context: &Context, number: u32, xrcd: u64, cookie: Cookie) -> Result<Arc<Self>> {
        if number >> QP_INDEX_BITS != context.endpoint.slot() {
            return Err(Error::unsupported("opening a QP that another context has made"));
        }
        let missing = || Error::invalid(format!("the domain has no QP {number}"));
        let qp = context
            .qp(number % MAX_QP as u32)
            .filter(|qp| qp.record().requests.xrcd.load(Relaxed) == xrcd);
        let qp = qp.ok_or_else(missing)?;
        match &mut lock(&qp.control).cookies {
            cookies if cookies.is_empty() => return Err(missing()),
            cookies => cookies.push(cookie),
        }
        Ok(qp)
    }
}
