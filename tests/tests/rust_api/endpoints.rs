//! What is exchanged to connect, and the choice of a path.

use libibverbs_rs::*;

use crate::rig::*;

const ENDPOINT: [u8; 32] = *b"\x01\x02\x03\x10\x00\x01\x02\x03\x00\x0a\x0b\x0c\x00\x07\x00\x00\
    \xfe\x80\x00\x00\x00\x00\x00\x00\x00\x00\x00\x00\x00\x00\x00\x09";

#[test]
fn the_formats_are_fixed() {
    let endpoint = Endpoint::from_bytes(ENDPOINT).unwrap();
    assert_eq!((endpoint.qp_number(), endpoint.lid()), (0x01_0203, 7));
    assert_eq!((endpoint.gid().to_string(), endpoint.to_bytes()), ("fe80::9".into(), ENDPOINT));
    let json = serde_json::to_value(endpoint).unwrap();
    assert_eq!(
        (&json, serde_json::from_value(json.clone()).ok()),
        (&serde_json::json!(ENDPOINT), Some(endpoint))
    );

    let (remote, bytes) =
        (Remote::new(0x0102, 3, 4), *b"\0\0\0\0\0\0\x01\x02\0\0\0\0\0\0\0\x03\0\0\0\x04");
    assert_eq!((remote.to_bytes(), Remote::from_bytes(bytes)), (bytes, remote));
    assert_eq!(serde_json::to_string(&remote).unwrap(), r#"{"address":258,"length":3,"key":4}"#);
}

#[test]
fn bytes_that_are_no_endpoint_are_refused() {
    for (at, byte, cause) in [
        (0, 2, "format is 2"),
        (1, 0, "no type of QP"),
        (2, 6, "no MTU"),
        (4, 1, "24 bits"),
        (8, 1, "24 bits"),
    ] {
        let mut bytes = ENDPOINT;
        bytes[at] = byte;
        assert_says(Endpoint::from_bytes(bytes), cause);
        assert_says(serde_json::from_value::<Endpoint>(serde_json::json!(bytes)), cause);
    }
}

#[test]
fn a_part_of_a_remote_range_stays_within_it() {
    let remote = Remote::new(u64::MAX - 4, 8, 1);
    assert_eq!(remote.get(2..=3), Some(Remote::new(u64::MAX - 2, 2, 1)));
    assert_eq!([remote.get(..9), remote.get(6..), remote.get(..=usize::MAX)], [None; 3]);
}

#[test]
fn a_path_that_cannot_be_had_is_named() {
    let [context] = contexts();
    let (End { qp, cq, pd, .. }, path) = (End::<Rc>::new(&context), PathOptions::new);
    let with = |path| pd.qp_builder::<Rc>(&cq).path(path).build();
    assert_says(with(path().port(9)), "port");
    assert_says(with(path().gid(GidFilter::new().netdev("absent0"))), "no GID that matches");
    assert_says(with(path().partition(0x1234)), "has no P_Key 0x1234");
    assert_says(with(path().retries(8)), "retries");
    assert_says(with(path().mtu(1500)), "the MTU is 1500");
    assert_says(with(path().read_depth(0)), "read depth");
    let datagrams = pd.create_qp::<Ud>(&cq).unwrap();
    assert_says(qp.connect(&datagrams.endpoint()), "the peer is an IBV_QPT_UD");
    assert_eq!(
        (qp.state().unwrap(), datagrams.state().unwrap()),
        (QpState::Init, QpState::ReadyToSend)
    );
}

#[test]
fn a_send_gives_up_after_its_rnr_retries() {
    let impatient =
        |context| End::<Rc>::with(&context, |it| it.path(PathOptions::new().rnr_retries(1)));
    let [a, b] = contexts().map(impatient);
    let (mut a, _b) = a.connected(b);
    assert_eq!(a.execute(Request::send(b"unwanted")).failure(), Some(Failure::RnrRetryExceeded));
}

#[test]
fn one_ends_mtu_and_read_depth_serve_the_connection() {
    let ([a, b], narrow) = (contexts(), PathOptions::new().mtu(256).read_depth(1));
    let (mut a, b) = End::<Rc>::with(&a, |it| it.path(narrow)).connected(End::new(&b));
    assert_eq!(a.qp.endpoint().to_bytes()[2], 1, "the code of 256 bytes");
    // Ends that disagreed would fail a message of several packets.
    let (theirs, mut ours) = (b.expose(4096, Access::READ), a.pd.allocate(4096).unwrap());
    theirs.write(0, &[7; 4096]);
    let (front, rest) = ours.slice_mut(..).split_at(2048);
    let read = |into| Request::read(into, theirs.remote().get(..2048).unwrap());
    a.cq.scope(|scope| {
        [front, rest].into_iter().try_for_each(|it| Ok(scope.post(&mut a.qp, read(it))?))
    })
    .unwrap();
    assert_eq!(ours[..], [7; 4096]);
}

#[test]
fn a_send_waits_as_long_as_the_receivers_rnr_timer() {
    let ([a, b], timer) = (contexts(), std::time::Duration::from_millis(100));
    let a = End::<Rc>::with(&a, |it| it.path(PathOptions::new().rnr_retries(2)));
    let (mut a, _b) = a.connected(End::with(&b, |it| it.path(PathOptions::new().rnr_timer(timer))));
    let start = std::time::Instant::now();
    assert_eq!(a.execute(Request::send(b"unwanted")).failure(), Some(Failure::RnrRetryExceeded));
    assert!(start.elapsed() >= timer);
}

#[test]
fn a_port_has_the_speed_of_its_lanes() {
    let context = shm::Fabric::private().unwrap().open().unwrap();
    assert_eq!(context.port(1).unwrap().speed(), Some(100_000_000_000));
}

#[test]
fn a_device_that_is_not_there_is_named() {
    assert_says(Discovery::new().shm(true).open_named("absent0"), r#"no device "absent0""#);
}
