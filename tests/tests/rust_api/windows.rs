//! Windows, and the keys that must end with them and with their regions.

use std::sync::Arc;

use libibverbs_rs::*;
use rstest::rstest;

use crate::rig::*;

/// Whether another peer of the PD can write with this key.
fn lets_in(pd: &ProtectionDomain, remote: Remote) -> bool {
    let cq = pd.context().create_cq(32).unwrap();
    let qp = pd.create_qp::<Rc>(&cq).unwrap();
    peer_of(&qp, pd.context()).execute(Request::write(b"in", remote)).failure().is_none()
}

#[rstest]
fn a_window_is_open_until_it_is_closed(#[values("unbind", "peer", "drop")] by: &str) {
    let (mut a, mut b) = pair();
    let (table, mut window) = (b.expose(16, Access::NONE), b.qp.create_window().unwrap());
    assert_says(b.qp.unbind(0, &mut window), "it is not bound");
    assert_says(a.qp.bind(0, &mut window, &table, .., Access::WRITE), "another QP");
    assert_says(b.qp.bind(0, &mut window, &table, 4..4, Access::WRITE), "the range is empty");
    let earlier = b.qp.bind(1, &mut window, &table, .., Access::READ).unwrap();
    b.qp.unbind(2, &mut window).unwrap();
    let remote = b.qp.bind(3, &mut window, &table, 8..12, Access::WRITE).unwrap();
    for expected in [(1, Operation::Bind), (2, Operation::Unbind), (3, Operation::Bind)] {
        let done = b.next();
        assert_eq!(((done.id(), done.operation()), done.failure()), (expected, None));
    }
    assert_ne!(earlier.key(), remote.key());
    a.execute(Request::write(b"good", remote)).check().unwrap();
    let table = assert_says(table.revoke(), "a window is bound").into_inner();

    let mut window = Some(window).filter(|_| by != "drop");
    if by == "unbind" {
        b.qp.unbind(0, window.as_mut().unwrap()).unwrap();
        b.next().check().unwrap();
    } else if by == "peer" {
        b.qp.receive(0, b.take()).unwrap();
        a.execute(Request::send(b"done").unbinding(remote)).check().unwrap();
        // rxe's C provider passes the kernel's own flag on, which is another.
        let is_told = !b.pd.context().device().is_hosted();
        assert_eq!(b.next().unbound_key(), is_told.then_some(remote.key()));
    }
    assert_eq!(a.execute(Request::write(b"late", remote)).failure(), Some(Failure::RemoteAccess));
    drop(window);
    assert_eq!(&table.revoke().unwrap()[..], b"\0\0\0\0\0\0\0\0good\0\0\0\0");
}

#[rstest]
fn a_dropped_regions_key_ends_while_its_window_is_bound(#[values(false, true)] polls: bool) {
    let ((mut a, mut b), sign) = (pair(), Arc::new(()));
    let table = watched(&b.pd, &sign).expose(Access::WRITE).unwrap();
    let (mut window, own) = (b.qp.create_window().unwrap(), table.remote());
    let part = b.qp.bind(0, &mut window, &table, ..8, Access::WRITE).unwrap();
    if polls {
        b.next().check().unwrap();
    }
    let table = assert_says(table.revoke(), "a window is bound").into_inner();
    assert!(lets_in(&b.pd, own));
    drop(table);
    assert!(!lets_in(&b.pd, own));

    if !polls {
        b.next().check().unwrap();
    }
    a.execute(Request::write(b"kept", part)).check().unwrap();
    assert_eq!(Arc::strong_count(&sign), 2);
    drop(window);
    assert_eq!(Arc::strong_count(&sign), 1);
}

#[test]
fn a_window_lets_go_of_each_region_that_it_has_left() {
    let (_a, mut b) = pair();
    let [first, second] = [Access::READ, Access::NONE].map(|access| b.expose(8, access));
    let mut window = b.qp.create_window().unwrap();
    for table in [&first, &second] {
        b.qp.bind(0, &mut window, table, .., Access::WRITE).unwrap();
        b.qp.unbind(0, &mut window).unwrap();
    }
    for table in [first, second] {
        b.next().check().unwrap();
        let table = assert_says(table.revoke(), "has not been polled").into_inner();
        b.next().check().unwrap();
        table.revoke().unwrap();
    }
}

/// rxe flushes no request that is posted after an error.
mod shm {
    use super::*;

    #[rstest]
    fn a_request_that_fails_leaves_no_key_and_leaks_nothing(
        #[values("unbind", "bind")] failing: &str,
        #[values(Access::NONE, Access::WRITE)] access: Access,
    ) {
        let ((_a, mut b), sign) = (pair(), Arc::new(()));
        let [table, other] = [(); 2].map(|()| watched(&b.pd, &sign).expose(access).unwrap());
        let mut window = b.qp.create_window().unwrap();
        let keys = [table.remote(), b.qp.bind(0, &mut window, &table, .., Access::WRITE).unwrap()];
        b.next().check().unwrap();
        if failing == "unbind" {
            b.qp.shutdown().and_then(|()| b.qp.unbind(0, &mut window)).unwrap();
        } else {
            b.qp.bind(0, &mut window, &other, .., Access::WRITE).unwrap();
        }
        assert!(b.next().failure().is_some());

        drop((table, other));
        drop(window);
        assert_eq!(
            (Arc::strong_count(&sign), keys.map(|key| lets_in(&b.pd, key))),
            (1, [false; 2])
        );
    }

    #[test]
    fn a_bind_that_outlives_its_window_opens_nothing() {
        let ((mut a, mut b), sign) = (pair(), Arc::new(()));
        let table = watched(&b.pd, &sign).expose(Access::WRITE).unwrap();
        let (mut window, own) = (b.qp.create_window().unwrap(), table.remote());
        // The peer has no receive, so the bind waits behind this.
        b.qp.post(Request::send(b"first")).unwrap();
        b.qp.bind(0, &mut window, &table, .., Access::WRITE).unwrap();
        drop((window, table));
        let _successor = b.qp.create_window().unwrap();
        assert!(!lets_in(&b.pd, own));

        a.qp.receive(0, a.take()).unwrap();
        assert_eq!([(); 2].map(|()| b.next().failure()), [None, Some(Failure::WindowBind)]);
        assert_eq!(Arc::strong_count(&sign), 1);
    }

    #[test]
    fn a_bind_that_is_refused_holds_nothing() {
        let [mut end] = contexts().map(|context| End::<Rc>::new(&context));
        let (table, mut window) = (end.expose(8, Access::READ), end.qp.create_window().unwrap());
        assert_says(end.qp.bind(0, &mut window, &table, .., Access::READ), "IBV_QPS_INIT");
        assert_says(end.qp.unbind(0, &mut window), "it is not bound");
        table.revoke().unwrap();
    }
}
