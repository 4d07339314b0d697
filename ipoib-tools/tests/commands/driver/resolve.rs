//! `resolve`.

use serde_json::Value;

use super::rig::*;

fn resolve(status: i32, request: &str) -> Value {
    json_with(status, &format!("resolve --device fake0 {request}"))
}

#[test]
fn the_address_only_breaks_a_tie_between_children_that_share_a_gid() {
    on_fakehca("", || {
        shell(
            "for name in one two; do ip link add link ib0 name $name type ipoib pkey 0x8001; done
             ip link add link ib0 name own type ipoib pkey 0x8001
             ip address add 10.0.0.1/24 dev one; ip address add 10.0.0.2/24 dev two",
        );
        set_guid("own", "02:fa:4e:00:00:00:10:21");
        bring_up(&["ib0", "one", "two"]);
        // It gets no carrier: the kernel joins a group under one GID of a port only.
        shell("ip link set own up");
        let shared = "--port 1 --pkey 0x0001 --gid fe80::2fa:4e00:0:1001";
        has(
            &resolve(1, shared),
            json!({"interface": null, "candidates": ["one", "two"], "pkey_index": 2}),
        );
        has(
            &resolve(0, &format!("{shared} --ip 10.0.0.2")),
            json!({"interface": "two", "warnings": []}),
        );
        has(&resolve(1, &format!("{shared} --ip 10.0.0.3")), json!({"interface": null}));

        // One match wins, whoever has the address.
        let own = resolve(0, "--port 1 --pkey 0x8001 --gid fe80::2fa:4e00:0:1021 --ip 10.0.0.2");
        has(&own, json!({"interface": "own", "candidates": ["own"]}));
        mentions(own["warnings"][0].as_str().unwrap(), &["own does not have 10.0.0.2"]);
        has(&resolve(0, "--port 1 --pkey 0x7fff"), json!({"interface": "ib0", "warnings": []}));
        has(&resolve(1, "--port 2 --pkey 0x8001"), json!({"candidates": []}));
        has(&resolve(1, "--port 1 --pkey 0x8004"), json!({"pkey_index": null}));
        refused(1, "resolve --device fake0 --port 3 --pkey 0x1", &["ports are 1 to 2"]);
        refused(1, "resolve --device fake7 --port 1 --pkey 0x1", &["no RDMA device fake7"]);

        shell("ip address add 10.0.0.2/24 dev one");
        let answer = text(&format!("resolve --device fake0 {shared} --ip 10.0.0.2"));
        mentions(&answer, &["interface   one\n", "duplicate address: 10.0.0.2 is on one, two"]);
    });
}

#[test]
fn a_bond_answers_for_its_member() {
    on_fakehca("", || {
        shell("ip link add link ib1 name member type ipoib pkey 0x8003");
        bring_up(&["ib1"]);
        bond("member");
        shell("ip address add 10.0.3.1/24 dev bond9");
        let through_bond = json!({"interface": "bond9", "through": "member", "warnings": []});
        has(&resolve(0, "--port 2 --pkey 0x3"), through_bond.clone());

        shell("ip link add link ib1 name other type ipoib pkey 0x8003");
        let parent = resolve(0, "--port 2 --pkey 0xffff");
        mentions(parent["warnings"][0].as_str().unwrap(), &["other matches too"]);
        bring_up(&["other"]);
        has(&resolve(0, "--port 2 --pkey 0x3 --ip 10.0.3.1"), through_bond);
        refused(1, "set bond9 --mode connected", &["bond9 is a bond", "member"]);
        has(&listed()[2], json!({"name": "member", "master": "bond9"}));
    });
}
