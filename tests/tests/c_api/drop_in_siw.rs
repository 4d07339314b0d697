//! Debian's unmodified programs on siw0, where every connection goes through librdmacm.

use ibvrs_tests::{Ends, Guest, Kernel, Library, Program, SIW_ADDRESS, despite_race};
use rstest::rstest;

/// Runs `body` in a guest whose only device is siw0, so that no traffic can take another way.
#[track_caller]
fn on_siw(body: impl FnOnce()) {
    static GUEST: Guest = Guest::new(Kernel::Linux6_12);
    let modules = ibvrs_tests::modules();
    GUEST.run(|| {
        ibvrs_tests::add_siw0(&modules);
        ibvrs_tests::shell("[[ ! -e /sys/class/infiniband/rxe0 ]] || rdma link delete rxe0");
        body();
    });
}

/// Runs `tool` on siw0. It gets two more attempts if a side fails, with no sign of `progress`.
///
/// A few connections in a hundred are lost to two races, on rdma-core too. siw drops a first message
/// that arrives before `siw_accept` has handed the socket to the QP, and both sides wait for ever.
/// And perftest's client may ask for its second connection before the server listens again.
fn between(server: Library, client: Library, progress: &[&str], tool: impl Fn(&Ends)) {
    on_siw(|| {
        let ends = Ends::between(server, client, SIW_ADDRESS).limit_seconds(15);
        despite_race(|report| !progress.iter().any(|sign| report.contains(sign)), || tool(&ends));
    });
}

fn at_both_ends(progress: &[&str], tool: impl Fn(&Ends)) {
    between(Library::under_test(), Library::under_test(), progress, tool);
}

/// The rsocket examples print nothing between connecting and their verdict: a result, which
/// starts with the run's name, or a complaint about the data.
const VERDICT: [&str; 2] = ["\ncustom ", "verification failed"];

#[test]
fn rping() {
    at_both_ends(&["ping data: "], Ends::rping);
}

#[test]
fn ucmatose() {
    at_both_ends(&["data transfers complete"], Ends::ucmatose);
}

#[test]
fn rdma_server_and_client() {
    at_both_ends(&[": end 0"], Ends::rdma_server_and_client);
}

#[test]
fn cmtime() {
    at_both_ends(&["disconnecting"], |ends| ends.cmtime(10));
}

#[rstest]
fn rstream(#[values("blocking", "nonblocking", "async")] mode: &str) {
    at_both_ends(&VERDICT, |ends| ends.rstream(&format!("-T {mode}")));
}

#[test]
fn riostream() {
    at_both_ends(&VERDICT, |ends| ends.riostream(""));
}

#[test]
fn rcopy() {
    at_both_ends(&["transferring"], Ends::rcopy);
}

/// iWARP has no immediate data, so rsockets frame their messages in another way.
#[rstest]
#[case::our_server(Library::under_test(), Library::RdmaCore)]
#[case::our_client(Library::RdmaCore, Library::under_test())]
fn rsockets_crossed(
    #[case] server: Library,
    #[case] client: Library,
    #[values(Ends::rstream, Ends::riostream)] tool: fn(&Ends, &str),
) {
    between(server, client, &VERDICT, |ends| tool(ends, "-T blocking"));
}

#[rstest]
fn perftest(#[values("send", "write", "read")] verb: &str, #[values("lat", "bw")] measure: &str) {
    let tool = format!("ib_{verb}_{measure} -d siw0 -s 2048");
    at_both_ends(&["#bytes"], |ends| ends.perftest(&tool, 200));
}

#[test]
fn devinfo_prints_what_it_prints_on_rdma_core() {
    on_siw(|| {
        let tool = Program::new("ibv_devinfo").options("-v -d siw0");
        pretty_assertions::assert_eq!(tool.run(), tool.on(Library::RdmaCore).run());
    });
}
