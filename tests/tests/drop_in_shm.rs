//! Debian's unmodified programs on shm0, started by an ordinary user with `ibvrs run`.

use ibvrs_tests::OrdinaryUser;
use rstest::rstest;

#[rstest]
fn perftest_at_every_size(
    #[values("write", "read", "send")] verb: &str,
    #[values("lat", "bw")] measure: &str,
) {
    let user = OrdinaryUser::new();
    let tool = user.ibvrs_run(format!("ib_{verb}_{measure}")).options("-d shm0 -a");
    let two_bytes_to_8_mib: Vec<u64> = (1..=23).map(|power| 1 << power).collect();
    assert_eq!(ibvrs_tests::perftest(tool, 20, "127.0.0.1"), two_bytes_to_8_mib);
}

/// Nothing but the device is chosen, and the count wraps every queue.
#[rstest]
fn perftest(
    #[values("write", "read", "send", "atomic")] verb: &str,
    #[values("lat", "bw")] measure: &str,
) {
    let user = OrdinaryUser::new();
    let tool = user.ibvrs_run(format!("ib_{verb}_{measure}")).options("-d shm0");
    ibvrs_tests::perftest(tool, 1000, "127.0.0.1");
}

#[rstest]
#[case::polling("-c")]
#[case::events("-c -e")]
fn rc_pingpong(#[case] options: &str) {
    let user = OrdinaryUser::new();
    ibvrs_tests::pingpong(
        user.ibvrs_run("ibv_rc_pingpong").options("-d shm0").options(options),
        1000,
    );
}

/// The programs that connect through librdmacm, less those that need UD.
mod cm {
    use ibvrs_tests::Ends;

    use super::*;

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
}
