//! Why work has failed, or does not complete.

use ibvrs_abi::verbs::*;

use super::{
    Moment, Verdict,
    connection::{Attributes, FOR_EVER, Link},
    found,
    memory::{self, GRH},
    work::{Pending, Posted},
};
use crate::{
    Queue,
    board::Record,
    finding::{Finding, Id},
};

const NO_ANSWER: &str = "the peer has died, or its QP has failed or is not yet in IBV_QPS_RTR; dest_qp_num, dlid or the GID index is wrong; \
    its rq_psn is not this sq_psn; the two differ in path_mtu or P_Key; a link or a switch drops the packets";

/// The causes of a status, likeliest first.
fn likely_causes(status: ibv_wc_status, is_receive: bool) -> &'static str {
    match status {
        IBV_WC_LOC_LEN_ERR if is_receive => "the message is longer than the receive",
        IBV_WC_LOC_LEN_ERR => {
            "it is longer than the port's max_msg_sz, or is an atomic that does not have 8 bytes"
        }
        IBV_WC_LOC_QP_OP_ERR if is_receive => {
            "the message is longer than the receive; the QP's attributes are inconsistent"
        }
        IBV_WC_LOC_QP_OP_ERR => {
            "the QP's type does not have that opcode; it has too many SGEs; its address handle is of another PD"
        }
        IBV_WC_LOC_PROT_ERR => {
            "an SGE is outside its region; its lkey is stale, or of another PD; the memory has been unmapped"
        }
        IBV_WC_LOC_ACCESS_ERR => {
            "the peer's write with immediate data has a wrong rkey, or is outside the region"
        }
        IBV_WC_MW_BIND_ERR => {
            "the region lacks IBV_ACCESS_MW_BIND; the window is outside the region, of another PD, or bound already"
        }
        IBV_WC_BAD_RESP_ERR => "the two ends differ in path_mtu",
        IBV_WC_REM_INV_REQ_ERR => {
            "the message is longer than the peer's receive; the peer's qp_access_flags do not allow it; the two ends differ in path_mtu; \
             max_rd_atomic exceeds the peer's max_dest_rd_atomic; an atomic is not aligned to 8 bytes"
        }
        IBV_WC_REM_ACCESS_ERR => {
            "the rkey is wrong or stale; remote_addr and the length are outside the peer's region; that region or the peer's \
             qp_access_flags lack the IBV_ACCESS_REMOTE_* flag; the region is of another PD than the peer's QP"
        }
        IBV_WC_REM_OP_ERR => {
            "the peer's receive is too short, is outside its region or has a stale lkey; the peer's CQ has overrun"
        }
        IBV_WC_RETRY_EXC_ERR | IBV_WC_RESP_TIMEOUT_ERR => NO_ANSWER,
        _ => "the device has failed, and its vendor_err says how",
    }
}

