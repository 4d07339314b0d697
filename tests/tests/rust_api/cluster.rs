//! Several hosts on one fabric of shm0, and faults between them.

use std::num::NonZeroU32;
use std::sync::atomic::Ordering::Relaxed;
use std::thread::sleep;
use std::time::{Duration, Instant};

use libibverbs_rs::service::Service;
use libibverbs_rs::shm::Fabric;
use libibverbs_rs::*;
use nix::errno::Errno;
use rstest::rstest;

use crate::rig::*;

const IB: LinkLayer = LinkLayer::InfiniBand;
const ROCE: LinkLayer = LinkLayer::Ethernet;
/// Long enough for a request to be tried several times.
const MOMENT: Duration = Duration::from_millis(30);

/// The contexts of the two rails of the hosts `a`, `b` and `c`.
fn cluster(link_layer: LinkLayer) -> (Fabric, [[Context; 2]; 3]) {
    let fabric = Fabric::private().unwrap();
    let open = |name| {
        let devices = fabric.add_host(name, 2, link_layer).unwrap();
        [0, 1].map(|rail| devices[rail].open().unwrap())
    };
    let hosts = ["a", "b", "c"].map(open);
    (fabric, hosts)
}

fn patient(a: &Context, b: &Context) -> (End, End) {
    End::new(a).connected(End::new(b))
}

/// Its requests give up after half a second.
fn hasty<T: Service>(context: &Context, path: PathOptions) -> End<T> {
    End::with(context, |it| it.path(path.timeout(Duration::from_millis(1)).retries(1)))
}

fn write((from, to): &mut (End, End)) -> Option<Failure> {
    let table = to.expose(8, Access::WRITE);
    let failure = from.execute(Request::write(from.holding(b"8 bytes!"), table.remote())).failure();
    assert!(failure.is_some() || &table.revoke().unwrap()[..] == b"8 bytes!");
    failure
}

/// Which of these pairs of contexts can write from the first to the second.
fn reach<const N: usize>(pairs: [[&Context; 2]; N]) -> [bool; N] {
    let mut pairs =
        pairs.map(|[a, b]| hasty(a, PathOptions::new()).connected(hasty(b, PathOptions::new())));
    std::thread::scope(|scope| {
        pairs
            .each_mut()
            .map(|pair| scope.spawn(|| write(pair)))
            .map(|it| it.join().unwrap().is_none())
    })
}

#[test]
fn each_adapter_has_its_own_lid_and_guid_and_reaches_every_other() {
    let (fabric, hosts) = cluster(IB);
    let all = hosts.as_flattened();
    let lids = Vec::from_iter(all.iter().map(|it| it.port(1).unwrap().lid()));
    assert_eq!(lids, [2, 3, 4, 5, 6, 7]);
    let guids =
        std::collections::HashSet::<Guid>::from_iter(all.iter().map(|it| it.device().guid()));
    assert_eq!(guids.len(), all.len());
    all.iter().for_each(|to| assert_eq!(write(&mut patient(&all[1], to)), None));
    let places =
        Vec::from_iter(fabric.members().iter().map(|it| format!("{} {}", it.host(), it.device())));
    assert!(places.contains(&"b shm1".to_owned()) && places[0].starts_with("net:"), "{places:?}");
}

#[test]
fn a_wrong_host_shape_or_fault_is_refused_and_changes_nothing() {
    let (fabric, [a, b, _]) = cluster(IB);
    assert_says(fabric.add_host("a b", 1, IB), "is no host name");
    assert_says(fabric.add_host("d", 9, IB), "from 1 to 8 devices");
    assert_says(fabric.add_host("a", 2, ROCE), "with 2 InfiniBand devices, not 2 Ethernet devices");
    assert_says(fabric.ports().host("d").take_down(), "no host \"d\", only a, b, c, net:");
    assert_says(fabric.ports().device("shm2").take_down(), "only shm0, shm1");
    assert_says(fabric.ports().port(2).take_down(), "no port 2");
    assert_says(fabric.links().between("a", "d").cut(), "no host \"d\"");
    assert_says(fabric.links().one_way().cut(), "needs a host");
    assert_says(fabric.links().set_loss(1.5, 0), "from 0 to 1");
    assert_says(fabric.links().set_delay(Duration::from_secs(61)), "at most 60s");
    assert_eq!(reach([[&a[0], &b[0]], [&b[1], &a[1]]]), [true; 2]);
}

