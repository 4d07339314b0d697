//! Handing a request to the responder's progress thread.

use std::time::Duration;

use ibvrs_loom::{model, shared::*};
use loom::thread;

use crate::endpoint::*;

const SLOT: u32 = 5;

/// Returns whether it rings for the requester, if it found a request.
fn serve(handover: &Handover) -> Option<bool> {
    let message = handover.take(SLOT)?;
    assert_eq!(message.piece, [1, 2]);
    model::writes(handover.buffer().address);
    Some(handover.answer(Message { outcome: [3, 4], ..message }))
}

fn post(handover: &Handover) {
    model::writes(handover.buffer().address);
    handover.post(SLOT, Message { piece: [1, 2], ..Message::default() });
}

#[test]
fn the_requester_finds_the_answer_or_is_rung() {
    let handover: &Handover = Endpoint::new().segment.at(HANDOVER).unwrap();
    model::check_ordering(move || {
        let responder = thread::spawn(|| serve(handover));
        post(handover);
        let answer = handover.collect(Duration::ZERO);
        answer.inspect(|_| model::reads(handover.buffer().address));
        let rings = responder.join().unwrap().or_else(|| serve(handover)).unwrap();
        assert!(answer.map_or(rings, |answer| answer.outcome == [3, 4]));
    });
}

#[test]
fn a_buffer_that_has_been_withdrawn_is_the_requesters() {
    let handover: &Handover = Endpoint::new().segment.at(HANDOVER).unwrap();
    model::check_ordering(move || {
        post(handover);
        assert!(handover.take(SLOT + 1).is_none());
        let responder = thread::spawn(|| serve(handover));
        if handover.withdraw() {
            model::writes(handover.buffer().address);
        }
        responder.join().unwrap();
        assert!(handover.withdraw());
    });
}
