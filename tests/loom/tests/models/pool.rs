//! The pool that many senders take receives from, and the mailbox that they deliver to.

use std::sync::atomic::Ordering::Relaxed;

use ibvrs_loom::{
    model::{self, check, check_ordering},
    os::Span,
    shared::{Envelope, Holder, Mailbox, Pool, Shape},
};
use loom::thread::spawn;

use crate::{bytes, leak, message, segment};

fn pool(depth: u32) -> (&'static Pool, &'static Mailbox) {
    let segment = segment();
    (leak(segment.pool(1, Shape { depth, max_sge: 1 }).unwrap()), &segment.qp(1).arrivals.mailbox)
}

fn take(pool: &Pool, generation: u32, member: u64) -> Option<u16> {
    pool.take(generation, member, 7).map(|taken| taken.index)
}

fn send(pool: &Pool, mailbox: &Mailbox, index: u16) -> bool {
    let (message, mut data) = message(index as u8 + 1, 8, index);
    let spans = [Span::of(data.as_mut_ptr(), data.len())];
    // SAFETY: the span is the vector.
    unsafe { pool.write(message, Envelope::default(), Default::default(), Some(&spans)) };
    mailbox.deliver(pool, index, 0)
}

/// Checks the letters from `newest` back, and returns their indices, oldest first.
fn read(pool: &Pool, newest: u32) -> Vec<u16> {
    let mut indices: Vec<_> = pool.letters(newest).collect();
    for &index in &indices {
        let (found, _, spans) = pool.read(index);
        assert_eq!((found, bytes(spans.unwrap()[1])), message(index as u8 + 1, 8, index));
    }
    indices.reverse();
    indices
}

#[test]
fn senders_get_a_receive_each_and_are_recorded() {
    let (pool, _) = pool(2);
    check(move || {
        (0..2).for_each(|index| pool.offer(index, index.into(), 0));
        let other = spawn(move || take(pool, 0, 1));
        for (member, index) in [(2, take(pool, 0, 2)), (1, other.join().unwrap())] {
            assert_eq!(pool.holder(index.unwrap()), Some(Holder::Sender { member, qp: 7 }));
        }
        assert_eq!(take(pool, 0, 1), None);
    });
}

#[test]
fn a_receive_that_is_offered_again_is_neither_lost_nor_taken_twice() {
    let (pool, _) = pool(1);
    check_ordering(move || {
        pool.offer(0, 0, 0);
        let other = spawn(move || take(pool, 0, 1).inspect(|_| model::reads(1)));
        let ours = take(pool, 0, 2);
        if ours.is_some() {
            model::writes(1);
            pool.offer(0, 1, 0);
        }
        let takers = [ours, other.join().unwrap(), take(pool, 0, 2)];
        assert_eq!(takers.iter().flatten().count(), 1 + usize::from(ours.is_some()));
    });
}

#[test]
fn a_sender_of_an_earlier_generation_takes_and_hides_nothing() {
    let (pool, _) = pool(2);
    check(move || {
        let stale = spawn(move || take(pool, 0, 1));
        (0..2).for_each(|index| pool.offer(index, index.into(), 1));
        assert_eq!(
            [take(pool, 1, 2), stale.join().unwrap(), take(pool, 1, 2)],
            [Some(0), None, Some(1)]
        );
    });
}

#[test]
fn the_limit_is_reached_once() {
    let (pool, _) = pool(4);
    for limit in [2, 3] {
        check(move || {
            (0..3).for_each(|index| pool.offer(index, index.into(), 0));
            pool.limit().store(limit, Relaxed);
            let reaches = move |member| pool.take(0, member, 7).unwrap().reached_limit;
            let other = spawn(move || reaches(1));
            assert_ne!(reaches(2), other.join().unwrap());
        });
    }
}

#[test]
fn letters_arrive_whole_and_once() {
    let (pool, mailbox) = pool(2);
    check_ordering(move || {
        let senders = [0, 1].map(|index| spawn(move || assert!(send(pool, mailbox, index))));
        let mut found = read(pool, mailbox.collect());
        senders.into_iter().for_each(|sender| sender.join().unwrap());
        found.extend(read(pool, mailbox.collect()));
        found.sort_unstable();
        assert!(found == [0, 1] && mailbox.is_empty(), "{found:?}");
    });
}

#[test]
fn one_senders_letters_keep_their_order() {
    let (pool, mailbox) = pool(2);
    check_ordering(move || {
        let sender = spawn(move || (0..2).for_each(|index| assert!(send(pool, mailbox, index))));
        let mut found = read(pool, mailbox.collect());
        sender.join().unwrap();
        found.extend(read(pool, mailbox.collect()));
        assert_eq!(found, [0, 1]);
    });
}

#[test]
fn a_letter_that_meets_a_reset_goes_to_the_old_generation_or_is_refused() {
    let (pool, mailbox) = pool(1);
    check_ordering(move || {
        let sender = spawn(move || send(pool, mailbox, 0));
        let old = read(pool, mailbox.renew(1));
        assert_eq!(old.len(), usize::from(sender.join().unwrap()));
        assert!(mailbox.is_empty());
    });
}

#[test]
fn receives_that_are_offered_meanwhile_are_seen_whole_and_none_is_skipped() {
    let (pool, _) = pool(2);
    let read =
        move |member| take(pool, 0, member).inspect(|&index| model::reads(1 + index as usize));
    check_ordering(move || {
        let senders = [1, 2].map(|member| spawn(move || read(member)));
        for index in 0..2 {
            model::writes(1 + index as usize);
            pool.offer(index, index.into(), 0);
        }
        let mut taken: Vec<_> = senders.into_iter().filter_map(|it| it.join().unwrap()).collect();
        taken.extend(std::iter::from_fn(|| read(3)));
        taken.sort_unstable();
        assert_eq!(taken, [0, 1]);
    });
}
