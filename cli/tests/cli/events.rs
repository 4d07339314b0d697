//! `ibvrs events` on shm0. `kernel_devices` has it on a real kernel.

use ibvrs_tests::Refusal;

use crate::follower::Follower;
use crate::sandbox::{Sandbox, assert_fails, stdout};

#[test]
fn each_fault_is_a_line_at_once_until_the_device_is_removed() {
    let sandbox = Sandbox::new();
    let mut json = Follower::start(&sandbox, "shm0 --json", "shm0");
    let mut text = Follower::start(&sandbox, "shm0", "shm0");
    for (fault, port, event) in [
        ("port-down", Some(1), "IBV_EVENT_PORT_ERR"),
        ("port-up", Some(1), "IBV_EVENT_PORT_ACTIVE"),
        ("gid 1 fe80::1", Some(1), "IBV_EVENT_GID_CHANGE"),
        ("pkey 1 0x8001", Some(1), "IBV_EVENT_PKEY_CHANGE"),
        ("remove", None, "IBV_EVENT_DEVICE_FATAL"),
    ] {
        stdout(&mut sandbox.ibvrs(&format!("fault {fault}")));
        json.sees("shm0", port, event);
        let source = if port.is_some() { "shm0 port 1" } else { "shm0" };
        assert_eq!(text.line().split_once(' ').unwrap().1, format!("{source}: {event}"));
    }
    json.ends();
    text.ends();
}

#[test]
fn it_does_not_wait_where_there_is_no_device() {
    Refusal::Netlink.impose();
    let sandbox = Sandbox::new();
    let mut events = sandbox.ibvrs("events");
    events.env("SYSFS_PATH", sandbox.path("absent")).env("IBVRS_SHM", "0");
    assert_fails(&mut events, 1, "no usable RDMA device");
}
