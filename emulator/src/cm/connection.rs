//! Requests, replies and the end of a connection, as the InfiniBand communication manager has them.

use ibvrs_abi::{
    kernel::{ucma::*, write::ib_uverbs_qp_attr},
    rdmacm::*,
    verbs::*,
};
use ibvrs_core::Errno;
use zerocopy::IntoBytes;

use super::{Command, Id, Manager, State, channel::Event};
use crate::uverbs::Result;

/// The room for private data in each message, for a connection and for datagrams. All of it arrives.
const REQUEST: [u8; 2] = [56, 180];
const REPLY: [u8; 2] = [196, 136];
const REJECTION: [u8; 2] = [148, 136];

/// Reasons for a rejection.
const TIMEOUT: u8 = 4;
const NO_SERVICE: u8 = 8;
const BY_THE_PROGRAM: u8 = 28;

impl Id {
    fn is_datagram(&self) -> bool {
        self.kind == IBV_QPT_UD
    }

    /// What the peer gets of these parameters. One end's initiator depth is the other's resources.
    fn message(&self, room: [u8; 2], param: &rdma_ucm_conn_param) -> Result<rdma_ucm_conn_param> {
        let (room, mut private_data) = (room[usize::from(self.is_datagram())], param.private_data);
        private_data[param.private_data_len.into()..].fill(0);
        (param.private_data_len <= room).then_some(()).ok_or(Errno::EINVAL)?;
        Ok(rdma_ucm_conn_param {
            private_data,
            private_data_len: room,
            responder_resources: param.initiator_depth,
            initiator_depth: param.responder_resources,
            retry_count: param.retry_count.min(7),
            rnr_retry_count: param.rnr_retry_count.min(7),
            valid: 0,
            ..*param
        })
    }
}

impl Manager {
    /// The event for a message that has come to this id.
    fn arrival(
        &self,
        number: u32,
        kind: rdma_cm_event_type,
        status: u8,
        message: &rdma_ucm_conn_param,
    ) -> Event {
        if !self.ids.get(&number).is_some_and(Id::is_datagram) {
            return self.event(number, kind, status.into(), message.as_bytes());
        }
        let rdma_ucm_conn_param { qp_num, private_data, private_data_len, .. } = *message;
        let (qkey, ah_attr) =
            (if message.qkey == 0 { RDMA_UDP_QKEY } else { message.qkey }, self.route());
        let param = rdma_ucm_ud_param {
            qp_num,
            qkey,
            ah_attr,
            private_data,
            private_data_len,
            reserved: [0; 7],
        };
        self.event(number, kind, status.into(), param.as_bytes())
    }

    /// Moves an id on, and tells its program.
    fn deliver(
        &mut self,
        number: u32,
        state: State,
        kind: rdma_cm_event_type,
        status: u8,
        message: &rdma_ucm_conn_param,
    ) {
        self.ids.entry(number).and_modify(|id| id.state = state);
        self.post(self.arrival(number, kind, status, message));
    }

    fn turn_down(&mut self, number: u32, reason: u8, param: &rdma_ucm_conn_param) -> Result<()> {
        let Some(id) = self.ids.get(&number).filter(|id| id.state < State::Established) else {
            return Ok(());
        };
        let (kind, status) = match id.is_datagram() {
            true => (RDMA_CM_EVENT_UNREACHABLE, if reason == NO_SERVICE { 1 } else { 2 }),
            false => (RDMA_CM_EVENT_REJECTED, reason),
        };
        let message = id.message(REJECTION, param)?;
        self.deliver(number, State::Ended, kind, status, &message);
        Ok(())
    }

