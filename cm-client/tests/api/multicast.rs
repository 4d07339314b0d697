//! Groups.

use std::io::ErrorKind::*;

use cm_client::{Group, Membership};
use libibverbs_rs::{CompletionQueue, PathOptions, QueuePair, Request, Ud};

use crate::*;

struct Station {
    qp: QueuePair<Ud>,
    heard: CompletionQueue,
    sent: CompletionQueue,
}

impl Station {
    fn new(fabric: &Fabric) -> Self {
        let context = fabric.open().unwrap();
        let [heard, sent] = [(); 2].map(|()| context.create_cq(64).unwrap());
        let pd = context.create_pd().unwrap();
        let mut qp = pd.qp_builder::<Ud>(&sent).receive_cq(&heard).build().unwrap();
        (0..4).for_each(|id| qp.receive(id, pd.buffer(128).unwrap()).unwrap());
        Self { qp, heard, sent }
    }

    /// On shm0 the members have the datagram by the time that it completes.
    fn say(&mut self, to: &Membership, words: &[u8]) {
        self.qp.post(Request::send_to(words, &to.destination(self.qp.pd()).unwrap())).unwrap();
        self.sent.wait_timeout(PATIENCE).unwrap().unwrap().check().unwrap();
    }

    fn news(&mut self) -> Vec<u8> {
        let heard = std::iter::from_fn(|| self.heard.poll().unwrap());
        heard.flat_map(|done| done.into_buffer().unwrap().to_vec()).collect()
    }
}

#[test]
fn full_members_hear_until_they_leave() {
    for address in ["239.1.2.3", "ff05::7"] {
        let fabric = Fabric::private().unwrap();
        let group = Group::new(address.parse::<std::net::IpAddr>().unwrap()).timeout(PATIENCE);
        let [mut speaker, mut stays, mut leaves, mut apart] =
            [(); 4].map(|()| Station::new(&fabric));
        let speaking = group.send_only(true).join(&speaker.qp).unwrap();
        let (staying, leaving) = (group.join(&stays.qp).unwrap(), group.join(&leaves.qp).unwrap());
        let _other = Group::new([239, 1, 2, 4]).join(&apart.qp).unwrap();

        speaker.say(&speaking, b"a");
        drop(leaving);
        stays.say(&staying, b"b");
        let news = [speaker.news(), stays.news(), leaves.news(), apart.news()];
        assert_eq!(news, [&b""[..], b"ab", b"a", b""]);
    }
}

#[test]
fn a_membership_does_not_keep_its_qp() {
    let fabric = Fabric::private().unwrap();
    let station = Station::new(&fabric);
    let member = Group::new([239, 1, 2, 3]).join(&station.qp).unwrap();
    let count_qps = || fabric.members().iter().flat_map(|member| member.qps()).count();
    assert_eq!(count_qps(), 1);
    drop(station);
    assert_eq!(count_qps(), 0);
    member.check().unwrap();
}

#[test]
fn a_member_without_a_qp_learns_the_groups_parameters() {
    let context = Fabric::private().unwrap().open().unwrap();
    let group = Group::new([239, 1, 2, 3]).source([127, 0, 0, 1]);
    for (ipoib, gid) in [(false, "ff12:4001:ffff::f01:203"), (true, "ff12:401b:ffff::f01:203")] {
        let member = group.ipoib(ipoib).join_without_qp(Some(&context)).unwrap();
        assert_eq!(member.gid(), gid.parse::<std::net::IpAddr>().unwrap().into());
        assert_eq!((member.qkey(), member.mtu(), member.service_level()), (0x0123_4567, 4096, 0));
        assert_eq!((member.context(), member.port(), member.lid() >> 14), (&context, 1, 3));
        member.check().unwrap();
    }
}

#[test]
fn what_cannot_work_is_refused() {
    let fabric = Fabric::private().unwrap();
    fabric.set_pkey(1, Some(0x8001.into())).unwrap();
    let station = Station::new(&fabric);
    assert_fails(
        Group::new([127, 0, 0, 1]).join(&station.qp),
        InvalidInput,
        "no multicast address",
    );

    let (group, builder) = (Group::new([239, 1, 2, 3]), station.qp.pd().qp_builder(&station.sent));
    let odd = builder.clone().path(PathOptions::new().qkey(7)).build().unwrap();
    assert_fails(group.join(&odd), InvalidInput, "Q_Key 0x7, but the group 0x1234567");
    drop(odd);
    let odd = builder.path(PathOptions::new().partition(0x8001)).build().unwrap();
    assert_fails(group.join(&odd), InvalidInput, "P_Key 0x8001, but the group 0xffff");

    let foreign = Station::new(&Fabric::private().unwrap());
    let member = group.join(&station.qp).unwrap();
    assert_fails(member.destination(foreign.qp.pd()), InvalidInput, "the PD is on shm0 (");
}
