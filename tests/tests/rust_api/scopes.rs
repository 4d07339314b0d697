//! Borrowed memory.

use std::panic::{self, AssertUnwindSafe};
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::thread;
use std::time::Duration;

use libibverbs_rs::*;

use crate::rig::*;

#[test]
fn a_scope_outlasts_a_slow_peer() {
    let (mut a, mut b) = pair();
    let (mut inbox, has_sent) = ([0; 4], AtomicBool::new(false));
    thread::scope(|threads| {
        threads.spawn(|| {
            thread::sleep(Duration::from_millis(50));
            has_sent.store(true, SeqCst);
            b.execute(Request::send(b"late")).check().unwrap();
        });
        let lend = a.cq.scope(|scope| {
            let into = scope.register_mut(&a.pd, &mut inbox)?;
            Ok(scope.receive(&mut a.qp, 0, into)?)
        });
        assert!(lend.is_ok() && has_sent.load(SeqCst));
    });
    assert_eq!(&inbox, b"late");
}

#[test]
fn pieces_are_gathered_and_scattered() {
    let [context] = contexts();
    let End { mut qp, mut cq, pd, .. } = End::<Rc>::new(&context);
    qp.connect(&qp.endpoint()).unwrap();
    let (body, mut inbox) = (pd.register(*b"..body").unwrap(), pd.allocate(12).unwrap());
    let lengths = cq.scope(|scope| {
        let (front, rest) = inbox.slice_mut(..).split_at(2);
        scope.receive(&mut qp, 1, [front, rest.split_at(2).1])?;
        let head = scope.register(&pd, b"head")?;
        scope.post(
            &mut qp,
            Request::send([head, body.slice(..0), body.slice(2..)]).id(2).unsignalled(),
        )?;
        let mut both =
            [scope.wait()?, scope.wait()?].map(|done| done.map(|it| (it.id(), it.length())));
        both.sort();
        assert!(scope.wait()?.is_none());
        Ok(both)
    });
    assert_eq!(lengths.unwrap(), [Some((1, 8)), Some((2, 8))]);
    assert_eq!(&inbox[..], b"he\0\0adbody\0\0");
}

#[test]
fn a_list_may_have_any_length_that_the_qp_takes() {
    let [context] = contexts();
    let End { mut qp, mut cq, pd, .. } = End::<Rc>::with(&context, |it| it.pieces(3));
    qp.connect(&qp.endpoint()).unwrap();
    let (text, mut inbox) = (pd.register(*b"abcdefgh").unwrap(), pd.allocate(6).unwrap());
    let lend = cq.scope(|scope| {
        let pairs =
            |count| Vec::from_iter((0..count).rev().map(|at| text.slice(2 * at..2 * at + 2)));
        assert_says(
            scope.post(&mut qp, Request::send(&pairs(4).repeat(20)[..])).map_err(Error::from),
            "SGE",
        );
        let (front, rest) = inbox.slice_mut(..).split_at(1);
        scope.receive(&mut qp, 1, vec![rest, front])?;
        Ok(scope.post(&mut qp, Request::send(pairs(3)))?)
    });
    lend.unwrap();
    assert_eq!(&inbox[..], b"befcda");
}

#[test]
fn the_callers_own_error_cancels_what_is_outstanding() {
    let ((mut a, _b), mut inbox) = (pair(), [0; 4]);
    let lend: Result<(), Box<dyn std::error::Error>> = a.cq.try_scope(|scope| {
        let into = scope.register_mut(&a.pd, &mut inbox)?;
        scope.receive(&mut a.qp, 0, into).map_err(Error::from)?;
        Err(std::fmt::Error.into())
    });
    assert!(lend.unwrap_err().is::<std::fmt::Error>());
    assert_eq!(a.qp.state().unwrap(), QpState::Error);
}

#[test]
fn other_completions_are_kept_in_order() {
    let (mut a, b) = pair();
    let (table, mut into) = (b.expose(8, everything()), a.pd.allocate(8).unwrap());
    let write = |id| Request::write(b"eight!!!", table.remote()).id(id);
    a.qp.post(write(1)).unwrap();
    a.qp.post(write(2).unsignalled()).unwrap();
    let lend = a.cq.scope(|scope| {
        scope.post(&mut a.qp, Request::read(into.slice_mut(..), table.remote()))?;
        Ok(a.qp.post(write(3))?)
    });
    lend.unwrap();
    assert_eq!(&into[..], b"eight!!!");
    assert_eq!([(); 3].map(|()| a.next().id()), [1, 2, 3]);
}