#[rstest]
fn a_fault_reaches_only_what_it_is_aimed_at(#[values(IB, ROCE)] link_layer: LinkLayer) {
    let (fabric, [a, b, c]) = cluster(link_layer);
    let pairs = [[&a[0], &b[0]], [&a[1], &b[1]], [&b[0], &a[0]], [&a[0], &c[0]], [&b[0], &b[0]]];
    fabric.links().between("a", " B ").device("shm0").cut().unwrap();
    assert_eq!(reach(pairs), [false, true, false, true, true]);
    fabric.links().heal().unwrap();
    fabric.ports().host("b").device("shm1").port(1).take_down().unwrap();
    await_event(&b[1], Event::PortError(1));
    assert_eq!(reach(pairs), [true, false, true, true, true]);
    assert!([&a[1], &b[0]].iter().all(|it| it.try_next_event().unwrap().is_none()));

    fabric.ports().host("b").fail_request(NonZeroU32::MIN, None, Failure::General).unwrap();
    assert_eq!(write(&mut patient(&a[0], &b[0])), None);
    assert_eq!(write(&mut patient(&b[0], &a[0])), Some(Failure::General));
}

#[test]
fn a_request_outlasts_a_short_cut() {
    let (fabric, [a, b, _]) = cluster(IB);
    let (mut a, mut b) = patient(&a[0], &b[0]);
    b.qp.receive(0, b.take()).unwrap();
    fabric.links().host("b").cut().unwrap();
    a.qp.post(Request::send(b"late")).unwrap();
    assert!(b.cq.wait_timeout(MOMENT).unwrap().is_none() && a.cq.poll().unwrap().is_none());
    fabric.links().host("b").heal().unwrap();
    assert_eq!(&b.next().into_buffer().unwrap()[..], b"late");
    a.next().check().unwrap();
}

#[rstest]
fn requests_whose_answers_are_lost_are_carried_out_once(#[values(true, false)] heals: bool) {
    let (fabric, [a, b, _]) = cluster(IB);
    let near = if heals { End::new(&a[0]) } else { hasty(&a[0], PathOptions::new()) };
    let (mut a, b) = near.connected(End::<Rc>::new(&b[0]));
    let table = b.expose(8, everything());
    fabric.links().between("b", "a").one_way().cut().unwrap();
    (0..3).for_each(|_| {
        a.qp.post(Request::fetch_add(a.holding(&[0; 8]), table.remote(), 1)).unwrap()
    });
    assert!(a.cq.wait_timeout(MOMENT).unwrap().is_none());
    assert_eq!(table.words()[0].load(Relaxed), 3);
    if heals {
        fabric.links().heal().unwrap();
        assert_eq!([(); 3].map(|()| a.next().into_buffer().unwrap()[0]), [0, 1, 2]);
    } else {
        let failures = [(); 3].map(|()| a.next().failure().unwrap());
        assert_eq!(failures, [Failure::RetryExceeded, Failure::Flushed, Failure::Flushed]);
    }
    assert_eq!(table.words()[0].load(Relaxed), 3);
}

#[test]
fn delayed_requests_travel_side_by_side_and_their_answers_take_as_long() {
    const DELAY: Duration = Duration::from_millis(200);
    let (fabric, [a, b, _]) = cluster(IB);
    let (mut a, mut b) = patient(&a[0], &b[0]);
    (0..DEPTH).for_each(|_| b.qp.receive(0, b.take()).unwrap());
    fabric.links().set_delay(DELAY).unwrap();
    let start = Instant::now();
    (0..DEPTH as u8).for_each(|n| a.qp.post(Request::send(&[n]).id(n.into())).unwrap());
    for n in 0..DEPTH as u8 {
        assert_eq!(&b.next().into_buffer().unwrap()[..], [n]);
        assert!(start.elapsed() >= DELAY);
    }
    for n in 0..DEPTH {
        assert_eq!(a.next().id(), u64::from(n));
        assert!(start.elapsed() >= 2 * DELAY);
    }
    assert!(start.elapsed() < DEPTH * DELAY, "they went one at a time");
}

#[test]
fn a_delay_that_outlasts_the_retries_fails_the_request() {
    let (fabric, [a, b, _]) = cluster(IB);
    fabric.links().between("a", "b").set_delay(Duration::from_secs(30)).unwrap();
    assert_eq!(reach([[&a[0], &b[0]]]), [false]);
}

