//! `ibvrs events`.

use ibvrs_tests::{control_fakehca, shell};

use super::in_guest;
use crate::follower::Follower;

#[test]
fn it_follows_each_device_until_that_has_gone() {
    in_guest(|sandbox, fakehca| {
        fakehca.load("");
        let mut all = Follower::start(sandbox, "--json", "rxe0, fake0");
        let mut one = Follower::start(sandbox, "fake0 --json", "fake0");
        for (command, port, event) in [
            ("state 2 1", 2, "IBV_EVENT_PORT_ERR"),
            ("state 2 4", 2, "IBV_EVENT_PORT_ACTIVE"),
            ("lid 1 7 0", 1, "IBV_EVENT_LID_CHANGE"),
            ("pkey 2 4 8002", 2, "IBV_EVENT_PKEY_CHANGE"),
            ("sm 1 9", 1, "IBV_EVENT_SM_CHANGE"),
            ("event 17 1 2", 2, "IBV_EVENT_CLIENT_REREGISTER"),
            ("event 18 1 1", 1, "IBV_EVENT_GID_CHANGE"),
        ] {
            control_fakehca(command);
            all.sees("fake0", Some(port), event);
            one.sees("fake0", Some(port), event);
        }

        shell("rmmod fakehca");
        all.sees("fake0", None, "IBV_EVENT_DEVICE_FATAL");
        one.sees("fake0", None, "IBV_EVENT_DEVICE_FATAL");
        one.ends();

        shell("ip link set rdma0 down");
        all.sees("rxe0", Some(1), "IBV_EVENT_PORT_ERR");
    });
}
