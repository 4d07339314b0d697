//! UD and multicast.

use libibverbs_rs::*;

use crate::rig::*;

fn ends<const N: usize>() -> [End<Ud>; N] {
    contexts().map(|context| End::new(&context))
}

#[test]
fn a_datagram_is_echoed_to_its_sender() {
    let [mut a, mut b] = ends();
    a.qp.receive(0, a.take()).unwrap();
    b.qp.receive(0, b.take()).unwrap();
    // The request keeps the destination.
    let request =
        Request::send_to(a.holding(b"hello"), &a.qp.destination(&b.qp.endpoint()).unwrap());
    a.qp.post(request.immediate(6).unsignalled()).unwrap();

    let got = b.next();
    assert_eq!((got.length(), got.immediate()), (5, Some(6)));
    assert_says(a.qp.sender_of(&got), "no datagram of this QP's");
    let (sender, buffer) = (b.qp.sender_of(&got).unwrap(), got.into_buffer().unwrap());
    assert_eq!(
        (sender.qp_number(), buffer.capacity()),
        (a.qp.number(), (CAPACITY - Ud::HEADER) as usize)
    );
    b.qp.post(Request::send_to(buffer, &sender)).unwrap();
    assert_eq!(&a.next().into_buffer().unwrap()[..], b"hello");

    let mut buffer = b.next().into_buffer().unwrap();
    buffer.clear();
    assert_eq!(buffer.capacity(), CAPACITY as usize);
    assert_says(a.qp.post(Request::send_to(b"x", &sender)), "another protection domain");
}

#[test]
fn a_qp_that_is_attached_to_a_group_can_be_dropped() {
    let [End { mut qp, cq, pool, .. }] = ends();
    let group = Gid::from("ff0e::ffff:239.1.2.3".parse::<std::net::IpAddr>().unwrap());
    qp.attach(group, 0xc001).unwrap();
    qp.receive(0, pool.take().unwrap()).unwrap();
    drop((qp, cq));
    assert_eq!(pool.available(), BUFFERS);
}

mod shm {
    use super::*;

    #[test]
    fn each_member_of_a_group_receives_and_can_answer() {
        let [mut sender, mut first, mut second] = ends();
        let (group, lid) = (Gid::from([0xff; 16]), 0xc001);
        for member in [&mut first, &mut second] {
            member.qp.attach(group, lid).unwrap();
            (0..2).for_each(|_| member.qp.receive(0, member.take()).unwrap());
        }
        let to = sender.qp.group(group, lid).unwrap();
        sender.qp.post(Request::send_to(b"to both", &to).unsignalled()).unwrap();
        second.qp.detach(group, lid).unwrap();
        sender.qp.post(Request::send_to(b"to one", &to).unsignalled()).unwrap();

        let heard = |end: &mut End<Ud>| end.next().into_buffer().unwrap().to_vec();
        assert_eq!([heard(&mut first), heard(&mut first)], [&b"to both"[..], b"to one"]);
        let got = second.next();
        assert!(second.cq.poll().unwrap().is_none());
        sender.qp.receive(0, sender.take()).unwrap();
        second.qp.post(Request::send_to(b"heard", &second.qp.sender_of(&got).unwrap())).unwrap();
        assert_eq!(heard(&mut sender), b"heard");
    }

    #[test]
    fn only_the_right_qkey_gets_through() {
        let [mut a] = ends();
        let mut b = End::<Ud>::with(a.pd.context(), |it| it.path(PathOptions::new().qkey(7)));
        b.qp.receive(0, b.take()).unwrap();
        let mut wrong = b.qp.endpoint().to_bytes();
        wrong[11] = 8;
        for (text, to) in
            [(b"wrong", Endpoint::from_bytes(wrong).unwrap()), (b"right", b.qp.endpoint())]
        {
            a.qp.post(Request::send_to(text, &a.qp.destination(&to).unwrap())).unwrap();
        }
        assert_eq!(&b.next().into_buffer().unwrap()[..], b"right");
    }
}
