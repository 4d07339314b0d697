//! Queue pairs, and the address handles that their datagrams name.

use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use ibvrs_abi::{kernel::rxe::*, verbs::*};
use ibvrs_core::{Created, Errno, Error, Result, SpinLock, WorkError};
use ibvrs_uverbs::{Context, Pd, Udata, Uverbs};

use crate::{
    recv::{RecvQueue, Recvs},
    send::SendQueue,
};

/// The rings of a QP.
#[derive(Debug)]
pub struct WorkQueues {
    kind: ibv_qp_type,
    pub(crate) cap: ibv_qp_cap,
    pub(crate) send: SendQueue,
    /// `None` with an SRQ.
    recv: Option<SpinLock<RecvQueue>>,
    state: AtomicU32,
}

impl WorkQueues {
    pub(crate) fn map(
        uverbs: &Uverbs,
        reply: &rxe_create_qp_resp,
        (handle, kind, cap): (u32, ibv_qp_type, ibv_qp_cap),
        has_srq: bool,
    ) -> Result<Self> {
        let recv = (!has_srq).then(|| RecvQueue::map(uverbs, &reply.rq_mi, cap.max_recv_sge));
        let recv = recv.transpose()?.map(SpinLock::new);
        let send = SendQueue::map(uverbs, &reply.sq_mi, (handle, kind), &cap)?;
        Ok(Self { kind, cap, send, recv, state: IBV_QPS_RESET.0.into() })
    }

    pub(crate) fn modify(
        &self,
        context: &Context,
        handle: u32,
        attr: &ibv_qp_attr,
        mask: ibv_qp_attr_mask,
    ) -> Result<()> {
        context.modify_qp((handle, self.kind), attr, mask, Udata::default())?;
        if mask.contains(IBV_QP_STATE) {
            self.state.store(attr.qp_state.0, Relaxed);
        }
        Ok(())
    }

    /// The state that this process last set. The kernel may have moved the QP to an error state since.
    #[inline(always)]
    pub(crate) fn last_state(&self) -> ibv_qp_state {
        ibv_qp_state(self.state.load(Relaxed))
    }

    #[inline(always)]
    pub(crate) fn begin_recvs(&self) -> Result<Recvs<'_>, WorkError> {
        match &self.recv {
            None => Err(WorkError::HasSrq),
            Some(_) if self.last_state() == IBV_QPS_RESET => Err(WorkError::State(IBV_QPS_RESET)),
            Some(queue) => Ok(Recvs::begin(queue)),
        }
    }
}

/// An address handle.
#[derive(Debug)]
pub struct Ah {
    pub(crate) handle: u32,
    /// What a send calls it.
    pub(crate) number: u32,
}

impl Ah {
    pub(crate) fn create(context: &Context, pd: Pd, attr: &ibv_ah_attr) -> Result<Created<Self>> {
        let mut reply = rxe_create_ah_resp::default();
        let handle = (context.uverbs.create_ah(pd, attr, 0, Udata::reply(&mut reply)))
            .map_err(|errno| context.inquiry().no_address(errno, attr))?;
        if reply.ah_num == 0 {
            let _ = context.uverbs.destroy_ah(handle);
            return Err(Error::new(Errno::EOPNOTSUPP, "address handles on rxe need Linux 5.16"));
        }
        Ok(Created { object: Self { handle, number: reply.ah_num }, handle, granted: () })
    }
}
