//! Regions and buffers.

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
