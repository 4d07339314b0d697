//! What a connection costs its process. The counts are the process's, so this is one test.

use std::{
    fs, thread,
    time::{Duration, Instant},
};

use cm_client::{Connection, Group, Listener, Options};
use libibverbs_rs::shm::Fabric;

/// Threads and descriptors.
fn held() -> [usize; 2] {
    ["/proc/self/task", "/proc/self/fd"].map(|folder| fs::read_dir(folder).unwrap().count())
}

/// Returns how often the client allocates in `rounds` round trips.
fn allocations(client: &Connection, rounds: usize) -> u64 {
    let round = |n: usize| {
        let message = &[n as u8; 200][..n % 200];
        client.send(message).unwrap();
        assert_eq!(client.recv().unwrap().as_deref(), Some(message));
    };
    allocation_counter::measure(|| (0..rounds).for_each(round)).count_total
}

#[test]
fn messages_allocate_nothing_and_nothing_is_left_behind() {
    // The first buffer on any shm0 opens the one file that a process keeps for all shareable memory.
    Fabric::private().unwrap().open().unwrap().create_pd().unwrap().buffer(1).unwrap();
    let before = held();
    let fabric = Fabric::private().unwrap();
    let (folder, context) = (fabric.path().to_owned(), fabric.open().unwrap());
    let options = Options::new().context(&context);
    let listener = Listener::bind_with("127.0.0.1:0", &options).unwrap();
    let member = Group::new([239, 1, 2, 3]).join_without_qp(Some(&context)).unwrap();
    let address = listener.local_addr();
    let server = thread::spawn(move || {
        let (server, _) = listener.accept().unwrap();
        while let Some(message) = server.recv().unwrap() {
            // Now and then the client has to sleep.
            thread::sleep(Duration::from_micros(if message.len() % 10 == 0 { 200 } else { 0 }));
            server.send(&message).unwrap();
        }
    });
    let client = Connection::connect_with(address, &[], &options).unwrap();
    drop((fabric, context, options, member));

    // The first messages make shm0 meet its peer.
    allocations(&client, 200);
    assert_eq!(allocations(&client, 400), 0);

    assert!(folder.exists());
    drop(client);
    server.join().unwrap();
    assert!(!folder.exists());
    // A thread that has been joined stays in `/proc` for a moment.
    let start = Instant::now();
    let is_back = || held().iter().zip(before).all(|(&now, then)| now <= then);
    while !is_back() && start.elapsed() < Duration::from_secs(2) {
        thread::yield_now();
    }
    assert!(is_back(), "{:?} against {before:?}", held());
}
