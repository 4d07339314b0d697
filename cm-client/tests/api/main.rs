//! The public API, each test on a private fabric of shm0.

#[cfg(feature = "tokio")]
mod asynchronous;
mod connection;
mod ending;
mod hosts;
mod link;
mod listener;
mod multicast;
mod one_sided;

use std::{env, fmt::Debug, io::ErrorKind, os::fd::AsFd, process::Command, thread, time::Duration};

use cm_client::{Connection, Listener, Options, Result};
use libibverbs_rs::shm::Fabric;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};

/// After this, a wait is a hang.
const PATIENCE: Duration = Duration::from_secs(20);
/// Long enough for another thread to fall asleep, as a rule.
const MOMENT: Duration = Duration::from_millis(20);

/// Options for a new member of `fabric`.
fn on(fabric: &Fabric) -> Options {
    Options::new().context(&fabric.open().unwrap()).connect_timeout(PATIENCE)
}

fn private() -> Options {
    on(&Fabric::private().unwrap())
}

fn listen(options: &Options) -> Listener {
    let mut listener = Listener::bind_with("127.0.0.1:0", options).unwrap();
    listener.set_timeout(Some(PATIENCE));
    listener
}

fn patient(mut connection: Connection) -> Connection {
    connection.set_read_timeout(Some(PATIENCE));
    connection.set_write_timeout(Some(PATIENCE));
    connection
}

fn is_readable(source: impl AsFd, within: Duration) -> bool {
    let within = PollTimeout::try_from(within).unwrap();
    poll(&mut [PollFd::new(source.as_fd(), PollFlags::POLLIN)], within) == Ok(1)
}

/// Where a test that was started by [`this_test_again`] is to connect.
const LISTENER_VARIABLE: &str = "CM_CLIENT_TEST_LISTENER";

/// The running test as a peer, which finds the fabric as any program finds its default devices.
fn this_test_again(fabric: &Fabric, listener: &Listener) -> Command {
    let mut peer = Command::new(env::current_exe().unwrap());
    peer.args(["--exact", thread::current().name().unwrap()]);
    peer.env("IBVRS_SHM", "1").env("IBVRS_FABRIC", fabric.path());
    peer.env(LISTENER_VARIABLE, listener.local_addr().to_string());
    peer
}

/// Runs the two side by side.
fn both<A: Send, B>(first: impl FnOnce() -> A + Send, second: impl FnOnce() -> B) -> (A, B) {
    thread::scope(|scope| {
        let (first, second) = (scope.spawn(first), second());
        (first.join().unwrap(), second)
    })
}

/// A client and its server, each with its options.
fn pair_of(client: &Options, server: &Options) -> (Connection, Connection) {
    let listener = listen(server);
    let (client, server) =
        both(|| Connection::connect_with(listener.local_addr(), &[], client), || listener.accept());
    (patient(client.unwrap()), patient(server.unwrap().0))
}

/// The same, as two members of a new fabric.
fn pair(adjust: impl Fn(Options) -> Options) -> (Connection, Connection) {
    let fabric = Fabric::private().unwrap();
    pair_of(&adjust(on(&fabric)), &adjust(on(&fabric)))
}

#[track_caller]
fn next(connection: &Connection) -> Option<Vec<u8>> {
    connection.recv().unwrap().map(|message| message.to_vec())
}

/// The `n`th message of a stream. The lengths cover inline data and buffers.
fn nth(n: usize) -> Vec<u8> {
    (0..n * 37 % 700).map(|at| (at + n) as u8).collect()
}

#[track_caller]
fn assert_fails<T: Debug>(outcome: Result<T>, kind: ErrorKind, words: &str) {
    let error = std::io::Error::from(outcome.unwrap_err());
    assert!(
        error.kind() == kind && error.to_string().contains(words),
        "{error} {:?}",
        error.kind()
    );
}
