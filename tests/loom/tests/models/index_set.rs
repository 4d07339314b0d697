//! The sets by which an owner finds work.

use ibvrs_loom::{
    model::{self, check, check_ordering},
    shared::IndexSet,
};
use loom::thread::spawn;

use crate::endpoint::Endpoint;

/// Drains as a poll does: only a set that does not seem empty.
fn poll(set: &IndexSet, take: impl FnMut(u32)) {
    if !set.is_empty() {
        set.drain(take);
    }
}

#[test]
fn each_addition_is_found_once_with_what_came_before_it() {
    let set = &Endpoint::new().segment.attention;
    for qps in [[1, 2], [1, 65]] {
        check_ordering(move || {
            let adders = qps.map(|qp| {
                spawn(move || {
                    model::writes(qp as usize);
                    set.insert(qp);
                })
            });
            let mut found = Vec::new();
            let mut take = |qp| {
                model::reads(qp as usize);
                found.push(qp);
            };
            set.drain(&mut take);
            adders.into_iter().for_each(|adder| adder.join().unwrap());
            poll(set, take);
            found.sort_unstable();
            assert_eq!(found, qps);
        });
    }
}

#[test]
fn an_addition_during_its_own_drain_stays() {
    let set = &Endpoint::new().segment.attention;
    check(move || {
        set.insert(1);
        let (adder, mut found) = (spawn(move || set.insert(2)), 0);
        set.drain(|qp| set.insert(qp));
        adder.join().unwrap();
        poll(set, |_| found += 1);
        assert_eq!(found, 2);
    });
}
