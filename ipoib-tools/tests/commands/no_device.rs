//! What `ipoibctl` does on any machine.

use serde_json::json;

use crate::common::*;

#[test]
fn four_spellings_name_one_partition() {
    for key in ["0x000a", "0x800a", "0X800A", "800a"] {
        let group = json(&format!("mgid 239.1.2.3 --pkey {key}"));
        has(&group, json!({"mgid": "ff12:401b:800a::f01:203", "partition": "0x000a"}));
    }
}

#[test]
fn every_command_refuses_a_bad_key_with_the_reason() {
    for command in ["mgid broadcast", "add ib0", "resolve --device d --port 1"] {
        let refuses = |key, reasons| refused(2, &format!("{command} --pkey {key}"), reasons);
        refuses("0", &["are zero"]);
        refuses("0x8000", &["are zero"]);
        refuses("0x1800a", &["16 bits"]);
        refuses("10", &["hexadecimal this is 0x0010", "decimal it is 0x000a"]);
    }
}

#[test]
fn mgid_maps_both_ways() {
    mentions(&text("mgid broadcast --pkey 0x7fff"), &["ff12:401b:ffff::ffff:ffff", "broadcast"]);
    has(&json("mgid ff02::1:ff00:7 --scope 5"), json!({"mgid": "ff15:601b:ffff::1:ff00:7"}));
    has(
        &json("mgid ff12:401b:800a:0000:0000:0000:0f01:0203"),
        json!({"address": "239.1.2.3", "exact": true, "partition": "0x000a", "scope": 2}),
    );
    has(&json("mgid ff12:601b:8001::1"), json!({"address": "ff02::1", "exact": false}));
    mentions(&text("mgid ff12:601b:8001::1"), &["same low 80 bits"]);
    refused(1, "mgid 10.0.0.1 --pkey 0x1", &["10.0.0.1 is no multicast address"]);
}

#[test]
fn decode_explains_a_port_and_a_group() {
    let port = "80:00:02:08:fe:80:00:00:00:00:00:00:00:02:c9:03:00:0a:bc:01";
    has(
        &json(&format!("decode {port}")),
        json!({
            "reliable_connected": true, "unreliable_connected": false, "qpn": 0x208,
            "gid": "fe80::2:c903:a:bc01", "guid": "0002:c903:000a:bc01", "group": null,
        }),
    );
    mentions(&text(&format!("decode {port}")), &["connected mode is available", "0x000208"]);
    let group = "00:ff:ff:ff:ff:12:40:1b:80:0a:00:00:00:00:00:00:ff:ff:ff:ff";
    mentions(&text(&format!("decode {group}")), &["multicast", "broadcast", "0x000a"]);
    refused(2, "decode 02:00:00:00:00:01", &["20 bytes, and this has 6"]);
}

#[test]
fn set_needs_a_setting_and_add_a_name_that_fits() {
    refused(2, "set ib0", &["--mode", "--mtu", "--umcast"]);
    for name in ["sixteen-bytes-16", "a/b", "ib%d"] {
        refused(1, &format!("add ib0 --pkey 0x1 --name {name}"), &["1 to 15 bytes"]);
    }
}
