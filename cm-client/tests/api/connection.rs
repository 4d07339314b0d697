//! Messages, their limits and their flow.

use std::io::ErrorKind::*;

use crate::*;

#[test]
fn messages_keep_their_bounds_and_their_order() {
    let (client, server) = pair(|options| options.message_size(100_000));
    for length in [0, 1, 64, 65, 4096, 100_000] {
        let message: Vec<_> = (0..length).map(|at| (at % 251) as u8).collect();
        server.send(&message).unwrap();
        client.send(&client.recv().unwrap().unwrap()).unwrap();
        assert_eq!(next(&server), Some(message));
    }
}

#[test]
fn one_thread_sends_while_another_receives() {
    let (client, server) = pair(|options| options.send_depth(3).receive_depth(4));
    let echo = move || {
        while let Some(message) = server.recv().unwrap() {
            server.send(&message).unwrap();
        }
    };
    let send = || (0..1000).for_each(|n| client.send(&nth(n)).unwrap());
    both(echo, || {
        both(send, || (0..1000).for_each(|n| assert_eq!(next(&client), Some(nth(n)))));
        client.shutdown().unwrap();
    });
}

#[test]
fn threads_that_share_the_receiving_get_each_message_once() {
    let (client, server) = pair(|options| options);
    let drain = || Vec::from_iter(std::iter::from_fn(|| next(&server)).map(|message| message[0]));
    let send = || {
        (0..=255).for_each(|n| client.send(&[n]).unwrap());
        client.shutdown().unwrap();
    };
    let ((), (mut first, second)) = both(send, || both(drain, drain));
    first.extend(second);
    first.sort();
    assert_eq!(first, Vec::from_iter(0..=255));
}

#[test]
fn a_slow_receiver_holds_the_sender_back() {
    let (mut client, server) = pair(|options| options.send_depth(3).receive_depth(2));
    (0..5).for_each(|n| client.send(&nth(n)).unwrap());
    client.set_write_timeout(Some(MOMENT));
    assert_fails(client.send(b"one too many"), TimedOut, "send: the timeout of 20ms ran out");
    assert_fails(client.shutdown(), TimedOut, "flush");

    let client = patient(client);
    let (sent, ()) = both(
        || client.send(&nth(5)).and_then(|()| client.shutdown()),
        || (0..6).for_each(|n| assert_eq!(next(&server), Some(nth(n)))),
    );
    sent.unwrap();
    assert_eq!(next(&server), None);
}

#[test]
fn a_timeout_leaves_it_usable() {
    let (mut client, server) = pair(|options| options);
    client.set_read_timeout(Some(MOMENT));
    assert_fails(client.recv(), TimedOut, "receive: the timeout of 20ms");
    client.set_read_timeout(Some(Duration::ZERO));
    assert_fails(client.recv(), WouldBlock, "receive");
    server.send(b"late").unwrap();
    server.flush().unwrap();
    assert_eq!(next(&client).unwrap(), b"late");
}

#[test]
fn holding_every_message_is_an_error_and_no_hang() {
    let (client, server) = pair(|options| options.receive_depth(2));
    (0..3).for_each(|n| client.send(&[n]).unwrap());
    let held = [server.recv().unwrap(), server.recv().unwrap()];
    let error = server.recv().unwrap_err();
    assert!(error.to_string().contains("has not been dropped"), "{error}");
    drop(held);
    assert_eq!(next(&server).unwrap(), [2]);
}

#[test]
fn a_message_over_the_senders_size_is_refused() {
    let (client, server) = pair(|options| options.message_size(8));
    assert_fails(client.send(&[0; 9]), InvalidInput, "9 bytes, but message_size is 8");
    client.send(&[1; 8]).unwrap();
    assert_eq!(next(&server).unwrap(), [1; 8]);
}

#[test]
fn a_message_over_the_receivers_size_fails_both_ends() {
    let options = private();
    let (client, server) = pair_of(&options, &options.clone().message_size(100));
    client.send(b"fits").unwrap();
    client.send(&[0; 101]).unwrap();
    assert_eq!(next(&server).unwrap(), b"fits");
    for _ in 0..2 {
        assert_fails(server.recv(), ConnectionAborted, "message_size of 100");
    }
    assert_fails(client.flush(), ConnectionAborted, "longer than its receive");
    assert_fails(client.recv(), ConnectionAborted, "longer than its receive");
}

#[test]
fn sizes_out_of_range_are_named() {
    let options = private();
    for (options, words) in [
        (options.clone().send_depth(0), "send_depth is 0"),
        (options.clone().send_depth(u32::MAX), "from 1 to 16384"),
        (options.clone().receive_depth(32769), "from 1 to 32768"),
        (options.clone().message_size(0), "message_size is 0"),
    ] {
        assert_fails(Connection::connect_with("127.0.0.1:7", &[], &options), InvalidInput, words);
    }
}
