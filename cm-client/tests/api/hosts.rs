//! Connections between hosts, and what a link's faults do to them.

use std::{
    io::ErrorKind::*,
    net::{IpAddr, SocketAddr},
    time::Instant,
};

use cm_client::Route;
use libibverbs_rs::LinkLayer;

use crate::*;

/// Options for each rail of a host of this name, with its address there.
fn host(fabric: &Fabric, name: &str) -> [(Options, IpAddr); 2] {
    let devices = fabric.add_host(name, 2, LinkLayer::Ethernet).unwrap();
    [0, 1].map(|rail| {
        let context = devices[rail].open().unwrap();
        let address = context.port(1).unwrap().gids()[3].gid().into();
        (Options::new().context(&context).connect_timeout(PATIENCE), address)
    })
}

fn listen_anywhere(options: &Options) -> Listener {
    let mut listener = Listener::bind_with("0.0.0.0:7471", options).unwrap();
    listener.set_timeout(Some(PATIENCE));
    listener
}

fn connect(client: &Options, to: IpAddr, listener: &Listener) -> (Connection, Connection) {
    let (client, server) =
        both(|| Connection::connect_with((to, 7471), &[], client), || listener.accept());
    (patient(client.unwrap()), patient(server.unwrap().0))
}

#[test]
fn each_host_has_its_own_addresses_ports_and_loopback() {
    let fabric = Fabric::private().unwrap();
    let [a, b, c] = ["a", "b", "c"].map(|name| host(&fabric, name));
    let listeners = [&b[1], &c[1]].map(|(options, _)| listen_anywhere(options));
    for ((_, address), listener) in [&b[1], &c[1]].into_iter().zip(&listeners) {
        let (client, server) = connect(&a[1].0, *address, listener);
        assert_eq!((server.peer_addr().ip(), server.local_addr().ip()), (a[1].1, *address));
        client.send(b"across").unwrap();
        assert_eq!(next(&server).unwrap(), b"across");
    }
    assert_fails(Connection::connect_with("127.0.0.1:7471", &[], &a[1].0), ConnectionRefused, "");
    assert_fails(Listener::bind_with((b[0].1, 1), &a[0].0), AddrNotAvailable, "not this host's");
    assert!(Route::resolve_with("127.200.0.1:7471", &a[0].0).is_err());
}

#[test]
fn an_address_is_resolved_only_over_a_link_that_works() {
    let fabric = Fabric::private().unwrap();
    let [a, b] = ["a", "b"].map(|name| host(&fabric, name));
    let to = |rail: usize| SocketAddr::new(b[rail].1, 7471);
    fabric.links().between("b", "a").device("shm0").one_way().cut().unwrap();
    assert_fails(Route::resolve_with(to(0), &a[0].0.clone().connect_timeout(MOMENT)), TimedOut, "");
    Route::resolve_with(to(1), &a[1].0).unwrap();
    let (route, ()) = both(
        || Route::resolve_with(to(0), &a[0].0),
        || {
            thread::sleep(MOMENT);
            fabric.links().heal().unwrap();
        },
    );
    assert_eq!(route.unwrap().peer_addr(), to(0));
}

#[test]
fn the_end_of_a_connection_arrives_when_its_link_is_back() {
    let fabric = Fabric::private().unwrap();
    let [a, b] = ["a", "b"].map(|name| host(&fabric, name));
    let (client, mut server) = connect(&a[0].0, b[0].1, &listen_anywhere(&b[0].0));
    fabric.links().cut().unwrap();
    client.abort().unwrap();
    server.set_read_timeout(Some(5 * MOMENT));
    assert!(server.recv().is_err_and(|error| std::io::Error::from(error).kind() == TimedOut));
    fabric.links().heal().unwrap();
    assert_eq!(next(&patient(server)), None);
}

#[test]
fn a_handshake_crosses_a_slow_link_three_times() {
    let fabric = Fabric::private().unwrap();
    let [a, b] = ["a", "b"].map(|name| host(&fabric, name));
    let listener = listen_anywhere(&b[0].0);
    fabric.links().set_delay(MOMENT).unwrap();
    let start = Instant::now();
    let (client, server) = connect(&a[0].0, b[0].1, &listener);
    client.send(b"slow").unwrap();
    assert_eq!(next(&server).unwrap(), b"slow");
    assert!(start.elapsed() >= 3 * MOMENT);
}
