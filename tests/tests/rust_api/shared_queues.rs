//! SRQs and XRC.

use libibverbs_rs::*;

use crate::rig::*;

#[test]
fn an_srq_serves_qps_on_two_cqs_and_reaches_its_limit() {
    let [ours, theirs] = contexts();
    let pd = ours.create_pd().unwrap();
    let (mut srq, pool) = (pd.create_srq::<Rc>(4).unwrap(), pd.pool(5, 16).unwrap());
    let mut links = [(); 2].map(|()| {
        let (cq, peer) = (ours.create_cq(20).unwrap(), End::<Rc>::new(&theirs));
        let qp = pd.qp_builder(&cq).srq(&srq).build().unwrap();
        qp.connect(&peer.qp.endpoint()).and_then(|()| peer.qp.connect(&qp.endpoint())).unwrap();
        (qp, cq, peer)
    });
    assert_says(links[0].0.receive(0, pool.take().unwrap()), "has an SRQ");
    (0..4).for_each(|id| srq.receive(id, pool.take().unwrap()).unwrap());
    assert_says(srq.receive(0, pool.take().unwrap()), "all its 4 entries");
    srq.set_limit(3).unwrap();

    // The first link's completion is left unpolled, while the other slots go round several times.
    links[0].2.execute(Request::send(b"waits")).check().unwrap();
    for round in 0..10 {
        let (qp, cq, peer) = &mut links[1];
        peer.execute(Request::send(&[round])).check().unwrap();
        let got = next(cq);
        assert_eq!((got.qp_number(), &got.buffer().unwrap()[..]), (qp.number(), &[round][..]));
        srq.receive(0, got.into_buffer().unwrap()).unwrap();
    }
    assert_eq!(&next(&mut links[0].1).into_buffer().unwrap()[..], b"waits");
    await_event(&ours, Event::SrqLimitReached(srq.id()));
}

#[test]
fn an_srq_gets_back_what_a_dropped_qp_had_received() {
    let [context] = contexts();
    let (pd, mut cq) = (context.create_pd().unwrap(), context.create_cq(18).unwrap());
    let (mut srq, pool) = (pd.create_srq::<Rc>(2).unwrap(), pd.pool(2, 16).unwrap());
    for _ in 0..6 {
        srq.receive(0, pool.take().unwrap()).unwrap();
        let qp = pd.qp_builder(&cq).srq(&srq).build().unwrap();
        peer_of(&qp, &context).execute(Request::send(b"last words")).check().unwrap();
        drop(qp);
        assert_eq!(&next(&mut cq).into_buffer().unwrap()[..], b"last words");
        assert!(cq.poll().unwrap().is_none());
    }
}

/// Each client leaves a message that nobody polls. The steps are `m`essage, and dropping the `q`p and
/// the `c`q.
#[rstest::rstest]
fn an_srq_keeps_its_capacity_when_cqs_are_dropped(
    #[values("mqc", "mcq", "cmq", "mc", "cm")] steps: &str,
) {
    let [context] = contexts();
    let pd = context.create_pd().unwrap();
    let (mut srq, pool) = (pd.create_srq::<Rc>(2).unwrap(), pd.pool(3, 16).unwrap());
    srq.receive(0, pool.take().unwrap()).unwrap();
    let mut survivors = Vec::new();
    for _ in 0..5 {
        srq.receive(0, pool.take().unwrap()).unwrap();
        assert_says(srq.receive(0, pool.take().unwrap()), "all its 2 entries");
        let cq = context.create_cq(18).unwrap();
        let qp = pd.qp_builder(&cq).srq(&srq).build().unwrap();
        let (mut peer, mut qp, mut cq) = (peer_of(&qp, &context), Some(qp), Some(cq));
        for step in steps.chars() {
            match step {
                'm' => peer.execute(Request::send(b"goodbye")).check().unwrap(),
                'q' => drop(qp.take()),
                _ => drop(cq.take()),
            }
        }
        survivors.extend(qp);
    }
}

