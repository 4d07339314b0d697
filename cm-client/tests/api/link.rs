//! QPs of the application's own.

use std::io::ErrorKind::*;

use cm_client::{Event, Link, Route};
use libibverbs_rs::{
    Access, CompletionQueue, Failure, GidFilter, PKey, PathOptions, QpState, QueuePair, Rc, Request,
};

use crate::*;

#[track_caller]
fn event_of(link: &Link) -> Option<Event> {
    assert!(is_readable(link, PATIENCE));
    link.try_next_event().unwrap()
}

fn new_qp(context: &libibverbs_rs::Context) -> (QueuePair<Rc>, CompletionQueue) {
    let cq = context.create_cq(32).unwrap();
    (context.create_pd().unwrap().create_qp(&cq).unwrap(), cq)
}

#[test]
fn many_connections_share_a_cq_and_an_srq() {
    let fabric = Fabric::private().unwrap();
    let context = fabric.open().unwrap();
    let (pd, mut cq) = (context.create_pd().unwrap(), context.create_cq(64).unwrap());
    let mut srq = pd.create_srq::<Rc>(8).unwrap();
    (0..8).for_each(|id| srq.receive(id, pd.buffer(64).unwrap()).unwrap());
    let (listener, options) = (listen(&Options::new().context(&context)), on(&fabric));

    let connect = |n| Connection::connect_with(listener.local_addr(), &[n], &options).unwrap();
    let accept = |_| {
        assert!(is_readable(&listener, PATIENCE));
        let request = listener.next_request().unwrap();
        assert_eq!(request.context(), &context);
        let qp = pd.qp_builder::<Rc>(&cq).srq(&srq).build().unwrap();
        (request.accept_qp(&qp, &[]).unwrap(), qp)
    };
    let (clients, links) = both(|| [0, 1, 2].map(connect), || [0, 1, 2].map(accept));

    for (client, (link, qp)) in clients.into_iter().zip(links).rev() {
        assert_eq!(event_of(&link), Some(Event::Established));
        assert!(!is_readable(&link, Duration::ZERO));
        client.send(b"hello").unwrap();
        let received = cq.wait_timeout(PATIENCE).unwrap().unwrap();
        assert_eq!((received.qp_number(), received.length()), (qp.number(), 5));
        assert_eq!(link.peer_addr(), client.local_addr());
        drop(client);
        assert_eq!(event_of(&link), Some(Event::Disconnected));
    }
}

#[test]
fn disconnecting_flushes_the_qp_and_is_answered() {
    let options = private();
    let listener = listen(&options);
    let route = Route::resolve_with(listener.local_addr(), &options).unwrap();
    let (mut qp, mut cq) = new_qp(route.context());
    qp.receive(5, qp.pd().buffer(8).unwrap()).unwrap();
    let (mut link, server) = both(
        || route.connect(&qp, b"ask").unwrap(),
        || patient(listener.next_request().unwrap().accept(b"answer").unwrap()),
    );
    assert!(link.private_data().starts_with(b"answer"));
    qp.post(Request::send(b"last")).unwrap();
    cq.wait_timeout(PATIENCE).unwrap().unwrap().check().unwrap();

    link.disconnect().unwrap();
    link.disconnect().unwrap();
    let flushed = cq.wait_timeout(PATIENCE).unwrap().unwrap();
    assert_eq!((flushed.id(), flushed.failure()), (5, Some(Failure::Flushed)));
    assert_eq!([next(&server), next(&server)], [Some(b"last".to_vec()), None]);
    assert_eq!(link.next_event().unwrap(), Event::Disconnected);
    assert_fails(link.next_event(), NotConnected, "the link has ended");
}

/// A client, and the link of a QP that has accepted it.
fn accepted() -> (Connection, Link, QueuePair<Rc>) {
    let options = private();
    let listener = listen(&options);
    let (client, (link, qp)) = both(
        || Connection::connect_with(listener.local_addr(), &[], &options).unwrap(),
        || {
            let request = listener.next_request().unwrap();
            let (qp, _) = new_qp(request.context());
            (request.accept_qp(&qp, &[]).unwrap(), qp)
        },
    );
    (patient(client), link, qp)
}

#[test]
fn a_link_may_disconnect_before_it_has_seen_the_confirmation() {
    let (client, mut link, _qp) = accepted();
    link.disconnect().unwrap();
    let ends = both(|| next(&client), || link.next_event().unwrap());
    assert_eq!(ends, (None, Event::Disconnected));
}