#[test]
fn a_request_that_fails_fails_the_scope() {
    let (mut a, b) = pair();
    let (closed, data) = (b.expose(8, Access::READ), a.pd.allocate(8).unwrap());
    let lend = a.cq.scope(|scope| {
        (0..3).try_for_each(|_| {
            scope.post(&mut a.qp, Request::write(data.slice(..), closed.remote()))
        })?;
        Ok(())
    });
    assert_says(lend, "RDMA write: the peer refused the key");
    assert!(a.cq.poll().unwrap().is_none());
}

#[rstest::rstest]
fn a_body_that_gives_up_takes_its_memory_back(#[values(false, true)] panics: bool) {
    let (mut a, _b) = pair();
    let mut inbox = a.pd.allocate(8).unwrap();
    let outcome = panic::catch_unwind(AssertUnwindSafe(|| {
        a.cq.scope(|scope| {
            scope.receive(&mut a.qp, 0, inbox.slice_mut(..))?;
            assert_says(scope.wait_timeout(Duration::from_millis(1)), "outstanding after");
            assert!(!panics, "with a receive posted");
            a.pd.allocate(0).map(drop)
        })
    }));
    assert_eq!(outcome.map(|result| result.is_err()).ok(), (!panics).then_some(true));
    assert_eq!(a.qp.state().unwrap(), QpState::Error);
    assert!(a.cq.poll().unwrap().is_none() && a.cq.scope(|_| Ok(())).is_ok());
}

#[test]
fn a_body_can_cancel_and_spares_the_qps_that_have_finished() {
    let (mut a, b) = pair();
    let (table, mut inbox) = (b.expose(8, Access::WRITE), a.pd.allocate(8).unwrap());
    let mut silent = a.pd.create_qp::<Rc>(&a.cq).unwrap();
    let lend = a.cq.scope(|scope| {
        scope.receive(&mut silent, 0, inbox.slice_mut(..))?;
        scope.post(&mut a.qp, Request::write(b"x", table.remote()))?;
        scope.wait()?.unwrap().check()?;
        scope.cancel();
        Ok("gave up")
    });
    assert_eq!(lend.unwrap(), "gave up");
    assert_eq!(
        [&silent, &a.qp].map(|qp| qp.state().unwrap()),
        [QpState::Error, QpState::ReadyToSend]
    );
}

#[test]
fn a_receive_on_a_qp_that_has_failed_ends() {
    let (mut a, _b) = pair();
    let mut inbox = a.pd.allocate(8).unwrap();
    a.qp.shutdown().unwrap();
    thread::sleep(Duration::from_millis(20));
    assert_says(
        a.cq.scope(|scope| Ok(scope.receive(&mut a.qp, 0, inbox.slice_mut(..))?)),
        "flushed",
    );
}

/// The CQ frees a dead QP's buffers when it is polled empty, which here happens in the clean-up.
#[test]
fn a_panic_while_a_scope_is_cancelled_does_not_end_a_later_one_early() {
    struct Bomb([u8; 8]);

    impl AsMut<[u8]> for Bomb {
        fn as_mut(&mut self) -> &mut [u8] {
            &mut self.0
        }
    }

    impl Drop for Bomb {
        fn drop(&mut self) {
            panic!("in the drop of registered memory");
        }
    }

    let (mut a, mut b) = pair();
    let [mut dead, mut cancelled] = [(); 2].map(|()| a.pd.create_qp::<Rc>(&a.cq).unwrap());
    let mut inbox = a.pd.allocate(4).unwrap();
    dead.receive(0, a.pd.register(Bomb([0; 8])).unwrap().into_buffers(8).next().unwrap()).unwrap();
    drop(dead);
    // With one completion in hand, the next poll is the one that frees the memory.
    let mut other = a.pd.create_qp::<Rc>(&a.cq).unwrap();
    other.receive(0, a.take()).unwrap();
    a.cq.arm().and_then(|()| other.shutdown()).unwrap();
    assert!(is_readable_within(&a.cq, 20_000));
    assert_eq!(a.next().failure(), Some(Failure::Flushed));
    let outcome = panic::catch_unwind(AssertUnwindSafe(|| {
        a.cq.scope(|scope| {
            scope.receive(&mut cancelled, 0, inbox.slice_mut(..))?;
            a.pd.allocate(0)
        })
    }));
    assert!(outcome.is_err() && cancelled.state().unwrap() == QpState::Reset);

    let lend = a.cq.scope(|scope| {
        scope.receive(&mut a.qp, 0, inbox.slice_mut(..))?;
        assert_says(scope.wait_timeout(Duration::from_millis(20)), "outstanding after");
        b.execute(Request::send(b"ours")).check()
    });
    assert!(lend.is_ok() && inbox[..] == *b"ours");
}

