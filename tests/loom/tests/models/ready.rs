//! The ready set, and the news that goes through it.

use std::sync::atomic::Ordering::{Relaxed, SeqCst};

use ibvrs_loom::{
    model::{self, check, check_ordering},
    shared::{ReadySet, Shape, Urgency},
    sync::atomic::fence,
};
use loom::thread::spawn;

use crate::{leak, message, segment};

/// Drains as a poll does: only a set that does not seem empty.
fn poll(set: &ReadySet, visit: impl FnMut(u32)) {
    if !set.is_empty() {
        set.drain(visit);
    }
}

#[test]
fn each_addition_is_found_once_with_what_came_before_it() {
    let set = &segment().attention;
    for qps in [[1, 2], [1, 65]] {
        check_ordering(move || {
            let adders = qps.map(|qp| {
                spawn(move || {
                    model::writes(qp as usize);
                    set.insert(qp);
                })
            });
            let mut found = Vec::new();
            let mut visit = |qp| {
                model::reads(qp as usize);
                found.push(qp);
            };
            set.drain(&mut visit);
            adders.into_iter().for_each(|adder| adder.join().unwrap());
            poll(set, visit);
            found.sort_unstable();
            assert_eq!(found, qps);
        });
    }
}

#[test]
fn an_addition_during_its_own_visit_stays() {
    let set = &segment().attention;
    check(move || {
        set.insert(1);
        let (adder, mut visits) = (spawn(move || set.insert(2)), 0);
        set.drain(|qp| set.insert(qp));
        adder.join().unwrap();
        poll(set, |_| visits += 1);
        assert_eq!(visits, 2);
    });
}

#[test]
fn a_message_is_noticed_while_its_cq_is_armed_or_stops_watching() {
    let segment = segment();
    let inbox = leak(segment.inbox(1, Shape { depth: 1, max_sge: 1 }).unwrap());
    let (record, cq) = (segment.qp(1), segment.cq(0));
    for (watched, arming) in [(1, false), (1, true), (0, true)] {
        check_ordering(move || {
            record.settings.watched.store(watched, Relaxed);
            let sender = spawn(move || {
                inbox.add(&record.arrivals, message(1, 0, 0).0);
                segment.announce(1, Urgency::Ordinary);
            });
            match arming {
                true => cq.armed.store(Urgency::Ordinary as u32, Relaxed),
                false => record.settings.watched.store(0, Relaxed),
            }
            fence(SeqCst);
            let seen = if watched == 1 { inbox.has_message(0) } else { !cq.ready.is_empty() };
            sender.join().unwrap();
            assert!(seen || !if arming { &segment.attention } else { &cq.ready }.is_empty());
        });
    }
}
