//! `mcast` and `join`, and `mgid` against the kernel's mapping.

use std::{
    collections::BTreeSet,
    net::{Ipv4Addr, UdpSocket},
};

use serde_json::Value;

use super::rig::*;

fn groups(name: &str) -> Vec<Value> {
    json(&format!("mcast {name}"))["groups"].as_array().unwrap().clone()
}

fn group<'a>(groups: &'a [Value], address: &str) -> Option<&'a Value> {
    groups.iter().find(|group| group["addresses"][0] == address)
}

#[test]
fn mcast_agrees_with_ip_and_shows_what_is_send_only() {
    on_fakehca("", || {
        shell(
            "ip link add link ib0 name child type ipoib pkey 0x0003; ip address add 10.0.3.1/24 dev child",
        );
        bring_up(&["ib0", "child"]);
        let own = Ipv4Addr::new(10, 0, 3, 1);
        let [four, six] = ["10.0.3.1:0", "[::]:0"].map(|address| UdpSocket::bind(address).unwrap());
        four.join_multicast_v4(&Ipv4Addr::new(239, 129, 2, 3), &own).unwrap();
        let index = attribute("child", "ifindex").parse().unwrap();
        six.join_multicast_v6(&"ff35:1:2:3:4:5:6:7".parse().unwrap(), index).unwrap();

        let ours = groups("child");
        let theirs = ip("maddr show dev child")[0]["maddr"].as_array().unwrap().clone();
        let values = |entries: &[Value], field: &str| -> BTreeSet<String> {
            entries.iter().filter_map(|entry| Some(entry[field].as_str()?.to_owned())).collect()
        };
        let mut links = values(&theirs, "link");
        links.insert(attribute("child", "broadcast"));
        assert_eq!(values(&ours, "hardware_address"), links);
        for address in values(&theirs, "address").iter().filter(|it| !it.starts_with("ff01:")) {
            let entry = ours
                .iter()
                .find(|entry| entry["addresses"].as_array().unwrap().contains(&json!(address)));
            let mapped = json(&format!("mgid {address} --pkey 0x3"));
            has(
                entry.expect(address),
                json!({"mgid": mapped["mgid"], "exact": true, "send_only": null}),
            );
        }
        assert!(group(&ours, "239.129.2.3").and(group(&ours, "ff35:1:2:3:4:5:6:7")).is_some());
        mentions(&text("mcast"), &["broadcast", "debugfs"]);

        shell("mount -t debugfs none /sys/kernel/debug");
        four.send_to(b"to a group that we are not in", "239.9.9.9:9").unwrap();
        eventually("the sender has joined", || {
            group(&groups("child"), "239.9.9.9").filter(|group| group["joined"] == true).map(drop)
        });
        let ours = groups("child");
        has(group(&ours, "239.9.9.9").unwrap(), json!({"send_only": true}));
        has(group(&ours, "239.129.2.3").unwrap(), json!({"send_only": false, "joined": true}));
        mentions(&text("mcast child"), &["send-only", "joined"]);
        shell("umount /sys/kernel/debug");
    });
}

#[test]
fn join_holds_a_membership_until_it_is_lost() {
    on_fakehca("", || {
        refused(1, "join 239.1.2.3", &["not up"]);
        shell("ip link add link ib1 name child type ipoib pkey 0x0001");
        bring_up(&["ib0", "ib1", "child"]);
        refused(1, "join 239.1.2.3", &["no IP address"]);
        refused(1, "join 10.0.0.1", &["no multicast address"]);
        refused(1, "join 239.1.2.3 --interface rdma0", &["RoCE"]);

        shell("ip address add 10.0.0.1/24 dev ib0");
        let mut member = Running::start("join 239.1.2.3 --json");
        let grant = member.json();
        has(&grant, json!({"interface": "ib0", "port": 1, "mgid": "ff12:401b:ffff::f01:203"}));
        has(&grant, json!({"qkey": 0x0b1b, "mtu": 2048, "sl": 0, "send_only": false}));
        assert!(grant["mlid"].as_u64() >= Some(0xc000));

        shell("ip address add 10.0.1.1/24 dev child; ip route add 239.7.0.0/16 dev child");
        let routed = Running::start("join 239.7.0.1 --json").json();
        has(&routed, json!({"interface": "child", "port": 2, "mgid": "ff12:401b:8001::f07:1"}));
        refused(1, "join 239.1.2.3", &["give --interface"]);
        let sender = Running::start("join ff05::1:3 --send-only --interface child");
        let report = [(); 7].map(|()| sender.line()).join("\n");
        mentions(&report, &["send-only", "ff12:601b:8001::1:3", "0x00000b1b", "2048", "SL"]);

        assert_eq!(member.status(), None);
        control("sm 1 0");
        control("state 1 1");
        mentions(&member.line(), &["ipoibctl: check membership"]);
        eventually("it has exited", || (member.status() == Some(1)).then_some(()));
    });
}
