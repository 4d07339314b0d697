//! `ibvrs devices`, and when shm0 is on.

use std::fs;

use ibvrs_tests::shell;
use serde_json::{Value, json};

use super::in_guest;
use crate::sandbox::{IBVRS, stdout};

/// One test, as it takes the guest's device away step by step.
#[test]
fn shm0_stays_off_until_the_last_device_has_gone() {
    in_guest(|sandbox, _| {
        let ibvrs = |arguments| stdout(&mut sandbox.ibvrs(arguments));
        let listing = || serde_json::from_str::<Value>(&ibvrs("devices --json")).unwrap();
        let shm_variable = || ibvrs("run printenv IBVRS_SHM");

        let Value::Array(devices) = listing()["devices"].take() else { panic!("no list") };
        let [rxe0] = &devices[..] else { panic!("{devices:#?}") };
        assert_eq!([&rxe0["name"], &rxe0["provider"]], ["rxe0", "rxe"]);
        assert_eq!(rxe0["guid"], shell("cat /sys/class/infiniband/rxe0/node_guid"));
        let port = &rxe0["ports"][0];
        assert_eq!([&port["link_layer"], &port["gids"][1]["type"]], ["Ethernet", "RoCE v2"]);
        assert_eq!(shm_variable(), "0");

        shell("rm /dev/infiniband/uverbs0");
        assert_eq!(listing()["devices"], json!([]));
        assert_eq!(listing()["unusable"][0]["name"], "rxe0");
        let text = ibvrs("devices");
        assert!(text.starts_with("No usable RDMA device"), "{text}");
        assert!(text.contains("\nrxe0 is unusable: /dev/infiniband/uverbs0"), "{text}");
        assert_eq!(shm_variable(), "0");

        shell("rdma link delete rxe0");
        assert_eq!(shm_variable(), "1");
    });
}

#[test]
fn a_listing_costs_the_same_for_each_device_and_reads_no_p_key() {
    const DEVICES: usize = 4;
    in_guest(|sandbox, _| {
        shell(&format!(
            "for n in {{2..{DEVICES}}}; do
                 ip link add many$n group 77 type dummy; rdma link add rxe$n type rxe netdev many$n
             done"
        ));
        let log = sandbox.path("calls");
        let mut strace = sandbox.command("strace");
        strace.args(["-f", "--seccomp-bpf", "-e", "trace=%file", "-o"]).arg(&log);
        let text = stdout(strace.args([IBVRS, "devices"]).env("IBVRS_PROVIDERS", "hosted"));
        shell(&format!("for n in {{2..{DEVICES}}}; do rdma link delete rxe$n; done"));
        shell("ip link delete group 77");

        let calls = fs::read_to_string(log).unwrap();
        assert_eq!(text.matches("(rdma-core").count(), DEVICES, "{text}");
        let probes = calls.matches("/dev/infiniband/uverbs").count();
        assert!((DEVICES..=6 * DEVICES).contains(&probes), "{probes} calls name a node");
        assert!(!calls.contains("/pkeys/"));
    });
}
