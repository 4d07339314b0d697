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
fn a_device_that_is_not_there_is_named() {
    assert_says(Discovery::new().shm(true).open_named("absent0"), r#"no device "absent0""#);
}
