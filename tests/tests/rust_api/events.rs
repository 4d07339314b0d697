//! The events of queues.

use std::collections::BTreeSet;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::thread;

use libibverbs_rs::*;

use crate::rig::*;

/// Each round overruns a CQ, which raises an event on the device and one on the channel.
#[test]
fn events_are_read_while_another_thread_drops_their_queues() {
    let [context] = contexts();
    let (pd, channel) = (context.create_pd().unwrap(), context.create_channel().unwrap());
    let (done, mut made) = (AtomicBool::new(false), BTreeSet::new());
    let seen = thread::scope(|threads| {
        let reader = threads.spawn(|| {
            let mut seen = Vec::new();
            while !done.load(SeqCst) {
                seen.extend(context.try_next_event().unwrap().and_then(Event::queue));
                seen.extend(channel.try_next_event().unwrap());
                thread::yield_now();
            }
            seen
        });
        for round in 0..60 {
            let mut cq =
                context.create_cq(CqOptions::new(1).overcommit().channel(&channel)).unwrap();
            let mut qp = pd.create_qp::<Rc>(&cq).unwrap();
            made.extend([cq.id(), qp.id()]);
            (0..DEPTH).for_each(|_| qp.receive(0, pd.buffer(8).unwrap()).unwrap());
            cq.arm().and_then(|()| qp.shutdown()).unwrap();
            thread::sleep(std::time::Duration::from_micros(round * round));
        }
        done.store(true, SeqCst);
        reader.join().unwrap()
    });
    assert!(!seen.is_empty() && seen.iter().all(|id| made.contains(id)), "{seen:?}");
    assert_eq!(
        (context.try_next_event().unwrap(), channel.try_next_event().unwrap()),
        (None, None)
    );
}

mod shm {
    use super::*;

    #[test]
    fn a_qp_is_named_by_its_events() {
        let (fabric, mut a, b) = faulty_pair();
        let closed = b.expose(8, Access::READ);
        assert!(a.execute(Request::write(b"x", closed.remote())).failure().is_some());
        assert_eq!(b.pd.context().next_event().unwrap(), Event::QpAccessError(b.qp.id()));

        let srq = a.pd.create_srq::<Rc>(1).unwrap();
        let qp = a.pd.qp_builder(&a.cq).srq(&srq).build().unwrap();
        fabric.fail_qp(qp.number()).unwrap();
        let mut events = [(); 2].map(|()| a.pd.context().next_event().unwrap());
        events.sort_by_key(|event| matches!(event, Event::LastReceiveReached(_)));
        assert_eq!(events, [Event::QpFatal(qp.id()), Event::LastReceiveReached(qp.id())]);
    }
}
