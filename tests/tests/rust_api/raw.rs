//! Raw posts, beside safe ones.

use libibverbs_rs::raw::Sge;
use libibverbs_rs::*;

use crate::rig::*;

#[test]
fn raw_and_safe_requests_share_a_queue() {
    let (mut a, mut b) = pair();
    let (mut memory, text) = ([0; 8], a.holding(b"raw!"));
    // SAFETY: `text` and `memory` are left alone until their requests have completed.
    unsafe {
        let region = b.pd.register_raw(memory.as_mut_slice().into(), Access::WRITE).unwrap();
        let (data, front) = ([Sge::from(text.slice(..))], region.remote().get(..4).unwrap());
        b.qp.receive_raw(1, &[region.sge(4..)]).unwrap();
        a.qp.post(Request::write(b"safe", front).id(2).unsignalled()).unwrap();
        a.qp.post_raw(&Request::send(&data[..]).id(3)).unwrap();
        a.qp.post(Request::write(b"", front).id(4)).unwrap();
        assert_eq!([(); 3].map(|()| a.next().id()), [3, 2, 4]);
        let got = b.next();
        assert_eq!((got.id(), got.operation(), got.length()), (1, Operation::Receive, 4));
        assert_says(got.into_buffer(), "has no buffer");
    }
    assert_eq!(&memory, b"saferaw!");
}

#[test]
fn an_id_that_could_pass_for_a_safe_request_is_refused() {
    let (mut a, b) = pair();
    let table = b.expose(8, Access::WRITE);
    let write = |id| Request::write(&[] as &[Sge], table.remote()).id(id);
    // SAFETY: the requests name no memory.
    unsafe {
        assert_says(a.qp.post_raw(&write(1 << 63)), "below 2^63");
        assert_says(a.qp.receive_raw(u64::MAX, &[]), "below 2^63");
        let batch = [write(1), write(u64::MAX >> 1), write(u64::MAX), write(4)];
        assert_eq!(assert_says(a.qp.post_all_raw(&batch), "below 2^63").into_inner(), 2);
    }
    assert_eq!([(); 2].map(|()| a.next().id()), [1, u64::MAX >> 1]);
}
