//! A future for each request.

use std::future::poll_fn;
use std::pin::pin;
use std::task::Poll;
use std::time::Duration;

use libibverbs_rs::*;
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};

use crate::rig::*;

struct Shared {
    qp: AsyncQueuePair<Rc>,
    dispatcher: Dispatcher,
    pool: Pool,
}

fn shared_pair() -> (Shared, End) {
    let (End { qp, cq, pool, .. }, peer) = pair();
    let dispatcher = Dispatcher::spawn(cq).unwrap();
    (Shared { qp: dispatcher.adopt(qp).unwrap(), dispatcher, pool }, peer)
}

async fn until_full(pool: &Pool) {
    let wait = async {
        while pool.available() < BUFFERS {
            sleep(Duration::from_millis(1)).await;
        }
    };
    timeout(PATIENCE, wait).await.unwrap();
}

/// There are four times as many tasks as the queue has room for.
#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn each_task_gets_its_own_completion() {
    let (a, b) = shared_pair();
    let table = b.pd.register_shared(Vec::from_iter(0..=u8::MAX), Access::READ).unwrap();
    let read = |task: usize| {
        let (qp, remote) = (a.qp.clone(), table.part(4 * task..).remote().unwrap());
        let mut buffer = a.pool.take().unwrap();
        async move {
            for round in 0..20 {
                buffer.assign(&[0; 2]);
                let done = qp.post(Request::read(buffer, remote).id(round)).await.unwrap();
                assert_eq!((done.id(), done.operation()), (round, Operation::Read));
                buffer = done.into_buffer().unwrap();
                assert_eq!(buffer[..], [4 * task as u8, 4 * task as u8 + 1]);
            }
        }
    };
    timeout(PATIENCE, JoinSet::from_iter((0..BUFFERS).map(read)).join_all()).await.unwrap();
}

#[tokio::test]
async fn cancelled_requests_go_on_and_give_their_buffers_and_their_room_back() {
    let (a, mut b) = shared_pair();
    for number in 0..DEPTH as u8 + 4 {
        let mut buffer = a.pool.take().unwrap();
        buffer.assign(&[number]);
        let mut sending = pin!(a.qp.post(Request::send(buffer)));
        assert!(poll_fn(|task| Poll::Ready(sending.as_mut().poll(task))).await.is_pending());
    }
    // Those that found no room were never posted.
    assert_eq!(a.pool.available(), BUFFERS - DEPTH as usize);

    let last = tokio::spawn({
        let qp = a.qp.clone();
        async move { qp.post(Request::send(&[99])).await }
    });
    for number in (0..DEPTH as u8).chain([99]) {
        sleep(Duration::from_millis(1)).await;
        b.qp.receive(0, b.take()).unwrap();
        let arrived = tokio::task::spawn_blocking(move || (b.next(), b)).await.unwrap();
        assert_eq!(arrived.0.into_buffer().unwrap()[..], [number]);
        b = arrived.1;
    }
    assert_eq!(last.await.unwrap().unwrap().length(), 1);
    until_full(&a.pool).await;
}

#[tokio::test]
async fn what_has_no_future_comes_from_the_dispatcher() {
    let (a, mut b) = shared_pair();
    let takers = JoinSet::from_iter((0..2).map(|_| {
        let dispatcher = a.dispatcher.clone();
        async move { dispatcher.next().await.unwrap().id() }
    }));
    let target = b.expose(8, Access::WRITE);
    a.qp.lock().receive(1, a.pool.take().unwrap()).unwrap();
    a.qp.lock().post(Request::write(b"plain", target.remote()).id(2)).unwrap();
    assert_eq!(a.qp.post(Request::write(b"own", target.remote()).id(3)).await.unwrap().id(), 3);
    b.execute(Request::send(b"hello")).check().unwrap();
    assert_eq!(timeout(PATIENCE, takers.join_all()).await.unwrap().iter().sum::<u64>(), 3);
}

#[tokio::test]
async fn a_failure_reaches_each_future() {
    let (a, b) = shared_pair();
    assert_says(a.qp.post(Request::send(b.take())).await, "another protection domain");
    let waiting = JoinSet::from_iter((0..2 * DEPTH).map(|_| {
        let (qp, buffer) = (a.qp.clone(), a.pool.take().unwrap());
        async move { qp.post(Request::send(buffer)).await.unwrap_err().failure() }
    }));
    sleep(Duration::from_millis(5)).await;
    a.qp.lock().shutdown().unwrap();
    let failures = timeout(PATIENCE, waiting.join_all()).await.unwrap();
    assert_eq!(failures, [Some(Failure::Flushed); 2 * DEPTH as usize]);
    assert_eq!(a.pool.available(), BUFFERS);
    assert_says(a.dispatcher.adopt(b.qp), "the dispatcher's CQ");
}

#[tokio::test]
async fn a_dropped_qp_gives_its_buffers_back_without_any_event() {
    let (a, _b) = shared_pair();
    a.qp.lock().receive(0, a.pool.take().unwrap()).unwrap();
    sleep(Duration::from_millis(5)).await;
    drop(a.qp);
    until_full(&a.pool).await;
}

/// As after a connection that has failed. Such a QP is destroyed only once its CQ has been polled.
#[tokio::test]
async fn a_qp_of_an_srq_that_is_dropped_unadopted_gives_its_room_back() {
    let [context] = contexts();
    let (pd, dispatcher) =
        (context.create_pd().unwrap(), Dispatcher::spawn(context.create_cq(8).unwrap()).unwrap());
    let builder = dispatcher.qp_builder::<Rc>(&pd).send_depth(4).srq(&pd.create_srq(4).unwrap());
    let build_and_drop = async {
        for _ in 0..5 {
            sleep(Duration::from_millis(2)).await;
            while builder.build().is_err() {
                sleep(Duration::from_millis(1)).await;
            }
        }
    };
    timeout(PATIENCE, build_and_drop).await.unwrap();
}

#[test]
fn nothing_waits_for_a_runtime_that_has_gone() {
    let runtime = || tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    let (a, _b) = runtime().block_on(async { shared_pair() });
    runtime().block_on(async {
        assert_says(a.qp.post(Request::send(b"late")).await, "has shut down");
        assert_says(a.dispatcher.next().await, "has shut down");
    });
}
