//! One end of a connection, as the communication manager of the InfiniBand specification runs it
//! (volume 1, chapter 12). Nothing here does I/O.

use std::time::Duration;

use ibvrs_abi::{
    kernel::{ucma::*, write::ib_uverbs_ah_attr},
    rdmacm::*,
    verbs::*,
};
use ibvrs_core::{Errno, Error, Result, address_from_kernel};
use zerocopy::IntoBytes;

use super::{
    message::{ConnInfo, MAX_24_BIT, MAX_RETRIES, Message},
    path::DEFAULT_TIMEOUT,
};
use crate::{
    Address, Ece, Params, PrivateData, Reject,
    params::{MessageKind, pack},
    transport::event_param,
};

/// About as long as the kernel repeats a message that gets no answer.
pub const RESPONSE_TIMEOUT: Duration = Duration::from_secs(70);
/// How long an adapter's stray packets would take to die out.
const TIME_WAIT: Duration = Duration::from_secs(1);

/// Each is named for the last message that was sent or received.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum CmState {
    /// This end has sent a request.
    ReqSent,
    /// It has the reply, and the peer waits for `ReadyToUse`.
    RepReceived,
    /// It has a request to answer.
    ReqReceived,
    /// It has replied.
    RepSent,
    Established,
    /// It has disconnected, and the peer has not.
    DreqSent,
    /// The other way round.
    DreqReceived,
    TimeWait,
    /// The connection is over, or was never made.
    Idle,
}

impl CmState {
    /// How long the state lasts at most.
    pub fn limit(self) -> Option<Duration> {
        match self {
            Self::ReqSent | Self::RepSent | Self::DreqSent => Some(RESPONSE_TIMEOUT),
            Self::TimeWait => Some(TIME_WAIT),
            _ => None,
        }
    }
}

/// An event, without the id that it is for.
pub fn new_event(kind: rdma_cm_event_type, status: i32) -> rdma_ucm_event_resp {
    rdma_ucm_event_resp { event: kind.0, status, ..Default::default() }
}

pub struct Connection {
    pub state: CmState,
    /// The peer's, once it is known where it listens.
    pub address: ib_uverbs_ah_attr,
    datagram: bool,
    ours: ConnInfo,
    /// With its depths swapped, so that they are this end's.
    theirs: Option<ConnInfo>,
}

impl Connection {
    /// Starts as the connecting end.
    pub fn request(
        params: &Params,
        ece: Ece,
        datagram: bool,
        ends: [Address; 2],
        mtu: Option<ibv_mtu>,
    ) -> Result<(Self, Message)> {
        let [source, destination] = ends;
        MessageKind::Request.check(
            params.private_data.len(),
            datagram,
            matches!(destination, Address::Ip(_)),
        )?;
        let info = ConnInfo { mtu, ..offer(params, ece) };
        let connection = Self {
            state: CmState::ReqSent,
            address: Default::default(),
            datagram,
            ours: info.clone(),
            theirs: None,
        };
        Ok((connection, Message::Request { info, datagram, source, destination }))
    }

    /// Starts as the accepting end.
    pub fn requested(
        info: ConnInfo,
        datagram: bool,
        over_ip: bool,
        address: ib_uverbs_ah_attr,
    ) -> (Self, rdma_ucm_event_resp) {
        // A QP is connected before the reply is made, so it starts from the request's parameters.
        let mut connection = Self {
            state: CmState::ReqReceived,
            address,
            datagram,
            ours: ConnInfo::default(),
            theirs: None,
        };
        let theirs = connection.theirs.insert(swapped(info)).clone();
        connection.ours = offer(&theirs.params, Ece::default());
        let room = MessageKind::Request.capacity(datagram, over_ip);
        let event = connection.event(RDMA_CM_EVENT_CONNECT_REQUEST, 0, &theirs, room);
        (connection, event)
    }

