//! The life of a QP of any kind: its states, and its end.

use std::{
    os::unix::fs::MetadataExt,
    sync::{
        Arc, Mutex,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use ibvrs_abi::verbs::*;
use ibvrs_core::{Errno, lock, log};

use super::{Endpoint, path::Path};
use crate::{
    Context, Error, Gid, QueueId, Result, Transport, backend,
    cq::{self, CqReservation},
    error::note,
    in_flight::KeepAlive,
    service::is_datagram,
};

/// A QP, as all that needs it alive shares it. The last destroys it.
pub struct SharedQp {
    pub object: Arc<dyn backend::Qp>,
    pub id: QueueId,
    pub number: u32,
    pub kind: ibv_qp_type,
    pub path: Path,
    pub sends: Option<CqReservation>,
    pub receives: Option<CqReservation>,
    /// The multicast groups that it is attached to.
    pub groups: Mutex<Vec<(ibv_gid, u16)>>,
    /// Whether it has been told to enter the error state.
    pub is_shut_down: AtomicBool,
    pub srq: Option<KeepAlive>,
    /// Its protection domain or XRC domain.
    pub _domain: KeepAlive,
    pub context: Context,
}

impl SharedQp {
    pub fn send_cq(&self) -> Option<&Arc<cq::Shared>> {
        self.sends.as_ref().map(|queue| &queue.cq)
    }

    pub fn receive_cq(&self) -> Option<&Arc<cq::Shared>> {
        self.receives.as_ref().map(|queue| &queue.cq)
    }

    fn enter(
        &self,
        qp_state: ibv_qp_state,
        attr: ibv_qp_attr,
        mask: ibv_qp_attr_mask,
    ) -> ibvrs_core::Result<()> {
        let attr = ibvrs_core::rules::merge_attributes(Default::default(), &attr, mask);
        self.modify(&ibv_qp_attr { qp_state, ..attr }, mask | IBV_QP_STATE)
    }

    pub fn modify(&self, attr: &ibv_qp_attr, mask: ibv_qp_attr_mask) -> ibvrs_core::Result<()> {
        let is_shutdown = mask.contains(IBV_QP_STATE) && attr.qp_state == IBV_QPS_ERR;
        self.is_shut_down.fetch_or(is_shutdown, Relaxed);
        self.object.modify(attr, mask)
    }

    fn is_iwarp(&self) -> bool {
        self.context.device().transport() == Transport::Iwarp
    }

    /// Readies a new QP: a datagram one to send, and any other to take receives.
    pub fn start(&self) -> ibvrs_core::Result<()> {
        // Keys decide what a peer may do, so the QP allows all that its service has.
        let mut attr = ibv_qp_attr { qp_access_flags: IBV_ACCESS_REMOTE_WRITE, ..self.path.attr };
        if self.kind != IBV_QPT_UC {
            attr.qp_access_flags |= IBV_ACCESS_REMOTE_READ;
            attr.qp_access_flags.set(IBV_ACCESS_REMOTE_ATOMIC, self.context.limits().atomics);
        }
        let place = if self.is_iwarp() { IBV_QP_PORT } else { IBV_QP_PORT | IBV_QP_PKEY_INDEX };
        if !is_datagram(self.kind) {
            return self.enter(IBV_QPS_INIT, attr, place | IBV_QP_ACCESS_FLAGS);
        }
        self.enter(IBV_QPS_INIT, attr, place | IBV_QP_QKEY)?;
        self.enter(IBV_QPS_RTR, attr, ibv_qp_attr_mask::empty())?;
        if self.kind == IBV_QPT_DRIVER {
            match self.enter(IBV_QPS_RTS, attr, IBV_QP_SQ_PSN | IBV_QP_RNR_RETRY) {
                // The first EFAs cannot be told, and repeat a send for ever, which is what 7 asks for.
                Err(error) if error.errno() == Errno::EOPNOTSUPP && attr.rnr_retry == 7 => {}
                entered => return entered,
            }
        }
        self.enter(IBV_QPS_RTS, attr, IBV_QP_SQ_PSN)
    }

    pub fn endpoint(&self) -> Endpoint {
        self.path.endpoint(self.kind, self.number)
    }

    pub fn connect(&self, peer: &Endpoint) -> Result<()> {
        const CALL: &str = "connect QP";
        if self.is_iwarp() {
            let cause = "connecting by endpoints; on iWARP, `cm-client` connects";
            return Err(Error::new(CALL, ibvrs_core::Error::unsupported(cause)));
        }
        let mut rtr = IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN;
        let mut rts = IBV_QP_SQ_PSN;
        if matches!(self.kind, IBV_QPT_RC | IBV_QPT_XRC_RECV) {
            rtr |= IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER;
            rts |= IBV_QP_TIMEOUT;
        }
        if matches!(self.kind, IBV_QPT_RC | IBV_QPT_XRC_SEND) {
            rts |= IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_MAX_QP_RD_ATOMIC;
        }
        let connected = self.path.towards(self.kind, peer).and_then(|attr| {
            self.enter(IBV_QPS_RTR, attr, rtr)?;
            self.enter(IBV_QPS_RTS, attr, rts)
        });
        connected.map_err(Error::of(CALL))
    }

    pub fn state(&self) -> Result<ibv_qp_state> {
        self.object.state().map_err(Error::of("query QP"))
    }

    pub fn shutdown(&self) -> Result<()> {
        let entered = self.enter(IBV_QPS_ERR, Default::default(), ibv_qp_attr_mask::empty());
        entered.map_err(Error::of("shut down QP"))
    }

    /// Returns once the device will never touch the memory of this QP's requests again, without
    /// relying on completions. It fails if that is because the device has been removed. If it cannot be
    /// had at all, the process ends.
    #[cold]
    pub fn halt(&self) -> Result<()> {
        let Err(error) = self.enter(IBV_QPS_RESET, Default::default(), ibv_qp_attr_mask::empty())
        else {
            return Ok(());
        };
        match self.context.device().binding.node() {
            // Calls fail from the start of a removal. The folder goes when its objects have gone.
            Some(node) if error.errno() == Errno::EIO => {
                let inode = || node.sysfs.metadata().map(|folder| folder.ino()).ok();
                let first = inode();
                while first.is_some() && inode() == first {
                    std::thread::sleep(Duration::from_millis(10));
                }
                Err(Error::new("poll CQ", error))
            }
            _ => {
                log::say(format_args!("a QP has borrowed memory, and cannot be stopped: {error}"));
                std::process::abort();
            }
        }
    }

    pub fn set_multicast(&self, gid: Gid, lid: u16, attached: bool) -> Result<()> {
        let call = if attached { "attach to group" } else { "detach from group" };
        let (gid, mut groups) = (ibv_gid { raw: gid.into() }, lock(&self.groups));
        self.object.set_multicast(&gid, lid, attached).map_err(Error::of(call))?;
        groups.retain(|group| *group != (gid, lid));
        groups.extend(attached.then_some((gid, lid)));
        Ok(())
    }
}

impl Drop for SharedQp {
    fn drop(&mut self) {
        for (gid, lid) in lock(&self.groups).iter() {
            let _ = note("leave multicast group", self.object.set_multicast(gid, *lid, false));
        }
        if note("destroy QP, whose buffers are leaked", self.object.destroy()).is_err() {
            self.sends.iter().chain(&self.receives).for_each(CqReservation::leak);
        }
    }
}

/// Puts off the destruction of a QP that has an SRQ until its CQ has been polled empty. Destroying it
/// would discard its completions, and the SRQ would never get those receives back.
pub struct DeferredDestroy(pub Arc<SharedQp>);

impl Drop for DeferredDestroy {
    fn drop(&mut self) {
        if let (Ok(()), Some(cq)) = (self.0.shutdown(), self.0.receive_cq()) {
            cq.retain_until_drained(self.0.clone());
        }
    }
}
