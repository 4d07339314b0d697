//! The work that `tests/bench/rust-api` counts, which is the same for every crate. Each program
//! includes this file, and runs under callgrind.
//!
//! It prints the name of each `measure_*` function, and how many requests or polls that handled.
//! Every request has 8 bytes of its own. Of every completion the status is checked and the id read.

use std::{error::Error, hint::black_box, thread, time::Duration};

/// Of each work queue and each CQ.
pub const DEPTH: usize = 64;
/// The length of each message.
pub const BYTES: usize = 8;
/// How many completions a poll for many takes.
pub const BATCH: usize = 16;
/// A CQ is known to hold exactly one completion only long after the post, so there are many CQs.
const QPS: usize = 64;

/// Which of a QP's two CQs. As a number, it is an index.
#[derive(Clone, Copy)]
pub enum Side {
    Sends,
    Receives,
}

/// An RC QP on rxe0 that is connected to itself. Each method panics if it fails.
pub trait Looped {
    /// Posts a receive. An id is below twice [`DEPTH`], and no two outstanding ones are equal.
    fn receive(&mut self, id: usize);
    /// Posts a signalled send, which is not inline.
    fn send(&mut self, id: usize);
    /// Polls for one completion, and returns its id.
    fn poll_one(&mut self, side: Side) -> Option<u64>;
    /// Takes [`BATCH`] completions, and gives `each` their ids.
    fn poll_many(&mut self, side: Side, each: impl FnMut(u64));
}

/// Whatever setting up fails with.
pub type Outcome<T> = Result<T, Box<dyn Error>>;

/// Runs every measure once, on QPs from `make`.
pub fn run<Q: Looped>(mut make: impl FnMut() -> Outcome<Q>) -> Outcome<()> {
    let mut qps = (0..QPS).map(|_| make()).collect::<Outcome<Vec<_>>>()?;
    let qps = black_box(&mut qps[..]);

    // What is done on first use is not counted.
    post_one_message_each(qps);
    for qp in &mut *qps {
        while qp.poll_one(Side::Sends).is_none() {}
        while qp.poll_one(Side::Receives).is_none() {}
    }

    post_one_message_each(qps);
    let_them_complete();
    assert_eq!(measure_poll_one(qps), (QPS * DEPTH) as u64);
    println!("measure_poll_one {}", 2 * QPS);
    measure_poll_empty(qps);
    println!("measure_poll_empty {}", 2 * QPS);

    measure_post_receive(qps);
    println!("measure_post_receive {}", QPS * DEPTH);
    measure_post_send(qps);
    println!("measure_post_send {}", QPS * DEPTH);
    let_them_complete();
    assert_eq!(measure_poll_many(qps), (QPS * (0..2 * DEPTH).sum::<usize>()) as u64);
    println!("measure_poll_many {}", 2 * QPS * DEPTH);
    Ok(())
}

fn post_one_message_each(qps: &mut [impl Looped]) {
    for qp in qps {
        qp.receive(0);
        qp.send(DEPTH);
    }
}

/// A poll that comes too early fails the run, and so cannot change a count.
fn let_them_complete() {
    thread::sleep(Duration::from_secs(2));
}

#[inline(never)]
fn measure_post_receive(qps: &mut [impl Looped]) {
    for qp in qps {
        for id in 0..DEPTH {
            qp.receive(id);
        }
    }
}

#[inline(never)]
fn measure_post_send(qps: &mut [impl Looped]) {
    for qp in qps {
        for id in DEPTH..2 * DEPTH {
            qp.send(id);
        }
    }
}

#[inline(never)]
fn measure_poll_empty(qps: &mut [impl Looped]) {
    for qp in qps {
        assert!(qp.poll_one(Side::Sends).is_none());
        assert!(qp.poll_one(Side::Receives).is_none());
    }
}

#[inline(never)]
fn measure_poll_one(qps: &mut [impl Looped]) -> u64 {
    let mut sum = 0;
    for qp in qps {
        sum += qp.poll_one(Side::Sends).expect("a completion");
        sum += qp.poll_one(Side::Receives).expect("a completion");
    }
    sum
}

#[inline(never)]
fn measure_poll_many(qps: &mut [impl Looped]) -> u64 {
    let mut sum = 0;
    for qp in qps {
        for _ in 0..DEPTH / BATCH {
            qp.poll_many(Side::Sends, |id| sum += id);
            qp.poll_many(Side::Receives, |id| sum += id);
        }
    }
    sum
}
