//! Buffers that move into a queue.

use std::collections::VecDeque;
use std::io::{self, ErrorKind};
use std::thread;

use libibverbs_rs::*;

use crate::allocations::without_allocating;
use crate::rig::*;

#[test]
fn a_message_arrives_with_its_length_and_both_buffers_come_back() {
    let (mut a, mut b) = pair();
    for (text, immediate) in [(&b"hello"[..], None), (b"", Some(0x0102_0304)), (&[9; 256], Some(0))]
    {
        let (mut inbox, message) = (b.take(), a.holding(text));
        inbox.clear();
        let addresses = (inbox.as_ptr(), message.as_ptr());
        b.qp.receive(u64::MAX, inbox).unwrap();
        let request = immediate.into_iter().fold(Request::send(message), Request::immediate);

        let sent = a.execute(request.id(7));
        assert_eq!((sent.id(), sent.operation(), sent.length()), (7, Operation::Send, text.len()));
        let got = b.next();
        assert_eq!((got.id(), got.operation()), (u64::MAX, Operation::Receive));
        assert_eq!((got.immediate(), got.qp_number()), (immediate, b.qp.number()));
        let (got, sent) = (got.into_buffer().unwrap(), sent.into_buffer().unwrap());
        assert_eq!((&got[..], &sent[..]), (text, text));
        assert_eq!((got.as_ptr(), sent.as_ptr()), addresses);
    }
}

#[test]
fn writes_reads_and_atomics_reach_exposed_memory() {
    let (mut a, mut b) = pair();
    let table = b.expose(64, everything());
    let at = |offset| table.remote().get(offset..).unwrap();
    let word =
        |done: Completion| u64::from_ne_bytes(done.into_buffer().unwrap()[..].try_into().unwrap());

    a.execute(Request::write(a.holding(b"written"), at(17))).check().unwrap();
    let read = a.execute(Request::read(a.holding(&[1; 9]), at(16)));
    assert_eq!((read.operation(), read.length()), (Operation::Read, 9));
    assert_eq!(&read.into_buffer().unwrap()[..], b"\0written\0");

    a.execute(Request::write(&40u64.to_ne_bytes(), at(8))).check().unwrap();
    assert_eq!(word(a.execute(Request::fetch_add(a.holding(&[0; 8]), at(8), 2))), 40);
    assert_eq!(word(a.execute(Request::compare_swap(a.holding(&[0; 8]), at(8), 41, 1))), 42);
    assert_eq!(word(a.execute(Request::compare_swap(a.holding(&[0; 8]), at(8), 42, 5))), 42);
    assert_eq!(table.words()[1].load(std::sync::atomic::Ordering::Relaxed), 5);

    b.qp.receive(3, b.take()).unwrap();
    a.execute(Request::write(b"news", at(60)).immediate(9)).check().unwrap();
    let news = b.next();
    assert_eq!((news.operation(), news.immediate()), (Operation::WriteReceived, Some(9)));
    assert_eq!((news.length(), news.into_buffer().unwrap().len()), (4, 0));
    assert_eq!(&table.revoke().unwrap()[60..], b"news");
}

#[test]
fn an_unreliable_connection_sends_and_writes() {
    let [a, b] = contexts().map(|context| End::<Uc>::new(&context));
    let (mut a, mut b) = a.connected(b);
    let inbox = b.expose(5, Access::WRITE);
    b.qp.receive(0, b.take()).unwrap();
    a.execute(Request::write(b"first", inbox.remote())).check().unwrap();
    a.execute(Request::send(a.holding(b"second"))).check().unwrap();
    assert_eq!(&b.next().into_buffer().unwrap()[..], b"second");
    assert_eq!(&inbox.revoke().unwrap()[..], b"first");
}

#[test]
fn a_refused_post_names_the_cause_and_gives_the_buffer_back() {
    let (mut a, b) = pair();
    let table = b.expose(16, everything());
    let (remote, data) = (table.remote(), || a.holding(b"sixteen and more bytes"));
    let foreign = b.holding(b"sixteen and more bytes");
    let cases = [
        (Request::write(data(), remote), "post: 22 bytes do not fit the 16 of the remote range"),
        (Request::fetch_add(data(), remote, 1), "a buffer whose length is 8"),
        (Request::fetch_add(data(), remote.get(4..).unwrap(), 1), "no multiple of 8"),
        (Request::read(data(), remote).immediate(1), "only a plain send or a write"),
        (Request::write(data(), remote).unbinding(remote), "only a plain send can unbind"),
        (Request::send(foreign), "another protection domain"),
    ];
    for (request, cause) in cases {
        let refused = assert_says(a.qp.post(request), cause);
        assert_eq!(refused.error().kind(), ErrorKind::InvalidInput);
        assert_eq!(&refused.into_inner()[..], b"sixteen and more bytes");
    }
    let too_long = vec![0; a.qp.max_inline() as usize + 1];
    assert_says(a.qp.post(Request::send(&too_long[..])), &a.qp.max_inline().to_string());
    assert_says(a.qp.receive(0, b.take()), "post receive: the memory belongs to another");
    assert!(a.cq.poll().unwrap().is_none());
    assert_eq!((a.pool.available(), b.pool.available()), (BUFFERS, BUFFERS));
}