    pub fn accept(&mut self, params: &Params, ece: Ece) -> Result<Message> {
        self.expect(&[CmState::ReqReceived], "a request to accept")?;
        MessageKind::Reply.check(params.private_data.len(), self.datagram, false)?;
        let retry_count = self.ours.params.retry_count;
        self.ours = ConnInfo {
            psn: self.ours.psn,
            ..offer(&Params { retry_count, ..params.clone() }, ece)
        };
        self.state = if self.datagram { CmState::Idle } else { CmState::RepSent };
        // A reply has no retry count: the request's holds for both ends.
        let params = Params { retry_count: 0, ..self.ours.params.clone() };
        Ok(Message::Reply(ConnInfo { params, ..self.ours }))
    }

    pub fn reject(&mut self, reason: Reject, data: &PrivateData) -> Result<Message> {
        use CmState::*;
        self.expect(&[ReqSent, RepReceived, ReqReceived, RepSent], "a request to reject")?;
        MessageKind::Rejection.check(data.len(), self.datagram, false)?;
        self.state = Idle;
        Ok(Message::Rejection(reason, data.clone()))
    }

    pub fn establish(&mut self) -> Result<Message> {
        self.expect(&[CmState::RepReceived], "a reply to confirm")?;
        self.state = CmState::Established;
        Ok(Message::ReadyToUse)
    }

    /// Data has come, so the peer is ready whether or not it has said so. rdma_notify(3) gives `EISCONN`
    /// if its RTU came first.
    pub fn assume_ready(&mut self) -> Result<rdma_ucm_event_resp> {
        if self.state == CmState::Established {
            return Err(Error::new(Errno::EISCONN, "the connection is established already"));
        }
        self.expect(&[CmState::RepSent], "a reply that waits for its confirmation")?;
        self.state = CmState::Established;
        Ok(new_event(RDMA_CM_EVENT_ESTABLISHED, 0))
    }

    pub fn disconnect(&mut self) {
        self.state = match self.state {
            CmState::Established => CmState::DreqSent,
            CmState::DreqReceived => CmState::TimeWait,
            other => other,
        };
    }

