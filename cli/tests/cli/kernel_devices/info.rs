//! `ibvrs info`, against sysfs.

use std::fs;
use std::net::Ipv6Addr;

use ibvrs_tests::control_fakehca;
use serde_json::{Value, json};

use super::in_guest;
use crate::sandbox::{names_in, stdout};

/// A port as sysfs describes it, less the fields that it lacks.
fn port_in_sysfs(device: &str, number: &Value) -> Value {
    let folder = format!("/sys/class/infiniband/{device}/ports/{number}");
    let read =
        |file: &str| Some(fs::read_to_string(format!("{folder}/{file}")).ok()?.trim().to_owned());
    let hex = |text: &str| u16::from_str_radix(text.trim_start_matches("0x"), 16).unwrap();
    let indices = |table| 0..names_in(format!("{folder}/{table}").as_ref()).len();

    let link_layer = read("link_layer").unwrap();
    let gids = indices("gids").filter_map(|index| {
        let gid: Ipv6Addr = read(&format!("gids/{index}"))?.parse().unwrap();
        (gid.octets()[8..] != [0; 8]).then(|| {
            let kind = read(&format!("gid_attrs/types/{index}")).filter(|_| link_layer == "Ethernet");
            let netdev = read(&format!("gid_attrs/ndevs/{index}"));
            json!({ "index": index, "gid": gid, "type": kind.unwrap_or("IB".into()), "netdev": netdev })
        })
    });
    let pkeys = indices("pkeys").filter_map(|index| {
        let pkey = read(&format!("pkeys/{index}")).filter(|pkey| hex(pkey) & 0x7fff != 0)?;
        Some(json!({ "index": index, "pkey": pkey, "full_member": hex(&pkey) >= 0x8000 }))
    });
    json!({
        "state": read("state").unwrap().split_once(": ").unwrap().1.to_lowercase(),
        "link_layer": link_layer,
        "lid": hex(&read("lid").unwrap()),
        "gids": gids.collect::<Value>(),
        "pkeys": pkeys.collect::<Value>(),
    })
}

#[test]
fn the_tables_are_the_kernels() {
    in_guest(|sandbox, fakehca| {
        fakehca.load("");
        control_fakehca("gid 2 0 ::");
        control_fakehca("pkey 2 7 8009");
        let listing: Value =
            serde_json::from_str(&stdout(&mut sandbox.ibvrs("info --json"))).unwrap();

        let mut choices = Vec::new();
        for device in listing["devices"].as_array().unwrap() {
            let name = device["name"].as_str().unwrap();
            for port in device["ports"].as_array().unwrap() {
                for (field, value) in port_in_sysfs(name, &port["number"]).as_object().unwrap() {
                    assert_eq!(port[field], *value, "{field} of {name}");
                }
                choices.push(format!("{name}/{} {}", port["number"], port["gid_index"]));
            }
        }
        // rxe0's first GID is link-local.
        assert_eq!(choices, ["rxe0/1 1", "fake0/1 0", "fake0/2 2"]);

        let text = stdout(&mut sandbox.ibvrs("info rxe0"));
        let marked: Vec<_> = text.lines().filter(|line| line.ends_with("<- use this")).collect();
        let words: Vec<_> = marked.iter().flat_map(|line| line.split_whitespace()).collect();
        assert_eq!(words.join(" "), "1 ::ffff:192.0.2.1 RoCE v2 rdma0 <- use this");
        assert!(!text.contains("fake0"), "{text}");
    });
}
