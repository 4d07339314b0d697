//! `watch`.

use serde_json::Value;

use super::rig::*;

/// Skips to the next change with these fields.
#[track_caller]
fn sees(watch: &Running, fields: Value) {
    let matches =
        |change: &Value| fields.as_object().unwrap().iter().all(|(key, it)| change[key] == *it);
    while !matches(&watch.json()) {}
}

#[test]
fn every_kind_of_change_is_reported() {
    on_fakehca("", || {
        let (watch, for_people) = (Running::start("watch --json"), Running::start("watch"));
        for started in [watch.line(), for_people.line()] {
            mentions(&started, &["2 InfiniBand ports and 2 interfaces"]);
        }
        control("lid 2 77 0");
        let expected =
            json!({"device": "fake0", "port": 2, "what": "lid", "old": "32", "new": "77"});
        has(&watch.json(), expected);
        mentions(&for_people.line(), &["Z  fake0 port 2: lid 32 -> 77"]);
        drop(for_people);
        control("pkey 1 4 800a");
        has(&watch.json(), json!({"what": "pkey", "index": 4, "old": null, "new": "0x800a"}));
        // The kernel raises no event for this.
        control("gid 1 2 ::");
        has(
            &watch.json(),
            json!({"what": "gid", "index": 2, "old": "fe80::2fa:4e00:0:1021", "new": null}),
        );

        // Changes that are over before they are read.
        watch.signal("STOP");
        control("state 1 1");
        control("state 1 4");
        shell("ip link add link ib0 name brief type ipoib; ip link del brief");
        watch.signal("CONT");
        let mut changes = [(); 4].map(|()| watch.json());
        changes.sort_by_key(|change| change["interface"].is_string());
        has(&changes[0], json!({"port": 1, "what": "state", "old": "active", "new": "down"}));
        has(&changes[1], json!({"port": 1, "what": "state", "old": "down", "new": "active"}));
        has(&changes[2], json!({"interface": "brief", "what": "state", "old": null}));
        has(&changes[3], json!({"interface": "brief", "what": "state", "new": null}));

        bring_up(&["ib0"]);
        sees(&watch, json!({"interface": "ib0", "what": "state", "new": "up"}));
        sees(&watch, json!({"interface": "ib0", "what": "carrier", "new": "on"}));
        shell("echo 1 >/sys/class/net/ib0/umcast");
        sees(&watch, json!({"interface": "ib0", "what": "umcast", "new": "on"}));

        shell("rmmod fakehca");
        sees(&watch, json!({"port": 2, "what": "state", "new": null}));
        ibvrs_tests::FakeHca::build().load("");
        sees(&watch, json!({"port": 2, "what": "state", "old": null, "new": "active"}));
    });
}