impl Queue<'_> {
    /// Applies the rules again, to work that `queue` had. A mistake that only earns a warning is no cause.
    fn diagnose(
        self,
        queue: Self,
        link: Option<&Link>,
        posted: &Posted,
        status: ibv_wc_status,
    ) -> Verdict {
        let pending = Pending { link: link.cloned(), ..Pending::default() };
        queue
            .check_work(&pending, posted, Moment::Failure(status))
            .or_else(|it| if it.id().is_error() { Err(it) } else { Ok(()) })
    }

    /// Reports a failed completion. `was_failed` is whether the QP was known to be in the error state before it.
    #[cold]
    pub(super) fn explain_failure(
        self,
        queue: Self,
        link: Option<Link>,
        posted: &Posted,
        wc: &ibv_wc,
        was_failed: bool,
    ) {
        let (status, is_receive) = (wc.status, posted.work.opcode.is_none());
        posted.span.end(status.0);
        if posted.is_reported || !self.context.mode.explains {
            return;
        }
        let link =
            link.or_else(|| (!is_receive && !was_failed).then(|| self.find_peer()).flatten());
        let verdict = match status {
            IBV_WC_WR_FLUSH_ERR if was_failed || is_receive => return,
            // rxe reports a request's own faults so.
            IBV_WC_WR_FLUSH_ERR => match memory::local(queue, &posted.work, Moment::Posting) {
                Err(finding) if !matches!(finding.id(), Id::StaleLkey | Id::RegionUnmapped) => {
                    Err(finding)
                }
                _ => return,
            },
            IBV_WC_RNR_RETRY_EXC_ERR => Err(self.no_receive(link.as_ref())),
            IBV_WC_RETRY_EXC_ERR => self.silence(link.as_ref(), posted, Id::RetriesExceeded),
            IBV_WC_LOC_LEN_ERR if is_receive => Err(match self.record.is_connected() {
                true => found!(ReceiveTooSmall, "the message is longer than the receive"),
                false => found!(
                    NoRoomForGrh,
                    "the datagram and the {GRH} bytes of GRH in front are longer than the receive"
                ),
            }),
            _ => self.diagnose(queue, link.as_ref(), posted, status),
        };
        let finding = verdict.err().unwrap_or_else(|| {
            let causes = likely_causes(status, is_receive);
            found!(
                RequestFailed,
                "{}likely causes, in order: {causes}{}",
                bounds(queue, posted),
                self.this_end()
            )
        });
        let vendor = if wc.vendor_err == 0 {
            String::new()
        } else {
            format!(" and vendor_err {:#x}", wc.vendor_err)
        };
        self.blame(finding, posted, &format!(" ends with {status:?}{vendor}")).explain();
    }

    fn this_end(self) -> String {
        self.record
            .peer()
            .map(|_| format!(". This end has {}", Attributes(self.record)))
            .unwrap_or_default()
    }

    fn no_receive(self, link: Option<&Link>) -> Box<Finding> {
        let rnr_retry = self.record.path.rnr_retry.get();
        match link.and_then(Link::peer) {
            Some(peer) => {
                let timer = peer.qp.path.min_rnr_timer.get();
                found!(
                    RnrRetriesExceeded,
                    "{peer} had no receive for it within the rnr_retry of {rnr_retry} and its min_rnr_timer of {timer}"
                )
            }
            None => found!(
                RnrRetriesExceeded,
                "the peer had no receive for it within the rnr_retry of {rnr_retry}"
            ),
        }
    }

    /// Why a request gets no answer. It is always an `Err`, of `otherwise` if no mistake is certain.
    fn silence(self, link: Option<&Link>, posted: &Posted, otherwise: Id) -> Verdict {
        let peer = link.and_then(Link::peer);
        let known = match &peer {
            Some(peer) if !peer.qp.entry().is_live() => Some(format!("{peer} has been destroyed")),
            Some(peer) if !peer.board.is_alive() => {
                Some(format!("the process of {peer} has ended"))
            }
            Some(peer) if !peer.qp.is_ready() => {
                Some(format!("{peer} is in {:?}", peer.qp.state()))
            }
            Some(_) => self.diagnose(self, link, posted, IBV_WC_RETRY_EXC_ERR).map(|()| None)?,
            None => self
                .diagnose(self, None, posted, IBV_WC_RETRY_EXC_ERR)
                .and_then(|()| self.aims_at_its_peer())
                .map(|()| self.describe_destination())?,
        };
        Err(match (known, peer) {
            (Some(cause), _) => Finding::new(otherwise, cause),
            (None, Some(peer)) => Finding::new(
                otherwise,
                format_args!(
                    "the two ends agree, so a link is down, the P_Keys or GID types differ, or {peer} has failed{}",
                    self.this_end()
                ),
            ),
            (None, None) => {
                let waits = otherwise == Id::RequestStalled
                    && posted.message != 0
                    && self.record.path.rnr_retry.get() == FOR_EVER;
                let first = if waits {
                    "the peer has no receive posted, and an rnr_retry of 7 tries for ever; "
                } else {
                    ""
                };
                Finding::new(
                    otherwise,
                    format_args!(
                        "{}likely causes, in order: {first}{NO_ANSWER}{}",
                        bounds(self, posted),
                        self.this_end()
                    ),
                )
            }
        })
    }

    /// Why a request has not completed for seconds, if it is certain that it has not. `is_awaited` is whether it is
    /// signalled, and its CQ has been found empty meanwhile.
    pub(super) fn stall(
        self,
        link: Option<Link>,
        posted: &Posted,
        is_awaited: bool,
    ) -> Option<Box<Finding>> {
        let link = link.or_else(|| self.find_peer());
        let waits = posted.message != 0
            && self.record.kind() == IBV_QPT_RC
            && self.record.path.rnr_retry.get() == FOR_EVER;
        let peer = link.as_ref().and_then(Link::peer);
        match peer.filter(|peer| {
            waits
                && peer.qp.is_ready()
                && peer.lacks_receive(posted.message)
                && peer.board.is_alive()
        }) {
            Some(peer) => Some(found!(
                EndlessRnr,
                "{peer} has no receive for it, and with an rnr_retry of 7 it is sent again for ever"
            )),
            None => {
                is_awaited.then(|| self.silence(link.as_ref(), posted, Id::RequestStalled).err())?
            }
        }
    }
}

/// The start of a sentence about the region of some work's first buffer.
fn bounds(queue: Queue<'_>, posted: &Posted) -> String {
    let key = posted.work.buffers().next().and_then(|(_, sge)| queue.context.lkey(sge.lkey));
    key.map(|(_, key)| format!("its buffer is within {key}; ")).unwrap_or_default()
}
