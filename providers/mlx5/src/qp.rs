//! Queue pairs: their sizes, and their lives.

use std::{
    collections::BTreeSet,
    sync::{Arc, Mutex},
};

use ibvrs_abi::{kernel::mlx5::*, verbs::*};
use ibvrs_core::{rules::at_most, *};
use ibvrs_uverbs::{Domain, Queue, Udata, refused};

use crate::{
    Mlx5,
    cq::{Completions, Cq},
    doorbell::Register,
    memory::{Buffer, Kind},
    recv::{RecvQueue, RecvRing},
    send::{self, SendQueue, SendRing},
    srq::Srq,
    wqe::{BLOCK, Ring, SEGMENT},
};

pub type Qp = Queue<WorkQueues>;

pub struct WorkQueues {
    pub send: QueueLock<SendQueue>,
    /// `None` with an SRQ, and with XRC.
    pub recv: Option<QueueLock<RecvQueue>>,
    kind: ibv_qp_type,
    cap: ibv_qp_cap,
    /// What its CQEs carry, and where they go. The target of XRC has none of its own.
    completions: Option<(UserIndex, [Arc<Completions>; 2])>,
    _domain: Option<Arc<ParentDomain>>,
}

/// The numbers that CQEs carry. They are the lowest that are free.
#[derive(Clone, Default)]
pub struct UserIndices(Arc<Mutex<(u32, BTreeSet<u32>)>>);

pub struct UserIndex(u32, UserIndices);

impl UserIndices {
    pub fn take(&self) -> Result<UserIndex> {
        let (next, free) = &mut *lock(&self.0);
        let index = free.pop_first().unwrap_or(*next);
        // The last number of 24 bits stands for none.
        if index == 0xff_ffff {
            return Err(Error::new(Errno::ENOMEM, "the context has 16,777,215 queues"));
        }
        *next = (*next).max(index + 1);
        Ok(UserIndex(index, self.clone()))
    }
}

impl UserIndex {
    pub fn get(&self) -> u32 {
        self.0
    }
}

impl Drop for UserIndex {
    fn drop(&mut self) {
        lock(&self.1.0).1.insert(self.0);
    }
}

/// The sizes of a QP's two rings, which share a buffer. The receives come first.
#[derive(Default)]
struct Shape {
    blocks: u32,
    receives: u32,
    receive_size: usize,
    /// What that grants.
    cap: ibv_qp_cap,
}

impl Shape {
    /// `overhead` is the most that a send has before its data.
    fn new(
        limits: &mlx5_ib_alloc_ucontext_resp,
        asked: &ibv_qp_cap,
        overhead: usize,
        receives: bool,
    ) -> Result<Self> {
        let mut shape = Self { receive_size: SEGMENT, ..Default::default() };
        shape.cap.max_send_sge = asked.max_send_sge;
        if asked.max_send_wr != 0 {
            // Inline data comes after a word that has its length. A WQE counts its segments in six bits.
            let room =
                usize::from(limits.max_sq_desc_sz).min(15 * BLOCK).saturating_sub(overhead) as u32;
            at_most("max_send_sge", asked.max_send_sge, room / SEGMENT as u32)?;
            at_most("max_inline_data", asked.max_inline_data, room.saturating_sub(4))?;
            let inline = if asked.max_inline_data == 0 { 0 } else { asked.max_inline_data + 4 };
            let size = (overhead + inline.max(asked.max_send_sge * SEGMENT as u32) as usize)
                .next_multiple_of(BLOCK);
            let each = (size / BLOCK) as u32;
            // The doorbell record counts in 16 bits.
            at_most("max_send_wr", asked.max_send_wr, limits.max_send_wqebb.min(1 << 15) / each)?;
            shape.blocks = (asked.max_send_wr * each).next_power_of_two();
            shape.cap.max_send_wr = shape.blocks / each;
            shape.cap.max_inline_data = (size - overhead).saturating_sub(4) as u32;
        }
        if receives && asked.max_recv_wr != 0 {
            at_most("max_recv_wr", asked.max_recv_wr, limits.max_recv_wr.min(1 << 15))?;
            at_most(
                "max_recv_sge",
                asked.max_recv_sge,
                u32::from(limits.max_rq_desc_sz) / SEGMENT as u32,
            )?;
            shape.cap.max_recv_sge = asked.max_recv_sge.next_power_of_two();
            shape.receive_size = shape.cap.max_recv_sge as usize * SEGMENT;
            shape.receives = asked
                .max_recv_wr
                .next_power_of_two()
                .max(BLOCK.div_ceil(shape.receive_size) as u32);
            shape.cap.max_recv_wr = shape.receives;
        }
        Ok(shape)
    }

    fn receive_bytes(&self) -> usize {
        self.receives as usize * self.receive_size
    }
}

