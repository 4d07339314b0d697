//! Binding, connecting, and answering requests.

use std::{io::ErrorKind::*, net::SocketAddr, process::Stdio};

use nix::sys::prctl::set_pdeathsig;
use nix::sys::signal::{Signal, kill};
use nix::sys::wait::{WaitPidFlag, waitpid};
use nix::unistd::Pid;

use crate::*;

fn padded(data: &[u8], size: usize) -> Vec<u8> {
    [data, &vec![0; size - data.len()]].concat()
}

/// Connects with `data`, and has `answer` deal with the request.
fn ask<T>(data: &[u8], answer: impl FnOnce(&Listener) -> T) -> (Result<Connection>, T) {
    let options = private();
    let listener = listen(&options);
    both(|| Connection::connect_with(listener.local_addr(), data, &options), || answer(&listener))
}

#[test]
fn both_ends_agree_on_the_addresses() {
    for (at, to) in [("0.0.0.0:7471", "127.0.0.1:7471"), ("[::]:7471", "[::1]:7471")] {
        let options = private();
        let listener = Listener::bind_with(at, &options).unwrap();
        assert_eq!(listener.local_addr().to_string(), at);
        let (client, (server, peer)) = both(
            || Connection::connect_with(to, &[], &options).unwrap(),
            || listener.accept().unwrap(),
        );
        assert_eq!([client.peer_addr(), server.local_addr()], [to.parse().unwrap(); 2]);
        assert_eq!([server.peer_addr(), peer], [client.local_addr(); 2]);
    }
}

#[test]
fn the_source_can_be_chosen() {
    let options = private();
    let (_client, server) = pair_of(&options.clone().source([127, 0, 0, 9]), &options);
    assert_eq!(server.peer_addr().ip().to_string(), "127.0.0.9");
}

#[test]
fn private_data_goes_both_ways() {
    let (client, server) = ask(b"may I?", |listener| {
        let request = listener.next_request().unwrap();
        assert_eq!(request.private_data(), padded(b"may I?", 56));
        request.accept(&[7; 196]).unwrap()
    });
    assert_eq!(client.unwrap().private_data(), [7; 196]);
    assert_eq!(server.private_data(), padded(b"may I?", 56));
}

#[test]
fn a_rejection_carries_its_data() {
    let (client, ()) = ask(&[], |listener| listener.next_request().unwrap().reject(b"no").unwrap());
    assert_eq!(client.as_ref().unwrap_err().rejection().unwrap(), padded(b"no", 148));
    assert_fails(client, ConnectionRefused, "rejected the connection");
}

#[test]
fn a_dropped_request_is_rejected() {
    let (client, ()) = ask(&[], |listener| drop(listener.next_request().unwrap()));
    assert_fails(client, ConnectionRefused, "rejected the connection");
}

#[test]
fn too_much_private_data_names_the_limit() {
    for (length, words) in [(57, "a request holds 56"), (256, "no message holds over 255")] {
        assert_fails(ask(&vec![0; length], |_| ()).0, InvalidInput, words);
    }
    let (client, server) = ask(&[], |listener| listener.next_request()?.accept(&[0; 197]));
    assert_fails(server, InvalidInput, "accept: 197 bytes of private data, but a reply holds 196");
    assert_fails(client, ConnectionRefused, "rejected");
    let (client, server) = ask(&[], |listener| listener.next_request()?.reject(&[0; 149]));
    assert_fails(server, InvalidInput, "a rejection holds 148");
    assert_fails(client, ConnectionRefused, "rejected");
}

#[test]
fn fabrics_do_not_hear_each_other() {
    let listener = listen(&private());
    let refused = Connection::connect_with(listener.local_addr(), &[], &private());
    assert_eq!(refused.as_ref().unwrap_err().rejection(), None);
    assert_fails(refused, ConnectionRefused, "connect: nothing listens at 127.0.0.1");
}

#[test]
fn each_address_is_tried_in_turn() {
    let options = private();
    let taken = listen(&options);
    let addresses = [taken.local_addr(), SocketAddr::from(([127, 0, 0, 1], 7))];
    assert_fails(Listener::bind_with(addresses[0], &options), AddrNotAvailable, "has the port");
    let listener = Listener::bind_with(&addresses[..], &options).unwrap();
    drop(taken);
    let (client, _server) =
        both(|| Connection::connect_with(&addresses[..], &[], &options), || listener.accept());
    assert_eq!(client.unwrap().peer_addr(), addresses[1]);
    assert_fails(Listener::bind_with(&addresses[..0], &options), InvalidInput, "no address");
    assert_fails(Listener::bind_with("no port", &options), InvalidInput, "bind: invalid socket");
}

#[test]
fn a_peer_that_has_given_up_is_passed_over() {
    let options = private();
    let (mut listener, hasty) = (listen(&options), options.clone().connect_timeout(MOMENT));
    let address = listener.local_addr();
    assert_fails(Connection::connect_with(address, b"hasty", &hasty), TimedOut, "20ms");
    // Accepting may be quicker than the news, and then gives a connection that has ended.
    let (_client, server) = both(
        || Connection::connect_with(address, b"calm", &options).unwrap(),
        || {
            let mut accepted = listener.incoming().map(|connection| patient(connection.unwrap()));
            accepted.find(|it| it.private_data().starts_with(b"calm") || next(it).is_some())
        },
    );
    assert!(server.unwrap().private_data().starts_with(b"calm"));
    listener.set_timeout(Some(Duration::ZERO));
    assert_fails(listener.accept(), WouldBlock, "accept");
}

#[test]
fn a_stopped_client_holds_up_no_other() {
    if let Ok(address) = env::var(LISTENER_VARIABLE) {
        set_pdeathsig(Signal::SIGKILL).unwrap();
        let connection = patient(Connection::connect(address).unwrap());
        return connection.send(b"at last").and_then(|()| connection.shutdown()).unwrap();
    }
    let fabric = Fabric::private().unwrap();
    let listener = listen(&on(&fabric));
    let mut peer = this_test_again(&fabric, &listener).stdout(Stdio::null()).spawn().unwrap();
    let pid = Pid::from_raw(peer.id().cast_signed());
    assert!(is_readable(&listener, PATIENCE));
    kill(pid, Signal::SIGSTOP).and_then(|()| waitpid(pid, Some(WaitPidFlag::WUNTRACED))).unwrap();

    let accept = || patient(listener.accept().unwrap().0);
    let (client, [stalled, server]) = both(
        || Connection::connect_with(listener.local_addr(), &[], &on(&fabric)).unwrap(),
        || [accept(), accept()],
    );
    client.send(b"next").unwrap();
    assert_eq!(next(&server).unwrap(), b"next");

    kill(pid, Signal::SIGCONT).unwrap();
    assert_eq!(next(&stalled).unwrap(), b"at last");
    assert!(peer.wait().unwrap().success());
}

#[test]
fn connections_outlive_their_listener_and_have_a_pd_each_unless_given_one() {
    let context = Fabric::private().unwrap().open().unwrap();
    let pd = context.create_pd().unwrap();
    let (client, server) = pair_of(&Options::new().pd(&pd), &Options::new().context(&context));
    let send = || libibverbs_rs::Request::send(pd.buffer(3).unwrap());
    assert!(server.post(send()).unwrap_err().to_string().contains("another protection domain"));
    client.post(send()).unwrap();
    assert_eq!(next(&server).unwrap(), [0; 3]);
}
