//! Queue pairs: their sizes, and their lives.

use std::sync::Arc;

use ibvrs_abi::{efadv::*, kernel::efa::*, verbs::*};
use ibvrs_core::{rules::at_most, *};
use ibvrs_uverbs::{Domain, Queue, Udata, page_size};

use crate::{
    Efa,
    cq::{Completions, Cq},
    direct,
    doorbell::{Doorbell, Mapped},
    ids::Ids,
    recv::{Descriptor, RecvQueue},
    send::{BLOCK, INLINE, SGES, SendQueue, Shape},
};

/// Doorbells and ids have 16 bits, and an id keeps one for its generation.
const MOST_ENTRIES: u32 = 1 << 15;

pub type Qp = Queue<WorkQueues>;

#[repr(C)]
pub struct WorkQueues {
    /// Programs call its functions with its address, which is that of the whole.
    pub(crate) direct: efadv_qp,
    pub(crate) send: QueueLock<SendQueue>,
    pub(crate) recv: Option<QueueLock<RecvQueue>>,
    number: u32,
    kind: ibv_qp_type,
    cap: ibv_qp_cap,
    send_cq: Arc<Completions>,
    recv_cq: Arc<Completions>,
    _domain: Option<Arc<ParentDomain>>,
}

/// How many blocks each entry of such a send queue has.
fn blocks(max_inline_data: u32, has_inline_writes: bool) -> u32 {
    if max_inline_data > INLINE.into() || has_inline_writes { 2 } else { 1 }
}

impl Efa {
    pub(crate) fn operations(&self, kind: ibv_qp_type) -> ibv_qp_create_send_ops_flags {
        let mut all = ibv_qp_create_send_ops_flags::empty();
        let is_srd = kind == IBV_QPT_DRIVER;
        all.set(IBV_QP_EX_WITH_SEND | IBV_QP_EX_WITH_SEND_WITH_IMM, is_srd || kind == IBV_QPT_UD);
        all.set(IBV_QP_EX_WITH_RDMA_READ, is_srd && self.can(EFA_QUERY_DEVICE_CAPS_RDMA_READ));
        all.set(
            IBV_QP_EX_WITH_RDMA_WRITE | IBV_QP_EX_WITH_RDMA_WRITE_WITH_IMM,
            is_srd && self.can(EFA_QUERY_DEVICE_CAPS_RDMA_WRITE),
        );
        all
    }

    /// The most requests that a send queue with these limits can hold.
    pub fn most_sends(
        &self,
        [sges, rdma_sges, inline]: [u32; 3],
        has_inline_writes: bool,
    ) -> Result<u32> {
        let limits = self.limits();
        at_most("max_send_sge", sges, SGES.min(limits.device.max_sq_sge.into()))?;
        at_most("max_rdma_sge", rdma_sges, limits.rdma_sges)?;
        at_most("max_inline_data", inline, limits.queues.inline_buf_size_ex.into())?;
        let entries = limits.queues.max_llq_size / BLOCK as u32 / blocks(inline, has_inline_writes);
        Ok(entries.checked_ilog2().map_or(0, |log| MOST_ENTRIES.min(1 << log)))
    }

    /// The same for a receive queue.
    pub fn most_receives(&self, sges: u32) -> Result<u32> {
        let device = &self.limits().device;
        at_most("max_recv_sge", sges, device.max_rq_sge.into())?;
        Ok(device.max_rq_wr.min(MOST_ENTRIES) / sges.max(1))
    }

    fn check_options(&self, spec: &QpSpec<'_, Domain, Cq, Queue<()>>) -> Result<()> {
        let (kind, flags) = (spec.kind, spec.driver.flags);
        let mut known = 0;
        known |=
            u16::from(self.can(EFA_QUERY_DEVICE_CAPS_RDMA_WRITE)) * EFADV_QP_FLAGS_INLINE_WRITE;
        known |= u16::from(self.can(EFA_QUERY_DEVICE_CAPS_UNSOLICITED_WRITE_RECV))
            * EFADV_QP_FLAGS_UNSOLICITED_WRITE_RECV;
        match flags & !known {
            _ if self.operations(kind).is_empty()
                || spec.driver.kind != EFADV_QP_DRIVER_TYPE_SRD =>
            {
                Err(Error::unsupported(format_args!(
                    "QPs of type {kind:?}: it has only UD and SRD"
                )))
            }
            0 => Ok(()),
            unknown => Err(Error::unsupported(format_args!("the QP flags {unknown:#x}"))),
        }
    }

    /// Ids for both queues, which no entry that is still in a CQ can have.
    fn new_ids(&self, qp: u32, cap: &ibv_qp_cap) -> [Ids; 2] {
        let generation = *lock(&self.generations)
            .entry(qp)
            .and_modify(|it| *it = it.wrapping_add(1))
            .or_insert(1);
        [cap.max_send_wr, cap.max_recv_wr].map(|count| Ids::new(count, generation))
    }

