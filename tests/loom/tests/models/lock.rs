//! The lock that is taken from a stopped holder, as atomics on cold pages use it.

use ibvrs_loom::{
    os::{Backoff, Span},
    shared::{Aliases, Owner},
};
use loom::thread;

use crate::{check_with_and_without_stops, endpoint::*};

/// One try. A failure releases the lock if its holder is stopped.
fn write_alone(end: Endpoint, poster: usize) -> bool {
    let (lock, access) = (&end.segment.atomics, end.lane(poster));
    if let Ok(Some(_held)) = lock.try_take(&access, |note| note) {
        return end.place(&access, 0, 1);
    }
    drop(access);
    lock.wait(POSTERS[poster].id(), &mut Backoff::default(), |holder, note| {
        end.segment.lanes.has_ended(holder, true).then_some(note)
    });
    false
}

#[test]
fn two_holders_never_store_at_once() {
    let end = Endpoint::new();
    ibvrs_loom::model::check_ordering(move || {
        let other = thread::spawn(move || write_alone(end, 1));
        assert!(write_alone(end, 0) | other.join().unwrap());
        assert!(write_alone(end, 0));
    });
}

#[test]
fn no_write_comes_between_an_atomics_read_and_its_write() {
    let end = Endpoint::new();
    check_with_and_without_stops(move || {
        let access = end.lane(0);
        let writer = thread::spawn(move || {
            let access = end.lane(1);
            !end.segment.atomics.is_in_demand() && end.place(&access, 0, 1)
        });
        let held = end.segment.atomics.try_take(&access, |_| 0).unwrap().unwrap();
        access.wait_out_writers(&end.segment.lanes);
        end.byte(0);
        drop(held);
        writer.join().unwrap();
    });
}

#[test]
fn no_write_through_another_endpoint_comes_between_them_either() {
    let (end, other) = (Endpoint::new(), Endpoint::new());
    let aliases: &Aliases = end.segment.at(HANDOVER).unwrap();
    ibvrs_loom::model::check_ordering(move || {
        let (access, word) = (end.lane(0), end.buffer(0));
        let writer = thread::spawn(move || {
            let (access, bytes) = (other.lane(1), Span { address: word, length: 8 });
            let announced = aliases.announce_write(&access, Owner { process: 0, slot: 2 }, bytes);
            announced.unwrap().is_ok_and(|_announced| end.place(&access, 0, 1))
        });
        let owner = Owner { process: 0, slot: 1 };
        let held = aliases.lock_word(&access, owner, word).unwrap().unwrap();
        if aliases.writes(owner).next().is_none() {
            end.byte(0);
        }
        drop(held);
        writer.join().unwrap();
    });
}