#[test]
fn a_full_queue_would_block_until_it_is_polled() {
    let (mut a, b) = pair();
    let table = b.expose(CAPACITY as usize, Access::WRITE);
    for _ in 0..DEPTH {
        a.qp.post(Request::write(a.take(), table.remote())).unwrap();
        a.qp.receive(0, a.take()).unwrap();
    }
    let full =
        assert_says(a.qp.post(Request::write(a.take(), table.remote())), "all its 16 entries");
    assert_eq!(io::Error::from(full).kind(), ErrorKind::WouldBlock);
    assert_says(a.qp.receive(0, a.take()), "post receive: the queue is full");
    a.next().check().unwrap();
    a.qp.post(Request::write(a.take(), table.remote())).unwrap();
}

#[test]
fn a_batch_keeps_what_was_not_posted() {
    let (mut a, b) = pair();
    let table = b.expose(32, Access::WRITE);
    let write = |id: u8| {
        let to = table.remote().get(usize::from(id)..).unwrap();
        Request::write(a.holding(&[id]), to).id(id.into())
    };
    let mut batch: Vec<_> = (0..20).map(write).collect();
    assert_says(a.qp.post_all(&mut batch), "the queue is full");
    assert_eq!(batch.len(), 4);
    for id in 0..20 {
        let done = a.next();
        assert_eq!((done.id(), &done.into_buffer().unwrap()[..]), (id.into(), &[id][..]));
        if id == 3 {
            a.qp.post_all(&mut batch).unwrap();
        }
    }
    assert!(batch.is_empty() && table.revoke().unwrap()[..20].iter().copied().eq(0..20));
    assert_eq!(a.pool.available(), BUFFERS);
}

#[test]
fn an_unsignalled_request_that_fails_says_so_and_the_rest_are_flushed() {
    let (mut a, b) = pair();
    let (open, closed) = (b.expose(8, Access::WRITE), b.expose(8, Access::READ));
    let write = |to: &ExposedRegion| Request::write(a.holding(b"data"), to.remote()).unsignalled();
    let mut batch = vec![write(&open), write(&closed), write(&open)];
    a.qp.post_all(&mut batch).unwrap();
    for failure in [None, Some(Failure::RemoteAccess), Some(Failure::Flushed)] {
        let mut done = a.next();
        assert_eq!((done.failure(), done.operation()), (failure, Operation::Write));
        assert_eq!(done.check().err().and_then(|error| error.failure()), failure);
        assert_eq!(&done.take_buffer().unwrap()[..], b"data");
    }
    assert_eq!(a.qp.state().unwrap(), QpState::Error);
}

/// Random requests, mostly unsignalled, alone and in batches, against a model of the peer's memory.
#[test]
fn every_request_comes_back_once_and_in_order() {
    const LENGTH: usize = 64;
    let (mut a, b) = pair();
    let (table, mut model) = (b.expose(LENGTH, everything()), [0; LENGTH]);
    let (mut random, mut batch, mut expected) =
        (fastrand::Rng::with_seed(5), Vec::new(), VecDeque::new());
    let retire = |a: &mut End, expected: &mut VecDeque<(u64, Vec<u8>)>| {
        let done = a.next();
        assert_eq!(
            (done.id(), done.into_buffer().unwrap().to_vec()),
            expected.pop_front().unwrap()
        );
    };
    for id in 0..600 {
        let start = random.usize(..LENGTH);
        let range = start..random.usize(start..=LENGTH);
        let (remote, bytes) = (table.remote().get(range.clone()).unwrap(), &mut model[range]);
        let request = match random.u8(..5) {
            0 => Request::read(a.holding(&vec![0xee; bytes.len()]), remote),
            _ => {
                random.fill(bytes);
                Request::write(a.holding(bytes), remote).fenced()
            }
        };
        let is_last = id == 599;
        batch.push(
            if is_last || random.u8(..12) == 0 { request } else { request.unsignalled() }.id(id),
        );
        expected.push_back((id, bytes.to_vec()));
        if is_last || random.bool() {
            // A full queue always has a completion coming.
            while a.qp.post_all(&mut batch).is_err() {
                retire(&mut a, &mut expected);
            }
        }
    }
    while !expected.is_empty() {
        retire(&mut a, &mut expected);
    }
    assert_eq!((&table.revoke().unwrap()[..], a.pool.available()), (&model[..], BUFFERS));
}

