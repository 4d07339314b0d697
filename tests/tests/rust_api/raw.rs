//! Raw posts, beside safe ones.

use std::io::ErrorKind;
use std::time::Instant;

use libibverbs_rs::raw::Sge;
use libibverbs_rs::*;

use crate::rig::*;

#[test]
fn raw_and_safe_requests_share_a_queue() {
    let (mut a, mut b) = pair();
    let (mut memory, text) = ([0; 8], a.holding(b"raw!"));
    // SAFETY: `text` and `memory` are left alone until their requests have completed.
    unsafe {
        let region = b.pd.register_raw(memory.as_mut_slice().into(), Access::WRITE).unwrap();
        let (data, front) = ([Sge::from(text.slice(..))], region.remote().get(..4).unwrap());
        b.qp.receive_raw(1, &[region.sge(4..)]).unwrap();
        a.qp.post(Request::write(b"safe", front).id(2).unsignalled()).unwrap();
        a.qp.post_raw(&Request::send(&data[..]).id(3)).unwrap();
        a.qp.post(Request::write(b"", front).id(4)).unwrap();
        assert_eq!([(); 3].map(|()| a.next().id()), [2, 3, 4]);
        let got = b.next();
        assert_eq!((got.id(), got.operation(), got.length()), (1, Operation::Receive, 4));
        assert_says(got.into_buffer(), "has no buffer");
    }
    assert_eq!(&memory, b"saferaw!");
}

/// Posts a raw write of nothing.
fn post_empty(end: &mut End, to: Remote, id: u64, is_signalled: bool) -> Result<()> {
    let write = Request::write(&[] as &[Sge], to).id(id);
    // SAFETY: it names no memory.
    unsafe { end.qp.post_raw(&if is_signalled { write } else { write.unsignalled() }) }
}

/// Polls until the queue takes the request. No completion may come of that.
#[track_caller]
fn insist(end: &mut End, post: impl Fn(&mut End) -> Result<()>) {
    let start = Instant::now();
    while let Err(full) = post(end) {
        assert!(full.kind() == ErrorKind::WouldBlock && start.elapsed() < PATIENCE, "{full}");
        assert!(end.cq.poll().unwrap().is_none());
    }
}

#[test]
fn a_batch_says_how_many_were_posted() {
    let (mut a, b) = pair();
    let table = b.expose(8, Access::WRITE);
    let write = |back| Request::write(&[] as &[Sge], table.remote()).id(u64::MAX - back);
    // SAFETY: the requests name no memory.
    let refused = unsafe { a.qp.post_all_raw(&Vec::from_iter((0..20).map(write))) };
    assert_eq!(assert_says(refused, "the queue is full").into_inner(), DEPTH as usize);
    (0..DEPTH.into()).for_each(|back: u64| assert_eq!(a.next().id(), u64::MAX - back));
}

/// The depths are no powers of two, so a device grants more.
#[test]
fn raw_requests_take_no_more_of_a_cq_than_their_queues_depth() {
    let [a, b] = contexts().map(|it| End::<Rc>::with(&it, |qp| qp.send_depth(17).receive_depth(5)));
    let (mut a, b) = a.connected(b);
    let (table, mut srq) = (b.expose(8, Access::WRITE), a.pd.create_srq::<Rc>(3).unwrap());
    let count = |post: &mut dyn FnMut() -> Result<()>| {
        let (taken, full) = (0..999).find_map(|taken| Some((taken, post().err()?))).unwrap();
        assert_eq!(full.kind(), ErrorKind::WouldBlock);
        taken
    };
    assert_eq!(count(&mut || post_empty(&mut a, table.remote(), 0, true)), 17);
    // SAFETY: the receives name no memory.
    unsafe {
        assert_eq!(count(&mut || a.qp.receive_raw(0, &[])), 5);
        assert_eq!(count(&mut || srq.receive_raw(0, &[])), 3);
    }
    assert_says(a.qp.post(Request::write(b"", table.remote())), "all its 17 entries");
    a.next().check().unwrap();
    assert_eq!(count(&mut || post_empty(&mut a, table.remote(), 0, true)), 1);
}

#[test]
fn an_unsignalled_buffer_comes_back_behind_raw_requests() {
    let (mut a, b) = pair();
    let table = b.expose(CAPACITY as usize, Access::WRITE);
    let owned = |a: &mut End| {
        a.qp.post(Request::write(a.take(), table.remote()).id(1).unsignalled()).unwrap();
    };
    owned(&mut a);
    post_empty(&mut a, table.remote(), 2, true).unwrap();
    assert_eq!([(); 2].map(|()| a.next().id()), [1, 2]);

    owned(&mut a);
    (1..DEPTH).for_each(|_| post_empty(&mut a, table.remote(), 3, false).unwrap());
    assert_eq!(a.next().id(), 1);
    insist(&mut a, |a| Ok(a.qp.post(Request::write(b"last", table.remote()).id(4))?));
    assert_eq!((a.next().id(), a.pool.available()), (4, BUFFERS));
}

#[test]
fn an_unsignalled_raw_request_comes_back_only_if_it_fails() {
    let (mut a, b) = pair();
    let (open, closed) = (b.expose(8, Access::WRITE), b.expose(8, Access::READ));
    for id in 0..5 * u64::from(DEPTH) {
        insist(&mut a, |a| post_empty(a, open.remote(), id, false));
    }
    let source = a.holding(b"data");
    let pieces = [Sge::from(source.slice(..))];
    let write = Request::write(&pieces[..], closed.remote()).id(99).unsignalled();
    // SAFETY: `source` is left alone until the request has failed.
    insist(&mut a, |a| unsafe { a.qp.post_raw(&write) });
    let failed = a.next();
    assert_eq!(
        (failed.id(), failed.operation(), failed.failure()),
        (99, Operation::Unknown, Some(Failure::RemoteAccess))
    );
}

#[test]
fn read_only_memory_is_a_source_and_no_more() {
    static TEXT: [u8; 200] = [b'r'; 200];
    let (mut a, mut b) = pair();
    // SAFETY: the memory is there for ever, and no registration that could write it succeeds.
    let register = |access| unsafe { a.pd.register_raw(TEXT.as_slice().into(), access) };
    for access in [Access::WRITE, Access::READ | Access::ATOMIC] {
        assert_eq!(register(access).unwrap_err().errno(), nix::libc::EFAULT);
    }
    let (local, exposed) = (register(Access::NONE).unwrap(), register(Access::READ).unwrap());
    let read = b.execute(Request::read(b.holding(&[0; 200]), exposed.remote()));
    assert_eq!(read.into_buffer().unwrap()[..], TEXT);

    b.qp.receive(0, b.take()).unwrap();
    // SAFETY: the region outlives the request, and nothing writes it.
    unsafe { a.qp.post_raw(&Request::send(&[local.sge(..)][..])) }.unwrap();
    a.next().check().unwrap();
    assert_eq!(b.next().into_buffer().unwrap()[..], TEXT);
}
