//! One end of a connection, as InfiniBand's manager runs it. Nothing here does I/O.

use std::time::Duration;

use ibvrs_abi::{
    kernel::{ucma::*, write::ib_uverbs_ah_attr},
    rdmacm::*,
    verbs::*,
};
use ibvrs_core::{Errno, Error, Result};
use ibvrs_shm::LID;
use zerocopy::IntoBytes;

use super::{
    message::{MOST_RETRIES, Message, NUMBER, Terms},
    path::{DEFAULT_TIMEOUT, PORT},
};
use crate::{
    Address, Ece, Params, PrivateData, Reject,
    params::{Carrier, pack},
    transport::event_param,
};

/// About as long as the kernel repeats a message that gets no answer.
pub const ANSWER: Duration = Duration::from_secs(70);
/// How long an adapter's stray packets would take to die out.
const TIME_WAIT: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Stage {
    /// This end has sent a request.
    Requesting,
    /// It has the reply, and the peer waits for `Ready`.
    Answered,
    /// It has a request to answer.
    Requested,
    /// It has replied.
    Replied,
    Established,
    /// It has disconnected, and the peer has not.
    Closing,
    /// The other way round.
    ClosedByPeer,
    TimeWait,
    Ended,
}

impl Stage {
    /// How long the stage lasts at most.
    pub fn limit(self) -> Option<Duration> {
        match self {
            Self::Requesting | Self::Replied | Self::Closing => Some(ANSWER),
            Self::TimeWait => Some(TIME_WAIT),
            _ => None,
        }
    }
}

/// An event, without the id that it is for.
pub fn notice(kind: rdma_cm_event_type, status: i32) -> rdma_ucm_event_resp {
    rdma_ucm_event_resp { event: kind.0, status, ..Default::default() }
}

pub struct Connection {
    pub stage: Stage,
    datagram: bool,
    ours: Terms,
    /// With its depths swapped, so that they are this end's.
    theirs: Option<Terms>,
}

impl Connection {
    /// Starts as the connecting end.
    pub fn request(
        params: &Params,
        ece: Ece,
        datagram: bool,
        ends: [Address; 2],
    ) -> Result<(Self, Message)> {
        let [source, destination] = ends;
        Carrier::Request.check(
            params.private_data.len(),
            datagram,
            matches!(destination, Address::Ip(_)),
        )?;
        let terms = offer(params, ece);
        let connection =
            Self { stage: Stage::Requesting, datagram, ours: terms.clone(), theirs: None };
        Ok((connection, Message::Request { terms, datagram, source, destination }))
    }

    /// Starts as the accepting end.
    pub fn requested(terms: Terms, datagram: bool, over_ip: bool) -> (Self, rdma_ucm_event_resp) {
        // A QP is connected before the reply is made, so it starts from the request's terms.
        let mut connection =
            Self { stage: Stage::Requested, datagram, ours: Terms::default(), theirs: None };
        let theirs = connection.theirs.insert(swapped(terms)).clone();
        connection.ours = offer(&theirs.params, Ece::default());
        let room = Carrier::Request.room(datagram, over_ip);
        let event = connection.event(RDMA_CM_EVENT_CONNECT_REQUEST, 0, &theirs, room);
        (connection, event)
    }

    pub fn accept(&mut self, params: &Params, ece: Ece) -> Result<Message> {
        self.expect(&[Stage::Requested], "a request to accept")?;
        Carrier::Reply.check(params.private_data.len(), self.datagram, false)?;
        let retry_count = self.ours.params.retry_count;
        self.ours =
            Terms { psn: self.ours.psn, ..offer(&Params { retry_count, ..params.clone() }, ece) };
        self.stage = if self.datagram { Stage::Ended } else { Stage::Replied };
        // A reply has no retry count: the request's holds for both ends.
        let params = Params { retry_count: 0, ..self.ours.params.clone() };
        Ok(Message::Reply(Terms { params, ..self.ours }))
    }

