//! What a type rules out. Each error is announced on its line.

use libibverbs_rs::*;

pub fn exposed_memory_gives_no_reference(exposed: &ExposedRegion) {
    let _: &[u8] = exposed; //~ E0308
    let _ = exposed[0]; //~ E0608
    let _ = AsRef::<[u8]>::as_ref(exposed); //~ E0277
    let _: &[u8] = &exposed.slice(..); //~ E0308
}

pub fn a_local_region_has_no_key_for_peers(region: &Region) {
    let _ = region.remote(); //~ E0599
}

pub fn a_service_has_only_its_own_verbs(
    (ud, uc, xrc): (&mut QueuePair<Ud>, &mut QueuePair<Uc>, &mut QueuePair<Xrc>),
    buffer: impl Fn() -> Buffer,
    (remote, to): (Remote, &Destination),
) {
    let _ = ud.post(Request::read(buffer(), remote)); //~ E0277 has no RDMA reads
    let _ = ud.post(Request::write(buffer(), remote)); //~ E0277 has no connection
    let _ = ud.post(Request::send(buffer())); //~ E0277 has no connection
    let _ = uc.post(Request::fetch_add(buffer(), remote, 1)); //~ E0277 or atomics
    let _ = uc.post(Request::send_to(buffer(), to)); //~ E0308
    let _ = xrc.receive(0, buffer()); //~ E0599
}

pub fn a_loan_needs_a_scope(qp: &mut QueuePair<Rc>, region: &Region, remote: Remote) {
    let _ = qp.post(Request::send(region.slice(..))); //~ E0277 is borrowed
    let _ = Request::<Rc, _>::read(region.slice(..), remote); //~ E0277 cannot write into
    let _ = Request::<Rc, _>::read(b"constant", remote); //~ E0277 cannot write into
}

pub fn a_raw_post_is_unsafe(qp: &mut QueuePair<Rc>, pieces: &[raw::Sge]) {
    let _ = qp.post_raw(&Request::send(pieces)); //~ E0133
}

pub fn raw_data_is_not_owned(qp: &mut QueuePair<Rc>, pieces: &[raw::Sge]) {
    let _ = qp.post(Request::send(pieces)); //~ E0277
}
