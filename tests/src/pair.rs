//! A server and its client.

use std::net::{Ipv4Addr, TcpListener};
use std::panic::{self, AssertUnwindSafe};
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::Duration;
use std::{process, thread};

use crate::port::Port;
use crate::program::{Outcome, Program};
use crate::run::Lock;

/// A TCP port that is free now and that no other test of this process gets.
///
/// It lies below the kernel's ephemeral range, so no outgoing connection can take it meanwhile.
#[must_use]
pub fn free_port() -> u16 {
    const FIRST: u32 = 20_000;
    const COUNT: u32 = 12_000;
    static TRIED: AtomicU32 = AtomicU32::new(0);
    let start = process::id() % COUNT * 101;
    (0..COUNT)
        .filter_map(|_| {
            u16::try_from(FIRST + (start + TRIED.fetch_add(1, Ordering::Relaxed)) % COUNT).ok()
        })
        .find(|&port| TcpListener::bind((Ipv4Addr::LOCALHOST, port)).is_ok())
        .expect("a free TCP port")
}

/// Starts `server`, waits until it listens on TCP `port`, and runs `client`. Both must succeed.
/// Returns the standard output of the server and of the client.
#[track_caller]
#[must_use]
pub fn serve_and_connect(server: &Program, port: u16, client: &Program) -> (String, String) {
    let (server, client) = meet(server, Port::Tcp(port), client, Until::BothExit);
    (server.stdout, client.stdout)
}

/// Makes pairs run one at a time: both sides spin, and crawl when they have to share a core.
/// A test calls this itself only for a program that starts all of its own sides.
pub fn take_the_cores() -> Lock {
    Lock::take("cores")
}

/// How long a server lives.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Until {
    /// It exits by itself, and must succeed.
    BothExit,
    /// It would serve for ever. It must outlast the client, and is then ended.
    ClientExits,
}

/// Starts `server`, waits until it listens on `port`, and runs `client`, which must succeed.
#[track_caller]
pub(crate) fn meet(
    server: &Program,
    port: Port,
    client: &Program,
    until: Until,
) -> (Outcome, Outcome) {
    let _cores = take_the_cores();
    let fabric = server.fabric();
    let mut server = server.start();
    // The server's own time limit bounds this wait.
    while !port.is_open(&server, fabric) {
        assert!(!server.has_ended(), "the server never listened: {}", server.wait());
        thread::sleep(Duration::from_millis(50));
    }
    let client = client.start().wait();
    let outlasted = !server.has_ended();
    if !client.status.success() || until == Until::ClientExits {
        server.terminate();
    }
    let server = server.wait();
    let served = if until == Until::ClientExits { outlasted } else { server.status.success() };
    assert!(served && client.status.success(), "server {server}\nclient {client}");
    (server, client)
}

/// Gives `pair` two more attempts if one of its sides fails and `is_known_race` says so of what
/// both printed. Any other panic, such as over wrong data or a wrong library, ends it at once.
#[track_caller]
pub fn despite_race(is_known_race: impl Fn(&str) -> bool, pair: impl Fn()) {
    for _ in 0..2 {
        let Err(failure) = panic::catch_unwind(AssertUnwindSafe(&pair)) else { return };
        let report = failure.downcast_ref::<String>().filter(|text| text.starts_with("server "));
        if !report.is_some_and(|report| is_known_race(report)) {
            panic::resume_unwind(failure);
        }
    }
    pair();
}
