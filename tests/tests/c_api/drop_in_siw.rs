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

/// siw fails a connection if data arrives together with the reply. ucmatose's server sends at once, and so do
/// rdma-core's rsockets. It also fails the last send of perftest's server if the client has closed by then. Such a
/// run is repeated.
fn between(server: Library, client: Library, tool: impl Fn(&Ends)) {
    let is_race = |report: &str| {
        report.contains("Failed to close connection between server and client")
            || report.contains("RDMA_CM_EVENT_CONNECT_ERROR, error: -22")
            || server == Library::RdmaCore && report.contains("rconnect: Invalid argument")
    };
    on_siw(|| despite_race(is_race, || tool(&Ends::between(server, client, SIW_ADDRESS))));
}

fn at_both_ends(tool: impl Fn(&Ends)) {
    between(Library::under_test(), Library::under_test(), tool);
}

#[test]
fn rping() {
    at_both_ends(Ends::rping);
}

#[test]
fn ucmatose() {
    at_both_ends(Ends::ucmatose);
}

#[test]
fn rdma_server_and_client() {
    at_both_ends(Ends::rdma_server_and_client);
}

#[test]
fn cmtime() {
    at_both_ends(|ends| ends.cmtime(10));
}

#[rstest]
fn rstream(#[values("blocking", "nonblocking", "async")] mode: &str) {
    at_both_ends(|ends| ends.rstream(&format!("-T {mode}")));
}

#[test]
fn riostream() {
    at_both_ends(|ends| ends.riostream(""));
}

#[test]
fn rcopy() {
    at_both_ends(Ends::rcopy);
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
    between(server, client, |ends| tool(ends, "-T blocking"));
}

#[rstest]
fn perftest(#[values("send", "write", "read")] verb: &str, #[values("lat", "bw")] measure: &str) {
    let tool = format!("ib_{verb}_{measure} -d siw0 -s 2048");
    at_both_ends(|ends| ends.perftest(&tool, 200));
}

#[test]
fn devinfo_prints_what_it_prints_on_rdma_core() {
    on_siw(|| {
        let tool = Program::new("ibv_devinfo").options("-v -d siw0");
        pretty_assertions::assert_eq!(tool.run(), tool.on(Library::RdmaCore).run());
    });
}
