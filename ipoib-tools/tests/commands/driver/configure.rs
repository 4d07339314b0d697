//! `list`, `add`, `del` and `set`.

use std::{fs, os::unix::process::CommandExt, process::Command};

use super::rig::*;

fn names() -> Vec<String> {
    listed().iter().map(|interface| interface["name"].as_str().unwrap().to_owned()).collect()
}

#[test]
fn list_shows_ports_and_takes_membership_from_the_table() {
    on_fakehca("", || {
        shell(
            "for key in 8001 8002 8004; do ip link add link ib1 name k$key type ipoib pkey 0x$key; done
             ip address add 10.1.0.1/24 dev ib0",
        );
        bring_up(&["ib0"]);
        let interfaces = listed();
        let expected = [
            ("ib0", 1, "full", json!(0)),
            ("ib1", 2, "full", json!(0)),
            ("k8001", 2, "full", json!(2)),
            ("k8002", 2, "limited", json!(3)),
            ("k8004", 2, "none", json!(null)),
        ];
        for (interface, (name, port, membership, index)) in interfaces.iter().zip(expected) {
            let gid = format!("fe80::2fa:4e00:0:100{port}");
            has(interface, json!({"name": name, "device": "fake0", "port": port, "gid": gid}));
            has(interface, json!({"membership": membership, "pkey_index": index}));
            let qpn = attribute(name, "address")[3..11].replace(':', "");
            assert_eq!(interface["qpn"], u32::from_str_radix(&qpn, 16).unwrap());
        }
        assert_eq!(interfaces[0]["ip_addresses"][0], "10.1.0.1");
        let table = text("list k8002");
        let row: Vec<_> = table.lines().nth(1).unwrap().split_whitespace().take(11).collect();
        assert_eq!(row.join(" "), "k8002 fake0 2 ib1 0x8002 limited datagram 4092 off down no");
    });
}

#[test]
fn a_child_is_made_once_whatever_the_spelling_and_inherits() {
    on_fakehca("", || {
        has(&json("set ib0 --mode connected --mtu 9000"), json!({"action": "changed"}));
        let (_, warning) = expect(0, &mut command("add ib0 --pkey 0x000a"));
        mentions(&warning, &["lacks partition 0x000a"]);
        has(&listed()[1], json!({"name": "ib0.800a", "mode": "connected", "mtu": 9000}));
        has(&json("add ib0 --pkey 800a"), json!({"name": "ib0.800a", "action": "unchanged"}));
        has(&json("add ib0 --pkey 0X800A --umcast"), json!({"action": "changed"}));

        let told = json("add ib0 --pkey 0x1 --mode datagram");
        has(&told["interface"], json!({"name": "ib0.8001", "mode": "datagram", "mtu": 4092}));
        has(&json("add ib0 --pkey 0x1 --name second --mtu 1500"), json!({"action": "created"}));
        refused(1, "add ib0 --pkey 0x3 --name second", &["second is taken"]);
        refused(1, "add second --pkey 0x3", &["itself a child"]);

        // Made by other tools, under both kinds of name.
        shell(
            "ip link add link ib1 name ib1.000a type ipoib pkey 0x000a
             echo 0x8003 >/sys/class/net/ib1/create_child",
        );
        has(&json("add ib1 --pkey 0x800a"), json!({"name": "ib1.000a", "action": "unchanged"}));
        has(&json("set ib1.800a --mtu 1400"), json!({"name": "ib1.000a", "action": "changed"}));
        assert_eq!(
            names(),
            ["ib0", "ib0.800a", "ib0.8001", "second", "ib1", "ib1.000a", "ib1.8003"]
        );

        has(&json("del ib1.0003"), json!({"name": "ib1.8003", "action": "deleted"}));
        assert_eq!(text("del ib0.8001"), "ib0.8001: deleted\n");
        assert_eq!(text("del ib0.8001"), "ib0.8001: absent\n");
        refused(1, "del ib0", &["interface of a port"]);
        assert_eq!(names(), ["ib0", "ib0.800a", "second", "ib1", "ib1.000a"]);
    });
}