    pub fn reject(&mut self, reason: Reject, data: &PrivateData) -> Result<Message> {
        use Stage::*;
        self.expect(&[Requesting, Answered, Requested, Replied], "a request to reject")?;
        Carrier::Rejection.check(data.len(), self.datagram, false)?;
        self.stage = Ended;
        Ok(Message::Rejection(reason, data.clone()))
    }

    pub fn establish(&mut self) -> Result<Message> {
        self.expect(&[Stage::Answered], "a reply to confirm")?;
        self.stage = Stage::Established;
        Ok(Message::Ready)
    }

    /// Data has come, so the peer is ready whether or not it has said so.
    pub fn assume_ready(&mut self) -> Result<rdma_ucm_event_resp> {
        if self.stage == Stage::Established {
            return Err(Error::new(Errno::EISCONN, "the connection is established already"));
        }
        self.expect(&[Stage::Replied], "a reply that waits for its confirmation")?;
        self.stage = Stage::Established;
        Ok(notice(RDMA_CM_EVENT_ESTABLISHED, 0))
    }

    pub fn disconnect(&mut self) {
        self.stage = match self.stage {
            Stage::Established => Stage::Closing,
            Stage::ClosedByPeer => Stage::TimeWait,
            other => other,
        };
    }

    /// Takes a message from the peer, or says why it is out of place.
    pub fn hear(&mut self, message: Message) -> Result<Option<rdma_ucm_event_resp>, &'static str> {
        use Stage::*;
        Ok(match (self.stage, message) {
            (Requesting, Message::Reply(terms)) => {
                let (stage, kind) = match self.datagram {
                    true => (Ended, RDMA_CM_EVENT_ESTABLISHED),
                    false => (Answered, RDMA_CM_EVENT_CONNECT_RESPONSE),
                };
                let theirs = swapped(terms);
                let event = self.event(kind, 0, &theirs, Carrier::Reply.room(self.datagram, false));
                (self.stage, self.theirs) = (stage, Some(theirs));
                Some(event)
            }
            (Replied, Message::Ready) => self.assume_ready().ok(),
            (Established | Closing, Message::Ready) => None,
            (Requesting | Answered | Requested | Replied, Message::Rejection(reason, data)) => {
                self.rejected(reason, data)
            }
            // The peer gave up as this end became ready. Its last packet follows.
            (Established | Closing, Message::Rejection(..)) => None,
            _ => return Err("it is out of turn"),
        })
    }

    /// The peer has disconnected, destroyed its id or died.
    pub fn hear_end(&mut self) -> Option<rdma_ucm_event_resp> {
        use Stage::*;
        self.stage = match self.stage {
            Requesting | Answered | Requested | Replied => {
                return self.rejected(Reject::Consumer, PrivateData::new());
            }
            Established => ClosedByPeer,
            Closing => TimeWait,
            ClosedByPeer | TimeWait | Ended => return None,
        };
        Some(notice(RDMA_CM_EVENT_DISCONNECTED, 0))
    }

    /// The stage has reached its limit.
    pub fn time_out(&mut self) -> rdma_ucm_event_resp {
        let (stage, event) = match self.stage {
            Stage::Closing => {
                (Stage::TimeWait, notice(RDMA_CM_EVENT_DISCONNECTED, -(Errno::ETIMEDOUT as i32)))
            }
            Stage::TimeWait => (Stage::Ended, notice(RDMA_CM_EVENT_TIMEWAIT_EXIT, 0)),
            _ => return self.give_up(Errno::ETIMEDOUT),
        };
        self.stage = stage;
        event
    }

    /// The peer cannot be reached, for this reason.
    pub fn give_up(&mut self, errno: Errno) -> rdma_ucm_event_resp {
        self.stage = Stage::Ended;
        notice(RDMA_CM_EVENT_UNREACHABLE, -(errno as i32))
    }

    pub fn rejected(
        &mut self,
        reason: Reject,
        private_data: PrivateData,
    ) -> Option<rdma_ucm_event_resp> {
        let (kind, status) = match (self.datagram, reason) {
            (false, _) => (RDMA_CM_EVENT_REJECTED, reason as i32),
            // The statuses of a service resolution: unsupported, and rejected.
            (true, Reject::NoListener) => (RDMA_CM_EVENT_UNREACHABLE, 1),
            (true, _) => (RDMA_CM_EVENT_UNREACHABLE, 2),
        };
        let params = Params { private_data, ..Params::from_kernel(&Default::default()) };
        let room = Carrier::Rejection.room(self.datagram, false);
        let event = self.event(kind, status, &Terms { params, ..Default::default() }, room);
        // As with the kernel, an id that has not been accepted has no events.
        (std::mem::replace(&mut self.stage, Stage::Ended) != Stage::Requested).then_some(event)
    }

    /// What a connected QP may do for its peer.
    pub fn access(&self) -> ibv_access_flags {
        match self.theirs.as_ref().unwrap_or(&self.ours).params.responder_resources {
            0 => IBV_ACCESS_REMOTE_WRITE,
            _ => IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_ATOMIC,
        }
    }

    /// The attributes of RTR and RTS, once both ends' terms are known.
    pub fn attributes(&self, timeout: Option<u8>) -> Result<ibv_qp_attr> {
        let theirs = self.theirs.as_ref().filter(|_| self.stage != Stage::Ended);
        let theirs = theirs.ok_or(Error::invalid("the peer has not answered, or has given up"))?;
        Ok(ibv_qp_attr {
            ah_attr: ibv_ah_attr { dlid: LID, port_num: PORT, ..Default::default() },
            path_mtu: IBV_MTU_4096,
            dest_qp_num: theirs.params.qp_num,
            rq_psn: theirs.psn,
            sq_psn: self.ours.psn,
            max_dest_rd_atomic: theirs.params.responder_resources,
            max_rd_atomic: theirs.params.initiator_depth,
            retry_cnt: self.ours.params.retry_count,
            rnr_retry: theirs.params.rnr_retry_count,
            timeout: timeout.unwrap_or(DEFAULT_TIMEOUT),
            ..Default::default()
        })
    }

    fn expect(&self, stages: &[Stage], what: &str) -> Result<()> {
        let found = stages.contains(&self.stage).then_some(());
        found.ok_or_else(|| {
            Error::invalid(format!("the id does not have {what}, or its peer gave up"))
        })
    }

    /// An event with the peer's terms, whose private data fills its message's `room`.
    fn event(
        &self,
        kind: rdma_cm_event_type,
        status: i32,
        from: &Terms,
        room: usize,
    ) -> rdma_ucm_event_resp {
        let private_data_len = room as u8;
        let param = match self.datagram {
            false => event_param(
                rdma_ucm_conn_param { private_data_len, ..from.params.to_kernel() }.as_bytes(),
            ),
            true => event_param(
                rdma_ucm_ud_param {
                    qp_num: from.params.qp_num,
                    qkey: RDMA_UDP_QKEY,
                    ah_attr: ib_uverbs_ah_attr { dlid: LID, port_num: PORT, ..Default::default() },
                    private_data: pack(&from.params.private_data),
                    private_data_len,
                    reserved: [0; 7],
                }
                .as_bytes(),
            ),
        };
        rdma_ucm_event_resp { param, ece: from.ece, ..notice(kind, status) }
    }
}

/// The caller's terms, cut to the widths of InfiniBand's fields.
fn offer(params: &Params, ece: Ece) -> Terms {
    let params = Params {
        qp_num: params.qp_num & NUMBER,
        retry_count: params.retry_count.min(MOST_RETRIES),
        rnr_retry_count: params.rnr_retry_count.min(MOST_RETRIES),
        flow_control: params.flow_control & 1,
        srq: params.srq.min(1),
        ..params.clone()
    };
    Terms { params, psn: fastrand::u32(..=NUMBER), ece }
}

/// What the peer may start, this end must serve, and the other way round.
fn swapped(mut terms: Terms) -> Terms {
    std::mem::swap(&mut terms.params.responder_resources, &mut terms.params.initiator_depth);
    terms
}