    /// Takes a message from the peer, or says why it is out of place.
    pub fn receive(
        &mut self,
        message: Message,
    ) -> Result<Option<rdma_ucm_event_resp>, &'static str> {
        use CmState::*;
        Ok(match (self.state, message) {
            (ReqSent, Message::Reply(info)) => {
                let (state, kind) = match self.datagram {
                    true => (Idle, RDMA_CM_EVENT_ESTABLISHED),
                    false => (RepReceived, RDMA_CM_EVENT_CONNECT_RESPONSE),
                };
                let theirs = swapped(info);
                let event =
                    self.event(kind, 0, &theirs, MessageKind::Reply.capacity(self.datagram, false));
                (self.state, self.theirs) = (state, Some(theirs));
                Some(event)
            }
            (RepSent, Message::ReadyToUse) => self.assume_ready().ok(),
            (Established | DreqSent, Message::ReadyToUse) => None,
            (ReqSent | RepReceived | ReqReceived | RepSent, Message::Rejection(reason, data)) => {
                self.rejected(reason, data)
            }
            // The peer gave up as this end became ready. Its last packet follows.
            (Established | DreqSent, Message::Rejection(..)) => None,
            _ => return Err("it is out of turn"),
        })
    }

    /// The peer has disconnected, destroyed its id or died.
    pub fn peer_ended(&mut self) -> Option<rdma_ucm_event_resp> {
        use CmState::*;
        self.state = match self.state {
            ReqSent | RepReceived | ReqReceived | RepSent => {
                return self.rejected(Reject::Consumer, PrivateData::new());
            }
            Established => DreqReceived,
            DreqSent => TimeWait,
            DreqReceived | TimeWait | Idle => return None,
        };
        Some(new_event(RDMA_CM_EVENT_DISCONNECTED, 0))
    }

    /// The state has reached its limit.
    pub fn time_out(&mut self) -> rdma_ucm_event_resp {
        let (state, event) = match self.state {
            CmState::DreqSent => (
                CmState::TimeWait,
                new_event(RDMA_CM_EVENT_DISCONNECTED, -(Errno::ETIMEDOUT as i32)),
            ),
            CmState::TimeWait => (CmState::Idle, new_event(RDMA_CM_EVENT_TIMEWAIT_EXIT, 0)),
            _ => return self.give_up(Errno::ETIMEDOUT),
        };
        self.state = state;
        event
    }

    /// The peer cannot be reached, for this reason.
    pub fn give_up(&mut self, errno: Errno) -> rdma_ucm_event_resp {
        self.state = CmState::Idle;
        new_event(RDMA_CM_EVENT_UNREACHABLE, -(errno as i32))
    }

    pub fn rejected(
        &mut self,
        reason: Reject,
        private_data: PrivateData,
    ) -> Option<rdma_ucm_event_resp> {
        let (kind, status) = match (self.datagram, reason) {
            (false, _) => (RDMA_CM_EVENT_REJECTED, reason as i32),
            // The statuses of a SIDR_REP: unsupported, and rejected.
            (true, Reject::NoListener) => (RDMA_CM_EVENT_UNREACHABLE, 1),
            (true, _) => (RDMA_CM_EVENT_UNREACHABLE, 2),
        };
        let params = Params { private_data, ..Params::from_kernel(&Default::default()) };
        let room = MessageKind::Rejection.capacity(self.datagram, false);
        let event = self.event(kind, status, &ConnInfo { params, ..Default::default() }, room);
        // As with the kernel, an id that has not been accepted has no events.
        (std::mem::replace(&mut self.state, CmState::Idle) != CmState::ReqReceived).then_some(event)
    }

    /// What a connected QP may do for its peer.
    pub fn access(&self) -> ibv_access_flags {
        match self.theirs.as_ref().unwrap_or(&self.ours).params.responder_resources {
            0 => IBV_ACCESS_REMOTE_WRITE,
            _ => IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_ATOMIC,
        }
    }

    /// The attributes of RTR and RTS, once both ends' parameters are known.
    pub fn attributes(&self, timeout: Option<u8>) -> Result<ibv_qp_attr> {
        let theirs = self.theirs.as_ref().filter(|_| self.state != CmState::Idle);
        let theirs = theirs.ok_or(Error::invalid("the peer has not answered, or has given up"))?;
        Ok(ibv_qp_attr {
            ah_attr: address_from_kernel(&self.address),
            path_mtu: self.ours.mtu.or(theirs.mtu).unwrap_or(IBV_MTU_4096),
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

    fn expect(&self, states: &[CmState], what: &str) -> Result<()> {
        let found = states.contains(&self.state).then_some(());
        found.ok_or_else(|| {
            Error::invalid(format!("the id does not have {what}, or its peer gave up"))
        })
    }

    /// An event with the peer's parameters, whose private data fills its message's `room`.
    fn event(
        &self,
        kind: rdma_cm_event_type,
        status: i32,
        from: &ConnInfo,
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
                    ah_attr: self.address,
                    private_data: pack(&from.params.private_data),
                    private_data_len,
                    reserved: [0; 7],
                }
                .as_bytes(),
            ),
        };
        rdma_ucm_event_resp { param, ece: from.ece, ..new_event(kind, status) }
    }
}

/// The caller's parameters, cut to the widths of InfiniBand's fields.
fn offer(params: &Params, ece: Ece) -> ConnInfo {
    let params = Params {
        qp_num: params.qp_num & MAX_24_BIT,
        retry_count: params.retry_count.min(MAX_RETRIES),
        rnr_retry_count: params.rnr_retry_count.min(MAX_RETRIES),
        flow_control: params.flow_control & 1,
        srq: params.srq.min(1),
        ..params.clone()
    };
    ConnInfo { params, psn: fastrand::u32(..=MAX_24_BIT), ece, mtu: None }
}

/// What the peer may start, this end must serve, and the other way round.
fn swapped(mut info: ConnInfo) -> ConnInfo {
    std::mem::swap(&mut info.params.responder_resources, &mut info.params.initiator_depth);
    info
}