#[test]
fn a_change_that_fails_leaves_nothing_behind() {
    on_fakehca("", || {
        bring_up(&["ib0"]);
        has(
            &json("set ib0 --mtu 1500 --umcast on")["interface"],
            json!({"mtu": 1500, "umcast": true}),
        );
        let before = listed();
        refused(1, "set ib0 --mtu 4000", &["broadcast group allows 2044"]);
        refused(
            1,
            "set ib0 --mtu 9000 --umcast off",
            &["datagram mode", "connected mode takes more"],
        );
        refused(1, "set ib0 --mode connected --mtu 70000", &["up to 65520"]);
        refused(1, "add ib0 --pkey 0x1 --mtu 9000", &["MTU of 9000"]);
        assert_eq!(listed(), before);

        has(&json("set ib0 --mode connected")["interface"], json!({"mtu": 65520}));
        has(&json("set ib0 --mode connected"), json!({"action": "unchanged"}));
        has(&json("set ib0 --mode datagram")["interface"], json!({"mtu": 2044, "carrier": true}));
    });
}

#[test]
fn connected_mode_is_refused_where_the_driver_lacks_it() {
    on_fakehca("enhanced=2", || {
        bring_up(&["ib1"]);
        let before = listed();
        shell("! ip link set ib1 type ipoib mode connected 2>/dev/null");
        refused(
            1,
            "set ib1 --mode connected --umcast on",
            &["connected mode is not available on ib1"],
        );
        refused(1, "add ib1 --pkey 0x1 --mode connected", &["connected mode is not available"]);
        assert_eq!(listed(), before);
        assert_eq!(text("check ib1"), "No problem found on ib1.\n");
    });
}

#[test]
fn what_cannot_have_ipoib_is_explained() {
    let modules = ibvrs_tests::modules();
    on_fakehca("", || {
        ibvrs_tests::add_siw0(&modules);
        for (name, protocol) in
            [("rxe0", "RoCE"), ("rdma0", "RoCE"), ("siw0", "iWARP"), ("iw0", "iWARP")]
        {
            refused(1, &format!("add {name} --pkey 0x1"), &[protocol, "needs an InfiniBand link"]);
        }
        refused(1, "resolve --device rxe0 --port 1 --pkey 0xffff", &["RoCE"]);
        refused(1, "add fake0 --pkey 0x1", &["its interfaces: ib0, ib1"]);
        refused(1, "set lo --mtu 1500", &["not an IPoIB interface"]);
        refused(1, "list ib7", &["no interface ib7"]);

        // Where an ordinary user can reach it.
        fs::copy(PROGRAM, "/dev/shm/ipoibctl").unwrap();
        let as_nobody = |status, line: &str| {
            let mut command = Command::new("/dev/shm/ipoibctl");
            expect(status, command.args(line.split(' ')).uid(65_534).gid(65_534).current_dir("/"))
        };
        text("add ib0 --pkey 0x3");
        for line in ["add ib0 --pkey 0x1", "set ib0 --mtu 1500", "del ib0.8003"] {
            mentions(&as_nobody(1, line).1, &["needs root", "CAP_NET_ADMIN"]);
        }
        mentions(&as_nobody(0, "list").0, &["ib0.8003"]);

        shell("rmmod ib_ipoib");
        refused(1, "add ib0 --pkey 0x1", &["modprobe ib_ipoib"]);
        mentions(&expect(0, &mut command("list")).1, &["modprobe ib_ipoib"]);
        has(&json_with(1, "check")["findings"][0], json!({"kind": "module-missing"}));
        shell("rmmod fakehca");
        let finding = &json_with(1, "check")["findings"][0];
        assert_eq!(finding["kind"], "no-interface");
        mentions(finding["cause"].as_str().unwrap(), &["no InfiniBand port", "RoCE"]);
    });
}
