//! `ibvrs devices`, and when shm0 is on.

use ibvrs_tests::shell;
use serde_json::{Value, json};

use super::in_guest;
use crate::sandbox::stdout;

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