impl Mlx5 {
    pub(crate) fn new_qp(
        &self,
        spec: &QpSpec<'_, Domain, Cq, Srq>,
    ) -> Result<Created<Qp, QpGrant>> {
        let (kind, thread) = (spec.kind, spec.pd.thread());
        let all = Some(send::operations(kind)).filter(|it| !it.is_empty());
        let all = all.ok_or_else(|| Error::unsupported(format_args!("QPs of type {kind:?}")))?;
        let has_receives = spec.srq.is_none() && kind != IBV_QPT_XRC_SEND;
        let overhead = send::overhead(kind, spec.operations.unwrap_or(all));
        let shape =
            Shape::new(&self.limits, &spec.cap, overhead, has_receives).map_err(|error| {
                self.context.inquiry().qp_too_large(error, &spec.cap, !has_receives)
            })?;
        let buffer = Arc::new(Buffer::for_ring(
            shape.receive_bytes() + shape.blocks as usize * BLOCK,
            Kind::Qp,
            spec.pd.parent(),
        )?);
        let (record, index) = (Arc::new(self.records.take()?), self.user_indices.take()?);
        let register = match thread.and_then(|it| it.downcast_ref::<Arc<Register>>()) {
            Some(register) => register.clone(),
            None => self.registers.for_qp(&self.context.uverbs)?,
        };
        let scatters = self.scatters && !self.translations.has_unreachable();
        let request = mlx5_ib_create_qp {
            buf_addr: buffer.address(),
            db_addr: record.address(),
            sq_wqe_count: shape.blocks,
            rq_wqe_count: shape.receives,
            rq_wqe_shift: if shape.receives == 0 { 0 } else { shape.receive_size.ilog2() },
            flags: MLX5_QP_FLAG_UAR_PAGE_INDEX
                | if scatters { MLX5_QP_FLAG_SCATTER_CQE } else { 0 },
            uidx: index.get(),
            bfreg_index: register.uar,
            ..Default::default()
        };
        // SAFETY: the buffer has just been given the size of both.
        let (sends, receives) = unsafe {
            let ring = Ring::new(buffer.clone(), shape.receive_bytes(), shape.blocks);
            (
                SendRing::new(ring, shape.blocks, kind),
                RecvRing::new(buffer, shape.receives, shape.receive_size, false),
            )
        };
        let (sends, receives, cap) = (Arc::new(sends), Arc::new(receives), shape.cap);
        let asked = QpSpec {
            cap: ibv_qp_cap { max_inline_data: cap.max_inline_data, ..spec.cap },
            ..*spec
        };
        self.context.create_qp(
            &asked,
            cap.max_inline_data,
            &request,
            |_: mlx5_ib_create_qp_resp, _, granted| {
                granted.cap = cap;
                let (send_cq, recv_cq) = (&spec.send_cq.inner, &spec.recv_cq.inner);
                send_cq.add_sends(index.get(), sends.clone());
                recv_cq.add_receives(
                    index.get(),
                    spec.srq.map_or(&receives, |srq| &srq.inner.ring).clone(),
                );
                let operations =
                    all.iter().filter(|&it| send::overhead(kind, it) <= overhead).collect();
                let send = SendQueue::new(
                    (sends, record.clone(), register),
                    (granted.number, operations),
                    cap,
                    spec.signal_all,
                );
                let recv =
                    has_receives.then(|| RecvQueue::new(receives, record, shape.receives, None));
                // SAFETY: the program has promised that one thread at a time uses a thread domain.
                let (send, recv) = unsafe {
                    (
                        queue_lock(send, thread.is_none()),
                        recv.map(|it| queue_lock(it, thread.is_none())),
                    )
                };
                let completions = Some((index, [send_cq.clone(), recv_cq.clone()]));
                Ok(WorkQueues {
                    send,
                    recv,
                    kind,
                    cap,
                    completions,
                    _domain: spec.pd.parent().cloned(),
                })
            },
        )
    }

    /// The adapter serves it alone, so it has a send queue with no room and nothing else.
    pub(crate) fn new_xrc_target(
        &self,
        xrcd: u32,
        number: Option<u32>,
        cookie: Cookie,
    ) -> Result<Created<Qp, u32>> {
        let (kind, cap) = (IBV_QPT_XRC_RECV, ibv_qp_cap::default());
        // SAFETY: it has no blocks.
        let ring = SendRing::new(unsafe { Ring::new(Buffer::new(0)?.into(), 0, 0) }, 0, kind);
        let parts = (ring.into(), self.records.take()?.into(), self.registers.plain_register());
        let (request, mut reply) =
            (mlx5_ib_create_qp::default(), mlx5_ib_create_qp_resp::default());
        let (handle, number) =
            self.context.xrc_target(xrcd, number, cookie, Udata::new(&request, &mut reply))?;
        let send = SendQueue::new(parts, (number, send::operations(kind)), cap, false).into();
        let inner = WorkQueues { send, recv: None, kind, cap, completions: None, _domain: None };
        Ok(Created { object: Queue { handle, inner }, handle, granted: number })
    }

    pub(crate) fn change_qp(
        &self,
        qp: &Qp,
        attr: &ibv_qp_attr,
        mask: ibv_qp_attr_mask,
    ) -> Result<()> {
        let queues = &qp.inner;
        match mask.contains(IBV_QP_RATE_LIMIT) {
            true => self
                .context
                .uverbs
                .modify_qp_ex(qp.handle, attr, mask, Udata::default())
                .map_err(refused)?,
            false => {
                self.context.modify_qp((qp.handle, queues.kind), attr, mask, Udata::default())?
            }
        }
        if mask.contains(IBV_QP_STATE) {
            if attr.qp_state == IBV_QPS_RESET {
                queues.clean(false);
            }
            queues.send.lock().enter(attr.qp_state);
            queues.recv.iter().for_each(|queue| queue.lock().enter(attr.qp_state));
        }
        Ok(())
    }
}

impl WorkQueues {
    /// The kernel does not know the limits of the send queue.
    pub fn cap(&self) -> ibv_qp_cap {
        self.cap
    }

    pub fn clean(&self, is_destroyed: bool) {
        if let Some((index, cqs)) = &self.completions {
            cqs.iter().for_each(|cq| cq.clean(index.get(), is_destroyed));
        }
    }
}
