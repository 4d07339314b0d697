//! The ways in which a connection ends.

use std::io::ErrorKind::*;

use nix::sys::signal::{Signal, raise};

use crate::*;

#[test]
fn what_was_sent_comes_before_the_end() {
    let endings: [fn(Connection); 2] = [drop, |connection| connection.shutdown().unwrap()];
    for end in endings {
        let (client, server) = pair(|options| options);
        (0..16).for_each(|n| client.send(&nth(n)).unwrap());
        end(client);
        (0..16).for_each(|n| assert_eq!(next(&server), Some(nth(n))));
        assert_eq!([next(&server), next(&server)], [None, None]);
        assert_fails(server.send(b"too late"), BrokenPipe, "send: the connection has ended");
        server.shutdown().unwrap();
    }
}

#[test]
fn a_server_may_send_and_leave_at_once() {
    let options = private();
    let listener = listen(&options);
    for n in 0..50 {
        let ((), client) = both(
            || listener.accept().unwrap().0.send(&nth(n)).unwrap(),
            || patient(Connection::connect_with(listener.local_addr(), &[], &options).unwrap()),
        );
        assert_eq!([next(&client), next(&client)], [Some(nth(n)), None]);
    }
}

/// Has a thread asleep in `recv` and one in `send` when `end` is given the client and the server.
fn wakes_both_halves(end: impl FnOnce(&Connection, &Connection)) {
    let (client, server) = pair(|options| options.send_depth(1).receive_depth(1));
    (0..2).for_each(|n| client.send(&[n]).unwrap());
    let ((received, sent), ()) = both(
        || both(|| next(&client), || client.send(b"stuck")),
        || {
            thread::sleep(MOMENT);
            end(&client, &server);
        },
    );
    assert_eq!(received, None);
    assert_fails(sent, BrokenPipe, "ended");
    assert_fails(client.flush(), BrokenPipe, "before the peer had every message");
}

#[test]
fn the_peers_end_wakes_every_thread() {
    wakes_both_halves(|_, server| server.shutdown().unwrap());
}

#[test]
fn aborting_wakes_every_thread() {
    wakes_both_halves(|client, _| client.abort().unwrap());
}

#[test]
fn dropping_does_not_wait_for_a_peer_that_takes_nothing() {
    let (client, server) = pair(|options| options.receive_depth(1));
    (0..3).for_each(|n| client.send(&[n]).unwrap());
    drop(client);
    assert_eq!([next(&server), next(&server)], [Some(vec![0]), None]);
}

#[test]
fn the_death_of_the_peer_is_the_end_of_the_stream() {
    if let Ok(address) = env::var(LISTENER_VARIABLE) {
        let connection = Connection::connect(address).unwrap();
        (0..10).for_each(|n| connection.send(&nth(n)).unwrap());
        connection.flush().unwrap();
        raise(Signal::SIGKILL).unwrap();
    }
    let fabric = Fabric::private().unwrap();
    let listener = listen(&on(&fabric));
    let mut peer = this_test_again(&fabric, &listener);
    let (peer, server) = both(|| peer.output().unwrap(), || patient(listener.accept().unwrap().0));
    assert_eq!(peer.status.code(), None, "{peer:?}");
    (0..10).for_each(|n| assert_eq!(next(&server), Some(nth(n))));
    assert_eq!(next(&server), None);
}

#[test]
fn a_qp_that_the_device_stops_is_an_error_here_and_the_end_there() {
    let fabric = Fabric::private().unwrap();
    let (client, server) = pair_of(&on(&fabric), &on(&fabric));
    // The client's context was opened first.
    let members = fabric.members();
    let qp = members.iter().flat_map(|member| member.qps()).next().unwrap();
    fabric.fail_qp(qp.number()).unwrap();
    assert_fails(client.recv(), ConnectionAborted, "the device has stopped the QP");
    assert_eq!(next(&server), None);
}

#[test]
fn removing_the_device_is_no_hang() {
    let fabric = Fabric::private().unwrap();
    let (client, _server) = pair_of(&on(&fabric), &on(&fabric));
    let (error, ()) = both(
        || client.recv().map(drop).unwrap_err(),
        || {
            thread::sleep(MOMENT);
            fabric.remove_device().unwrap();
        },
    );
    assert_ne!(error.kind(), TimedOut);
    assert_ne!(client.send(b"anyone?").unwrap_err().kind(), TimedOut);
}
