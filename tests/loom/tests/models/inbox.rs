//! A connected QP's two rings, and its buffer.

use std::sync::atomic::Ordering::{Acquire, Relaxed};

use ibvrs_abi::verbs::*;
use ibvrs_core::Region;
use ibvrs_loom::{
    fabric::Member,
    model::{self, check_ordering},
    os::Span,
    shared::{Grant, Inbox, Need, Places, QpRecord, Shape, Standing},
};
use loom::thread::{spawn, yield_now};

use crate::{bytes, leak, message, segment};

fn carry(inbox: &Inbox, record: &QpRecord, byte: u8, length: u32) -> bool {
    let (message, mut data) = message(byte, length, 0);
    let spans = [Span::of(data.as_mut_ptr(), data.len())];
    if data.len() <= Inbox::IN_LINE {
        // SAFETY: the span is the vector.
        unsafe { inbox.carry_in_line(&record.arrivals, message, &spans) };
        return true;
    }
    let room = inbox.room(&record.arrivals, length).unwrap();
    let is_free = room.is_free(record.placement.buffered.load(Acquire));
    if is_free {
        // SAFETY: the span is the vector.
        unsafe { inbox.carry_in_buffer(&record.arrivals, message, &spans, room) };
    }
    is_free
}

/// Checks and places the message of this ordinal, if it has come.
fn place(inbox: &Inbox, record: &QpRecord, ordinal: u32, length: u32) -> bool {
    let Some(arrival) = inbox.arrival(ordinal) else { return false };
    assert_eq!((arrival.message, bytes(arrival.data.unwrap())), message(ordinal as u8, length, 0));
    arrival.mark_placed(ordinal, &record.placement);
    true
}

fn until(mut done: impl FnMut() -> bool) {
    while !done() {
        yield_now();
    }
}

#[test]
fn a_slot_is_used_again_only_once_it_is_read() {
    let segment = segment();
    let inbox = leak(segment.inbox(1, Shape { depth: 1, max_sge: 1 }).unwrap());
    let record = segment.qp(1);
    // The ring has two slots. The second run wraps the count.
    for (ordinals, length) in [([0, 1, 2], 8), ([u32::MAX - 2, u32::MAX - 1, u32::MAX], 100)] {
        check_ordering(move || {
            record.arrivals.messages.store(ordinals[0], Relaxed);
            let sender = spawn(move || {
                for ordinal in ordinals {
                    until(|| inbox.has_receive(ordinal));
                    assert!(carry(inbox, record, ordinal as u8, length));
                }
            });
            for ordinal in ordinals {
                inbox.offer_receive(ordinal);
                until(|| place(inbox, record, ordinal, length));
            }
            sender.join().unwrap();
        });
    }
}

#[test]
fn the_buffer_is_used_again_only_once_it_is_read() {
    /// Four of these fill it.
    const LENGTH: u32 = 2048;

    let segment = segment();
    let inbox = leak(segment.inbox(1, Shape { depth: 8, max_sge: 1 }).unwrap());
    let record = segment.qp(1);
    check_ordering(move || {
        (0..4).for_each(|byte| assert!(carry(inbox, record, byte, LENGTH)));
        assert!(!carry(inbox, record, 4, LENGTH));
        let sender = spawn(move || {
            (4..6).for_each(|byte| until(|| carry(inbox, record, byte, LENGTH)));
        });
        (0..6).for_each(|ordinal| until(|| place(inbox, record, ordinal, LENGTH)));
        sender.join().unwrap();
    });
}

#[test]
fn a_sender_sees_the_whole_of_a_receive() {
    let segment = segment();
    let inbox = leak(segment.inbox(1, Shape { depth: 1, max_sge: 1 }).unwrap());
    check_ordering(move || {
        let need = Need::local(1, IBV_ACCESS_LOCAL_WRITE, Standing::Valid);
        let sender = spawn(move || {
            if inbox.has_receive(0) {
                let mut places = Places::new();
                assert_eq!(
                    inbox.receive(0).destination(8, &segment.keys, need, &mut places),
                    Ok(())
                );
                assert_eq!(places.spans[..], [Span { address: 4100, length: 8 }]);
            }
        });
        let region = Region { start: 4096, length: 64, iova: 4096, access: need.access };
        let lkey = segment.keys.fresh(1, 0);
        segment.keys.publish(lkey, &Grant { pd: 1, qp: 0, region });
        inbox.write_receive(0, &[ibv_sge { addr: 4100, length: 8, lkey }]);
        inbox.offer_receive(0);
        sender.join().unwrap();
    });
}

#[test]
fn the_owner_and_the_sender_place_each_message_once() {
    let segment = segment();
    let inbox = leak(segment.inbox(1, Shape { depth: 2, max_sge: 1 }).unwrap());
    let record = segment.qp(1);
    let place_all = move |id| {
        let Some(_held) = record.placement.claim.take(&Member(id)) else { return 0 };
        let first = record.placement.messages.load(Relaxed);
        let placed = (first..2).take_while(|&ordinal| place(inbox, record, ordinal, 8));
        placed.map(|ordinal| model::writes(1 + ordinal as usize)).count()
    };
    check_ordering(move || {
        let sender = spawn(move || {
            (0..2).for_each(|byte| assert!(carry(inbox, record, byte, 8)));
            place_all(1)
        });
        assert_eq!(place_all(2) + sender.join().unwrap() + place_all(2), 2);
    });
}

#[test]
fn a_write_may_follow_a_message_that_is_counted_as_placed() {
    /// The address of the receive's buffer.
    const TARGET: usize = 1;

    let segment = segment();
    let inbox = leak(segment.inbox(1, Shape { depth: 1, max_sge: 1 }).unwrap());
    let record = segment.qp(1);
    check_ordering(move || {
        let sender = spawn(move || {
            assert!(carry(inbox, record, 0, 8));
            until(|| record.placement.messages.load(Acquire) == 1);
            model::writes(TARGET);
        });
        until(|| inbox.has_message(0));
        model::writes(TARGET);
        assert!(place(inbox, record, 0, 8));
        sender.join().unwrap();
    });
}
