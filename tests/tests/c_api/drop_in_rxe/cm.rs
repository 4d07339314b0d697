//! The programs that connect through librdmacm, with our libraries at both ends or at one.

use ibvrs_tests::{Ends, Library, Program, RXE_ADDRESS};
use rstest::rstest;

use self::Tested::{Both, Client, Server};
use super::Setting::{self, Linux6_1, Linux6_12};

/// Which ends run on the libraries under test. The other runs on rdma-core.
#[derive(Clone, Copy)]
enum Tested {
    Both,
    Server,
    Client,
}

impl Tested {
    #[track_caller]
    fn run(self, body: impl FnOnce(Ends)) {
        self.run_on(Linux6_12, body);
    }

    #[track_caller]
    fn run_on(self, setting: Setting, body: impl FnOnce(Ends)) {
        let (tested, other) = (Library::under_test(), Library::RdmaCore);
        let (server, client) = match self {
            Both => (tested, tested),
            Server => (tested, other),
            Client => (other, tested),
        };
        setting.run(|| body(Ends::between(server, client, RXE_ADDRESS)));
    }
}

#[rstest]
fn rping(#[values(Both, Server, Client)] tested: Tested) {
    tested.run(|ends| ends.rping());
}

#[rstest]
#[case::our_librdmacm_on_their_libibverbs(Library::RdmaCore, Library::under_test())]
#[case::their_librdmacm_on_our_libibverbs(Library::under_test(), Library::RdmaCore)]
fn rping_with(#[case] verbs: Library, #[case] cm: Library) {
    Linux6_12.run(|| {
        let side = Program::new("env").on_mixed(verbs, cm);
        Ends::new(side.clone(), side, RXE_ADDRESS).rping();
    });
}

#[test]
fn rping_and_rstream_on_linux_6_1() {
    Both.run_on(Linux6_1, |ends| {
        ends.rping();
        ends.rstream("-T blocking");
    });
}

#[rstest]
fn ucmatose(#[values(Both, Server, Client)] tested: Tested) {
    tested.run(|ends| ends.ucmatose());
}

#[rstest]
fn udaddy(#[values(Both, Server, Client)] tested: Tested) {
    tested.run(|ends| ends.udaddy());
}

#[rstest]
fn rdma_server_and_client(#[values(Both, Server, Client)] tested: Tested) {
    tested.run(|ends| ends.rdma_server_and_client());
}

#[rstest]
fn cmtime(#[values(Both, Server, Client)] tested: Tested) {
    tested.run(|ends| ends.cmtime(10));
}

/// rdma-core's client never polls here: it gives up if the server closes before it has read all.
#[rstest]
#[case::blocking(Both, "-T blocking -T resolve")]
#[case::nonblocking(Both, "-T nonblocking")]
#[case::polled(Both, "-T async")]
#[case::asleep_in_poll(Both, "-T async -T blocking")]
#[case::blocking_server(Server, "-T blocking")]
#[case::blocking_client(Client, "-T blocking")]
#[case::nonblocking_server(Server, "-T nonblocking")]
#[case::polled_client(Client, "-T async")]
fn rstream(#[case] tested: Tested, #[case] options: &str) {
    tested.run(|ends| ends.rstream(options));
}

#[rstest]
fn riostream(#[values(Both, Server, Client)] tested: Tested) {
    tested.run(|ends| ends.riostream(""));
}

#[rstest]
fn rcopy(#[values(Both, Server, Client)] tested: Tested) {
    tested.run(|ends| ends.rcopy());
}

/// Not crossed, as rdma-core's datagram rsockets cannot connect on RoCE.
#[rstest]
fn udpong(#[values("blocking", "async")] mode: &str) {
    Both.run(|ends| ends.udpong(&format!("-T {mode}")));
}

#[test]
fn netpipe_under_rspreload() {
    Both.run(|ends| ends.netpipe_under_rspreload());
}

/// The tools share their code for `-R`, and shm0 runs all eight.
#[rstest]
#[case::send(Both, "ib_send_lat")]
#[case::write(Both, "ib_write_bw -t 16 -s 2048")]
#[case::read(Server, "ib_read_bw -t 16 -s 2048")]
#[case::atomic(Client, "ib_atomic_lat")]
fn perftest(#[case] tested: Tested, #[case] tool: &str) {
    tested.run(|ends| ends.perftest(&format!("{tool} -d rxe0"), 20));
}
