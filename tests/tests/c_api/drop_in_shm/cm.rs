//! The programs that connect through librdmacm.

use ibvrs_tests::{Ends, OrdinaryUser};
use rstest::rstest;

#[track_caller]
fn on_shm0(body: impl FnOnce(Ends)) {
    body(Ends::on_shm0(&OrdinaryUser::new()));
}

#[test]
fn rping() {
    on_shm0(|ends| ends.rping());
}

#[test]
fn ucmatose() {
    on_shm0(|ends| ends.ucmatose());
}

#[test]
fn udaddy() {
    on_shm0(|ends| ends.udaddy());
}

#[rstest]
fn udpong(#[values("", "-T nonblocking", "-T async")] options: &str) {
    on_shm0(|ends| ends.udpong(options));
}

#[test]
fn mckey() {
    on_shm0(|ends| ends.mckey());
}

#[test]
fn rdma_server_and_client() {
    on_shm0(|ends| ends.rdma_server_and_client());
}

#[test]
fn cmtime() {
    on_shm0(|ends| ends.cmtime(100));
}

#[rstest]
#[case::blocking("-T blocking -T resolve")]
#[case::nonblocking("-T nonblocking")]
#[case::polled("-T async")]
#[case::asleep_in_poll("-T async -T blocking")]
fn rstream(#[case] options: &str) {
    on_shm0(|ends| ends.rstream(options));
}

#[rstest]
fn riostream(#[values("blocking", "nonblocking", "async")] mode: &str) {
    on_shm0(|ends| ends.riostream(&format!("-T {mode}")));
}

#[test]
fn rcopy() {
    on_shm0(|ends| ends.rcopy());
}

#[test]
fn netpipe_under_rspreload() {
    on_shm0(|ends| ends.netpipe_under_rspreload());
}

#[rstest]
fn perftest(
    #[values("write", "read", "send", "atomic")] verb: &str,
    #[values("lat", "bw")] measure: &str,
) {
    on_shm0(|ends| ends.perftest(&format!("ib_{verb}_{measure} -d shm0"), 200));
}