#[test]
fn a_qp_that_is_dropped_in_a_scope_lasts_until_its_end() {
    let (End { mut qp, mut cq, pd, .. }, mut b) = pair();
    let mut inbox = pd.allocate(4).unwrap();
    let lend = cq.scope(|scope| {
        scope.receive(&mut qp, 0, inbox.slice_mut(..))?;
        drop(qp);
        b.execute(Request::send(b"kept")).check()
    });
    lend.unwrap();
    assert_eq!(&inbox[..], b"kept");
}

#[test]
fn a_request_that_would_complete_elsewhere_is_refused() {
    let (mut a, mut b) = pair();
    let mut memory = b.pd.allocate(8).unwrap();
    let lend = a.cq.scope(|scope| {
        let (front, back) = memory.slice_mut(..).split_at(4);
        let (front, middle) = front.split_at(2);
        assert_says(scope.post(&mut b.qp, Request::send(front)), "not complete on the scope's CQ");
        assert_says(scope.receive(&mut b.qp, 0, middle), "scope's CQ");
        assert_says(scope.receive(&mut a.qp, 0, back), "another protection domain");
        Ok(())
    });
    assert!(lend.is_ok() && a.qp.state().unwrap() == QpState::ReadyToSend);
}

#[test]
fn a_batch_that_does_not_fit_is_posted_as_there_is_room() {
    let (mut a, b) = pair();
    let theirs = b.pd.register_shared(Vec::from_iter(0..200u8), Access::READ).unwrap();
    let mut ours = a.pd.allocate(200).unwrap();
    let lend = a.cq.scope(|scope| {
        let (mut rest, mut reads) = (ours.slice_mut(..), Vec::new());
        for at in (0..200).step_by(4) {
            let piece;
            (piece, rest) = rest.split_at(4);
            reads.push(Request::read(piece, theirs.part(at..).remote().unwrap()));
        }
        while let Err(error) = scope.post_all(&mut a.qp, &mut reads) {
            assert_eq!(error.kind(), std::io::ErrorKind::WouldBlock);
            assert_eq!(scope.outstanding(), DEPTH as usize);
            scope.wait()?.unwrap().check()?;
        }
        Ok(())
    });
    lend.unwrap();
    assert_eq!(ours[..], theirs[..]);
}

#[test]
fn a_queue_that_was_full_before_the_scope_gets_room() {
    let (mut a, b) = pair();
    let target = b.expose(8, Access::WRITE);
    let write = || Request::write(b"written", target.remote());
    (0..DEPTH).for_each(|_| a.qp.post(write()).unwrap());
    let lend = a.cq.scope(|scope| {
        let mut batch = vec![write()];
        ibvrs_tests::eventually("there is room", || scope.post_all(&mut a.qp, &mut batch).ok());
        Ok(())
    });
    lend.unwrap();
    (0..DEPTH).for_each(|_| a.next().check().unwrap());
}

mod shm {
    use super::*;

    #[test]
    fn a_scope_whose_cq_overruns_resets_the_qp() {
        let [context] = contexts();
        let (pd, mut cq) = (
            context.create_pd().unwrap(),
            context.create_cq(CqOptions::new(1).overcommit()).unwrap(),
        );
        let (mut qp, mut inbox) = (pd.create_qp::<Rc>(&cq).unwrap(), pd.allocate(8).unwrap());
        qp.connect(&qp.endpoint()).unwrap();
        let table = pd.allocate(8).unwrap().expose(Access::WRITE).unwrap();
        let lend = cq.scope(|scope| {
            scope.receive(&mut qp, 0, inbox.slice_mut(..))?;
            Ok((0..4)
                .try_for_each(|_| scope.post(&mut qp, Request::write(b"x", table.remote())))?)
        });
        assert_says(lend, "the CQ has overrun");
        assert_eq!(qp.state().unwrap(), QpState::Reset);
    }

    #[rstest::rstest]
    fn a_scope_ends_when_its_device_is_removed(#[values(false, true)] gives_up: bool) {
        let (fabric, mut a, _b) = faulty_pair();
        let mut inbox = a.pd.allocate(8).unwrap();
        let lend = a.cq.scope(|scope| {
            scope.receive(&mut a.qp, 0, inbox.slice_mut(..))?;
            fabric.remove_device()?;
            if gives_up { a.pd.buffer(8).map(drop) } else { Ok(()) }
        });
        assert_says(lend, if gives_up { "has been removed" } else { "flushed" });
    }
}