#[test]
fn one_thread_sends_while_another_polls_and_receives() {
    const MESSAGES: u32 = 300;
    let [context] = contexts();
    let End { mut qp, mut cq, pool, .. } = End::<Rc>::new(&context);
    qp.connect(&qp.endpoint()).unwrap();
    let mut receives = qp.split_receives().unwrap();
    assert_says(qp.receive(0, pool.take().unwrap()), "split off");
    (0..DEPTH).for_each(|_| receives.receive(0, pool.take().unwrap()).unwrap());
    thread::scope(|threads| {
        threads.spawn(|| {
            for number in 0..MESSAGES {
                let mut buffer = pool.take().unwrap();
                buffer.assign(&number.to_ne_bytes());
                while let Err(full) = qp.post(Request::send(buffer).unsignalled()) {
                    assert_eq!(full.error().kind(), ErrorKind::WouldBlock);
                    buffer = full.into_inner();
                    thread::yield_now();
                }
            }
        });
        for number in 0..MESSAGES {
            let mut completions = std::iter::repeat_with(|| next(&mut cq));
            let received = completions.find(|done| done.operation() == Operation::Receive);
            let buffer = received.unwrap().into_buffer().unwrap();
            assert_eq!(buffer[..], number.to_ne_bytes());
            receives.receive(0, buffer).unwrap();
        }
    });
}

#[test]
fn a_request_allocates_nothing() {
    let (mut a, mut b) = pair();
    let (table, mut batch) = (b.expose(CAPACITY as usize, everything()), Vec::with_capacity(2));
    let mut round = || {
        b.qp.receive(0, b.take()).unwrap();
        a.qp.post(Request::send(a.holding(b"message")).unsignalled()).unwrap();
        batch.push(Request::write(a.take(), table.remote()));
        batch.push(Request::read(a.take(), table.remote()));
        a.qp.post_all(&mut batch).unwrap();
        assert!(a.qp.post(Request::fetch_add(a.take(), table.remote(), 1)).is_err());
        spin(&mut b.cq, 1);
        spin(&mut a.cq, 3);
    };
    fn spin(cq: &mut CompletionQueue, count: usize) {
        let polls = std::iter::repeat_with(|| cq.poll().unwrap());
        polls.flatten().take(count).for_each(|done| drop(done.into_buffer().unwrap()));
    }
    // On shm0, the first request meets the peer.
    round();
    without_allocating(|| (0..3 * DEPTH).for_each(|_| round()));
}

#[test]
fn a_run_of_buffers_comes_back_in_one_step() {
    let (mut a, b) = pair();
    let (target, mut spare) = (b.expose(8, Access::WRITE), Vec::new());
    let write = |byte: u8| Request::write(a.holding(&[byte]), target.remote()).id(byte.into());
    let [first, second, third, last] = [1, 2, 3, 4].map(write);
    a.qp.post(first.unsignalled()).and_then(|()| a.qp.post(second.unsignalled())).unwrap();
    a.qp.post(Request::write(b"inline", target.remote()).unsignalled()).unwrap();
    a.qp.post(third.unsignalled()).and_then(|()| a.qp.post(last)).unwrap();
    let last =
        ibvrs_tests::eventually("it completes", || a.cq.poll_reclaiming(&mut spare).unwrap());
    assert_eq!((last.id(), Vec::from_iter(spare.iter().map(|it| it[0]))), (4, vec![1, 2, 3]));
    assert!(a.cq.poll().unwrap().is_none());
}

mod shm {
    use std::num::NonZeroU32;

    use super::*;

    /// Other devices may take a request before their QP is connected.
    #[test]
    fn what_the_device_refuses_leaves_the_queue_as_it_was() {
        let [mut a, b] = contexts().map(|context| End::<Rc>::new(&context));
        for _ in 0..3 * DEPTH {
            let refused = a.qp.post(Request::send(a.holding(b"early")).unsignalled()).unwrap_err();
            assert_eq!(&refused.into_inner()[..], b"early");
        }
        let (mut a, b) = a.connected(b);
        let table = b.expose(8, Access::WRITE);
        assert_eq!(a.execute(Request::write(b"now", table.remote()).id(5)).id(), 5);
        assert_eq!(a.pool.available(), BUFFERS);
    }

    #[test]
    fn each_failure_comes_back_as_it_was_injected() {
        for (failure, kind, text) in [
            (Failure::RetryExceeded, ErrorKind::TimedOut, "send: the peer did not answer"),
            (Failure::RemoteAccess, ErrorKind::PermissionDenied, "send: the peer refused the key"),
            (Failure::Fatal, ErrorKind::Other, "send: the device has failed"),
        ] {
            let (fabric, mut a, _b) = faulty_pair();
            fabric.fail_request(NonZeroU32::MIN, None, failure).unwrap();
            let error = assert_says(a.execute(Request::send(a.take())).into_buffer(), text);
            assert_eq!((error.failure(), io::Error::from(error).kind()), (Some(failure), kind));
        }
    }

    #[test]
    fn a_message_that_is_too_long_leaves_its_buffer_empty_and_its_neighbour_alone() {
        let (mut a, mut b) = pair();
        let [small, neighbour] =
            b.pd.allocate(8).unwrap().into_buffers(4).collect::<Vec<_>>().try_into().unwrap();
        b.qp.receive(0, small).unwrap();
        assert_eq!(
            a.execute(Request::send(b"eight!!!")).failure(),
            Some(Failure::RemoteInvalidRequest)
        );
        let mut got = b.next();
        assert_eq!(
            (got.failure(), got.operation()),
            (Some(Failure::LocalLength), Operation::Receive)
        );
        assert_eq!((got.take_buffer().unwrap().len(), &neighbour[..]), (0, &[0; 4][..]));
    }
}
