//! A CQ's ring.

use std::sync::atomic::Ordering::*;

use ibvrs_loom::{model, shared::*, sync::atomic::fence};
use loom::thread;

use crate::endpoint::*;

/// In a lane of its own, which leaves loom fewer orders to try.
fn send(end: Endpoint, tag: u16) -> Result<(), NotAdded> {
    let access =
        end.segment.lanes.take(&mut (tag as u8), &POSTERS[usize::from(tag)], QP, 0).unwrap();
    end.place(&access, tag, tag as u8 + 1);
    end.cq().push(&access, entry(tag, 1))
}

#[test]
fn each_entry_is_added_once_and_after_its_data() {
    let end = Endpoint::new();
    model::check_ordering(move || {
        end.create_cq(2);
        let other = thread::spawn(move || send(end, 1));
        send(end, 0).unwrap();
        let tags = || (0..3).map_while(|position| Some(end.ring().entry(position)?.tag()));
        assert!(tags().all(|tag| end.byte(tag) == tag as u8 + 1));
        other.join().unwrap().unwrap();
        assert!(matches!(tags().collect::<Vec<_>>()[..], [0, 1] | [1, 0]));
    });
}

#[test]
fn just_one_of_two_gets_the_last_entry() {
    let end = Endpoint::new();
    model::check(move || {
        end.create_cq(1);
        let other = thread::spawn(move || send(end, 1));
        let outcomes = [send(end, 0), other.join().unwrap()];
        assert!(outcomes.contains(&Ok(())) && outcomes.contains(&Err(NotAdded::Full)));
    });
}

#[test]
fn an_entry_is_not_overwritten_before_it_is_taken() {
    let end = Endpoint::new();
    model::check(move || {
        end.create_cq(3);
        let push = move |length| end.ring().push(&end.lane(0), entry(0, length));
        (0..3).for_each(|length| push(length).unwrap());
        let requester = thread::spawn(move || (3..6).take_while(|&it| push(it).is_ok()).count());
        let mut safe_until = 2;
        for head in 0..2 {
            assert_eq!(end.ring().entry(head), Some(entry(0, head as u16)));
            end.ring().publish(head + 1, 3, &mut safe_until);
        }
        let added = requester.join().unwrap();
        assert!((2..).map_while(|at| end.ring().entry(at)?.length()).eq(2..3 + added as u32));
    });
}

#[test]
fn arming_finds_the_entry_or_the_requester_rings() {
    let end = Endpoint::new();
    model::check_ordering(move || {
        end.create_cq(1);
        let requester = thread::spawn(move || send(end, 0));
        end.cq().record.armed.store(Urgency::Ordinary as u32, SeqCst);
        fence(SeqCst);
        let found = end.ring().entry(0).is_some();
        requester.join().unwrap().unwrap();
        assert!(found || end.segment.doorbell.rings.load(SeqCst) == 1);
    });
}