    pub(super) fn connect(&mut self, command: &Command<'_>) -> Result<()> {
        let rdma_ucm_connect { conn_param, id: number, ece, .. } = command.read();
        let child = self.next_number();
        let id = self.id_in(command, number, &[State::RouteResolved])?;
        let (request, to) =
            (id.message(REQUEST, &conn_param)?, id.destination.ok_or(Errno::EINVAL)?);
        (id.state, id.peer, id.agreed) = (State::Connecting, child, conn_param);
        let id = id.clone();
        let at_port = |it: &(&u32, &Id)| {
            (it.1.state, it.1.space, it.1.port()) == (State::Listening, id.space, to.port())
        };
        let fits =
            |it: &(&u32, &Id)| it.1.covers(to.ip()) && it.1.is_datagram() == id.is_datagram();
        let Some((&owner, listener)) = self.ids.iter().filter(at_port).find(fits) else {
            let reason =
                if self.ids.iter().any(|it| at_port(&it)) { BY_THE_PROGRAM } else { NO_SERVICE };
            return self.turn_down(number, reason, &Default::default());
        };
        let (uid, new) = (
            listener.uid,
            Id {
                channel: listener.channel,
                space: id.space,
                kind: if id.kind == IBV_QPT_XRC_SEND { IBV_QPT_XRC_RECV } else { id.kind },
                state: State::Requested,
                source: id.destination,
                destination: id.source,
                peer: number,
                agreed: request,
                traffic_class: id.traffic_class,
                mtu: id.mtu,
                ..Default::default()
            },
        );
        self.ids.insert(child, new);
        let mut event = self.arrival(child, RDMA_CM_EVENT_CONNECT_REQUEST, 0, &request);
        (event.body.uid, event.body.ece) = (uid, ece);
        self.post(Event { owner, ..event });
        Ok(())
    }

    /// Without parameters, the end that has made the request says that its QP is ready.
    pub(super) fn accept(&mut self, command: &Command<'_>) -> Result<()> {
        let rdma_ucm_accept { uid, conn_param, id: number, ece, .. } = command.read();
        if conn_param.valid == 0 {
            let id = self.id_in(command, number, &[State::Answered])?;
            id.state = State::Established;
            let peer = id.peer;
            self.establish(peer);
            return Ok(());
        }
        let id = self.id_in(command, number, &[State::Requested])?;
        let peer = id.peer;
        let Ok(reply) = id.message(REPLY, &conn_param) else {
            id.state = State::Ended;
            return self
                .turn_down(peer, BY_THE_PROGRAM, &Default::default())
                .and(Err(Errno::EINVAL));
        };
        let (own, theirs, kind) = match id.is_datagram() {
            true => (State::Ended, State::Ended, RDMA_CM_EVENT_ESTABLISHED),
            false => (State::Accepted, State::Answered, RDMA_CM_EVENT_CONNECT_RESPONSE),
        };
        (id.uid, id.state) = (uid, own);
        (id.agreed.responder_resources, id.agreed.initiator_depth) =
            (reply.initiator_depth, reply.responder_resources);
        // The request's count of retries holds for both ends.
        self.ids.entry(peer).and_modify(|id| {
            id.agreed = rdma_ucm_conn_param { retry_count: id.agreed.retry_count.min(7), ..reply }
        });
        self.ids.entry(peer).and_modify(|id| id.state = theirs);
        let mut event =
            self.arrival(peer, kind, 0, &rdma_ucm_conn_param { retry_count: 0, ..reply });
        event.body.ece = ece;
        self.post(event);
        Ok(())
    }

    fn establish(&mut self, number: u32) {
        if self.ids.get(&number).is_some_and(|id| id.state == State::Accepted) {
            self.deliver(
                number,
                State::Established,
                RDMA_CM_EVENT_ESTABLISHED,
                0,
                &Default::default(),
            );
        }
    }

    /// Data has arrived before the last message has.
    pub(super) fn notify(&mut self, command: &Command<'_>) -> Result<()> {
        let rdma_ucm_notify { id: number, event } = command.read();
        match (self.id(command, number)?.state, ibv_event_type(event)) {
            (State::Accepted, IBV_EVENT_COMM_EST) => self.establish(number),
            (State::Established, IBV_EVENT_COMM_EST) => return Err(Errno::EISCONN),
            _ => return Err(Errno::EINVAL),
        }
        Ok(())
    }

    pub(super) fn reject(&mut self, command: &Command<'_>) -> Result<()> {
        let rdma_ucm_reject { id: number, private_data_len, reason, private_data, .. } =
            command.read();
        let peer = self
            .id_in(command, number, &[State::Requested, State::Accepted, State::Answered])?
            .peer;
        let param = rdma_ucm_conn_param { private_data, private_data_len, ..Default::default() };
        self.turn_down(peer, if reason == 0 { BY_THE_PROGRAM } else { reason }, &param)?;
        self.id(command, number)?.state = State::Ended;
        Ok(())
    }

