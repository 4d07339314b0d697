//! `ibvrs devices`.

use serde_json::{Value, json};

use crate::sandbox::{Sandbox, stdout};

fn listing(sandbox: &Sandbox, shm: &str) -> Value {
    serde_json::from_str(&stdout(sandbox.ibvrs("devices --json").env("IBVRS_SHM", shm))).unwrap()
}

fn shm0(listing: &Value) -> Option<&Value> {
    listing["devices"].as_array().unwrap().iter().find(|device| device["name"] == "shm0")
}

/// Scripts depend on all of this. Add to it, but change nothing.
#[test]
fn the_json_keeps_its_promise() {
    let listing = listing(&Sandbox::new(), "1");
    assert!(listing["unusable"].is_array());
    let device = shm0(&listing).unwrap();
    let port = &device["ports"][0];
    let guid = device["guid"].as_str().unwrap();
    let gid = port["gids"][0]["gid"].as_str().unwrap();
    let promised = json!({
        "name": "shm0",
        "guid": guid,
        "provider": "shm",
        "hosted": false,
        "release": null,
        "transport": "InfiniBand",
        "ports": [{
            "number": 1,
            "state": "active",
            "link_layer": "InfiniBand",
            "lid": port["lid"].as_u64().unwrap(),
            "mtu": 4096,
            "gid_index": 0,
            "gids": [{ "index": 0, "gid": gid, "type": "IB", "netdev": null }],
            "pkeys": [{ "index": 0, "pkey": "0xffff", "full_member": true }],
        }],
    });
    assert_eq!(*device, promised);
}

#[test]
fn the_figures_are_those_that_a_c_program_sees() {
    let sandbox = Sandbox::new();
    let listing = listing(&sandbox, "1");
    let device = shm0(&listing).unwrap();
    let devinfo = stdout(&mut sandbox.ibvrs("run --shm -- ibv_devinfo -v -d shm0"));
    let field = |name| {
        let line = devinfo.lines().find_map(|line| line.trim().strip_prefix(name));
        line.unwrap_or_else(|| panic!("no {name} in {devinfo}")).trim()
    };
    let address = |text: &str| text.parse::<std::net::Ipv6Addr>().unwrap();

    assert_eq!(device["guid"], field("node_guid:"));
    assert_eq!(device["ports"][0]["lid"].to_string(), field("port_lid:"));
    let gid = device["ports"][0]["gids"][0]["gid"].as_str().unwrap();
    assert_eq!(address(gid), address(field("GID[  0]:")));
}

#[test]
fn it_lists_what_a_program_sees_under_run() {
    let sandbox = Sandbox::new();
    for shm in ["", "0", "1"] {
        let seen = stdout(sandbox.shell("", "ibv_devices; true").env("IBVRS_SHM", shm));
        assert_eq!(shm0(&listing(&sandbox, shm)).is_some(), seen.contains("shm0"), "{shm:?}");
    }
}

#[test]
fn the_table_has_a_row_for_each_port() {
    let sandbox = Sandbox::new();
    let listing = listing(&sandbox, "1");
    let device = shm0(&listing).unwrap();
    let (lid, guid) = (&device["ports"][0]["lid"], device["guid"].as_str().unwrap());

    let table = stdout(sandbox.ibvrs("devices").env("IBVRS_SHM", "1"));
    let rows: Vec<_> =
        table.lines().map(|line| line.split_whitespace().collect::<Vec<_>>().join(" ")).collect();
    assert_eq!(rows[0], "DEVICE PORT STATE LINK LAYER MTU LID GUID PROVIDER");
    assert!(rows.contains(&format!("shm0 1 active InfiniBand 4096 {lid} {guid} shm")), "{table}");
}