    pub(crate) fn new_qp(
        &self,
        spec: &QpSpec<'_, Domain, Cq, Queue<()>>,
    ) -> Result<Created<Qp, QpGrant>> {
        self.check_options(spec)?;
        let (queues, uverbs, mut cap) = (&self.limits().queues, &self.context.uverbs, spec.cap);
        let has_inline_writes = spec.driver.flags & EFADV_QP_FLAGS_INLINE_WRITE != 0;
        at_most(
            "max_send_wr",
            cap.max_send_wr,
            self.most_sends([cap.max_send_sge, 0, cap.max_inline_data], has_inline_writes)?,
        )?;
        at_most("max_recv_wr", cap.max_recv_wr, self.most_receives(cap.max_recv_sge)?)?;
        cap.max_send_wr = cap.max_send_wr.max(queues.min_sq_wr.into()).next_power_of_two();
        let mut descriptors = 0;
        if cap.max_recv_wr != 0 {
            cap.max_recv_sge = cap.max_recv_sge.max(1);
            descriptors = (cap.max_recv_wr * cap.max_recv_sge).next_power_of_two();
            cap.max_recv_wr = descriptors / cap.max_recv_sge;
        }
        let blocks = blocks(cap.max_inline_data, has_inline_writes);
        // An adapter that has a least depth cannot take a whole ring between two doorbells.
        let batch = [
            u32::from(queues.max_tx_batch) / blocks,
            if queues.min_sq_wr == 0 { 0 } else { cap.max_send_wr - 1 },
        ];
        let shape = Shape {
            operations: self.operations(spec.kind),
            cap,
            rdma_sges: self.limits().rdma_sges,
            has_inline_writes,
            signals_all: spec.signal_all,
            blocks,
            batch: batch.into_iter().filter(|&limit| limit != 0).min().unwrap_or(u16::MAX.into()),
        };
        let request = efa_ibv_create_qp {
            rq_ring_size: descriptors * size_of::<Descriptor>() as u32,
            sq_ring_size: cap.max_send_wr * blocks * BLOCK as u32,
            flags: if spec.driver.flags & EFADV_QP_FLAGS_UNSOLICITED_WRITE_RECV != 0 {
                EFA_CREATE_QP_WITH_UNSOLICITED_WRITE_RECV
            } else {
                0
            },
            sl: spec.driver.service_level,
            ..Default::default()
        };
        let most_inline = queues.inline_buf_size_ex.into();
        self.context.create_qp(
            &QpSpec { cap, ..*spec },
            most_inline,
            &request,
            |reply: efa_ibv_create_qp_resp, _, granted| {
                let ([send_ids, recv_ids], is_shared) =
                    (self.new_ids(granted.number, &cap), spec.pd.thread().is_none());
                let recv = (descriptors != 0).then(|| -> Result<_> {
                    let doorbell = Doorbell::map(uverbs, reply.rq_db_mmap_key, reply.rq_db_offset)?;
                    let ring = Mapped::new(
                        uverbs.map(reply.rq_mmap_key, reply.rq_mmap_size as usize)?,
                        0,
                        request.rq_ring_size as usize,
                        1,
                    )?;
                    Ok((ring, doorbell))
                });
                let recv = recv.transpose()?;
                let doorbell = Doorbell::map(uverbs, reply.sq_db_mmap_key, reply.sq_db_offset)?;
                let (offset, length) =
                    (reply.llq_desc_offset as usize, request.sq_ring_size as usize);
                let ring = uverbs.map(
                    reply.llq_desc_mmap_key,
                    (offset + length).next_multiple_of(page_size()),
                )?;
                let ring = Mapped::new(ring, offset, length, BLOCK)?;
                let (send_cq, recv_cq) = (spec.send_cq.inner.clone(), spec.recv_cq.inner.clone());
                send_cq.set_sends(granted.number, Some(send_ids.shared.clone()));
                recv_cq.set_receives(granted.number, Some(recv_ids.shared.clone()));
                let (send, recv) = (
                    SendQueue::new(shape, ring, doorbell, send_ids),
                    recv.map(|it| RecvQueue::new(it, recv_ids, descriptors, cap.max_recv_sge)),
                );
                // SAFETY: the program has promised that one thread at a time uses a thread domain.
                let (send, recv) = unsafe {
                    (queue_lock(send, is_shared), recv.map(|it| queue_lock(it, is_shared)))
                };
                granted.cap = cap;
                let (direct, number, kind) = (direct::qp_functions(), granted.number, spec.kind);
                Ok(WorkQueues {
                    direct,
                    send,
                    recv,
                    number,
                    kind,
                    cap,
                    send_cq,
                    recv_cq,
                    _domain: spec.pd.parent().cloned(),
                })
            },
        )
    }

    pub(crate) fn change_qp(
        &self,
        qp: &Qp,
        attr: &ibv_qp_attr,
        mask: ibv_qp_attr_mask,
    ) -> Result<()> {
        let queues = &qp.inner;
        self.context.modify_qp((qp.handle, queues.kind), attr, mask, Udata::default())?;
        if !mask.contains(IBV_QP_STATE) {
            return Ok(());
        }
        queues.send.lock().enter(attr.qp_state);
        queues.recv.iter().for_each(|queue| queue.lock().enter(attr.qp_state));
        if attr.qp_state == IBV_QPS_RESET {
            let [send_ids, recv_ids] = self.new_ids(queues.number, &queues.cap);
            queues.send_cq.set_sends(queues.number, Some(send_ids.shared.clone()));
            queues.recv_cq.set_receives(queues.number, Some(recv_ids.shared.clone()));
            queues.send.lock().ids = send_ids;
            if let Some(queue) = &queues.recv {
                queue.lock().ids = recv_ids;
            }
        }
        Ok(())
    }

    /// Another thread's new QP may get this one's number as soon as the kernel has let go of it.
    pub(crate) fn end_qp(&self, qp: &Qp) -> Result<EventCounts> {
        let (queues, _no_new_qp) = (&qp.inner, lock(&self.generations));
        let events = self.context.uverbs.destroy_qp(qp.handle).map_err(ibvrs_uverbs::refused)?;
        queues.send_cq.set_sends(queues.number, None);
        queues.recv_cq.set_receives(queues.number, None);
        Ok(events)
    }
}