/// Each message is checked, and so is the order of both queues.
#[test]
fn a_stream_comes_whole_through_random_faults() {
    const MESSAGES: u64 = 1500;
    let (fabric, [a, b, _]) = cluster(ROCE);
    let ((mut a, mut b), mut random) = (patient(&a[1], &b[1]), fastrand::Rng::with_seed(7));
    (0..DEPTH).for_each(|_| b.qp.receive(0, b.take()).unwrap());
    let (mut posted, mut completed, mut received) = (0, 0, 0);
    while completed < MESSAGES || received < MESSAGES {
        let [from, to] = if random.bool() { ["a", "b"] } else { ["b", "a"] };
        let link = fabric.links().between(from, to).one_way();
        match random.u8(..40) {
            0 => link.cut().unwrap(),
            1 | 2 => link.set_delay(Duration::from_micros(random.u64(..500))).unwrap(),
            3..8 => link.heal().unwrap(),
            _ => {}
        }
        if posted < MESSAGES.min(completed + u64::from(DEPTH)) {
            a.qp.post(Request::send(a.holding(&posted.to_ne_bytes())).id(posted)).unwrap();
            posted += 1;
        }
        if let Some(done) = a.cq.poll().unwrap() {
            assert_eq!((done.failure(), done.id()), (None, completed));
            completed += 1;
        }
        if let Some(got) = b.cq.poll().unwrap() {
            assert_eq!(&got.into_buffer().unwrap()[..], received.to_ne_bytes());
            b.qp.receive(0, b.take()).unwrap();
            received += 1;
        }
    }
    sleep(MOMENT);
    assert!(b.cq.poll().unwrap().is_none());
}

#[rstest]
fn a_seed_decides_which_datagrams_are_lost(#[values(IB, ROCE)] link_layer: LinkLayer) {
    let survivors = |seed| {
        let (fabric, [a, b, _]) = cluster(link_layer);
        let [mut a, mut b] = [&a[0], &b[0]].map(End::<Ud>::new);
        fabric.links().between("a", "b").one_way().set_loss(0.25, seed).unwrap();
        let to = a.qp.destination(&b.qp.endpoint()).unwrap();
        b.qp.receive(0, b.take()).unwrap();
        let mut arrives = |_: &u32| {
            a.qp.post(Request::send_to(b"x", &to)).unwrap();
            a.next().check().unwrap();
            let Some(got) = b.cq.poll().unwrap() else { return false };
            // The way back is sound, and is found from the datagram's header.
            a.qp.receive(0, a.take()).unwrap();
            b.qp.post(Request::send_to(b"y", &b.qp.sender_of(&got).unwrap())).unwrap();
            [&mut a, &mut b].map(End::next).iter().for_each(|it| it.check().unwrap());
            b.qp.receive(0, b.take()).is_ok()
        };
        Vec::from_iter((0..400).filter(&mut arrives))
    };
    let [first, again, other] = [1, 1, 2].map(survivors);
    assert!((260..340).contains(&first.len()), "{}", first.len());
    assert!(first == again && first != other);
}

/// An end at its host's own address.
fn on_roce(context: &Context, kind: GidKind) -> End {
    hasty(context, PathOptions::new().gid(GidFilter::new().netdev("lo").kind(kind)))
}

#[rstest]
#[case(GidKind::RoceV1, None)]
#[case(GidKind::RoceV2, Some(Failure::RetryExceeded))]
fn both_ends_need_one_version_of_roce(#[case] theirs: GidKind, #[case] failure: Option<Failure>) {
    let (_fabric, [a, b, _]) = cluster(ROCE);
    assert_eq!(
        write(&mut on_roce(&a[0], GidKind::RoceV1).connected(on_roce(&b[0], theirs))),
        failure
    );
}

#[test]
fn a_gid_that_nobody_has_times_out_when_the_qp_is_connected() {
    let (fabric, [a, b, _]) = cluster(ROCE);
    let [near, far] = [&a[0], &b[0]].map(|it| on_roce(it, GidKind::RoceV2));
    fabric.ports().host("b").set_gid(3, None).unwrap();
    let refusal = assert_says(
        near.qp.connect(&far.qp.endpoint()),
        "no Ethernet port of the fabric has the GID",
    );
    assert_eq!(refusal.errno(), Errno::ETIMEDOUT as i32);
}
