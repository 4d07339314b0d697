//! Programs on several hosts: named ones, and network namespaces.

use ibvrs_tests::{Ends, OrdinaryUser, compile_c, take_the_cores};
use rstest::rstest;

/// Runs its first argument as a server in one namespace, and its second as a client in another.
/// They are at 192.0.2.2 and 192.0.2.1 unless `NEAR` moves the client, and no route leads elsewhere.
const TWO_NAMESPACES: &str = r#"
    unshare --net sleep 100 & far=$!
    trap 'kill $far' EXIT
    while [ "$(readlink /proc/$far/ns/net)" = "$(readlink /proc/self/ns/net)" ]; do sleep 0.02; done
    ip link add near type veth peer name far netns $far
    set_up='ip address add $1/24 dev $0; ip link set $0 up; ip link set lo up; ip route add default dev $0'
    sh -ec "$set_up" near "${NEAR:-192.0.2.1}"
    nsenter --target $far --net --preserve-credentials sh -ec "$set_up" far 192.0.2.2
    nsenter --target $far --net --preserve-credentials sh -c "exec $1" >&2 & server=$!
    listens() { nsenter --target $far --net --preserve-credentials ss -Hltn | grep -q .; }
    until listens || find /dev/shm/ibvrs-*-"$IBVRS_FABRIC" -name '*-listening-*' 2>/dev/null | grep -q .; do
        kill -0 $server; sleep 0.05
    done
    if sh -c "$2"; then wait $server; else kill $server; exit 1; fi"#;

pub fn across_namespaces(
    user: &OrdinaryUser,
    options: &str,
    [server, client]: [&str; 2],
) -> ibvrs_tests::Program {
    let pair = user
        .ibvrs_run_with(options, "unshare")
        .options("--map-current-user --keep-caps --net sh -ec");
    pair.arg(TWO_NAMESPACES).arg("sh").arg(server).arg(client)
}

fn between_names(user: &OrdinaryUser, link_layer: &str) -> Ends {
    let side = |host| {
        let options =
            format!("--host {host} --devices 2 --link-layer {link_layer} --require-traffic");
        user.ibvrs_run_with(&options, "stdbuf").arg("-oL")
    };
    Ends::new(side("server"), side("client"), "shm1.server.localhost")
}

#[rstest]
fn librdmacms_examples_between_named_hosts(#[values("infiniband", "ethernet")] link_layer: &str) {
    let user = OrdinaryUser::new();
    let ends = between_names(&user, link_layer);
    ends.rping();
    ends.ucmatose();
    ends.udaddy();
    ends.rdma_server_and_client();
    ends.rstream("-T blocking -T resolve");
}

#[test]
fn a_group_on_ethernet() {
    let user = OrdinaryUser::new();
    let side = user.ibvrs_run_with("--link-layer ethernet", "stdbuf").arg("-oL");
    Ends::new(side.clone(), side, "127.0.0.1").mckey();
}

#[rstest]
#[case::write("ib_write_bw")]
#[case::read("ib_read_lat")]
#[case::atomic("ib_atomic_bw")]
#[case::datagrams("ib_send_lat -c UD")]
#[case::connection_manager("ib_send_bw -R")]
fn perftest_between_namespaces_on_ethernet(#[case] tool: &str) {
    let (user, tool) = (OrdinaryUser::new(), format!("{tool} -d shm0 -F -n 200"));
    let pair = across_namespaces(
        &user,
        "--link-layer ethernet --require-traffic",
        [&tool, &format!("{tool} 192.0.2.2")],
    );
    let _cores = take_the_cores();
    let report = pair.run();
    assert!(
        report.contains("255:255:192:00:02:01") && report.contains("255:255:192:00:02:02"),
        "{report}"
    );
}

/// Index 0 is link-local and of RoCE v1, 1 is link-local, and 3 is the IPv4 address with RoCE v2.
#[rstest]
#[case::in_one_network("192.0.2.1", [0, 0], None)]
#[case::routed("198.51.100.1", [3, 3], None)]
#[case::not_routable("198.51.100.1", [0, 0], Some("transport retry counter exceeded"))]
#[case::two_versions_of_ip("192.0.2.1", [3, 1], Some("are of different IP versions"))]
#[case::empty("192.0.2.1", [3, 60], Some("needs a GRH"))]
fn the_gid_index_matters(
    #[case] near: &str,
    #[case] indices: [u8; 2],
    #[case] complaint: Option<&str>,
) {
    let (user, [server, client]) =
        (OrdinaryUser::new(), indices.map(|it| format!("ibv_rc_pingpong -d shm0 -n 10 -g {it}")));
    let pair = across_namespaces(
        &user,
        "--link-layer ethernet --explain",
        [&server, &format!("{client} 192.0.2.2")],
    );
    let _cores = take_the_cores();
    let outcome = pair.env("NEAR", near).start().wait();
    assert_eq!(outcome.status.success(), complaint.is_none(), "{outcome}");
    assert!(outcome.stderr.contains(complaint.unwrap_or_default()), "{outcome}");
}

#[test]
fn a_namespace_has_its_own_ports_and_loopback() {
    let client = "! rping -c -C 1 -a 127.0.0.1 && { timeout 0.3 rping -s; [ $? = 124 ]; } && rping -c -V -C 9 -a 192.0.2.2";
    let user = OrdinaryUser::new();
    let outcome =
        across_namespaces(&user, "--require-traffic", ["rping -s -V -C 9", client]).start().wait();
    assert!(
        outcome.status.success() && outcome.stderr.contains("RDMA_CM_EVENT_REJECTED"),
        "{outcome}"
    );
}

#[test]
fn sixty_four_hosts_exchange_checked_messages() {
    let user = OrdinaryUser::new();
    let program = user.ibvrs_run_with("", user.install(&compile_c("bench/all_to_all.c"))).arg("64");
    assert!(program.run().ends_with("messages 4032\n"));
}

#[rstest]
#[case("ibstat", "State: Active")]
#[case("ibstatus", "4: ACTIVE")]
fn the_administrators_tools_find_each_device(#[case] tool: &str, #[case] active: &str) {
    let report =
        OrdinaryUser::new().ibvrs_run_with("--devices 3", format!("/usr/sbin/{tool}")).run();
    assert!(report.matches(active).count() >= 3 && report.contains("shm2"), "{report}");
}
