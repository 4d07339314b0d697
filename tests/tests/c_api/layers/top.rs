//! `ibvrs top`.

use ibvrs_tests::{OrdinaryUser, free_port, take_the_cores};
use rstest::rstest;
use serde_json::Value;

#[rstest]
fn it_shows_both_ends_of_a_stream(#[values("shm0", "mlx5_0")] device: &str) {
    // The copy's name tells it from the programs of other tests.
    const SCRIPT: &str = r#"
        cp "$(command -v ib_send_bw)" "bw$1"
        pair() { "./bw$1" -d "$0" -p "$1" -F -s 1000 -t 20 -r 100 -Q 1 -D 60 "${@:2}" >&2; }
        pair "$1" &
        until ss -Hltn "sport = $1" | grep -q .; do sleep 0.05; done
        pair "$1" 127.0.0.1 &
        until ./ibvrs top --interval 0.2 | grep "bw$1" | grep -c 'RTS .*[sµm]s$' >&2; do :; done
        ./ibvrs top --json --interval 500ms
        pkill -x "bw$1"; wait"#;

    let (user, port) = (OrdinaryUser::new(), free_port());
    let options = if device == "shm0" { "--top" } else { "--top --emulate mlx5" };
    let script = user
        .ibvrs_run_with(options, "bash")
        .arg("-c")
        .arg(SCRIPT)
        .arg(device)
        .arg(port.to_string());
    let _cores = take_the_cores();
    let snapshot: Value =
        serde_json::from_str(&script.env("IBVRS_PROVIDERS", "native").run()).unwrap();

    let own = snapshot["processes"]
        .as_array()
        .unwrap()
        .iter()
        .filter(|it| it["command"] == format!("bw{port}"));
    let [server, client] = <[_; 2]>::try_from(Vec::from_iter(own.map(|it| &it["qps"][0]))).unwrap();
    let (server, client) =
        if server["send"]["messages"] == 0 { (server, client) } else { (client, server) };
    assert_eq!(
        (&client["peer"], &server["peer"]),
        (&server["number"], &client["number"]),
        "{snapshot:#}"
    );
    assert!(
        client["device"] == device
            && client["type"] == "RC"
            && client["state"] == "RTS"
            && client["errors"] == 0,
        "{snapshot:#}"
    );
    let number = |value: &Value| value.as_f64().unwrap();
    for (queue, most) in [(&client["send"], 20.0), (&server["receive"], 100.0)] {
        let size = number(&queue["bytes_per_second"]) / number(&queue["messages_per_second"]);
        assert!(
            (900.0..1100.0).contains(&size) && number(&queue["depth"]) <= 2.0 * most,
            "{snapshot:#}"
        );
    }
    assert!(
        number(&client["mean_completion_ns"]) <= number(&client["longest_completion_ns"]),
        "{snapshot:#}"
    );
}
