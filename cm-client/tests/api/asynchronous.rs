//! Async code. A test on one thread hangs if anything blocks it.

use std::{io::ErrorKind::*, sync::Arc};

use cm_client::{AsyncConnection, AsyncLink, AsyncListener, AsyncRoute, Event};
use libibverbs_rs::{Access, QpState, Rc, Request};
use tokio::{
    join, select, spawn,
    task::{JoinSet, yield_now},
    time::timeout,
};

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

/// There are more tasks than the connection has room for, and messages flow both ways meanwhile.
#[tokio::test(flavor = "multi_thread", worker_threads = 3)]
async fn each_task_gets_the_completion_of_its_own_request() {
    let (client, server) = pair(&private().send_depth(4)).await;
    let table = server.pd().register_shared(Vec::from_iter(0..=u8::MAX), Access::READ).unwrap();
    let client = Arc::new(client);
    let tasks = JoinSet::from_iter((0..24).map(|task| {
        let (client, remote) = (client.clone(), table.part(task..).remote().unwrap());
        async move {
            let mut buffer = client.pd().buffer(1).unwrap();
            for id in 0..50 {
                let done = client.execute(Request::read(buffer, remote).id(id)).await.unwrap();
                assert_eq!(done.id(), id);
                buffer = done.into_buffer().unwrap();
                assert_eq!(std::mem::take(&mut buffer[0]), task as u8);
            }
        }
    }));
    for n in 0..300 {
        let (heard, ()) = join!(next(&client), async {
            client.send(&nth(n)).await.unwrap();
            server.send(&next(&server).await.unwrap()).await.unwrap();
        });
        assert_eq!(heard, Some(nth(n)));
    }
    in_time(tasks.join_all()).await;
    assert!(client.next_completion().await.unwrap().is_none());
}

#[tokio::test]
async fn a_cancelled_request_goes_on_and_is_nobodys() {
    let (client, server) = pair(&private().receive_depth(1)).await;
    let pool = client.pd().pool(1, 4).unwrap();
    client.send(b"fills the one receive").await.unwrap();
    cancel(client.execute(Request::send(pool.take().unwrap()))).await;
    assert!(client.next_completion().await.unwrap().is_none() && pool.available() == 0);
    assert!(next(&server).await.is_some() && next(&server).await == Some(vec![0; 4]));
    in_time(client.flush()).await.unwrap();
    assert_eq!(pool.available(), 1);
}

#[tokio::test]
async fn a_request_that_waits_learns_of_the_end() {
    let (client, server) = pair(&private().receive_depth(1)).await;
    client.send(b"fills the one receive").await.unwrap();
    let leaving = async { (tokio::time::sleep(MOMENT).await, drop(server)) };
    let (outcome, _) =
        in_time(async { join!(client.execute(Request::send(b"waits")), leaving) }).await;
    assert!(outcome.is_err());
    assert_fails(client.execute(Request::send(b"late")).await, BrokenPipe, "has ended");
}

#[tokio::test]
async fn a_link_connects_and_ends_without_blocking() {
    let fabric = libibverbs_rs::shm::Fabric::private().unwrap();
    let (options, pd) = (crate::on(&fabric), fabric.open().unwrap().create_pd().unwrap());
    let cq = pd.context().create_cq(256).unwrap();
    let [abandoned, client, server] = [(); 3].map(|()| pd.create_qp::<Rc>(&cq).unwrap());
    let listener = AsyncListener::bind_with("127.0.0.1:0", &options).await.unwrap();
    let resolve = || AsyncRoute::resolve_with(listener.local_addr(), &options);

    cancel(resolve().await.unwrap().connect(&abandoned, b"")).await;
    drop(listener.next_request().await.unwrap());

    let accepting =
        async { AsyncLink::new(listener.next_request().await?.accept_qp(&server, b"yes")?) };
    let connecting = resolve().await.unwrap().connect(&client, b"please");
    let (mut ours, mut theirs) =
        in_time(async { tokio::try_join!(connecting, accepting) }).await.unwrap();
    assert!(ours.private_data().starts_with(b"yes") && theirs.peer_addr() == ours.local_addr());
    assert_eq!(in_time(theirs.next_event()).await.unwrap(), Event::Established);

    cancel(theirs.ended()).await;
    ours.disconnect().unwrap();
    in_time(async { tokio::try_join!(theirs.ended(), ours.ended()) }).await.unwrap();
    assert_eq!(server.state().unwrap(), QpState::Error);
    assert_fails(theirs.next_event().await, NotConnected, "has ended");
}

#[tokio::test]
async fn a_future_that_is_kept_but_not_polled_holds_up_no_other() {
    let (client, server) = pair(&private().send_depth(1).receive_depth(1)).await;
    let mut idle = std::pin::pin!(client.recv());
    cancel(&mut idle).await;
    let sending = async {
        for n in 0..10 {
            client.send(&nth(n)).await.unwrap();
        }
        client.flush().await.unwrap();
    };
    let receiving = async {
        for n in 0..10 {
            tokio::time::sleep(MOMENT / 10).await;
            assert_eq!(next(&server).await, Some(nth(n)));
        }
    };
    in_time(async { join!(sending, receiving) }).await;
    server.send(b"at last").await.unwrap();
    assert_eq!(in_time(idle).await.unwrap().as_deref(), Some(&b"at last"[..]));
}

#[tokio::test]
async fn a_post_finds_the_room_that_a_cancelled_request_has_left() {
    let (client, server) = pair(&private().send_depth(1).receive_depth(1)).await;
    client.send(b"fills the one receive").await.unwrap();
    cancel(client.execute(Request::send(b"waits"))).await;
    assert!(next(&server).await.is_some() && next(&server).await.is_some());
    in_time(async {
        while client.post(Request::send(b"next")).is_err() {
            tokio::time::sleep(MOMENT / 10).await;
        }
    })
    .await;
}
