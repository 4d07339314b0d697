//! Each finding of `check`, alone, and gone once its fix has been applied.

use super::rig::*;

/// `check` must find this and nothing else. Returns the fix.
#[track_caller]
fn finds(name: &str, kind: &str, interfaces: &[&str], cause: &str) -> String {
    let report = json_with(1, &format!("check {name}"));
    let [finding] = &report["findings"].as_array().unwrap()[..] else { panic!("{report:#}") };
    has(finding, json!({"kind": kind, "interfaces": interfaces}));
    mentions(finding["cause"].as_str().unwrap(), &[cause]);
    finding["fix"].as_str().unwrap().to_owned()
}

#[track_caller]
fn finds_nothing() {
    has(&json("check"), json!({"findings": []}));
}

/// Runs the first command that a fix quotes.
fn apply(fix: &str) {
    shell(&fix.split('`').nth(1).unwrap().replace("ipoibctl", PROGRAM));
}

#[test]
fn faults_of_the_port_and_its_manager() {
    on_fakehca("", || {
        text("add ib0 --pkey 0x1");
        bring_up(&["ib0", "ib0.8001"]);
        finds_nothing();
        let both = ["ib0", "ib0.8001"];
        control("state 1 1");
        mentions(&finds("", "port-down", &both, "fake0 port 1 is down"), &["cable"]);
        mentions(&expect(1, &mut command("check")).0, &["port-down on ib0, ib0.8001", "fix:"]);
        control("state 1 2");
        mentions(&finds("", "no-subnet-manager", &both, "it is init"), &["opensm"]);
        control("sm 1 0");
        control("state 1 4");
        finds("", "no-subnet-manager", &both, "it is active");

        control("state 1 1");
        await_carrier("ib0", false);
        control("sm 1 1");
        control("state 1 4");
        both.iter().for_each(|name| await_carrier(name, true));
        finds_nothing();

        control("joins 2 0");
        shell("ip link set ib1 up");
        finds("ib1", "no-carrier", &["ib1"], "ff12:401b:ffff::ffff:ffff");
    });
}

#[test]
fn faults_of_partitions() {
    on_fakehca("", || {
        text("add ib0 --pkey 0x800a");
        finds("", "pkey-missing", &["ib0.800a"], "lacks partition 0x000a");
        control("pkey 1 4 000a");
        finds("", "limited-membership", &["ib0.800a"], "limited member of partition 0x000a");
        control("pkey 1 4 800a");
        finds_nothing();

        // The parent follows index 0, but the groups that IP has mapped stay as they are.
        shell("ip address add 10.0.0.1/24 dev ib0");
        bring_up(&["ib0"]);
        control("pkey 1 0 8005");
        eventually("the P_Key has changed", || {
            (attribute("ib0", "pkey") == "0x8005").then_some(())
        });
        await_carrier("ib0", true);
        apply(&finds("ib0", "group-pkey", &["ib0"], "ff12:401b:ffff::1"));
        bring_up(&["ib0"]);
        finds_nothing();
    });
}

#[test]
fn faults_of_interfaces() {
    on_fakehca("", || {
        apply(&finds("ib0", "interface-down", &["ib0"], "ib0 is down"));
        await_carrier("ib0", true);
        control("mtu 1 3");
        apply(&finds("", "mtu-too-large", &["ib0"], "datagram mode on fake0 port 1 carries 1020"));

        text("set ib1 --mode connected");
        bond("ib1");
        shell("ip link set bond9 mtu 65520");
        text("set ib1 --mode datagram");
        apply(&finds("", "mtu-too-large", &["ib1"], "bond9 has an MTU of 65520"));
        finds_nothing();

        shell("ip address add 10.0.0.1/24 dev ib0; ip address add 10.0.0.1/24 dev bond9");
        finds("", "duplicate-address", &["ib0", "ib1"], "10.0.0.1 is on ib0, bond9");
        shell("ip address del 10.0.0.1/24 dev ib0");

        set_guid("ib0", "00:00:00:00:00:00:00:99");
        finds("", "port-unknown", &["ib0"], "fe80::99");
    });
}

#[test]
fn omni_path_carries_more_than_verbs_report() {
    on_fakehca("protocol=opa", || {
        bring_up(&["ib0"]);
        assert_eq!([attribute("ib0", "mode"), attribute("ib0", "mtu")], ["datagram", "10236"]);
        finds_nothing();
    });
}

#[test]
fn efa_is_not_infiniband() {
    on_fakehca("protocol=efa", || {
        finds("", "no-interface", &[], "this machine has no InfiniBand port");
        mentions(&expect(1, &mut command("check fake0")).1, &["a vendor's own link"]);
    });
}
