//! Relaxed ordering, on-demand paging and timestamps.

use libibverbs_rs::*;

use crate::rig::*;

/// Sends from such a region, and has the peer write to it.
fn exercise(manner: Access) {
    let (mut a, mut b) = pair();
    let mut region = a.pd.allocate_with(8192, manner).unwrap();
    let exposed = region.split_off(4096).expose(Access::WRITE).unwrap();
    b.execute(Request::write(b"written", exposed.remote())).check().unwrap();
    assert_eq!(&exposed.revoke().unwrap()[..7], b"written");

    region[..4].copy_from_slice(b"sent");
    b.qp.receive(0, b.take()).unwrap();
    a.execute(Request::send(region.freeze().part(..4))).check().unwrap();
    assert_eq!(&b.next().into_buffer().unwrap()[..], b"sent");
}

#[test]
fn relaxed_ordering_is_taken_by_any_device() {
    exercise(Access::RELAXED_ORDERING);
}

#[test]
fn on_demand_paging_works_or_is_refused_as_the_limits_say() {
    let [context] = contexts();
    if context.limits().on_demand_paging {
        return exercise(Access::ON_DEMAND);
    }
    let refused = context.create_pd().unwrap().allocate_with(4096, Access::ON_DEMAND);
    assert_eq!(assert_says(refused, "on-demand paging").kind(), std::io::ErrorKind::Unsupported);
}

#[test]
fn a_region_takes_no_rights() {
    let pd = pair().0.pd;
    assert_says(
        pd.allocate_with(8, Access::WRITE | Access::RELAXED_ORDERING),
        "`expose` lets peers in",
    );
    assert_eq!(
        assert_says(pd.register_with(vec![7], Access::READ), "REMOTE_READ").into_inner(),
        [7]
    );
}

#[test]
fn completions_have_times_where_the_device_has_a_clock() {
    let [context, other] = contexts();
    let made = context.create_cq(CqOptions::new(64).timestamps());
    if context.limits().clock_khz == 0 {
        assert_says(made, "completion timestamps");
        return;
    }
    let (pd, mut cq) = (context.create_pd().unwrap(), made.unwrap());
    let mut qp = pd.create_qp::<Rc>(&cq).unwrap();
    let mut peer = peer_of(&qp, &other);
    // Not every adapter lets a program read the clock.
    let mut last = context.clock().unwrap_or(1);
    // More than a poll takes at once.
    for round in 0..40 {
        qp.receive(round, pd.buffer(8).unwrap()).unwrap();
        let sent = peer.execute(Request::send(b"timed").immediate(7));
        let received = next(&mut cq);
        let time = received.timestamp().unwrap();
        assert!(last <= time && sent.timestamp().is_none(), "{last} {time}");
        assert_eq!((received.id(), received.immediate()), (round, Some(7)));
        assert_eq!(&received.into_buffer().unwrap()[..], b"timed");
        last = time;
    }

    let target = peer.expose(8, Access::WRITE);
    qp.post(Request::write(b"first", target.remote()).unsignalled()).unwrap();
    qp.post(Request::write(b"last", target.remote())).unwrap();
    assert!(next(&mut cq).timestamp().is_none() && next(&mut cq).timestamp() >= Some(last));
    assert!(context.clock().map_or(context.device().fabric_path().is_none(), |now| now >= last));
}

mod shm {
    use super::*;

    fn resident() -> usize {
        procfs::process::Process::myself().unwrap().statm().unwrap().resident as usize * 4096
    }

    #[test]
    fn on_demand_memory_is_not_there_until_it_is_prefetched() {
        const SIZE: usize = 256 << 20;
        let (pd, before) = (pair().0.pd, resident());
        let mut region = pd.allocate_with(8 * SIZE, Access::ON_DEMAND).unwrap();
        assert!(resident() < before + SIZE);
        let part = region.split_off(7 * SIZE);
        part.prefetch().unwrap();
        assert!((before + SIZE / 2..before + 2 * SIZE).contains(&resident()));
        assert!(pd.allocate(8).unwrap().prefetch().is_err());
    }
}