#[test]
fn a_cq_takes_no_more_queues_than_it_has_room_for() {
    let [context] = contexts();
    let (pd, mut cq) = (context.create_pd().unwrap(), context.create_cq(40).unwrap());
    let (first, srq) = (pd.create_qp::<Rc>(&cq).unwrap(), pd.create_srq::<Rc>(6).unwrap());
    let cause =
        "the CQ has 40 entries and could overrun: its other queues need 32, and this one needs 16";
    assert_says(pd.create_qp::<Rc>(&cq), cause);
    let sharing = pd.qp_builder(&cq).srq(&srq).send_depth(1);
    let _two = [sharing.build().unwrap(), sharing.build().unwrap()];
    assert_says(sharing.build(), "could overrun");
    assert_says(cq.resize(39), "its queues need 40 entries");
    drop(first);
    let _second = pd.create_qp::<Rc>(&cq).unwrap();
    cq.resize(41).unwrap();
    sharing.build().unwrap();
}

#[test]
fn objects_of_another_context_are_refused() {
    let [ours, theirs] = contexts();
    let (pd, cq) = (ours.create_pd().unwrap(), ours.create_cq(4).unwrap());
    let (foreign_cq, channel) = (theirs.create_cq(4).unwrap(), theirs.create_channel().unwrap());
    let srq = theirs.create_pd().unwrap().create_srq::<Rc>(4).unwrap();
    assert_says(pd.create_qp::<Rc>(&foreign_cq), "create QP: the CQ belongs to another context");
    assert_says(pd.qp_builder(&cq).srq(&srq).build(), "the SRQ belongs to another context");
    assert_says(ours.create_cq(CqOptions::new(4).channel(&channel)), "channel belongs to another");
}

#[test]
fn a_limit_that_is_passed_is_named() {
    let [context] = contexts();
    let (limits, pd, cq) =
        (context.limits(), context.create_pd().unwrap(), context.create_cq(32).unwrap());
    let deep = pd.qp_builder::<Rc>(&cq).send_depth(u32::MAX >> 1).build();
    assert_says(deep, &limits.queue_depth.to_string());
    assert_says(pd.create_srq::<Rc>(limits.srq_depth + 1), &limits.srq_depth.to_string());
    assert_says(context.create_cq(limits.cq_entries + 1), &limits.cq_entries.to_string());
    assert_eq!(context.create_xrc_domain().is_ok(), limits.xrc);
    assert_eq!(pd.create_qp::<Xrc>(&cq).is_ok(), limits.xrc);
}

mod shm {
    use super::*;

    #[test]
    fn an_xrc_srq_outlasts_its_cq() {
        let [context] = contexts();
        let (mut end, domain) = (End::<Xrc>::new(&context), context.create_xrc_domain().unwrap());
        let mut srq = domain.create_srq(&end.pd, &context.create_cq(1).unwrap(), 1).unwrap();
        let target = domain.create_target(&PathOptions::new()).unwrap();
        end.qp.connect(&target.endpoint()).and(target.connect(&end.qp.endpoint())).unwrap();
        for _ in 0..3 {
            srq.receive(0, end.take()).unwrap();
            end.execute(Request::send(b"unheard").via(srq.number())).check().unwrap();
        }
        drop(srq);
        assert_eq!(end.pool.available(), BUFFERS);
    }

    #[test]
    fn one_xrc_connection_reaches_the_srqs_of_two_contexts() {
        let ([sender, first, second], file) = (contexts(), tempfile::tempfile().unwrap());
        let mut receivers = [first, second].map(|context| {
            let (pd, cq) = (context.create_pd().unwrap(), context.create_cq(8).unwrap());
            let domain = context.open_xrc_domain(&file).unwrap();
            let mut srq = domain.create_srq(&pd, &cq, 2).unwrap();
            srq.receive(0, pd.buffer(16).unwrap()).unwrap();
            (domain, srq, cq, pd.allocate(8).unwrap().expose(everything()).unwrap())
        });
        let (mut end, target) =
            (End::<Xrc>::new(&sender), receivers[0].0.create_target(&PathOptions::new()).unwrap());
        assert_says(end.qp.connect(&end.qp.endpoint()), "must be an IBV_QPT_XRC_RECV");
        end.qp
            .connect(&target.endpoint())
            .and_then(|()| target.connect(&end.qp.endpoint()))
            .unwrap();
        assert_says(end.qp.post(Request::send(b"lost")), "must name an SRQ");

        for (number, (_, srq, cq, table)) in (1..).zip(&mut receivers) {
            table.write(0, &[number; 8]);
            let read =
                end.execute(Request::read(end.holding(&[0; 8]), table.remote()).via(srq.number()));
            end.execute(Request::send(read.into_buffer().unwrap()).via(srq.number()))
                .check()
                .unwrap();
            assert_eq!(next(cq).into_buffer().unwrap()[..], [number; 8]);
        }
    }
}
