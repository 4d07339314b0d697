//! Forgetting, dropping and panicking with requests in flight.

use std::any::Any;
use std::mem;
use std::panic::{self, AssertUnwindSafe};
use std::sync::Arc;

use libibverbs_rs::*;

use crate::rig::*;

/// An end that soon gives up on a peer that is gone.
fn hasty(context: &Context) -> End {
    let path = PathOptions::new().retries(1).timeout(std::time::Duration::from_millis(250));
    End::with(context, |builder| builder.path(path))
}

#[test]
fn a_forgotten_qp_keeps_its_buffers_and_goes_on_working() {
    let (mut a, End { mut qp, mut cq, pool, pd }) = pair();
    let sign = Arc::new(());
    watched(&pd, &sign).into_buffers(32).for_each(|buffer| qp.receive(0, buffer).unwrap());
    mem::forget(qp);
    drop((pool, pd));

    a.execute(Request::send(b"still there")).check().unwrap();
    assert_eq!(&next(&mut cq).into_buffer().unwrap()[..], b"still there");
    drop(cq);
    a.execute(Request::send(b"and now")).check().unwrap();
    assert_eq!(Arc::strong_count(&sign), 2);
}

#[test]
fn a_qp_that_is_dropped_mid_flight_returns_its_buffers_to_their_pool() {
    let (End { mut qp, mut cq, pool, .. }, b) = pair();
    let table = b.expose(CAPACITY as usize, Access::WRITE);
    for _ in 0..5 {
        qp.post(Request::write(pool.take().unwrap(), table.remote())).unwrap();
        qp.receive(0, pool.take().unwrap()).unwrap();
    }
    // The peer has no receive, so these wait.
    (0..5).for_each(|_| qp.post(Request::send(pool.take().unwrap()).unsignalled()).unwrap());
    drop(qp);
    while let Some(left) = cq.poll().unwrap() {
        assert_eq!(left.buffer().map(Buffer::capacity), Some(CAPACITY as usize));
    }
    assert_eq!(pool.available(), BUFFERS);
}

#[test]
fn a_dropped_cq_gives_up_the_buffers_of_its_completions() {
    let (End { mut qp, cq, pool, .. }, mut b) = pair();
    (0..3).for_each(|_| qp.receive(0, pool.take().unwrap()).unwrap());
    b.execute(Request::send(b"before")).check().unwrap();
    drop(cq);
    assert_eq!(pool.available(), BUFFERS - 2);
    b.execute(Request::send(b"after")).check().unwrap();
    drop(qp);
    assert_eq!(pool.available(), BUFFERS);
}

#[rstest::rstest]
fn a_qp_ends_with_the_last_of_its_halves(#[values(false, true)] sends_first: bool) {
    let [ours, theirs] = contexts();
    let (End { mut qp, mut cq, pool, .. }, mut b) = End::<Rc>::new(&ours).connected(hasty(&theirs));
    let mut receives = qp.split_receives().unwrap();
    (0..2).for_each(|_| receives.receive(0, pool.take().unwrap()).unwrap());
    let mut halves: Vec<Box<dyn Any>> = vec![Box::new(qp), Box::new(receives)];
    halves.remove(usize::from(!sends_first));
    b.execute(Request::send(b"half")).check().unwrap();
    assert_eq!(&next(&mut cq).into_buffer().unwrap()[..], b"half");
    drop(halves);
    assert_eq!(b.execute(Request::send(b"none")).failure(), Some(Failure::RetryExceeded));
    while cq.poll().unwrap().is_some() {}
    assert_eq!(pool.available(), BUFFERS);
}

#[test]
fn a_shutdown_brings_every_buffer_back() {
    let (mut a, _b) = pair();
    for id in 0..5 {
        a.qp.receive(id, a.take()).unwrap();
        a.qp.post(Request::send(a.take()).id(5 + id).unsignalled()).unwrap();
    }
    a.qp.shutdown().unwrap();
    let mut flushed: Vec<_> = (0..10).map(|_| a.next()).collect();
    flushed.sort_by_key(Completion::id);
    for (id, done) in (0..).zip(flushed) {
        let operation = if id < 5 { Operation::Receive } else { Operation::Send };
        assert_eq!(
            (done.id(), done.operation(), done.failure()),
            (id, operation, Some(Failure::Flushed))
        );
        assert!(done.buffer().is_some());
    }
    assert_eq!(a.pool.available(), BUFFERS);
}

