//! What the `efadv_*` functions tell of the adapter and its objects.

use std::{ffi::c_int, sync::atomic::Ordering::Relaxed};

use ibvrs_abi::{efadv::*, kernel::efa::*, verbs::ibv_gid};
use ibvrs_core::{Errno, Provider, Result};
use ibvrs_uverbs::refused;

use crate::{
    Efa,
    cq::{Completions, Cq},
    cqe::Entry,
    qp::{Qp, WorkQueues},
    recv::Descriptor,
    send::BLOCK,
};

/// Each of `efadv_device_attr`'s capabilities that this provider has, by the kernel's bit for it.
const CAPABILITIES: [(u32, u32); 5] = [
    (EFA_QUERY_DEVICE_CAPS_RDMA_READ, EFADV_DEVICE_ATTR_CAPS_RDMA_READ),
    (EFA_QUERY_DEVICE_CAPS_RNR_RETRY, EFADV_DEVICE_ATTR_CAPS_RNR_RETRY),
    (EFA_QUERY_DEVICE_CAPS_CQ_WITH_SGID, EFADV_DEVICE_ATTR_CAPS_CQ_WITH_SGID),
    (EFA_QUERY_DEVICE_CAPS_RDMA_WRITE, EFADV_DEVICE_ATTR_CAPS_RDMA_WRITE),
    (EFA_QUERY_DEVICE_CAPS_UNSOLICITED_WRITE_RECV, EFADV_DEVICE_ATTR_CAPS_UNSOLICITED_WRITE_RECV),
];

impl Efa {
    /// `efadv_query_device`.
    pub fn describe_device(&self) -> efadv_device_attr {
        let (queues, device) = (&self.limits().queues, &self.limits().device);
        ibvrs_core::convert!(device => efadv_device_attr {
            max_sq_wr, max_rq_wr, max_sq_sge, max_rq_sge, max_rdma_size;
            inline_buf_size: queues.inline_buf_size,
            inline_buf_size_ex: queues.inline_buf_size_ex,
            device_caps: CAPABILITIES.iter().filter(|it| self.can(it.0)).map(|it| it.1).sum(),
        })
    }

    /// `efadv_query_ah`.
    pub fn describe_ah(ah: &<Self as Provider>::Ah) -> efadv_ah_attr {
        efadv_ah_attr { ahn: ah.number, ..Default::default() }
    }

    /// `efadv_query_mr`.
    pub fn describe_mr(&self, mr: &u32) -> Result<efadv_mr_attr> {
        let [validity, ids @ ..] = self.context.uverbs.query_efa_mr(*mr).map_err(refused)?;
        let [recv_ic_id, rdma_read_ic_id, rdma_recv_ic_id] =
            std::array::from_fn(|at| ids[at] * (validity >> at & 1));
        Ok(efadv_mr_attr {
            comp_mask: 0,
            ic_id_validity: validity & 7,
            recv_ic_id,
            rdma_read_ic_id,
            rdma_recv_ic_id,
        })
    }

    /// `efadv_query_cq`, for a program that polls the ring itself.
    pub fn describe_cq(cq: &Cq) -> efadv_cq_attr {
        efadv_cq_attr {
            comp_mask: 0,
            buffer: cq.inner.entries.start().as_ptr(),
            entry_size: size_of::<Entry>() as u32,
            num_entries: cq.inner.count,
            doorbell: cq
                .inner
                .doorbell
                .as_ref()
                .map_or(std::ptr::null_mut(), |it| it.0.start().as_ptr().cast()),
        }
    }

    /// `efadv_query_qp_wqs`, for a program that fills the rings itself.
    pub fn describe_qp(qp: &Qp) -> [efadv_wq_attr; 2] {
        let send = qp.inner.send.lock();
        let sends = efadv_wq_attr {
            buffer: send.ring.start().as_ptr(),
            entry_size: send.shape.blocks * BLOCK as u32,
            num_entries: send.shape.cap.max_send_wr,
            doorbell: send.doorbell.0.start().as_ptr().cast(),
            max_batch: send.shape.batch,
            ..Default::default()
        };
        let receives = qp.inner.recv.as_ref().map(|queue| queue.lock()).map(|recv| efadv_wq_attr {
            buffer: recv.ring.start().as_ptr(),
            entry_size: size_of::<Descriptor>() as u32,
            num_entries: recv.descriptors,
            doorbell: recv.doorbell.0.start().as_ptr().cast(),
            max_batch: recv.descriptors,
            ..Default::default()
        });
        [sends, receives.unwrap_or_default()]
    }

    /// `efadv_cq_from_ibv_cq_ex`.
    pub fn direct_cq(cq: &Cq) -> *mut efadv_cq {
        std::sync::Arc::as_ptr(&cq.inner).cast_mut().cast()
    }

    /// `efadv_qp_from_ibv_qp_ex`. The QP must not move while that is used.
    pub fn direct_qp(qp: &Qp) -> *mut efadv_qp {
        (&raw const qp.inner).cast_mut().cast()
    }
}

/// # Safety
///
/// It is from [`Efa::direct_cq`], and this thread is in an extended poll of it, or has never been in one.
unsafe fn current<'a>(cq: *mut efadv_cq) -> Option<&'a Entry> {
    // SAFETY: by this function's contract, the entry is in place.
    unsafe { (*cq.cast::<Completions>()).current.load(Relaxed).as_ref() }
}

pub fn cq_functions() -> efadv_cq {
    unsafe extern "C" fn read_sgid(cq: *mut efadv_cq, gid: *mut ibv_gid) -> c_int {
        // SAFETY: efadv_create_cq(3) allows this only during a poll, and with room for a GID.
        unsafe {
            current(cq).and_then(Entry::source_gid).map(|raw| gid.write_unaligned(ibv_gid { raw }))
        }
        .map_or(-(Errno::ENOENT as c_int), |()| 0)
    }

    unsafe extern "C" fn is_unsolicited(cq: *mut efadv_cq) -> bool {
        // SAFETY: efadv_create_cq(3) allows this only during a poll.
        unsafe { current(cq) }.is_some_and(|entry| entry.flags.is_unsolicited())
    }

    efadv_cq {
        comp_mask: 0,
        wc_read_sgid: Some(read_sgid),
        wc_is_unsolicited: Some(is_unsolicited),
    }
}

pub fn qp_functions() -> efadv_qp {
    unsafe extern "C" fn set_hints(qp: *mut efadv_qp, hints: u32) {
        // SAFETY: it is from `direct_qp`. This is a setter, so this thread holds the send queue's lock.
        let queue = unsafe { &mut *(*qp.cast::<WorkQueues>()).send.data_ptr() };
        queue.hint((hints & EFADV_WR_PROCESSING_HINT_BURST_PPS_SENSITIVE) as u8);
    }

    efadv_qp { comp_mask: 0, wr_set_processing_hints: Some(set_hints) }
}
