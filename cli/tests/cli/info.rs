//! `ibvrs info` on shm0. `kernel_devices` compares it with sysfs.

use serde_json::{Value, json};

use crate::sandbox::{Sandbox, assert_fails, stdout};
use crate::subject::Subject;

#[test]
fn it_shows_both_tables_without_their_holes_and_marks_one_gid() {
    let sandbox = Sandbox::new();
    let _member = Subject::start(&sandbox);
    for fault in ["gid 0 ::", "gid 3 fe80::3", "gid 6 fe80::6", "pkey 5 0x12"] {
        stdout(&mut sandbox.ibvrs(&format!("fault {fault}")));
    }

    let listing: Value =
        serde_json::from_str(&stdout(&mut sandbox.ibvrs("info shm0 --json"))).unwrap();
    let (device, port) = (&listing["devices"][0], &listing["devices"][0]["ports"][0]);
    assert_eq!(port["gid_index"], 3);
    assert_eq!(port["pkeys"][1], json!({ "index": 5, "pkey": "0x0012", "full_member": false }));

    let guid = device["guid"].as_str().unwrap();
    let expected = format!(
        "\
shm0: InfiniBand transport, GUID {guid}, provider shm

shm0 port 1: active, InfiniBand, MTU 4096, LID 1

  INDEX  GID      TYPE  INTERFACE
      3  fe80::3  IB    -          <- use this
      6  fe80::6  IB    -

  INDEX  P_KEY   MEMBERSHIP
      0  0xffff  full
      5  0x0012  limited"
    );
    assert_eq!(stdout(sandbox.ibvrs("info shm0").env("IBVRS_SHM", "0")), expected);
}

#[test]
fn a_device_that_does_not_exist_is_a_failure() {
    for command in ["info", "events"] {
        let sandbox = Sandbox::new();
        assert_fails(&mut sandbox.ibvrs(&format!("{command} absent0")), 1, "no device \"absent0\"");
    }
}
