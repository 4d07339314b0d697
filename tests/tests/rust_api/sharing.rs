//! Memory that is shared: by requests, by peers and by domains.

use std::sync::Arc;

use libibverbs_rs::*;

use crate::allocations::without_allocating;
use crate::rig::*;

/// What the peer receives when `a` posts this.
#[track_caller]
fn delivered(a: &mut End, b: &mut End, data: impl data::Owned) -> Vec<u8> {
    b.qp.receive(0, b.take()).unwrap();
    a.execute(Request::send(data)).check().unwrap();
    b.next().into_buffer().unwrap().to_vec()
}

#[test]
fn one_source_goes_to_many_peers_and_lives_until_the_last_completion() {
    let [ours, theirs] = contexts();
    let (pd, mut cq, sign) =
        (ours.create_pd().unwrap(), ours.create_cq(256).unwrap(), Arc::new(()));
    let mut qps = [(); 4].map(|()| pd.create_qp::<Rc>(&cq).unwrap());
    let mut peers = qps.each_ref().map(|qp| peer_of(qp, &theirs));
    let source = watched_source(&pd, b"for all", &sign);
    qps.iter_mut().for_each(|qp| qp.post(Request::send(&source)).unwrap());
    drop(source);
    for peer in &mut peers {
        assert_eq!(Arc::strong_count(&sign), 2);
        peer.qp.receive(0, peer.take()).unwrap();
        assert_eq!(&peer.next().into_buffer().unwrap()[..], b"for all");
        assert_eq!(next(&mut cq).length(), 7);
    }
    assert_eq!(Arc::strong_count(&sign), 1);
}

#[test]
fn any_owner_of_bytes_can_be_a_source() {
    let (mut a, mut b) = pair();
    let mut frozen = a.pd.allocate(6).unwrap();
    frozen.copy_from_slice(b"frozen");
    let sources = [
        a.pd.register_shared(&b"static"[..], Access::NONE).unwrap(),
        a.pd.register_shared(Arc::<[u8]>::from(&b"counted"[..]), Access::NONE).unwrap(),
        a.pd.register_shared(String::from("text"), Access::NONE).unwrap(),
        frozen.freeze(),
    ];
    let got = sources.map(|source| delivered(&mut a, &mut b, source));
    assert_eq!(got, [&b"static"[..], b"counted", b"text", b"frozen"]);
}

#[test]
fn peers_read_a_source_only_if_it_allows_that_and_never_write_it() {
    let (mut a, mut b) = pair();
    assert!(b.pd.register_shared(b"private", Access::NONE).unwrap().remote().is_none());
    assert!(b.pd.allocate(8).unwrap().freeze().remote().is_none());
    let refused = assert_says(b.pd.register_shared(vec![1], Access::WRITE), "is only read");
    assert_eq!(refused.into_inner(), [1]);

    let source = b.pd.register_shared(b"read-only".to_vec(), Access::READ).unwrap();
    let remote = source.part(5..).remote().unwrap();
    let read = a.execute(Request::read(a.holding(b"...."), remote));
    assert_eq!(&read.into_buffer().unwrap()[..], b"only");
    assert_eq!(a.execute(Request::write(b"ever", remote)).failure(), Some(Failure::RemoteAccess));
    assert_eq!(&source[..], b"read-only");
    assert!(b.cq.poll().unwrap().is_none());
}

#[test]
fn lists_are_gathered_and_keep_each_of_their_sources() {
    let ((mut a, mut b), sign) = (pair(), Arc::new(()));
    let [left, right] = [b"left", b"rite"].map(|bytes| watched_source(&a.pd, bytes, &sign));
    assert_eq!(delivered(&mut a, &mut b, &[left.part(2..), left.part(..2)][..]), b"ftle");
    let header = a.holding(b"head:");
    assert_eq!(delivered(&mut a, &mut b, (header, left.clone())), b"head:left");
    assert_eq!(a.pool.available(), BUFFERS);

    let too_many = a.qp.post(Request::send(vec![left.clone(); 40]));
    assert_eq!(too_many.unwrap_err().into_inner().len(), 40);
    a.qp.post(Request::send(vec![left, right])).unwrap();
    assert_eq!(Arc::strong_count(&sign), 3);
    b.qp.receive(0, b.take()).unwrap();
    assert_eq!(&b.next().into_buffer().unwrap()[..], b"leftrite");
    a.next().check().unwrap();
    assert_eq!(Arc::strong_count(&sign), 1);
}

