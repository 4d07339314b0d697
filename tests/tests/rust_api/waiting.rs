//! Sleeping until there is a completion: on a channel, and on tokio.

use std::thread;
use std::time::Duration;

use libibverbs_rs::*;
use tokio::time::timeout;

use crate::rig::*;

#[test]
fn only_a_solicited_message_wakes_who_asks_for_that() {
    let (mut a, mut b) = pair();
    (0..2).for_each(|_| b.qp.receive(0, b.take()).unwrap());
    b.cq.arm_solicited().unwrap();
    a.execute(Request::send(b"quiet")).check().unwrap();
    assert!(!is_readable_within(&b.cq, 20));
    a.execute(Request::send(b"loud").solicited()).check().unwrap();
    assert!(is_readable_within(&b.cq, 20_000));
    [(); 2].map(|()| b.next()).iter().for_each(|done| done.check().unwrap());
    b.cq.arm().unwrap();
    assert!(!is_readable_within(&b.cq, 0), "arming reads the earlier event");
    assert!(b.cq.wait_timeout(Duration::from_millis(2)).unwrap().is_none());
}

#[tokio::test]
async fn a_shared_channel_names_the_cq_and_keeps_its_events_from_a_wait() {
    let [context] = contexts();
    let (pd, channel) = (context.create_pd().unwrap(), context.create_channel().unwrap());
    let [mut idle, mut busy] =
        [(); 2].map(|()| context.create_cq(CqOptions::new(16).channel(&channel)).unwrap());
    let mut qp = pd.qp_builder::<Rc>(&idle).receive_cq(&busy).build().unwrap();
    qp.receive(0, pd.buffer(8).unwrap()).unwrap();
    busy.resize(100).unwrap();
    idle.arm().and_then(|()| busy.arm()).and_then(|()| qp.shutdown()).unwrap();
    assert!(idle.wait_timeout(Duration::from_millis(2)).unwrap().is_none());
    assert_eq!(next(&mut busy).failure(), Some(Failure::Flushed));
    assert_eq!(channel.next_event().unwrap(), busy.id());
    assert!(
        assert_says(AsyncCompletions::new(busy), "shares its channel").into_inner().capacity()
            >= 100
    );
}

const ROUNDS: u32 = 400;

/// Answers each message after a pause, which moves the answer across the other end's arming.
fn echo_at_odd_moments(mut end: End) -> thread::JoinHandle<End> {
    end.qp.receive(0, end.take()).unwrap();
    thread::spawn(move || {
        let mut random = fastrand::Rng::with_seed(4);
        for _ in 0..ROUNDS {
            let got = std::iter::repeat_with(|| end.next())
                .find(|it| it.operation() == Operation::Receive);
            end.qp.receive(0, end.take()).unwrap();
            (0..random.u32(..1500)).for_each(|_| std::hint::spin_loop());
            end.qp.post(Request::send(got.unwrap().into_buffer().unwrap()).unsignalled()).unwrap();
        }
        end
    })
}

/// A wake-up that is lost shows as a wait that only the timer ends. With `cancels`, each wait is first
/// started and dropped.
#[rstest::rstest]
#[tokio::test]
async fn no_wake_up_is_lost_and_a_dropped_future_loses_nothing(
    #[values(false, true)] cancels: bool,
) {
    let (End { mut qp, cq, pool, .. }, b) = pair();
    let (mut completions, echo) = (AsyncCompletions::new(cq).unwrap(), echo_at_odd_moments(b));
    for round in 0..ROUNDS {
        qp.receive(1, pool.take().unwrap()).unwrap();
        qp.post(Request::send(&round.to_ne_bytes()).unsignalled()).unwrap();
        let answer = loop {
            let done = tokio::select! {
                biased;
                () = tokio::time::sleep(PATIENCE) => panic!("not woken in round {round}"),
                done = completions.next() => done.unwrap(),
                () = tokio::task::yield_now(), if cancels => continue,
            };
            if done.id() == 1 {
                break done.into_buffer().unwrap();
            }
        };
        assert_eq!(answer[..], round.to_ne_bytes());
    }
    echo.join().unwrap();
    assert_eq!(pool.available(), BUFFERS);
}

mod shm {
    use super::*;

    #[tokio::test]
    async fn a_queue_that_is_never_empty_lets_other_tasks_run() {
        let (End { mut qp, cq, .. }, b) = pair();
        let (mut completions, table) =
            (AsyncCompletions::new(cq).unwrap(), b.expose(1, Access::WRITE));
        let other = tokio::spawn(async {});
        for _ in 0..1000 {
            qp.post(Request::write(b"x", table.remote())).unwrap();
            completions.next().await.unwrap().check().unwrap();
        }
        assert!(other.is_finished());
    }

    #[tokio::test]
    async fn a_task_is_woken_by_an_event() {
        let (fabric, a, _b) = faulty_pair();
        let mut events = AsyncEvents::new(a.pd.context()).unwrap();
        assert!(timeout(Duration::from_millis(2), events.next()).await.is_err());
        let waiter = tokio::spawn(async move { [events.next().await, events.next().await] });
        tokio::task::yield_now().await;
        fabric.take_port_down().and_then(|()| fabric.remove_device()).unwrap();
        let events = timeout(PATIENCE, waiter).await.unwrap().unwrap().map(Result::unwrap);
        assert_eq!(events, [Event::PortError(1), Event::DeviceFatal]);
    }
}
