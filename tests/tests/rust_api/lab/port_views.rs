//! The Rust API's views of ports, and its events, against the kernel's tables.

use std::fs;
use std::io::ErrorKind;
use std::net::IpAddr;
use std::os::fd::AsFd;

use ibvrs_tests::{FakeHca, Guest, Kernel, control_fakehca as control, shell};
use libibverbs_rs::{
    Context, Discovery, Event, GidFilter, GidKind, LinkLayer, Port, PortState, Rc,
};
use nix::poll::{PollFd, PollFlags, poll};
use nix::sched::{CloneFlags, setns};
use rstest::rstest;

static GUEST: Guest = Guest::new(Kernel::Linux6_12);

fn open(name: &str) -> Context {
    Discovery::new().open_named(name).unwrap()
}

/// Runs `body` on a fake0 whose tables are as `fakehca.c` first sets them.
#[track_caller]
fn on_fakehca(body: impl FnOnce(&Context)) {
    let fakehca = FakeHca::build();
    GUEST.run(|| {
        fakehca.load("");
        body(&open("fake0"));
    });
}

fn address(text: &str) -> IpAddr {
    text.parse().unwrap()
}

fn gid_indices(port: &Port) -> Vec<u32> {
    port.gids().iter().map(|entry| entry.index()).collect()
}

fn find_pkey(port: &Port, key: u16) -> Option<(u16, u16)> {
    port.find_pkey(key).map(|(index, entry)| (index, entry.into()))
}

#[test]
fn both_kinds_of_hole_are_left_out_of_the_gids() {
    on_fakehca(|context| {
        assert_eq!(context.port_count(), 2);
        for number in [1, 2] {
            let port = context.port(number).unwrap();
            assert_eq!((port.link_layer(), port.mtu()), (LinkLayer::InfiniBand, 4096));
            assert_eq!(gid_indices(&port), [0, 2, 5]);
            for entry in port.gids() {
                let path =
                    format!("/sys/class/infiniband/fake0/ports/{number}/gids/{}", entry.index());
                assert_eq!(entry.gid(), address(fs::read_to_string(path).unwrap().trim()).into());
                assert_eq!((entry.kind(), entry.netdev()), (GidKind::InfiniBand, None));
                assert_eq!(port.find_gid(&GidFilter::new().gid(entry.gid())), Some(entry));
            }
            assert_eq!(port.find_gid(&GidFilter::new().gid(address("::"))), None);
            assert_eq!(port.find_gid(&GidFilter::new().kind(GidKind::RoceV2)), None);
        }
        for absent in [0, 3] {
            assert_eq!(context.port(absent).unwrap_err().kind(), ErrorKind::InvalidInput);
        }
    });
}

#[test]
fn a_full_member_is_preferred_to_a_limited_one() {
    on_fakehca(|context| {
        let port = context.port(1).unwrap();
        let table: Vec<u16> = port.pkeys().iter().map(|&key| key.into()).collect();
        assert_eq!(table, [0xffff, 0x0001, 0x8001, 0x0002, 0, 0x8003, 0x7fff, 0]);
        for membership in [0, 0x8000] {
            let find = |partition: u16| find_pkey(&port, partition | membership);
            assert_eq!(find(1), Some((2, 0x8001)), "the limited entry comes first");
            assert_eq!(find(0x7fff), Some((0, 0xffff)), "the full entry comes first");
            assert_eq!(find(2), Some((3, 0x0002)), "there is only a limited entry");
            assert_eq!(find(3), Some((5, 0x8003)), "there is only a full entry");
            assert_eq!((find(4), find(0)), (None, None), "an absent partition, and a hole");
        }
    });
}

#[rstest]
#[case::events_read(true)]
#[case::events_unread(false)]
fn a_new_view_shows_each_change(#[case] read: bool) {
    on_fakehca(|context| {
        let first = context.port(2).unwrap();
        let other = format!("{:?}", context.port(1).unwrap());
        let view_after = |command, event| {
            control(command);
            if read {
                assert_eq!(context.try_next_event().unwrap(), Some(event));
                assert_eq!(context.try_next_event().unwrap(), None);
            }
            context.port(2).unwrap()
        };

        let port = view_after("pkey 2 4 8002", Event::PKeyChange(2));
        assert_eq!(find_pkey(&port, 2), Some((4, 0x8002)));
        let port = view_after("pkey 2 2 0", Event::PKeyChange(2));
        assert_eq!(find_pkey(&port, 1), Some((1, 0x0001)));

        // On InfiniBand the kernel passes no GID change on.
        control("gid 2 1 fe80::77");
        control("gid 2 5 ::");
        let port = context.port(2).unwrap();
        assert_eq!(gid_indices(&port), [0, 1, 2]);
        assert_eq!(port.gids()[1].gid(), address("fe80::77").into());

        assert_eq!(view_after("lid 2 0x123 0", Event::LidChange(2)).lid(), 0x123);
        assert_eq!(view_after("state 2 1", Event::PortError(2)).state(), PortState::Down);
        assert_eq!(view_after("state 2 4", Event::PortActive(2)).state(), PortState::Active);

        assert_eq!(format!("{:?}", context.port(1).unwrap()), other, "port 1 did not change");
        assert_eq!(
            (first.lid(), gid_indices(&first)),
            (0x20, vec![0, 2, 5]),
            "a view is a snapshot"
        );
    });
}

#[test]
fn an_event_of_one_port_does_not_hide_a_change_of_the_other() {
    on_fakehca(|context| {
        assert_eq!(find_pkey(&context.port(2).unwrap(), 9), None);
        control("sm 1 7");
        control("pkey 2 7 8009");
        assert_eq!(context.try_next_event().unwrap(), Some(Event::SubnetManagerChange(1)));
        assert_eq!(find_pkey(&context.port(2).unwrap(), 9), Some((7, 0x8009)));
    });
}