#[test]
fn a_datagram_keeps_both_its_source_and_its_destination() {
    let ([mut a, mut b], sign) = (contexts().map(|context| End::<Ud>::new(&context)), Arc::new(()));
    let parts = Vec::from([b"one", b"two"].map(|bytes| watched_source(&a.pd, bytes, &sign)));
    b.qp.receive(0, b.take()).unwrap();
    a.qp.post(Request::send_to(parts, &a.qp.destination(&b.qp.endpoint()).unwrap())).unwrap();
    assert_eq!(&b.next().into_buffer().unwrap()[..], b"onetwo");
    assert_eq!(Arc::strong_count(&sign), 3);
    a.next().check().unwrap();
    assert_eq!(Arc::strong_count(&sign), 1);
}

#[test]
fn a_dropped_qp_lets_go_of_its_sources() {
    let ((mut a, _b), sign) = (pair(), Arc::new(()));
    a.qp.post(Request::send(watched_source(&a.pd, b"never", &sign))).unwrap();
    drop(a.qp);
    while a.cq.poll().unwrap().is_some() {}
    assert!(a.cq.poll().unwrap().is_none() && Arc::strong_count(&sign) == 1);
}

#[test]
fn posting_a_source_allocates_nothing() {
    let (mut a, b) = pair();
    let (source, target) = (a.pd.allocate(64).unwrap().freeze(), b.expose(64, Access::WRITE));
    let parts = [source.part(..8), source.part(32..)];
    let mut write = || a.execute(Request::write(&parts[..], target.remote())).check().unwrap();
    write();
    without_allocating(write);
}

#[test]
fn one_allocation_serves_several_devices() {
    let ((mut a, mut b), (mut c, mut d)) = (pair(), pair());
    let mut region = a.pd.allocate(192).unwrap();
    let mut buffers = region.split_off(64).into_buffers(64);
    let (mut buffer, other) = (buffers.next().unwrap(), buffers.next().unwrap());
    buffer.assign(b"striped");
    let refused = assert_says(c.qp.post(Request::send(buffer)), "another protection domain");
    region.register_in(&c.pd).and_then(|()| region.register_in(&c.pd)).unwrap();

    d.qp.receive(0, d.take()).unwrap();
    let buffer = c.execute(Request::send(refused.into_inner())).into_buffer().unwrap();
    assert_eq!(&d.next().into_buffer().unwrap()[..], b"striped");
    assert_eq!(delivered(&mut a, &mut b, buffer), b"striped");

    c.qp.receive(0, other).unwrap();
    d.execute(Request::send(b"back")).check().unwrap();
    assert_eq!(&c.next().into_buffer().unwrap()[..], b"back");

    let theirs = d.pd.register_shared(b"borrowed", Access::READ).unwrap();
    let read = Request::read(region.slice_mut(..8), theirs.remote().unwrap());
    c.cq.scope(|scope| Ok(scope.post(&mut c.qp, read)?)).unwrap();
    assert_eq!(delivered(&mut c, &mut d, region.freeze().part(..8)), b"borrowed");
}

#[test]
fn an_exposed_region_has_a_key_for_each_device_and_all_end_together() {
    let ((a, mut b), (c, mut d)) = (pair(), pair());
    let exposed = a.expose(8, Access::WRITE);
    let (first, second) = (exposed.remote(), exposed.expose_in(&c.pd).unwrap());
    b.execute(Request::write(b"left", first)).check().unwrap();
    d.execute(Request::write(b"rite", second.get(4..).unwrap())).check().unwrap();

    let region = exposed.revoke().unwrap();
    assert_eq!(d.execute(Request::write(b"late", second)).failure(), Some(Failure::RemoteAccess));
    assert_eq!(&region[..], b"leftrite");
}