#[test]
fn dropping_a_link_stops_its_qp() {
    let (client, link, qp) = accepted();
    assert_eq!(qp.state().unwrap(), QpState::ReadyToSend);
    drop(link);
    assert_eq!((qp.state().unwrap(), next(&client)), (QpState::Error, None));
}

#[test]
fn dropping_a_qp_ends_it_though_its_link_lives() {
    let fabric = Fabric::private().unwrap();
    let hasty = PathOptions::new().timeout(MOMENT).retries(0);
    let [ours, theirs] = linked(&fabric, [PathOptions::new(), hasty]).map(Result::unwrap);
    let ((link, qp, _cq), (mut peer_link, mut peer, mut peer_cq)) = (ours, theirs);
    let table = qp.pd().allocate(8).unwrap().expose(Access::WRITE).unwrap();
    drop(qp);
    peer.post(Request::write(b"too late", table.remote())).unwrap();
    let failure = peer_cq.wait_timeout(PATIENCE).unwrap().unwrap().failure();
    assert_eq!(
        (failure, &table.revoke().unwrap()[..]),
        (Some(Failure::RetryExceeded), &[0; 8][..])
    );

    link.disconnect().unwrap();
    while peer_link.next_event().unwrap() != Event::Disconnected {}
}

/// Connects a QP with the first options to one with the second.
fn linked(
    fabric: &Fabric,
    paths: [PathOptions; 2],
) -> [Result<(Link, QueuePair<Rc>, CompletionQueue)>; 2] {
    let context = fabric.open().unwrap();
    let [(client, client_cq), (server, server_cq)] = paths.map(|path| {
        let (pd, cq) = (context.create_pd().unwrap(), context.create_cq(32).unwrap());
        (pd.qp_builder::<Rc>(&cq).path(path).build().unwrap(), cq)
    });
    let listener = listen(&on(fabric));
    let route = Route::resolve_with(listener.local_addr(), &on(fabric)).unwrap();
    let (connected, accepted) =
        both(|| route.connect(&client, &[]), || listener.next_request()?.accept_qp(&server, &[]));
    [connected.map(|it| (it, client, client_cq)), accepted.map(|it| (it, server, server_cq))]
}

#[test]
fn each_end_has_its_own_path_options() {
    let path = PathOptions::new().port(1).partition(PKey::DEFAULT).gid(GidFilter::new());
    for impatient in 0..2 {
        let mut paths = [path.clone(), path.clone()];
        paths[impatient] = path.clone().rnr_retries(1);
        let mut ends = linked(&Fabric::private().unwrap(), paths).map(Result::unwrap);
        let (_, qp, cq) = &mut ends[impatient];
        qp.post(Request::send(b"finds no receive")).unwrap();
        let failure = cq.wait_timeout(PATIENCE).unwrap().unwrap().failure();
        assert_eq!(failure, Some(Failure::RnrRetryExceeded));
    }
}

#[test]
fn path_options_that_the_address_rules_out_are_refused() {
    let (fabric, gid) = (Fabric::private().unwrap(), [0x20; 16]);
    fabric.set_pkey(1, Some(0x8001.into())).and(fabric.set_gid(1, Some(gid.into()))).unwrap();
    let odd_partition = PathOptions::new().partition(0x8001);
    let [client, server] = linked(&fabric, [PathOptions::new(), odd_partition]);
    assert_fails(server, InvalidInput, "ask for P_Key 0x8001, but the address has P_Key 0xffff");
    assert_fails(client, ConnectionRefused, "rejected");

    let odd_gid = PathOptions::new().gid(GidFilter::new().gid(gid));
    let [client, _] = linked(&fabric, [odd_gid, PathOptions::new()]);
    assert_fails(client, InvalidInput, "but the address has the InfiniBand GID");
}

#[test]
fn a_qp_of_another_device_or_in_use_is_refused() {
    let options = private();
    let resolve = || Route::resolve_with("127.0.0.1:7", &options).unwrap();
    let (foreign, _) = new_qp(&Fabric::private().unwrap().open().unwrap());
    assert_fails(resolve().connect(&foreign, &[]), InvalidInput, "connect: the QP is on shm0 (");

    let (used, _) = new_qp(resolve().context());
    used.connect(&used.endpoint()).unwrap();
    let listener = listen(&options);
    let (client, link) = both(
        || Connection::connect_with(listener.local_addr(), &[], &options),
        || listener.next_request()?.accept_qp(&used, &[]),
    );
    assert_fails(link, InvalidInput, "IBV_QPS_RTS");
    assert_fails(client, ConnectionRefused, "rejected");
    assert_eq!(used.state().unwrap(), QpState::ReadyToSend);
}
