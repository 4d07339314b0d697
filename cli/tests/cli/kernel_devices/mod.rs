//! `ibvrs` on a machine that has RDMA devices. All these tests share one boot.

mod devices;
mod doctor;
mod events;
mod info;

use ibvrs_tests::{FakeHca, Guest, Kernel, RXE_ADDRESS, shell};

use crate::sandbox::Sandbox;

static GUEST: Guest = Guest::new(Kernel::Linux6_12);

/// Runs `body` with a new rxe0 as the only device, whatever an earlier test has left.
#[track_caller]
fn in_guest(body: impl FnOnce(&Sandbox, &FakeHca)) {
    let fakehca = FakeHca::build();
    GUEST.run(|| {
        shell(&format!(
            "[[ ! -d /sys/module/fakehca ]] || rmmod fakehca
             for device in $(ls /sys/class/infiniband); do rdma link delete $device; done
             ip address replace {RXE_ADDRESS}/24 dev rdma0; ip link set rdma0 up
             rdma link add rxe0 type rxe netdev rdma0"
        ));
        body(&Sandbox::new(), &fakehca);
    });
}