    /// The first end to ask hears nothing until the second has, or is gone.
    pub(super) fn disconnect(&mut self, command: &Command<'_>) -> Result<()> {
        let number = command.read();
        let id = self.id(command, number)?;
        match (id.state, id.peer) {
            (state, _) if state < State::Connecting || id.is_datagram() => {
                return Err(Errno::EINVAL);
            }
            (State::Established, peer) => {
                id.state = State::Leaving;
                self.deliver(peer, State::Left, RDMA_CM_EVENT_DISCONNECTED, 0, &Default::default());
            }
            (State::Left, _) => {
                self.hang_up(number);
                self.deliver(
                    number,
                    State::Ended,
                    RDMA_CM_EVENT_TIMEWAIT_EXIT,
                    0,
                    &Default::default(),
                );
            }
            _ => {}
        }
        Ok(())
    }

    /// Tells the peer, if there is one, that this id is going.
    pub(super) fn hang_up(&mut self, number: u32) {
        let Some(&Id { state, peer, .. }) = self.ids.get(&number) else { return };
        let nothing = &Default::default();
        match (state, self.ids.get(&peer).map_or(State::Ended, |id| id.state)) {
            (State::Ended, _) | (_, State::Ended | State::Left) => {}
            (_, State::Leaving) => {
                for kind in [RDMA_CM_EVENT_DISCONNECTED, RDMA_CM_EVENT_TIMEWAIT_EXIT] {
                    self.deliver(peer, State::Ended, kind, 0, nothing);
                }
            }
            (_, State::Established) => {
                self.deliver(peer, State::Left, RDMA_CM_EVENT_DISCONNECTED, 0, nothing)
            }
            (State::Connecting, _) => _ = self.turn_down(peer, TIMEOUT, nothing),
            _ => _ = self.turn_down(peer, BY_THE_PROGRAM, nothing),
        }
    }

    pub(super) fn describe_qp(&mut self, command: &Command<'_>) -> Result<()> {
        let rdma_ucm_init_qp_attr { response, id: number, qp_state } = command.read();
        let (mut ah_attr, id) = (self.route(), self.id(command, number)?);
        ah_attr.grh.traffic_class = id.traffic_class * ah_attr.is_global;
        let (agreed, is_agreed) =
            (&id.agreed, (State::Requested..State::Ended).contains(&id.state));
        let only = |is_wanted, mask| if is_wanted { mask } else { ibv_qp_attr_mask::empty() };
        let [requests, responds] =
            [IBV_QPT_XRC_SEND, IBV_QPT_XRC_RECV].map(|kind| [kind, IBV_QPT_RC].contains(&id.kind));
        let mask = match ibv_qp_state(qp_state) {
            _ if !id.has_device() => return Err(Errno::EINVAL),
            _ if id.is_datagram() => IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_QKEY,
            IBV_QPS_INIT => IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS,
            IBV_QPS_RTR if is_agreed => {
                IBV_QP_AV
                    | IBV_QP_PATH_MTU
                    | IBV_QP_DEST_QPN
                    | IBV_QP_RQ_PSN
                    | only(responds, IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER)
            }
            IBV_QPS_RTS if is_agreed => {
                IBV_QP_SQ_PSN
                    | only(requests || responds, IBV_QP_TIMEOUT)
                    | only(requests, IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_MAX_QP_RD_ATOMIC)
            }
            _ => return Err(Errno::EINVAL),
        };
        let mut access = ibv_access_flags::empty();
        access.set(IBV_ACCESS_REMOTE_WRITE, id.state >= State::Connecting);
        access.set(
            IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_ATOMIC,
            agreed.responder_resources != 0,
        );
        let [rq_psn, sq_psn] = [number, id.peer].map(|id| id.wrapping_mul(0x9e_3779) & 0xff_ffff);
        let attr = ib_uverbs_qp_attr {
            qp_attr_mask: (mask | IBV_QP_STATE).0,
            qp_state,
            qp_access_flags: access.0,
            port_num: 1,
            qkey: RDMA_UDP_QKEY,
            ah_attr,
            path_mtu: id.mtu.map_or(IBV_MTU_4096.0, u32::from),
            dest_qp_num: agreed.qp_num,
            rq_psn,
            sq_psn,
            max_dest_rd_atomic: agreed.responder_resources,
            max_rd_atomic: agreed.initiator_depth,
            timeout: id.timeout.unwrap_or(19),
            retry_cnt: agreed.retry_count,
            rnr_retry: agreed.rnr_retry_count,
            ..Default::default()
        };
        command.answer(response, &attr)
    }
}
