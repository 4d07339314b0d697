//! Taking memory back from requesters.

use std::sync::atomic::Ordering::*;

use ibvrs_loom::{
    model,
    os::{DEAD, Poster, Span},
    shared::*,
    sync::atomic::AtomicU32,
};
use loom::thread;

use crate::{check_with_and_without_stops, endpoint::*, leak};

#[test]
fn nothing_is_written_through_a_key_that_has_been_waited_out() {
    let end = Endpoint::new();
    check_with_and_without_stops(move || {
        end.register();
        let requester = thread::spawn(move || {
            let access = end.lane(0);
            end.key().grant(KEY).inspect(|_| _ = end.place(&access, 0, 1));
        });
        end.key().revoke();
        end.segment.lanes.wait_out(|_| true);
        model::writes(end.buffer(0));
        requester.join().unwrap();
    });
}

#[test]
fn a_requester_that_found_its_usual_lane_taken_is_waited_for_too() {
    let end = Endpoint::new();
    model::check_ordering(move || {
        end.register();
        let first = end.segment.lanes.take(&mut 0, &POSTERS[0], QP + 1, WRITES).unwrap();
        let second = thread::spawn(move || {
            let access = end.lane(1);
            end.key().grant(KEY).inspect(|_| _ = end.place(&access, 0, 1));
            access.holder()
        });
        end.key().revoke();
        end.segment.lanes.wait_out(|holding| holding.is_for(QP));
        model::writes(end.buffer(0));
        assert!(second.join().unwrap() != first.holder());
    });
}

#[test]
fn a_copy_through_the_kernel_sees_the_notice_or_is_waited_for() {
    let (end, notice) = (Endpoint::new(), leak(AtomicU32::new(0)));
    check_with_and_without_stops(move || {
        let requester = thread::spawn(move || {
            let (access, source) = (end.lane(0), [Span { address: 8, length: 8 }; 2]);
            access.copying(source, |_| notice.load(Relaxed) == 0 && end.place(&access, 0, 1));
        });
        notice.store(1, Relaxed);
        end.segment.lanes.wait_out(Holding::is_copying);
        model::writes(end.buffer(0));
        requester.join().unwrap();
    });
}

#[test]
fn the_lane_of_a_dead_requester_is_freed_once() {
    let end = Endpoint::new();
    model::check(move || {
        let lanes = &end.segment.lanes;
        std::mem::forget(lanes.take(&mut 0, &Poster::new(DEAD), QP, 0));
        let sweeper = thread::spawn(|| lanes.sweep());
        lanes.wait_out(|_| true);
        let access = end.lane(0);
        sweeper.join().unwrap();
        assert!(!lanes.has_ended(access.holder(), false));
    });
}
