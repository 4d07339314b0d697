//! Requests on a connection.

use std::io::ErrorKind::*;

use libibverbs_rs::{Access, Failure, Request};

use crate::*;

#[test]
fn requests_and_messages_share_one_order() {
    let (client, server) = pair(|options| options);
    let all = Access::READ | Access::WRITE | Access::ATOMIC;
    let memory = server.pd().allocate(64).unwrap().expose(all).unwrap();
    let (remote, buffer) = (memory.remote(), || client.pd().buffer(8).unwrap());

    client.post(Request::write(&40u64.to_ne_bytes(), remote).id(1).unsignalled()).unwrap();
    client.post(Request::fetch_add(buffer(), remote, 2).id(2)).unwrap();
    client.send(b"done").unwrap();
    client.post(Request::read(buffer(), remote).id(3)).unwrap();
    client.post(Request::write(b"", remote).immediate(9).id(4).unsignalled()).unwrap();

    assert_eq!(next(&server).unwrap(), b"done");
    let notice = server.recv().unwrap().unwrap();
    assert_eq!((notice.len(), notice.immediate()), (0, Some(9)));
    let completions = std::iter::from_fn(|| client.next_completion().unwrap());
    let words = completions.map(|done| {
        done.check().unwrap();
        (done.id(), done.buffer().map(|word| u64::from_ne_bytes(word[..].try_into().unwrap())))
    });
    assert_eq!(Vec::from_iter(words), [(1, None), (2, Some(40)), (3, Some(42)), (4, None)]);
}

#[test]
fn a_refused_request_gives_its_buffer_back() {
    let (client, server) = pair(|options| options.send_depth(2));
    let memory = server.pd().allocate(64).unwrap().expose(Access::READ).unwrap();
    let read = |buffer| Request::read(buffer, memory.remote());
    let buffer = || client.pd().buffer(5).unwrap();

    let (error, spare) = client.post(read(buffer()).id(u64::MAX)).unwrap_err().into_parts();
    assert_eq!(error.kind(), InvalidInput);
    (0..2).for_each(|_| client.post(read(buffer())).unwrap());
    client.flush().unwrap();
    let (error, spare) = client.post(read(spare)).unwrap_err().into_parts();
    assert_eq!(error.kind(), WouldBlock, "{error}");

    client.send(b"messages have room of their own").unwrap();
    client.next_completion().unwrap().unwrap().check().unwrap();
    client.post(read(spare)).unwrap();
}

#[test]
fn a_failed_request_ends_the_connection_and_says_why() {
    let (client, server) = pair(|options| options);
    let memory = server.pd().allocate(64).unwrap().expose(Access::READ).unwrap();
    for _ in 0..2 {
        client.post(Request::write(client.pd().buffer(8).unwrap(), memory.remote())).unwrap();
    }
    assert_fails(client.recv(), ConnectionAborted, "RDMA write: the peer refused the key");
    for failure in [Failure::RemoteAccess, Failure::Flushed] {
        let done = client.next_completion().unwrap().unwrap();
        assert_eq!((done.failure(), done.buffer().is_some()), (Some(failure), true));
    }
    assert!(client.next_completion().unwrap().is_none());
}

#[test]
fn threads_share_a_connection_beside_one_that_waits_for_a_message() {
    let (client, server) = pair(|options| options.send_depth(2));
    let counter = server.pd().allocate(8).unwrap().expose(Access::ATOMIC).unwrap();
    let add = || {
        let request = || Request::fetch_add(client.pd().buffer(8).unwrap(), counter.remote(), 1);
        (0..50).for_each(|_| drop(client.execute(request()).unwrap()));
    };
    let (heard, ()) = crate::both(
        || crate::next(&client),
        || {
            crate::both(|| crate::both(add, add), add);
            server.send(b"done").unwrap();
        },
    );
    assert_eq!((heard.unwrap(), counter.revoke().unwrap()[0]), (b"done".to_vec(), 150));
}

/// Ends that differ in their MTUs fail on a message of several packets.
#[test]
fn the_path_of_the_end_that_connects_narrows_the_mtu_of_both() {
    use libibverbs_rs::{PathOptions, shm::Fabric};

    let fabric = Fabric::private().unwrap();
    let narrow = || crate::on(&fabric).path(PathOptions::new().mtu(512).traffic_class(106));
    for listening in [crate::on(&fabric), narrow()] {
        let (client, server) = crate::pair_of(&narrow(), &listening);
        client.send(&[1; 3000]).and_then(|()| server.send(&[2; 3000])).unwrap();
        assert_eq!(
            [crate::next(&server), crate::next(&client)],
            [1, 2].map(|it| Some(vec![it; 3000]))
        );
    }
}

#[test]
fn a_connection_has_the_retries_of_its_path() {
    let impatient = libibverbs_rs::PathOptions::new().rnr_retries(1);
    let (client, _server) = pair(|options| options.receive_depth(1).path(impatient.clone()));
    client.execute(Request::send(b"fills the one receive")).unwrap().check().unwrap();
    let error = client.execute(Request::send(b"finds none")).unwrap_err();
    assert!(error.to_string().contains("RNR retries"), "{error}");
}
