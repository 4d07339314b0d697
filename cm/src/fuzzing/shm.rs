//! shm0's messages, and the connection that receives them.

use ibvrs_abi::rdmacm::*;
use zerocopy::IntoBytes;

use super::Input;
use crate::{
    Address, Ece, Params, PrivateData, Reject,
    transport::shm::{
        connection::{CmState, Connection},
        message::{ConnInfo, Message},
    },
};

/// Returns whether a connection was established.
pub fn shm(bytes: &[u8]) -> bool {
    let mut input = Input(bytes);
    let (datagram, is_active) = (input.take::<u8>() % 4 == 3, input.take::<u8>() % 2 == 0);
    let (params, end) = (Params::default(), Address::Ip(([127, 0, 0, 1], 7).into()));
    let (active_id, request) =
        Connection::request(&params, Ece::default(), datagram, [end; 2], None)
            .expect("a valid request");
    let mut connection = if is_active {
        active_id
    } else {
        Connection::requested(ConnInfo::default(), datagram, true, Default::default()).0
    };
    let valid = [
        request,
        Message::Reply(ConnInfo::default()),
        Message::ReadyToUse,
        Message::Rejection(Reject::Consumer, PrivateData::new()),
    ];

    let (mut established, mut ends) = (false, 0);
    while let Some(step) = input.step() {
        let before = connection.state;
        let event = match step % 16 {
            0..=3 => connection
                .accept(&params, Ece::default())
                .or_else(|_| connection.establish())
                .ok()
                .and(None),
            4 => connection.assume_ready().ok(),
            5 => connection.peer_ended(),
            6 => connection.reject(Reject::Consumer, &PrivateData::new()).ok().and(None),
            7 => connection.state.limit().map(|_| connection.time_out()),
            8 => {
                connection.disconnect();
                None
            }
            _ => {
                let sent = &valid[usize::from(input.take::<u8>()) % valid.len()];
                let mut wire = sent.encode().as_bytes().to_vec();
                assert_eq!(Message::parse(&wire, datagram).as_ref(), Ok(sent));
                damage(&mut wire, &mut input);
                let Ok(message) = Message::parse(&wire, datagram) else { continue };
                assert_eq!(
                    Message::parse(message.encode().as_bytes(), datagram).as_ref(),
                    Ok(&message)
                );
                connection.receive(message).unwrap_or_else(|_| connection.peer_ended())
            }
        };
        assert!(before != CmState::Idle || connection.state == CmState::Idle && event.is_none());
        let kind = event.map(|event| rdma_cm_event_type(event.event));
        ends += u32::from(matches!(
            kind,
            Some(RDMA_CM_EVENT_REJECTED | RDMA_CM_EVENT_UNREACHABLE | RDMA_CM_EVENT_DISCONNECTED)
        ));
        assert!(ends <= 1, "a connection ends once");
        established |= connection.state == CmState::Established;
        if let Ok(attributes) = connection.attributes(None) {
            assert!(
                (attributes.dest_qp_num | attributes.rq_psn) >> 24 == 0
                    && attributes.rnr_retry <= 7
            );
        }
    }
    established
}

fn damage(wire: &mut Vec<u8>, input: &mut Input<'_>) {
    for _ in 0..input.take::<u8>() % 8 {
        let at = usize::from(input.take::<u16>()) % wire.len();
        wire[at] = input.take();
    }
    if input.take::<u8>() > 200 {
        wire.resize(usize::from(input.take::<u16>()) % 512, 0);
    }
}