#[test]
fn a_panic_frees_memory_only_once_the_peer_is_shut_out() {
    let [context, other] = contexts();
    let (sign, mut peer) = (Arc::new(()), None);
    let outcome = panic::catch_unwind(AssertUnwindSafe(|| {
        let (mut end, other) = End::<Rc>::new(&context).connected(hasty(&other));
        peer = Some(other);
        watched(&end.pd, &sign).into_buffers(32).for_each(|it| end.qp.receive(0, it).unwrap());
        panic!("with receives posted");
    }));
    assert!(outcome.is_err() && Arc::strong_count(&sign) == 1);
    assert_eq!(
        peer.unwrap().execute(Request::send(b"late")).failure(),
        Some(Failure::RetryExceeded)
    );
}

/// One of everything, with requests in flight and completions that nobody has polled.
fn busy_objects(context: Context, sign: &Arc<()>) -> Vec<Box<dyn Any>> {
    let (pd, channel) = (context.create_pd().unwrap(), context.create_channel().unwrap());
    let mut cq = context.create_cq(CqOptions::new(64).channel(&channel)).unwrap();
    let pool: Pool = watched(&pd, sign).into_buffers(8).collect();
    let (mut srq, table) =
        (pd.create_srq::<Rc>(4).unwrap(), watched(&pd, sign).expose(Access::NONE).unwrap());
    let (mut qp, mut ud) =
        (pd.qp_builder(&cq).srq(&srq).build().unwrap(), pd.create_qp::<Ud>(&cq).unwrap());
    qp.connect(&qp.endpoint()).unwrap();
    let (mut window, to) = (qp.create_window().unwrap(), ud.destination(&ud.endpoint()).unwrap());
    qp.bind(0, &mut window, &table, .., Access::READ).unwrap();
    next(&mut cq).check().unwrap();

    cq.arm().unwrap();
    (0..3).for_each(|_| srq.receive(0, pool.take().unwrap()).unwrap());
    qp.post(Request::send(pool.take().unwrap())).unwrap();
    ud.post(Request::send_to(pool.take().unwrap(), &to).unsignalled()).unwrap();
    let (mut receives, loose) = (ud.split_receives().unwrap(), pool.take());
    receives.receive(0, watched(&pd, sign).into_buffers(64).next().unwrap()).unwrap();
    macro_rules! boxed {
        ($($object:ident),*) => { vec![$(Box::new($object)),*] };
    }
    boxed![context, pd, channel, cq, pool, srq, table, qp, ud, window, to, receives, loose]
}

#[test]
fn objects_are_dropped_in_any_order_and_all_memory_is_freed() {
    let (mut random, [context]) = (fastrand::Rng::with_seed(8), contexts());
    for _ in 0..25 {
        let sign = Arc::new(());
        let mut objects = busy_objects(context.clone(), &sign);
        random.shuffle(&mut objects);
        while let Some(object) = objects.pop() {
            drop(object);
            let cq = objects.iter_mut().find_map(|it| it.downcast_mut::<CompletionQueue>());
            if let Some(cq) = cq.filter(|_| random.bool()) {
                drop(cq.poll().unwrap());
            }
        }
        assert_eq!(Arc::strong_count(&sign), 1);
    }
}

mod shm {
    use libibverbs_rs::shm::Fabric;

    use super::*;

    #[test]
    fn a_private_fabric_ends_with_its_last_object() {
        let fabric = Fabric::private().unwrap();
        let (path, mut objects) =
            (fabric.path().to_owned(), busy_objects(fabric.open().unwrap(), &Arc::new(())));
        assert_ne!(Fabric::private().unwrap().path(), path);
        drop(fabric);
        while !objects.is_empty() {
            assert!(path.exists());
            objects.remove(0);
        }
        assert!(!path.exists());
    }

    #[test]
    fn after_a_removal_requests_are_flushed_and_everything_is_freed() {
        let (fabric, mut a, b) = faulty_pair();
        let sign = Arc::new(());
        watched(&a.pd, &sign).into_buffers(32).for_each(|it| a.qp.receive(0, it).unwrap());
        fabric.remove_device().unwrap();
        await_event(a.pd.context(), Event::DeviceFatal);
        assert_eq!(a.next().failure(), Some(Failure::Flushed));
        let refused = assert_says(a.pd.register(vec![1, 2, 3]), "has been removed");
        assert_eq!(refused.into_inner(), [1, 2, 3]);
        drop((a, b));
        assert_eq!(Arc::strong_count(&sign), 1);
    }
}
