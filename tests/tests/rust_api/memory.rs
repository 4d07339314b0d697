//! Regions, pools and windows.

use std::io::Write;

use libibverbs_rs::*;

use crate::rig::*;

fn pd() -> ProtectionDomain {
    let [context] = contexts();
    context.create_pd().unwrap()
}

#[test]
fn a_registration_that_fails_gives_the_memory_back() {
    let (pd, empty) = (pd(), Vec::<u8>::with_capacity(77));
    let refused = assert_says(pd.register(empty), "register memory: the memory is empty");
    assert_eq!(refused.into_inner().capacity(), 77);
    assert_says(pd.allocate(usize::MAX), "allocate memory");
    assert_says(pd.pool(usize::MAX, 2), "there cannot be");
    assert_says(pd.pool(4, 0), "4 buffers of 0 bytes");
}

#[test]
fn memory_is_taken_back_once_its_parts_are_gone() {
    let mut front = pd().register(b"frontback".to_vec()).unwrap();
    let mut back = front.split_off(5);
    back.copy_from_slice(b"BACK");
    let front = assert_says(front.into_inner::<Box<[u8]>>(), "not made of a").into_inner();
    let front = assert_says(front.into_inner::<Vec<u8>>(), "other parts").into_inner();
    drop(back);
    assert_eq!(front.into_inner::<Vec<u8>>().unwrap(), b"frontBACK");
}

#[test]
fn the_buffers_of_a_pool_are_apart_and_outlive_it() {
    let pool = pd().pool(5, 70).unwrap();
    let mut buffers: Vec<_> = std::iter::from_fn(|| pool.take()).collect();
    (0..).zip(&mut buffers).for_each(|(number, buffer)| buffer.fill(number));
    buffers[4].set_len(3);
    drop(buffers.pop());
    assert_eq!(pool.take().unwrap()[..], [4; 70]);
    drop(pool);
    for (number, buffer) in (0..).zip(buffers) {
        assert_eq!((&buffer[..], buffer.as_ptr().addr() % 64), (&[number; 70][..], 0));
    }
}

#[test]
fn a_buffer_takes_no_more_than_its_capacity() {
    let mut buffer = pd().buffer(4).unwrap();
    buffer.assign(b"ab");
    assert_eq!((buffer.write(b"cdef").unwrap(), &buffer[..]), (2, &b"abcd"[..]));
    let too_long = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| buffer.set_len(5)));
    assert!(too_long.is_err() && buffer.len() == 4);
}

#[test]
fn exposed_memory_is_copied_at_any_offset_and_length() {
    let (pd, mut random) = (pd(), fastrand::Rng::with_seed(3));
    for length in [1, 7, 8, 9, 29, 64] {
        let mut region = pd.allocate(length + 8).unwrap();
        let (beyond, mut model) = (region.split_off(length), vec![0; length]);
        let region = region.expose(Access::NONE).unwrap();
        for _ in 0..500 {
            let start = random.usize(..=length);
            let expected = &mut model[start..random.usize(start..=length)];
            let mut found = vec![0xee; expected.len()];
            region.read(start, &mut found);
            assert_eq!(found, expected);
            random.fill(expected);
            region.write(start, expected);
        }
        assert_eq!((&region.revoke().unwrap()[..], &beyond[..]), (&model[..], &[0; 8][..]));
    }
}

#[test]
#[should_panic(expected = "not within 8 bytes")]
fn a_copy_past_the_end_panics() {
    pd().allocate(8).unwrap().expose(Access::NONE).unwrap().write(usize::MAX, &[1]);
}

#[test]
fn exposed_memory_must_be_aligned() {
    let odd = pd().allocate(16).unwrap().split_off(4);
    assert_eq!(assert_says(odd.expose(Access::READ), "multiple of 8").into_inner().len(), 12);
}

#[test]
fn no_key_reaches_the_local_part_of_a_region() {
    let [context] = contexts();
    let (pd, mut cq) = (context.create_pd().unwrap(), context.create_cq(32).unwrap());
    let mut local = pd.allocate(16).unwrap();
    let exposed = local.split_off(8).expose(everything()).unwrap();
    // On these devices, both keys of a region are one.
    let own_key = raw::Sge::from(local.slice(..)).key();
    for key in [own_key, exposed.remote().key()] {
        let mut qp = pd.create_qp::<Rc>(&cq).unwrap();
        qp.connect(&qp.endpoint()).unwrap();
        qp.post(Request::write(b"intruder", Remote::new(local.as_ptr() as u64, 8, key))).unwrap();
        assert!(next(&mut cq).failure().is_some());
    }
    assert_eq!(local[..], [0; 8]);
}

#[test]
fn revoking_shuts_the_peer_out() {
    let (mut a, b) = pair();
    let table = b.expose(4, Access::WRITE);
    let remote = table.remote();
    a.execute(Request::write(b"good", remote)).check().unwrap();
    let table = table.revoke().unwrap();
    assert_eq!(a.execute(Request::write(b"late", remote)).failure(), Some(Failure::RemoteAccess));
    assert_eq!(&table[..], b"good");
}

#[rstest::rstest]
fn a_window_is_open_until_it_is_closed(#[values("unbind", "peer", "drop")] by: &str) {
    let (mut a, mut b) = pair();
    let (table, mut window) = (b.expose(16, Access::NONE), b.qp.create_window().unwrap());
    assert_says(b.qp.unbind(0, &mut window), "it is not bound");
    assert_says(a.qp.bind(0, &mut window, &table, .., Access::WRITE), "another QP");
    assert_says(b.qp.bind(0, &mut window, &table, 4..4, Access::WRITE), "the range is empty");
    let earlier = b.qp.bind(1, &mut window, &table, .., Access::READ).unwrap();
    b.qp.unbind(2, &mut window).unwrap();
    let remote = b.qp.bind(3, &mut window, &table, 8..12, Access::WRITE).unwrap();
    for expected in [(1, Operation::Bind), (2, Operation::Unbind), (3, Operation::Bind)] {
        let done = b.next();
        assert_eq!(((done.id(), done.operation()), done.failure()), (expected, None));
    }
    assert_ne!(earlier.key(), remote.key());
    a.execute(Request::write(b"good", remote)).check().unwrap();
    let table = assert_says(table.revoke(), "a window is bound").into_inner();

    let mut window = Some(window).filter(|_| by != "drop");
    if by == "unbind" {
        b.qp.unbind(0, window.as_mut().unwrap()).unwrap();
        b.next().check().unwrap();
    } else if by == "peer" {
        b.qp.receive(0, b.take()).unwrap();
        a.execute(Request::send(b"done").unbinding(remote)).check().unwrap();
        // rxe's C provider passes the kernel's own flag on, which is another.
        let is_told = !b.pd.context().device().is_hosted();
        assert_eq!(b.next().unbound_key(), is_told.then_some(remote.key()));
    }
    assert_eq!(a.execute(Request::write(b"late", remote)).failure(), Some(Failure::RemoteAccess));
    drop(window);
    assert_eq!(&table.revoke().unwrap()[..], b"\0\0\0\0\0\0\0\0good\0\0\0\0");
}
