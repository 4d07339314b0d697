//! A receive queue with many requesters.

use std::sync::atomic::Ordering::*;

use ibvrs_loom::{model, os::Backoff, shared::*};
use loom::thread;

use crate::endpoint::*;

/// One try at a message of one byte, which is its length too. Returns whether it consumed a receive.
fn send(end: Endpoint, poster: usize) -> bool {
    let (queue, byte) = (end.qp(), poster as u8 + 1);
    let access = end.segment.lanes.take(&mut (poster as u8), &POSTERS[poster], QP, 0).unwrap();
    let ours = |note| Cursor { qp: QP, ..Cursor::unpack(note) }.pack();
    let Ok(Some(mut lock)) = queue.requests.lock.try_take(&access, ours) else { return false };
    let cursor = Cursor::unpack(lock.note);
    let Some(Receive { tag, .. }) = end.receives().get(cursor.next) else { return false };
    let is_sent =
        end.place(&access, tag, byte) && end.cq().push(&access, entry(tag, byte.into())).is_ok();
    if is_sent {
        lock.note = cursor.advanced().pack();
    }
    is_sent
}

fn wait(end: Endpoint) {
    end.qp().requests.lock.wait(POSTERS[0].id(), &mut Backoff::default(), |holder, note| {
        let has_ended = end.segment.lanes.has_ended(holder, true);
        has_ended.then(|| Cursor::unpack(note).recover(end.segment, end.qp()).pack())
    });
}

#[test]
fn a_requester_that_is_stopped_anywhere_neither_loses_a_receive_nor_shares_one() {
    let end = Endpoint::new();
    for is_polled in [false, true] {
        model::check_ordering(move || {
            model::stop_anywhere();
            end.create_qp();
            (0..2).for_each(|tag| end.post_receive(tag));
            let other = thread::spawn(move || send(end, 1));
            if is_polled && end.ring().entry(0).is_some() {
                end.qp().receiving.completed.store(1, Release);
                end.ring().publish(1, 3, &mut 2);
            }
            wait(end);
            let sent = usize::from(send(end, 0)) + usize::from(other.join().unwrap());
            let entries: Vec<_> = (0..3).map_while(|at| end.ring().entry(at)).collect();
            assert!(entries.len() == sent && sent != 0);
            for (tag, found) in (0..).zip(entries) {
                assert_eq!(found, entry(tag, end.byte(tag).into()));
            }
        });
    }
}

#[test]
fn a_receive_is_seen_whole_or_not_at_all() {
    let end = Endpoint::new();
    model::check_ordering(move || {
        let poster = thread::spawn(move || end.post_receive(0));
        let sge = end.receives().get(0).map(|it| end.receives().sges(it).next().unwrap());
        assert!(sge.is_none_or(|sge| (sge.addr, sge.lkey) == (end.page as u64, KEY)));
        poster.join().unwrap();
    });
}
