//! Async code. A test on one thread hangs if anything blocks it.

use std::{io::ErrorKind::*, sync::Arc};

use cm_client::{AsyncConnection, AsyncListener};
use libibverbs_rs::{Access, Request};
use tokio::{join, select, spawn, task::yield_now, time::timeout};

use crate::{MOMENT, Options, PATIENCE, assert_fails, nth, private};

async fn in_time<T>(future: impl Future<Output = T>) -> T {
    timeout(PATIENCE, future).await.expect("a wake-up was lost")
}

/// Polls a future that cannot finish a few times, and drops it.
async fn cancel(future: impl Future) {
    assert!(timeout(MOMENT, future).await.is_err());
}

async fn pair(options: &Options) -> (AsyncConnection, AsyncConnection) {
    let listener = AsyncListener::bind_with("127.0.0.1:0", options).await.unwrap();
    let connecting = AsyncConnection::connect_with(listener.local_addr(), &[], options);
    let (client, server) = in_time(async { join!(connecting, listener.accept()) }).await;
    (client.unwrap(), server.unwrap().0)
}

async fn next(connection: &AsyncConnection) -> Option<Vec<u8>> {
    in_time(connection.recv()).await.unwrap().map(|message| message.to_vec())
}

#[tokio::test(flavor = "multi_thread", worker_threads = 3)]
async fn tasks_on_many_threads_lose_no_wake_up() {
    let options = private();
    let listener = Arc::new(AsyncListener::bind_with("127.0.0.1:0", &options).await.unwrap());
    let tasks = [(); 4].map(|()| {
        let (listener, address, options) =
            (listener.clone(), listener.local_addr(), options.clone());
        let server = spawn(async move {
            let (server, _) = listener.accept().await.unwrap();
            while let Some(message) = server.recv().await.unwrap() {
                server.send(&message).await.unwrap();
            }
        });
        let client = spawn(async move {
            let client = AsyncConnection::connect_with(address, &[], &options).await.unwrap();
            for n in 0..500 {
                client.send(&nth(n)).await.unwrap();
                assert_eq!(next(&client).await, Some(nth(n)));
            }
        });
        [client, server]
    });
    for task in tasks.into_iter().flatten() {
        in_time(task).await.unwrap();
    }
}

#[tokio::test]
async fn cancelling_at_every_wait_loses_and_repeats_nothing() {
    let (client, server) = pair(&private().send_depth(2).receive_depth(2)).await;
    let (mut sent, mut received) = (0, 0);
    in_time(async {
        while received < 300 {
            let message = nth(sent);
            select! {
                outcome = client.send(&message) => sent += outcome.map(|()| 1).unwrap(),
                message = server.recv() => {
                    assert_eq!(message.unwrap().unwrap()[..], nth(received));
                    received += 1;
                }
                () = yield_now() => {}
            }
        }
    })
    .await;
}

#[tokio::test]
async fn cancelled_calls_leave_the_connection_usable() {
    let (client, server) = pair(&private().send_depth(1).receive_depth(1)).await;
    let memory = server.pd().allocate(8).unwrap().expose(Access::READ).unwrap();
    memory.write(0, b"kept");
    cancel(server.recv()).await;
    client.send(b"received").await.unwrap();
    client.send(b"waiting").await.unwrap();
    client.post(Request::read(client.pd().buffer(4).unwrap(), memory.remote())).unwrap();
    cancel(client.send(b"cancelled")).await;
    cancel(client.next_completion()).await;
    cancel(client.shutdown()).await;

    assert_eq!(next(&server).await.unwrap(), b"received");
    let read = in_time(client.next_completion()).await.unwrap().unwrap();
    assert_eq!(read.into_buffer().unwrap()[..], *b"kept");
    in_time(client.shutdown()).await.unwrap();
    assert_eq!([next(&server).await, next(&server).await], [Some(b"waiting".to_vec()), None]);
}

#[tokio::test]
async fn requests_are_inspected_after_a_cancelled_accept() {
    let options = private();
    let listener = AsyncListener::bind_with("127.0.0.1:0", &options).await.unwrap();
    cancel(listener.accept()).await;
    let answer = async || {
        let request = listener.next_request().await.unwrap();
        match request.private_data()[0] {
            1 => AsyncConnection::accept(request, b"yes").map(Some),
            _ => request.reject(b"no").map(|()| None),
        }
    };
    let ask =
        async |data| AsyncConnection::connect_with(listener.local_addr(), &[data], &options).await;
    let (client, _server) = in_time(async { join!(ask(1), answer()) }).await;
    assert!(client.unwrap().private_data().starts_with(b"yes"));
    let (client, _) = in_time(async { join!(ask(2), answer()) }).await;
    assert!(client.unwrap_err().rejection().unwrap().starts_with(b"no"));

    let hasty = options.clone().connect_timeout(MOMENT);
    assert_fails(
        AsyncConnection::connect_with(listener.local_addr(), &[], &hasty).await,
        TimedOut,
        "20ms",
    );
}

#[tokio::test]
async fn a_connection_that_never_waits_lets_other_tasks_run() {
    let (client, _server) = pair(&private()).await;
    let other = spawn(async {});
    let mut calls = 0;
    while !other.is_finished() {
        client.flush().await.unwrap();
        calls += 1;
        assert!(calls < 10_000);
    }
}

#[tokio::test]
async fn the_peers_end_wakes_both_halves() {
    let (client, server) = pair(&private().send_depth(1).receive_depth(1)).await;
    let client = Arc::new(client);
    let sender = spawn({
        let client = client.clone();
        async move {
            loop {
                if let Err(error) = client.send(b"more").await {
                    return error.kind();
                }
            }
        }
    });
    let receiver = spawn(async move { next(&client).await });
    tokio::time::sleep(MOMENT).await;
    drop(server);
    assert_eq!((in_time(sender).await.unwrap(), receiver.await.unwrap()), (BrokenPipe, None));
}
