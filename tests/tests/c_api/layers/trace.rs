//! `ibvrs run --trace`.

use std::fs;

use ibvrs_tests::{OrdinaryUser, free_port, take_the_cores};
use serde_json::Value;

/// The file's size and its contents.
fn trace(script: &str) -> (usize, Value) {
    let user = OrdinaryUser::new();
    let _cores = take_the_cores();
    user.ibvrs_run_with("--trace trace.json", "sh")
        .arg("-ec")
        .arg(script)
        .arg(free_port().to_string())
        .run();
    let text = fs::read_to_string(user.home().join("trace.json")).unwrap();
    (text.len(), serde_json::from_str(&text).unwrap())
}

#[test]
fn it_has_the_calls_requests_and_connections_of_all_processes() {
    let (_, trace) = trace(
        "cp $(command -v rping) 'a\"b'; './a\"b' -s -C 5 -p $0 & sleep 0.5; rping -c -a 127.0.0.1 -C 5 -p $0; wait $!",
    );
    let events = trace["traceEvents"].as_array().unwrap();
    let count = |phase: &str, name: &str| {
        events
            .iter()
            .filter(|it| it["ph"] == phase && it["name"].as_str().unwrap().ends_with(name))
            .count()
    };
    for name in ["a\"b", "rping"] {
        assert!(events.iter().any(|it| it["ph"] == "M" && it["args"]["name"] == name), "{name}");
    }
    let expected = [
        ("X", "ibv_create_qp", 2),
        ("X", "rdma_connect", 1),
        ("i", "RDMA_CM_EVENT_ESTABLISHED", 2),
        ("b", "IBV_WR_RDMA_READ", 5),
        ("e", "IBV_WR_RDMA_WRITE", 5),
    ];
    for (phase, name, wanted) in expected {
        assert_eq!(count(phase, name), wanted, "{name}");
    }
    assert!(
        count("b", "") == count("e", "")
            && count("X", "ibv_post_send") >= 20
            && trace["droppedEvents"] == 0
    );
}

#[test]
fn a_long_run_keeps_its_set_up_and_its_end_in_a_bounded_file() {
    let tool = "ib_write_bw -F -N -s 8 -n 200000 -p $0";
    let (size, trace) = trace(&format!(
        "{tool} & until ss -Hltn \"sport = $0\" | grep -q .; do sleep 0.05; done; {tool} 127.0.0.1; wait $!"
    ));
    assert!(size < 32 << 20 && trace["droppedEvents"].as_u64() > Some(200_000), "{size}");
    let events = trace["traceEvents"].as_array().unwrap();
    for name in ["ibv_open_device", "ibv_post_send", "ibv_destroy_qp"] {
        assert!(events.iter().any(|it| it["name"] == name), "{name}");
    }
}