/// How often this thread has called `read`.
fn reads() -> u64 {
    let counts = fs::read_to_string("/proc/thread-self/io").unwrap();
    counts.lines().find_map(|line| line.strip_prefix("syscr: ")?.parse().ok()).unwrap()
}

#[test]
fn p_keys_are_read_when_needed_and_once() {
    on_fakehca(|context| {
        let (pd, cq) = (context.create_pd().unwrap(), context.create_cq(4096).unwrap());
        let cost = |work: &dyn Fn()| {
            let before = reads();
            work();
            reads() - before
        };
        let idle = cost(&|| ());
        let port = context.port(1).unwrap();
        let first = cost(&|| assert_eq!(find_pkey(&port, 0xffff), Some((0, 0xffff)))) - idle;
        let rest = cost(&|| assert_eq!(port.pkeys().len(), 8)) - idle;
        assert!(first > 0 && rest == 7 * first, "{first} and {rest}");
        assert_eq!(cost(&|| assert_eq!(context.port(1).unwrap().pkeys().len(), 8)), idle);

        control("sm 2 5");
        assert_eq!(cost(&|| drop(pd.create_qp::<Rc>(&cq).unwrap())), idle, "with an event unread");
        // A view needs no open device.
        let port = open("fake0").port(2).unwrap();
        assert_eq!(find_pkey(&port, 3), Some((5, 0x8003)));
    });
}

/// The container's `eth0` has the index that the host's `rdma0` has there.
#[test]
fn a_container_gets_the_gid_of_its_own_interface() {
    GUEST.run(|| {
        shell(
            "ip netns add pod
             ip -n pod link add eth0 index $(</sys/class/net/rdma0/ifindex) type dummy
             ip link add net1 link rdma0 type macvlan; ip link set net1 netns pod
             ip -n pod address add 192.0.2.77/24 dev net1; ip -n pod link set net1 up
             until grep -qs c000:024d /sys/class/infiniband/rxe0/ports/1/gids/{0..15}; do
                 sleep 0.1
             done",
        );
        let view = || {
            let context = open("rxe0");
            let (pd, cq) = (context.create_pd().unwrap(), context.create_cq(4096).unwrap());
            let port = context.port(1).unwrap();
            let netdevs = ["192.0.2.1", "192.0.2.77"].map(|it| {
                let entry = port.find_gid(&GidFilter::new().gid(address(it))).unwrap();
                entry.netdev().unwrap_or("-").to_owned()
            });
            format!("{} {netdevs:?}", pd.create_qp::<Rc>(&cq).unwrap().endpoint().gid())
        };
        let outside = view();
        setns(fs::File::open("/run/netns/pod").unwrap(), CloneFlags::CLONE_NEWNET).unwrap();
        let inside = view();
        shell("ip link delete net1; ip netns delete pod");
        assert_eq!(outside, r#"::ffff:192.0.2.1 ["rdma0", "-"]"#);
        assert_eq!(inside, r#"::ffff:192.0.2.77 ["-", "net1"]"#);
    });
}

#[test]
fn removal_is_an_event_and_then_an_error() {
    on_fakehca(|context| {
        let before = context.port(1).unwrap();
        shell("rmmod fakehca");
        assert_eq!(context.try_next_event().unwrap(), Some(Event::DeviceFatal));
        assert_eq!(context.port(1).unwrap_err().errno(), nix::libc::EIO);
        assert!(context.device().open().is_err());
        assert_eq!(before.lid(), 0x10);
        let scan = Discovery::new().scan().unwrap();
        assert_eq!(scan.devices().iter().map(|device| device.name()).collect::<Vec<_>>(), ["rxe0"]);
    });
}

#[test]
fn roce_gids_follow_the_addresses_of_their_interfaces() {
    GUEST.run(|| {
        let context = open("rxe0");
        let find = |filter: &GidFilter| context.port(1).unwrap().find_gid(filter).cloned();
        // The kernel updates the table from a work queue, and then raises an event.
        let wait_until = |filter: &GidFilter, present: bool| {
            while find(filter).is_some() != present {
                let ready =
                    poll(&mut [PollFd::new(context.as_fd(), PollFlags::POLLIN)], 20_000_u16);
                assert_eq!(ready, Ok(1), "no event came while waiting for {filter:?}");
                assert_eq!(context.try_next_event().unwrap(), Some(Event::GidChange(1)));
            }
        };

        let v2 = GidFilter::new().kind(GidKind::RoceV2);
        let entry = find(&v2.clone().netdev("rdma0").gid(address("192.0.2.1"))).unwrap();
        let ifindex = fs::read_to_string("/sys/class/net/rdma0/ifindex").unwrap();
        assert_eq!((entry.index(), entry.netdev_index()), (1, ifindex.trim().parse().ok()));
        assert_eq!(find(&GidFilter::new().kind(GidKind::RoceV1)), None);

        let on_vlan = v2.netdev("vlan7").gid(address("198.51.100.1"));
        assert_eq!(find(&on_vlan), None);
        shell(
            "ip link add link rdma0 name vlan7 type vlan id 7
             ip addr add 198.51.100.1/24 dev vlan7; ip link set vlan7 up",
        );
        wait_until(&on_vlan, true);
        assert_eq!(find(&on_vlan.clone().netdev("rdma0")), None);
        shell("ip addr del 198.51.100.1/24 dev vlan7");
        wait_until(&on_vlan, false);
    });
}
